"""The `halfmode lens fit` and `halfmode lens scan` commands."""

import os
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from halfmode.cli import common
from halfmode.cli.common import print_result, reserve_report, write_optional_report
from halfmode.runtime.errors import InputError

app = typer.Typer()


def _validate_directories(directories: list[Path | None], files: list[Path | None]) -> None:
    """Reject an output directory that is, or is inside, one of the output `files`."""
    for directory, file in product(filter(None, directories), filter(None, files)):
        if Path(os.path.realpath(directory)).is_relative_to(os.path.realpath(file)):
            raise InputError(f"{file} is specified as both a file and a directory; use a different path for each")


def _add_modelling_command(name: str, help_text: str, output_metavar: str) -> None:
    """Register `fit` or `scan`, which share all options except those of the subhalo follow-up."""
    is_fit = name == "fit"

    @app.command(name, help=help_text)
    def run_modelling(
        inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Tables, images, datasets or stored fits.")],
        output: Annotated[Path | None, Option("-o", "--output", metavar=output_metavar)] = None,
        fits_directory: Annotated[
            Path | None, Option("--fits", metavar="DIR", help="Also write a FITS file for each lens.")
        ] = None,
        coolest_directory: Annotated[
            Path | None, Option("--coolest", metavar="DIR", help="Also write a COOLEST template for each lens.")
        ] = None,
        table_path: Annotated[
            Path | None, Option("--table", metavar="TABLE.ecsv", help="Also write a table: .ecsv, .fits or .csv.")
        ] = None,
        fit_config: Annotated[
            Path | None, Option(metavar="FIT.toml", help="Priors, a mask radius, image positions and satellites.")
        ] = None,
        fixed_assignments: Annotated[
            list[str] | None,
            Option("--fix", metavar="KEY=VALUE", help="Fix a parameter, as in lens.gamma=2. May be repeated."),
        ] = None,
        position: Annotated[
            tuple[float, float] | None,
            Option(metavar="X Y", hidden=is_fit, help="Fit one halo here, in arcsec from the lens's centre."),
        ] = None,
        profile: Annotated[
            str | None,
            Option(metavar="power_law|nfw", hidden=is_fit, help="The halo's profile; by default a power law."),
        ] = None,
        free_redshift: Annotated[
            bool, Option("--free-redshift", hidden=is_fit, help="Also fit the redshift of an NFW halo.")
        ] = False,
        assignments: common.SetOption = None,
        threads: common.ThreadsOption = None,
        device: Annotated[
            str, Option(help="cuda factorises the largest matrices on a GPU; auto and cpu do not.")
        ] = "auto",
        scheduler: common.SchedulerOption = None,
        report: Annotated[
            Path | None,
            Option(metavar="PAGE.html", help="Also write an HTML report; of many lenses, with PAGE_lenses/."),
        ] = None,
        as_json: common.JsonOption = False,
        overwrite: common.OverwriteOption = False,
    ) -> None:
        from halfmode.lensing import FitExports, fit, scan
        from halfmode.runtime.output_reservations import reserve_output_files

        follow_up_options = {"position": position, "profile": profile, "free_redshift": free_redshift or None}
        scan_options: dict[str, Any] = {key: value for key, value in follow_up_options.items() if value is not None}
        if is_fit and scan_options:
            raise InputError(f"--{next(iter(scan_options)).replace('_', '-')} is an option of `lens scan`")
        page_directory = None
        if report is not None:
            from halfmode.report.fit_pages import get_page_directory, validate_page_directory

            page_directory = get_page_directory(report)
            validate_page_directory(page_directory, overwrite)
        _validate_directories([fits_directory, coolest_directory, page_directory], [output, report, table_path])
        with reserve_report(report, overwrite), reserve_output_files(filter(None, [table_path]), overwrite):
            model_lenses = fit if is_fit else scan
            result = model_lenses(
                inputs,
                output,
                overrides=common.parse_overrides(assignments),
                fit_config=fit_config,
                fix=common.parse_overrides(fixed_assignments),
                threads=threads,
                device=device,
                scheduler=scheduler,
                exports=FitExports(fits_directory, coolest_directory, table_path),
                overwrite=overwrite,
                **scan_options,
            )
            write_optional_report(result, report, overwrite)
            print_result(result, as_json, output, fits_directory, coolest_directory, table_path, report)
        if result.internal_error_count:
            raise typer.Exit(1)


_add_modelling_command("fit", "Fit each lens's mass, light and source. Run it again to resume.", "FITS.h5")
_add_modelling_command("scan", "Fit each lens and search it for subhalos. Run it again to resume.", "SCAN.h5")
