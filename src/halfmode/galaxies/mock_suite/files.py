"""Writer of the mock suite in the DREAMS directory layout, for the same readers as the real suite."""

from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from halfmode.galaxies.mock_suite.hosts import HUBBLE, OMEGA_MATTER, Host, StandIn, draw_host, draw_parameters
from halfmode.galaxies.mock_suite.stars import draw_stars
from halfmode.galaxies.particles import CODE_MASS, Frame, Stars
from halfmode.galaxies.readers.arepo import MOCK_SUITE_ATTRIBUTE
from halfmode.galaxies.readers.dreams import (
    BOX_COUNT,
    LAST_SNAPSHOT,
    SNAPSHOT_DIRECTORY,
    SUITE_SUBDIRECTORY,
    Box,
    get_default_parameter_table,
)
from halfmode.galaxies.results import MOCK_DATA_NOTICE
from halfmode.runtime.errors import InputError, OutputExistsError
from halfmode.runtime.file_format import build_format_header
from halfmode.runtime.outputs import StrPath, validate_output_path, write_atomically, write_text
from halfmode.runtime.progress import report_progress

_BOX_SIZE = 100_000.0
_UNIT_SYSTEM = Frame(HUBBLE, OMEGA_MATTER, 1.0, _BOX_SIZE)
_HEADER = {
    "BoxSize": _BOX_SIZE,
    "HubbleParam": HUBBLE,
    "Omega0": OMEGA_MATTER,
    "Time": 1.0,
    MOCK_SUITE_ATTRIBUTE: MOCK_DATA_NOTICE,
    **build_format_header("stand-in box"),
}


def write_stand_in(
    folder: StrPath,
    galaxies: int,
    *,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Write mock snapshots, Subfind and Rockstar catalogues at z = 0, and a parameter table, in the DREAMS layout.

    Args:
        folder: The output directory.
        galaxies: The number of simulation boxes, each with one host.
        overrides: Fields of `StandIn`, by key.
        seed: The random seed.
        overwrite: Replace existing outputs.

    Returns:
        The output directory.
    """
    population = StandIn.parse({}, overrides)
    if not 1 <= galaxies <= BOX_COUNT:
        raise InputError(f"galaxies is {galaxies}; the DREAMS layout holds from 1 to {BOX_COUNT}")
    suite_directory = Path(folder) / SNAPSHOT_DIRECTORY / SUITE_SUBDIRECTORY
    boxes = [Box.from_suite_directory(suite_directory, index, LAST_SNAPSHOT) for index in range(galaxies)]
    for path in (
        get_default_parameter_table(suite_directory),
        *(path for box in boxes for path in (box.snapshot, box.groups, box.rockstar)),
    ):
        if path.suffix == ".gz":
            raise OutputExistsError(f"{path} would shadow the mock Rockstar list; choose another directory")
        validate_output_path(path, overwrite)
    rows = (
        " ".join(map(repr, astuple(draw_parameters(population, box_index, seed)))) for box_index in range(BOX_COUNT)
    )
    write_text(
        get_default_parameter_table(suite_directory),
        "\n".join([f"# {MOCK_DATA_NOTICE}", "# WDM SN1 SN2 AGN", *rows, ""]),
        overwrite,
    )
    with report_progress("Writing the stand-in", galaxies) as update_progress:
        for index, box in enumerate(boxes):
            host = draw_host(population, index, seed)
            centre = np.random.default_rng([seed, index, 0, 4]).uniform(0, _BOX_SIZE, 3)
            stars = draw_stars(host, population)
            _write_hdf5(box.snapshot, _build_snapshot_fields(stars, centre), {}, overwrite)
            _write_hdf5(box.groups, _build_subfind_fields(host, stars, centre), host.parameters.feedback, overwrite)
            write_text(box.rockstar, _format_rockstar_list(host, centre), overwrite)
            update_progress(index + 1)
    return Path(folder)


def _write_hdf5(path: Path, fields: Mapping[str, Any], parameters: Mapping[str, float], overwrite: bool) -> None:
    with write_atomically(path, overwrite) as temporary_path, h5py.File(temporary_path, "w") as file:
        file.create_group("Header").attrs.update(_HEADER)
        file.create_group("Parameters").attrs.update(parameters)
        for name, values in fields.items():
            file[name] = values


def _to_box_coordinates(offsets: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Convert `offsets` from `centre`, in kpc, to coordinates in the periodic box, in kpc/h."""
    return (offsets * HUBBLE + centre) % _BOX_SIZE


def _build_snapshot_fields(stars: Stars, centre: np.ndarray) -> dict[str, np.ndarray]:
    scale_factors = np.linspace(0, 1, 4096)
    formation_scale_factors = np.interp(
        _UNIT_SYSTEM.years(1.0) - stars.ages, _UNIT_SYSTEM.years(scale_factors), scale_factors
    )
    assert stars.smoothing is not None
    float32_fields = {
        "GFM_InitialMass": stars.masses * HUBBLE / CODE_MASS,
        "GFM_StellarFormationTime": formation_scale_factors,
        "GFM_Metallicity": stars.metallicities,
        "StellarHsml": stars.smoothing * HUBBLE,
    }
    return {
        "PartType4/Coordinates": _to_box_coordinates(stars.positions, centre),
        **{f"PartType4/{name}": values.astype(np.float32) for name, values in float32_fields.items()},
    }


def _build_halo_table(host: Host, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the masses (M☉/h) and box coordinates (kpc/h) of the host, in row 0, and its subhalos."""
    offsets = np.vstack([np.zeros(3), host.subhalo_positions])
    return np.append(host.mass, host.subhalo_masses) * HUBBLE, _to_box_coordinates(offsets, centre)


def _build_subfind_fields(host: Host, stars: Stars, centre: np.ndarray) -> dict[str, Any]:
    masses, coordinates = _build_halo_table(host, centre)
    masses /= CODE_MASS
    return {
        "Group/GroupPos": [centre],
        "Group/GroupMassType": [[0, masses[0], 0, 0, 0, 0]],
        "Group/GroupLenType": [[0, 0, 0, 0, len(stars), 0]],
        "Group/GroupFirstSub": [0],
        "Group/GroupNsubs": [len(masses)],
        "Group/Group_M_Crit200": masses[:1],
        "Group/Group_R_Crit200": [host.radius * HUBBLE],
        "Subhalo/SubhaloPos": coordinates,
        "Subhalo/SubhaloMass": masses,
        "Subhalo/SubhaloGrNr": np.zeros(len(masses), np.int32),
    }


def _format_rockstar_list(host: Host, centre: np.ndarray) -> str:
    masses, coordinates = _build_halo_table(host, centre)
    radii = host.radius * HUBBLE * np.cbrt(masses / masses[0])
    lines = [
        "#ID DescID Mvir Rvir X Y Z",
        "#a = 1.000000",
        f"#Om = {OMEGA_MATTER}; Ol = {1 - OMEGA_MATTER:.3f}; h = {HUBBLE}",
        f"#Box size: {_BOX_SIZE / 1000} Mpc/h",
        f"#{MOCK_DATA_NOTICE}; halfmode format version {_HEADER['format_version']}",
    ]
    for index, (mass, radius, (x, y, z)) in enumerate(zip(masses, radii, coordinates / 1000, strict=True)):
        lines.append(f"{index} -1 {mass:.8e} {radius:.6f} {x:.8f} {y:.8f} {z:.8f}")
    return "\n".join([*lines, ""])
