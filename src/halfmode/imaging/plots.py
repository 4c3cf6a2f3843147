"""Figures of images."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colors import AsinhNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from halfmode.imaging.observation import Observation
from halfmode.runtime.plotting import create_subplots, create_wrapped_subplots, format_literal_text, set_arcsec_labels


def draw_asinh_image(axes: Axes, image: np.ndarray, pixel_scale: float, signed: bool = False) -> AxesImage:
    """Draw `image` with an asinh stretch, in arcsec from its centre. `signed` selects a diverging colour map."""
    half_height, half_width = np.multiply(image.shape, pixel_scale / 2)
    peak = max(float(np.nanmax(abs(image), initial=0)), 1e-9)
    norm = AsinhNorm(peak / 30, vmin=-peak if signed else -peak / 40, vmax=peak)
    colour_map = "RdBu_r" if signed else "magma"
    return axes.imshow(
        image, origin="lower", extent=(-half_width, half_width, -half_height, half_height), norm=norm, cmap=colour_map
    )


def plot_gallery(
    images: Sequence[np.ndarray], pixel_scale: float, titles: Sequence[str] = (), column_count: int = 6
) -> Figure:
    """Plot a grid of images, each with an independent asinh stretch."""
    figure, axes = create_wrapped_subplots(len(images), min(column_count, len(images)), (1.65, 1.85), link_axes=True)
    for index, panel in enumerate(axes):
        draw_asinh_image(panel, images[index], pixel_scale)
        panel.tick_params(labelsize=8)
        if titles:
            panel.set_title(format_literal_text(titles[index][-24:]), fontsize=9)
    set_arcsec_labels(figure)
    return figure


def plot_observation(observation: Observation) -> Figure:
    """Plot `observation`, with masked pixels blank."""
    figure, (panel,) = create_subplots(panel_size=(3.6, 3.5))
    draw_asinh_image(panel, np.where(observation.mask, observation.pixels, np.nan), observation.pixel_scale)
    panel.set(xlabel="x (arcsec)", ylabel="y (arcsec)")
    return figure


def _add_colour_bar(figure: Figure, axes_image: AxesImage, tick_format: str, signed: bool = False) -> Colorbar:
    low, high = axes_image.get_clim()
    colour_bar = figure.colorbar(axes_image, shrink=0.85, format=tick_format)
    colour_bar.set_ticks([0, high, low] if signed else [0, high])
    colour_bar.minorticks_off()
    return colour_bar


def plot_subhalo_residuals(images: np.ndarray, residuals: np.ndarray, pixel_scale: float) -> Figure:
    """Plot lens `images` (e⁻/s) above the `residuals` that their subhalos cause (in units of the noise rms)."""
    image_count = len(images)
    figure, axes = create_subplots(2, image_count, (2.5, 2.1), link_axes=True)
    for panel, image in zip(axes[:image_count], images, strict=True):
        image_bar = _add_colour_bar(figure, draw_asinh_image(panel, image, pixel_scale), "%.2g")
    for panel, residual in zip(axes[image_count:], residuals, strict=True):
        residual_bar = _add_colour_bar(
            figure, draw_asinh_image(panel, residual, pixel_scale, signed=True), "%.0f", signed=True
        )
    image_bar.set_label("e⁻/s")
    residual_bar.set_label("Residual / noise rms")
    set_arcsec_labels(figure)
    return figure
