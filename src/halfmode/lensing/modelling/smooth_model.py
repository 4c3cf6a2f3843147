"""The fit of a smooth model to one field: initial search, masking, noise estimation and full optimisation."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage, signal

from halfmode.lensing.modelling.constraints import Constraints
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.diagnostics import compute_image_snrs
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.initial_search import SearchPriors, compute_counter_image_score, find_initial_models
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.lensing_evidence import add_unlensed_splines, compute_log_evidence_ratio, fit_null_model
from halfmode.lensing.modelling.light import LensLight, fit_lens_light, subtract_lens_light
from halfmode.lensing.modelling.masking import mask_unlensed_objects, upsample_mask
from halfmode.lensing.modelling.noise import NoiseModel, estimate_residual_noise
from halfmode.lensing.modelling.optimiser import (
    LinearisedModel,
    optimise_to_convergence,
    refine_source,
    refit_with_new_source,
    transfer_inversion,
)
from halfmode.lensing.modelling.psf_correction import correct_psf, fit_psf_correction
from halfmode.lensing.modelling.settings import DIAGNOSTICS, MASS, SEARCH, SELECTION, UNCERTAINTY, UNLENSED
from halfmode.lensing.modelling.unlensed_light import render_components
from halfmode.lensing.modelling.unlensed_selection import select_components, try_point_source, update_components
from halfmode.runtime.progress import log


@dataclass(frozen=True, eq=False)
class SmoothModel:
    """A fitted lens with no subhalos.

    `inversion` is on `imaging_data` after whitening by `noise`. `alternative_theta_E` is the Einstein radius in arcsec
    of a distinct solution with comparable evidence, if there is one. `log_evidence_ratio` is that of the lensed model
    against the unlensed one. The PSF of `imaging_data` is the input PSF after `correct_psf` with `psf_correction`.
    """

    imaging_data: ImagingData
    lens_light: LensLight
    noise: NoiseModel
    inversion: Inversion
    alternative_theta_E: float | None = None
    log_evidence_ratio: float = np.nan
    psf_correction: np.ndarray = field(default_factory=lambda: np.zeros(len(UNCERTAINTY.psf_sigmas)))


def render_lensed_source(data: ImagingData, inversion: Inversion) -> np.ndarray:
    """Return the lensed source of an unbinned `inversion`, convolved with the PSF of `data`."""
    unconvolved = inversion.operator.render_unconvolved(inversion.brightness_and_gradient[0])
    return signal.fftconvolve(unconvolved, data.psf, "same")


def render_lens_light_correction(data: ImagingData, inversion: Inversion) -> np.ndarray:
    """Return the lens-light basis of `data`, summed with the coefficients of `inversion`."""
    return np.tensordot(inversion.lens_light_coefficients.astype(np.float32), data.lens_light_basis, 1)


def render_unlensed_light(data: ImagingData, inversion: Inversion) -> np.ndarray:
    """Return the unlensed components and the image-plane splines of `inversion`, through the PSF of `data`."""
    image = render_components(inversion.basis.components, inversion.component_coefficients, data)
    if inversion.unlensed_splines:
        unconvolved = inversion.operator.render_unconvolved(inversion.unlensed_brightness)
        image += signal.fftconvolve(unconvolved, data.psf, "same")
    return image


def fit_smooth_model(
    data: ImagingData,
    light: LensLight,
    priors: SearchPriors,
    min_score: float,
    theta_E_range: tuple[float, float] = (0, np.inf),
) -> SmoothModel | None:
    """Fit `data`, from which `light` is subtracted. Return None if the counter-image score is below `min_score`.

    The fit stops before its slowest stages if the image is clearly not lensed, or if θ_E is outside `theta_E_range`.
    """
    if priors.constraints:  # the search has no unlensed components, so the satellites' light is masked
        satellite_mask = priors.constraints.compute_satellite_mask(data) & data.valid_mask
        data = data.mask_pixels(satellite_mask)
    data, initial_models = _search_with_neighbour_mask(data, priors)
    if not initial_models or compute_counter_image_score(initial_models[0]) < min_score:
        return None
    best, alternatives = _select_initial_model(data, initial_models, priors)
    if priors.constraints and satellite_mask.any():
        data = replace(data, valid_mask=data.valid_mask | satellite_mask)
        best = _add_satellite_light(best, data, initial_models[0], priors.constraints, priors.noise_correlation)
    best = update_components(best, is_source_converged=False)

    # With the arcs modelled, the noise and the lens light can be re-estimated beneath them.
    noise, arc_image = _estimate_noise(data, best, priors.noise_correlation)
    unlensed_image = render_unlensed_light(data, best)
    if priors.has_lens_light:
        unsubtracted = replace(data, pixels=data.pixels + data.lens_light + light.sky_level)
        galaxy_only = replace(unsubtracted, pixels=unsubtracted.pixels - arc_image - unlensed_image)
        light = fit_lens_light(galaxy_only, priors.field_radius)
        data = subtract_lens_light(unsubtracted, light)
    fit_radius = _compute_fit_radius(max(model.mass.theta_E for model in (best, *alternatives)), priors)

    def build_operator(psf_correction: np.ndarray) -> ImagingOperator:
        whitened = noise.whiten(replace(data, psf=correct_psf(data.psf, psf_correction)), arc_image)
        variance = whitened.variance + (UNLENSED.model_error_fraction * unlensed_image) ** 2
        return ImagingOperator(replace(whitened, variance=variance), fit_radius, is_supersampled=True)

    psf_correction = np.zeros(len(UNCERTAINTY.psf_sigmas))
    best = transfer_inversion(build_operator(psf_correction), best)
    best, null, alternative_theta_E = _compare_solutions(best, alternatives)
    ratio = compute_log_evidence_ratio(best, null)
    may_be_lensed = priors.is_lensing_assumed or ratio > -DIAGNOSTICS.min_log_evidence_ratio
    if may_be_lensed and theta_E_range[0] < best.mass.theta_E < theta_E_range[1]:
        best, psf_correction = fit_psf_correction(best, build_operator)
        best = _converge(best)
        ratio = compute_log_evidence_ratio(best, fit_null_model(best, null.source))
        best = _add_contaminants(best)
    data = replace(data, psf=correct_psf(data.psf, psf_correction))
    return SmoothModel(data, light, noise, best, alternative_theta_E, ratio, psf_correction)


def _add_satellite_light(
    best: Inversion, data: ImagingData, binned_model: Inversion, constraints: Constraints, noise_correlation: float
) -> Inversion:
    """Transfer `best` to `data`, in which the satellites are unmasked, and fit their light as unlensed components."""
    noise, arc_image = _estimate_noise(data, binned_model, noise_correlation)
    operator = ImagingOperator(noise.whiten(data, arc_image), best.operator.radius, is_supersampled=True)
    best = transfer_inversion(operator, best)
    for _ in range(3):  # each selection takes one Gauss-Newton step in the components' centres and shapes
        candidates = [*constraints.propose_satellite_light(), *best.basis.components]
        components, _ = select_components(LinearisedModel(best), candidates, UNLENSED.component_penalty, True)
        best = best.replace_components(components)
    return best


def _select_competitive(initial_models: list[Inversion]) -> list[Inversion]:
    """Return the `initial_models`, which are in descending order of evidence, that are not far below the first."""
    return [
        model
        for model in initial_models[:3]
        if model.log_evidence > initial_models[0].log_evidence - SEARCH.max_log_evidence_deficit
    ]


def _limit_step_count(inversion: Inversion, max_step_count: int) -> int:
    """Return 0 if the slope is fixed, and otherwise `max_step_count`.

    No second image constrains the detail in such a lens's bright image, and fitting the mass to it biases θ_E low.
    """
    return 0 if inversion.mass.is_slope_fixed else max_step_count


def _refine_initial_model(operator: ImagingOperator, model: Inversion, max_step_count: int) -> Inversion:
    inversion = transfer_inversion(operator, model).update_prior_variances()
    return refine_source(inversion, max_round_count=1, max_step_count=max_step_count)


def _select_initial_model(
    data: ImagingData, initial_models: list[Inversion], priors: SearchPriors
) -> tuple[Inversion, list[Inversion]]:
    """Fit the initial models on the unbinned pixels. Return the best, and the alternatives that have other radii."""
    models = _select_competitive(initial_models)
    scores = [compute_counter_image_score(model) for model in models]
    noise, arc_image = _estimate_noise(data, models[0], priors.noise_correlation)
    fit_radius = _compute_fit_radius(max(model.mass.theta_E for model in models), priors)
    operator = ImagingOperator(noise.whiten(data, arc_image), fit_radius, is_supersampled=True)
    fits = [_refine_initial_model(operator, model, 3) for model in models]
    # A solution without a counter-image is not a lens, however well its source fits the data.
    multiply_imaged = [fit for fit in fits if compute_image_snrs(fit).min() > DIAGNOSTICS.min_counter_image_snr / 2]
    best = max(multiply_imaged or fits, key=_compute_selection_score)
    log.debug("(θ_E, ln evidence): %s", [(round(fit.mass.theta_E, 2), round(fit.log_evidence)) for fit in fits])
    threshold = _compute_selection_score(best) - 10 - SELECTION.log_evidence_scatter_per_spline * len(best.source)
    alternatives = [model for model, fit in zip(models, fits, strict=True) if _compute_selection_score(fit) > threshold]
    # Without a clear counter-image, or with an improbable mass, this ranking cannot exclude any alternative.
    if max(scores) < SELECTION.min_counter_image_score or best.mass.prior_chi2 > DIAGNOSTICS.max_prior_chi2:
        alternatives = initial_models
    # The slope is measured by the relative stretching of the images, which needs a bright, resolved counter-image.
    model, image_snrs = models[fits.index(best)], compute_image_snrs(best)
    is_counter_image_faint = image_snrs.min() < SELECTION.min_counter_image_fraction * np.hypot(*image_snrs)
    if is_counter_image_faint or scores[0] < SELECTION.min_counter_image_score:
        best = _refine_initial_model(operator, replace(model, mass=model.mass.fix_slope()), 2)
    best = refine_source(best, max_round_count=1, max_step_count=_limit_step_count(best, 3))
    return best, [
        alternative
        for alternative in alternatives
        if alternative is not model and _has_distinct_radius(alternative, model)
    ]


def _has_distinct_radius(first: Inversion, second: Inversion) -> bool:
    return abs(first.mass.theta_E / second.mass.theta_E - 1) > SELECTION.distinct_theta_E_fraction


def _compare_solutions(best: Inversion, alternatives: list[Inversion]) -> tuple[Inversion, Inversion, float | None]:
    """Compare `best` and the binned `alternatives` with the null model, on the pixels of `best`.

    Returns:
        The solution with the highest evidence, the null model, and the θ_E of a distinct solution that is as probable.
        Solutions have image-plane splines unless `best` has no alternative and beats the null model decisively.
    """

    def use_heavy_tails(inversion: Inversion) -> Inversion:
        # Without unlensed light, heavy tails let the mass flatten until a neighbour is singly imaged.
        return replace(inversion, mass=replace(inversion.mass, degrees_of_freedom=MASS.prior_degrees_of_freedom))

    best = refine_source(use_heavy_tails(best).update_prior_variances(), max_round_count=1, max_step_count=0)
    null = fit_null_model(best)
    is_decisive = compute_log_evidence_ratio(best, null) > UNLENSED.decisive_log_evidence_ratio
    solutions = [best]
    for alternative in alternatives:
        mass = alternative.mass.fix_slope() if best.mass.is_slope_fixed else alternative.mass
        solution = _refine_initial_model(best.operator, replace(alternative, mass=mass), max_step_count=3)
        solution = solution.replace_components(best.basis.components)
        if solution.log_evidence > best.log_evidence - SEARCH.max_log_evidence_deficit:
            solutions.append(use_heavy_tails(refine_source(solution, max_round_count=2, max_step_count=1)))
    if is_decisive and len(solutions) == 1:
        return best, null, None
    joint_solutions = [add_unlensed_splines(solution, null) for solution in solutions]
    ratios = [
        compute_log_evidence_ratio(solution, null) - SELECTION.prior_chi2_weight * solution.mass.prior_chi2
        for solution in joint_solutions
    ]
    log.debug(
        "(θ_E, ln evidence ratio): %s",
        [
            (round(fit.mass.theta_E, 2), round(ratio), round(fit.mass.prior_chi2))
            for fit, ratio in zip(joint_solutions, ratios, strict=True)
        ],
    )
    index = int(np.argmax(ratios))
    comparable_radii = [
        solution.mass.theta_E
        for solution, ratio in zip(joint_solutions, ratios, strict=True)
        if ratio > ratios[index] - DIAGNOSTICS.min_log_evidence_ratio
        and _has_distinct_radius(solution, joint_solutions[index])
    ]
    is_decisive = compute_log_evidence_ratio(solutions[index], null) > UNLENSED.decisive_log_evidence_ratio
    return (solutions if is_decisive else joint_solutions)[index], null, next(iter(comparable_radii), None)


def _add_contaminants(converged: Inversion) -> Inversion:
    """Alternate between selecting unlensed components, now on the arcs too, and refitting the source and the mass."""
    best = converged
    for iteration in range(3):
        previous, best = best, update_components(best, is_source_converged=True)
        if iteration == 0 and not best.mass.is_slope_fixed:
            best = try_point_source(best)
        if best.log_evidence < previous.log_evidence + UNLENSED.component_penalty:
            break
        best = refine_source(best, max_round_count=1, max_step_count=_limit_step_count(best, 3))
    if best.log_evidence > converged.log_evidence + UNLENSED.min_restart_delta_log_evidence:
        restarted = _converge(refit_with_new_source(best.operator, best, _limit_step_count(best, 2)))
        return max(best, restarted, key=lambda inversion: inversion.log_evidence)
    return best


def _converge(inversion: Inversion) -> Inversion:
    if inversion.mass.is_slope_fixed:
        return refine_source(inversion.update_prior_variances(), max_round_count=3, max_step_count=0)
    return optimise_to_convergence(inversion)


def _compute_selection_score(inversion: Inversion) -> float:
    """Return ln evidence with additional weight on the mass prior.

    Each solution estimates its own source prior, so ln evidence scatters by tens, which would dominate the mass prior.
    """
    return inversion.log_evidence - SELECTION.prior_chi2_weight * inversion.mass.prior_chi2


def _search_with_neighbour_mask(data: ImagingData, priors: SearchPriors) -> tuple[ImagingData, list[Inversion]]:
    """Search, mask unlensed objects, and search again. Return the data and the initial models that are accepted.

    A wrong mass would classify true arcs as unlensed, so the mask is accepted only if it raises the counter-image
    score, or if it covers only faint objects and barely changes the solution.
    """
    models = find_initial_models(data, priors)
    if not models:
        return data, models
    top_model = max(_select_competitive(models), key=compute_counter_image_score)
    if (object_mask := mask_unlensed_objects(top_model)).any():
        binned_data = top_model.operator.imaging_data
        if priors.constraints and priors.constraints.has_image_position(object_mask, binned_data):
            return data, models
        masked_data = data.mask_pixels(upsample_mask(object_mask, binned_data, data))
        masked_models = find_initial_models(masked_data, priors)
        snr_map = binned_data.compute_snr_map(binned_data.pixels, 0.8)
        score = compute_counter_image_score(top_model)
        masked_score = max(map(compute_counter_image_score, _select_competitive(masked_models)), default=-np.inf)
        are_objects_faint = snr_map[object_mask].max() < 0.5 * snr_map.max()
        is_same_solution = any(
            abs(model.mass.theta_E / top_model.mass.theta_E - 1) < SELECTION.distinct_theta_E_fraction
            for model in masked_models[:1]
        )
        if masked_score > max(score, 10) or (are_objects_faint and is_same_solution and masked_score > score - 3):
            return masked_data, masked_models
    return data, models


def _estimate_noise(data: ImagingData, inversion: Inversion, correlation: float) -> tuple[NoiseModel, np.ndarray]:
    """Return the noise model from the residual of `inversion`, and an image of the arcs.

    For an inversion on binned pixels, the arcs are approximated by the smoothed significant pixels of the data.
    """
    operator, valid_mask = inversion.operator, data.valid_mask
    other_light = render_lens_light_correction(data, inversion) + render_unlensed_light(data, inversion)
    light_subtracted = (data.pixels - other_light) * valid_mask
    snr_map = data.compute_snr_map(light_subtracted, 2.0)
    snr_scatter = 1.48 * np.median(abs(snr_map[valid_mask] - np.median(snr_map[valid_mask])))
    emission_mask = ndimage.binary_dilation(snr_map > 4 * min(snr_scatter, 2.0))
    if not operator.is_supersampled:
        noise = estimate_residual_noise(data, light_subtracted, valid_mask & ~emission_mask, correlation)
        return noise, ndimage.gaussian_filter(light_subtracted, 1.0) * emission_mask
    arc_image = render_lensed_source(data, inversion)
    is_background = np.where(data.radius < operator.radius, arc_image**2 < 4 * data.variance, ~emission_mask)
    return estimate_residual_noise(
        data, light_subtracted - arc_image, valid_mask & is_background, correlation
    ), arc_image


def _compute_fit_radius(theta_E: float, priors: SearchPriors) -> float:
    """Return the fitted region's radius in arcsec. A multiply imaged source has its outer image within about 2 θ_E."""
    return priors.mask_radius or min(priors.field_radius, 2.1 * theta_E + 0.08 * priors.field_radius)
