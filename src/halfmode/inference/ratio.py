"""Network heads that map an image's features to the likelihood-to-evidence ratio r(x | θ) = p(x | θ) / p(x).

θ is one or two parameters, each scaled to [-1, 1]. The heads estimate ratios instead of posteriors because the ratios
of independent images multiply.

`SeriesHead` expands log r as a Chebyshev series in θ, normalised so that the prior mean of r is 1. Its loss, -log r at
the true θ, contrasts each image with the entire prior. The series is smooth, so the product of many ratios is too.
`ClassifierHead` is the method of Zhang et al. 2022: a classifier distinguishes joint (x, θ) pairs from shuffled pairs,
and its logit is log r.
"""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

HIDDEN_SIZE = 256


class RatioHead(nn.Module):
    """Base class. The quadrature `nodes` (points, parameters) and their prior `weights` normalise the ratio."""

    nodes: Tensor
    log_weights: Tensor

    def __init__(self, nodes: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("nodes", nodes.float(), persistent=False)
        self.register_buffer("log_weights", (weights / weights.sum()).log().float(), persistent=False)

    def compute_unnormalised_log_ratio(self, features: Tensor, points: Tensor) -> Tensor:
        """Compute log r (images, points) at `points` (points, parameters), up to a constant for each image."""
        raise NotImplementedError

    def compute_loss(self, features: Tensor, true_parameters: Tensor) -> Tensor:
        """Compute the batch's mean loss from `features` (images, features) and the true θ (images, parameters)."""
        raise NotImplementedError

    def compute_log_ratio(self, augmented_features: Tensor, points: Tensor) -> Tensor:
        """Compute the normalised log r (images, points).

        `augmented_features` is (augmentations, images, features); log r is averaged over its first axis.
        """
        nodes_and_points = torch.cat([self.nodes, points])
        unnormalised = torch.stack(
            [self.compute_unnormalised_log_ratio(features, nodes_and_points) for features in augmented_features]
        ).mean(0)
        at_nodes, at_points = unnormalised.split([len(self.nodes), len(points)], dim=1)
        return at_points - (at_nodes + self.log_weights).logsumexp(1, keepdim=True)


class SeriesHead(RatioHead):
    """Predicts the coefficients of a Chebyshev series for log r, up to the total degree `degree`."""

    orders: Tensor

    def __init__(self, feature_count: int, nodes: Tensor, weights: Tensor, degree: int) -> None:
        super().__init__(nodes, weights)
        orders = [term for term in product(range(degree + 1), repeat=nodes.shape[1]) if 0 < sum(term) <= degree]
        self.register_buffer("orders", torch.tensor(orders, dtype=torch.float32), persistent=False)
        output_layer = nn.Linear(HIDDEN_SIZE, len(orders))
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.coefficients = nn.Sequential(nn.Linear(feature_count, HIDDEN_SIZE), nn.SiLU(), output_layer)

    def _evaluate_basis(self, points: Tensor) -> Tensor:
        """Evaluate the Chebyshev products, each divided by its total degree: (points, terms)."""
        angles = points.clamp(-1, 1).acos()[:, None, :] * self.orders
        return angles.cos().prod(-1) / self.orders.sum(-1)

    def compute_unnormalised_log_ratio(self, features: Tensor, points: Tensor) -> Tensor:
        return self.coefficients(features) @ self._evaluate_basis(points).T

    def compute_loss(self, features: Tensor, true_parameters: Tensor) -> Tensor:
        coefficients = self.coefficients(features)
        log_evidence = (coefficients @ self._evaluate_basis(self.nodes).T + self.log_weights).logsumexp(1)
        return (log_evidence - (coefficients * self._evaluate_basis(true_parameters)).sum(1)).mean()


class ClassifierHead(RatioHead):
    """A binary classifier of (features, θ) pairs, whose logit is log r."""

    def __init__(self, feature_count: int, nodes: Tensor, weights: Tensor) -> None:
        super().__init__(nodes, weights)
        # One dense layer on the concatenation (features, θ), split so that the image term is computed once for all θ.
        self.from_image, self.from_point = nn.Linear(feature_count, HIDDEN_SIZE), nn.Linear(nodes.shape[1], HIDDEN_SIZE)
        self.logit = nn.Sequential(
            nn.ReLU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE // 2), nn.ReLU(), nn.Linear(HIDDEN_SIZE // 2, 1)
        )

    def compute_unnormalised_log_ratio(self, features: Tensor, points: Tensor) -> Tensor:
        return self.logit(self.from_image(features)[:, None] + self.from_point(points))[..., 0]

    def compute_loss(self, features: Tensor, true_parameters: Tensor) -> Tensor:
        image_embedding, parameter_embedding = self.from_image(features), self.from_point(true_parameters)
        # The batch is in random order, so rolling `parameter_embedding` by one row gives independent pairs.
        return (
            softplus(-self.logit(image_embedding + parameter_embedding))
            + softplus(self.logit(image_embedding + parameter_embedding.roll(1, 0)))
        ).mean() / 2
