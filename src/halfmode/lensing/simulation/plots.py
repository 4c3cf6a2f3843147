"""Figures of regions of maximum observability."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halfmode.lensing.simulation.observability import Observability
from halfmode.runtime.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, create_subplots


def plot_mean_convergence(observability: Observability, rows: Sequence[int] | None = None) -> Figure:
    """Plot κ̄(r) with its uncertainty for the subhalos at `rows`; by default the least and the most massive."""
    rows = sorted({len(observability.halos) - 1, 0}, reverse=True) if rows is None else rows
    figure, axes = create_subplots(1, len(rows))
    for panel, row in zip(axes, rows, strict=True):
        mean_convergence = observability.mean_convergence[row]
        panel.axvspan(*observability.regions[row], color=GREY, alpha=0.2, lw=0, label="RMO")
        panel.errorbar(
            observability.radii,
            mean_convergence,
            np.minimum(observability.errors[row], 1e3),
            color=BLUE,
            elinewidth=0.8,
            label="κ̄ and its error",
        )
        panel.set(xscale="log", yscale="log", ylim=(mean_convergence.min() / 10, mean_convergence.max() * 10))
        panel.set(xlabel="Radius (arcsec)", ylabel="Mean convergence κ̄")
        panel.set_title(
            f"{observability.halos['mass'][row]:.1e} M☉: effective slope {observability.slopes[row]:.2f}", fontsize=10
        )
        panel.legend(frameon=False, fontsize=8)
    return figure


def plot_slope_histogram(observability: Observability) -> tuple[Figure, Axes]:
    """Plot a histogram of the effective slopes for each decade of subhalo mass."""
    figure, (axes,) = create_subplots(panel_size=(6.5, 3.6))
    for (name, slopes), colour in zip(
        observability.group_slopes_by_mass().items(), cycle([BLUE, ORANGE, GREEN, PURPLE]), strict=False
    ):
        axes.hist(slopes, bins=60, range=(1, 3), color=colour, alpha=0.65, label=name)
    axes.set(xlabel="Effective slope", ylabel="Subhalos")
    axes.legend(frameon=False, fontsize=8)
    return figure, axes
