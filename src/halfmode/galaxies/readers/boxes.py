"""The hosts of a cosmological box: IllustrisTNG and CAMELS outputs, and host tables extracted from them.

The group table is scanned in blocks, and subhalos and particles are read one group at a time. Memory therefore follows
the largest host, not the box.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import h5py
import numpy as np

from halfmode.galaxies.particles import Frame
from halfmode.galaxies.readers import dreams
from halfmode.galaxies.readers.arepo import ArepoOutput
from halfmode.galaxies.readers.subfind import (
    PARTICLE_TYPE_COUNT,
    STAR_TYPE,
    get_first_group_index,
    get_tabulated_particle_mass,
    read_cosmological_mask,
)
from halfmode.galaxies.subhalos import estimate_particle_mass
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors

GROUPS_PER_BLOCK = 2**16
_CATALOGUE_PATTERN = re.compile(r"(?:groups|fof_subhalo_tab)_(\d+)(?:\.\d+)?(?:\.hdf5)?")
_SNAPSHOT_PATTERN = re.compile(r"snap(?:shot|dir)?_(\d+)(?:\.\d+)?(?:\.hdf5)?")
# The columns of SDSS g and r in SubhaloStellarPhotometrics, of 8. A subhalo without stars has a magnitude of 1e37.
_G_AND_R_COLUMNS, _PHOTOMETRY_COLUMN_COUNT, _MAX_MAGNITUDE = [4, 5], 8, 100
_HOST_TABLE_DESCRIPTION = "a host table"


@dataclass(frozen=True)
class GroupMembers:
    """The subhalos of one FoF group, with the central subhalo first. Units are M☉ and physical kpc.

    `offsets` (N, 3) are from the group's centre. `is_cosmological` is false for baryonic clumps. `magnitudes` (N, 2)
    are absolute AB magnitudes in SDSS g and r. The last three arrays are NaN where the catalogue has no value.
    """

    offsets: np.ndarray
    masses: np.ndarray
    is_cosmological: np.ndarray
    stellar_masses: np.ndarray
    stellar_half_mass_radii: np.ndarray
    metallicities: np.ndarray
    magnitudes: np.ndarray


@dataclass(frozen=True)
class BoxHost:
    """A FoF group. `mass` (M☉) and `radius` (physical kpc) are at 200 times the critical density.

    `row` indexes the file's groups, and `subhalo_rows` its subhalos. `particle_rows` holds a range of snapshot rows for
    each particle type, or nothing if the catalogue has no lengths.
    """

    row: int
    mass: float
    radius: float
    subhalo_rows: range
    particle_rows: tuple[range, ...] = ()


@dataclass(frozen=True)
class BoxPaths:
    """The group catalogue or host table of a box, and its snapshot if there is one."""

    catalogue: Path
    snapshot: Path | None


def find_box(path: Path, snapshot_index: int | None) -> BoxPaths | None:
    """Locate a box from its simulation directory, snapshot or catalogue. Return None for a directory without one.

    Without `snapshot_index`, a directory's last snapshot is used.
    """
    if not path.exists():
        return None
    name_match = _CATALOGUE_PATTERN.fullmatch(path.name) or _SNAPSHOT_PATTERN.fullmatch(path.name)
    if name_match is None and path.is_file():
        return BoxPaths(path, None)
    directory = path.absolute()
    if name_match:
        if snapshot_index not in (None, int(name_match[1])):
            raise InputError(f"snapshot is {snapshot_index}, but {path} is snapshot {int(name_match[1])}")
        snapshot_index, directory = int(name_match[1]), directory.parent
        if _CATALOGUE_PATTERN.fullmatch(directory.name) or _SNAPSHOT_PATTERN.fullmatch(directory.name):
            directory = directory.parent
    elif (directory / "output").is_dir():
        directory /= "output"
    catalogues = _list_outputs(directory, dreams.GROUP_DIRECTORY, _CATALOGUE_PATTERN)
    if not (catalogues or name_match):
        return None
    if re.fullmatch(r"box_\d+", directory.name):
        raise InputError(f"{path} belongs to one DREAMS zoom simulation; specify the suite's directory")
    snapshot_index = max(catalogues) if snapshot_index is None else snapshot_index
    if snapshot_index not in catalogues:
        raise InputError(f"{directory} has no group catalogue for snapshot {snapshot_index}")
    snapshots = _list_outputs(directory, dreams.SNAPSHOT_DIRECTORY, _SNAPSHOT_PATTERN)
    return BoxPaths(catalogues[snapshot_index], snapshots.get(snapshot_index))


def _list_outputs(directory: Path, top_directory: str, pattern: re.Pattern[str]) -> dict[int, Path]:
    """Return the entries that match `pattern` by snapshot index, from `directory` or its CAMELS counterpart."""
    entries = [*dreams.replace_top_directory(directory, top_directory).glob("*"), *directory.glob("*")]
    return {int(match[1]): entry for entry in entries if (match := pattern.fullmatch(entry.name))}


def _convert_members(frame: Frame, offsets: np.ndarray, columns: Mapping[str, np.ndarray]) -> GroupMembers:
    """Convert `columns`, in code units, to `GroupMembers`. Optional columns may be absent or hold only the central."""

    def pad_column(name: str, *row_shape: int) -> np.ndarray:
        padded = np.full((len(offsets), *row_shape), np.nan)
        values = columns.get(name, padded[:0])
        padded[: len(values)] = values
        return padded

    magnitudes = pad_column("SubhaloStellarPhotometrics", _PHOTOMETRY_COLUMN_COUNT)[:, _G_AND_R_COLUMNS]
    return GroupMembers(
        offsets,
        frame.solar_masses(columns["SubhaloMass"]),
        columns["SubhaloFlag"] > 0,
        frame.solar_masses(columns["StellarMass"]),
        frame.kpc(pad_column("SubhaloHalfmassRadType", PARTICLE_TYPE_COUNT)[:, STAR_TYPE]),
        pad_column("SubhaloStarMetallicity"),
        np.where(magnitudes < _MAX_MAGNITUDE, magnitudes, np.nan),
    )


# The optional photometric fields of a subhalo, with their column counts.
_STELLAR_FIELDS = {
    "SubhaloHalfmassRadType": PARTICLE_TYPE_COUNT,
    "SubhaloStarMetallicity": None,
    "SubhaloStellarPhotometrics": _PHOTOMETRY_COLUMN_COUNT,
}


@dataclass(frozen=True)
class SubfindBox:
    """A Subfind catalogue: all of its chunks, or consecutive chunks whose groups are complete."""

    catalogue: ArepoOutput
    frame: Frame
    name: str

    @classmethod
    def open(cls, path: Path) -> Self:
        catalogue = ArepoOutput.open(path, ("Group", "Subhalo"))
        if not catalogue.count_rows("Group/Group_M_Crit200"):
            raise InputError(f"{path} has no Group/Group_M_Crit200; specify a Subfind catalogue or a host table")
        frame = catalogue.get_unit_system()
        return cls(catalogue, frame, f"a box of {frame.box / 1000:g} Mpc/h" if frame.box else "a box")

    @property
    def files(self) -> list[Path]:
        return list(self.catalogue.chunks.values())

    def iterate_hosts(self, min_mass: float, max_mass: float) -> Iterator[tuple[int, BoxHost]]:
        """Yield the catalogue index and the properties of each group with M200 in the given range (M☉)."""
        catalogue, first_index = self.catalogue, get_first_group_index(self.catalogue)
        group_count, previous_ends = catalogue.count_rows("Group/Group_M_Crit200"), 0
        for start in range(0, group_count, GROUPS_PER_BLOCK):
            rows = range(start, min(start + GROUPS_PER_BLOCK, group_count))
            masses = self.frame.solar_masses(catalogue.read_field("Group/Group_M_Crit200", rows))
            radii = self.frame.kpc(catalogue.read_field("Group/Group_R_Crit200", rows))
            # Subhalos and particles are stored in the order of their groups. Column 0 counts the subhalos.
            lengths = catalogue.read_field("Group/GroupNsubs", rows)[:, None].astype(np.int64)
            if "Group/GroupLenType" in catalogue:
                particle_counts = catalogue.read_field("Group/GroupLenType", rows, PARTICLE_TYPE_COUNT)
                lengths = np.hstack([lengths, particle_counts.astype(np.int64)])
            ends = previous_ends + lengths.cumsum(0)
            previous_ends = ends[-1]
            for index in np.flatnonzero((masses >= min_mass) & (masses <= max_mass) & (lengths[:, 0] > 0)).tolist():
                subhalo_rows, *particle_rows = map(range, ends[index] - lengths[index], ends[index], strict=True)
                host = BoxHost(rows[index], masses[index], radii[index], subhalo_rows, tuple(particle_rows))
                yield first_index + host.row, host

    def read_centre(self, host: BoxHost) -> np.ndarray:
        """Read the group's position in comoving kpc/h."""
        return self.catalogue.read_field("Group/GroupPos", range(host.row, host.row + 1), 3)[0]

    def read_members(self, host: BoxHost) -> GroupMembers:
        catalogue, rows = self.catalogue, host.subhalo_rows
        columns = {
            name: catalogue.read_field(f"Subhalo/{name}", rows, column_count)
            for name, column_count in _STELLAR_FIELDS.items()
            if f"Subhalo/{name}" in catalogue
        }
        columns |= {
            "SubhaloMass": catalogue.read_field("Subhalo/SubhaloMass", rows),
            "SubhaloFlag": read_cosmological_mask(catalogue, rows),
            "StellarMass": catalogue.read_field("Subhalo/SubhaloMassType", rows, PARTICLE_TYPE_COUNT)[:, STAR_TYPE],
        }
        offsets = self.frame.offsets(catalogue.read_field("Subhalo/SubhaloPos", rows, 3), self.read_centre(host))
        return _convert_members(self.frame, offsets, columns)

    def read_star_counts(self, host: BoxHost) -> np.ndarray:
        """Read each member's star particle count. A group's particles are stored in the order of its members."""
        lengths = self.catalogue.read_field("Subhalo/SubhaloLenType", host.subhalo_rows, PARTICLE_TYPE_COUNT)
        return lengths[:, STAR_TYPE].astype(np.int64)

    def read_particle_mass(self, host: BoxHost) -> float | None:
        """Return the dark-matter particle mass in M☉, from the header or else from the members of `host`."""
        if (mass := get_tabulated_particle_mass(self.catalogue)) or "Subhalo/SubhaloLen" not in self.catalogue:
            return mass
        lengths = self.catalogue.read_field("Subhalo/SubhaloLen", host.subhalo_rows)
        return estimate_particle_mass(self.read_members(host).masses, lengths)


@dataclass(frozen=True)
class HostTable:
    """An HDF5 extract with the groups `hosts` and `subhalos`, whose layout docs/galaxy-reference.md gives."""

    path: Path
    frame: Frame
    name: str

    @classmethod
    def open(cls, path: Path) -> Self:
        with translate_read_errors(path, _HOST_TABLE_DESCRIPTION), h5py.File(path, "r") as file:
            attributes = file.attrs
            # Ω_m affects only the ages of star particles, of which a table has none.
            frame = Frame(float(attributes["h"]), 0.3, 1 / (1 + float(attributes.get("redshift", 0))))
            return cls(path, frame, str(attributes.get("simulation", "a box")))

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def _read_columns(self, group: str, names: list[str], rows: range | None = None) -> dict[str, np.ndarray]:
        row_slice = slice(None) if rows is None else slice(rows.start, rows.stop)
        with translate_read_errors(self.path, _HOST_TABLE_DESCRIPTION), h5py.File(self.path, "r") as file:
            if missing_names := [name for name in names if f"{group}/{name}" not in file]:
                raise InputError(f"{self.path} has no {group}/{missing_names[0]}")
            columns = {name: file[group][name][row_slice].astype(float) for name in names}
        if invalid_names := [name for name, values in columns.items() if not np.isfinite(values).all()]:
            raise InputError(f"{self.path}: {group}/{invalid_names[0]} contains values that are not finite")
        return columns

    def iterate_hosts(self, min_mass: float, max_mass: float) -> Iterator[tuple[int, BoxHost]]:
        """Yield the group number and the properties of each host with M200 in the given range (M☉)."""
        numbers, masses, radii = self._read_columns("hosts", ["GroupNr", "Group_M_Crit200", "Group_R_Crit200"]).values()
        masses, radii = self.frame.solar_masses(masses), self.frame.kpc(radii)
        (host_rows,) = self._read_columns("subhalos", ["host"]).values()
        if np.any(np.diff(host_rows) < 0):
            raise InputError(f"{self.path}: subhalos/host must be sorted in ascending order")
        starts = np.searchsorted(host_rows, np.arange(len(masses) + 1))
        for row in np.flatnonzero((masses >= min_mass) & (masses <= max_mass)).tolist():
            yield int(numbers[row]), BoxHost(row, masses[row], radii[row], range(starts[row], starts[row + 1]))

    def read_members(self, host: BoxHost) -> GroupMembers:
        columns = self._read_columns("hosts", ["SubhaloMassType", *_STELLAR_FIELDS], range(host.row, host.row + 1))
        (central_masses,) = columns["SubhaloMassType"]
        central = {
            "Offset": np.zeros(3),
            "SubhaloMass": central_masses.sum(),
            "SubhaloFlag": 1,
            "StellarMass": central_masses[STAR_TYPE],
        }
        satellites = self._read_columns("subhalos", list(central), host.subhalo_rows)
        columns |= {name: np.concatenate([[central[name]], values]) for name, values in satellites.items()}
        return _convert_members(self.frame, self.frame.kpc(columns["Offset"]), columns)

    def read_particle_mass(self, host: BoxHost) -> float | None:
        """Return the median mass per particle, in M☉, of the subhalos of `host`."""
        masses, lengths = self._read_columns("subhalos", ["SubhaloMass", "SubhaloLen"], host.subhalo_rows).values()
        return estimate_particle_mass(self.frame.solar_masses(masses), lengths)


def open_box(path: Path) -> SubfindBox | HostTable:
    """Open a Subfind catalogue or a host table."""
    if path.is_file():
        with translate_read_errors(path, "a group catalogue in HDF5"), h5py.File(path, "r") as file:
            is_host_table = "hosts" in file
        if is_host_table:
            return HostTable.open(path)
    return SubfindBox.open(path)
