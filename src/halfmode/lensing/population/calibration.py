"""The distribution of a fit's residual band powers, given the power that halos add to each band.

The mean square of N noisy amplitudes has a gamma distribution, which is narrow for the many modes that hold only noise.
All bands share one unknown noise level with an inverse-gamma prior, so the information is in the ratios between bands.
"""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from halfmode.lensing.population.settings import POPULATION_SETTINGS

CALIBRATION_PATH = Path(__file__).with_name("calibration.json")


class ExpectedPowers(NamedTuple):
    """The mean `power` and the `shape` parameter of each band's gamma distribution, both (…, bands)."""

    power: np.ndarray
    shape: np.ndarray


@dataclass(frozen=True)
class BandPowerCalibration:
    """A model of residual band powers, fitted to full simulations that were modelled as real lenses are.

    Attributes:
        noise_floor: (bands,) mean power with no halos.
        noise_floor_scatter: (bands,) fractional scatter of `noise_floor` between lenses.
        signal_transfer: Fraction of a band's signal power that remains in that band after the fit.
        band_leakage: Fraction of the mean signal power of all modes that appears in every band.
        signal_scatter: Fractional scatter of the signal's contribution.
        noise_level_scatter: Fractional scatter of the noise level that all bands share.
        outlier_fraction: Fraction of fits whose powers have an inflated variance.
        outlier_variance_ratio: The factor by which it is inflated.
        effective_lens_count: Number of independent lenses to which the calibration's simulations are equivalent.
    """

    noise_floor: np.ndarray
    noise_floor_scatter: np.ndarray
    signal_transfer: float
    band_leakage: float
    signal_scatter: float
    noise_level_scatter: float
    outlier_fraction: float
    outlier_variance_ratio: float
    effective_lens_count: float

    def predict_band_powers(self, signal_band_powers: np.ndarray, mode_counts: np.ndarray) -> ExpectedPowers:
        """Predict the residual powers from `signal_band_powers` (…, bands), for bands of `mode_counts` modes."""
        mean_signal = (signal_band_powers * mode_counts).sum(-1, keepdims=True) / mode_counts.sum(-1, keepdims=True)
        power = self.noise_floor + self.signal_transfer * signal_band_powers + self.band_leakage * mean_signal
        signal_fraction = 1 - self.noise_floor / power
        relative_variance = (
            2 / mode_counts * (1 - signal_fraction**2)
            + self.noise_floor_scatter**2
            + (self.signal_scatter * signal_fraction) ** 2
        )
        return ExpectedPowers(power, 1 / relative_variance)

    def compute_log_density(self, residual_band_powers: np.ndarray, expected: ExpectedPowers) -> np.ndarray:
        """Compute the log density of ln `residual_band_powers` (…, bands) under the mixture of inliers and outliers."""
        inlier_log_density, outlier_log_density = (
            compute_band_power_log_density(
                residual_band_powers,
                ExpectedPowers(expected.power, expected.shape / variance_ratio),
                self.noise_level_scatter,
            )
            for variance_ratio in (1, self.outlier_variance_ratio)
        )
        return np.logaddexp(
            np.log1p(-self.outlier_fraction) + inlier_log_density, np.log(self.outlier_fraction) + outlier_log_density
        )

    def draw_band_powers(self, expected: ExpectedPowers, rng: np.random.Generator) -> np.ndarray:
        """Draw residual powers (lenses, bands), one row for each row of `expected`."""
        per_lens_shape = len(expected.power), 1
        is_outlier = rng.random(per_lens_shape) < self.outlier_fraction
        gamma_shape = expected.shape / np.where(is_outlier, self.outlier_variance_ratio, 1)
        precision = rng.gamma(self.noise_level_scatter**-2, self.noise_level_scatter**2, per_lens_shape)
        return expected.power * rng.gamma(gamma_shape, 1 / gamma_shape) / precision


def compute_band_power_log_density(
    residual_band_powers: np.ndarray, expected: ExpectedPowers, noise_level_scatter: float
) -> np.ndarray:
    """Compute the log density of ln `residual_band_powers` (…, bands), with the shared noise level marginalised."""
    gamma_shape, prior_shape = expected.shape, noise_level_scatter**-2
    scaled_powers = gamma_shape * residual_band_powers / expected.power
    posterior_shape, posterior_rate = prior_shape + gamma_shape.sum(-1), prior_shape + scaled_powers.sum(-1)
    band_terms = (gamma_shape * np.log(scaled_powers) - gammaln(gamma_shape)).sum(-1)
    prior_normalisation = prior_shape * np.log(prior_shape) - gammaln(prior_shape)
    return band_terms + prior_normalisation + gammaln(posterior_shape) - posterior_shape * np.log(posterior_rate)


@cache
def load_default_calibration() -> BandPowerCalibration:
    """Load the packaged calibration, with the noise-level error of real lenses added to that of its simulations."""
    fields = json.loads(CALIBRATION_PATH.read_text())["calibration"]
    fields |= {name: np.array(fields[name]) for name in ("noise_floor", "noise_floor_scatter")}
    calibration = BandPowerCalibration(**fields)
    noise_level_scatter = float(np.hypot(calibration.noise_level_scatter, POPULATION_SETTINGS.noise_level_error))
    return replace(calibration, noise_level_scatter=noise_level_scatter)
