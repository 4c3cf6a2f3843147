"""Detect lenses that are further off centre than a model's simulations, or wrapped periodically across the edges.

The thresholds are derived from the config, so they apply to any stored model.
"""

import math

import numpy as np
import torch
from torch import Tensor

from halfmode.lensing.ratio_estimation.image_operations import (
    apply_in_chunks,
    apply_signed_log,
    bin_pixels,
    build_pixel_coordinates,
    compute_box_sum,
    subtract_sky,
)
from halfmode.lensing.ratio_estimation.preprocessing import MIN_GALAXY_PEAK_SNR, compute_core_radius
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import Scalar, compute_midpoint, get_bounds

# Pixels above this signal-to-noise ratio are compressed logarithmically, so that no knot or cosmic ray dominates.
COMPRESSION_SNR = 5.0
RELATIVE_RING_WIDTH = 0.15
# Halos with no compensating mass sheet can enlarge the Einstein ring by this factor.
MAX_RING_ENLARGEMENT = 1.5
# Lower limits on `_compute_ring_response_ratio`; the second applies to images with periodic edges.
MIN_RING_RESPONSE_RATIO, MIN_WRAPPED_RING_RESPONSE_RATIO = 0.85, 0.95


def find_centring_errors(config: LensConfig, images: Tensor, noise: Tensor) -> list[str]:
    """Return a description of each image's centring error, or "". `noise` is each image's background rms."""
    snr_images = subtract_sky(images).nan_to_num(0.0, 0.0, 0.0).clamp_min(0) / noise.nan_to_num(math.inf)[:, None, None]
    return (
        _find_ring_centring_errors(config, snr_images)
        if config.lens_light is None
        else _find_galaxy_centring_errors(config, snr_images)
    )


def _compute_max_offset(config: LensConfig, *offsets: Scalar) -> float:
    """Return the largest absolute value that the priors of `offsets` (arcsec) allow, in pixels."""
    return max(abs(bound) for offset in offsets for bound in get_bounds(offset)) / config.instrument.pixel_scale


def _compute_chebyshev_distance(images: Tensor) -> Tensor:
    """Return max(|x|, |y|) of each pixel, in pixels from the image centre."""
    x, y = build_pixel_coordinates(images)
    return torch.maximum(x.abs(), y.abs())


def _compute_kernel_radii(side_length: int, device: torch.device) -> Tensor:
    """Return the radii (pixels, in FFT order) at which to sample a circular kernel for `_convolve_fft`."""
    lags = torch.fft.fftfreq(side_length, 1 / side_length, device=device)
    return torch.hypot(lags[:, None], lags)


def _convolve_fft(images: Tensor, kernels: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
    """Convolve each image with each kernel, and return (image_count, kernel_count, selected `rows`, columns).

    The convolution is periodic for kernels of the images' size, and zero-padded for kernels of twice that size.
    """
    side_length, fft_size = images.shape[-1], kernels.shape[-1]
    # Transposed, so that each FFT runs along contiguous memory.
    spectra = torch.fft.fft(torch.fft.rfft(images, fft_size).mT.contiguous(), fft_size)
    kernel_spectra = torch.fft.rfft2(kernels).mT.contiguous()
    filtered = [
        torch.fft.ifft(spectra * kernel_spectrum)[..., :side_length][..., rows] for kernel_spectrum in kernel_spectra
    ]
    return torch.fft.irfft(torch.stack(filtered, 1).mT.contiguous(), fft_size)[..., :side_length]


def _find_galaxy_centring_errors(config: LensConfig, snr_images: Tensor) -> list[str]:
    """Locate each lens galaxy, as the peak near the centre of the brightest disc of radius θ_E, and test its offset."""
    pixel_scale, compressed = config.instrument.pixel_scale, apply_signed_log(snr_images / COMPRESSION_SNR)
    einstein_radius = compute_midpoint(config.lens.theta_E) / pixel_scale
    disc = torch.sigmoid(12 - 10 * _compute_kernel_radii(2 * snr_images.shape[-1], snr_images.device) / einstein_radius)
    disc_centre_index = _convolve_fft(compressed, disc[None]).flatten(1).argmax(1)[:, None]
    x, y, distance = (
        grid.flatten() for grid in (*build_pixel_coordinates(snr_images), _compute_chebyshev_distance(snr_images))
    )
    smoothed = compute_box_sum(compute_box_sum(compressed)).flatten(1) / 81
    peak, peak_index = (
        smoothed * (torch.hypot(x - x[disc_centre_index], y - y[disc_centre_index]) < max(einstein_radius / 2, 1))
    ).max(1)

    max_prior_offset = _compute_max_offset(config, config.lens.center_x, config.lens.center_y) + 2
    max_offset = (
        max_prior_offset if config.preparation is None else max(max_prior_offset, compute_core_radius(config) - 2)
    )
    # If the arcs are brighter than the galaxy, `peak_index` may be on an arc. The galaxy is then a local central peak.
    has_central_peak = distance[(smoothed * (distance <= max_prior_offset + 1)).argmax(1)] <= max_prior_offset
    is_off_centre = (
        (distance[peak_index] > max_offset)
        & ~has_central_peak
        & (peak > math.log1p(MIN_GALAXY_PEAK_SNR / COMPRESSION_SNR))
    )
    offsets = (pixel_scale * torch.hypot(x, y)[peak_index]).tolist()
    remedy = f"and the model allows {max_offset * pixel_scale:.2g}″; give its column and row"
    return [
        f"the lens galaxy is {offset:.2g}″ off centre, {remedy}" if has_error else ""
        for has_error, offset in zip(is_off_centre.tolist(), offsets, strict=True)
    ]


def _find_ring_centring_errors(config: LensConfig, snr_images: Tensor) -> list[str]:
    """Test images with no lens light, by whether a ring filter responds most strongly near the image centre."""
    binned_images, has_periodic_edges = (
        apply_signed_log(bin_pixels(snr_images) / COMPRESSION_SNR),
        _has_periodic_edges(snr_images),
    )
    is_off_centre = _compute_ring_response_ratio(config, binned_images, wrap=False) < MIN_RING_RESPONSE_RATIO
    is_wrapped = has_periodic_edges.clone()
    if has_periodic_edges.any():
        is_wrapped[has_periodic_edges] = (
            _compute_ring_response_ratio(config, binned_images[has_periodic_edges], wrap=True)
            < MIN_WRAPPED_RING_RESPONSE_RATIO
        )
    messages = "its arcs wrap across the image edges", "its arcs are not centred in the image"
    return np.select([is_wrapped.cpu().numpy(), is_off_centre.cpu().numpy()], messages, "").tolist()


def _compute_ring_response_ratio(config: LensConfig, binned_images: Tensor, wrap: bool) -> Tensor:
    """Divide the largest ring-filter response near the image centre by the largest response at any position.

    `binned_images` are binned 2×2. With `wrap`, their boundaries are periodic.
    """
    kernel_radii = _compute_kernel_radii(binned_images.shape[-1] * (1 if wrap else 2), binned_images.device)
    min_radius, max_radius = (bound / (2 * config.instrument.pixel_scale) for bound in get_bounds(config.lens.theta_E))

    def compute_max_response(low: float, high: float, centre_mask: Tensor) -> Tensor:
        radii = np.geomspace(low, high, 1 + math.ceil(math.log(high / low) / RELATIVE_RING_WIDTH))
        scaled_distance = torch.stack(
            [(kernel_radii - radius) / max(RELATIVE_RING_WIDTH * radius, 1) for radius in radii]
        )
        ring_filters = torch.exp(-0.5 * scaled_distance**2) - 0.3 * torch.exp(-0.07 * scaled_distance**2)
        row_mask = centre_mask.any(1)
        responses = apply_in_chunks(lambda chunk: _convolve_fft(chunk, ring_filters, row_mask).amax(1), binned_images)
        return (responses * centre_mask[row_mask]).amax((1, 2)).clamp_min(0)

    max_lens_offset, max_source_offset = (
        _compute_max_offset(config, component.center_x, component.center_y)
        for component in (config.lens, config.source)
    )
    central_mask = _compute_chebyshev_distance(binned_images) <= (max_lens_offset + max_source_offset) / 2 + max(
        0.1 * max_radius, 1
    )
    max_central_radius = max_radius if wrap else MAX_RING_ENLARGEMENT * max_radius
    return compute_max_response(min_radius, max_central_radius, central_mask) / compute_max_response(
        min_radius, max_radius, torch.ones_like(central_mask)
    )


def _has_periodic_edges(snr_images: Tensor) -> Tensor:
    """Return whether an arc continues across opposite edges of each image as smoothly as between adjacent rows."""
    arc_threshold = (0.02 * snr_images.amax((1, 2))).clamp_min(8)
    is_periodic = []
    for rows in (snr_images, snr_images.mT):
        first_row, last_row = rows[:, 0], rows[:, -1]
        interior_differences = (first_row - rows[:, 1]).square() + (last_row - rows[:, -2]).square()
        is_continuous = (first_row - last_row).square().sum(1) < 1.5 * interior_differences.sum(1)
        is_periodic.append(is_continuous & (torch.minimum(first_row, last_row).amax(1) > arc_threshold))
    return is_periodic[0] | is_periodic[1]
