"""The commands that are specific to neither lenses nor galaxies: `demo`, `init`, `reproduce` and `data`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from halfmode.cli import common
from halfmode.cli.common import print_result

app = typer.Typer()
data_app = typer.Typer(help="Download public data.", no_args_is_help=True)

OutputDirectoryOption = Annotated[Path, Option("-o", "--output", metavar="DIR")]


@app.command("demo")
def run_demo(
    output: OutputDirectoryOption = Path("halfmode-demo"),
    seed: Annotated[int | None, Option(min=0, metavar="N", help="[default: random]")] = None,
    threads: common.ThreadsOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Simulate lenses with a random subhalo density slope, infer it, and write an HTML report."""
    from halfmode import demo

    result = demo(output, seed=seed, threads=threads, overwrite=overwrite)
    print_result(result, as_json, result.page)


@app.command("init")
def print_preset(preset: Annotated[str, Argument(metavar="PRESET")]) -> None:
    """Print a preset as a commented TOML config, to save and edit."""
    from halfmode import init

    typer.echo(init(preset), nl=False)


@app.command("reproduce")
def reproduce_paper(
    paper: Annotated[str, Argument(metavar="zhang2022|filipp2025")],
    output: OutputDirectoryOption,
    sources: Annotated[Path | None, Option(metavar="PATH", help="zhang2022: real source galaxies.")] = None,
    retrain: Annotated[bool, Option("--retrain", help="zhang2022: retrain the three models.")] = False,
    suite: Annotated[
        str | None, Option(help="filipp2025: a DREAMS directory, or a TNG or CAMELS output. [default: stand-in]")
    ] = None,
    galaxies: Annotated[int | None, Option(metavar="N", help="filipp2025: number of galaxies. [default: all]")] = None,
    recipe: Annotated[str | None, Option(help="'paper' trains with the paper's hyperparameters.")] = None,
    minutes: common.MinutesOption = None,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    device: common.DeviceOption = "auto",
    scheduler: common.SchedulerOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Reproduce a paper's figures, and compare its results with halfmode's in an HTML report."""
    from halfmode import reproduce

    optional_arguments: dict[str, Any] = {
        "sources": sources,
        "retrain": retrain or None,
        "suite": suite,
        "recipe": recipe,
        "minutes": minutes,
        "galaxy_count": galaxies,
        "scheduler": scheduler,
        "overrides": common.parse_overrides(assignments) or None,
    }
    # Each reproduction rejects the other's options, so pass only those that were specified.
    specified_arguments = {name: value for name, value in optional_arguments.items() if value is not None}
    result = reproduce(
        paper, output, seed=seed, threads=threads, device=device, overwrite=overwrite, **specified_arguments
    )
    print_result(result, as_json, result.page)


@data_app.command("fetch")
def fetch_dataset(
    name: Annotated[str, Argument(metavar="cosmos|slacs")],
    output: Annotated[Path | None, Option("-o", "--output", metavar="DIR", help="[default: your cache]")] = None,
    url: Annotated[str | None, Option(help="A mirror of the cosmos archive or the slacs directory.")] = None,
    checksum: Annotated[str | None, Option(metavar="md5:HEX", help="cosmos: the archive's expected checksum.")] = None,
) -> None:
    """Download a data set, and print its directory. Run it again to resume.

    cosmos: 56,062 source galaxies (4 GB), for --sources. slacs: 42 Hubble lenses (14 MB), listed in lenses.csv.
    """
    from halfmode.lensing import fetch

    typer.echo(fetch(name, output, url=url, checksum=checksum))
