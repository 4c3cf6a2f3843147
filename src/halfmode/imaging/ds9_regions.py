"""Read masks and point positions from DS9 region files, in pixel or sky coordinates."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.imaging.headers import Header
from halfmode.imaging.observation import Observation
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import warn_once

if TYPE_CHECKING:
    from astropy.wcs import WCS

_PHYSICAL_FRAME = re.compile(r"(^|;)[ \t]*physical\b", re.IGNORECASE | re.MULTILINE)
# DS9's physical frame equals its image frame if these keywords are absent or have these values.
_IDENTITY_PHYSICAL_TRANSFORM = {"LTV1": 0, "LTV2": 0, "LTM1_1": 1, "LTM2_2": 1}


def is_region_file(path: StrPath) -> bool:
    return Path(path).suffix.lower() in (".reg", ".ds9")


def _read_regions(path: Path) -> tuple[list[Any], bool]:
    """Return the shapes in `path` without its text labels, and whether it uses the physical frame."""
    from astropy.utils.exceptions import AstropyUserWarning
    from regions import Regions, TextPixelRegion, TextSkyRegion

    with translate_read_errors(path, "a DS9 region file"), warnings.catch_warnings():
        # The parser skips an unsupported shape or frame with a warning, which would leave its pixels unmasked.
        warnings.simplefilter("error", AstropyUserWarning)
        text, physical_count = _PHYSICAL_FRAME.subn(r"\1image", path.read_text("utf-8-sig", errors="replace"))
        try:
            regions = Regions.parse(text, format="ds9")
        except Exception as error:  # the parser's own error classes derive from Exception
            raise ValueError(str(error).replace(", skipping.", "")) from error
    shapes = [region for region in regions if not isinstance(region, TextPixelRegion | TextSkyRegion)]
    if not shapes:
        raise InputError(f"{path} contains no regions; save them in DS9 format")
    return shapes, physical_count > 0


def _convert_to_pixel_region(region: Any, wcs: WCS | None, path: Path, image_name: str) -> Any:
    if not hasattr(region, "to_pixel"):
        return region
    if wcs is None or not wcs.has_celestial:
        raise InputError(f"{path} is in sky coordinates, but {image_name} has no WCS; save it in image coordinates")
    return region.to_pixel(wcs)


def read_region_mask(
    path: StrPath, header: Header, origin: tuple[int, int], shape: tuple[int, ...], use_interior: bool
) -> np.ndarray:
    """Rasterise a region file, and return true for the pixels to use.

    A pixel is inside a shape if its centre is. Shapes with DS9's exclude property are subtracted from the others.
    If every shape has that property, the pixels outside them are used, whatever `use_interior` is.

    Args:
        path: The region file.
        header: The header of the image on which the regions were drawn.
        origin: The (column, row) in that image of the result's first pixel.
        shape: The result's (rows, columns).
        use_interior: Whether the shapes enclose the pixels to use, or the pixels to exclude.
    """
    from regions import LinePixelRegion, PixCoord, PointPixelRegion

    path = Path(path)
    regions, is_physical = _read_regions(path)
    if is_physical and any(
        header.get_number(keyword) not in (None, value) for keyword, value in _IDENTITY_PHYSICAL_TRANSFORM.items()
    ):
        raise InputError(
            f"{path} is in physical coordinates, which LTV and LTM in {header.name} offset; "
            "save it in image or sky coordinates"
        )
    rows, columns = np.indices(shape) + np.reshape(origin[::-1], (2, 1, 1))
    included, excluded, has_included_shape = np.zeros(shape, bool), np.zeros(shape, bool), False
    for region in regions:
        region = _convert_to_pixel_region(region, header.wcs, path, header.name)
        is_included = bool(region.meta.pop("include", True))
        if isinstance(region, LinePixelRegion):
            raise InputError(f"{path} contains a line, which has no area; draw a box or a polygon")
        if isinstance(region, PointPixelRegion):
            interior = (columns == round(region.center.x)) & (rows == round(region.center.y))
        else:
            interior = region.contains(PixCoord(columns, rows))
        (included if is_included else excluded)[interior] = True
        has_included_shape |= is_included
    return (included & ~excluded) == use_interior if has_included_shape else ~excluded


def read_region_positions(path: StrPath, observation: Observation) -> np.ndarray:
    """Read the centres of the points, circles, ellipses and boxes in a DS9 region file, in the file's order.

    Args:
        path: A region file, in sky coordinates or in the pixel coordinates of the file of `observation`.
        observation: The image, or a cut-out of it.

    Returns:
        Zero-based (column, row) in `observation.pixels`, with shape (N, 2). Add `observation.origin` for the
        coordinates in its file.
    """
    path = Path(path)
    regions, is_physical = _read_regions(path)
    if is_physical:
        warn_once(f"{path} is in physical coordinates, which are read as image coordinates")
    positions = []
    for region in regions:
        if not hasattr(region, "center"):
            raise InputError(f"{path} contains a line or a polygon; mark each position with a point or a circle")
        centre = _convert_to_pixel_region(region, observation.wcs, path, observation.name).center
        # The WCS of a cut-out already includes its origin.
        positions.append(np.subtract(centre.xy, 0 if hasattr(region, "to_pixel") else observation.origin))
    row_count, column_count = observation.pixels.shape
    for number, (column, row) in enumerate(positions, 1):
        if not (-0.5 <= column < column_count - 0.5 and -0.5 <= row < row_count - 0.5):
            raise InputError(
                f"{path}: region {number} lies outside the {column_count}×{row_count} pixels of {observation.name}"
            )
    return np.array(positions, float)
