"""Figures of a `LensResult`: posteriors and the evidence for substructure."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halfmode.inference.grid_posterior import GridPosterior
from halfmode.lensing.data.likelihood_result import MIN_SUBSTRUCTURE_LOG_EVIDENCE, SLOPE_KEY, LensResult
from halfmode.runtime.plotting import BLUE, GREY, ORANGE, create_subplots

MAX_PLOTTED_LENSES = 60
_PARAMETER_LABELS = {
    "gamma": "Density slope γ",
    "wdm.inverse_kev": "1 / particle mass (1/keV)",
    "subhalos.log10_surface_density": "log₁₀ Σ (per kpc², at 10⁸ M☉)",
}


def get_parameter_label(parameter: str) -> str:
    """Return the axis label for a config key, or the key itself if it has none."""
    return _PARAMETER_LABELS.get(parameter, parameter)


def plot_substructure_evidence(result: LensResult) -> Figure:
    """Plot a histogram of the per-lens ln evidence for substructure, and the joint ln evidence at each slope."""
    if result.substructure is None:  # the population likelihood gives only the joint value
        assert result.log_evidence is not None
        figure, (joint_panel,) = create_subplots(panel_size=(6.0, 1.8))
        joint_panel.barh([f"{(~result.flagged).sum():,} lenses"], [result.log_evidence], color=BLUE)
        joint_panel.axvline(MIN_SUBSTRUCTURE_LOG_EVIDENCE, color=ORANGE, ls="--")
        joint_panel.set(xlabel=f"ln evidence against no halos (threshold {MIN_SUBSTRUCTURE_LOG_EVIDENCE:g})")
        return figure
    figure, (per_lens_panel, joint_panel) = create_subplots(1, 2, (4.8, 3.4))
    valid_mask = ~result.flagged
    per_lens_panel.hist(result.log_evidence_by_lens[valid_mask], bins=20, color=GREY)
    per_lens_panel.set(xlabel="ln evidence for substructure, per lens", ylabel="Lenses")
    per_lens_panel.locator_params("y", integer=True)
    joint_panel.plot(
        result.axes[SLOPE_KEY],
        result.substructure[valid_mask].sum(0),
        color=BLUE,
        lw=2,
        label=f"All {valid_mask.sum():,}",
    )
    joint_panel.axhline(
        MIN_SUBSTRUCTURE_LOG_EVIDENCE, color=ORANGE, ls="--", label="Threshold, marginalised over slope"
    )
    joint_panel.set(xlabel=get_parameter_label(SLOPE_KEY), ylabel="ln evidence against no halos")
    joint_panel.legend(frameon=False, fontsize=8)
    return figure


def plot_posteriors(result: LensResult, truth: Mapping[str, float] | None = None) -> Figure:
    """Plot each parameter's per-lens and joint posteriors, or the evidence if `result.no_substructure`."""
    if result.no_substructure and not result.is_withheld:
        return plot_substructure_evidence(result)
    names = list(result.axes)
    if len(names) == 1:
        figure, (per_lens_panel, joint_panel) = create_subplots(1, 2, (4.8, 3.4))
        _draw_single_lenses(per_lens_panel, result, names[0])
        _draw_combined_posterior(joint_panel, result, names[0])
        for panel in (per_lens_panel, joint_panel):
            _format_posterior_axes(panel, names[0], truth)
        return figure
    figure, (*marginal_panels, contour_panel) = create_subplots(1, 3, (4.0, 3.4))
    for panel, name in zip(marginal_panels, names, strict=True):
        _draw_single_lenses(panel, result, name)
        _draw_combined_posterior(panel, result, name)
        _format_posterior_axes(panel, name, truth)
    x_name, y_name = names
    if result.is_withheld:
        contour_panel.remove()
        return figure
    draw_credible_regions(contour_panel, result.posterior)
    contour_panel.set(xlabel=get_parameter_label(x_name), ylabel=get_parameter_label(y_name))
    if truth:
        contour_panel.plot(truth[x_name], truth[y_name], "x", color=ORANGE)
    return figure


def _draw_single_lenses(panel: Axes, result: LensResult, name: str) -> None:
    grid = result.axes[name]
    lens_indices = np.flatnonzero(~result.flagged)[:MAX_PLOTTED_LENSES]
    for index in lens_indices:
        panel.plot(grid, result.lens(int(index)).compute_marginal(name), color=GREY, lw=0.7, alpha=0.5)
    panel.plot([], [], color=GREY, lw=0.7, label=f"Single lenses ({len(lens_indices)} shown)")
    panel.set_xlim(grid[0], grid[-1])


def _draw_combined_posterior(panel: Axes, result: LensResult, name: str) -> None:
    if result.is_withheld:
        panel.set_title("No result: the model is misspecified", fontsize=9)
        return
    grid, density = result.posterior.axes[name], result.posterior.compute_marginal(name)
    low, high = result.combined[name].interval68
    in_interval = (low <= grid) & (grid <= high)
    panel.plot(grid, density, color=BLUE, lw=2, label=f"Joint posterior ({(~result.flagged).sum():,})")
    panel.fill_between(grid, density, where=in_interval, color=BLUE, alpha=0.25, lw=0, label="68%")


def _format_posterior_axes(panel: Axes, name: str, truth: Mapping[str, float] | None) -> None:
    if truth:
        panel.axvline(truth[name], color=ORANGE, ls="--", label="Truth")
    panel.set(xlabel=get_parameter_label(name), ylabel="Posterior density")
    panel.set_ylim(bottom=0)
    panel.legend(frameon=False, fontsize=8)


def draw_credible_regions(axes: Axes, posterior: GridPosterior) -> None:
    """Draw the 68% and 95% highest-density regions of a two-parameter `posterior`."""
    density = posterior.density
    sorted_density = np.sort(density.ravel())
    levels = np.interp([0.05, 0.32], np.cumsum(sorted_density) / sorted_density.sum(), sorted_density)
    axes.contourf(
        *posterior.axes.values(),
        density.T,
        [levels[0], levels[1] + 1e-9, 2],
        colors=[BLUE + "40", BLUE + "a0"],
    )
    axes.set_title("68% and 95%", fontsize=9)
