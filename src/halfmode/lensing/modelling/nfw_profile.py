"""The simulator's NFW halo truncated at r200, converted between its mass and its deflection at a given radius.

At a fixed concentration and redshift, halos are self-similar: α(R) = s r_s² a(R / r_s), where s is alpha_Rs for
r_s = 1″, and a is the deflection for alpha_Rs = r_s = 1. Angles are in arcsec, and masses in M☉.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy.interpolate import RectBivariateSpline

from halfmode.lensing.modelling.follow_up_settings import FOLLOW_UP
from halfmode.lensing.modelling.mass import compute_deflections
from halfmode.lensing.raytracing.halo_sampler import compute_nfw_strength
from halfmode.lensing.raytracing.profiles import DEFLECTOR, TRUNCATED_NFW
from halfmode.physics import cosmology
from halfmode.physics.halos import compute_concentration, compute_concentration_coefficients, compute_r200

# The tabulated range of ln(R / r_s). At 1 kpc it spans scale radii of 0.05 pc to 400 kpc.
_LOG_RADIUS_RANGE = -6.0, 10.0
_NEWTON_STEP_COUNT = 5


@cache
def _build_deflection_spline() -> RectBivariateSpline:
    """Return ln(a(x) / x²) as a function of (log10 concentration, ln x), from the ray tracer's own kernel."""
    min_log_concentration, max_log_concentration = FOLLOW_UP.log_concentration_range
    log_concentrations = np.linspace(min_log_concentration - 0.1, max_log_concentration + 0.1, 33)
    log_radii = np.linspace(*_LOG_RADIUS_RANGE, 81)
    halos = np.zeros((len(log_concentrations), 1), DEFLECTOR)
    halos["kind"], halos["strength"], halos["shape"], halos["a"] = (
        TRUNCATED_NFW,
        1,
        1,
        10 ** log_concentrations[:, None],
    )
    deflections = compute_deflections(halos, np.exp(log_radii) * [[1], [0]])[:, 0].astype(float)
    return RectBivariateSpline(log_concentrations, log_radii, np.log(deflections) - 2 * log_radii)


@dataclass(frozen=True)
class NfwPlane:
    """The conversions for NFW halos at `redshift`, in front of a source at `z_source`. Arguments broadcast."""

    redshift: float
    z_source: float

    @cached_property
    def kpc_per_arcsec(self) -> float:
        return float(cosmology.compute_kpc_per_arcsec(self.redshift))

    @cached_property
    def _critical_surface_density(self) -> float:
        return float(cosmology.compute_critical_surface_density(self.redshift, self.z_source))

    @cached_property
    def _unit_mass_r200(self) -> float:
        """r200 in arcsec for an M200 of 1 M☉."""
        return compute_r200(1.0, float(cosmology.compute_critical_density(self.redshift))) / self.kpc_per_arcsec

    def compute_m200(self, scale_radius: Any, concentration: Any) -> Any:
        """Return M200 before truncation."""
        return (scale_radius * concentration / self._unit_mass_r200) ** 3

    def _compute_strength(self, scale_radius: Any, concentration: Any) -> np.ndarray:
        mass = self.compute_m200(scale_radius, concentration)
        return np.vectorize(compute_nfw_strength)(mass, concentration, scale_radius, self._critical_surface_density)

    def solve_scale_radius(self, deflection: Any, radius: float, log_concentration: Any) -> np.ndarray:
        """Return r_s of the halo whose deflection at `radius` is `deflection` > 0, clipped to the tabulated range."""
        spline = _build_deflection_spline()
        target = np.log(deflection / (radius**2 * self._compute_strength(1.0, 10**log_concentration)))
        log_radius = np.zeros_like(target)
        for _ in range(_NEWTON_STEP_COUNT):
            residual = spline.ev(log_concentration, log_radius) - target
            step = residual / spline.ev(log_concentration, log_radius, dy=1)
            log_radius = np.clip(log_radius - step, *_LOG_RADIUS_RANGE)
        return radius / np.exp(log_radius)

    def compute_mass_and_slope(self, scale_radius: Any, log_concentration: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the projected mass within 1 kpc, and the 3-D slope of the power law that matches it there."""
        spline, radius = _build_deflection_spline(), 1 / self.kpc_per_arcsec
        log_radius = np.clip(np.log(radius / scale_radius), *_LOG_RADIUS_RANGE)
        unit_strength = self._compute_strength(1.0, 10**log_concentration)
        deflection = unit_strength * radius**2 * np.exp(spline.ev(log_concentration, log_radius))
        mass = np.pi * radius * deflection * self._critical_surface_density
        return mass, -spline.ev(log_concentration, log_radius, dy=1)

    def build_deflectors(self, scale_radius: Any, concentration: Any) -> np.ndarray:
        """Return `DEFLECTOR` records that are centred on the origin."""
        halos = np.zeros(np.broadcast(scale_radius, concentration).shape, DEFLECTOR)
        halos["kind"], halos["strength"] = TRUNCATED_NFW, self._compute_strength(scale_radius, concentration)
        halos["shape"], halos["a"] = scale_radius, scale_radius * concentration
        return halos

    def build_cdm_deflectors(self, m200: np.ndarray) -> np.ndarray:
        """Return `build_deflectors` for halos of mass `m200` with the median concentration of CDM."""
        concentration = compute_concentration(m200, *compute_concentration_coefficients(self.redshift))
        return self.build_deflectors(self._unit_mass_r200 * np.cbrt(m200) / concentration, concentration)
