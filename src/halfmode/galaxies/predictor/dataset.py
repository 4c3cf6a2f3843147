"""The stored galaxy dataset, and the posterior samples that are the targets of training and validation.

Images are read on demand. All other columns are small, and are loaded when the dataset is opened.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import h5py
import numpy as np

from halfmode.galaxies.counts.likelihoods import (
    AMPLITUDE,
    CUTOFF,
    FitSettings,
    compute_count_posterior,
    compute_log_evidence,
)
from halfmode.galaxies.images.camera import ImageSpecification
from halfmode.galaxies.results import CATALOGUE_RENDERING_NOTICE, MOCK_DATA_NOTICE, GalaxyResult
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import compute_array_checksum, open_hdf5, read_metadata
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.row_store import ROW_COUNTER_DATASET

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "galaxy dataset"
SPLITS = ("train", "validation", "test")
_SIMULATION_PARAMETERS = ("inverse_wdm", "sn1", "sn2", "agn")
PARAMETERS = (*_SIMULATION_PARAMETERS, "host_mass", "host_radius", "redshift")


def list_bands(record: Mapping[str, Any]) -> list[str]:
    """Return the band names in a dataset's metadata, in the order of its images' band axis."""
    return [optics["band"] for optics in (record["optics"], *record.get("extra_optics", ()))]


@dataclass(frozen=True, repr=False)
class GalaxyDataset(GalaxyResult):
    """Images and subhalo counts of a suite of galaxies.

    The arrays exclude skipped galaxies; `rows` holds each galaxy's row index in the file. `record` is the file's
    metadata. `truth` (galaxies, 2) holds the true log10 amplitude and cut-off for the mock suite, and NaN otherwise.
    `skipped` maps a box index to its failure reason. For a cosmological box, `boxes` holds group numbers, and
    `projected_counts` (galaxies, lines of sight) the subhalo counts near each centre; other suites have no columns.
    """

    path: Path
    record: Mapping[str, Any]
    optics: ImageSpecification
    fit_settings: FitSettings
    rows: np.ndarray
    boxes: np.ndarray
    split: np.ndarray
    counts: np.ndarray
    parameters: Mapping[str, np.ndarray]
    truth: np.ndarray
    stand_in: bool
    skipped: Mapping[int, str]
    projected_counts: np.ndarray
    is_catalogue_rendered: bool

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def views(self) -> int:
        return self.record["views"]

    @property
    def is_box(self) -> bool:
        """Whether the galaxies are the hosts of one cosmological box."""
        return self.record["suite"]["name"] == "box"

    @property
    def bands(self) -> list[str]:
        return list_bands(self.record)

    @property
    def notes(self) -> list[str]:
        """Sentences that describe a box's sample."""
        return self.record["suite"].get("notes", [])

    @property
    def fingerprints(self) -> np.ndarray:
        """A hash of each galaxy's identity, which is the same in every dataset, however a box is thinned."""
        names = ("host_mass",) if self.is_box else _SIMULATION_PARAMETERS
        identifiers = np.stack([self.boxes, *(self.parameters[name] for name in names)], 1)
        return np.array([zlib.crc32(row.astype("<f4").tobytes()) for row in identifiers], np.int64)

    def get_name(self, galaxy: int) -> str:
        """Return the box or the group number of the galaxy with index `galaxy`, as text."""
        return f"{'group' if self.is_box else 'box'} {self.boxes[galaxy]}"

    def in_split(self, *names: str) -> np.ndarray:
        """Return the indices of the galaxies in the splits `names`."""
        return np.flatnonzero(np.isin(self.split, names))

    @contextmanager
    def image_reader(self) -> Iterator[Callable[[np.ndarray, np.ndarray], np.ndarray]]:
        """Yield `read_images(galaxy_indices, view_indices)`, which reads one image from disk for each index pair."""
        with h5py.File(self.path, "r") as file:
            stored_images = file["images"]

            def read_images(galaxy_indices: np.ndarray, view_indices: np.ndarray) -> np.ndarray:
                with translate_read_errors(self.path, f"a {KIND}"):
                    return np.stack(
                        [stored_images[index] for index in zip(self.rows[galaxy_indices], view_indices, strict=True)]
                    )

            yield read_images

    def images(self, galaxy: int) -> np.ndarray:
        """Read all views (views, [bands,] pixels, pixels) of the galaxy with index `galaxy`."""
        with open_hdf5(self.path, KIND) as file:
            return file["images"][self.rows[galaxy]]

    def checksum(self) -> str:
        """Hash all the data that training reads: counts, splits, parameters and images."""
        with open_hdf5(self.path, KIND) as file:
            stored_images = file["images"]
            images = (stored_images[row] for row in self.rows)
            columns = [self.counts, self.split, *self.parameters.values(), self.projected_counts]
            return compute_array_checksum(chain((column for column in columns if column.size), images))

    def to_dict(self) -> dict[str, Any]:
        """Return the split sizes, image specification and skipped boxes, as `--json` prints them."""
        return {
            "path": str(self.path),
            "label": self.label,
            "galaxies": len(self),
            "views": self.views,
            "split": {name: len(self.in_split(name)) for name in SPLITS},
            "optics": self.optics.to_dict(),
            "bands": self.bands,
            "notes": self.notes,
            "skipped": {str(box): reason for box, reason in self.skipped.items()},
        }

    def __str__(self) -> str:
        optics, skipped = self.optics, list(self.skipped.items())
        lines = [
            f"{len(self)} galaxies{self.label_suffix} × {self.views} views: "
            + ", ".join(f"{len(self.in_split(name))} {name}" for name in SPLITS),
            f"{', '.join(self.bands)} at z = {optics.redshift:g}, {optics.pixels} × {optics.pixels} pixels of "
            f"{optics.pixel_kpc:.4g} kpc, noise {optics.noise:.3g} {optics.unit}",
            *self.notes,
        ]
        for reason in dict.fromkeys(reason for _, reason in skipped):
            lines.append(
                f"Skipped box {', '.join(str(box) for box, box_reason in skipped if box_reason == reason)}: {reason}"
            )
        return "\n".join(lines)

    def to_table(self) -> Any:
        """Return an astropy table of each galaxy's box, split, parameters and counts."""
        from astropy.table import Table

        columns = {"box": self.boxes, "split": self.split, **self.parameters, "counts": self.counts}
        units = {"inverse_wdm": "1/keV", "host_mass": "Msun", "host_radius": "kpc"}
        return Table(columns, units=units, meta={"label": self.label})

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.galaxies.plots import plot_dataset

        return plot_dataset(self, **options)


def open_dataset(path: StrPath) -> GalaxyDataset:
    """Open a dataset that `build` wrote.

    Args:
        path: The HDF5 file.

    Returns:
        The dataset, whose images stay on disk.
    """
    with open_hdf5(path, KIND) as file:
        metadata, boxes, reasons = read_metadata(file), file["box"][:], file["skipped"][:]
        if file[ROW_COUNTER_DATASET][0] < len(boxes):
            raise InputError(f"{path} is unfinished; run the same `galaxy build` again to finish it")
        rows, labels = np.flatnonzero(reasons == b""), set(file["label"][:].astype(str))
        skipped = {int(box): reason for box, reason in metadata["suite"].get("missing", {}).items()}
        skipped.update(
            {int(box): reason.decode(errors="ignore") for box, reason in zip(boxes, reasons, strict=True) if reason}
        )
        return GalaxyDataset(
            path=Path(path),
            record=metadata,
            optics=ImageSpecification.parse(metadata["optics"], origin=str(path)),
            fit_settings=FitSettings.parse({key: metadata["settings"][key] for key in FitSettings.model_fields}),
            rows=rows,
            boxes=boxes[rows],
            split=file["split"][:][rows].astype(str),
            counts=file["counts"][:][rows],
            parameters={name: file[f"parameters/{name}"][:][rows] for name in PARAMETERS},
            truth=np.stack([file[f"truth/{name}"][:][rows] for name in (AMPLITUDE, CUTOFF)], 1),
            stand_in=MOCK_DATA_NOTICE in labels,
            skipped=dict(sorted(skipped.items())),
            projected_counts=file.get("projected_counts", np.empty((len(boxes), 0), np.int32))[:][rows],
            is_catalogue_rendered=CATALOGUE_RENDERING_NOTICE in labels,
        )


@dataclass(frozen=True)
class PosteriorSamples:
    """Posterior `samples` (galaxies, samples, 2) and `log_evidence` (galaxies,) of the fits to subhalo counts."""

    samples: np.ndarray
    log_evidence: np.ndarray

    @classmethod
    def from_counts(
        cls, counts: np.ndarray, settings: FitSettings, likelihood: str, sample_count: int, seed: int
    ) -> Self:
        """Fit each row of `counts` (galaxies, bins) with `likelihood`.

        The dataset's stored samples are not used: a fit takes milliseconds, and each recipe sets its own likelihood.
        """
        settings, rng = settings.replace({"likelihood": likelihood}), np.random.default_rng([seed, 0, 0, 7])
        bin_edges = settings.bin_edges
        result = cls(np.empty((len(counts), sample_count, 2), np.float32), np.empty(len(counts)))
        for row, galaxy_counts in enumerate(counts):
            posterior = compute_count_posterior(galaxy_counts, bin_edges, settings)
            result.samples[row], result.log_evidence[row] = (
                posterior.sample(sample_count, rng),
                compute_log_evidence(posterior),
            )
        return result
