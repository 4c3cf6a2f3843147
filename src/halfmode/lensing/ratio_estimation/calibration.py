"""Post-training steps within a time budget: the substructure head, bias correction, outlier limits and scores."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from halfmode.inference.bias_correction import (
    GROUP_SIZE,
    ScoreSamples,
    estimate_effective_calibration_size,
    fit_bias_correction,
)
from halfmode.inference.devices import create_training_autocast, set_torch_threads
from halfmode.inference.grid_posterior import interpolate_rows
from halfmode.inference.training import TrainingBudget, TrainingHistory
from halfmode.lensing.data.likelihood_result import SLOPE_KEY
from halfmode.lensing.ratio_estimation.model import LensModel
from halfmode.lensing.ratio_estimation.out_of_distribution import PEAK_INDEX, get_abundance
from halfmode.lensing.ratio_estimation.training_data import MatchedPair, TrainingData, build_batch
from halfmode.lensing.simulation.simulator import Simulation
from halfmode.runtime.progress import report_progress
from halfmode.runtime.workers import Workers

VALIDATION_TIME_FRACTION, TRAINING_TIME_FRACTION = 0.05, 0.7
# After a slow start, such as JIT compilation, the run exceeds its budget rather than skipping calibration.
MIN_CALIBRATION_TIME_FRACTION = 0.15

# Calibration images per validation image. The bias and the tails of the outlier statistics need a larger sample.
CALIBRATION_FACTOR = 6
MAX_GROUP_COUNT = 8000
SAMPLES_PER_MATCHED_PAIR, MAX_MATCHED_PAIRS = 20, 30_000
# The fraction of the remaining time that each stage may spend on its images.
STAGE_TIME_FRACTIONS = {"matched pairs": 0.2, "halo-free": 0.1, "groups": 0.5, "held out": 0.85}
ColumnArrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Deadline:
    """A time limit. `end` is a value of `time.monotonic`, in seconds."""

    end: float = math.inf

    def create_stage_deadline(self, fraction: float) -> Deadline:
        """Return the deadline of a stage that starts now and may use `fraction` of the remaining time."""
        now = time.monotonic()
        return Deadline(now + fraction * (self.end - now))

    def iterate_until_expired[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items` until the deadline passes. The first item is always yielded."""
        for item in items:
            yield item
            if time.monotonic() > self.end:
                return


class RunBudget(TrainingBudget):
    """A budget whose `minutes` limit the full run. The training loop gets `TRAINING_TIME_FRACTION` of them."""

    def compute_spent_fraction(self, history: TrainingHistory) -> float:
        return super().compute_spent_fraction(replace(history, seconds=history.seconds / TRAINING_TIME_FRACTION))

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or math.inf)

    def create_validation_deadline(self) -> Deadline:
        """Return the deadline for producing the validation images, starting now."""
        return Deadline(time.monotonic() + VALIDATION_TIME_FRACTION * self.seconds)

    def create_calibration_deadline(self, elapsed_seconds: float) -> Deadline:
        """Return the deadline for `calibrate_model`, starting now, after `elapsed_seconds` of the run."""
        remaining_seconds = max(self.seconds - elapsed_seconds, MIN_CALIBRATION_TIME_FRACTION * self.seconds)
        return Deadline(time.monotonic() + remaining_seconds)


def calibrate_model(
    model: LensModel, training_data: TrainingData, sample_count: int, thread_count: int, deadline: Deadline
) -> dict[str, float]:
    """Calibrate `model` in place, after training on `sample_count` images, and return the scores for its card.

    Each stage uses fewer images than its target if that is needed to meet `deadline`.
    """
    fit_substructure_head(model, training_data, sample_count, thread_count, deadline)
    group_scores = _collect_group_scores(model, training_data, sample_count, thread_count, deadline)
    image_count = CALIBRATION_FACTOR * model.config.training.validation_images
    batches = deadline.create_stage_deadline(STAGE_TIME_FRACTIONS["held out"]).iterate_until_expired(
        training_data.iterate_held_out(image_count)
    )
    columns = _collect_columns(
        "Calibrating", partial(_compute_held_out_columns, model), batches, image_count, thread_count
    )
    held_out = _build_score_samples(columns)
    correction = fit_bias_correction(model.axes, held_out, group_scores)
    model.cpu().correction.copy_(torch.from_numpy(correction.linear_term))
    model.power.fill_(correction.inverse_temperature)
    log_ratio, summary_statistics, features = (
        torch.from_numpy(columns[name]) for name in ("log_ratio", "summary_statistics", "features")
    )
    model.reference.calibrate(
        summary_statistics, features, columns["scaled_parameters"], columns["abundance"], held_out.galaxy_ids >= 0
    )
    true_log_ratios = interpolate_rows(
        model.axes, model.on_grid(model.corrected(log_ratio, features)), held_out.true_parameters
    )
    log_peak_snr = columns["summary_statistics"][:, PEAK_INDEX]
    return {
        "information": float(true_log_ratios.mean()),
        "information_error": float(true_log_ratios.std() / np.sqrt(len(true_log_ratios))),
        "power": correction.inverse_temperature,
        "strength": 1 / correction.ridge_penalty,
        "calibrated_on": estimate_effective_calibration_size(
            held_out.true_parameters, correction.held_out_scores, held_out.galaxy_ids, log_peak_snr
        ),
        "images": len(true_log_ratios),
    }


def fit_substructure_head(
    model: LensModel, training_data: TrainingData, sample_count: int, thread_count: int, deadline: Deadline
) -> None:
    """Train the model's substructure head, if it has one, and calibrate its logit offset on halo-free lenses."""
    if model.substructure is None:
        return
    halo_free_count = model.config.training.validation_images
    pair_count = max(halo_free_count, min(sample_count // SAMPLES_PER_MATCHED_PAIR, MAX_MATCHED_PAIRS))
    matched_pairs = deadline.create_stage_deadline(STAGE_TIME_FRACTIONS["matched pairs"]).iterate_until_expired(
        training_data.iterate_matched_pairs(pair_count)
    )
    columns = _collect_columns(
        "Simulating matched pairs",
        partial(_compute_matched_pair_columns, model),
        matched_pairs,
        pair_count,
        thread_count,
    )
    head_inputs = (
        torch.as_tensor(columns[name], device=model.power.device) for name in ("with_halos", "halo_free", "slopes")
    )
    model.substructure.fit(*head_inputs)
    halo_free = deadline.create_stage_deadline(STAGE_TIME_FRACTIONS["halo-free"]).iterate_until_expired(
        training_data.iterate_halo_free(halo_free_count)
    )
    columns = _collect_columns(
        "Evaluating halo-free lenses",
        partial(_compute_halo_free_columns, model),
        halo_free,
        halo_free_count,
        thread_count,
    )
    model.substructure.calibrate_logit_offset(columns["substructure"], columns["is_real"])


def _collect_group_scores(
    model: LensModel, training_data: TrainingData, sample_count: int, thread_count: int, deadline: Deadline
) -> ScoreSamples | None:
    """Compute the scores of grouped simulations, which measure each source galaxy's bias, or None with no groups."""
    image_count = GROUP_SIZE * min(int(model.config.training.hardening * sample_count / GROUP_SIZE), MAX_GROUP_COUNT)
    if training_data.iterate_groups is None or not image_count:
        return None
    batches = deadline.create_stage_deadline(STAGE_TIME_FRACTIONS["groups"]).iterate_until_expired(
        training_data.iterate_groups(image_count)
    )
    return _build_score_samples(
        _collect_columns(
            "Simulating source groups", partial(_compute_group_columns, model), batches, image_count, thread_count
        )
    )


def _build_score_samples(columns: ColumnArrays) -> ScoreSamples:
    return ScoreSamples(*(columns[field.name] for field in fields(ScoreSamples)))


def _collect_columns[Item](
    label: str,
    compute_columns: Callable[[Item], ColumnArrays],
    batches: Iterable[Item],
    total_count: int,
    thread_count: int,
) -> ColumnArrays:
    """Apply `compute_columns` to `batches` in parallel, and concatenate the arrays of each name."""
    chunks, completed_count = [], 0
    with set_torch_threads(1), report_progress(label, total_count) as update_progress:
        for chunk in Workers(thread_count).map(compute_columns, batches):
            chunks.append(chunk)
            completed_count += len(next(iter(chunk.values())))
            update_progress(completed_count)
    return {name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in list(chunks[0])}


def _compute_score_columns(model: LensModel, simulation: Simulation, log_ratio: Tensor) -> ColumnArrays:
    """Return the score and curvature of `log_ratio` at the true parameters, named as the fields of `ScoreSamples`."""
    true_parameters, grids = np.stack([simulation.parameters[name] for name in model.axes], 1), model.on_grid(log_ratio)
    scores, curvatures = (
        np.stack(
            [interpolate_rows(model.axes, grids, true_parameters, axis, order) for axis in range(len(model.axes))], 1
        )
        for order in (1, 2)
    )
    return {
        "true_parameters": true_parameters,
        "scores": scores,
        "curvatures": curvatures,
        "galaxy_ids": simulation.galaxies,
    }


@torch.no_grad()
def _compute_training_features(model: LensModel, simulation: Simulation) -> Tensor:
    """Compute features with one transform in training precision: more images reduce the error more than precision."""
    device = model.power.device
    images, conditions = (tensor.to(device) for tensor in build_batch(model.config, simulation)[:2])
    with create_training_autocast(device):
        return model.network.compute_features(images, conditions)


def _compute_matched_pair_columns(model: LensModel, pair: MatchedPair) -> ColumnArrays:
    with_halos, halo_free = (_compute_training_features(model, simulation).cpu().numpy() for simulation in pair)
    slopes = model.targets.scale_values(pair[0].parameters)[:, model.config.infer.index(SLOPE_KEY)]
    return {"with_halos": with_halos, "halo_free": halo_free, "slopes": slopes}


def _compute_halo_free_columns(model: LensModel, simulation: Simulation) -> ColumnArrays:
    substructure = model.examine(simulation.images, simulation.parameters).substructure
    assert substructure is not None
    return {"substructure": substructure, "is_real": simulation.galaxies >= 0}


@torch.no_grad()
def _compute_group_columns(model: LensModel, simulation: Simulation) -> ColumnArrays:
    features = _compute_training_features(model, simulation)
    log_ratio = model.network.head.compute_log_ratio(
        features[None], model.targets.build_scaled_grid(model.axes).to(features.device)
    )
    encoded = features[:, : model.network.encoder.features]
    return _compute_score_columns(model, simulation, log_ratio) | {"features": encoded.cpu().numpy()}


def _compute_held_out_columns(model: LensModel, simulation: Simulation) -> ColumnArrays:
    output = model.examine(simulation.images, simulation.parameters)
    return _compute_score_columns(model, simulation, output.log_ratio) | {
        "log_ratio": output.log_ratio.cpu().numpy(),
        "summary_statistics": output.summary_statistics.cpu().numpy(),
        "features": output.features.cpu().numpy(),
        "scaled_parameters": model.targets.scale_values(simulation.parameters),
        "abundance": get_abundance(simulation.parameters),
    }
