"""Draw a halo from a lens plane's population, and convert its mass to the parameters of a `DEFLECTOR` record."""

import math
from typing import Any

import numpy as np

from halfmode.lensing.raytracing.compilation import jit_inline
from halfmode.lensing.raytracing.profiles import (
    ABSENT,
    CORED_NFW,
    MAX_CORE_FRACTION,
    NFW_MASS_AT_SCALE_RADIUS,
    POWER_LAW,
    TRUNCATED_NFW,
    compute_cored_nfw_mass,
    shift_tau_from_unity,
)
from halfmode.lensing.raytracing.random_streams import derive_key, draw_normal, draw_uniform
from halfmode.physics.halos import (
    compute_collapse_probability,
    compute_concentration,
    compute_nfw_enclosed_mass,
    compute_r200,
    compute_tidal_radius,
    compute_wdm_concentration_factor,
)
from halfmode.physics.mass_function import compute_wdm_suppression

MIN_SLOPE, MAX_SLOPE = 1.01, 2.99
# A core-collapsed halo keeps its NFW mass inside the radius of maximum circular velocity, as in pyHalo. This is that
# radius in units of Rs.
COLLAPSE_MATCHING_RADIUS = 2.16

# One lens plane of one image. Lengths are in arcsec and masses in M☉, so densities are per arcsec² or arcsec³. The
# plane's halos are rows `start` to `stop` of a halo table, `kind` is their profile, and `key` seeds their random
# streams. `is_main` marks the plane of the main deflector, and `on_arcs` restricts halo positions to arc pixels.
PLANE = np.dtype(
    [("key", "u8")]
    + [
        (name, "i8")
        for name in ("start", "stop", "kind", "is_main", "on_arcs", "subtracts_mass_sheet", "has_centred_sheet")
    ]
    + [
        (name, "f8")
        for name in (
            "z",
            "comoving_distance_ratio",  # comoving distance of the plane divided by that of the source
            "sheet_convergence",  # convergence of the uniform mass sheet subtracted from the plane
            "sheet_x",  # centre of the mass sheet, where its deflection is zero
            "sheet_y",
            "radius",  # radius of the disc that contains the halos
            "mass_min",
            "mass_max",
            "log_slope",
            "half_mode_mass",
            "gamma",
            "gamma_scatter",
            "ellipticity",
            "concentration_a",
            "concentration_b",
            "concentration_factor",
            "concentration_scatter",
            "core_size",
            "collapsed_fraction",
            "collapsed_per_dex",
            "collapsed_gamma",
            "critical_density",
            "critical_surface_density",
            "kpc_per_arcsec",
            "host_radius_kpc",  # 0 for field halos, which are truncated at their r200
        )
    ],
    align=True,
)

# Counters of the random draws in a halo's stream. Changing a value changes the images of every seed.
_MASS, _SURVIVAL, _PIXEL, _POSITION_U, _POSITION_V, _E1, _E2, _CONCENTRATION, _DEPTH, _SLOPE = range(10)
_MAX_SLOPE_ATTEMPTS = 100
_COLLAPSE = _SLOPE + _MAX_SLOPE_ATTEMPTS


@jit_inline
def compute_power_law_strength(mass: Any, gamma: Any, radius: Any, critical_surface_density: Any) -> Any:
    """Return θ_E^(γ-1) of a sphere with density ∝ r^-γ that encloses `mass` (M☉) within `radius` (arcsec)."""
    log_gamma_function_ratio = math.lgamma(0.5 * gamma - 0.5) - math.lgamma(0.5 * gamma)
    scale = math.exp((gamma - 3.0) * math.log(radius) + log_gamma_function_ratio)
    return mass * scale / (2.0 * math.sqrt(math.pi) * critical_surface_density)


@jit_inline
def compute_nfw_strength(mass: Any, c200: Any, scale_radius: Any, critical_surface_density: Any) -> Any:
    """Return alpha_Rs, the deflection in arcsec at `scale_radius`, of an NFW halo with M200 = `mass` (M☉)."""
    return (
        mass
        * NFW_MASS_AT_SCALE_RADIUS
        / (math.pi * critical_surface_density * compute_nfw_enclosed_mass(c200) * scale_radius)
    )


@jit_inline
def _draw_mass(plane: Any, key: Any) -> Any:
    """Draw a mass in M☉ from dN/dlnM ∝ M^log_slope, by inverse transform sampling."""
    log_mass_range = math.log(plane["mass_max"] / plane["mass_min"])
    slope = plane["log_slope"]
    u = draw_uniform(key, _MASS)
    if abs(slope) < 1e-6:
        return plane["mass_min"] * math.exp(u * log_mass_range)
    return plane["mass_min"] * math.exp(math.log1p(u * math.expm1(slope * log_mass_range)) / slope)


@jit_inline
def _draw_slope(plane: Any, key: Any) -> Any:
    """Draw a power-law slope from a normal distribution truncated to [MIN_SLOPE, MAX_SLOPE], by rejection."""
    for attempt in range(_MAX_SLOPE_ATTEMPTS):
        slope = plane["gamma"] * (1.0 + plane["gamma_scatter"] * draw_normal(key, _SLOPE + attempt))
        if MIN_SLOPE <= slope <= MAX_SLOPE:
            return slope
    return plane["gamma"]


@jit_inline
def _draw_position(plane: Any, key: Any, arc_pixels: Any, pixels_per_side: Any, pixel_scale: Any) -> Any:
    """Draw (x, y) in arcsec, uniformly over the arc pixels or over the plane's disc.

    `arc_pixels` lists flat pixel indices, and its last element is their count.
    """
    u, v = draw_uniform(key, _POSITION_U), draw_uniform(key, _POSITION_V)
    if plane["on_arcs"]:
        pixel = arc_pixels[int(draw_uniform(key, _PIXEL) * arc_pixels[len(arc_pixels) - 1])]
        column, row = pixel % pixels_per_side + u, pixel // pixels_per_side + v
        return (column - 0.5 * pixels_per_side) * pixel_scale, (row - 0.5 * pixels_per_side) * pixel_scale
    radius, angle = plane["radius"] * math.sqrt(u), 2.0 * math.pi * v
    return radius * math.cos(angle), radius * math.sin(angle)


@jit_inline
def _draw_truncation_radius(plane: Any, key: Any, halo: Any, r200: Any) -> Any:
    """Return a subhalo's tidal radius at a random line-of-sight depth, or `r200` for a field halo. In arcsec."""
    if plane["host_radius_kpc"] == 0:
        return r200
    # Most subhalos projected near the host's centre lie far from it along the line of sight: their number density is ∝
    # 1 / (1 + (r / host_core_radius)²) out to the host's radius.
    host_core_radius = 0.3 * plane["host_radius_kpc"]
    depth = host_core_radius * math.tan(draw_uniform(key, _DEPTH) * math.atan(1 / 0.3))
    projected_distance = math.sqrt(halo["x"] ** 2 + halo["y"] ** 2) * plane["kpc_per_arcsec"]
    return compute_tidal_radius(halo["mass"], math.sqrt(depth**2 + projected_distance**2)) / plane["kpc_per_arcsec"]


@jit_inline
def _set_collapsed_profile(plane: Any, halo: Any, c200: Any, scale_radius: Any) -> None:
    """Set `halo` to a spherical power law with the NFW profile's mass inside `COLLAPSE_MATCHING_RADIUS`."""
    gamma = plane["collapsed_gamma"]
    matched_mass = halo["mass"] * compute_nfw_enclosed_mass(COLLAPSE_MATCHING_RADIUS) / compute_nfw_enclosed_mass(c200)
    halo["kind"], halo["shape"], halo["a"], halo["b"] = POWER_LAW, gamma, 0.0, 0.0
    matching_radius = COLLAPSE_MATCHING_RADIUS * scale_radius
    halo["strength"] = compute_power_law_strength(
        matched_mass, gamma, matching_radius, plane["critical_surface_density"]
    )


@jit_inline
def _set_cored_profile(plane: Any, halo: Any, c200: Any, truncation_radius: Any) -> None:
    """Set the cored NFW parameters of `halo`, normalised so that the untruncated profile has M200 inside r200."""
    scale_radius = halo["shape"]
    tau = shift_tau_from_unity(truncation_radius / scale_radius)
    core = min(plane["core_size"], MAX_CORE_FRACTION * tau)
    scale_root = math.sqrt(1.0 - core * core)
    enclosed_mass = math.asinh(c200 / core) - math.atanh(scale_root * c200 / math.hypot(c200, core)) / scale_root
    projected_mass = halo["mass"] * compute_cored_nfw_mass(1.0, core, tau) / enclosed_mass
    halo["strength"] = projected_mass / (math.pi * plane["critical_surface_density"] * scale_radius)
    halo["a"], halo["b"] = tau * scale_radius, core * scale_radius


@jit_inline
def draw_halo(plane: Any, halo_index: Any, arc_pixels: Any, pixels_per_side: Any, pixel_scale: Any, halo: Any) -> None:
    """Fill the `DEFLECTOR` record `halo` with halo `halo_index` of the `PLANE` record `plane`.

    Warm dark matter is sampled by thinning the cold population: a rejected halo has the kind `ABSENT`.
    """
    key = derive_key(plane["key"], halo_index)
    mass, half_mode_mass = _draw_mass(plane, key), plane["half_mode_mass"]
    if half_mode_mass > 0 and draw_uniform(key, _SURVIVAL) > compute_wdm_suppression(mass, half_mode_mass):
        halo["kind"] = ABSENT
        return
    halo["kind"], halo["mass"] = plane["kind"], mass
    halo["x"], halo["y"] = _draw_position(plane, key, arc_pixels, pixels_per_side, pixel_scale)
    r200 = compute_r200(mass, plane["critical_density"])
    if plane["kind"] == POWER_LAW:
        halo["shape"] = _draw_slope(plane, key)
        halo["strength"] = compute_power_law_strength(mass, halo["shape"], r200, plane["critical_surface_density"])
        halo["a"] = plane["ellipticity"] * (2.0 * draw_uniform(key, _E1) - 1.0)
        halo["b"] = plane["ellipticity"] * (2.0 * draw_uniform(key, _E2) - 1.0)
        return
    c200 = plane["concentration_factor"] * compute_concentration(
        mass, plane["concentration_a"], plane["concentration_b"]
    )
    c200 *= compute_wdm_concentration_factor(mass, half_mode_mass, plane["z"])
    c200 *= 10.0 ** (plane["concentration_scatter"] * draw_normal(key, _CONCENTRATION))
    if draw_uniform(key, _COLLAPSE) < compute_collapse_probability(
        mass, plane["collapsed_fraction"], plane["collapsed_per_dex"]
    ):
        _set_collapsed_profile(plane, halo, c200, r200 / c200)
        return
    halo["shape"] = r200 / c200
    if plane["kind"] == CORED_NFW:
        _set_cored_profile(plane, halo, c200, _draw_truncation_radius(plane, key, halo, r200))
        return
    halo["strength"] = compute_nfw_strength(mass, c200, r200 / c200, plane["critical_surface_density"])
    if plane["kind"] == TRUNCATED_NFW:
        halo["a"] = _draw_truncation_radius(plane, key, halo, r200)
