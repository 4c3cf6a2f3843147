"""Ray tracing for a mass model in which some halos are NFW halos, each in its own lens plane.

An NFW halo keeps the four `HALO_PARAMETERS`, with log10 concentration as its shape parameter. Its x and y are its
apparent position: that of the image-plane ray through its centre, which hardly depends on its redshift.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from halfmode.lensing.modelling.follow_up_settings import FOLLOW_UP
from halfmode.lensing.modelling.mass import (
    FINITE_DIFFERENCE_STEP,
    HALO_AMPLITUDE,
    HALO_PARAMETERS,
    HALO_SLOPE,
    MassModel,
    compute_deflections,
    compute_halo_deflections,
)
from halfmode.lensing.modelling.nfw_profile import NfwPlane
from halfmode.lensing.raytracing.halo_sampler import PLANE
from halfmode.lensing.raytracing.lens import Lens, to_lenstronomy
from halfmode.lensing.raytracing.rays import compute_step_weights, step_to_next_plane
from halfmode.physics.cosmology import compute_comoving_distance

HALO_LOG_CONCENTRATION = HALO_SLOPE
# Arcsec: a smaller amplitude rescales the halo of this one, whose scale radius would otherwise tend to 0.
_MIN_AMPLITUDE = 1e-5


@dataclass(frozen=True, eq=False)
class NfwHalos:
    """The redshift of each NFW halo, by its index in `MassModel.halos`. The other halos are power laws at `z_lens`."""

    z_lens: float
    z_source: float
    redshifts: Mapping[int, float]

    @classmethod
    def from_array(cls, values: np.ndarray) -> Self:
        """Deserialise the result of `to_array`."""
        (z_lens, z_source), *rows = values.tolist()
        return cls(z_lens, z_source, {int(index): redshift for index, redshift in rows})

    def to_array(self) -> np.ndarray:
        """Return the row (z_lens, z_source), followed by a row (index, redshift) for each halo."""
        return np.array([(self.z_lens, self.z_source), *self.redshifts.items()])

    @cached_property
    def _planes(self) -> np.ndarray:
        """The `PLANE` records of the distinct redshifts, in increasing order."""
        redshifts = np.unique([self.z_lens, *self.redshifts.values()])
        planes = np.zeros(len(redshifts), PLANE)
        planes["z"] = redshifts
        planes["comoving_distance_ratio"] = compute_comoving_distance(redshifts) / compute_comoving_distance(
            self.z_source
        )
        return planes

    def build_deflector(self, mass: MassModel, index: int) -> np.ndarray:
        """Return the `DEFLECTOR` record (1, 1) of the NFW halo `index`, centred on the origin."""
        amplitude, log_concentration = mass.halos[index, [HALO_AMPLITUDE, HALO_LOG_CONCENTRATION]].tolist()
        return _build_deflector(self.redshifts[index], self.z_source, mass.aperture, amplitude, log_concentration)

    def shoot_rays(self, mass: MassModel, positions: np.ndarray) -> np.ndarray:
        """Return the source-plane positions of the image-plane `positions` (2, ray_count)."""
        return self._trace_rays(mass, positions, np.zeros(2))[0].astype(np.result_type(positions, np.float32))

    def compute_centres(self, mass: MassModel) -> np.ndarray:
        """Return each halo's (x, y) in its own plane, for the reported shear, which is centred on the mass."""
        return self._trace_rays(mass, np.empty((2, 0)), -mass.shear_offset)[1]

    def _trace_rays(
        self, mass: MassModel, positions: np.ndarray, main_plane_offset: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (β, the halos' centres in their planes). `main_plane_offset` is added to the main deflection."""
        halos, ray_count = mass.halos.copy(), positions.shape[1]
        rays = np.concatenate([positions, halos[:, :2].T], 1)
        accumulated_deflection = np.zeros_like(rays)
        for plane_index, redshift in enumerate(self._planes["z"].tolist()):
            alpha = np.zeros_like(rays)
            if redshift == self.z_lens:
                alpha += compute_deflections(mass.smooth_deflectors[None], rays)[0] + main_plane_offset[:, None]
            for index, halo in enumerate(halos):
                if self.redshifts.get(index, self.z_lens) != redshift:
                    continue
                halo[:2] = rays[:, ray_count + index]
                if index in self.redshifts:
                    alpha += compute_deflections(self.build_deflector(mass, index), rays - halo[:2, None])[0]
                else:
                    alpha += compute_halo_deflections(halo[None], mass.aperture, rays)[0]
            weights = compute_step_weights(self._planes, plane_index)
            rays, accumulated_deflection = step_to_next_plane(rays, accumulated_deflection, alpha, 0.0, weights)
        return rays[:, :ray_count], halos[:, :2]

    def compute_deflection_derivatives(self, mass: MassModel, positions: np.ndarray) -> np.ndarray:
        """Return ∂(θ - β)/∂`mass.parameters` by forward differences, (parameter_count, 2, ray_count)."""
        steps, positions = FINITE_DIFFERENCE_STEP * np.eye(len(mass.parameters)), positions.astype(float)
        perturbed = [self.shoot_rays(replace(mass, parameters=mass.parameters + step), positions) for step in steps]
        return ((self.shoot_rays(mass, positions) - perturbed) / FINITE_DIFFERENCE_STEP).astype(np.float32)


@lru_cache(maxsize=64)
def _build_deflector(
    redshift: float, z_source: float, aperture: float, amplitude: float, log_concentration: float
) -> np.ndarray:
    """Return the record (1, 1) whose deflection at `aperture` is `amplitude`, which may be negative."""
    plane, magnitude = NfwPlane(redshift, z_source), max(abs(amplitude), _MIN_AMPLITUDE)
    scale_radius = plane.solve_scale_radius(magnitude, aperture, log_concentration)
    halo = plane.build_deflectors(scale_radius, 10**log_concentration).reshape(1, 1)
    halo["strength"] *= amplitude / magnitude
    return halo


def get_halo_indices(mass: MassModel, index: int) -> np.ndarray:
    """Return the indices in `mass.parameters` of the halo `index`."""
    return len(mass.parameters) - mass.halos.size + len(HALO_PARAMETERS) * index + np.arange(len(HALO_PARAMETERS))


def convert_to_nfw(mass: MassModel, index: int, z_lens: float, z_source: float) -> MassModel:
    """Replace the power-law halo `index` with the NFW halo at `z_lens` of equal amplitude and the closest slope."""
    plane, (amplitude, slope) = NfwPlane(z_lens, z_source), mass.halos[index, [HALO_AMPLITUDE, HALO_SLOPE]]
    prior_mean, prior_sigma = FOLLOW_UP.log_concentration_prior
    trial_values = prior_mean + prior_sigma * np.linspace(-1, 2, 31)
    scale_radii = plane.solve_scale_radius(max(abs(amplitude), _MIN_AMPLITUDE), mass.aperture, trial_values)
    slope_offsets = plane.compute_mass_and_slope(scale_radii, trial_values)[1] - slope
    parameters, mean, sigma = mass.parameters.copy(), mass.mean.copy(), mass.sigma.copy()
    shape_index = get_halo_indices(mass, index)[HALO_LOG_CONCENTRATION]
    parameters[shape_index] = trial_values[abs(slope_offsets).argmin()]
    mean[shape_index], sigma[shape_index] = prior_mean, prior_sigma
    nfw_halos = mass.nfw_halos or NfwHalos(z_lens, z_source, {})
    return set_halo_redshift(
        replace(mass, parameters=parameters, mean=mean, sigma=sigma, nfw_halos=nfw_halos), index, z_lens
    )


def set_halo_redshift(mass: MassModel, index: int, redshift: float) -> MassModel:
    """Return `mass` with its NFW halo `index` at `redshift`, and with the same parameters."""
    assert mass.nfw_halos is not None
    return replace(mass, nfw_halos=replace(mass.nfw_halos, redshifts={**mass.nfw_halos.redshifts, index: redshift}))


def describe_nfw_halo(mass: MassModel, index: int, centre: np.ndarray) -> tuple[str, dict[str, float]]:
    """Return lenstronomy's (model name, kwargs) of the NFW halo `index`, at `centre` (x, y) in its own plane."""
    assert mass.nfw_halos is not None
    (model,), (kwargs,) = to_lenstronomy(Lens(mass.nfw_halos.build_deflector(mass, index)[0]))
    return model, kwargs | dict(zip(("center_x", "center_y"), centre.tolist(), strict=True))
