"""Detect lenses that are outside the distribution of a model's training simulations.

Each lens is reduced to a few summary statistics and the Mahalanobis distance of its network features. Their limits are
calibrated on held-out simulations. Substructure also changes the statistics, so limits are computed in bins of the
inferred parameters, the halo abundance and the source type (real or synthetic), and the widest limit is used. The cut
then rejects few valid lenses in any bin, and does not select on the inferred parameters.

Every tail is modelled as exponential and cut at the same number of scale lengths, chosen so that a fraction
`FALSE_POSITIVE_RATE` of the simulations is flagged.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor, nn

from halfmode.inference.coverage import iterate_terciles
from halfmode.lensing.ratio_estimation.image_operations import (
    apply_signed_log,
    build_pixel_coordinates,
    compute_box_sum,
    measure_noise,
    measure_nyquist_noise,
    subtract_sky,
)
from halfmode.lensing.ratio_estimation.preprocessing import measure_galaxy_axis_ratio
from halfmode.lensing.simulation.config import LensConfig

# The quantile of blocks in which noise is measured. Other blocks contain the lens's shot noise or source-stamp noise.
NOISE_QUANTILE = 0.03


@dataclass(frozen=True)
class Statistic:
    """A statistic's display format, and which of its tails are tested. `logarithmic` values are stored as log₁₀.

    An untested tail is harmless: for example, less white noise than in the simulations.
    """

    label: str
    unit: str = ""
    logarithmic: bool = False
    checks_high: bool = True
    checks_low: bool = True

    def format_value(self, value: float) -> str:
        """Format a stored `value` in linear units."""
        return f"{10**value if self.logarithmic else value:.3g}{self.unit}"


STATISTICS = (
    Statistic("noise", " e⁻/s", logarithmic=True),
    Statistic("white noise", " e⁻/s", logarithmic=True, checks_low=False),
    Statistic("noise correlation"),
    Statistic("peak brightness", " × noise", logarithmic=True),
    Statistic("radius of the arcs", " px"),
    Statistic("azimuthal spread of the arcs", checks_high=False),
    Statistic("significance of the arcs", checks_high=False),
    Statistic("brightness of the lens galaxy", " × noise", logarithmic=True, checks_high=False),
    Statistic("axis ratio of the lens galaxy", checks_high=False),
    Statistic("feature-space distance", logarithmic=True, checks_low=False),
)
NOISE_INDEX, PEAK_INDEX, LENS_GALAXY_INDICES, DISTANCE_INDEX = 0, 3, slice(-3, -1), -1


def _apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Convolve `images` with a Gaussian of `sigma` pixels."""
    positions = torch.arange(images.shape[-1], device=images.device)
    kernel = (-0.5 * ((positions - positions[:, None]) / sigma) ** 2).clamp_min(-30).exp() / (
        sigma * math.sqrt(math.tau)
    )
    return kernel @ images @ kernel


def compute_summary_statistics(config: LensConfig, observed: Tensor, arcs: Tensor) -> Tensor:
    """Compute all `STATISTICS` but the feature distance: (image_count, len(`STATISTICS`) - 1).

    `observed` are the input images in e⁻/s, and `arcs` the same images after preprocessing.
    """
    noise, correlation = measure_noise(observed, NOISE_QUANTILE)
    # Lensed source-stamp noise can exceed the sky noise, but the PSF has removed its Nyquist component. Dividing by
    # sqrt(noise) discounts noise that is weaker at a lag of 1 pixel than at a lag of 3.
    white_noise = measure_nyquist_noise(observed) ** 1.5 / noise.sqrt()
    smoothed = compute_box_sum(compute_box_sum(arcs)) / 81
    peak = smoothed.amax((1, 2))
    weights = (smoothed - 0.15 * peak[:, None, None]).clamp_min(0)
    weights /= weights.sum((1, 2), keepdim=True)
    x, y = build_pixel_coordinates(arcs)
    distance = torch.hypot(x, y)
    radius, centre_x, centre_y = ((weights * coordinate).sum((1, 2)) for coordinate in (distance, x, y))
    spread = 1 - torch.hypot(centre_x, centre_y) / radius
    # Compression stops a cosmic ray from mimicking an arc. The difference of Gaussians removes lens-light residuals.
    compressed_snr = apply_signed_log(arcs / noise[:, None, None])
    significance = (_apply_gaussian_blur(compressed_snr, 3) - _apply_gaussian_blur(compressed_snr, 10))[
        :, distance > 0.18 * len(distance)
    ].amax(1)
    galaxy_snr = axis_ratio = torch.ones_like(noise)
    if config.lens_light is not None and config.preparation is not None:
        axis_ratio = measure_galaxy_axis_ratio(config, observed, noise)
    if config.lens_light is not None:
        light = subtract_sky(observed)
        central_level = light[:, distance < 0.1 * len(distance)].nanmean(1)
        outer_level = light[:, distance > 0.5 * len(distance)].nanmean(1)
        galaxy_snr = ((central_level - outer_level.nan_to_num(0.0)) / noise).clamp_min(0.01)
    arc_statistics = (peak / noise).log10(), radius, spread, significance
    return torch.stack(
        [noise.log10(), white_noise.log10(), correlation, *arc_statistics, galaxy_snr.log10(), axis_ratio], 1
    )


REFERENCE_SAMPLE_COUNT = 2000
FALSE_POSITIVE_RATE = 0.01
# The fraction of a bin's simulations from which a tail's scale is estimated.
TAIL_FRACTION = 0.05
# The scatter (σ) of the mean feature distance between valid source populations. It does not fall with sample size.
POPULATION_SCATTER = 0.35


class OutlierDetector(nn.Module):
    """The distribution of the statistics in held-out simulations. Its buffers are stored with the model's weights.

    `centre` and `whitening` define the feature distance, and `limits` is (lower and upper, statistic_count).
    `distances` and `truths` are the log₁₀ feature distances and scaled parameters of `REFERENCE_SAMPLE_COUNT`
    simulations.
    """

    centre: Tensor
    whitening: Tensor
    limits: Tensor
    distances: Tensor
    truths: Tensor

    def __init__(self, feature_count: int, parameter_count: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("whitening", torch.eye(feature_count))
        self.register_buffer("limits", torch.zeros(2, len(STATISTICS)))
        self.register_buffer("distances", torch.zeros(REFERENCE_SAMPLE_COUNT))
        self.register_buffer("truths", torch.zeros(REFERENCE_SAMPLE_COUNT, parameter_count))

    def compute_statistics(self, summary_statistics: Tensor, features: Tensor) -> np.ndarray:
        """Append log₁₀ of the rms Mahalanobis distance of `features`, to give (image_count, len(`STATISTICS`))."""
        distance = ((features - self.centre) @ self.whitening).square().mean(1).sqrt()
        return torch.cat([summary_statistics, distance.log10()[:, None]], 1).cpu().numpy()

    def calibrate(
        self,
        summary_statistics: Tensor,
        features: Tensor,
        true_parameters: np.ndarray,
        abundance: np.ndarray,
        is_real: np.ndarray,
    ) -> None:
        """Estimate the feature covariance from a third of the simulations, and the limits from the remainder."""
        covariance_rows, limit_rows = slice(len(features) // 3), slice(len(features) // 3, None)
        variances, eigenvectors = torch.linalg.eigh(features[covariance_rows].double().T.cov())
        self.centre.copy_(features[covariance_rows].mean(0))
        self.whitening.copy_(eigenvectors / (variances.clamp_min(0) + 1e-2 * variances.mean() + 1e-12).sqrt())
        statistics, true_parameters = (
            self.compute_statistics(summary_statistics[limit_rows], features[limit_rows]),
            true_parameters[limit_rows],
        )
        bins = [
            parameter_bin & nuisance_bin
            for parameter_bin in iterate_terciles(true_parameters)
            for nuisance_bin in iterate_terciles(abundance[limit_rows, None])
        ]
        bins += [
            parameter_bin & nuisance_bin
            for parameter_bin in iterate_terciles(true_parameters)
            for nuisance_bin in (is_real[limit_rows], ~is_real[limit_rows])
        ]
        self.limits.copy_(torch.from_numpy(_compute_limits(statistics, bins)))
        self.distances.copy_(torch.tensor(np.resize(statistics[:, DISTANCE_INDEX], REFERENCE_SAMPLE_COUNT)))
        self.truths.copy_(torch.tensor(np.resize(true_parameters, self.truths.shape)))

    def find_outliers(self, statistics: np.ndarray) -> np.ndarray:
        """Return a mask (image_count, statistic_count) of the `statistics` that are outside their limits or NaN."""
        low, high = self.limits.cpu().numpy()
        return ~((low <= statistics) & (statistics <= high))

    def describe_outliers(self, statistics: np.ndarray) -> list[str]:
        """Return a description of each image's outlying statistics, or ""."""
        reasons = [""] * len(statistics)
        outlier_mask = self.find_outliers(statistics)
        for row in np.flatnonzero(outlier_mask.any(1)):
            reasons[row] = "; ".join(
                self._describe_outlier(statistic_index, statistics[row, statistic_index])
                for statistic_index in np.flatnonzero(outlier_mask[row]).tolist()
            )
        return reasons

    def _describe_outlier(self, statistic_index: int, value: float) -> str:
        statistic, (low, high) = STATISTICS[statistic_index], self.limits[:, statistic_index].tolist()
        if not np.isfinite(value):
            return f"its {statistic.label} cannot be measured"
        direction, limit = ("below", low) if value < low else ("above", high)
        value_text, limit_text = statistic.format_value(value), statistic.format_value(limit)
        return f"{statistic.label} is {value_text}, {direction} the simulations' limit of {limit_text}"

    def compute_sample_p_value(self, statistics: np.ndarray, estimate: np.ndarray) -> float:
        """Return the p-value of the sample's feature distances, against simulations near the scaled `estimate`.

        A sample can differ significantly from the simulations even if no single lens in it is flagged.
        """
        parameter_distances = np.abs(self.truths.cpu().numpy() - estimate).max(1)
        reference_distances = np.sort(
            self.distances.cpu().numpy()[np.argsort(parameter_distances)[: REFERENCE_SAMPLE_COUNT // 4]]
        )
        ranks = (np.searchsorted(reference_distances, statistics[:, DISTANCE_INDEX]) + 0.5) / (
            len(reference_distances) + 1
        )
        return float(ndtr(-ndtri(ranks).mean() / np.sqrt(1 / len(statistics) + POPULATION_SCATTER**2)))


def _compute_limits(statistics: np.ndarray, bins: list[np.ndarray]) -> np.ndarray:
    """Return limits (lower and upper, statistic_count), from valid simulations' `statistics` and row masks `bins`."""
    is_tested = np.array(
        [[statistic.checks_low for statistic in STATISTICS], [statistic.checks_high for statistic in STATISTICS]]
    )
    signs = np.array([[-1.0], [1.0]])
    signed_values = statistics[:, None] * signs
    starts, scales = np.stack([_fit_exponential_tails(signed_values[rows]) for rows in bins if rows.any()], 1)
    scaled_excesses = reduce(
        np.fmin, ((signed_values - start) / scale for start, scale in zip(starts, scales, strict=True))
    )
    max_scaled_excess = np.where(is_tested & np.isfinite(scaled_excesses), scaled_excesses, 0).max((1, 2))
    # With fewer than 1 / FALSE_POSITIVE_RATE simulations, the exponential tail is extrapolated beyond the largest.
    resolved_rate = max(FALSE_POSITIVE_RATE, 1 / len(statistics))
    threshold = np.quantile(max_scaled_excess, 1 - resolved_rate, method="higher") + np.log(
        resolved_rate / FALSE_POSITIVE_RATE
    )
    return np.where(is_tested, np.fmax.reduce(starts + threshold * scales), np.inf) * signs


def _fit_exponential_tails(values: np.ndarray) -> np.ndarray:
    """Return the start of each column's upper tail, and its exponential scale (the mean excess over the start)."""
    tail_fraction = min(max(TAIL_FRACTION, 2 / len(values)), 0.5)
    start = np.nanquantile(values, 1 - tail_fraction, axis=0)
    return np.stack([start, np.nanmean(np.maximum(values - start, 0), 0) / tail_fraction + 1e-6])


def get_abundance(parameters: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the parameter that sets each simulation's subhalo abundance, or zeros if there is none."""
    names = [name for name in ("subhalos.count", "subhalos.log10_surface_density") if name in parameters]
    return parameters[names[0]] if names else np.zeros_like(parameters["gamma"])
