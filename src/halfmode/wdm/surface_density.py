"""Conversions to and from Σ, the surface density of subhalos at the Einstein radius.

Σ is dN/dln m per kpc² at 1e8 M☉, before warm dark matter's suppression. m is the mass that the lens simulator uses:
the mass at infall, before tidal stripping. This module converts a host's subhalo mass function to Σ, line-of-sight
halos to an equivalent Σ, and Σ to a projected mass fraction.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from halfmode.inference.grid_posterior import PosteriorSummary, SharedSystematics
from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import compute_midpoint
from halfmode.physics.cosmology import (
    RADIANS_PER_ARCSEC,
    compute_comoving_distance,
    compute_critical_density,
    compute_critical_surface_density,
    compute_kpc_per_arcsec,
)
from halfmode.physics.field_halos import LINE_OF_SIGHT_KEY, LINE_OF_SIGHT_NODES, compute_field_mass_function
from halfmode.physics.halos import compute_r200
from halfmode.physics.mass_function import PIVOT_MASS, compute_expected_count
from halfmode.runtime.settings import Settings
from halfmode.wdm import SURFACE_DENSITY_KEY
from halfmode.wdm.settings import LIMIT_SETTINGS

# log10 of the subhalo count in `count_matching_mass_range` at unit amplitude, against log10 of the cut-off in M☉.
_LOG10_CUTOFFS = np.linspace(2, 14, 601)
_LOG10_COUNTS = np.log10(compute_expected_count(*LIMIT_SETTINGS.count_matching_mass_range, 1.0, 10**_LOG10_CUTOFFS))


class JointAnalysisSettings(Settings):
    """The keys that `limit --set` takes; `docs/limit.md` explains each. Standard deviations are in dex."""

    radial_profile: Literal["einasto", "nfw"] = "einasto"
    host_concentration: float = Field(default=4.0, ge=1, le=30)
    mass_definition: Literal["bound", "infall"] = "bound"
    infall_factor: float = Field(default=3.0, gt=0, le=100)
    offset_sigma: float = Field(default=0.35, ge=0, le=1)
    # Equally likely (k1, k2) in Σ ∝ M_host^k1 (z + 0.5)^k2, after Gannon et al. 2025 and Gilman et al. 2020.
    scalings: tuple[tuple[float, float], ...] = Field(default=((0.55, 0.37), (0.88, 1.7)), min_length=1, max_length=8)
    extrapolate: bool = False
    zero_point: float | None = Field(default=None, gt=0, le=50, exclude_if=lambda zero_point: zero_point is None)
    population_mean: float = Field(default=-1.6, ge=-6, le=1)
    population_mean_sigma: float = Field(default=0.4, ge=0, le=1)
    population_scatter: tuple[float, float] = (0.1, 0.4)

    @property
    def log10_infall_factor(self) -> float:
        """The change in log10 Σ from the masses that the galaxy model counted to masses at infall."""
        return float(np.log10(self.infall_factor)) if self.mass_definition == "bound" else 0.0

    @model_validator(mode="after")
    def _validate_scatter_range(self) -> Self:
        low, high = self.population_scatter
        if not 0 < low <= high <= 1:
            raise ValueError(f"population_scatter must be [low, high] with 0 < low ≤ high ≤ 1, not [{low:g}, {high:g}]")
        return self


def compute_matched_amplitude(
    log10_amplitude: np.ndarray | float, log10_cutoff: np.ndarray | float, half_mode_mass: float
) -> np.ndarray:
    """Compute the log10 amplitude that preserves the subhalo count when the cut-off moves to `half_mode_mass` (M☉).

    A fitted amplitude and cut-off are nearly degenerate, and the count is the combination that the fit constrains.
    """
    log10_half_mode_mass = np.log10(np.maximum(half_mode_mass, 10 ** _LOG10_CUTOFFS[0]))
    log10_count = log10_amplitude + np.interp(log10_cutoff, _LOG10_CUTOFFS, _LOG10_COUNTS)
    return log10_count - np.interp(log10_half_mode_mass, _LOG10_CUTOFFS, _LOG10_COUNTS)


def compute_projected_overdensity(settings: JointAnalysisSettings, radius: ArrayLike) -> np.ndarray:
    """Compute the projected number density of subhalos at `radius` (in units of r200) over its mean within r200."""

    def compute_density(r: np.ndarray) -> np.ndarray:
        if settings.radial_profile == "nfw":
            return 1 / (r * (1 + settings.host_concentration * r) ** 2)
        return np.exp(-2 / 0.678 * (r / 0.81) ** 0.678)  # Einasto: Springel et al. 2008 (arXiv:0809.0898)

    projected_radius = np.clip(radius, 1e-4, 0.99)[..., None]
    depth = np.sqrt(1 - projected_radius**2) * np.linspace(0, 1, 200) ** 3
    column_density = 2 * np.trapezoid(compute_density(np.hypot(projected_radius, depth)), depth)
    shell_radii = np.geomspace(1e-5, 1, 2000)
    enclosed_count = np.trapezoid(4 * np.pi * shell_radii**2 * compute_density(shell_radii), shell_radii)
    return np.pi * column_density / enclosed_count


def compute_log10_density_per_amplitude(
    settings: JointAnalysisSettings, host_mass: ArrayLike, z_lens: ArrayLike, theta_E: ArrayLike
) -> np.ndarray:
    """Compute log10 (Σ / amplitude), for the amplitude of a mass function within r200.

    `host_mass` is M200 in M☉, and `theta_E` is in arcsec.
    """
    r200 = compute_r200(np.asarray(host_mass), compute_critical_density(z_lens))
    overdensity = compute_projected_overdensity(settings, theta_E * compute_kpc_per_arcsec(z_lens) / r200)
    return settings.log10_infall_factor + np.log10(overdensity / (np.pi * r200**2))


def compute_log10_host_scalings(
    settings: JointAnalysisSettings, mass: np.ndarray, z: np.ndarray, reference_mass: ArrayLike, reference_z: ArrayLike
) -> np.ndarray:
    """Compute (hosts, scalings): the change in log10 Σ from the reference host, under each of `settings.scalings`."""
    log10_ratios = np.log10([mass / reference_mass, (z + 0.5) / np.add(reference_z, 0.5)])
    return log10_ratios.T @ np.array(settings.scalings).T


def compute_line_of_sight_surface_density(config: LensConfig) -> float:
    """Compute the Σ, per kpc² in the lens plane, that perturbs a typical lens as much as its line-of-sight halos do."""
    if config.line_of_sight is None:
        return 0.0
    z_lens, z_source = compute_midpoint(config.z_lens), compute_midpoint(config.z_source)
    amplitude = compute_midpoint(config.line_of_sight.amplitude)
    z_edges = np.linspace(0, z_source, LIMIT_SETTINGS.line_of_sight_slice_count + 1)
    z = (z_edges[1:] + z_edges[:-1]) / 2
    volume_per_arcsec2 = np.diff(compute_comoving_distance(z_edges) ** 3) / 3 * RADIANS_PER_ARCSEC**2
    slice_distance = compute_comoving_distance(z)
    lens_distance, source_distance = compute_comoving_distance(z_lens), compute_comoving_distance(z_source)
    # The multi-plane distance ratio β. The main lens absorbs this fraction of a foreground halo's deflection, and
    # narrows the light cone behind it by the same fraction.
    distance_ratio = (
        abs(slice_distance - lens_distance)
        / np.maximum(slice_distance, lens_distance)
        / (1 - np.minimum(slice_distance, lens_distance) / source_distance)
    )
    efficiency = compute_critical_surface_density(z_lens, z_source) / compute_critical_surface_density(z, z_source)
    count_per_volume, _ = compute_field_mass_function(z)
    count_per_arcsec2 = np.sum(count_per_volume * volume_per_arcsec2 * (efficiency * (1 - distance_ratio)) ** 2)
    return float(amplitude * count_per_arcsec2 / compute_kpc_per_arcsec(z_lens) ** 2)


def shift_surface_density(log_ratio: np.ndarray, log10_density_grid: np.ndarray, density_shift: float) -> np.ndarray:
    """Evaluate `log_ratio` (lenses, Σ, 1/M) at Σ + `density_shift` (per kpc²), by linear interpolation in Σ.

    Below the grid it is extrapolated linearly, and above the grid it is constant.
    """
    density = 10**log10_density_grid
    shifted_density = np.minimum(density + density_shift, density[-1])
    weights = np.stack([np.interp(shifted_density, density, unit_vector) for unit_vector in np.eye(len(density))], 1)
    # The extrapolation follows the secant from the first point to the point at `secant_index`.
    secant_index = min(max(int(np.searchsorted(density, density[0] + abs(density_shift))), 1), len(density) - 1)
    extrapolation_weights = np.minimum(shifted_density - density[0], 0) / (density[secant_index] - density[0])
    weights[:, secant_index] += extrapolation_weights
    weights[:, 0] -= extrapolation_weights
    return weights.astype(np.float32) @ log_ratio


def add_line_of_sight_systematic(
    config: LensConfig, log_ratio: np.ndarray, log10_density_grid: np.ndarray, effective_calibration_size: float
) -> SharedSystematics:
    """Extend a network's `log_ratio` (lenses, Σ, 1/M), trained at one line-of-sight abundance, to the other nodes.

    Line-of-sight halos have the subhalos' mass function and cut-off, so to first order they act as an additional Σ.
    A change in their abundance therefore translates the likelihood along Σ.
    """
    if not (equivalent_density := compute_line_of_sight_surface_density(config)):
        return SharedSystematics({LINE_OF_SIGHT_KEY: np.zeros((2, 1))}, log_ratio[:, None], effective_calibration_size)
    log2_factors, _ = LINE_OF_SIGHT_NODES
    node_log_ratios = [
        shift_surface_density(log_ratio, log10_density_grid, (2**log2_factor - 1) * equivalent_density)
        if log2_factor
        else log_ratio
        for log2_factor in log2_factors
    ]
    nodes = {LINE_OF_SIGHT_KEY: LINE_OF_SIGHT_NODES}
    return SharedSystematics(nodes, np.stack(node_log_ratios, 1), effective_calibration_size)


@dataclass(frozen=True)
class Abundance:
    """The abundance of subhalos, marginalised over the particle mass.

    Attributes:
        density: The posterior of log10 Σ, assumed equal in all lenses.
        fraction_per_density: In kpc². Σ times this is the fraction of the projected mass at the Einstein radius that
            is in subhalos of `mass_fraction_range`, before suppression. None if no lens has both redshifts.
    """

    density: PosteriorSummary
    fraction_per_density: float | None

    @classmethod
    def from_result(cls, result: LensResult, mass_slope: float) -> Self:
        """Summarise the unflagged lenses of `result`, for a mass function dN/dm ∝ m^`mass_slope`."""
        z_lens, z_source = (result.known[key][~result.flagged] for key in ("z_lens", "z_source"))
        if not (has_redshifts := np.isfinite(z_lens + z_source)).any():
            return cls(result.combined[SURFACE_DENSITY_KEY], None)
        z_lens, z_source = z_lens[has_redshifts], z_source[has_redshifts]
        critical_per_kpc2 = compute_critical_surface_density(z_lens, z_source) / compute_kpc_per_arcsec(z_lens) ** 2
        # An isothermal lens has half the critical density at its Einstein radius.
        total_mass_per_kpc2 = np.median(critical_per_kpc2) / 2
        masses = np.geomspace(*LIMIT_SETTINGS.mass_fraction_range, 200)
        subhalo_mass_per_density = np.trapezoid((masses / PIVOT_MASS) ** (mass_slope + 1), masses)
        return cls(result.combined[SURFACE_DENSITY_KEY], float(subhalo_mass_per_density / total_mass_per_kpc2))

    def _compute_mass_fraction(self, log10_density: float) -> float | None:
        return None if self.fraction_per_density is None else self.fraction_per_density * 10**log10_density

    def to_dict(self) -> dict[str, Any]:
        """Return the `abundance` entry of a limit's JSON."""
        mass_fraction = {
            "median": self._compute_mass_fraction(self.density.median),
            "interval68": [self._compute_mass_fraction(bound) for bound in self.density.interval68],
            "status": self.density.status,
        }
        return {"log10_surface_density": self.density.to_dict(), "mass_fraction": mass_fraction}

    def __str__(self) -> str:
        line = f"Subhalos: log10 Σ {self.density}"
        if self.fraction_per_density is None or self.density.status == "unconstrained":
            return f"{line}."
        if self.density.limit95 is not None and self.density.status != "measurement":
            direction = "below" if self.density.status == "upper limit" else "above"
            return f"{line}, a mass fraction {direction} {self._compute_mass_fraction(self.density.limit95):.2g}."
        median = self._compute_mass_fraction(self.density.median)
        low, high = map(self._compute_mass_fraction, self.density.interval68)
        return f"{line}, a mass fraction of {median:.2g} ({low:.2g} to {high:.2g})."
