"""`lens fit` and `lens scan`: one resumable job for each input lens, written to one HDF5 file."""

import json
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from threadpoolctl import threadpool_limits

from halfmode.lensing.data.inputs import LensInputLike, as_list, hash_image_file
from halfmode.lensing.modelling.cholesky import run_on_device
from halfmode.lensing.modelling.collection import (
    FIT_COLLECTION_FILE_TYPE,
    LensFits,
    is_fit_collection,
    load_fits,
    read_stored_fit,
    write_summary_columns,
)
from halfmode.lensing.modelling.configured_inputs import ConfiguredInput, InputOptions, iterate_configured_inputs
from halfmode.lensing.modelling.diagnostics import FitStatus
from halfmode.lensing.modelling.export.outputs import FitExports
from halfmode.lensing.modelling.export.text import escape_unprintable
from halfmode.lensing.modelling.fit_config import FitConfigLike, fix_parameters, load_fit_config
from halfmode.lensing.modelling.multiband import MULTIBAND, fit_band_group
from halfmode.lensing.modelling.results import LensFit
from halfmode.lensing.modelling.scan_options import NFW_PROFILE, POWER_LAW_PROFILE, ScanOptions
from halfmode.lensing.modelling.scan_results import scan_lens_fit
from halfmode.lensing.modelling.settings import serialise_settings
from halfmode.lensing.modelling.single_lens import fit_lens_input
from halfmode.runtime.checkpoint_store import Job, JobResult, compute_digest, write_job_results
from halfmode.runtime.errors import InputError
from halfmode.runtime.gpus import validate_device_name
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import log
from halfmode.runtime.workers import Workers

FitResult = LensFit | LensFits
_ONE_BAND_SCAN_NOTE = "the scan, and the parameters after a detection, use only the first of `bands`"


@dataclass(frozen=True)
class PendingFit:
    """A deferred call that fits a lens or reads its stored fit. `key` is a digest of every input to that call."""

    name: str
    key: str
    compute_fit: Callable[[], LensFit]


@with_reserved_output
def fit(
    inputs: LensInputLike | Sequence[LensInputLike],
    output: StrPath | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    fit_config: FitConfigLike | None = None,
    fix: Mapping[str, Any] | None = None,
    threads: int | None = None,
    device: str = "auto",
    scheduler: Any = None,
    exports: FitExports | None = None,
    overwrite: bool = False,
) -> LensFits:
    """Model each lens's mass, light and source, with no trained model and no starting values.

    Args:
        inputs: Image files, tables of lenses, datasets, `Observation`s or arrays.
        output: An HDF5 file, from which an interrupted run resumes.
        overrides: Values that the files and tables omit, by column name, such as `{"z_lens": 0.2}` or
            `{"pixel_scale": 0.05}` in arcsec.
        fit_config: Fixed values, priors, a mask radius, image positions and satellites, for every lens: a TOML file
            or a mapping. A table's `fit_config` column overrides it key by key.
        fix: Values that override every fit config, such as `{"lens.gamma": 2}`.
        threads: The thread count; by default one for each core.
        device: "cuda" factorises the largest matrices on a GPU. "auto" and "cpu" do not.
        scheduler: A Dask scheduler's address, or a `Client`, to run on.
        exports: FITS files, COOLEST templates and a table to write too. Their paths are validated before the work.
        overwrite: Replace an existing `output` and existing exports.

    Returns:
        A fit for each lens, with lenstronomy's parameters in arcsec. A failed fit has a `status` and a `reason`.
        An unexpected exception is logged, and stored as that fit's `traceback`.
    """
    for item in as_list(inputs):
        if _is_fit_result(item):
            name = item.name if isinstance(item, LensFit) else getattr(item, "path", item)
            raise InputError(f"{name} is already a fit result; pass it to `lens scan`")
    pending_fits = _list_pending_fits(inputs, InputOptions(overrides or {}, load_fit_config(fit_config), fix or {}))
    return _process_lenses(pending_fits, None, output, device, Workers(threads, scheduler), exports, overwrite)


@with_reserved_output
def scan(
    inputs: LensInputLike | FitResult | Sequence[LensInputLike | FitResult],
    output: StrPath | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    fit_config: FitConfigLike | None = None,
    fix: Mapping[str, Any] | None = None,
    position: tuple[float, float] | None = None,
    profile: str = POWER_LAW_PROFILE,
    free_redshift: bool = False,
    threads: int | None = None,
    device: str = "auto",
    scheduler: Any = None,
    exports: FitExports | None = None,
    overwrite: bool = False,
) -> LensFits:
    """Search each lens for subhalos, and map the minimum detectable mass.

    Args:
        inputs: Any input of `fit`, or its result or output file.
        output: An HDF5 file, from which an interrupted run resumes.
        overrides: Values that the files and tables omit, by column name, such as `{"z_lens": 0.2}` or
            `{"pixel_scale": 0.05}` in arcsec.
        fit_config: Fixed values, priors, a mask radius, image positions and satellites, for every lens: a TOML file
            or a mapping. A table's `fit_config` column overrides it key by key.
        fix: Values that override every fit config, such as `{"lens.gamma": 2}`.
        position: Fit one halo at this (x, y) in arcsec from the lens's centre, instead of searching the arcs. If it is
            not detected, the candidate has upper limits.
        profile: "power_law", or "nfw" for a truncated NFW halo of free concentration, which needs both redshifts.
        free_redshift: Also fit the redshift of an NFW halo, with two lens planes.
        threads: The thread count; by default one for each core.
        device: "cuda" factorises the largest matrices on a GPU. "auto" and "cpu" do not.
        scheduler: A Dask scheduler's address, or a `Client`, to run on.
        exports: FITS files, COOLEST templates and a table to write too. Their paths are validated before the work.
        overwrite: Replace an existing `output` and existing exports.

    Returns:
        The fits, each with its `candidates`, best first, in arcsec and M☉.
    """
    scan_options = ScanOptions(position, profile, free_redshift)
    if profile == NFW_PROFILE and exports and exports.coolest_directory is not None:
        raise InputError("COOLEST has no truncated NFW profile; omit --coolest, or use `--profile power_law`")
    pending_fits = _list_pending_fits(inputs, InputOptions(overrides or {}, load_fit_config(fit_config), fix or {}))
    return _process_lenses(pending_fits, scan_options, output, device, Workers(threads, scheduler), exports, overwrite)


def build_fit_jobs(
    process_lens: Callable[[PendingFit], JobResult], inputs: Any, overrides: Mapping[str, Any] | None, device: str
) -> list[Job]:
    """Return a job that calls `process_lens` for each lens in `inputs`. Its key covers the settings of the fit."""
    settings_digest = compute_digest(serialise_settings())
    jobs = _build_jobs(process_lens, _list_pending_fits(inputs, InputOptions(overrides or {})), device)
    return [replace(job, key=compute_digest(settings_digest, job.key)) for job in jobs]


def _build_jobs(
    process_lens: Callable[[PendingFit], JobResult], pending_fits: list[PendingFit], device: str
) -> list[Job]:
    """Return a job for each of `pending_fits`. Each worker selects its own GPU."""
    validate_device_name(device)
    return [
        Job(pending.key, partial(run_on_device, device, partial(process_lens, pending))) for pending in pending_fits
    ]


def _list_pending_fits(inputs: Any, options: InputOptions) -> list[PendingFit]:
    """List the lenses of `inputs`, and reject any name that HDF5 and JSON cannot store."""
    pending_fits = [pending for item in as_list(inputs) for pending in _iterate_pending_fits(item, options)]
    if not pending_fits:
        raise InputError("inputs contains no lenses to fit")
    for pending in pending_fits:
        if re.search(r"[\x00\ud800-\udfff]", pending.name):
            raise InputError(f"the lens name {pending.name!r} has a NUL or a byte that is not UTF-8; rename the lens")
    return pending_fits


def _is_fit_result(item: object) -> bool:
    return isinstance(item, FitResult) or is_fit_collection(item)


def _build_pending_fit(bands: list[ConfiguredInput], options: InputOptions) -> PendingFit:
    """Return the fit of one image, or of the `bands` of a group, which has the config of its first row."""
    lens_inputs, config, group = [band.lens_input for band in bands], bands[0].config, bands[0].multiband_group
    if not group:
        return PendingFit(lens_inputs[0].name, lens_inputs[0].key, partial(fit_lens_input, lens_inputs[0], config))
    if any(band.config not in (config, fix_parameters(options.config, options.fix)) for band in bands):
        raise InputError(f"the rows of the multiband_group {group!r} differ in fit_config; set it on the first row")
    key = compute_digest([lens_input.key for lens_input in lens_inputs], MULTIBAND)
    return PendingFit(group, key, partial(fit_band_group, group, lens_inputs, config))


def _iterate_pending_fits(item: LensInputLike | FitResult, options: InputOptions) -> Iterator[PendingFit]:
    if not (isinstance(item, FitResult) or is_fit_collection(item)):
        groups: dict[str | int, list[ConfiguredInput]] = {}
        for index, configured in enumerate(iterate_configured_inputs(item, options)):
            groups.setdefault(configured.multiband_group or index, []).append(configured)
        yield from (_build_pending_fit(bands, options) for bands in groups.values())
        return
    if keys := [*options.overrides, *options.fix, *["fit_config"] * bool(options.config.to_minimal_dict())]:
        raise InputError(f"{keys[0]} cannot be set for stored fits; pass it to `lens fit`")
    if isinstance(item, LensFit):
        yield PendingFit(item.name, compute_digest(item.entry().summary), partial(copy, item))
        return
    fits = item if isinstance(item, LensFits) else load_fits(str(item))
    file_digest = hash_image_file(fits.path)
    for index, summary in enumerate(fits.summaries):
        yield PendingFit(summary.name, compute_digest(file_digest, index), partial(read_stored_fit, fits.path, index))


def _run_lens_job(scan_options: ScanOptions | None, pending: PendingFit) -> JobResult:
    """Fit one lens, and scan it with any `scan_options`. An unexpected exception is stored, so the others continue."""
    lens_fit = LensFit(pending.name, "")
    try:
        lens_fit = pending.compute_fit()
        if scan_options and len(lens_fit.bands) > 1:
            lens_fit = replace(lens_fit, notes=tuple(dict.fromkeys([*lens_fit.notes, _ONE_BAND_SCAN_NOTE])))
        return (scan_lens_fit(lens_fit, scan_options) if scan_options else lens_fit).entry()
    except InputError:
        raise
    except Exception as error:
        return replace(
            lens_fit,
            reason=FitStatus.FAILED.format_reason(f"internal error ({escape_unprintable(repr(error))})"),
            candidates=() if scan_options else None,
            traceback="\n".join(map(escape_unprintable, traceback.format_exc().splitlines())),
        ).entry()


def _process_lenses(
    pending_fits: list[PendingFit],
    scan_options: ScanOptions | None,
    output: StrPath | None,
    device: str,
    workers: Workers,
    exports: FitExports | None,
    overwrite: bool,
) -> LensFits:
    exports = exports or FitExports()
    exports.validate_paths([pending.name for pending in pending_fits], overwrite)
    jobs = _build_jobs(partial(_run_lens_job, scan_options), pending_fits, device)
    fits = _run_jobs(jobs, scan_options, output, workers, overwrite)
    names_by_traceback = {summary.traceback: summary.name for summary in fits.summaries if summary.traceback}
    for traceback_text, name in names_by_traceback.items():
        log.error("Internal error in the lens %r:\n%s", name, traceback_text)
    exports.write(fits, overwrite)
    return fits


def _run_jobs(
    jobs: list[Job], scan_options: ScanOptions | None, output: StrPath | None, workers: Workers, overwrite: bool
) -> LensFits:
    temporary_directory = TemporaryDirectory(prefix="halfmode-") if output is None else None
    path = Path(temporary_directory.name) / "fits.h5" if temporary_directory else Path(str(output))
    task = "Scanning lenses" if scan_options else "Fitting lenses"
    # Each thread fits one lens, and the matrices are too small to benefit from multithreaded BLAS.
    with threadpool_limits(1, "blas"):
        metadata = {"scanned": scan_options is not None, "settings": serialise_settings()}
        if scan_options and scan_options != ScanOptions():
            metadata["scan_options"] = json.dumps(asdict(scan_options))
        write_job_results(
            path,
            FIT_COLLECTION_FILE_TYPE,
            metadata,
            jobs,
            finalise=write_summary_columns,
            workers=workers,
            task=task,
            overwrite=overwrite,
        )
    return replace(load_fits(path), scratch=temporary_directory)
