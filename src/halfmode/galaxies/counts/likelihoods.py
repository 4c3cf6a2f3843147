"""The likelihood of binned subhalo counts, its goodness of fit, and a catalogue's resolution limit.

The parameters are log10 amplitude and log10 cut-off mass. The posterior grid adapts to the region of the prior that
contains the posterior, so it is equally well resolved for 5 subhalos and for 5,000.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import gammaincc, gammaincinv, gammaln, xlogy

from halfmode.galaxies.subhalos import Subhalos
from halfmode.inference.grid_posterior import ONE_SIGMA, GridPosterior, build_grid_points, compute_trapezoid_weights
from halfmode.physics.mass_function import compute_expected_count
from halfmode.runtime.settings import Settings

MIN_P_VALUE = 0.001
_PARAMETER_COUNT = 2
# Above this mean, a bin's deviance is χ² with one degree of freedom to 1%.
_ASYMPTOTIC_MEAN = 30.0
_COUNT_SUPPORT = np.arange(90.0)[:, None]
_LOG_FACTORIALS = gammaln(_COUNT_SUPPORT + 1)


AMPLITUDE, CUTOFF = "log10_amplitude", "log10_m_wdm"
_TABLE_NODES, _CUTOFF_NODES, _AMPLITUDE_NODES = 1201, 120, 128
# The grid extends to this decrease of the Poisson log-likelihood from its maximum. The "paper" likelihood is broader.
_GRID_DELTA_LOG_L = {"poisson": 12.0, "paper": 50.0}


_MIN_ZERO_COUNT_PROBABILITY = 0.01


class FitSettings(Settings):
    """The mass bins, likelihood and uniform priors of the fit. Ranges are in log10, and masses in M☉."""

    likelihood: Literal["poisson", "paper"] = "poisson"
    bins: int = Field(default=15, ge=2, le=200)
    log10_mass_range: tuple[float, float] = (7.75, 11.0)
    log10_amplitude_range: tuple[float, float] = (0.0, 5.0)
    log10_m_wdm_range: tuple[float, float] = (5.0, 11.0)

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for key in ("log10_mass_range", "log10_amplitude_range", "log10_m_wdm_range"):
            low, high = getattr(self, key)
            if not -5 <= low < high <= 16:
                raise ValueError(f"{key} is [{low:g}, {high:g}]; it must be [low, high], within -5 to 16")
        return self

    @property
    def bin_edges(self) -> np.ndarray:
        return np.logspace(*self.log10_mass_range, self.bins + 1)

    @property
    def prior_bounds(self) -> np.ndarray:
        """The (2, 2) array of lower bounds (row 0) and upper bounds (row 1) of log10 amplitude and cut-off."""
        return np.transpose([self.log10_amplitude_range, self.log10_m_wdm_range])


def compute_expected_counts(bin_edges: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Return the mean counts (..., bins) for `parameters` (..., 2): log10 amplitude and log10 cut-off."""
    linear_parameters = 10 ** np.asarray(parameters, float)
    return compute_expected_count(bin_edges[:-1], bin_edges[1:], linear_parameters[..., :1], linear_parameters[..., 1:])


@dataclass(frozen=True)
class CountTemplates:
    """Expected `counts` (cut-offs, bins) at unit amplitude for each log10 mass in `cutoffs`, and their row `totals`."""

    cutoffs: np.ndarray
    counts: np.ndarray
    log_counts: np.ndarray
    totals: np.ndarray


@lru_cache(maxsize=16)
def build_count_templates(
    bin_edges: tuple[float, ...], min_log10_cutoff: float, max_log10_cutoff: float
) -> CountTemplates:
    """Tabulate the counts over a range of cut-offs. The result is cached, and shared by all hosts."""
    cutoffs = np.linspace(min_log10_cutoff, max_log10_cutoff, _TABLE_NODES)
    counts = compute_expected_counts(np.array(bin_edges), np.stack([np.zeros_like(cutoffs), cutoffs], -1))
    return CountTemplates(cutoffs, counts, np.log(counts), counts.sum(1))


def compute_count_posterior(counts: np.ndarray, bin_edges: np.ndarray, settings: FitSettings) -> GridPosterior:
    """Evaluate the posterior of `counts` on an adaptive grid. Its `log_density` equals the log-likelihood."""
    templates = build_count_templates(tuple(bin_edges), *settings.log10_m_wdm_range)
    log10_amplitudes, cutoff_indices = _select_posterior_grid(counts, templates, settings)
    amplitudes = 10 ** log10_amplitudes[:, None]
    if settings.likelihood == "paper":
        log_likelihood = compute_paper_log_likelihood(counts, amplitudes[..., None] * templates.counts[cutoff_indices])
    else:
        log_likelihood = (
            counts.sum() * np.log(amplitudes)
            + (templates.log_counts[cutoff_indices] @ counts - gammaln(counts + 1).sum())
            - amplitudes * templates.totals[cutoff_indices]
        )
    return GridPosterior({AMPLITUDE: log10_amplitudes, CUTOFF: templates.cutoffs[cutoff_indices]}, log_likelihood)


def compute_log_evidence(posterior: GridPosterior) -> float:
    """Return the log of the likelihood's integral over the prior range, not divided by the prior volume."""
    amplitude_weights, cutoff_weights = map(compute_trapezoid_weights, posterior.axes.values())
    return float(np.log(amplitude_weights @ posterior.density @ cutoff_weights) + posterior.log_density.max())


def compute_best_fit_counts(counts: np.ndarray, bin_edges: np.ndarray, settings: FitSettings) -> np.ndarray:
    """Return the mean count in each bin at the maximum of the Poisson likelihood."""
    templates = build_count_templates(tuple(bin_edges), *settings.log10_m_wdm_range)
    amplitudes, profile = _compute_profile_likelihood(counts, templates, settings)
    return amplitudes[profile.argmax()] * templates.counts[profile.argmax()]


def _compute_profile_likelihood(
    counts: np.ndarray, templates: CountTemplates, settings: FitSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each cut-off, the best-fit amplitude and its Poisson log-likelihood, up to a constant."""
    low, high = settings.log10_amplitude_range
    best_amplitudes = np.clip(counts.sum() / templates.totals, 10**low, 10**high)
    return best_amplitudes, counts.sum() * np.log(
        best_amplitudes
    ) + templates.log_counts @ counts - best_amplitudes * templates.totals


def _select_posterior_grid(
    counts: np.ndarray, templates: CountTemplates, settings: FitSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log10 amplitudes and the row indices of `templates` that cover the posterior."""
    delta_log_l = _GRID_DELTA_LOG_L[settings.likelihood]
    _, profile = _compute_profile_likelihood(counts, templates, settings)
    selected_indices = np.flatnonzero(profile > profile.max() - delta_log_l)
    return _build_amplitude_grid(
        counts.sum(), templates.totals[selected_indices], delta_log_l, settings
    ), _select_cutoff_indices(selected_indices)


def _select_cutoff_indices(selected_indices: np.ndarray) -> np.ndarray:
    """Return evenly spaced template rows that span `selected_indices` and one more row at each end."""
    first, last = max(selected_indices[0] - 1, 0), min(selected_indices[-1] + 1, _TABLE_NODES - 1)
    step = math.ceil((last - first) / _CUTOFF_NODES)
    span = step * math.ceil((last - first) / step)
    first = max(min(first, _TABLE_NODES - 1 - span), 0)
    return np.arange(first, min(first + span + 1, _TABLE_NODES), step)


def _build_amplitude_grid(
    total_count: float, template_totals: np.ndarray, delta_log_l: float, settings: FitSettings
) -> np.ndarray:
    """Return log10 amplitudes that cover the likelihood of `total_count`, for each of `template_totals`."""
    low, high = settings.log10_amplitude_range
    total_count = max(total_count, 1e-3)
    # At an offset x in ln amplitude from the maximum, the log-likelihood changes by total_count × (x - eˣ + 1).
    gaussian_width = np.sqrt(2 * delta_log_l / total_count)
    lower_width = gaussian_width + gaussian_width**2 / 2
    upper_width = np.log1p(lower_width)
    log_best_amplitudes = np.log(total_count / template_totals)
    start = np.clip((log_best_amplitudes.min() - lower_width) / np.log(10), low, high - 0.01)
    stop = np.clip((log_best_amplitudes.max() + upper_width) / np.log(10), start + 0.01, high)
    return np.linspace(start, stop, _AMPLITUDE_NODES)


def compute_poisson_interval(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 68% limits on a Poisson mean (Filipp et al. 2025, eqs. 3 and 4). A count of 0 has lower limit 0."""
    tail_probability = (1 - ONE_SIGMA) / 2
    lower = np.where(counts > 0, gammaincinv(np.maximum(counts, 1), tail_probability), 0.0)
    return lower, gammaincinv(counts + 1, 1 - tail_probability)


def compute_paper_log_likelihood(counts: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Evaluate eq. 2 of Filipp et al. 2025, a Gaussian with asymmetric errors, summed over the last axis."""
    lower, upper = compute_poisson_interval(counts)
    lower_errors, upper_errors = counts - lower, upper - counts
    residuals = counts - expected
    return -0.5 * (residuals**2 / (lower_errors * upper_errors - (upper_errors - lower_errors) * residuals)).sum(-1)


@dataclass(frozen=True)
class GoodnessOfFit:
    """The Poisson deviance at the best fit, its expected value, and the p-value of the deviance."""

    deviance: float
    expected: float
    p_value: float

    @property
    def is_acceptable(self) -> bool:
        return self.p_value >= MIN_P_VALUE

    def __str__(self) -> str:
        return f"deviance {self.deviance:.1f}, where {self.expected:.1f} is expected (p = {self.p_value:.2g})"


def _compute_deviances(counts: np.ndarray, means: np.ndarray) -> np.ndarray:
    return 2 * (xlogy(counts, counts / means) - counts + means)


def compute_goodness_of_fit(counts: np.ndarray, means: np.ndarray) -> GoodnessOfFit:
    """Test the deviance of `counts` from the fitted `means`.

    Most bins have too few counts for a χ² distribution, so the null distribution is a gamma distribution with the
    mean and variance of the deviance.
    """
    clipped_means = np.minimum(means, _ASYMPTOTIC_MEAN)
    probabilities = np.exp(_COUNT_SUPPORT * np.log(clipped_means) - clipped_means - _LOG_FACTORIALS)
    support_deviances = _compute_deviances(_COUNT_SUPPORT, clipped_means)
    first_moments, second_moments = (
        (probabilities * support_deviances).sum(0),
        (probabilities * support_deviances**2).sum(0),
    )
    # Each fitted parameter removes a degree of freedom. At least one remains, for hosts with almost no subhalos.
    expected = max(first_moments.sum() - _PARAMETER_COUNT, 1.0)
    variance = max((second_moments - first_moments**2).sum() - _PARAMETER_COUNT, 2.0)
    deviance = max(float(_compute_deviances(counts, means).sum()), 0.0)
    p_value = gammaincc(expected**2 / variance, deviance * expected / variance)
    return GoodnessOfFit(deviance, float(expected), float(p_value))


def select_resolved_bins(
    subhalos: Subhalos, settings: FitSettings, min_particles: int
) -> tuple[np.ndarray, float | None]:
    """Return the edges of the bins above the resolution limit, and that limit in M☉ (None if unknown).

    Unresolved subhalos would mimic a cut-off. The limit is the mass of `min_particles` particles or, without a
    particle mass, a sharp threshold detected in the masses.
    """
    bin_edges = settings.bin_edges
    if min_particles and subhalos.particle_mass is not None:
        resolution = min_particles * subhalos.particle_mass
        return bin_edges[bin_edges >= resolution], resolution
    if min_particles and (threshold := _detect_mass_threshold(subhalos.masses, settings)) is not None:
        return _truncate_bin_edges(threshold, bin_edges), threshold
    return bin_edges, None


def _truncate_bin_edges(min_mass: float, bin_edges: np.ndarray) -> np.ndarray:
    """Start the bins at `min_mass`. A first bin of less than half the usual width is merged with the next."""
    return np.append(min_mass, bin_edges[bin_edges > min_mass * np.sqrt(bin_edges[1] / bin_edges[0])])


def _detect_mass_threshold(masses: np.ndarray, settings: FitSettings) -> float | None:
    """Return the minimum mass if a fit above it makes a count of zero below it improbable, else None.

    Warm dark matter suppresses the counts gradually, whereas a mass threshold truncates them.
    """
    bin_edges = settings.bin_edges
    min_mass = masses[masses > 0].min(initial=np.inf)
    if not bin_edges[0] < min_mass < bin_edges[-1]:
        return None
    truncated_edges = _truncate_bin_edges(min_mass, bin_edges)
    if len(truncated_edges) < 2:
        return None
    posterior = compute_count_posterior(np.histogram(masses, truncated_edges)[0], truncated_edges, settings)
    expected_missing_counts = compute_expected_counts(
        np.array([bin_edges[0], min_mass]), build_grid_points(posterior.axes)
    )[:, 0]
    zero_count_probability = np.average(np.exp(-expected_missing_counts), weights=posterior.density.ravel())
    return float(min_mass) if zero_count_probability < _MIN_ZERO_COUNT_PROBABILITY else None
