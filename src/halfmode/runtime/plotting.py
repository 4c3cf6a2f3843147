"""Colours and matplotlib helpers shared by all figures."""

import base64
import io
import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PURPLE, GREY = "#1f6fb2", "#d9701a", "#2a9068", "#9a4fa0", "#808890"


class NotebookFigure(Figure):
    """A figure that displays in Jupyter. The base class does so only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return _encode_png(self)


def create_subplots(
    row_count: int = 1, column_count: int = 1, panel_size: tuple[float, float] = (4.6, 3.3), link_axes: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create a grid of axes of `panel_size` inches each, listed in row-major order. No pyplot state is modified."""
    figure = NotebookFigure(figsize=(panel_size[0] * column_count, panel_size[1] * row_count), layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False, sharex=link_axes, sharey=link_axes).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def create_wrapped_subplots(
    panel_count: int, column_count: int, panel_size: tuple[float, float], link_axes: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create `panel_count` axes in rows of `column_count`, and hide the unused axes of the last row."""
    figure, axes = create_subplots(math.ceil(panel_count / column_count), column_count, panel_size, link_axes)
    for unused_panel in axes[panel_count:]:
        unused_panel.set_axis_off()
    return figure, axes[:panel_count]


def set_arcsec_labels(figure: Figure) -> None:
    """Label the figure's common x and y axes in arcsec."""
    figure.supxlabel("x (arcsec)", fontsize=10)
    figure.supylabel("y (arcsec)", fontsize=10)


def format_literal_text(text: str) -> str:
    """Escape `$` in user-supplied `text`, which matplotlib would otherwise parse as mathtext."""
    return text.replace("$", r"\$")


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def encode_data_url(figure: Figure) -> str:
    """Encode `figure` as a base64 PNG data URL."""
    return f"data:image/png;base64,{base64.b64encode(_encode_png(figure)).decode()}"


def format_image_tag(figure: Figure) -> str:
    """Format `figure` as a self-contained HTML `img` element."""
    return f'<img alt="Figure" style="max-width: 100%" src="{encode_data_url(figure)}">'
