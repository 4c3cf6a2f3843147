"""The noise model that is estimated from a fit's residual: its level, its correlation, and lens-light terms."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import linalg, ndimage, optimize, signal

from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.settings import NOISE


@dataclass(frozen=True)
class NoiseModel:
    """A separable whitening filter, and the variance of the filtered pixels.

    `taps` is a causal filter that is applied along each axis. It sums to 1, so it preserves smooth light. The variance
    is `variance_scale` × the observation's + `shot_noise_coefficient` × light + (`model_error_fraction` × lens light)².
    """

    taps: tuple[float, ...] = (1.0,)
    variance_scale: float = 1.0
    shot_noise_coefficient: float = 0.0
    model_error_fraction: float = NOISE.min_model_error_fraction

    def apply_filter(self, images: np.ndarray) -> np.ndarray:
        """Filter `images` (…, rows, columns). The first `len(taps) - 1` rows and columns have edge effects."""
        for axis in (-2, -1) if len(self.taps) > 1 else ():
            kernel = [*self.taps[::-1], *[0.0] * (len(self.taps) - 1)]
            images = ndimage.correlate1d(images, kernel, axis)
        return images

    def erode_mask(self, valid_mask: np.ndarray) -> np.ndarray:
        """Return the mask of pixels whose filtered value depends only on pixels in `valid_mask`."""
        size = len(self.taps)
        return ndimage.minimum_filter(valid_mask, size, mode="constant", origin=(size - 1) // 2)

    def compute_variance(self, imaging_data: ImagingData, lensed_source_image: np.ndarray) -> np.ndarray:
        """Return the variance of each filtered pixel."""
        shot_variance = self.shot_noise_coefficient * np.maximum(imaging_data.lens_light + lensed_source_image, 0)
        model_variance = (self.model_error_fraction * imaging_data.lens_light) ** 2
        return self.variance_scale * imaging_data.variance + shot_variance + model_variance

    def filter_psf(self, psf: np.ndarray) -> np.ndarray:
        """Convolve `psf` with the filter. The result is larger, and has the same centre."""
        centred_taps = np.concatenate([np.zeros(len(self.taps) - 1), self.taps])
        return signal.convolve2d(psf, np.outer(centred_taps, centred_taps))

    def whiten(self, imaging_data: ImagingData, lensed_source_image: np.ndarray) -> ImagingData:
        """Return equivalent data with independent pixels, in which the filter is part of the PSF."""
        return replace(
            imaging_data,
            pixels=self.apply_filter(imaging_data.pixels),
            variance=self.compute_variance(imaging_data, lensed_source_image),
            valid_mask=self.erode_mask(imaging_data.valid_mask),
            psf=self.filter_psf(imaging_data.psf),
            pixel_response=self.filter_psf(imaging_data.pixel_response),
            lens_light_basis=self.apply_filter(imaging_data.lens_light_basis),
        )


def estimate_residual_noise(
    imaging_data: ImagingData, residual: np.ndarray, background_mask: np.ndarray, correlation: float
) -> NoiseModel:
    """Estimate the noise from the `residual` image in `background_mask`, where the source has absorbed none of it.

    A failed fit also leaves a correlated residual, so the estimate is bounded by the observation's `correlation`
    between adjacent pixels.
    """
    normalised = residual / np.sqrt(imaging_data.variance)
    if background_mask.sum() < 100:
        return NoiseModel()
    clip_level = NOISE.clip_sigma * 1.48 * np.median(abs(normalised[background_mask]))
    background_mask = background_mask & (abs(normalised) < clip_level)
    noise = _fit_whitening_filter(normalised, background_mask, min(correlation + 0.12, 0.8))
    if (eroded_mask := noise.erode_mask(background_mask)).sum() < 100:
        return NoiseModel()
    light, variance = np.maximum(imaging_data.lens_light[eroded_mask], 0), imaging_data.variance[eroded_mask]
    pixel_chi2 = noise.apply_filter(residual)[eroded_mask] ** 2 / variance
    faint_pixel_chi2 = pixel_chi2[light <= np.median(light)].mean()
    if abs(faint_pixel_chi2 / noise.variance_scale - 1) > NOISE.variance_tolerance:
        variance_scale = min(float(faint_pixel_chi2), NOISE.max_variance_inflation * noise.variance_scale)
        noise = replace(noise, variance_scale=variance_scale)
    terms = np.stack([light / variance, light**2 / variance], 1)
    shot_coefficient, squared_error_fraction = _fit_excess_variance(pixel_chi2, noise.variance_scale, terms)
    max_shot_coefficient = (
        NOISE.max_variance_inflation * noise.variance_scale / max(np.percentile(light / variance, 99), 1e-9)
    )
    error_fraction = np.clip(
        np.sqrt(squared_error_fraction), NOISE.min_model_error_fraction, NOISE.max_model_error_fraction
    )
    return replace(
        noise,
        shot_noise_coefficient=float(min(shot_coefficient, max_shot_coefficient)),
        model_error_fraction=float(error_fraction),
    )


def _fit_excess_variance(pixel_chi2: np.ndarray, expected_chi2: float, terms: np.ndarray) -> np.ndarray:
    """Return the non-negative coefficients of `terms` (pixel_count, 2) that fit `pixel_chi2` - `expected_chi2`."""
    # The bins are uniform in log brightness, so that the few bright pixels carry weight.
    log_brightness, bin_count = np.arcsinh(np.sqrt(terms[:, 1]) / 2), NOISE.brightness_bin_count
    bin_indices = np.minimum((log_brightness / (log_brightness.max() + 1e-9) * bin_count).astype(int), bin_count - 1)
    bin_masks = [mask for mask in (bin_indices == index for index in range(bin_count)) if mask.sum() >= 8]
    means = np.array([pixel_chi2[mask].mean() for mask in bin_masks])
    weights = np.sqrt([mask.sum() / 2 for mask in bin_masks]) / np.maximum(means, expected_chi2)
    design = np.array([terms[mask].mean(0) for mask in bin_masks]) * weights[:, None]
    # Each term costs Δχ² = 9 (3σ), so that a correct noise map is not degraded by chance.
    solutions, costs = [], []
    for term_mask in product((0, 1), repeat=2):
        coefficients, residual_norm = optimize.nnls(design * term_mask, (means - expected_chi2) * weights)
        solutions.append(coefficients)
        costs.append(residual_norm**2 + 9 * sum(term_mask))
    return solutions[np.argmin(costs)]


def _fit_whitening_filter(residual: np.ndarray, mask: np.ndarray, max_correlation: float) -> NoiseModel:
    """Fit an AR(2) filter to the normalised `residual` in `mask`, or no filter if the correlation is insignificant."""
    # Unmodelled light is smooth. A high-pass filter removes most of it, and the remainder is measured at lags 3 and 4,
    # where the noise is uncorrelated.
    trend = ndimage.gaussian_filter(residual * mask, 4) / np.maximum(ndimage.gaussian_filter(mask * 1.0, 4), 1e-3)
    detrended = (residual - trend) * mask
    row_count, column_count = detrended.shape

    def compute_autocovariance(lag: int) -> float:
        row_products = (detrended[lag:] * detrended[: row_count - lag]).sum()
        column_products = (detrended.T[lag:] * detrended.T[: column_count - lag]).sum()
        pair_count = (mask[lag:] & mask[: row_count - lag]).sum() + (mask.T[lag:] & mask.T[: column_count - lag]).sum()
        return float((row_products + column_products) / max(pair_count, 1))

    baseline = (compute_autocovariance(3) + compute_autocovariance(4)) / 2
    rho1, rho2 = (
        np.clip(
            (compute_autocovariance(lag) - baseline) / (compute_autocovariance(0) - baseline), -0.3, max_correlation
        )
        for lag in (1, 2)
    )
    if rho1 < max(0.05, 3 / np.sqrt(2 * mask.sum())):
        return NoiseModel()
    correlation_matrix = linalg.toeplitz([1, rho1, np.clip(rho2, 2 * rho1**2 - 0.45, rho1**2 + 0.03)])
    taps = np.linalg.solve(correlation_matrix, [1, 0, 0])
    taps /= taps.sum()
    return NoiseModel(tuple(taps.tolist()), float(taps @ correlation_matrix @ taps) ** 2)
