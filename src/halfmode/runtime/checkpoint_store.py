"""Resumable output of variable-size job results to one HDF5 file, in constant memory.

Each result is checkpointed in a hidden directory next to the output, under a hash of everything that determines it.
The HDF5 file is assembled from the checkpoints once all jobs have finished.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from halfmode.runtime import __version__
from halfmode.runtime.checkpoint_database import CheckpointDatabase
from halfmode.runtime.errors import InputError, translate_disk_full_error
from halfmode.runtime.file_format import open_hdf5, validate_same_run, write_metadata
from halfmode.runtime.outputs import (
    get_hidden_path,
    lock_output,
    validate_disk_space,
    validate_regular_file_path,
    write_atomically,
)
from halfmode.runtime.progress import report_progress
from halfmode.runtime.workers import Workers

RESULTS_GROUP = "lenses"
_DATABASE_NAME = "results.sqlite"
_HDF5_BYTES_PER_RESULT = 50_000


@dataclass(frozen=True)
class JobResult:
    """The output of one job. `summary` is JSON text; slashes in a key of `arrays` become HDF5 groups."""

    summary: str
    arrays: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Job:
    """A unit of work. `key` must change whenever the result would; for Dask, `compute_result` must be picklable."""

    key: str
    compute_result: Callable[[], JobResult]


def compute_digest(*values: object) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of `repr(values)`."""
    return _compute_tuple_digest(values)


def _compute_tuple_digest(values: Iterable[object]) -> str:
    """Hash `repr(tuple(values))` incrementally, in constant memory."""
    digest, count = hashlib.sha256(b"("), 0
    for count, value in enumerate(values, 1):
        digest.update(f"{', ' if count > 1 else ''}{value!r}".encode())
    digest.update(b",)" if count == 1 else b")")
    return digest.hexdigest()[:24]


def write_job_results(
    path: Path,
    file_type: str,
    metadata: Mapping[str, Any],
    jobs: Sequence[Job],
    *,
    finalise: Callable[[h5py.File, Any], None],
    workers: Workers,
    task: str,
    overwrite: bool,
) -> None:
    """Run `jobs`, resuming from any checkpoints, and write their results to `path`.

    `finalise` receives the open file and a lazy sequence of all summaries; it may add datasets, or raise
    `NoResultError`. An existing file with the same `metadata` and job keys is not rewritten.
    """
    metadata = {**metadata, "inputs": _compute_tuple_digest(job.key for job in jobs)}
    validate_regular_file_path(path)
    with lock_output(path):
        # The marker file lets a run that started with `overwrite` resume without it.
        checkpoint_directory = get_hidden_path(path, "entries")
        overwrite_marker = checkpoint_directory / f"{compute_digest(file_type, metadata)}.replace"
        overwrite = overwrite or overwrite_marker.exists()
        if os.path.lexists(path) and not overwrite:
            validate_same_run(path, file_type, metadata)
            return
        if overwrite:
            checkpoint_directory.mkdir(exist_ok=True)
            overwrite_marker.touch()
        run_identity = file_type, {name: value for name, value in metadata.items() if name != "inputs"}
        with run_checkpointed_jobs(path, run_identity, jobs, workers, task) as results:
            checkpoint_bytes = (checkpoint_directory / _DATABASE_NAME).stat().st_size
            validate_disk_space(checkpoint_directory, checkpoint_bytes + len(jobs) * _HDF5_BYTES_PER_RESULT)
            with write_atomically(path, overwrite) as temporary_path, h5py.File(temporary_path, "w") as file:
                write_metadata(file, file_type, metadata)
                _limit_metadata_cache(file)
                summaries = file.create_dataset("summaries", (len(jobs),), h5py.string_dtype())
                for index, result in enumerate(results):
                    file.create_group(f"{RESULTS_GROUP}/{index}").update(result.arrays)
                    summaries[index] = result.summary
                finalise(file, summaries.asstr())


def _limit_metadata_cache(file: h5py.File) -> None:
    """Keep HDF5's metadata cache at its minimum size. By default it grows with the number of groups written."""
    config = file.id.get_mdc_config()
    config.set_initial_size, config.initial_size, config.max_size = True, config.min_size, config.min_size
    file.id.set_mdc_config(config)


@contextmanager
def run_checkpointed_jobs(
    path: Path, run_identity: object, jobs: Sequence[Job], workers: Workers, task: str
) -> Iterator[Iterator[JobResult]]:
    """Run the jobs that have no checkpoint next to `path`, and yield an iterator over the results of all `jobs`.

    `run_identity` is hashed into each checkpoint's key. The checkpoints are deleted when the block succeeds or raises
    `NoResultError`.
    """
    checkpoint_directory = get_hidden_path(path, "entries")
    checkpoint_directory.mkdir(exist_ok=True)
    run_digest = compute_digest(__version__, run_identity)
    database_path = checkpoint_directory / _DATABASE_NAME

    def compute_checkpoint_key(job: Job) -> str:
        return compute_digest(run_digest, job.key)

    with (
        translate_disk_full_error(path),
        CheckpointDatabase.open(database_path) as database,
        report_progress(task, len(jobs)) as update_progress,
    ):
        is_pending = np.fromiter((compute_checkpoint_key(job) not in database for job in jobs), bool, len(jobs))
        pending_jobs = ((compute_checkpoint_key(job), job) for job in compress(jobs, is_pending))
        new_results = workers.map(_run_job, pending_jobs, ordered=False)
        for completed_count, (key, result) in enumerate(new_results, int((~is_pending).sum()) + 1):
            database.write_result(key, result.summary, result.arrays)
            update_progress(completed_count)
    try:
        with CheckpointDatabase.open(database_path) as database:
            yield (JobResult(*database.read_result(compute_checkpoint_key(job))) for job in jobs)
    except NoResultError:
        shutil.rmtree(checkpoint_directory)
        raise
    shutil.rmtree(checkpoint_directory)


class NoResultError(InputError):
    """The job results are unusable, and a resumed run would reject them again, so their checkpoints are deleted."""


def _run_job(labelled_job: tuple[str, Job]) -> tuple[str, JobResult]:
    """Return the job's label with its result, since results arrive out of order."""
    label, job = labelled_job
    return label, job.compute_result()


def read_summaries(path: Path, file_type: str) -> list[str]:
    """Read the JSON summary of every job, in job order."""
    with open_hdf5(path, file_type) as file:
        return list(file["summaries"].asstr()[:])


def read_job_result(path: Path, file_type: str, index: int) -> JobResult:
    """Read the summary and arrays of the job at `index`."""
    with open_hdf5(path, file_type) as file:
        return JobResult(file["summaries"].asstr()[index], dict(_iterate_arrays(file[f"{RESULTS_GROUP}/{index}"], "")))


def _iterate_arrays(group: h5py.Group, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (path, array) for every dataset under `group`, recursively."""
    for name, member in group.items():
        if isinstance(member, h5py.Group):
            yield from _iterate_arrays(member, f"{prefix}{name}/")
        else:
            yield prefix + name, np.asarray(member[()])
