"""Figures of the galaxy results."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.typing import ColorType
from scipy.ndimage import gaussian_filter

from halfmode.galaxies.counts.fit import MassFunctionFit
from halfmode.galaxies.counts.likelihoods import compute_poisson_interval
from halfmode.galaxies.images.camera import ImageSpecification
from halfmode.galaxies.images.command import GalaxyImages
from halfmode.galaxies.predictor.dataset import GalaxyDataset
from halfmode.inference.grid_posterior import ONE_SIGMA
from halfmode.physics.mass_function import compute_count_per_log_mass
from halfmode.runtime.plotting import BLUE, GREY, ORANGE, create_subplots, create_wrapped_subplots, format_literal_text

if TYPE_CHECKING:  # these import torch
    from halfmode.galaxies.predictor.model import GalaxyModel
    from halfmode.galaxies.predictor.prediction import Predictions
    from halfmode.galaxies.predictor.validation import GalaxyCheck

AMPLITUDE_LABEL = r"log$_{10}$ amplitude (dN/dln m at 10$^8$ M$_\odot$)"
CUTOFF_LABEL = r"log$_{10}$ cut-off mass (M$_\odot$)"
FLOW_COLOURS = {"with_image": ORANGE, "without_image": BLUE, "shuffled_image": GREY}


def add_label(figure: Figure, label: str | None) -> Figure:
    """Write a result's `label`, if it has one, in a corner of `figure`, and return the figure."""
    if label:
        figure.suptitle(label, x=0.99, ha="right", fontsize=9, color=GREY)
    return figure


def draw_image(
    panel: Axes, pixels: np.ndarray, specification: ImageSpecification, peak: float | None = None
) -> AxesImage:
    """Draw `pixels` on an asinh scale that is linear up to three times the noise RMS, and saturates at `peak`.

    Only the first of several bands is drawn, and only the valid region of a truncated image.
    """
    pixels = pixels[0] if pixels.ndim == 3 else pixels
    if margin := int(np.isfinite(pixels).any(0).argmax()):
        pixels = pixels[margin:-margin, margin:-margin]
    peak = peak or float(np.nanmax(pixels)) or 1.0
    linear_width = max(3 * specification.noise, peak * 1e-5)
    half_width = len(pixels) * specification.pixel_kpc / 2
    norm = AsinhNorm(linear_width, vmin=-linear_width / 3, vmax=max(peak, linear_width))
    panel.set(xlabel="x (kpc)", ylabel="y (kpc)")
    extent = (-half_width, half_width, -half_width, half_width)
    return panel.imshow(pixels.astype(float), "magma", norm=norm, origin="lower", extent=extent)


def add_colour_bar(figure: Figure, axes_image: AxesImage, parent_axes: Axes | list[Axes], label: str) -> None:
    """Add a colour bar with a tick at each power of ten above the linear range, within which ticks would overlap."""
    norm = axes_image.norm
    assert isinstance(norm, AsinhNorm) and norm.vmax is not None
    exponents = np.arange(np.ceil(np.log10(norm.linear_width)), np.log10(norm.vmax))
    figure.colorbar(axes_image, ax=parent_axes, label=label, ticks=[0, *10**exponents])


def draw_counts(panel: Axes, counts: np.ndarray, bin_edges: np.ndarray) -> None:
    """Draw `counts` as dN/dln m with 68% Poisson error bars. Empty bins are drawn as upper limits."""
    bin_centres, bin_widths = np.sqrt(bin_edges[1:] * bin_edges[:-1]), np.diff(np.log(bin_edges))
    lower, upper = compute_poisson_interval(counts)
    errors = np.array([counts - lower, upper - counts]) / bin_widths
    is_populated = counts > 0
    panel.errorbar(
        bin_centres[is_populated],
        (counts / bin_widths)[is_populated],
        errors[:, is_populated],
        fmt="ko",
        ms=3,
        lw=1,
        label="counts",
    )
    panel.plot(bin_centres[~is_populated], (upper / bin_widths)[~is_populated], "kv", ms=3, mfc="none")


def draw_mass_function(panel: Axes, samples: np.ndarray, bin_edges: np.ndarray, colour: ColorType, label: str) -> None:
    """Draw the median mass function and its 68% and 95% bands, from `samples` (N, 2) of the log10 parameters."""
    masses = np.geomspace(bin_edges[0], bin_edges[-1], 50)
    curves = compute_count_per_log_mass(masses, 10 ** samples[:, :1], 10 ** samples[:, 1:])
    for level in (ONE_SIGMA, 0.95):
        band = np.quantile(curves, [(1 - level) / 2, (1 + level) / 2], axis=0)
        panel.fill_between(masses, *band, color=colour, alpha=0.17, lw=0)
    panel.plot(masses, np.median(curves, 0), color=colour, label=label)
    set_mass_function_axes(panel)


def set_mass_function_axes(panel: Axes) -> None:
    panel.set(xscale="log", yscale="log", xlabel=r"subhalo mass m (M$_\odot$)", ylabel="dN/dln m (per host)")
    panel.tick_params(which="minor", labelbottom=False)


def draw_density_contours(
    panel: Axes, amplitudes: np.ndarray, cutoffs: np.ndarray, density: np.ndarray, colour: str
) -> None:
    """Draw the contours of `density` (amplitudes, cutoffs) that enclose 68%, 95% and 99.7% of the probability."""
    sorted_density = np.sort(density, axis=None)[::-1]
    levels = sorted_density[np.searchsorted(np.cumsum(sorted_density) / sorted_density.sum(), [0.997, 0.95, ONE_SIGMA])]
    panel.contour(amplitudes, cutoffs, density.T, np.unique(levels), colors=colour, linewidths=[0.5, 1, 1.6])
    panel.set(xlabel=AMPLITUDE_LABEL, ylabel=CUTOFF_LABEL)


def draw_sample_contours(panel: Axes, samples: np.ndarray, colour: str) -> None:
    """Draw the density contours of a smoothed histogram of `samples` (N, 2)."""
    low, high = np.quantile(samples, [0.0005, 0.9995], axis=0)
    margin = 0.15 * (high - low) + 1e-3
    counts, *bin_edges = np.histogram2d(samples[:, 0], samples[:, 1], 48, np.transpose([low - margin, high + margin]))
    amplitudes, cutoffs = ((axis_edges[1:] + axis_edges[:-1]) / 2 for axis_edges in bin_edges)
    draw_density_contours(panel, amplitudes, cutoffs, gaussian_filter(counts, 1.3), colour)


def plot_images(images: GalaxyImages, max_images: int = 12) -> Figure:
    """Plot the first `max_images` views on a common colour scale."""
    views = images.pixels[:max_images]
    column_count = min(len(views), 4)
    figure, axes = create_wrapped_subplots(len(views), column_count, (4.6, 3.8) if column_count < 3 else (2.8, 2.5))
    for panel, pixels in zip(axes, views, strict=True):
        axes_image = draw_image(panel, pixels, images.optics, float(views.max()))
    label = f"{format_literal_text(images.optics.band)}\n({images.optics.unit} per pixel)"
    add_colour_bar(figure, axes_image, axes, label)
    return add_label(figure, images.label)


def plot_fit(fit: MassFunctionFit) -> Figure:
    """Plot the fitted mass function with the counts, and the posterior contours."""
    figure, (counts_panel, posterior_panel) = create_subplots(1, 2)
    draw_mass_function(counts_panel, fit.sample(2000), fit.bin_edges, BLUE, "fit (68%, 95%)")
    draw_counts(counts_panel, fit.counts, fit.bin_edges)
    counts_panel.legend(frameon=False)
    if fit.goodness.is_acceptable:
        amplitudes, cutoffs = fit.posterior.axes.values()
        draw_density_contours(posterior_panel, amplitudes, cutoffs, fit.posterior.density, BLUE)
    else:
        posterior_panel.set_axis_off()
        posterior_panel.text(
            0.5, 0.5, "No measurement: the fit is bad", ha="center", transform=posterior_panel.transAxes
        )
    return add_label(figure, fit.label)


def plot_dataset(dataset: GalaxyDataset) -> Figure:
    """Plot an image and the subhalo counts of four galaxies, in order of increasing inverse particle mass."""
    inverse_wdm = dataset.parameters["inverse_wdm"]
    ranks = np.unique(np.linspace(0, len(dataset) - 1, 4).astype(int))
    galaxy_indices = np.argsort(inverse_wdm)[ranks]
    figure, axes = create_subplots(2, len(galaxy_indices), (2.8, 2.6))
    for image_panel, counts_panel, galaxy_index in zip(axes, axes[len(galaxy_indices) :], galaxy_indices, strict=False):
        draw_image(image_panel, dataset.images(galaxy_index)[0], dataset.optics)
        image_panel.set_title(f"{dataset.get_name(galaxy_index)}, {inverse_wdm[galaxy_index]:.2f} / keV", fontsize=10)
        draw_counts(counts_panel, dataset.counts[galaxy_index], dataset.fit_settings.bin_edges)
        set_mass_function_axes(counts_panel)
    return add_label(figure, dataset.label)


def plot_training(model: GalaxyModel) -> Figure:
    """Plot the validation loss of each training stage."""
    stages = model.card["stages"]
    figure, axes = create_subplots(1, len(stages), (3.8, 3.0))
    for panel, (name, stage) in zip(axes, stages.items(), strict=True):
        panel.plot(*np.transpose(stage["validations"]), "o-", color=BLUE, ms=3)
        unit = "squared error, standardised" if name == "pretraining" else "nats"
        panel.set(title=name, xlabel="training examples", ylabel=f"validation loss ({unit})")
    return add_label(figure, model.label)


def plot_check(check: GalaxyCheck) -> Figure:
    """Plot the distribution of the log-probability gain, and the coverage of the total count."""
    figure, (gain_panel, coverage_panel) = create_subplots(1, 2)
    nominal, galaxy_count = np.linspace(0, 1, 51), len(check.galaxies)
    error = 2 * np.sqrt(nominal * (1 - nominal) / galaxy_count)
    coverage_panel.fill_between(nominal, nominal - error, nominal + error, color="0.9", label="2σ sampling error")
    baseline = check.per_image["without_image"]["log_probability"]
    for flow, colour in FLOW_COLOURS.items():
        values, label = check.per_image[flow], flow.replace("_", " ")
        coverage = (values["count_level"].ravel() <= nominal[:, None]).mean(1)
        coverage_panel.plot(nominal, coverage, color=colour, label=label)
        if flow != "without_image":
            gains = (values["log_probability"] - baseline).mean(1)
            gain_panel.ecdf(gains, color=colour, label=f"{label}: {check.scores[flow]['gain']:+.2f}")
    gain_panel.axvline(0, color=BLUE, lw=1)
    gain_panel.set(xlabel="gain over the baseline (nats)", ylabel="cumulative fraction of galaxies")
    coverage_panel.set(xlabel="credible level", ylabel="coverage of the total count")
    for panel in (gain_panel, coverage_panel):
        panel.legend(frameon=False, fontsize=9, loc="upper left")
    return add_label(figure, check.label)


def plot_predictions(predictions: Predictions, max_images: int = 6) -> Figure:
    """Plot the input image and the predicted mass functions of the first `max_images` images."""
    galaxies, particle_masses = predictions.galaxies[:max_images], predictions.wdm_kev
    figure, axes = create_subplots(len(galaxies), 2)
    colours = (
        [ORANGE] if len(particle_masses) == 1 else colormaps["plasma"](np.linspace(0.8, 0.05, len(particle_masses)))
    )
    for image_panel, mass_function_panel, galaxy in zip(axes[::2], axes[1::2], galaxies, strict=True):
        axes_image = draw_image(image_panel, galaxy.image, predictions.optics)
        add_colour_bar(figure, axes_image, image_panel, f"{predictions.optics.unit} per pixel")
        image_panel.set_title(format_literal_text(Path(galaxy.name).name[-40:]), fontsize=10)
        if len(particle_masses) == 1:
            draw_mass_function(
                mass_function_panel, predictions.baseline[0], predictions.bin_edges, BLUE, "without the image"
            )
        for wdm_kev, samples, colour in zip(particle_masses, galaxy.draws, colours, strict=True):
            draw_mass_function(mass_function_panel, samples, predictions.bin_edges, colour, f"{wdm_kev:.3g} keV")
        mass_function_panel.legend(frameon=False, fontsize=9, title="68% and 95% bands", title_fontsize=9)
    return add_label(figure, predictions.label)
