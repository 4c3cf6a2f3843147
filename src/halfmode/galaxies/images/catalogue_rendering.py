"""Smooth galaxies from catalogue masses, sizes and colours, for a simulation whose particles are not available.

Each galaxy is a sum of concentric smoothing kernels, fitted to a cumulative mass profile, so it has no shot noise. It
is one stellar population, whose age reproduces the catalogue's g − r. There are no discs, streams or gradients.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.optimize import nnls

from halfmode.galaxies.images.photometry import Band, load_builtin_band
from halfmode.galaxies.particles import Stars
from halfmode.galaxies.readers.boxes import GroupMembers
from halfmode.runtime.errors import InputError

# Kernel support radii, and the radii at which a profile is fitted, in half-mass radii.
_CENTRAL_KERNEL_RADII, _SATELLITE_KERNEL_RADII = np.geomspace(0.04, 80, 16), np.geomspace(0.8, 12, 5)
_PROFILE_RADII = np.geomspace(0.03, 80, 60)
# Exponents of the Dehnen profile M(<r) ∝ [r / (r + a)]^exponent, from Jaffe's to Hernquist's. They enclose 67% to 69%
# within two half-mass radii, and TNG100's central galaxies a median of 68%.
_DEHNEN_EXPONENT_RANGE = 1.0, 2.0
# A central's kernels are split into three along a random axis, by up to this fraction of their radius: b/a ≥ 0.72.
_MAX_ELONGATION = 0.3
# The built-in bands whose rest-frame pivot wavelengths, 4,735 and 6,200 Å, are those of SDSS g and r to 1%.
_G_AND_R_BANDS = ("F606W", 0.25), ("F814W", 0.3)
# In erg/s/Hz.
_LUMINOSITY_AT_ZERO_MAGNITUDE = 4.345e20
_AGE_GRID = np.geomspace(3e8, 1.35e10, 34)
# The median g − r of TNG100's satellites, for catalogues without photometry.
_DEFAULT_COLOUR = 0.6


def _compute_default_radii(stellar_masses: np.ndarray) -> np.ndarray:
    """Return the median stellar half-mass radius (kpc) of TNG100's satellites."""
    return 3.0 * np.maximum(stellar_masses / 1e10, 1) ** 0.3


def _compute_default_metallicities(stellar_masses: np.ndarray) -> np.ndarray:
    """Return the median metal mass fraction of TNG100's satellites."""
    return np.minimum(0.0066 * (stellar_masses / 3e8) ** 0.45, 0.023)


def _fit_kernel_weights(compute_enclosed_fraction: Callable[[np.ndarray], np.ndarray], radii: np.ndarray) -> np.ndarray:
    """Return the mass fractions of Wendland C2 kernels with support `radii` that reproduce a cumulative profile."""
    q = np.minimum(_PROFILE_RADII[:, None] / radii, 1)
    kernel_fractions = q**3 * (14 - 84 * q**2 + 140 * q**3 - 90 * q**4 + 21 * q**5)
    weights, _ = nnls(kernel_fractions, compute_enclosed_fraction(_PROFILE_RADII))
    weights[-1] += max(1 - weights.sum(), 0)
    return weights / weights.sum()


@cache
def _get_plummer_weights() -> np.ndarray:
    return _fit_kernel_weights(lambda r: r**3 / (r**2 + 2 ** (2 / 3) - 1) ** 1.5, _SATELLITE_KERNEL_RADII)


@cache
def _load_colour_bands() -> tuple[Band, ...]:
    return tuple(load_builtin_band(name, redshift) for name, redshift in _G_AND_R_BANDS)


def _fit_populations(
    stellar_masses: np.ndarray, metallicities: np.ndarray, magnitudes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each galaxy's age, from its g − r, and the present mass that gives its r-band luminosity."""
    ages, grid_metallicities = (grid.ravel() for grid in np.meshgrid(_AGE_GRID, metallicities))
    unit_masses = Stars(np.zeros((len(ages), 3)), np.ones(len(ages)), ages, grid_metallicities, initial=False)
    g, r = (band.compute_luminosities(unit_masses).reshape(-1, len(_AGE_GRID)) for band in _load_colour_bands())
    colours = np.nan_to_num(magnitudes[:, 0] - magnitudes[:, 1], nan=_DEFAULT_COLOUR)
    age_indices = abs(2.5 * np.log10(r / g) - colours[:, None]).argmin(1)
    masses = _LUMINOSITY_AT_ZERO_MAGNITUDE * 10 ** (-0.4 * magnitudes[:, 1]) / r[np.arange(len(r)), age_indices]
    return _AGE_GRID[age_indices], np.where(np.isfinite(masses), masses, stellar_masses)


def _draw_central_kernels(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw a profile and a shape. Return the kernels' offsets and radii, in half-mass radii, and mass fractions."""
    exponent, elongation = rng.uniform(*_DEHNEN_EXPONENT_RANGE), rng.uniform(0, _MAX_ELONGATION)
    weights = _fit_kernel_weights(lambda r: (r / (r + 2 ** (1 / exponent) - 1)) ** exponent, _CENTRAL_KERNEL_RADII)
    axis = rng.standard_normal(3)
    # The split multiplies the variance along `axis` by 1 + 10 elongation². Shrinking preserves the kernel's volume.
    radii = np.repeat(_CENTRAL_KERNEL_RADII, 3) * (1 + 10 * elongation**2) ** (-1 / 6)
    shifts = np.tile([-elongation, 0, elongation], len(weights)) * radii
    return shifts[:, None] * axis / np.linalg.norm(axis), radii, np.repeat(weights / 3, 3)


def render_catalogue_stars(members: GroupMembers, is_kept: np.ndarray, rng: np.random.Generator, name: str) -> Stars:
    """Return kernels for the central galaxy, and for each luminous satellite in the mask `is_kept`."""
    if not members.stellar_masses[0] > 0:
        raise InputError(f"{name} has no stars in its central subhalo")
    rows = np.union1d(0, np.flatnonzero(is_kept & members.is_cosmological & (members.stellar_masses > 0)))
    stellar_masses, radii, metallicities = (
        column[rows] for column in (members.stellar_masses, members.stellar_half_mass_radii, members.metallicities)
    )
    radii = np.where(radii > 0, radii, _compute_default_radii(stellar_masses))
    metallicities = np.where(metallicities >= 0, metallicities, _compute_default_metallicities(stellar_masses))
    ages, masses = _fit_populations(stellar_masses, metallicities, members.magnitudes[rows])
    central_offsets, central_radii, central_weights = _draw_central_kernels(rng)
    satellite_count = len(rows) - 1
    galaxy_indices = np.repeat(
        np.arange(len(rows)), [len(central_radii), *[len(_SATELLITE_KERNEL_RADII)] * satellite_count]
    )
    positions = members.offsets[rows][galaxy_indices]
    positions[: len(central_radii)] += radii[0] * central_offsets
    return Stars(
        positions,
        masses[galaxy_indices] * np.append(central_weights, np.tile(_get_plummer_weights(), satellite_count)),
        ages[galaxy_indices],
        metallicities[galaxy_indices],
        radii[galaxy_indices] * np.append(central_radii, np.tile(_SATELLITE_KERNEL_RADII, satellite_count)),
        initial=False,
        name=name,
    )
