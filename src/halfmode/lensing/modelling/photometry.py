"""Total fluxes and half-light radii of the unlensed source and of the lens galaxy.

Fluxes are in units of the median noise, and radii in arcsec.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft, optimize, special

from halfmode.lensing.modelling.derived_quantities import evaluate_source, find_source_region
from halfmode.lensing.modelling.results import Estimate
from halfmode.lensing.modelling.smooth_model import SmoothModel, render_lens_light_correction

_SOURCE_GRID_SIDE = 200
# The aperture's radius, and the two that bracket it, in half-widths of the region in which the source is detected.
_SOURCE_APERTURES = 1.0, 1.4, 2.0
# The upper bound is de Vaucouleurs' profile. In a lens's small field, a higher index is degenerate with the sky.
_SERSIC_INDEX_RANGE = 0.4, 4.0
# The fraction of its brightness by which a galaxy is expected to depart from a Sérsic profile.
_SERSIC_MODEL_ERROR = 0.05
# The Sérsic cusp is integrated over this many sub-pixels per side, in the pixels within this radius of the centre.
_CUSP_SUBPIXELS, _CUSP_RADIUS_PIXELS = 9, 3.0


@dataclass(frozen=True)
class Photometry:
    """A galaxy's total flux, and its half-light radius in arcsec."""

    flux: Estimate
    half_light_radius: Estimate


def measure_source(model: SmoothModel, magnification: Estimate) -> Photometry | None:
    """Measure the source by its circular curve of growth. Return None if its flux is not positive.

    The errors combine that of the magnification, which rescales the source plane, with half of the change between a
    smaller and a larger aperture, since the source's faint outskirts are degenerate with the lens light.
    """
    region_centre, half_width, threshold = find_source_region(model.inversion)
    offsets = np.linspace(-1, 1, _SOURCE_GRID_SIDE) * half_width * _SOURCE_APERTURES[-1]
    positions = (np.stack(np.meshgrid(offsets, offsets)) + region_centre[:, None, None]).reshape(2, -1)
    brightness = evaluate_source(model.inversion, positions)
    weights = np.where(brightness >= threshold, brightness, 0)
    if weights.sum() <= 0:
        return None
    radii = np.hypot(*(positions - (positions @ weights / weights.sum())[:, None]))
    order = np.argsort(radii)
    growth_curve = np.cumsum(brightness[order]) * ((offsets[1] - offsets[0]) / model.imaging_data.pixel_scale) ** 2
    fluxes = np.interp(half_width * np.array(_SOURCE_APERTURES), radii[order], growth_curve)
    if fluxes[1] <= 0:
        return None
    half_light_radii = radii[order][(growth_curve >= fluxes[:, None] / 2).argmax(1)]
    area_error = magnification.std / magnification.mean
    return Photometry(
        Estimate(float(fluxes[1]), float(np.hypot(area_error * fluxes[1], np.ptp(fluxes) / 2))),
        Estimate(
            float(half_light_radii[1]),
            float(np.hypot(area_error / 2 * half_light_radii[1], np.ptp(half_light_radii) / 2)),
        ),
    )


def measure_lens_galaxy(model: SmoothModel) -> Photometry | None:
    """Fit a PSF-convolved Sérsic profile and a sky level to the lens light. Return None if there is no such galaxy.

    The radius is the geometric mean of the half-light ellipse's semi-axes. The errors combine the formal ones with
    all of the flux that the profile extrapolates beyond the data, where a real galaxy may have any other profile.
    """
    data, light = model.imaging_data, model.lens_light
    if not light.amplitudes.any():
        return None
    field_radius = len(data.pixels) / 2 * data.pixel_scale
    is_modelled = data.radius < model.inversion.operator.radius
    image = data.lens_light + np.where(is_modelled, render_lens_light_correction(data, model.inversion), data.pixels)
    mask = data.valid_mask & (data.radius < field_radius)
    values = image[mask]
    sigma = np.sqrt(data.variance[mask] + (_SERSIC_MODEL_ERROR * data.lens_light[mask]) ** 2)
    render_profile = lru_cache(maxsize=4)(_SersicRenderer(model).render)

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        log_flux, log_radius, sersic_index, sky_level = parameters.tolist()
        return (np.exp(log_flux) * render_profile(np.exp(log_radius), sersic_index)[mask] + sky_level - values) / sigma

    initial = [np.log(max(data.lens_light.sum(), 1)), np.log(field_radius / 4), 3.0, 0.0]
    lower = [-np.inf, np.log(data.pixel_scale / 4), _SERSIC_INDEX_RANGE[0], -np.inf]
    upper = [np.inf, np.log(4 * field_radius), _SERSIC_INDEX_RANGE[1], np.inf]
    solution = optimize.least_squares(
        compute_residuals, initial, bounds=(lower, upper), loss="soft_l1", diff_step=1e-3, ftol=1e-4, max_nfev=30
    )
    if not solution.success or solution.active_mask[1]:
        return None
    (flux, radius), sersic_index = np.exp(solution.x[:2]), solution.x[2]
    formal_errors = np.sqrt(np.linalg.pinv(solution.jac.T @ solution.jac).diagonal())
    shape, b = 2 * sersic_index, special.gammaincinv(2 * sersic_index, 0.5)
    data_radius = np.sqrt(mask.sum() / np.pi) * data.pixel_scale
    extrapolation_error = special.gammaincc(shape, b * (data_radius / radius) ** (1 / sersic_index))
    log_radius_error = sersic_index * np.log(b / special.gammaincinv(shape, (1 - extrapolation_error) / 2))
    return Photometry(
        Estimate(float(flux), float(flux * np.hypot(formal_errors[0], extrapolation_error))),
        Estimate(float(radius), float(radius * np.hypot(formal_errors[1], log_radius_error))),
    )


class _SersicRenderer:
    """Renders PSF-convolved Sérsic profiles with the centre and the mean ellipticity of a model's lens light."""

    def __init__(self, model: SmoothModel) -> None:
        data, light = model.imaging_data, model.lens_light
        e1, e2 = light.compute_mean_ellipticity(model.inversion.operator.radius)
        to_circular = np.array([[1 - e1, -e2], [-e2, 1 + e1]]) / np.sqrt(1 - e1**2 - e2**2)
        positions = data.grid - light.offset[:, None, None]
        self._cusp_mask = np.hypot(*positions) < _CUSP_RADIUS_PIXELS * data.pixel_scale
        shifts = ((np.arange(_CUSP_SUBPIXELS) + 0.5) / _CUSP_SUBPIXELS - 0.5) * data.pixel_scale
        cusp_positions = positions[:, self._cusp_mask, None] + np.reshape(np.meshgrid(shifts, shifts), (2, 1, -1))
        self._radii, self._cusp_radii = (
            np.hypot(*np.tensordot(to_circular, points, 1)) for points in (positions, cusp_positions)
        )
        self._pixel_area, margin = data.pixel_scale**2, len(data.psf) // 2
        self._fft_shape = [fft.next_fast_len(side + 2 * margin, real=True) for side in data.pixels.shape]
        self._psf_spectrum = fft.rfft2(data.psf, self._fft_shape)
        self._window = tuple(slice(margin, margin + side) for side in data.pixels.shape)

    def render(self, half_light_radius: float, sersic_index: float) -> np.ndarray:
        """Return the image of a profile whose total flux is 1."""
        b = special.gammaincinv(2 * sersic_index, 0.5)
        image, cusp = (
            np.exp(-b * (radii / half_light_radius) ** (1 / sersic_index)) for radii in (self._radii, self._cusp_radii)
        )
        image[self._cusp_mask] = cusp.mean(1)
        total = np.pi * half_light_radius**2 * special.gamma(2 * sersic_index + 1) / b ** (2 * sersic_index)
        convolved = fft.irfft2(fft.rfft2(image, self._fft_shape) * self._psf_spectrum, self._fft_shape)
        return convolved[self._window] * self._pixel_area / total
