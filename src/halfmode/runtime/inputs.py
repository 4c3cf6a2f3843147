"""The context manager in which every input file is read."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from zipfile import BadZipFile

from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import validate_input_not_reserved


@contextmanager
def translate_read_errors(path: Path, format_description: str) -> Iterator[None]:
    """Convert the exceptions that a missing, truncated or wrong-format file causes into an `InputError` naming `path`.

    Also abort the run if `path` is one of its reserved outputs.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    validate_input_not_reserved(path)
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        EOFError,
        BadZipFile,
        zlib.error,
        RuntimeError,
    ) as error:
        raise InputError(f"{path}: cannot be read as {format_description} ({error})") from error


@contextmanager
def open_text(path: Path, format_description: str) -> Iterator[IO[str]]:
    """Open a UTF-8 text file inside `translate_read_errors`. A name that ends in `.gz` is decompressed."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        translate_read_errors(path, f"{format_description} in UTF-8"),
        opener(path, "rt", encoding="utf-8-sig") as file,
    ):
        yield file
