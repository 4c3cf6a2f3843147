"""The networks: an image encoder with a likelihood-ratio head, and a second head that tests for substructure."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from halfmode.inference.encoders import build_encoder
from halfmode.inference.grid_posterior import build_grid_points, compute_trapezoid_weights
from halfmode.inference.model_store import set_torch_seed
from halfmode.inference.ratio import ClassifierHead, RatioHead, SeriesHead
from halfmode.inference.stored_names import register_stored_names
from halfmode.lensing.ratio_estimation.arc_encoder import BINNING_FACTOR, ArcEncoder
from halfmode.lensing.ratio_estimation.image_operations import (
    CHANNEL_COUNT,
    DIHEDRAL_TRANSFORM_COUNT,
    apply_dihedral_transform,
    build_input_channels,
    compute_peak_values,
)
from halfmode.lensing.ratio_estimation.preprocessing import count_conditions
from halfmode.lensing.ratio_estimation.ring_encoder import RingEncoder
from halfmode.lensing.simulation.config import LensConfig, get_inferred_priors
from halfmode.lensing.simulation.priors import compute_log_prior
from halfmode.runtime.errors import InputError

SUBSTRUCTURE_HIDDEN_SIZE, CHEBYSHEV_TERM_COUNT = 64, 9
SUBSTRUCTURE_EPOCHS, SUBSTRUCTURE_BATCH_SIZE = 20, 256
SUBSTRUCTURE_LEARNING_RATE, SUBSTRUCTURE_WEIGHT_DECAY = 3e-3, 1.0
# The minimum mean evidence against halos for a halo-free lens, in nats. Where `slacs` is least sensitive, its real and
# synthetic sources differ by 0.3, so another source population should not change the sign.
MIN_HALO_FREE_MARGIN = 0.4

# Points per axis, by number of parameters: of the quadrature that normalises a ratio, and of the output grid.
QUADRATURE_NODE_COUNTS = {1: 129, 2: 25}
GRID_POINT_COUNTS = {1: 181, 2: 33}
# The columns of `conditions`, as `build_network_inputs` stacks them.
_BACKGROUND, _EXPOSURE, _CONDITIONS = 0, 1, slice(2, None)


class InferredParameters:
    """The inferred parameters, their priors, and their scaling to [-1, 1]."""

    def __init__(self, config: LensConfig) -> None:
        self.priors = get_inferred_priors(config)

    def build_axes(self, point_counts: Mapping[int, int] = GRID_POINT_COUNTS) -> dict[str, np.ndarray]:
        """Return each parameter's grid. `point_counts` maps the number of parameters to the points per axis."""
        point_count = point_counts[len(self.priors)]
        return {name: prior.build_grid(point_count) for name, prior in self.priors.items()}

    def scale_values(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Map each prior's range to [-1, 1], in ln for log-uniform priors. The shape is (sample_count, parameters)."""
        columns = []
        for name, prior in self.priors.items():
            value, low, high = (
                np.log(unscaled) if prior.log_uniform else unscaled for unscaled in (values[name], *prior.bounds)
            )
            columns.append((2 * value - low - high) / (high - low))
        return np.stack(columns, -1).astype(np.float32)

    def build_scaled_grid(self, axes: Mapping[str, np.ndarray]) -> Tensor:
        """Return the flattened grid of `axes`, scaled to [-1, 1]: (point_count, parameter_count)."""
        return torch.from_numpy(self.scale_values(dict(zip(axes, build_grid_points(axes).T, strict=True))))

    def compute_log_prior(self, axes: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the log prior density on the grid of `axes`."""
        return compute_log_prior(self.priors, axes)

    def build_quadrature(self, point_counts: Mapping[int, int] = QUADRATURE_NODE_COUNTS) -> tuple[Tensor, Tensor]:
        """Return scaled quadrature nodes, and their prior probabilities by the trapezoid rule."""
        axes = self.build_axes(point_counts)
        weights = np.exp(self.compute_log_prior(axes))
        for axis_weights in np.ix_(*map(compute_trapezoid_weights, axes.values())):
            weights = weights * axis_weights
        return self.build_scaled_grid(axes), torch.from_numpy(weights.ravel() / weights.sum())


class _FullImageEncoder(nn.Module):
    """A registered encoder, applied to the four input channels or to pixels whitened by the training mean and std."""

    whitening: Tensor

    def __init__(self, encoder_name: str, whitened: bool) -> None:
        super().__init__()
        self.whitened = whitened
        self.encoder = build_encoder(encoder_name, 1 if whitened else CHANNEL_COUNT)
        self.features = self.encoder.features
        self.register_buffer("whitening", torch.tensor([0.0, 1.0]))

    def forward(self, images: Tensor, background: Tensor, exposure: Tensor) -> Tensor:
        if self.whitened:
            mean, std = self.whitening
            return self.encoder((images[:, None] - mean) / std)
        scales = (value[:, None, None] for value in (compute_peak_values(images, background), background, exposure))
        return self.encoder(build_input_channels(pad(images, (1, 1, 1, 1), "replicate"), *scales).permute(0, 3, 1, 2))


def _build_image_encoder(config: LensConfig) -> ArcEncoder | RingEncoder | _FullImageEncoder:
    name, whitened = config.training.encoder, config.training.inputs == "whitened"
    if name not in ("arcs", "ring"):
        return _FullImageEncoder(name, whitened)
    if whitened:
        raise InputError(
            f"training.encoder '{name}' does not support training.inputs 'whitened'; choose another encoder"
        )
    return ArcEncoder() if name == "arcs" else RingEncoder(config.instrument.pixels)


def _append_conditions(encoded: Tensor, conditions: Tensor) -> Tensor:
    return torch.cat([encoded.float(), conditions[:, _CONDITIONS]], 1)


class LensNetwork(nn.Module):
    """The image encoder and the likelihood-ratio head.

    Each row of `conditions` has an image's background rms, its exposure, and the scaled values that are appended to its
    features. If `encoder_applies_transforms`, the encoder applies the dihedral transforms to its patches, and no
    transformed copies of the images are allocated.
    """

    def __init__(self, config: LensConfig) -> None:
        super().__init__()
        training = config.training
        self.transform_count = DIHEDRAL_TRANSFORM_COUNT if training.turns else 1
        self.encoder = _build_image_encoder(config)
        self.encoder_applies_transforms = (
            isinstance(self.encoder, ArcEncoder) and config.instrument.pixels % BINNING_FACTOR == 0
        )
        self.feature_count = self.encoder.features + count_conditions(config)
        quadrature = InferredParameters(config).build_quadrature()
        self.head: RatioHead = (
            SeriesHead(self.feature_count, *quadrature, training.degree)
            if training.head == "series"
            else ClassifierHead(self.feature_count, *quadrature)
        )

    def set_whitening(self, images: Tensor) -> None:
        """Set a full-image encoder's input mean and standard deviation from the training `images`."""
        if isinstance(self.encoder, _FullImageEncoder):
            self.encoder.whitening.copy_(torch.stack([images.mean(), images.std()]))

    def compute_features(self, images: Tensor, conditions: Tensor) -> Tensor:
        """Return the encoder's features with the scaled conditions appended: (image_count, `feature_count`)."""
        return _append_conditions(
            self.encoder(images, conditions[:, _BACKGROUND], conditions[:, _EXPOSURE]), conditions
        )

    def compute_augmented_features(self, images: Tensor, conditions: Tensor) -> Tensor:
        """Return features (`transform_count`, image_count, `feature_count`).

        Averaging over the dihedral transforms reduces the variance of the network's estimate.
        """
        repeated_conditions = conditions.repeat(self.transform_count, 1)
        if self.encoder_applies_transforms:
            encoded = self.encoder(images, conditions[:, _BACKGROUND], conditions[:, _EXPOSURE], self.transform_count)
            features = _append_conditions(encoded, repeated_conditions)
        else:
            features = self.compute_features(
                torch.cat(
                    [
                        apply_dihedral_transform(images, transform_index)
                        for transform_index in range(self.transform_count)
                    ]
                ),
                repeated_conditions,
            )
        return features.unflatten(0, (self.transform_count, len(images)))

    def compute_loss(self, images: Tensor, conditions: Tensor, true_parameters: Tensor) -> Tensor:
        """Return the head's loss for a batch whose scaled parameters are `true_parameters`."""
        features = self.compute_features(images, conditions)
        # Errors in the ratio accumulate in the product over lenses, so the head runs in float32.
        with torch.autocast(images.device.type, enabled=False):
            return self.head.compute_loss(features, true_parameters)


class SubstructureHead(nn.Module):
    """Estimates d(x, γ) = ln p(x | halos of slope γ) - ln p(x | no halos) from the frozen features of image x.

    The likelihood ratio in γ only compares slopes, so it has a maximum for a halo-free lens too. d is the logit of a
    classifier between matched pairs: the same scenes with and without their halos. It is a Chebyshev series in γ,
    evaluated at the slopes `grid`, which are scaled to [-1, 1].

    Where halos are nearly undetectable, d is dominated by the head's estimation error, which would accumulate over many
    lenses into a false detection. `logit_offset`, calibrated on held-out halo-free lenses, is therefore subtracted.
    """

    grid: Tensor
    centre: Tensor
    scale: Tensor
    logit_offset: Tensor

    def __init__(self, feature_count: int, grid: Tensor) -> None:
        super().__init__()
        register_stored_names(self, logit_offset="handicap")
        output_layer = nn.Linear(SUBSTRUCTURE_HIDDEN_SIZE, CHEBYSHEV_TERM_COUNT)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.coefficients = nn.Sequential(nn.Linear(feature_count, SUBSTRUCTURE_HIDDEN_SIZE), nn.SiLU(), output_layer)
        self.register_buffer("grid", grid, persistent=False)
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("logit_offset", torch.zeros(len(grid)))

    def _compute_coefficients(self, features: Tensor) -> Tensor:
        return self.coefficients((features - self.centre) / self.scale)

    def forward(self, augmented_features: Tensor) -> Tensor:
        """Return d - `logit_offset` (image_count, slope_count), from features (transforms, images, features)."""
        return (
            self._compute_coefficients(augmented_features).mean(0) @ _build_chebyshev_basis(self.grid).T
            - self.logit_offset
        )

    @torch.enable_grad()
    def fit(self, with_halos: Tensor, halo_free: Tensor, slopes: Tensor) -> None:
        """Train on the features (pair_count, feature_count) of matched pairs, and each pair's scaled slope."""
        all_features = torch.cat([with_halos, halo_free])
        self.centre.copy_(all_features.mean(0))
        self.scale.copy_(all_features.std(0) + 1e-3)
        basis = _build_chebyshev_basis(slopes)
        step_count = SUBSTRUCTURE_EPOCHS * math.ceil(len(slopes) / SUBSTRUCTURE_BATCH_SIZE)
        optimiser = torch.optim.AdamW(self.parameters(), weight_decay=SUBSTRUCTURE_WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, SUBSTRUCTURE_LEARNING_RATE, total_steps=step_count)
        with set_torch_seed(0):
            batches = torch.randint(len(slopes), (step_count, SUBSTRUCTURE_BATCH_SIZE))
        for rows in batches:
            halo_logits = (self._compute_coefficients(with_halos[rows]) * basis[rows]).sum(1)
            # A halo-free lens has no slope, so it is evaluated at every slope of the batch.
            halo_free_logits = self._compute_coefficients(halo_free[rows]) @ basis[rows].T
            optimiser.zero_grad()
            (softplus(-halo_logits).mean() + softplus(halo_free_logits).mean()).backward()
            optimiser.step()
            schedule.step()

    def calibrate_logit_offset(self, halo_free_logits: np.ndarray, is_real: np.ndarray) -> None:
        """Raise `logit_offset` until two bounds hold on `halo_free_logits`, for both real and synthetic sources.

        The mean of d is at most -`MIN_HALO_FREE_MARGIN`, and the mean of exp(d / 2) is at most 1, as for any true log
        likelihood ratio. The second bound penalises the scatter of an overconfident head. If that scatter is Gaussian,
        the sum of d over a halo-free sample of any size exceeds 3 with a probability of at most 4%.
        """
        lower_bounds = [torch.zeros(len(self.grid))]
        for source_type in np.unique(is_real):
            logits = torch.from_numpy(halo_free_logits[is_real == source_type])
            scatter_bound = 2 * ((logits / 2).logsumexp(0) - math.log(len(logits)))
            lower_bounds += [scatter_bound, logits.mean(0) + MIN_HALO_FREE_MARGIN]
        self.logit_offset += torch.stack(lower_bounds).amax(0).to(self.logit_offset)


def _build_chebyshev_basis(slopes: Tensor) -> Tensor:
    """Return T_k(slope) / (k + 1), with shape (slope_count, `CHEBYSHEV_TERM_COUNT`)."""
    orders = torch.arange(CHEBYSHEV_TERM_COUNT).to(slopes)
    return (slopes.clamp(-1, 1).acos()[:, None] * orders).cos() / (orders + 1)
