"""The sources of galaxies for a dataset: their interface, a DREAMS directory and the mock suite. All are picklable."""

import hashlib
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np
from pydantic import Field, model_validator

from halfmode.galaxies.counts.likelihoods import FitSettings
from halfmode.galaxies.mock_suite.hosts import StandIn, draw_host, validate_wdm_range
from halfmode.galaxies.mock_suite.stars import draw_stars
from halfmode.galaxies.particles import Stars
from halfmode.galaxies.readers import dreams
from halfmode.galaxies.readers.catalogues import read_subhalos
from halfmode.galaxies.readers.snapshots import SnapshotSelection, StarSelection, read_stars
from halfmode.galaxies.subhalos import Subhalos, SubhaloSelection
from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import validate_input_not_reserved
from halfmode.runtime.progress import log
from halfmode.runtime.settings import Settings

PAPER_GALAXY_COUNT = 815
# Halo finders discard subhalos with fewer particles.
_MIN_SUBHALO_PARTICLES = 20


class BoxSettings(Settings):
    """The settings of a cosmological box.

    Each host is thinned for one particle mass, uniform in the inverse over `wdm_kev`. The projected abundance is
    counted within `projected_radius_kpc`.
    """

    rendering: Literal["auto", "particles", "catalogue"] = "auto"
    wdm_kev: tuple[float, float] = (1.8, 30.3)
    projected_radius_kpc: float = Field(default=30.0, ge=1, le=1000)

    @model_validator(mode="after")
    def _validate_wdm_range(self) -> Self:
        validate_wdm_range(self.wdm_kev)
        return self


class SuiteSettings(StarSelection, SubhaloSelection):
    """Suite settings. `stand_in` applies to the mock suite, `box` to a box, and the other keys to simulation files."""

    finder: Literal["rockstar", "subfind"] = "rockstar"
    snapshot: int = Field(default=dreams.LAST_SNAPSHOT, ge=0)
    parameters: Path | None = None
    stand_in: StandIn = StandIn()
    box: BoxSettings = Field(default=BoxSettings(), exclude_if=lambda box: box == BoxSettings())


@dataclass(frozen=True)
class Galaxy:
    """One simulated galaxy. `true_parameters` are log10 amplitude and cut-off for a mock galaxy, and NaN otherwise.

    `projected_counts` holds a box host's subhalo count near its centre, for each of several lines of sight.
    """

    stars: Stars
    subhalos: Subhalos
    parameters: dreams.BoxParameters
    true_parameters: tuple[float, float] = (math.nan, math.nan)
    projected_counts: np.ndarray | None = None
    is_catalogue_rendered: bool = False


class Suite(Protocol):
    """A collection of simulation boxes, each with one galaxy. `to_dict` returns the metadata that a dataset stores."""

    @property
    def box_indices(self) -> tuple[int, ...]: ...

    def to_dict(self) -> dict[str, Any]: ...

    def load_galaxy(self, box_index: int) -> Galaxy: ...


@dataclass(frozen=True)
class MockSuite:
    """A suite whose galaxies are drawn on demand from `population`."""

    box_indices: tuple[int, ...]
    population: StandIn
    seed: int
    redshift: float

    def to_dict(self) -> dict[str, Any]:
        return {"name": "stand-in"}

    def load_galaxy(self, box_index: int) -> Galaxy:
        host = draw_host(self.population, box_index, self.seed, self.redshift)
        subhalos = Subhalos(host.subhalo_masses, host.mass, host.radius, box_index, self.redshift, stand_in=True)
        true_parameters = host.log10_amplitude, host.log10_m_wdm
        return Galaxy(draw_stars(host, self.population), subhalos, host.parameters, true_parameters)


@dataclass(frozen=True)
class DreamsSuite:
    """A suite read from a DREAMS directory. `incomplete_boxes` maps each excluded box to its missing input."""

    boxes: dict[int, dreams.Box]
    parameters: dict[int, dreams.BoxParameters]
    incomplete_boxes: dict[int, str]
    settings: SuiteSettings
    with_gas: bool

    @classmethod
    def open(cls, directory: Path, settings: SuiteSettings, max_galaxies: int | None, with_gas: bool) -> Self:
        """Find the first `max_galaxies` complete boxes in `directory`, and read their parameters."""
        if not directory.is_dir():
            raise InputError(f"{directory}: no such directory; give a DREAMS directory, a box, or 'stand-in'")
        if isinstance(settings.host, int) and settings.finder == "rockstar":
            raise InputError(
                f"host is {settings.host}, but host IDs differ between Subfind and Rockstar; "
                "set host_mass_range instead"
            )
        suite_directory = dreams.find_suite(directory)
        boxes = dreams.list_boxes(suite_directory, settings.snapshot)
        table_path = settings.parameters or dreams.get_default_parameter_table(suite_directory)
        if not table_path.exists():
            raise InputError(f"{table_path}: no such file; fetch the suite's parameter table, or set parameters")
        parameters = dreams.read_parameters(table_path, boxes)
        incomplete_boxes = {
            box.index: reason for box in boxes if (reason := _find_missing_input(box, parameters, settings.finder))
        }
        complete_boxes = [box for box in boxes if box.index not in incomplete_boxes][:max_galaxies]
        if not complete_boxes:
            raise InputError(
                f"{directory} has no complete box; box {boxes[0].index}: {incomplete_boxes[boxes[0].index]}. "
                "With no Rockstar lists, set finder=subfind"
            )
        for box in boxes:
            for path in (box.snapshot, box.groups, box.rockstar):
                validate_input_not_reserved(path)
        if incomplete_boxes:
            log.warning("Skipped because of missing files: box %s", ", ".join(map(str, incomplete_boxes)))
        return cls({box.index: box for box in complete_boxes}, parameters, incomplete_boxes, settings, with_gas)

    @property
    def box_indices(self) -> tuple[int, ...]:
        return tuple(self.boxes)

    def to_dict(self) -> dict[str, Any]:
        """Return the metadata, with a checksum of parameters and file sizes so that a repaired download is rebuilt."""
        entries = []
        for box_index, box in self.boxes.items():
            values = ", ".join(f"{name}={value!r}" for name, value in asdict(self.parameters[box_index]).items())
            file_sizes = [path.stat().st_size for path in _list_box_files(box, self.settings.finder)]
            # Datasets store the hash of this exact text, so it must not depend on a class name.
            entries.append(f"(Parameters({values}), {file_sizes})")
        checksum = hashlib.sha256(f"[{', '.join(entries)}]".encode()).hexdigest()[:16]
        return {"name": "folder", "files": checksum, "missing": self.incomplete_boxes}

    def load_galaxy(self, box_index: int) -> Galaxy:
        box, settings = self.boxes[box_index], self.settings
        selection = SnapshotSelection(
            catalogue=box.groups, **settings.model_dump(include=set(StarSelection.model_fields))
        )
        subhalos = read_subhalos(box.rockstar if settings.finder == "rockstar" else box.groups, settings)
        fit_settings = FitSettings(**settings.model_dump(include=set(FitSettings.model_fields)))
        validate_resolution(subhalos.particle_mass, fit_settings.bin_edges, subhalos.name)
        return Galaxy(read_stars(box.snapshot, selection, self.with_gas), subhalos, self.parameters[box_index])


def validate_resolution(particle_mass: float | None, bin_edges: np.ndarray, name: object) -> None:
    """Raise if the lowest bin is unresolved. A dataset's galaxies share their bins, so no bin can be dropped."""
    min_resolved_mass = _MIN_SUBHALO_PARTICLES * (particle_mass or 0)
    if min_resolved_mass > bin_edges[0]:
        raise InputError(
            f"{name} resolves no subhalo below {min_resolved_mass:.2g} M☉, which would mimic a cut-off; "
            f"start log10_mass_range above {math.log10(min_resolved_mass):.2f}"
        )


def _list_box_files(box: dreams.Box, finder: str) -> list[Path]:
    files = [box.snapshot, box.groups]
    return [*files, box.rockstar] if finder == "rockstar" else files


def _find_missing_input(box: dreams.Box, parameters: dict[int, dreams.BoxParameters], finder: str) -> str | None:
    if box.index not in parameters:
        return "no row in the parameter table"
    return next((f"no {path.name}" for path in _list_box_files(box, finder) if not path.exists()), None)
