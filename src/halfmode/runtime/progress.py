"""Progress reporting and deduplicated warnings. Both go to the `halfmode` logger, unless a display is set."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Protocol

log = logging.getLogger("halfmode")
LOG_INTERVAL_SECONDS = 15.0


class ProgressCallback(Protocol):
    """Receives the cumulative amount of work `completed`, in the units of the task's total, and a status `note`."""

    def __call__(self, completed: float, note: str = "") -> None: ...


ProgressDisplay = Callable[[str, float], AbstractContextManager[ProgressCallback]]


@contextmanager
def _log_progress(task: str, total: float) -> Iterator[ProgressCallback]:
    """The default display, which logs at most one line every `LOG_INTERVAL_SECONDS`."""
    last_log_time = time.monotonic()

    def update_progress(completed: float, note: str = "") -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log.info("%s: %.0f%% %s", task, 100 * completed / total, note)

    yield update_progress


_display: ProgressDisplay = _log_progress


def set_progress_display(display: ProgressDisplay) -> None:
    """Use `display` for all later calls of `report_progress`."""
    global _display
    _display = display


def report_progress(task: str, total: float) -> AbstractContextManager[ProgressCallback]:
    """Use as `with report_progress("Simulating", total) as update_progress: update_progress(completed)`."""
    return _display(task, total)


@lru_cache(64)
def warn_once(message: str) -> None:
    """Log a warning that would otherwise repeat for every table row or worker."""
    log.warning("%s", message)
