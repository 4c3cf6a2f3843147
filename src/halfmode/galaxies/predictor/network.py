"""The predictor's networks: a flow conditioned on an encoded image, and a baseline flow without the image."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from halfmode.galaxies.counts.likelihoods import FitSettings, build_count_templates
from halfmode.galaxies.images.observed import build_border_mask
from halfmode.galaxies.predictor.apertures import AnnularEncoder
from halfmode.inference.encoders import build_encoder
from halfmode.inference.flow import ConditionalFlow
from halfmode.runtime.settings import Settings

_WDM_FEATURE_COUNT = 2
# In 1/keV. The DREAMS minimum is 0.033. Below it, the logarithm diverges while the counts do not change.
_MIN_INVERSE_WDM = 0.03
ANNULAR_ENCODER = "annular"
# The initial standard deviation of ln (expected projected count).
_INITIAL_LOG_SCATTER = 0.5
_QUADRATURE_NODE_COUNT = 24


class Architecture(Settings):
    """Network settings. Images are binned to about `input_pixels` per side, and encoded as `summary` features.

    With `min_radius_kpc`, the network also takes images that are truncated at that radius or more, or lack bands.
    """

    encoder: str = "compact"
    input_pixels: int | None = Field(default=64, ge=8)
    summary: int = Field(default=4, ge=1, le=1024)
    transforms: int = Field(default=2, ge=1, le=16)
    hidden: int = Field(default=32, ge=4, le=2048)
    objective: Literal["marginal", "samples"] = "marginal"
    min_radius_kpc: float | None = Field(default=None, gt=0, exclude_if=lambda radius: radius is None)


class ImageEncoder(nn.Module):
    """An encoder of images (batch, [bands,] rows, columns) into features.

    Each image is divided by `softening`, binned, sky-subtracted and asinh-scaled. Sky subtraction is part of the
    network so that it is identical for mock and observed images. A truncated image has no border, and must already be
    sky-subtracted.
    """

    softening: Tensor
    sky_indices: Tensor

    def __init__(self, architecture: Architecture, pixels_per_side: int, band_count: int = 1) -> None:
        super().__init__()
        self.binning = max(pixels_per_side // (architecture.input_pixels or pixels_per_side), 1)
        self.accepts_missing_pixels = architecture.min_radius_kpc is not None
        self.encoder = (
            AnnularEncoder(band_count, pixels_per_side // self.binning)
            if architecture.encoder.lower() == ANNULAR_ENCODER
            else build_encoder(architecture.encoder, band_count * (2 if self.accepts_missing_pixels else 1))
        )
        self.register_buffer("softening", torch.ones(()))
        sky_indices = np.flatnonzero(build_border_mask(pixels_per_side // self.binning))
        self.register_buffer("sky_indices", torch.as_tensor(sky_indices), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        scaled = (images[:, None] if images.ndim == 3 else images.contiguous()) / self.softening
        binned = nn.functional.avg_pool2d(scaled, self.binning) if self.binning > 1 else scaled
        sky_levels = binned.flatten(2)[..., self.sky_indices].median(-1).values.nan_to_num()
        binned = binned - sky_levels[..., None, None]
        if isinstance(self.encoder, AnnularEncoder):
            return self.encoder(binned)
        stretched = torch.asinh(binned) / 3 - 0.5
        if self.accepts_missing_pixels:
            stretched = torch.cat([stretched.nan_to_num(), stretched.isnan().float()], 1)
        return self.encoder(stretched)


def compute_wdm_features(inverse_wdm: Tensor) -> Tensor:
    """Return standardised 1/M and ln(1/M), of shape (..., 2). The log cut-off mass is nearly linear in the latter."""
    inverse_wdm = inverse_wdm.float()
    return torch.stack([(inverse_wdm - 0.3) / 0.15, (inverse_wdm.clamp(min=_MIN_INVERSE_WDM) / 0.25).log() / 0.7], -1)


class CountLikelihood(nn.Module):
    """The differentiable Poisson likelihood of binned counts, which `compute_count_posterior` evaluates on a grid."""

    log_templates: Tensor
    prior_bounds: Tensor

    def __init__(self, settings: FitSettings) -> None:
        super().__init__()
        self.min_log10_cutoff, self.max_log10_cutoff = 0.0, 16.0
        templates = build_count_templates(tuple(settings.bin_edges), self.min_log10_cutoff, self.max_log10_cutoff)
        self.register_buffer("log_templates", torch.as_tensor(templates.log_counts), persistent=False)
        self.register_buffer("prior_bounds", torch.as_tensor(settings.prior_bounds), persistent=False)

    def compute_log_expected_counts(self, parameters: Tensor) -> Tensor:
        """Return ln expected counts (..., bins). They are float64 because large terms cancel at high counts."""
        amplitude, cutoff = parameters.double().unbind(-1)
        fractional_index = ((cutoff - self.min_log10_cutoff) / (self.max_log10_cutoff - self.min_log10_cutoff)).clamp(
            0, 1 - 1e-9
        ) * (len(self.log_templates) - 1)
        lower_index = fractional_index.long()
        log_template = torch.lerp(
            self.log_templates[lower_index],
            self.log_templates[lower_index + 1],
            (fractional_index - lower_index)[..., None],
        )
        return log_template + np.log(10) * amplitude.clamp(-20, 20)[..., None]

    def forward(self, parameters: Tensor, counts: Tensor, log_evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-likelihood and the fit's log posterior density, at `parameters` (batch, samples, 2)."""
        log_expected, counts = self.compute_log_expected_counts(parameters), counts.double()[:, None]
        log_likelihood = (counts * log_expected - log_expected.exp() - torch.lgamma(counts + 1)).sum(-1)
        is_in_prior = ((parameters >= self.prior_bounds[0]) & (parameters <= self.prior_bounds[1])).all(-1)
        return log_likelihood, (log_likelihood - log_evidence[:, None]).masked_fill(~is_in_prior, -torch.inf)


class ProjectedHead(nn.Module):
    """A log-normal distribution of the expected subhalo count in a projected aperture.

    It is trained on the marginal Poisson likelihood of the counts, so its width excludes counting noise.
    """

    log_mean_count: Tensor
    nodes: Tensor
    log_weights: Tensor

    def __init__(self, context_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(context_size, 2)
        for weight in self.linear.parameters():
            nn.init.zeros_(weight)
        nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODE_COUNT)
        self.register_buffer("log_mean_count", torch.zeros(()))
        self.register_buffer("nodes", torch.as_tensor(nodes).float(), persistent=False)
        self.register_buffer("log_weights", torch.as_tensor(np.log(weights / weights.sum())).float(), persistent=False)

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation (batch,) of ln (expected count)."""
        shift, log_scale = self.linear(context).float().unbind(-1)
        return self.log_mean_count + shift, _INITIAL_LOG_SCATTER * log_scale.clamp(max=1.5).exp()

    def compute_log_probability(self, context: Tensor, counts: Tensor) -> Tensor:
        """Return the log-probability (batch,) of `counts` (batch, lines of sight), averaged over the lines of sight."""
        mean, std = self(context)
        log_expected, counts = (mean[:, None] + std[:, None] * self.nodes)[:, None], counts.float()[..., None]
        log_likelihood = counts * log_expected - log_expected.exp() - torch.lgamma(counts + 1)
        return torch.logsumexp(log_likelihood + self.log_weights, -1).mean(1)


class FlowHead(nn.Module):
    """A conditional flow over log10 amplitude and log10 cut-off. Without an encoder, it is the baseline."""

    def __init__(
        self,
        architecture: Architecture,
        settings: FitSettings,
        image_encoder: ImageEncoder | None,
        has_projected_head: bool = False,
    ) -> None:
        super().__init__()
        self.architecture, self.images = architecture, image_encoder
        context_size = _WDM_FEATURE_COUNT + architecture.summary
        self.flow = ConditionalFlow(2, context_size, architecture.transforms, architecture.hidden)
        self.likelihood = CountLikelihood(settings)
        self.projected = ProjectedHead(context_size) if has_projected_head else None
        if image_encoder is not None:
            # With zero weights the flow initially equals the baseline, and departs only where images lower the loss.
            self.project = nn.Linear(image_encoder.encoder.features, architecture.summary, bias=False)
            nn.init.zeros_(self.project.weight)

    def summarise_images(self, images: Tensor) -> Tensor:
        """Return the summary vectors (batch, summary) of `images`. They are zero for the baseline."""
        if self.images is None:
            return torch.zeros(len(images), self.architecture.summary, device=images.device)
        return self.project(self.images(images)).float()

    @staticmethod
    def build_context(summary: Tensor, inverse_wdm: Tensor) -> Tensor:
        return torch.cat([compute_wdm_features(inverse_wdm), summary], -1)

    def compute_log_marginal(
        self, context: Tensor, flow_samples: Tensor, posterior_samples: Tensor, counts: Tensor, log_evidence: Tensor
    ) -> Tensor:
        """Estimate the log marginal probability of `counts`. `posterior_samples` are from their Poisson posterior."""
        return self.flow.estimate_log_marginal(
            context, flow_samples, posterior_samples, lambda samples: self.likelihood(samples, counts, log_evidence)
        )

    def compute_loss(
        self,
        images: Tensor,
        inverse_wdm: Tensor,
        counts: Tensor,
        posterior_samples: Tensor,
        log_evidence: Tensor,
        base_samples: Tensor,
        projected_counts: Tensor,
    ) -> Tensor:
        """Return the mean negative log-probability of `posterior_samples` or of `counts`, as the objective sets.

        With a projected head, that of `projected_counts` is added.
        """
        context = self.build_context(self.summarise_images(images), inverse_wdm)
        if self.architecture.objective == "samples":
            loss = -self.flow.log_prob(posterior_samples, context).mean()
        else:
            flow_samples = self.flow.transform(base_samples, context)
            loss = -self.compute_log_marginal(context, flow_samples, posterior_samples, counts, log_evidence).mean()
        if self.projected is not None:
            loss = loss - self.projected.compute_log_probability(context, projected_counts).mean()
        return loss


class CountRegression(nn.Module):
    """The pretraining task of Filipp et al. 2025: a two-layer perceptron regresses the standardised subhalo count."""

    def __init__(self, image_encoder: ImageEncoder, total_counts: np.ndarray) -> None:
        super().__init__()
        self.images = image_encoder
        self.mean, self.std = float(total_counts.mean()), max(float(total_counts.std()), 1.0)
        self.layers = nn.Sequential(nn.Linear(image_encoder.encoder.features + 1, 128), nn.ReLU(), nn.Linear(128, 1))

    def compute_loss(self, images: Tensor, inverse_wdm: Tensor, counts: Tensor, *_: Tensor) -> Tensor:
        features = torch.cat([self.images(images), compute_wdm_features(inverse_wdm)[:, :1]], -1)
        return (self.layers(features).float()[:, 0] - (counts.sum(-1) - self.mean) / self.std).square().mean()


class Predictor(nn.Module):
    """The two flow heads of a model: `with_image` and `baseline`."""

    def __init__(
        self,
        architecture: Architecture,
        settings: FitSettings,
        pixels_per_side: int,
        band_count: int = 1,
        has_projected_head: bool = False,
    ) -> None:
        super().__init__()
        image_encoder = ImageEncoder(architecture, pixels_per_side, band_count)
        self.with_image = FlowHead(architecture, settings, image_encoder, has_projected_head)
        self.baseline = FlowHead(architecture, settings, None, has_projected_head)
