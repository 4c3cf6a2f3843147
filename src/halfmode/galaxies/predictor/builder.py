"""`halfmode galaxy build`: images, subhalo counts and posterior samples for every galaxy of a suite."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from halfmode.galaxies.counts.likelihoods import AMPLITUDE, CUTOFF, FitSettings, compute_count_posterior
from halfmode.galaxies.images.camera import Camera, CameraSettings
from halfmode.galaxies.images.command import validate_view_count
from halfmode.galaxies.images.observed import GalaxyEntry, derive_camera_settings
from halfmode.galaxies.predictor.box_suite import PROJECTION_COUNT, BoxSuite
from halfmode.galaxies.predictor.dataset import KIND, PARAMETERS, GalaxyDataset, open_dataset
from halfmode.galaxies.predictor.suites import PAPER_GALAXY_COUNT, DreamsSuite, MockSuite, Suite, SuiteSettings
from halfmode.galaxies.readers.boxes import find_box
from halfmode.galaxies.results import CATALOGUE_RENDERING_NOTICE, MOCK_DATA_NOTICE
from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import log
from halfmode.runtime.row_store import ColumnSpecification, write_rows
from halfmode.runtime.workers import Workers

MOCK_SUITE_NAME = "stand-in"
MAX_GALAXIES = 1_000_000
# 8 training, 2 validation and 2 test galaxies.
MIN_GALAXIES_FOR_CHECK = 12
_MAX_REASON_BYTES = 500


class BuildSettings(CameraSettings, FitSettings, SuiteSettings):
    """The `--set` keys of `galaxy build`. `validation_share` defaults to 85 / 815, as in Filipp et al. 2025."""

    extra_bands: tuple[str, ...] = Field(default=(), max_length=3, exclude_if=lambda bands: not bands)
    samples: int = Field(default=100, ge=1, le=10_000)
    validation_share: float = Field(default=85 / PAPER_GALAXY_COUNT, ge=0, le=1)
    test_share: float = Field(default=0.15, ge=0, le=1)

    @model_validator(mode="after")
    def _validate_split_fractions(self) -> Self:
        if self.validation_share + self.test_share > 1:
            raise ValueError(
                f"validation_share = {self.validation_share:g} and test_share = {self.test_share:g} "
                "add up to more than 1"
            )
        return self


@dataclass(frozen=True)
class _RowBuilder:
    """A callable that computes a range of dataset rows. It is picklable, for Dask."""

    suite: Suite
    cameras: tuple[Camera, ...]
    settings: BuildSettings
    view_count: int
    seed: int
    split: np.ndarray

    @property
    def columns(self) -> dict[str, ColumnSpecification]:
        size, band_axis = self.settings.pixels, (len(self.cameras),) if len(self.cameras) > 1 else ()
        is_box = isinstance(self.suite, BoxSuite)
        return {
            "images": ColumnSpecification("f4", (self.view_count, *band_axis, size, size)),
            **({"projected_counts": ColumnSpecification("i4", (PROJECTION_COUNT,))} if is_box else {}),
            "counts": ColumnSpecification("i8", (self.settings.bins,)),
            "fit_samples": ColumnSpecification("f4", (self.settings.samples, 2)),
            "box": ColumnSpecification("i8"),
            "split": ColumnSpecification("S10"),
            "label": ColumnSpecification(f"S{len(MOCK_DATA_NOTICE)}"),
            "skipped": ColumnSpecification(f"S{_MAX_REASON_BYTES}"),
            **{f"parameters/{name}": ColumnSpecification("f8") for name in PARAMETERS},
            **{f"truth/{name}": ColumnSpecification("f8") for name in (AMPLITUDE, CUTOFF)},
        }

    def __call__(self, rows: range) -> dict[str, np.ndarray]:
        shard = {name: np.zeros((len(rows), *column.shape), column.dtype) for name, column in self.columns.items()}
        for shard_row, row in enumerate(rows):
            box_index = self.suite.box_indices[row]
            try:
                values = self._build_row(box_index)
            except InputError as error:
                log.warning("Skipped box %d: %s", box_index, error)
                values = {"skipped": str(error).encode(errors="replace")[-_MAX_REASON_BYTES:]}
            for name, value in {**values, "box": box_index, "split": self.split[row]}.items():
                shard[name][shard_row] = value
        return shard

    def _build_row(self, box_index: int) -> dict[str, Any]:
        galaxy, bin_edges = self.suite.load_galaxy(box_index), self.settings.bin_edges
        subhalos = galaxy.subhalos
        counts = np.histogram(subhalos.masses, bin_edges)[0]
        rng = np.random.default_rng([self.seed, box_index, 0, 5])
        host_parameters = {
            "host_mass": subhalos.host_mass,
            "host_radius": subhalos.radius,
            "redshift": subhalos.redshift,
        }
        stars, label = galaxy.stars.smoothed(1), CATALOGUE_RENDERING_NOTICE if galaxy.is_catalogue_rendered else ""
        images = [
            camera.render_views(stars, self.view_count, (self.seed, box_index, 1), band_index=band_index)[0]
            for band_index, camera in enumerate(self.cameras)
        ]
        return {
            "images": np.stack(images, 1) if len(images) > 1 else images[0],
            **({} if galaxy.projected_counts is None else {"projected_counts": galaxy.projected_counts}),
            "counts": counts,
            "fit_samples": compute_count_posterior(counts, bin_edges, self.settings).sample(self.settings.samples, rng),
            "label": MOCK_DATA_NOTICE if stars.stand_in else label,
            **{f"parameters/{name}": value for name, value in {**asdict(galaxy.parameters), **host_parameters}.items()},
            **{f"truth/{name}": value for name, value in zip((AMPLITUDE, CUTOFF), galaxy.true_parameters, strict=True)},
        }


def _assign_splits(galaxy_count: int, settings: BuildSettings, seed: int) -> np.ndarray:
    """Assign each galaxy to a random split. Splits are by galaxy, so no view of a held-out galaxy is trained on."""
    min_split_size = 0
    if galaxy_count > 2:
        min_split_size = 2 if galaxy_count >= MIN_GALAXIES_FOR_CHECK else 1

    def compute_split_size(fraction: float) -> int:
        return max(round(fraction * galaxy_count), min_split_size) if fraction else 0

    validation_count, test_count = (
        compute_split_size(settings.validation_share),
        compute_split_size(settings.test_share),
    )
    split_names = np.full(galaxy_count, "train", "S10")
    split_names[:validation_count] = "validation"
    split_names[validation_count : validation_count + test_count] = "test"
    return np.random.default_rng([seed, 0, 0, 6]).permutation(split_names)


def _build_cameras(settings: BuildSettings) -> tuple[Camera, ...]:
    """Return the camera of `band`, and one for each of `extra_bands`."""
    if settings.extra_bands and (settings.grid or settings.zero_point is not None):
        raise InputError("extra_bands takes built-in bands, so it cannot be combined with grid or zero_point")
    cameras = tuple(
        Camera.from_settings(settings.model_copy(update={"band": band}))
        for band in (settings.band, *settings.extra_bands)
    )
    if len({camera.band.name for camera in cameras}) < len(cameras):
        raise InputError(f"extra_bands is {list(settings.extra_bands)}; each band, including band, must be unique")
    return cameras


def _validate_unused_keys(settings: BuildSettings, keys: Iterable[str], suite_description: str) -> None:
    for key in keys:
        if getattr(settings, key) != SuiteSettings.model_fields[key].default:
            key_clause = f"the {key} keys do" if key in ("stand_in", "box") else f"{key} does"
            raise InputError(f"{key_clause} not apply to {suite_description}")


def _open_suite(suite: StrPath, settings: BuildSettings, galaxy_count: int | None, seed: int) -> Suite:
    """Return the mock suite, a box or a DREAMS suite. Raise for settings that the selected suite would ignore."""
    if galaxy_count is not None and not 1 <= galaxy_count <= MAX_GALAXIES:
        raise InputError(f"galaxies is {galaxy_count}; it must be from 1 to {MAX_GALAXIES:,}")
    if suite != MOCK_SUITE_NAME:
        snapshot_index = settings.snapshot if "snapshot" in settings.model_fields_set else None
        if paths := find_box(Path(suite), snapshot_index):
            unused_keys = "stand_in", "finder", "parameters", "host", "max_contamination", "mass_column"
            _validate_unused_keys(settings, unused_keys, f"the box {suite}")
            return BoxSuite.open(paths, settings, settings, galaxy_count, settings.dust, seed)
        _validate_unused_keys(settings, ("stand_in", "box"), f"the DREAMS directory {suite}")
        return DreamsSuite.open(Path(suite), settings, galaxy_count, with_gas=settings.dust)
    _validate_unused_keys(settings, sorted(SuiteSettings.model_fields.keys() - {"stand_in"}), "the stand-in")
    if settings.log10_mass_range[0] < 7.5:
        raise InputError(
            f"log10_mass_range starts at {settings.log10_mass_range[0]:g}, but the stand-in has no subhalos below "
            "10^7.5 M☉; raise log10_mass_range"
        )
    return MockSuite(tuple(range(galaxy_count or PAPER_GALAXY_COUNT)), settings.stand_in, seed, settings.redshift)


@with_reserved_output
def build(
    suite: StrPath,
    output: StrPath,
    *,
    galaxies: int | None = None,
    views: int = 12,
    like: StrPath | GalaxyEntry | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    threads: int | None = None,
    scheduler: Any = None,
    overwrite: bool = False,
) -> GalaxyDataset:
    """Build a training set of galaxy images and subhalo counts. Repeating the call resumes an interrupted run.

    Args:
        suite: A DREAMS directory; an IllustrisTNG or CAMELS output, or its group catalogue; or "stand-in" for the
            mock suite.
        output: The HDF5 file to write.
        galaxies: The number of galaxies; by default every DREAMS box or host, or 815 for the mock suite.
        views: The number of viewing directions per galaxy.
        like: A reference image whose pixels, PSF, depth and redshift are copied. `overrides` take precedence.
        overrides: Host, camera, fit and dataset settings, by key, as `--set` takes them.
        seed: The random seed.
        threads: The number of threads; by default one per core.
        scheduler: The address of a Dask scheduler, or a `Client`, to run on.
        overwrite: Replace existing outputs.

    Returns:
        The dataset, whose images stay on disk.
    """
    if like is not None and not isinstance(like, GalaxyEntry):
        like = GalaxyEntry(like)
    settings = BuildSettings.parse({} if like is None else derive_camera_settings(like, overrides or {}), overrides)
    validate_view_count(views, settings.pixels)
    cameras, galaxy_suite = _build_cameras(settings), _open_suite(suite, settings, galaxies, seed)
    if isinstance(galaxy_suite, BoxSuite):
        settings = settings.replace(galaxy_suite.bin_overrides)
    optics, *extra_optics = (camera.specification.to_dict() for camera in cameras)
    split = _assign_splits(len(galaxy_suite.box_indices), settings, seed)
    row_builder = _RowBuilder(galaxy_suite, cameras, settings, views, seed, split)
    metadata = {
        "suite": galaxy_suite.to_dict(),
        "settings": settings.to_dict(),
        "optics": optics,
        **({"extra_optics": extra_optics} if extra_optics else {}),
        "camera_files": "".join(camera.compute_checksum() for camera in cameras),
        "views": views,
        "seed": seed,
    }
    write_rows(
        output,
        KIND,
        metadata,
        row_builder.columns,
        row_builder,
        row_count=len(galaxy_suite.box_indices),
        rows_per_shard=max(1, 48 // views) if not isinstance(galaxy_suite, DreamsSuite) else 1,
        workers=Workers(threads, scheduler),
        task="Building galaxies",
        overwrite=overwrite,
    )
    dataset = open_dataset(output)
    if not len(dataset):
        box, reason = list(dataset.skipped.items())[-1]
        raise InputError(f"no box of {suite} could be read; box {box}: {reason}")
    return dataset
