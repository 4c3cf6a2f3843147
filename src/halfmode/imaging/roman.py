"""Read the arrays and metadata of a Roman ASDF file: a level 2 exposure or a level 3 coadd.

The tree follows the schemas wfi_image, wfi_mosaic and l3_wcsinfo of rad 1.2 (STScI). Only the `asdf` package is needed.
"""

import math
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from halfmode.imaging.containers import ArrayMember
from halfmode.imaging.instrument_table import load_instrument_table
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors

_ARRAY_KEYS = "data", "err", "weight", "dq"
_EXPOSURE_KEYS = (
    "coadd_info.exposure_time",
    "basic.mean_exposure_time",
    "exposure.effective_exposure_time",
    "exposure.exposure_time",
)
_MEGAJANSKY_AB_MAGNITUDE = -6.1


def _get_first_value(tree: Any, *dotted_keys: str) -> Any:
    """Return the value of the first of `dotted_keys` that exists, without its unit if it is a quantity, or None."""
    for dotted_key in dotted_keys:
        node = tree
        for key in dotted_key.split("."):
            node = node.get(key) if isinstance(node, Mapping) else None
        if node is not None:
            return node.get("value", node) if isinstance(node, Mapping) else getattr(node, "value", node)
    return None


def _build_wcs_keywords(wcsinfo: Any, shape: tuple[int, ...]) -> dict[str, object]:
    """Convert a coadd's `wcsinfo` to a FITS WCS. A cut-out has its parent's `wcsinfo`, and gets only the scale."""
    scale_degrees = _get_first_value(wcsinfo, "pixel_scale_ref", "pixel_scale")
    if scale_degrees is None:
        return {}
    keywords: dict[str, object] = {"PIXSCALE": 3600 * scale_degrees}
    ra, dec, column, row, rotation = (
        _get_first_value(wcsinfo, key) for key in ("ra_ref", "dec_ref", "x_ref", "y_ref", "rotation_matrix")
    )
    stated_shape = _get_first_value(wcsinfo, "image_shape", "pixel_shape", "shape") or shape
    if any(value is None for value in (ra, dec, column, row, rotation)) or sorted(stated_shape) != sorted(shape):
        return keywords
    keywords |= {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "RADESYS": "ICRS", "CRVAL1": ra, "CRVAL2": dec}
    keywords |= {"CRPIX1": column + 1, "CRPIX2": row + 1}
    matrix = scale_degrees * np.reshape(rotation, (2, 2))
    return keywords | {f"CD{i + 1}_{j + 1}": float(value) for (i, j), value in np.ndenumerate(matrix)}


def _build_keywords(node: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, object]:
    """Translate the metadata of the `roman` node to FITS keywords."""
    meta = node.get("meta")
    keywords: dict[str, object] = {
        "TELESCOP": "ROMAN",
        "FILTER": _get_first_value(meta, "instrument.optical_element", "basic.optical_element"),
        "EXPTIME": _get_first_value(meta, *_EXPOSURE_KEYS),
    }
    is_exposure = "dq" in node
    if not is_exposure:
        return keywords | {"BUNIT": "MJy/sr"} | _build_wcs_keywords(_get_first_value(meta, "wcsinfo"), shape)
    optics = load_instrument_table().instruments["WFI"].optics
    assert optics is not None
    pixel_area = _get_first_value(meta, "photometry.pixel_area", "photometry.pixelarea_steradians") or 0  # sr
    keywords["PIXSCALE"] = 3600 * math.degrees(math.sqrt(pixel_area)) if pixel_area > 0 else optics.pixel_scale
    if _get_first_value(meta, "cal_step.flux") == "COMPLETE":
        return keywords | {"BUNIT": "MJy/sr"}
    conversion = _get_first_value(meta, "photometry.conversion_megajanskys") or 0  # MJy/sr per DN/s
    if pixel_area > 0 and conversion > 0:
        keywords["MAGZERO"] = _MEGAJANSKY_AB_MAGNITUDE - 2.5 * math.log10(conversion * pixel_area)
    return keywords | {"BUNIT": "DN/s"}


def open_roman_file(path: Path, exit_stack: ExitStack) -> tuple[dict[str, object], list[ArrayMember]]:
    """Open `path` until `exit_stack` closes. Return its metadata as FITS keywords, and its arrays."""
    try:
        import asdf
        from yaml import YAMLError
    except ImportError:
        raise InputError(f"{path} is an ASDF file; install halfmode[asdf] to read it") from None
    with translate_read_errors(path, "a Roman ASDF file"), warnings.catch_warnings():
        warnings.simplefilter("ignore", asdf.exceptions.AsdfWarning)  # Roman's own tags are read as plain mappings
        try:
            raw_node = asdf.util.load_yaml(path).get("roman")
            if _get_first_value(raw_node, "data") is None:
                raise ValueError("it has no roman.data; save the image as FITS")
            if any(isinstance(_get_first_value(raw_node, f"{key}.source"), str) for key in _ARRAY_KEYS):
                raise ValueError("its arrays are in other files; join them with `asdftool implode`")
            node = exit_stack.enter_context(asdf.open(path, memmap=True, lazy_tree=True))["roman"]
            arrays = {key: array for key in _ARRAY_KEYS if (array := _get_first_value(node, key)) is not None}
        except (YAMLError, asdf.ValidationError) as error:
            raise ValueError(str(error).splitlines()[0]) from error
        members = [ArrayMember(key, tuple(array.shape), array.__getitem__) for key, array in arrays.items()]
        keywords = _build_keywords(raw_node, members[0].shape)
    return {keyword: value for keyword, value in keywords.items() if value is not None}, members
