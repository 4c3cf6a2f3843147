"""`halfmode forecast` for a config that infers parameters other than the particle mass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.inference.grid_posterior import GridPosterior, SharedSystematics, compute_moments
from halfmode.lensing.population.likelihood import get_population_priors
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import compute_log_prior, compute_midpoint, get_bounds
from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import report_progress
from halfmode.runtime.results import Plottable
from halfmode.wdm.mock_surveys import FittedLenses
from halfmode.wdm.survey_sizes import (
    SURVEYS_PER_SIZE,
    SurveySizes,
    estimate_required_lens_count,
    format_required_lens_count,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DETECTION_SIGMA = 3.0
# Points per axis of the interpolated posteriors.
POSTERIOR_POINT_COUNT = 81


@dataclass(frozen=True, repr=False)
class ParameterForecast(Plottable):
    """The distribution of posterior uncertainties over mock surveys of several sizes.

    Attributes:
        model: The name of the config.
        truths: The true value of each inferred parameter.
        sizes: The lens count of each survey size.
        errors: Each parameter's posterior standard deviation, (sizes, surveys).
        prior_errors: Each parameter's prior standard deviation.
        lowest: The lower bound of the last parameter's prior.
        significances: (sizes, surveys), √(2 Δln L) between the last parameter's best value and `lowest`.
        conditions: The assumptions about the observations and the halos, as text.
    """

    model: str
    truths: Mapping[str, float]
    sizes: Sequence[int]
    errors: Mapping[str, np.ndarray]
    prior_errors: Mapping[str, float]
    lowest: float
    significances: np.ndarray
    conditions: str

    @property
    def lenses_needed(self) -> int | None:
        """The lens count at which the median significance reaches 3σ, or None if no survey size does."""
        return estimate_required_lens_count(DETECTION_SIGMA, self.sizes, np.median(self.significances, -1))

    def to_dict(self) -> dict[str, Any]:
        """Return the values that `forecast --json` prints."""
        rows = [
            {
                "lenses": size,
                "median_error": {name: float(np.median(errors[index])) for name, errors in self.errors.items()},
                "median_significance": float(np.median(self.significances[index])),
            }
            for index, size in enumerate(self.sizes)
        ]
        return {
            "model": self.model,
            "truths": dict(self.truths),
            "conditions": self.conditions,
            "prior_error": dict(self.prior_errors),
            "lowest": self.lowest,
            "lenses_needed": self.lenses_needed,
            "surveys": rows,
        }

    def to_table(self) -> Any:
        """Return an astropy table of medians, with one row for each survey size."""
        from astropy.table import Table

        errors = {f"{name}_error": np.median(survey_errors, -1) for name, survey_errors in self.errors.items()}
        return Table({"lenses": self.sizes, **errors, "significance": np.median(self.significances, -1)})

    @property
    def headline(self) -> str:
        """The assumptions and the required lens count, as text."""
        truths = " and ".join(f"{name} = {value:g}" for name, value in self.truths.items())
        tested_name, count_text = list(self.truths)[-1], format_required_lens_count(self.lenses_needed, self.sizes)
        lines = [
            f"The errors to expect from the model {self.model}, on simulated lenses with {truths}.",
            self.conditions,
            "This is the best case. Lenses that were fitted in full have said less than these mocks.",
            f"Telling {tested_name} from {self.lowest:g} at {DETECTION_SIGMA:g}σ needs {count_text} lenses.",
        ]
        return "\n".join(lines)

    def __str__(self) -> str:
        lines = [
            self.headline,
            "  ".join(["lenses", *self.errors, f"σ from {self.lowest:g}"]),
            "  ".join([" prior", *(f"{error:{len(name)}.3f}" for name, error in self.prior_errors.items())]),
        ]
        for row in self.to_dict()["surveys"]:
            errors = (f"{error:{len(name)}.3f}" for name, error in row["median_error"].items())
            lines.append("  ".join([f"{row['lenses']:6,}", *errors, f"{row['median_significance']:8.1f}"]))
        return "\n".join(lines)

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.wdm.plots import plot_parameter_forecast

        return plot_parameter_forecast(self, **options)


def resolve_true_values(config: LensConfig, fixed_values: Mapping[str, Any]) -> dict[str, float]:
    """Return each inferred parameter's true value: its entry in `fixed_values`, or the midpoint of its prior."""
    priors = get_population_priors(config)
    for name, value in fixed_values.items():
        if name not in priors:
            raise InputError(f"--fix {name} is not inferred; this config infers {' and '.join(priors)}")
        low, high = get_bounds(priors[name])
        if not (isinstance(value, int | float) and low <= value <= high):
            raise InputError(f"--fix {name} is {value}; it must be a number within its prior, {low:g} to {high:g}")
    return {name: float(fixed_values.get(name, compute_midpoint(prior))) for name, prior in priors.items()}


def compute_profile_significance(likelihoods: np.ndarray) -> np.ndarray:
    """Compute √(2 Δln L) between the maximum and the first element along the last axis of `likelihoods`."""
    log_likelihoods = np.log(likelihoods + 1e-300)
    return np.sqrt(2 * (log_likelihoods.max(-1) - log_likelihoods[..., 0]))


def forecast_parameters(
    model_name: str, lenses: FittedLenses, truths: Mapping[str, float], survey_sizes: SurveySizes, threads: int | None
) -> ParameterForecast:
    """Bootstrap surveys from mock `lenses` with the parameters `truths`, and summarise their posteriors."""
    block_log_ratios, systematics = _compute_block_log_ratios(lenses, truths, survey_sizes, threads)
    prior = GridPosterior(lenses.axes, compute_log_prior(get_population_priors(lenses.config), lenses.axes))
    rng, tested_name = np.random.default_rng(lenses.seed), list(truths)[-1]
    prior_marginal = prior.refine(POSTERIOR_POINT_COUNT).compute_marginal(tested_name)
    errors = {name: np.empty((len(survey_sizes.sizes), SURVEYS_PER_SIZE)) for name in truths}
    significances = []
    with report_progress("Drawing surveys", len(survey_sizes.sizes)) as update_progress:
        for size_index, lens_count in enumerate(survey_sizes.sizes):
            multiplicities = survey_sizes.draw_block_multiplicities(survey_sizes.blocks_per_survey[size_index], rng)
            log_ratios = np.tensordot(multiplicities, block_log_ratios, 1) * systematics.compute_weight(lens_count)
            log_density = np.array([systematics.marginalise(log_ratio) for log_ratio in log_ratios]) + prior.log_density
            posteriors = GridPosterior(lenses.axes, log_density).refine(POSTERIOR_POINT_COUNT)
            for name, grid in posteriors.axes.items():
                errors[name][size_index] = compute_moments(grid, posteriors.compute_marginal(name))[1]
            likelihoods = posteriors.compute_marginal(tested_name) / prior_marginal
            significances.append(compute_profile_significance(likelihoods))
            update_progress(size_index + 1)
    return ParameterForecast(
        model=model_name,
        truths=truths,
        sizes=survey_sizes.sizes,
        errors=errors,
        prior_errors={name: summary.std for name, summary in prior.summarise().items()},
        lowest=float(lenses.axes[tested_name][0]),
        significances=np.array(significances),
        conditions=lenses.assumptions,
    )


def _compute_block_log_ratios(
    lenses: FittedLenses, truths: Mapping[str, float], survey_sizes: SurveySizes, threads: int | None
) -> tuple[np.ndarray, SharedSystematics]:
    """Simulate the pool, and sum its ln ratios by block.

    The returned `SharedSystematics` has no rows: it carries only the nodes and the calibration size.
    """

    def simulate_shard(indices: range) -> tuple[np.ndarray, SharedSystematics]:
        likelihoods, _ = lenses.simulate_likelihoods(indices, truths)
        return survey_sizes.sum_blocks(likelihoods.log_ratio, indices), likelihoods.select_rows(np.arange(0))

    shard_sums, shard_systematics = zip(
        *survey_sizes.map_shards(simulate_shard, "Simulating lenses", threads), strict=True
    )
    return np.concatenate(shard_sums), shard_systematics[0]
