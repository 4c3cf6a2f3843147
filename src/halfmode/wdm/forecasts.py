"""`halfmode forecast`: the expected limit on the particle mass as a function of survey size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logsumexp

from halfmode.galaxies.predictor.model import GalaxyModel
from halfmode.inference.devices import set_torch_threads
from halfmode.inference.grid_posterior import SharedSystematics
from halfmode.lensing.ratio_estimation.model import ModelLike, get_model_name, load_config_or_model
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import compute_midpoint
from halfmode.lensing.simulation.sources.catalogues import Sources
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import report_progress
from halfmode.runtime.results import Plottable
from halfmode.wdm import INVERSE_MASS_KEY
from halfmode.wdm.galaxy_priors import MOCK_SUITE_NOTE
from halfmode.wdm.likelihood import (
    compute_galaxy_terms,
    compute_population_terms,
    flatten_systematic_nodes,
    marginalise_hyperparameters,
    marginalise_systematics,
)
from halfmode.wdm.limits import list_unmeasured_bias_notes
from halfmode.wdm.mock_surveys import (
    DEFAULT_FITTED_LENS_COUNT,
    DEFAULT_GALAXY_MODEL,
    MockSurveys,
    SurveySpecification,
    convert_to_inverse_mass,
)
from halfmode.wdm.parameter_forecasts import ParameterForecast, forecast_parameters, resolve_true_values
from halfmode.wdm.posterior import average_unresolved_masses, compute_lower_limit_kev, compute_prior_lower_limit_kev
from halfmode.wdm.surface_density import JointAnalysisSettings
from halfmode.wdm.survey_sizes import (
    SURVEYS_PER_SIZE,
    SurveySizes,
    estimate_required_lens_count,
    format_required_lens_count,
)

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.figure import Figure

EXCLUSION_THRESHOLDS_KEV = 2, 3, 6
# The two priors on Σ that are compared. These labels are also JSON keys.
PRIOR_KINDS = "with galaxy images", "population prior"


def summarise_limits(limits: np.ndarray) -> dict[str, Any]:
    """Summarise many surveys' lower `limits` (keV) by their quantiles and the fraction above each threshold."""
    low, median, high = np.quantile(limits, [0.16, 0.5, 0.84]).tolist()
    excluded_fractions = {f"{kev}": float(np.mean(limits > kev)) for kev in EXCLUSION_THRESHOLDS_KEV}
    return {"median_kev": median, "interval68": [low, high], "excluded": excluded_fractions}


def format_limit_summary(summary: Mapping[str, Any]) -> str:
    """Format a result of `summarise_limits` as the cells of a table row."""
    excluded_fractions = " ".join(f"{fraction:>4.0%}" for fraction in summary["excluded"].values())
    low, high = summary["interval68"]
    return f"{summary['median_kev']:5.2f} ({low:.2f} to {high:.2f})  {excluded_fractions}"


@dataclass(frozen=True, repr=False)
class Forecast(Plottable):
    """The distribution of lower limits over mock surveys of several sizes.

    Attributes:
        model: The name of the lens model or config.
        particle_kev: The true particle mass; `inf` is cold dark matter.
        pool: The number of mock lenses from which the surveys are drawn.
        sizes: The lens count of each survey size.
        limits: (2, sizes, surveys), the 95% lower limits in keV, with and without galaxy images.
        prior_limit_kev_95: The limit from the prior alone.
        conditions: The assumptions about the observations and the halos, as text.
        target_kev: The limit for which `lenses_needed` is estimated.
    """

    model: str
    particle_kev: float
    pool: int
    sizes: Sequence[int]
    limits: np.ndarray
    prior_limit_kev_95: float
    conditions: str
    target_kev: float | None = None

    @property
    def lenses_needed(self) -> dict[str, int | None]:
        """For each prior on Σ, the lens count at which the median limit reaches `target_kev`, or None if none does."""
        return {
            kind: None
            if self.target_kev is None
            else estimate_required_lens_count(self.target_kev, self.sizes, medians)
            for kind, medians in zip(PRIOR_KINDS, np.median(self.limits, -1), strict=True)
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the values that `forecast --json` prints."""
        rows = [
            {"lenses": size, **dict(zip(PRIOR_KINDS, map(summarise_limits, self.limits[:, size_index]), strict=True))}
            for size_index, size in enumerate(self.sizes)
        ]
        return {
            "model": self.model,
            "particle_kev": self.particle_kev if math.isfinite(self.particle_kev) else "inf",
            "pool": self.pool,
            "label": MOCK_SUITE_NOTE,
            "conditions": self.conditions,
            "target_kev": self.target_kev,
            "lenses_needed": self.lenses_needed,
            "prior_limit_kev_95": self.prior_limit_kev_95,
            "surveys": rows,
        }

    def to_table(self) -> "Table":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Return an astropy table of median limits, with one row for each survey size."""
        from astropy.table import Table

        names = "lenses", "with_images_kev", "without_images_kev"
        return Table([self.sizes, *np.median(self.limits, -1)], names=names, meta={"label": MOCK_SUITE_NOTE})

    @property
    def headline(self) -> str:
        """The assumptions and any required lens counts, as text."""
        truth = f"{self.particle_kev:g} keV" if math.isfinite(self.particle_kev) else "cold"
        lines = [
            f"The 95% lower limit to expect from the model {self.model}, if dark matter is {truth}.",
            self.conditions,
            f"The prior alone gives {self.prior_limit_kev_95:.2f} keV. {MOCK_SUITE_NOTE}",
        ]
        if self.target_kev:
            for kind, lens_count in self.lenses_needed.items():
                count_text = format_required_lens_count(lens_count, self.sizes)
                lines.append(f"{self.target_kev:g} keV needs {count_text} lenses ({kind}).")
        return "\n".join(lines)

    def __str__(self) -> str:
        lines = [self.headline, "Median keV (68% of surveys), and the fraction that exclude 2, 3 and 6 keV:"]
        image_kind, population_kind = PRIOR_KINDS
        lines.append(f"{'lenses':>7}   {image_kind:<40}{population_kind}")
        for row in self.to_dict()["surveys"]:
            image_cells, population_cells = (format_limit_summary(row[kind]) for kind in PRIOR_KINDS)
            lines.append(f"{row['lenses']:>7,}  {image_cells:<40}{population_cells}")
        return "\n".join(lines)

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.wdm.plots import plot_forecast

        return plot_forecast(self, **options)


def forecast(
    model: ModelLike | LensConfig,
    *,
    galaxy_model: StrPath | GalaxyModel = DEFAULT_GALAXY_MODEL,
    pool: int = 2000,
    particle_kev: float = math.inf,
    instrument: str | None = None,
    exposure: float | None = None,
    sources: Sources = None,
    fitted: int = DEFAULT_FITTED_LENS_COUNT,
    sizes: Sequence[int] | None = None,
    target_kev: float | None = None,
    fix: Mapping[str, float] | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Forecast | ParameterForecast:
    """Forecast the limit on the particle mass, or the uncertainties of the other parameters that a config infers.

    Args:
        model: A config, or a model that was trained on one like "mass-function".
        galaxy_model: A galaxy model trained on stand-in hosts at the lenses' redshift.
        pool: The number of mock lenses from which surveys are drawn.
        particle_kev: The true particle mass; `inf` is cold dark matter.
        instrument: A built-in instrument that replaces the config's.
        exposure: The exposure time in seconds.
        sources: Real source galaxies. The default is synthetic ones.
        fitted: The number of lenses that are simulated and fitted. Each is reused for many mocks.
        sizes: The lens count of each survey size, up to a quarter of `pool`.
        target_kev: A limit for which to estimate the required lens count.
        fix: The true values, if the config does not infer the particle mass. The default is each prior's midpoint.
        overrides: Settings of the joint analysis, as `--set` takes them.
        seed: The random seed of all mocks.
        threads: The number of threads. The default is one per core.

    Returns:
        A `Forecast` of the limit, or a `ParameterForecast` if the config does not infer the particle mass.
    """
    survey_sizes = SurveySizes.from_pool_size(pool, sizes)
    specification = SurveySpecification(instrument, exposure, sources, fitted, threads)
    lens_model = load_config_or_model(model)
    if isinstance(lens_model, LensConfig) and INVERSE_MASS_KEY not in lens_model.infer:
        if math.isfinite(particle_kev) or target_kev or overrides or galaxy_model != DEFAULT_GALAXY_MODEL:
            raise InputError(
                f"{get_model_name(model)} does not infer the particle mass, so --wdm-kev, --target-kev, "
                "--galaxy-model and --set do not apply; give true values with --fix"
            )
        truths = resolve_true_values(lens_model, fix or {})
        lenses = specification.build_fitted_lenses(
            specification.apply_to_config(lens_model), compute_midpoint(lens_model.z_lens), seed
        )
        return forecast_parameters(get_model_name(model), lenses, truths, survey_sizes, threads)
    if fix:
        raise InputError("--fix is for a config that does not infer the particle mass; give that mass with --wdm-kev")
    true_inverse_mass = convert_to_inverse_mass(particle_kev, lens_model)
    mocks = MockSurveys(lens_model, galaxy_model, JointAnalysisSettings.parse({}, overrides), seed, specification)
    block_terms, systematics = _compute_block_terms(mocks, true_inverse_mass, survey_sizes, threads)
    assumptions = " ".join([mocks.lenses.assumptions, *list_unmeasured_bias_notes(systematics, survey_sizes.sizes[-1])])
    return Forecast(
        model=get_model_name(model),
        particle_kev=particle_kev,
        pool=pool,
        sizes=survey_sizes.sizes,
        limits=_compute_survey_limits(mocks, block_terms, systematics, survey_sizes),
        prior_limit_kev_95=compute_prior_lower_limit_kev(mocks.axes.inverse_particle_mass),
        conditions=assumptions,
        target_kev=target_kev,
    )


def _compute_survey_limits(
    mocks: MockSurveys, block_terms: list[np.ndarray], systematics: SharedSystematics, survey_sizes: SurveySizes
) -> np.ndarray:
    """Bootstrap surveys from `block_terms`, and compute their lower limits in keV, (`PRIOR_KINDS`, sizes, surveys)."""
    rng, inverse_mass_grid = np.random.default_rng(mocks.seed), mocks.axes.inverse_particle_mass

    def compute_log_likelihood(summed_terms: np.ndarray, lens_count: int) -> np.ndarray:
        weight = systematics.compute_weight(lens_count)
        by_scaling = marginalise_hyperparameters(weight * summed_terms, round(weight * lens_count))
        return marginalise_systematics(systematics, logsumexp(by_scaling, -1).reshape(*systematics.shape, -1))

    limits = np.empty((len(PRIOR_KINDS), len(survey_sizes.sizes), SURVEYS_PER_SIZE))
    with report_progress("Drawing surveys", len(survey_sizes.sizes)) as update_progress:
        for size_index, lens_count in enumerate(survey_sizes.sizes):
            multiplicities = survey_sizes.draw_block_multiplicities(survey_sizes.blocks_per_survey[size_index], rng)
            for kind_index, terms in enumerate(block_terms):
                survey_terms = np.tensordot(multiplicities, terms, 1)
                log_likelihoods = np.array([compute_log_likelihood(row, lens_count) for row in survey_terms])
                log_likelihoods = average_unresolved_masses(mocks.lenses.config, inverse_mass_grid, log_likelihoods)
                limits[kind_index, size_index] = compute_lower_limit_kev(inverse_mass_grid, log_likelihoods)
            update_progress(size_index + 1)
    return limits


def _compute_block_terms(
    mocks: MockSurveys, true_inverse_mass: float, survey_sizes: SurveySizes, threads: int | None
) -> tuple[list[np.ndarray], SharedSystematics]:
    """Simulate the pool, and sum its likelihood terms by block, for each of `PRIOR_KINDS`.

    The returned `SharedSystematics` has no rows: it carries only the nodes and the calibration size.
    """
    log10_density_grid = mocks.axes.log10_surface_density

    def simulate_shard(indices: range) -> tuple[list[np.ndarray], SharedSystematics]:
        survey = mocks.simulate_survey(indices, true_inverse_mass)
        log_ratio, image_priors = flatten_systematic_nodes(survey.likelihoods, survey.image_priors)
        terms_by_kind = (
            compute_galaxy_terms(mocks.settings, log_ratio, log10_density_grid, image_priors),
            compute_population_terms(mocks.settings, log_ratio, log10_density_grid, survey.population_priors.shifts),
        )
        block_sums = [survey_sizes.sum_blocks(terms, indices) for terms in terms_by_kind]
        return block_sums, survey.likelihoods.select_rows(np.arange(0))

    with set_torch_threads(1):
        shard_results = survey_sizes.map_shards(simulate_shard, "Simulating lenses and hosts", threads)
    shard_sums, shard_systematics = zip(*shard_results, strict=True)
    return [np.concatenate(kind_sums) for kind_sums in zip(*shard_sums, strict=True)], shard_systematics[0]
