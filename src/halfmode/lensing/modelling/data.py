"""The imaging data of one fit: a square cut-out with its variance, mask, PSF and lens-light model."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
from scipy import fft, ndimage, signal


def compute_beam_area(psf: np.ndarray) -> float:
    """Return the noise-equivalent area of `psf` in pixels, (Σp)² / Σp²."""
    return float(psf.sum() ** 2 / (psf**2).sum())


@dataclass(frozen=True, eq=False)
class ImagingData:
    """A cut-out around one lens. Images are (rows, columns), in units of the observation's median noise.

    Attributes:
        pixels: The image with `lens_light` and the sky subtracted. It is 0 outside `valid_mask`.
        pixel_scale: Arcsec per pixel.
        centre: The (row, column) of the lens, which is the origin of the image plane.
        lens_light: The initial model of the lens galaxy's light.
        lens_light_basis: Linear corrections to `lens_light` (basis_count, rows, columns), scaled so that their
            coefficients have priors close to a unit normal.
        basis_group_indices: The group of each basis image (basis_count,). A group has one prior variance.
        beam_area: The noise-equivalent area in pixels of the telescope's PSF, before any whitening filter.
        pixel_response: The image of one pixel that the PSF does not blur, which is the whitening filter.
    """

    pixels: np.ndarray
    variance: np.ndarray
    valid_mask: np.ndarray
    psf: np.ndarray
    pixel_scale: float
    centre: tuple[float, float]
    lens_light: np.ndarray
    lens_light_basis: np.ndarray
    basis_group_indices: np.ndarray
    beam_area: float
    pixel_response: np.ndarray = field(default_factory=lambda: np.ones((1, 1)))

    @classmethod
    def from_image(
        cls,
        pixels: np.ndarray,
        variance: np.ndarray,
        valid_mask: np.ndarray,
        psf: np.ndarray,
        pixel_scale: float,
        centre: tuple[float, float],
    ) -> Self:
        """Create data with no lens light subtracted and an empty lens-light basis."""
        return cls(
            pixels,
            variance,
            valid_mask,
            psf,
            pixel_scale,
            centre,
            lens_light=0 * pixels,
            lens_light_basis=np.empty((0, *pixels.shape), np.float32),
            basis_group_indices=np.empty(0, int),
            beam_area=compute_beam_area(psf),
        )

    def to_image_plane(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Convert pixel coordinates to (x, y) in arcsec from `centre`, stacked on a new first axis."""
        return np.stack([columns - self.centre[1], rows - self.centre[0]]) * self.pixel_scale

    @cached_property
    def grid(self) -> np.ndarray:
        """The (x, y) of each pixel in arcsec, (2, rows, columns)."""
        return self.to_image_plane(*np.indices(self.pixels.shape))

    @cached_property
    def radius(self) -> np.ndarray:
        """The distance of each pixel from `centre`, in arcsec."""
        return np.hypot(*self.grid)

    @cached_property
    def weight(self) -> np.ndarray:
        """The inverse variance, and 0 outside `valid_mask`."""
        return self.valid_mask / self.variance

    @property
    def core_variance(self) -> float:
        """The σ² in pixels² of the Gaussian that has the PSF's `beam_area`."""
        return self.beam_area / (4 * np.pi)

    @cached_property
    def _transfer_functions(self) -> dict[tuple[int, bool], np.ndarray]:
        return {}

    def get_transfer_function(self, side_length: int, is_blurred: bool) -> np.ndarray:
        """Return the real FFT, on a square grid, of the PSF, or of `pixel_response` if not `is_blurred`."""
        if (side_length, is_blurred) not in self._transfer_functions:
            kernel = self.psf if is_blurred else self.pixel_response
            half_width = min(len(kernel) // 2, side_length // 2 - 1)
            offsets, padded = np.arange(-half_width, half_width + 1), np.zeros((side_length, side_length))
            padded[np.ix_(offsets, offsets)] = kernel[np.ix_(*[offsets + len(kernel) // 2] * 2)]
            self._transfer_functions[side_length, is_blurred] = fft.rfft2(padded)
        return self._transfer_functions[side_length, is_blurred]

    def mask_pixels(self, excluded_mask: np.ndarray) -> Self:
        """Return a copy in which the pixels of `excluded_mask` are invalid."""
        return replace(self, valid_mask=self.valid_mask & ~excluded_mask)

    def compute_snr_map(self, image: np.ndarray, sigma: float) -> np.ndarray:
        """Return the S/N of `image` under a Gaussian matched filter of `sigma` pixels, assuming white noise."""
        response = ndimage.gaussian_filter(image * self.weight, sigma, mode="constant")
        variance = ndimage.gaussian_filter(self.weight, sigma / np.sqrt(2), mode="constant") / (4 * np.pi * sigma**2)
        return response / np.sqrt(variance + 1e-30)

    def bin_pixels(self, factor: int) -> Self:
        """Average blocks of `factor` × `factor` pixels. A block is valid if at least half of its pixels are."""
        if factor == 1:
            return self
        row_count, column_count = np.array(self.pixels.shape) // factor

        def compute_block_means(images: np.ndarray) -> np.ndarray:
            row_sums = reduce(np.add, (images[..., i : row_count * factor : factor, :] for i in range(factor)))
            block_sums = reduce(np.add, (row_sums[..., j : column_count * factor : factor] for j in range(factor)))
            return block_sums / factor**2

        valid_fraction = compute_block_means(self.valid_mask.astype(np.float32))
        normalisation = np.maximum(valid_fraction, 1e-3)
        triangle_kernel = np.convolve(np.ones(factor), np.ones(factor)) / factor
        broadened_psf = signal.convolve2d(self.psf, np.outer(triangle_kernel, triangle_kernel))
        first_index = len(broadened_psf) // 2 % factor
        return type(self)(
            compute_block_means(self.pixels * self.valid_mask) / normalisation,
            compute_block_means(self.variance) / (factor**2 * normalisation),
            valid_fraction >= 0.5,
            broadened_psf[first_index::factor, first_index::factor],
            self.pixel_scale * factor,
            ((self.centre[0] + 0.5) / factor - 0.5, (self.centre[1] + 0.5) / factor - 0.5),
            compute_block_means(self.lens_light),
            compute_block_means(self.lens_light_basis * self.valid_mask) / normalisation,
            self.basis_group_indices,
            self.beam_area / factor**2 + 1,
        )
