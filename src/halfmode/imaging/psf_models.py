"""PSF images and Gaussian mixtures: reading, resampling to an image's pixel grid, and FWHM fitting."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.optimize import least_squares

from halfmode.imaging.containers import ExtensionRole
from halfmode.imaging.extensions import ImageExtension, open_image_file
from halfmode.imaging.psf import SIGMA_PER_FWHM, build_supersampled_kernel, compute_gaussian_taps
from halfmode.imaging.psf_files import PsfTarget, derive_psf_geometry, is_optical_psf, read_psf_stamp
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath

# The limits on the extent of a PSF, in detector pixels and in subpixels.
MIN_PSF_SIDE_LENGTH, MAX_PSF_SIDE_LENGTH = 2, 1024
MAX_SUPERSAMPLED_PSF_SIDE_LENGTH = 4096
FWHM_FIT_HALF_WIDTH = 15  # pixels
# A PSF is not interpolated for a centroid offset (in image pixels) or a relative distortion below these values.
CENTROID_TOLERANCE, DISTORTION_TOLERANCE = 0.02, 1e-3
_MAX_SUBPIXEL_COUNT = 9  # along each axis, in the integration of an optical PSF
# Two peaks that are farther apart than this multiple of the brighter one's width are different stars.
_MAX_PEAK_SEPARATION = 5

# The components of a PSF, each as (flux fraction, σ relative to the core's σ).
GaussianMixture = Sequence[tuple[float, float]]


@dataclass(frozen=True, eq=False)
class PsfImage:
    """A PSF as read. An `optical` PSF excludes the pixel response.

    `pixel_scale` is in arcsec. `orientation` is the (2, 2) matrix, of determinant ±1, that maps a (column, row) offset
    along the image's axes to the PSF's axes. Each is None if it equals the image's.
    """

    name: str
    pixels: np.ndarray
    pixel_scale: float | None = None
    optical: bool = False
    orientation: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.pixels.ndim != 2 or not np.isfinite(self.pixels).all() or self.pixels.sum(dtype=float) <= 0:
            raise InputError(f"{self.name}: a PSF must be a 2-D image of finite pixels, with a positive sum")

    @classmethod
    def from_extension(cls, extension: ImageExtension, target: PsfTarget) -> Self:
        """Read `extension` as the PSF of `target`."""
        pixel_scale, orientation = derive_psf_geometry(extension, target)
        return cls(
            extension.name, read_psf_stamp(extension, target), pixel_scale, is_optical_psf(extension), orientation
        )

    def _compute_scale_ratio(self, pixel_scale: float, supersampling: int) -> float:
        """Return the size of a PSF pixel in pixels of `pixel_scale` arcsec, and validate the PSF's extent."""
        scale_ratio = (self.pixel_scale or pixel_scale) / pixel_scale
        side_length = max(self.pixels.shape) * scale_ratio
        max_side_length = min(MAX_PSF_SIDE_LENGTH, MAX_SUPERSAMPLED_PSF_SIDE_LENGTH // supersampling)
        if side_length > max_side_length:
            raise InputError(
                f"{self.name} spans {side_length:,.0f} detector pixels, past the limit of {max_side_length} "
                f"at a supersampling of {supersampling}; check its pixel scale, or crop it"
            )
        if side_length < MIN_PSF_SIDE_LENGTH:
            raise InputError(
                f"{self.name} is {side_length * pixel_scale:.2g}″ wide, less than {MIN_PSF_SIDE_LENGTH} "
                "detector pixels, so convolving with it would have no effect; check its WCS or PIXSCALE"
            )
        return scale_ratio

    def to_supersampled_kernel(self, pixel_scale: float, supersampling: int, effective: bool = True) -> np.ndarray:
        """Build the convolution kernel for detector pixels of `pixel_scale` arcsec and this `supersampling`."""
        scale_ratio = self._compute_scale_ratio(pixel_scale, supersampling)
        return build_supersampled_kernel(self.pixels, scale_ratio, supersampling, effective and not self.optical)

    def to_effective_psf(self, pixel_scale: float) -> np.ndarray:
        """Resample to an effective PSF on pixels of `pixel_scale` arcsec: centred, with odd sides and a sum of 1."""
        oversampling = pixel_scale / (self.pixel_scale or pixel_scale)
        subpixel_count = min(math.ceil(oversampling - DISTORTION_TOLERANCE), _MAX_SUBPIXEL_COUNT) if self.optical else 1
        subpixel_count = max(subpixel_count, 1)
        orientation = np.eye(2) if self.orientation is None else self.orientation
        transform = orientation / self._compute_scale_ratio(pixel_scale, subpixel_count)
        self._validate_single_peak()
        return resample_psf(self.pixels, transform, subpixel_count)

    def _validate_single_peak(self) -> None:
        """Raise `InputError` if well-separated regions exceed half of the maximum, as in a mosaic of stamps."""
        is_bright = self.pixels > self.pixels.max() / 2
        labels, peak_count = ndimage.label(is_bright, np.ones((3, 3)))
        width = math.sqrt(np.bincount(labels[is_bright]).max())
        if peak_count > 1 and np.ptp(np.argwhere(is_bright), axis=0).max() > _MAX_PEAK_SEPARATION * max(width, 2):
            raise InputError(
                f"{self.name} has {peak_count} separate peaks, so it holds many PSFs or stars; "
                "cut out one, or give the width of a stamp as STMPSIZE"
            )


def read_psf_image(path: StrPath, band: str | None = None, pixel_scale: float | None = None) -> PsfImage:
    """Read the PSF in `path`. `band` selects one of several, and `pixel_scale` is that of the image, in arcsec."""
    with ExitStack() as exit_stack:
        extension = open_image_file(path, exit_stack).select_extension([ExtensionRole.PSF], band)
        return PsfImage.from_extension(extension, PsfTarget(pixel_scale))


def _find_psf_centroid(psf: np.ndarray, min_window_sigma: float) -> np.ndarray:
    """Return the (column, row) of the Gaussian-windowed centroid, which is insensitive to the wings and the crop.

    The window has the σ of a Gaussian with the PSF's peak fraction, and at least `min_window_sigma` pixels.
    """
    sigma = max(math.sqrt(psf.sum() / psf.max() / (2 * np.pi)), min_window_sigma)
    coordinates = np.indices(psf.shape)[::-1].reshape(2, -1)
    values = np.maximum(psf.ravel(), 0)
    centroid = coordinates[:, values.argmax()].astype(float)
    is_near = (abs(coordinates - centroid[:, None]) <= 6 * sigma).all(0)
    coordinates, values = coordinates[:, is_near], values[is_near]
    for _ in range(100):
        weights = values * np.exp(-((coordinates - centroid[:, None]) ** 2).sum(0) / (2 * sigma**2))
        previous, centroid = centroid, coordinates @ weights / weights.sum()
        if abs(centroid - previous).max() < 1e-5:
            break
    return centroid


def resample_psf(psf: np.ndarray, transform: np.ndarray, subpixel_count: int = 1) -> np.ndarray:
    """Resample `psf` onto an image's pixel grid with a quintic spline: its scale, orientation and centroid.

    Args:
        psf: The PSF on its own grid.
        transform: The (2, 2) matrix that maps a (column, row) offset in image pixels to PSF pixels.
        subpixel_count: The number of samples averaged along each axis of an image pixel. Use 1 if `psf` already
            includes the pixel response.

    Returns:
        A square array with an odd side length and a sum of 1, whose centroid is at its central pixel.
    """
    psf = np.asarray(psf, float)
    if abs(transform - transform.round()).max() < DISTORTION_TOLERANCE * abs(transform).max():
        transform = transform.round()
    oversampling = math.sqrt(abs(np.linalg.det(transform)))
    centroid = _find_psf_centroid(psf, max(oversampling, 1))
    if abs(centroid - centroid.round()).max() < CENTROID_TOLERANCE * oversampling:
        centroid = centroid.round()
    half_width = int(max(*centroid, *(np.array(psf.shape[::-1]) - 1 - centroid)) / oversampling + 0.49)
    side_length = 2 * half_width + 1
    offsets = (np.arange(side_length * subpixel_count) + 0.5) / subpixel_count - side_length / 2
    columns, rows = np.tensordot(transform, np.meshgrid(offsets, offsets), 1) + centroid[:, None, None]
    samples = ndimage.map_coordinates(psf, [rows, columns], order=5, mode="grid-constant")
    resampled = samples.reshape(side_length, subpixel_count, side_length, subpixel_count).sum((1, 3))
    return resampled / resampled.sum()


def sample_at_pixel_centres(kernel: np.ndarray, supersampling: int) -> np.ndarray:
    """Sample a supersampled `kernel` with odd side lengths at the detector pixel centres, and normalise it."""
    rows, columns = (slice(length // 2 % supersampling, None, supersampling) for length in kernel.shape)
    psf = kernel[rows, columns].astype(float)
    return psf / psf.sum()


def build_gaussian_mixture_psf(
    core_sigma: float, gaussians: GaussianMixture, supersampling: int, max_half_width: int
) -> np.ndarray:
    """Build the effective PSF of `gaussians`, cropped to `max_half_width` detector pixels around its centre.

    `core_sigma` is in subpixels, and `supersampling` must be odd.
    """
    fractions, sigma_ratios = np.transpose(gaussians)
    taps = compute_gaussian_taps(core_sigma * sigma_ratios, supersampling)
    crop = max(taps.shape[1] // 2 - max_half_width * supersampling, 0)
    taps = taps[:, crop : taps.shape[1] - crop]
    return sample_at_pixel_centres((fractions * taps.T) @ taps, supersampling)


def compute_effective_variances(core_sigma: float, gaussians: GaussianMixture) -> list[tuple[float, float]]:
    """Compute (flux fraction, variance in pixels²) of each Gaussian. The pixel response adds 1/12 to the variance."""
    return [(fraction, (core_sigma * sigma_ratio) ** 2 + 1 / 12) for fraction, sigma_ratio in gaussians]


def fit_psf_fwhm(psf: np.ndarray, gaussians: GaussianMixture = ((1.0, 1.0),)) -> float:
    """Fit `gaussians` to an effective `psf`. Return the core's FWHM in pixels, excluding the pixel response."""
    peak = np.unravel_index(psf.argmax(), psf.shape)
    window = tuple(slice(max(index - FWHM_FIT_HALF_WIDTH, 0), index + FWHM_FIT_HALF_WIDTH + 1) for index in peak)
    core = psf[window] / psf.max()
    rows, columns = (np.indices(psf.shape)[axis][window] - peak[axis] for axis in (0, 1))

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        row, column, sigma, flux = parameters
        radius_squared = (rows - row) ** 2 + (columns - column) ** 2
        model = flux * sum(
            fraction / variance * np.exp(-radius_squared / (2 * variance))
            for fraction, variance in compute_effective_variances(sigma, gaussians)
        )
        return ((model - core) / np.sqrt(abs(core) + 0.01)).ravel()

    _, _, sigma, _ = least_squares(compute_residuals, [0, 0, 1, 1]).x
    return float(abs(sigma) / SIGMA_PER_FWHM)
