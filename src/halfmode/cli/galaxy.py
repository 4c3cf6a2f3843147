"""The `halfmode galaxy` commands."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from halfmode import galaxies
from halfmode.cli import common
from halfmode.cli.common import print_result, reserve_report, write_optional_report
from halfmode.runtime.errors import InputError

app = Typer(help="Predict a galaxy's subhalo mass function from its image.", no_args_is_help=True)

ModelArgument = Annotated[str, Argument(help="A model directory, or a shipped model: tng100 or stand-in.")]
DatasetArgument = Annotated[Path, Argument(help="A dataset from `galaxy build`.")]
OutputOption = Annotated[Path, Option("-o", "--output", help="The output path.")]
SamplesOutputOption = Annotated[
    Path | None, Option("-o", "--output", metavar="FILE.h5", help="Also store the samples.")
]
ProjectionCountOption = Annotated[int, Option(help="Number of projections per galaxy.")]
RedshiftOption = Annotated[float | None, Option(help="The galaxy's redshift.")]
DistanceOption = Annotated[float | None, Option(help="Luminosity distance in Mpc, overriding the redshift's.")]
BandOption = Annotated[str | None, Option(help="The image's filter, such as F105W.")]
ZeroPointOption = Annotated[float | None, Option(help="The AB magnitude of a pixel value of 1.")]
PixelScaleOption = Annotated[float | None, Option(help="Arcsec per pixel.")]
PsfOption = Annotated[Path | None, Option(help="An image of the PSF.")]
PsfFwhmOption = Annotated[float | None, Option(help="The PSF's FWHM in arcsec, instead of an image.")]
MaskOption = Annotated[Path | None, Option(help="An image that is 1 on arcs and neighbours.")]
CentreOption = Annotated[
    tuple[float, float] | None, Option(metavar="COLUMN ROW", help="The galaxy's centre, in zero-based pixels.")
]


def _get_image_options(context: Context) -> dict[str, Any]:
    """Return the options that were specified on the command line and are fields of `GalaxyEntry`."""
    from halfmode.galaxies.images.observed import GalaxyEntry

    field_names = {field.name for field in fields(GalaxyEntry)}
    return {name: value for name, value in context.params.items() if name in field_names and value not in (None, ())}


def _parse_particle_masses(texts: list[str]) -> list[float]:
    """Parse the values of `--wdm-kev`. A range `LOW:HIGH` gives four masses, evenly spaced in 1/keV."""
    masses = []
    for text in texts:
        try:
            endpoints = [float(endpoint) for endpoint in text.split(":", 1)]
            first_inverse, last_inverse = 1 / endpoints[0], 1 / endpoints[-1]
        except ValueError, ZeroDivisionError:
            raise InputError(f"--wdm-kev is '{text}'; expected a mass such as 3.5, or a range such as 2:10") from None
        is_range = min(first_inverse, last_inverse) >= 0 and first_inverse != last_inverse
        interior_masses = (
            [3 / (2 * first_inverse + last_inverse), 3 / (first_inverse + 2 * last_inverse)] if is_range else []
        )
        masses += [endpoints[0], *interior_masses, *endpoints[1:]]
    return masses


def _expand_lens_fits(paths: list[Path]) -> Iterator[Any]:
    """Yield each path of an image, and the galaxies of each HDF5 file of lens fits."""
    import h5py

    for path in paths:
        if h5py.is_hdf5(path):
            from halfmode.wdm.lens_galaxies import read_lens_galaxies

            yield from read_lens_galaxies(path)
        else:
            yield path


@app.command("image")
def render_images(
    snapshot: Annotated[Path, Argument(help="An AREPO snapshot, its directory of chunks, or a TNG cut-out.")],
    output: OutputOption,
    views: ProjectionCountOption = 1,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Render mock images of a simulated galaxy, as a FITS cube."""
    with reserve_report(report, overwrite):
        overrides = common.parse_overrides(assignments)
        images = galaxies.image(
            snapshot, output, views=views, overrides=overrides, seed=seed, threads=threads, overwrite=overwrite
        )
        write_optional_report(images, report, overwrite)
        print_result(images, as_json, output, report)


@app.command("fit")
def fit_mass_function(
    catalogue: Annotated[Path, Argument(help="A Rockstar list, a Subfind catalogue, or a .csv of masses.")],
    output: SamplesOutputOption = None,
    samples: Annotated[int, Option(help="Number of posterior samples to store.")] = 100,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Fit the amplitude and cut-off of a host's subhalo mass function."""
    with reserve_report(report, overwrite):
        overrides = common.parse_overrides(assignments)
        result = galaxies.fit(catalogue, output, overrides=overrides, samples=samples, seed=seed, overwrite=overwrite)
        write_optional_report(result, report, overwrite)
        print_result(result, as_json, output, report)


@app.command("build")
def build_dataset(
    context: Context,
    suite: Annotated[str, Argument(help="A DREAMS directory, a TNG or CAMELS output, or 'stand-in'.")],
    output: OutputOption,
    galaxy_count: Annotated[
        int | None, Option("-n", "--galaxies", help="Number of galaxies. [default: all hosts, or 815]")
    ] = None,
    views: ProjectionCountOption = 12,
    like: Annotated[Path | None, Option(metavar="IMAGE", help="Match this image's pixels, PSF and depth.")] = None,
    redshift: RedshiftOption = None,
    distance_mpc: DistanceOption = None,
    band: BandOption = None,
    zero_point: ZeroPointOption = None,
    pixel_scale: PixelScaleOption = None,
    psf: PsfOption = None,
    psf_fwhm: PsfFwhmOption = None,
    mask: MaskOption = None,
    centre: CentreOption = None,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    scheduler: common.SchedulerOption = None,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Build a training set of images, subhalo counts and fits. Run it again to resume."""
    from halfmode.galaxies.images.observed import GalaxyEntry

    with reserve_report(report, overwrite):
        image_options = _get_image_options(context)
        if image_options and like is None:
            raise InputError(
                f"--{min(image_options).replace('_', '-')} describes the image of --like; without one, use --set"
            )
        dataset = galaxies.build(
            suite,
            output,
            galaxies=galaxy_count,
            views=views,
            like=None if like is None else GalaxyEntry(like, **image_options),
            overrides=common.parse_overrides(assignments),
            seed=seed,
            threads=threads,
            scheduler=scheduler,
            overwrite=overwrite,
        )
        write_optional_report(dataset, report, overwrite)
        print_result(dataset, as_json, output, report)


@app.command("train")
def train_model(
    data: DatasetArgument,
    output: OutputOption,
    recipe: Annotated[str, Option(help="Hyperparameters: default, paper (Filipp et al. 2025) or annular.")] = "default",
    views: common.TrainingViewsOption = None,
    minutes: common.MinutesOption = None,
    assignments: common.SetOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    device: common.DeviceOption = "auto",
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Train the flows with and without the image. Run it again to resume."""
    with reserve_report(report, overwrite):
        model = galaxies.train(
            data,
            output,
            recipe=recipe,
            overrides=common.parse_overrides(assignments),
            views=views,
            minutes=minutes,
            seed=seed,
            threads=threads,
            device=device,
            overwrite=overwrite,
        )
        write_optional_report(model, report, overwrite)
        print_result(model, as_json, output, report)


@app.command("check")
def check_model(
    model: ModelArgument,
    data: DatasetArgument,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Score a model on held-out galaxies, with, without and with shuffled images."""
    with reserve_report(report, overwrite):
        result = galaxies.check(model, data, seed=seed, threads=threads)
        write_optional_report(result, report, overwrite)
        print_result(result, as_json, report)


@app.command("predict")
def predict_mass_functions(
    context: Context,
    model: ModelArgument,
    images: Annotated[list[Path], Argument(help="FITS images of galaxies, or the fits.h5 of `lens fit`.")],
    wdm_kev: Annotated[
        list[str] | None,
        Option(metavar="M|LOW:HIGH", help="The particle mass, as DREAMS labels it. May be repeated. [default: inf]"),
    ] = None,
    output: SamplesOutputOption = None,
    redshift: RedshiftOption = None,
    distance_mpc: DistanceOption = None,
    band: BandOption = None,
    zero_point: ZeroPointOption = None,
    pixel_scale: PixelScaleOption = None,
    psf: PsfOption = None,
    psf_fwhm: PsfFwhmOption = None,
    mask: MaskOption = None,
    centre: CentreOption = None,
    seed: common.SeedOption = 0,
    threads: common.ThreadsOption = None,
    report: common.ReportOption = None,
    as_json: common.JsonOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Predict each galaxy's subhalo mass function, for an assumed particle mass."""
    with reserve_report(report, overwrite):
        image_options = _get_image_options(context)
        masses = _parse_particle_masses(wdm_kev or ["inf"])
        predictions = galaxies.predict(
            model,
            _expand_lens_fits(images),
            masses,
            output,
            seed=seed,
            threads=threads,
            overwrite=overwrite,
            **image_options,
        )
        write_optional_report(predictions, report, overwrite)
        print_result(predictions, as_json, output, report)
