"""The directory layouts of DREAMS and IllustrisTNG, and the boxes and parameters of the DREAMS zoom suites."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfmode.galaxies.readers.arepo import ArepoOutput
from halfmode.runtime.errors import InputError
from halfmode.runtime.tables import TableRow, read_rows

SNAPSHOT_DIRECTORY = "Sims"
GROUP_DIRECTORY = "FOF_Subfind"
ROCKSTAR_DIRECTORY = "Rockstar"
PARAMETER_DIRECTORY = "Parameters"
BOX_COUNT, LAST_SNAPSHOT = 1024, 90
SUITE_SUBDIRECTORY = "WDM/MW_zooms/SB4"
PARAMETER_TABLE_NAME = "WDM_TNG_MW_SB4.txt"
# The table gives feedback as multiples of IllustrisTNG's values, which catalogue headers store under these names.
FIDUCIAL_FEEDBACK = {"WindEnergyIn1e51erg": 3.6, "VariableWindVelFactor": 7.4, "BlackHoleFeedbackFactor": 0.1}
_FEEDBACK_COLUMNS = ("sn1", "sn2", "agn")
# Some suites tabulate absolute feedback. SN2 spans 0.5 to 2 as a multiple, and 3.7 to 14.8 as an absolute value.
_MAX_SN2_MULTIPLE = 3.0
# Relative differences in feedback. An unrelated row among 1,024 is within 0.2% of a box with probability 6e-6. A row
# whose position also fits the box index may differ by 2%, as rounded values do.
_TOLERANCE, _IN_ORDER_TOLERANCE = 0.002, 0.02


def replace_top_directory(directory: Path, top_directory: str) -> Path:
    """Return the counterpart of `directory` under another DREAMS `top_directory`, or itself outside that layout."""
    parts = list(directory.absolute().parts)
    for index in reversed(range(len(parts))):
        if parts[index] in (SNAPSHOT_DIRECTORY, GROUP_DIRECTORY, ROCKSTAR_DIRECTORY, PARAMETER_DIRECTORY):
            return Path(*parts[:index], top_directory, *parts[index + 1 :])
    return directory


def find_group_catalogue(path: Path) -> Path | None:
    """Return the Subfind catalogue of a snapshot or Rockstar list, if one exists in a standard location."""
    match = re.match(r"(?:snap(?:shot|dir)?|out|halos)_(\d+)", path.name)
    if match is None:
        return None
    snapshot_label = f"{int(match[1]):03d}"
    directory = path.absolute().parent
    candidates = [
        replace_top_directory(directory, GROUP_DIRECTORY) / f"fof_subhalo_tab_{snapshot_label}.hdf5",
        directory / f"fof_subhalo_tab_{snapshot_label}.hdf5",
        directory / f"groups_{snapshot_label}.hdf5",
        directory / f"groups_{snapshot_label}",
        directory.parent / f"groups_{snapshot_label}",
    ]
    return next((candidate for candidate in candidates if candidate.exists()), None)


@dataclass(frozen=True)
class BoxParameters:
    """One box's parameters. `inverse_wdm` is the inverse particle mass, in 1/keV.

    `sn1`, `sn2` and `agn` are the wind energy, wind speed and AGN feedback, as multiples of IllustrisTNG's values.
    """

    inverse_wdm: float
    sn1: float
    sn2: float
    agn: float

    @property
    def feedback(self) -> dict[str, float]:
        """The absolute feedback parameters, keyed by their names in a catalogue's header."""
        multiples = self.sn1, self.sn2, self.agn
        return {
            name: multiple * fiducial
            for (name, fiducial), multiple in zip(FIDUCIAL_FEEDBACK.items(), multiples, strict=True)
        }


@dataclass(frozen=True)
class Box:
    """The paths of one box's snapshot, Subfind catalogue (`groups`) and Rockstar list."""

    index: int
    snapshot: Path
    groups: Path
    rockstar: Path

    @classmethod
    def from_suite_directory(cls, suite_directory: Path, index: int, snapshot_index: int) -> Box:
        """Build the standard paths of box `index`, preferring a gzipped Rockstar list. The files need not exist."""
        directory = suite_directory / f"box_{index}"
        rockstar_path = replace_top_directory(directory, ROCKSTAR_DIRECTORY) / f"out_{snapshot_index}.list"
        gzip_path = rockstar_path.with_suffix(".list.gz")
        return cls(
            index,
            directory / f"snap_{snapshot_index:03d}.hdf5",
            replace_top_directory(directory, GROUP_DIRECTORY) / f"fof_subhalo_tab_{snapshot_index:03d}.hdf5",
            gzip_path if gzip_path.exists() else rockstar_path,
        )


def find_suite(directory: Path) -> Path:
    """Find the directory of `box_N` snapshots, from the download's root or any directory between the two.

    The layout is Sims/<dark matter>/<host type>/<suite>/box_N. Gravity-only suites, which have no stars, are ignored.
    """
    for search_root in (directory, replace_top_directory(directory, SNAPSHOT_DIRECTORY)):
        for pattern in ("", "*/", "*/*/", "*/*/*/", f"{SNAPSHOT_DIRECTORY}/*/*/*/"):
            suites = {
                replace_top_directory(box.parent, SNAPSHOT_DIRECTORY)
                for box in search_root.glob(f"{pattern}box_*")
                if not box.parent.name.endswith("_Nbody")
            }
            # The paper's suite is the default among several.
            suites = {suite for suite in suites if suite.match(SUITE_SUBDIRECTORY, case_sensitive=False)} or suites
            if len(suites) > 1:
                raise InputError(
                    f"{directory} has several suites; specify one of {', '.join(map(str, sorted(suites)))}"
                )
            if suites:
                return suites.pop()
    raise InputError(
        f"{directory} is not a DREAMS directory or a box: it has no {SNAPSHOT_DIRECTORY}/{SUITE_SUBDIRECTORY}/box_N "
        "and no groups_NNN; specify one, or 'stand-in'"
    )


def list_boxes(suite_directory: Path, snapshot_index: int) -> list[Box]:
    """List the boxes that have a snapshot, Subfind or Rockstar directory, by ascending index."""
    indices = {
        int(match[1])
        for top_directory in (SNAPSHOT_DIRECTORY, GROUP_DIRECTORY, ROCKSTAR_DIRECTORY)
        for directory in replace_top_directory(suite_directory, top_directory).glob("box_*")
        if (match := re.fullmatch(r"box_(\d+)", directory.name))
    }
    return [Box.from_suite_directory(suite_directory, index, snapshot_index) for index in sorted(indices)]


def get_default_parameter_table(suite_directory: Path) -> Path:
    """Return the path of the parameter table in the standard layout."""
    directory = replace_top_directory(suite_directory, PARAMETER_DIRECTORY).parent
    return min(directory.glob(f"*_{suite_directory.name}.txt"), default=directory / PARAMETER_TABLE_NAME)


def read_parameters(table_path: Path, boxes: list[Box]) -> dict[int, BoxParameters]:
    """Read the parameters by box index: from a `box` column, or else by the feedback values in the catalogues."""
    is_cold = any("CDM" in box.snapshot.parts[-5:] for box in boxes) or table_path.name.startswith("CDM")
    rows = read_rows(table_path, _FEEDBACK_COLUMNS if is_cold else ("wdm", *_FEEDBACK_COLUMNS))
    if any("box" in row.cells for row in rows):
        parameters_by_box = {}
        for row in rows:
            box_index = row.get_number("box")
            if box_index is None or not box_index.is_integer() or box_index in parameters_by_box:
                raise row.build_error(f"box is {box_index}; it must be a unique integer")
            parameters_by_box[int(box_index)] = _parse_parameter_row(row, is_cold)
        return parameters_by_box
    return _match_rows_to_boxes(table_path, [_parse_parameter_row(row, is_cold) for row in rows], boxes)


def _match_rows_to_boxes(table_path: Path, rows: list[BoxParameters], boxes: list[Box]) -> dict[int, BoxParameters]:
    """Match each box to the row with the feedback values in its catalogue. A box with no such row is omitted.

    A catalogue with no feedback values takes the row of its box index, if the table is complete and in box order.
    """
    row_feedback = np.array([list(row.feedback.values()) for row in rows])
    # Deleting rows from a table in box order lowers a row's index by at most the number deleted.
    deleted_row_count, row_indices = BOX_COUNT - len(rows), np.arange(len(rows))
    row_by_box: dict[int, int] = {}
    unidentified_boxes = []
    for box in boxes:
        if (feedback := _read_feedback(box.groups)) is None:
            unidentified_boxes.append(box.index)
            continue
        errors = np.abs(feedback / row_feedback - 1).max(1)
        is_in_order = (box.index - deleted_row_count <= row_indices) & (row_indices <= box.index)
        matches = np.flatnonzero(is_in_order & (errors <= _IN_ORDER_TOLERANCE) & (errors <= errors.min() + _TOLERANCE))
        if not matches.size:
            matches = np.flatnonzero(errors <= _TOLERANCE)
        if not matches.size:
            continue
        if len({rows[index] for index in matches}) > 1 or matches[0] in row_by_box.values():
            raise InputError(f"{table_path}: the feedback values of box {box.index} are not unique; add a 'box' column")
        row_by_box[box.index] = int(matches[0])
    is_in_box_order = all(box_index == row_index for box_index, row_index in row_by_box.items())
    is_contradicted = not row_by_box and len(unidentified_boxes) < len(boxes)
    if deleted_row_count == 0 and is_in_box_order and not is_contradicted:
        row_by_box |= {box_index: box_index for box_index in unidentified_boxes if box_index < BOX_COUNT}
    if not row_by_box:
        raise InputError(
            f"{table_path}: none of its {len(rows)} rows matches {', '.join(FIDUCIAL_FEEDBACK)} in a box's Subfind "
            "catalogue; use the suite's own table, or add a 'box' column"
        )
    return {box_index: rows[row_index] for box_index, row_index in row_by_box.items()}


def _parse_parameter_row(row: TableRow, is_cold: bool) -> BoxParameters:
    inverse_wdm = 0.0 if is_cold else row.get_number("wdm") or math.nan
    feedback = np.array([row.get_number(column) or math.nan for column in _FEEDBACK_COLUMNS])
    if not (0 <= inverse_wdm < math.inf and np.all((feedback > 0) & np.isfinite(feedback))):
        raise row.build_error("WDM, SN1, SN2 and AGN must all be positive numbers")
    if feedback[1] > _MAX_SN2_MULTIPLE:
        feedback /= list(FIDUCIAL_FEEDBACK.values())
    parameters = BoxParameters(inverse_wdm, *feedback.tolist())
    if parameters.inverse_wdm > 1.5:
        raise row.build_error(f"WDM is {parameters.inverse_wdm:g}; it must be the inverse particle mass, in 1/keV")
    return parameters


def _read_feedback(catalogue_path: Path) -> np.ndarray | None:
    """Read the values of the `FIDUCIAL_FEEDBACK` names, or return None if the catalogue is unreadable or lacks one."""
    try:
        catalogue = ArepoOutput.open(catalogue_path, ())
        return np.array([catalogue.get_scalar_attribute(name) for name in FIDUCIAL_FEEDBACK])
    except InputError:
        return None  # an unreadable box is reported and skipped later
