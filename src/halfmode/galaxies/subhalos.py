"""A host's subhalos, and the settings that select the host and its subhalos."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from halfmode.galaxies.particles import Frame
from halfmode.runtime.errors import InputError
from halfmode.runtime.settings import Settings

MAX_HALOS = 20_000_000


class HostSelection(Settings):
    """`host` is a catalogue ID, "most-massive", or "auto" for the least contaminated host in `host_mass_range` (M☉).

    `max_contamination` is the largest accepted mass fraction of low-resolution particles.
    """

    host: NonNegativeInt | Literal["auto", "most-massive"] = "auto"
    host_mass_range: tuple[PositiveFloat, PositiveFloat] = (7e11, 2.5e12)
    max_contamination: float = Field(default=0.25, ge=0, le=1)

    @model_validator(mode="after")
    def _validate_mass_range(self) -> Self:
        if self.host_mass_range[0] >= self.host_mass_range[1]:
            raise ValueError("host_mass_range must be [low, high]")
        return self

    def select_host_row(self, ids: np.ndarray, masses: np.ndarray, scores: np.ndarray, name: object) -> int:
        """Return the host's row. "auto" selects the highest of `scores` in the mass range; mass breaks ties."""
        if self.host == "most-massive":
            return int(masses.argmax())
        if self.host != "auto":
            if self.host not in ids:
                raise InputError(f"{name} has no host {self.host}; its IDs range from {ids.min()} to {ids.max()}")
            return int(np.argmax(ids == self.host))
        min_mass, max_mass = self.host_mass_range
        candidate_rows = np.flatnonzero((masses >= min_mass) & (masses <= max_mass))
        if not len(candidate_rows):
            raise InputError(
                f"{name} has no host of {min_mass:.2g} to {max_mass:.2g} M☉ (its most massive has {masses.max():.2g}); "
                "set host_mass_range, or set host to an ID or to most-massive"
            )
        return int(candidate_rows[np.lexsort((masses[candidate_rows], scores[candidate_rows]))[-1]])


class SubhaloSelection(HostSelection):
    """`aperture` is in virial radii of the host. `mass_column` defaults to the bound mass."""

    aperture: float = Field(default=1.0, gt=0, le=100)
    mass_column: str | None = None


@dataclass(frozen=True)
class Subhalos:
    """The `masses` (M☉) of the subhalos within `radius` (physical kpc) of the host's centre.

    `host` is the host's catalogue ID. `particle_mass` is the simulation's dark-matter particle mass in M☉, if the
    catalogue provides it. `stand_in` marks a catalogue from the mock suite.
    """

    masses: np.ndarray
    host_mass: float | None = None
    radius: float | None = None
    host: int | None = None
    redshift: float = 0.0
    name: str = "subhalos"
    stand_in: bool = False
    particle_mass: float | None = None

    def __post_init__(self) -> None:
        masses = np.asarray(self.masses, float)
        validate_halo_count(masses.size, self.name)
        if masses.ndim != 1 or not np.all(np.isfinite(masses) & (masses >= 0)):
            raise InputError(f"{self.name}: subhalo masses must be a list of finite, non-negative numbers")
        object.__setattr__(self, "masses", masses)

    def __repr__(self) -> str:
        return f"<Subhalos of {self.name}: {len(self.masses):,}, with {self.masses.sum():.3g} M☉ in all>"


def validate_halo_count(count: int, name: object) -> None:
    """Raise `InputError` if `count` exceeds `MAX_HALOS`. `name` identifies the input in the message."""
    if count > MAX_HALOS:
        raise InputError(f"{name} has more than {MAX_HALOS:,} halos, the limit; crop it to the host's region")


def estimate_particle_mass(masses: np.ndarray, particle_counts: np.ndarray) -> float | None:
    """Return the median mass per particle over the non-empty halos, or None if there are none."""
    valid_mask = (particle_counts > 0) & (masses > 0)
    return float(np.median(masses[valid_mask] / particle_counts[valid_mask])) if valid_mask.any() else None


def is_inside_sphere(coordinates: np.ndarray, centre: np.ndarray, radius_kpc: float, frame: Frame) -> np.ndarray:
    """Return the mask of `coordinates` (comoving kpc/h) that are within `radius_kpc` (physical) of `centre`."""
    return (frame.offsets(coordinates, centre) ** 2).sum(1) <= radius_kpc**2
