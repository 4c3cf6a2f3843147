"""Sampling of a config's scalar parameters for a batch of images."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from halfmode.lensing.raytracing.random_streams import derive_key, draw_uniform
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import Prior
from halfmode.runtime.errors import InputError, suggest_name


class ParameterSamples:
    """The scalar parameters of the images at `indices`: `samples["lens.e1"]` has one value per image.

    Each value depends only on (seed, image index, parameter name), so fixing one parameter leaves the others unchanged.
    `fixed_parameters` replaces the config's values, with one value for all images or one per image.
    """

    def __init__(
        self, config: LensConfig, seed: int, indices: np.ndarray, fixed_parameters: Mapping[str, Any] | None = None
    ) -> None:
        self.indices = indices
        self._keys = derive_key(derive_key(np.array([seed], np.uint64), _hash_stream_name("seed")), indices)
        self.values = {name: self._draw_scalar(name, scalar) for name, scalar in config.scalars().items()}
        for name, values in (fixed_parameters or {}).items():
            if name not in self.values:
                raise InputError(
                    f"'{name}' is not a scalar parameter of this config; {suggest_name(name, self.values)}"
                )
            self.values[name] = np.broadcast_to(np.asarray(values, float), indices.shape)
            if np.isnan(self.values[name]).any():
                raise InputError(f"the fixed value of {name} contains NaN; pass a number for each image")
        if config.wdm.particle_kev is not None:
            self.values["wdm.inverse_kev"] = 1 / self["wdm.particle_kev"]
        if config.source.faintest_surface is not None:
            max_half_light_radius = np.sqrt(
                10 ** (0.4 * (self["source.faintest_surface"] - self["source.magnitude"])) / (2 * np.pi)
            )
            self.values["source.R_half"] = np.minimum(self["source.R_half"], max_half_light_radius)

    def _draw_scalar(self, name: str, scalar: float | Prior) -> np.ndarray:
        return (
            scalar.compute_quantile(self.draw_uniform(name))
            if isinstance(scalar, Prior)
            else np.full(len(self), scalar)
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    def derive_keys(self, stream_name: str) -> np.ndarray:
        """Return one uint64 random stream key per image. `stream_name` is hashed, so changing it changes the keys."""
        return derive_key(self._keys, _hash_stream_name(stream_name))

    def draw_uniform(self, stream_name: str) -> np.ndarray:
        """Draw one value per image from the uniform distribution on (0, 1), determined by `stream_name`."""
        return draw_uniform(self._keys, _hash_stream_name(stream_name))

    def draw_in_range(self, stream_name: str, low: float, high: float) -> np.ndarray:
        """Draw one value per image from the uniform distribution on (low, high)."""
        return low + (high - low) * self.draw_uniform(stream_name)


def _hash_stream_name(stream_name: str) -> np.ndarray:
    # Return an array: numpy warns of overflow in scalar arithmetic, and `derive_key` relies on uint64 wraparound.
    return np.array([zlib.crc32(stream_name.encode())], np.uint64)
