"""One lens's likelihood for the parameters of a halo population, from the band powers of its residual eigenmodes.

Each simulated population adds a known power to each band. The fitted source absorbs some of that signal, so a
calibration predicts the power that remains in the residual. The observed powers then give each population an importance
weight, and an emulator fits a smooth function of the parameters to those weights.

Parameters that give the same powers have nearly the same likelihood. So the emulator is a function of two principal
components of the expected ln powers, roughly their level and their slope across the bands. A polynomial in the
parameters themselves would have the same error in every lens, and that error would accumulate.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.polynomial.legendre import legvander2d
from scipy.special import logsumexp, softmax

from halfmode.lensing.population.calibration import (
    ExpectedPowers,
    compute_band_power_log_density,
    load_default_calibration,
)
from halfmode.lensing.population.eigenmodes import ResidualEigenmodes
from halfmode.lensing.population.settings import POPULATION_SETTINGS
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import Prior, compute_midpoint
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.physics.field_halos import LINE_OF_SIGHT_KEY, LINE_OF_SIGHT_NODES
from halfmode.runtime.errors import InputError

EXCESS_POWER_KEY = "excess"
# The node of the excess power at which it is 0.
ZERO_EXCESS_INDEX = 1
_MAX_NEWTON_ITERATIONS = 30


def _build_excess_nodes() -> np.ndarray:
    """Build (2, nodes): the values of the excess power, and the ln of its unnormalised prior."""
    values = np.array(POPULATION_SETTINGS.excess_nodes)
    scales = np.where(values < 0, *POPULATION_SETTINGS.excess_prior_scales)
    return np.stack([values, -POPULATION_SETTINGS.excess_prior_exponent * np.log1p((values / scales) ** 2)])


EXCESS_NODES = _build_excess_nodes()


def get_population_priors(config: LensConfig) -> dict[str, Prior]:
    """Return the priors of the inferred parameters. Raises `InputError` if band powers cannot constrain them."""
    if config.subhalos.placement != "field":
        raise InputError(
            f"subhalos.placement is '{config.subhalos.placement}', which needs a trained model; "
            "set it to 'field', or see `halfmode lens train`"
        )
    if config.wdm.particle_kev is not None and "wdm.inverse_kev" in config.infer:
        raise InputError(
            f"infer lists wdm.inverse_kev, but wdm.particle_kev = {config.wdm.particle_kev} overrides it; remove one"
        )
    priors, scalars = {}, config.scalars()
    for name in config.infer:
        if not name.startswith(("gamma", "subhalos.", "line_of_sight.", "wdm.")):
            raise InputError(
                f"infer lists {name}, which is not a parameter of the halo population; "
                "`lens fit` measures the lens and the source"
            )
        if not isinstance(prior := scalars[name], Prior):
            raise InputError(f"{name} is to be inferred, so it needs a prior and not the fixed value {prior}")
        priors[name] = prior
    return priors


def _get_grid_point_count(parameter_count: int) -> int:
    return POPULATION_SETTINGS.grid_point_counts[parameter_count - 1]


def build_grid_axes(config: LensConfig) -> dict[str, np.ndarray]:
    """Build the grid of each inferred parameter, by config key."""
    priors = get_population_priors(config)
    return {name: prior.build_grid(_get_grid_point_count(len(priors))) for name, prior in priors.items()}


def build_systematic_nodes(config: LensConfig) -> dict[str, np.ndarray]:
    """Build `SharedSystematics.nodes`. The line-of-sight abundance has a single node if it is absent or inferred."""
    is_marginalised = config.line_of_sight is not None and "line_of_sight.amplitude" not in config.infer
    return {
        EXCESS_POWER_KEY: EXCESS_NODES,
        LINE_OF_SIGHT_KEY: LINE_OF_SIGHT_NODES if is_marginalised else np.zeros((2, 1)),
    }


def compute_effective_calibration_size() -> float:
    """Compute the lens count whose statistical error equals the combined error of the calibration and the emulator."""
    emulator_size = POPULATION_SETTINGS.emulator_effective_lens_count
    return 1 / (1 / emulator_size + 1 / load_default_calibration().effective_lens_count)


def compute_log_ratio_shape(config: LensConfig) -> tuple[int, ...]:
    """Compute the shape of one lens's `LogRatios.on_grid`."""
    node_counts = (len(nodes[0]) for nodes in build_systematic_nodes(config).values())
    return (*node_counts, *map(len, build_grid_axes(config).values()))


class LogRatios(NamedTuple):
    """One lens's ln likelihoods, relative to their mean over the simulated populations at zero excess power.

    Attributes:
        on_grid: (excess nodes, line-of-sight nodes, grid…).
        halo_free: (excess nodes,), for a lens with no halos.
        is_unexplained: Whether a failed fit explains the band powers better than the populations do, at every excess.
    """

    on_grid: np.ndarray
    halo_free: np.ndarray
    is_unexplained: bool


@dataclass(frozen=True, eq=False)
class BandPowerLikelihood:
    """The simulated populations and the emulator basis of one lens.

    Attributes:
        expected_powers: (populations, bands), the residual powers that each population predicts.
        halo_free_powers: (1, bands), the same with no halos.
        basis: (populations, terms), the emulator's basis functions at each population's parameters.
        grid_basis: (line-of-sight nodes, grid…, terms), the same on the output grid.
    """

    expected_powers: ExpectedPowers
    halo_free_powers: ExpectedPowers
    basis: np.ndarray
    grid_basis: np.ndarray

    @classmethod
    def from_eigenmodes(
        cls, modes: ResidualEigenmodes, config: LensConfig, redshifts: Mapping[str, float], seed: int
    ) -> Self:
        """Simulate the populations of a lens whose `redshifts` has the keys `z_lens` and `z_source`."""
        priors = get_population_priors(config)
        line_of_sight_nodes = build_systematic_nodes(config)[LINE_OF_SIGHT_KEY][0]
        varies_line_of_sight = len(line_of_sight_nodes) > 1
        population_count, rng = POPULATION_SETTINGS.population_count, np.random.default_rng(seed)
        # A Latin hypercube on [-1, 1], with a row for each parameter and a last row for log2 of the line-of-sight
        # factor. It is uniform over the grid, whatever the prior, so the edges are sampled as densely as the centre.
        design = rng.permuted(np.tile(np.linspace(-1, 1, population_count), (len(priors) + 1, 1)), axis=1)
        parameters: dict[str, Any] = {
            name: prior.from_normalised(row) for (name, prior), row in zip(priors.items(), design, strict=False)
        }
        if varies_line_of_sight and config.line_of_sight is not None:
            parameters["line_of_sight.amplitude"] = compute_midpoint(config.line_of_sight.amplitude) * 2 ** design[-1]
        samples = ParameterSamples(config, seed, np.arange(population_count), {**redshifts, **parameters})
        signals = modes.simulate_signals(config, samples)
        expected_powers = modes.predict_band_powers(signals)
        halo_free_powers = modes.predict_band_powers(0 * signals[:1])
        grid_axis = np.linspace(-1, 1, _get_grid_point_count(len(priors)))
        grid_points = np.stack(np.meshgrid(line_of_sight_nodes, *[grid_axis] * len(priors), indexing="ij"), -1)
        sample_points = np.stack([design[-1] * varies_line_of_sight, *design[:-1]], -1)
        basis, grid_basis = build_emulator_bases(sample_points, np.log(expected_powers.power), grid_points)
        return cls(expected_powers, halo_free_powers, basis, grid_basis)

    def compute_log_ratios(self, residual_band_powers: np.ndarray) -> LogRatios:
        """Compute the likelihood of the observed `residual_band_powers` (bands,)."""
        settings = POPULATION_SETTINGS
        typical_powers = np.exp(np.log(self.expected_powers.power).mean(0))
        # The powers of a failed fit have a fractional scatter of 1, whatever the population.
        failed_fit_log_likelihood = np.log(settings.failed_fit_fraction) + compute_band_power_log_density(
            residual_band_powers, ExpectedPowers(typical_powers, np.ones_like(typical_powers)), 1.0
        )
        halo_like_power = settings.excess_halo_fraction * np.maximum(typical_powers - 1, 0)
        excess_powers = EXCESS_NODES[0, :, None, None] * (np.array(settings.excess_band_profile) + halo_like_power)

        def compute_log_likelihoods(expected: ExpectedPowers) -> np.ndarray:
            """Return (excess nodes, rows of `expected`). A negative excess removes at most half of the power."""
            with_excess = expected._replace(power=np.maximum(expected.power + excess_powers, 0.5 * expected.power))
            log_density = load_default_calibration().compute_log_density(residual_band_powers, with_excess)
            return np.logaddexp(log_density, failed_fit_log_likelihood)

        log_weights = compute_log_likelihoods(self.expected_powers)
        halo_free_log_likelihoods = compute_log_likelihoods(self.halo_free_powers)[:, 0]
        coefficients = fit_exponential_tilt(self.basis, softmax(log_weights, 1))
        log_normalisations = logsumexp(log_weights, 1) - logsumexp(coefficients @ self.basis.T, 1)
        grid_log_likelihoods = np.moveaxis(self.grid_basis @ coefficients.T + log_normalisations, -1, 0)
        log_marginals = logsumexp(log_weights, 1) - np.log(settings.population_count)
        return LogRatios(
            on_grid=(grid_log_likelihoods - log_marginals[ZERO_EXCESS_INDEX]).astype(np.float32),
            halo_free=halo_free_log_likelihoods - log_marginals[ZERO_EXCESS_INDEX],
            is_unexplained=bool(log_marginals.max() < failed_fit_log_likelihood + np.log(2)),
        )


def build_emulator_bases(
    sample_points: np.ndarray, log_powers: np.ndarray, query_points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate the emulator's basis functions at `sample_points` and at `query_points`, each as (…, terms).

    Both inputs are (…, parameters), normalised to [-1, 1]. `log_powers` (samples, bands) are the samples' ln powers.
    """
    monomials = _compute_monomials(sample_points)
    trend_coefficients = np.linalg.lstsq(monomials, log_powers)[0]
    trend = monomials @ trend_coefficients
    principal_axes = np.linalg.svd(trend - trend.mean(0), full_matrices=False).Vh[:2].T
    sample_components = trend @ principal_axes
    query_components = _compute_monomials(query_points) @ trend_coefficients @ principal_axes
    midpoint = (sample_components.max(0) + sample_components.min(0)) / 2
    half_range = np.ptp(sample_components, axis=0) / 2 + 1e-9
    return (
        _compute_legendre_terms((sample_components - midpoint) / half_range),
        _compute_legendre_terms((query_components - midpoint) / half_range),
    )


def _compute_monomials(points: np.ndarray) -> np.ndarray:
    """Compute all monomials of `points` (…, parameters) up to the total degree `trend_degree`."""
    factors = [np.ones(points.shape[:-1]), *np.moveaxis(points, -1, 0)]
    combinations = combinations_with_replacement(factors, POPULATION_SETTINGS.trend_degree)
    return np.stack([np.prod(combination, 0) for combination in combinations], -1)


def _compute_legendre_terms(points: np.ndarray) -> np.ndarray:
    """Compute the Legendre basis at `points` (…, 2), without the constant, which `fit_exponential_tilt` cannot fit."""
    max_degree = POPULATION_SETTINGS.basis_degree
    x, y = np.moveaxis(np.clip(points, -1, 1), -1, 0)
    total_degrees = np.indices((max_degree + 1, max_degree + 1)).sum(0).ravel()
    return legvander2d(x, y, (max_degree, max_degree))[..., (total_degrees > 0) & (total_degrees <= max_degree)]


def fit_exponential_tilt(basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit β (rows, terms) by moment matching, with Newton's method and a ridge penalty.

    Samples weighted by exp(`basis` · β) have the same mean of `basis` (samples, terms) as under each row of the
    normalised `weights` (rows, samples).
    """
    target_moments = weights @ basis
    # A Gaussian prior of standard deviation 3 on β, divided by the effective sample size of `weights`.
    ridge = (weights**2).sum(1, keepdims=True) / 9
    coefficients = np.zeros_like(target_moments)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        tilted_weights = softmax(coefficients @ basis.T, 1)
        moments = tilted_weights @ basis
        covariance = (basis.T * tilted_weights[:, None]) @ basis - moments[:, :, None] * moments[:, None]
        hessian = covariance + ridge[..., None] * np.eye(basis.shape[1])
        step = np.linalg.solve(hessian, (target_moments - moments - ridge * coefficients)[..., None])[..., 0]
        # The step is damped so that no ln weight changes by more than 3.
        max_log_weight_change = abs(step @ basis.T).max(1, keepdims=True)
        coefficients += step / np.maximum(max_log_weight_change / 3, 1)
        if abs(step).max() < 0.01:
            break
    return coefficients
