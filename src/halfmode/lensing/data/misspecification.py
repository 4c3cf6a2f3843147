"""Tests for a model that does not describe a set of lenses, and so would bias the inferred halo population."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from halfmode.physics.mass_function import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY


@dataclass(frozen=True)
class MisspecificationSettings:
    """The thresholds of the misspecification tests."""

    # Below this `sample_p_value`, the lenses are inconsistent with the model's simulations.
    min_sample_p_value: float = 0.01
    # In ln L; an edge of the Σ grid within this of the maximum fits as well as the maximum does.
    edge_delta_log_likelihood: float = 0.5
    # In ln L; a point this far below the maximum is excluded.
    exclusion_delta_log_likelihood: float = 3.0
    # In standard errors of the sample median; a one-sided false-alarm rate of 1%.
    misspecification_sigma: float = 2.33
    # χ² per arc pixel; the median of regular lenses is below this.
    max_median_chi2: float = 1.05
    # Scatter of ln χ² between lenses, which widens that threshold for a small sample.
    chi2_log_scatter: float = 0.1
    # Arc signal-to-noise ratio; 90% of the JWST lenses that calibrate the likelihood are below this.
    max_median_arc_snr: float = 2000.0
    # Scatter of its logarithm between lenses, which widens that threshold for a small sample.
    arc_snr_log_scatter: float = 0.4
    # `ResidualEigenmodes.nuisance_power_ratio`, dimensionless; the median of regular lenses is below this.
    max_median_nuisance_power_ratio: float = 1.2
    # Scatter of its logarithm between lenses, which widens that threshold for a small sample.
    nuisance_power_ratio_log_scatter: float = 0.7


_SETTINGS = MisspecificationSettings()


@dataclass(frozen=True)
class MisspecificationTest:
    """A test on the sample median of a fit diagnostic that responds to unmodelled structure, and hardly to halos.

    Attributes:
        max_median: The highest median of regular lenses.
        log_scatter: The scatter of the diagnostic's logarithm between lenses.
        message_template: The explanation of a failure, with one field for the median.
    """

    max_median: float
    log_scatter: float
    message_template: str

    def compute_threshold(self, lens_count: int) -> float:
        """Compute the median above which a sample of `lens_count` lenses fails."""
        return self.max_median * np.exp(_SETTINGS.misspecification_sigma * self.log_scatter / np.sqrt(lens_count))


# By key in `LensResult.known`.
MISSPECIFICATION_TESTS = {
    "chi2": MisspecificationTest(
        _SETTINGS.max_median_chi2,
        _SETTINGS.chi2_log_scatter,
        "their fits have a median χ² of {:.2f} per arc pixel, as a second source would cause",
    ),
    "arcs": MisspecificationTest(
        _SETTINGS.max_median_arc_snr,
        _SETTINGS.arc_snr_log_scatter,
        "at a median signal-to-noise ratio of {:.0f}, their arcs have more detail than the source model resolves",
    ),
    "irregularity": MisspecificationTest(
        _SETTINGS.max_median_nuisance_power_ratio,
        _SETTINGS.nuisance_power_ratio_log_scatter,
        "their median irregularity is {:.1f} times that of simulated lenses, as a twist or a disc would cause",
    ),
}


def find_misspecification(
    sample_p_value: float,
    diagnostics: Mapping[str, np.ndarray],
    axes: Mapping[str, np.ndarray],
    log_likelihood: np.ndarray,
) -> str | None:
    """Describe the first test that a set of lenses fails, or return None if it passes all.

    `diagnostics` has one value for each unflagged lens, and `log_likelihood` is their joint ln likelihood on `axes`.
    """
    if sample_p_value < _SETTINGS.min_sample_p_value:
        return f"as a set, these lenses are unlike the model's simulations (p = {sample_p_value:.1g})"
    for key, test in MISSPECIFICATION_TESTS.items():
        if key in diagnostics and (median := np.median(diagnostics[key])) > test.compute_threshold(
            len(diagnostics[key])
        ):
            return f"these lenses have unmodelled structure that mimics halos: {test.message_template.format(median)}"
    return _find_abundance_outside_grid(axes, log_likelihood) if SURFACE_DENSITY_KEY in axes else None


def _find_abundance_outside_grid(axes: Mapping[str, np.ndarray], log_likelihood: np.ndarray) -> str | None:
    """Describe the bound of the Σ grid that the lenses exceed at every value of any other parameter, or return None."""
    log10_density_grid = axes[SURFACE_DENSITY_KEY]
    curves = np.moveaxis(log_likelihood, list(axes).index(SURFACE_DENSITY_KEY), 0).reshape(len(log10_density_grid), -1)
    # At any Σ, the coldest particle gives the most halos and the warmest gives the fewest, so only those are tested.
    has_particle_mass = INVERSE_MASS_KEY in axes
    upper_curves, lower_curves = (curves[:, :1], curves[:, -1:]) if has_particle_mass else (curves, curves)
    if _is_peak_at_upper_edge(upper_curves):
        return (
            f"these lenses need an abundance at or above the upper bound of the lens model, {SURFACE_DENSITY_KEY} = "
            f"{log10_density_grid[-1]:g}{', even in its coldest dark matter' if has_particle_mass else ''}; "
            "unmodelled structure may be mimicking halos"
        )
    is_edge_at_peak = lower_curves[0].max() > curves.max() - _SETTINGS.edge_delta_log_likelihood
    if _is_peak_at_upper_edge(lower_curves[::-1]) and is_edge_at_peak:
        return (
            f"these lenses need an abundance at or below the lower bound of the lens model, {SURFACE_DENSITY_KEY} = "
            f"{log10_density_grid[0]:g}{', even in its warmest dark matter' if has_particle_mass else ''}"
        )
    return None


def _is_peak_at_upper_edge(curves: np.ndarray) -> bool:
    """Test whether each column of ln L `curves` peaks in the last row, while the whole middle row is excluded."""
    return bool(
        (curves[-1] > curves.max(0) - _SETTINGS.edge_delta_log_likelihood).all()
        and curves[len(curves) // 2].max() < curves.max() - _SETTINGS.exclusion_delta_log_likelihood
    )
