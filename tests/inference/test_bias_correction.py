"""Test the bias correction on synthetic scores with unit variance, so that a mean score of 1 is a bias of 1σ."""

import numpy as np
import pytest
from scipy.special import ndtri

from halfmode.inference.bias_correction import (
    GROUP_SIZE,
    ScoreSamples,
    estimate_effective_calibration_size,
    fit_bias_correction,
)
from halfmode.inference.coverage import SimulationPool, compute_set_metrics
from halfmode.inference.grid_posterior import GridPosterior, interpolate_rows

GRID = np.linspace(1, 3, 41)
AXES = {"x": GRID}


def simulate_scores(rng, galaxy_count, images_per_galaxy, bias_scale, is_grouped=False):
    """Simulate scores whose per-galaxy bias has a standard deviation of `bias_scale`.

    The first feature is a noisy measurement of that bias. The second is the score's noise, which is signal.
    """
    galaxy_biases = np.repeat(rng.normal(size=galaxy_count), images_per_galaxy)
    true_parameters = (
        np.repeat(rng.uniform(1, 3, galaxy_count), images_per_galaxy)
        if is_grouped
        else rng.uniform(1, 3, len(galaxy_biases))
    )
    noise, feature_noise = rng.normal(size=(2, len(galaxy_biases)))
    features, scores = (
        np.stack([5 + galaxy_biases + feature_noise, noise], 1),
        (bias_scale * galaxy_biases + noise)[:, None],
    )
    return ScoreSamples(
        true_parameters[:, None],
        scores,
        -np.ones_like(scores),
        features,
        np.repeat(np.arange(galaxy_count), images_per_galaxy),
    )


def compute_score_change(correction, test_samples):
    return interpolate_rows(
        AXES,
        test_samples.features @ correction.linear_term[:-1] + correction.linear_term[-1],
        test_samples.true_parameters,
        0,
    )


@pytest.mark.parametrize("uses_held_out_only", [False, True])
def test_correction_removes_bias_of_new_galaxies_and_preserves_signal(uses_held_out_only):
    rng = np.random.default_rng(0)
    grouped_simulations = None if uses_held_out_only else simulate_scores(rng, 300, GROUP_SIZE, 0.3, is_grouped=True)
    correction = fit_bias_correction(
        AXES, simulate_scores(rng, 30 if uses_held_out_only else 5, 500, 0.3), grouped_simulations
    )
    test_samples = simulate_scores(rng, 50, 400, 0.3)
    change = compute_score_change(correction, test_samples)
    bias_before, bias_after = (
        scores.reshape(50, -1).mean(1).std() for scores in (test_samples.scores, test_samples.scores[:, 0] + change)
    )
    assert bias_after < 0.35 * bias_before
    assert abs(np.polyfit(test_samples.features[:, 1], change, 1)[0]) < 0.1


def test_cross_validation_does_not_modify_unbiased_ratio():
    rng = np.random.default_rng(0)
    correction = fit_bias_correction(
        AXES, simulate_scores(rng, 30, 200, 0), simulate_scores(rng, 100, GROUP_SIZE, 0, is_grouped=True)
    )
    assert compute_score_change(correction, simulate_scores(rng, 50, 40, 0)).std() < 0.03
    assert correction.inverse_temperature > 0.95


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_common_bias_and_overconfidence_are_corrected_for_either_parameter_order(order):
    rng, axes = np.random.default_rng(0), {"x": GRID[::2], "y": GRID[::2]}
    true_parameters = rng.uniform(1, 3, (8000, 2))
    scores = rng.normal(0, 1.2, true_parameters.shape) + [0.4, 0] * (true_parameters - 1)
    curvatures = np.broadcast_to([0.4 - 1, -1], true_parameters.shape)
    columns = (array[:, order] for array in (true_parameters, scores, curvatures))
    correction = fit_bias_correction(axes, ScoreSamples(*columns, rng.normal(size=(8000, 2)), np.full(8000, -1)))
    residual = correction.linear_term[-1].reshape(21, 21).transpose(order) + 0.2 * (GRID[::2, None] - 1) ** 2
    assert residual.std() < 0.04
    assert correction.inverse_temperature == pytest.approx(1 / 1.2**2, rel=0.1)


def test_effective_calibration_size_restores_coverage_of_large_sets():
    """Faint and bright galaxies have biases of ±0.1σ, which is the standard error of 100 observations."""
    rng = np.random.default_rng(0)
    samples = simulate_scores(rng, 40, 500, 0)
    scores = samples.scores + np.where(samples.galaxy_ids < 20, 0.1, -0.1)[:, None]
    calibration_size = estimate_effective_calibration_size(
        samples.true_parameters, scores, samples.galaxy_ids, brightness=samples.galaxy_ids
    )
    assert calibration_size == pytest.approx(100, rel=0.25)
    assert (
        estimate_effective_calibration_size(
            samples.true_parameters, samples.scores, samples.galaxy_ids, samples.galaxy_ids
        )
        > 1000
    )

    def compute_coverage(effective_size):
        biases = 0.1 * ndtri(np.linspace(0.025, 0.975, 20))
        ratios = (-0.5 * (GRID - 2 - bias - rng.normal(size=(1000, 1))) ** 2 for bias in biases)
        pools = [SimulationPool({"x": 2.0}, ratio, np.arange(1000), effective_size) for ratio in ratios]
        return (
            compute_set_metrics(GridPosterior(AXES, 0 * GRID), pools, [500], rng, replicate_count=1)
            .get_metrics(None, 0, 0)["coverage68"]
            .value
        )

    assert compute_coverage(np.inf) < 0.5 < 0.58 < compute_coverage(calibration_size) < 0.82
