"""Dispatch on a subhalo catalogue's format, and the reader of text tables of masses."""

import re
from pathlib import Path

import numpy as np

from halfmode.galaxies.readers.dreams import find_group_catalogue
from halfmode.galaxies.readers.rockstar import REQUIRED_COLUMNS, is_rockstar, read_rockstar
from halfmode.galaxies.readers.subfind import open_catalogue, read_subfind, select_host_group
from halfmode.galaxies.subhalos import Subhalos, SubhaloSelection
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.tables import has_column, normalise_column_name, read_numeric_table, read_preamble, read_rows

_LITTLE_H_PATTERN = r"/ *h\b|\bh *[\^*]* *[{(]?-1|h⁻¹|(?:sun|sol|over|per)_?h\b"
_SCALED_UNIT_PATTERN = r"(?:\bin|\bunits?\b(?: of|:)?|[(\[]) *(?:1(?:\.0*)?e|10 *[\^*]|k?g\b)"
_HOST_COLUMNS = ("host", "host_id", "upid")
_MASS_TABLE_REMEDY = "save one host's subhalos, with their masses in M☉ (no h) in a column named 'mass'"


def read_mass_table(path: Path, mass_column: str | None) -> Subhalos:
    """Read masses in M☉ from the column `mass_column`, or else the column `mass`, or else the only column."""
    preamble = read_preamble(path)
    for line in preamble:
        if unit_match := re.search(f"{_LITTLE_H_PATTERN}|{_SCALED_UNIT_PATTERN}", line, re.IGNORECASE):
            raise InputError(f"{path} declares '{unit_match[0]}' in '{line[:80]}'; give masses in M☉, with no h")
    column = normalise_column_name(mass_column or "mass")
    if mass_column or has_column(path, column):
        return Subhalos(_read_mass_column(path, column), name=str(path))
    if any(set(REQUIRED_COLUMNS) <= set(re.findall(r"\w+", line.lower())) for line in preamble):
        raise InputError(
            f"{path} is a table exported from a Rockstar list, without the header that states h and the units; "
            f"use the original list, or {_MASS_TABLE_REMEDY}"
        )
    values = read_numeric_table(path)
    if values.shape[1] > 1:
        raise InputError(f"{path} has {values.shape[1]} columns; name one of them 'mass', or set mass_column")
    return Subhalos(values[:, 0], name=str(path))


def _read_mass_column(path: Path, column: str) -> np.ndarray:
    masses, rows = [], read_rows(path, [column])
    for host_column in _HOST_COLUMNS:
        if (host_count := len({row.cells[host_column] for row in rows if host_column in row.cells})) > 1:
            raise InputError(f"{path} has {host_count:,} different values of {host_column}; {_MASS_TABLE_REMEDY}")
    for row in rows:
        if (mass := row.get_number(column)) is None:
            raise row.build_error(f"{column} is blank; fill it in, or delete the row")
        if not 0 <= mass < np.inf:
            raise row.build_error(f"{column} is {mass:g}; give a mass in M☉")
        if any(cell.lower() in ("total", "sum") for cell in row.cells.values()):
            raise row.build_error("a total is not a subhalo; delete the row")
        masses.append(mass)
    return np.array(masses)


def read_subhalos(catalogue: StrPath, choice: SubhaloSelection | None = None) -> Subhalos:
    """Read one host's subhalos.

    Rockstar does not record contamination, so a Subfind catalogue in a standard location, if any, selects the host.

    Args:
        catalogue: A Subfind catalogue (`.hdf5`, or a directory of chunks), a Rockstar list, or a text table of masses
            in M☉.
        choice: The host, aperture and mass column; the defaults are those of `fit`.

    Returns:
        The subhalo masses in M☉, with the host's mass and radius (kpc).
    """
    path, choice = Path(catalogue), choice or SubhaloSelection()
    if path.is_dir() or path.suffix.lower() in (".hdf5", ".h5"):
        return read_subfind(path, choice)
    if not is_rockstar(path):
        for key, field in SubhaloSelection.model_fields.items():
            if key != "mass_column" and getattr(choice, key) != field.default:
                raise InputError(f"{key} does not apply to {path}, a mass table of one host's subhalos")
        return read_mass_table(path, choice.mass_column)
    group_catalogue_path = find_group_catalogue(path) if isinstance(choice.host, str) and path.exists() else None
    centre = (
        None if group_catalogue_path is None else select_host_group(open_catalogue(group_catalogue_path), choice).centre
    )
    return read_rockstar(path, choice, centre)
