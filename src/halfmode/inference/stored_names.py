"""The explicit mapping from a network's attribute names to the keys of its stored weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn


def register_stored_names(module: nn.Module, **stored_names: str) -> None:
    """Make `module` write and read each attribute (a keyword) under its stored name (that keyword's value)."""
    module.register_state_dict_post_hook(partial(_rename_keys, stored_names))
    module.register_load_state_dict_pre_hook(
        partial(_rename_keys, {stored_name: attribute for attribute, stored_name in stored_names.items()})
    )


def _rename_keys(new_names: Mapping[str, str], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, suffix = key.removeprefix(prefix).partition(".")
        if name in new_names:
            state[f"{prefix}{new_names[name]}{dot}{suffix}"] = state.pop(key)
