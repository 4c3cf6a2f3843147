"""The files that are written beside a set of fits. Their paths are validated before any lens is fitted."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from halfmode.runtime.outputs import StrPath, validate_output_path

if TYPE_CHECKING:
    from halfmode.lensing.modelling.collection import LensFits


def format_file_stem(index: int, lens_name: str) -> str:
    """Return `<index>-<name>`, with only the characters that are safe in file names and in URLs."""
    return f"{index}-{re.sub(r'[^A-Za-z0-9+.-]+', '_', lens_name)[:100]}"


def get_fits_path(output_directory: StrPath, index: int, lens_name: str) -> Path:
    """Return the path of one lens's FITS file."""
    return Path(output_directory) / f"{format_file_stem(index, lens_name)}.fit.fits"


@dataclass(frozen=True)
class FitExports:
    """Where `fit` and `scan` also write their results.

    Attributes:
        fits_directory: A directory for one FITS file for each lens, as `LensFits.to_fits` writes.
        coolest_directory: A directory for one COOLEST template for each lens, as `LensFits.write_coolest` writes.
        table_path: An ECSV, FITS or CSV file, as `LensFits.write_table` writes.
    """

    fits_directory: StrPath | None = None
    coolest_directory: StrPath | None = None
    table_path: StrPath | None = None

    def validate_paths(self, lens_names: Sequence[str], overwrite: bool) -> None:
        """Raise `InputError` if any file for these lenses is unwritable, or exists without `overwrite`."""
        for path in self._iterate_paths(lens_names):
            validate_output_path(path, overwrite)

    def _iterate_paths(self, lens_names: Sequence[str]) -> Iterator[Path]:
        if self.table_path is not None:
            from halfmode.lensing.modelling.export.table import get_table_format

            get_table_format(self.table_path)
            yield Path(self.table_path)
        for index, name in enumerate(lens_names):
            if self.fits_directory is not None:
                yield get_fits_path(self.fits_directory, index, name)
            if self.coolest_directory is not None:
                from halfmode.lensing.modelling.export.coolest import FILE_NAMES

                yield from (Path(self.coolest_directory, format_file_stem(index, name), file) for file in FILE_NAMES)

    def write(self, fits: LensFits, overwrite: bool) -> None:
        """Write each export of `fits` that has a path."""
        if self.table_path is not None:
            fits.write_table(self.table_path, overwrite)
        if self.fits_directory is not None:
            fits.to_fits(self.fits_directory, overwrite)
        if self.coolest_directory is not None:
            fits.write_coolest(self.coolest_directory, overwrite)
