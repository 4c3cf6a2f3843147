"""The subhalo mass function, and its suppression in warm dark matter.

    dN/dln m = amplitude · (m / 1e8 M☉)^slope · (1 + m_hm / m)^-1.3

The lensing and galaxy packages both use this form, so that their amplitudes are comparable. Masses are in M☉.
The suppression is that of Lovell et al. 2014 (arXiv:1308.1399).
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from halfmode.physics.cosmology import CRITICAL_DENSITY_TODAY, LITTLE_H, OMEGA_MATTER

# The config keys of the amplitude, as a surface density Σ, and of the inverse particle mass.
SURFACE_DENSITY_KEY = "subhalos.log10_surface_density"
INVERSE_MASS_KEY = "wdm.inverse_kev"
PIVOT_MASS = 1e8
LOG_SLOPE = -0.9
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(24)


def compute_wdm_suppression(mass: Any, half_mode_mass: Any) -> Any:
    """Compute the WDM-to-CDM abundance ratio at `mass`. The ray-tracing kernels also compile this function."""
    return (1.0 + half_mode_mass / mass) ** -1.3


def compute_count_per_log_mass(
    mass: ArrayLike, amplitude: ArrayLike, half_mode_mass: ArrayLike = 0.0, slope: ArrayLike = LOG_SLOPE
) -> np.ndarray:
    """Compute dN/dln m. The arguments broadcast."""
    mass = np.asarray(mass, float)
    return (
        amplitude * (mass / PIVOT_MASS) ** np.asarray(slope) * compute_wdm_suppression(mass, np.asarray(half_mode_mass))
    )


def compute_expected_count(
    min_mass: ArrayLike,
    max_mass: ArrayLike,
    amplitude: ArrayLike,
    half_mode_mass: ArrayLike = 0.0,
    slope: ArrayLike = LOG_SLOPE,
) -> np.ndarray:
    """Integrate the mass function from `min_mass` to `max_mass` by Gauss-Legendre quadrature. Arguments broadcast."""
    log_half_width = np.log(np.divide(max_mass, min_mass)) / 2
    geometric_mean = np.sqrt(np.multiply(min_mass, max_mass, dtype=float))
    return log_half_width * sum(
        weight
        * compute_count_per_log_mass(geometric_mean * np.exp(node * log_half_width), amplitude, half_mode_mass, slope)
        for node, weight in zip(_QUADRATURE_NODES, _QUADRATURE_WEIGHTS, strict=True)
    )


def _compute_half_mode_mass_from_break(break_kpc: np.ndarray, nu: float, matter_density: float) -> np.ndarray:
    """Compute the mass within radius π/k, where the transfer function [1 + (break_kpc k)^(2ν)]^(-5/ν) is 1/2."""
    radius = np.pi * break_kpc / (2 ** (nu / 5) - 1) ** (1 / (2 * nu))
    return 4 / 3 * np.pi * matter_density * radius**3


def compute_half_mode_mass(particle_kev: ArrayLike) -> np.ndarray:
    """Compute the half-mode mass of a thermal relic (Viel et al. 2005, astro-ph/0501562). Infinite keV gives 0."""
    omega_m, h = OMEGA_MATTER, LITTLE_H
    break_kpc = 49 / h * np.asarray(particle_kev, float) ** -1.11 * (omega_m / 0.25) ** 0.11 * (h / 0.7) ** 1.22
    return _compute_half_mode_mass_from_break(break_kpc, 1.12, omega_m * CRITICAL_DENSITY_TODAY)


def compute_half_mode_mass_from_inverse(inverse_kev: ArrayLike) -> np.ndarray:
    """Compute the half-mode mass from the inverse particle mass in 1/keV, which is 0 for CDM."""
    return compute_half_mode_mass(1.0) * np.asarray(inverse_kev, float) ** 3.33


def compute_particle_kev(half_mode_mass: ArrayLike) -> np.ndarray:
    """Compute the thermal-relic mass in keV: the inverse of `compute_half_mode_mass`."""
    with np.errstate(divide="ignore"):
        return (np.asarray(half_mode_mass, float) / compute_half_mode_mass(1.0)) ** (-1 / 3.33)


def compute_dreams_half_mode_mass(label_kev: ArrayLike) -> np.ndarray:
    """Compute the half-mode mass of a DREAMS keV label in DREAMS' cosmology (Bode et al. 2001, astro-ph/0010389)."""
    omega_m, omega_b, h = 0.302, 0.046, 0.6909
    scaling = ((omega_m - omega_b) / 0.4) ** 0.15 * (h / 0.65) ** 1.3
    break_kpc = 48 / h * np.asarray(label_kev, float) ** -1.15 * scaling
    return _compute_half_mode_mass_from_break(break_kpc, 1.2, omega_m * CRITICAL_DENSITY_TODAY * (h / LITTLE_H) ** 2)


def compute_dreams_label_kev(half_mode_mass: ArrayLike) -> np.ndarray:
    """Compute the DREAMS keV label: the inverse of `compute_dreams_half_mode_mass`."""
    with np.errstate(divide="ignore"):
        return (np.asarray(half_mode_mass, float) / compute_dreams_half_mode_mass(1.0)) ** (-1 / 3.45)


def find_coldest_resolved_index(inverse_kev: np.ndarray, min_halo_mass: float) -> int:
    """Return the index in the grid `inverse_kev` nearest to a half-mode mass of `min_halo_mass`."""
    return int(np.abs(inverse_kev - 1 / compute_particle_kev(min_halo_mass)).argmin())
