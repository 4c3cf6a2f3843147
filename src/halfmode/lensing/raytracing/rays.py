"""Per-ray operations for multi-plane ray tracing and surface brightness, on one ray or a `SimdVector` of rays.

Positions and deflections are in arcsec: θ on the image plane and β on the source plane.
"""

import math
from typing import Any

import numpy as np

from halfmode.imaging.noise import compute_noise_variance
from halfmode.lensing.raytracing.compilation import jit_inline
from halfmode.lensing.raytracing.profiles import ONE, compute_deflection
from halfmode.lensing.raytracing.simd import exp2, load_pair, log2, maximum, minimum, sqrt, truncate, zero_like

# Affine map from the source plane to stamp pixels: (column, row) = matrix · (β - (x, y)) + the stamp's centre, with
# matrix = [[xx, xy], [yx, yy]]. `brightness` converts a stamp value to the flux of one ray, in e⁻/s.
SOURCE_TRANSFORM = np.dtype([(name, "f4") for name in ("x", "y", "xx", "xy", "yx", "yy", "brightness")], align=True)
# A Sérsic profile. The flux of one ray is 2^(log_peak - falloff · (u² + v² + core)^power) in e⁻/s, where (u, v) =
# matrix · (θ - (x, y)) is in half-light radii.
SERSIC = np.dtype(
    [(name, "f4") for name in ("x", "y", "xx", "xy", "yx", "yy", "core", "power", "falloff", "log_peak")],
    align=True,
)
# Deflectors in each image's smooth lens: a power law, external shear, and multipoles of order 3 and 4.
SMOOTH_DEFLECTOR_COUNT = 4
BOUNDARY_POINT_COUNT = 64
_MIN_LOG2_FLUX = np.float32(-100)


@jit_inline
def sum_deflections(table: Any, start: Any, stop: Any, x: Any, y: Any) -> Any:
    """Return the total deflection (α_x, α_y) at (x, y) of rows `start` to `stop` of the coefficient `table`."""
    total_x, total_y = zero_like(x), zero_like(x)
    for row in range(start, stop):
        alpha_x, alpha_y = compute_deflection(table, row, x, y)
        total_x, total_y = total_x + alpha_x, total_y + alpha_y
    return total_x, total_y


@jit_inline
def compute_boundary_point(plane: Any, point_index: Any) -> Any:
    """Return one of `BOUNDARY_POINT_COUNT` equally spaced points on the boundary of the plane's disc."""
    angle = 2 * math.pi * (point_index + 0.5) / BOUNDARY_POINT_COUNT
    return np.float32(plane["radius"] * math.cos(angle)), np.float32(plane["radius"] * math.sin(angle))


@jit_inline
def set_mass_sheet(plane: Any, radial_sum: Any, alpha_x_sum: Any, alpha_y_sum: Any) -> None:
    """Set the plane's mass sheet from sums over its boundary points of α · θ (`radial_sum`) and of α.

    By the divergence theorem, `radial_sum` gives the mean convergence inside the disc. A centred sheet is also shifted
    so that it cancels the halos' mean deflection.
    """
    plane["sheet_convergence"] = radial_sum / (BOUNDARY_POINT_COUNT * plane["radius"] ** 2)
    if plane["has_centred_sheet"] and radial_sum > 0:
        plane["sheet_x"] = -alpha_x_sum / (BOUNDARY_POINT_COUNT * plane["sheet_convergence"])
        plane["sheet_y"] = -alpha_y_sum / (BOUNDARY_POINT_COUNT * plane["sheet_convergence"])


@jit_inline
def compute_step_weights(planes: Any, plane_index: Any) -> Any:
    """Return the weights of `step_to_next_plane`, from a plane to the next one or to the source, in a flat universe.

    They are (sheet convergence, D / (1 - D), 1 / D - 1 / D_next), with comoving distances D in units of the source's.
    """
    distance = planes[plane_index]["comoving_distance_ratio"]
    next_distance = planes[plane_index + 1]["comoving_distance_ratio"] if plane_index + 1 < len(planes) else 1.0
    return (
        np.float32(planes[plane_index]["sheet_convergence"]),
        np.float32(distance / (1.0 - distance)),
        np.float32(1.0 / distance - 1.0 / next_distance),
    )


@jit_inline
def step_to_next_plane(position: Any, accumulated_deflection: Any, alpha: Any, sheet_centre: Any, weights: Any) -> Any:
    """Propagate one coordinate of a ray to the next plane. Return the new (position, accumulated_deflection).

    `accumulated_deflection` is the distance-weighted sum of the deflections at the planes passed so far.
    """
    sheet_convergence, deflection_weight, inverse_distance_step = weights
    accumulated_deflection = (
        accumulated_deflection + (alpha - sheet_convergence * (position - sheet_centre)) * deflection_weight
    )
    return position - accumulated_deflection * inverse_distance_step, accumulated_deflection


@jit_inline
def _apply_affine_transform(transform: Any, x: Any, y: Any) -> Any:
    dx, dy = x - transform["x"], y - transform["y"]
    return dx * transform["xx"] + dy * transform["xy"], dx * transform["yx"] + dy * transform["yy"]


@jit_inline
def interpolate_source_light(transform: Any, stamp: Any, row_count: Any, column_count: Any, x: Any, y: Any) -> Any:
    """Return the flux of a ray at the source-plane position (x, y), by bilinear interpolation of the flat `stamp`.

    `transform` is a `SOURCE_TRANSFORM` record. The stamp must have a border of zeros, because rays outside it are
    clamped to its edge.
    """
    u, v = _apply_affine_transform(transform, x, y)
    u = minimum(maximum(u + np.float32(0.5 * (column_count - 1)), 0), column_count - 1)
    v = minimum(maximum(v + np.float32(0.5 * (row_count - 1)), 0), row_count - 1)
    column, row = minimum(truncate(u), column_count - 2), minimum(truncate(v), row_count - 2)
    u, v = u - column, v - row
    lower_left, lower_right = load_pair(stamp, row * np.float32(column_count) + column)
    upper_left, upper_right = load_pair(stamp, (row + ONE) * np.float32(column_count) + column)
    lower, upper = lower_left + u * (lower_right - lower_left), upper_left + u * (upper_right - upper_left)
    return transform["brightness"] * (lower + v * (upper - lower))


@jit_inline
def evaluate_lens_light(components: Any, x: Any, y: Any) -> Any:
    """Return the flux of a ray at the image-plane position (x, y), summed over the `SERSIC` records `components`."""
    total = zero_like(x)
    for k in range(len(components)):
        sersic = components[k]
        u, v = _apply_affine_transform(sersic, x, y)
        radius_power = exp2(log2(u * u + v * v + sersic["core"]) * sersic["power"])
        total = total + exp2(maximum(sersic["log_peak"] - radius_power * sersic["falloff"], _MIN_LOG2_FLUX))
    return total


@jit_inline
def add_pixel_noise(signal: Any, unit_noise: Any, exposure: Any) -> Any:
    """Add background and shot noise to `signal` (e⁻/s), given a standard normal deviate and an `EXPOSURE` record."""
    return signal + unit_noise * sqrt(
        compute_noise_variance(signal, exposure["background_rms"], exposure["exposure_time"])
    )
