"""The training loop of all networks: budgets, validation, checkpoints, exact resumption and `torchrun` support."""

import atexit
import copy
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from halfmode.inference.devices import create_training_autocast
from halfmode.inference.hyperparameters import TrainingHyperparameters
from halfmode.inference.monitoring import TrainingCallback, TrainingProgress, open_monitor
from halfmode.inference.optimisers import build_optimisers, compute_learning_rate
from halfmode.runtime.errors import InputError, OutputExistsError
from halfmode.runtime.file_format import build_format_header, find_differing_keys, validate_file_type
from halfmode.runtime.outputs import StrPath, write_atomically
from halfmode.runtime.progress import report_progress
from halfmode.runtime.workers import Workers

Batch = Sequence[Any]
CHECKPOINT_INTERVAL_SECONDS = 30.0
# The numbers of points on the loss curves. An extra validation needs this many training samples per validation sample.
TRAINING_POINT_COUNT, VALIDATION_POINT_COUNT, SAMPLES_PER_VALIDATION_SAMPLE = 100, 20, 8


@dataclass(frozen=True)
class TrainingBudget:
    """Training stops after `sample_count` samples or `minutes`, whichever is first, summed over resumed runs."""

    sample_count: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.sample_count, self.minutes) if limit is not None]
        if not limits or not all(0 < limit < math.inf for limit in limits):
            raise InputError(
                "training needs a positive number of views or of minutes; "
                f"got views={self.sample_count}, minutes={self.minutes}"
            )

    def compute_spent_fraction(self, history: TrainingHistory) -> float:
        """Compute the fraction of the budget that `history` has used. Training stops at 1."""
        sample_fraction = history.sample_count / (self.sample_count or math.inf)
        time_fraction = history.seconds / 60 / (self.minutes or math.inf)
        return max(sample_fraction, time_fraction)

    def to_dict(self) -> dict[str, Any]:
        """The budget under its stored keys."""
        return {"views": self.sample_count, "minutes": self.minutes}


@dataclass
class TrainingHistory:
    """The progress of a training run. `validations` and `training_losses` list (sample count, loss)."""

    step_count: int = 0
    sample_count: int = 0
    seconds: float = 0.0
    validations: list[tuple[int, float]] = field(default_factory=list)
    training_losses: list[tuple[int, float]] = field(default_factory=list)

    @property
    def losses(self) -> list[float]:
        return [loss for _, loss in self.validations]

    def to_dict(self) -> dict[str, Any]:
        """The history under its stored keys."""
        return {
            "steps": self.step_count,
            "views": self.sample_count,
            "seconds": self.seconds,
            "validations": list(self.validations),
            "training_losses": list(self.training_losses),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> TrainingHistory:
        """The inverse of `to_dict`."""
        return cls(
            stored["steps"],
            stored["views"],
            stored["seconds"],
            stored["validations"],
            stored.get("training_losses", []),
        )


def get_rank_and_world_size() -> tuple[int, int]:
    """Get this process's rank and the process count under `torchrun`, or (0, 1) without it."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def train_network(
    network: Any,
    get_batch: Callable[[int], Batch],
    validation_batches: Sequence[Batch],
    hyperparameters: TrainingHyperparameters,
    budget: TrainingBudget,
    *,
    checkpoint_path: Path,
    metadata: Mapping[str, Any],
    device: torch.device,
    loader_count: int = 1,
    callback: TrainingCallback | None = None,
    log_directory: StrPath | None = None,
) -> TrainingHistory:
    """Minimise `network.compute_loss(*batch)` in place, and leave `network` on the CPU in eval mode.

    `get_batch(index)` returns a batch of arrays or tensors, and must depend only on `index`. If `loader_count` is above
    1, that many threads prefetch batches. An existing checkpoint at `checkpoint_path` is resumed; its `metadata`,
    `hyperparameters` and `budget` must match these.

    On rank 0, each `TrainingProgress` is passed to `callback`, and logged for TensorBoard in `log_directory`.
    """
    rank, world_size = get_rank_and_world_size()
    if world_size > 1 and not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)  # its threads can abort the interpreter at shutdown
    specification = json.loads(
        json.dumps({**metadata, "recipe": hyperparameters.to_dict(), "budget": budget.to_dict()})
    )
    state = _TrainingState(
        network.to(device, memory_format=torch.channels_last), hyperparameters, device, specification
    )
    if checkpoint_path.exists():
        state.restore(checkpoint_path)
    history = state.history
    batch_indices = count(history.step_count * world_size + rank, world_size)
    batches: Any = Workers(loader_count).map(get_batch, batch_indices)
    validation_size = sum(len(batch[0]) for batch in validation_batches)
    with (
        report_progress("Training", 1.0) as update_progress,
        closing(batches),
        open_monitor(callback, log_directory) if rank == 0 else open_monitor(None, None) as monitor,
    ):
        last_checkpoint_time = last_step_time = time.monotonic()
        fraction = budget.compute_spent_fraction(history)
        while fraction < 1 and (learning_rate := compute_learning_rate(hyperparameters, fraction, history.losses)):
            state.step(next(batches), learning_rate)
            now = time.monotonic()
            history.seconds += _compute_mean_over_processes(now - last_step_time, device)
            last_step_time = now
            previous_fraction, fraction = fraction, budget.compute_spent_fraction(history)
            validation_loss = None
            if _is_validation_due(hyperparameters, history, previous_fraction, fraction, validation_size):
                validation_loss = state.validate(validation_batches)
            if validation_loss is not None or _is_past_next_point(previous_fraction, fraction, TRAINING_POINT_COUNT):
                training_loss = state.record_training_loss()
                monitor(
                    TrainingProgress(
                        history.sample_count, history.seconds, learning_rate, training_loss, validation_loss
                    )
                )
            if rank == 0 and now - last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
                state.save(checkpoint_path)
                last_checkpoint_time = now
            loss_text = f", validation loss {history.losses[-1]:.3f}" if history.validations else ""
            update_progress(min(fraction, 1.0), f"{history.sample_count:,} views{loss_text}")
    if not history.validations or history.validations[-1][0] < history.sample_count:
        state.validate(validation_batches)
    if rank == 0:
        state.save(checkpoint_path)
    if state.best_weights:
        network.load_state_dict(state.best_weights)
    network.cpu().eval()
    return history


def _is_past_next_point(previous_fraction: float, fraction: float, point_count: int) -> bool:
    return int(fraction * point_count) > int(previous_fraction * point_count)


def _is_validation_due(
    hyperparameters: TrainingHyperparameters,
    history: TrainingHistory,
    previous_fraction: float,
    fraction: float,
    validation_size: int,
) -> bool:
    """Validate at the end, every `views_per_validation` samples, and more often if that cannot change the result."""
    previous_count, interval = (
        history.validations[-1][0] if history.validations else 0,
        hyperparameters.views_per_validation,
    )
    if fraction >= 1 or history.sample_count // interval > previous_count // interval:
        return True
    return (
        hyperparameters.schedule != "plateau"
        and not hyperparameters.keep_best
        and _is_past_next_point(previous_fraction, fraction, VALIDATION_POINT_COUNT)
        and history.sample_count - previous_count >= SAMPLES_PER_VALIDATION_SAMPLE * validation_size
    )


def _compute_mean_over_processes(value: float, device: torch.device) -> float:
    """Average `value` over ranks. They must agree on elapsed time and losses, or they stop at different steps."""
    if not distributed.is_initialized():
        return value
    total = torch.tensor(value, device=device)
    distributed.all_reduce(total)
    return total.item() / distributed.get_world_size()


class _LossModule(nn.Module):
    """Exposes `network.compute_loss` as `forward`, which `DistributedDataParallel` wraps."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.network.compute_loss(*tensors)


class _TrainingState:
    """The network, optimisers, history and best weights: the contents of a checkpoint.

    `specification` identifies the run. `restore` rejects a checkpoint with a different specification.
    """

    def __init__(
        self,
        network: Any,
        hyperparameters: TrainingHyperparameters,
        device: torch.device,
        specification: dict[str, Any],
    ) -> None:
        self.network, self.hyperparameters, self.device, self.specification = (
            network,
            hyperparameters,
            device,
            specification,
        )
        self.optimisers = build_optimisers(network, hyperparameters)
        self.history = TrainingHistory()
        self.best_weights: dict[str, Tensor] = {}
        # The sum and the count of the losses since the last record. They stay on the device, so that steps do not wait.
        self.loss_totals = torch.zeros(2, device=device)
        self._loss_module: nn.Module = _LossModule(network)
        if distributed.is_initialized():
            # `find_unused_parameters` also disables the reordering of gradient buckets, so resumption is exact.
            self._loss_module = DistributedDataParallel(
                self._loss_module, broadcast_buffers=False, find_unused_parameters=True
            )

    def _iterate_parameter_groups(self) -> Iterator[dict[str, Any]]:
        return (group for optimiser in self.optimisers for group in optimiser.param_groups)

    def _upload_batch(self, batch: Batch) -> list[Tensor]:
        return [torch.as_tensor(array).to(self.device, non_blocking=self.device.type == "cuda") for array in batch]

    def step(self, batch: Batch, learning_rate: float) -> None:
        """Take one optimisation step on `batch`."""
        for group in self._iterate_parameter_groups():
            group["lr"] = learning_rate
        self._update_weights(self._upload_batch(batch))
        self.history.step_count += 1
        self.history.sample_count += len(batch[0]) * get_rank_and_world_size()[1]

    def _update_weights(self, tensors: Sequence[Tensor]) -> None:
        self.network.train().zero_grad()
        with create_training_autocast(self.device):
            loss = self._loss_module(*tensors)
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), self.hyperparameters.clip, foreach=True)
        for optimiser in self.optimisers:
            with create_training_autocast(self.device):  # for Muon's matrix products
                optimiser.step()
        self.loss_totals[0].add_(loss.detach())
        self.loss_totals[1].add_(1)

    def record_training_loss(self) -> float:
        """Append this process's mean loss since the previous record to the history, and return it."""
        total, step_count = self.loss_totals.tolist()
        self.loss_totals.zero_()
        if math.isfinite(total):  # the card is strict JSON; `validate` reports a divergence
            self.history.training_losses.append((self.history.sample_count, total / step_count))
        return total / step_count

    @torch.no_grad()
    def validate(self, batches: Sequence[Batch]) -> float:
        """Append the mean loss of `batches` to the history, update `best_weights`, and return the loss."""
        self.network.eval()
        with create_training_autocast(self.device):
            total = sum(
                self.network.compute_loss(*self._upload_batch(batch)).item() * len(batch[0]) for batch in batches
            )
        loss = _compute_mean_over_processes(total / sum(len(batch[0]) for batch in batches), self.device)
        if not math.isfinite(loss):
            raise InputError(
                f"training diverged after {self.history.sample_count:,} views (validation loss {loss}); "
                f"lower learning_rate, which is {self.hyperparameters.learning_rate:g}"
            )
        if self.hyperparameters.keep_best and loss < min(self.history.losses, default=math.inf):
            self.best_weights = copy.deepcopy(self.network.state_dict())
        self.history.validations.append((self.history.sample_count, loss))
        return loss

    def _iterate_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield "loss_totals", self.loss_totals
        yield from ((f"network/{name}", value) for name, value in self.network.state_dict().items())
        yield from ((f"best/{name}", value) for name, value in self.best_weights.items())
        for optimiser_index, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                yield from ((f"{optimiser_index}/{index}/{name}", value) for name, value in state.items())

    def save(self, path: Path) -> None:
        header = {
            **build_format_header("checkpoint"),
            "identity": self.specification,
            "history": self.history.to_dict(),
        }
        tensors = {name: value.cpu().contiguous() for name, value in self._iterate_tensors()}
        with write_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_bytes(save(tensors, {"about": json.dumps(header)}))

    def restore(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["about"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}); delete it, and run this again") from error
        validate_file_type(path, header, "checkpoint")
        if differing_keys := find_differing_keys(header["identity"], self.specification):
            raise OutputExistsError(
                f"{path.parent} holds an unfinished run with a different {', '.join(differing_keys)}; "
                "choose another name, or start again with --overwrite"
            )
        self.history = TrainingHistory.from_dict(header["history"])
        self.network.load_state_dict(_select_by_prefix(tensors, "network/"))
        self.loss_totals.copy_(tensors.get("loss_totals", self.loss_totals))
        self.best_weights = _select_by_prefix(tensors, "best/")
        for optimiser_index, optimiser in enumerate(self.optimisers):
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            for index, weight in enumerate(weights):
                # Fused optimisers iterate in memory order, so each moment needs the memory format of `weight`.
                optimiser.state[weight] = {
                    name: torch.empty_like(weight).copy_(value) if value.ndim else value.to(self.device)
                    for name, value in _select_by_prefix(tensors, f"{optimiser_index}/{index}/").items()
                }


def _select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
