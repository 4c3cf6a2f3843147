"""Bias, error and coverage of the joint posterior of many observations, at a fixed true θ.

Their sampling errors come from a cluster bootstrap, because many simulations have the same source galaxy.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfmode.inference.grid_posterior import (
    ONE_SIGMA,
    GridPosterior,
    compute_cdf,
    compute_likelihood_weight,
    compute_moments,
)

SETS_PER_PERMUTATION = 100
REFINED_POINT_COUNTS = {1: 721, 2: 81}
METRIC_NAMES = "bias", "rmse", "std", "coverage68", "coverage95"
_RMSE_INDEX = METRIC_NAMES.index("rmse")


@dataclass(frozen=True)
class ValueWithError:
    """An estimate and its standard error. A format specification applies to both."""

    value: float
    error: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} ± {self.error:{spec.lstrip('+')}}"

    def __str__(self) -> str:
        return format(self)


def resample_groups(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the row indices of one cluster-bootstrap sample: entire `groups` are drawn with replacement."""
    labels, group_indices = np.unique(groups, return_inverse=True)
    copy_counts = np.bincount(rng.integers(len(labels), size=len(labels)), minlength=len(labels))
    return np.repeat(np.arange(len(groups)), copy_counts[group_indices])


def estimate_with_bootstrap(
    values: np.ndarray,
    groups: np.ndarray,
    rng: np.random.Generator,
    statistic: Callable[[np.ndarray], float] = np.mean,
    replicate_count: int = 200,
) -> ValueWithError:
    """Compute `statistic(values)`, and its standard error from a cluster bootstrap over `groups`."""
    replicates = [statistic(values[resample_groups(groups, rng)]) for _ in range(replicate_count)]
    return ValueWithError(float(statistic(values)), float(np.std(replicates)))


def iterate_terciles(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the row masks of the lower, middle and upper tercile of each column of `values`."""
    for column in values.T:
        terciles = np.argsort(np.argsort(column, kind="stable")) * 3 // len(column)
        yield from (terciles == tercile for tercile in range(3))


@dataclass(frozen=True)
class SimulationPool:
    """The `log_ratio` (simulations, grid…) of simulations at the same `true_parameters`.

    Rows with the same value in `groups` have the same galaxy. `effective_calibration_size` gives the ratio's residual
    bias, as in `compute_likelihood_weight`.
    """

    true_parameters: Mapping[str, float]
    log_ratio: np.ndarray
    groups: np.ndarray
    effective_calibration_size: float = np.inf


def _compute_permutation_metrics(
    prior: GridPosterior, pool: SimulationPool, set_sizes: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Average the metrics over cyclic windows of one random permutation of `pool`.

    The result is (set sizes, parameters, `METRIC_NAMES`). Its "rmse" entry is the mean squared error, so that it can be
    averaged further.
    """
    true_parameters, log_ratio = pool.true_parameters, pool.log_ratio
    order = rng.permutation(len(log_ratio))
    cyclic_order = np.resize(order, len(log_ratio) + max(set_sizes) + 1)
    cumulative_sum = np.cumsum(log_ratio[cyclic_order], axis=0, dtype=float)
    starts = np.linspace(0, len(log_ratio), SETS_PER_PERMUTATION, endpoint=False).astype(int)
    sums = np.stack(
        [
            (cumulative_sum[starts + size] - cumulative_sum[starts])
            * compute_likelihood_weight(size, pool.effective_calibration_size)
            for size in set_sizes
        ]
    )
    posterior = GridPosterior(prior.axes, sums + prior.log_density).refine(REFINED_POINT_COUNTS[len(prior.axes)])
    metrics = []
    for name, grid in posterior.axes.items():
        density = posterior.compute_marginal(name)
        mean, std = compute_moments(grid, density)
        interpolation_weights = np.maximum(1 - abs(grid - true_parameters[name]) / (grid[1] - grid[0]), 0)
        # The probability of the smallest equal-tailed interval that contains the true value.
        credible_level = abs(2 * (compute_cdf(grid, density) @ interpolation_weights) - 1)
        error = mean - true_parameters[name]
        metrics.append(np.mean([error, error**2, std, credible_level < ONE_SIGMA, credible_level < 0.95], -1))
    return np.transpose(metrics, (2, 0, 1))


@dataclass(frozen=True)
class SetMetrics:
    """`estimates` is (pools, set sizes, parameters, `METRIC_NAMES`); `bootstrap_replicates` has a leading axis more."""

    estimates: np.ndarray
    bootstrap_replicates: np.ndarray

    def get_metrics(self, pool_index: int | None, size_index: int, parameter_index: int) -> dict[str, ValueWithError]:
        """Get each metric by name for one pool, or averaged over all pools if `pool_index` is None."""
        rows = slice(None) if pool_index is None else slice(pool_index, pool_index + 1)
        value, replicates = (
            array[..., rows, size_index, parameter_index, :].mean(-2)
            for array in (self.estimates, self.bootstrap_replicates)
        )
        value[_RMSE_INDEX] = np.sqrt(value[_RMSE_INDEX])
        replicates[:, _RMSE_INDEX] = np.sqrt(replicates[:, _RMSE_INDEX])
        return {
            name: ValueWithError(float(value[index]), float(replicates[:, index].std()))
            for index, name in enumerate(METRIC_NAMES)
        }


def _select_rows(pool: SimulationPool, rows: np.ndarray) -> SimulationPool:
    """Select `rows` of `pool.log_ratio`. If `rows` is empty, return `pool` unchanged."""
    return replace(pool, log_ratio=pool.log_ratio[rows]) if len(rows) else pool


def compute_set_metrics(
    prior: GridPosterior,
    pools: Sequence[SimulationPool],
    set_sizes: Sequence[int],
    rng: np.random.Generator,
    replicate_count: int = 30,
) -> SetMetrics:
    """Compute `METRIC_NAMES` for sets of each size in `set_sizes`, drawn from each of `pools`.

    Each bootstrap replicate resamples the same galaxies in every pool.
    """
    estimates = [
        np.mean([_compute_permutation_metrics(prior, pool, set_sizes, rng) for _ in range(10)], 0) for pool in pools
    ]
    groups = np.concatenate([pool.groups for pool in pools])
    offsets = np.cumsum([0, *(len(pool.groups) for pool in pools)])
    replicates = []
    for _ in range(replicate_count):
        rows = resample_groups(groups, rng)
        rows_by_pool = [rows[(start <= rows) & (rows < stop)] - start for start, stop in itertools.pairwise(offsets)]
        resampled = map(_select_rows, pools, rows_by_pool, strict=True)
        replicates.append([_compute_permutation_metrics(prior, pool, set_sizes, rng) for pool in resampled])
    return SetMetrics(np.array(estimates), np.array(replicates))
