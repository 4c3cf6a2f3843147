import numpy as np
import pytest
from scipy import stats

from halfmode.inference.coverage import SimulationPool, compute_set_metrics, estimate_with_bootstrap
from halfmode.inference.grid_posterior import GridPosterior

GRID = np.linspace(1, 3, 101)


def build_gaussian_posterior(mean, std):
    return GridPosterior({"x": GRID}, -0.5 * ((GRID - mean) / std) ** 2)


@pytest.mark.parametrize("std", [0.1, 0.01, 1e-4])
def test_posterior_narrower_than_grid_step_is_resolved(std):
    summary = build_gaussian_posterior(2.0123, std).refine_around_peak(1001).summarise()["x"]
    assert summary.status == "measurement"
    actual = [summary.mean, summary.mean + summary.std, *summary.interval68, *summary.interval95]
    np.testing.assert_allclose(actual, 2.0123 + std * np.array([0, 1, -1, 1, -1.96, 1.96]), atol=0.01 * std)


def test_posterior_at_grid_edge_is_reported_as_limit():
    lower_limit, upper_limit, flat = (
        build_gaussian_posterior(*shape).refine_around_peak(1001).summarise()["x"]
        for shape in ((3, 0.1), (1.05, 0.1), (2, 5))
    )
    assert (lower_limit.status, upper_limit.status, flat.status) == ("lower limit", "upper limit", "unconstrained")
    assert lower_limit.limit95 == pytest.approx(3 - 0.196, abs=1e-3)
    assert str(lower_limit).startswith("> 2.80")


def test_marginals_and_samples_of_two_parameters():
    axes = {"a": np.linspace(-6, 6, 41), "b": np.linspace(-9, 11, 61)}
    exact = stats.multivariate_normal([0, 1], [[1, 1.2], [1.2, 4]])
    posterior = GridPosterior(axes, exact.logpdf(np.stack(np.meshgrid(*axes.values(), indexing="ij"), -1)))
    assert [summary.std for summary in posterior.summarise().values()] == pytest.approx([1, 2], rel=1e-3)
    np.testing.assert_allclose(np.cov(posterior.sample(40_000, np.random.default_rng(0)).T), exact.cov, rtol=0.04)


@pytest.mark.parametrize(("assumed_std", "coverage"), [(0.3, 0.683), (0.15, 0.383)])
def test_coverage_distinguishes_calibrated_from_overconfident_likelihood(assumed_std, coverage):
    rng = np.random.default_rng(0)
    observations = rng.normal(2, 0.3, 8000)
    pool = SimulationPool({"x": 2.0}, -0.5 * ((GRID - observations[:, None]) / assumed_std) ** 2, np.arange(8000))
    metrics = compute_set_metrics(
        GridPosterior({"x": GRID}, 0 * GRID), [pool], [25], rng, replicate_count=8
    ).get_metrics(None, 0, 0)
    assert metrics["coverage68"].value == pytest.approx(coverage, abs=0.05)
    assert metrics["rmse"].value == pytest.approx(0.06, rel=0.08)
    assert metrics["std"].value == pytest.approx(assumed_std / 5, rel=0.01)


def test_bootstrap_resamples_groups_instead_of_rows():
    rng = np.random.default_rng(0)
    values = rng.normal(size=100)
    estimate = estimate_with_bootstrap(np.repeat(values, 50), np.repeat(np.arange(100), 50), rng)
    assert estimate.error == pytest.approx(values.std() / 10, rel=0.15)
