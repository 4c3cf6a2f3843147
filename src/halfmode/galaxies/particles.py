"""Star and gas particles around one galaxy, in physical kpc, M☉ and years."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from halfmode.runtime.errors import InputError
from halfmode.runtime.workers import resolve_thread_count

MAX_PARTICLES = 30_000_000
SMOOTHING_NEIGHBOUR_COUNT = 32
CODE_MASS = 1e10
_YEARS_PER_HUBBLE_TIME = 9.777922e9  # for h = 1
_MAX_DISTANCE_KPC = 1e9


@dataclass(frozen=True)
class Frame:
    """A simulation's unit system: converts comoving kpc/h, 1e10 M☉/h and scale factors to physical units.

    `hubble` is h, and `box` is the periodic box size in comoving kpc/h, or None.
    """

    hubble: float
    omega_matter: float
    scale_factor: float = 1.0
    box: float | None = None

    def __post_init__(self) -> None:
        if not (0.1 < self.hubble <= 1.5 and 0 < self.omega_matter <= 1 and 0 < self.scale_factor <= 1.001):
            raise InputError(
                f"h = {self.hubble}, Omega_m = {self.omega_matter} and a = {self.scale_factor} "
                "are outside the range of a cosmological simulation"
            )

    @property
    def redshift(self) -> float:
        return max(0.0, round(1 / self.scale_factor - 1, 9))

    def kpc(self, lengths: ArrayLike) -> np.ndarray:
        """Convert comoving kpc/h to physical kpc."""
        return np.asarray(lengths, float) * (self.scale_factor / self.hubble)

    def solar_masses(self, masses: ArrayLike) -> np.ndarray:
        """Convert 1e10 M☉/h to M☉."""
        return np.asarray(masses, float) * (CODE_MASS / self.hubble)

    def offsets(self, coordinates: ArrayLike, centre: ArrayLike) -> np.ndarray:
        """Return the minimum-image offsets from `centre`, in physical kpc. Both arguments are in comoving kpc/h."""
        offsets = np.asarray(coordinates, float) - np.asarray(centre, float)
        if self.box:
            offsets -= self.box * np.round(offsets / self.box)
        return self.kpc(offsets)

    def years(self, scale_factors: ArrayLike) -> np.ndarray:
        """Return the age in years of a flat matter + Λ universe at `scale_factors`."""
        omega_lambda = max(1 - self.omega_matter, 1e-9)
        phase = np.arcsinh(np.sqrt(omega_lambda / self.omega_matter) * np.asarray(scale_factors, float) ** 1.5)
        return 2 / 3 * _YEARS_PER_HUBBLE_TIME / self.hubble * phase / np.sqrt(omega_lambda)


@dataclass(frozen=True)
class Gas:
    """Cold gas cells, which trace the dust.

    `positions` (N, 3) and the kernel radii `smoothing` are in kpc; `metals` is each cell's metal mass in M☉.
    """

    positions: np.ndarray
    metals: np.ndarray
    smoothing: np.ndarray

    def __post_init__(self) -> None:
        _validate_columns(self, "gas", ["metals", "smoothing"])

    def __repr__(self) -> str:
        return f"<Gas: {len(self.metals):,} cells, with {self.metals.sum():.3g} M☉ of metals>"


@dataclass(frozen=True)
class Stars:
    """Star particles. `positions` (N, 3) are in kpc from the galaxy's centre, and `ages` are in years.

    `masses` (M☉) are initial masses, or present-day masses if `initial` is false. `metallicities` are mass fractions.
    `smoothing` is the kernel's support radius in kpc; without it, imaging uses the distance to the 32nd nearest
    neighbour. `stand_in` marks particles from the mock suite.
    """

    positions: np.ndarray
    masses: np.ndarray
    ages: np.ndarray
    metallicities: np.ndarray
    smoothing: np.ndarray | None = None
    initial: bool = True
    gas: Gas | None = None
    name: str = "stars"
    stand_in: bool = False

    def __post_init__(self) -> None:
        columns = ["masses", "ages", "metallicities"]
        if self.smoothing is not None:
            columns.append("smoothing")
        _validate_columns(self, self.name, columns)
        if not len(self.positions):
            raise InputError(f"{self.name} contains no stars")

    def __len__(self) -> int:
        return len(self.masses)

    def __repr__(self) -> str:
        return f"<Stars of {self.name}: {len(self.masses):,} particles, {self.masses.sum():.3g} M☉>"

    @classmethod
    def from_code_units(
        cls,
        coordinates: ArrayLike,
        masses: ArrayLike,
        formation_times: ArrayLike,
        metallicities: ArrayLike,
        frame: Frame,
        *,
        smoothing: ArrayLike | None = None,
        centre: ArrayLike | None = None,
        initial: bool = True,
        name: str = "stars",
    ) -> Self:
        """Convert arrays in AREPO's code units. Wind particles, whose formation time is not positive, are dropped.

        `centre` defaults to the density peak.
        """
        formation_scale_factors = np.asarray(formation_times, float)
        is_star = ~(formation_scale_factors <= 0)  # retains NaN, which validation then rejects
        if not is_star.any():
            raise InputError(f"{name} contains no stars")
        star_coordinates, star_masses = (
            np.asarray(coordinates)[is_star],
            frame.solar_masses(np.asarray(masses)[is_star]),
        )
        return cls(
            frame.offsets(
                star_coordinates, find_centre(star_coordinates, star_masses, frame) if centre is None else centre
            ),
            star_masses,
            np.maximum(frame.years(frame.scale_factor) - frame.years(formation_scale_factors[is_star]), 0),
            np.maximum(np.asarray(metallicities, float)[is_star], 0),
            None if smoothing is None else frame.kpc(np.asarray(smoothing)[is_star]),
            initial,
            name=name,
        )

    def smoothed(self, threads: int | None = None) -> Self:
        """Return these stars with smoothing lengths, computed from neighbour distances if they are missing."""
        if self.smoothing is not None:
            return self
        return replace(self, smoothing=compute_neighbour_distances(self.positions, threads))


def validate_particle_count(count: int, name: object) -> None:
    """Raise `InputError` if `count` exceeds `MAX_PARTICLES`. `name` identifies the input in the message."""
    if count > MAX_PARTICLES:
        raise InputError(
            f"{name} has {count:,} particles, above the limit of {MAX_PARTICLES:,}; "
            "specify a group catalogue or a cut-out, so that only one halo is read"
        )


def _validate_columns(particles: Gas | Stars, name: str, columns: list[str]) -> None:
    """Convert `positions` and `columns` to float64 in place, and validate their shapes and ranges."""
    count = len(particles.positions)
    validate_particle_count(count, name)
    for column in ("positions", *columns):
        values = np.ascontiguousarray(getattr(particles, column), float)
        expected_shape = (count, 3) if column == "positions" else (count,)
        if values.shape != expected_shape:
            raise InputError(f"{name}: {column} have shape {values.shape}; expected {expected_shape}")
        lower_bound, upper_bound = {"positions": (-_MAX_DISTANCE_KPC, _MAX_DISTANCE_KPC), "metallicities": (0, 1)}.get(
            column, (0, 1e15)
        )
        if count and not lower_bound <= values.min() <= values.max() <= upper_bound:
            raise InputError(f"{name}: {column} must be numbers from {lower_bound:g} to {upper_bound:g}")
        object.__setattr__(particles, column, values)


def find_centre(coordinates: np.ndarray, masses: np.ndarray, frame: Frame) -> np.ndarray:
    """Find the density peak, in code units, by the shrinking-sphere method."""
    stride = math.ceil(len(masses) / 100_000)
    # Unwrap the periodic box around the first particle, so that a galaxy on the boundary is contiguous.
    positions, weights = frame.offsets(coordinates[::stride], coordinates[0]), masses[::stride] + 1e-30
    # The centre of mass may lie between two galaxies, so start at the particle whose nearest 5% are most compact.
    subsample = positions[:: math.ceil(len(positions) / 1000)]
    squared_distances = sum((x[:, None] - x) ** 2 for x in subsample.T)
    neighbour_rank = len(subsample) // 20
    squared_radii = np.partition(squared_distances, neighbour_rank)[:, neighbour_rank]
    centre = subsample[squared_radii.argmin()]
    min_count = min(len(weights), 50)
    # Iterate ten times at the initial size (10% of the particles) to converge, and then shrink the sphere.
    for shrink_factor in (*np.ones(10), *0.7 ** np.arange(1, 15)):
        count = max(int(shrink_factor * len(weights) / 10), min_count)
        nearest_indices = np.argpartition(((positions - centre) ** 2).sum(1), count - 1)[:count]
        centre = np.average(positions[nearest_indices], axis=0, weights=weights[nearest_indices])
    return coordinates[0] + centre / frame.kpc(1.0)


def compute_neighbour_distances(positions: np.ndarray, threads: int | None = None) -> np.ndarray:
    """Compute each particle's distance to its 32nd nearest neighbour, or to its farthest if there are fewer."""
    from scipy.spatial import KDTree  # slow to import, and most snapshots store smoothing lengths

    tree = KDTree(positions, leafsize=32, balanced_tree=False)
    tree_order = tree.indices  # querying in tree order improves cache locality
    tree_order_distances, _ = tree.query(
        positions[tree_order],
        [min(SMOOTHING_NEIGHBOUR_COUNT + 1, len(tree_order))],
        workers=resolve_thread_count(threads),
    )
    distances = np.empty(len(tree_order))
    distances[tree_order] = tree_order_distances[:, 0]
    return distances
