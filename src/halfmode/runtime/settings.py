"""Validated, frozen settings, read from TOML files and `KEY=VALUE` overrides."""

import copy
import json
import math
import reprlib
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.inputs import translate_read_errors

# Keyed by a prefix of pydantic's error type. The placeholders are filled from the error's context.
_EXPECTED_VALUE_TEMPLATES = {
    "greater_than_equal": "at least {ge:g}",
    "greater_than": "above {gt:g}",
    "less_than_equal": "at most {le:g}",
    "less_than": "below {lt:g}",
    "too_long": "a list no longer than {max_length}",
    "too_short": "a list no shorter than {min_length}",
    "literal": "{expected}",
    "finite": "a finite number",
    "float": "a number",
    "int": "an integer",
    "bool": "true or false",
    "string": "a string",
    "path": "the path of a file",
    "tuple": "a list in square brackets",
    "list": "a list in square brackets",
    "dict": "a table of keys",
    "model": "a section of keys",
}
_SCALAR_TYPE_NAMES = "bool", "int", "float", "str"


def format_validation_error(error: ValidationError) -> str:
    """Format the first invalid key and its expected value. The errors of a union's member types are joined."""
    errors = error.errors()
    first_error = errors[0]
    key, input_text = _get_error_key(first_error), _format_input_value(first_error["input"])
    if first_error["type"] == "value_error":
        reason = str(first_error["ctx"]["error"])
    elif first_error["type"] == "missing":
        reason = (
            f"{input_text} has too few values" if isinstance(first_error["loc"][-1], int) else "a value is required"
        )
    else:
        alternatives = [
            _describe_expected_value(details)
            for details in errors
            if _get_error_key(details) == key and details["input"] is first_error["input"]
        ]
        expected = " or ".join(dict.fromkeys(alternatives or [_describe_expected_value(first_error)]))
        reason = f"must be {expected}, not {input_text}"
    return f"{key}: {reason}" if key else reason


def _get_error_key(error: ErrorDetails) -> str:
    """Return the dotted key of `error`, without the list indices and union member names in pydantic's location."""
    names = [component for component in error["loc"] if isinstance(component, str)]
    return ".".join(name for name in names if name.isidentifier() and name not in _SCALAR_TYPE_NAMES)


def _describe_expected_value(error: ErrorDetails) -> str:
    template = next(
        (
            template
            for type_prefix, template in _EXPECTED_VALUE_TEMPLATES.items()
            if error["type"].startswith(type_prefix)
        ),
        "a value of another type",
    )
    return template.format(**error.get("ctx", {}))


def _format_input_value(value: object) -> str:
    """Format `value` briefly, with booleans spelt as in TOML."""
    return json.dumps(value) if isinstance(value, bool) else reprlib.repr(value)


class Settings(BaseModel):
    """Base class of all settings. Keys and literal values are case-insensitive; unknown keys are rejected."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")
    # Keys with these suffixes may be infinite: a particle mass then means CDM, and a range is unbounded.
    infinite_key_suffixes: ClassVar[tuple[str, ...]] = ("_kev", "_range")

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_numeric_values(
        cls, raw_value: object, validate: Callable[[object], object], info: ValidationInfo
    ) -> object:
        """Reject NaN, infinity outside `infinite_key_suffixes`, and booleans that pydantic would coerce to numbers."""
        value = validate(raw_value)
        may_be_infinite = str(info.field_name).endswith(cls.infinite_key_suffixes)
        for item in _flatten_values(value):
            if isinstance(item, float) and (math.isnan(item) or (math.isinf(item) and not may_be_infinite)):
                raise ValueError(f"must be a finite number, not {item}")
        if not isinstance(value, bool) and any(isinstance(item, bool) for item in _flatten_values(raw_value)):
            raise ValueError("must be a number, not true or false")
        return value

    @model_validator(mode="before")
    @classmethod
    def _normalise_input(cls, data: object) -> object:
        return cls.normalise_spelling(data) if isinstance(data, Mapping) else data

    @classmethod
    def normalise_spelling(cls, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return `data` with its keys and literal values in the letter case of this class's declarations."""
        field_names = {name.lower(): name for name in cls.model_fields}
        normalised = {}
        for key, value in data.items():
            name = field_names.get(key.strip().lower())
            if name is None:
                raise ValueError(f"unknown key '{key}'; {suggest_name(key, field_names.values())}")
            if name in normalised:
                raise ValueError(f"'{name}' is given twice")
            normalised[name] = _normalise_literal(value, cls.model_fields[name].annotation)
        return normalised

    @classmethod
    def parse(
        cls, data: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, origin: str = "settings"
    ) -> Self:
        """Apply `overrides`, whose keys are dotted paths, to `data` and validate it. Errors start with `origin`."""
        try:
            return cls.model_validate(apply_overrides(data, overrides or {}))
        except ValidationError as error:
            raise InputError(f"{origin}: {format_validation_error(error)}") from None

    def replace(self, overrides: Mapping[str, Any] | None) -> Self:
        """Return a copy with `overrides` applied. Keys that were never set have their defaults recomputed."""
        return self.parse(self.to_explicit_dict(), overrides) if overrides else self

    def to_explicit_dict(self) -> dict[str, Any]:
        """Return the subset of `to_dict()` that was set explicitly."""
        return json.loads(self.model_dump_json(exclude_unset=True))

    def to_dict(self) -> dict[str, Any]:
        """Return all values as strict-JSON types, which `parse` accepts."""
        return json.loads(self.model_dump_json())


def _flatten_values(value: object) -> Iterator[object]:
    """Yield the leaves of nested lists and tuples, or a scalar itself."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten_values(item)
    else:
        yield value


def _normalise_literal(value: object, annotation: object) -> object:
    """Match a string to the choices of a `Literal` annotation, ignoring case and surrounding whitespace."""
    if not isinstance(value, str) or get_origin(annotation) is not Literal:
        return value
    return _match_case_insensitively(get_args(annotation), value.strip())


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file in UTF-8, with or without a byte-order mark."""
    with translate_read_errors(path, "TOML in UTF-8"):
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def format_toml(data: Mapping[str, Any]) -> str:
    """Format `data` as TOML. TOML has no null, so None values are omitted and take their defaults when read."""
    import tomlkit

    def fill_table(table: Any, values: Mapping[str, Any], depth: int) -> Any:
        for key, value in sorted(values.items(), key=lambda item: _is_section(item[1])):
            if isinstance(value, dict):
                nested_table = tomlkit.table() if depth == 0 and _is_section(value) else tomlkit.inline_table()
                table[key] = fill_table(nested_table, value, depth + 1)
            elif value is not None:
                table[key] = value
        return table

    return tomlkit.dumps(fill_table(tomlkit.document(), data, 0))


def _is_section(value: object) -> bool:
    """Return whether `value` is written as a `[section]`. A table of only lists, such as a prior, is written inline."""
    return isinstance(value, dict) and not all(isinstance(item, list) for item in value.values())


def apply_overrides(data: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `data` with `overrides`, whose keys are case-insensitive dotted paths."""
    merged = copy.deepcopy(dict(data))
    for dotted_key, value in overrides.items():
        *sections, leaf_key = dotted_key.split(".")
        table = merged
        for section in sections:
            key = _match_case_insensitively(table, section)
            if not isinstance(table.get(key), dict):
                table[key] = {}
            table = table[key]
        table[_match_case_insensitively(table, leaf_key)] = copy.deepcopy(value)
    return merged


def _match_case_insensitively(candidates: Iterable[str], key: str) -> str:
    """Return the candidate that equals `key` apart from case, or else `key`."""
    return next((candidate for candidate in candidates if candidate.lower() == key.lower()), key)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value that is not valid TOML is kept as a string."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"'{assignment}' is not of the form KEY=VALUE")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values
