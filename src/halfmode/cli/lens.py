"""The `halfmode lens` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from halfmode.cli import common, lens_modelling
from halfmode.cli.common import print_result, reserve_report, write_optional_report

app = typer.Typer(help="Simulate strong lenses, and measure their subhalos.", no_args_is_help=True)

ConfigArgument = Annotated[str, Argument(metavar="CONFIG", help="A preset's name, or a TOML file.")]
ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A shipped model's name, or a model directory.")]
SourcesOption = Annotated[
    Path | None,
    Option(metavar="PATH", help="Real galaxies: a COSMOS directory, or FITS stamps. [default: procedural]"),
]


@app.command("simulate")
def simulate_lenses(
    config: ConfigArgument,
    image_count: Annotated[int, Option("-n", metavar="N", help="Number of images.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DATA.h5")],
    sources: SourcesOption = None,
    fix: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Fix a scalar parameter to a value.")] = None,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    device: common.DeviceOption = "auto",
    scheduler: common.SchedulerOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Write simulated lens images to an HDF5 file. Run it again to resume."""
    from halfmode.lensing import simulate

    dataset = simulate(
        config,
        image_count,
        output,
        sources=sources,
        fix=common.parse_overrides(fix),
        overrides=common.parse_overrides(assignments),
        seed=seed,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    print_result(dataset, as_json)


@app.command("train")
def train_model(
    data: Annotated[str, Argument(metavar="CONFIG|DATA.h5", help="A config to simulate on the fly, or a dataset.")],
    output: Annotated[Path, Option("-o", "--output", metavar="MODEL")],
    sources: SourcesOption = None,
    minutes: common.MinutesOption = None,
    views: common.TrainingViewsOption = None,
    initial_model: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Continue from the weights of a trained model.")
    ] = None,
    log_directory: Annotated[
        Path | None, Option("--tensorboard", metavar="DIR", help="Write TensorBoard logs to this directory.")
    ] = None,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    device: common.DeviceOption = "auto",
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Train a likelihood-ratio estimator, for 10 minutes by default. Run it again to resume."""
    from halfmode.lensing import train

    with reserve_report(report, overwrite):
        model = train(
            data,
            output,
            sources=sources,
            minutes=minutes,
            views=views,
            overrides=common.parse_overrides(assignments),
            seed=seed,
            threads=threads,
            device=device,
            overwrite=overwrite,
            initial_model=initial_model,
            log_directory=log_directory,
        )
        if not model.card:  # under torchrun, only the first process finishes the model
            return
        if report is not None:
            from halfmode.report.html import Section, write_page

            write_page(report, "Training of a lens model", str(model), [Section("Loss", [model.plot()])], overwrite)
        print_result(model, as_json, output, report)


@app.command("check")
def check_model(
    model: ModelArgument,
    sources: SourcesOption = None,
    lens_count: Annotated[int, Option("-n", metavar="N", help="Lenses per true parameter value.")] = 1000,
    size: Annotated[
        list[int] | None, Option(metavar="N", help="Lenses per combined set. [default: 1, 10, 50, 200]")
    ] = None,
    wrong_assumptions: Annotated[bool, Option(help="Also run the misspecification tests.")] = True,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    device: common.DeviceOption = "auto",
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Measure a model's information, bias, error and coverage on simulated lenses with known parameters."""
    from halfmode.lensing import check

    with reserve_report(report, overwrite):
        result = check(
            model,
            sources=sources,
            n=lens_count,
            sizes=size,
            overrides=common.parse_overrides(assignments),
            wrong_assumptions=wrong_assumptions,
            seed=seed,
            threads=threads,
            device=device,
        )
        write_optional_report(result, report, overwrite)
        print_result(result, as_json, report)


@app.command("infer")
def infer_parameters(
    model: Annotated[str, Argument(metavar="MODEL", help="A trained model, or a config such as mass-function.")],
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Datasets, FITS or npy files, or tables.")],
    output: Annotated[Path | None, Option("-o", "--output", metavar="RESULT.h5")] = None,
    assignments: common.SetOption = None,
    threads: common.ThreadsOption = None,
    device: common.DeviceOption = "auto",
    scheduler: common.SchedulerOption = None,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Compute each lens's likelihood, and combine them. --set supplies metadata that files lack, such as z_lens."""
    from halfmode.lensing import infer

    with reserve_report(report, overwrite):
        result = infer(
            model,
            inputs,
            output,
            overrides=common.parse_overrides(assignments),
            threads=threads,
            device=device,
            scheduler=scheduler,
            overwrite=overwrite,
            compare=report is not None,
        )
        write_optional_report(result, report, overwrite)
        print_result(result, as_json, output, report)


app.add_typer(lens_modelling.app)


@app.command("rmo")
def compute_observability(
    config: ConfigArgument,
    image: Annotated[int, Option(min=0, metavar="N", help="Index of the simulated image.")] = 0,
    subhalo: Annotated[int | None, Option(min=0, metavar="N", help="Subhalo index, by descending mass.")] = None,
    sources: SourcesOption = None,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Find each subhalo's region of maximum observability, and its effective slope there."""
    from halfmode.lensing import rmo

    with reserve_report(report, overwrite):
        result = rmo(
            config,
            image=image,
            subhalo=subhalo,
            sources=sources,
            overrides=common.parse_overrides(assignments),
            seed=seed,
        )
        write_optional_report(result, report, overwrite)
        print_result(result, as_json, report)


@app.command("tailor")
def derive_config(
    table: Annotated[Path, Argument(metavar="LENSES.csv")],
    output: Annotated[Path, Option("-o", "--output", metavar="CONFIG.toml")],
    measure: Annotated[str, Option(help="slope or mass-function.")] = "slope",
    assignments: common.SetOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Write a config whose priors, PSF, depth and masks cover a table of observed lenses."""
    from halfmode.lensing import tailor

    config = tailor(table, output, measure=measure, overrides=common.parse_overrides(assignments), overwrite=overwrite)
    print_result(config, as_json, output)
