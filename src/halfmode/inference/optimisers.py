"""The optimisers and learning-rate schedules that `TrainingHyperparameters` selects."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfmode.inference.hyperparameters import TrainingHyperparameters

WARM_UP_FRACTION = 0.03
PLATEAU_THRESHOLD = 1e-3


class _Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024), scaled to AdamW's step size. torch's version does not support convolutions."""

    def __init__(self, weights: Sequence[Tensor], weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.05)
            update = _orthogonalise_matrix(weight.grad.lerp(momentum, 0.95).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(weight.shape), alpha=-0.2 * group["lr"] * math.sqrt(max(update.shape)))


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Move all singular values of `matrix` towards 1, by five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


def build_optimisers(network: nn.Module, hyperparameters: TrainingHyperparameters) -> list[torch.optim.Optimizer]:
    """Build AdamW, and Muon if selected. Biases and normalisation parameters have no weight decay."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    matrices = [weight for weight in weights if weight.ndim > 1]
    vectors = [weight for weight in weights if weight.ndim <= 1]
    muon_matrices = matrices[:-1] if hyperparameters.optimiser == "muon" else []
    groups: list[dict[str, Any]] = [
        {"params": matrices[len(muon_matrices) :]},
        {"params": vectors, "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, weight_decay=hyperparameters.weight_decay, fused=True)
    return [adamw, _Muon(muon_matrices, hyperparameters.weight_decay)] if muon_matrices else [adamw]


def compute_learning_rate(
    hyperparameters: TrainingHyperparameters, budget_fraction: float, losses: Sequence[float]
) -> float:
    """Compute the learning rate at `budget_fraction` (0 to 1), after the validation `losses`. Zero stops training."""
    if hyperparameters.schedule == "one-cycle":
        warm_up_factor, decay_factor = (
            0.02 + budget_fraction / WARM_UP_FRACTION,
            (1 - budget_fraction) / (1 - WARM_UP_FRACTION),
        )
        return hyperparameters.learning_rate * max(0.0, min(warm_up_factor, decay_factor))
    rate, best_loss, plateau_length = hyperparameters.learning_rate, math.inf, 0
    for loss in losses:
        if loss < best_loss - PLATEAU_THRESHOLD:
            best_loss, plateau_length = loss, 0
        else:
            plateau_length += 1
        if plateau_length == 3:
            rate /= 10  # a second reduction (after a cooldown of 2, and 3 more) would follow the stop at 6
    return 0.0 if plateau_length >= 6 else rate
