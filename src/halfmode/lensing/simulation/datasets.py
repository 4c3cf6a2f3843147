"""Stored lens datasets: `lens simulate` writes them to HDF5, and training and inference read them in batches."""

import threading
import uuid
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from halfmode.imaging.observation import Observation
from halfmode.lensing.simulation.config import ConfigLike, LensConfig
from halfmode.lensing.simulation.cpu_renderer import CpuRenderer, PsfConvolver
from halfmode.lensing.simulation.simulator import Simulation, Simulator, build_observations
from halfmode.lensing.simulation.sources.catalogues import Sources, describe_sources, load_config_for_sources
from halfmode.lensing.simulation.sources.stamp import SPLITS
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import open_hdf5, read_metadata
from halfmode.runtime.gpus import validate_device_name
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.results import Printable
from halfmode.runtime.row_store import ROW_COUNTER_DATASET, ColumnSpecification, write_rows
from halfmode.runtime.workers import Workers

KIND = "lens dataset"
PIXELS_PER_SHARD, PIXELS_PER_GPU_SHARD = 2_560_000, 40_960_000
NO_SPLIT = -1


@dataclass(frozen=True, repr=False)
class Dataset(Printable):
    """A dataset in an HDF5 file, whose rows are read on demand. `record` is the file's metadata.

    Like `Simulator`, it is a torch dataset of (image, inferred parameters).
    """

    path: Path
    config: LensConfig
    record: Mapping[str, Any]

    @classmethod
    def open(cls, path: StrPath) -> Dataset:
        """Open a complete file written by `simulate`."""
        with open_hdf5(path, KIND) as file:
            metadata = read_metadata(file)
            if file[ROW_COUNTER_DATASET][0] < metadata["rows"]:
                raise InputError(f"{path} is unfinished; run the same command again to finish it")
        return cls(Path(path), LensConfig.parse(metadata["config"], origin=str(path)), metadata)

    def __len__(self) -> int:
        return self.record["rows"]

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        rows = range(len(self))
        sorted_indices, inverse_indices = np.unique([rows[index] for index in indices], return_inverse=True)
        simulation = self.read(sorted_indices)
        targets = np.stack([simulation.parameters[name] for name in self.config.infer], axis=1).astype(np.float32)
        return list(zip(simulation.images[inverse_indices], targets[inverse_indices], strict=True))

    def column(self, name: str) -> np.ndarray:
        """Read all rows of one HDF5 dataset, such as "parameters/gamma"."""
        with open_hdf5(self.path, KIND) as file:
            return file[name][:]

    def read(self, rows: slice | np.ndarray = slice(None)) -> Simulation:
        """Read the images and parameters of `rows`: a slice, or indices in increasing order."""
        with open_hdf5(self.path, KIND) as file:
            parameters = {name: values[rows] for name, values in file["parameters"].items()}
            return Simulation(file["images"][rows], parameters, file["source/galaxy"][rows])

    def observations(self, rows: slice | Iterable[int] = slice(None)) -> list[Observation]:
        """Return `rows`, in the requested order, as observations with noise maps, masks and PSFs."""
        indices = np.array(range(len(self))[rows] if isinstance(rows, slice) else list(rows), np.int64)
        if (out_of_range := indices[(indices < 0) | (indices >= len(self))]).size:
            raise InputError(f"{self.path} has no row {out_of_range[0]}; its rows are 0 to {len(self) - 1}")
        kernel = PsfConvolver(self.config).kernel
        if kernel is not None and zlib.crc32(kernel.tobytes()) != self.record["psf_checksum"]:
            raise InputError(
                f"{self.config.instrument.psf_file} is not the PSF that {self.path} was simulated with; "
                "restore the original file, or simulate again"
            )
        sorted_indices, inverse_indices = np.unique(indices, return_inverse=True)
        simulation = self.read(sorted_indices)
        names = [f"{self.path.name}[{index}]" for index in indices]
        parameters = {name: values[inverse_indices] for name, values in simulation.parameters.items()}
        return build_observations(self.config, names, simulation.images[inverse_indices], parameters, kernel)

    def to_dict(self) -> dict[str, Any]:
        """Return the path and the metadata."""
        return {"path": str(self.path), **self.record}

    def __str__(self) -> str:
        size, sources = self.config.instrument.pixels, self.record["sources"]["description"]
        count_text = "1 image" if len(self) == 1 else f"{len(self):,} images"
        return f"{count_text} of {size}×{size} pixels in {self.path}; sources: {sources}"


def is_dataset(path: object) -> bool:
    """Return whether `path` is a path with an HDF5 suffix or HDF5 contents."""
    return isinstance(path, str | Path) and (Path(path).suffix.lower() in (".h5", ".hdf5") or h5py.is_hdf5(path))


_simulator_cache: dict[str, Simulator] = {}
_simulator_cache_lock = threading.Lock()


@dataclass(frozen=True)
class _ShardGenerator:
    """A picklable function from row indices to dataset columns.

    Each process builds the simulator once, and caches only the most recent one.
    """

    config: LensConfig
    sources: Sources
    seed: int
    device: str
    cache_key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def simulator(self) -> Simulator:
        with _simulator_cache_lock:
            if self.cache_key not in _simulator_cache:
                _simulator_cache.clear()
                _simulator_cache[self.cache_key] = Simulator(
                    self.config, sources=self.sources, seed=self.seed, device=self.device
                )
            return _simulator_cache[self.cache_key]

    def __call__(self, rows: range) -> dict[str, np.ndarray]:
        simulator = self.simulator
        simulation = simulator.run(rows)
        splits = {record.key: SPLITS.index(record.split) for record in simulator.catalogue}
        return {
            "images": simulation.images,
            "source/galaxy": simulation.galaxies,
            "source/split": np.array([splits.get(key, NO_SPLIT) for key in simulation.galaxies.tolist()], np.int8),
            **{f"parameters/{name}": values for name, values in simulation.parameters.items()},
        }


@with_reserved_output
def simulate(
    config: ConfigLike,
    n: int,
    output: StrPath,
    *,
    sources: Sources = None,
    fix: Mapping[str, float] | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str = "auto",
    scheduler: Any = None,
    overwrite: bool = False,
) -> Dataset:
    """Write simulated lenses to an HDF5 file. An interrupted run resumes, and a complete file is not rewritten.

    Args:
        config: A preset's name, a TOML file or a `LensConfig`.
        n: The number of images.
        output: The path of the HDF5 file.
        sources: A COSMOS directory, FITS stamps, or a function from a numpy `Generator` to a `Stamp`. By default the
            source galaxies are synthetic.
        fix: Scalars to fix at one value, such as `{"gamma": 2.2}`.
        overrides: Changes to the config, by dotted key, such as `{"subhalos.count": 300}`.
        seed: The random seed. The same seed gives the same output.
        threads: The number of threads; by default one per core.
        device: "cpu", "cuda", or "auto" for a GPU that passes a short self-test.
        scheduler: A Dask scheduler's address, or a `Client`, to run on.
        overwrite: Replace existing outputs.

    Returns:
        The file's images (e⁻/s) and parameters, read on demand.
    """
    if n < 1:
        raise InputError(f"n is {n}; simulate at least one image")
    if duplicate_keys := {key.lower() for key in overrides or {}} & {key.lower() for key in fix or {}}:
        raise InputError(f"{min(duplicate_keys)} is both set and fixed; remove it from overrides or from fix")
    loaded_config = load_config_for_sources(config, {**(overrides or {}), **(fix or {})}, sources)
    if scheduler is not None and isinstance(sources, str | Path):
        sources = Path(sources).resolve()  # workers may have a different working directory
    validate_device_name(device)
    generate_shard = _ShardGenerator(loaded_config, sources, seed, device)
    # With a scheduler, `device` applies to the workers. This process may run on a login node without a GPU.
    local_generator = generate_shard if scheduler is None else _ShardGenerator(loaded_config, sources, seed, "cpu")
    stored_config = loaded_config.to_dict()
    if stored_config["training"] == LensConfig().training.to_dict():
        del stored_config["training"]  # non-default settings are stored, for `lens train` on this dataset
    metadata = {
        "config": stored_config,
        "seed": seed,
        "sources": describe_sources(sources, local_generator.simulator.catalogue),
    }
    if (kernel := local_generator.simulator.renderer.psf_convolver.kernel) is not None:
        metadata["psf_checksum"] = zlib.crc32(kernel.tobytes())
    columns = {
        name: ColumnSpecification(row.dtype.str, row.shape[1:]) for name, row in local_generator(range(1)).items()
    }
    on_gpu = device == "cuda" or not isinstance(local_generator.simulator.renderer, CpuRenderer)
    rows_per_shard = max(
        1, (PIXELS_PER_GPU_SHARD if on_gpu else PIXELS_PER_SHARD) // loaded_config.instrument.pixels**2
    )
    write_rows(
        output,
        KIND,
        metadata,
        columns,
        generate_shard,
        row_count=n,
        rows_per_shard=rows_per_shard,
        workers=Workers(threads, scheduler),
        task="Simulating",
        overwrite=overwrite,
    )
    _simulator_cache.pop(local_generator.cache_key, None)
    return Dataset.open(output)
