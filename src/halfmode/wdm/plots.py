"""Figures of limits, forecasts and coverage tests."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halfmode.runtime.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, create_subplots
from halfmode.wdm import INVERSE_MASS_KEY
from halfmode.wdm.galaxy_priors import MOCK_SUITE_NOTE
from halfmode.wdm.limits import Limit
from halfmode.wdm.posterior import compute_inverse_mass_posterior

if TYPE_CHECKING:  # these modules import torch
    from halfmode.wdm.coverage_test import ClosedLoop
    from halfmode.wdm.forecasts import Forecast
    from halfmode.wdm.parameter_forecasts import ParameterForecast

_HOST_PRIOR_STYLES = ("With galaxy images", BLUE), ("Population prior", ORANGE)
_INVERSE_MASS_LABEL = "1 / particle mass (1/keV)"
_MOCK_HOSTS_NOTICE = "Hosts are a stand-in, not DREAMS"


def _add_particle_mass_axis(axes: Axes) -> None:
    masses = [mass for mass in (10, 5, 3, 2, 1.5) if 1 / mass <= axes.get_xlim()[1]]
    top_axis = axes.secondary_xaxis("top")
    top_axis.set_xticks([0, *(1 / mass for mass in masses)], ["cold", *map(str, masses)])
    top_axis.set_xlabel("Particle mass (keV)")


def plot_limit(limit: Limit) -> Figure:
    """Plot the posterior on 1/M, its variants at fixed line-of-sight abundance, and the excluded region."""
    figure, (axes,) = create_subplots(panel_size=(6.6, 4.0))
    grid = limit.posterior.axes[INVERSE_MASS_KEY]
    label = "No limit: the lens model is misspecified" if limit.misfit else f"{limit.lenses:,} lenses"
    axes.plot(grid, limit.posterior.compute_marginal(INVERSE_MASS_KEY), color=BLUE, lw=2, label=label)
    for (factor, log_likelihood), colour in zip(limit.line_of_sight.items(), (GREEN, PURPLE), strict=False):
        conditional_density = compute_inverse_mass_posterior(limit.warmth, log_likelihood).compute_marginal(
            INVERSE_MASS_KEY
        )
        axes.plot(grid, conditional_density, color=colour, lw=1, label=f"Line of sight × {factor:g}")
    axes.axhline(1 / np.ptp(grid), color=GREY, ls="--", label="Prior")
    if interval := limit.interval_kev_95:
        min_kev, max_kev = interval
        axes.axvspan(grid[0], 1 / max_kev, color=GREY, alpha=0.15, lw=0, label="Outside the 95% interval")
        axes.axvspan(1 / min_kev, grid[-1], color=GREY, alpha=0.15, lw=0)
    elif limit.lower_limit_kev_95:
        axes.axvspan(1 / limit.lower_limit_kev_95, grid[-1], color=GREY, alpha=0.15, lw=0, label="Excluded at 95%")
    axes.set(xlabel=_INVERSE_MASS_LABEL, ylabel="Posterior density (keV)", xlim=grid[[0, -1]], ylim=(0, None))
    title = _MOCK_HOSTS_NOTICE if MOCK_SUITE_NOTE in limit.notes else None
    axes.legend(frameon=False, fontsize=8, title=title, title_fontsize=8)
    _add_particle_mass_axis(axes)
    return figure


def _draw_survey_quantiles(axes: Axes, sizes: Sequence[int], values: np.ndarray, colour: str, label: str) -> None:
    """Draw the median and the central 68% interval of `values` (sizes, surveys)."""
    low, median, high = np.quantile(values, [0.16, 0.5, 0.84], axis=1)
    axes.plot(sizes, median, "o-", color=colour, label=label)
    axes.fill_between(sizes, low, high, color=colour, alpha=0.18, lw=0)


def _format_survey_size_axis(axes: Axes, sizes: Sequence[int], label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    axes.minorticks_off()
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])


def plot_forecast(forecast: Forecast) -> Figure:
    """Plot the lower limit against survey size, with and without galaxy images."""
    figure, (axes,) = create_subplots(panel_size=(6.6, 3.8))
    for limits, (name, colour) in zip(forecast.limits, _HOST_PRIOR_STYLES, strict=True):
        _draw_survey_quantiles(axes, forecast.sizes, limits, colour, name)
    axes.axhline(forecast.prior_limit_kev_95, color=GREY, ls="--", label="Prior only")
    axes.set(ylabel="95% lower limit (keV): median and 68%")
    _format_survey_size_axis(axes, forecast.sizes, "Lenses")
    axes.legend(frameon=False, fontsize=8, title=_MOCK_HOSTS_NOTICE, title_fontsize=8)
    return figure


def plot_parameter_forecast(forecast: ParameterForecast) -> Figure:
    """Plot each parameter's posterior standard deviation against survey size."""
    figure, axes = create_subplots(1, len(forecast.errors))
    for panel, (name, errors) in zip(axes, forecast.errors.items(), strict=True):
        _draw_survey_quantiles(panel, forecast.sizes, errors, BLUE, "Median and 68% of mock surveys")
        panel.axhline(forecast.prior_errors[name], color=GREY, ls="--", label="Prior only")
        panel.set(ylabel="Posterior standard deviation", title=name, ylim=(0, None))
        _format_survey_size_axis(panel, forecast.sizes, "Simulated lenses")
    axes[0].legend(frameon=False, fontsize=8)
    return figure


def plot_coverage_test(result: ClosedLoop) -> Figure:
    """Plot each survey's upper limit on 1/M against the true value."""
    figure, (axes,) = create_subplots(panel_size=(5.6, 4.4))
    for limits, coverage, (name, colour) in zip(result.limits, result.held, _HOST_PRIOR_STYLES, strict=True):
        axes.plot(result.truths, 1 / limits, ".", color=colour, ms=4, label=f"{name}: coverage {coverage:.1%}")
    prior_upper_limit = 1 / result.prior_limit_kev_95
    axes.plot(
        [0, prior_upper_limit], [0, prior_upper_limit], color=GREY, lw=1, label="Below this line, the truth is excluded"
    )
    axes.axhline(prior_upper_limit, color=GREY, ls="--", label="Prior only")
    axes.set(xlabel=f"True {_INVERSE_MASS_LABEL}", ylabel=f"95% upper limit on {_INVERSE_MASS_LABEL}")
    axes.legend(frameon=False, fontsize=8, title=_MOCK_HOSTS_NOTICE, title_fontsize=8, loc="lower right")
    return figure
