"""Named sets of default values, selected by `instrument.name` and `training.recipe`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfmode.runtime.errors import suggest_name
from halfmode.runtime.settings import read_toml

INSTRUMENTS_PATH = Path(__file__).parent / "instruments.toml"


@dataclass(frozen=True)
class NamedDefaults:
    """The config key `key` selects one of `options`, which supplies defaults for the other keys of `section`.

    Attributes:
        dependent_keys: Dotted keys that are removed from a preset when the user selects an option, because they
            describe the preset's option.
        defining_keys: If the user sets all of these, the selected option has no effect, which is an error.
        identifying_keys: If the user sets one of these to the option's value, that error is suppressed.
    """

    display_name: str
    section: str
    key: str
    options: Mapping[str, Mapping[str, Any]]
    dependent_keys: tuple[str, ...]
    defining_keys: tuple[str, ...]
    identifying_keys: tuple[str, ...]

    @property
    def dotted_key(self) -> str:
        return f"{self.section}.{self.key}"

    def apply_defaults(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Merge a section's `values` over the defaults of the option that they select."""
        if values.get(self.key) is None:
            return dict(values)
        name = str(values[self.key]).strip().lower()
        if name not in self.options:
            raise ValueError(f"unknown {self.display_name} '{name}'; {suggest_name(name, self.options)}")
        return {**self.options[name], **values, self.key: name}


_PRIMARY_INSTRUMENT_KEYS = "filter", "pixel_scale", "zero_point", "exposure", "sky_brightness", "read_noise", "psf_fwhm"
_SECONDARY_INSTRUMENT_KEYS = (
    "psf_wings",
    "psf_file",
    "psf_is_effective",
    "background_rms",
    "noise_correlation",
    "shot_noise_share",
)
INSTRUMENT_DEFAULTS = NamedDefaults(
    display_name="instrument",
    section="instrument",
    key="name",
    options=read_toml(INSTRUMENTS_PATH),
    dependent_keys=(
        *(f"instrument.{key}" for key in (*_PRIMARY_INSTRUMENT_KEYS, *_SECONDARY_INSTRUMENT_KEYS)),
        "source.zero_point",
    ),
    defining_keys=_PRIMARY_INSTRUMENT_KEYS,
    identifying_keys=("filter", "psf_wings"),
)

_RECIPES: dict[str, dict[str, Any]] = {
    "halfmode": {
        "encoder": "arcs",
        "head": "series",
        "optimiser": "muon",
        "learning_rate": 8e-3,
        "weight_decay": 0.05,
    },
    # Zhang et al. 2022, §3.2. It validates once per epoch of 500,000 images.
    "paper": {
        "encoder": "resnet18",
        "inputs": "whitened",
        "head": "classifier",
        "optimiser": "adamw",
        "schedule": "plateau",
        "learning_rate": 1e-3,
        "weight_decay": 0.01,
        "batch_size": 2000,
        "clip": 1e9,
        "views_per_validation": 500_000,
        "keep_best": True,
        "turns": False,
        "repeats": 1,
        "hardening": 0,
    },
}
RECIPE_DEFAULTS = NamedDefaults(
    display_name="recipe",
    section="training",
    key="recipe",
    options=_RECIPES,
    dependent_keys=tuple(f"training.{key}" for key in _RECIPES["paper"]),
    defining_keys=tuple(_RECIPES["paper"]),
    identifying_keys=tuple(_RECIPES["halfmode"]),
)
NAMED_DEFAULTS = INSTRUMENT_DEFAULTS, RECIPE_DEFAULTS
