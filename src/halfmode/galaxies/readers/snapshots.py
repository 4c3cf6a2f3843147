"""Read one galaxy's particles from an AREPO snapshot or an IllustrisTNG cut-out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from halfmode.galaxies.particles import (
    Frame,
    Gas,
    Stars,
    compute_neighbour_distances,
    find_centre,
    validate_particle_count,
)
from halfmode.galaxies.readers.arepo import ArepoOutput
from halfmode.galaxies.readers.dreams import find_group_catalogue
from halfmode.galaxies.readers.subfind import find_host_particles, open_catalogue, validate_all_chunks_present
from halfmode.galaxies.subhalos import HostSelection
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import log

_GAS, _STARS = "PartType0", "PartType4"
_STAR_FIELDS = ("Coordinates", "GFM_StellarFormationTime", "GFM_Metallicity")
# In (km/s)², about 30,000 K. Hotter gas that is not star-forming is assumed to be dust-free.
_MAX_COLD_GAS_ENERGY = 600.0
# At this radius, the kernels of neighbouring cells overlap sufficiently to give a smooth dust column.
_KERNEL_RADIUS_IN_CELL_RADII = 2.5
# The limit on |Ω_k|: stellar ages are computed for a flat universe.
_MAX_CURVATURE = 0.02


class StarSelection(HostSelection):
    """`smoothing="auto"` uses StellarHsml, or else SubfindHsml, or else the distance to the 32nd neighbour."""

    smoothing: Literal["auto", "StellarHsml", "SubfindHsml", "neighbours"] = "auto"


class SnapshotSelection(StarSelection):
    """`catalogue` defaults to the one in the snapshot's standard location. `centre` is in the file's coordinates."""

    catalogue: Path | None = None
    centre: tuple[float, float, float] | None = None


@dataclass(frozen=True)
class ParticleRows:
    """One galaxy's rows in a snapshot. `star_mask` selects among `stars`; `centre` is None if it must be computed."""

    centre: np.ndarray | None
    gas: range
    stars: range
    star_mask: np.ndarray | None = None


def read_stars(snapshot: StrPath, choice: SnapshotSelection | None = None, with_gas: bool = False) -> Stars:
    """Read the stars of the host's FoF group, or all stars in the file if there is no group catalogue.

    Args:
        snapshot: An AREPO snapshot, its directory of chunks, or a TNG cut-out.
        choice: The host and the source of smoothing lengths; the defaults are those of `image`.
        with_gas: Also read the cold gas, for dust attenuation.

    Returns:
        The particles, in physical kpc from the centre, M☉ and years.
    """
    output, choice = open_snapshot(Path(snapshot)), choice or SnapshotSelection()
    return read_star_rows(output, _find_particle_rows(output, choice), choice.smoothing, with_gas)


def open_snapshot(path: Path) -> ArepoOutput:
    """Open a snapshot, and validate that its stars have the fields and the cosmology that the photometry requires."""
    output = ArepoOutput.open(path, (_GAS, _STARS))
    if not output.count_rows(f"{_STARS}/Coordinates"):
        raise InputError(f"{path} contains no star particles ({_STARS}/Coordinates)")
    if missing_fields := [field for field in _STAR_FIELDS if f"{_STARS}/{field}" not in output]:
        raise InputError(
            f"{path} lacks {' and '.join(missing_fields)}, which the photometry requires; request those fields"
        )
    omega_matter = output.get_unit_system().omega_matter
    if abs(output.get_scalar_attribute("OmegaLambda", 1 - omega_matter) + omega_matter - 1) > _MAX_CURVATURE:
        raise InputError(f"{path}: Omega0 and OmegaLambda do not add up to 1; pass ages through the API")
    return output


def read_star_rows(output: ArepoOutput, rows: ParticleRows, smoothing_source: str, with_gas: bool) -> Stars:
    """Read the particles in `rows`, and convert them to physical units."""
    frame, centre = output.get_unit_system(), rows.centre
    validate_particle_count(len(rows.stars), output.path)
    if not rows.stars:
        raise InputError(f"{output.path}: the host has no stars; set another host")
    has_initial_masses = f"{_STARS}/GFM_InitialMass" in output
    coordinates = output.read_field(f"{_STARS}/Coordinates", rows.stars, 3)
    masses = output.read_field(f"{_STARS}/GFM_InitialMass" if has_initial_masses else f"{_STARS}/Masses", rows.stars)
    formation_times = output.read_field(f"{_STARS}/GFM_StellarFormationTime", rows.stars)
    if rows.star_mask is not None:
        formation_times *= rows.star_mask  # particles with a formation time of 0 are dropped, as wind is
    if centre is None:
        centre = find_centre(coordinates, abs(masses) * (formation_times > 0), frame)
    stars = Stars.from_code_units(
        coordinates,
        masses,
        formation_times,
        output.read_field(f"{_STARS}/GFM_Metallicity", rows.stars),
        frame,
        smoothing=_read_smoothing_lengths(output, rows.stars, smoothing_source),
        centre=centre,
        initial=has_initial_masses,
        name=str(output.path),
    )
    has_gas = with_gas and rows.gas and output.count_rows(f"{_GAS}/Coordinates")
    return replace(stars, gas=_read_gas(output, rows.gas, centre, frame) if has_gas else None, stand_in=output.is_mock)


def validate_same_time(snapshot: ArepoOutput, catalogue: ArepoOutput) -> None:
    """Raise `InputError` if `catalogue` belongs to another snapshot."""
    time = snapshot.get_scalar_attribute("Time")
    if not np.isclose(catalogue.get_scalar_attribute("Time", time), time, rtol=1e-3):
        raise InputError(f"{catalogue.path} and {snapshot.path} have different values of Time; set catalogue")


def _find_particle_rows(output: ArepoOutput, selection: SnapshotSelection) -> ParticleRows:
    user_centre = None if selection.centre is None else np.array(selection.centre)
    gas_count, star_count = (output.count_rows(f"{particle_type}/Coordinates") for particle_type in (_GAS, _STARS))
    all_rows = ParticleRows(user_centre, range(gas_count), range(star_count))
    if "CutoutID" in output.attributes:
        return all_rows
    validate_all_chunks_present(output)
    catalogue_path = selection.catalogue or find_group_catalogue(output.path)
    if catalogue_path is None:
        if selection.host != "auto":
            raise InputError(f"{output.path}: selecting a host requires its group catalogue; set catalogue")
        log.warning("%s has no group catalogue in a standard location, so all of its stars are read", output.path)
        return all_rows
    catalogue = open_catalogue(catalogue_path)
    validate_same_time(output, catalogue)
    centre, gas_rows, star_rows = find_host_particles(catalogue, selection, star_count)
    return ParticleRows(centre if user_centre is None else user_centre, gas_rows, star_rows)


def _read_smoothing_lengths(output: ArepoOutput, rows: range, source: str) -> np.ndarray | None:
    """Read smoothing lengths in code units, or return None if they are to be computed from neighbours."""
    if source == "auto":
        stored_fields = (field for field in ("StellarHsml", "SubfindHsml") if f"{_STARS}/{field}" in output)
        source = next(stored_fields, "neighbours")
    return None if source == "neighbours" else output.read_field(f"{_STARS}/{source}", rows)


def _read_gas(output: ArepoOutput, rows: range, centre: np.ndarray, frame: Frame) -> Gas:
    """Read the cold and star-forming gas cells, with smoothing lengths from their volumes where Density is stored."""
    validate_particle_count(len(rows), output.path)

    def read_gas_field(field: str) -> np.ndarray:
        return output.read_field(f"{_GAS}/{field}", rows)

    is_cold = np.ones(len(rows), bool)
    if f"{_GAS}/InternalEnergy" in output:
        is_cold = read_gas_field("InternalEnergy") < _MAX_COLD_GAS_ENERGY
        if f"{_GAS}/StarFormationRate" in output:
            is_cold |= read_gas_field("StarFormationRate") > 0
    positions = frame.offsets(output.read_field(f"{_GAS}/Coordinates", rows, 3), centre)
    masses = read_gas_field("Masses")
    if f"{_GAS}/Density" in output:
        volumes = masses / np.maximum(read_gas_field("Density"), 1e-30)
        smoothing = frame.kpc(_KERNEL_RADIUS_IN_CELL_RADII * np.cbrt(volumes * 3 / (4 * np.pi)))
    else:
        smoothing = compute_neighbour_distances(positions, 1)
    metal_masses = frame.solar_masses(masses * np.maximum(read_gas_field("GFM_Metallicity"), 0))
    return Gas(positions[is_cold], metal_masses[is_cold], smoothing[is_cold])
