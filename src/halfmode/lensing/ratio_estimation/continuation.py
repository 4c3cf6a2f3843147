"""Continuation of a training from the weights of a stored model."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halfmode.lensing.ratio_estimation.model import LensModel
from halfmode.lensing.ratio_estimation.training_data import FIRST_TRAINING_IMAGE, TrainingData
from halfmode.lensing.simulation.config import LensConfig
from halfmode.runtime.errors import InputError

INITIAL_MODEL_KEY = "initial_model"
# The keys of [training] that determine the encoder's weights.
_ENCODER_KEYS = "encoder", "inputs"


@dataclass(frozen=True)
class Continuation:
    """What a training inherits from `initial_model`. If that is None, it inherits nothing."""

    initial_model: LensModel | None

    @property
    def previous_views(self) -> int:
        """The number of images that `initial_model` and its own predecessors were trained on."""
        if self.initial_model is None:
            return 0
        card = self.initial_model.card
        return card["history"]["views"] + card.get(INITIAL_MODEL_KEY, {}).get("views", 0)

    @property
    def first_image(self) -> int:
        """The simulator's index of the first training image, which is after those of the earlier trainings."""
        return FIRST_TRAINING_IMAGE + self.previous_views

    def apply_architecture(self, config: LensConfig, explicit_keys: Set[str]) -> LensConfig:
        """Return `config` with the initial model's encoder. Raise `InputError` if `explicit_keys` select another."""
        if self.initial_model is None:
            return config
        inherited = {key: getattr(self.initial_model.config.training, key) for key in _ENCODER_KEYS}
        for key, value in inherited.items():
            if key in explicit_keys and getattr(config.training, key) != value:
                raise InputError(
                    f"training.{key} is '{getattr(config.training, key)}', "
                    f"and the initial model {self.initial_model.name} has '{value}'; they must be equal"
                )
        return config.model_copy(update={"training": config.training.model_copy(update=inherited)})

    def copy_weights(self, model: LensModel) -> None:
        """Copy the encoder's weights to `model`, and the head's if it has the same shape and inferred parameters."""
        if self.initial_model is None:
            return
        source, target = self.initial_model.network, model.network
        target.encoder.load_state_dict(source.encoder.state_dict())
        source_shapes, target_shapes = (
            {name: value.shape for name, value in network.head.state_dict().items()} for network in (source, target)
        )
        if source_shapes == target_shapes and self.initial_model.config.infer == model.config.infer:
            target.head.load_state_dict(source.head.state_dict())

    def add_provenance(self, training_data: TrainingData) -> TrainingData:
        """Add the initial model's galaxies and stored images to those of `training_data`: neither is held out."""
        if self.initial_model is None:
            return training_data
        hashes = training_data.image_hashes
        if len(inherited_hashes := self.initial_model.training_image_hashes):
            hashes = inherited_hashes if hashes is None else np.concatenate([hashes, inherited_hashes])
        galaxy_keys = sorted({*training_data.galaxy_keys, *self.initial_model.card["galaxies"]})
        return replace(training_data, galaxy_keys=galaxy_keys, image_hashes=hashes)

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of the model card that identifies the initial model."""
        if self.initial_model is None:
            return {}
        card = self.initial_model.card
        identity = {key: card[key] for key in ("weights_sha256", "sources")}
        return {INITIAL_MODEL_KEY: identity | {"views": self.previous_views}}
