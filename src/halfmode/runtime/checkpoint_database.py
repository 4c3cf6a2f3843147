"""Checkpoints of job results in one SQLite file, since a file for each would cost a disk sync and an inode each."""

import errno
import io
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np

from halfmode.runtime.errors import InputError

# Results that arrive within this long of the last commit wait for the next one, and are lost if the process is killed.
COMMIT_INTERVAL_SECONDS = 0.5


class CheckpointDatabase:
    """A persistent map from a key to a summary and named arrays."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._last_commit_time = connection, -np.inf
        connection.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, header TEXT, arrays BLOB)")

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        """Open or create `path`, and commit on exit, also after an exception.

        The caller must hold the output's lock: SQLite's own locking is disabled, as some cluster file systems lack it.
        """
        # SQLite reads a network share's name in a URI as an authority, so the whole path is quoted.
        uri = f"file:{quote(os.fsencode(path.absolute()), safe='')}?nolock=1"
        try:
            with closing(sqlite3.connect(uri, uri=True)) as connection:
                try:
                    yield cls(connection)
                finally:
                    connection.commit()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            if isinstance(error, sqlite3.OperationalError):
                raise OSError(f"{path}: {error}; check the disk and its quota, and run this again") from error
            raise InputError(f"the checkpoint file {path} is corrupt ({error}); delete it to start again") from error

    def __contains__(self, key: str) -> bool:
        return self._connection.execute("SELECT 1 FROM results WHERE key = ?", (key,)).fetchone() is not None

    def write_result(self, key: str, summary: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Store a result under `key`, and commit if `COMMIT_INTERVAL_SECONDS` has elapsed."""
        buffer = io.BytesIO()
        for array in arrays.values():
            np.save(buffer, array, allow_pickle=False)
        row = key, json.dumps([summary, *arrays]), buffer.getvalue()
        self._connection.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", row)
        if time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS:
            self._connection.commit()
            self._last_commit_time = time.monotonic()

    def read_result(self, key: str) -> tuple[str, dict[str, np.ndarray]]:
        """Read the summary and arrays stored under `key`."""
        header, blob = self._connection.execute("SELECT header, arrays FROM results WHERE key = ?", (key,)).fetchone()
        (summary, *names), buffer = json.loads(header), io.BytesIO(blob)
        return summary, {name: np.load(buffer) for name in names}
