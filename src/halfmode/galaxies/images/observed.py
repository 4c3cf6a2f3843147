"""Observed galaxy images: reading with unit, pixel scale, distance and PSF; noise and flux measurement; inpainting.

Pixels without data are NaN.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from halfmode.galaxies.images.camera import (
    COUNT_RATE,
    JANSKY,
    LUMINOSITY,
    RedshiftDistance,
    compute_jansky_per_count,
    read_psf,
)
from halfmode.imaging.extensions import FULL_WINDOW, Window, get_window_origin
from halfmode.imaging.flux import JANSKY_AB_MAGNITUDE
from halfmode.imaging.noise_estimation import compute_second_differences
from halfmode.imaging.psf import resample_image
from halfmode.imaging.reader import Stated, TelescopeImage, open_image
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath

_SIGMA_PER_MAD = 1.4826
# In pixels. At this lag, the noise correlation from drizzling and resampling is negligible.
_DIFFERENCE_LAG = 2


# The maximum side length and the field of view of mock images that imitate a reference image (`--like`).
MAX_REFERENCE_PIXELS, REFERENCE_FIELD_KPC = 256, 100


@dataclass(frozen=True)
class GalaxyEntry:
    """A FITS image or cube of one galaxy. Fields that are set override its header.

    `zero_point` is the AB magnitude of a pixel value of 1. `pixel_scale` and `psf_fwhm` are in arcsec. `mask` is an
    image that is non-zero on the pixels to exclude, such as arcs and neighbours. `centre` is a zero-based (column,
    row).
    """

    path: StrPath
    redshift: float | None = None
    distance_mpc: float | None = None
    band: str | None = None
    zero_point: float | None = None
    pixel_scale: float | None = None
    psf: StrPath | None = None
    psf_fwhm: float | None = None
    mask: StrPath | None = None
    centre: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        limits = {"redshift": 15, "distance_mpc": 1e6, "zero_point": 50, "pixel_scale": 1e3, "psf_fwhm": 1e3}
        for name, limit in limits.items():
            value = getattr(self, name)
            if value is not None and not (0 < value <= limit or (value == 0 and name == "redshift")):
                raise InputError(f"{self.path}: {name} is {value}; it must be above 0 and at most {limit:g}")


@dataclass(frozen=True)
class ObservedGalaxy:
    """A section of an observed image, with its calibration.

    `pixels` (views, rows, columns) are in the file's unit, and NaN where masked or unexposed. `centre` is a (row,
    column) in `pixels`. `origin` is the (column, row) in the file of the section's first pixel. `luminosity_scale` is
    the pixel value of 1 erg/s/Hz. `is_noiseless` marks the model light of a lens fit.
    """

    name: str
    pixels: np.ndarray
    centre: tuple[float, float]
    distance: RedshiftDistance | None
    luminosity_scale: float
    pixel_kpc: float
    psf_fwhm_kpc: float
    band: str | None
    origin: tuple[int, int]
    is_noiseless: bool = False

    @property
    def centre_in_file(self) -> tuple[float, float]:
        """The galaxy's centre as a (column, row) of the file."""
        (row, column), (origin_column, origin_row) = self.centre, self.origin
        return float(column + origin_column), float(row + origin_row)


def read_observed_galaxy(entry: GalaxyEntry, field_kpc: float = REFERENCE_FIELD_KPC) -> ObservedGalaxy:
    """Read the image of `entry`. If `entry.centre` is set, read only a section that covers `field_kpc`."""
    header_overrides = Stated(
        mask=entry.mask, mask_use=False, pixel_scale=entry.pixel_scale, zero_point=entry.zero_point, filter=entry.band
    )
    with open_image(entry.path, header_overrides) as image:
        if len(image.shape) > 3 or min(image.shape[-2:]) < 8:
            raise InputError(f"{image.name} has the shape {image.shape}; an image or a cube of views is needed")
        image.header.validate_square_pixels()
        entry = replace(
            entry,
            redshift=_get_first_defined(entry.redshift, image.header.get_number("REDSHIFT")),
            distance_mpc=_get_first_defined(
                entry.distance_mpc, None if entry.redshift else image.header.get_number("DISTMPC")
            ),
            pixel_scale=image.pixel_scale,
        )
        distance = RedshiftDistance.from_redshift(entry.redshift, entry.distance_mpc)
        pixel_kpc = _compute_pixel_kpc(image, distance)
        window = _compute_read_window(entry, image, max(field_kpc / pixel_kpc, MAX_REFERENCE_PIXELS))
        pixels, origin = _read_masked_pixels(image, window), get_window_origin(window)
        return ObservedGalaxy(
            image.name,
            pixels,
            _find_centre(entry, image, pixels[0], origin),
            distance,
            _compute_luminosity_scale(image, distance),
            pixel_kpc,
            _compute_psf_fwhm_kpc(entry, image, pixel_kpc, distance),
            image.filter,
            origin,
        )


def _get_first_defined(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def _require_distance(image: TelescopeImage, distance: RedshiftDistance | None) -> RedshiftDistance:
    if distance is None:
        raise InputError(f"{image.name} has no REDSHIFT; give --redshift or --distance-mpc")
    return distance


def _compute_pixel_kpc(image: TelescopeImage, distance: RedshiftDistance | None) -> float:
    if image.pixel_scale:
        return image.pixel_scale * _require_distance(image, distance).kpc_per_arcsec
    if pixel_kpc := image.header.get_first_positive("PIXKPC"):
        return pixel_kpc
    raise InputError(f"{image.name} has no WCS or PIXSCALE; give --pixel-scale")


def _compute_read_window(entry: GalaxyEntry, image: TelescopeImage, half_width: float) -> Window:
    if entry.centre is None:
        return FULL_WINDOW
    (column, row), (rows, columns) = entry.centre, image.shape[-2:]
    if not (0 <= column < columns and 0 <= row < rows):
        raise InputError(f"{image.name}: the centre {entry.centre} lies outside its {columns} × {rows} pixels")
    return image.get_window((row, column), half_width)


def _read_masked_pixels(image: TelescopeImage, window: Window) -> np.ndarray:
    section = image.read_section(window)
    pixels = np.where(section.mask, section.pixels, np.nan).reshape(-1, *section.pixels.shape[-2:])
    if (np.isnan(pixels).mean((1, 2)) > 0.9).any():
        raise InputError(f"{image.name}: over 90% of it is masked, 0 or NaN; a mask value of 1 excludes a pixel")
    return pixels


def _find_centre(
    entry: GalaxyEntry, image: TelescopeImage, pixels: np.ndarray, origin: tuple[int, int]
) -> tuple[float, float]:
    """Return the (row, column) in `pixels` of `entry.centre`, else of a mock image's centre, else of the peak."""
    if entry.centre is not None:
        (column, row), (origin_column, origin_row) = entry.centre, origin
        return row - origin_row, column - origin_column
    if "HMKIND" in image.header:
        return (pixels.shape[0] - 1) / 2, (pixels.shape[1] - 1) / 2
    # Round to a pixel corner, as in mock images, so that equal pixel sizes need no interpolation.
    row, column = np.floor(find_central_peak(pixels)) + 0.5
    return row, column


def _compute_luminosity_scale(image: TelescopeImage, distance: RedshiftDistance | None) -> float:
    """Return the pixel value of 1 erg/s/Hz."""
    if image.flux_scale.luminosity is not None and image.header_overrides.zero_point is None:
        return 1 / image.flux_scale.luminosity
    if image.flux_scale.zero_point is None:
        raise InputError(
            f"{image.name}: its header has no flux calibration for BUNIT '{image.header.get_text('BUNIT')}'; "
            "give --zero-point, the AB magnitude of a pixel value of 1"
        )
    return _require_distance(image, distance).jansky_per_luminosity / compute_jansky_per_count(
        image.flux_scale.zero_point
    )


def _compute_psf_fwhm_kpc(
    entry: GalaxyEntry, image: TelescopeImage, pixel_kpc: float, distance: RedshiftDistance | None
) -> float:
    """Return the PSF's FWHM from the first available of `entry.psf`, `entry.psf_fwhm`, PSFFWHM and PSFKPC."""
    fwhm_arcsec = _get_first_defined(entry.psf_fwhm, image.header.get_number("PSFFWHM"))
    if entry.psf is not None:
        _, psf_pixel_arcsec, fwhm_pixels = read_psf(Path(entry.psf))
        if psf_pixel_arcsec is None:
            return fwhm_pixels * pixel_kpc
        fwhm_arcsec = fwhm_pixels * psf_pixel_arcsec
    if fwhm_arcsec is not None:
        return fwhm_arcsec * _require_distance(image, distance).kpc_per_arcsec
    if (fwhm_kpc := image.header.get_number("PSFKPC")) is not None:
        return fwhm_kpc
    raise InputError(f"{image.name} has no PSFFWHM or PSFKPC; give --psf FILE or --psf-fwhm ARCSEC")


def derive_camera_settings(entry: GalaxyEntry, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Derive camera settings that reproduce the band, pixels, PSF, depth and redshift of a reference image.

    An image of more than 256 pixels per side is cropped to 100 kpc or 256 pixels, whichever is larger, and binned to
    at most 256 pixels. `overrides` are the user's settings; only their keys are used.
    """
    observation, override_keys = read_observed_galaxy(entry), {key.lower() for key in overrides}
    if observation.band is None and not override_keys & {"band", "filter"}:
        raise InputError(f"{observation.name} has no FILTER; give --band")
    side_length = min(observation.pixels.shape[1:])
    if side_length > MAX_REFERENCE_PIXELS:
        side_length = min(side_length, max(round(REFERENCE_FIELD_KPC / observation.pixel_kpc), MAX_REFERENCE_PIXELS))
    binning = math.ceil(side_length / MAX_REFERENCE_PIXELS)
    pixels_per_side = side_length // binning // 2 * 2
    noise = (
        estimate_outer_noise(resample_image(observation.pixels[0], observation.centre, binning, pixels_per_side))
        / observation.luminosity_scale
    )
    settings: dict[str, Any] = {
        "band": observation.band,
        "pixels": pixels_per_side,
        "pixel_kpc": observation.pixel_kpc * binning,
        "unit": LUMINOSITY,
        "psf_fwhm_kpc": observation.psf_fwhm_kpc,
        "oversampling": 2 if pixels_per_side > 128 else 4,
    }
    if entry.psf is not None and binning == 1:
        settings["psf"] = str(entry.psf)
    if observation.distance:
        settings.update(
            redshift=observation.distance.redshift,
            distance_mpc=observation.distance.luminosity_distance_kpc / 1000,
            unit=JANSKY,
        )
        noise *= observation.distance.jansky_per_luminosity
        if override_keys & {"exposure", "blank_sky"}:  # both refer to the reference image's unit
            jansky_per_count = observation.distance.jansky_per_luminosity / observation.luminosity_scale
            settings.update(unit=COUNT_RATE, zero_point=JANSKY_AB_MAGNITUDE - 2.5 * np.log10(jansky_per_count))
            noise /= jansky_per_count
    return settings if "blank_sky" in override_keys else {**settings, "noise": noise}


def build_border_mask(size: int) -> np.ndarray:
    """Return the sky mask of a `size` × `size` image: true in the outer sixteenth along each edge."""
    edge_distances = np.minimum(np.arange(size), np.arange(size)[::-1])
    return np.minimum.outer(edge_distances, edge_distances) < max(size // 16, 1)


def compute_pixel_radii(shape: tuple[int, ...]) -> np.ndarray:
    """Return each pixel's distance from the centre of an image of `shape`."""
    rows, columns = (np.arange(length) - (length - 1) / 2 for length in shape)
    return np.hypot(rows[:, None], columns)


def _mask_inner_region(image: np.ndarray) -> np.ndarray:
    """Return `image` with NaN inside the median radius of its valid pixels."""
    radii = compute_pixel_radii(image.shape)
    return np.where(radii >= np.median(radii[np.isfinite(image)]), image, np.nan)


def estimate_outer_noise(image: np.ndarray) -> float:
    """Estimate the noise RMS in the outer half of `image` from second differences, which suppress smooth light.

    Stored models record the range of this exact statistic, so `estimate_noise` is not a substitute.
    """
    outer_region = _mask_inner_region(image.astype(float))
    differences = np.concatenate(
        [compute_second_differences(array, _DIFFERENCE_LAG).ravel() for array in (outer_region, outer_region.T)]
    )
    differences = abs(differences[np.isfinite(differences)])
    return float(_SIGMA_PER_MAD * np.median(differences) / np.sqrt(6)) if len(differences) else 0.0


def measure_total_flux(image: np.ndarray) -> float:
    """Return the sum of `image` after subtraction of the sky level, which is the median of its border."""
    return float(image.sum(dtype=float) - image.size * float(np.median(image[build_border_mask(len(image))])))


def measure_half_light_radius(image: np.ndarray) -> float:
    """Return the radius, in pixels, of the smallest centred circle that encloses half of `measure_total_flux`."""
    radii = compute_pixel_radii(image.shape).ravel()
    order = np.argsort(radii, kind="stable")
    enclosed_flux = np.cumsum(image.ravel()[order] - np.median(image[build_border_mask(len(image))]), dtype=float)
    return float(radii[order][np.argmax(enclosed_flux >= enclosed_flux[-1] / 2)])


def find_central_peak(image: np.ndarray) -> tuple[float, float]:
    """Return the (row, column) of the brightest extended source in the central third of `image`."""
    window = tuple(slice(length // 3, length - length // 3) for length in image.shape)
    central_region = image[window]
    if not np.isfinite(central_region).any():
        return (image.shape[0] - 1) / 2, (image.shape[1] - 1) / 2
    sky_subtracted = np.nan_to_num(central_region - np.nanmedian(central_region))
    smoothed = ndimage.gaussian_filter(ndimage.median_filter(sky_subtracted, 3), 1.5)
    labels, _ = ndimage.label(smoothed >= 0.8 * smoothed.max())
    row, column = np.mean(np.nonzero(labels == labels.flat[smoothed.argmax()]), axis=1)
    return float(row + window[0].start), float(column + window[1].start)


def fill_missing_pixels(image: np.ndarray, noise_rms: float, rng: np.random.Generator) -> np.ndarray:
    """Inpaint NaN pixels by point reflection about the centre, or else from the radial profile plus noise."""
    return fill_from_radial_profile(np.where(np.isfinite(image), image, image[::-1, ::-1]), noise_rms, rng)


def fill_from_radial_profile(image: np.ndarray, noise_rms: float, rng: np.random.Generator) -> np.ndarray:
    """Inpaint NaN pixels with the median radial profile plus noise."""
    filled = image.copy()
    is_missing = ~np.isfinite(filled)
    if is_missing.any():
        radii = compute_pixel_radii(image.shape)
        radial_bins = radii[~is_missing].astype(int)
        populated_bins = np.unique(radial_bins)
        profile = ndimage.median(filled[~is_missing], radial_bins, populated_bins)
        filled[is_missing] = np.interp(
            radii[is_missing], populated_bins + 0.5, profile
        ) + noise_rms * rng.standard_normal(is_missing.sum())
    return filled
