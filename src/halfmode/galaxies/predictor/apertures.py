"""Partial images: circular apertures outside which an image is NaN, and the encoder that pools over their annuli.

A model trained on randomly truncated images predicts from whatever part of a galaxy was observed, with a width that
reflects the missing part. A lens fit, for example, covers only the central few kpc.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from halfmode.galaxies.images.observed import compute_pixel_radii

# Annuli are one pixel wide up to this radius in pixels, and then grow by `_ANNULUS_RATIO`.
_LINEAR_ANNULUS_COUNT, _ANNULUS_RATIO = 5, 1.45
# In units of the noise of a 3 × 3 sum.
_PEAK_THRESHOLDS = 4.0, 12.0, 40.0, 150.0
_PEAK_MARGIN, MIN_ANNULAR_PIXELS = 5, 16
_HIDDEN_SIZE = 32
# In natural logarithms. A nearly constant feature is not amplified beyond this scale.
_MIN_FEATURE_STD = 0.5
# The fractions of training images that keep the whole field, and that keep their additional bands.
_FULL_FIELD_FRACTION, _ALL_BANDS_FRACTION = 0.4, 0.5
# An annulus with fewer valid pixels ends the aperture.
_MIN_VALID_FRACTION = 0.6


def compute_annulus_edges(pixels_per_side: int) -> np.ndarray:
    """Return the outer radii, in pixels, of the annuli inside the image. A further annulus extends to the corners."""
    edges = list(range(1, _LINEAR_ANNULUS_COUNT + 1))
    while edges[-1] * _ANNULUS_RATIO < pixels_per_side / 2:
        edges.append(round(edges[-1] * _ANNULUS_RATIO))
    return np.array([edge for edge in edges if edge < pixels_per_side / 2], float)


@cache
def get_pixel_radii(pixels_per_side: int) -> np.ndarray:
    """Return each pixel's distance from the image's centre, in pixels."""
    return compute_pixel_radii((pixels_per_side, pixels_per_side))


def truncate_image(image: np.ndarray, radius_pixels: float) -> np.ndarray:
    """Return `image` (..., rows, columns) with NaN at and beyond `radius_pixels`."""
    return np.where(get_pixel_radii(image.shape[-1]) < radius_pixels, image, np.nan)


def truncate_randomly(image: np.ndarray, radii_pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Truncate `image` at one of `radii_pixels`, and replace its additional bands with NaN, each at random."""
    image = truncate_image(image, np.inf if rng.random() < _FULL_FIELD_FRACTION else rng.choice(radii_pixels))
    if image.ndim == 3 and rng.random() > _ALL_BANDS_FRACTION:
        image[1:] = np.nan
    return image


def find_valid_radius(image: np.ndarray) -> float:
    """Return the largest annulus edge, in pixels, that the valid pixels reach and mostly fill; inf for all of them."""
    radii, is_valid, inner_edge = get_pixel_radii(len(image)), np.isfinite(image), 0.0
    for edge in [*compute_annulus_edges(len(image)), np.inf]:
        in_annulus = (radii >= inner_edge) & (radii < edge)
        is_reached = edge == np.inf or radii[is_valid].max(initial=0) >= radii[in_annulus].max()
        if not is_reached or is_valid[in_annulus].mean() < _MIN_VALID_FRACTION:
            break
        inner_edge = edge
    return inner_edge


def measure_aperture(image: np.ndarray, radius_pixels: float) -> tuple[float, float]:
    """Return the flux of a sky-subtracted `image` within `radius_pixels`, and its flux-weighted mean radius."""
    radii = get_pixel_radii(len(image))
    values = image[radii < radius_pixels].astype(float)
    return float(values.sum()), float(values @ radii[radii < radius_pixels] / (abs(values.sum()) or 1))


def _reduce_neighbourhood(images: Tensor, step: int, combine: Callable[..., Tensor] = torch.add) -> Tensor:
    """Combine each pixel with its 8 neighbours at a distance of `step`. The result loses `step` pixels at each edge."""
    for axis in (-2, -1):
        first, second, third = (images.narrow(axis, k * step, images.shape[axis] - 2 * step) for k in range(3))
        images = combine(combine(first, second), third)
    return images


class _MaskedStandardisation(nn.Module):
    """Standardises features by the moments of the valid values seen in training, and sets missing values to 0."""

    power_sums: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("power_sums", torch.zeros(3, feature_count))

    def forward(self, values: Tensor, is_valid: Tensor) -> Tensor:
        if self.training:
            self.power_sums += torch.stack([(is_valid * values**power).sum(0) for power in range(3)])
        mean, mean_square = self.power_sums[1:] / self.power_sums[0].clamp(min=1)
        return is_valid * (values - mean) / (mean_square - mean**2).clamp(min=_MIN_FEATURE_STD**2).sqrt()


class AnnularEncoder(nn.Module):
    """A rotation-invariant encoder of images (batch, bands, rows, columns) in units of their noise.

    A perceptron reads each band's surface-brightness profile and curve of growth, and the cumulative number and flux of
    compact peaks in the first band. An annulus with a NaN is marked as missing.
    """

    membership: Tensor
    peak_annuli: Tensor
    thresholds: Tensor

    def __init__(self, band_count: int, pixels_per_side: int) -> None:
        super().__init__()
        edges = compute_annulus_edges(pixels_per_side)
        annuli = torch.as_tensor(np.searchsorted(edges, get_pixel_radii(pixels_per_side), side="right"))
        inner = slice(_PEAK_MARGIN, -_PEAK_MARGIN)
        self.register_buffer("membership", nn.functional.one_hot(annuli.flatten()).float(), persistent=False)
        self.register_buffer("peak_annuli", annuli[inner, inner].clone(), persistent=False)
        self.register_buffer("thresholds", torch.tensor(_PEAK_THRESHOLDS), persistent=False)
        value_count = (len(edges) + 1) * (2 * band_count + len(_PEAK_THRESHOLDS) + 1)
        self.features, self.standardisation = _HIDDEN_SIZE, _MaskedStandardisation(value_count)
        self.layers = nn.Sequential(nn.Linear(value_count + (len(edges) + 1) * band_count, _HIDDEN_SIZE), nn.SiLU())

    def _sum_peaks(self, images: Tensor) -> Tensor:
        """Return (batch, thresholds + 1, annuli): the number of peaks above each threshold, and their significance."""
        sums = _reduce_neighbourhood(images, 1)
        # A 3 × 3 sum minus the mean of the 8 such sums around it, over the noise of that difference.
        significance = (9 * sums[:, 3:-3, 3:-3] - _reduce_neighbourhood(sums, 3)) / (3 * 72**0.5)
        inner = significance[:, 1:-1, 1:-1]
        is_peak = (inner >= _reduce_neighbourhood(significance, 1, torch.maximum)) & (inner > _PEAK_THRESHOLDS[0])
        image_indices, rows, columns = is_peak.nonzero(as_tuple=True)
        annuli, peak_values = self.peak_annuli[rows, columns], inner[image_indices, rows, columns, None]
        values = (
            torch.cat([peak_values > self.thresholds, peak_values], 1) * (annuli >= 2)[:, None]
        )  # omit the central galaxy
        totals = images.new_zeros(len(images), self.membership.shape[1], values.shape[1])
        return totals.index_put_((image_indices, annuli), values, accumulate=True).mT

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            pixels = images.flatten(2)
            is_valid = pixels.isnan().float() @ self.membership == 0
            fluxes = pixels.nan_to_num() @ self.membership
            profiles = (fluxes / self.membership.sum(0)).asinh(), fluxes.cumsum(-1).asinh()
            peaks = self._sum_peaks(images[:, 0]).cumsum(-1).log1p()
            values = torch.cat([*profiles, peaks], 1)
            mask = torch.cat([is_valid, is_valid, is_valid[:, :1].expand_as(peaks)], 1)
            standardised = self.standardisation(values.flatten(1), mask.flatten(1))
            return self.layers(torch.cat([standardised, is_valid.flatten(1).float()], 1))
