"""Options and output shared by all commands. Summaries go to standard output, and progress to standard error."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, Any, Protocol

import typer
from typer import Option

from halfmode.runtime.progress import ProgressCallback, log, set_progress_display
from halfmode.runtime.results import Printable

SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one setting. May be repeated.")
]
SeedOption = Annotated[
    int, Option(min=0, max=2**63 - 1, metavar="N", help="Random seed. Equal seeds give identical output.")
]
ThreadsOption = Annotated[int | None, Option(min=1, metavar="N", help="Threads to use. [default: all cores]")]
DeviceOption = Annotated[str, Option(help="cpu, cuda, or auto for a GPU that passes a self-test.")]
SchedulerOption = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")]
ReportOption = Annotated[Path | None, Option(metavar="PAGE.html", help="Also write a self-contained HTML report.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of the summary.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
MinutesOption = Annotated[float | None, Option(help="Training time budget, in minutes.")]
TrainingViewsOption = Annotated[int | None, Option(help="Training budget in samples (images, counting repeats).")]


class CommandResult(Protocol):
    """An API result: `str()` gives its summary, and `to_dict()` its JSON form."""

    def to_dict(self) -> dict[str, Any]: ...


def print_result(result: CommandResult, as_json: bool, *output_paths: Path | None) -> None:
    """Print `result` as JSON, or else its summary followed by the `output_paths` that are not None."""
    if as_json:
        typer.echo(json.dumps(result.to_dict(), indent=2, allow_nan=False))
        return
    typer.echo(str(result))
    for path in filter(None, output_paths):
        typer.echo(f"Wrote {path}")


def reserve_report(path: Path | None, overwrite: bool) -> AbstractContextManager[None]:
    """Reserve the `--report` path, if any, so that an existing or conflicting file is rejected before the work."""
    from halfmode.runtime.output_reservations import reserve_output_files

    return reserve_output_files([] if path is None else [path], overwrite)


def write_optional_report(result: Printable, path: Path | None, overwrite: bool) -> None:
    """Write the HTML report of `result`, if `--report` was specified."""
    if path is not None:
        from halfmode import write_report

        write_report(result, path, overwrite)


def show_progress() -> None:
    """Enable progress output: bars in a terminal or a notebook, and log lines otherwise."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        set_progress_display(_show_progress_bar)


@contextmanager
def _show_progress_bar(task: str, total: float) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = *Progress.get_default_columns(), TextColumn("{task.fields[note]}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task(task, total=total, note="")

        def update_progress(completed: float, note: str = "") -> None:
            progress.update(task_id, completed=completed, note=note)

        yield update_progress


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the `KEY=VALUE` strings of a repeatable option such as `--set`."""
    from halfmode.runtime.settings import parse_assignments

    return parse_assignments(assignments or [])
