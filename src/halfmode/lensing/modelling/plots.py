"""The figure of a lens fit and its subhalo scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from halfmode.lensing.modelling.posterior import get_covariance
from halfmode.lensing.modelling.results import LensFit
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.plotting import (
    BLUE,
    NotebookFigure,
    create_subplots,
    create_wrapped_subplots,
    format_literal_text,
    set_arcsec_labels,
)

CURVE_COLOUR, DETECTION_COLOUR, MISSING_PIXEL_COLOUR = "#35d0e0", "#20c060", "#d8dde2"
_CORNER_LABELS = {
    "theta_E": r"$\theta_\mathrm{E}$ (″)",
    "gamma": r"$\gamma$",
    "e1": "$e_1$",
    "e2": "$e_2$",
    "center_x": "$x$ (″)",
    "center_y": "$y$ (″)",
    "gamma1": r"$\gamma_1$",
    "gamma2": r"$\gamma_2$",
}
# The probabilities that the contours of a corner plot enclose.
_CONTOUR_PROBABILITIES = 0.9545, 0.6827


@dataclass(frozen=True)
class ImagePanel:
    """One panel of the figure. `curve` (2, point_count) is drawn over `image`, in arcsec."""

    title: str
    image: np.ndarray
    norm: Normalize
    colour_map: str
    colour_bar_label: str
    curve: np.ndarray | None = None
    marks_detections: bool = True
    extent: np.ndarray | None = None  # in arcsec; None means the extent of the data

    def get_extent(self, fit: LensFit) -> tuple[float, float, float, float]:
        """Return the image's edges (left, right, bottom, top) in arcsec."""
        if self.extent is not None:
            return tuple(self.extent.tolist())
        (row_count, column_count), (column, row) = self.image.shape, np.subtract(fit.facts.origin, 0.5)
        left, bottom = fit.facts.to_fit_coordinates(column, row).tolist()
        right, top = fit.facts.to_fit_coordinates(column + column_count, row + row_count).tolist()
        return left, right, bottom, top


def _build_brightness_panel(title: str, image: np.ndarray, reference_image: np.ndarray | None = None) -> ImagePanel:
    """Create an asinh-scaled panel. `image` is in units of the median noise, which is comparable across telescopes."""
    peak = float(np.nanmax(image if reference_image is None else reference_image, initial=5))
    return ImagePanel(title, image, AsinhNorm(max(3, peak / 300), vmin=-1, vmax=peak), "magma", "Flux / median noise")


def iterate_panels(fit: LensFit) -> Iterator[ImagePanel]:
    """Yield a panel for each image that `fit` has."""
    images, noise = fit.images, fit.facts.noise or 1.0
    data = images["data"] / noise
    light_subtracted = (images["data"] - images["lens_light"]) / noise
    yield replace(_build_brightness_panel("Data", data - np.nanpercentile(data, 5)), marks_detections=False)
    if "arcs" not in images:
        yield _build_brightness_panel("Lens light subtracted", light_subtracted)
        return
    arcs = images["arcs"] / noise
    yield _build_brightness_panel(
        "Lens light subtracted", np.where(images["used"], light_subtracted, np.nan), reference_image=arcs
    )
    suffix = ", with subhalo" if fit.smooth_parameters else ""
    yield replace(_build_brightness_panel(f"Lensed source{suffix or ' model'}", arcs), curve=images["critical_curve"])
    if (unlensed := images.get("unlensed")) is not None:
        yield _build_brightness_panel("Unlensed light", unlensed / noise, reference_image=arcs)
    yield ImagePanel(f"Residual{suffix}", images["residual"], Normalize(-5, 5), "RdBu_r", "(Data − model) / noise")
    source = _build_brightness_panel("Source and caustic", images["source"] / noise)
    yield replace(source, curve=images["caustic"], marks_detections=False, extent=images["source_extent"])
    if (significance := images.get("significance")) is not None:
        yield ImagePanel("Subhalo significance", significance, Normalize(-8, 8), "RdBu_r", "σ, before refitting")
    if (masses := images.get("least_mass")) is not None:
        min_mass = float(np.nanmin(masses))
        yield ImagePanel(
            "Sensitivity", masses, LogNorm(min_mass, 20 * min_mass), "viridis_r", "Detectable M☉ within 1 kpc"
        )


def plot_lens_fit(fit: LensFit) -> Figure:
    """Plot the data, model, residual and source, and any significance and sensitivity maps. Detections are marked."""
    if not fit.images:
        figure, (axis,) = create_subplots(panel_size=(6, 1))
        axis.set_axis_off()
        axis.text(0, 0.5, format_literal_text(str(fit)), wrap=True)
        return figure
    panels = list(iterate_panels(fit))
    column_count = {2: 2, 5: 3, 6: 3}.get(len(panels), 4)
    figure, axes = create_wrapped_subplots(len(panels), column_count, (3.3, 2.85))
    for axis, panel in zip(axes, panels, strict=True):
        extent = panel.get_extent(fit)
        axes_image = axis.imshow(panel.image, origin="lower", extent=extent, norm=panel.norm, cmap=panel.colour_map)
        axis.set(title=panel.title, facecolor=MISSING_PIXEL_COLOUR, xlim=extent[:2], ylim=extent[2:])
        axis.tick_params(labelsize=8)
        _add_colour_bar(figure, axes_image, panel.colour_bar_label)
        if panel.curve is not None:
            axis.plot(*panel.curve, color=CURVE_COLOUR, lw=0.7)
        if panel.marks_detections:
            for detection in fit.detections:
                position = fit.facts.to_fit_coordinates(detection.column, detection.row)
                axis.plot(*position, "o", ms=16, mfc="none", mec=DETECTION_COLOUR, mew=1.4)
    set_arcsec_labels(figure)
    return figure


def _add_colour_bar(figure: Figure, axes_image: AxesImage, colour_bar_label: str) -> None:
    colour_bar = figure.colorbar(axes_image, shrink=0.8, pad=0.02)
    colour_bar.set_label(colour_bar_label, fontsize=8)
    if isinstance(axes_image.norm, AsinhNorm) and axes_image.norm.vmax:
        ticks = [
            tick
            for tick in (0, 3, 10, 30, 100, 300, 1e3, 1e4, 1e5)
            if tick == 0 or 0.9 * axes_image.norm.linear_width <= tick <= axes_image.norm.vmax
        ]
        colour_bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
        colour_bar.minorticks_off()
    colour_bar.ax.tick_params(which="both", labelsize=8)


def plot_corner(fit: LensFit, names: Sequence[str] | None = None) -> Figure:
    """Plot the marginal densities of the parameters `names`, and the 68% and 95% contours of each pair."""
    covariance, names = get_covariance(fit), list(names or _CORNER_LABELS)
    for name in names:
        if name not in covariance.names:
            raise InputError(f"'{name}' is not in the covariance; {suggest_name(name, covariance.names)}")
    indices = [covariance.names.index(name) for name in names]
    matrix, estimates = np.array(covariance.matrix)[np.ix_(indices, indices)], [fit.parameters[name] for name in names]
    labels = [_CORNER_LABELS.get(name, name) + ", not measured" * fit.is_fixed(name) for name in names]
    limits = [(estimate.mean - 3.5 * estimate.std, estimate.mean + 3.5 * estimate.std) for estimate in estimates]
    panel_size = max(1.3, 4 / len(names))
    figure = NotebookFigure(figsize=(panel_size * len(names) + 0.8,) * 2)
    margin = 0.9 / figure.get_figwidth()
    grid = figure.add_gridspec(len(names), len(names), left=margin, bottom=margin, right=0.98, top=1 - margin / 2)
    grid.update(wspace=0.08, hspace=0.08)
    for row, column in np.transpose(np.tril_indices(len(names))).tolist():
        axis, is_last_row = figure.add_subplot(grid[row, column]), row == len(names) - 1
        if row == column:
            deviations, estimate = np.linspace(-3.5, 3.5, 101), estimates[row]
            axis.plot(estimate.mean + estimate.std * deviations, np.exp(-(deviations**2) / 2), color=BLUE)
            axis.set_title(fit.format_parameter(names[row], ".3f"), fontsize=9)
            axis.set(ylim=(0, 1.1), yticks=[])
        else:
            centre = estimates[column].mean, estimates[row].mean
            _draw_contours(axis, centre, matrix[np.ix_([column, row], [column, row])])
            axis.set(ylim=limits[row], ylabel=labels[row] if column == 0 else "")
            axis.yaxis.set_major_locator(MaxNLocator(3))
        axis.set(xlim=limits[column], xlabel=labels[column] if is_last_row else "")
        axis.xaxis.set_major_locator(MaxNLocator(3))
        axis.ticklabel_format(useOffset=False)
        axis.tick_params(labelsize=8, labelleft=column == 0, labelbottom=is_last_row, labelrotation=45)
    figure.align_labels()
    return figure


def _draw_contours(axis: Axes, centre: tuple[float, float], covariance: np.ndarray) -> None:
    variances, directions = np.linalg.eigh(covariance)
    angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
    for probability in _CONTOUR_PROBABILITIES:
        width, height = 2 * np.sqrt(-2 * np.log1p(-probability) * np.maximum(variances, 0))
        axis.add_patch(Ellipse(centre, width, height, angle=angle, color=BLUE, alpha=0.4, lw=0))
