"""The likelihood emulator, on a Gaussian model with an analytic likelihood."""

import numpy as np
from scipy.special import softmax

from halfmode.lensing.population.likelihood import build_emulator_bases, fit_exponential_tilt

POPULATION_SCATTER, NOISE_STD = 0.4, 0.6


def compute_mean_log_powers(points):
    """Compute two ln powers from three parameters, two of which act through their product."""
    nuisance, abundance, fraction = np.moveaxis(points, -1, 0)
    return np.stack([2 * abundance + 0.5 * nuisance, 0.5 * (abundance + 1) * (fraction + 1) - 0.3 * nuisance], -1)


def test_emulator_matches_analytic_likelihood():
    rng = np.random.default_rng(0)
    sample_points, query_points = rng.uniform(-1, 1, (20_000, 3)), rng.uniform(-0.8, 0.8, (200, 3))
    log_powers = compute_mean_log_powers(sample_points) + POPULATION_SCATTER * rng.normal(size=(len(sample_points), 2))
    observed_log_powers = np.array([[0.0, 0.5], [1.0, 1.0], [-0.8, 0.0]])[:, None]
    basis, query_basis = build_emulator_bases(sample_points, log_powers, query_points)
    weights = softmax(-((observed_log_powers - log_powers) ** 2).sum(-1) / (2 * NOISE_STD**2), 1)
    exact = -((observed_log_powers - compute_mean_log_powers(query_points)) ** 2).sum(-1) / (
        2 * (NOISE_STD**2 + POPULATION_SCATTER**2)
    )
    errors = fit_exponential_tilt(basis, weights) @ query_basis.T - exact
    assert (errors.std(1) < 0.05 * exact.std(1)).all()


def test_emulator_is_flat_when_powers_ignore_parameters():
    sample_points = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    basis, query_basis = build_emulator_bases(sample_points, np.zeros((1000, 4)), sample_points[:20])
    assert np.ptp(fit_exponential_tilt(basis, np.full((1, 1000), 1e-3)) @ query_basis.T) < 1e-6
