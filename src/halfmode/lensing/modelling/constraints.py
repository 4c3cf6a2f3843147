"""A fit config in the frame of one trial, and its effect on the initial models, the masks and the unlensed light."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from halfmode.lensing.modelling.constrained_mass import CONSTRAINTS, SATELLITE_PARAMETERS, ConstrainedMassModel
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.fit_config import FitConfig
from halfmode.lensing.modelling.mass import FIRST_MULTIPOLE, GAMMA, SMOOTH_PARAMETERS, THETA_E, MassModel
from halfmode.lensing.modelling.unlensed_light import UnlensedComponent
from halfmode.lensing.simulation.priors import Prior, get_bounds

_SMOOTH_COUNT = len(SMOOTH_PARAMETERS)


def get_theta_E_range(config: FitConfig) -> tuple[float, float]:
    """Return the range in arcsec that the config allows for θ_E. A normal prior is cut at 3σ."""
    if (prior := config.lens.theta_E) is None:
        return 0.0, np.inf
    low, high = get_bounds(prior)
    if isinstance(prior, Prior) and prior.normal:
        return max(low, prior.normal[0] - 3 * prior.normal[1]), min(high, prior.normal[0] + 3 * prior.normal[1])
    return low, high


def estimate_theta_E(config: FitConfig, approximate_theta_E: float | None) -> float | None:
    """Return the θ_E that sizes the first field: from a narrow prior, the positions, or `approximate_theta_E`."""
    low, high = get_theta_E_range(config)
    if high < CONSTRAINTS.max_narrow_theta_E_ratio * low:
        return (low + high) / 2
    if config.positions and config.positions.images:
        approximate_theta_E = float(np.hypot(*np.transpose(config.positions.images)).mean())
    return approximate_theta_E and float(np.clip(approximate_theta_E, low, high))


def _describe_prior(scalar: float | Prior | None) -> tuple[float, float, float, float, bool]:
    """Return (mean, σ, lower bound, upper bound, whether the prior is flat). The mean of a default prior is NaN."""
    if scalar is None:
        return np.nan, np.nan, -np.inf, np.inf, False
    if not isinstance(scalar, Prior):
        return scalar, CONSTRAINTS.fixed_sigma, scalar, scalar, False
    (low, high), median = scalar.bounds, float(scalar.compute_quantile(np.array(0.5)))
    if scalar.normal:
        return *scalar.normal, low, high, False
    return median, (high - low) / np.sqrt(12), low, high, True


@dataclass(frozen=True, eq=False)
class Constraints:
    """`config`, for a trial whose origin is at `origin` (x, y) arcsec in the config's coordinates."""

    config: FitConfig
    origin: np.ndarray

    def move_origin(self, pixel_offset: np.ndarray, pixel_scale: float) -> Constraints:
        """Return the constraints in a frame whose origin is `pixel_offset` (rows, columns) from the present one."""
        return replace(self, origin=self.origin + pixel_offset[::-1] * pixel_scale)

    @cached_property
    def _prior_table(self) -> np.ndarray:
        """`_describe_prior` of the smooth and the satellites' parameters, (5, parameter_count)."""
        lens, satellites = self.config.lens, self.config.satellites
        named_scalars = [(name, getattr(lens, name)) for name in SMOOTH_PARAMETERS[:FIRST_MULTIPOLE]]
        for order, amplitude, direction in ((3, lens.a3, lens.phi3), (4, lens.a4, lens.phi4)):
            angle = order * direction if isinstance(direction, float) else 0.0
            for factor in (np.cos(angle), np.sin(angle)):
                named_scalars.append(("", amplitude * factor if isinstance(amplitude, float) else amplitude))
        named_scalars += [(name, getattr(item, name)) for item in satellites for name in SATELLITE_PARAMETERS]
        table = np.array([_describe_prior(scalar) for _, scalar in named_scalars]).T
        offsets = dict(zip(("center_x", "center_y"), self.origin, strict=True))
        table[[0, 2, 3]] -= [offsets.get(name, 0) for name, _ in named_scalars]
        return table

    @property
    def image_positions(self) -> np.ndarray:
        """The configured images in the trial's frame, (2, image_count)."""
        images = self.config.positions.images if self.config.positions else None
        return (np.reshape(images or (), (-1, 2)) - self.origin).T

    def apply(self, mass: MassModel, current: MassModel | None = None) -> ConstrainedMassModel:
        """Return the smooth `mass` with the satellites, and with the configured priors in place of its own.

        The parameters are those of `current`. Without it, they are those of `mass`, moved to within 1σ of each
        configured normal prior other than that of θ_E, and the satellites start at their prior means.
        """
        mean, sigma, lower, upper, is_flat = self._prior_table

        def extend(values: np.ndarray, configured: np.ndarray) -> np.ndarray:
            return np.where(np.isnan(configured), np.pad(values, (0, len(configured) - _SMOOTH_COUNT)), configured)

        parameters = np.concatenate([mass.parameters, mean[_SMOOTH_COUNT:]])
        is_moved = np.isfinite(mean) & (is_flat == 0) & (np.arange(len(mean)) != THETA_E)
        parameters = np.where(is_moved, np.clip(parameters, mean - sigma, mean + sigma), parameters)
        values = {field.name: getattr(mass, field.name) for field in fields(MassModel)}
        values |= {"parameters": parameters, "mean": extend(mass.mean, mean), "sigma": extend(mass.sigma, sigma)}
        return ConstrainedMassModel(
            **values,
            bounds=np.array([lower, upper]),
            is_flat=is_flat == 1,
            image_positions=self.image_positions,
            position_tolerance=self.config.positions.tolerance if self.config.positions else np.inf,
        ).set_parameters(parameters if current is None else current.parameters)

    def apply_for_search(self, mass: MassModel, current: MassModel) -> ConstrainedMassModel:
        """As `apply`, but θ_E and the slope retain the narrow priors of `mass`, within the configured bounds."""
        constrained, indices = self.apply(mass, current), [THETA_E, GAMMA]
        mean, sigma, is_flat = constrained.mean.copy(), constrained.sigma.copy(), constrained.is_flat.copy()
        mean[indices], is_flat[indices] = self.apply(mass).parameters[indices], False
        sigma[indices] = np.minimum(sigma[indices], mass.sigma[indices])
        return replace(constrained, mean=mean, sigma=sigma, is_flat=is_flat)

    def fit_positions(self, mass: ConstrainedMassModel) -> ConstrainedMassModel:
        """Return the most probable mass near `mass` that maps the configured images to one point."""
        sigma = CONSTRAINTS.position_penalty_fraction * mass.position_tolerance
        prior_precision = mass.sigma**-2
        prior_precision[GAMMA] = CONSTRAINTS.fixed_sigma**-2  # a shallow slope would focus any positions
        for _ in range(8):
            jacobian = mass.compute_position_derivatives().reshape(len(mass.parameters), -1) / sigma
            gradient = -jacobian @ mass.position_offsets.ravel() / sigma - (mass.parameters - mass.mean) / mass.sigma**2
            mass = mass.apply_step(mass.solve_bounded_step(jacobian @ jacobian.T + np.diag(prior_precision), gradient))
        return mass

    def _list_luminous_satellites(self) -> list[tuple[float, float, float]]:
        """Return the (x, y, `light_radius`) of each satellite that has light."""
        centres = self._prior_table[0, _SMOOTH_COUNT:].reshape(-1, len(SATELLITE_PARAMETERS))[:, :2].tolist()
        radii = [satellite.light_radius for satellite in self.config.satellites]
        return [(x, y, radius) for (x, y), radius in zip(centres, radii, strict=True) if radius]

    def compute_satellite_mask(self, data: ImagingData) -> np.ndarray:
        """Return the pixels of `data` that are within the `light_radius` of a satellite."""
        mask = np.zeros(data.pixels.shape, bool)
        for x, y, radius in self._list_luminous_satellites():
            mask |= np.hypot(data.grid[0] - x, data.grid[1] - y) < radius
        return mask

    def propose_satellite_light(self) -> list[UnlensedComponent]:
        """Return concentric Gaussians at each luminous satellite."""
        return [
            UnlensedComponent(x, y, ((fraction * radius) ** 2, 0.0, (fraction * radius) ** 2))
            for x, y, radius in self._list_luminous_satellites()
            for fraction in CONSTRAINTS.satellite_light_widths
        ]

    def has_image_position(self, mask: np.ndarray, data: ImagingData) -> bool:
        """Return whether `mask`, on the pixels of `data`, contains a configured image."""
        distances = np.hypot(*(data.grid[:, mask, None] - self.image_positions[:, None]))
        return bool((distances < data.pixel_scale).any())
