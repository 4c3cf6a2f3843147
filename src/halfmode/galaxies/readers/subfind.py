"""Subfind group catalogues: host selection, the host's particle rows in the snapshot, and its subhalos."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfmode.galaxies.readers.arepo import ArepoOutput
from halfmode.galaxies.subhalos import (
    HostSelection,
    Subhalos,
    SubhaloSelection,
    estimate_particle_mass,
    is_inside_sphere,
    validate_halo_count,
)
from halfmode.runtime.errors import InputError

PARTICLE_TYPE_COUNT = 6
GAS_TYPE, _DARK_MATTER, _LOW_RESOLUTION, STAR_TYPE = 0, 1, 2, 4
# A "subhalo" with a lower dark-matter mass fraction is a baryonic clump in the disc.
_MIN_DARK_MATTER_FRACTION = 0.2


@dataclass(frozen=True)
class FofGroup:
    """A friends-of-friends group, with `centre` in comoving kpc/h.

    `row` indexes the chunks that are present, and `catalogue_index` the complete catalogue.
    """

    row: int
    catalogue_index: int
    centre: np.ndarray


def open_catalogue(path: Path) -> ArepoOutput:
    """Open a group catalogue, and validate its size."""
    catalogue = ArepoOutput.open(path, ("Group", "Subhalo"))
    if not catalogue.shapes:
        raise InputError(f"{path} contains no Subfind groups or subhalos")
    validate_halo_count(max(map(catalogue.count_rows, catalogue.shapes)), path)
    return catalogue


def select_host_group(catalogue: ArepoOutput, selection: HostSelection) -> FofGroup:
    """Select the host. In a zoom simulation, "auto" is the group least contaminated by low-resolution particles."""
    if not catalogue.count_rows("Group/GroupMassType"):
        raise InputError(f"{catalogue.path} has no Group/GroupMassType, which host selection requires")
    masses_by_type = catalogue.read_field("Group/GroupMassType", column_count=PARTICLE_TYPE_COUNT)
    total_masses = masses_by_type.sum(1)
    contamination = masses_by_type[:, _LOW_RESOLUTION] / np.maximum(total_masses, 1e-30)
    group_indices = get_first_group_index(catalogue) + np.arange(len(total_masses))
    row = selection.select_host_row(
        group_indices, catalogue.get_unit_system().solar_masses(total_masses), -contamination, catalogue.path
    )
    if contamination[row] > selection.max_contamination:
        raise InputError(
            f"{catalogue.path}: {contamination[row]:.0%} of group {group_indices[row]} is low-resolution "
            "particles; set another host, or raise max_contamination"
        )
    return FofGroup(row, int(group_indices[row]), catalogue.read_field("Group/GroupPos", range(row, row + 1), 3)[0])


def get_first_group_index(catalogue: ArepoOutput) -> int:
    """Return the catalogue index of row 0. A subset of the chunks must contain complete, consecutive groups."""
    if len(catalogue.chunks) >= catalogue.expected_chunk_count:
        return 0
    group_indices, member_counts = np.unique(catalogue.read_field("Subhalo/SubhaloGrNr"), return_counts=True)
    if not np.array_equal(member_counts, catalogue.read_field("Group/GroupNsubs")) or np.any(
        np.diff(group_indices) != 1
    ):
        raise _build_missing_chunks_error(catalogue)
    return int(group_indices[0])


def _build_missing_chunks_error(output: ArepoOutput) -> InputError:
    return InputError(
        f"{output.path}: {len(output.chunks)} of its {output.expected_chunk_count} files are present; download the rest"
    )


def validate_all_chunks_present(output: ArepoOutput) -> None:
    """Raise `InputError` if any chunk of `output` is missing."""
    if len(output.chunks) < output.expected_chunk_count:
        raise _build_missing_chunks_error(output)


def find_host_particles(
    catalogue: ArepoOutput, selection: HostSelection, snapshot_star_count: int
) -> tuple[np.ndarray, range, range]:
    """Return the host's centre (comoving kpc/h), and the ranges of its gas and star rows in the snapshot."""
    validate_all_chunks_present(catalogue)
    if "Group/GroupLenType" in catalogue:
        group = select_host_group(catalogue, selection)
        row, centre = group.row, group.centre
        lengths = catalogue.read_field("Group/GroupLenType", range(row + 1), PARTICLE_TYPE_COUNT)
    else:
        lengths = catalogue.read_field("Subhalo/SubhaloLenType", column_count=PARTICLE_TYPE_COUNT)
        star_counts = lengths[:, STAR_TYPE]
        # Unbound particles lie between groups, so subhalo lengths locate particles only if there are none.
        if star_counts.sum() != snapshot_star_count:
            raise InputError(f"{catalogue.path} has no Group/GroupLenType, which locates a host's particles")
        subhalo_selection = selection if isinstance(selection.host, int) else HostSelection(host="most-massive")
        row = subhalo_selection.select_host_row(np.arange(len(lengths)), star_counts, star_counts, catalogue.path)
        centre = catalogue.read_field("Subhalo/SubhaloPos", range(row, row + 1), 3)[0]
    starts = lengths[:row].sum(0)
    rows = [range(int(start), int(start + length)) for start, length in zip(starts, lengths[row], strict=True)]
    return centre, rows[GAS_TYPE], rows[STAR_TYPE]


def read_virial_mass_and_radius(catalogue: ArepoOutput, group: FofGroup) -> tuple[float, float]:
    """Read the mass (M☉) and radius (physical kpc): TopHat200, which is Rockstar's definition, or else Crit200."""
    definition = "TopHat200" if "Group/Group_R_TopHat200" in catalogue else "Crit200"
    row_range = range(group.row, group.row + 1)
    (mass,) = catalogue.read_field(f"Group/Group_M_{definition}", row_range)
    (radius,) = catalogue.read_field(f"Group/Group_R_{definition}", row_range)
    frame = catalogue.get_unit_system()
    return float(frame.solar_masses(mass)), float(frame.kpc(radius))


def read_subfind(path: Path, selection: SubhaloSelection) -> Subhalos:
    """Read the subhalos within the host's aperture, excluding the central subhalo and baryonic clumps."""
    catalogue = open_catalogue(path)
    group, frame = select_host_group(catalogue, selection), catalogue.get_unit_system()
    host_mass, radius = read_virial_mass_and_radius(catalogue, group)
    radius *= selection.aperture
    if selection.aperture > 1:  # the aperture overlaps other groups, which may be in any chunk
        validate_all_chunks_present(catalogue)
    rows = range(catalogue.count_rows("Subhalo/SubhaloPos"))
    subhalo_mask = is_inside_sphere(catalogue.read_field("Subhalo/SubhaloPos", rows, 3), group.centre, radius, frame)
    central_row = _find_member_rows(catalogue, group, rows)[:1]
    subhalo_mask[central_row] = False
    subhalo_mask &= read_cosmological_mask(catalogue, rows)
    masses = frame.solar_masses(catalogue.read_field(f"Subhalo/{selection.mass_column or 'SubhaloMass'}", rows))
    return Subhalos(
        masses[subhalo_mask],
        host_mass=host_mass,
        radius=radius,
        host=group.catalogue_index,
        redshift=frame.redshift,
        name=str(path),
        stand_in=catalogue.is_mock,
        particle_mass=_get_particle_mass(catalogue, subhalo_mask),
    )


def read_cosmological_mask(catalogue: ArepoOutput, rows: range) -> np.ndarray:
    """Return a mask of the subhalo `rows` that is false for baryonic clumps."""
    if "Subhalo/SubhaloFlag" in catalogue:
        return catalogue.read_field("Subhalo/SubhaloFlag", rows) > 0
    if "Subhalo/SubhaloMassType" not in catalogue:
        return np.ones(len(rows), bool)
    masses_by_type = catalogue.read_field("Subhalo/SubhaloMassType", rows, PARTICLE_TYPE_COUNT)
    return masses_by_type[:, _DARK_MATTER] >= _MIN_DARK_MATTER_FRACTION * masses_by_type.sum(1)


def _find_member_rows(catalogue: ArepoOutput, group: FofGroup, rows: range) -> np.ndarray:
    """Return the rows of the group's subhalos, with the central subhalo first."""
    member_rows = np.flatnonzero(catalogue.read_field("Subhalo/SubhaloGrNr", rows) == group.catalogue_index)
    if "Group/GroupNsubs" in catalogue:
        declared_count = catalogue.read_field("Group/GroupNsubs", range(group.row, group.row + 1))[0]
        if len(member_rows) < declared_count:
            raise InputError(
                f"{catalogue.path} contains {len(member_rows)} of the {declared_count:.0f} subhalos "
                f"of group {group.catalogue_index}; download the complete catalogue"
            )
    return member_rows


def _get_particle_mass(catalogue: ArepoOutput, subhalo_mask: np.ndarray) -> float | None:
    """Return the dark-matter particle mass in M☉, from the selected subhalos or else the header's MassTable."""
    frame, rows = catalogue.get_unit_system(), range(len(subhalo_mask))
    for suffix, column_count in (("Type", PARTICLE_TYPE_COUNT), ("", None)):
        fields = f"Subhalo/SubhaloMass{suffix}", f"Subhalo/SubhaloLen{suffix}"
        if all(field in catalogue for field in fields):
            columns = (catalogue.read_field(field, rows, column_count)[subhalo_mask] for field in fields)
            masses, particle_counts = (column[:, _DARK_MATTER] if column_count else column for column in columns)
            if (mass := estimate_particle_mass(masses, particle_counts)) is not None:
                return float(frame.solar_masses(mass))
    return get_tabulated_particle_mass(catalogue)


def get_tabulated_particle_mass(catalogue: ArepoOutput) -> float | None:
    """Return the dark-matter particle mass in M☉ from the header's MassTable, or None if it has none."""
    mass_table = np.ravel(catalogue.attributes.get("MassTable", []))
    return (
        float(catalogue.get_unit_system().solar_masses(mass_table[_DARK_MATTER]))
        if len(mass_table) > _DARK_MATTER and mass_table[_DARK_MATTER] > 0
        else None
    )
