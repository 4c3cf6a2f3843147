"""A file of lens fits. Summaries are held in memory, and images are read on demand."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from halfmode.lensing.modelling.diagnostics import FitStatus
from halfmode.lensing.modelling.export.outputs import FitExports, format_file_stem, get_fits_path
from halfmode.lensing.modelling.results import Estimate, LensFit
from halfmode.runtime.checkpoint_store import JobResult, NoResultError, read_job_result, read_summaries
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import report_progress
from halfmode.runtime.results import Printable, format_truncation_notice

if TYPE_CHECKING:
    from astropy.table import Table

FIT_COLLECTION_FILE_TYPE = "set of lens fits"
MAX_LISTED_LENSES = 60


@dataclass(frozen=True, repr=False)
class LensFits(Printable):
    """The fits of a set of lenses, stored at `path`.

    `fits[3]` and `fits["name"]` read a complete `LensFit`. `summaries` holds every fit without its images and state.
    """

    path: Path
    summaries: list[LensFit]
    # The directory of `path` for a run with no output. It is deleted when this object is garbage-collected.
    scratch: TemporaryDirectory[str] | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.summaries)

    def __getitem__(self, key: int | str) -> LensFit:
        if not isinstance(key, str):
            return read_stored_fit(self.path, range(len(self))[key])
        names = [summary.name for summary in self.summaries]
        if key not in names:
            raise InputError(f"there is no lens '{key}'; {suggest_name(key, names)}")
        return read_stored_fit(self.path, names.index(key))

    def __iter__(self) -> Iterator[LensFit]:
        return (self[index] for index in range(len(self)))

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` output."""
        return {"lenses": [summary.to_dict() for summary in self.summaries]}

    def to_table(self) -> "Table":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Return an astropy table with units, and one row for each lens. docs/fit-results.md lists its columns."""
        from halfmode.lensing.modelling.export.table import build_fit_table

        return build_fit_table(self.summaries)

    def write_table(self, path: StrPath, overwrite: bool = False) -> None:
        """Write `to_table` to `path`, whose suffix is .ecsv, .fits or .csv."""
        from halfmode.lensing.modelling.export.table import write_fit_table

        write_fit_table(self.summaries, path, overwrite)

    def to_fits(self, folder: StrPath, overwrite: bool = False) -> None:
        """Write `<index>-<name>.fit.fits` in the directory `folder`, for each lens that has a model."""
        FitExports(fits_directory=folder).validate_paths([fit.name for fit in self.summaries], overwrite)
        for index, fit in self._iterate_modelled_fits("Writing FITS files"):
            fit.to_fits(get_fits_path(folder, index, fit.name), overwrite)

    def write_coolest(self, output_directory: StrPath, overwrite: bool = False) -> None:
        """Write `<index>-<name>/coolest.json` and its images in `output_directory`, for each lens that has a model."""
        FitExports(coolest_directory=output_directory).validate_paths([fit.name for fit in self.summaries], overwrite)
        for index, fit in self._iterate_modelled_fits("Writing COOLEST templates"):
            fit.write_coolest(Path(output_directory, format_file_stem(index, fit.name)), overwrite)

    def _iterate_modelled_fits(self, task: str) -> Iterator[tuple[int, LensFit]]:
        with report_progress(task, len(self)) as update_progress:
            for index, summary in enumerate(self.summaries):
                if summary.parameters:
                    yield index, self[index]
                update_progress(index + 1)

    @property
    def internal_error_count(self) -> int:
        """The number of fits that ended in an unexpected exception. Each has its `traceback`."""
        return sum(fit.traceback is not None for fit in self.summaries)

    @property
    def headline(self) -> str:
        """The counts of good fits and detections, and the five commonest notes."""
        lines = [f"{sum(fit.good for fit in self.summaries):,} of {len(self):,} lenses have a good fit."]
        if any(fit.candidates is not None for fit in self.summaries):
            lines[0] += f" A subhalo is detected in {sum(bool(fit.detections) for fit in self.summaries):,}."
        if self.internal_error_count:
            lines.append(
                f"{self.internal_error_count:,} of them ended in an internal error, whose traceback is stored."
            )
        notes = Counter(note for fit in self.summaries for note in fit.notes)
        return "\n".join(lines + [f"For {count:,} of them: {note}" for note, count in notes.most_common(5)])

    def __str__(self) -> str:
        listed_fits = (
            self.summaries
            if len(self) <= MAX_LISTED_LENSES
            else sorted(self.summaries, key=lambda fit: not fit.detections)
        )
        return "\n".join(
            [
                *map(str, listed_fits[:MAX_LISTED_LENSES]),
                *format_truncation_notice(len(self), MAX_LISTED_LENSES),
                self.headline,
            ]
        )


def _build_parameter_columns(fits: list[LensFit]) -> dict[str, np.ndarray]:
    """Return each parameter's mean and standard deviation as (lens_count, 2), with NaN for a lens with no model."""
    estimates = [{**fit.parameters, "magnification": fit.magnification} if fit.parameters else {} for fit in fits]
    return {
        name: np.array([_get_mean_and_std(lens_estimates.get(name)) for lens_estimates in estimates])
        for name in max(estimates, key=len)
    }


def _get_mean_and_std(estimate: Estimate | None) -> tuple[float, float]:
    return (np.nan, np.nan) if estimate is None else (estimate.mean, estimate.std)


def write_summary_columns(file: h5py.File, summaries: list[str]) -> None:
    """Duplicate the JSON `summaries` as datasets, for readers with only h5py. Raise if every input is unreadable."""
    fits = [LensFit.of_entry(JobResult(summary, {})) for summary in summaries]
    if all(fit.status is FitStatus.UNREADABLE for fit in fits):
        raise NoResultError(fits[0].reason.removeprefix(f"{FitStatus.UNREADABLE}: "))
    file["good"] = [fit.good for fit in fits]
    for name in ("name", "reason"):
        file.create_dataset(f"{name}s", data=[getattr(fit, name) for fit in fits], dtype=h5py.string_dtype())
    fixed_keys = [" ".join(fit.fixed_parameters) for fit in fits]
    file.create_dataset("fixed_parameters", data=fixed_keys, dtype=h5py.string_dtype())
    file.update({f"parameters/{name}": values for name, values in _build_parameter_columns(fits).items()})


def read_stored_fit(path: Path, index: int) -> LensFit:
    """Read the complete fit of the lens at `index` in the file."""
    return LensFit.of_entry(read_job_result(path, FIT_COLLECTION_FILE_TYPE, index))


def is_fit_collection(path: object) -> bool:
    """Return whether `path` names a file that `fit` or `scan` wrote."""
    if not (isinstance(path, str | Path) and h5py.is_hdf5(path)):
        return False
    with translate_read_errors(Path(path), "HDF5"), h5py.File(path, "r") as file:
        return bool(file.attrs.get("kind") == FIT_COLLECTION_FILE_TYPE)


def load_fits(path: StrPath) -> LensFits:
    """Open the output of `fit` or `scan`.

    Args:
        path: The HDF5 file.

    Returns:
        The fits. Their images are read on demand.
    """
    summaries = read_summaries(Path(path), FIT_COLLECTION_FILE_TYPE)
    return LensFits(Path(path).absolute(), [LensFit.of_entry(JobResult(summary, {})) for summary in summaries])
