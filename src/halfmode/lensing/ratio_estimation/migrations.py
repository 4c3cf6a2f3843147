"""Compatibility with lens models that earlier versions of halfmode stored, so that their results do not change.

All of them have format version 1, so each case is recognised by the keys of the weights or the card.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfmode.lensing.ratio_estimation.training_image_hashes import IMAGE_HASHES_FILE, get_training_row_mask
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.datasets import Dataset
from halfmode.runtime.file_format import find_differing_keys

RIDGE_WEIGHTS_KEY = "ridge.weights"


def build_legacy_postprocessor(state: Mapping[str, Tensor]) -> nn.Module:
    """Return the module that a model with these weights applies to its corrected log ratio; usually the identity."""
    return UnresolvedMassInterpolator(state[RIDGE_WEIGHTS_KEY]) if RIDGE_WEIGHTS_KEY in state else nn.Identity()


def merge_legacy_corrections(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Merge the weights "hardening" (linear in the features) and "offset" into one `BiasCorrection.linear_term`."""
    migrated = dict(state)
    if {"hardening", "offset"} <= migrated.keys():
        linear_term, offset = migrated.pop("hardening"), migrated.pop("offset")
        migrated["correction"] = torch.cat([linear_term[:-1], linear_term[-1:] + offset])
    return migrated


class UnresolvedMassInterpolator(nn.Module):
    """Replaces the log ratio at particle masses too cold to resolve with that at an equivalent abundance.

    It applies to models of abundance and particle mass. `weights` (unresolved masses, abundances, abundances)
    interpolate the log ratio of the coldest resolved mass at the equivalent abundances.
    """

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights.clone())

    def forward(self, log_ratio: Tensor) -> Tensor:
        """Transform `log_ratio` (image_count, point_count), on the flattened grid."""
        first_resolved_index, abundance_count = self.weights.shape[:2]
        grid = log_ratio.unflatten(1, (abundance_count, -1))
        unresolved = torch.einsum("wab,nb->naw", self.weights, grid[:, :, first_resolved_index])
        return torch.cat([unresolved, grid[:, :, first_resolved_index:]], 2).flatten(1)


def has_training_images(config: LensConfig, card: Mapping[str, Any], dataset: Dataset) -> bool:
    """Return whether `dataset` has the seed, sources and config of a legacy model's training images.

    A current model needs no such test: it stores image hashes, or trains on image indices that no dataset contains.
    """
    sources = card["sources"]
    if "first_image" in card or IMAGE_HASHES_FILE in card.get("files", {}):
        return False
    if "dataset" not in sources and "checksum" in sources:
        return False  # training augmented its real galaxies, which no dataset does
    differing_keys = find_differing_keys(config.to_dict(), dataset.config.to_dict())
    return (
        dataset.record["seed"] == sources.get("dataset", card)["seed"]
        and dataset.record["sources"].get("checksum") == sources.get("checksum")
        and ("checksum" in sources or dataset.record["sources"]["description"] == sources["description"])
        and all(key.startswith(("training", "infer", "preparation", "instrument.psf_file")) for key in differing_keys)
        and bool(get_training_row_mask(dataset).any())
    )
