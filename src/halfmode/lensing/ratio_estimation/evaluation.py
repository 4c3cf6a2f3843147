"""Inference with a trained model: evaluate each lens's log likelihood ratio, flag outliers, and build the result."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from halfmode.inference.devices import choose_device, set_torch_threads
from halfmode.lensing.data.duplicates import Fingerprint, compute_fingerprint, find_duplicates
from halfmode.lensing.data.inputs import as_image_stack, resolve_input
from halfmode.lensing.data.likelihood_result import LensResult, format_flagged_lenses
from halfmode.lensing.data.tables import read_lens_table
from halfmode.lensing.ratio_estimation.cutouts import (
    GEOMETRY_KEYS,
    LENS_METADATA_KEYS,
    LIGHT_SUBTRACTED_KEY,
    Cutouts,
    read_dataset_cutouts,
    read_observed_cutouts,
    validate_pixel_grid,
)
from halfmode.lensing.ratio_estimation.migrations import has_training_images
from halfmode.lensing.ratio_estimation.model import Evaluation, LensModel
from halfmode.lensing.ratio_estimation.out_of_distribution import DISTANCE_INDEX, LENS_GALAXY_INDICES
from halfmode.lensing.ratio_estimation.preprocessing import preprocess_image_array
from halfmode.lensing.ratio_estimation.training_image_hashes import hash_images
from halfmode.lensing.ratio_estimation.validation import build_evaluation_config
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.datasets import Dataset, is_dataset
from halfmode.lensing.simulation.simulator import Simulation, Simulator
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import report_progress
from halfmode.runtime.workers import Workers

PIXELS_PER_SHARD = 1_280_000
PREVIEW_COUNT = 24
POSITION_KEYS = "column", "row", "center_x", "center_y", "ra", "dec"
Input = StrPath | Dataset | Simulation | np.ndarray
_ShardReader = Callable[[], Cutouts]


@dataclass(frozen=True)
class _ShardResult:
    """One shard's output. `cutouts.images` contains only previews, so that memory use stays bounded."""

    cutouts: Cutouts
    evaluation: Evaluation
    fingerprints: list[Fingerprint | None]


def infer_with_network(
    model: LensModel,
    inputs: Sequence[Input],
    output: StrPath | None,
    *,
    overrides: Mapping[str, Any],
    threads: int | None,
    device: str,
    scheduler: Any,
    overwrite: bool,
    compare: bool,
) -> LensResult:
    """Evaluate `model` on `inputs` in parallel shards. `halfmode.lensing.infer` documents the arguments."""
    _validate_unique_paths(inputs)
    _validate_overrides(model, inputs, overrides)
    if scheduler is not None:  # Dask workers may have a different working directory
        inputs = [Path(item).absolute() if isinstance(item, str | os.PathLike) else item for item in inputs]
    shards = list(enumerate(_iterate_shard_readers(model, inputs, overrides)))
    if not shards:
        raise InputError("there are no lenses to infer from")
    evaluate_shard = partial(_evaluate_shard, model, None if scheduler is None else device)
    shard_results = []
    with set_torch_threads(1), report_progress("Inferring", len(shards)) as update_progress:
        for shard_result in Workers(threads, scheduler).map(evaluate_shard, shards):
            shard_results.append(shard_result)
            update_progress(len(shard_results))
    result = _combine_shard_results(model, shard_results)
    if output is not None:
        result.save(output, overwrite)
    return replace(result, simulated=_simulate_previews(model.config, result)) if compare else result


def _validate_unique_paths(inputs: Sequence[Input]) -> None:
    resolved_paths = set()
    for path in inputs:
        if isinstance(path, str | os.PathLike):
            if Path(path).resolve() in resolved_paths:
                raise InputError(f"{path} is given twice, and would count twice")
            resolved_paths.add(Path(path).resolve())


def _validate_overrides(model: LensModel, inputs: Sequence[Input], overrides: Mapping[str, Any]) -> None:
    """Raise `InputError` for a key of `overrides` that could have no effect on these `inputs`."""
    has_files = any(isinstance(item, str | os.PathLike) and not is_dataset(item) for item in inputs)
    for key in overrides:
        name = key.strip().lower()
        if not has_files:
            raise InputError(f"--set {key} cannot apply: --set describes image files and tables, and no input is one")
        if name in ("name", "image"):
            raise InputError(f"--set {key} cannot apply: it differs for each lens; give it as a column of a table")
        if model.config.preparation is None and name in POSITION_KEYS:
            raise InputError(f"--set {key} cannot apply: the model {model.name} takes uncropped images; omit it")


def _build_training_overlap_error(model: LensModel, name: object) -> InputError:
    return InputError(
        f"the model {model.name} was trained on {name}, and would be overconfident; "
        "simulate new images with another --seed"
    )


def _iterate_shard_readers(
    model: LensModel, inputs: Sequence[Input], defaults: Mapping[str, Any]
) -> Iterator[_ShardReader]:
    """Yield functions that each read one shard of `Cutouts`, on whichever worker calls them."""
    config = model.config
    shard_size = max(1, PIXELS_PER_SHARD // config.instrument.pixels**2)
    files_per_shard = shard_size // 4 + 1
    table_rows = []
    for index, item in enumerate(map(resolve_input, inputs)):
        if isinstance(item, Simulation | np.ndarray):
            yield from _iterate_array_shard_readers(config, item, shard_size)
        elif isinstance(item, Dataset):
            dataset = item
            instrument = dataset.config.instrument
            validate_pixel_grid(
                config, str(dataset.path), (instrument.pixels, instrument.pixels), instrument.pixel_scale
            )
            if has_training_images(config, model.card, dataset):
                raise _build_training_overlap_error(model, f"the images of {dataset.path}")
            for start in range(0, len(dataset), shard_size):
                yield partial(read_dataset_cutouts, config, dataset, range(len(dataset))[start : start + shard_size])
        else:
            assert isinstance(item, Path)
            table_rows += read_lens_table(item, defaults)
            next_input = inputs[index + 1] if index + 1 < len(inputs) else None
            if not isinstance(next_input, str | os.PathLike) or is_dataset(next_input):
                for start in range(0, len(table_rows), files_per_shard):
                    yield partial(read_observed_cutouts, config, table_rows[start : start + files_per_shard])
                table_rows = []


def _iterate_array_shard_readers(
    config: LensConfig, data: Simulation | np.ndarray, shard_size: int
) -> Iterator[_ShardReader]:
    if isinstance(data, np.ndarray) and config.preparation is not None:
        raise InputError("this model needs each lens's redshifts and exposure; pass files, a table or a Simulation")
    images = as_image_stack(data)
    validate_pixel_grid(config, "the array", images.shape[1:], config.instrument.pixel_scale)
    lens_metadata = (
        data.parameters
        if isinstance(data, Simulation)
        else dict.fromkeys(LENS_METADATA_KEYS, np.full(len(images), np.nan))
    )
    for start in range(0, len(images), shard_size):
        rows = slice(start, start + shard_size)
        names = [f"image {row}" for row in range(len(images))[rows]]
        shard_images = np.ascontiguousarray(images[rows], np.float32)
        yield partial(
            Cutouts.from_images,
            config,
            names,
            shard_images,
            {key: lens_metadata[key][rows] for key in LENS_METADATA_KEYS},
        )


def _evaluate_shard(model: LensModel, device: str | None, shard: tuple[int, _ShardReader]) -> _ShardResult:
    """Read and evaluate one shard. `device` is None if `model` is already on its device."""
    model = model if device is None else model.to(choose_device(device))
    shard_index, read_cutouts = shard
    cutouts = read_cutouts()
    if (
        len(model.training_image_hashes)
        and (is_training_image := np.isin(hash_images(cutouts.images), model.training_image_hashes)).any()
    ):
        raise _build_training_overlap_error(model, cutouts.names[is_training_image.argmax()])
    # The network receives zeros instead of an invalid image, and its output for that image is discarded.
    is_invalid = np.array([bool(failure_reason) for failure_reason in cutouts.failure_reasons])
    is_zeroed = ~np.isfinite(cutouts.images).any((1, 2)) if model.config.preparation else is_invalid
    images = np.where(is_zeroed[:, None, None], np.float32(0), cutouts.images) if is_zeroed.any() else cutouts.images
    evaluation = model.evaluate(images, cutouts.lens_metadata)
    evaluation.log_ratio[is_invalid] = 0
    if evaluation.substructure is not None:
        evaluation.substructure[is_invalid] = 0
    is_light_subtracted = cutouts.lens_metadata[LIGHT_SUBTRACTED_KEY] == 1
    evaluation.statistics[is_light_subtracted, LENS_GALAXY_INDICES] = np.inf  # no lens galaxy is expected
    if model.config.lens_light is not None:
        for row in np.flatnonzero(is_light_subtracted):
            evaluation.centring_errors[row] = ""  # there is no galaxy to locate
    previews = np.empty((0, *images.shape[1:]), np.float32)
    if shard_index == 0:
        lens_metadata = {key: values[:PREVIEW_COUNT] for key, values in cutouts.lens_metadata.items()}
        previews = preprocess_image_array(model.config, images[:PREVIEW_COUNT], lens_metadata)
    return _ShardResult(
        replace(cutouts, images=previews), evaluation, [compute_fingerprint(image) for image in cutouts.images]
    )


def _format_flag_reason(config: LensConfig, failure_reason: str, centring_error: str, outlier_description: str) -> str:
    """Combine a lens's flag reasons. An off-centre galaxy invalidates the statistics, so they are then omitted."""
    if failure_reason or (centring_error and config.lens_light is not None):
        return failure_reason or centring_error
    return "; ".join(filter(None, [outlier_description, centring_error]))


def _simulate_previews(config: LensConfig, result: LensResult) -> np.ndarray:
    """Simulate preprocessed lenses at the posterior mean, if the model is for observed lenses."""
    if config.preparation is None:
        return result.simulated
    means = {name: result.combined[name].mean for name in result.measured}
    simulation = Simulator(build_evaluation_config(config)).run(
        range(PREVIEW_COUNT // 2), means, halos=not result.no_substructure
    )
    return preprocess_image_array(config, simulation.images, simulation.parameters)


def _combine_shard_results(model: LensModel, shard_results: Sequence[_ShardResult]) -> LensResult:
    """Concatenate the shards, flag invalid, outlying and duplicate lenses, and compute the sample's p-value."""
    names = [name for shard_result in shard_results for name in shard_result.cutouts.names]
    failure_reasons = [
        failure_reason for shard_result in shard_results for failure_reason in shard_result.cutouts.failure_reasons
    ]
    statistics = np.concatenate([shard_result.evaluation.statistics for shard_result in shard_results])
    log_ratio = np.concatenate([shard_result.evaluation.log_ratio for shard_result in shard_results])
    np.nan_to_num(log_ratio, copy=False)
    centring_errors = [text for shard_result in shard_results for text in shard_result.evaluation.centring_errors]
    causes = zip(failure_reasons, centring_errors, model.reference.describe_outliers(statistics), strict=True)
    reasons = [_format_flag_reason(model.config, *cause) for cause in causes]
    if all(reasons):
        lines = "\n".join(format_flagged_lenses(names, reasons))
        raise InputError(f"every lens is flagged by the model {model.name}, so there is no result\n{lines}")
    outlier_mask = model.reference.find_outliers(statistics)
    is_embedding_outlier = outlier_mask[:, DISTANCE_INDEX]
    passes_other_checks = ~np.delete(outlier_mask, DISTANCE_INDEX, 1).any(1) & np.isfinite(
        statistics[:, DISTANCE_INDEX]
    )
    passes_other_checks &= ~np.array(failure_reasons, bool) & ~np.array(centring_errors, bool)
    fingerprints = [fingerprint for shard_result in shard_results for fingerprint in shard_result.fingerprints]
    # Of two duplicates, one that passes every check is preferred to an embedding outlier.
    ordered_rows = sorted(np.flatnonzero(passes_other_checks), key=lambda row: is_embedding_outlier[row])
    for duplicate_index, original_index in find_duplicates([fingerprints[row] for row in ordered_rows]).items():
        duplicate_row, original_row = ordered_rows[duplicate_index], ordered_rows[original_index]
        reasons[duplicate_row] = f"it duplicates the pixels of {names[original_row]!r}, and would count twice"
        passes_other_checks[duplicate_row] = False
    substructure = [
        shard_result.evaluation.substructure
        for shard_result in shard_results
        if shard_result.evaluation.substructure is not None
    ]
    metadata: dict[str, Any] = {"model": model.name, "learnt_nothing": model.learnt_nothing}
    if np.isfinite(model.calibrated_on):
        metadata["calibrated_on"] = model.calibrated_on
    result = LensResult(
        model.axes,
        model.prior.log_density,
        log_ratio,
        names,
        reasons,
        passes_other_checks & is_embedding_outlier,
        {
            key: np.concatenate([shard_result.cutouts.lens_metadata[key] for shard_result in shard_results])
            for key in GEOMETRY_KEYS
        },
        metadata | {key: model.card[key] for key in ("weights_sha256", "config")},
        shard_results[0].cutouts.images,
        substructure=np.nan_to_num(np.concatenate(substructure)) if substructure else None,
    )
    summaries = result.posterior.summarise()
    estimate = model.targets.scale_values({name: np.array([summary.mean]) for name, summary in summaries.items()})
    p_value = model.reference.compute_sample_p_value(statistics[passes_other_checks], estimate)
    return replace(result, record={**result.record, "sample_p_value": p_value})
