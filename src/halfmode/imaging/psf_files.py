"""The conventions of PSF files: grids of stamps, and the keywords that give a pixel scale and an orientation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from halfmode.imaging.containers import open_fits
from halfmode.imaging.extensions import ImageExtension
from halfmode.imaging.headers import Header
from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import warn_once

if TYPE_CHECKING:
    from astropy.coordinates import SkyCoord

_OVERSAMPLING_KEYWORDS = "OVERSAMP", "OVERSAMPLING", "OVSAMP", "SUBSAMP", "DET_SAMP"
# The standard effective PSFs of HST and JWST, which have NXPSFS, do not record their oversampling.
_STDPSF_OVERSAMPLING = 4
# Stamps whose position is unknown are averaged if none differs from the mean by more than this fraction of its peak.
STAMP_TOLERANCE = 0.05
_MAX_COMPARED_STAMPS_PER_AXIS = 32


@dataclass(frozen=True)
class PsfTarget:
    """The image that a PSF is read for. `pixel_scale` is in arcsec, and `position` is where the PSF is needed.

    `is_same_file` is true if the PSF is in the image's file, whose primary header then describes the image's grid.
    """

    pixel_scale: float | None = None
    header: Header | None = None
    position: SkyCoord | None = None
    is_same_file: bool = False


def derive_psf_geometry(extension: ImageExtension, target: PsfTarget) -> tuple[float | None, np.ndarray | None]:
    """Return the `pixel_scale` and `orientation` of a `PsfImage`. The extension's own cards take precedence."""
    header = extension.header.drop_inherited_cards()
    if not target.is_same_file and header.pixel_scale is None:
        header = extension.header
    return _derive_pixel_scale(header, target.pixel_scale), _derive_orientation(header, target.header)


def is_optical_psf(extension: ImageExtension) -> bool:
    """WebbPSF's oversampled extensions exclude the pixel response. Its grids, which have NUM_PSFS, include it."""
    header = extension.header
    is_oversampled = "PIXELSCL" in header and header.get_first_positive("OVERSAMP", lower_bound=1) is not None
    return is_oversampled and "DET_" not in extension.label.upper() and "NUM_PSFS" not in header


def _read_oversampling(header: Header) -> tuple[str, float] | None:
    """Return (keyword, PSF pixels per detector pixel), or None if `header` states no oversampling."""
    for keyword in _OVERSAMPLING_KEYWORDS:
        if factor := header.get_first_positive(keyword):
            return keyword, factor
    if step := header.get_first_positive("PSF_SAMP"):  # PSFEx
        return "PSF_SAMP", 1 / step
    return ("NXPSFS", _STDPSF_OVERSAMPLING) if "NXPSFS" in header else None


def _derive_pixel_scale(header: Header, image_pixel_scale: float | None) -> float | None:
    """Return the PSF's pixel scale in arcsec, or None if it is that of the image."""
    keyword, factor = _read_oversampling(header) or ("", 1.0)
    if (pixel_scale := header.pixel_scale) is not None:
        # WebbPSF defines PIXELSCL as the scale of the array. Other writers may record the detector's.
        has_image_scale = image_pixel_scale is not None and abs(pixel_scale / image_pixel_scale - 1) < 0.01
        if factor != 1 and has_image_scale and "PIXELSCL" not in header:
            raise InputError(
                f"{header.name}: the PSF's sampling is ambiguous: its pixel scale is the image's, {pixel_scale:.4g}″, "
                f"but {keyword} implies {pixel_scale / factor:.4g}″; correct or remove one of them"
            )
        return pixel_scale
    field_width, pixel_count = header.get_first_positive("FOV"), header.get_first_positive("FOVPIXEL")
    if keyword and field_width and pixel_count:
        return field_width / pixel_count / factor
    if factor == 1:
        return None
    if image_pixel_scale is None:
        raise InputError(
            f"{header.name}: {keyword} implies an oversampling of {factor:g}, but the PSF has no pixel scale; "
            f"add PIXSCALE, the detector's pixel scale in arcsec divided by {factor:g}"
        )
    return image_pixel_scale / factor


def _derive_orientation(header: Header, image_header: Header | None) -> np.ndarray | None:
    """Return `PsfImage.orientation`, or None unless both headers state the directions of their axes."""
    if image_header is None or (psf_axes := header.sky_axes) is None:
        return None
    if (image_axes := image_header.sky_axes) is None:
        warn_once(
            "a PSF has a WCS and its image has none, so the orientation is ambiguous; their axes are taken as equal"
        )
        return None
    assert header.wcs is not None and image_header.wcs is not None
    frames = {wcs.wcs.lngtyp for wcs in (header.wcs, image_header.wcs) if wcs.has_celestial}
    if len(frames) > 1:
        raise InputError(
            f"{header.name}: the PSF's orientation is ambiguous: its WCS and the image's use different coordinates "
            f"({' and '.join(sorted(frames))}); convert one, or remove the PSF's WCS if their axes are equal"
        )
    return np.linalg.solve(psf_axes, image_axes)


def read_psf_stamp(extension: ImageExtension, target: PsfTarget) -> np.ndarray:
    """Read one PSF from an image, a cube of PSFs, or a Euclid mosaic of PSFs that are STMPSIZE pixels wide."""
    if len(extension.shape) > 2:
        return _compute_mean_stamp(extension.read().reshape(-1, *extension.shape[-2:]), extension.name, "a cube")
    size = int(extension.header.get_first_positive("STMPSIZE", lower_bound=1) or max(extension.shape))
    if max(extension.shape) < 2 * size:
        return extension.read()
    if target.position is not None and (centre := _find_nearest_stamp(extension, target.position)) is not None:
        # The table may count pixels from 0 or from 1. The correct origin puts the peak at the stamp's centre.
        corners = (np.maximum(np.round(centre).astype(int) - origin - size // 2, 0) for origin in (0, 1))
        stamps = [extension.read((slice(row, row + size), slice(column, column + size))) for row, column in corners]
        if stamps := [stamp for stamp in stamps if stamp.shape == (size, size)]:
            return max(stamps, key=lambda stamp: stamp[size // 2, size // 2])
    row_count, column_count = (min(length // size, _MAX_COMPARED_STAMPS_PER_AXIS) for length in extension.shape)
    mosaic = extension.read((slice(0, row_count * size), slice(0, column_count * size)))
    tiles = mosaic.reshape(row_count, size, column_count, size).swapaxes(1, 2).reshape(-1, size, size)
    return _compute_mean_stamp(tiles, extension.name, f"a grid with STMPSIZE = {size}")


def _find_nearest_stamp(extension: ImageExtension, position: SkyCoord) -> tuple[float, float] | None:
    """Return the (row, column) of the stamp nearest to `position`, or None if the file has no table of stamps."""
    from astropy.coordinates import SkyCoord

    with open_fits(extension.path) as hdus:
        for hdu in hdus:
            column_names = {name.lower() for name in hdu.columns.names} if hasattr(hdu, "columns") else set()
            if column_names >= {"ra", "dec", "x_center", "y_center"} and len(table := hdu.data):
                index = np.nanargmin(SkyCoord(table["ra"], table["dec"], unit="deg").separation(position).degree)
                return float(table["y_center"][index]), float(table["x_center"][index])
    return None


def _compute_mean_stamp(stamps: np.ndarray, name: str, layout: str) -> np.ndarray:
    """Average the non-empty `stamps` (N, rows, columns). Raise `InputError` if they differ."""
    fluxes = stamps.sum((1, 2), keepdims=True)
    is_filled = fluxes.ravel() > 0
    if is_filled.any():
        stamps = stamps[is_filled] / fluxes[is_filled]
        mean = stamps.mean(0)
        if abs(stamps - mean).max() <= STAMP_TOLERANCE * mean.max():
            return mean
    raise InputError(
        f"{name} holds many different PSFs, as {layout}, and the one at the target is ambiguous; "
        "save that PSF to a file of its own"
    )
