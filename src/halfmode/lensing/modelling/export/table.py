"""Tables of lens fits, with units, and their files. A missing number is NaN."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Column, Table

from halfmode.lensing.modelling.export.text import escape_unprintable, to_printable_ascii
from halfmode.lensing.modelling.results import DERIVED_UNITS, Candidate, Estimate, LensFit
from halfmode.lensing.modelling.sky_frame import SkyFrame
from halfmode.runtime import __version__
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath, write_atomically

_FORMAT_BY_SUFFIX = {".ecsv": "ascii.ecsv", ".fits": "fits", ".csv": "ascii.csv"}
_ARCSEC_NAMES = "theta_E center_x center_y a3 a4 a3_cos a3_sin a4_cos a4_sin x y position_error pixel_scale"
_UNITS = {
    **dict.fromkeys(_ARCSEC_NAMES.split(), "arcsec"),
    **{"phi3": "rad", "phi4": "rad", "ra": "deg", "dec": "deg", "column": "pix", "row": "pix"},
    **{"m200": "solMass", "mass_within_1kpc": "solMass", "rival": "arcsec", **DERIVED_UNITS},
}
_NFW_NAMES = "m200", "concentration", "redshift"
_COLUMN_AFFIXES = re.compile(r"^(smooth|quality|subhalo\d+|requested)_|_(std|lower68|upper68|limit95)$")
# A spreadsheet evaluates a CSV cell that starts with one of these characters.
_FORMULA_PREFIXES = "=", "+", "-", "@"

Row = dict[str, Any]


def _flatten_estimates(estimates: Mapping[str, Estimate | None], prefix: str = "") -> Row:
    row: Row = {}
    for name, estimate in estimates.items():
        row[prefix + name], row[f"{prefix}{name}_std"] = (estimate.mean, estimate.std) if estimate else (None, None)
    return row


def _compute_sky_position(frame: SkyFrame | None, position: Iterable[float]) -> Row:
    coordinates = frame.to_sky_coordinates(np.array(list(position))) if frame else (None, None)
    return dict(zip(("ra", "dec"), coordinates, strict=True))


def _build_candidate_row(candidate: Candidate, fit: LensFit, frame: SkyFrame | None) -> Row:
    return {
        **{name: getattr(candidate, name) for name in ("x", "y", "column", "row")},
        "position_error": candidate.place_error,
        **_compute_sky_position(frame, fit.facts.to_fit_coordinates(candidate.column, candidate.row)),
        **_flatten_estimates({"mass_within_1kpc": candidate.mass_within_1kpc, "slope": candidate.slope}),
        **{name: getattr(candidate, name) for name in ("delta_log_evidence", "score", "false_alarm_probability")},
        **_flatten_estimates({name: estimate for name in _NFW_NAMES if (estimate := getattr(candidate, name))}),
        **{
            f"{name}_{side}68": value
            for name, interval in candidate.intervals68.items()
            for side, value in zip(("lower", "upper"), interval, strict=True)
        },
        **_build_limit_cells(candidate),
    }


def _build_limit_cells(candidate: Candidate) -> Row:
    """Return the requested position of `candidate`, if any, and the upper limits there."""
    if candidate.requested_position is None:
        return {}
    position = dict(zip(("requested_x", "requested_y"), candidate.requested_position, strict=True))
    return position | {f"{name}_limit95": limit for name, limit in candidate.upper_limits95.items()}


def _build_row_sections(fit: LensFit) -> list[Row]:
    """Return the cells of one lens, in sections that keep their order when lenses have different columns."""
    frame, parameters = SkyFrame.from_metadata(fit.facts), fit.parameters
    centre = [parameters[name].mean if parameters else 0.0 for name in ("center_x", "center_y")]
    subhalo_cells: Row = {} if fit.candidates is None else {"detections": len(fit.detections)}
    for number, detection in enumerate(fit.detections, 1):
        candidate_row = _build_candidate_row(detection, fit, frame)
        subhalo_cells |= {f"subhalo{number}_{name}": value for name, value in candidate_row.items()}
    if fit.candidates and not fit.detections:
        subhalo_cells |= _build_limit_cells(fit.candidates[0])
    return [
        {"name": fit.name, "good": fit.good, "reason": fit.reason, "status": str(fit.status)},
        _flatten_estimates({**parameters, "magnification": fit.magnification} if parameters else {}),
        {"gamma_fixed": fit.is_fixed("gamma"), "fixed_parameters": " ".join(fit.fixed_parameters)},
        _flatten_estimates(fit.derived),
        _compute_sky_position(frame, centre),
        {name: getattr(fit.facts, name) for name in ("z_lens", "z_source", "pixel_scale")},
        {name: getattr(fit.facts, name) or "" for name in ("instrument", "filter")},
        {f"quality_{name}": value for name, value in fit.quality.items()},
        subhalo_cells,
        _flatten_estimates(fit.smooth_parameters or {}, "smooth_"),
        {"notes": "; ".join(fit.notes)},
    ]


def _build_columns(rows: Sequence[Row]) -> list[Column]:
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [np.nan if row.get(name) is None else row[name] for row in rows]
        columns.append(Column(values, name, unit=_UNITS.get(_COLUMN_AFFIXES.sub("", name))))
    return columns


def build_fit_table(fits: Sequence[LensFit]) -> Table:
    """Return a table with one row for each of `fits`."""
    sections = zip(*map(_build_row_sections, fits), strict=True)
    columns = [column for rows in sections for column in _build_columns(rows)]
    return Table(columns, meta={"HMVERS": __version__})


def build_candidate_table(fit: LensFit) -> Table:
    """Return a table with one row for each subhalo candidate of `fit`."""
    frame = SkyFrame.from_metadata(fit.facts)
    rows = [
        {"detected": candidate.detected, "rejection_reason": candidate.rejection_reason or ""}
        | _build_candidate_row(candidate, fit, frame)
        for candidate in fit.candidates or ()
    ]
    return Table(_build_columns(rows))


def build_estimate_table(fit: LensFit, estimates: Mapping[str, Estimate | None]) -> Table:
    """Return a table with one row for each of the `estimates` of `fit` that is not None."""
    rows = [
        (name, estimate.mean, estimate.std, _UNITS.get(name) or "", fit.is_fixed(name))
        for name, estimate in estimates.items()
        if estimate is not None
    ]
    return Table(
        rows=rows or None, names=("name", "mean", "std", "unit", "fixed"), dtype=(str, float, float, str, bool)
    )


def _convert_text_columns(table: Table, convert_text: Callable[[str], str]) -> Table:
    converted = table.copy(copy_data=False)
    for name in table.colnames:
        if table[name].dtype.kind == "U":
            converted.replace_column(name, np.array([convert_text(str(text)) for text in table[name]], str))
    return converted


def to_fits_table(table: Table) -> Table:
    """Return `table` with its text in printable ASCII, which is all that FITS allows."""
    return _convert_text_columns(table, to_printable_ascii)


def _to_csv_text(text: str) -> str:
    return ("'" if text.lstrip().startswith(_FORMULA_PREFIXES) else "") + escape_unprintable(text)


def get_table_format(path: StrPath) -> str:
    """Return astropy's name for the format that the suffix of `path` selects."""
    if (suffix := Path(path).suffix.lower()) not in _FORMAT_BY_SUFFIX:
        raise InputError(f"{path} has no table suffix; end it with one of {', '.join(_FORMAT_BY_SUFFIX)}")
    return _FORMAT_BY_SUFFIX[suffix]


def write_fit_table(fits: Sequence[LensFit], path: StrPath, overwrite: bool) -> None:
    """Write `build_fit_table` as ECSV, FITS or CSV, by the suffix of `path`."""
    table_format = get_table_format(path)
    convert_text = {"fits": to_printable_ascii, "ascii.csv": _to_csv_text}.get(table_format, escape_unprintable)
    table = _convert_text_columns(build_fit_table(fits), convert_text)
    # With a number in the first column, a name that starts with "#" is not read as a comment.
    table.add_column(np.arange(len(table)), 0, "index")
    with write_atomically(path, overwrite) as temporary_path:
        if table_format == "fits":
            table.write(temporary_path, format=table_format)
        else:
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                table.write(file, format=table_format)
