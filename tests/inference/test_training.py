import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from halfmode import InputError
from halfmode.inference import training
from halfmode.inference.encoders import build_encoder
from halfmode.inference.hyperparameters import TrainingHyperparameters
from halfmode.inference.model_store import set_torch_seed
from halfmode.inference.optimisers import compute_learning_rate
from halfmode.inference.ratio import ClassifierHead, SeriesHead
from halfmode.inference.training import TrainingBudget, train_network

SIGMA = 0.3


class GaussianRatioNetwork(nn.Module):
    """A ratio estimator for x = θ + Gaussian noise, whose exact likelihood is known."""

    def __init__(self, head="series", parameter_count=1):
        super().__init__()
        self.grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 21)] * parameter_count).view(-1, parameter_count)
        quadrature = self.grid, torch.where(self.grid.abs() == 1, 0.5, 1.0).prod(1)
        self.body = nn.Sequential(nn.Linear(parameter_count, 16), nn.BatchNorm1d(16), nn.Tanh())
        self.head = SeriesHead(16, *quadrature, 4) if head == "series" else ClassifierHead(16, *quadrature)

    def compute_loss(self, x, true_parameters):
        with torch.autocast("cpu", enabled=False):
            return self.head.compute_loss(self.body(x), true_parameters)


def get_batch(batch_index, parameter_count=1):
    rng = np.random.default_rng(batch_index)
    true_parameters = rng.uniform(-1, 1, (256, parameter_count)).astype("f4")
    return true_parameters + rng.normal(0, SIGMA, true_parameters.shape).astype("f4"), true_parameters


def train_gaussian_network(
    checkpoint_path, step_count, hyperparameters=None, metadata=None, monitors=None, **network_options
):
    with set_torch_seed(0):
        network = GaussianRatioNetwork(**network_options)
    parameter_count = network_options.get("parameter_count", 1)
    history = train_network(
        network,
        lambda batch_index: get_batch(batch_index, parameter_count),
        [get_batch(10**6, parameter_count)],
        hyperparameters or TrainingHyperparameters(learning_rate=1e-2),
        TrainingBudget(256 * step_count),
        checkpoint_path=checkpoint_path,
        metadata=metadata or {},
        device=torch.device("cpu"),
        **monitors or {},
    )
    return network, history


@pytest.mark.parametrize(
    ("head", "parameter_count", "tolerance"), [("series", 1, 0.1), ("series", 2, 0.15), ("classifier", 1, 0.25)]
)
def test_head_learns_exact_likelihood_ratio(tmp_path, head, parameter_count, tolerance):
    network, _ = train_gaussian_network(tmp_path / "c", 500, head=head, parameter_count=parameter_count)
    x = torch.full((1, parameter_count), 0.3)
    with torch.no_grad():
        actual = network.head.compute_log_ratio(network.body(x)[None], network.grid)[0]
    exact = -0.5 * ((network.grid - x) / SIGMA).square().sum(1)
    exact -= (exact + network.head.log_weights).logsumexp(0)
    assert (actual - exact)[exact > exact.max() - 2].abs().max() < tolerance * parameter_count


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_resumed_run_equals_uninterrupted_run_and_finished_run_is_unchanged(tmp_path, optimiser, interrupt_training):
    hyperparameters = TrainingHyperparameters(optimiser=optimiser, views_per_validation=20_000)
    uninterrupted, expected_history = train_gaussian_network(tmp_path / "a", 500, hyperparameters)
    with interrupt_training(lambda state: state.history.step_count == 300):
        train_gaussian_network(tmp_path / "b", 500, hyperparameters)
    assert (tmp_path / "b").exists()
    for _ in range(2):
        resumed, history = train_gaussian_network(tmp_path / "b", 500, hyperparameters)
        assert history.step_count == 500
        np.testing.assert_array_equal(history.training_losses, expected_history.training_losses)
        torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="different seed"):
        train_gaussian_network(tmp_path / "b", 500, hyperparameters, metadata={"seed": 1})


def test_callback_and_tensorboard_receive_the_recorded_losses(tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    records = []
    monitors = {"callback": records.append, "log_directory": tmp_path / "logs"}
    _, history = train_gaussian_network(tmp_path / "c", 200, monitors=monitors)
    assert [(record.views, record.training_loss) for record in records] == history.training_losses
    assert [
        (record.views, record.validation_loss) for record in records if record.validation_loss is not None
    ] == history.validations
    assert len(records) >= 100 and len(history.validations) == 20
    assert records[-1].training_loss == pytest.approx(records[-1].validation_loss, abs=0.15)
    logs = event_accumulator.EventAccumulator(str(tmp_path / "logs")).Reload()
    for tag, expected in {"loss/training": history.training_losses, "loss/validation": history.validations}.items():
        np.testing.assert_allclose([(event.step, event.value) for event in logs.Scalars(tag)], expected, rtol=1e-6)


def test_plateau_schedule_reduces_rate_after_three_validations_and_stops_after_six():
    losses = [1.0, 0.5, *[0.4995] * 6]
    rates = [
        compute_learning_rate(
            TrainingHyperparameters(schedule="plateau", learning_rate=1), 0, losses[:validation_count]
        )
        for validation_count in range(9)
    ]
    assert rates == [1, 1, 1, 1, 1, 0.1, 0.1, 0.1, 0]


def test_resnet18_has_published_parameter_count():
    # torchvision's 11,689,512, minus its 1000-way classifier.
    assert sum(weight.numel() for weight in build_encoder("resnet18", 3).parameters()) == 11_689_512 - 513_000


def test_two_processes_split_batches_and_resume_with_identical_weights(tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    process = subprocess.run(
        [*launcher, "--master-port=29631", __file__, tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert process.returncode == 0, process.stderr[-2000:]
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in range(2))
    np.testing.assert_array_equal(first["weights"], second["weights"])
    np.testing.assert_array_equal(first["weights"], first["resumed_weights"])
    assert first["steps"] == 50
    assert first["loss"] < -0.5


def flatten_weights(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()]).numpy()


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    trained_network, history = train_gaussian_network(output_directory / "checkpoint", 100)
    training.CHECKPOINT_INTERVAL_SECONDS = -1
    original_step = training._TrainingState.step

    def step_or_interrupt(state, *arguments):
        if state.history.step_count == 20:
            raise KeyboardInterrupt
        original_step(state, *arguments)

    with patch.object(training._TrainingState, "step", step_or_interrupt), pytest.raises(KeyboardInterrupt):
        train_gaussian_network(output_directory / "resumed", 100)
    torch.distributed.barrier()
    resumed_network, _ = train_gaussian_network(output_directory / "resumed", 100)
    np.savez(
        output_directory / os.environ["RANK"],
        weights=flatten_weights(trained_network),
        resumed_weights=flatten_weights(resumed_network),
        steps=history.step_count,
        loss=history.losses[-1],
    )
