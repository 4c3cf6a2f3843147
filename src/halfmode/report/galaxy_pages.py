"""The HTML pages of `galaxy check` and `galaxy predict`."""

from halfmode.galaxies.predictor.prediction import Predictions
from halfmode.galaxies.predictor.validation import FLOWS, PQM_DESCRIPTION, GalaxyCheck
from halfmode.report.html import Section, Table, write_page
from halfmode.runtime.outputs import StrPath


def build_check_section(check: GalaxyCheck) -> Section:
    """Build the section with the figure and the table of held-out scores of `check`."""
    table = Table(["Score", *(flow.replace("_", " ").capitalize() for flow in FLOWS)], check.rows())
    note = (
        "Errors are from a bootstrap over galaxies. The shuffled control pairs each galaxy's particle mass with "
        f"another galaxy's image, so its expected gain over the baseline is zero. {PQM_DESCRIPTION}"
    )
    return Section("Held-out scores", [check.plot(), table, note])


def write_galaxy_check_page(check: GalaxyCheck, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of `galaxy check`."""
    write_page(
        path, "Galaxy model check", f"{check.heading}.\n{check.verdict}", [build_check_section(check)], overwrite
    )


def write_prediction_page(predictions: Predictions, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of `galaxy predict`: each galaxy's mass function and its parameters."""
    header = "Image", "Particle mass (keV)", "Subhalos", "log₁₀ amplitude", "log₁₀ cut-off (M☉)"
    sections = [
        Section("Mass functions", [predictions.plot()]),
        Section("Predicted parameters", [Table(header, predictions.rows())]),
    ]
    summary_text = "\n".join([predictions.heading, *predictions.remarks])
    write_page(path, "Predicted subhalo mass functions", summary_text, sections, overwrite)
