"""Readers of real source galaxies: a COSMOS directory in GalSim's layout, or FITS postage stamps."""

import os
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfmode.imaging.containers import open_fits
from halfmode.imaging.headers import Header
from halfmode.imaging.reader import TelescopeImage, iterate_science_images
from halfmode.lensing.simulation.config import ConfigLike, Galaxies, LensConfig, load_config
from halfmode.lensing.simulation.config.ineffective_keys import SourceKind
from halfmode.lensing.simulation.sources.procedural import generate_galaxy, generate_smooth_galaxy
from halfmode.lensing.simulation.sources.stamp import (
    COSMOS_ZERO_POINT,
    SPLITS,
    Catalogue,
    SourceGenerator,
    SourceRecord,
    Stamp,
    compute_split,
)
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import warn_once
from halfmode.runtime.tables import read_numeric_table

STAMP_CACHE_SIZE, VALIDATION_CACHE_SIZE = 1024, 100_000
MAX_STAMP_PIXELS = 500_000_000
_FITS_SUFFIXES = (".fits", ".fit", ".fts", ".fits.gz", ".fit.gz", ".fits.fz")


Sources = StrPath | SourceGenerator | Catalogue | None


def open_sources(sources: Sources, selection: Galaxies) -> tuple[Catalogue, SourceGenerator]:
    """Return the real galaxies in the selected split, and the generator of procedural galaxies."""
    source_generator = generate_galaxy if selection.procedural == "broad" else generate_smooth_galaxy
    if sources is None or callable(sources):
        return [], sources or source_generator
    records = read_catalogue(sources, selection) if isinstance(sources, str | os.PathLike) else sources
    selected_records = [record for record in records if selection.split in ("all", record.split)]
    if records and not selected_records:
        raise InputError(f"none of the {len(records)} source galaxies is in the {selection.split} split")
    return selected_records, source_generator


def describe_sources(sources: Sources, catalogue: Catalogue) -> dict[str, Any]:
    """Describe the sources for an output's metadata. It includes no full path, so it is the same on any machine."""
    if not catalogue:
        return {"description": f"procedural ({getattr(sources, '__name__', 'synthetic')})"}
    origin = f" of {Path(sources).resolve().name}" if isinstance(sources, str | os.PathLike) else ""
    checksum = zlib.crc32(np.array([record.key for record in catalogue]).tobytes())
    return {"description": f"{len(catalogue)} real galaxies{origin}", "checksum": checksum}


def read_catalogue(path: StrPath, selection: Galaxies) -> Catalogue:
    """Read the records of the galaxies at `path` that pass the cuts in `selection`, from all splits."""
    path = Path(path)
    fit_tables = sorted(path.glob("real_galaxy_catalog*_fits.fits"))
    if len(fit_tables) > 1:
        raise InputError(f"{path} holds {len(fit_tables)} COSMOS catalogues; keep one per directory")
    records = list(
        _iterate_cosmos_records(fit_tables[0], selection) if fit_tables else _iterate_stamp_records(path, selection)
    )
    if not records:
        raise InputError(f"{path}: no galaxy passes the selection; see the config's [galaxies] section")
    return records


def _iterate_cosmos_records(fit_table_path: Path, selection: Galaxies) -> Iterator[SourceRecord]:
    """Yield the selected, valid galaxies of a COSMOS catalogue, given the path of its `*_fits.fits` table."""
    if selection.where:
        raise InputError(
            f"galaxies.where selects FITS stamps by keyword, and {fit_table_path.parent} is a COSMOS directory"
        )
    catalogue_path = fit_table_path.with_name(fit_table_path.name.replace("_fits.fits", ".fits"))
    with open_fits(fit_table_path) as hdus:
        fit_table = hdus[1].data
        redshifts = np.array(fit_table["zphot"], float)
        selection_mask = (fit_table["mag_auto"] < selection.faintest) & (
            fit_table["flux_radius"] > selection.min_radius
        )
    selection_mask &= (redshifts > 0) & (redshifts < selection.max_redshift)
    if selection.leave_out is not None:
        excluded_rows = read_numeric_table(selection.leave_out).ravel()
        if (excluded_rows < 0).any() or (excluded_rows % 1).any():
            raise InputError(
                f"{selection.leave_out} (galaxies.leave_out) must list zero-based row indices of the catalogue"
            )
        selection_mask &= ~np.isin(np.arange(len(selection_mask)), excluded_rows)
    with open_fits(catalogue_path) as hdus:
        if len(hdus[1].data) != len(selection_mask):
            raise InputError(f"{catalogue_path} and {fit_table_path.name} have different numbers of rows")
        columns = [np.array(hdus[1].data[name][selection_mask]) for name in ("IDENT", "GAL_HDU", "PIXEL_SCALE")]
        file_names = [str(name).strip() for name in hdus[1].data["GAL_FILENAME"][selection_mask]]
    locations_by_file = {name: _list_stamp_locations(catalogue_path.with_name(name)) for name in set(file_names)}
    invalid_rows = []
    for row, name, key, hdu_index, pixel_scale in zip(
        np.flatnonzero(selection_mask), file_names, *columns, strict=True
    ):
        path = catalogue_path.with_name(name)
        if not 0 <= hdu_index < len(locations_by_file[name]):
            raise InputError(f"{path} ends before HDU {hdu_index}, which catalogue row {row} refers to; fetch it again")
        location = locations_by_file[name][hdu_index]
        if min(location.shape, default=0) < selection.min_side:
            continue
        if not _is_valid_stamp(location, float(pixel_scale)):
            invalid_rows.append(str(row))
            continue
        yield SourceRecord(
            int(key),
            compute_split(int(key)),
            False,
            partial(_load_cosmos_stamp, location, float(pixel_scale), redshifts[row]),
        )
    if invalid_rows:
        row_list = ", ".join(invalid_rows[:20]) + (
            f" and {len(invalid_rows) - 20} more" if len(invalid_rows) > 20 else ""
        )
        warn_once(
            f"{catalogue_path}: skipping row {row_list}, for a non-positive flux, non-finite pixels "
            "or an invalid pixel scale"
        )


class _StampLocation(NamedTuple):
    """The location of a stamp's pixels in a FITS file, so that loading it is a single read with no header parsing.

    `modified_time_ns` is part of the cache key, so that cached stamps are invalidated when the file changes.
    """

    path: Path
    modified_time_ns: int
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        with translate_read_errors(self.path, "COSMOS images"):
            pixels = np.fromfile(self.path, self.dtype, prod(self.shape), offset=self.offset)
            return pixels.reshape(self.shape).astype(np.float32)


def _list_stamp_locations(path: Path) -> list[_StampLocation]:
    """Return the location of the data of each HDU in `path`."""
    with open_fits(path) as hdus:
        modified_time_ns = path.stat().st_mtime_ns
        return [
            _StampLocation(
                path, modified_time_ns, hdu.fileinfo()["datLoc"], hdu.shape, f">f{-hdu.header['BITPIX'] // 8}"
            )
            for hdu in hdus
        ]


@lru_cache(VALIDATION_CACHE_SIZE)
def _is_valid_stamp(location: _StampLocation, pixel_scale: float) -> bool:
    stamp = Stamp(location.read(), pixel_scale)
    try:
        stamp.checked(str(location.path))
    except InputError:
        return False
    return True


@lru_cache(STAMP_CACHE_SIZE)
def _load_cosmos_stamp(location: _StampLocation, pixel_scale: float, redshift: float) -> Stamp:
    return Stamp(location.read(), pixel_scale, float(redshift), COSMOS_ZERO_POINT)


def _iterate_stamp_records(path: Path, selection: Galaxies) -> Iterator[SourceRecord]:
    """Yield the selected galaxies of a FITS file or a directory of them.

    If the headers declare a train split but no validation split, 22% of the train split is used for validation.
    """
    if selection.leave_out is not None:
        raise InputError(f"galaxies.leave_out lists rows of a COSMOS catalogue, and {path} is not one")
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.name.lower().endswith(_FITS_SUFFIXES))
    if not files:
        raise InputError(f"{path} holds neither a COSMOS catalogue nor FITS stamps")
    stamps_and_splits, pixel_count = [], 0
    declares_validation = False
    for image in chain.from_iterable(map(_iterate_galaxy_images, files)):
        name = f"{image.extension.path}[{image.extension.label or image.extension.hdu_index}]"
        declared_split = _read_declared_split(image.header, name)
        declares_validation |= declared_split == "validation"
        if all(_is_header_match(image.header.get(keyword), value) for keyword, value in selection.where.items()):
            pixel_count += prod(image.shape)
            if pixel_count > MAX_STAMP_PIXELS:
                raise InputError(f"{path} exceeds the limit of {MAX_STAMP_PIXELS:,} pixels; use GalSim's layout")
            stamps_and_splits.append((_read_stamp(image, name), declared_split))
    for stamp, declared_split in stamps_and_splits:
        key = zlib.crc32(stamp.pixels.tobytes())
        split = declared_split or compute_split(key)
        if declared_split == "train" and not declares_validation:
            split = compute_split(key, (0.78, 0.22))
        yield SourceRecord(key, split, declared_split is not None, partial(_get_stamp, stamp))


def _iterate_galaxy_images(file: Path) -> Iterator[TelescopeImage]:
    image = None
    for image in iterate_science_images(file):
        yield image
    if image is None:
        warn_once(f"{file} is skipped: its file or extension names indicate an auxiliary map or a PSF, not a galaxy")


def _get_stamp(stamp: Stamp) -> Stamp:
    return stamp


def _is_header_match(actual: object, expected: object) -> bool:
    return actual == expected or str(actual).lower() == str(expected).lower()


def _read_declared_split(header: Header, name: str) -> str | None:
    """Return the split that the SPLIT keyword names, or None if it is absent."""
    text = header.get_text("SPLIT").lower()
    split = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}.get(text, text)
    if split and split not in SPLITS:
        raise InputError(f"{name}: SPLIT is '{text}'; it must be train, validation or test")
    return split or None


def _read_stamp(image: TelescopeImage, name: str) -> Stamp:
    if image.pixel_scale is None:
        raise InputError(f"{name} has no pixel scale; add a WCS, or PIXSCALE in arcsec")
    redshift = image.header.get_number("REDSHIFT")
    valid_redshift = redshift if redshift is not None and 0 < redshift < 15 else None
    return Stamp(image.extension.read(), image.pixel_scale, valid_redshift, image.flux_scale.zero_point).checked(name)


def load_config_for_sources(
    config: ConfigLike, overrides: Mapping[str, Any] | None, sources: Sources, *, training: bool = False
) -> LensConfig:
    """Call `load_config`, and also reject any key of [galaxies] that has no effect on `sources`."""
    return load_config(config, overrides, sources=_classify_sources(sources), training=training)


def _classify_sources(sources: Sources) -> SourceKind | None:
    """Return the kind of `sources`, or None for a catalogue that was already read with its own selection."""
    if sources is None:
        return "synthetic"
    if callable(sources):
        return "function"
    if not isinstance(sources, str | os.PathLike):
        return None
    return "cosmos" if any(Path(sources).glob("real_galaxy_catalog*")) else "stamps"
