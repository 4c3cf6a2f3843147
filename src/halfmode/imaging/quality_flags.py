"""Decode a map of quality flags into a mask of bad pixels, by the convention of its instrument."""

import re
from functools import reduce
from operator import or_

import numpy as np

from halfmode.imaging.extensions import ImageExtension
from halfmode.imaging.headers import Header
from halfmode.imaging.instrument_table import find_instrument_spec, load_instrument_table
from halfmode.runtime.progress import warn_once

_MAX_BIT_COUNT = 63
_DO_NOT_USE_FLAG = 1


def _read_mask_planes(header: Header) -> dict[str, int]:
    """Read {name: flag value} of the planes that `header` defines, in the conventions of HSC and Rubin."""
    planes = {}
    for keyword in (keyword for cards in header.layers for keyword in cards):
        if keyword.startswith("MP_"):
            name, bit, value = keyword.removeprefix("MP_"), header.get_number(keyword), None
        elif match := re.fullmatch(r"MSKN(\d+)", keyword):
            name, bit, value = header.get_text(keyword), int(match[1]), header.get_number(f"MSKM{match[1]}")
        else:
            continue
        if value is not None and 0 < value < 2**_MAX_BIT_COUNT:
            planes[name.upper()] = int(value)
        elif bit is not None and 0 <= bit < _MAX_BIT_COUNT:
            planes[name.upper()] = 1 << int(bit)
    return planes


def _find_bad_flags(extension: ImageExtension, instrument: str | None) -> tuple[int, ...] | None:
    """Return the flag values that exclude a pixel, or None if the convention is unknown."""
    table = load_instrument_table()
    if planes := _read_mask_planes(extension.header):
        return tuple(value for name, value in planes.items() if name in table.bad_mask_planes)
    if extension.label.upper().endswith("MASK"):  # the user's own: the pipelines in the table use other labels
        return None
    if (spec := find_instrument_spec(instrument)) and spec.bad_flags:
        return spec.bad_flags
    return table.telescope_bad_flags.get(extension.header.get_text("TELESCOP").upper())


def has_flag_convention(extension: ImageExtension, instrument: str | None) -> bool:
    """Whether any value in `extension` can exclude a pixel."""
    return extension.label.upper().endswith("DQ") or _find_bad_flags(extension, instrument) is not None


def decode_bad_pixels(flags: np.ndarray, extension: ImageExtension, instrument: str | None) -> np.ndarray:
    """Return true where the integer `flags`, read from `extension`, exclude a pixel.

    If the convention is unknown, only bit 0 of a DQ extension excludes a pixel, and other flags cause a warning.
    """
    label = extension.label.upper()
    if (bad_flags := _find_bad_flags(extension, instrument)) is not None:
        return (flags & reduce(or_, bad_flags, 0)) != 0
    bitmask = _DO_NOT_USE_FLAG if label.endswith("DQ") else 0
    if (flags & ~bitmask).any():
        warn_once(
            f"the extension {label or extension.hdu_index} has flags of an unknown convention, which are ignored; "
            "set instrument, or give the extension as mask, with mask_use"
        )
    return (flags & bitmask) != 0
