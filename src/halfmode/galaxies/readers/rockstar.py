"""Rockstar's `out_N.list` and `halos_N.M.ascii`, and consistent-trees lists, optionally gzipped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import IO

import numpy as np

from halfmode.galaxies.particles import Frame
from halfmode.galaxies.readers.arepo import find_numbered_chunks, list_parent_directory
from halfmode.galaxies.results import MOCK_DATA_NOTICE
from halfmode.galaxies.subhalos import (
    Subhalos,
    SubhaloSelection,
    estimate_particle_mass,
    is_inside_sphere,
    validate_halo_count,
)
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.inputs import open_text, translate_read_errors

MAX_BYTES = 20_000_000_000
# The maximum offset between the Rockstar and Subfind centres of the same host, in virial radii.
_MAX_HOST_OFFSET = 0.25
# This many subhalos on one side of a host, beyond the farthest halo on the other side, indicate a missing file.
_MIN_UNMATCHED_SUBHALOS = 12
KPC_PER_MPC = 1000.0
REQUIRED_COLUMNS = ("id", "mvir", "rvir", "x", "y", "z")
_TREE_FILE_PATTERN = re.compile(r"tree_(\d{1,2})_(\d{1,2})_(\d{1,2})\.dat(?:\.gz)?")
_NUMBER_PATTERN = r"\s*([-+]?[\d.]+(?:e[-+]?\d+)?)"
# Maps the unit declarations of Rockstar and consistent-trees to the unit that must follow.
_EXPECTED_UNITS = {
    r"Units: Masses in|Mvir: Halo mass \(|Particle mass: *[-+\d.e]++": "Msun/h",
    r"Units: Positions in|X/Y/Z: Halo position \(|(?:Full )?box size *[:=] *[-+\d.e]++": "Mpc/h",
    r"Units: [\w ,]*Radii in|Rvir: Halo radius \(": "kpc/h",
}


@dataclass(frozen=True)
class RockstarHeader:
    """The comment lines at the top of a halo list. `column_names` are in lower case."""

    path: Path
    column_names: list[str]
    comments: str

    def _parse_value(self, pattern: str) -> float | None:
        """Return the number that follows `pattern` in the comments, or None."""
        match = re.search(pattern + _NUMBER_PATTERN, self.comments, re.IGNORECASE)
        with translate_read_errors(self.path, "a Rockstar list"):
            return None if match is None else float(match[1])

    @property
    def particle_mass(self) -> float | None:
        """The particle mass in M☉/h, if declared."""
        return self._parse_value(r"particle mass\s*[:=]")

    @property
    def bounds(self) -> np.ndarray | None:
        """The lower and upper corners of this file's subvolume, shape (2, 3) in comoving kpc/h, if declared."""
        corner_pattern = rf"\({_NUMBER_PATTERN},{_NUMBER_PATTERN},{_NUMBER_PATTERN}\)"
        match = re.search(rf"#Bounds: {corner_pattern} - {corner_pattern}", self.comments)
        with translate_read_errors(self.path, "a Rockstar list"):
            return None if match is None else np.array(match.groups(), float).reshape(2, 3) * KPC_PER_MPC

    def get_unit_system(self, scale_factor: float | None) -> Frame:
        """Return the header's cosmology and box size, at `scale_factor` or else at the header's scale factor."""
        hubble, omega_matter = self._parse_value(r"\bh0?\s*="), self._parse_value(r"\bOm(?:ega_M)?\s*=")
        scale_factor = scale_factor or self._parse_value(r"#\s*a\s*=")
        box_size_mpc = self._parse_value(r"box size\s*[:=]")
        if hubble is None or scale_factor is None:
            raise InputError(f"{self.path}: its header must state h and the scale factor, as Rockstar writes them")
        try:
            return Frame(
                hubble, omega_matter or 0.3, scale_factor, None if box_size_mpc is None else box_size_mpc * KPC_PER_MPC
            )
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None


def parse_header(path: Path, lines: list[str]) -> RockstarHeader | None:
    """Parse the comments in `lines`. Return None if none of them names `REQUIRED_COLUMNS`."""
    comments = [line.strip() for line in lines if line.lstrip().startswith("#")]
    for line in comments:
        column_names = [re.sub(r"\(\d+\)$", "", name) for name in line[1:].lower().split()]
        if set(REQUIRED_COLUMNS) <= set(column_names):
            _validate_units(path, comments)
            return RockstarHeader(path, column_names, "\n".join(comments))
    return None


def _validate_units(path: Path, comments: list[str]) -> None:
    for line in comments:
        for prefix_pattern, expected_unit in _EXPECTED_UNITS.items():
            if match := re.match(rf"# *(?:{prefix_pattern})(.+)", line, re.IGNORECASE):
                unit = re.sub(r"[\s().]|comoving", "", match[1].lower())
                if unit != expected_unit.lower():
                    raise InputError(
                        f"{path} declares '{line}', where Rockstar's {expected_unit} is needed; convert it"
                    )


def is_tree_file(path: Path) -> bool:
    """Return whether `path` is named like a consistent-trees file, `tree_X_Y_Z.dat`."""
    return _TREE_FILE_PATTERN.fullmatch(path.name) is not None


def find_rockstar_files(path: Path) -> list[Path]:
    """Return all `halos_N.M.ascii` with the N of `path`, or all `tree_X_Y_Z.dat`, or else only `path`."""
    if is_tree_file(path) and path.exists():
        return _find_tree_files(path)
    chunks = find_numbered_chunks(path, r"ascii(?:\.gz)?")
    for expected_index, index in enumerate(chunks):
        if index != expected_index:
            raise _build_missing_file_error(path, f"chunk {expected_index}")
    return list(chunks.values())


def _build_missing_file_error(path: Path, missing_file: str) -> InputError:
    return InputError(f"{path} is part of a catalogue, and {missing_file} is missing from its directory; download it")


def _find_tree_files(path: Path) -> list[Path]:
    """Return one file per cell of consistent-trees' grid. locations.dat, if present, names every expected file."""
    matches = ((_TREE_FILE_PATTERN.fullmatch(candidate.name), candidate) for candidate in list_parent_directory(path))
    files_by_cell = {tuple(map(int, match.groups())): candidate for match, candidate in matches if match}
    expected_cells = set(product(*(range(max(axis) + 1) for axis in zip(*files_by_cell, strict=True))))
    if (index_path := path.with_name("locations.dat")).exists():
        with translate_read_errors(index_path, "a list of trees"), index_path.open(encoding="utf-8") as lines:
            expected_cells |= {
                tuple(map(int, match.groups())) for line in lines if (match := _TREE_FILE_PATTERN.search(line))
            }
    if missing_cells := expected_cells - set(files_by_cell):
        raise _build_missing_file_error(path, "tree_{}_{}_{}.dat".format(*min(missing_cells)))
    return [files_by_cell[cell] for cell in sorted(files_by_cell)]


@dataclass(frozen=True)
class _HaloTable:
    """Columns keyed by lower-case name, in the file's units. "bound" is the bound mass, and "mass" the selected one."""

    columns: dict[str, np.ndarray]
    frame: Frame
    headers: list[RockstarHeader]


def _find_header(path: Path) -> RockstarHeader | None:
    with open_text(path, "a halo catalogue") as file:
        lines = iter(lambda: file.readline(100_000), "")  # a binary file may have no newlines
        return parse_header(path, list(islice(lines, 500)))


def is_rockstar(path: Path) -> bool:
    """Return whether the suffix or the header of `path` identifies a Rockstar list."""
    return path.name.removesuffix(".gz").endswith((".list", ".ascii")) or _find_header(path) is not None


def _read_header(path: Path) -> RockstarHeader:
    if (header := _find_header(path)) is None:
        raise InputError(f"{path} is not a Rockstar list: no '#' line names the columns {' '.join(REQUIRED_COLUMNS)}")
    return header


def _iterate_halo_lines(path: Path, file: IO[str]) -> Iterator[str]:
    """Yield the data lines. A tree file's first non-comment line is its tree count, which detects truncation."""
    declared_tree_count, tree_count, has_data_rows = 0, 0, False
    for line in map(str.strip, file):
        if not line or line[0] == "#":
            tree_count += line.startswith("#tree ")
        elif not has_data_rows and line.isdigit():
            declared_tree_count = int(line)
        else:
            has_data_rows = True
            yield line
    if 0 < tree_count < declared_tree_count:
        raise InputError(f"{path} contains {tree_count:,} of its {declared_tree_count:,} trees; download it again")


def _iterate_row_blocks(header: RockstarHeader, column_names: list[str]) -> Iterator[np.ndarray]:
    """Yield blocks of rows of `column_names`. The last column is also parsed, to detect a truncated row."""
    with open_text(header.path, "a halo catalogue") as file:
        column_indices = [*map(header.column_names.index, column_names), len(header.column_names) - 1]
        lines = _iterate_halo_lines(header.path, file)
        while block := list(islice(lines, 20_000)):
            yield np.loadtxt(block, usecols=column_indices, ndmin=2)[:, :-1]


def _read_columns(path: Path, headers: list[RockstarHeader], column_names: list[str]) -> np.ndarray:
    if sum(header.path.stat().st_size for header in headers) > MAX_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_BYTES // 10**9} GB; crop it to the host's region")
    blocks = []
    for header in headers:
        for block in _iterate_row_blocks(header, column_names):
            blocks.append(block)
            validate_halo_count(sum(map(len, blocks)), path)
    if not blocks:
        raise InputError(f"{path} has a header and no halos")
    table = np.concatenate(blocks)
    if not np.isfinite(table).all():
        raise InputError(f"{path} contains values that are not finite in the columns {' '.join(column_names)}")
    return table


def _read_halo_table(path: Path, mass_column: str | None) -> _HaloTable:
    """Read all files of the catalogue that `path` belongs to, at its last snapshot."""
    headers = [_read_header(file) for file in find_rockstar_files(path)]
    available_columns = headers[0].column_names
    # In halos_N.M.ascii, `mvir` counts unbound particles too.
    bound_column = "mbound_vir" if "mbound_vir" in available_columns else "mvir"
    selected_column = (mass_column or bound_column).lower()
    if selected_column not in available_columns:
        raise InputError(
            f"{path} has no mass_column '{selected_column}'; {suggest_name(selected_column, available_columns)}"
        )
    optional_columns = [name for name in ("scale", "np", "num_p", "upid", "pid") if name in available_columns]
    column_names = [*REQUIRED_COLUMNS, *optional_columns, bound_column, selected_column]
    columns = dict(zip(column_names, _read_columns(path, headers, column_names).T, strict=True))
    scale_factor = None
    if "scale" in columns:  # a tree file mixes all snapshots
        scale_factor = float(columns["scale"].max())
        last_snapshot_mask = columns["scale"] == scale_factor
        columns = {name: values[last_snapshot_mask] for name, values in columns.items()}
    frame = headers[0].get_unit_system(scale_factor)
    for header in headers[1:]:
        if header.get_unit_system(scale_factor) != frame:
            raise InputError(f"{header.path} has a different time or cosmology from {headers[0].path}; move it")
    columns.update(bound=columns[bound_column], mass=columns[selected_column])
    return _HaloTable(columns, frame, headers)


def _validate_chunk_coverage(path: Path, halos: _HaloTable, centre: np.ndarray, radius: float) -> None:
    """Check that the chunks' bounds cover the sphere of `radius` about `centre`, both in comoving kpc/h.

    A missing last chunk leaves no gap in the chunk indices, so only the bounds reveal it.
    """
    chunk_bounds = [bounds for header in halos.headers if (bounds := header.bounds) is not None]
    if len(chunk_bounds) < len(halos.headers) or not halos.frame.box:
        return
    directions = np.array([step for step in product((-1, 0, 1), repeat=3) if any(step)], float)
    surface_points = centre + radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    wrapped_points = surface_points[:, None] % halos.frame.box
    lower, upper = np.stack(chunk_bounds, 1)
    is_inside = ((lower <= wrapped_points) & (wrapped_points <= upper)).all(-1)
    if not is_inside.any(1).all():
        raise _build_missing_file_error(path, "the chunk whose Bounds cover the rest of the host")


def _validate_tree_coverage(path: Path, offsets: np.ndarray, subhalo_mask: np.ndarray) -> None:
    """Detect missing tree files, which declare no bounds: the halos then end at a plane through the host."""
    for axis_offsets in (*offsets.T, *-offsets.T):
        if np.sum(-axis_offsets[subhalo_mask] > axis_offsets.max()) >= _MIN_UNMATCHED_SUBHALOS:
            raise _build_missing_file_error(path, "the tree file that covers the other side of the host")


def _get_particle_mass(halos: _HaloTable, subhalo_mask: np.ndarray) -> float | None:
    """Return the particle mass in M☉, from the header or else from the subhalos' particle counts."""
    columns, mass = halos.columns, halos.headers[0].particle_mass
    particle_counts = columns.get("np", columns.get("num_p"))
    if not mass and particle_counts is not None:
        mass = estimate_particle_mass(columns["bound"][subhalo_mask], particle_counts[subhalo_mask])
    return mass / halos.frame.hubble if mass else None


def read_rockstar(path: Path, selection: SubhaloSelection, centre: np.ndarray | None = None) -> Subhalos:
    """Read a host's subhalos. With `centre` (comoving kpc/h), the host is the most massive halo there."""
    halos = _read_halo_table(path, selection.mass_column)
    columns, frame = halos.columns, halos.frame
    coordinates = np.stack([columns[axis] for axis in "xyz"], 1) * KPC_PER_MPC
    masses, radii = columns["bound"] / frame.hubble, frame.kpc(columns["rvir"])
    if centre is None:
        # In a zoom simulation, the high-resolution host has the most particles.
        particle_counts = columns.get("np", columns.get("num_p", masses))
        is_top_level = columns.get("upid", columns.get("pid", np.full(len(masses), -1))) < 0
        host_row = selection.select_host_row(
            columns["id"].astype(np.int64), masses, particle_counts * is_top_level, path
        )
    else:
        is_near_centre = np.linalg.norm(frame.offsets(coordinates, centre), axis=1) <= _MAX_HOST_OFFSET * radii
        if not is_near_centre.any():
            raise InputError(f"{path} has no halo at the centre of the Subfind host; check that the boxes match")
        host_row = int(np.argmax(masses * is_near_centre))
    radius = float(radii[host_row] * selection.aperture)
    _validate_chunk_coverage(path, halos, coordinates[host_row], columns["rvir"][host_row] * selection.aperture)
    subhalo_mask = is_inside_sphere(coordinates, coordinates[host_row], radius, frame)
    subhalo_mask[host_row] = False
    if is_tree_file(path):
        _validate_tree_coverage(path, frame.offsets(coordinates, coordinates[host_row]), subhalo_mask)
    return Subhalos(
        columns["mass"][subhalo_mask] / frame.hubble,
        host_mass=float(masses[host_row]),
        radius=radius,
        host=int(columns["id"][host_row]),
        redshift=frame.redshift,
        name=str(path),
        stand_in=MOCK_DATA_NOTICE in halos.headers[0].comments,
        particle_mass=_get_particle_mass(halos, subhalo_mask),
    )
