"""The fit of one observation: trials at several centres and field radii, and classification."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from halfmode.imaging.observation import Observation
from halfmode.lensing.modelling.constraints import Constraints, estimate_theta_E
from halfmode.lensing.modelling.data import compute_beam_area
from halfmode.lensing.modelling.diagnostics import FitDiagnostics, classify_fit, compute_diagnostics
from halfmode.lensing.modelling.fit_config import FitConfig
from halfmode.lensing.modelling.initial_search import SearchPriors
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.preprocessing import find_lens_galaxy, prepare_imaging_data
from halfmode.lensing.modelling.settings import DIAGNOSTICS, FIELD, MASS, SEARCH, SELECTION
from halfmode.lensing.modelling.smooth_model import SmoothModel, fit_smooth_model


@dataclass(frozen=True, eq=False)
class FitTrial:
    """A classified fit at one centre and field radius.

    `origin_index` is the (row, column) in the observation of the first pixel of `model.imaging_data`.
    `failure_reason` is empty for a good fit.
    """

    model: SmoothModel
    origin_index: tuple[int, int]
    marginalised_model: MarginalisedModel
    diagnostics: FitDiagnostics
    failure_reason: str


def fit_best_trial(
    observation: Observation,
    psf: np.ndarray,
    centre: tuple[float, float],
    theta_E: float | None,
    is_lens_light_subtracted: bool,
    config: FitConfig | None = None,
) -> FitTrial | None:
    """Try field radii until one shows multiple images, and return the best trial, or None if none finds a lens.

    `centre` (row, column) and `theta_E` (arcsec) are the user's approximate values. The positions in `config` are
    measured from `centre`, and must be numbers instead of a region file.
    """
    constraints = Constraints(config, np.zeros(2)) if config and config != FitConfig() else None
    theta_E = estimate_theta_E(constraints.config, theta_E) if constraints else theta_E
    pixel_scale = observation.pixel_scale
    galaxy_centre = None if is_lens_light_subtracted else find_lens_galaxy(observation, psf, centre)
    centre_hypotheses = [(galaxy_centre or centre, galaxy_centre is not None)]
    if galaxy_centre and np.hypot(*np.subtract(galaxy_centre, centre)) * pixel_scale > FIELD.max_galaxy_offset:
        centre_hypotheses.append((centre, False))  # the peak may be an arc around a dark or subtracted lens
    best = None
    for radius_index, field_radius in enumerate(_iterate_field_radii(observation, theta_E)):
        min_score = -np.inf if radius_index == 0 else FIELD.min_retry_score
        for trial_centre, has_lens_light in centre_hypotheses:
            trial_constraints = constraints and constraints.move_origin(np.subtract(trial_centre, centre), pixel_scale)
            run_trial = partial(_run_trial, observation, psf, trial_centre, has_lens_light, trial_constraints)
            min_theta_E, max_theta_E = (field_radius * ratio for ratio in FIELD.suitable_theta_E_range)
            trial = run_trial(field_radius, theta_E, min_score, (min_theta_E, max_theta_E))
            if trial and not min_theta_E < (fitted_theta_E := trial.model.inversion.mass.theta_E) < max_theta_E:
                resized = run_trial(FIELD.radius_in_einstein_radii * fitted_theta_E, fitted_theta_E, 0.0)
                if resized and not resized.failure_reason and _has_same_radius(resized, fitted_theta_E):
                    trial = resized
                else:
                    completed = (
                        run_trial(field_radius, theta_E, min_score) if trial.diagnostics.is_multiply_imaged else trial
                    )
                    trial = _select_better_trial(completed, resized)
            best = _select_better_trial(best, trial)
        if best is not None and best.diagnostics.is_multiply_imaged:
            break
    return best


def _has_same_radius(trial: FitTrial, theta_E: float) -> bool:
    return abs(trial.model.inversion.mass.theta_E / theta_E - 1) < SELECTION.distinct_theta_E_fraction


def _select_better_trial(current: FitTrial | None, candidate: FitTrial | None) -> FitTrial | None:
    """Accept `candidate` if it is good, and has clearly more evidence of lensing than `current` and than a good fit.

    Without this margin, each additional trial would be another chance of a false positive.
    """
    if current is None or candidate is None:
        return current or candidate
    margin = DIAGNOSTICS.min_log_evidence_ratio
    is_better = candidate.model.log_evidence_ratio > max(current.model.log_evidence_ratio, margin) + margin
    return candidate if is_better and not candidate.failure_reason else current


def _iterate_field_radii(observation: Observation, theta_E: float | None) -> Iterator[float]:
    """Yield field radii in arcsec: the most probable one, and then the distinct others that suit the image."""
    first_radius = FIELD.default_radius if theta_E is None else FIELD.radius_in_einstein_radii * theta_E
    first_radius = min(first_radius, FIELD.max_radius_pixels * observation.pixel_scale)
    yield first_radius
    max_radius = min(0.7 * min(observation.pixels.shape), FIELD.max_radius_pixels) * observation.pixel_scale
    for radius in (FIELD.default_radius, FIELD.small_radius, min(FIELD.large_radius, max_radius)):
        suits_image = 15 < radius / observation.pixel_scale < 0.9 * min(observation.pixels.shape)
        if suits_image and not 0.75 < radius / first_radius < 1.33:
            yield radius


def _run_trial(
    observation: Observation,
    psf: np.ndarray,
    centre: tuple[float, float],
    has_lens_light: bool,
    constraints: Constraints | None,
    field_radius: float,
    initial_theta_E: float | None,
    min_score: float,
    theta_E_range: tuple[float, float] = (0, np.inf),
) -> FitTrial | None:
    """Fit one field. Return None if its size is unsuitable, or if its counter-image score is below `min_score`."""
    mask_radius = constraints.config.mask.radius if constraints else None
    field_radius = max(field_radius, 12 * observation.pixel_scale, mask_radius or 0)
    if field_radius > FIELD.max_radius_pixels * observation.pixel_scale:
        return None
    rows, columns = np.nonzero(observation.usable)
    distances = np.hypot(rows - centre[0], columns - centre[1]) * observation.pixel_scale
    if (distances < 0.8 * field_radius).sum() < FIELD.min_pixel_count:
        return None
    data, light, origin_index = prepare_imaging_data(observation, psf, centre, field_radius, has_lens_light)
    if constraints:
        constraints = constraints.move_origin(np.add(origin_index, data.centre) - centre, observation.pixel_scale)
    min_ratio, max_ratio = SEARCH.theta_E_range
    is_in_search_range = initial_theta_E is not None and min_ratio < initial_theta_E / field_radius < max_ratio
    centre_sigma_fraction = MASS.centre_sigma_fraction if has_lens_light else MASS.dark_lens_centre_sigma_fraction
    priors = SearchPriors(
        field_radius,
        has_lens_light,
        light_ellipticity=light.compute_mean_ellipticity(field_radius / 3),
        centre_sigma=field_radius * centre_sigma_fraction,
        theta_E=initial_theta_E if is_in_search_range else None,
        noise_correlation=observation.correlation,
        constraints=constraints,
    )
    if (model := fit_smooth_model(data, light, priors, min_score, theta_E_range)) is None:
        return None
    marginalised_model = MarginalisedModel(LinearisedModel(model.inversion))
    diagnostics = replace(
        compute_diagnostics(marginalised_model),
        alternative_theta_E=model.alternative_theta_E,
        log_evidence_ratio=model.log_evidence_ratio,
        is_lensing_assumed=priors.is_lensing_assumed,
        psf_correction=tuple(model.psf_correction.tolist()),
        psf_width_factor=float(np.sqrt(compute_beam_area(model.imaging_data.psf) / compute_beam_area(psf))),
    )
    return FitTrial(model, origin_index, marginalised_model, diagnostics, classify_fit(diagnostics))
