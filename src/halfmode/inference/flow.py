"""A conditional neural spline flow, and its marginal likelihood for noisy labels.

Where the parameters θ are seen only through data d with a known likelihood, a flow trained on
posterior samples learns the intrinsic variance plus twice the noise variance. Training on

    p(d | context) = ∫ p(d | θ) q(θ | context) dθ

learns the intrinsic variance alone. The integral is estimated by multiple importance sampling from both factors,
with the balance heuristic (Veach & Guibas 1995), which is accurate whichever factor is narrower.
"""

import math
from collections.abc import Callable

import torch
import zuko
from torch import Tensor, nn

from halfmode.inference.stored_names import register_stored_names

_MIN_SCALE = 1e-3
# The conditional scale is within a factor e⁴ of the labels' standard deviation.
_LOG_SCALE_LIMIT = 4.0


class ConditionalFlow(nn.Module):
    """The density q(θ | context), for θ of shape (batch, samples, parameters) and contexts (batch, context_size).

    zuko's splines transform only [-5, 5], so labels are standardised, and then shifted and scaled as a function of the
    context. The splines then model only the distribution's shape, which needs few training examples.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self, parameter_count: int, context_size: int, transform_count: int = 2, hidden_size: int = 32
    ) -> None:
        super().__init__()
        register_stored_names(self, residual_mlp="bend")
        self.trend = nn.Linear(context_size, 2 * parameter_count)
        self.residual_mlp = nn.Sequential(
            nn.Linear(context_size, hidden_size), nn.SiLU(), nn.Linear(hidden_size, 2 * parameter_count)
        )
        self.splines = zuko.flows.NSF(
            parameter_count,
            context_size,
            transforms=transform_count,
            hidden_features=(hidden_size, hidden_size),
            activation=nn.SiLU,
        )
        with torch.no_grad():  # initialise close to a standard normal distribution
            self.trend.weight.mul_(0.3)
            for output_layer in (
                self.residual_mlp[-1],
                *(transform.hyper[-1] for transform in self.splines.transform.transforms),
            ):
                for weight in output_layer.parameters():
                    weight.zero_()
        self.register_buffer("centre", torch.zeros(parameter_count))
        self.register_buffer("scale", torch.ones(parameter_count))

    def fit_standardisation(self, labels: Tensor) -> None:
        """Set `centre` and `scale` to the mean and standard deviation of `labels` (..., parameters)."""
        flat = labels.reshape(-1, len(self.centre)).double()
        self.centre.copy_(flat.mean(0))
        self.scale.copy_(flat.std(0, correction=0).clamp(min=_MIN_SCALE))

    def _compute_location_and_scale(self, context: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = (self.trend(context) + self.residual_mlp(context)).chunk(2, -1)
        log_scale = _LOG_SCALE_LIMIT * torch.tanh(log_scale / _LOG_SCALE_LIMIT)
        return self.centre + self.scale * shift, self.scale * log_scale.exp()

    def log_prob(self, parameters: Tensor, context: Tensor) -> Tensor:
        """Compute log q(`parameters` | `context`) in float32: (batch, samples)."""
        with torch.autocast(context.device.type, enabled=False):
            context = context.float()[:, None]
            location, scale = self._compute_location_and_scale(context)
            return self.splines(context).log_prob((parameters - location) / scale) - scale.log().sum(-1)

    @torch.no_grad()
    def transform(self, noise: Tensor, context: Tensor) -> Tensor:
        """Transform standard normal `noise` into samples of θ, so that the caller controls the random generator."""
        with torch.autocast(context.device.type, enabled=False):
            context = context.float()[:, None]
            location, scale = self._compute_location_and_scale(context)
            return location + scale * self.splines(context).transform.inv(noise)

    def estimate_log_marginal(
        self,
        context: Tensor,
        flow_samples: Tensor,
        posterior_samples: Tensor,
        compute_log_densities: Callable[[Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        """Estimate log p(d | context), of shape (batch,), differentiably in the flow's weights.

        `flow_samples` come from `transform`. `compute_log_densities(θ)` returns log p(d | θ), and the normalised log
        density of the posterior from which `posterior_samples` were drawn.
        """
        samples = torch.cat([flow_samples, posterior_samples], 1)
        log_flow = self.log_prob(samples, context)
        log_likelihood, log_posterior = compute_log_densities(samples)
        log_mixture = torch.logaddexp(
            log_flow.detach() + math.log(flow_samples.shape[1]),
            log_posterior + math.log(posterior_samples.shape[1]),
        )
        return torch.logsumexp(log_likelihood + log_flow - log_mixture, 1)
