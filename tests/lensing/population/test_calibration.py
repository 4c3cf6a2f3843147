"""The distribution of residual band powers."""

import numpy as np
import pytest
from scipy import integrate, stats

from halfmode.lensing.population.calibration import (
    BandPowerCalibration,
    ExpectedPowers,
    compute_band_power_log_density,
    load_default_calibration,
)

MODE_COUNTS = np.array([6, 15, 35, 104])


def test_noise_level_marginalisation_matches_quadrature():
    band_powers, noise_level_scatter = np.array([3.0, 1.2, 0.8]), 0.3
    expected = ExpectedPowers(np.array([2.0, 1.5, 1]), np.array([3.0, 7, 20]))

    def compute_joint_density(precision):
        band_densities = (
            stats.gamma.pdf(band_powers, expected.shape, scale=expected.power / expected.shape / precision)
            * band_powers
        )
        return band_densities.prod() * stats.gamma.pdf(precision, noise_level_scatter**-2, scale=noise_level_scatter**2)

    assert compute_band_power_log_density(band_powers, expected, noise_level_scatter) == pytest.approx(
        np.log(integrate.quad(compute_joint_density, 0, 10)[0]), abs=1e-6
    )


def test_pure_noise_band_powers_follow_chi_squared():
    noise_only_calibration = BandPowerCalibration(np.ones(4), np.zeros(4), 1, 0, 0, 0.1, 0.1, 1, 100)
    expected = noise_only_calibration.predict_band_powers(np.zeros(4), MODE_COUNTS)
    assert expected.power == pytest.approx(1)
    assert expected.shape == pytest.approx(MODE_COUNTS / 2)


def test_sampled_band_powers_follow_log_density():
    """A likelihood ratio has a mean of 1 under its denominator, and under no other distribution."""
    calibration, rng = load_default_calibration(), np.random.default_rng(0)
    high_power, low_power = (
        calibration.predict_band_powers(np.full((20_000, 4), [first_band_power, 0.5, 0.1, 0]), MODE_COUNTS)
        for first_band_power in (3.0, 2.0)
    )

    def compute_mean_ratio(truth):
        band_powers = calibration.draw_band_powers(truth, rng)
        return np.exp(
            calibration.compute_log_density(band_powers, low_power)
            - calibration.compute_log_density(band_powers, high_power)
        ).mean()

    assert compute_mean_ratio(high_power) == pytest.approx(1, abs=0.01)
    assert compute_mean_ratio(low_power) > 1.05
