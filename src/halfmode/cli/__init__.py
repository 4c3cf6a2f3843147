"""The command-line interface. Each command parses its arguments, makes one API call and prints a summary.

Commands import the scientific modules inside their bodies, so that `--help` starts quickly.
"""

import atexit
import gc
import io
import os
import sys

import typer

from halfmode.cli import galaxy, general, lens, wdm
from halfmode.cli.common import show_progress
from halfmode.runtime import __version__
from halfmode.runtime.errors import InputError

app = typer.Typer(
    help="Learn what dark matter is from images of strong lenses and galaxies.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(general.app)
app.add_typer(lens.app, name="lens")
app.add_typer(galaxy.app, name="galaxy")
app.add_typer(wdm.app)
app.add_typer(general.data_app, name="data")


@app.callback(invoke_without_command=True)
def _handle_global_options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        typer.echo(__version__)
        raise typer.Exit
    show_progress()


def _skip_final_collection() -> None:
    """Exit faster, unless triton is loaded, as torch's optimisers do: it reports its uncollected objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the CLI. An `InputError` or `OSError` is printed as one line, with exit status 2."""
    # Imports allocate many objects and no garbage, so the default collection threshold slows start-up.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # some terminal encodings lack γ and ☉
    # HDF5's file locking fails on file systems without flock, and `lock_output` already protects outputs.
    os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")
    try:
        app()
    except (InputError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
