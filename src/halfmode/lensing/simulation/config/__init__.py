"""The schema of a lens simulation's config, and its resolution from layers. `docs/config.md` describes each key."""

from halfmode.lensing.simulation.config.layers import PRESET_DIRECTORY, init
from halfmode.lensing.simulation.config.loader import ConfigLike, load_config
from halfmode.lensing.simulation.config.named_defaults import INSTRUMENTS_PATH
from halfmode.lensing.simulation.config.schema import (
    MAX_HALOS,
    PROFILES,
    Galaxies,
    Halos,
    Instrument,
    LensConfig,
    get_inferred_priors,
)

__all__ = [
    "INSTRUMENTS_PATH",
    "MAX_HALOS",
    "PRESET_DIRECTORY",
    "PROFILES",
    "ConfigLike",
    "Galaxies",
    "Halos",
    "Instrument",
    "LensConfig",
    "get_inferred_priors",
    "init",
    "load_config",
]
