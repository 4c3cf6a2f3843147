"""AREPO's HDF5 snapshots and group catalogues, in one file or in numbered chunks.

The units declared in the header and on each field are validated: only AREPO's default cosmological units are accepted.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from halfmode.galaxies.particles import Frame
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors

MOCK_SUITE_ATTRIBUTE = "HalfmodeStandIn"
_KPC_IN_CM, _CODE_MASS_IN_G, _KM_IN_CM = 3.085678e21, 1.989e43, 1e5
_UNIT_REMEDY = "convert the values yourself, and pass arrays through the API"
# Expected values of header attributes, under the lower-case names of AREPO and Gadget, GIZMO, and SWIFT.
_HEADER_UNITS = {
    **dict.fromkeys(("unitlength_in_cm", "unitlength_in_cgs", "unit length in cgs (u_l)"), _KPC_IN_CM),
    **dict.fromkeys(("unitmass_in_g", "unitmass_in_cgs", "unit mass in cgs (u_m)"), _CODE_MASS_IN_G),
    **dict.fromkeys(("unitvelocity_in_cm_per_s", "unitvelocity_in_cgs"), _KM_IN_CM),
    "hubble": 0.1,
}


@dataclass(frozen=True)
class _Unit:
    """A unit whose physical value is `cgs` × a^`a_power` × h^`h_power`. `text_pattern` matches its written forms."""

    name: str
    cgs: float
    a_power: int
    h_power: int
    text_pattern: str


# Keyed by a regular expression for the field's name.
_FIELD_UNITS = {
    r"Coordinates|Pos$|Hsml$|_R_": _Unit("comoving kpc/h", _KPC_IN_CM, 1, -1, r"(c|comoving)?kpc(cm)?/h"),
    r"Mass|_M_": _Unit("1e10 M☉/h", _CODE_MASS_IN_G, 0, -1, r"(1e|10)10(msun|msol|solmass|m☉)/h"),
    r"/Density$": _Unit("1e10 M☉/h per (comoving kpc/h)³", _CODE_MASS_IN_G / _KPC_IN_CM**3, -3, 2, r".*10.*kpc.*h.*"),
    r"InternalEnergy$": _Unit("(km/s)²", _KM_IN_CM**2, 0, 0, r"km2?/s2"),
    r"FormationTime$": _Unit("scale factors", 1, 0, 0, r"a|scalefactor|dimensionless"),
}


def _is_different(attribute: object, expected: float) -> bool:
    """Return whether the first element of `attribute` differs from `expected` by more than 1%."""
    return not np.isclose(float(np.ravel(np.asarray(attribute))[0]), expected, rtol=1e-2, atol=0)


def validate_header_units(path: Path, attributes: Mapping[str, object]) -> None:
    """Raise `InputError` if the header declares non-default units, or a non-cosmological simulation."""
    lowercase_attributes = {name.lower(): value for name, value in attributes.items()}
    for name, value in attributes.items():
        if name.lower() in _HEADER_UNITS and _is_different(value, _HEADER_UNITS[name.lower()]):
            raise InputError(f"{path}: {name} = {value} does not match kpc/h, 1e10 M☉/h and km/s; {_UNIT_REMEDY}")
    if not _is_different(lowercase_attributes.get("comovingintegrationon", 1), 0):
        raise InputError(f"{path} is not cosmological (ComovingIntegrationOn is 0); {_UNIT_REMEDY}")
    if "redshift" in lowercase_attributes and "time" in lowercase_attributes:
        scale_factor = 1 / (1 + np.ravel(np.asarray(lowercase_attributes["redshift"], float))[0])
        if _is_different(lowercase_attributes["time"], scale_factor):
            raise InputError(
                f"{path} is not cosmological (its Time is not the scale factor of its Redshift); {_UNIT_REMEDY}"
            )


def validate_field_units(path: Path, field: str, attributes: Mapping[str, object]) -> None:
    """Raise `InputError` if the `attributes` of `field` declare a unit other than the expected one."""
    unit = next((unit for pattern, unit in _FIELD_UNITS.items() if re.search(pattern, field)), None)
    lowercase_attributes = {name.lower(): value for name, value in attributes.items()}
    # IllustrisTNG writes to_cgs = 0 for a field without unit information.
    if unit is None or not _is_different(lowercase_attributes.get("to_cgs", 1), 0):
        return
    expected_values = {
        **dict.fromkeys(("to_cgs", "cgsconversionfactor"), unit.cgs),
        **dict.fromkeys(("a_scaling", "aexp-scale-exponent", "a-scale exponent"), unit.a_power),
        **dict.fromkeys(("h_scaling", "h-scale-exponent", "h-scale exponent"), unit.h_power),
    }
    for name, value in lowercase_attributes.items():
        has_wrong_value = name in expected_values and _is_different(value, expected_values[name])
        has_wrong_text = name in ("unit", "units") and not re.fullmatch(
            rf"|code.*|{unit.text_pattern}", _normalise_unit_text(value)
        )
        if has_wrong_value or has_wrong_text:
            raise InputError(f"{path}: {field} has {name} = {value}, so it is not in {unit.name}; {_UNIT_REMEDY}")


def _normalise_unit_text(unit: object) -> str:
    text = unit.decode() if isinstance(unit, bytes) else str(unit)
    return re.sub(r"[\s_^*(){}+]", "", text.lower())


def find_numbered_chunks(path: Path, suffix_pattern: str) -> dict[int, Path]:
    """For `name.3.hdf5`, return {K: `name.K.hdf5`} in its directory, by ascending K. Otherwise return {0: path}."""
    match = re.fullmatch(rf"(.+)\.\d+\.{suffix_pattern}", path.name)
    if match is None or not path.exists():
        return {0: path}
    chunk_pattern = re.compile(rf"{re.escape(match[1])}\.(\d+)\.{suffix_pattern}")
    chunks = {
        int(chunk_match[1]): candidate
        for candidate in list_parent_directory(path)
        if (chunk_match := chunk_pattern.fullmatch(candidate.name))
    }
    return dict(sorted(chunks.items()))


def list_parent_directory(path: Path) -> list[Path]:
    """List the parent directory with `path` last, so that it takes precedence over its gzipped or unzipped copy."""
    return [*sorted(path.parent.iterdir()), path]


@contextmanager
def _open_chunk(path: Path) -> Iterator[h5py.File]:
    with translate_read_errors(path, "an AREPO file in HDF5"):
        try:
            with h5py.File(path, "r") as file:
                yield file
        except (AttributeError, OverflowError) as error:  # h5py raises these for some corrupt files
            raise OSError(error) from error


def _read_attributes(file: h5py.File) -> dict[str, Any]:
    sections = (file[name] for name in ("Units", "Parameters", "Header") if name in file)
    return {name: value for section in sections for name, value in section.attrs.items()}


@dataclass(frozen=True)
class ArepoOutput:
    """A snapshot or group catalogue. `shapes` maps a field, such as "PartType4/Masses", to its shape in each chunk.

    Row counts come from the shapes, because tools that rewrite files leave stale counts in the header.
    """

    path: Path
    chunks: dict[int, Path]
    attributes: dict[str, Any]
    shapes: dict[str, dict[Path, tuple[int, ...]]]

    @classmethod
    def open(cls, path: Path, groups: tuple[str, ...]) -> Self:
        """Index the datasets in the HDF5 `groups`. `path` is the file, any one chunk, or the directory of chunks."""
        first_chunk = min(path.glob("*.hdf5"), default=None) if path.is_dir() else path
        if first_chunk is None:
            raise InputError(f"{path} contains no .hdf5 file")
        chunks = find_numbered_chunks(first_chunk, "hdf5")
        if path.is_dir() and len(chunks) < len(list(path.glob("*.hdf5"))):
            raise InputError(f"{path} contains several outputs; specify one file")
        attributes: dict[str, Any] = {}
        shapes: dict[str, dict[Path, tuple[int, ...]]] = {}
        for chunk in chunks.values():
            with _open_chunk(chunk) as file:
                chunk_attributes = _read_attributes(file)
                attributes = attributes or chunk_attributes
                if "Time" in chunk_attributes and not np.array_equal(
                    chunk_attributes["Time"], attributes.get("Time", ())
                ):
                    raise InputError(
                        f"{chunk} has a different Time from the other chunks; move it to another directory"
                    )
                for group in set(groups) & set(file):
                    for name, item in file[group].items():
                        if isinstance(item, h5py.Dataset) and item.ndim:
                            shapes.setdefault(f"{group}/{name}", {})[chunk] = item.shape
        return cls(path, chunks, attributes, shapes)

    def __contains__(self, field: str) -> bool:
        return field in self.shapes

    def get_scalar_attribute(self, name: str, default: float | None = None) -> float:
        """Return the header attribute `name`. Without a `default`, a missing attribute raises `InputError`."""
        if name not in self.attributes and default is None:
            raise InputError(f"{self.path}: its Header has no {name}")
        with translate_read_errors(self.path, f"an AREPO file with a number in {name}"):
            return float(np.ravel(self.attributes.get(name, default or 0))[0])

    @property
    def expected_chunk_count(self) -> int:
        """The chunk count in the header, raised if the indices of the chunks present imply more."""
        snapshot_file_count = self.get_scalar_attribute("NumFilesPerSnapshot", 1)
        header_count = int(np.nan_to_num(self.get_scalar_attribute("NumFiles", snapshot_file_count)))
        return max(header_count, max(self.chunks) + 1) if len(self.chunks) > 1 else header_count

    @property
    def is_mock(self) -> bool:
        return MOCK_SUITE_ATTRIBUTE in self.attributes

    def get_unit_system(self) -> Frame:
        """Validate the header's units, and return its cosmology, scale factor and box size."""
        with translate_read_errors(self.path, "an AREPO file with numbers for its units"):
            validate_header_units(self.path, self.attributes)
        hubble, omega_matter, scale_factor = [
            self.get_scalar_attribute(name) for name in ("HubbleParam", "Omega0", "Time")
        ]
        try:
            return Frame(hubble, omega_matter, scale_factor, self.get_scalar_attribute("BoxSize", 0) or None)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def count_rows(self, field: str) -> int:
        """Count the rows of `field` in all chunks. A missing field has 0."""
        return sum(shape[0] for shape in self.shapes.get(field, {}).values())

    def read_field(self, field: str, rows: range | None = None, column_count: int | None = None) -> np.ndarray:
        """Read `rows` of `field`, indexed across all chunks, as float64 of shape (N,) or (N, column_count)."""
        if field not in self:
            raise InputError(f"{self.path} has no {field}")
        rows = range(self.count_rows(field)) if rows is None else rows
        if rows.start < 0 or rows.stop > self.count_rows(field):
            raise InputError(f"{self.path}: {field} has {self.count_rows(field):,} rows; {rows.stop:,} are needed")
        row_shape = () if column_count is None else (column_count,)
        blocks, chunk_offset = [np.empty((0, *row_shape))], 0
        for chunk, shape in self.shapes[field].items():
            if shape[1:] != row_shape:
                raise InputError(f"{chunk}: {field} has the unexpected shape {shape}")
            start, stop = max(rows.start - chunk_offset, 0), min(rows.stop - chunk_offset, shape[0])
            if start < stop:
                with _open_chunk(chunk) as file, np.errstate(invalid="ignore"):
                    validate_field_units(chunk, field, file[field].attrs)
                    blocks.append(file[field][start:stop].astype(float))
            chunk_offset += shape[0]
        values = np.concatenate(blocks)
        if not np.isfinite(values).all():
            raise InputError(f"{self.path}: {field} contains values that are not finite")
        return values
