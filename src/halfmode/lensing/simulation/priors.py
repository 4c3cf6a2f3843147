"""Config scalars, each of which is a fixed number or a prior distribution."""

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator, model_validator
from scipy.special import ndtr, ndtri

from halfmode.runtime.settings import Settings

Pair = tuple[float, float]
# Above this ratio of σ to the bounds' width, a normal is sampled as a uniform, since its quantiles lose all precision.
UNIFORM_LIMIT_SIGMA_RATIO = 1e6


class Prior(Settings):
    """Exactly one of `uniform`, `log_uniform`, `integers` (inclusive), or `normal` (mean, σ) truncated to `within`."""

    uniform: Pair | None = None
    log_uniform: Pair | None = None
    integers: tuple[int, int] | None = None
    normal: Pair | None = None
    within: Pair | None = None

    @model_validator(mode="after")
    def _validate_distribution(self) -> Self:
        if [self.uniform, self.log_uniform, self.integers, self.normal].count(None) != 3:
            raise ValueError("a prior is exactly one of uniform, log_uniform, integers and normal")
        if (self.normal is None) != (self.within is None):
            raise ValueError("normal = [mean, sigma] and within = [low, high] must be set together")
        low, high = self.bounds
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"a prior needs finite bounds in increasing order, not [{low}, {high}]")
        if self.log_uniform and low <= 0:
            raise ValueError(f"log_uniform needs positive bounds, not [{low}, {high}]")
        if self.normal and not (self.normal[1] > 0 and low <= self.normal[0] <= high):
            raise ValueError(f"normal is {list(self.normal)}; it needs a mean in [{low}, {high}] and a positive sigma")
        return self

    @property
    def bounds(self) -> Pair:
        return next(pair for pair in (self.uniform, self.log_uniform, self.integers, self.within) if pair)

    def compute_quantile(self, probabilities: np.ndarray) -> np.ndarray:
        """Evaluate the inverse CDF at `probabilities`."""
        low, high = self.bounds
        if self.log_uniform:
            return low * (high / low) ** probabilities
        if self.integers:
            return np.floor(low + (high - low + 1) * probabilities)
        if self.normal and self.normal[1] < UNIFORM_LIMIT_SIGMA_RATIO * (high - low):
            mean, sigma = self.normal
            cdf_low, cdf_high = ndtr((low - mean) / sigma), ndtr((high - mean) / sigma)
            return np.clip(mean + sigma * ndtri(cdf_low + (cdf_high - cdf_low) * probabilities), low, high)
        return low + (high - low) * probabilities

    def compute_log_density(self, values: np.ndarray) -> np.ndarray:
        """Compute the unnormalised log density at `values`, which must lie within the bounds."""
        if self.normal:
            return -0.5 * ((values - self.normal[0]) / self.normal[1]) ** 2
        return -np.log(values) if self.log_uniform else np.zeros_like(values)

    def build_grid(self, point_count: int) -> np.ndarray:
        """Build a grid that spans the bounds. Its spacing is logarithmic for `log_uniform`, and otherwise linear."""
        build_range = np.geomspace if self.log_uniform else np.linspace
        return build_range(*self.bounds, point_count)

    def from_normalised(self, normalised: np.ndarray) -> np.ndarray:
        """Map `normalised` from [-1, 1] to the bounds, with the spacing of `build_grid`."""
        low, high = self.bounds
        fraction = (normalised + 1) / 2
        return low * (high / low) ** fraction if self.log_uniform else low + (high - low) * fraction

    def __str__(self) -> str:
        return ", ".join(f"{name} {list(pair)}" for name, pair in self.model_dump(exclude_none=True).items())


def compute_log_prior(priors: Mapping[str, Prior], axes: Mapping[str, np.ndarray]) -> np.ndarray:
    """Compute the unnormalised joint log prior on the grid of `axes`, with one dimension per prior."""
    return sum(np.ix_(*(prior.compute_log_density(axes[name]) for name, prior in priors.items())), np.zeros(()))


def get_bounds(scalar: float | Prior) -> Pair:
    """Return (minimum, maximum) of the values that `scalar` can take."""
    return scalar.bounds if isinstance(scalar, Prior) else (scalar, scalar)


def compute_midpoint(scalar: float | Prior) -> float:
    """Compute the arithmetic mean of the bounds of `scalar`."""
    return sum(get_bounds(scalar)) / 2


def _serialise_scalar(scalar: float | Prior) -> Any:
    if isinstance(scalar, Prior):
        return scalar.model_dump(exclude_none=True)
    return scalar if math.isfinite(scalar) else "inf"


def build_range_validator(low: float, high: float) -> PlainValidator:
    """Build a pydantic validator for `float | Prior` that requires every possible value to lie in [`low`, `high`]."""

    def validate_scalar(value: Any) -> float | Prior:
        if isinstance(value, dict | Prior):
            scalar: float | Prior = Prior.model_validate(value)
        elif value == "inf" or (isinstance(value, int | float | np.number) and not isinstance(value, bool)):
            scalar = math.inf if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
        else:
            raise ValueError(f"{value!r} is neither a number nor a prior such as {{uniform = [1, 2]}}")
        minimum, maximum = get_bounds(scalar)
        if not (low <= minimum and maximum <= high):
            raise ValueError(f"{scalar} is outside the allowed range, {low:g} to {high:g}")
        return scalar

    return PlainValidator(validate_scalar)


Scalar = Annotated[float | Prior, PlainSerializer(_serialise_scalar)]
