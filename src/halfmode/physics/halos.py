"""Halo radii and concentrations, with masses in M☉. The ray-tracing kernels also compile these functions."""

import math
from typing import Any


def compute_r200(mass: Any, critical_density: Any) -> Any:
    """Compute the radius of mean density 200 × `critical_density`, in that density's unit of length."""
    return (3.0 * mass / (800.0 * math.pi * critical_density)) ** (1.0 / 3.0)


def compute_concentration_coefficients(z: Any) -> tuple[Any, Any]:
    """Return (a, b) for `compute_concentration` at redshift `z` (Dutton & Macciò 2014, arXiv:1402.7073)."""
    return 0.520 + 0.385 * math.e ** (-0.617 * z**1.21), -0.101 + 0.026 * z


def compute_concentration(mass: Any, a: Any, b: Any) -> Any:
    """Compute the median c200 in CDM: log10 c = a + b log10(0.7 M / 1e12 M☉)."""
    return 10.0**a * (0.7e-12 * mass) ** b


def compute_wdm_concentration_factor(mass: Any, half_mode_mass: Any, z: Any) -> Any:
    """Compute c_WDM / c_CDM at redshift `z` (Bose et al. 2016, arXiv:1507.01998).

    The published redshift term does not tend to 1 with `half_mode_mass`, so it is omitted in CDM, where that is 0.
    """
    return (1.0 + 60.0 * half_mode_mass / mass) ** -0.17 * (1.0 + z) ** ((0.026 * z - 0.04) * (half_mode_mass > 0))


def compute_nfw_enclosed_mass(x: Any) -> Any:
    """Compute the NFW mass within `x` scale radii, in units of 4π ρ_s r_s³."""
    return math.log1p(x) - x / (1.0 + x)


def compute_collapse_probability(mass: Any, fraction: Any, slope_per_dex: Any) -> Any:
    """Compute the probability of core collapse: `fraction` at 1e8 M☉, linear in log10 mass, clipped to [0, 1]."""
    return min(max(fraction + slope_per_dex * math.log10(mass / 1e8), 0.0), 1.0)


def compute_tidal_radius(mass: Any, distance_kpc: Any) -> Any:
    """Compute the tidal radius in kpc, at a 3-D distance from the host's centre (Wagner-Carena et al. 2023)."""
    return 1.4 * (mass / 1e7) ** (1.0 / 3.0) * (distance_kpc / 50.0) ** (2.0 / 3.0)
