"""Subhalo detection: peaks of the linear significance map are refitted non-linearly, and tested against the null."""

from dataclasses import dataclass, field, replace

import numpy as np

from halfmode.lensing.modelling.diagnostics import classify_fit, compute_diagnostics
from halfmode.lensing.modelling.follow_up_settings import FOLLOW_UP
from halfmode.lensing.modelling.initial_search import bin_for_search, build_initial_inversion, build_tempered_operator
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import HALO_AMPLITUDE, HALO_PARAMETERS, MassModel
from halfmode.lensing.modelling.optimiser import (
    LinearisedModel,
    optimise_mass,
    optimise_to_convergence,
    refine_source,
)
from halfmode.lensing.modelling.settings import DIAGNOSTICS, RESPONSE, SCAN
from halfmode.lensing.modelling.smooth_model import render_lens_light_correction, render_unlensed_light
from halfmode.lensing.modelling.subhalo_alternatives import add_components, fit_alternatives, is_last_halo_luminous
from halfmode.lensing.modelling.subhalo_response import SubhaloResponse, compute_absorbing_step
from halfmode.lensing.modelling.unlensed_light import UnlensedComponent
from halfmode.lensing.modelling.unlensed_selection import remove_components_on_arcs, update_components
from halfmode.runtime.progress import log


@dataclass(frozen=True, eq=False)
class SubhaloFit:
    """A non-linear fit with one additional subhalo.

    Attributes:
        parameters: The subhalo's `HALO_PARAMETERS`, whose standard deviations are `errors`.
        delta_log_evidence: The change in ln evidence from the model without this subhalo.
        score: The detection statistic in σ, with the nuisances marginalised and any excess residual power divided out.
        failure_reason: Why this cannot be a detection, or "".
        alternatives: The change in ln evidence from each other explanation, for a fit that reaches the threshold.
        is_luminous: Whether the model has unlensed light at the subhalo's position.
    """

    inversion: Inversion
    parameters: np.ndarray
    errors: np.ndarray
    delta_log_evidence: float
    score: float
    failure_reason: str
    alternatives: dict[str, float] = field(default_factory=dict)
    is_luminous: bool = False

    @property
    def false_alarm_probability(self) -> float:
        """The probability that a halo-free lens gives at least this `score` at any position."""
        if self.failure_reason:
            return 1.0
        exponent = min(SCAN.null_score_location - self.score / SCAN.tail_inflation_factor, 0) / SCAN.null_score_scale
        return float(np.exp(exponent))

    @property
    def detected(self) -> bool:
        return self.false_alarm_probability < SCAN.detection_probability


@dataclass(frozen=True, eq=False)
class SubhaloScan:
    """The result of a scan.

    Attributes:
        response: The linear response of the smooth model.
        mode_power: `SubhaloResponse.mode_power` of the model with every detection.
        subhalo_fits: The detections in the order in which they were made, followed by the other candidates, best first.
    """

    response: SubhaloResponse
    mode_power: float
    subhalo_fits: list[SubhaloFit]

    @property
    def detection_thresholds(self) -> np.ndarray:
        """The amplitude in arcsec that is detected with 50% probability at each of the response's trial positions."""
        return SCAN.half_completeness_snr * np.sqrt(max(self.mode_power, 1)) * self.response.amplitude_errors


def scan_for_subhalos(
    smooth_inversion: Inversion, blocking_failure: str = "", position: np.ndarray | None = None
) -> SubhaloScan:
    """Search `smooth_inversion` for subhalos, or fit exactly one at `position` (x, y).

    Its unlensed components on the arcs may be a subhalo's signal, so the search is first run without them. If that
    gives no detection, they are real, and the search is run with them.

    `blocking_failure` is the `reason` of a fit that no subhalo can make good. It rules out every detection.
    """
    without_components = remove_components_on_arcs(smooth_inversion)
    rejected_fits = []
    if without_components is not smooth_inversion and not blocking_failure:
        scan = _add_subhalos(
            optimise_mass(without_components, max_step_count=3), smooth_inversion, blocking_failure, position
        )
        if any(fit.detected for fit in scan.subhalo_fits):
            return scan
        rejected_fits = [fit for fit in scan.subhalo_fits if fit.alternatives]
    scan = _add_subhalos(smooth_inversion, smooth_inversion, blocking_failure, position)
    if position is not None:
        return replace(scan, subhalo_fits=rejected_fits or scan.subhalo_fits)
    return replace(scan, subhalo_fits=scan.subhalo_fits + rejected_fits)


def _add_subhalos(
    smooth_inversion: Inversion, full_inversion: Inversion, blocking_failure: str, position: np.ndarray | None
) -> SubhaloScan:
    """Add subhalos to `smooth_inversion` one at a time, until a round gives no detection.

    `full_inversion` is the same model with all of its unlensed components, which a detection must beat too. With a
    `position`, there is one round and one subhalo.
    """
    smooth_response = response = _build_response(smooth_inversion)
    detections: list[SubhaloFit] = []
    non_detections: list[SubhaloFit] = []
    while len(detections) < (SCAN.max_detection_count if position is None else 1) and not non_detections:
        baseline = response.marginalised_model.linearised_model
        peak_inversions = sorted(_fit_peaks(response, position), key=_get_negative_log_evidence)
        fits = [
            _evaluate_subhalo(baseline, inversion, response.mode_power, blocking_failure)
            for inversion in peak_inversions
        ]
        # The source prior was estimated without the halo and has absorbed some of its signal, so the best short
        # refits are optimised to convergence.
        threshold = max(SCAN.min_refit_delta_log_evidence, 0.5 * fits[0].delta_log_evidence)
        candidates = [fit.inversion for fit in fits[:2] if fit.delta_log_evidence > threshold and fit.score > 2]
        candidates += _find_massive_halo(smooth_inversion, position) if response is smooth_response else []
        if candidates and not blocking_failure:
            best = min(map(optimise_to_convergence, candidates), key=_get_negative_log_evidence)
            if full_inversion.basis.components:
                best = optimise_mass(update_components(best, is_source_converged=True), max_step_count=4)
            next_response = _build_response(best)
            converged_baseline = LinearisedModel(optimise_to_convergence(baseline.inversion))
            best_fit = _evaluate_subhalo(converged_baseline, best, next_response.mode_power, blocking_failure)
            if best_fit.detected:
                second_baseline = _refit_without_last_halo(best, baseline)
                second_fit = _evaluate_subhalo(second_baseline, best, next_response.mode_power, blocking_failure)
                best_fit = min(best_fit, second_fit, key=lambda fit: fit.score)
            if best_fit.detected:
                best_baseline = max(converged_baseline, second_baseline, key=lambda model: model.log_evidence)
                best_fit = _compare_with_alternatives(
                    best_fit, best_baseline, full_inversion.basis.components, next_response.mode_power
                )
            fits = [best_fit, *(fit for fit in fits if _has_distinct_last_halo(fit.inversion, best))]
        if position is not None:
            fits = [_check_position_offset(fits[0], position)]
        elif not smooth_response.is_in_search_region(fits[0].parameters[:2]):
            fits[0] = replace(fits[0], failure_reason="the subhalo is outside the search region")
        if fits[0].detected and candidates:
            detections.append(fits[0])
            response = next_response if fits[0].inversion is best else _build_response(fits[0].inversion)
        else:
            non_detections = [
                replace(fit, failure_reason="the fit was not optimised to convergence") if fit.detected else fit
                for fit in fits
            ]
    non_detections = [fit for fit in non_detections if fit.parameters[HALO_AMPLITUDE] > 0 or position is not None]
    non_detections.sort(key=lambda fit: (fit.false_alarm_probability, -fit.score))
    return SubhaloScan(smooth_response, response.mode_power, detections + non_detections)


def _check_position_offset(fit: SubhaloFit, position: np.ndarray) -> SubhaloFit:
    """Return `fit`, with a `failure_reason` if its subhalo has left the requested `position`."""
    offset = np.hypot(*(fit.parameters[:2] - position))
    if fit.failure_reason or offset < FOLLOW_UP.max_position_offset_sigmas * FOLLOW_UP.position_sigma:
        return fit
    return replace(fit, failure_reason=f"the fit moved {offset:.2f}″ from the requested position")


def _compare_with_alternatives(
    fit: SubhaloFit, baseline: LinearisedModel, components: tuple[UnlensedComponent, ...], mode_power: float
) -> SubhaloFit:
    """Return `fit` with its alternatives, and with a `failure_reason` unless it beats them.

    If the best alternative wins, there may still be mass beneath that light. The subhalo is then fitted together with
    it, and must raise the alternative's evidence by a clear margin.
    """
    alternatives = fit_alternatives(baseline, fit.inversion, components)
    name, (alternative_gain, selected) = max(alternatives.items(), key=lambda item: item[1][0])
    if alternative_gain > fit.delta_log_evidence:
        # The baseline is the better of two optimisation paths, so a close comparison gives the subhalo two as well.
        second_path = optimise_to_convergence(baseline.solve_for_mass(fit.inversion.mass))
        fit = max(fit, _evaluate_subhalo(baseline, second_path, mode_power, ""), key=lambda fit: fit.delta_log_evidence)
    fit = replace(fit, alternatives={name: gain for name, (gain, _) in alternatives.items()})
    if alternative_gain > fit.delta_log_evidence:
        combined = add_components(fit.inversion.replace_components(baseline.inversion.basis.components), selected)
        combined_fit = _evaluate_subhalo(baseline, combined.inversion, mode_power, "")
        log.debug("With %s: Δ ln evidence %.0f, score %.1f", name, combined_fit.delta_log_evidence, combined_fit.score)
        margin = combined_fit.delta_log_evidence - alternative_gain
        if combined_fit.detected and margin > DIAGNOSTICS.min_log_evidence_ratio:
            fit = replace(combined_fit, alternatives=fit.alternatives)
        else:
            reason = (
                f"{name.replace('_', ' ')} fits better: Δ ln evidence is {alternative_gain:.1f}, "
                f"against {fit.delta_log_evidence:.1f} for a subhalo"
            )
            fit = replace(fit, failure_reason=reason)
    return replace(fit, is_luminous=is_last_halo_luminous(fit.inversion))


def _build_response(inversion: Inversion, max_position_count: int = RESPONSE.max_position_count) -> SubhaloResponse:
    return SubhaloResponse(MarginalisedModel(LinearisedModel(inversion)), max_position_count)


def _get_negative_log_evidence(inversion: Inversion) -> float:
    return -inversion.log_evidence


def _refit_without_last_halo(inversion: Inversion, baseline: LinearisedModel) -> LinearisedModel:
    """Optimise the mass of `baseline` again, starting from the source prior of `inversion`, which has the halo.

    Another optimisation path can improve the source by tens in ln evidence, which would be attributed to the halo.
    """
    return LinearisedModel(optimise_to_convergence(LinearisedModel(inversion).solve_for_mass(baseline.inversion.mass)))


def _find_massive_halo(smooth_inversion: Inversion, position: np.ndarray | None) -> list[Inversion]:
    """Search on binned pixels, and return a list of one full-resolution inversion with a halo, or an empty list.

    A massive halo biases the smooth mass so much that a high-resolution source absorbs its signal. A low-resolution
    source cannot.
    """
    operator, data = smooth_inversion.operator, smooth_inversion.operator.imaging_data
    light_correction = render_lens_light_correction(data, smooth_inversion) + render_unlensed_light(
        data, smooth_inversion
    )
    binned_data = bin_for_search(
        replace(data, pixels=data.pixels - light_correction), 2.3 * smooth_inversion.mass.theta_E
    )
    binned_operator = build_tempered_operator(binned_data, operator.radius, arc_error_fraction=0.03)

    def fit_with_new_source(mass: MassModel) -> Inversion:
        inversion = build_initial_inversion(binned_operator, mass, 3.5 * binned_data.pixel_scale)
        return optimise_mass(inversion.update_prior_variances(), max_step_count=6).update_prior_variances()

    halo_free = fit_with_new_source(smooth_inversion.mass)
    response = _build_response(halo_free, SCAN.binned_position_count)
    if position is not None:
        response = replace(response, user_positions=position[:, None])
    if response.significances[response.search_mask].max() < SCAN.min_binned_significance:
        return []
    best = min(_fit_peaks(response, position), key=_get_negative_log_evidence)
    if best.log_evidence < halo_free.log_evidence + SCAN.min_refit_delta_log_evidence / 2:
        return []
    best = fit_with_new_source(best.mass)
    min_log_evidence = halo_free.log_evidence + SCAN.min_refit_delta_log_evidence
    if best.log_evidence < min_log_evidence or best.mass.halos[-1, HALO_AMPLITUDE] <= 0:
        return []
    unbinned = Inversion.from_model(
        operator, best.mass, best.source, best.mass.shoot_rays(operator.ray_positions), smooth_inversion
    ).update_prior_variances()
    return [refine_source(unbinned, max_round_count=2, max_step_count=2)]


def _find_peaks(response: SubhaloResponse) -> list[int]:
    """Return the position indices of the highest separated peaks of the significance map. There is at least one."""
    significances, positions = np.where(response.search_mask, response.significances, -np.inf), response.trial_positions
    peak_indices: list[int] = []
    min_separation = 0.25 * response.marginalised_model.inversion.mass.theta_E
    threshold = max(SCAN.min_peak_significance, 0.7 * significances.max())
    while not peak_indices or (len(peak_indices) < SCAN.max_peak_count and significances.max() > threshold):
        peak_indices.append(int(significances.argmax()))
        significances[np.hypot(*(positions - positions[:, peak_indices[-1], None])) < min_separation] = -np.inf
    return peak_indices


def _fit_peaks(response: SubhaloResponse, position: np.ndarray | None) -> list[Inversion]:
    """Fit a halo at each peak of `response`, or else only at `position`."""
    if position is not None:
        return [_fit_halo_at_peak(replace(response, user_positions=position[:, None]), 0, FOLLOW_UP.position_sigma)]
    return [_fit_halo_at_peak(response, index) for index in _find_peaks(response)]


def _fit_halo_at_peak(response: SubhaloResponse, position_index: int, position_sigma: float | None = None) -> Inversion:
    """Run a short optimisation, starting from the linear estimates of the halo and of the change in the other mass."""
    baseline, significance = response.marginalised_model.linearised_model, response.significances[position_index]
    mass, template = baseline.inversion.mass, response.templates[position_index : position_index + 1]
    max_amplitude = 0.1 * mass.theta_E
    amplitude = max(min(significance * response.amplitude_errors[position_index], max_amplitude), -max_amplitude)
    adjusted_mass = mass.apply_step(-amplitude * compute_absorbing_step(baseline, template))
    position = response.trial_positions[:, position_index]
    inversion = baseline.solve_for_mass(adjusted_mass.add_halo(position, amplitude, position_sigma))
    return optimise_mass(inversion, max_step_count=int(np.clip(2 * significance - 3, 2, 12)))


def _has_distinct_last_halo(inversion: Inversion, reference: Inversion) -> bool:
    separation = np.hypot(*(inversion.mass.halos[-1, :2] - reference.mass.halos[-1, :2]))
    return bool(separation > 0.15 * inversion.mass.theta_E)


def _compute_significance(model: MarginalisedModel) -> float:
    """Return the last halo's amplitude in σ, with its position and slope fixed and all else marginalised."""
    parameters, gradient = model.inversion.mass.parameters, model.log_posterior_gradient
    halo_indices = np.arange(len(parameters))[-len(HALO_PARAMETERS) :]
    free_indices = np.delete(np.arange(len(gradient)), np.delete(halo_indices, HALO_AMPLITUDE))
    covariance = np.linalg.inv(model.precision[np.ix_(free_indices, free_indices)])
    index = halo_indices[0]  # the amplitude's index among `free_indices`
    amplitude = parameters[halo_indices[HALO_AMPLITUDE]] + covariance[index] @ gradient[free_indices]
    return float(amplitude / np.sqrt(covariance[index, index]))


def _evaluate_subhalo(
    baseline: LinearisedModel, inversion: Inversion, mode_power: float, blocking_failure: str
) -> SubhaloFit:
    """Score the last halo of `inversion` against `baseline`, which lacks it.

    The score is the smaller of the amplitude's significance and the evidence's, over the root of any `mode_power`
    above 1.
    """
    linearised_model = LinearisedModel(inversion)
    marginalised_model = MarginalisedModel(linearised_model)
    halo_indices = np.arange(len(inversion.mass.parameters))[-len(HALO_PARAMETERS) :]
    delta_log_evidence = linearised_model.log_evidence - baseline.log_evidence
    evidence_significance = np.sqrt(2 * max(delta_log_evidence + SCAN.occam_penalty, 0))
    significance = max(min(_compute_significance(marginalised_model), evidence_significance), 0)
    return SubhaloFit(
        inversion,
        parameters=inversion.mass.parameters[halo_indices],
        errors=np.sqrt(marginalised_model.covariance.diagonal()[halo_indices] * max(mode_power, 1)),
        delta_log_evidence=delta_log_evidence,
        score=float(significance / np.sqrt(max(mode_power, 1))),
        failure_reason=blocking_failure or classify_fit(compute_diagnostics(marginalised_model)),
    )
