"""Deflection angles of the mass profiles, in float32, for one ray or a `SimdVector` of rays.

A `DEFLECTOR` record holds a profile's parameters, with lengths in arcsec. `precompute_coefficients` converts it, in
float64, to one row of a coefficient table, and `compute_deflection` evaluates that row. The record's generic fields
hold these lenstronomy parameters:

| kind          | strength      | shape | a       | b      |
|---------------|---------------|-------|---------|--------|
| POWER_LAW     | θ_E^(γ-1)     | γ     | e1      | e2     |
| NFW           | alpha_Rs      | Rs    |         |        |
| TRUNCATED_NFW | alpha_Rs      | Rs    | r_trunc |        |
| LINEAR        | kappa         |       | gamma1  | gamma2 |
| MULTIPOLE     | a_m           | m     | phi_m   |        |
| CORED_SPHERE  | a             | s     |         |        |
| CORED_NFW     | alpha_Rs      | Rs    | r_trunc | r_core |

A power law stores θ_E^(γ-1) because θ_E itself underflows for low-mass halos as γ approaches 1. The field `mass` is in
M☉ for a halo drawn from a mass function, and 0 otherwise. An ABSENT record deflects nothing.
"""

import math
from typing import Any

import numpy as np

from halfmode.lensing.raytracing.compilation import jit_inline
from halfmode.lensing.raytracing.simd import (
    exp2,
    fit_polynomial,
    is_any_less,
    log2,
    maximum,
    minimum,
    select_less,
    sqrt,
    zero_like,
)

ABSENT, POWER_LAW, NFW, TRUNCATED_NFW, LINEAR, MULTIPOLE, CORED_SPHERE, CORED_NFW = range(8)
DEFLECTOR = np.dtype(
    [("kind", "i8")] + [(name, "f8") for name in ("x", "y", "strength", "shape", "a", "b", "mass")],
    align=True,
)

# Column indices of the coefficient table. The meaning of columns 3 and above depends on the profile.
KIND, X, Y = range(3)
# POWER_LAW. COS and SIN are of the position angle; Q_COS and Q_SIN are those times the axis ratio q.
COS, SIN, Q_COS, Q_SIN, LOG_SCALE, POWER, TERM_COUNT, SERIES_START = range(3, 11)
# NFW and TRUNCATED_NFW, with x = r / Rs and τ = r_trunc / Rs. Other profiles share the first columns.
AMPLITUDE, INVERSE_RS_SQUARED, TAU, OUTER_X_SQUARED, INVERSE_TAU, LOG_TAU = range(3, 9)
# CORED_NFW. With core = r_core / Rs, SCALE_ROOT is √(1 - core²) and TAU_ROOT is √(τ² - core²).
INNER_X_SQUARED, CORE_SQUARED, SCALE_ROOT, TAU_ROOT, CENTRAL_TERM = range(7, 12)
XX, XY, YY = range(3, 6)  # LINEAR: the Hessian of the lensing potential
CORE = 4  # CORED_SPHERE: the core radius
ORDER, ORDER_COS, ORDER_SIN = range(4, 7)  # MULTIPOLE: m, cos(m phi_m) and sin(m phi_m)

SERIES_TOLERANCE = 3e-7
MAX_ELLIPTICITY = 0.9
MAX_CORE_FRACTION = 0.9  # of the scale radius, and of the truncation radius
ONE, TWO, HALF, QUARTER, PI, LN2 = (np.float32(value) for value in (1, 2, 0.5, 0.25, math.pi, math.log(2)))
# Softens the radius by 1e-9, so that a ray through a profile's centre has zero deflection rather than NaN.
MIN_RADIUS_SQUARED = np.float32(1e-18)
NFW_MASS_AT_SCALE_RADIUS = 1 - math.log(2)


def compute_column_count(ellipticity: float) -> int:
    """Return the table width needed for a power law of `ellipticity` e, whose series term n is at most e^n."""
    return SERIES_START + 2 + int(math.log(SERIES_TOLERANCE) / math.log(max(ellipticity, 1e-3)))


@jit_inline
def evaluate_polynomial(x: Any, coefficients: Any) -> Any:
    """Evaluate a polynomial by Horner's rule, with `coefficients` from the highest power down."""
    total = x * coefficients[0] + coefficients[1]
    for k in range(2, len(coefficients)):
        total = total * x + coefficients[k]
    return total


@jit_inline
def evaluate_clenshaw(table: Any, row: Any, start_column: Any, term_count: Any, two_cosine: Any) -> Any:
    """Run Clenshaw's recurrence on the `term_count` coefficients c_n that begin at table[row, start_column].

    Return (b0, b1) such that Σ c_n f_n = b0 f_0 - b1 f_-1, for any f with f_n+1 = two_cosine · f_n - f_n-1.
    """
    previous = zero_like(two_cosine)
    current = previous + table[row, np.uintp(start_column + term_count - 1)]
    for column in range(start_column + term_count - 2, start_column - 1, -1):
        current, previous = two_cosine * current + (table[row, np.uintp(column)] - previous), current
    return current, previous


@jit_inline
def _precompute_power_law(deflector: Any, table: Any, row: Any, series_tolerance: Any) -> None:
    """Store the orientation, normalisation and angular series of an elliptical power law of slope t = γ - 1."""
    t, e1, e2 = deflector["shape"] - 1.0, deflector["a"], deflector["b"]
    e = math.sqrt(e1 * e1 + e2 * e2)
    q = (1.0 - e) / (1.0 + e)
    cos_2phi = min(1.0, max(-1.0, e1 / e)) if e > 0 else 1.0
    cos, sin = math.sqrt(0.5 + 0.5 * cos_2phi), math.copysign(math.sqrt(0.5 - 0.5 * cos_2phi), e2)
    table[row, COS], table[row, SIN], table[row, Q_COS], table[row, Q_SIN] = cos, sin, q * cos, q * sin
    table[row, LOG_SCALE] = max(math.log2((1.0 + e) * deflector["strength"]) + 0.5 * t * math.log2(q), -90.0)
    table[row, POWER] = -0.5 * t
    term, n = 1.0, 0
    while abs(term) > series_tolerance and SERIES_START + n < table.shape[1]:
        table[row, SERIES_START + n] = term
        n += 1
        term *= -e * (2 * n - 2 + t) / (2 * n + 2 - t)
    table[row, TERM_COUNT] = n


@jit_inline
def _deflect_power_law(table: Any, row: Any, dx: Any, dy: Any) -> Any:
    """Return the deflection of an elliptical power law at the offset (dx, dy) from its centre.

    This follows Tessore & Metcalf 2015 (arXiv:1507.01819), with the angular series summed without trigonometric calls.
    """
    cos, sin = table[row, COS], table[row, SIN]
    major = dx * table[row, Q_COS] + dy * table[row, Q_SIN]
    minor = dy * cos - dx * sin
    major_squared = major * major + MIN_RADIUS_SQUARED
    radius_squared = minor * minor + major_squared
    scale = exp2(log2(radius_squared) * table[row, POWER] + table[row, LOG_SCALE])
    two_cosine = major_squared / radius_squared * (TWO * TWO) - TWO
    b0, b1 = evaluate_clenshaw(table, row, SERIES_START, int(table[row, TERM_COUNT]), two_cosine)
    alpha_major, alpha_minor = scale * major * (b0 - b1), scale * minor * (b0 + b1)
    return alpha_major * cos - alpha_minor * sin, alpha_major * sin + alpha_minor * cos


def _compute_atanh_ratio(u: np.ndarray) -> np.ndarray:
    """Return atanh(√u) / √u, continued analytically to u < 0."""
    root = np.sqrt(u.astype(complex))
    return (np.arctanh(root) / root).real


_ATANH_RATIO = fit_polynomial(_compute_atanh_ratio, -1, 1 / 3, 11)
_LOG1P_RATIO = fit_polynomial(lambda y: np.log1p(y) / y, -0.07, 0.25, 5)


@jit_inline
def _compute_nfw_mass(x_squared: Any) -> Any:
    """Return (g, ln(x/2)), where g = ln(x/2) + F (Bartelmann 1996) is the projected NFW mass inside x = r / Rs.

    F = 2/(1+x) · atanh(√u)/√u with u = (1-x)/(1+x) is a single smooth function across x = 1. For x < 1/2 the two terms
    of g cancel catastrophically, so an algebraically combined form is used.
    """
    x = sqrt(x_squared)
    log_half_x = log2(x_squared) * (HALF * LN2) - LN2
    ratio = TWO / (ONE + x)
    g = log_half_x + ratio * evaluate_polynomial(ratio - ONE, _ATANH_RATIO)
    if is_any_less(x, HALF):
        root = sqrt(ONE - minimum(x_squared, QUARTER))
        d = x_squared / (ONE + root)
        g_small_x = d * (log_half_x + HALF * evaluate_polynomial(d * -HALF, _LOG1P_RATIO)) / (zero_like(x) - root)
        g = select_less(x, HALF, g_small_x, g)
    return g, log_half_x


@jit_inline
def _compute_truncated_nfw_mass(table: Any, row: Any, x_squared: Any) -> Any:
    """Return the projected mass of a truncated NFW profile inside x, without its factor τ²/(τ²+1)².

    This is Baltz et al. 2009 (arXiv:0705.0682), rearranged to avoid cancellation in float32.
    """
    (g, log_half_x), tau = _compute_nfw_mass(x_squared), table[row, TAU]
    root_sum = tau + sqrt(x_squared + tau * tau)
    root_difference = x_squared / root_sum
    log_half_sum, y = log2(root_sum * HALF) * LN2, root_difference * (HALF * table[row, INVERSE_TAU])
    log1p = log_half_sum - table[row, LOG_TAU]
    if is_any_less(y, QUARTER):
        log1p = select_less(y, QUARTER, y * evaluate_polynomial(minimum(y, QUARTER), _LOG1P_RATIO), log1p)
    logarithmic_terms = g - log1p - (y + y) * (log_half_sum - log_half_x)
    return (tau * tau - ONE) * logarithmic_terms + TWO * x_squared * (g - log_half_x) - PI * root_difference


@jit_inline
def _precompute_nfw(deflector: Any, table: Any, row: Any) -> None:
    amplitude = deflector["strength"] / (deflector["shape"] * NFW_MASS_AT_SCALE_RADIUS)
    if deflector["kind"] == TRUNCATED_NFW:
        tau = min(deflector["a"] / deflector["shape"], 1e6)
        amplitude *= (tau / (tau * tau + 1.0)) ** 2
        table[row, TAU], table[row, INVERSE_TAU], table[row, LOG_TAU] = tau, 1.0 / tau, math.log(tau)
        # 99.9% of the mass lies inside this radius. Beyond it, the rounding error would exceed the neglected mass.
        table[row, OUTER_X_SQUARED] = 2500.0 * tau * (1.0 + tau)
    table[row, AMPLITUDE] = amplitude
    table[row, INVERSE_RS_SQUARED] = 1.0 / deflector["shape"] ** 2


@jit_inline
def _deflect_nfw(table: Any, row: Any, dx: Any, dy: Any) -> Any:
    x_squared = maximum((dx * dx + dy * dy) * table[row, INVERSE_RS_SQUARED], MIN_RADIUS_SQUARED)
    if table[row, KIND] == NFW:
        mass = _compute_nfw_mass(x_squared)[0]
    else:
        mass = _compute_truncated_nfw_mass(table, row, minimum(x_squared, table[row, OUTER_X_SQUARED]))
    mean_convergence = mass * (table[row, AMPLITUDE] / x_squared)
    return mean_convergence * dx, mean_convergence * dy


@jit_inline
def _compute_cored_term(x_squared: Any, core_squared: Any, root: Any) -> Any:
    """Return atanh(u) / u with u = root / √(x² + core² + root²), in float64."""
    u = root / math.sqrt(x_squared + core_squared + root * root)
    return math.atanh(u) / u


@jit_inline
def compute_cored_nfw_mass(x: Any, core: Any, tau: Any) -> Any:
    """Return the projected mass of a cored, truncated NFW profile inside x = r / Rs, in units of 4π ρ0 Rs³.

    The density is lenstronomy's TNFWC: ρ = ρ0 τ² / (√(x² + core²) (1 + x²) (x² + τ²)), where `core` and `tau` are the
    core and truncation radii in units of Rs. The formula requires core < min(1, τ) and τ ≠ 1.
    """
    core_squared = core * core
    scale_root, tau_root = math.sqrt(1.0 - core_squared), math.sqrt(tau * tau - core_squared)
    term_at_x = _compute_cored_term(x * x, core_squared, scale_root) - _compute_cored_term(
        x * x, core_squared, tau_root
    )
    central_term = _compute_cored_term(0.0, core_squared, scale_root) - _compute_cored_term(0.0, core_squared, tau_root)
    return (term_at_x - central_term) * tau * tau / (tau * tau - 1.0)


@jit_inline
def shift_tau_from_unity(tau: Any) -> Any:
    """Move `tau` at least 0.01 away from 1, where the two terms of `compute_cored_nfw_mass` cancel."""
    return tau if abs(tau - 1.0) >= 0.01 else 1.0 + math.copysign(0.01, tau - 1.0)


@jit_inline
def _precompute_cored_nfw(deflector: Any, table: Any, row: Any) -> None:
    scale_radius = deflector["shape"]
    core, tau = deflector["b"] / scale_radius, shift_tau_from_unity(deflector["a"] / scale_radius)
    core_squared = core * core
    scale_root, tau_root = math.sqrt(1.0 - core_squared), math.sqrt(tau * tau - core_squared)
    amplitude = deflector["strength"] / (scale_radius * compute_cored_nfw_mass(1.0, core, tau))
    table[row, AMPLITUDE], table[row, INVERSE_RS_SQUARED] = amplitude * tau * tau / (tau * tau - 1.0), scale_radius**-2
    table[row, CORE_SQUARED], table[row, SCALE_ROOT], table[row, TAU_ROOT] = core_squared, scale_root, tau_root
    table[row, CENTRAL_TERM] = _compute_cored_term(0.0, core_squared, scale_root) - _compute_cored_term(
        0.0, core_squared, tau_root
    )
    # To 0.3%, the convergence is constant inside the inner radius and there is no mass beyond the outer radius.
    table[row, INNER_X_SQUARED], table[row, OUTER_X_SQUARED] = 0.01 * core_squared, 400.0 * max(tau, 1.0) ** 2


@jit_inline
def _compute_cored_term_float32(softened_x_squared: Any, root: Any) -> Any:
    """Evaluate `_compute_cored_term` in float32, from `softened_x_squared` = x² + core²."""
    hypotenuse = sqrt(softened_x_squared + root * root)
    return log2((hypotenuse + root) / sqrt(softened_x_squared)) * hypotenuse * (LN2 / root)


@jit_inline
def _deflect_cored_nfw(table: Any, row: Any, dx: Any, dy: Any) -> Any:
    x_squared = maximum((dx * dx + dy * dy) * table[row, INVERSE_RS_SQUARED], table[row, INNER_X_SQUARED])
    softened_x_squared = minimum(x_squared, table[row, OUTER_X_SQUARED]) + table[row, CORE_SQUARED]
    term_at_x = _compute_cored_term_float32(softened_x_squared, table[row, SCALE_ROOT]) - _compute_cored_term_float32(
        softened_x_squared, table[row, TAU_ROOT]
    )
    mean_convergence = (term_at_x - table[row, CENTRAL_TERM]) * (table[row, AMPLITUDE] / x_squared)
    return mean_convergence * dx, mean_convergence * dy


@jit_inline
def _precompute_multipole(deflector: Any, table: Any, row: Any) -> None:
    m = deflector["shape"]
    table[row, AMPLITUDE], table[row, ORDER] = deflector["strength"] / (1.0 - m * m), m
    table[row, ORDER_COS], table[row, ORDER_SIN] = math.cos(m * deflector["a"]), math.sin(m * deflector["a"])


@jit_inline
def _deflect_multipole(table: Any, row: Any, dx: Any, dy: Any) -> Any:
    """Return the deflection of an isothermal multipole of order m (Xu et al. 2015, arXiv:1410.3282)."""
    inverse_radius = ONE / sqrt(dx * dx + dy * dy + MIN_RADIUS_SQUARED)
    unit_x, unit_y = dx * inverse_radius, dy * inverse_radius
    cos, sin = zero_like(dx) + table[row, ORDER_COS], zero_like(dx) - table[row, ORDER_SIN]
    for _ in range(int(table[row, ORDER])):
        cos, sin = cos * unit_x - sin * unit_y, cos * unit_y + sin * unit_x
    radial, tangential = cos * table[row, AMPLITUDE], sin * (table[row, AMPLITUDE] * table[row, ORDER])
    return radial * unit_x + tangential * unit_y, radial * unit_y - tangential * unit_x


@jit_inline
def _deflect_cored_sphere(table: Any, row: Any, dx: Any, dy: Any) -> Any:
    """Return the deflection of a cored sphere, whose convergence is κ = a / (2 (s² + r²)^(3/2))."""
    core = table[row, CORE]
    root = sqrt(dx * dx + dy * dy + core * core)
    mean_convergence = table[row, AMPLITUDE] / (root * (root + core))
    return mean_convergence * dx, mean_convergence * dy


@jit_inline
def precompute_coefficients(deflector: Any, table: Any, row: Any, series_tolerance: Any) -> None:
    """Fill table[row] from a `DEFLECTOR` record.

    A power law's angular series is truncated at the first term whose magnitude is at most `series_tolerance`.
    """
    kind = deflector["kind"]
    if kind != LINEAR and deflector["strength"] == 0:
        kind = ABSENT
    table[row, KIND], table[row, X], table[row, Y] = kind, deflector["x"], deflector["y"]
    if kind == POWER_LAW:
        _precompute_power_law(deflector, table, row, series_tolerance)
    elif kind == LINEAR:
        table[row, XX] = deflector["strength"] + deflector["a"]
        table[row, YY] = deflector["strength"] - deflector["a"]
        table[row, XY] = deflector["b"]
    elif kind == MULTIPOLE:
        _precompute_multipole(deflector, table, row)
    elif kind == CORED_SPHERE:
        table[row, AMPLITUDE], table[row, CORE] = deflector["strength"] / deflector["shape"], deflector["shape"]
    elif kind == CORED_NFW:
        _precompute_cored_nfw(deflector, table, row)
    elif kind != ABSENT:
        _precompute_nfw(deflector, table, row)


@jit_inline
def compute_deflection(table: Any, row: Any, x: Any, y: Any) -> Any:
    """Return the deflection (α_x, α_y) of the deflector in table[row] at the position (x, y), all in arcsec."""
    kind, dx, dy = table[row, KIND], x - table[row, X], y - table[row, Y]
    if kind == POWER_LAW:
        return _deflect_power_law(table, row, dx, dy)
    if kind == ABSENT:
        return zero_like(x), zero_like(x)
    if kind == LINEAR:
        return dx * table[row, XX] + dy * table[row, XY], dx * table[row, XY] + dy * table[row, YY]
    if kind == MULTIPOLE:
        return _deflect_multipole(table, row, dx, dy)
    if kind == CORED_SPHERE:
        return _deflect_cored_sphere(table, row, dx, dy)
    if kind == CORED_NFW:
        return _deflect_cored_nfw(table, row, dx, dy)
    return _deflect_nfw(table, row, dx, dy)
