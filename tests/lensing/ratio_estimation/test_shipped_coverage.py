"""Coverage of the shipped slope models' intervals on a few hundred lenses. `lens check` uses larger samples."""

import numpy as np
import pytest

from halfmode import lensing
from halfmode.inference.grid_posterior import ONE_SIGMA, GridPosterior, compute_cdf, interpolate_rows
from halfmode.lensing.ratio_estimation.validation import build_evaluation_config, evaluate_simulations

LENS_COUNT = 375


@pytest.mark.parametrize("name", ["zhang2022", "zhang2022-toy", "zhang2022-high-mass", "slacs"])
def test_credible_intervals_have_nominal_coverage(name):
    model = lensing.load_model(name)
    evaluation = evaluate_simulations(
        model, lensing.Simulator(build_evaluation_config(model.config), seed=8), range(LENS_COUNT), {}, 1
    )
    true_parameters = evaluation.parameters["gamma"][:, None]
    cdf = compute_cdf(model.axes["gamma"], GridPosterior(model.axes, evaluation.log_ratio).density)
    credible_levels = abs(2 * interpolate_rows(model.axes, cdf, true_parameters) - 1)
    # A product of many lenses is unbiased if the mean score, d ln r / dγ at the true value, is zero.
    scores = interpolate_rows(model.axes, evaluation.log_ratio, true_parameters, 0)
    assert np.mean(credible_levels < ONE_SIGMA) == pytest.approx(0.68, abs=0.09)
    assert np.mean(credible_levels < 0.95) > 0.91
    assert abs(scores.mean()) < 3 * scores.std() / np.sqrt(LENS_COUNT)
    assert evaluation.flagged.mean() < 0.05
    assert model.calibrated_on < np.inf
