"""Output validation, locks and atomic writes. An existing file is replaced only with `overwrite`."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from halfmode.runtime.errors import InputError, OutputExistsError, translate_disk_full_error

StrPath = str | os.PathLike[str]
HDF5_HEADER_BYTES = 10**6
# The errors of NFS, Lustre and Cray DVS mounts without flock support. 524 is Linux's internal ENOTSUPP.
_FLOCK_UNSUPPORTED_ERRNOS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524


def validate_writable(path: StrPath) -> None:
    """Raise `InputError` if the file or directory `path` cannot be written. Creates no directories."""
    target = Path(path).absolute()
    directory = target if os.path.isdir(target) else next(filter(os.path.lexists, target.parents))  # noqa: PTH112 (never raises)
    try:
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written in {directory} ({error.strerror}); choose another path") from None


def validate_regular_file_path(path: StrPath) -> None:
    """Raise `InputError` if `path` is a directory, device or pipe, which the final rename would replace."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a directory; specify a file")
    if Path(path).exists() and not Path(path).is_file():
        raise InputError(f"{path} is not a regular file; specify a regular file")


def validate_output_path(path: StrPath, overwrite: bool) -> None:
    """Raise `InputError` if `path` is unwritable, or exists without `overwrite`. Call it before long computations."""
    validate_writable(path)
    validate_regular_file_path(path)
    if os.path.lexists(path) and not overwrite:
        raise OutputExistsError(f"{path} exists; choose another name, or replace it with --overwrite")


def validate_disk_space(directory: Path, byte_count: int) -> None:
    """Raise `InputError` if `directory` lacks space for `byte_count` bytes of HDF5, which crashes on a full disk."""
    required_bytes, free_bytes = byte_count + HDF5_HEADER_BYTES, shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{directory} has {free_bytes // 10**6:,} MB free; the output needs {required_bytes // 10**6:,} MB"
        )


def append_suffix(path: Path, suffix: str) -> Path:
    """Append `suffix` to the file name, as an absolute path: `data.h5` and `.partial` give `data.h5.partial`."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links)
    return path.with_name(path.name + suffix)


def get_hidden_path(path: Path, purpose: str) -> Path:
    """Return a hidden path next to `path` that cannot collide with a user's file: `.data.h5.halfmode-lock`."""
    suffixed_path = append_suffix(path, f".halfmode-{purpose}")
    return suffixed_path.with_name(f".{suffixed_path.name}")


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Lock `path` against concurrent runs. Where flock is supported, the lock is released if the process is killed."""
    validate_writable(get_hidden_path(path, "lock"))
    get_hidden_path(path, "lock").parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = _lock_path(path)
    except Timeout as timeout:
        raise InputError(
            f"another run is writing {path}; wait for it, or choose another name. "
            f"If no run is active, delete {timeout.lock_file}"
        ) from None
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _lock_path(path: Path) -> BaseFileLock:
    """Acquire the lock without blocking, falling back to a soft lock file where flock is unsupported."""
    lock: BaseFileLock = FileLock(get_hidden_path(path, "lock"))
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
        get_hidden_path(path, "lock").unlink(missing_ok=True)
        lock = SoftFileLock(get_hidden_path(path, "soft-lock"))
        lock.acquire(blocking=False)
    return lock


@contextmanager
def write_atomically(path: StrPath, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and rename it to `path` if the block succeeds."""
    path = Path(path)
    validate_output_path(path, overwrite)
    with translate_disk_full_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(
            prefix=f".{path.name}.", dir=path.parent, ignore_cleanup_errors=True
        ) as temporary_directory:
            temporary_path = Path(temporary_directory) / path.name
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            validate_output_path(path, overwrite)
            temporary_path.replace(path)


def write_text(path: StrPath, text: str, overwrite: bool = False) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path, overwrite) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
