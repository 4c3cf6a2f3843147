"""Distances and densities in astropy's Planck15 cosmology, for scalar or array redshifts.

Importing astropy.cosmology takes half a second, so the expansion rate is reimplemented here, and tested against it.
"""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from scipy.interpolate import CubicSpline

MAX_REDSHIFT = 15.0
RADIANS_PER_ARCSEC = np.pi / 648_000
# c² / (4πG), in M☉ per kpc.
_LENSING_CONSTANT = 1.6629165401756007e15

LITTLE_H, OMEGA_MATTER, OMEGA_BARYONS, CMB_KELVIN = 0.6774, 0.3075, 0.0486, 2.7255
SIGMA_8, SPECTRAL_INDEX = 0.8159, 0.9667
CRITICAL_DENSITY_TODAY = 127.35344307213101  # M☉ per kpc³
_HUBBLE_DISTANCE_KPC = 2_997_924.58 / LITTLE_H
_OMEGA_PHOTONS, _NEUTRINO_SPECIES = 5.389263261651471e-05, 3.046
_NEUTRINO_MASS_OVER_TEMPERATURE = 357.9121209673803  # at z = 0, for the one massive species of three


def _compute_omega_radiation(z: ArrayLike) -> np.ndarray:
    """Compute Ω of photons and neutrinos, without the factor (1 + z)⁴ (Komatsu et al. 2011, eq. 26)."""
    massive_neutrino_factor = (1 + (0.3173 * _NEUTRINO_MASS_OVER_TEMPERATURE / np.add(1, z)) ** 1.83) ** (1 / 1.83)
    return _OMEGA_PHOTONS * (1 + 7 / 8 * (4 / 11) ** (4 / 3) * _NEUTRINO_SPECIES * (2 + massive_neutrino_factor) / 3)


class _Splines(NamedTuple):
    """Splines in redshift: comoving distance in kpc, and critical density in M☉/kpc³."""

    comoving_distance: CubicSpline
    critical_density: CubicSpline


@cache
def _build_splines() -> _Splines:
    from scipy.interpolate import CubicSpline  # slow to import, and `galaxy fit` needs no distances

    z = np.expm1(np.linspace(0, np.log1p(MAX_REDSHIFT), 1024))
    omega_lambda = 1 - OMEGA_MATTER - _compute_omega_radiation(0)
    expansion_squared = omega_lambda + OMEGA_MATTER * (1 + z) ** 3 + _compute_omega_radiation(z) * (1 + z) ** 4
    distance_derivative = CubicSpline(z, _HUBBLE_DISTANCE_KPC / np.sqrt(expansion_squared))
    return _Splines(distance_derivative.antiderivative(), CubicSpline(z, CRITICAL_DENSITY_TODAY * expansion_squared))


def compute_comoving_distance(z: ArrayLike) -> np.ndarray:
    """Compute the line-of-sight comoving distance, in kpc."""
    return _build_splines().comoving_distance(z)


def compute_critical_density(z: ArrayLike) -> np.ndarray:
    """Compute the critical density, in M☉ per physical kpc³."""
    return _build_splines().critical_density(z)


def compute_kpc_per_arcsec(z: ArrayLike) -> np.ndarray:
    """Compute the angular scale, in physical kpc per arcsec."""
    return compute_comoving_distance(z) / (1 + np.asarray(z)) * RADIANS_PER_ARCSEC


def compute_luminosity_distance(z: ArrayLike) -> np.ndarray:
    """Compute the luminosity distance, in kpc."""
    return compute_comoving_distance(z) * (1 + np.asarray(z))


def compute_critical_surface_density(z_lens: ArrayLike, z_source: ArrayLike) -> np.ndarray:
    """Compute Σ_c = c² D_s / (4πG D_d D_ds), in M☉ per arcsec²."""
    lensing_efficiency = 1 - compute_comoving_distance(z_lens) / compute_comoving_distance(z_source)
    return _LENSING_CONSTANT * compute_kpc_per_arcsec(z_lens) * RADIANS_PER_ARCSEC / lensing_efficiency
