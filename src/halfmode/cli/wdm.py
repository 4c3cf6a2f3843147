"""The warm-dark-matter commands: `halfmode limit`, `forecast` and `closed-loop`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from halfmode.cli import common
from halfmode.cli.common import print_result, reserve_report, write_optional_report

app = typer.Typer()

LensModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="A config like 'mass-function', or a model trained on one.")
]
InstrumentOption = Annotated[str | None, Option(metavar="NAME", help="A built-in instrument, such as euclid-vis.")]
ExposureOption = Annotated[float | None, Option(metavar="SECONDS", help="[default: the config's, or the instrument's]")]
SourcesOption = Annotated[Path | None, Option(metavar="PATH", help="Real source galaxies. [default: synthetic]")]
FittedCountOption = Annotated[
    int, Option(metavar="N", help="Lenses to simulate and fit; each is reused in many mocks.")
]
HostModelOption = Annotated[str, Option(metavar="MODEL", help="A galaxy model of mock hosts at the lenses' redshift.")]


@app.command("limit")
def compute_mass_limit(
    lenses: Annotated[Path, Argument(metavar="RESULT.h5", help="From `lens infer mass-function`.")],
    hosts: Annotated[
        Path | None, Option(metavar="FILE", help="The lenses' fits, or a table of name, host_mass and image.")
    ] = None,
    galaxy_model: Annotated[str | None, Option(metavar="MODEL", help="A galaxy model, such as tng100.")] = None,
    assignments: common.SetOption = None,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Combine lenses, and any images of their galaxies, into a limit on the particle mass."""
    from halfmode import limit

    with reserve_report(report, overwrite):
        result = limit(lenses, hosts=hosts, galaxy_model=galaxy_model, overrides=common.parse_overrides(assignments))
        write_optional_report(result, report, overwrite)
        print_result(result, as_json, report)


@app.command("forecast")
def compute_forecast(
    model: LensModelArgument,
    galaxy_model: HostModelOption = "stand-in-lens",
    pool: Annotated[int, Option(metavar="N", help="Mock lens count; a survey uses at most a quarter.")] = 2000,
    wdm_kev: Annotated[float, Option(help="The true particle mass.")] = math.inf,
    size: Annotated[list[int] | None, Option(metavar="N", help="Lenses in a survey. May be repeated.")] = None,
    target_kev: Annotated[float | None, Option(help="Report the number of lenses needed for this limit.")] = None,
    fix: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A true value, if the config infers no particle mass.")
    ] = None,
    instrument: InstrumentOption = None,
    exposure: ExposureOption = None,
    sources: SourcesOption = None,
    fitted: FittedCountOption = 24,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Forecast the mass limit against the number of lenses, or the uncertainties of other inferred parameters."""
    from halfmode import forecast

    with reserve_report(report, overwrite):
        result = forecast(
            model,
            galaxy_model=galaxy_model,
            pool=pool,
            sizes=size,
            target_kev=target_kev,
            fix=common.parse_overrides(fix),
            particle_kev=wdm_kev,
            instrument=instrument,
            exposure=exposure,
            sources=sources,
            fitted=fitted,
            overrides=common.parse_overrides(assignments),
            seed=seed,
            threads=threads,
        )
        write_optional_report(result, report, overwrite)
        print_result(result, as_json, report)


@app.command("closed-loop")
def run_coverage_test(
    model: LensModelArgument,
    output: Annotated[Path, Option("-o", "--output", metavar="LOOP.h5")],
    galaxy_model: HostModelOption = "stand-in-lens",
    surveys: int = 200,
    lenses: int = 100,
    wdm_kev: Annotated[float | None, Option(help="The true particle mass. [default: drawn from the prior]")] = None,
    instrument: InstrumentOption = None,
    exposure: ExposureOption = None,
    sources: SourcesOption = None,
    fitted: FittedCountOption = 24,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Test the limit's coverage on mock surveys of known particle mass. Run it again to resume."""
    from halfmode import closed_loop

    result = closed_loop(
        model,
        output,
        galaxy_model=galaxy_model,
        surveys=surveys,
        lenses=lenses,
        particle_kev=wdm_kev,
        instrument=instrument,
        exposure=exposure,
        sources=sources,
        fitted=fitted,
        overrides=common.parse_overrides(assignments),
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    print_result(result, as_json, output)
