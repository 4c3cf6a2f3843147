"""Read lenses from every supported input type: image files, tables, datasets, simulations and arrays.

A required value that neither the header nor the user supplies raises an error. It is never guessed.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from halfmode.imaging.extensions import split_extension_selector
from halfmode.imaging.flux import get_header_unit
from halfmode.imaging.noise_estimation import compute_shot_noise_ratio
from halfmode.imaging.observation import Observation, observe
from halfmode.imaging.psf_models import read_psf_image
from halfmode.imaging.reader import Stated, TelescopeImage, list_input_files, open_image
from halfmode.lensing.data.field import compute_field_width
from halfmode.lensing.data.instruments import find_builtin_instrument
from halfmode.lensing.data.tables import LensTableRow, read_lens_table
from halfmode.lensing.simulation.datasets import Dataset, is_dataset
from halfmode.lensing.simulation.simulator import Simulation
from halfmode.runtime.checkpoint_store import compute_digest
from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import validate_input_not_reserved
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import warn_once

LensInputLike = StrPath | Dataset | Simulation | Observation | np.ndarray

# An exposure time up to this value is checked against the noise measured in the image.
MAX_SUSPECT_EXPOSURE_SECONDS = 30
# The limit on the predicted over the measured noise rms. Drizzling reduces the rms by less than this factor.
MAX_SHOT_NOISE_RATIO = 3
# The overrides that an `Observation` accepts, and the additional ones that an array accepts.
_LENS_OVERRIDE_KEYS = "z_lens", "z_source", "theta_E", "column", "row", "lens_light_subtracted"
_ARRAY_OVERRIDE_KEYS = "pixel_scale", "psf", "filter", "instrument", "zero_point"
_FITS_KEYWORD_BY_FIELD = {"z_lens": "ZLENS", "z_source": "ZSOURCE", "theta_E": "THETA_E"}


@dataclass(frozen=True)
class ObservedLens:
    """A lens image. `table_row` is completed from the header, and `centre` is the (row, column) in `observation`."""

    table_row: LensTableRow
    observation: Observation
    centre: tuple[float, float]


@dataclass(frozen=True)
class LensFile:
    """An open lens image whose pixels have not been read. `table_row` is completed from the header."""

    table_row: LensTableRow
    image: TelescopeImage

    def validate_required_fields(self, *names: str) -> None:
        """Raise `InputError` if any of the fields `names` is unset in `table_row`."""
        if missing := [name for name in names if getattr(self.table_row, name) is None]:
            is_placeholder = "exposure" in missing and self.image.header.get_number("EXPTIME") == 1
            note = " (its EXPTIME of 1 is a placeholder)" if is_placeholder else ""
            raise InputError(
                f"{self.table_row.name}: {self.image.name} does not give {', '.join(missing)}{note}; "
                f"add {'them as columns' if len(missing) > 1 else 'it as a column'} of a table, "
                f"or with --set {missing[0]}=VALUE"
            )

    @property
    def electron_zero_point(self) -> float | None:
        """The AB magnitude of 1 e⁻/s: from the user, or else the header, or else the matching built-in instrument."""
        zero_point = self.table_row.electron_zero_point or self.image.flux_scale.electron_zero_point
        if zero_point is None and (builtin := find_builtin_instrument(self.image.instrument, self.image.filter)):
            _, instrument = builtin
            assert isinstance(instrument.zero_point, float)
            return instrument.zero_point
        return zero_point

    @property
    def centre(self) -> tuple[float, float]:
        """The lens centre as (row, column) in the file. The default is the centre of the image."""
        row_count, column_count = self.image.shape[-2:]
        position = self._find_specified_centre()
        if position is None:
            return (row_count - 1) / 2, (column_count - 1) / 2
        row, column = position
        if not (-0.5 <= row < row_count and -0.5 <= column < column_count):
            raise InputError(
                f"{self.table_row.name}: the centre, at column {column:.1f} and row {row:.1f}, "
                f"lies outside the image's {column_count}×{row_count} pixels"
            )
        return position

    def _find_specified_centre(self) -> tuple[float, float] | None:
        """Return (row, column) from the table's pixel or sky coordinates, or else from LENSROW and LENSCOL."""
        table_row, header = self.table_row, self.image.header
        if table_row.row is not None and table_row.column is not None:
            return table_row.row, table_row.column
        if table_row.ra is not None and header.wcs is not None and header.wcs.has_celestial:
            from astropy.coordinates import SkyCoord

            column, row = SkyCoord(table_row.ra, table_row.dec, unit="deg").to_pixel(header.wcs)
            return float(row), float(column)
        if table_row.ra is not None:
            warn_once("ra and dec are ignored for images with no WCS; set column and row if a lens is off centre")
        row, column = header.get_number("LENSROW"), header.get_number("LENSCOL")
        return None if row is None or column is None else (row, column)

    def read_cutout(self, width_arcsec: float) -> ObservedLens:
        """Read a square of side `width_arcsec` around the lens, clipped to the image."""
        self.validate_required_fields("pixel_scale")
        assert self.table_row.pixel_scale is not None
        row, column = self.centre
        half_width = min(width_arcsec / 2 / self.table_row.pixel_scale, max(self.image.shape))
        observation = self.image.read_observation(
            self.image.get_window((row, column), half_width), self.electron_zero_point
        )
        observation = replace(observation, name=self.table_row.name)
        _validate_exposure(observation)
        origin_column, origin_row = observation.origin
        return ObservedLens(self.table_row, observation, (row - origin_row, column - origin_column))


def _validate_exposure(observation: Observation) -> None:
    """Reject a short exposure time that implies far more noise than is measured, as when 2,200 is read as 2.2."""
    if observation.exposure is None or observation.gain is None or observation.exposure > MAX_SUSPECT_EXPOSURE_SECONDS:
        return
    if (
        np.isfinite(observation.noise).any()
        and (noise_ratio := compute_shot_noise_ratio(observation.pixels, observation.gain)) > MAX_SHOT_NOISE_RATIO
    ):
        raise InputError(
            f"{observation.name}: an exposure of {observation.exposure:g} s "
            f"implies {noise_ratio:.0f} times the measured noise; "
            "set exposure in seconds, with no thousands separator"
        )


def _get_header_overrides(table_row: LensTableRow) -> Stated:
    return Stated(**{field.name: getattr(table_row, field.name) for field in fields(Stated)})


@contextmanager
def open_lens(table_row: LensTableRow) -> Iterator[LensFile]:
    """Open the image of `table_row`, and fill the row's unset fields from the header."""
    with open_image(table_row.image, _get_header_overrides(table_row)) as image:
        header_values: dict[str, object] = {
            name: image.header.get_number(keyword) for name, keyword in _FITS_KEYWORD_BY_FIELD.items()
        }
        header_values |= {name: getattr(image, name) for name in ("pixel_scale", "exposure", "filter", "instrument")}
        header_values["unit"] = get_header_unit(image.header)
        user_values = table_row.model_dump(exclude_none=True)
        user_values["lens_light_subtracted"] |= image.extension.label == "lens_light_subtracted"
        yield LensFile(LensTableRow.parse(header_values, user_values, origin=str(table_row.image)), image)


def read_lens(table_row: LensTableRow, width_arcsec: float) -> ObservedLens:
    """Read a square of side `width_arcsec` around a lens. The pixel scale is the only required metadata."""
    with open_lens(table_row) as file:
        return file.read_cutout(width_arcsec)


@dataclass(frozen=True)
class LensInput:
    """A lens that is read on demand. `key` is a digest of everything that the result of `read` depends on."""

    name: str
    key: str
    read: Callable[[], ObservedLens]


def as_list(inputs: object) -> list[Any]:
    """Convert a list or a tuple to a list, and wrap any other value in one."""
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def resolve_input(lens_input: LensInputLike) -> Dataset | Simulation | Observation | np.ndarray | Path:
    """Open a dataset's path as a `Dataset`, and convert the path of an image or a table to a `Path`."""
    if isinstance(lens_input, Dataset | Simulation | Observation | np.ndarray):
        return lens_input
    return Dataset.open(lens_input) if is_dataset(lens_input) else Path(lens_input)


def as_image_stack(lens_input: Simulation | np.ndarray) -> np.ndarray:
    """Return the images of `lens_input`, adding a leading axis to a single 2-D image."""
    images = np.asarray(lens_input.images if isinstance(lens_input, Simulation) else lens_input)
    return images[None] if images.ndim == 2 else images


def iterate_lens_inputs(inputs: Sequence[LensInputLike], overrides: Mapping[str, Any]) -> Iterator[LensInput]:
    """Yield one `LensInput` per lens in `inputs`. `overrides` supplies fields of `LensTableRow`."""
    hash_file = cache(hash_image_file)  # all rows of a table may refer to one large mosaic
    for lens_input in map(resolve_input, inputs):
        if isinstance(lens_input, Observation):
            yield _build_observation_input(lens_input, overrides, _LENS_OVERRIDE_KEYS)
        elif isinstance(lens_input, Dataset):
            yield from _iterate_dataset_inputs(lens_input, overrides, hash_file)
        elif isinstance(lens_input, Path):
            yield from _iterate_file_inputs(lens_input, overrides, hash_file)
        else:
            yield from _iterate_array_inputs(lens_input, overrides)


def _iterate_dataset_inputs(
    dataset: Dataset, overrides: Mapping[str, Any], hash_file: Callable[[Path], str]
) -> Iterator[LensInput]:
    _validate_override_keys(overrides, (), f"the dataset {dataset.path}")
    file_hash, dataset = hash_file(dataset.path), replace(dataset, path=dataset.path.absolute())
    psf_file = dataset.config.instrument.psf_file
    psf_hashes = [] if psf_file is None else [hash_file(Path(psf_file))]
    for row in range(len(dataset)):
        key = compute_digest(file_hash, dataset.path.name, row, *psf_hashes)
        yield LensInput(f"{dataset.path.name}[{row}]", key, partial(_read_dataset_row, dataset, row))


def _iterate_file_inputs(
    input_path: Path, overrides: Mapping[str, Any], hash_file: Callable[[Path], str]
) -> Iterator[LensInput]:
    """The key uses each file's name and contents in place of its path, so it is independent of the directory."""
    for table_row in read_lens_table(input_path.absolute(), overrides):
        paths = {name: value.absolute() for name, value in table_row if isinstance(value, Path)}
        image_files = list_input_files(table_row.image, _get_header_overrides(table_row))
        files = {name: Path(path).absolute() for name, path in image_files.items()} | paths
        key_fields = {**dict(table_row), **{name: (path.name, hash_file(path)) for name, path in files.items()}}
        read = partial(read_lens, table_row.model_copy(update=paths), compute_field_width(table_row.theta_E))
        yield LensInput(table_row.name, compute_digest(key_fields), read)


def hash_image_file(path: Path) -> str:
    """Return the SHA-1 of the file, or "" if it is missing or unreadable. An extension selector is ignored."""
    path, _ = split_extension_selector(path)
    validate_input_not_reserved(path)
    if not (path.is_file() and os.access(path, os.R_OK)):
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def _validate_override_keys(overrides: Mapping[str, Any], allowed_keys: Sequence[str], input_name: str) -> None:
    for key in overrides:
        if key.lower() not in map(str.lower, allowed_keys):
            reason = (
                f"it accepts {', '.join(allowed_keys)}" if allowed_keys else "it stores all the metadata of its lenses"
            )
            raise InputError(f"{key} cannot be set for {input_name}: {reason}")


def _read_dataset_row(dataset: Dataset, row: int) -> ObservedLens:
    (observation,) = dataset.observations([row])
    parameters = dataset.read(slice(row, row + 1)).parameters
    metadata = {name: float(parameters[name][0]) for name in ("z_lens", "z_source")}
    return _build_observed_lens(observation, metadata | {"lens_light_subtracted": dataset.config.lens_light is None})


def _build_observed_lens(observation: Observation, metadata: Mapping[str, Any]) -> ObservedLens:
    """Wrap an in-memory `observation`. `column` and `row` in `metadata` are pixel coordinates in its file."""
    table_row = LensTableRow.parse(
        {"name": observation.name, "image": observation.name}, metadata, origin=observation.name
    )
    row_count, column_count = observation.pixels.shape
    if table_row.row is None or table_row.column is None:
        return ObservedLens(table_row, observation, ((row_count - 1) / 2, (column_count - 1) / 2))
    origin_column, origin_row = observation.origin
    return ObservedLens(table_row, observation, (table_row.row - origin_row, table_row.column - origin_column))


def _build_observation_input(
    observation: Observation, metadata: Mapping[str, Any], allowed_keys: Sequence[str]
) -> LensInput:
    _validate_override_keys(metadata, allowed_keys, observation.name)
    lens = _build_observed_lens(observation, metadata)
    key_fields = [
        hashlib.sha1(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else value
        for value in vars(observation).values()
    ]
    return LensInput(
        observation.name,
        compute_digest(key_fields, dict(lens.table_row)),
        partial(_build_observed_lens, observation, metadata),
    )


def _iterate_array_inputs(lens_input: Simulation | np.ndarray, overrides: Mapping[str, Any]) -> Iterator[LensInput]:
    images = as_image_stack(lens_input)
    table_row = LensTableRow.parse({"name": "the array", "image": "the array"}, overrides, origin="the array")
    if table_row.pixel_scale is None:
        raise InputError(
            "an array does not give pixel_scale; add it and psf or filter to overrides, "
            "or pass the result of halfmode.observe or Simulator.observations"
        )
    observe_options: dict[str, Any] = {
        name: getattr(table_row, name) for name in ("zero_point", "filter", "instrument")
    }
    psf = None if table_row.psf is None else read_psf_image(table_row.psf, pixel_scale=table_row.pixel_scale)
    for row, pixels in enumerate(images):
        parameters = lens_input.parameters if isinstance(lens_input, Simulation) else {}
        metadata = {name: float(parameters[name][row]) for name in ("z_lens", "z_source") if name in parameters}
        observation = observe(pixels, table_row.pixel_scale, name=f"image {row}", psf=psf, **observe_options)
        yield _build_observation_input(
            observation, metadata | dict(overrides), (*_LENS_OVERRIDE_KEYS, *_ARRAY_OVERRIDE_KEYS)
        )
