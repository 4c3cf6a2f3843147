"""A cold-dark-matter box as a suite: one galaxy for each host in a mass range, thinned to mimic warm dark matter."""

import hashlib
import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from halfmode.galaxies.counts.likelihoods import FitSettings
from halfmode.galaxies.images.catalogue_rendering import render_catalogue_stars
from halfmode.galaxies.mock_suite.hosts import draw_unit_vectors
from halfmode.galaxies.particles import Stars
from halfmode.galaxies.predictor.suites import Galaxy, SuiteSettings, validate_resolution
from halfmode.galaxies.readers.arepo import ArepoOutput
from halfmode.galaxies.readers.boxes import BoxHost, BoxPaths, GroupMembers, HostTable, SubfindBox, open_box
from halfmode.galaxies.readers.dreams import BoxParameters
from halfmode.galaxies.readers.snapshots import ParticleRows, open_snapshot, read_star_rows, validate_same_time
from halfmode.galaxies.readers.subfind import GAS_TYPE, STAR_TYPE, validate_all_chunks_present
from halfmode.galaxies.subhalos import Subhalos
from halfmode.physics.mass_function import compute_dreams_half_mode_mass, compute_wdm_suppression
from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import validate_input_not_reserved

# M200 in M☉.
DEFAULT_HOST_MASS_RANGE = 1e12, 1e15
PROJECTION_COUNT = 32
# The default bins start at the mass of this many particles, and span at least `_MIN_MASS_RANGE_DEX`.
_RESOLVED_PARTICLE_COUNT, _BIN_WIDTH_DEX, _MIN_MASS_RANGE_DEX = 100, 0.25, 2.0


def count_projected_subhalos(offsets: np.ndarray, radius_kpc: float, rng: np.random.Generator) -> np.ndarray:
    """Count the `offsets` (N, 3) within a projected `radius_kpc`, along `PROJECTION_COUNT` random lines of sight.

    The lines of sight are independent of the images' own. Otherwise a satellite seen near the centre would predict
    itself, although it says nothing about the number of lighter subhalos there.
    """
    depths = offsets @ draw_unit_vectors(PROJECTION_COUNT, rng).T
    return ((offsets**2).sum(1)[:, None] - depths**2 < radius_kpc**2).sum(0)


def _derive_bins(particle_mass: float | None, settings: FitSettings, name: object) -> dict[str, Any]:
    """Return the values of `log10_mass_range` and `bins` that suit the resolution, unless the user set the range."""
    if "log10_mass_range" in settings.model_fields_set:
        return {}
    if particle_mass is None:
        raise InputError(f"{name} does not state its particle mass; set log10_mass_range to its resolved masses")
    low = _BIN_WIDTH_DEX * math.ceil(math.log10(_RESOLVED_PARTICLE_COUNT * particle_mass) / _BIN_WIDTH_DEX)
    low = max(low, settings.log10_mass_range[0])
    high = max(settings.log10_mass_range[1], low + _MIN_MASS_RANGE_DEX)
    bin_count = settings.bins if "bins" in settings.model_fields_set else round((high - low) / _BIN_WIDTH_DEX)
    return {"log10_mass_range": (low, high), "bins": bin_count}


def _open_particles(paths: BoxPaths, box: SubfindBox | HostTable, rendering: str) -> ArepoOutput | None:
    """Open the snapshot, or return None if the galaxies are rendered from the catalogue."""
    if rendering == "catalogue" or (rendering == "auto" and paths.snapshot is None):
        return None
    if paths.snapshot is None or not isinstance(box, SubfindBox):
        raise InputError(f"box.rendering is particles, but no snapshot was found for {paths.catalogue}")
    snapshot = open_snapshot(paths.snapshot)
    for output in (snapshot, box.catalogue):
        validate_all_chunks_present(output)
    validate_same_time(snapshot, box.catalogue)
    if "Group/GroupLenType" not in box.catalogue:
        raise InputError(f"{paths.catalogue} has no Group/GroupLenType, which locates a host's particles")
    return snapshot


@dataclass(frozen=True)
class BoxSuite:
    """The hosts of one box, keyed by group number. `bin_overrides` adapts the fit settings to the box's resolution."""

    box: SubfindBox | HostTable
    snapshot: ArepoOutput | None
    hosts: dict[int, BoxHost]
    settings: SuiteSettings
    bin_overrides: dict[str, Any]
    bin_edges: np.ndarray
    with_gas: bool
    seed: int

    @classmethod
    def open(
        cls,
        paths: BoxPaths,
        settings: SuiteSettings,
        fit_settings: FitSettings,
        max_galaxies: int | None,
        with_gas: bool,
        seed: int,
    ) -> Self:
        """Select the first `max_galaxies` groups in `host_mass_range`."""
        box = open_box(paths.catalogue)
        snapshot = _open_particles(paths, box, settings.box.rendering)
        for path in [*box.files, *(snapshot.chunks.values() if snapshot else ())]:
            validate_input_not_reserved(path)
        is_range_set = "host_mass_range" in settings.model_fields_set
        min_mass, max_mass = settings.host_mass_range if is_range_set else DEFAULT_HOST_MASS_RANGE
        hosts = dict(islice(box.iterate_hosts(min_mass, max_mass), max_galaxies))
        if not hosts:
            raise InputError(
                f"{paths.catalogue} has no host with M200 of {min_mass:.2g} to {max_mass:.2g} M☉; set host_mass_range"
            )
        particle_mass = box.read_particle_mass(next(iter(hosts.values())))
        bin_overrides = _derive_bins(particle_mass, fit_settings, paths.catalogue)
        bin_edges = fit_settings.replace(bin_overrides).bin_edges
        validate_resolution(particle_mass, bin_edges, paths.catalogue)
        return cls(box, snapshot, hosts, settings, bin_overrides, bin_edges, with_gas, seed)

    @property
    def box_indices(self) -> tuple[int, ...]:
        return tuple(self.hosts)

    def to_dict(self) -> dict[str, Any]:
        """Return the metadata. `notes` describe the sample in every output that derives from it."""
        files = [*self.box.files, *(self.snapshot.chunks.values() if self.snapshot else ())]
        masses = [host.mass for host in self.hosts.values()]
        identity = [path.stat().st_size for path in files], list(self.hosts), np.array(masses, np.float32).tolist()
        low_kev, high_kev = self.settings.box.wdm_kev
        notes = [f"{len(masses):,} hosts of {self.box.name}, with M200 of {min(masses):.2g} to {max(masses):.2g} M☉."]
        if self.snapshot is None:
            notes.append("Images are catalogue-rendered: smooth galaxies at their true positions, not star particles.")
        if math.isfinite(low_kev):
            notes.append(
                f"Warm dark matter of {low_kev:g} to {high_kev:g} keV is mimicked by thinning a cold simulation's "
                "subhalos and satellites with the suppression of Lovell et al. 2014."
            )
        return {
            "name": "box",
            "files": hashlib.sha256(repr(identity).encode()).hexdigest()[:16],
            "projected_radius_kpc": self.settings.box.projected_radius_kpc,
            "notes": notes,
        }

    def load_galaxy(self, box_index: int) -> Galaxy:
        host, settings, name = self.hosts[box_index], self.settings, f"group {box_index}"
        members, rng = self.box.read_members(host), np.random.default_rng([self.seed, box_index, 0, 12])
        low_kev, high_kev = settings.box.wdm_kev
        inverse_wdm = rng.uniform(1 / high_kev, 1 / low_kev)
        half_mode_mass = compute_dreams_half_mode_mass(1 / inverse_wdm) if inverse_wdm else 0.0
        is_kept = rng.random(len(members.masses)) < compute_wdm_suppression(members.masses, half_mode_mass)
        is_kept[0] = True
        radius = host.radius * settings.aperture
        is_counted = members.is_cosmological & (np.linalg.norm(members.offsets, axis=1) <= radius)
        is_counted[0] = False
        # The projected abundance is defined before suppression, so it counts the subhalos that thinning removes.
        is_projected = is_counted & (members.masses >= self.bin_edges[0]) & (members.masses <= self.bin_edges[-1])
        projected_counts = count_projected_subhalos(
            members.offsets[is_projected], settings.box.projected_radius_kpc, rng
        )
        return Galaxy(
            self._load_stars(host, members, is_kept, rng, name),
            Subhalos(members.masses[is_counted & is_kept], host.mass, radius, box_index, self.box.frame.redshift, name),
            BoxParameters(inverse_wdm, math.nan, math.nan, math.nan),
            projected_counts=projected_counts,
            is_catalogue_rendered=self.snapshot is None,
        )

    def _load_stars(
        self, host: BoxHost, members: GroupMembers, is_kept: np.ndarray, rng: np.random.Generator, name: str
    ) -> Stars:
        if self.snapshot is None:
            return render_catalogue_stars(members, is_kept, rng, name)
        assert isinstance(self.box, SubfindBox)
        star_rows, star_counts = host.particle_rows[STAR_TYPE], self.box.read_star_counts(host)
        unbound_count = len(star_rows) - star_counts.sum()
        if unbound_count < 0:
            raise InputError(f"{name} has fewer star particles than its subhalos; the catalogue is inconsistent")
        star_mask = np.repeat([*is_kept, True], [*star_counts, unbound_count])
        rows = ParticleRows(self.box.read_centre(host), host.particle_rows[GAS_TYPE], star_rows, star_mask)
        return read_star_rows(self.snapshot, rows, self.settings.smoothing, self.with_gas)
