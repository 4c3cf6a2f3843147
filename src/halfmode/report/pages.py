"""`write_report`, which dispatches on a result's type to the function that writes its HTML page."""

from collections.abc import Callable
from functools import partial
from typing import Any

from halfmode.galaxies.counts.fit import MassFunctionFit
from halfmode.galaxies.images.command import GalaxyImages
from halfmode.galaxies.predictor.dataset import GalaxyDataset
from halfmode.galaxies.predictor.model import GalaxyModel
from halfmode.galaxies.predictor.prediction import Predictions
from halfmode.galaxies.predictor.validation import GalaxyCheck
from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.lensing.modelling.collection import LensFits
from halfmode.lensing.modelling.results import LensFit
from halfmode.lensing.ratio_estimation.validation import LensCheck
from halfmode.lensing.simulation.observability import Observability
from halfmode.report import fit_pages, galaxy_pages, lens_pages, limit_pages
from halfmode.report.html import Section, write_page
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.results import Plottable, Printable
from halfmode.wdm.coverage_test import ClosedLoop
from halfmode.wdm.forecasts import Forecast
from halfmode.wdm.limits import Limit
from halfmode.wdm.parameter_forecasts import ParameterForecast


def _write_figure_page(title: str, result: Plottable, path: StrPath, overwrite: bool) -> None:
    """Write a page that contains only the text summary and the figure of `result`."""
    write_page(path, title, str(result), [Section("Figure", [result.plot()])], overwrite)


_PAGE_WRITERS: dict[type, Callable[[Any, StrPath, bool], None]] = {
    LensFits: fit_pages.write_fits_report,
    LensFit: fit_pages.write_fit_page,
    LensResult: lens_pages.write_result_page,
    LensCheck: lens_pages.write_lens_check_page,
    Observability: lens_pages.write_rmo_page,
    Limit: limit_pages.write_limit_page,
    Forecast: limit_pages.write_forecast_page,
    ParameterForecast: limit_pages.write_parameter_forecast_page,
    ClosedLoop: partial(_write_figure_page, "Coverage of the limit on mock surveys"),
    GalaxyImages: partial(_write_figure_page, "Galaxy images"),
    MassFunctionFit: partial(_write_figure_page, "Subhalo mass function"),
    GalaxyDataset: partial(_write_figure_page, "Galaxy dataset"),
    GalaxyModel: partial(_write_figure_page, "Galaxy model"),
    GalaxyCheck: galaxy_pages.write_galaxy_check_page,
    Predictions: galaxy_pages.write_prediction_page,
}


def write_report(result: Printable, path: StrPath, overwrite: bool = False) -> None:
    """Write a result as one self-contained HTML page, as `--report` does.

    A set of more than 60 lens fits gets an index page instead, and its lenses' pages in `<name>_lenses/` beside it.

    Args:
        result: The return value of a command's function. To include simulated lenses for comparison with the real
            ones, call `lensing.infer` with `compare=True`.
        path: The HTML file to write.
        overwrite: Whether to replace an existing file.
    """
    if type(result) not in _PAGE_WRITERS:
        supported_types = ", ".join(result_type.__name__ for result_type in _PAGE_WRITERS)
        raise InputError(f"a {type(result).__name__} has no page; result must be one of {supported_types}")
    _PAGE_WRITERS[type(result)](result, path, overwrite)
