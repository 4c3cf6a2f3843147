"""Detect duplicate lenses from their pixel values, so that each lens is counted once regardless of its name.

A fingerprint is invariant to the unit, the sky level, the dtype, flips and 90° rotations. It also matches across crops
and masks that retain the brightest pixel and its neighbours. It is not invariant to resampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

CORE_HALF_WIDTH, GLOBAL_RANK_COUNT = 2, 48
CORE_PIXEL_COUNT = (2 * CORE_HALF_WIDTH + 1) ** 2
# Fractions of the value range. Both allow for 16-bit quantisation, and are far below the noise of any image.
CORE_TOLERANCE, GLOBAL_TOLERANCE = 1e-4, 3e-5


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Normalised order statistics of the pixels around the peak (`core_values`) and of all pixels (`global_values`).

    `crop_signature` holds the peak's offsets from the image centre and the valid pixel count, which a crop or a mask
    changes.
    """

    core_values: np.ndarray
    global_values: np.ndarray
    crop_signature: tuple[int, ...]


def compute_fingerprint(pixels: np.ndarray) -> Fingerprint | None:
    """Compute the fingerprint of a 2-D image with NaN for bad pixels. Return None if it is constant or empty."""
    image = np.where(np.isfinite(pixels), pixels, -np.inf)
    values = image[np.isfinite(image)]
    if not values.size or values.min() == values.max():
        return None
    peak = np.unravel_index(image.argmax(), image.shape)
    core = image[tuple(slice(max(index - CORE_HALF_WIDTH, 0), index + CORE_HALF_WIDTH + 1) for index in peak)]
    core = np.unique(core[np.isfinite(core)])
    # A saturated or isolated peak has too few distinct values to identify the lens, so all pixels are used.
    core_sample = core if len(core) > CORE_PIXEL_COUNT // 2 else values
    peak_offsets = sorted(
        abs(2 * int(index) + 1 - side_length) for index, side_length in zip(peak, image.shape, strict=True)
    )
    return Fingerprint(
        _compute_order_statistics(core_sample, np.linspace(1, len(core_sample), CORE_PIXEL_COUNT)),
        _compute_order_statistics(values, np.geomspace(1, len(values), GLOBAL_RANK_COUNT)),
        (*peak_offsets, len(values)),
    )


def _compute_order_statistics(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the values at `ranks` (1 is the maximum), normalised so that `values` spans [0, 1]."""
    sorted_values = np.sort(values)
    minimum, maximum = float(sorted_values[0]), float(sorted_values[-1])
    return ((sorted_values[-ranks.round().astype(int)].astype(float) - minimum) / (maximum - minimum)).astype(
        np.float32
    )


def find_duplicates(fingerprints: Sequence[Fingerprint | None]) -> dict[int, int]:
    """Map the index of each duplicate lens to the index of the earlier lens that it duplicates."""
    indexed_fingerprints = [
        (index, fingerprint) for index, fingerprint in enumerate(fingerprints) if fingerprint is not None
    ]
    tree = KDTree(
        np.reshape([fingerprint.core_values for _, fingerprint in indexed_fingerprints], (-1, CORE_PIXEL_COUNT))
    )
    duplicates: dict[int, int] = {}
    for index, fingerprint in indexed_fingerprints:
        if index in duplicates:
            continue
        for neighbour in tree.query_ball_point(fingerprint.core_values, CORE_TOLERANCE, p=np.inf):
            candidate_index, candidate = indexed_fingerprints[neighbour]
            if candidate_index > index and _is_global_match(fingerprint, candidate):
                duplicates.setdefault(candidate_index, index)
    return duplicates


def _is_global_match(first: Fingerprint, second: Fingerprint) -> bool:
    """Compare `global_values`. Different crops or masks are not comparable, so their core match is sufficient."""
    return first.crop_signature != second.crop_signature or bool(
        abs(first.global_values - second.global_values).max() < GLOBAL_TOLERANCE
    )
