"""`lens check`: measure a model's bias, RMSE and coverage on simulated lenses with known parameters."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.inference.coverage import (
    METRIC_NAMES,
    SimulationPool,
    ValueWithError,
    compute_set_metrics,
    estimate_with_bootstrap,
    iterate_terciles,
)
from halfmode.inference.devices import choose_device, set_torch_threads
from halfmode.inference.grid_posterior import interpolate_rows
from halfmode.lensing.data.likelihood_result import MIN_INFORMATION_GAIN, UNINFORMATIVE_MODEL_WARNING
from halfmode.lensing.ratio_estimation.cutouts import validate_pixel_grid
from halfmode.lensing.ratio_estimation.model import LensModel, ModelLike, load_model
from halfmode.lensing.ratio_estimation.out_of_distribution import get_abundance
from halfmode.lensing.ratio_estimation.preprocessing import get_typical_noise
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import get_bounds
from halfmode.lensing.simulation.scenes import get_background_rms
from halfmode.lensing.simulation.simulator import Simulator
from halfmode.lensing.simulation.sources.catalogues import (
    Sources,
    describe_sources,
    load_config_for_sources,
    open_sources,
)
from halfmode.lensing.simulation.sources.procedural import generate_smooth_galaxy
from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import report_progress
from halfmode.runtime.results import Plottable
from halfmode.runtime.workers import Workers

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.figure import Figure

DEFAULT_SET_SIZES = 1, 10, 50, 200
SHARD_SIZE = 125
# Prior quantiles of the true values, by parameter count. For γ in [1.1, 2.9]: 1.3, 1.6, 1.9, 2.2, 2.5 and 2.7.
TRUTH_QUANTILES = {1: np.array([2, 5, 8, 11, 14, 16]) / 18, 2: np.array([1, 3, 5]) / 6}
# The first image index. No training reaches it, so no procedural galaxy is shared with training.
FIRST_CHECK_IMAGE = 2**52


@dataclass(frozen=True)
class CheckRow:
    """The metrics of one `parameter` for sets of `lenses` lenses, at one `truth`, or over all if `truth` is None."""

    parameter: str
    lenses: int
    truth: Mapping[str, float] | None
    scores: Mapping[str, ValueWithError]


@dataclass(frozen=True)
class MisspecificationShift:
    """The result of one misspecification test, which `change` describes.

    `shifts` are the changes in the posterior mean of 50 lenses before any cut, and `flagged` is the flagged fraction.
    """

    change: str
    shifts: Mapping[str, ValueWithError]
    flagged: float


@dataclass(frozen=True, repr=False)
class LensCheck(Plottable):
    """The result of `check`. Errors are bootstrapped over source galaxies.

    `information` is the mean log ratio at the true value, in nats. `flagged` has the fraction of lenses flagged as out
    of distribution, "overall" and in the "worst_bin". `wrong_assumptions` are the misspecification tests.
    """

    model: str
    sources: str
    images: int
    information: ValueWithError
    flagged: Mapping[str, float]
    rows: Sequence[CheckRow]
    wrong_assumptions: Sequence[MisspecificationShift]
    learnt_nothing: bool

    def overall(self, lenses: int, parameter: str | None = None) -> Mapping[str, ValueWithError]:
        """Return the metrics over all true values for sets of `lenses` lenses; by default of the first parameter."""
        rows = (row for row in self.rows if row.truth is None and row.lenses == lenses)
        return next(row.scores for row in rows if parameter in (None, row.parameter))

    def get_worst_row(self, lenses: int, parameter: str | None = None) -> CheckRow:
        """Return the row of the true value with the lowest 68% coverage, for sets of `lenses` lenses."""
        parameter = parameter or self.rows[0].parameter
        rows = (row for row in self.rows if row.truth and (row.lenses, row.parameter) == (lenses, parameter))
        return min(rows, key=lambda row: row.scores["coverage68"].value)

    def _list_worst_rows(self) -> list[CheckRow]:
        """List `get_worst_row` of each parameter and set size.

        Single lenses are omitted if there are larger sets: their posterior is close to the prior, so its central
        interval rarely contains a true value near the prior's edge.
        """
        overall_rows = [row for row in self.rows if row.truth is None]
        set_rows = [row for row in overall_rows if row.lenses > 1] or overall_rows
        return [self.get_worst_row(row.lenses, row.parameter) for row in set_rows]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"worst_rows": [asdict(row) for row in self._list_worst_rows()]}

    def to_table(self) -> "Table":  # noqa: UP037 (`inspect.signature` evaluates it)
        from astropy.table import Table

        return Table(
            [
                {"parameter": row.parameter, "lenses": row.lenses}
                | {"truth": np.nan if row.truth is None else row.truth[row.parameter]}
                | {name: score.value for name, score in row.scores.items()}
                | {f"{name}_error": score.error for name, score in row.scores.items()}
                for row in self.rows
            ]
        )

    @property
    def headline(self) -> str:
        text = (
            f"Model {self.model} on {self.images:,} images; sources: {self.sources}\n"
            f"Information: {self.information} nats per image\n"
            f"Flagged as out of distribution: {self.flagged['overall']:.1%} "
            f"(at most {self.flagged['worst_bin']:.1%} in a bin of true value and abundance)"
        )
        for row in self._list_worst_rows():
            true_values = ", ".join(f"{name} = {value:.3g}" for name, value in (row.truth or {}).items())
            text += (
                f"\nLowest 68% coverage of {row.parameter} for sets of {row.lenses}: {row.scores['coverage68']:.2f} "
                f"at {true_values}, with a bias of {row.scores['bias']:+.3f}"
            )
        return f"{text}\n{UNINFORMATIVE_MODEL_WARNING}" if self.learnt_nothing else text

    def __str__(self) -> str:
        lines = [self.headline]
        overall_rows = (row for row in self.rows if row.truth is None)
        for parameter, rows in itertools.groupby(overall_rows, lambda row: row.parameter):
            lines += [
                "",
                f"{parameter}, over all true values",
                "lenses" + "".join(f"{name:>17}" for name in METRIC_NAMES),
            ]
            lines += [
                f"{row.lenses:>6}" + "".join(f"{row.scores[name]!s:>17}" for name in METRIC_NAMES) for row in rows
            ]
        if self.wrong_assumptions:
            lines += ["", "Misspecification tests: shift of the mean for 50 lenses"]
        for test in self.wrong_assumptions:
            shifts = ", ".join(f"{name} {shift:+.3f}" for name, shift in test.shifts.items())
            lines.append(f"  {test.change:<28}{shifts}; {test.flagged:.0%} flagged")
        return "\n".join(lines)

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.lensing.ratio_estimation.plots import plot_lens_check

        return plot_lens_check(self, **options)


@dataclass(frozen=True)
class SimulatedEvaluation:
    """A model's output for simulated lenses, whose true values are `parameters`.

    `groups` identifies each lens's source galaxy for the bootstrap. It is negative and unique for a synthetic source.
    """

    log_ratio: np.ndarray
    flagged: np.ndarray
    groups: np.ndarray
    parameters: Mapping[str, np.ndarray]
    substructure: np.ndarray | None

    @classmethod
    def concatenate(cls, shards: Sequence[SimulatedEvaluation]) -> SimulatedEvaluation:
        """Join `shards` along the lens axis."""
        substructure = [shard.substructure for shard in shards if shard.substructure is not None]
        return cls(
            np.concatenate([shard.log_ratio for shard in shards]),
            np.concatenate([shard.flagged for shard in shards]),
            np.concatenate([shard.groups for shard in shards]),
            {name: np.concatenate([shard.parameters[name] for shard in shards]) for name in shards[0].parameters},
            np.concatenate(substructure) if substructure else None,
        )

    def to_pool(self, truth: Mapping[str, float], effective_calibration_size: float) -> SimulationPool:
        """Return the pool of the lenses that are not flagged."""
        return SimulationPool(
            truth, self.log_ratio[~self.flagged], self.groups[~self.flagged], effective_calibration_size
        )


def get_check_image_indices(rows: range) -> range:
    """Return the simulator's image indices for `rows`, offset by `FIRST_CHECK_IMAGE`."""
    return range(FIRST_CHECK_IMAGE + rows.start, FIRST_CHECK_IMAGE + rows.stop)


def evaluate_simulations(
    model: LensModel, simulator: Simulator, rows: range, fixed_parameters: Mapping[str, Any], threads: int | None
) -> SimulatedEvaluation:
    """Simulate and evaluate the images `rows`. Each of `fixed_parameters` is a scalar, or has one value per row."""

    def evaluate_shard(start: int) -> SimulatedEvaluation:
        shard_slice = slice(start, start + SHARD_SIZE)
        shard_parameters = {
            name: value[shard_slice] if np.ndim(value) else value for name, value in fixed_parameters.items()
        }
        simulation = simulator.run(get_check_image_indices(rows[shard_slice]), shard_parameters, on_device=True)
        evaluation = model.evaluate(simulation.images, simulation.parameters)
        groups = np.where(simulation.galaxies < 0, -1 - np.array(rows[shard_slice]), simulation.galaxies)
        flagged = model.reference.find_outliers(evaluation.statistics).any(1) | np.array(
            evaluation.centring_errors, bool
        )
        return SimulatedEvaluation(
            evaluation.log_ratio, flagged, groups, simulation.parameters, evaluation.substructure
        )

    with set_torch_threads(1):
        return SimulatedEvaluation.concatenate(
            list(Workers(threads).map(evaluate_shard, range(0, len(rows), SHARD_SIZE)))
        )


def select_held_out_sources(model: LensModel, sources: Sources, config: LensConfig) -> Sources:
    """Return `sources` without the model's training galaxies, or any declared to be outside the test split."""
    catalogue, source_generator = open_sources(sources, config.galaxies)
    if not catalogue or config.galaxies.split != "all":
        return catalogue or source_generator
    training_keys = set(model.card["galaxies"])
    held_out_records = [
        record
        for record in catalogue
        if record.key not in training_keys and (record.split == "test" or not record.has_declared_split)
    ]
    if not held_out_records:
        raise InputError(f"all {len(catalogue)} galaxies in sources are reserved for training; give other sources")
    return held_out_records


def check(
    model: ModelLike,
    *,
    sources: Sources = None,
    n: int = 1000,
    sizes: Sequence[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    wrong_assumptions: bool = True,
    seed: int = 0,
    threads: int | None = None,
    device: str = "auto",
) -> LensCheck:
    """Score a model on simulated lenses with known parameters, excluding those flagged as out of distribution.

    Real `sources` are used without augmentation, and without any that the model was trained on.

    Args:
        model: A trained model, its directory, or a shipped model's name.
        sources: A COSMOS directory, FITS stamps, or a function from a numpy `Generator` to a `Stamp`. By default the
            source galaxies are synthetic.
        n: The number of lenses at each true value.
        sizes: The numbers of lenses in a set.
        overrides: Changes to the config, by dotted key, such as `{"subhalos.count": 300}`.
        wrong_assumptions: Also run misspecification tests: change one assumption at a time, and measure the shift.
        seed: The random seed. The same seed gives the same output.
        threads: The number of threads; by default one for each core.
        device: "cpu", "cuda", or "auto" for a GPU that passes a self-test.

    Returns:
        The information gain (nats per image), and the bias, RMSE and coverage for each set size.
    """
    sizes = sizes or [size for size in DEFAULT_SET_SIZES if size <= max(n / 2, 1)]
    if not 0 < min(sizes) <= max(sizes) <= n / 2:
        raise InputError(
            f"sizes range from {min(sizes)} to {max(sizes)}, and n is {n}; each size must be from 1 to n / 2"
        )
    lens_model = load_model(model).to(choose_device(device))
    _validate_overrides(lens_model, overrides or {})
    config = load_config_for_sources(build_evaluation_config(lens_model.config), overrides, sources)
    validate_pixel_grid(lens_model.config, "the config", (config.instrument.pixels,) * 2, config.instrument.pixel_scale)
    held_out_sources = select_held_out_sources(lens_model, sources, config)
    simulator = Simulator(config, sources=held_out_sources, seed=seed, device=device)
    truth_values = [
        prior.compute_quantile(TRUTH_QUANTILES[len(config.infer)]).tolist()
        for prior in lens_model.targets.priors.values()
    ]
    truths = [dict(zip(config.infer, point, strict=True)) for point in itertools.product(*truth_values)]
    evaluations = []
    with report_progress("Checking", len(truths)) as update_progress:
        for truth_index, truth in enumerate(truths):
            evaluations.append(
                evaluate_simulations(
                    lens_model, simulator, range(truth_index * n, (truth_index + 1) * n), truth, threads
                )
            )
            update_progress(truth_index + 1)
    if (flagged_fraction := max(evaluation.flagged.mean() for evaluation in evaluations)) > 0.5:
        raise InputError(
            f"{flagged_fraction:.0%} of the lenses at one true value are flagged as out of distribution: "
            f"the model {lens_model.name} is not valid for these sources and overrides"
        )
    pools = [
        evaluation.to_pool(truth, lens_model.calibrated_on)
        for evaluation, truth in zip(evaluations, truths, strict=True)
    ]
    rng = np.random.default_rng(seed)
    metrics = compute_set_metrics(lens_model.prior, pools, sizes, rng)
    rows = [
        CheckRow(name, size, truth, metrics.get_metrics(truth_index, size_index, parameter_index))
        for parameter_index, name in enumerate(config.infer)
        for size_index, size in enumerate(sizes)
        for truth_index, truth in [(None, None), *enumerate(truths)]
    ]
    true_log_ratios = [
        interpolate_rows(
            lens_model.axes, pool.log_ratio, np.tile(list(pool.true_parameters.values()), (len(pool.groups), 1))
        )
        for pool in pools
    ]
    information = estimate_with_bootstrap(
        np.concatenate(true_log_ratios), np.concatenate([pool.groups for pool in pools]), rng
    )
    misspecification_tests = []
    if wrong_assumptions:
        central_index = len(truths) // 2
        misspecification_tests = _run_misspecification_tests(
            lens_model,
            simulator,
            held_out_sources,
            evaluations[central_index],
            central_index * n,
            truths[central_index],
            threads,
            device,
        )
    return LensCheck(
        lens_model.name,
        describe_sources(sources, simulator.catalogue)["description"],
        n * len(truths),
        information,
        _compute_flag_rates(evaluations),
        rows,
        misspecification_tests,
        lens_model.learnt_nothing or information.value < MIN_INFORMATION_GAIN,
    )


def _validate_overrides(model: LensModel, overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if key.lower().split(".")[0] in ("training", "preparation", "infer"):
            raise InputError(f"--set {key} cannot apply: it was fixed when the model {model.name} was trained")
        if key.lower() in map(str.lower, model.config.infer):
            raise InputError(f"--set {key} cannot apply: the check itself sets it, to several true values in turn")


def build_evaluation_config(config: LensConfig) -> LensConfig:
    """Return `config` without training's source mixing and augmentation, and with 2 images per procedural galaxy."""
    galaxy_overrides = {"procedural_share": None, "vary": None, "split": "all", "images_per_made_galaxy": 2}
    return config.replace(
        {f"galaxies.{key}": value for key, value in galaxy_overrides.items()} | {"galaxies.leave_out": None}
    )


def _compute_flag_rates(evaluations: Sequence[SimulatedEvaluation]) -> dict[str, float]:
    """Return the flagged fraction overall, and its maximum over bins of true value and abundance."""
    bin_rates = [
        evaluation.flagged[rows].mean()
        for evaluation in evaluations
        for rows in iterate_terciles(get_abundance(evaluation.parameters)[:, None])
    ]
    return {
        "overall": float(np.mean([evaluation.flagged for evaluation in evaluations])),
        "worst_bin": float(max(bin_rates)),
    }


def _run_misspecification_tests(
    model: LensModel,
    simulator: Simulator,
    sources: Sources,
    baseline: SimulatedEvaluation,
    first_row: int,
    truth: Mapping[str, float],
    threads: int | None,
    device: str,
) -> list[MisspecificationShift]:
    """Resimulate the scenes of `baseline` with one assumption changed at a time, and measure the shift in bias.

    Reusing the scenes cancels most of the sampling noise.
    """
    config, rows = simulator.config, range(first_row, first_row + min(len(baseline.flagged), 1000))
    samples = simulator.draws(get_check_image_indices(rows))
    multipole_amplitude = max(0.02 * get_bounds(config.lens.theta_E)[1], 2 * get_bounds(config.lens.a4)[1])
    noisy_config = config.replace({"instrument.background_rms": get_typical_noise(config)[0]})
    changes: dict[str, tuple[LensConfig, Sources, dict[str, Any]]] = {
        "smooth Sérsic sources": (config, generate_smooth_galaxy, {}),
        "PSF 30% wider": (config, sources, {"instrument.psf_fwhm": 1.3 * samples["instrument.psf_fwhm"]}),
        "noise 50% higher": (
            noisy_config,
            sources,
            {"instrument.background_rms": 1.5 * get_background_rms(config, samples)},
        ),
        f"multipoles of {multipole_amplitude:.2g}″": (
            config,
            sources,
            {"lens.a3": multipole_amplitude, "lens.a4": multipole_amplitude},
        ),
    }
    if config.instrument.psf_file is not None:
        del changes["PSF 30% wider"]

    def compute_biases(evaluation: SimulatedEvaluation) -> list[ValueWithError]:
        pool = SimulationPool(truth, evaluation.log_ratio[: len(rows)], evaluation.groups[: len(rows)])
        metrics = compute_set_metrics(model.prior, [pool], [min(50, len(rows) // 2)], np.random.default_rng(0))
        return [metrics.get_metrics(0, 0, index)["bias"] for index in range(len(truth))]

    baseline_biases = compute_biases(baseline)
    results = []
    with report_progress("Testing misspecification", len(changes)) as update_progress:
        for change, (test_config, test_sources, fixed_parameters) in changes.items():
            test_simulator = Simulator(test_config, sources=test_sources, seed=simulator.seed, device=device)
            evaluation = evaluate_simulations(model, test_simulator, rows, {**truth, **fixed_parameters}, threads)
            pairs = zip(truth, baseline_biases, compute_biases(evaluation), strict=True)
            shifts = {
                name: ValueWithError(new.value - old.value, math.hypot(new.error, old.error))
                for name, old, new in pairs
            }
            results.append(MisspecificationShift(change, shifts, float(evaluation.flagged.mean())))
            update_progress(len(results))
    return results
