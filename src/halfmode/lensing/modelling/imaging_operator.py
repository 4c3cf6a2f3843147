"""The linear operator from surface brightness at rays to whitened pixel values: supersampling and PSF convolution."""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage, signal

from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.kernels import RAY_STACK_SIZE, TILE_SIZE, VECTOR_WIDTH, convolve_rays
from halfmode.lensing.modelling.settings import OPERATOR


class ConvolutionLayout(NamedTuple):
    """The arrays that the compiled kernels need to convolve rays into a flat, square image buffer.

    Attributes:
        psf_kernels: The PSF core for each sub-pixel position, zero-padded as `kernels` describes.
        ray_offsets: The buffer index at which each ray's PSF kernel starts.
        subpixel_indices: Each ray's index into `psf_kernels`.
        tile_ranges: The first and last tile row and tile column that each ray's kernel overlaps, one byte each.
        buffer_width: The buffer's side length in pixels, a multiple of `TILE_SIZE`.
        pixel_offsets: The buffer index of each fitted pixel. Pixels are ordered by tile.
        inverse_noise: 1/σ of each fitted pixel.
        tile_bounds: The index of each tile's first pixel, followed by the pixel count.
    """

    psf_kernels: np.ndarray
    ray_offsets: np.ndarray
    subpixel_indices: np.ndarray
    tile_ranges: np.ndarray
    buffer_width: int
    pixel_offsets: np.ndarray
    inverse_noise: np.ndarray
    tile_bounds: np.ndarray


class ImagingOperator:
    """The valid pixels within `radius` arcsec of the lens, the rays that sample them, and the PSF.

    A whitened vector has one element for each fitted pixel: its value divided by its noise.

    Attributes:
        ray_positions: Image-plane positions in arcsec, (2, ray_count).
        centre_rays: The slice of rays through the pixel centres, which sample smooth light.
        subpixel_rays: The slice of supersampled rays, or `centre_rays` unless `is_supersampled`.
        psf_wings: The PSF outside its core, or None. `apply_psf` convolves with the core only.
        dtype: The floating-point type of whitened vectors.
        lens_light_basis: The whitened lens-light basis, (basis_count, pixel_count).
        tile_lens_light_basis: For each tile, the indices and values of the basis images that are non-zero there.
        lens_light_curvature: The Gram matrix of `lens_light_basis`.
    """

    def __init__(self, imaging_data: ImagingData, radius: float, is_supersampled: bool) -> None:
        self.imaging_data, self.radius, self.is_supersampled = imaging_data, radius, is_supersampled
        self.fit_mask = imaging_data.valid_mask & (imaging_data.radius < radius)
        psf, pixel_scale = imaging_data.psf, imaging_data.pixel_scale
        half_width = _compute_core_half_width(psf) if is_supersampled else min(len(psf) // 2, 4)
        subpixels_per_side = (3 if pixel_scale > OPERATOR.large_pixel_scale else 2) if is_supersampled else 0
        axis_shifts = (np.arange(subpixels_per_side) + 0.5) / subpixels_per_side - 0.5
        shifts = [(0.0, 0.0), *product(axis_shifts, axis_shifts)]
        self.ray_spacing = pixel_scale / max(subpixels_per_side, 1)
        # Column-major order, so that the kernels can convolve vertically adjacent rays in one pass.
        columns, rows = np.nonzero(radius + OPERATOR.ray_margin_pixels * pixel_scale > imaging_data.radius.T)
        self.ray_rows, self.ray_columns = np.tile(rows, len(shifts)), np.tile(columns, len(shifts))
        row_shifts, column_shifts = np.repeat(shifts, len(rows), 0).T
        ray_positions = imaging_data.to_image_plane(self.ray_rows + row_shifts, self.ray_columns + column_shifts)
        self.ray_positions = ray_positions.astype(np.float32)
        self.centre_rays = slice(0, len(rows))
        self.subpixel_rays = slice(len(rows), len(shifts) * len(rows)) if is_supersampled else self.centre_rays

        psf_kernels, self.psf_wings = _split_psf(psf, half_width, shifts[1:])
        # The buffer coordinates of the first element of each ray's kernel, and of each fitted pixel.
        kernel_rows, kernel_columns = self.ray_rows - rows.min(), self.ray_columns - columns.min()
        min_buffer_width = max(kernel_rows.max(), kernel_columns.max()) + psf_kernels.shape[-1] + 1
        buffer_width = -(-min_buffer_width // TILE_SIZE) * TILE_SIZE
        pixel_rows, pixel_columns = np.nonzero(self.fit_mask)
        buffer_rows, buffer_columns = pixel_rows - rows.min() + half_width, pixel_columns - columns.min() + half_width
        tile_indices = buffer_rows // TILE_SIZE * (buffer_width // TILE_SIZE) + buffer_columns // TILE_SIZE
        order = np.argsort(tile_indices, kind="stable")
        self.pixel_indices = pixel_rows[order], pixel_columns[order]
        self.vector_indices = np.zeros(self.fit_mask.shape, int)  # the inverse of `pixel_indices`, within `fit_mask`
        self.vector_indices[self.pixel_indices] = np.arange(len(order))
        inverse_noise = imaging_data.variance[self.pixel_indices] ** -0.5
        total_snr = np.linalg.norm(imaging_data.pixels[self.pixel_indices] * inverse_noise)
        self.dtype: type[np.floating] = np.float64 if total_snr > OPERATOR.max_float32_snr else np.float32
        self.inverse_noise = inverse_noise.astype(self.dtype)
        kernel_edges = kernel_rows, kernel_rows + 2 * half_width, kernel_columns, kernel_columns + 2 * half_width
        range_bytes = [(edge // TILE_SIZE) << bits for edge, bits in zip(kernel_edges, (24, 16, 8, 0), strict=True)]
        self.layout = ConvolutionLayout(
            psf_kernels=np.pad(psf_kernels, ((0, 0), (RAY_STACK_SIZE - 1, RAY_STACK_SIZE - 1), (0, 0))),
            ray_offsets=(kernel_rows * buffer_width + kernel_columns).astype(np.int32),
            subpixel_indices=np.repeat(np.arange(len(shifts), dtype=np.int8), len(rows)),
            tile_ranges=np.sum(range_bytes, 0).astype(np.int32),
            buffer_width=int(buffer_width),
            pixel_offsets=(buffer_rows * buffer_width + buffer_columns)[order].astype(np.int32),
            inverse_noise=self.inverse_noise,
            tile_bounds=np.searchsorted(tile_indices[order], np.arange((buffer_width // TILE_SIZE) ** 2 + 1)),
        )
        self.whitened_data = self.to_whitened_vector(imaging_data.pixels)
        self.lens_light_basis = self.to_whitened_vector(imaging_data.lens_light_basis)
        self.tile_lens_light_basis = [
            _prune_tile_basis(self.lens_light_basis[:, start:stop]) for start, stop in pairwise(self.layout.tile_bounds)
        ]
        self.lens_light_curvature = compute_gram_matrix(self.lens_light_basis)

    def to_whitened_vector(self, images: np.ndarray) -> np.ndarray:
        """Convert `images` (…, rows, columns) to whitened vectors (…, pixel_count)."""
        return np.ascontiguousarray(images[..., *self.pixel_indices] * self.inverse_noise, self.dtype)

    def to_image(self, vector: np.ndarray) -> np.ndarray:
        """Convert a whitened `vector` to an image in the units of `imaging_data`, which is 0 outside `fit_mask`."""
        image = np.zeros(self.fit_mask.shape)
        image[self.pixel_indices] = vector / self.inverse_noise
        return image

    def sample_at_centre_rays(self, image: np.ndarray) -> np.ndarray:
        """Return the value of `image` at each of `centre_rays`."""
        return image[self.ray_rows[self.centre_rays], self.ray_columns[self.centre_rays]]

    def apply_psf(self, ray_indices: np.ndarray, brightness: np.ndarray) -> np.ndarray:
        """Convolve `brightness` (image_count, len(ray_indices)) with the PSF core, giving whitened vectors."""
        vectors = np.empty((len(brightness), len(self.inverse_noise)), self.dtype)
        convolve_rays(self.layout, ray_indices, np.ascontiguousarray(brightness, np.float32), vectors)
        return vectors

    def apply_psf_adjoint(self, vectors: np.ndarray, ray_indices: np.ndarray) -> np.ndarray:
        """Apply the transpose of `apply_psf` to whitened `vectors`, giving (vector_count, len(ray_indices))."""
        layout, shape = self.layout, (self.layout.buffer_width,) * 2
        buffers = np.zeros((len(vectors), layout.buffer_width**2), np.float32)
        buffers[:, layout.pixel_offsets] = vectors * layout.inverse_noise
        spectra = fft.rfft2(buffers.reshape(-1, *shape))
        ray_values = np.empty((len(vectors), len(ray_indices)), np.float32)
        for subpixel_index, psf_kernel in enumerate(layout.psf_kernels[:, RAY_STACK_SIZE - 1 :]):
            ray_mask = layout.subpixel_indices[ray_indices] == subpixel_index
            correlation = fft.irfft2(spectra * fft.rfft2(psf_kernel, shape).conj(), shape).reshape(buffers.shape)
            ray_values[:, ray_mask] = correlation[:, layout.ray_offsets[ray_indices[ray_mask]]]
        return ray_values

    def render_unconvolved(self, brightness: np.ndarray) -> np.ndarray:
        """Convert `brightness` (ray_count,) to an image: each pixel's centre ray plus its mean sub-pixel ray."""
        image, by_subpixel = np.zeros(self.fit_mask.shape), brightness.reshape(-1, self.centre_rays.stop)
        subpixel_mean = by_subpixel[1:].sum(0) / max(len(by_subpixel) - 1, 1)
        image[self.ray_rows[self.centre_rays], self.ray_columns[self.centre_rays]] = by_subpixel[0] + subpixel_mean
        return image

    def apply_psf_wings(self, brightness: np.ndarray) -> np.ndarray:
        """Convolve `brightness` (ray_count,) with `psf_wings`, giving a whitened vector."""
        if self.psf_wings is None:
            return np.zeros_like(self.inverse_noise)
        return self.to_whitened_vector(signal.fftconvolve(self.render_unconvolved(brightness), self.psf_wings, "same"))


def compute_gram_matrix(vectors: np.ndarray) -> np.ndarray:
    """Return V Vᵀ in float64, since callers subtract nearly equal Gram matrices."""
    float64_vectors = vectors.astype(float, copy=False)
    return float64_vectors @ float64_vectors.T


def _prune_tile_basis(tile_basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Zero the negligible rows of `tile_basis` in place, and return the indices and values of the others."""
    is_significant = np.einsum("ij,ij->i", tile_basis, tile_basis) > OPERATOR.min_tile_basis_snr**2
    tile_basis[~is_significant] = 0
    return np.flatnonzero(is_significant), tile_basis[is_significant]


def _compute_core_half_width(psf: np.ndarray) -> int:
    """Return the half-width in pixels of a core whose rows fit one SIMD vector, or two if the PSF is broad."""
    centre, half_width = len(psf) // 2, VECTOR_WIDTH // 2 - 1
    if centre <= half_width:
        return centre
    core = psf[centre - half_width : centre + half_width + 1, centre - half_width : centre + half_width + 1]
    return half_width if core.sum() >= OPERATOR.min_psf_core_fraction * psf.sum() else min(centre, VECTOR_WIDTH - 1)


def _split_psf(
    psf: np.ndarray, half_width: int, shifts: list[tuple[float, float]]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (core kernels for the pixel centre and for each sub-pixel shift, the wings or None if they are zero)."""
    centre, side_length = len(psf) // 2, 2 * half_width + 1
    core = (slice(centre - half_width, centre + half_width + 1),) * 2
    core_with_margin = np.pad(psf, 4)[(slice(centre - half_width, centre + half_width + 9),) * 2]
    shifted_cores = [ndimage.shift(core_with_margin, shift, order=5, mode="nearest")[4:-4, 4:-4] for shift in shifts]
    psf_kernels = np.zeros((1 + len(shifts), side_length, -(-side_length // VECTOR_WIDTH) * VECTOR_WIDTH), np.float32)
    psf_kernels[:, :, :side_length] = [
        psf[core],
        *(shifted_core * psf[core].sum() / shifted_core.sum() / len(shifts) for shifted_core in shifted_cores),
    ]
    wings = psf.copy()
    wings[core] = 0
    return psf_kernels, wings if wings.any() else None
