"""Errors that the user can correct. The CLI prints them as one line and exits with status 2."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """A file, setting or argument is invalid. The message names it and states the remedy."""


class OutputExistsError(InputError, FileExistsError):
    """Writing would replace an existing file, and `overwrite` was not requested for it."""


@contextmanager
def translate_disk_full_error(path: Path) -> Iterator[None]:
    """Re-raise ENOSPC and EDQUOT with `path` as the filename; the original names a temporary file, or none."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno, f"{os.strerror(error.errno)}; free disk space, and run this again", str(path)
        ) from error


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Format the remedy for an unknown `name`: the closest of `choices`, or all of them if none is similar."""
    sorted_choices = sorted(choices)
    matches = get_close_matches(name, sorted_choices, n=1)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(sorted_choices)}"
