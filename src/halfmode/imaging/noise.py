"""Detector noise, for images in e⁻/s."""

from typing import Any

import numpy as np
from numba.extending import register_jitable


def convert_magnitude_to_electron_rate(magnitude: Any, zero_point: Any) -> Any:
    """Convert an AB magnitude to e⁻/s. `zero_point` is the AB magnitude of 1 e⁻/s."""
    return 10.0 ** (0.4 * (zero_point - magnitude))


def compute_background_rms(
    sky_brightness: Any, zero_point: Any, pixel_scale: Any, exposure: Any, read_noise: Any
) -> Any:
    """Compute the noise rms in e⁻/s of a pixel that contains only sky.

    `sky_brightness` is in mag/arcsec², `pixel_scale` in arcsec and `exposure` in seconds. `read_noise` is in e⁻, for
    all reads combined.
    """
    sky_rate = convert_magnitude_to_electron_rate(sky_brightness, zero_point) * pixel_scale**2
    return np.sqrt(read_noise**2 + exposure * sky_rate) / exposure


@register_jitable
def compute_noise_variance(signal: Any, background_rms: Any, exposure: Any) -> Any:
    """Compute `background_rms`² + max(`signal`, 0) / `exposure`, in (e⁻/s)².

    The maximum is written with `abs`, so that the function works on arrays, on tensors and in numba kernels.
    """
    return background_rms * background_rms + (signal + abs(signal)) / (exposure + exposure)


def compute_correlation_taps(correlation: np.ndarray) -> np.ndarray:
    """Compute 3-tap filters (..., 3) that give white noise the lag-1 `correlation` and preserve its variance."""
    outer_tap = correlation / (1 + np.sqrt(1 - 2 * correlation**2))
    return np.stack([outer_tap, np.ones_like(outer_tap), outer_tap], -1) / np.sqrt(1 + 2 * outer_tap**2)[..., None]
