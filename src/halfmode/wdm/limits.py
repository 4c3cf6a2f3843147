"""`halfmode limit`: the lower limit on the particle mass, from lens likelihoods and any galaxy images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from halfmode.inference.grid_posterior import GridPosterior, SharedSystematics, compute_cdf
from halfmode.lensing.data.likelihood_result import MAX_LISTED_LENSES, LensResult, load_result
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import compute_midpoint
from halfmode.physics.field_halos import LINE_OF_SIGHT_KEY
from halfmode.physics.mass_function import compute_half_mode_mass
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import report_progress
from halfmode.runtime.results import Plottable, format_truncation_notice
from halfmode.wdm import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY
from halfmode.wdm.assumptions import describe_result_assumptions
from halfmode.wdm.galaxy_priors import GalaxyInputs
from halfmode.wdm.hosts import Hosts, build_population_priors
from halfmode.wdm.likelihood import (
    DensityPriors,
    compute_hierarchical_log_likelihood,
    flatten_systematic_nodes,
    marginalise_systematics,
)
from halfmode.wdm.posterior import (
    average_unresolved_masses,
    compute_inverse_mass_posterior,
    compute_lower_limit_kev,
    compute_prior_lower_limit_kev,
)
from halfmode.wdm.settings import LIMIT_SETTINGS
from halfmode.wdm.surface_density import Abundance, JointAnalysisSettings, add_line_of_sight_systematic

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.figure import Figure

    from halfmode.galaxies.predictor.model import GalaxyModel

UNMEASURED_BIAS_NOTE = (
    f"This network's bias was not measured, so beyond {LIMIT_SETTINGS.max_validated_lens_count} lenses a limit can be "
    "too strong. Retrain it to include that bias."
)


@dataclass(frozen=True, repr=False)
class Limit(Plottable):
    """The posterior on the particle mass M, and its lower limit.

    Attributes:
        warmth: The grid of 1/M, in 1/keV.
        log_likelihood: ln L on that grid, up to a constant.
        line_of_sight: ln L with the line-of-sight abundance fixed, keyed by its ratio to the config's.
        lenses: The number of unflagged lenses.
        with_images: The number of those whose prior comes from a galaxy image.
        settings: The settings of the joint analysis.
        fallbacks: The reason that a galaxy image was rejected, by lens name.
        notes: Warnings that are printed with the limit.
        misfit: The misspecification test that the lenses failed, if any. ln L is then flat, and there is no limit.
        conditions: The assumptions about the observations and the halos, as text.
        abundance: The subhalo abundance, marginalised over M.
    """

    warmth: np.ndarray
    log_likelihood: np.ndarray
    line_of_sight: Mapping[float, np.ndarray]
    lenses: int
    with_images: int
    settings: JointAnalysisSettings
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    misfit: str | None = None
    conditions: str = ""
    abundance: Abundance | None = None

    @cached_property
    def posterior(self) -> GridPosterior:
        """The posterior on 1/M, on an interpolated grid."""
        return compute_inverse_mass_posterior(self.warmth, self.log_likelihood)

    def _compute_informative_limit(self, log_likelihood: np.ndarray) -> float | None:
        """Compute the 95% lower limit in keV, or return None if `log_likelihood` is nearly flat."""
        if np.ptp(log_likelihood) >= LIMIT_SETTINGS.min_log_likelihood_range:
            return float(compute_lower_limit_kev(self.warmth, log_likelihood))
        return None

    def _compute_line_of_sight_limits(self) -> dict[float, float | None]:
        return {factor: self._compute_informative_limit(curve) for factor, curve in self.line_of_sight.items()}

    @property
    def lower_limit_kev_95(self) -> float | None:
        """The 95% lower limit on M in keV. If it is None, `reason` explains it."""
        return self._compute_informative_limit(self.log_likelihood)

    @property
    def odds_against_cold(self) -> float:
        """The Bayes factor of warm against cold dark matter, by the Savage-Dickey density ratio."""
        prior_at_cold = 1 / np.ptp(self.warmth)
        posterior_at_cold = max(self.posterior.compute_marginal(INVERSE_MASS_KEY)[0], 1e-300)
        return float(min(prior_at_cold / posterior_at_cold, 1e300))

    @property
    def prefers_warm(self) -> bool:
        """Whether `odds_against_cold` is high enough to report an interval on M."""
        return self.odds_against_cold > LIMIT_SETTINGS.warm_bayes_factor_threshold

    @property
    def interval_kev_95(self) -> tuple[float, float] | None:
        """The central 95% credible interval of M in keV, or None unless `prefers_warm`."""
        if not self.prefers_warm:
            return None
        grid = self.posterior.axes[INVERSE_MASS_KEY]
        low, high = 1 / np.interp([0.975, 0.025], compute_cdf(grid, self.posterior.density), grid)
        return float(low), float(high)

    @property
    def reason(self) -> str | None:
        """The reason that there is no limit, or None if there is one."""
        return self.misfit or ("these data add nothing to the prior" if self.lower_limit_kev_95 is None else None)

    @property
    def prior_limit_kev_95(self) -> float:
        """The 95% lower limit on M in keV from the prior alone."""
        return compute_prior_lower_limit_kev(self.warmth)

    @property
    def prior(self) -> str:
        """The prior on M, as text."""
        return f"uniform in 1/M, from {self.warmth[0]:g} to {self.warmth[-1]:g} per keV"

    def to_dict(self) -> dict[str, Any]:
        """Return the values that `limit --json` prints."""
        limit_kev = self.lower_limit_kev_95
        return {
            "lower_limit_kev_95": limit_kev,
            "reason": self.reason,
            "odds_against_cold": None if self.misfit else self.odds_against_cold,
            "interval_kev_95": self.interval_kev_95,
            "abundance": None if self.abundance is None else self.abundance.to_dict(),
            "conditions": self.conditions,
            "half_mode_mass_upper_limit_95": None if limit_kev is None else float(compute_half_mode_mass(limit_kev)),
            "prior": self.prior,
            "prior_limit_kev_95": self.prior_limit_kev_95,
            "line_of_sight": {f"{factor:g}": kev for factor, kev in self._compute_line_of_sight_limits().items()},
            "inverse_kev": self.posterior.axes[INVERSE_MASS_KEY][::5].tolist(),
            "posterior": None if self.misfit else self.posterior.compute_marginal(INVERSE_MASS_KEY)[::5].tolist(),
            "lenses": self.lenses,
            "with_galaxy_images": self.with_images,
            "fallbacks": dict(self.fallbacks),
            "notes": list(self.notes),
            "settings": self.settings.to_dict(),
            "tuning": LIMIT_SETTINGS.to_dict(),
        }

    def to_table(self) -> "Table":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Return the posterior density on 1/M as an astropy table."""
        from astropy.table import Table

        if self.misfit:
            raise InputError(f"there is no posterior: {self.misfit}")
        columns = {
            "inverse_kev": self.posterior.axes[INVERSE_MASS_KEY],
            "posterior": self.posterior.compute_marginal(INVERSE_MASS_KEY),
        }
        return Table(columns, units={"inverse_kev": "1/keV", "posterior": "keV"}, meta={"notes": list(self.notes)})

    @property
    def headline(self) -> str:
        """The limit with its prior, assumptions and notes, as text."""
        if self.misfit:
            return f"No limit: {self.misfit}.\n{self.conditions}".strip()
        sample = f"{self.lenses:,} {'lens' if self.lenses == 1 else 'lenses'}, {self.with_images:,} with a galaxy image"
        if (limit_kev := self.lower_limit_kev_95) is None:
            lines = [f"No limit: these data ({sample}) add nothing to the prior."]
        elif interval := self.interval_kev_95:
            low, high = interval
            odds = f"{self.odds_against_cold:.2g}" if self.odds_against_cold < 1e6 else "over a million"
            lines = [
                f"These data ({sample}) prefer warm dark matter, with odds against cold of {odds} to 1.",
                f"M is {low:.2f} to {high:.2f} keV at 95%; its one-sided limit is M > {limit_kev:.2f} keV.",
            ]
        else:
            half_mode_mass = compute_half_mode_mass(limit_kev)
            lines = [f"M > {limit_kev:.2f} keV at 95% (half-mode mass < {half_mode_mass:.2g} M☉), from {sample}."]
        lines.append(f"The prior is {self.prior}; alone, it gives M > {self.prior_limit_kev_95:.2f} keV.")
        if limit_kev is not None and self.line_of_sight:
            conditional_limits = ", ".join(
                f"×{factor:g}: {f'{kev:.2f} keV' if kev else 'no limit'}"
                for factor, kev in self._compute_line_of_sight_limits().items()
            )
            lines.append(f"With the line-of-sight abundance fixed at {conditional_limits}.")
        if self.abundance is not None:
            lines.append(str(self.abundance))
        return "\n".join(line for line in [*lines, self.conditions, *self.notes] if line)

    def __str__(self) -> str:
        listed_fallbacks = list(self.fallbacks.items())[:MAX_LISTED_LENSES]
        lines = [f"Population prior for {name!r}: {reason}" for name, reason in listed_fallbacks]
        return "\n".join([self.headline, *lines, *format_truncation_notice(len(self.fallbacks), MAX_LISTED_LENSES)])

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.wdm.plots import plot_limit

        return plot_limit(self, **options)


class JointAnalysisAxes(NamedTuple):
    """The grids of log10 Σ (per kpc²) and of 1/M (1/keV)."""

    log10_surface_density: np.ndarray
    inverse_particle_mass: np.ndarray


def get_joint_analysis_axes(axes: Mapping[str, np.ndarray], model_description: str) -> JointAnalysisAxes:
    """Return the `axes` of a lens model or result. Raises `InputError` unless they are an even log10 Σ grid and 1/M."""
    has_required_keys = list(axes) == [SURFACE_DENSITY_KEY, INVERSE_MASS_KEY]
    if not (has_required_keys and np.allclose(np.diff(axes[SURFACE_DENSITY_KEY], 2), 0)):
        raise InputError(
            f"{model_description} measures {' and '.join(axes)}; a limit needs {SURFACE_DENSITY_KEY} and "
            f"{INVERSE_MASS_KEY}, in that order, as the model 'mass-function' gives"
        )
    return JointAnalysisAxes(axes[SURFACE_DENSITY_KEY], axes[INVERSE_MASS_KEY])


def compute_mass_limit(
    settings: JointAnalysisSettings,
    config: LensConfig,
    axes: JointAnalysisAxes,
    systematics: SharedSystematics,
    priors: DensityPriors,
) -> Limit:
    """Combine the lenses' ln ratios in `systematics` with their `priors` on Σ. No misspecification test is run."""
    log10_density_grid, inverse_mass_grid = axes
    log_ratio, tiled_priors = flatten_systematic_nodes(systematics, priors)
    lens_count = len(log_ratio)
    with report_progress("Combining", 1):
        log_likelihood_by_node = compute_hierarchical_log_likelihood(
            settings, log_ratio, log10_density_grid, tiled_priors, systematics.compute_weight(lens_count)
        ).reshape(*systematics.shape, -1)

    def compute_log_likelihood(fixed_nodes: dict[str, int]) -> np.ndarray:
        log_likelihood = marginalise_systematics(systematics, log_likelihood_by_node, fixed_nodes)
        return average_unresolved_masses(config, inverse_mass_grid, log_likelihood)

    log2_factors, _ = systematics.nodes[LINE_OF_SIGHT_KEY]
    return Limit(
        warmth=inverse_mass_grid,
        log_likelihood=compute_log_likelihood({}),
        line_of_sight={
            float(2**log2_factor): compute_log_likelihood({LINE_OF_SIGHT_KEY: index})
            for index, log2_factor in enumerate(log2_factors)
            if log2_factor != 0
        },
        lenses=lens_count,
        with_images=int(priors.has_image.sum()),
        settings=settings,
        notes=list_unmeasured_bias_notes(systematics, lens_count),
    )


def limit(
    lenses: StrPath | LensResult,
    *,
    hosts: StrPath | None = None,
    galaxy_model: "StrPath | GalaxyModel | None" = None,  # noqa: UP037 (`inspect.signature` evaluates it)
    overrides: Mapping[str, Any] | None = None,
) -> Limit:
    """Combine lens likelihoods, and any images of the lens galaxies, into a limit on the particle mass.

    Args:
        lenses: The result of `lensing.infer` with a mass-function model, or its HDF5 file.
        hosts: A table with each lens's `name`, `host_mass` (M200 in M☉) and optionally `image`; or the file of the
            lenses' fits, which by default is the one that `lenses` was inferred from.
        galaxy_model: The model that predicts each host's subhalos from its image, or from the light in its fit.
        overrides: Settings of the joint analysis, as `--set` takes them.

    Returns:
        The posterior of the mass and its 95% lower limit in keV, or the `reason` that there is none.
    """
    settings = JointAnalysisSettings.parse({}, overrides)
    result = lenses if isinstance(lenses, LensResult) else load_result(lenses)
    axes = get_joint_analysis_axes(result.axes, f"the model {result.record['model']}")
    log10_density_grid, inverse_mass_grid = axes
    galaxy_inputs = GalaxyInputs.open(result, hosts, galaxy_model, settings)
    settings = galaxy_inputs.settings

    valid_mask, config = ~result.flagged, LensConfig.parse(result.record["config"])
    assumptions = describe_result_assumptions(result, config)
    if result.misspecification:
        return Limit(
            warmth=inverse_mass_grid,
            log_likelihood=np.zeros_like(inverse_mass_grid),
            line_of_sight={},
            lenses=int(valid_mask.sum()),
            with_images=0,
            settings=settings,
            misfit=result.misspecification,
            conditions=assumptions,
        )

    lens_hosts = Hosts.from_result(result, galaxy_inputs.rows)
    priors = build_population_priors(settings, lens_hosts, len(inverse_mass_grid))
    rejection_reasons, notes = galaxy_inputs.write_priors(result, lens_hosts, inverse_mass_grid, priors)
    if result.shared:
        systematics = result.shared.select_rows(valid_mask)
    else:
        systematics = add_line_of_sight_systematic(
            config, result.log_ratio[valid_mask], log10_density_grid, result.record.get("calibrated_on", np.inf)
        )
    mass_limit = compute_mass_limit(settings, config, axes, systematics, priors[valid_mask])
    return replace(
        mass_limit,
        fallbacks={result.names[index]: reason for index, reason in rejection_reasons.items()},
        notes=[*notes, *mass_limit.notes],
        conditions=assumptions,
        abundance=Abundance.from_result(result, compute_midpoint(config.subhalos.mass_slope)),
    )


def list_unmeasured_bias_notes(systematics: SharedSystematics, lens_count: int) -> list[str]:
    """Return a warning if `lens_count` is large and the likelihoods include no calibration error."""
    is_bias_unmeasured = np.isinf(systematics.effective_calibration_size)
    return [UNMEASURED_BIAS_NOTE] if lens_count > LIMIT_SETTINGS.max_validated_lens_count and is_bias_unmeasured else []
