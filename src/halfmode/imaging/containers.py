"""Low-level access to FITS and npz files, and the role of each array in them.

A corrupt or oversized file raises an `InputError` that names it. npz files in the layout of Project Dinos are
recognised.
"""

import gzip
import os
import re
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache, partial
from math import prod
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from halfmode.imaging.noise import compute_noise_variance
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors


class ExtensionRole(StrEnum):
    """What an image extension contains."""

    SCIENCE = "image"
    NOISE = "noise map"
    VARIANCE = "variance map"
    WEIGHT = "weight map"
    FLAGS = "map of flags"
    APERTURE = "mask"  # true for the pixels to use
    PSF = "PSF"
    OTHER = "other"


# The label suffixes that archives use, as regular expressions. The first role that matches applies.
_ROLE_SUFFIXES = {
    ExtensionRole.OTHER: "VAR_POISSON|VAR_RNOISE|VAR_FLAT|CTX|CON|CONTEXT|AREA|EXP|EXPMAP|EXPOSURE"
    "|EXPOSURE_TIME|TIME|SAMP|NEXP|SEG|SEGMAP|SEGMENTATION|BKG|BACKGROUND|SKY|WCSDVARR|D2IMARR|MASKBITS",
    ExtensionRole.NOISE: "ERR|ERROR|RMS|NOISE|SIGMA|UNCERT",
    ExtensionRole.WEIGHT: "WHT|WGT|WEIGHTS?|INVVAR|IVAR|IVM",
    ExtensionRole.VARIANCE: "VAR|VARIANCE",
    ExtensionRole.FLAGS: "DQ|MASK|MSK|FLAGS?|FLG",
    ExtensionRole.PSF: "PSF|OVERSAMP|OVERDIST|DET_SAMP|DET_DIST",
    ExtensionRole.SCIENCE: "SCI|SCIENCE|IMAGE|IMG|FLUX|BGSUB|DATA|PRIMARY",
}
_ROLE_PATTERNS = {
    role: re.compile(rf"(?:(.*)[-_. ])?(?:{suffixes})(?:[-_ ]?MAP)?") for role, suffixes in _ROLE_SUFFIXES.items()
}


def parse_extension_label(label: str) -> tuple[ExtensionRole | None, str]:
    """Split a label such as VIS_RMS into (role, upper-case prefix). The role is None if no suffix matches."""
    for role, pattern in _ROLE_PATTERNS.items():
        if match := pattern.fullmatch(label.upper()):
            return role, match[1] or ""
    return None, label.upper()


MAX_PIXELS = 500_000_000
MAX_DECOMPRESSED_BYTES = 20 * 10**9
# A gzip stream has no random access, so a file above this size is decompressed once and reused for every window.
LARGE_GZIP_BYTES = 10**6
_decompression_lock = threading.Lock()
_FORMAT_SIGNATURES = {
    "ASDF": (b"#ASDF",),
    "HDF5": (b"\x89HDF",),
    "PNG": (b"\x89PNG",),
    "JPEG": (b"\xff\xd8\xff",),
    "TIFF": (b"II*\x00", b"MM\x00*"),
    "PDF": (b"%PDF",),
    "HTML or XML": (b"<",),
    "DS9 region": (b"# Region",),
}


def validate_pixel_count(path: Path, pixel_count: int) -> None:
    """Raise `InputError` if reading `pixel_count` pixels of `path` would exceed `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise InputError(f"{path} has {pixel_count:,} pixels, past the limit of {MAX_PIXELS:,}; crop it")


@contextmanager
def translate_fits_errors(path: Path) -> Iterator[None]:
    """Turn astropy's read errors into an `InputError` that names `path`, and suppress its warnings."""
    with translate_read_errors(path, "an image"), warnings.catch_warnings():
        # Archive headers violate the FITS standard harmlessly. A truncated file still raises when it is read.
        warnings.simplefilter("ignore", AstropyWarning)
        try:
            yield
        except (fits.VerifyError, AttributeError) as error:
            raise ValueError(f"a header is corrupt: {error}") from error
        except OSError as error:
            if "SIMPLE" not in str(error):
                raise
            # astropy's message recommends one of its own options.
            raise ValueError("it does not start with a FITS header; save the image as FITS, npy or npz") from error


def detect_foreign_format(path: Path) -> str | None:
    """Return the name of the format of `path` if its first bytes are those of a common format other than FITS."""
    with translate_read_errors(path, "an image"), path.open("rb") as file:
        signature = file.read(16)
    return next((name for name, prefixes in _FORMAT_SIGNATURES.items() if signature.startswith(prefixes)), None)


class _DecompressedFile:
    """A temporary decompressed copy of a gzip file, deleted when this object is garbage-collected."""

    def __init__(self, gzip_path: Path) -> None:
        descriptor, self.name = tempfile.mkstemp(".fits", "halfmode-")
        weakref.finalize(self, os.unlink, self.name)
        with os.fdopen(descriptor, "wb") as output, gzip.open(gzip_path) as stream:
            while block := stream.read(2**22):
                output.write(block)
                if output.tell() > MAX_DECOMPRESSED_BYTES:
                    raise InputError(
                        f"{gzip_path} decompresses to over {MAX_DECOMPRESSED_BYTES // 10**9} GB; gunzip it first"
                    )


@lru_cache(8)
def _get_decompressed_file(path: Path, file_version: tuple[int, int]) -> _DecompressedFile:
    """`file_version` is (mtime in ns, size). It is part of the cache key, so a modified file is decompressed again."""
    return _DecompressedFile(path)


@contextmanager
def open_validated_hdus(path: Path) -> Iterator[fits.HDUList]:
    """Open a FITS file and validate its HDU sizes. The caller must wrap its reads in `translate_fits_errors`."""
    with translate_fits_errors(path):
        file_status, decompressed = path.stat(), None
        if path.suffix.lower() == ".gz" and file_status.st_size > LARGE_GZIP_BYTES:
            with _decompression_lock:
                decompressed = _get_decompressed_file(path.resolve(), (file_status.st_mtime_ns, file_status.st_size))
        hdus = fits.open(path if decompressed is None else decompressed.name)
    try:
        with translate_fits_errors(path):
            # With a negative size, astropy re-reads the same header in an infinite loop.
            if any(hdu.size < 0 or min(getattr(hdu, "shape", ()), default=0) < 0 for hdu in hdus):
                raise ValueError("a header gives a negative size")
        yield hdus
    finally:
        hdus.close()


@contextmanager
def open_fits(path: Path) -> Iterator[fits.HDUList]:
    """Open a FITS file, with `translate_fits_errors` active for the duration of the `with` block."""
    with open_validated_hdus(path) as hdus, translate_fits_errors(path):
        yield hdus


_FITS_KEYWORD_BY_NPZ_KEY = {
    "pixel_scale": "PIXSCALE",
    "band": "FILTER",
    "instrument": "INSTRUME",
    "ab_zeropoint": "MAGZERO",
    "median_exposure": "EXPTIME",
    "z_lens": "ZLENS",
    "z_source": "ZSOURCE",
    "theta_E": "THETA_E",
}
_DINOS_ROLES = {
    "image": ExtensionRole.SCIENCE,
    "lens_light_subtracted": ExtensionRole.SCIENCE,
    "mask": ExtensionRole.APERTURE,
}
_DINOS_KEYS = {"image", "background_rms", "exposure_time", "transform_pix2angle"}
_DINOS_POSITION_KEYS = ("center_x", "center_y"), ("ra_at_xy_0", "dec_at_xy_0"), ("ra_shift", "dec_shift")


@dataclass(frozen=True)
class ArrayMember:
    """One array of an npz or ASDF file, read on demand. `role` is None unless the Dinos layout determines it."""

    key: str
    shape: tuple[int, ...]
    read_slice: Callable[[tuple[int | slice, ...]], np.ndarray]
    role: ExtensionRole | None = None


def _is_dinos_archive(archive: NpzFile) -> bool:
    return set(archive.files) >= _DINOS_KEYS


def _read_member_shape(archive: NpzFile, key: str) -> tuple[int, ...]:
    """Read the shape of the array `key` from its npy header, without loading the data."""
    assert archive.zip is not None
    with archive.zip.open(f"{key}.npy") as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        return read_header(stream)[0]


def _read_member_slice(path: Path, archive: NpzFile, key: str, index: tuple[int | slice, ...]) -> np.ndarray:
    validate_pixel_count(path, prod(_read_member_shape(archive, key)))
    return archive[key][index]


def _compute_dinos_variance(path: Path, archive: NpzFile, index: tuple[int | slice, ...]) -> np.ndarray:
    """Compute the variance map from the background rms and the exposure map. NaN where the exposure is not positive."""
    image, exposure = (_read_member_slice(path, archive, key, index) for key in ("image", "exposure_time"))
    return compute_noise_variance(image, archive["background_rms"], np.where(exposure > 0, exposure, np.nan))


def list_npz_members(path: Path, archive: NpzFile) -> list[ArrayMember]:
    """List the arrays of `archive`. A Dinos archive gains a derived variance map."""
    roles = _DINOS_ROLES if _is_dinos_archive(archive) else {}
    members = [
        ArrayMember(
            key, _read_member_shape(archive, key), partial(_read_member_slice, path, archive, key), roles.get(key)
        )
        for key in archive
    ]
    if not _is_dinos_archive(archive):
        return members
    variance = ArrayMember(
        "variance",
        _read_member_shape(archive, "image"),
        partial(_compute_dinos_variance, path, archive),
        ExtensionRole.VARIANCE,
    )
    return [*members, variance]


def read_npz_keywords(archive: NpzFile) -> dict[str, object]:
    """Read the scalars of `archive` as FITS keywords.

    For a Dinos archive, add the unit, and the lens centre in pixels as LENSCOL and LENSROW.
    """
    scalar_keys = (key for key in _FITS_KEYWORD_BY_NPZ_KEY if key in archive and _read_member_shape(archive, key) == ())
    keywords = {_FITS_KEYWORD_BY_NPZ_KEY[key]: archive[key].item() for key in scalar_keys}
    if _is_dinos_archive(archive):
        keywords["BUNIT"] = "electron/s"
        if all(key in archive for pair in _DINOS_POSITION_KEYS for key in pair):
            centre, origin, shift = (np.array([archive[key] for key in pair]) for pair in _DINOS_POSITION_KEYS)
            pixel_position = np.linalg.solve(archive["transform_pix2angle"], centre - origin - shift)
            keywords["LENSCOL"], keywords["LENSROW"] = pixel_position.tolist()
    return keywords
