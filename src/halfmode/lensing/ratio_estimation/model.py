"""A trained lens model: its network, bias correction, outlier detector and model card."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from halfmode.inference.coverage import ValueWithError
from halfmode.inference.devices import set_full_precision
from halfmode.inference.grid_posterior import GridPosterior
from halfmode.inference.model_store import CARD_FILENAME, find_model_directory, load_weights, read_card
from halfmode.lensing.data.likelihood_result import SLOPE_KEY, UNINFORMATIVE_MODEL_WARNING, is_information_negligible
from halfmode.lensing.ratio_estimation.centring import find_centring_errors
from halfmode.lensing.ratio_estimation.image_operations import apply_in_chunks
from halfmode.lensing.ratio_estimation.migrations import build_legacy_postprocessor, merge_legacy_corrections
from halfmode.lensing.ratio_estimation.network import (
    GRID_POINT_COUNTS,
    InferredParameters,
    LensNetwork,
    SubstructureHead,
)
from halfmode.lensing.ratio_estimation.out_of_distribution import (
    NOISE_INDEX,
    OutlierDetector,
    compute_summary_statistics,
)
from halfmode.lensing.ratio_estimation.preprocessing import build_network_inputs, compute_second_centre_weight
from halfmode.lensing.ratio_estimation.training_image_hashes import IMAGE_HASHES_FILE, NO_IMAGE_HASHES
from halfmode.lensing.simulation.config import PRESET_DIRECTORY, LensConfig, load_config
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "lens model"
PSF_FILE = "psf.fits"
SHIPPED_MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
# Input pixels per forward pass, over all dihedral transforms. On a CPU, the feature maps then fit in the cache.
PIXELS_PER_PASS = {"cpu": 1_300_000, "cuda": 40_000_000}
# Patch memory does not depend on image size, so a smaller image counts as this many pixels.
MIN_EFFECTIVE_PIXELS = 10_000
# The card's key that marks a model with a `SubstructureHead`.
SUBSTRUCTURE_HEAD_KEY = "weighs_substructure"


@dataclass(frozen=True)
class NetworkOutput:
    """The network's output before bias correction.

    `log_ratio` is (image_count, point_count), on the flattened grid. `summary_statistics` are those of
    `compute_summary_statistics`, and `features` are the encoder's, averaged over the dihedral transforms.
    `substructure` is as in `Evaluation`.
    """

    log_ratio: Tensor
    summary_statistics: Tensor
    features: Tensor
    substructure: np.ndarray | None


@dataclass(frozen=True)
class Evaluation:
    """A model's calibrated output for a batch of images.

    `log_ratio` is (image_count, *grid_shape), and `statistics` is (image_count, len(`STATISTICS`)). `centring_errors`
    has a description or "" for each image. `substructure` (image_count, slope_count) is the log likelihood ratio of
    halos of each slope to no halos, or None if the model has no `SubstructureHead`.
    """

    log_ratio: np.ndarray
    statistics: np.ndarray
    centring_errors: list[str]
    substructure: np.ndarray | None


class LensModel(nn.Module):
    """A trained likelihood-ratio estimator for lens images.

    The buffers `correction` and `power` are the linear term and the inverse temperature of its bias correction.
    `reference` is its outlier detector, `targets` its inferred parameters, and `card` the contents of `model.json`.
    """

    correction: Tensor
    power: Tensor

    def __init__(self, config: LensConfig, card: Mapping[str, Any], name: str) -> None:
        super().__init__()
        self.config, self.card, self.name = config, card, name
        self.training_image_hashes = NO_IMAGE_HASHES
        self.targets = InferredParameters(config)
        self.network = LensNetwork(config)
        self.reference = OutlierDetector(self.network.encoder.features, len(config.infer))
        point_count = prod(map(len, self.axes.values()))
        self.register_buffer("correction", torch.zeros(self.network.encoder.features + 1, point_count))
        self.register_buffer("power", torch.ones(()))
        self.ridge: nn.Module = nn.Identity()  # see `migrations.build_legacy_postprocessor`
        self.substructure = self._build_substructure_head() if card.get(SUBSTRUCTURE_HEAD_KEY) else None

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load weights, migrating those that earlier versions stored."""
        self.ridge = build_legacy_postprocessor(state_dict)
        return super().load_state_dict(merge_legacy_corrections(state_dict), strict, assign)

    def _build_substructure_head(self) -> SubstructureHead:
        slopes = self.targets.scale_values(self.axes)[:, self.config.infer.index(SLOPE_KEY)]
        return SubstructureHead(self.network.feature_count, torch.tensor(slopes))

    @property
    def information(self) -> ValueWithError:
        """The information gain: the mean log ratio at the true parameters, in nats per held-out image."""
        return ValueWithError(self.card["scores"]["information"], self.card["scores"]["information_error"])

    @property
    def calibrated_on(self) -> float:
        """The effective calibration size: the model's bias equals the standard error of this many lenses.

        It is infinite if the card records none.
        """
        return self.card["scores"].get("calibrated_on", inf)

    @property
    def learnt_nothing(self) -> bool:
        """Whether the information gain is negligible, so that the posterior is close to the prior."""
        return is_information_negligible(self.information)

    @cached_property
    def axes(self) -> dict[str, np.ndarray]:
        """The grid of each inferred parameter."""
        return self.targets.build_axes()

    @cached_property
    def prior(self) -> GridPosterior:
        """The training prior, on the grid of `axes`."""
        return GridPosterior(self.axes, self.targets.compute_log_prior(self.axes))

    @torch.no_grad()
    def examine(self, images: np.ndarray, lenses: Mapping[str, np.ndarray]) -> NetworkOutput:
        """Run the network, with no bias correction, on `images` (image_count, rows, columns).

        The images are in e⁻/s on the model's pixel grid. `lenses` has one array of metadata for each config key.
        """
        device = self.reference.centre.device
        observed = torch.as_tensor(images, device=device)
        arcs, conditions = build_network_inputs(self.config, observed, lenses)
        augmented_features = self._compute_augmented_features(arcs, conditions)
        second_centre_weight = compute_second_centre_weight(self.config, observed)
        if len(tied_rows := np.flatnonzero(second_centre_weight.cpu().numpy())):
            tied_metadata = {name: column[tied_rows] for name, column in lenses.items()}
            second_centre_features = self._compute_augmented_features(
                *build_network_inputs(self.config, observed[tied_rows], tied_metadata, second_centre=True)
            )
            augmented_features[:, tied_rows] = torch.lerp(
                augmented_features[:, tied_rows], second_centre_features, second_centre_weight[tied_rows, None]
            )
        log_ratio = self.network.head.compute_log_ratio(
            augmented_features, self.targets.build_scaled_grid(self.axes).to(device)
        )
        summary_statistics = apply_in_chunks(partial(compute_summary_statistics, self.config), observed, arcs)
        features = augmented_features.mean(0)[:, : self.network.encoder.features]
        substructure = None if self.substructure is None else self.substructure(augmented_features).cpu().numpy()
        return NetworkOutput(log_ratio, summary_statistics, features, substructure)

    def _compute_augmented_features(self, arcs: Tensor, conditions: Tensor) -> Tensor:
        copy_count = 1 if self.network.encoder_applies_transforms else self.network.transform_count
        pixels_per_image = copy_count * max(arcs[0].numel(), MIN_EFFECTIVE_PIXELS)
        chunk_size = max(1, PIXELS_PER_PASS[arcs.device.type] // pixels_per_image)
        chunks = zip(arcs.split(chunk_size), conditions.split(chunk_size), strict=True)
        with set_full_precision(arcs.device):
            return torch.cat([self.network.compute_augmented_features(*chunk) for chunk in chunks], 1)

    def corrected(self, log_ratio: Tensor, features: Tensor) -> Tensor:
        """Apply the bias correction to the output of `examine`, and normalise the ratio to a prior mean of 1."""
        feature_weights, constant = self.correction[:-1], self.correction[-1]
        log_ratio = self.ridge((log_ratio + features @ feature_weights + constant) * self.power)
        _, prior_weights = self.targets.build_quadrature(GRID_POINT_COUNTS)
        log_mean = (log_ratio + prior_weights.log().to(log_ratio)).logsumexp(1, keepdim=True)
        return log_ratio - log_mean

    def on_grid(self, log_ratio: Tensor) -> np.ndarray:
        """Reshape `log_ratio` from the flattened grid to a NumPy array (image_count, *grid_shape)."""
        return log_ratio.cpu().numpy().reshape(len(log_ratio), *map(len, self.axes.values()))

    def evaluate(self, images: np.ndarray, lenses: Mapping[str, np.ndarray]) -> Evaluation:
        """Compute the calibrated log ratios and the outlier statistics. The arguments are those of `examine`."""
        output = self.examine(images, lenses)
        noise = 10 ** output.summary_statistics[:, NOISE_INDEX]
        return Evaluation(
            self.on_grid(self.corrected(output.log_ratio, output.features)),
            self.reference.compute_statistics(output.summary_statistics, output.features),
            find_centring_errors(self.config, torch.as_tensor(images, device=noise.device), noise),
            output.substructure,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the model card without its galaxy keys, as `--json` prints it."""
        card = {key: value for key, value in self.card.items() if key != "galaxies"}
        return {**card, "learnt_nothing": self.learnt_nothing}

    def plot(self) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot the training and validation losses as a matplotlib figure."""
        from halfmode.lensing.ratio_estimation.plots import plot_loss_curves

        return plot_loss_curves(self.card["history"])

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        history = self.card["history"]
        text = (
            f"Lens model {self.name}: {self.card['valid_for']}\n"
            f"Trained on {history['views']:,} views in {history['seconds'] / 60:.1f} minutes; "
            f"{self.information} nats per held-out image."
        )
        if self.calibrated_on < inf:
            text += (
                f"\nResults include its measured bias, equal to the standard error of {self.calibrated_on:,.0f} lenses."
            )
        return f"{text}\n{UNINFORMATIVE_MODEL_WARNING}" if self.learnt_nothing else text


ModelLike = StrPath | LensModel


def is_config(model: ModelLike | LensConfig) -> bool:
    """Return whether `model` is or names a config. A name of both a preset and a shipped model means the model."""
    if isinstance(model, LensModel):
        return False
    if isinstance(model, LensConfig) or Path(model).is_file():
        return True
    is_trained = (Path(model) / CARD_FILENAME).exists() or (SHIPPED_MODELS_DIRECTORY / model / CARD_FILENAME).exists()
    return not is_trained and (PRESET_DIRECTORY / f"{model}.toml").is_file()


def load_config_or_model(model: ModelLike | LensConfig) -> LensConfig | LensModel:
    """Load `model` as a config if `is_config(model)`, and otherwise as a trained model."""
    if isinstance(model, LensConfig | LensModel):
        return model
    return load_config(model) if is_config(model) else load_model(model)


def get_model_name(model: ModelLike | LensConfig) -> str:
    """Return the name under which results record `model`."""
    if isinstance(model, LensConfig):
        return "in memory"
    return model.name if isinstance(model, LensModel) else Path(model).name


def load_model(model: ModelLike) -> LensModel:
    """Load a trained lens model.

    Args:
        model: A trained model, its directory, or a shipped model's name.

    Returns:
        The model, which prints what it is valid for.
    """
    if isinstance(model, LensModel):
        return model
    if is_config(model):
        raise InputError(f"{model} is a config and has no trained model; train one with `halfmode lens train`")
    directory = find_model_directory(model, SHIPPED_MODELS_DIRECTORY)
    card = read_card(directory, KIND)
    with translate_read_errors(directory, "a lens model"), torch.random.fork_rng(devices=[]):
        lens_model = LensModel(LensConfig.parse(card["config"], origin=str(directory)), card, directory.resolve().name)
    if lens_model.config.instrument.psf_file is not None:
        instrument = lens_model.config.instrument.model_copy(update={"psf_file": directory / PSF_FILE})
        lens_model.config = lens_model.config.model_copy(update={"instrument": instrument})
    load_weights(lens_model, directory, card)
    if IMAGE_HASHES_FILE in card.get("files", {}):
        lens_model.training_image_hashes = np.load(directory / IMAGE_HASHES_FILE)
    return lens_model
