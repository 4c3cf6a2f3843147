"""The hierarchical likelihood of the particle mass: L(M) = ∫ dη p(η) ∏ᵢ ∫ dΣ rᵢ(Σ, M) qᵢ(Σ | M, η).

rᵢ is the likelihood ratio of lens i, and qᵢ is the prior on Σ from its host. The hyperparameters η, which all lenses
share, are the scaling with host mass and redshift, the scatter between hosts, and an offset of log10 Σ.

Each lens's integral over Σ is tabulated on a coarse grid of η. The logarithms are summed over lenses first, and η is
marginalised last, so that its uncertainty does not average out. With many lenses the sum is sharply peaked in η but
remains smooth, so it is interpolated before it is integrated.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp, ndtr

from halfmode.inference.grid_posterior import SharedSystematics, compute_trapezoid_weights
from halfmode.physics.field_halos import LINE_OF_SIGHT_KEY
from halfmode.wdm.settings import LIMIT_SETTINGS
from halfmode.wdm.surface_density import JointAnalysisSettings

LENS_BATCH_SIZE = 50


@dataclass(frozen=True)
class DensityPriors:
    """Each lens's Gaussian prior q on log10 Σ, before the shared offset.

    Attributes:
        has_image: (lenses,), true where `mean` and `std` apply. Other lenses have the population prior.
        mean: (lenses, 1/M), predicted from the galaxy's image.
        std: (lenses, 1/M), likewise, in dex.
        shifts: (lenses, scalings), in dex, from either prior's reference host to the lens's host.
    """

    has_image: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    shifts: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> DensityPriors:
        return DensityPriors(self.has_image[rows], self.mean[rows], self.std[rows], self.shifts[rows])

    def set_rows(self, rows: np.ndarray, priors: DensityPriors) -> None:
        """Overwrite `rows` in place with `priors`."""
        self.has_image[rows] = priors.has_image
        self.mean[rows] = priors.mean
        self.std[rows] = priors.std
        self.shifts[rows] = priors.shifts


def compute_hierarchical_log_likelihood(
    settings: JointAnalysisSettings,
    log_ratio: np.ndarray,
    log10_density_grid: np.ndarray,
    priors: DensityPriors,
    weight: float = 1.0,
) -> np.ndarray:
    """Compute ln L, up to a constant, on the last axis of `log_ratio` (lenses, Σ, 1/M).

    Each lens's ln likelihood is multiplied by `weight`.
    """
    log_likelihood_by_scaling = np.zeros((log_ratio.shape[2], len(settings.scalings)))
    for has_image in (True, False):
        lens_indices, summed_terms = np.flatnonzero(priors.has_image == has_image), np.zeros(())
        for start in range(0, len(lens_indices), LENS_BATCH_SIZE):
            batch = lens_indices[start : start + LENS_BATCH_SIZE]
            if has_image:
                terms = compute_galaxy_terms(settings, log_ratio[batch], log10_density_grid, priors[batch])
            else:
                terms = compute_population_terms(settings, log_ratio[batch], log10_density_grid, priors.shifts[batch])
            summed_terms = summed_terms + terms.sum(0, dtype=float)
        if len(lens_indices):
            effective_lens_count = round(weight * len(lens_indices))
            log_likelihood_by_scaling += marginalise_hyperparameters(weight * summed_terms, effective_lens_count)
    return logsumexp(log_likelihood_by_scaling, -1)


def flatten_systematic_nodes(systematics: SharedSystematics, priors: DensityPriors) -> tuple[np.ndarray, DensityPriors]:
    """Return the ln ratios as (lenses, Σ, nodes × 1/M), and `priors` tiled to match.

    `compute_hierarchical_log_likelihood` treats points on the last axis independently, so one call covers all nodes.
    """
    lens_count, node_count = len(systematics.log_ratio), int(np.prod(systematics.shape))
    density_count, mass_count = systematics.log_ratio.shape[-2:]
    log_ratio = systematics.log_ratio.reshape(lens_count, node_count, density_count, mass_count).swapaxes(1, 2)
    tiled_priors = replace(priors, mean=np.tile(priors.mean, node_count), std=np.tile(priors.std, node_count))
    return log_ratio.reshape(lens_count, density_count, node_count * mass_count), tiled_priors


def compute_galaxy_terms(
    settings: JointAnalysisSettings, log_ratio: np.ndarray, log10_density_grid: np.ndarray, priors: DensityPriors
) -> np.ndarray:
    """Compute ln ∫ dΣ r q, with q from galaxy images, as (lenses, 1/M, scalings, 1, offsets)."""
    offsets = _build_offset_nodes(settings.offset_sigma)
    mean = priors.mean[:, :, None, None] + priors.shifts[:, None, :, None] + offsets
    flat_mean = mean.reshape(*mean.shape[:2], len(settings.scalings) * len(offsets))
    log_integrals = _integrate_surface_density(log_ratio, log10_density_grid, flat_mean, priors.std[..., None])
    return log_integrals.reshape(mean.shape)[:, :, :, None]


def compute_population_terms(
    settings: JointAnalysisSettings, log_ratio: np.ndarray, log10_density_grid: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Compute ln ∫ dΣ r q, with the population prior as q, as (lenses, 1/M, scalings, scatters, offsets)."""
    mean = settings.population_mean + shifts[:, :, None, None] + _build_offset_nodes(settings.population_mean_sigma)
    mean, std = np.broadcast_arrays(mean, _build_scatter_nodes(settings)[:, None])
    flat_shape = len(mean), 1, np.prod(mean.shape[1:])
    log_integrals = _integrate_surface_density(
        log_ratio, log10_density_grid, mean.reshape(flat_shape), std.reshape(flat_shape)
    )
    return log_integrals.reshape(len(mean), log_ratio.shape[2], *mean.shape[1:])


def marginalise_hyperparameters(summed_terms: np.ndarray, lens_count: int) -> np.ndarray:
    """Marginalise the last two axes of `summed_terms` (…, scalings, scatters, offsets) over their priors.

    The peak in the offset narrows as 1/√`lens_count`, which sets the number of quadrature points.
    """
    max_offset = LIMIT_SETTINGS.max_offset_sigma
    offsets = np.linspace(-max_offset, max_offset, int(np.clip(40 * np.sqrt(lens_count), 81, 4001)))
    log_likelihood_by_scatter = _marginalise_last_axis(summed_terms, offsets, -0.5 * offsets**2)
    return _marginalise_last_axis(log_likelihood_by_scatter, np.linspace(0, 1, 13), 0.0)


def marginalise_systematics(
    systematics: SharedSystematics, log_likelihood: np.ndarray, fixed_nodes: dict[str, int] | None = None
) -> np.ndarray:
    """Reduce `log_likelihood` (nodes…, 1/M), already marginalised over η, to (1/M,).

    A systematic in `fixed_nodes` is fixed at that node index instead of marginalised.
    """
    # A line-of-sight node may need an offset beyond `max_offset_sigma`. The likelihood drops steeply there and its
    # interpolation would overshoot, so the drop is limited to the ln prior of that maximum offset.
    peak = log_likelihood.max(list(systematics.nodes).index(LINE_OF_SIGHT_KEY), keepdims=True)
    lower_bound = peak - LIMIT_SETTINGS.max_offset_sigma**2 / 2
    return systematics.marginalise(np.maximum(log_likelihood, lower_bound), fixed_nodes)


def _build_offset_nodes(sigma: float) -> np.ndarray:
    if not sigma:
        return np.zeros(1)
    max_offset = LIMIT_SETTINGS.max_offset_sigma
    return sigma * np.linspace(-max_offset, max_offset, LIMIT_SETTINGS.offset_node_count)


def _build_scatter_nodes(settings: JointAnalysisSettings) -> np.ndarray:
    low, high = settings.population_scatter
    return np.linspace(low, high, LIMIT_SETTINGS.scatter_node_count if high > low else 1)


def _compute_gaussian_weights(grid: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Compute quadrature weights (…, grid) of Gaussians. Probability outside `grid` is assigned to its end points."""
    step = grid[1] - grid[0]
    mean = mean[..., None].astype(np.float32)
    std = np.maximum(std, 0.6 * step)[..., None].astype(np.float32)
    z_scores = (grid.astype(np.float32) - mean) / std
    weights = np.exp(np.maximum(-0.5 * z_scores * z_scores, -60)) * (np.float32(step / np.sqrt(2 * np.pi)) / std)
    half_step = np.float32(step / 2) / std[..., 0]
    weights[..., 0] = ndtr(z_scores[..., 0] + half_step)
    weights[..., -1] = ndtr(half_step - z_scores[..., -1])
    return weights / weights.sum(-1, keepdims=True)


def _integrate_surface_density(
    log_ratio: np.ndarray, log10_density_grid: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """Compute ln ∫ dΣ r q as (lenses, 1/M, η nodes).

    `log_ratio` is (lenses, Σ, 1/M), and the `mean` and `std` of q broadcast to (lenses, 1/M or 1, η nodes).
    """
    peak = log_ratio.max(1, keepdims=True)
    ratio = np.exp(np.maximum(log_ratio - peak, -25), dtype=np.float32)
    weights = _compute_gaussian_weights(log10_density_grid, mean, std)
    is_mass_independent = mean.shape[1] == 1
    integrals = (weights[:, 0] @ ratio).mT if is_mass_independent else (weights @ ratio.mT[..., None])[..., 0]
    return np.log(integrals) + peak.mT


def _marginalise_last_axis(
    log_likelihood: np.ndarray, quadrature_points: np.ndarray, log_prior: np.ndarray | float
) -> np.ndarray:
    """Marginalise the last axis of `log_likelihood`, whose evenly spaced nodes span `quadrature_points`."""
    if log_likelihood.shape[-1] == 1:
        return log_likelihood[..., 0]
    nodes = np.linspace(quadrature_points[0], quadrature_points[-1], log_likelihood.shape[-1])
    interpolated = log_likelihood @ CubicSpline(nodes, np.eye(len(nodes)))(quadrature_points).T
    log_weights = np.log(compute_trapezoid_weights(quadrature_points)) + log_prior
    return logsumexp(interpolated + log_weights - logsumexp(log_weights), -1)
