"""The fitted mass model: an elliptical power law, external shear, m = 3 and 4 multipoles, and optional subhalos.

Deflections use the simulator's profiles. Angles are in arcsec.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from halfmode.lensing.modelling.follow_up_settings import FOLLOW_UP
from halfmode.lensing.modelling.kernels import add_deflections
from halfmode.lensing.modelling.settings import MASS
from halfmode.lensing.raytracing.lens import build_smooth_deflectors
from halfmode.lensing.raytracing.profiles import DEFLECTOR, POWER_LAW, compute_column_count
from halfmode.lensing.raytracing.simd import SIMD_WIDTH

if TYPE_CHECKING:
    from halfmode.lensing.modelling.nfw_halos import NfwHalos

# A multipole a_m cos m(φ - φ_m) is parametrised by its cosine and sine terms, in which the deflection is linear.
SMOOTH_PARAMETERS = (
    "theta_E",
    "gamma",
    "e1",
    "e2",
    "center_x",
    "center_y",
    "gamma1",
    "gamma2",
    "a3_cos",
    "a3_sin",
    "a4_cos",
    "a4_sin",
)
THETA_E, GAMMA, E1, E2, CENTER_X, CENTER_Y, GAMMA1, GAMMA2, FIRST_MULTIPOLE = range(9)
# A subhalo is a spherical power law. Its amplitude is its deflection at `MassModel.aperture`, which is proportional
# to the projected mass within that radius.
HALO_PARAMETERS = "x", "y", "deflection_amplitude", "slope"
HALO_X, HALO_Y, HALO_AMPLITUDE, HALO_SLOPE = range(4)
_HEAVY_TAILED = slice(E1, GAMMA2 + 1)
FINITE_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True, eq=False)
class MassModel:
    """Mass parameters with priors of location `mean` and scale `sigma`.

    `parameters` holds `SMOOTH_PARAMETERS`, followed by `HALO_PARAMETERS` for each subhalo. `aperture` is the radius in
    arcsec at which a subhalo's amplitude is defined. The ellipticity, the centre and the shear each have a
    bivariate Student-t prior with `degrees_of_freedom`, and the other priors are normal. `nfw_halos` identifies any
    subhalos that are NFW halos, and traces the rays if there are some.
    """

    parameters: np.ndarray
    mean: np.ndarray
    sigma: np.ndarray
    aperture: float = 0.25
    degrees_of_freedom: float = np.inf
    nfw_halos: NfwHalos | None = None

    @property
    def theta_E(self) -> float:
        return float(self.parameters[THETA_E])

    @property
    def halos(self) -> np.ndarray:
        """The subhalos' parameters, (halo_count, 4)."""
        return self.parameters[len(SMOOTH_PARAMETERS) :].reshape(-1, len(HALO_PARAMETERS))

    @property
    def _squared_deviations(self) -> np.ndarray:
        return ((self.parameters - self.mean) / self.sigma) ** 2

    @property
    def prior_chi2(self) -> float:
        """-2 ln of the prior's density, relative to its peak."""
        squares, nu = self._squared_deviations, self.degrees_of_freedom
        if np.isfinite(nu):
            pair_squares = squares[_HEAVY_TAILED].reshape(-1, 2).sum(1)
            return float(squares.sum() + ((nu + 2) * np.log1p(pair_squares / nu) - pair_squares).sum())
        return float(squares.sum())

    @cached_property
    def effective_sigma(self) -> np.ndarray:
        """The σ of the normal priors that have the same gradient at `parameters`, as in reweighted least squares."""
        sigma, nu = self.sigma.copy(), self.degrees_of_freedom
        pair_squares = self._squared_deviations[_HEAVY_TAILED].reshape(-1, 2).sum(1)
        sigma[_HEAVY_TAILED] *= np.sqrt((1 + pair_squares / nu) / (1 + 2 / nu)).repeat(2)
        return sigma

    def add_halo(self, position: np.ndarray, amplitude: float, position_sigma: float | None = None) -> Self:
        """Return a copy with an isothermal subhalo at `position` (x, y), whose priors are centred on these values.

        `position_sigma` is the prior σ of x and y in arcsec, and by default `aperture`.
        """
        halo_mean = [*position, amplitude, 2.0]
        halo_sigma = [*[position_sigma or self.aperture] * 2, max(10 * abs(amplitude), 0.05), 0.5]
        parameters, mean = np.append(self.parameters, halo_mean), np.append(self.mean, halo_mean)
        return replace(self, parameters=parameters, mean=mean, sigma=np.append(self.sigma, halo_sigma))

    def fix_slope(self) -> Self:
        """Return a copy whose prior fixes the main lens's slope at its mean."""
        return replace(self, sigma=np.where(np.arange(len(self.sigma)) == GAMMA, MASS.fixed_slope_sigma, self.sigma))

    @property
    def is_slope_fixed(self) -> bool:
        return bool(self.sigma[GAMMA] == MASS.fixed_slope_sigma)

    def remove_halos(self) -> Self:
        """Return a copy with only the smooth mass."""
        smooth = slice(len(SMOOTH_PARAMETERS))
        return replace(self, parameters=self.parameters[smooth], mean=self.mean[smooth], sigma=self.sigma[smooth])

    def apply_step(self, step: np.ndarray) -> Self:
        """Return a copy with `step` added to `parameters`, clipped to the range in which the profiles are valid."""
        parameters = self.parameters + step
        parameters[THETA_E] = np.clip(parameters[THETA_E], 0.7 * self.theta_E, 1.4 * self.theta_E)
        parameters[GAMMA] = np.clip(parameters[GAMMA], 1.2, 2.8)
        parameters[E1 : E2 + 1] /= max(1, np.hypot(parameters[E1], parameters[E2]) / MASS.max_ellipticity)
        halo_shapes = parameters[len(SMOOTH_PARAMETERS) + HALO_SLOPE :: len(HALO_PARAMETERS)]
        for index, shape in enumerate(halo_shapes):
            is_nfw = self.nfw_halos is not None and index in self.nfw_halos.redshifts
            halo_shapes[index] = np.clip(shape, *FOLLOW_UP.log_concentration_range if is_nfw else MASS.halo_slope_range)
        return replace(self, parameters=parameters)

    @property
    def smooth_deflectors(self) -> np.ndarray:
        """The smooth mass as four `DEFLECTOR` records."""
        return _build_smooth_deflectors(self.parameters[None])[0]

    def shoot_rays(self, positions: np.ndarray) -> np.ndarray:
        """Return the source-plane positions β = θ - α(θ) of the image-plane `positions` (2, ray_count)."""
        if self.nfw_halos is not None:
            return self.nfw_halos.shoot_rays(self, positions)
        beta = positions - compute_deflections(self.smooth_deflectors[None], positions)[0]
        return beta - compute_halo_deflections(self.halos, self.aperture, positions).sum(0) if len(self.halos) else beta

    def compute_lensing_jacobian(self, positions: np.ndarray) -> np.ndarray:
        """Return ∂β/∂θ by central differences, with axes (θ component, β component, ray)."""
        steps = 2 * FINITE_DIFFERENCE_STEP * np.eye(2, dtype=np.float32)[:, :, None]
        differences = [self.shoot_rays(positions + step) - self.shoot_rays(positions - step) for step in steps]
        return np.stack(differences) / np.float32(4 * FINITE_DIFFERENCE_STEP)

    def compute_inverse_magnification(self, positions: np.ndarray) -> np.ndarray:
        """Return det ∂β/∂θ at `positions` (2, ray_count). It is negative for images of negative parity."""
        (xx, xy), (yx, yy) = self.compute_lensing_jacobian(positions)
        return xx * yy - xy * yx

    @property
    def shear_offset(self) -> np.ndarray:
        """The source-plane shift that results from centring the shear on the mass instead of the origin."""
        x, y, gamma1, gamma2 = self.parameters[CENTER_X : GAMMA2 + 1]
        return np.array([gamma1 * x + gamma2 * y, gamma2 * x - gamma1 * y])

    def compute_deflection_derivatives(self, positions: np.ndarray) -> np.ndarray:
        """Return ∂α/∂`parameters` by forward differences, (parameter_count, 2, ray_count)."""
        if self.nfw_halos is not None:
            return self.nfw_halos.compute_deflection_derivatives(self, positions)
        smooth_count, count_per_halo = len(SMOOTH_PARAMETERS), len(HALO_PARAMETERS)
        # Row 0 is unperturbed, and row i + 1 perturbs parameter i.
        smooth_steps = FINITE_DIFFERENCE_STEP * np.eye(smooth_count + 1, smooth_count, -1)
        halo_steps = FINITE_DIFFERENCE_STEP * np.eye(count_per_halo + 1, count_per_halo, -1)
        alpha = compute_deflections(_build_smooth_deflectors(self.parameters[:smooth_count] + smooth_steps), positions)
        differences = [alpha[1:] - alpha[0]]
        for halo in self.halos:
            alpha = compute_halo_deflections(halo + halo_steps, self.aperture, positions)
            differences.append(alpha[1:] - alpha[0])
        return np.concatenate(differences) / np.float32(FINITE_DIFFERENCE_STEP)


def compute_deflections(lenses: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return α (lens_count, 2, ray_count) at `positions`, for `DEFLECTOR` records (lens_count, component_count)."""
    ray_count = positions.shape[1]
    padded_positions = np.zeros((2, -(-ray_count // SIMD_WIDTH) * SIMD_WIDTH), np.float32)
    padded_positions[:, :ray_count] = positions
    alpha = np.zeros((len(lenses), *padded_positions.shape), np.float32)
    coefficient_table = np.empty((lenses.shape[1], compute_column_count(MASS.max_ellipticity + 0.01)), np.float32)
    add_deflections(lenses, coefficient_table, padded_positions[0], padded_positions[1], alpha)
    return alpha[..., :ray_count]


def compute_halo_deflections(halos: np.ndarray, aperture: float, positions: np.ndarray) -> np.ndarray:
    """Return α (halo_count, 2, ray_count) at `positions`, for rows of `HALO_PARAMETERS`.

    An amplitude may be negative, so that its estimate under noise is symmetric about 0.
    """
    lenses = np.zeros((len(halos), 1), DEFLECTOR)
    unit_halos = lenses[:, 0]
    unit_halos["kind"], unit_halos["shape"] = POWER_LAW, halos[:, HALO_SLOPE]
    unit_halos["x"], unit_halos["y"] = halos[:, HALO_X], halos[:, HALO_Y]
    unit_halos["strength"] = aperture ** (halos[:, HALO_SLOPE] - 2)
    return compute_deflections(lenses, positions) * halos[:, HALO_AMPLITUDE, None, None].astype(np.float32)


def _build_smooth_deflectors(parameters: np.ndarray) -> np.ndarray:
    """Convert rows of `SMOOTH_PARAMETERS` to `DEFLECTOR` records, (lens_count, 4)."""
    multipoles = []
    for order, index in ((3, FIRST_MULTIPOLE), (4, FIRST_MULTIPOLE + 2)):
        cosine, sine = parameters[:, index], parameters[:, index + 1]
        multipoles.append((np.hypot(cosine, sine), np.arctan2(sine, cosine) / order))
    named = dict(zip(SMOOTH_PARAMETERS[:FIRST_MULTIPOLE], parameters.T, strict=False))
    return build_smooth_deflectors(**named, multipoles=multipoles)
