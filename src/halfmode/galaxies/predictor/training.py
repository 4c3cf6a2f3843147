"""`halfmode galaxy train`: training of the baseline flow, and then of the image-conditioned flow."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

from halfmode.galaxies.predictor.apertures import MIN_ANNULAR_PIXELS, truncate_randomly
from halfmode.galaxies.predictor.dataset import GalaxyDataset, PosteriorSamples, open_dataset
from halfmode.galaxies.predictor.model import KIND, GalaxyModel, TrainingRanges, load_model
from halfmode.galaxies.predictor.network import ANNULAR_ENCODER, Architecture, CountRegression, FlowHead, Predictor
from halfmode.galaxies.predictor.ranges import list_aperture_radii, measure_training_ranges
from halfmode.inference.devices import choose_device, set_torch_threads
from halfmode.inference.hyperparameters import TrainingHyperparameters
from halfmode.inference.model_store import TrainingDirectory, set_torch_seed
from halfmode.inference.training import Batch, TrainingBudget, get_rank_and_world_size, train_network
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath

MIN_TRAINING_GALAXIES = 8
_VALIDATION_COUNT = 20
_MAX_VALIDATION_IMAGES = 512
_MAX_SHIFT_PIXELS = 1


class TrainSettings(Architecture):
    """The `--set` keys of `galaxy train`. A galaxy's loss uses `draws` posterior samples and `draws` flow samples."""

    likelihood: Literal["poisson", "paper"] = "poisson"
    draws: int = Field(default=16, ge=1, le=1000)
    epochs: float = Field(default=16.0, gt=0, le=1e4)
    pretraining_share: float = Field(default=0.0, ge=0, lt=1)
    baseline_steps: int = Field(default=500, ge=1, le=10**7)
    batch_size: int = Field(default=64, ge=2, le=4096)
    learning_rate: float = Field(default=2e-3, gt=0, le=1)
    weight_decay: float = Field(default=0.1, ge=0, le=10)
    keep_test: bool = True


RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    # Filipp et al. 2025 do not specify layer widths, optimiser or epochs; those values are halfmode's.
    "paper": {
        "encoder": "resnet18",
        "input_pixels": None,
        "summary": 16,
        "transforms": 3,
        "hidden": 64,
        "objective": "samples",
        "likelihood": "paper",
        "draws": 100,
        "epochs": 20,
        "pretraining_share": 0.3,
        "batch_size": 32,
        "learning_rate": 5e-4,
        "keep_test": False,
    },
    # For lens hosts, which are seen over anything from a few kpc to the virial radius.
    "annular": {
        "encoder": ANNULAR_ENCODER,
        "input_pixels": None,
        "min_radius_kpc": 4.0,
        "epochs": 10,
        "baseline_steps": 200,
        "learning_rate": 5e-3,
    },
}


@dataclass(frozen=True)
class _BatchSampler:
    """A source of batches for `compute_loss`. `read_images` is None for the baseline, whose images are empty."""

    dataset: GalaxyDataset
    posterior_samples: PosteriorSamples
    settings: TrainSettings
    seed: int
    read_images: Callable[[np.ndarray, np.ndarray], np.ndarray] | None

    def _build_batch(
        self, galaxy_indices: np.ndarray, images: np.ndarray, sample_count: int, rng: np.random.Generator
    ) -> Batch:
        if self.read_images is not None and self.settings.min_radius_kpc is not None:
            radii = list_aperture_radii(self.dataset.optics, self.settings.min_radius_kpc)
            images = np.stack([truncate_randomly(image, radii, rng) for image in images])
        sample_indices = rng.permutation(self.posterior_samples.samples.shape[1])[:sample_count]
        return (
            images,
            self.dataset.parameters["inverse_wdm"][galaxy_indices].astype(np.float32),
            self.dataset.counts[galaxy_indices],
            self.posterior_samples.samples[galaxy_indices][:, sample_indices],
            self.posterior_samples.log_evidence[galaxy_indices],
            rng.standard_normal((len(galaxy_indices), len(sample_indices), 2), np.float32),
            self.dataset.projected_counts[galaxy_indices],
        )

    def _read_images(self, galaxy_indices: np.ndarray, view_indices: np.ndarray) -> np.ndarray:
        return (
            np.empty((len(galaxy_indices), 0), np.float32)
            if self.read_images is None
            else self.read_images(galaxy_indices, view_indices)
        )

    def sample_training_batch(self, candidate_indices: np.ndarray, batch_index: int) -> Batch:
        """Sample a batch of augmented views. It depends only on `seed` and `batch_index`."""
        rng, batch_size = np.random.default_rng([self.seed, batch_index, 2, 8]), self.settings.batch_size
        galaxy_indices = rng.choice(candidate_indices, batch_size, replace=len(candidate_indices) < batch_size)
        images = self._read_images(galaxy_indices, rng.integers(self.dataset.views, size=batch_size))
        # The annular encoder is already invariant to rotations and reflections.
        if self.read_images is not None and self.settings.encoder.lower() != ANNULAR_ENCODER:
            images = np.stack([_apply_augmentation(image, rng) for image in images])
        return self._build_batch(galaxy_indices, images, self.settings.draws, rng)

    def build_validation_batches(self, candidate_indices: np.ndarray) -> list[Batch]:
        """Build fixed batches of up to four views per galaxy, which may be truncated but are not transformed."""
        rng = np.random.default_rng([self.seed, 0, 0, 9])
        candidate_indices = candidate_indices[:_MAX_VALIDATION_IMAGES]
        view_count = (
            1
            if self.read_images is None
            else min(self.dataset.views, 4, _MAX_VALIDATION_IMAGES // len(candidate_indices))
        )
        pairs = np.stack(np.meshgrid(candidate_indices, np.arange(view_count)), -1).reshape(-1, 2)
        batch_pairs = np.array_split(pairs, math.ceil(len(pairs) / self.settings.batch_size))
        batches = []
        for index_pairs in batch_pairs:
            galaxy_indices, view_indices = index_pairs.T
            batches.append(
                self._build_batch(
                    galaxy_indices, self._read_images(galaxy_indices, view_indices), 4 * self.settings.draws, rng
                )
            )
        return batches


def _apply_augmentation(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random dihedral transform, and a random shift that models the 1-pixel centring error of real images."""
    transformed = np.rot90(image.mT if rng.random() < 0.5 else image, int(rng.integers(4)), (-2, -1))
    return np.roll(transformed, rng.integers(-_MAX_SHIFT_PIXELS, _MAX_SHIFT_PIXELS + 1, 2), (-2, -1))


def _compute_stage_budgets(
    settings: TrainSettings, image_count: int, sample_count: int | None, minutes: float | None
) -> dict[str, TrainingBudget]:
    """Return each stage's budget. The baseline's is fixed; the image stages divide `sample_count` or `minutes`."""
    if sample_count is None and minutes is None:
        sample_count = max(round(settings.epochs * image_count), 1)
    TrainingBudget(sample_count, minutes)  # validates that both are positive
    budgets = {"baseline": TrainingBudget(settings.baseline_steps * settings.batch_size)}
    for name, fraction in (
        ("pretraining", settings.pretraining_share),
        ("image", 1 - settings.pretraining_share),
    ):
        if fraction:
            stage_sample_count = None if sample_count is None else max(round(fraction * sample_count), 1)
            stage_minutes = None if minutes is None else fraction * minutes
            budgets[name] = TrainingBudget(stage_sample_count, stage_minutes)
    return budgets


def _build_hyperparameters(
    settings: TrainSettings, stage: str, budget: TrainingBudget, image_count: int
) -> TrainingHyperparameters:
    validation_interval = min(
        (budget.sample_count or image_count * _VALIDATION_COUNT) // _VALIDATION_COUNT, image_count
    )
    return TrainingHyperparameters(
        clip=1.0,
        learning_rate=1e-2 if stage == "baseline" else settings.learning_rate,
        weight_decay=settings.weight_decay,
        batch_size=settings.batch_size,
        views_per_validation=max(validation_interval, 4 * settings.batch_size),
        keep_best=True,
    )


def resolve_train_settings(recipe: str, overrides: Mapping[str, Any] | None) -> TrainSettings:
    """Return the settings of `recipe` with `overrides` applied."""
    if recipe not in RECIPES:
        raise InputError(f"unknown recipe '{recipe}'; {suggest_name(recipe, RECIPES)}")
    settings = TrainSettings.parse(RECIPES[recipe], overrides)
    if settings.objective == "marginal" and settings.likelihood != "poisson":
        raise InputError("the marginal objective needs the poisson likelihood; set objective=samples")
    if settings.min_radius_kpc is not None and settings.input_pixels is not None:
        raise InputError("min_radius_kpc needs unbinned images; use the recipe 'annular'")
    return settings


def _select_split_indices(dataset: GalaxyDataset, settings: TrainSettings) -> dict[str, np.ndarray]:
    """Return the galaxy indices for training and validation. Without `keep_test`, training includes the test split."""
    split_indices = {
        "train": dataset.in_split("train") if settings.keep_test else dataset.in_split("train", "test"),
        "validation": dataset.in_split("validation"),
    }
    if len(split_indices["train"]) < MIN_TRAINING_GALAXIES or not len(split_indices["validation"]):
        raise InputError(
            f"{dataset.path} has {len(split_indices['train'])} training and "
            f"{len(split_indices['validation'])} validation "
            f"galaxies; at least {MIN_TRAINING_GALAXIES} and 1 are needed"
        )
    return split_indices


@dataclass(frozen=True)
class _TrainingRun:
    """The training stages of one model: the baseline, optional pretraining, and the image-conditioned flow."""

    dataset: GalaxyDataset
    split_indices: Mapping[str, np.ndarray]
    settings: TrainSettings
    directory: TrainingDirectory
    device: torch.device

    def run(self, budgets: Mapping[str, TrainingBudget], seed: int) -> None:
        dataset, settings, galaxy_indices = self.dataset, self.settings, self.split_indices["train"]
        posterior_sample_count = settings.draws if settings.objective == "samples" else 16 * settings.draws
        posterior_samples = PosteriorSamples.from_counts(
            dataset.counts, dataset.fit_settings, settings.likelihood, posterior_sample_count, seed
        )
        training_ranges = measure_training_ranges(dataset, galaxy_indices, settings.min_radius_kpc)
        with set_torch_seed(seed):
            has_projected_head = bool(dataset.projected_counts.size)
            network = Predictor(
                settings, dataset.fit_settings, dataset.optics.pixels, len(dataset.bands), has_projected_head
            )
            assert network.with_image.images is not None
            regression = CountRegression(network.with_image.images, dataset.counts[galaxy_indices].sum(1))
        _, max_flux = training_ranges.light
        softening = dataset.optics.noise or max_flux * 1e-8 or 1.0  # the noise and the flux may both be 0
        network.with_image.images.softening.fill_(softening)
        network.baseline.flow.fit_standardisation(torch.as_tensor(posterior_samples.samples[galaxy_indices]))
        if network.baseline.projected is not None:
            mean_count = max(dataset.projected_counts[galaxy_indices].mean(), 1 / len(galaxy_indices))
            network.baseline.projected.log_mean_count.fill_(math.log(mean_count))
        stages = {
            "baseline": self._train_stage(
                "baseline", network.baseline, budgets, _BatchSampler(dataset, posterior_samples, settings, seed, None)
            )
        }
        network.with_image.load_state_dict(network.baseline.state_dict(), strict=False)  # all but the encoder
        with dataset.image_reader() as read_images:
            for name, stage_network in (("pretraining", regression), ("image", network.with_image)):
                if name in budgets:
                    stages[name] = self._train_stage(
                        name,
                        stage_network,
                        budgets,
                        _BatchSampler(dataset, posterior_samples, settings, seed, read_images),
                    )
        self.directory.save_model(network, self._build_model_card(training_ranges, stages))

    def _train_stage(
        self,
        name: str,
        network: FlowHead | CountRegression,
        budgets: Mapping[str, TrainingBudget],
        sampler: _BatchSampler,
    ) -> dict[str, Any]:
        galaxy_indices = self.split_indices["train"]
        validation_batches: Sequence[Batch] = sampler.build_validation_batches(self.split_indices["validation"])
        history = train_network(
            network,
            lambda batch_index: sampler.sample_training_batch(galaxy_indices, batch_index),
            validation_batches,
            _build_hyperparameters(self.settings, name, budgets[name], len(galaxy_indices) * self.dataset.views),
            budgets[name],
            checkpoint_path=self.directory.get_checkpoint_path(name),
            metadata=self.directory.training_specification,
            device=self.device,
        )
        return history.to_dict()

    def _build_model_card(self, training_ranges: TrainingRanges, stages: Mapping[str, Any]) -> dict[str, Any]:
        dataset, suite = self.dataset, self.dataset.record["suite"]
        return {
            "label": dataset.label,
            "request": self.directory.training_specification,
            "architecture": self.settings.model_dump(mode="json", include=set(Architecture.model_fields)),
            **{key: dataset.record[key] for key in ("extra_optics",) if key in dataset.record},
            **{key: suite[key] for key in ("notes", "projected_radius_kpc") if key in suite},
            "optics": dataset.optics.to_dict(),
            "fit": dataset.fit_settings.replace({"likelihood": self.settings.likelihood}).to_dict(),
            "known": training_ranges.to_dict(),
            "stages": stages,
            "galaxies": {name: dataset.fingerprints[rows].tolist() for name, rows in self.split_indices.items()},
        }


@with_reserved_output
def train(
    data: StrPath | GalaxyDataset,
    output: StrPath,
    *,
    recipe: str = "default",
    overrides: Mapping[str, Any] | None = None,
    views: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> GalaxyModel:
    """Train the flows with and without the image. Repeating the call resumes an interrupted run.

    Args:
        data: A dataset from `build`, or its file.
        output: The model directory to write.
        recipe: "default"; "paper" for the configuration of Filipp et al. 2025; or "annular" for a model that also
            reads partial images, such as the light of lens fits.
        overrides: Training settings, by key, as `--set` takes them.
        views: The number of training images, counting repeats. It replaces the recipe's epochs.
        minutes: The training time, as an alternative to `views`.
        seed: The random seed.
        threads: The number of threads; by default one per core.
        device: "cpu", "cuda", or "auto" for a GPU that passes a self-test.
        overwrite: Replace existing outputs.

    Returns:
        The trained model.
    """
    settings = resolve_train_settings(recipe, overrides)
    dataset = data if isinstance(data, GalaxyDataset) else open_dataset(data)
    split_indices, torch_device = _select_split_indices(dataset, settings), choose_device(device)
    if settings.encoder.lower() == ANNULAR_ENCODER and dataset.optics.pixels < MIN_ANNULAR_PIXELS:
        raise InputError(f"the annular encoder needs {MIN_ANNULAR_PIXELS} pixels, not {dataset.optics.pixels}")
    budgets = _compute_stage_budgets(settings, len(split_indices["train"]) * dataset.views, views, minutes)
    training_specification = {
        "recipe": recipe,
        "settings": settings.to_dict(),
        "data": dataset.record,
        "contents": {"dataset": dataset.checksum()},
        "budgets": {name: budget.to_dict() for name, budget in budgets.items()},
        "seed": seed,
    }
    directory = TrainingDirectory(Path(output), KIND, training_specification, later_stages=("pretraining", "image"))
    with directory.lock_for_training(overwrite) as is_finished, set_torch_threads(threads):
        if not is_finished:
            _TrainingRun(dataset, split_indices, settings, directory, torch_device).run(budgets, seed)
    if get_rank_and_world_size()[1] > 1 and torch.distributed.is_initialized():
        torch.distributed.barrier()  # rank 0 writes the model that every rank loads
    return load_model(output)
