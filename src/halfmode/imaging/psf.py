"""PSF convolution from a supersampled grid to detector pixels, and flux-conserving resampling.

A supersampled image holds the flux of each subpixel, with `supersampling` × `supersampling` subpixels per detector
pixel. A kernel on that grid includes the pixel response, so it sums to `supersampling` along each axis, and is
evaluated only at the centres of detector pixels. Images are padded by repeating their edge values.
"""

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

SIGMA_PER_FWHM = 1 / np.sqrt(8 * np.log(2))


def compute_gaussian_taps(sigma: float | np.ndarray, supersampling: int) -> np.ndarray:
    """Compute the 1-D taps of a Gaussian, truncated at 4σ and convolved with the pixel response.

    `sigma` is in subpixels. The result has shape (*sigma.shape, tap_count), and narrower rows are padded with zeros.
    """
    sigma = np.maximum(np.asarray(sigma, float), 1e-6)[..., None]
    half_width = np.floor(4 * sigma + 0.5)
    offsets = np.arange(-half_width.max(), half_width.max() + 1)
    profile = np.exp(-0.5 * (offsets / sigma) ** 2) * (abs(offsets) <= half_width)
    # Unlike `sum`, `cumsum` rounds the same way however many zeros pad the row, so rows are independent of the batch.
    profile /= profile.cumsum(axis=-1)[..., -1:]
    taps = np.zeros((*profile.shape[:-1], len(offsets) + supersampling - 1))
    for shift in range(supersampling):
        taps[..., shift : shift + len(offsets)] += profile
    return taps.astype(np.float32)


@njit(cache=True, nogil=True, fastmath={"contract"})
def add_separable_convolution(
    supersampled: np.ndarray, taps: np.ndarray, supersampling: int, weight: float, out: np.ndarray
) -> None:
    """Convolve `supersampled` with the symmetric kernel `weight · taps ⊗ taps`, and add the detector image to `out`."""
    row_count, column_count = out.shape
    margin = (len(taps) - supersampling) // 2
    width = column_count * supersampling
    padded_row = np.empty(width + 2 * margin + supersampling, np.float32)
    row_interior = padded_row[margin : margin + width]
    phases = np.empty((supersampling, len(padded_row) // supersampling), np.float32)
    for row in range(row_count):
        row_interior[:] = 0
        for tap_index in range(len(taps)):
            tap = taps[tap_index]
            input_index = min(max(row * supersampling - margin + tap_index, 0), row_count * supersampling - 1)
            input_row = supersampled[input_index]
            if tap != 0:
                for column in range(width):
                    row_interior[column] += tap * input_row[column]
        padded_row[:margin] = row_interior[0]
        padded_row[margin + width :] = row_interior[-1]
        # Polyphase decomposition: the strided horizontal pass then reads contiguous memory, and vectorises.
        for phase in range(supersampling if supersampling > 1 else 0):
            for column in range(phases.shape[1]):
                phases[phase, column] = padded_row[column * supersampling + phase]
        output_row = out[row]
        for tap_index in range(len(taps)):
            tap = np.float32(weight) * taps[tap_index]
            input_row = (
                phases[tap_index % supersampling, tap_index // supersampling :]
                if supersampling > 1
                else padded_row[tap_index:]
            )
            if tap != 0:
                for column in range(column_count):
                    output_row[column] += tap * input_row[column]


@njit(cache=True, nogil=True)
def add_separable_convolution_batch(
    supersampled: np.ndarray, taps: np.ndarray, supersampling: int, weight: float, out: np.ndarray
) -> None:
    """Apply `add_separable_convolution` to a stack of images, with one row of `taps` per image."""
    for index in range(len(supersampled)):
        add_separable_convolution(supersampled[index], taps[index], supersampling, weight, out[index])


def convolve_with_gaussian(supersampled: np.ndarray, sigma: float, supersampling: int = 1) -> np.ndarray:
    """Convolve with a Gaussian PSF of `sigma` subpixels, and return the detector image."""
    image = np.zeros((supersampled.shape[0] // supersampling, supersampled.shape[1] // supersampling), np.float32)
    add_separable_convolution(
        np.ascontiguousarray(supersampled, np.float32),
        compute_gaussian_taps(sigma, supersampling),
        supersampling,
        1.0,
        image,
    )
    return image


def build_supersampled_kernel(
    psf: np.ndarray, psf_pixel_ratio: float, supersampling: int, effective: bool
) -> np.ndarray:
    """Interpolate `psf`, whose pixels are `psf_pixel_ratio` detector pixels wide, onto the supersampled grid.

    An `effective` PSF, such as a star in a drizzled image, already includes the pixel response. Otherwise it is added.
    """
    psf = np.asarray(psf, float)
    step = 1 / (psf_pixel_ratio * supersampling)
    parity = supersampling % 2 if effective else 1
    positions = []
    for axis, length in enumerate(psf.shape):
        centre = _find_psf_centre(psf, axis)
        half_width = int(max(centre, length - 1 - centre) / step + 1e-9) + (supersampling > 1)
        sample_count = 2 * half_width + 2 - parity
        positions.append(centre + (np.arange(sample_count) - (sample_count - 1) / 2) * step)
    kernel = ndimage.map_coordinates(psf, np.meshgrid(*positions, indexing="ij"), order=3, mode="grid-constant")
    if not effective:
        kernel = sliding_window_view(np.pad(kernel, supersampling - 1), (supersampling, supersampling)).sum((2, 3))
    return (kernel * supersampling**2 / kernel.sum()).astype(np.float32)


def _find_psf_centre(psf: np.ndarray, axis: int) -> float:
    """Return the centre along `axis`. For an even length, round the core's centroid to the midpoint or ±0.5 from it."""
    midpoint = (psf.shape[axis] - 1) / 2
    if psf.shape[axis] % 2:
        return midpoint
    centroid = ndimage.center_of_mass(np.maximum(psf - 0.2 * psf.max(), 0))[axis]
    return midpoint + float(np.clip(np.round(2 * (centroid - midpoint)) / 2, -0.5, 0.5))


def convolve_with_kernel(supersampled: np.ndarray, kernel: np.ndarray, supersampling: int) -> np.ndarray:
    """Compute the detector images of `supersampled` (..., rows, columns) by FFT, using a supersampled kernel."""
    margins = [(length - supersampling) // 2 for length in kernel.shape]
    padded = np.pad(
        supersampled, [(0, 0)] * (supersampled.ndim - 2) + [(margin, margin) for margin in margins], mode="edge"
    )
    fft_shape = [fft.next_fast_len(length, real=True) for length in padded.shape[-2:]]
    convolved = fft.irfft2(fft.rfft2(padded, fft_shape) * fft.rfft2(kernel, fft_shape), fft_shape)
    rows, columns = (
        slice(kernel_length - 1, padded_length, supersampling)
        for kernel_length, padded_length in zip(kernel.shape, padded.shape[-2:], strict=True)
    )
    return np.ascontiguousarray(convolved[..., rows, columns], np.float32)


def resample_image(image: np.ndarray, centre: tuple[float, float], scale_ratio: float, side_length: int) -> np.ndarray:
    """Resample `image` to a square of `side_length` pixels centred on (row, column) `centre`, conserving flux.

    An output pixel is `scale_ratio` input pixels wide, and receives flux in proportion to the overlap area. NaN marks
    missing data. An output pixel is NaN unless more than half of its area has data.
    """
    overlaps, axis_indices = [], []
    for axis_centre, length in zip(centre, image.shape, strict=True):
        edges = axis_centre + 0.5 + (np.arange(side_length + 1) - side_length / 2) * scale_ratio
        start, stop = np.clip([np.floor(edges[0]), np.ceil(edges[-1])], 0, length).astype(int)
        input_indices = np.arange(start, stop)
        overlaps.append(np.diff(np.clip(edges[:, None] - input_indices, 0, 1), axis=0))
        axis_indices.append(input_indices)
    region = image[np.ix_(*axis_indices)].astype(float)
    is_finite = np.isfinite(region)
    row_overlaps, column_overlaps = overlaps
    flux = row_overlaps @ np.where(is_finite, region, 0) @ column_overlaps.T
    valid_fraction = row_overlaps @ (is_finite / scale_ratio**2) @ column_overlaps.T
    return np.where(valid_fraction > 0.5, flux / np.maximum(valid_fraction, 0.5), np.nan)
