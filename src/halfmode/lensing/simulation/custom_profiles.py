"""User-registered halo density profiles.

A registered density is projected once and fitted by a sum of cored spheres, each of which costs one square root to
evaluate (Oguri 2021, arXiv:2106.11464). Halos are first drawn as NFW halos, which sets their mass and concentration,
and then replaced by that sum. A new profile therefore needs no kernel compilation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from halfmode.lensing.raytracing.profiles import CORED_SPHERE, NFW, POWER_LAW
from halfmode.lensing.simulation.config import PROFILES, LensConfig
from halfmode.physics.halos import compute_r200
from halfmode.runtime.errors import InputError

# Radii are in units of the scale radius.
CORE_RADII = np.geomspace(1e-3, 3e3, 36)
FITTED_RADII = np.geomspace(3e-3, 300, 200)
MAX_RELATIVE_MASS_ERROR = 0.01
_SHELL_RADII = np.geomspace(1e-7, 1e6, 6000)


@dataclass(frozen=True)
class _CoredSphereExpansion:
    """A profile whose projected mass inside x is Σ masses · (1 - core_radii / √(core_radii² + x²)).

    `enclosed_masses` is the 3-D mass inside each of `_SHELL_RADII`, in the same units as `masses`.
    """

    core_radii: np.ndarray
    masses: np.ndarray
    enclosed_masses: np.ndarray


_registered_profiles: dict[str, _CoredSphereExpansion] = {}


def register_profile(name: str, density: Callable[[np.ndarray], np.ndarray]) -> None:
    """Register a spherical halo profile. Register it again in each process that loads a config or model that names it.

    Each halo is normalised to its M200 inside r200 = c r_s, with c from the mass-concentration relation.

    Args:
        name: The value of `profile` that selects it in a config.
        density: A function from an array of r / r_s to the 3-D density, in any normalisation.
    """
    name = name.lower()
    if name in PROFILES and name not in _registered_profiles:
        raise InputError(f"'{name}' is a built-in profile; choose another name")
    mass_per_log_radius = 4 * np.pi * _SHELL_RADII**3 * density(_SHELL_RADII)
    if not (np.isfinite(mass_per_log_radius).all() and mass_per_log_radius.min() >= 0 and mass_per_log_radius.any()):
        raise InputError(f"the density of '{name}' must be finite and non-negative at every radius")
    sine_squared = np.minimum(FITTED_RADII[:, None] / _SHELL_RADII, 1) ** 2
    projected_masses = np.trapezoid(
        mass_per_log_radius * sine_squared / (1 + np.sqrt(1 - sine_squared)), np.log(_SHELL_RADII)
    )
    basis = (1 - CORE_RADII / np.hypot(CORE_RADII, FITTED_RADII[:, None])) / projected_masses[:, None]
    column_scales = basis.max(0)
    # Ridge regularisation keeps terms of opposite sign small enough to sum in float32.
    regularised_basis = np.concatenate([basis / column_scales, 1e-3 * np.eye(len(CORE_RADII))])
    weights = np.linalg.lstsq(regularised_basis, np.append(np.ones(len(basis)), 0 * CORE_RADII))[0]
    if (error := abs(basis / column_scales @ weights - 1).max()) > MAX_RELATIVE_MASS_ERROR:
        raise InputError(
            f"the density of '{name}' changes too sharply to fit with cored spheres: "
            f"the projected mass error is {error:.1%}, above {MAX_RELATIVE_MASS_ERROR:.0%}"
        )
    enclosed_masses = (np.cumsum(mass_per_log_radius) - mass_per_log_radius / 2) * np.log(
        _SHELL_RADII[1] / _SHELL_RADII[0]
    )
    _registered_profiles[name] = _CoredSphereExpansion(CORE_RADII, weights / column_scales, enclosed_masses)
    PROFILES.add(name)


def has_custom_profile(config: LensConfig) -> bool:
    """Return whether the subhalos or the line-of-sight halos of `config` use a registered profile."""
    return any(
        section is not None and section.profile in _registered_profiles
        for section in (config.subhalos, config.line_of_sight)
    )


def expand_custom_halos(config: LensConfig, planes: np.ndarray, halos: np.ndarray) -> np.ndarray:
    """Return `halos` with each uncollapsed halo of a registered profile replaced by its cored spheres.

    The `start` and `stop` of `planes` are updated in place.
    """
    deflectors_by_plane, start = [], 0
    for plane in planes.ravel():
        deflectors = halos[plane["start"] : plane["stop"]]
        section = config.subhalos if plane["is_main"] else config.line_of_sight
        if section is not None and section.profile in _registered_profiles:
            spheres = _build_cored_spheres(
                _registered_profiles[section.profile], plane, deflectors[deflectors["kind"] == NFW]
            )
            deflectors = np.concatenate([spheres, deflectors[deflectors["kind"] == POWER_LAW]])
        deflectors_by_plane.append(deflectors)
        plane["start"], plane["stop"], start = start, start + len(deflectors), start + len(deflectors)
    return np.concatenate(deflectors_by_plane)


def _build_cored_spheres(profile: _CoredSphereExpansion, plane: np.ndarray, halos: np.ndarray) -> np.ndarray:
    """Return the `DEFLECTOR` records of the spheres of `halos`. Only each halo's first sphere records its mass."""
    scale_radius = halos["shape"]
    mass_inside_r200 = np.interp(
        compute_r200(halos["mass"], plane["critical_density"]) / scale_radius, _SHELL_RADII, profile.enclosed_masses
    )
    spheres = np.repeat(halos[:, None], len(profile.core_radii), 1)
    spheres["kind"], spheres["shape"] = CORED_SPHERE, np.outer(scale_radius, profile.core_radii)
    masses = np.outer(halos["mass"] / mass_inside_r200, profile.masses)
    spheres["strength"] = masses * spheres["shape"] / (np.pi * plane["critical_surface_density"])
    spheres["mass"][:, 1:] = 0
    return spheres.ravel()
