"""A mass model under a fit config: bounded and fixed parameters, satellite galaxies, and image positions."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from halfmode.lensing.modelling.mass import GAMMA, SMOOTH_PARAMETERS, MassModel

SATELLITE_PARAMETERS = "center_x", "center_y", "theta_E", "gamma"
_SMOOTH_COUNT = len(SMOOTH_PARAMETERS)


@dataclass(frozen=True)
class ConstraintSettings:
    """The constants with which a fit config is applied."""

    # Prior σ of a fixed parameter: negligible beside any measurement. Its bounds hold its value exactly.
    fixed_sigma: float = 1e-6
    # σ of the penalty on a position's source-plane offset beyond the tolerance, as a fraction of that tolerance.
    position_penalty_fraction: float = 0.2
    # Source-plane offset / tolerance above which the fit contradicts the positions: 2.5σ of that penalty.
    max_position_offset_ratio: float = 1.5
    # Upper / lower limit of a θ_E prior up to which one field suits all of it.
    max_narrow_theta_E_ratio: float = 3.0
    # Arcsec: the core of a satellite, which only keeps its deflection finite at its centre.
    satellite_core_radius: float = 1e-3
    # σ of the Gaussians that start a satellite's light, as fractions of its `light_radius`.
    satellite_light_widths: tuple[float, ...] = (0.1, 0.25, 0.5, 1.0)


CONSTRAINTS = ConstraintSettings()


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstrainedMassModel(MassModel):
    """`parameters` holds `SMOOTH_PARAMETERS`, then `SATELLITE_PARAMETERS` for each satellite, and then the subhalos.

    The configured priors are normal or flat, within `bounds`. A flat prior's `mean` follows its parameter, so it adds
    no χ² and no gradient. Its `sigma` is the standard deviation of the uniform distribution, which bounds the error.

    Attributes:
        bounds: The (lower, upper) limits of the smooth and satellite parameters, (2, count). They are equal for a
            fixed parameter, and infinite for one that has its default prior.
        is_flat: Whether each of those parameters has a flat prior.
        image_positions: The (x, y) of the images of one source feature, (2, image_count). It may be empty.
        position_tolerance: The source-plane offset in arcsec from their mean, beyond which `prior_chi2` rises.
        is_counter_image_faint: Whether `fix_slope` was called on a model whose config fixes the slope.
    """

    bounds: np.ndarray
    is_flat: np.ndarray
    image_positions: np.ndarray
    position_tolerance: float
    is_counter_image_faint: bool = False

    @property
    def _satellite_slice(self) -> slice:
        return slice(_SMOOTH_COUNT, len(self.is_flat))

    @property
    def satellites(self) -> np.ndarray:
        """The satellites' parameters, (satellite_count, 4)."""
        return self.parameters[self._satellite_slice].reshape(-1, len(SATELLITE_PARAMETERS))

    @cached_property
    def _padded_bounds(self) -> np.ndarray:
        halo_bounds = np.full((2, len(self.parameters) - len(self.is_flat)), [[-np.inf], [np.inf]])
        return np.concatenate([self.bounds, halo_bounds], 1)

    @property
    def is_configured(self) -> np.ndarray:
        """Whether the config sets the value or the prior of each of `parameters`."""
        return np.isfinite(self._padded_bounds[0])

    @property
    def is_fixed(self) -> np.ndarray:
        """Whether the config fixes each of `parameters`."""
        return self._padded_bounds[0] == self._padded_bounds[1]

    @cached_property
    def without_satellites(self) -> MassModel:
        """The main lens and the subhalos. Configured parameters are at their prior means, so they add no χ²."""
        values = {field.name: getattr(self, field.name) for field in fields(MassModel)}
        values["mean"] = np.where(self.is_configured, self.parameters, self.mean)
        for name in ("parameters", "mean", "sigma"):
            values[name] = np.delete(values[name], self._satellite_slice)
        return MassModel(**values)

    def _insert_satellites(self, other_values: np.ndarray, satellite_values: np.ndarray) -> np.ndarray:
        return np.concatenate([other_values[:_SMOOTH_COUNT], satellite_values, other_values[_SMOOTH_COUNT:]])

    @property
    def halos(self) -> np.ndarray:
        return self.without_satellites.halos

    @property
    def prior_chi2(self) -> float:
        configured_chi2 = self._squared_deviations[self.is_configured].sum()
        return float(self.without_satellites.prior_chi2 + configured_chi2 + (self._position_residuals**2).sum())

    @cached_property
    def effective_sigma(self) -> np.ndarray:
        sigma = self._insert_satellites(self.without_satellites.effective_sigma, self.sigma[self._satellite_slice])
        return np.where(self.is_configured, self.sigma, sigma)

    def fix_slope(self) -> Self:
        """Fix the slope, unless the config gives it a prior."""
        if self.is_configured[GAMMA]:
            return replace(self, is_counter_image_faint=bool(self.is_fixed[GAMMA]))
        return super().fix_slope()

    @property
    def is_slope_fixed(self) -> bool:
        return self.is_counter_image_faint if self.is_configured[GAMMA] else super().is_slope_fixed

    def remove_halos(self) -> Self:
        """Return a copy with only the smooth mass and the satellites."""
        retained = slice(len(self.is_flat))
        return replace(self, parameters=self.parameters[retained], mean=self.mean[retained], sigma=self.sigma[retained])

    def apply_step(self, step: np.ndarray) -> Self:
        satellite_slice = self._satellite_slice
        others = self.without_satellites.apply_step(np.delete(step, satellite_slice)).parameters
        return self.set_parameters(self._insert_satellites(others, (self.parameters + step)[satellite_slice]))

    def set_parameters(self, parameters: np.ndarray) -> Self:
        """Return a copy with `parameters`, clipped to `bounds`."""
        parameters, mean = np.clip(parameters, *self._padded_bounds), self.mean.copy()
        flat_indices = np.flatnonzero(self.is_flat)
        mean[flat_indices] = parameters[flat_indices]
        return replace(self, parameters=parameters, mean=mean)

    def shoot_rays(self, positions: np.ndarray) -> np.ndarray:
        beta = self.without_satellites.shoot_rays(positions)
        return beta - _compute_satellite_deflections(self.satellites, positions).sum(0).astype(beta.dtype)

    def compute_deflection_derivatives(self, positions: np.ndarray) -> np.ndarray:
        derivatives, step = np.zeros((self.satellites.size, *positions.shape), np.float32), 1e-5
        for index in np.flatnonzero(~self.is_fixed[self._satellite_slice]):
            satellite_index, parameter_index = divmod(index, len(SATELLITE_PARAMETERS))
            pair = np.tile(self.satellites[satellite_index], (2, 1))
            pair[1, parameter_index] += step
            derivatives[index] = np.diff(_compute_satellite_deflections(pair, positions), axis=0)[0] / step
        return self._insert_satellites(self.without_satellites.compute_deflection_derivatives(positions), derivatives)

    @cached_property
    def position_offsets(self) -> np.ndarray:
        """The source-plane offsets in arcsec of `image_positions` from their mean, (2, image_count)."""
        if not self.image_positions.size:
            return self.image_positions
        beta = self.shoot_rays(self.image_positions.astype(np.float32)).astype(float)
        return beta - beta.mean(1, keepdims=True)

    @property
    def position_offset_ratio(self) -> float:
        """The largest of `position_offsets` over `position_tolerance`, or 0 with no positions."""
        return float(np.hypot(*self.position_offsets).max(initial=0) / self.position_tolerance)

    def compute_position_derivatives(self) -> np.ndarray:
        """Return ∂`position_offsets`/∂`parameters`, (parameter_count, 2, image_count)."""
        derivatives = self.compute_deflection_derivatives(self.image_positions.astype(np.float32)).astype(float)
        return derivatives.mean(2, keepdims=True) - derivatives

    @property
    def _position_sigma(self) -> float:
        return CONSTRAINTS.position_penalty_fraction * self.position_tolerance

    @property
    def _position_residuals(self) -> np.ndarray:
        """Each image's offset beyond the tolerance, in σ. Within it, positions leave the posterior unchanged."""
        return np.maximum(np.hypot(*self.position_offsets) - self.position_tolerance, 0) / self._position_sigma

    @cached_property
    def position_penalty_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The Gauss-Newton (precision, gradient of -χ²/2) of the penalty on the positions."""
        is_active, jacobian = self._position_residuals > 0, np.zeros((len(self.parameters), 0))
        if is_active.any():
            offsets = self.position_offsets[:, is_active]
            directions = offsets / np.hypot(*offsets) / self._position_sigma
            jacobian = (self.compute_position_derivatives()[..., is_active] * directions).sum(1)
        return jacobian @ jacobian.T, -jacobian @ self._position_residuals[is_active]

    def solve_bounded_step(self, precision: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the Newton step. A parameter that would cross a bound stops there, and the others are solved again."""
        lower, upper = self._padded_bounds - self.parameters
        step, is_free = np.zeros(len(gradient)), ~self.is_fixed
        while True:
            free_gradient = (gradient - precision[:, ~is_free] @ step[~is_free])[is_free]
            step[is_free] = np.linalg.solve(precision[np.ix_(is_free, is_free)], free_gradient)
            if not (is_outside := (step < lower) | (step > upper)).any():
                return step
            # Only the bound that the step reaches first is certain to be active.
            clipped = np.clip(step, lower, upper)
            index = np.flatnonzero(is_outside)[(clipped[is_outside] / step[is_outside]).argmin()]
            step[index], is_free[index] = clipped[index], False


def _compute_satellite_deflections(satellites: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return α = θ_E^(γ - 1) r^(2 - γ), with shape (satellite_count, 2, ray_count)."""
    offsets, (theta_E, slope) = positions - satellites[:, :2, None], satellites.T[2:, :, None, None]
    squared_radius = (offsets**2).sum(1, keepdims=True) + CONSTRAINTS.satellite_core_radius**2
    return offsets * (theta_E**2 / squared_radius) ** ((slope - 1) / 2)
