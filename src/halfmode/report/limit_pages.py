"""The HTML pages of particle-mass limits and forecasts."""

from typing import TYPE_CHECKING

from halfmode.report.html import Section, Table, write_page
from halfmode.runtime.outputs import StrPath
from halfmode.wdm.limits import Limit
from halfmode.wdm.plots import plot_forecast, plot_limit, plot_parameter_forecast

if TYPE_CHECKING:  # these modules import torch
    from halfmode.wdm.forecasts import Forecast
    from halfmode.wdm.parameter_forecasts import ParameterForecast


def write_limit_page(limit: Limit, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of `limit`. The posterior is omitted if the lens model is misspecified."""
    sections = [] if limit.misfit else [Section("Posterior", [plot_limit(limit)])]
    if limit.fallbacks:
        table = Table(["Lens", "Reason for not using the galaxy image"], list(limit.fallbacks.items()))
        sections.append(Section("Lenses that use the population prior", [table]))
    sections.append(Section("Settings", [Table(["Key", "Value"], list(limit.settings.to_dict().items()))]))
    write_page(path, "A limit on the dark-matter particle mass", limit.headline, sections, overwrite)


def write_forecast_page(forecast: Forecast, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of a particle-mass forecast: median limits and exclusion probabilities by survey size."""
    outcomes = [
        (row["lenses"], host_prior, outcome)
        for row in forecast.to_dict()["surveys"]
        for host_prior, outcome in row.items()
        if host_prior != "lenses"
    ]
    rows = [
        [
            f"{lens_count:,}",
            host_prior,
            f"{outcome['median_kev']:.2f}",
            *(f"{fraction:.0%}" for fraction in outcome["excluded"].values()),
        ]
        for lens_count, host_prior, outcome in outcomes
    ]
    exclusion_headers = [f"Excludes {mass_kev} keV" for mass_kev in outcomes[0][-1]["excluded"]]
    table = Table(["Lenses", "Expectation of Σ", "Median limit (keV)", *exclusion_headers], rows)
    note = f"Surveys are drawn from {forecast.pool:,} mock lenses, so the largest ones overlap."
    sections = [Section("Limit by survey size", [plot_forecast(forecast), table, note])]
    write_page(path, "Forecast of the limit", forecast.headline, sections, overwrite)


def write_parameter_forecast_page(forecast: ParameterForecast, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of a parameter forecast: errors and detection significance by survey size."""
    rows = []
    for survey in forecast.to_table():
        errors = [f"{survey[f'{name}_error']:.3f}" for name in forecast.errors]
        rows.append([f"{survey['lenses']:,}", *errors, f"{survey['significance']:.1f}"])
    table = Table(["Lenses", *(f"Error of {name}" for name in forecast.errors), f"σ from {forecast.lowest:g}"], rows)
    sections = [Section("Errors by survey size", [plot_parameter_forecast(forecast), table])]
    write_page(path, "Forecast of the errors", forecast.headline, sections, overwrite)
