"""Read and write single images without auxiliary maps, and build the headers of halfmode's FITS outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.io import fits

from halfmode.imaging.containers import MAX_PIXELS
from halfmode.imaging.psf_models import read_psf_image
from halfmode.imaging.reader import open_image
from halfmode.runtime.file_format import build_format_header
from halfmode.runtime.outputs import StrPath, write_atomically

__all__ = ["MAX_PIXELS", "Image", "read_image", "read_psf_image", "write_image"]


@dataclass(frozen=True)
class Image:
    """Pixel values in the file's unit, as native float32 of shape (..., rows, columns). `pixel_scale` is in arcsec."""

    name: str
    pixels: np.ndarray
    pixel_scale: float | None


def read_image(path: StrPath) -> Image:
    """Read the science image of a FITS, npy or npz file, without masking or unit conversion."""
    with open_image(path) as image:
        return Image(image.name, image.extension.read(), image.pixel_scale)


def build_fits_header(file_type: str, cards: Mapping[str, Any]) -> fits.Header:
    """Build a header with the file type, the versions and `cards`. Strings are escaped to printable ASCII."""
    format_header = build_format_header(file_type)
    header = fits.Header({"HMKIND": file_type, "HMFORMAT": format_header["format_version"]})
    header["HMVERS"] = format_header["halfmode_version"]
    for keyword, card in cards.items():
        header[keyword] = card.encode("unicode_escape").decode() if isinstance(card, str) else card
    return header


def write_image(
    path: StrPath, pixels: np.ndarray, file_type: str, cards: Mapping[str, Any], overwrite: bool = False
) -> None:
    """Write one image or cube atomically, as float32. `cards` maps a keyword to a value or to (value, comment)."""
    header = build_fits_header(file_type, cards)
    with write_atomically(path, overwrite) as temporary_path:
        fits.writeto(temporary_path, np.asarray(pixels, np.float32), header)
