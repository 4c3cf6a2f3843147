"""Training, validation and calibration data, from the simulator or from a stored dataset.

Each batch is a deterministic function of its index, so that an interrupted training resumes exactly.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from halfmode.inference.bias_correction import GROUP_SIZE
from halfmode.inference.training import Batch, get_rank_and_world_size
from halfmode.lensing.ratio_estimation.image_operations import DIHEDRAL_TRANSFORM_COUNT, apply_dihedral_transform
from halfmode.lensing.ratio_estimation.network import InferredParameters
from halfmode.lensing.ratio_estimation.preprocessing import build_network_inputs
from halfmode.lensing.ratio_estimation.training_image_hashes import get_training_row_mask, hash_dataset_images
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.datasets import NO_SPLIT, Dataset
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.simulator import Simulation, Simulator
from halfmode.lensing.simulation.sources.catalogues import Sources, describe_sources, open_sources
from halfmode.lensing.simulation.sources.stamp import SPLITS, Catalogue, SourceGenerator
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import compute_array_checksum

# A simulated batch is reused after about this many pixels of other images, and at least this many batches.
PIXELS_BETWEEN_REPEATS, MIN_CYCLE_LENGTH = 40_000_000, 16
VALIDATION_BATCH_SIZE, MIN_VALIDATION_IMAGES = 125, 8
# The first index of validation images, so that they share no procedural galaxy with training images.
FIRST_HELD_OUT_IMAGE = 2**50
# The first index of training images. No dataset reaches it, so no dataset of any seed contains them.
FIRST_TRAINING_IMAGE = 3 * FIRST_HELD_OUT_IMAGE
FIRST_GROUPED_IMAGE, FIRST_MATCHED_PAIR_IMAGE = 2 * FIRST_HELD_OUT_IMAGE, 5 * FIRST_HELD_OUT_IMAGE // 2
MATCHED_PAIRS_PER_GALAXY = 8
MAX_REAL_FRACTION, REPRESENTATIVE_GALAXY_COUNT = 0.75, 30
_TRAIN, _VALIDATION = SPLITS.index("train"), SPLITS.index("validation")
# The same scenes and noise, with their halos and without.
MatchedPair = tuple[Simulation, Simulation]


class _GroupedParameterSamples(ParameterSamples):
    """Samples in which each `GROUP_SIZE` consecutive images share the random streams in `_shared_keys`."""

    def __init__(
        self, config: LensConfig, seed: int, indices: np.ndarray, fixed_parameters: Mapping[str, Any] | None
    ) -> None:
        self._group_samples = ParameterSamples(config, seed, indices - indices % GROUP_SIZE)
        self._shared_keys = ("galaxy", "source.magnitude", "source.R_half", *config.infer)
        super().__init__(config, seed, indices, fixed_parameters)

    def draw_uniform(self, stream_name: str) -> np.ndarray:
        key = stream_name.split()[0]  # the stream "galaxy stretch" has the key "galaxy"
        if key in self._shared_keys:
            return self._group_samples.draw_uniform(stream_name)
        return super().draw_uniform(stream_name)


class GroupedSimulator(Simulator):
    """Simulates groups of `GROUP_SIZE` images that share only their source galaxy and the inferred parameters.

    The config's `galaxies.images_per_made_galaxy` must be a multiple of `GROUP_SIZE`.
    """

    def draws(self, indices: Iterable[int], given: Mapping[str, Any] | None = None) -> ParameterSamples:
        return _GroupedParameterSamples(self.config, self.seed, np.fromiter(indices, np.int64), given)


@dataclass(frozen=True)
class TrainingData:
    """The data of one training run. Each `iterate_*` function takes an image count, and yields batches.

    Attributes:
        get_batch: Returns the training batch of a given index.
        iterate_held_out: Yields validation images; a stored dataset may have fewer than requested.
        iterate_matched_pairs: Yields the pairs that train the substructure head.
        iterate_halo_free: Yields validation images with no halos.
        sources: The description of the source galaxies, for the model card.
        galaxy_keys: The keys of all real source galaxies used.
        input_checksums: Checksums of the data from the user's files or functions.
        iterate_groups: Yields the images of a `GroupedSimulator`. It is None for a stored dataset.
        image_hashes: Hashes of the stored images used. It is None for simulated data.
    """

    get_batch: Callable[[int], Batch]
    iterate_held_out: Callable[[int], Iterator[Simulation]]
    iterate_matched_pairs: Callable[[int], Iterator[MatchedPair]]
    iterate_halo_free: Callable[[int], Iterator[Simulation]]
    sources: dict[str, Any]
    galaxy_keys: list[int]
    input_checksums: dict[str, str]
    iterate_groups: Callable[[int], Iterator[Simulation]] | None = None
    image_hashes: np.ndarray | None = None


def build_batch(config: LensConfig, simulation: Simulation, transform_index: int = 0) -> Batch:
    """Return (preprocessed images under one dihedral transform, conditions, scaled true parameters)."""
    images, conditions = build_network_inputs(config, torch.as_tensor(simulation.images), simulation.parameters)
    return (
        apply_dihedral_transform(images, transform_index),
        conditions,
        InferredParameters(config).scale_values(simulation.parameters),
    )


def build_simulated_training_data(
    config: LensConfig, sources: Sources, seed: int, device: str, first_image: int = FIRST_TRAINING_IMAGE
) -> TrainingData:
    """Return data that are simulated on demand, with no source galaxy from the test split.

    Each simulated batch is used `training.repeats` times, under different dihedral transforms if `training.turns`.
    `first_image` is the simulator's index of the first training image.
    """
    catalogue, source_generator = open_sources(sources, config.galaxies.model_copy(update={"split": "all"}))
    non_test_records = [record for record in catalogue if record.split != "test"]
    if catalogue and not any(record.split == "train" for record in non_test_records):
        raise InputError(f"none of the {len(catalogue)} source galaxies is in the train split")

    def build_simulator(split: str, simulator_class: type[Simulator] = Simulator, **galaxy_overrides: Any) -> Simulator:
        galaxy_defaults = {"procedural_share": 0.5, "vary": True} | config.galaxies.model_dump(exclude_none=True)
        galaxies = config.galaxies.model_copy(update=galaxy_defaults | galaxy_overrides | {"split": "all"})
        split_records = [record for record in non_test_records if record.split == split]
        split_config = config.model_copy(update={"galaxies": galaxies})
        return simulator_class(split_config, sources=split_records or source_generator, seed=seed, device=device)

    # Held-out images use real galaxies without augmentation, as inference does, if the split is representative.
    real_fraction = min(
        MAX_REAL_FRACTION,
        sum(record.split == "validation" for record in non_test_records) / REPRESENTATIVE_GALAXY_COUNT,
    )
    training_simulator = build_simulator("train")
    validation_simulator = build_simulator(
        "validation", images_per_made_galaxy=2, vary=False, procedural_share=1 - real_fraction
    )
    batch_size, repeat_count, world_size = (
        config.training.batch_size,
        config.training.repeats,
        get_rank_and_world_size()[1],
    )
    cycle_length = (
        max(MIN_CYCLE_LENGTH, PIXELS_BETWEEN_REPEATS // (batch_size * config.instrument.pixels**2))
        if repeat_count > 1
        else 1
    )

    @lru_cache(cycle_length + 4 if repeat_count > 1 else 0)
    def simulate_batch(batch_index: int) -> Batch:
        first_index = first_image + batch_index * batch_size
        return build_batch(config, training_simulator.run(range(first_index, first_index + batch_size), on_device=True))

    def get_batch(batch_index: int) -> Batch:
        cycle_index, index_in_cycle = divmod(batch_index, cycle_length * world_size)
        images, *other_tensors = simulate_batch(
            cycle_index // repeat_count * cycle_length * world_size + index_in_cycle
        )
        transform_index = (
            (index_in_cycle + 3 * (cycle_index % repeat_count)) % DIHEDRAL_TRANSFORM_COUNT
            if config.training.turns
            else 0
        )
        return apply_dihedral_transform(images, transform_index), *other_tensors

    held_out = partial(_simulate_batches, validation_simulator, FIRST_HELD_OUT_IMAGE)
    halo_free = partial(_simulate_batches, validation_simulator, FIRST_HELD_OUT_IMAGE, halos=False)
    matched_pairs = partial(
        _simulate_matched_pairs, build_simulator("train", images_per_made_galaxy=MATCHED_PAIRS_PER_GALAXY)
    )
    groups = partial(
        _simulate_batches,
        build_simulator("train", GroupedSimulator, images_per_made_galaxy=GROUP_SIZE),
        FIRST_GROUPED_IMAGE,
    )
    description = describe_sources(sources, non_test_records)
    if non_test_records:
        description["procedural_share"] = training_simulator.population.procedural_fraction
    input_checksums = (
        {}
        if sources is None
        else {"sources": compute_array_checksum(_iterate_source_arrays(non_test_records, source_generator))}
    )
    galaxy_keys = sorted(record.key for record in non_test_records)
    return TrainingData(
        get_batch, held_out, matched_pairs, halo_free, description, galaxy_keys, input_checksums, groups
    )


def _simulate_batches(
    simulator: Simulator, first_index: int, image_count: int, halos: bool = True
) -> Iterator[Simulation]:
    indices = range(first_index, first_index + image_count)
    for start in range(0, image_count, VALIDATION_BATCH_SIZE):
        yield simulator.run(indices[start : start + VALIDATION_BATCH_SIZE], halos=halos)


def _simulate_matched_pairs(simulator: Simulator, pair_count: int) -> Iterator[MatchedPair]:
    return zip(
        _simulate_batches(simulator, FIRST_MATCHED_PAIR_IMAGE, pair_count),
        _simulate_batches(simulator, FIRST_MATCHED_PAIR_IMAGE, pair_count, halos=False),
        strict=True,
    )


def _iterate_source_arrays(catalogue: Catalogue, source_generator: SourceGenerator) -> Iterator[np.ndarray]:
    """Yield the arrays that identify the sources in a checksum. A generator is identified by its first 4 stamps."""
    yield np.array([SPLITS.index(record.split) for record in catalogue], np.int8)
    synthetic_stamps = (source_generator(np.random.default_rng(seed)) for seed in range(4))
    real_stamps = (record.load() for record in catalogue)
    for stamp in real_stamps if catalogue else synthetic_stamps:
        yield stamp.pixels
        yield np.array([stamp.pixel_scale, stamp.redshift, stamp.zero_point], float)


def _get_row_splits(dataset: Dataset, max_validation_images: int) -> np.ndarray:
    """Return each row's index in `SPLITS`. With no validation rows, the last 5% of training rows are reassigned."""
    splits = dataset.column("source/split")
    splits[splits == NO_SPLIT] = _TRAIN
    if not (splits == _VALIDATION).any():
        training_rows = np.flatnonzero(splits == _TRAIN)
        validation_count = min(len(training_rows) // 20, max_validation_images)
        splits[training_rows[len(training_rows) - validation_count :]] = _VALIDATION
    return splits


def build_stored_training_data(config: LensConfig, dataset: Dataset, seed: int, device: str) -> TrainingData:
    """Return data that are read from `dataset`, without the rows whose source galaxy is in the test split.

    A dataset stores neither halo-free lenses nor its sources, so matched pairs and halo-free lenses are simulated from
    its config with synthetic sources.
    """
    splits = _get_row_splits(dataset, config.training.validation_images)
    training_rows, validation_rows = np.flatnonzero(splits == _TRAIN), np.flatnonzero(splits == _VALIDATION)
    batch_size = config.training.batch_size
    if len(training_rows) < batch_size or len(validation_rows) < MIN_VALIDATION_IMAGES:
        raise InputError(
            f"{dataset.path} has {len(training_rows)} training images and {len(validation_rows)} validation images; "
            f"simulate more, or lower training.batch_size from {batch_size}"
        )
    batch_count = len(training_rows) // batch_size

    @lru_cache(2)
    def get_batch_starts(epoch: int) -> np.ndarray:
        # The rows are already in random order, so contiguous ranges are random batches, and are fast to read.
        rng = np.random.default_rng([seed, epoch])
        return rng.permutation(batch_count) * batch_size + rng.integers(len(training_rows))

    def get_batch(batch_index: int) -> Batch:
        epoch, index_in_epoch = divmod(batch_index, batch_count)
        rows = np.sort(training_rows.take(np.arange(batch_size) + get_batch_starts(epoch)[index_in_epoch], mode="wrap"))
        transform_index = (batch_index + epoch) % DIHEDRAL_TRANSFORM_COUNT if config.training.turns else 0
        return build_batch(config, dataset.read(rows), transform_index)

    def iterate_held_out(image_count: int) -> Iterator[Simulation]:
        rows = validation_rows[:image_count]
        return map(dataset.read, np.array_split(rows, -(-len(rows) // VALIDATION_BATCH_SIZE)))

    row_mask, image_hashes = get_training_row_mask(dataset), hash_dataset_images(dataset)
    true_parameters = (dataset.column(f"parameters/{name}") for name in InferredParameters(config).priors)
    input_checksums = {"dataset": compute_array_checksum([image_hashes, splits, *true_parameters])}
    galaxy_ids = np.unique(dataset.column("source/galaxy")[row_mask])
    description = {**dataset.record["sources"], "dataset": {key: dataset.record[key] for key in ("rows", "seed")}}
    galaxy_keys = galaxy_ids[galaxy_ids >= 0].tolist()
    simulated_data = build_simulated_training_data(config, None, seed, device)
    return TrainingData(
        get_batch,
        iterate_held_out,
        simulated_data.iterate_matched_pairs,
        simulated_data.iterate_halo_free,
        description,
        galaxy_keys,
        input_checksums,
        image_hashes=image_hashes[row_mask],
    )
