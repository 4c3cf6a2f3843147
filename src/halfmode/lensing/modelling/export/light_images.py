"""A fit's source and lens light as unconvolved images, which other modelling codes convolve with the PSF.

Their forward model interpolates an image bilinearly at sub-pixel rays, averages the rays of each pixel, and convolves
with the PSF. The fit differs in two ways: it models the lens light as observed, and it samples broad source splines at
pixel centres. Both differences are removed here by inverting that forward model.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import signal, sparse
from scipy.sparse.linalg import LinearOperator, lsqr

from halfmode.lensing.modelling.derived_quantities import evaluate_source
from halfmode.lensing.modelling.results import LensFit
from halfmode.lensing.modelling.smooth_model import SmoothModel
from halfmode.lensing.modelling.stored_model import compute_source_offset
from halfmode.runtime.errors import InputError

_MAX_SOURCE_GRID_SIDE = 1500
# Source pixels per finest knot spacing: bilinear interpolation then follows a cubic spline to about 1%.
_PIXELS_PER_KNOT = 3
# The LSQR iteration counts that are tried, until the largest error is below this fraction of the image's peak.
# Stopping early is the only regularisation.
_ITERATION_COUNTS, _TOLERANCE = (20, 80, 320, 1280), 0.004


@dataclass(frozen=True, eq=False)
class LightImage:
    """Surface brightness per arcsec², on a grid of `pixel_scale` arcsec whose middle is at `centre` (x, y)."""

    brightness: np.ndarray
    centre: np.ndarray
    pixel_scale: float

    def build_interpolation_matrix(self, positions: np.ndarray) -> sparse.csr_array:
        """Return the matrix from the flat `brightness` to its mean over each row of `positions` (2, count, rays)."""
        shape, point_count, ray_count = self.brightness.shape, *positions.shape[1:]
        indices = (positions - self.centre[:, None, None])[::-1].reshape(2, -1) / self.pixel_scale
        indices += (np.array(shape)[:, None] - 1) / 2
        corners = np.floor(indices).astype(int) + np.array(list(product((0, 1), repeat=2)))[:, :, None]
        is_inside = ((corners >= 0) & (corners < np.array(shape)[:, None])).all(1)
        weights = (1 - abs(corners - indices)).prod(1)[is_inside] / ray_count
        rows = np.nonzero(is_inside)[1] // ray_count
        columns = (corners[:, 0] * shape[1] + corners[:, 1])[is_inside]
        return sparse.csr_array((weights, (rows, columns)), (point_count, self.brightness.size))


def validate_has_model(fit: LensFit) -> None:
    """Raise `InputError` unless `fit` holds a model with its images."""
    if not fit.parameters:
        raise InputError(f"{fit.name} has no model to export ({fit.reason})")
    if not fit.state:
        raise InputError(f"{fit.name} is a summary, without its images; index the fits, and not their `summaries`")


def get_subpixels_per_side(model: SmoothModel) -> int:
    """Return the supersampling factor of the fit, for which the exported images are exact."""
    return round(model.imaging_data.pixel_scale / model.inversion.operator.ray_spacing)


def render_whole_source(fit: LensFit, model: SmoothModel, orientation: np.ndarray) -> LightImage:
    """Return the source wherever the fitted region's rays reach it, in the coordinates `orientation` · (x, y)."""
    rays = np.tensordot(orientation, np.stack(fit.lens.ray_shooting(*_build_subpixel_rays(fit, model))), 1)
    arcs = fit.images["arcs"].astype(float) / model.imaging_data.pixel_scale**2
    return _invert_forward_model(_sample_source(fit, model, orientation), rays, model.imaging_data.psf, arcs)


def _sample_source(fit: LensFit, model: SmoothModel, orientation: np.ndarray) -> LightImage:
    """Evaluate the source's splines on a grid."""
    inversion, offset = model.inversion, compute_source_offset(model.inversion, fit.facts)[:, None]
    rays = inversion.mass.shoot_rays(inversion.operator.ray_positions)
    non_zero_rays = orientation @ (rays[:, evaluate_source(inversion, rays) != 0] + offset)
    lower, upper = non_zero_rays.min(1), non_zero_rays.max(1)
    finest_spacing = min(level.spacing for level in inversion.source.levels if len(level))
    width = float((upper - lower).max()) + 2 * finest_spacing
    side = min(int(_PIXELS_PER_KNOT * width / finest_spacing) + 1, _MAX_SOURCE_GRID_SIDE)
    axis = (np.arange(side) - (side - 1) / 2) * width / side
    positions = np.reshape(np.meshgrid(axis, axis), (2, -1)) + (lower + upper)[:, None] / 2
    brightness = evaluate_source(inversion, orientation.T @ positions - offset).reshape(side, side)
    flux_per_area = (fit.facts.noise or 1.0) / model.imaging_data.pixel_scale**2
    return LightImage(brightness * flux_per_area, (lower + upper) / 2, width / side)


def deconvolve_foreground(fit: LensFit, model: SmoothModel) -> LightImage:
    """Return the light, on the pixel axes, that the PSF turns into all of the model image but the arcs."""
    data, rays = model.imaging_data, _build_subpixel_rays(fit, model)
    observed = (fit.images["model"] - fit.images["arcs"]).astype(float) / data.pixel_scale**2
    initial = np.where(np.isfinite(observed), observed, np.nanpercentile(observed, 1))
    light = LightImage(initial, rays.mean((1, 2)), data.pixel_scale)
    return _invert_forward_model(light, rays, data.psf, observed)


def _build_subpixel_rays(fit: LensFit, model: SmoothModel) -> np.ndarray:
    """Return the (x, y) in arcsec of each ray of each pixel of the fit's images, (2, pixel_count, ray_count)."""
    count = get_subpixels_per_side(model)
    shifts = (np.indices((count, count)).reshape(2, 1, -1) + 0.5) / count - 0.5
    pixels = np.indices(fit.images["model"].shape)[::-1].reshape(2, -1, 1)
    return fit.facts.first_pixel_position[:, None, None] + (pixels + shifts) * model.imaging_data.pixel_scale


def _invert_forward_model(initial: LightImage, rays: np.ndarray, psf: np.ndarray, observed: np.ndarray) -> LightImage:
    """Fit a light image, starting from `initial`, to the finite pixels of `observed` by least squares."""
    matrix, mask = initial.build_interpolation_matrix(rays), np.isfinite(observed)
    sampled_indices = np.unique(matrix.indices)  # rays reach few of a source's pixels
    matrix = matrix[:, sampled_indices]

    def apply_forward(brightness: np.ndarray) -> np.ndarray:
        return signal.fftconvolve((matrix @ brightness).reshape(mask.shape), psf, "same")[mask]

    def apply_adjoint(values: np.ndarray) -> np.ndarray:
        image = np.zeros(mask.shape)
        image[mask] = values
        return matrix.T @ signal.fftconvolve(image, psf[::-1, ::-1], "same").ravel()

    operator = LinearOperator((mask.sum(), matrix.shape[1]), apply_forward, apply_adjoint, dtype=float)
    image, values = initial.brightness.copy(), observed[mask]
    brightness = image.flat[sampled_indices]
    for iteration_count in _ITERATION_COUNTS:
        if abs(apply_forward(brightness) - values).max() < _TOLERANCE * abs(values).max():
            break
        brightness = lsqr(operator, values, atol=0, btol=0, iter_lim=iteration_count, x0=brightness)[0]
    image.flat[sampled_indices] = brightness
    return replace(initial, brightness=image)


def fill_missing_pixels(fit: LensFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the data and the noise map, with finite values in the missing pixels, which `used` excludes."""
    data, noise = fit.images["data"].astype(float), fit.images["noise"].astype(float)
    is_valid = np.isfinite(data) & (noise > 0)
    return np.where(is_valid, data, 0), np.where(is_valid, noise, np.nanmax(noise))
