"""Load a `LensConfig` from a preset name, a TOML file or another config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfmode.lensing.simulation.config.ineffective_keys import SourceKind
from halfmode.lensing.simulation.config.layers import (
    ConfigLayer,
    get_preset_path,
    read_config_file,
    read_preset,
    resolve_config,
)
from halfmode.lensing.simulation.config.schema import LensConfig
from halfmode.runtime.outputs import StrPath

ConfigLike = StrPath | LensConfig


def load_config(
    config: ConfigLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    sources: SourceKind | None = None,
    training: bool = False,
) -> LensConfig:
    """Resolve a config. A key that the file or `overrides` sets but that has no effect raises `InputError`.

    Args:
        config: A preset name, a TOML file or a `LensConfig`.
        overrides: Values by dotted key, such as `{"subhalos.count": 300}`.
        sources: The type of source galaxies, if known. It determines which keys of `[galaxies]` have an effect.
        training: Whether the config is for training, which also determines which keys have an effect.

    Returns:
        The complete config, with all defaults applied.
    """
    layers = [ConfigLayer.from_overrides(overrides or {})]
    if isinstance(config, LensConfig):
        if not (overrides or training):
            return config
        return resolve_config(LensConfig, config.to_explicit_dict(), layers, "settings", sources, training)
    if Path(config).is_file():
        preset_path, file_values = read_config_file(Path(config))
        base = {} if preset_path is None else read_preset(preset_path)
        # An empty [section] adds that section, but does not reset one that the preset already has.
        file_overrides = {key: value for key, value in file_values.items() if value != {} or key.lower() not in base}
        layers.insert(0, ConfigLayer.from_overrides(file_overrides))
    else:
        base = read_preset(get_preset_path(str(config), "a TOML file or a preset"))
    return resolve_config(LensConfig, base, layers, str(config), sources, training)
