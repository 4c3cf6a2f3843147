"""The halo masses that a fit could detect, as maps, and upper limits on the mass at one position."""

import numpy as np
from scipy.interpolate import NearestNDInterpolator
from scipy.stats import truncnorm

from halfmode.lensing.modelling.derived_quantities import compute_fit_window, interpolate_to_pixels
from halfmode.lensing.modelling.follow_up_settings import FOLLOW_UP
from halfmode.lensing.modelling.mass import compute_deflections
from halfmode.lensing.modelling.nfw_profile import NfwPlane
from halfmode.lensing.modelling.settings import RESPONSE, SCAN, UNCERTAINTY
from halfmode.lensing.modelling.subhalo_response import SubhaloResponse, compute_marginal_power

_LIMIT_PROBABILITY = 0.95


def _compute_filter_outputs(response: SubhaloResponse, halos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the matched filter's (y, H) for the template of each `DEFLECTOR` record in `halos`."""
    model, outputs = response.marginalised_model, []
    linearised_model = model.linearised_model
    for start in range(0, len(halos), RESPONSE.template_batch_size):
        batch = halos[start : start + RESPONSE.template_batch_size, None]
        alpha = compute_deflections(batch, linearised_model.image_plane_positions)
        templates = linearised_model.compute_image_perturbations(alpha)
        projection, data_products = model.project_templates(templates)
        outputs.append([data_products, compute_marginal_power(templates, projection)])
    data_products, powers = np.hstack(outputs).astype(float)
    return data_products, powers


def compute_m200_thresholds(response: SubhaloResponse, plane: NfwPlane, mode_power: float) -> np.ndarray:
    """Return the M200 in M☉, at each trial position, of the CDM halo whose S/N is `SCAN.half_completeness_snr`."""
    log_masses, position_count = np.array(FOLLOW_UP.map_log_masses), response.trial_positions.shape[1]
    halos = np.tile(plane.build_cdm_deflectors(10**log_masses), (position_count, 1))
    halos["x"], halos["y"] = response.trial_positions[:, :, None]
    log_snrs = np.log10(_compute_filter_outputs(response, halos.ravel())[1].reshape(halos.shape)) / 2
    log_snrs -= np.log10(SCAN.half_completeness_snr * np.sqrt(max(mode_power, 1)))
    # Interpolate in the segment that contains the threshold, or extrapolate the nearest one.
    segments, positions = (log_snrs[:, 1:-1] < 0).sum(1), np.arange(position_count)
    # The floor on the slope keeps the extrapolation finite where the smooth mass absorbs a massive halo.
    slopes = np.maximum((np.diff(log_snrs) / np.diff(log_masses))[positions, segments], 0.1)
    return 10 ** (log_masses[segments] - log_snrs[positions, segments] / slopes)


def render_sensitivity_map(response: SubhaloResponse, thresholds: np.ndarray, arc_mask: np.ndarray) -> np.ndarray:
    """Interpolate `thresholds` at the trial positions onto the fit's pixels, in the search region and `arc_mask`."""
    inversion, positions = response.marginalised_model.inversion, response.trial_positions
    data, window = inversion.operator.imaging_data, compute_fit_window(inversion)
    image = interpolate_to_pixels(data, window, positions, thresholds)
    is_outside_hull = np.isnan(image)
    image[is_outside_hull] = NearestNDInterpolator(positions.T, thresholds)(*data.grid[:, *window][:, is_outside_hull])
    return np.where(render_search_region(response) | arc_mask, image, np.nan)


def render_search_region(response: SubhaloResponse) -> np.ndarray:
    """Return the mask of the fit's pixels whose neighbouring trial positions are all searched."""
    inversion, values = response.marginalised_model.inversion, np.where(response.search_mask, 0.0, np.nan)
    data, window = inversion.operator.imaging_data, compute_fit_window(inversion)
    return np.isfinite(interpolate_to_pixels(data, window, response.trial_positions, values))


def compute_amplitude_limit(amplitude: float, error: float) -> float:
    """Return the 95% upper limit from a normal likelihood, with a uniform prior on positive amplitudes.

    A negative estimate is raised to 0, so that an error of the model cannot give a limit below the sensitivity.
    """
    amplitude, error = max(amplitude, 0), error * UNCERTAINTY.uncertainty_inflation
    return float(truncnorm.ppf(_LIMIT_PROBABILITY, -amplitude / error, np.inf, amplitude, error))


def compute_m200_limit(
    response: SubhaloResponse, plane: NfwPlane, position: np.ndarray, mode_power: float, min_snr: float
) -> float:
    """Return the 95% upper limit on the M200 of a CDM halo at `position`, with a prior that is uniform in its S/N.

    It is at least the M200 whose S/N is `min_snr`.
    """
    log_masses = np.linspace(*FOLLOW_UP.limit_log_mass_grid)
    halos = plane.build_cdm_deflectors(10**log_masses)
    halos["x"], halos["y"] = position
    data_products, powers = _compute_filter_outputs(response, halos)
    variance_factor = UNCERTAINTY.uncertainty_inflation**2 * max(mode_power, 1)
    log_likelihood = (np.maximum(data_products, 0) - powers / 2) / variance_factor
    likelihood, snr_steps = np.exp(log_likelihood - log_likelihood.max()), abs(np.diff(np.sqrt(powers)))
    cumulative = np.cumsum([0, *(likelihood[1:] + likelihood[:-1]) * snr_steps])
    min_log_mass = np.interp(min_snr, np.maximum.accumulate(np.sqrt(powers)), log_masses)
    return float(10 ** max(np.interp(_LIMIT_PROBABILITY, cumulative / cumulative[-1], log_masses), min_log_mass))
