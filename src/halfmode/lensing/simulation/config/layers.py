"""Read presets and config files, and resolve a config from its layers.

In increasing precedence, the layers are a preset, the named instrument and recipe, a file, and overrides. Validation
runs only after all are merged, so the defaults of one layer cannot mask an instrument or recipe that a later one
selects. Every key that the user sets either takes effect or raises an error that names what overrides it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from halfmode.lensing.simulation.config.ineffective_keys import (
    IneffectiveKeys,
    SourceKind,
    find_ineffective_galaxy_keys,
    find_ineffective_keys,
)
from halfmode.lensing.simulation.config.named_defaults import INSTRUMENT_DEFAULTS, NAMED_DEFAULTS, NamedDefaults
from halfmode.lensing.simulation.priors import Prior
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.settings import Settings, apply_overrides, read_toml

PRESET_DIRECTORY = Path(__file__).parent / "presets"
# Paths that are relative to the directory of the config file.
_PATH_KEYS = "instrument.psf_file", "galaxies.leave_out"
NULL_MARKER = "none"


def init(name: str) -> str:
    """Return the text of a preset, to save and edit as a config file.

    Args:
        name: A preset, such as "slacs" or "zhang2022".

    Returns:
        Commented TOML.
    """
    return get_preset_path(name, "a preset").read_text(encoding="utf-8")


def get_preset_path(name: str, expected: str) -> Path:
    """Return the file of the preset `name`. `expected` describes the valid values, for the error message."""
    preset_names = [path.stem for path in PRESET_DIRECTORY.glob("*.toml")]
    if name.lower() not in preset_names:
        raise InputError(f"'{name}' is not {expected}; {suggest_name(name, preset_names)}")
    return PRESET_DIRECTORY / f"{name.lower()}.toml"


def read_preset(path: Path) -> dict[str, Any]:
    """Read a preset as nested sections, merged recursively over its parent preset."""
    parent_path, values = read_config_file(path)
    return apply_overrides({} if parent_path is None else read_preset(parent_path), values)


def read_config_file(path: Path) -> tuple[Path | None, dict[str, Any]]:
    """Return (path of the parent preset or None, values by dotted key). An empty section has the value {}."""
    values: dict[str, Any] = {}
    original_keys: dict[str, str] = {}
    for key, value in flatten_sections(read_toml(path)):
        if key.lower() in original_keys:
            raise InputError(f"{path}: {key} is set twice; remove one")
        is_path = key.lower() in _PATH_KEYS and isinstance(value, str) and value.lower() != NULL_MARKER
        values[key] = str(path.parent / Path(value).expanduser()) if is_path else value
        original_keys[key.lower()] = key
    if not values:
        raise InputError(f"{path} is empty; `halfmode init PRESET` prints a config to start from")
    if "preset" not in original_keys:
        return None, values
    return get_preset_path(
        str(values.pop(original_keys["preset"])), f"a preset, but is the value of preset in {path}"
    ), values


def flatten_sections(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each key of each section. A prior is also a table, but is not flattened."""
    for name, value in table.items():
        if isinstance(value, Mapping) and value and not _is_prior(value):
            yield from ((f"{name.strip()}.{key.strip()}", section_value) for key, section_value in value.items())
        else:
            yield name.strip(), value


def _is_prior(table: Mapping[str, Any]) -> bool:
    return {key.lower() for key in table} <= set(Prior.model_fields)


@cache
def load_preset_files() -> list[dict[str, Any]]:
    """Load the values in each preset's file, without inherited ones, by lower-case dotted key."""
    return [
        {key.lower(): value for key, value in read_config_file(path)[1].items()}
        for path in PRESET_DIRECTORY.glob("*.toml")
    ]


@dataclass(frozen=True)
class ConfigLayer:
    """The values from one file or one set of overrides.

    `overrides` is keyed by dotted path, and applied in order. `values` has the same values by lower-case `section.key`.
    """

    overrides: Mapping[str, Any]
    values: Mapping[str, Any]

    @classmethod
    def from_overrides(cls, raw_overrides: Mapping[str, Any]) -> Self:
        """Build a layer, converting the string "none" to None."""
        overrides = {
            key.strip(): None if _is_null_marker(key, value) else value for key, value in raw_overrides.items()
        }
        values = {}
        for path, value in overrides.items():
            items = [(path, value)] if "." in path else flatten_sections({path: value})
            for key, item_value in items:
                names = [name for name in key.lower().split(".") if name not in Prior.model_fields]
                values[".".join(names[:2])] = item_value
        return cls(overrides, values)

    def is_copied_from_preset(self, key: str, value: object) -> bool:
        """Whether a preset has `key` = `value`, and this layer sets over half of its keys, as `init` output does."""
        copied_presets = (
            preset for preset in load_preset_files() if 2 * len(preset.keys() & self.values) > len(preset)
        )
        return any(key in preset and preset[key] == value for preset in copied_presets)


def _is_null_marker(key: str, value: object) -> bool:
    """TOML has no null, so "none" represents it. Keys with two or more dots hold literal text."""
    return isinstance(value, str) and value.strip().lower() == NULL_MARKER and key.count(".") < 2


def resolve_config[Config: Settings](
    config_type: type[Config],
    base: Mapping[str, Any],
    layers: Sequence[ConfigLayer],
    origin: str,
    sources: SourceKind | None = None,
    training: bool = False,
) -> Config:
    """Merge the user's `layers` over `base` (a preset or a config), validate the result and reject ineffective keys.

    `origin` prefixes error messages. The keys of `[galaxies]` are checked only if `sources` is set.
    """
    merged_sections = [_remove_superseded_keys(base, layers)]
    for layer in layers:
        merged_sections.append(apply_overrides(merged_sections[-1], layer.overrides))
    config = config_type.parse(merged_sections[-1], origin=origin)
    values = _flatten_to_lowercase_keys(config.to_dict())
    ineffective_groups = [
        *find_ineffective_keys(values),
        *(find_ineffective_galaxy_keys(values, sources, training) if sources else []),
    ]
    errors = [_check_named_defaults(named_defaults, layers, values) for named_defaults in NAMED_DEFAULTS]
    for index, layer in enumerate(layers):
        later_keys = {key for later_layer in layers[index + 1 :] for key in later_layer.values}
        # It is not an error if a later layer disables or overrides a key of this layer.
        applicable_groups = [group for group in ineffective_groups if later_keys.isdisjoint(group.causes)]
        previous_values = _ValuesWithoutLayer(config, merged_sections[index], layer)
        errors += _iterate_ineffective_key_errors(layer, later_keys, applicable_groups, values, previous_values)
    if training:
        errors += _iterate_ineffective_inferred_key_errors(values["infer"], ineffective_groups)
    if error := next(filter(None, errors), None):
        raise InputError(f"{origin}: {error}")
    return config


def _flatten_to_lowercase_keys(sections: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in flatten_sections(sections)}


def _remove_superseded_keys(base: Mapping[str, Any], layers: Sequence[ConfigLayer]) -> dict[str, Any]:
    """Copy `base` without the `dependent_keys` of each instrument or recipe that `layers` select."""
    sections = apply_overrides(base, {})
    for named_defaults in NAMED_DEFAULTS:
        if any(layer.values.get(named_defaults.dotted_key) is not None for layer in layers):
            for key in named_defaults.dependent_keys:
                section, name = key.split(".")
                sections.get(section, {}).pop(name, None)
    return sections


def _check_named_defaults(
    named_defaults: NamedDefaults, layers: Sequence[ConfigLayer], values: Mapping[str, Any]
) -> str | None:
    """Return an error message if the user's other keys override the selected instrument or recipe, or else None."""
    selecting_indices = [index for index, layer in enumerate(layers) if named_defaults.dotted_key in layer.values]
    if not selecting_indices or (name := values[named_defaults.dotted_key]) is None:
        return None

    def find_set_keys(searched_layers: Sequence[ConfigLayer], keys: Sequence[str]) -> list[str]:
        return [
            key for key in keys if any(f"{named_defaults.section}.{key}" in layer.values for layer in searched_layers)
        ]

    option = named_defaults.options[name]
    if any(
        values[f"{named_defaults.section}.{key}"] == option.get(key)
        for key in find_set_keys(layers, named_defaults.identifying_keys)
    ):
        return None
    overriding_keys = find_set_keys(layers, named_defaults.defining_keys)
    # A lower layer that sets both the pixel scale and the PSF width also overrides the selected instrument.
    is_resolution_set_earlier = (
        named_defaults is INSTRUMENT_DEFAULTS
        and len(find_set_keys(layers[: selecting_indices[-1]], ["pixel_scale", "psf_fwhm"])) == 2
    )
    if len(overriding_keys) < len(named_defaults.defining_keys) and not is_resolution_set_earlier:
        return None
    return (
        f"{named_defaults.dotted_key} = '{name}' is overridden by the keys {', '.join(overriding_keys)} "
        f"of [{named_defaults.section}]; remove those that the {named_defaults.display_name} should supply"
    )


@dataclass(frozen=True)
class _ValuesWithoutLayer:
    """Looks up the value that a key would have without `layer`. `lower_sections` is the merge of the lower layers."""

    config: Settings
    lower_sections: Mapping[str, Any]
    layer: ConfigLayer

    def __getitem__(self, key: str) -> object:
        section_name, _, field_name = key.partition(".")
        if not field_name:
            return _flatten_to_lowercase_keys(self.lower_sections).get(key, type(self.config)().to_dict()[key])
        section = getattr(self.config, section_name)
        selected_options = {
            named_defaults.key: getattr(section, named_defaults.key)
            for named_defaults in NAMED_DEFAULTS
            if named_defaults.section == section_name
        }
        defaults = {section_name: type(section).parse(selected_options).to_dict()}
        is_section_replaced = section_name in (path.lower() for path in self.layer.overrides)
        inherited = {} if is_section_replaced else _flatten_to_lowercase_keys(self.lower_sections)
        return (_flatten_to_lowercase_keys(defaults) | inherited)[key]


def _iterate_ineffective_key_errors(
    layer: ConfigLayer,
    later_keys: set[str],
    ineffective_groups: Sequence[IneffectiveKeys],
    values: Mapping[str, Any],
    previous_values: _ValuesWithoutLayer,
) -> Iterator[str]:
    """Yield a message per ineffective key that `layer` changes. Repeating a default or a preset's value is allowed."""
    for group in ineffective_groups:
        for key in group.keys:
            if key not in layer.values or key in later_keys or values.get(key) is None:
                continue
            if values[key] != previous_values[key] and not layer.is_copied_from_preset(key, values[key]):
                yield f"{key} has no effect {group.reason}"
    inferred_keys = values["infer"]
    if (
        "infer" in layer.values
        and inferred_keys != previous_values["infer"]
        and not layer.is_copied_from_preset("infer", inferred_keys)
    ):
        yield from _iterate_ineffective_inferred_key_errors(inferred_keys, ineffective_groups)


def _iterate_ineffective_inferred_key_errors(
    inferred_keys: Sequence[str], ineffective_groups: Sequence[IneffectiveKeys]
) -> Iterator[str]:
    for group in ineffective_groups:
        for key in sorted(set(inferred_keys) & set(group.keys)):
            yield f"{key} is to be inferred, but has no effect {group.reason}"
