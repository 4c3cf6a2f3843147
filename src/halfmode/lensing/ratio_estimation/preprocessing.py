"""Preprocess cut-outs and build the network's inputs, identically for simulated and observed lenses.

The lens light and the sky are fitted and subtracted, cosmic rays and bad pixels (NaN) are interpolated from their
neighbours, and pixels outside an annulus are set to zero. The fit also subtracts a little arc flux. That causes no
bias, because the training images are processed in the same way.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from halfmode.imaging.noise import compute_noise_variance
from halfmode.imaging.psf import SIGMA_PER_FWHM
from halfmode.imaging.psf_models import compute_effective_variances
from halfmode.inference.devices import solve_linear_system
from halfmode.lensing.ratio_estimation.image_operations import (
    apply_in_chunks,
    build_pixel_coordinates,
    compute_box_sum,
    compute_runner_up_weight,
    compute_soft_threshold_mask,
    find_top_three,
    measure_noise,
    subtract_sky,
)
from halfmode.lensing.simulation.config import Instrument, LensConfig
from halfmode.lensing.simulation.priors import Prior, compute_midpoint, get_bounds
from halfmode.lensing.simulation.scenes import get_background_rms

LIGHT_FIT_ITERATIONS = 4
SPIKE_SIGMAS, SPIKE_THRESHOLD_WIDTH = 5.0, 0.2
MIN_GALAXY_PEAK_SNR = 20.0


def compute_core_radius(config: LensConfig) -> float:
    """Return the radius of the lens galaxy's core, in pixels."""
    assert config.preparation is not None
    return min(max(config.preparation.inner_radius / config.instrument.pixel_scale, 4.0), config.instrument.pixels / 4)


def _extract_smoothed_core(images: Tensor, core_radius: int) -> Tensor:
    """Return the central square of half-width `core_radius` pixels of each image, box-smoothed and flattened."""
    core = slice(images.shape[-1] // 2 - core_radius, images.shape[-1] // 2 + core_radius)
    return compute_box_sum(images[:, core, core].nan_to_num(0.0, 0.0, 0.0)).flatten(1) / 9


def compute_second_centre_weight(config: LensConfig, images: Tensor) -> Tensor:
    """Return each image's weight for `preprocess_images(second_centre=True)`: 0 unless two pixels tie for the peak."""
    if config.preparation is None:
        return images.new_zeros(len(images))
    light = _extract_smoothed_core(subtract_sky(images), round(compute_core_radius(config)))
    top_values, _ = find_top_three(light)
    return compute_runner_up_weight(top_values)


def _shift_to_galaxy_peak(images: Tensor, background: Tensor, core_radius: int, second_centre: bool) -> Tensor:
    """Shift each image by an integer offset to centre the lens galaxy's peak. Images with no peak are not shifted.

    With `second_centre`, the second-brightest pixel is centred instead.
    """
    side_length, light = images.shape[-1], _extract_smoothed_core(images, core_radius)
    rank = 1 if second_centre else 0
    peak, flat_index = (tensor[:, rank] for tensor in find_top_three(light))
    row, column = flat_index // (2 * core_radius), flat_index % (2 * core_radius)
    is_interior = (torch.minimum(row, column) > 1) & (torch.maximum(row, column) < 2 * core_radius - 2)
    is_galaxy = is_interior & (peak - light.median(1).values > MIN_GALAXY_PEAK_SNR * background)
    row, column = (torch.where(is_galaxy, coordinate, core_radius) for coordinate in (row, column))
    windows = pad(images, (core_radius,) * 4, value=math.nan).unfold(1, side_length, 1).unfold(2, side_length, 1)
    return windows[torch.arange(len(images), device=images.device), row, column]


def _compute_galaxy_moments(images: Tensor, valid_mask: Tensor, radius: float) -> tuple[Tensor, ...]:
    """Return the central galaxy's centroid x, y and second moments xx, xy, yy, within `radius` pixels."""
    x, y = build_pixel_coordinates(images)
    centre_index = images.shape[-1] // 2
    core = slice(max(centre_index - math.ceil(2 * radius), 0), centre_index + math.ceil(2 * radius))
    core_x, core_y, light = x[core, core], y[core, core], (images * valid_mask)[:, core, core]
    # The region above an isophote has that isophote's shape for any radial profile.
    aperture_edge = (torch.hypot(core_x, core_y) - radius).abs() < 1
    isophote_level = light[:, aperture_edge].topk(max(1, int(aperture_edge.sum()) // 10)).values[:, -1]
    excess = (light - isophote_level[:, None, None]).clamp_min(0)
    # sqrt(excess), regularised so that its derivative is finite at zero.
    weights = excess / (excess + 1e-3 * isophote_level.abs()[:, None, None] + 1e-30).sqrt() + 1e-9
    weights = weights * (torch.hypot(core_x, core_y) < radius)
    weights /= weights.sum((1, 2), keepdim=True)

    def compute_weighted_mean(values: Tensor) -> Tensor:
        return (weights * values).sum((1, 2), keepdim=True)

    centre_x, centre_y = compute_weighted_mean(core_x), compute_weighted_mean(core_y)
    dx, dy = core_x - centre_x, core_y - centre_y
    return (
        centre_x,
        centre_y,
        compute_weighted_mean(dx * dx) + 0.1,
        compute_weighted_mean(dx * dy),
        compute_weighted_mean(dy * dy) + 0.1,
    )


def _compute_elliptical_coordinates(images: Tensor, valid_mask: Tensor, core_radius: float) -> tuple[Tensor, Tensor]:
    """Return coordinates, in units of `core_radius` pixels, in which the central galaxy is centred and circular."""
    x, y = build_pixel_coordinates(images)
    centre_x, centre_y, xx, xy, yy = _compute_galaxy_moments(images, valid_mask, core_radius)
    sqrt_determinant = (xx * yy - xy * xy).sqrt()
    norm = core_radius * (sqrt_determinant * (xx + yy + 2 * sqrt_determinant)).sqrt()
    dx, dy = x - centre_x, y - centre_y
    return dx * ((yy + sqrt_determinant) / norm) - dy * (xy / norm), dy * ((xx + sqrt_determinant) / norm) - dx * (
        xy / norm
    )


def _build_light_basis(u: Tensor, v: Tensor) -> Tensor:
    """Return the lens-light basis (image_count, function_count, rows, columns) at elliptical coordinates (u, v).

    It contains a constant sky, radial power laws, and angular terms of orders 1, 2 and 4.
    """
    radius_squared = u * u + v * v + 0.05
    inverse_radius = radius_squared.rsqrt()
    cos, sin = u * inverse_radius, v * inverse_radius
    cos2, sin2 = cos * cos - sin * sin, 2 * cos * sin
    inverse_square = inverse_radius * inverse_radius
    radial = [
        torch.ones_like(u),
        inverse_radius.sqrt(),
        inverse_radius,
        inverse_square,
        inverse_square * inverse_radius,
        inverse_square * inverse_square,
    ]
    angular = [
        cos2 * inverse_radius,
        sin2 * inverse_radius,
        cos2 * inverse_square,
        sin2 * inverse_square,
        cos * inverse_square,
        sin * inverse_square,
    ]
    boxy = [(cos2 * cos2 - sin2 * sin2) * inverse_square, cos2 * sin2 * inverse_square]
    return torch.stack([*radial, *angular, *boxy], 1)


def _fit_lens_light(images: Tensor, valid_mask: Tensor, background: Tensor, core_radius: float) -> Tensor:
    """Return a model of the lens light and sky, from iteratively reweighted least squares.

    Every second row and column is fitted. Positive residuals, such as the arcs, are down-weighted in each iteration.
    """
    basis = _build_light_basis(*_compute_elliptical_coordinates(images, valid_mask, core_radius))
    x, y = build_pixel_coordinates(images)
    fit_mask = (valid_mask & (torch.hypot(x, y) > 0.7 * core_radius))[:, ::2, ::2].flatten(1)
    # The basis is nearly linearly dependent, so in float32 rounding errors would dominate the normal equations.
    design, data = basis[:, :, ::2, ::2].flatten(2).double(), images[:, ::2, ::2].flatten(1).double()
    positive_residual, model = torch.zeros_like(data), data
    for _ in range(LIGHT_FIT_ITERATIONS):
        variance = background[:, None] ** 2 + (0.015 * (model - model.amin(1, keepdim=True))) ** 2
        weighted_design = (
            design
            * (fit_mask / (variance * (1 + (positive_residual * positive_residual / variance) ** 2 / 4)))[:, None]
        )
        normal_matrix = weighted_design @ design.mT
        normal_matrix += torch.diag_embed(1e-6 * normal_matrix.diagonal(dim1=1, dim2=2) + 1e-30)
        coefficients = solve_linear_system(normal_matrix, weighted_design @ data[..., None])
        model = (coefficients.mT @ design)[:, 0]
        positive_residual = (data - model).clamp_min(0)
    return (coefficients.mT.float() @ basis.flatten(2)).view_as(images)


def _compute_point_source_contrast(instrument: Instrument) -> float:
    """Return 1.2 times the ratio of a point source's central pixel to its four neighbours, for the narrowest PSF."""
    sigma = get_bounds(instrument.psf_fwhm)[0] * SIGMA_PER_FWHM / instrument.pixel_scale
    components = compute_effective_variances(sigma, instrument.psf_gaussians)
    return (
        1.2
        * sum(fraction / variance for fraction, variance in components)
        / sum(fraction / variance * math.exp(-0.5 / variance) for fraction, variance in components)
    )


def _detect_spikes(residual: Tensor, variance: Tensor, max_contrast: float) -> Tensor:
    """Return a soft mask of pixels sharper than a point source, such as cosmic rays, dilated by 1 pixel."""
    padded = pad(residual, (1, 1, 1, 1))
    neighbour_mean = (padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]) / 4
    spikes = compute_soft_threshold_mask(
        (residual - max_contrast * neighbour_mean.clamp_min(0)) / variance.sqrt(), SPIKE_SIGMAS, SPIKE_THRESHOLD_WIDTH
    )
    return compute_box_sum(spikes).clamp_max(1)


def _prepare_centred_images(
    config: LensConfig, images: Tensor, background: Tensor, second_centre: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the centred, sky-subtracted images with bad pixels set to zero, and the mask of valid pixels."""
    images = _shift_to_galaxy_peak(subtract_sky(images), background, round(compute_core_radius(config)), second_centre)
    valid_mask = images.isfinite()
    return torch.where(valid_mask, images, 0), valid_mask


def measure_galaxy_axis_ratio(config: LensConfig, images: Tensor, background: Tensor) -> Tensor:
    """Measure the axis ratio of an isophote outside the core, where a disc is visible, and inside the arcs."""
    centred, valid_mask = _prepare_centred_images(config, images, background)
    _, _, xx, xy, yy = (
        moment.flatten() for moment in _compute_galaxy_moments(centred, valid_mask, 1.5 * compute_core_radius(config))
    )
    difference = torch.hypot(xx - yy, 2 * xy)
    return ((xx + yy - difference) / (xx + yy + difference)).sqrt()


def preprocess_images(
    config: LensConfig, images: Tensor, background: Tensor, exposure: Tensor, second_centre: bool = False
) -> Tensor:
    """Return the arcs: `images` (image_count, rows, columns) in e⁻/s, centred, cleaned and without lens light.

    `background` is each image's noise rms in e⁻/s, and `exposure` is in seconds. `config` needs a [preparation]
    section.
    """
    assert config.preparation is not None
    inner_radius = config.preparation.inner_radius / config.instrument.pixel_scale
    images, valid_mask = _prepare_centred_images(config, images, background, second_centre)
    lens_light = _fit_lens_light(images, valid_mask, background, compute_core_radius(config))
    residual = (images - lens_light) * valid_mask
    variance = compute_noise_variance(lens_light, background[:, None, None], exposure[:, None, None])
    pixel_weights = valid_mask * (
        1 - _detect_spikes(residual, variance, _compute_point_source_contrast(config.instrument))
    )
    interpolated = compute_box_sum(compute_box_sum(residual * pixel_weights)) / (
        compute_box_sum(compute_box_sum(pixel_weights)) + 0.5
    )
    radius = torch.hypot(*build_pixel_coordinates(images))
    annulus = (radius >= inner_radius) & (radius <= images.shape[-1] / 2)
    return torch.lerp(interpolated, residual, pixel_weights) * annulus


def count_conditions(config: LensConfig) -> int:
    """Return the number of scalars appended to the encoder's features: the noise level and `preparation.known`."""
    return 0 if config.preparation is None else 1 + len(config.preparation.known)


def get_typical_noise(config: LensConfig) -> tuple[float, float]:
    """Return the background rms (e⁻/s) and the exposure (s) at the midpoints of their priors."""
    midpoints = {name: compute_midpoint(value) for name, value in config.scalars().items()}
    return float(get_background_rms(config, midpoints)), midpoints["instrument.exposure"]


def _has_variable_depth(config: LensConfig) -> bool:
    names = "background_rms", "sky_brightness", "exposure", "read_noise", "zero_point"
    return any(isinstance(getattr(config.instrument, name), Prior) for name in names)


def build_network_inputs(
    config: LensConfig, images: Tensor, lens_metadata: Mapping[str, np.ndarray], second_centre: bool = False
) -> tuple[Tensor, Tensor]:
    """Return (images, conditions) for `LensNetwork`. `lens_metadata` has one array for each config key.

    The columns of conditions are the background rms, the exposure, and `count_conditions` scaled values.
    """
    typical_noise = images.new_tensor(get_typical_noise(config)).expand(len(images), 2)
    if config.preparation is None:
        return images, typical_noise
    exposure = images.new_tensor(lens_metadata["instrument.exposure"])
    typical_background, _ = typical_noise.unbind(1)
    background = measure_noise(images)[0].nan_to_num(1.0) if _has_variable_depth(config) else typical_background
    arcs = apply_in_chunks(
        partial(preprocess_images, config, second_centre=second_centre), images, background, exposure
    )
    conditions = [2 * (background / typical_background).log()]
    for name in config.preparation.known:
        low, high = get_bounds(config.scalars()[name])
        conditions.append(images.new_tensor((2 * lens_metadata[name] - low - high) / max(high - low, 1e-2)))
    return arcs, torch.stack([background, exposure, *conditions], 1)


def preprocess_image_array(
    config: LensConfig, images: np.ndarray, lens_metadata: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return `images` as the network receives them, as a NumPy array."""
    return build_network_inputs(config, torch.tensor(images), lens_metadata)[0].numpy()
