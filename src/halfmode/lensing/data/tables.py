"""Read and validate lens tables: one row per observed lens, with its files and its metadata."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from halfmode.runtime.errors import InputError
from halfmode.runtime.settings import Settings
from halfmode.runtime.tables import TableRow, read_rows

MAX_LENS_COUNT = 200_000
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_PATH_FIELDS = "image", "noise", "weight", "psf", "mask", "fit_config"
_TEXT_FIELDS = (
    "name",
    "unit",
    "filter",
    "instrument",
    "lens_light_subtracted",
    "mask_use",
    "ra",
    "dec",
    "multiband_group",
)
_COLUMN_ALIASES = {"center_x": "column", "center_y": "row"}

# `suggest_field` removes these words from a column name, and matches the remainder against `_SYNONYM_PATTERNS`.
_IGNORED_WORDS = {"file", "filename", "fname", "path", "name", "map", "fits", "img", "image", "frame", "of"}
_UNIT_WORDS = {"pix", "px", "pixels", "arcsec", "deg", "sec", "seconds", "j2000"}
_CENTRE_PATTERN = r"(lens)?(c|0|cen|cent|center|centre|centroid|pos|position|lens|pixel|pix)?"
_SYNONYM_PATTERNS = {
    "column": rf"{_CENTRE_PATTERN}(x|col|column){_CENTRE_PATTERN}",
    "row": rf"{_CENTRE_PATTERN}(y|row){_CENTRE_PATTERN}",
    "ra": rf"{_CENTRE_PATTERN}(ra|radeg|raj2000|rightascension){_CENTRE_PATTERN}",
    "dec": rf"{_CENTRE_PATTERN}(dec|decdeg|dej2000|decj2000|declination){_CENTRE_PATTERN}",
    "mask": r"(bad|badpixel|pixel)?(masks?|msk)",
    "psf": r"e?psfs?|psf(model|kernel)|kernel",
    "noise": r"noise|rms|err|error|var|variance",
    "weight": r"weights?|wht|wgt|ivar|invvar",
    "z_lens": r"(z|redshift)(l|d|lens|deflector|fg)|(lens|deflector)(z|redshift)",
    "z_source": r"(z|redshift)(s|src|source|bg)|(source|src)(z|redshift)",
    "theta_e": r"theta(e|ein|einstein)|einsteinradius|rein",
    "pixel_scale": r"(pix|pixel|plate)(scale|scl|size)",
    "unit": r"b?units?|fluxunits?",
    "zero_point": r"(ab|mag)?(zp|zpt|zeropoint)|magzero",
    "exposure": r"t?(exp|exposure)(time)?",
    "filter": r"filters?|band|passband|bandpass",
    "lens_light_subtracted": r"(lens)?(light)?subtracted",
    "fit_config": r"fit(config|configuration|settings)",
    "multiband_group": r"(multi)?bandgroup",
}


class LensTableRow(Settings):
    """The files and metadata of one observed lens.

    The lens centre is either the zero-based `column` and `row`, or `ra` and `dec` in degrees. `theta_E` and
    `pixel_scale` are in arcsec, and `exposure` in seconds. `zero_point` is the AB magnitude of a pixel value of 1, and
    `electron_zero_point` that of 1 e⁻/s. `mask_use` is the mask value of the pixels to use. `fit_config` is the lens's
    fit config file, and rows with the same `multiband_group` are bands of one lens.
    """

    name: str
    image: Path
    z_lens: float | None = None
    z_source: float | None = None
    theta_E: float | None = Field(None, gt=0, lt=1000)
    column: float | None = Field(None, allow_inf_nan=False)
    row: float | None = Field(None, allow_inf_nan=False)
    ra: float | None = Field(None, ge=-360, le=360)
    dec: float | None = Field(None, ge=-90, le=90)
    noise: Path | None = None
    weight: Path | None = None
    psf: Path | None = None
    mask: Path | None = None
    mask_use: bool | None = None
    lens_light_subtracted: bool = False
    pixel_scale: float | None = Field(None, gt=1e-4, le=10)
    unit: str | None = None
    zero_point: float | None = Field(None, gt=0, lt=50)
    electron_zero_point: float | None = Field(None, gt=0, lt=50)
    exposure: float | None = Field(None, gt=0, allow_inf_nan=False)
    filter: str | None = None
    instrument: str | None = None
    fit_config: Path | None = None
    multiband_group: str | None = None

    @field_validator("ra", "dec", mode="before")
    @classmethod
    def _parse_angle(cls, angle: object, info: ValidationInfo) -> object:
        """Convert a sexagesimal string to degrees. A sexagesimal `ra` is in hours unless it contains "d"."""
        if not isinstance(angle, str):
            return angle
        text = angle.strip().replace(",", ".").replace("−", "-")
        if not re.search(r"\d[:hd ]", text):
            return text
        from astropy.coordinates import Angle

        return Angle(text, "hourangle" if info.field_name == "ra" and "d" not in text else "deg").degree

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.z_lens is not None and self.z_source is not None and not 0 < self.z_lens < self.z_source < 15:
            raise ValueError(
                f"z_lens is {self.z_lens} and z_source is {self.z_source}; expected 0 < z_lens < z_source < 15"
            )
        if self.z_lens is not None and not 0 < self.z_lens < 15:
            raise ValueError(f"z_lens is {self.z_lens}; give one above 0 and below 15, or leave it blank")
        if (self.column is None) != (self.row is None):
            raise ValueError(
                f"column (center_x) is {self.column} and row (center_y) is {self.row}; set both or neither"
            )
        if (self.ra is None) != (self.dec is None):
            raise ValueError(f"ra is {self.ra} and dec is {self.dec}; set both or neither")
        if self.mask is not None and self.mask_use is None:
            raise ValueError(
                "a mask needs mask_use: 1 to use its non-zero pixels or the inside of its regions, or 0 to use the rest"
            )
        return self


_FIELD_BY_COLUMN = {name.lower(): name for name in LensTableRow.model_fields} | _COLUMN_ALIASES


def read_lens_table(path: Path, defaults: Mapping[str, Any]) -> list[LensTableRow]:
    """Read a lens table, or treat an image file as a table of one row. `defaults` fill blank cells."""
    defaults = {_FIELD_BY_COLUMN.get(key.strip().lower(), key): value for key, value in defaults.items()}
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return [LensTableRow.parse({"name": path.name, "image": path}, defaults, origin=str(path))]
    rows = read_rows(path, required=["image"], optional=_FIELD_BY_COLUMN)
    if len(rows) > MAX_LENS_COUNT:
        raise InputError(f"{path} has {len(rows):,} lenses, past the limit of {MAX_LENS_COUNT:,}; split it")
    _validate_column_names(path, {column for row in rows for column in row.cells})
    parsed_rows = [_parse_row(row) for row in rows]
    lenses = [
        LensTableRow.parse(defaults, row_values, origin=f"{path}, line {row.line_number}")
        for row, row_values in zip(rows, parsed_rows, strict=True)
    ]
    _validate_defaults_take_effect(path, defaults, parsed_rows, lenses)
    lens_names: set[str] = set()
    for row, lens in zip(rows, lenses, strict=True):
        if lens.name in lens_names:
            raise row.build_error(f"the lens '{lens.name}' is listed twice, and would count twice")
        lens_names.add(lens.name)
    return lenses


def suggest_field(column: str, existing_columns: Collection[str]) -> str | None:
    """Return the field for which `column` appears to be a synonym, unless that field is in `existing_columns`."""
    words = [word for word in re.split(r"[\W_]+", column) if word not in _IGNORED_WORDS | _UNIT_WORDS]
    normalised_name = re.sub(r"(file(name)?|path|map)$", "", "".join(words))
    matching_fields = (field for field, pattern in _SYNONYM_PATTERNS.items() if re.fullmatch(pattern, normalised_name))
    return next((field for field in matching_fields if field not in existing_columns), None)


def _validate_column_names(path: Path, columns: set[str]) -> None:
    """Reject a column that would be ignored although it appears to be a synonym of a field."""
    existing_columns = {_COLUMN_ALIASES.get(column, column) for column in columns}
    for column in sorted(columns - set(_FIELD_BY_COLUMN)):
        if field := suggest_field(column, existing_columns):
            raise InputError(
                f"{path}: the column '{column}' would be ignored; name it '{_FIELD_BY_COLUMN[field]}', "
                f"or 'my_{column}' if it contains unrelated data"
            )


def _validate_defaults_take_effect(
    path: Path, defaults: Mapping[str, Any], parsed_rows: Sequence[Mapping[str, Any]], lenses: Sequence[LensTableRow]
) -> None:
    """Reject a default that every row overrides, unless all rows have that same value."""
    for key, value in defaults.items():
        if all(key in row_values for row_values in parsed_rows) and any(getattr(lens, key) != value for lens in lenses):
            raise InputError(
                f"{key}={value} would have no effect: every row of {path} sets {key}, which overrides it; "
                "change the table, or remove the setting"
            )


def _parse_row(row: TableRow) -> dict[str, Any]:
    if "image" not in row.cells:
        raise row.build_error("the image is missing")
    values: dict[str, Any] = {"name": Path(row.cells["image"]).name}
    for column, text in row.cells.items():
        if _COLUMN_ALIASES.get(column) in row.cells:
            raise row.build_error(f"{column} and {_COLUMN_ALIASES[column]} are synonyms; remove one")
        field = _FIELD_BY_COLUMN.get(column)
        if field in _PATH_FIELDS:
            values[field] = row.get_path(column)
        elif field in _TEXT_FIELDS:
            values[field] = text
        elif field is not None:
            values[field] = row.get_number(column)
    return values
