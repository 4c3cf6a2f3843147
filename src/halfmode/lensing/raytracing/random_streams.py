"""Counter-based random numbers. Each depends only on (key, counter), so not on the order of evaluation."""

from typing import Any

import numpy as np

from halfmode.lensing.raytracing.compilation import jit_inline
from halfmode.lensing.raytracing.profiles import HALF, LN2, TWO, evaluate_polynomial
from halfmode.lensing.raytracing.simd import fit_polynomial, log2, maximum, sqrt, zero_like

_SPLITMIX_INCREMENT, _SPLITMIX_MULTIPLIER_1, _SPLITMIX_MULTIPLIER_2 = (
    np.uint64(n) for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_SINE_SERIES = fit_polynomial(lambda square: np.pi * np.sinc(np.sqrt(square)), 0, 0.25, 4)
_UINT32_TO_UNIT_INTERVAL = np.float32(2.0**-32)


@jit_inline
def derive_key(key: Any, counter: Any) -> Any:
    """Return output `counter` of the SplitMix64 stream seeded by `key`: 64 bits, usable as the key of a substream."""
    bits = key + (np.uint64(counter) + np.uint64(1)) * _SPLITMIX_INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * _SPLITMIX_MULTIPLIER_1
    bits = (bits ^ (bits >> np.uint64(27))) * _SPLITMIX_MULTIPLIER_2
    return bits ^ (bits >> np.uint64(31))


@jit_inline
def draw_uniform(key: Any, counter: Any) -> Any:
    """Draw a float64 from the uniform distribution on the open interval (0, 1)."""
    return ((derive_key(key, counter) >> np.uint64(12)) + 0.5) * 2.0**-52


@jit_inline
def draw_normal(key: Any, counter: Any) -> Any:
    """Draw a float32 from the standard normal distribution, by the Box-Muller transform."""
    bits = derive_key(key, counter)
    uniform = (np.float32(np.uint32(bits >> np.uint64(32))) + HALF) * _UINT32_TO_UNIT_INTERVAL
    angle_over_pi = np.float32(np.uint32(bits & np.uint64(0xFFFFFFFF))) * _UINT32_TO_UNIT_INTERVAL - HALF
    radius = sqrt(maximum(log2(uniform) * (-TWO * LN2), zero_like(uniform)))
    return radius * angle_over_pi * evaluate_polynomial(angle_over_pi * angle_over_pi, _SINE_SERIES)
