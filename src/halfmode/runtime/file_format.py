"""The header of every stored file (file type, format version and run metadata), and content checksums."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from halfmode.runtime import __version__
from halfmode.runtime.errors import InputError, OutputExistsError
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath, write_atomically

FORMAT_VERSION = 1


def compute_checksum(contents: bytes) -> str:
    """Return the hexadecimal SHA-256 of `contents`."""
    return hashlib.sha256(contents).hexdigest()


def compute_array_checksum(arrays: Iterable[np.ndarray]) -> str:
    """Return the SHA-256 of the arrays' shapes and little-endian values, which is independent of their source file."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()


def build_format_header(file_type: str) -> dict[str, Any]:
    """Return the keys that identify a stored file. `file_type` is stored under the key "kind"."""
    return {"kind": file_type, "format_version": FORMAT_VERSION, "halfmode_version": __version__}


def validate_file_type(path: StrPath, header: Mapping[str, Any], file_type: str) -> None:
    """Raise `InputError` unless `header` is that of a `file_type`, in a format version that this release reads."""
    if header.get("kind") != file_type:
        actual_type = f"a {header['kind']}" if "kind" in header else "not a halfmode file"
        raise InputError(f"{path} is {actual_type}; expected a {file_type}")
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {header['format_version']}; upgrade halfmode to read it")


def write_metadata(file: h5py.File, file_type: str, metadata: Mapping[str, Any]) -> None:
    """Store the format header and `metadata`: the config, seed and other inputs of the run, as JSON values."""
    file.attrs.update(build_format_header(file_type), record=json.dumps(metadata, sort_keys=True))


def read_metadata(file: h5py.File) -> dict[str, Any]:
    """Read the metadata that `write_metadata` stored."""
    return json.loads(file.attrs["record"])


@contextmanager
def open_hdf5(path: StrPath, file_type: str) -> Iterator[h5py.File]:
    """Open a halfmode HDF5 file for reading, and validate its type and format version."""
    with translate_read_errors(Path(path), f"a {file_type}"), h5py.File(path, "r") as file:
        validate_file_type(path, file.attrs, file_type)
        yield file


@contextmanager
def create_hdf5(
    path: StrPath, file_type: str, metadata: Mapping[str, Any], overwrite: bool = False
) -> Iterator[h5py.File]:
    """Create a small HDF5 file atomically. Use `row_store.write_rows` for large files."""
    # The file is built in memory, because HDF5 crashes the process if the disk fills during a write.
    with write_atomically(path, overwrite) as temporary_path, io.BytesIO() as buffer:
        with h5py.File(buffer, "w") as file:
            write_metadata(file, file_type, metadata)
            yield file
        temporary_path.write_bytes(buffer.getvalue())


def validate_same_run(path: Path, file_type: str, metadata: Mapping[str, Any]) -> None:
    """Raise `OutputExistsError` unless `path` is a `file_type` written by this version with equal `metadata`."""
    remedy = "choose another name, or replace it with --overwrite"
    try:
        with open_hdf5(path, file_type) as file:
            stored_metadata = {**read_metadata(file), "version": file.attrs["halfmode_version"]}
    except InputError:
        raise OutputExistsError(f"{path} exists; {remedy}") from None
    if differing_keys := find_differing_keys(stored_metadata, {**metadata, "version": __version__}):
        raise OutputExistsError(f"{path} was created with a different {', '.join(differing_keys)}; {remedy}")


def find_differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys at which two nested mappings differ."""
    differing_keys = []
    for key in sorted({*old, *new}):
        old_value, new_value = old.get(key), new.get(key)
        if isinstance(old_value, Mapping) and isinstance(new_value, Mapping):
            differing_keys += [f"{key}.{nested_key}" for nested_key in find_differing_keys(old_value, new_value)]
        elif old_value != new_value:
            differing_keys.append(key)
    return differing_keys
