"""The mass function of field (line-of-sight) halos, from linear theory."""

from functools import cache

import numpy as np
from scipy.integrate import cumulative_trapezoid

from halfmode.physics.cosmology import (
    CMB_KELVIN,
    CRITICAL_DENSITY_TODAY,
    LITTLE_H,
    MAX_REDSHIFT,
    OMEGA_BARYONS,
    OMEGA_MATTER,
    SIGMA_8,
    SPECTRAL_INDEX,
)
from halfmode.physics.mass_function import PIVOT_MASS

_COLLAPSE_THRESHOLD = 1.68647

# The systematic uncertainty of the abundance. Row 0 is log2 of a factor on it, and row 1 is ln of the prior density.
LINE_OF_SIGHT_KEY = "log2_line_of_sight"
LINE_OF_SIGHT_NODES = np.array([[-1.0, 0.0, 1.0], [-1.4, 0.0, -1.4]])


def _compute_power_spectrum(k: np.ndarray) -> np.ndarray:
    """Compute the unnormalised P(k), for k in 1/Mpc (Eisenstein & Hu 1998, astro-ph/9709112, eqs. 26-31)."""
    omega_m_h2, omega_b_h2 = OMEGA_MATTER * LITTLE_H**2, OMEGA_BARYONS * LITTLE_H**2
    baryon_fraction = omega_b_h2 / omega_m_h2
    sound_horizon = 44.5 * np.log(9.83 / omega_m_h2) / np.sqrt(1 + 10 * omega_b_h2**0.75)
    alpha = (
        1 - 0.328 * np.log(431 * omega_m_h2) * baryon_fraction + 0.38 * np.log(22.3 * omega_m_h2) * baryon_fraction**2
    )
    q = k * (CMB_KELVIN / 2.7) ** 2 / (omega_m_h2 * (alpha + (1 - alpha) / (1 + (0.43 * k * sound_horizon) ** 4)))
    log_term = np.log(2 * np.e + 1.8 * q)
    return k**SPECTRAL_INDEX * (log_term / (log_term + (14.2 + 731 / (1 + 62.5 * q)) * q**2)) ** 2


def _compute_rms_fluctuation(radius_mpc: np.ndarray) -> np.ndarray:
    """Compute the unnormalised σ(R) in top-hat spheres of comoving radius `radius_mpc`."""
    k = np.geomspace(1e-4, 1e5, 6000)
    x = k * radius_mpc[:, None]
    window = 3 * (np.sin(x) - x * np.cos(x)) / x**3
    return np.sqrt(np.trapezoid(_compute_power_spectrum(k) * window**2 * k**3, np.log(k)))


def _compute_growth_factor(z: np.ndarray) -> np.ndarray:
    """Compute the linear growth factor D(z), with D(0) = 1."""
    a = np.linspace(1e-4, 1, 4000)
    expansion_rate = np.sqrt(OMEGA_MATTER * (a**-3 - 1) + 1)
    growth = expansion_rate * cumulative_trapezoid((a * expansion_rate) ** -3, a, initial=0)
    return np.interp(1 / (1 + z), a, growth / growth[-1])


@cache
def _fit_power_laws() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (redshifts, amplitudes, slopes) of power-law fits to the Sheth-Tormen dn/dln m."""
    matter_density = OMEGA_MATTER * CRITICAL_DENSITY_TODAY
    mass, z = np.geomspace(1e7, 1e10, 31), np.linspace(0, MAX_REDSHIFT, 301)
    radius_mpc = np.cbrt(3 * mass / (4 * np.pi * matter_density)) / 1000
    sigma = SIGMA_8 * _compute_rms_fluctuation(radius_mpc) / _compute_rms_fluctuation(np.array([8 / LITTLE_H]))
    scaled_peak_height_squared = 0.707 * (_COLLAPSE_THRESHOLD / (sigma[:, None] * _compute_growth_factor(z))) ** 2
    multiplicity = (
        0.32218
        * np.sqrt(2 * scaled_peak_height_squared / np.pi)
        * (1 + scaled_peak_height_squared**-0.3)
        * np.exp(-scaled_peak_height_squared / 2)
    )
    density_per_log_mass = multiplicity * (matter_density / mass * -np.gradient(np.log(sigma), np.log(mass)))[:, None]
    slope, log_amplitude = np.polyfit(np.log(mass / PIVOT_MASS), np.log(density_per_log_mass), 1)
    return z, np.exp(log_amplitude), slope


def compute_field_mass_function(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (amplitude per comoving kpc³, slope) at `z`, for `mass_function.compute_count_per_log_mass`.

    They define the best-fitting power law to Sheth & Tormen 1999 (astro-ph/9901122) from 1e7 to 1e10 M☉.
    """
    redshifts, amplitudes, slopes = _fit_power_laws()
    return np.interp(z, redshifts, amplitudes), np.interp(z, redshifts, slopes)
