"""Resumable streaming of fixed-size rows to one HDF5 file, in constant memory.

The whole file is allocated under a `.partial` name before any row is computed. Rows are then written directly at their
byte offsets, so HDF5's metadata is never modified and killing the process cannot corrupt it. A row counter in the file,
advanced only after the rows are synced to disk, is the resume point.
"""

import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from halfmode.runtime.errors import InputError, OutputExistsError, translate_disk_full_error
from halfmode.runtime.file_format import open_hdf5, read_metadata, validate_same_run, write_metadata
from halfmode.runtime.outputs import (
    StrPath,
    append_suffix,
    lock_output,
    validate_disk_space,
    validate_output_path,
    validate_regular_file_path,
    write_atomically,
)
from halfmode.runtime.progress import report_progress
from halfmode.runtime.workers import Workers

ROW_COUNTER_DATASET = "rows_written"
COMMIT_INTERVAL_SECONDS = 2.0


@dataclass(frozen=True)
class ColumnSpecification:
    """The dtype and shape of one row of an HDF5 dataset."""

    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * prod(self.shape)


def write_rows(
    path: StrPath,
    file_type: str,
    metadata: Mapping[str, Any],
    columns: Mapping[str, ColumnSpecification],
    compute_rows: Callable[[range], Mapping[str, np.ndarray]],
    *,
    row_count: int,
    rows_per_shard: int,
    workers: Workers,
    task: str,
    overwrite: bool = False,
) -> None:
    """Fill the datasets in `columns` with `compute_rows(row_indices)`, one shard at a time.

    `metadata` must contain everything that determines the rows: a partial file is resumed only if its metadata is
    equal, and a complete file with equal metadata is not rewritten.
    """
    path, partial_path = Path(path), append_suffix(Path(path), ".partial")
    metadata = json.loads(json.dumps({**metadata, "rows": row_count}))
    validate_regular_file_path(path)
    with lock_output(path):
        if os.path.lexists(partial_path):
            _validate_partial_file(partial_path, file_type, overwrite)
        if partial_path.exists() and not overwrite:
            validate_same_run(partial_path, file_type, metadata)
            _validate_replacement_was_requested(path, partial_path)
        elif os.path.lexists(path) and not overwrite:
            validate_same_run(path, file_type, metadata)
            return
        else:
            _create_partial_file(partial_path, file_type, metadata, columns, row_count)
        may_replace = overwrite or path.exists()
        with open_hdf5(partial_path, file_type) as file:
            offsets = {name: file[name].id.get_offset() for name in [*columns, ROW_COUNTER_DATASET]}
            first_row = int(file[ROW_COUNTER_DATASET][0])
        shards = [
            range(start, min(start + rows_per_shard, row_count))
            for start in range(first_row, row_count, rows_per_shard)
        ]
        with (
            translate_disk_full_error(path),
            partial_path.open("rb+") as binary_file,
            report_progress(task, row_count) as update_progress,
        ):
            last_commit_time = time.monotonic()
            for shard, values in zip(shards, workers.map(compute_rows, shards), strict=True):
                for name, column in columns.items():
                    binary_file.seek(offsets[name] + shard.start * column.row_bytes)
                    block = np.ascontiguousarray(values[name], column.dtype)
                    binary_file.write(block.reshape(len(shard), *column.shape).view(np.uint8).data)
                if shard.stop == row_count or time.monotonic() - last_commit_time > COMMIT_INTERVAL_SECONDS:
                    _write_row_counter(binary_file, offsets[ROW_COUNTER_DATASET], shard.stop)
                    last_commit_time = time.monotonic()
                update_progress(shard.stop)
        validate_output_path(path, may_replace)
        partial_path.replace(path)


def _validate_partial_file(partial_path: Path, file_type: str, overwrite: bool) -> None:
    """Raise `OutputExistsError` if `partial_path` is a user's file: `overwrite` applies only to the output itself."""
    try:
        with open_hdf5(partial_path, file_type) as file:
            is_unfinished = file[ROW_COUNTER_DATASET][0] < read_metadata(file)["rows"]
        is_checkpoint = is_unfinished or not overwrite
    except InputError:
        is_checkpoint = False
    if not is_checkpoint:
        raise OutputExistsError(f"{partial_path} exists and is not an unfinished {file_type}; move or delete it")


def _validate_replacement_was_requested(path: Path, partial_path: Path) -> None:
    """Raise `OutputExistsError` if `path` appeared after the run that wrote `partial_path` was interrupted.

    If `path` is older than `partial_path`, that run was started with `overwrite`, and resuming may replace it.
    """
    if path.exists() and path.stat().st_ctime_ns > partial_path.stat().st_mtime_ns:
        raise OutputExistsError(f"{path} is newer than the unfinished {partial_path}; move or delete one of them")


def _write_row_counter(binary_file: BinaryIO, offset: int, rows_written: int) -> None:
    """Sync the rows to disk, and then store `rows_written` at the counter's byte `offset`."""
    binary_file.flush()
    os.fsync(binary_file.fileno())
    binary_file.seek(offset)
    binary_file.write(np.int64(rows_written).tobytes())
    binary_file.flush()


def _create_partial_file(
    partial_path: Path,
    file_type: str,
    metadata: Mapping[str, Any],
    columns: Mapping[str, ColumnSpecification],
    row_count: int,
) -> None:
    """Create the file with contiguous, preallocated and unfilled datasets, and a row counter of zero."""
    validate_disk_space(partial_path.parent, row_count * sum(column.row_bytes for column in columns.values()))
    with write_atomically(partial_path, overwrite=True) as temporary_path, h5py.File(temporary_path, "w") as file:
        write_metadata(file, file_type, metadata)
        for name, column in columns.items():
            creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            creation_properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            file.create_dataset(
                name, (row_count, *column.shape), column.dtype, dcpl=creation_properties, fill_time="never"
            )
        file[ROW_COUNTER_DATASET] = np.zeros(1, np.int64)
