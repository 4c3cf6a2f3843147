"""Estimate the noise of an image that contains galaxies, from second differences, which suppress smooth light."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

MIN_NOISE_SAMPLE_COUNT = 30
_CHI2_MEDIAN = 0.4549  # the median of χ² with one degree of freedom
_CLIP_SIGMAS = 4
# The lags in pixels at which noise is uncorrelated: after drizzling, and after resampling to much smaller pixels.
_UNCORRELATED_LAG, _RESAMPLED_UNCORRELATED_LAG = 3, 8
# From this correlation upwards, the image may be resampled, and the longer lag is tried.
_STRONG_CORRELATION = 0.6
# For smooth light, the variance of second differences grows by a factor of 81 from lag 1 to lag 3.
_NOISELESS_VARIANCE_RATIO = 50
# The variance has reached a plateau if it grows by less than this factor from lag 4 to lag 8.
_PLATEAU_VARIANCE_RATIO = 2
# Pixels that scatter by less than this fraction of their noise map are those of a noiseless mock, or the map is wrong.
_MIN_MAP_SCALE = 0.01
# One pixel in 9 is a local maximum of white noise, about one in 60 at a correlation of 0.9, and none of smooth light.
_MIN_LOCAL_MAXIMUM_FRACTION = 0.005
# The rounding errors of a float32 FFT stay below this fraction of the image's peak.
_ROUNDING_ERROR_FRACTION = 1e-6
# A noise map that differs from the measured noise by more than this factor is not in the image's unit.
_MAX_MAP_CALIBRATION_ERROR = 3


class NoiseEstimate(NamedTuple):
    """The noise rms of a faint pixel, and the correlation coefficient of adjacent pixels."""

    rms: float
    correlation: float


@dataclass(frozen=True)
class NoiseModel:
    """`noise` is an rms map. `gain` is the electrons per pixel value, or None if neither supplied nor estimated."""

    noise: np.ndarray
    correlation: float
    gain: float | None


def _apply_three_tap_filter(image: np.ndarray, lag: int, centre_tap: int) -> np.ndarray:
    """Filter axis 0 with the taps (1, `centre_tap`, 1), spaced `lag` pixels apart. The axis shrinks by 2 × `lag`."""
    return image[2 * lag :] + image[: -2 * lag] + centre_tap * image[lag:-lag]


def compute_second_differences(image: np.ndarray, lag: int) -> np.ndarray:
    """Compute the second differences along axis 0, between pixels that are `lag` apart."""
    return _apply_three_tap_filter(image, lag, -2)


def _compute_difference_variance(variance: np.ndarray, lag: int) -> np.ndarray:
    """Propagate the `variance` map of independent pixels through `compute_second_differences`."""
    return _apply_three_tap_filter(variance, lag, 4)


def _apply_binomial_filter(image: np.ndarray) -> np.ndarray:
    """Smooth with a 3 × 3 binomial kernel, dropping a border of one pixel."""
    return _apply_three_tap_filter(_apply_three_tap_filter(image, 1, 2).T, 1, 2).T / 16


def _estimate_clipped_variance(squares: np.ndarray) -> float:
    """Average squared residuals, sigma-clipped to reject cosmic rays and arc edges. NaN if there are too few."""
    squares = squares[np.isfinite(squares)]
    if len(squares) < MIN_NOISE_SAMPLE_COUNT:
        return np.nan
    robust_variance = np.median(squares) / _CHI2_MEDIAN or squares.mean()
    return float(squares[squares <= _CLIP_SIGMAS**2 * robust_variance].mean())


def _select_faint_half(image: np.ndarray) -> np.ndarray:
    """Return a mask of the finite pixels whose 9 × 9 local mean is at most the median local mean."""
    is_finite = np.isfinite(image)
    if not is_finite.any():
        return is_finite
    local_mean = (
        ndimage.uniform_filter(np.where(is_finite, image, 0), 9)[is_finite]
        / ndimage.uniform_filter(1.0 * is_finite, 9)[is_finite]
    )
    is_faint = is_finite.copy()
    is_faint[is_finite] = local_mean <= np.median(local_mean)
    return is_faint


def estimate_noise(
    pixels: np.ndarray, valid_mask: np.ndarray | None = None, expected_rms: np.ndarray | None = None
) -> NoiseEstimate:
    """Estimate the noise from second differences along both axes, in the fainter half of the image.

    If the map `expected_rms` is supplied, the returned rms is a multiplier of it. The rms is 0 for a noiseless image,
    and NaN for an image with too few valid pixels.
    """
    image = np.where(np.isfinite(pixels) & (True if valid_mask is None else valid_mask), pixels, np.nan).astype(float)
    is_faint = _select_faint_half(image)
    expected_variance = np.ones_like(image) if expected_rms is None else expected_rms.astype(float) ** 2

    def compute_lag_variances(detrend_lag: int, *lags: int) -> list[float]:
        """Difference one axis at `detrend_lag` and the other at each of `lags`. Pool both orientations."""
        squares: dict[int, list[np.ndarray]] = {lag: [] for lag in lags}
        for orient in (np.asarray, np.transpose):
            detrended = compute_second_differences(orient(image), detrend_lag).T
            detrended_variance = _compute_difference_variance(orient(expected_variance), detrend_lag).T
            sample_mask = orient(is_faint)[detrend_lag:-detrend_lag].T
            for lag in lags:
                differences = compute_second_differences(detrended, lag)
                normalised_squares = differences**2 / _compute_difference_variance(detrended_variance, lag)
                squares[lag].append(normalised_squares[sample_mask[lag:-lag]])
        return [_estimate_clipped_variance(np.concatenate(squares[lag])) for lag in lags]

    lag1_variance, lag2_variance, variance = compute_lag_variances(_UNCORRELATED_LAG, 1, 2, _UNCORRELATED_LAG)
    if not variance > 0 or variance > _NOISELESS_VARIANCE_RATIO * lag1_variance:
        return NoiseEstimate(0.0 if variance >= 0 else np.nan, 0.0)
    correlation = _solve_neighbour_correlation(lag1_variance / variance, lag2_variance / variance)
    short_lag_estimate = NoiseEstimate(float(np.sqrt(variance)), correlation)
    if correlation < _STRONG_CORRELATION:
        return short_lag_estimate
    lag1_variance, lag2_variance, lag4_variance, variance = compute_lag_variances(
        _RESAMPLED_UNCORRELATED_LAG, 1, 2, 4, _RESAMPLED_UNCORRELATED_LAG
    )
    # The variance of correlated noise reaches a plateau at long lags. That of a galaxy's structure keeps growing.
    if not variance < _PLATEAU_VARIANCE_RATIO * lag4_variance:
        return short_lag_estimate
    variance_ratios = (lag_variance / variance for lag_variance in (lag1_variance, lag2_variance, lag4_variance))
    return NoiseEstimate(float(np.sqrt(variance)), _solve_neighbour_correlation(*variance_ratios))


def _solve_neighbour_correlation(*variance_ratios: float) -> float:
    """Solve for ρ(1) from the second-difference variances at lags 1, 2, 4, ..., relative to independent pixels.

    The ratio at lag L is 1 - 4ρ(L)/3 + ρ(2L)/3, and ρ is taken as 0 beyond the last lag.
    """
    correlation = 0.0
    for ratio in reversed(variance_ratios):
        correlation = 0.75 * (1 - ratio) + correlation / 4
    return float(np.clip(correlation, 0, 0.99))


def _select_bright_pixels(signal: np.ndarray, noise: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of the pixels that are in the brightest `fraction` and have a signal-to-noise ratio above 5."""
    return (signal > 5 * noise) & (signal >= np.nanquantile(signal, 1 - fraction))


def _estimate_map_shot_noise(signal: np.ndarray, variance: np.ndarray, is_faint: np.ndarray) -> float:
    """Estimate the slope of a `variance` map against `signal`. Return 0 if the map has no shot noise."""
    background_variance = np.median(variance[is_faint])
    is_bright = _select_bright_pixels(signal, np.sqrt(background_variance), 0.02)
    if is_bright.sum() < 5 or np.median(variance[is_bright]) < 1.05 * background_variance:
        return 0.0
    return float(np.median((variance[is_bright] - background_variance) / signal[is_bright]))


def _estimate_image_shot_noise(signal: np.ndarray, background_variance: np.ndarray, is_faint: np.ndarray) -> float:
    """Estimate the slope of the variance against `signal`, from the excess second differences of bright pixels.

    Return NaN if there are too few bright or faint pixels.
    """
    interior = np.s_[1:-1, 1:-1]
    squared_differences = (
        compute_second_differences(compute_second_differences(signal, 1).T, 1).T ** 2 / background_variance[interior]
    )
    smoothed_signal = _apply_binomial_filter(signal)
    faint_variance = _estimate_clipped_variance(squared_differences[is_faint[interior]])
    if not faint_variance > 0:
        return np.nan
    is_bright = _select_bright_pixels(smoothed_signal, np.sqrt(background_variance[interior]), 0.2)
    if is_bright.sum() < MIN_NOISE_SAMPLE_COUNT:
        return np.nan
    relative_excess = squared_differences[is_bright] / (_CHI2_MEDIAN * faint_variance) - 1
    return max(
        float(np.median(relative_excess * background_variance[interior][is_bright] / smoothed_signal[is_bright])), 0.0
    )


def _has_random_noise(pixels: np.ndarray, is_faint: np.ndarray, rms: float) -> bool:
    """Whether the measured `rms` is noise, as opposed to the curvature of smooth light or rounding errors."""
    if not rms > _ROUNDING_ERROR_FRACTION * np.nanmax(abs(pixels)):
        return False
    neighbours = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]])
    filled = np.where(np.isfinite(pixels), pixels, np.inf)
    is_maximum = pixels > ndimage.maximum_filter(filled, footprint=neighbours, mode="constant", cval=np.inf)
    return bool(is_maximum[is_faint].mean() > _MIN_LOCAL_MAXIMUM_FRACTION)


def _calibrate_noise_map(noise: np.ndarray, rms_scale: float, correlation: float) -> np.ndarray:
    """Return `noise`, rescaled to the image if it is in another unit.

    A drizzled image's map describes the noise on large scales, which exceeds the pixel rms by 1 + 2 × `correlation`.
    """
    large_scale_ratio = rms_scale * (1 + 2 * correlation)
    is_plausible = rms_scale < _MAX_MAP_CALIBRATION_ERROR and large_scale_ratio > 1 / _MAX_MAP_CALIBRATION_ERROR
    return noise if is_plausible else noise * large_scale_ratio


def build_noise_model(
    pixels: np.ndarray, mask: np.ndarray, noise: np.ndarray | None, weight: np.ndarray | None, gain: float | None
) -> NoiseModel:
    """Estimate the rms of each pixel, shot noise included. It is NaN where it cannot be estimated.

    A `noise` or `weight` map sets the spatial pattern, and the image sets the normalisation.
    """
    expected_rms = noise
    if expected_rms is None:
        expected_rms = np.ones(pixels.shape) if weight is None else weight**-0.5
    valid_pixels = np.where(mask & np.isfinite(expected_rms), pixels, np.nan)
    rms_scale, correlation = estimate_noise(valid_pixels, expected_rms=expected_rms)
    is_faint = _select_faint_half(valid_pixels)
    is_noiseless = False
    if noise is not None and is_faint.any():
        measured_rms = rms_scale * np.median(noise[is_faint])
        is_noiseless = not (rms_scale > _MIN_MAP_SCALE or _has_random_noise(valid_pixels, is_faint, measured_rms))
        if is_noiseless:
            rms_scale = 1.0  # a noiseless mock image takes its noise map unscaled
        else:
            noise = _calibrate_noise_map(noise, rms_scale, correlation)
    if not (rms_scale > 0 and is_faint.any()):
        return NoiseModel(np.full(pixels.shape, np.nan), 0.0, gain)
    sky_level = np.median(valid_pixels[is_faint])
    variance = (rms_scale * expected_rms) ** 2
    signal = valid_pixels - sky_level
    if noise is not None and (shot_noise_slope := _estimate_map_shot_noise(signal, noise**2, is_faint)):
        return NoiseModel(np.sqrt(variance), correlation, gain or 1 / shot_noise_slope)
    shot_noise_slope = np.nan if is_noiseless else _estimate_image_shot_noise(signal, variance, is_faint)
    # Drizzling spreads shot noise over adjacent pixels. At least this fraction of the variance stays in the pixel.
    min_shot_noise_fraction = (1 + 2 * correlation) ** -2
    if gain is not None:
        shot_noise_slope = np.clip(
            np.nan_to_num(shot_noise_slope, nan=np.inf), min_shot_noise_fraction / gain, 1 / gain
        )
    return NoiseModel(
        np.sqrt(variance + np.nan_to_num(shot_noise_slope) * np.maximum(pixels - sky_level, 0)), correlation, gain
    )


def compute_shot_noise_ratio(pixels: np.ndarray, gain: float) -> float:
    """Compute the shot-noise rms that `gain` implies for the bright pixels, divided by their measured total rms.

    A ratio well above 1 shows that `gain` is too low. Return 0 if the rms cannot be measured.
    """
    if np.isfinite(pixels).sum() < 10 * MIN_NOISE_SAMPLE_COUNT:
        return 0.0
    signal = pixels - np.nanquantile(pixels, 0.25)
    is_bright = (signal >= np.nanquantile(signal, 0.9))[_UNCORRELATED_LAG:-_UNCORRELATED_LAG]
    measured_variance = _estimate_clipped_variance(
        compute_second_differences(signal, _UNCORRELATED_LAG)[is_bright] ** 2 / 6
    )
    if not measured_variance > 0:
        return 0.0
    bright_signal = np.median(signal[_UNCORRELATED_LAG:-_UNCORRELATED_LAG][is_bright])
    return float(np.sqrt(bright_signal / gain / measured_variance))
