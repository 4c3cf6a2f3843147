"""Corrections for the central cusp of a Sérsic profile, which a ray grid undersamples.

The profile is multiplied by a smooth window a few rays wide, and integrated in its elliptical radius. The errors of the
ray grid in the windowed flux, centroid and second moments are then corrected on the rays nearest the centre. After
convolution with a PSF wider than the ray spacing, only those moments matter.
"""

import numpy as np

from halfmode.lensing.raytracing.rays import SERSIC

# Lengths are in units of the ray spacing.
PATCH_SIDE_LENGTH = 11
WINDOW_RADIUS = 2.5
RESOLVED_RADIUS = 1.5
CORRECTION_SIGMA = 0.4
# Exponents (p, q) of the moments Σ flux · x^p y^q.
_MOMENT_ORDERS = np.array([(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)])
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(32)
_QUADRATURE_ANGLES = np.pi * (np.arange(12) + 0.5) / 12


def compute_cusp_corrections(
    lights: np.ndarray, rays_per_side: int, ray_spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (flat indices, fluxes) to add to supersampled images (image_count, rays_per_side, rays_per_side).

    `lights` are `SERSIC` records (image_count, component_count). The components of an image must share one centre.
    """
    lights = lights.astype([(name, "f8") for name in SERSIC.names or ()])
    centres = [lights[axis][:, :1] / ray_spacing + (rays_per_side - 1) / 2 for axis in "xy"]
    offsets = np.indices((PATCH_SIDE_LENGTH, PATCH_SIDE_LENGTH))[::-1].reshape(2, -1) - PATCH_SIDE_LENGTH // 2
    columns, rows = (np.round(centre).astype(int) + offset for centre, offset in zip(centres, offsets, strict=True))
    x, y = columns - centres[0], rows - centres[1]

    monomials = np.stack([x**p * y**q for p, q in _MOMENT_ORDERS], axis=1)
    window, target_moments = _evaluate_window(x * x + y * y), _integrate_moments(lights, ray_spacing)

    def evaluate_windowed(core: np.ndarray) -> np.ndarray:
        return _evaluate_cored_sersic(lights, core, x * ray_spacing, y * ray_spacing) * window

    # Unresolved light fills the cell of one ray, whose variance is 1/12. Its flux is what a core of `RESOLVED_RADIUS`
    # removes. Extrapolating from two core sizes cancels the flux that a core removes from resolved light.
    core = (RESOLVED_RADIUS * ray_spacing) ** 2 * abs(_compute_determinant(lights))
    unresolved_flux = target_moments[:, 0] - (2 * evaluate_windowed(core) - evaluate_windowed(2 * core)).sum(axis=1)
    target_moments += np.outer(unresolved_flux / 12, (_MOMENT_ORDERS == 2).any(axis=1))
    moment_errors = target_moments[..., None] - monomials @ evaluate_windowed(lights["core"])[..., None]
    basis = monomials * np.exp(-0.5 * (x * x + y * y) / CORRECTION_SIGMA**2)[:, None]
    coefficients = np.linalg.solve(monomials @ basis.swapaxes(1, 2), moment_errors)
    fluxes = (coefficients * basis).sum(axis=1)

    is_in_image = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < rays_per_side)
    indices = (np.arange(len(lights))[:, None] * rays_per_side + rows) * rays_per_side + columns
    return indices[is_in_image], fluxes[is_in_image].astype(np.float32)


def _evaluate_window(radius_squared: np.ndarray) -> np.ndarray:
    return np.exp(-((radius_squared / WINDOW_RADIUS**2) ** 2))


def _compute_determinant(lights: np.ndarray) -> np.ndarray:
    return lights["xx"] * lights["yy"] - lights["xy"] * lights["yx"]


def _evaluate_cored_sersic(lights: np.ndarray, core: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the fluxes (image_count, ray_count) that the kernels compute at offsets (x, y) arcsec from the centre."""
    light, x, y = lights[..., None], x[:, None], y[:, None]
    u, v = x * light["xx"] + y * light["xy"], x * light["yx"] + y * light["yy"]
    radius_power = (u * u + v * v + core[..., None]) ** light["power"]
    return np.exp2(light["log_peak"] - light["falloff"] * radius_power).sum(axis=1)


def _integrate_moments(lights: np.ndarray, ray_spacing: float) -> np.ndarray:
    """Return the exact moments (image_count, len(_MOMENT_ORDERS)) of the windowed light, by quadrature.

    Intermediate arrays have the axes (image, component, radius, angle).
    """
    light = lights[..., None, None]
    # Points on the half-light ellipse, in units of the ray spacing: the inverse matrix applied to the unit circle.
    determinant = _compute_determinant(light)
    cos, sin = np.cos(_QUADRATURE_ANGLES), np.sin(_QUADRATURE_ANGLES)
    x = (light["yy"] * cos - light["xy"] * sin) / (determinant * ray_spacing)
    y = (light["xx"] * sin - light["yx"] * cos) / (determinant * ray_spacing)
    # In the variable t = b r^(1/n), the flux of a ring is ∝ t^(2n-1) e^-t, which is smooth.
    sersic_index, b = 0.5 / light["power"], light["falloff"] * np.log(2)
    window_edge = b * (2 * WINDOW_RADIUS / np.hypot(x, y)) ** (1 / sersic_index)
    t_max = np.minimum(window_edge, 4 * sersic_index + 20)
    t = t_max * (_QUADRATURE_NODES[:, None] + 1) / 2
    radius_squared = (t / b) ** (2 * sersic_index)
    ring_fluxes = np.exp(-t) * sersic_index * radius_squared / t * t_max * _QUADRATURE_WEIGHTS[:, None] / 2
    angular_weight = (
        2 * np.pi / len(_QUADRATURE_ANGLES) * np.exp2(light["log_peak"]) / (abs(determinant) * ray_spacing**2)
    )
    flux = ring_fluxes * angular_weight * _evaluate_window(radius_squared * (x * x + y * y))
    radial_moment = (flux * radius_squared).sum(axis=2, keepdims=True)
    total_flux, *second_moments = (
        integrand.sum(axis=(1, 2, 3))
        for integrand in (flux, radial_moment * x * x, radial_moment * x * y, radial_moment * y * y)
    )
    return np.stack([total_flux, 0 * total_flux, 0 * total_flux, *second_moments], axis=1)
