"""The report of `lens fit` and `lens scan`: a sortable, filterable index that links to a section or page per lens."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from matplotlib.figure import Figure

from halfmode.lensing.modelling.candidate_text import format_nfw_parameters, format_upper_limits
from halfmode.lensing.modelling.collection import LensFits
from halfmode.lensing.modelling.export.outputs import format_file_stem
from halfmode.lensing.modelling.plots import CURVE_COLOUR, DETECTION_COLOUR, plot_lens_fit
from halfmode.lensing.modelling.results import Candidate, Estimate, LensFit
from halfmode.report.html import Section, Table, render_template
from halfmode.report.panel_images import build_panel_images, encode_thumbnail, to_data_url
from halfmode.runtime.errors import OutputExistsError
from halfmode.runtime.outputs import StrPath, validate_writable, write_atomically
from halfmode.runtime.progress import report_progress

# A larger set gets a directory with a page for each lens.
MAX_SINGLE_PAGE_LENSES = 60
# The index displays this many rows at a time, so that the browser's layout time does not grow with the set.
ROWS_PER_BATCH = 50
# Name: (label, format specification).
_PARAMETER_FORMATS = {
    "theta_E": ("θ_E (″)", ".3f"),
    "gamma": ("Slope γ", ".2f"),
    **{name: (name, ".3f") for name in ("e1", "e2")},
    **{name: (f"{name} (″)", ".3f") for name in ("center_x", "center_y")},
    **{name: (f"Shear {name}", ".3f") for name in ("gamma1", "gamma2")},
    **{name: (f"Multipole {name} (″)", ".3f") for name in ("a3", "a4")},
}
_DERIVED_FORMATS = {
    "magnification": ("Magnification", ".1f"),
    "einstein_mass": ("Einstein mass (10¹¹ M☉)", ".2f"),
    "axis_ratio": ("Axis ratio", ".2f"),
    "position_angle": ("Position angle (° E of N)", ".1f"),
    "shear_strength": ("Shear", ".3f"),
    "shear_position_angle": ("Shear angle (° E of N)", ".1f"),
    "source_magnitude": ("Source magnitude", ".2f"),
    "source_half_light_radius": ("Source half-light radius (″)", ".3f"),
    "lens_magnitude": ("Lens magnitude", ".2f"),
    "lens_half_light_radius": ("Lens half-light radius (″)", ".2f"),
}
_COLOURS = {"curve_colour": CURVE_COLOUR, "detection_colour": DETECTION_COLOUR}


@dataclass(frozen=True)
class _IndexRow:
    """One lens in the index. Each of `cells` is (its text, the number by which it sorts, or None)."""

    fit: LensFit
    link: str
    thumbnail_url: str | None
    cells: list[tuple[str, float | None]]


def _convert_unit(estimate: Estimate | None, unit: float) -> Estimate | None:
    return None if estimate is None else Estimate(estimate.mean / unit, estimate.std / unit)


def _format_candidate_row(candidate: Candidate) -> list[str]:
    mass = _convert_unit(candidate.mass_within_1kpc, 1e9)
    outcome = "Detected" if candidate.detected else "Not significant"
    outcome += ", luminous" * candidate.luminous
    if candidate.alternatives:
        name, gain = max(candidate.alternatives.items(), key=lambda item: item[1])
        outcome += f"; the best alternative is {name.replace('_', ' ')}, with {gain:.0f}"
    outcome = f"Ruled out: {candidate.rejection_reason}" if candidate.rejection_reason else outcome
    if candidate.detected and candidate.m200 is not None:
        outcome += f". As an NFW halo: {format_nfw_parameters(candidate)}"
    if candidate.upper_limits95:
        outcome += f". {format_upper_limits(candidate)}"
    return [
        f"{candidate.x:+.2f}, {candidate.y:+.2f}",
        "" if mass is None else f"{mass:.2f}",
        f"{candidate.slope:.2f}",
        f"{candidate.delta_log_evidence:.0f}",
        f"{candidate.false_alarm_probability:.1g}",
        outcome,
    ]


def _build_candidate_table(fit: LensFit) -> Table | None:
    header = ["Candidate at x, y (″)", "10⁹ M☉ within 1 kpc", "Slope", "Δ ln evidence", "False-alarm probability"]
    header.append("Outcome")
    return Table(header, [_format_candidate_row(candidate) for candidate in fit.candidates]) if fit.candidates else None


def _build_model_tables(fit: LensFit) -> list[Table]:
    """Build the table of parameters, with the smooth model's after a detection, and that of derived quantities."""
    if not fit.parameters:
        return []
    models = {"Value": fit}
    if fit.smooth_parameters:
        smooth_fit = LensFit(fit.name, "", parameters=fit.smooth_parameters, fixed_parameters=fit.fixed_parameters)
        models = {"With subhalo": fit, "Without": smooth_fit}
    parameter_rows = [
        [label, *(model.format_parameter(name, spec) for model in models.values())]
        for name, (label, spec) in _PARAMETER_FORMATS.items()
    ]
    derived = {"magnification": fit.magnification, **fit.derived}
    derived["einstein_mass"] = _convert_unit(derived.get("einstein_mass"), 1e11)
    derived_rows = [
        [label, format(derived[name], spec)] for name, (label, spec) in _DERIVED_FORMATS.items() if derived.get(name)
    ]
    return [Table(["Parameter", *models], parameter_rows), Table(["Derived quantity", "Value"], derived_rows)]


def build_fit_section(fit: LensFit) -> Section:
    """Build one lens's section for a page of figures: its summary, notes, figure and subhalo candidates."""
    blocks: list[str | Table | Figure] = [str(fit).splitlines()[0], *(f"Note: {note}." for note in fit.notes)]
    if fit.images:
        blocks.append(plot_lens_fit(fit))
    return Section(fit.name, [*blocks, *filter(None, [_build_candidate_table(fit)])])


def _describe_lens(fit: LensFit) -> dict[str, Any]:
    """Return the argument of the template's `render_lens`."""
    return {
        "fit": fit,
        "panels": build_panel_images(fit),
        "candidate_table": _build_candidate_table(fit),
        "model_tables": _build_model_tables(fit),
        **_COLOURS,
    }


def _build_index_cells(fit: LensFit) -> list[tuple[str, float | None]]:
    def format_number(value: float | Estimate | None, spec: str) -> tuple[str, float | None]:
        return "" if value is None else format(value, spec), value.mean if isinstance(value, Estimate) else value

    parameter_cells = [
        (fit.format_parameter(name, spec), fit.parameters[name].mean) if fit.parameters else ("", None)
        for name, spec in (("theta_E", ".3f"), ("gamma", ".2f"))
    ]
    chi2 = fit.quality.get("chi2_with_subhalos") or fit.quality.get("chi2")
    cells = [*parameter_cells, format_number(fit.magnification, ".1f"), format_number(fit.quality.get("arcs"), ".0f")]
    cells.append(format_number(chi2, ".2f"))
    if fit.candidates is not None:
        probability = min((candidate.false_alarm_probability for candidate in fit.candidates), default=None)
        cells += [format_number(len(fit.detections), "d"), format_number(probability, ".1g")]
    return cells


def _render_index(fits: LensFits, path: Path, rows: Iterator[_IndexRow], lenses: Iterator[Any]) -> None:
    is_scan = any(fit.candidates is not None for fit in fits.summaries)
    headers = ["θ_E (″)", "Slope γ", "Magnification", "Arc S/N", "χ² per pixel"]
    render_template(
        "fit_index.html",
        path,
        title="Lens models",
        summary_text=fits.headline,
        headers=headers + ["Subhalos", "False-alarm probability"] * is_scan,
        statuses=sorted({str(fit.status) for fit in fits.summaries}),
        is_scan=is_scan,
        rows=rows,
        rows_per_batch=ROWS_PER_BATCH,
        lenses=lenses,
    )


def _render_lens_page(fit: LensFit, path: Path, index_link: str | None = None) -> None:
    context = {"title": fit.name, "summary_text": str(fit), "index_link": index_link}
    render_template("fit_page.html", path, lens=_describe_lens(fit), **context)


def write_fit_page(fit: LensFit, path: StrPath, overwrite: bool = False) -> None:
    """Write the self-contained page of one lens."""
    with write_atomically(path, overwrite) as temporary_path:
        _render_lens_page(fit, temporary_path)


def get_page_directory(path: StrPath) -> Path:
    """Return the directory of the lens pages of the report at `path`: `scan_lenses` for `scan.html`."""
    return Path(path).parent / f"{Path(path).stem}_lenses"


def validate_page_directory(directory: Path, overwrite: bool) -> None:
    """Raise `InputError` if `directory` is unwritable, or exists without `overwrite`."""
    validate_writable(directory / "page.html")
    if os.path.lexists(directory) and not overwrite:
        raise OutputExistsError(f"{directory} exists; choose another report name, or replace it with --overwrite")


def write_fits_report(fits: LensFits, path: StrPath, overwrite: bool = False) -> None:
    """Write the report of `fits`, with detections first. One lens's images are in memory at a time."""
    order = sorted(range(len(fits)), key=lambda index: not fits.summaries[index].detections)
    if len(fits) <= MAX_SINGLE_PAGE_LENSES:
        with write_atomically(path, overwrite) as temporary_path:
            lenses = (_describe_lens(fits[index]) | {"anchor": f"lens-{index}"} for index in order)
            _render_index(fits, temporary_path, (_build_embedded_row(fits[index], index) for index in order), lenses)
        return
    directory = get_page_directory(path)
    validate_page_directory(directory, overwrite)
    with write_atomically(path, overwrite) as temporary_path, TemporaryDirectory(dir=temporary_path.parent) as staging:
        _render_index(fits, temporary_path, _write_lens_pages(fits, order, Path(path), Path(staging)), iter(()))
        directory.mkdir(exist_ok=True)
        for file in Path(staging).iterdir():
            file.move_into(directory)


def _build_embedded_row(fit: LensFit, index: int) -> _IndexRow:
    thumbnail_url = to_data_url(encode_thumbnail(fit)) if fit.images else None
    return _IndexRow(fit, f"#lens-{index}", thumbnail_url, _build_index_cells(fit))


def _write_lens_pages(
    fits: LensFits, order: list[int], index_path: Path, output_directory: Path
) -> Iterator[_IndexRow]:
    """Write each lens's page and thumbnail in `output_directory`, and yield its row of the index."""
    directory_url = quote(os.fsencode(get_page_directory(index_path).name))
    with report_progress("Writing lens pages", len(order)) as update_progress:
        for completed_count, index in enumerate(order, 1):
            fit = fits[index]
            stem, thumbnail_url = format_file_stem(index, fit.name), None
            _render_lens_page(fit, output_directory / f"{stem}.html", f"../{quote(os.fsencode(index_path.name))}")
            if fit.images:
                (output_directory / f"{stem}.png").write_bytes(encode_thumbnail(fit))
                thumbnail_url = f"{directory_url}/{stem}.png"
            yield _IndexRow(fit, f"{directory_url}/{stem}.html", thumbnail_url, _build_index_cells(fit))
            update_progress(completed_count)
