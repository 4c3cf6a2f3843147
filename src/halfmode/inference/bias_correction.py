"""Correct the bias of a neural likelihood ratio, which would accumulate over many observations.

The score is the derivative of log r with respect to θ. For an exact likelihood its mean at the true θ is zero, for any
value of the nuisance parameters. For a network this holds at best on average over the training galaxies: each source
galaxy has a non-zero mean score, which biases the result for any other population. The correction adds a term to log r
that is affine in the network's features and a spline in θ.

The term is fitted to groups of n simulations with the same galaxy and nearly the same θ. It minimises n times the
group's squared mean score, plus the variance of the change in score. This is score matching (Hyvärinen 2005) of each
group's joint likelihood. Like nuisance hardening (Alsing & Wandelt 2019, arXiv:1903.01473), it loses a little precision
and removes most of the bias. The ridge penalty is cross-validated over galaxies.

The variance of the score must also equal the mean negative curvature of log r, which sets an inverse temperature.
`estimate_effective_calibration_size` measures the bias that remains after the correction.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from statistics import fmean

import numpy as np
from scipy.interpolate import BSpline

from halfmode.inference.coverage import iterate_terciles
from halfmode.inference.grid_posterior import build_grid_points

GROUP_SIZE = 64
FOLD_COUNT = 5
# In units of the variance of the change in score. The first (infinite) penalty gives no correction, and wins ties.
RIDGE_PENALTIES = np.append(np.inf, np.geomspace(1000, 0.1, 13))
# The intercept depends on θ alone, so it costs no precision. With this scale, its penalty per group equals
# a feature's penalty per image.
INTERCEPT_SCALE = GROUP_SIZE**0.5
# Knot intervals along each axis, by the number of parameters.
SPLINE_INTERVAL_COUNTS = {1: 9, 2: 3}
# Limits on run time and memory.
MAX_COEFFICIENTS, MAX_COVARIANCE_ROWS = 1500, 50_000


@dataclass(frozen=True)
class ScoreSamples:
    """A network's outputs for simulations.

    `scores` and `curvatures` are the first and second derivatives of log r at `true_parameters`; all three are
    (simulations, parameters). `features` is (simulations, features). `galaxy_ids` is negative for a galaxy that is not
    known to appear in other simulations.
    """

    true_parameters: np.ndarray
    scores: np.ndarray
    curvatures: np.ndarray
    features: np.ndarray
    galaxy_ids: np.ndarray


@dataclass(frozen=True)
class BiasCorrection:
    """Replaces log r on the flattened grid by `inverse_temperature` × (log r + [features, 1] @ `linear_term`).

    `held_out_scores` are the corrected scores of the held-out simulations, each from the cross-validation fold that
    excluded its galaxy.
    """

    linear_term: np.ndarray
    inverse_temperature: float
    ridge_penalty: float
    held_out_scores: np.ndarray


def fit_bias_correction(
    axes: Mapping[str, np.ndarray], held_out: ScoreSamples, grouped_simulations: ScoreSamples | None = None
) -> BiasCorrection:
    """Fit the correction on the parameter grid `axes`, with a cross-validated ridge penalty.

    `held_out` is split into groups here. `grouped_simulations` must already consist of consecutive groups of
    `GROUP_SIZE` rows with the same galaxy and θ.
    """
    groups = [(held_out, rows) for rows in _split_into_groups(axes, held_out)]
    if grouped_simulations is not None:
        row_count = len(grouped_simulations.true_parameters) // GROUP_SIZE * GROUP_SIZE
        group_rows = np.arange(row_count).reshape(-1, GROUP_SIZE)
        groups += [(grouped_simulations, rows) for rows in group_rows]
    basis = _CorrectionBasis(axes, held_out, len(groups))
    statistics = _GroupStatistics.from_groups(basis, groups)
    folds = _assign_folds([samples.galaxy_ids[rows] for samples, rows in groups])
    fold_solutions = [statistics.select_groups(folds != fold).solve(RIDGE_PENALTIES) for fold in range(folds.max() + 1)]
    losses = np.sum(
        [
            statistics.select_groups(folds == fold).compute_loss(solutions)
            for fold, solutions in enumerate(fold_solutions)
        ],
        0,
    )
    best_index = int(losses.argmin())

    scores, curvatures = held_out.scores.astype(float), held_out.curvatures.astype(float)
    for fold, solutions in enumerate(fold_solutions):
        held_out_rows = [
            rows
            for (samples, rows), group_fold in zip(groups, folds, strict=True)
            if group_fold == fold and samples is held_out
        ]
        if held_out_rows:
            rows = np.concatenate(held_out_rows)
            scores[rows] += basis.compute_derivative_change(solutions[:, best_index], held_out, rows, order=1)
            curvatures[rows] += basis.compute_derivative_change(solutions[:, best_index], held_out, rows, order=2)
    weights = basis.compute_weights(held_out.true_parameters)
    curvature, variance = -np.sum(weights * curvatures), np.sum(weights * scores**2)
    inverse_temperature = float(np.clip(curvature / (variance + 1e-30), 0, 1))
    linear_term = basis.evaluate_on_grid(statistics.solve(RIDGE_PENALTIES[[best_index]])[:, 0])
    return BiasCorrection(
        linear_term, inverse_temperature, float(RIDGE_PENALTIES[best_index]), inverse_temperature * scores
    )


def _split_into_groups(axes: Mapping[str, np.ndarray], samples: ScoreSamples) -> Iterator[np.ndarray]:
    """Yield the row indices of groups of at most `GROUP_SIZE` simulations with the same galaxy and similar θ.

    Galaxies with fewer than `GROUP_SIZE` images are pooled. Larger sets are bisected along their widest θ axis.
    """
    _, galaxy_indices, image_counts = np.unique(samples.galaxy_ids, return_inverse=True, return_counts=True)
    galaxy_labels = np.where(
        (image_counts[galaxy_indices] >= GROUP_SIZE) & (samples.galaxy_ids >= 0), galaxy_indices, -1
    )
    grid_indices = np.stack(
        [np.searchsorted(grid, samples.true_parameters[:, axis]) for axis, grid in enumerate(axes.values())], 1
    )
    stack = [np.flatnonzero(galaxy_labels == label) for label in np.unique(galaxy_labels)]
    while stack:
        rows = stack.pop()
        if len(rows) <= GROUP_SIZE:
            yield rows
        else:
            split_coordinates = grid_indices[rows, np.ptp(grid_indices[rows], axis=0).argmax()]
            stack += np.array_split(rows[np.argsort(split_coordinates, kind="stable")], 2)


def _assign_folds(galaxy_ids_by_group: list[np.ndarray]) -> np.ndarray:
    """Assign each group a cross-validation fold. All groups of one real galaxy get the same fold."""
    labels = [ids[0] if ids.min() == ids.max() >= 0 else -1 - index for index, ids in enumerate(galaxy_ids_by_group)]
    return np.unique(labels, return_inverse=True)[1] % FOLD_COUNT


def _evaluate_spline_basis(
    axes: Mapping[str, np.ndarray], points: np.ndarray, derivative_axis: int | None = None, order: int = 0
) -> np.ndarray:
    """Evaluate tensor-product cubic B-splines, or their `order`-th derivatives: (points, splines)."""
    interval_count, factors = SPLINE_INTERVAL_COUNTS[len(axes)], []
    for axis, grid in enumerate(axes.values()):
        knots = np.pad(np.quantile(grid, np.linspace(0, 1, interval_count + 1)), 3, mode="edge")
        splines = BSpline(knots, np.eye(interval_count + 3), 3)
        factors.append(splines(points[:, axis], order if axis == derivative_axis else 0))
    return reduce(lambda first, second: (first[:, :, None] * second[:, None]).reshape(len(points), -1), factors)


def _compute_whitening_matrix(covariance: np.ndarray, max_components: int) -> np.ndarray:
    """Compute the PCA whitening matrix of up to `max_components` leading components with non-zero variance."""
    variances, eigenvectors = np.linalg.eigh(covariance)
    selected = np.flatnonzero(variances > 1e-7 * variances.max())[::-1][:max_components]
    return eigenvectors[:, selected] / np.sqrt(variances[selected])


class _CorrectionBasis:
    """The whitened features and splines whose products form the correction term.

    After whitening, a coefficient of 1 changes the scores by about their standard deviation.
    """

    def __init__(self, axes: Mapping[str, np.ndarray], held_out: ScoreSamples, group_count: int) -> None:
        self.axes = axes
        spline_values = _evaluate_spline_basis(axes, held_out.true_parameters)
        squared_scores = held_out.scores.astype(float) ** 2
        # A pseudo-count of 1 at the global mean regularises splines whose support contains no simulation.
        weighted_sums = spline_values.T @ squared_scores + squared_scores.mean(0)
        self.mean_squared_scores = weighted_sums / (spline_values.sum(0)[:, None] + 1) + 1e-12
        scales = np.sqrt(self.compute_weights(held_out.true_parameters) / len(spline_values))
        spline_derivatives = np.concatenate(
            [
                _evaluate_spline_basis(axes, held_out.true_parameters, axis, 1) * scales[:, [axis]]
                for axis in range(len(axes))
            ]
        )
        self.spline_whitening = _compute_whitening_matrix(
            spline_derivatives.T @ spline_derivatives, spline_values.shape[1]
        )
        component_count = min(group_count, MAX_COEFFICIENTS) // spline_values.shape[1]
        self.feature_mean = held_out.features.mean(0, dtype=float)
        self.feature_whitening = _compute_whitening_matrix(
            np.atleast_2d(np.cov(held_out.features[:MAX_COVARIANCE_ROWS].T)), component_count
        )

    def compute_weights(self, true_parameters: np.ndarray) -> np.ndarray:
        """Compute the inverse of the local mean squared score: (simulations, parameters)."""
        return 1 / (_evaluate_spline_basis(self.axes, true_parameters) @ self.mean_squared_scores)

    def build_regressors(self, features: np.ndarray) -> np.ndarray:
        """Whiten `features` (simulations, features), and append the intercept as a last column."""
        return np.column_stack(
            [(features - self.feature_mean) @ self.feature_whitening, np.full(len(features), INTERCEPT_SCALE)]
        )

    def evaluate_derivatives(self, true_parameters: np.ndarray, order: int = 1) -> np.ndarray:
        """Evaluate the `order`-th derivatives of the whitened splines: (parameters, simulations, splines)."""
        derivatives = [
            _evaluate_spline_basis(self.axes, true_parameters, axis, order) for axis in range(len(self.axes))
        ]
        return np.stack(derivatives) @ self.spline_whitening

    def _to_matrix(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients.reshape(-1, self.spline_whitening.shape[1])

    def compute_derivative_change(
        self, coefficients: np.ndarray, samples: ScoreSamples, rows: np.ndarray, order: int
    ) -> np.ndarray:
        """Compute the change in score (`order` 1) or curvature (`order` 2) of `rows`: (rows, parameters)."""
        spline_coefficients = self.build_regressors(samples.features[rows]) @ self._to_matrix(coefficients)
        return (self.evaluate_derivatives(samples.true_parameters[rows], order) * spline_coefficients).sum(-1).T

    def evaluate_on_grid(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert `coefficients` to `BiasCorrection.linear_term`: (features + 1, grid points)."""
        splines = _evaluate_spline_basis(self.axes, build_grid_points(self.axes)) @ self.spline_whitening
        curves = self._to_matrix(coefficients) @ splines.T
        feature_weights = self.feature_whitening @ curves[:-1]
        return np.vstack([feature_weights, INTERCEPT_SCALE * curves[-1] - self.feature_mean @ feature_weights])


@dataclass(frozen=True)
class _GroupStatistics:
    """Sufficient statistics of the loss: |`scores` + `jacobians` β|² − 2 `within_covariances` β for each group.

    β are the correction's coefficients. The shapes are (groups, parameters), (groups, parameters, coefficients) and
    (groups, coefficients). The second term removes the covariance of a feature with the score of the same image, which
    is signal, not bias.
    """

    scores: np.ndarray
    jacobians: np.ndarray
    within_covariances: np.ndarray

    @classmethod
    def from_groups(cls, basis: _CorrectionBasis, groups: list[tuple[ScoreSamples, np.ndarray]]) -> _GroupStatistics:
        statistics = []
        for samples, rows in groups:
            true_parameters, regressors = samples.true_parameters[rows], basis.build_regressors(samples.features[rows])
            scales = np.sqrt(basis.compute_weights(true_parameters).T / len(rows))
            scores = samples.scores[rows].T * scales
            spline_derivatives = basis.evaluate_derivatives(true_parameters) * scales[..., None]
            centred_scores = (scores - scores.mean(1, keepdims=True)) * len(rows) / max(len(rows) - 1, 1)
            within_covariance = regressors.T @ (spline_derivatives * centred_scores[..., None]).sum(0)
            statistics.append(
                (
                    scores.sum(1),
                    (regressors.T @ spline_derivatives).reshape(len(spline_derivatives), -1),
                    within_covariance.ravel(),
                )
            )
        return cls(*map(np.array, zip(*statistics, strict=True)))

    def select_groups(self, rows: np.ndarray) -> _GroupStatistics:
        return _GroupStatistics(self.scores[rows], self.jacobians[rows], self.within_covariances[rows])

    def solve(self, penalties: np.ndarray) -> np.ndarray:
        """Solve the ridge regression for each of `penalties`: (coefficients, penalties)."""
        jacobians = self.jacobians.reshape(-1, self.jacobians.shape[-1])
        eigenvalues, eigenvectors = np.linalg.eigh(jacobians.T @ jacobians)
        right_hand_side = eigenvectors.T @ (self.within_covariances.sum(0) - self.scores.ravel() @ jacobians)
        return eigenvectors @ (right_hand_side[:, None] / (eigenvalues[:, None] + max(len(self.scores), 1) * penalties))

    def compute_loss(self, solutions: np.ndarray) -> np.ndarray:
        """Compute the unpenalised loss of each column of `solutions` (coefficients, penalties)."""
        corrected_scores = self.scores[..., None] + self.jacobians @ solutions
        return (corrected_scores**2).sum((0, 1)) - 2 * self.within_covariances.sum(0) @ solutions


def estimate_effective_calibration_size(
    true_parameters: np.ndarray, scores: np.ndarray, galaxy_ids: np.ndarray, brightness: np.ndarray
) -> float:
    """Estimate the number of observations whose standard error equals the ratio's residual bias.

    `true_parameters` and `scores` are those of held-out simulations, both (simulations, parameters). `galaxy_ids` is
    negative for a synthetic galaxy. A user's sample comes from a different population, so the squared bias is averaged
    over three populations: synthetic galaxies, and the bright and faint halves of the real galaxies. The result is used
    as `SharedSystematics.effective_calibration_size`.
    """
    real_ids = np.unique(galaxy_ids[galaxy_ids >= 0])
    # Rank by each galaxy's median `brightness`: a cut on the brightness of single images would select on θ.
    ids_by_brightness = real_ids[np.argsort([np.median(brightness[galaxy_ids == galaxy]) for galaxy in real_ids])]
    is_synthetic = galaxy_ids < 0
    is_faint, is_bright = (np.isin(galaxy_ids, half) for half in np.array_split(ids_by_brightness, 2))
    populations = [rows for rows in (is_synthetic, is_faint, is_bright) if rows.any()]
    cluster_ids = np.where(is_synthetic, -1 - np.arange(len(galaxy_ids)), galaxy_ids)
    return 1 / fmean(
        _estimate_squared_bias(true_parameters[rows], scores[rows], cluster_ids[rows]) for rows in populations
    )


def _estimate_squared_bias(true_parameters: np.ndarray, scores: np.ndarray, cluster_ids: np.ndarray) -> float:
    """Estimate the squared mean score over the mean squared score, averaged over the terciles of each parameter.

    The result is at least the estimate's sampling variance: the larger of the cluster-robust variance (rows with the
    same `cluster_ids` are correlated) and 1 / row count.
    """
    estimates = []
    for rows in filter(np.any, iterate_terciles(true_parameters)):
        cluster_indices = np.unique(cluster_ids[rows], return_inverse=True)[1]
        for parameter_scores in scores[rows].T:
            normalised = parameter_scores / (np.sqrt(np.mean(parameter_scores**2)) + 1e-30)
            variance = (
                np.sum(np.bincount(cluster_indices, normalised - normalised.mean()) ** 2) / len(parameter_scores) ** 2
            )
            estimates.append((normalised.mean() ** 2, variance, 1 / len(parameter_scores)))
    return float(np.mean(estimates, 0).max())
