"""The postage stamp of a source galaxy, its catalogue record, and its assignment to a data split."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from halfmode.runtime.errors import InputError

COSMOS_PIXEL_SCALE = 0.03
COSMOS_ZERO_POINT = 25.94
MAX_STAMP_SIDE_LENGTH = 4000  # so that every flat pixel index is exact in float32
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Stamp:
    """An observed image of a source galaxy, with `pixel_scale` in arcsec.

    If `redshift` or `zero_point` is None, each simulated image draws a random distance or magnitude for the galaxy.
    """

    pixels: np.ndarray
    pixel_scale: float = COSMOS_PIXEL_SCALE
    redshift: float | None = None
    zero_point: float | None = None

    def __repr__(self) -> str:
        return f"<Stamp: {self.pixels.shape} pixels of {self.pixel_scale:g}″, redshift {self.redshift}>"

    def checked(self, name: str) -> Self:
        """Validate the stamp and return it. Errors refer to it as `name`."""
        if self.pixels.ndim != 2 or max(self.pixels.shape) > MAX_STAMP_SIDE_LENGTH:
            raise InputError(
                f"{name} has shape {self.pixels.shape}; "
                f"a source must be a 2-D image of at most {MAX_STAMP_SIDE_LENGTH} pixels per side"
            )
        if not np.isfinite(self.pixels).all():
            raise InputError(f"{name} has pixels that are NaN or infinite; replace them or exclude this source")
        if self.flux <= 0:
            raise InputError(f"{name} has a total flux of {self.flux:.3g}; check its sky subtraction or exclude it")
        if not 0 < self.pixel_scale < 10:
            raise InputError(f"{name} has a pixel scale of {self.pixel_scale} arcsec; it must be between 0 and 10")
        return self

    @cached_property
    def bordered(self) -> np.ndarray:
        """The pixels as float32, with the one-pixel border of zeros that `interpolate_source_light` requires."""
        bordered = np.zeros(np.add(self.pixels.shape, 2), np.float32)
        bordered[1:-1, 1:-1] = self.pixels
        return bordered

    @cached_property
    def flux(self) -> float:
        """The sum of the pixel values."""
        return float(self.pixels.sum(dtype=float))

    @cached_property
    def area(self) -> float:
        """The effective area in pixels: (Σ |pixels|)² / Σ pixels²."""
        return float(abs(self.pixels).sum(dtype=float) ** 2 / np.square(self.pixels, dtype=float).sum())

    @cached_property
    def half_light_radius(self) -> float:
        """The half-light radius in pixels, measured from the stamp's centre, and at least 1."""
        dy, dx = (np.arange(n) - (n - 1) / 2 for n in self.pixels.shape)
        ring_indices = np.sqrt(dy[:, None] ** 2 + dx**2).astype(int)
        enclosed_flux = np.maximum.accumulate(np.cumsum(np.bincount(ring_indices.ravel(), self.pixels.ravel())))
        return max(float(np.interp(self.flux / 2, enclosed_flux, np.arange(1, len(enclosed_flux) + 1))), 1.0)


@dataclass(frozen=True)
class SourceRecord:
    """A catalogue entry, whose `load` returns the stamp.

    `key` identifies the galaxy independently of its file's path. `has_declared_split` is true if the file specified the
    split.
    """

    key: int
    split: str
    has_declared_split: bool
    load: Callable[[], Stamp]


Catalogue = Sequence[SourceRecord]
SourceGenerator = Callable[[np.random.Generator], Stamp]


def compute_split(key: int, fractions: tuple[float, float] = (0.8, 0.1)) -> str:
    """Assign a galaxy to a split by hashing its `key`. `fractions` are those of the train and validation splits."""
    quantile = zlib.crc32(f"galaxy {key}".encode()) / 2**32
    train_fraction, validation_fraction = fractions
    if quantile < train_fraction:
        return "train"
    return "validation" if quantile < train_fraction + validation_fraction else "test"
