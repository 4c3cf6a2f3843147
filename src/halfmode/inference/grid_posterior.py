"""Posteriors of one or two parameters on a grid, their summaries, and marginalisation of shared systematics."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

ONE_SIGMA = 0.682689  # the probability within ±1σ of a Gaussian
# Relative to the peak. A grid edge with a higher density is inside the 95% likelihood-ratio interval.
EDGE_DENSITY_THRESHOLD = np.exp(-1.92)
# Grid points further than this below the peak log density have negligible probability.
MAX_LOG_DENSITY_DEFICIT = 25.0
# Integration points for each shared systematic.
QUADRATURE_POINT_COUNT = 61


@dataclass(frozen=True)
class PosteriorSummary:
    """Summary statistics of one parameter's marginal posterior.

    `status` is "measurement", "lower limit", "upper limit" or "unconstrained". For a limit, `limit95` is the one-sided
    95% bound, and the other statistics depend strongly on the prior's bounds.
    """

    mean: float
    std: float
    median: float
    mode: float
    interval68: tuple[float, float]
    interval95: tuple[float, float]
    status: str
    limit95: float | None

    @classmethod
    def create_unmeasured(cls, reason: str) -> PosteriorSummary:
        """Create the summary of a parameter that was not measured: NaN statistics, with `reason` as the status."""
        return cls(np.nan, np.nan, np.nan, np.nan, (np.nan, np.nan), (np.nan, np.nan), reason, None)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields for JSON output. The statistics of an unmeasured parameter are None."""
        values = asdict(self)
        if np.isnan(self.mean):
            return dict.fromkeys(values) | {"status": self.status}
        return values

    def __str__(self) -> str:
        if np.isnan(self.mean):
            return f"is not measured: {self.status}"
        digits = int(np.clip(1 - np.floor(np.log10(max(self.std, 1e-6))), 1, 6))
        if self.status == "unconstrained":
            return "is unconstrained: the posterior reaches both edges of the prior"
        if self.limit95 is not None:
            sign = ">" if self.status == "lower limit" else "<"
            return f"{sign} {self.limit95:.{digits}f} (95% {self.status}: the posterior meets the prior's edge)"
        low, high = self.interval95
        return f"= {self.mean:.{digits}f} ± {self.std:.{digits}f} (95%: {low:.{digits}f} to {high:.{digits}f})"


def compute_trapezoid_weights(grid: np.ndarray) -> np.ndarray:
    """Compute the quadrature weights of the trapezoidal rule on `grid`."""
    half_steps = np.diff(grid) / 2
    return np.append(half_steps, 0) + np.append(0, half_steps)


def compute_cdf(grid: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Compute the normalised cumulative distribution of `density` along the last axis."""
    integral = np.zeros(density.shape)
    np.cumsum((density[..., 1:] + density[..., :-1]) * np.diff(grid), -1, out=integral[..., 1:])
    return integral / integral[..., -1:]


def compute_moments(grid: np.ndarray, density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and standard deviation of `density` along the last axis."""
    probability = density * compute_trapezoid_weights(grid)
    probability /= probability.sum(-1, keepdims=True)
    mean = probability @ grid
    return mean, np.sqrt((probability * (grid - mean[..., None]) ** 2).sum(-1))


def build_grid_points(axes: Mapping[str, np.ndarray]) -> np.ndarray:
    """Build the coordinates (points, parameters) of the flattened grid, in C order."""
    return np.stack(np.meshgrid(*axes.values(), indexing="ij"), -1).reshape(-1, len(axes))


def _compute_spline_weights(grid: np.ndarray, points: np.ndarray, order: int = 0) -> np.ndarray:
    """Compute the matrix (points, grid) that maps values on `grid` to their spline's `order`-th derivative."""
    from scipy.interpolate import CubicSpline  # lazy: a third of the run time of commands that never interpolate

    return CubicSpline(grid, np.eye(len(grid)))(points, order)


def interpolate_rows(
    axes: Mapping[str, np.ndarray],
    values: np.ndarray,
    points: np.ndarray,
    derivative_axis: int | None = None,
    order: int = 1,
) -> np.ndarray:
    """Interpolate each row of `values` (rows, grid…) at the same row of `points` (rows, parameters).

    With `derivative_axis`, return the cubic spline's `order`-th derivative along that axis.
    """
    for axis, grid in enumerate(axes.values()):
        weights = _compute_spline_weights(grid, points[:, axis], order if axis == derivative_axis else 0)
        values = np.einsum("ng...,ng->n...", values, weights)
    return values


def summarise_marginal(grid: np.ndarray, density: np.ndarray) -> PosteriorSummary:
    """Summarise a one-dimensional `density`. It is a limit if it exceeds `EDGE_DENSITY_THRESHOLD` at one edge."""
    mean, std = compute_moments(grid, density)
    tail_probability = (1 - ONE_SIGMA) / 2
    cdf = compute_cdf(grid, density)

    def compute_quantile(level: float) -> float:
        return float(np.interp(level, cdf, grid))

    at_lower_edge, at_upper_edge = density[[0, -1]] > EDGE_DENSITY_THRESHOLD * density.max()
    if at_lower_edge and at_upper_edge:
        status, limit = "unconstrained", None
    elif at_upper_edge:
        status, limit = "lower limit", compute_quantile(0.05)
    elif at_lower_edge:
        status, limit = "upper limit", compute_quantile(0.95)
    else:
        status, limit = "measurement", None
    return PosteriorSummary(
        mean=float(mean),
        std=float(std),
        median=compute_quantile(0.5),
        mode=float(grid[density.argmax()]),
        interval68=(compute_quantile(tail_probability), compute_quantile(1 - tail_probability)),
        interval95=(compute_quantile(0.025), compute_quantile(0.975)),
        status=status,
        limit95=limit,
    )


@dataclass(frozen=True)
class GridPosterior:
    """An unnormalised `log_density` of shape (batch…, grid…). `axes` maps each parameter to its grid values."""

    axes: Mapping[str, np.ndarray]
    log_density: np.ndarray

    @property
    def density(self) -> np.ndarray:
        """The density, scaled to a maximum of 1."""
        grid_axes = tuple(range(-len(self.axes), 0))
        return np.exp(self.log_density - self.log_density.max(grid_axes, keepdims=True), dtype=float)

    def compute_marginal(self, name: str) -> np.ndarray:
        """Compute the normalised marginal density of the parameter `name`: (batch…, grid points)."""
        density = np.moveaxis(self.density, list(self.axes).index(name) - len(self.axes), -len(self.axes))
        for other_grid in reversed([grid for key, grid in self.axes.items() if key != name]):
            density = density @ compute_trapezoid_weights(other_grid)
        return density / (density @ compute_trapezoid_weights(self.axes[name]))[..., None]

    def refine(self, point_count: int, bounds: Mapping[str, tuple[float, float]] | None = None) -> GridPosterior:
        """Interpolate by cubic splines to `point_count` equally spaced points per axis, within `bounds` if given."""
        log_density, axes = self.log_density, {}
        for axis, (name, grid) in enumerate(self.axes.items(), start=-len(self.axes)):
            low, high = bounds[name] if bounds else grid[[0, -1]]
            axes[name] = np.linspace(low, high, point_count)
            weights = _compute_spline_weights(grid, axes[name])
            log_density = np.moveaxis(np.moveaxis(log_density, axis, -1) @ weights.T, -1, axis)
        return GridPosterior(axes, log_density)

    def refine_around_peak(self, point_count: int) -> GridPosterior:
        """Refine the region of non-negligible probability, which many observations make narrower than a grid step."""
        posterior = self
        for _ in range(2):
            cells = np.nonzero(posterior.log_density > posterior.log_density.max() - MAX_LOG_DENSITY_DEFICIT)
            bounds = {
                name: (grid[max(indices.min() - 1, 0)], grid[min(indices.max() + 1, len(grid) - 1)])
                for (name, grid), indices in zip(posterior.axes.items(), cells, strict=True)
            }
            posterior = self.refine(point_count, bounds)
        return posterior

    def summarise(self) -> dict[str, PosteriorSummary]:
        """Summarise the marginal posterior of each parameter."""
        return {name: summarise_marginal(grid, self.compute_marginal(name)) for name, grid in self.axes.items()}

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw samples (count, parameters), uniformly within each grid cell. The grid must be equally spaced."""
        probability = self.density
        for axis, grid in enumerate(self.axes.values()):
            probability = probability * np.expand_dims(
                compute_trapezoid_weights(grid), tuple(range(1, len(self.axes) - axis))
            )
        cumulative = np.cumsum(probability)
        cells = np.unravel_index(np.searchsorted(cumulative, rng.random(count) * cumulative[-1]), probability.shape)
        columns = []
        for cell, grid in zip(cells, self.axes.values(), strict=True):
            edges = np.concatenate([grid[:1], (grid[1:] + grid[:-1]) / 2, grid[-1:]])
            columns.append(rng.uniform(edges[cell], edges[cell + 1]))
        return np.stack(columns, -1)


def compute_likelihood_weight(observation_count: int, effective_calibration_size: float) -> float:
    """Compute the factor on the summed log ratio of `observation_count` observations that allows for calibration error.

    The calibration's error is that of the mean of `effective_calibration_size` simulations, in every parameter, so its
    variance adds to that of the observations' mean. For a Gaussian joint likelihood, this factor marginalises it.
    """
    return 1 / (1 + observation_count / effective_calibration_size)


@dataclass(frozen=True)
class SharedSystematics:
    """Log ratios as a function of systematic parameters that are common to all observations.

    These are marginalised after the product over observations, so that their errors do not shrink with sample size.
    `log_ratio` is (observations, nodes of each systematic…, grid…). `nodes` maps each systematic to a (2, nodes) array
    of its values and its log prior density. For `effective_calibration_size`, see `compute_likelihood_weight`.
    """

    nodes: Mapping[str, np.ndarray]
    log_ratio: np.ndarray
    effective_calibration_size: float = np.inf

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of nodes of each systematic."""
        return tuple(len(values[0]) for values in self.nodes.values())

    def select_rows(self, rows: np.ndarray) -> SharedSystematics:
        """Select the observations `rows` (indices or a mask)."""
        return replace(self, log_ratio=self.log_ratio[rows])

    def compute_weight(self, observation_count: int) -> float:
        """Compute the factor on the summed log ratio of `observation_count` observations."""
        return compute_likelihood_weight(observation_count, self.effective_calibration_size)

    def marginalise(self, summed_log_ratio: np.ndarray, fixed_nodes: Mapping[str, int] | None = None) -> np.ndarray:
        """Marginalise `summed_log_ratio` (nodes of each systematic…, grid…) over the systematics.

        `fixed_nodes` maps a systematic to the node index at which it is fixed instead. With many observations the sum
        is sharply peaked but smooth, so it is interpolated to `QUADRATURE_POINT_COUNT` points before integration.
        """
        from scipy.interpolate import CubicSpline  # lazy, as in `_compute_spline_weights`
        from scipy.special import logsumexp

        interpolated, log_weights = summed_log_ratio, np.zeros(())
        for name, (values, log_prior) in self.nodes.items():
            axis = log_weights.ndim
            if name in (fixed_nodes or {}) or len(values) == 1:
                interpolated = interpolated.take((fixed_nodes or {}).get(name, 0), axis)
                continue
            quadrature_points = np.interp(
                np.linspace(0, len(values) - 1, QUADRATURE_POINT_COUNT), np.arange(len(values)), values
            )
            interpolated = CubicSpline(values, interpolated, axis=axis)(quadrature_points)
            log_weights = np.add.outer(
                log_weights,
                CubicSpline(values, log_prior)(quadrature_points)
                + np.log(compute_trapezoid_weights(quadrature_points)),
            )
        flat = interpolated.reshape(log_weights.size, *interpolated.shape[log_weights.ndim :])
        return logsumexp(flat + (log_weights - logsumexp(log_weights)).reshape(-1, *[1] * (flat.ndim - 1)), 0)
