"""Lens inputs with their fit configs: the command's config, the table's, and the values of `--fix`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from halfmode.imaging.ds9_regions import read_region_positions
from halfmode.lensing.data.field import FIELD_RADIUS_IN_EINSTEIN_RADII, compute_field_width
from halfmode.lensing.data.inputs import (
    LensInput,
    LensInputLike,
    ObservedLens,
    hash_image_file,
    iterate_lens_inputs,
    read_lens,
    resolve_input,
)
from halfmode.lensing.data.tables import LensTableRow, read_lens_table
from halfmode.lensing.modelling.constrained_mass import CONSTRAINTS
from halfmode.lensing.modelling.constraints import estimate_theta_E
from halfmode.lensing.modelling.fit_config import FitConfig, fix_parameters, load_fit_config
from halfmode.lensing.modelling.settings import FIELD
from halfmode.lensing.simulation.priors import compute_midpoint
from halfmode.runtime.checkpoint_store import compute_digest
from halfmode.runtime.errors import InputError


@dataclass(frozen=True)
class InputOptions:
    """The options that apply to every lens of a command. A table's `fit_config` overrides `config`, and `fix` both."""

    overrides: Mapping[str, Any] = field(default_factory=dict)
    config: FitConfig = field(default_factory=FitConfig)
    fix: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ConfiguredInput:
    """One image of a lens. The key of `lens_input` covers `config` and its region file."""

    lens_input: LensInput
    config: FitConfig
    multiband_group: str | None = None


def iterate_configured_inputs(item: LensInputLike, options: InputOptions) -> Iterator[ConfiguredInput]:
    """Yield each image of `item` with its validated config."""
    item, shared_config = resolve_input(item), fix_parameters(options.config, options.fix)
    lens_inputs = iterate_lens_inputs([item], options.overrides)
    if not isinstance(item, Path):
        yield from (ConfiguredInput(_add_config_key(lens, shared_config), shared_config) for lens in lens_inputs)
        return

    @cache
    def load_row_config(path: Path) -> FitConfig:
        return fix_parameters(options.config.merge(load_fit_config(path), str(path)), options.fix)

    for lens_input, row in zip(lens_inputs, read_lens_table(item.absolute(), options.overrides), strict=True):
        config = load_row_config(row.fit_config) if row.fit_config else shared_config
        lens_input = _add_config_key(_widen_cutout(lens_input, row, config), config)
        yield ConfiguredInput(lens_input, config, row.multiband_group)


def _add_config_key(lens_input: LensInput, config: FitConfig) -> LensInput:
    """The key has the contents of a region file in place of its path, so it is independent of the directory."""
    if not (values := config.to_minimal_dict()):
        return lens_input
    if config.positions and config.positions.file:
        values["positions"]["file"] = hash_image_file(config.positions.file)
    return replace(lens_input, key=compute_digest(lens_input.key, values, asdict(CONSTRAINTS)))


def _widen_cutout(lens_input: LensInput, row: LensTableRow, config: FitConfig) -> LensInput:
    """Read a larger region of the file if the configured θ_E or mask radius needs one."""
    theta_E = max(
        estimate_theta_E(config, row.theta_E) or 0, (config.mask.radius or 0) / FIELD_RADIUS_IN_EINSTEIN_RADII
    )
    if (width := compute_field_width(theta_E)) <= compute_field_width(row.theta_E):
        return lens_input
    paths = {name: value.absolute() for name, value in row if isinstance(value, Path)}
    return replace(lens_input, read=partial(read_lens, row.model_copy(update=paths), width))


def resolve_config(config: FitConfig, lens: ObservedLens) -> FitConfig:
    """Return `config` with the positions of any region file as numbers. Raise `InputError` if it cannot suit `lens`."""
    observation, pixel_scale = lens.observation, lens.observation.pixel_scale
    if config.positions and (path := config.positions.file):
        images = (read_region_positions(path, observation) - lens.centre[::-1]) * pixel_scale
        positions = {"images": images.round(4).tolist(), "tolerance": config.positions.tolerance}
        config = FitConfig.parse(config.to_minimal_dict(), {"positions": positions}, origin=str(path))
    points = [("positions.images", image) for image in (config.positions and config.positions.images) or ()]
    centre = compute_midpoint(config.lens.center_x or 0.0), compute_midpoint(config.lens.center_y or 0.0)
    points.append(("(lens.center_x, lens.center_y)", centre))
    for key, (x, y) in points:
        pixel = np.add(lens.centre, [y / pixel_scale, x / pixel_scale])
        if (pixel < -0.5).any() or (pixel > np.subtract(observation.pixels.shape, 0.5)).any():
            raise InputError(f"{key} has ({x:g}, {y:g}), outside the image; use arcsec from the lens's centre")
    min_radius, max_radius = np.sqrt(FIELD.min_pixel_count / np.pi) * pixel_scale, FIELD.max_radius_pixels * pixel_scale
    if config.mask.radius and not min_radius <= config.mask.radius <= max_radius:
        raise InputError(
            f"mask.radius is {config.mask.radius:g}″; at {pixel_scale:.3g}″ per pixel it must be "
            f"from {min_radius:.2f}″ to {max_radius:.1f}″"
        )
    return config
