"""Training hyperparameters. They are separate from the training loop so that loading a config does not import torch."""

from typing import Literal

from pydantic import Field

from halfmode.runtime.settings import Settings


class TrainingHyperparameters(Settings):
    """The optimiser, learning-rate schedule and validation settings.

    `optimiser="muon"` applies orthogonalised updates to all weight matrices but the last, and AdamW to the other
    weights. `schedule="one-cycle"` warms up, then decays linearly to zero at the end of the budget.
    `schedule="plateau"` divides the rate by ten after 3 validations without improvement, has a cooldown of 2, and stops
    after 6 without improvement.

    `clip` is the maximum gradient norm. `views_per_validation` is the number of training samples between validations.
    With `keep_best`, training returns the weights with the lowest validation loss instead of the final weights.
    """

    infinite_key_suffixes = ("clip",)

    optimiser: Literal["adamw", "muon"] = "adamw"
    schedule: Literal["one-cycle", "plateau"] = "one-cycle"
    learning_rate: float = Field(3e-3, gt=0, le=1)
    weight_decay: float = Field(0.01, ge=0, le=10)
    batch_size: int = Field(128, ge=2, le=65_536)
    clip: float = Field(1.0, gt=0)
    views_per_validation: int = Field(100_000, ge=1)
    keep_best: bool = False
