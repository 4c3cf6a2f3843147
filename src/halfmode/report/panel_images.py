"""The panels of a lens fit as small PNG files with SVG overlays, which are written far faster than a figure."""

import base64
import io
from dataclasses import dataclass
from functools import cache

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgb
from PIL import Image

from halfmode.lensing.modelling.plots import MISSING_PIXEL_COLOUR, ImagePanel, iterate_panels
from halfmode.lensing.modelling.results import LensFit

THUMBNAIL_SIDE_PIXELS = 64
# A palette has this many levels of its colour map, followed by the colour of missing pixels.
_LEVEL_COUNT = 255


@dataclass(frozen=True)
class PanelImage:
    """One panel of a lens's page. Coordinates are in arcsec, with y negated, since SVG's y axis points down.

    Attributes:
        view_box: The image's left edge, top edge, width and height.
        curve_points: The vertices of the critical curve or the caustic, in SVG's syntax, or "".
        markers: The position of each detected subhalo.
        colour_stops: The colour bar's colours, in CSS's syntax.
        tick_labels: The values at the start, the middle and the end of the colour bar.
    """

    title: str
    data_url: str
    view_box: tuple[float, float, float, float]
    curve_points: str
    markers: list[tuple[float, float]]
    colour_stops: str
    tick_labels: list[str]
    colour_bar_label: str


@cache
def _build_palette(colour_map: str) -> np.ndarray:
    return np.vstack([colormaps[colour_map](np.linspace(0, 1, _LEVEL_COUNT))[:, :3], to_rgb(MISSING_PIXEL_COLOUR)])


def _encode_png(panel: ImagePanel, side_pixels: int | None = None) -> bytes:
    """Encode `panel` with its first row at the bottom, resized to a square of `side_pixels` if that is given."""
    fractions = np.ma.filled(panel.norm(np.ma.masked_invalid(panel.image[::-1])), np.nan).astype(np.float32)
    if side_pixels is not None:
        fractions = np.asarray(Image.fromarray(fractions).resize((side_pixels,) * 2, Image.Resampling.BOX))
    levels = np.where(np.isnan(fractions), _LEVEL_COUNT, np.clip(fractions, 0, 1) * (_LEVEL_COUNT - 1) + 0.5)
    image, buffer = Image.fromarray(levels.astype(np.uint8)), io.BytesIO()
    image.putpalette(np.round(255 * _build_palette(panel.colour_map)).astype(np.uint8).tobytes())
    image.save(buffer, "png")
    return buffer.getvalue()


def to_data_url(png: bytes) -> str:
    """Embed a PNG file in a URL."""
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def encode_thumbnail(fit: LensFit) -> bytes:
    """Return a PNG of the data minus the lens light. `fit` must have images."""
    _, light_subtracted, *_ = iterate_panels(fit)
    return _encode_png(light_subtracted, THUMBNAIL_SIDE_PIXELS)


def build_panel_images(fit: LensFit) -> list[PanelImage]:
    """Convert each panel of the figure of `fit`. A fit without images has none."""
    return [_build_panel_image(fit, panel) for panel in iterate_panels(fit)] if fit.images else []


def _build_panel_image(fit: LensFit, panel: ImagePanel) -> PanelImage:
    left, right, bottom, top = panel.get_extent(fit)
    detections = fit.detections if panel.marks_detections else []
    positions = [fit.facts.to_fit_coordinates(detection.column, detection.row) for detection in detections]
    colours = _build_palette(panel.colour_map)[np.linspace(0, _LEVEL_COUNT - 1, 9).astype(int)]
    return PanelImage(
        panel.title,
        to_data_url(_encode_png(panel)),
        view_box=(round(left, 4), round(-top, 4), round(right - left, 4), round(top - bottom, 4)),
        curve_points="" if panel.curve is None else " ".join(f"{x:.3f},{-y:.3f}" for x, y in panel.curve.T.tolist()),
        markers=[(round(float(x), 3), round(-float(y), 3)) for x, y in positions],
        colour_stops=", ".join(map(to_hex, colours)),
        tick_labels=[f"{float(f'{value:.2g}'):g}" for value in panel.norm.inverse(np.array([0, 0.5, 1]))],
        colour_bar_label=panel.colour_bar_label,
    )
