"""Reservation of a run's output paths, so that no output is also an input, or is written twice.

The reservations are stored in a context variable, because many input paths become known only inside the readers: PSFs
named in a config or a table, the other chunks of a snapshot, a model's weights. Every reader checks its path through
`inputs.translate_read_errors`, so a new reader is protected without an extra parameter.
"""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath, validate_output_path, validate_writable


@dataclass(frozen=True)
class OutputReservation:
    """An output path, with symbolic links resolved.

    `replaced_file_id` identifies the existing file that the run will overwrite, if any. Only that file is protected
    from reading: the run may read back its replacement.
    """

    path: Path
    replaced_file_id: tuple[int, int] | None


class _OutputConflict(BaseException):
    """An input is also an output. The outermost `reserve_output` converts this to an `InputError`.

    It derives from `BaseException` so that handlers which skip an invalid input and continue cannot catch it; the run
    would otherwise go on to overwrite that input.
    """


class _WorkerOutputConflict(Exception):
    """An `_OutputConflict` that is leaving a worker: Dask propagates only subclasses of `Exception`."""


_active_reservations: ContextVar[tuple[OutputReservation, ...]] = ContextVar("output_reservations", default=())


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return (inode, modification time), or None for a non-file. The device ID differs between a cluster's nodes."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.is_file() else None


@contextmanager
def _set_reservations(reservations: tuple[OutputReservation, ...]) -> Iterator[None]:
    token = _active_reservations.set(reservations)
    try:
        yield
    finally:
        _active_reservations.reset(token)


@contextmanager
def reserve_output(output: StrPath, overwrite: bool) -> Iterator[None]:
    """Reserve the file or directory `output`: within the block, it cannot be reserved again or read as an input."""
    validate_writable(output)
    path, outer_reservations = Path(os.path.realpath(output)), _active_reservations.get()
    for reservation in outer_reservations:
        if reservation.path == path:
            raise InputError(f"{output} is specified for two outputs; use a different path for each")
        if reservation.path.is_relative_to(path) and reservation.path.suffix != ".html":
            raise InputError(
                f"{reservation.path} is inside the output directory {output}; use a report name ending in .html"
            )
    try:
        with _set_reservations(
            (*outer_reservations, OutputReservation(path, _get_file_id(path) if overwrite else None))
        ):
            yield
    except (_OutputConflict, _WorkerOutputConflict) as conflict:
        if outer_reservations:
            raise
        raise InputError(
            f"{conflict} is both read and written by this run; choose another name for the output"
        ) from None


@contextmanager
def reserve_output_files(paths: Iterable[Path], overwrite: bool) -> Iterator[None]:
    """Reserve files that are written at the end of a run, after validating that each can be written."""
    with ExitStack() as reservations:
        for path in paths:
            validate_output_path(path, overwrite)
            reservations.enter_context(reserve_output(path, overwrite))
        yield


def with_reserved_output[**Arguments, Result](command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a command that has `output` and `overwrite` parameters, to reserve `output` during each call."""

    @functools.wraps(command)
    def call_command(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        bound_arguments = inspect.signature(command).bind(*arguments, **options).arguments
        output = bound_arguments.pop("output", None)
        with ExitStack() as reservations:
            if output is not None:
                reservations.enter_context(reserve_output(output, bound_arguments.get("overwrite", False)))
            for path in _iterate_path_arguments(bound_arguments.values()):
                validate_input_not_reserved(path)
            return command(*arguments, **options)

    return call_command


def with_reserved_files[**Arguments, Result](
    *file_names: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a command, to reserve `file_names` inside its `output` directory during each call."""

    def decorate(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(command)
        def call_command(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            bound_arguments = inspect.signature(command).bind(*arguments, **options)
            bound_arguments.apply_defaults()
            output_directory = Path(bound_arguments.arguments["output"])
            with reserve_output_files(
                [output_directory / name for name in file_names], bound_arguments.arguments["overwrite"]
            ):
                return command(*arguments, **options)

        return call_command

    return decorate


def _iterate_path_arguments(arguments: Iterable[object]) -> Iterator[Path]:
    """Yield the paths in `arguments`, for an early check: a long list of inputs is otherwise checked only as read."""
    for argument in arguments:
        if isinstance(argument, os.PathLike):
            yield Path(argument)
        elif isinstance(argument, list | tuple):
            yield from (Path(item) for item in argument if isinstance(item, str | os.PathLike))


def validate_input_not_reserved(path: Path) -> None:
    """Abort the run if it would overwrite the input `path`, under any link. `file.fits[1]` refers to `file.fits`."""
    for reservation in _active_reservations.get():
        if reservation.replaced_file_id is None:
            continue
        for file in (path, Path(re.sub(r"\[[^\[\]]*\]$", "", str(path)))):
            if (
                _get_file_id(file) == reservation.replaced_file_id
                and reservation.path.exists()
                and file.samefile(reservation.path)
            ):
                raise _OutputConflict(str(file))


def with_current_reservations[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Bind the active reservations to `function`, so that they apply in any thread or process that calls it."""
    return functools.partial(_call_with_reservations, _active_reservations.get(), function)


def _call_with_reservations[Result](
    reservations: tuple[OutputReservation, ...], function: Callable[..., Result], *arguments: object
) -> Result:
    try:
        with _set_reservations(reservations):
            return function(*arguments)
    except _OutputConflict as conflict:
        raise _WorkerOutputConflict(*conflict.args) from None
