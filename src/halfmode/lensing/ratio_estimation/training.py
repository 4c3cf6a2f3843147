"""`lens train`: train, calibrate and store a likelihood-ratio estimator."""

import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from halfmode.imaging.fits_io import write_image
from halfmode.imaging.psf_models import read_psf_image
from halfmode.inference.devices import choose_device, set_torch_threads
from halfmode.inference.model_store import TrainingDirectory, set_torch_seed
from halfmode.inference.monitoring import TrainingCallback, validate_log_directory
from halfmode.inference.training import TrainingBudget, get_rank_and_world_size, train_network
from halfmode.lensing.data.likelihood_result import SLOPE_KEY
from halfmode.lensing.ratio_estimation.calibration import RunBudget, calibrate_model
from halfmode.lensing.ratio_estimation.continuation import Continuation
from halfmode.lensing.ratio_estimation.model import (
    KIND,
    PSF_FILE,
    SUBSTRUCTURE_HEAD_KEY,
    LensModel,
    ModelLike,
    load_model,
)
from halfmode.lensing.ratio_estimation.training_data import (
    TrainingData,
    build_batch,
    build_simulated_training_data,
    build_stored_training_data,
)
from halfmode.lensing.ratio_estimation.training_image_hashes import IMAGE_HASHES_FILE, serialise_image_hashes
from halfmode.lensing.simulation.config import ConfigLike, LensConfig, load_config
from halfmode.lensing.simulation.datasets import Dataset, is_dataset
from halfmode.lensing.simulation.priors import Prior
from halfmode.lensing.simulation.sources.catalogues import Sources, load_config_for_sources
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import compute_array_checksum
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.workers import resolve_thread_count

DEFAULT_MINUTES = 10.0


@with_reserved_output
def train(
    data: ConfigLike | Dataset,
    output: StrPath,
    *,
    sources: Sources = None,
    minutes: float | None = None,
    views: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    initial_model: ModelLike | None = None,
    callback: TrainingCallback | None = None,
    log_directory: StrPath | None = None,
) -> LensModel:
    """Train a likelihood-ratio estimator. An interrupted run resumes, and a finished one is loaded unchanged.

    Args:
        data: A config, to simulate during training, or a stored dataset.
        output: A directory for the model.
        sources: A COSMOS directory, FITS stamps, or a function from a numpy `Generator` to a `Stamp`. By default the
            source galaxies are synthetic.
        minutes: The time budget, including calibration; 10 by default.
        views: Alternatively, the number of images to train on, counting repeats.
        overrides: Changes to the config, by dotted key, such as `{"subhalos.count": 300}`.
        seed: The random seed. The same seed gives the same output.
        threads: The number of threads; by default one for each core.
        device: "cpu", "cuda", or "auto" for a GPU that passes a self-test.
        overwrite: Replace existing outputs.
        initial_model: A trained model whose weights the training continues from, on new images.
        callback: A function that receives a `TrainingProgress` about 100 times during the training.
        log_directory: A directory for TensorBoard logs of the losses and the learning rate.

    Returns:
        The calibrated model.
    """
    start_time = time.monotonic()
    budget = RunBudget(views, DEFAULT_MINUTES if views is None and minutes is None else minutes)
    torch_device, thread_count = choose_device(device), resolve_thread_count(threads)
    validate_log_directory(log_directory)
    continuation = Continuation(None if initial_model is None else load_model(initial_model))
    config, training_data = _load_training_data(data, sources, overrides or {}, seed, device, continuation)
    training_data = continuation.add_provenance(training_data)
    directory = _build_training_directory(Path(output), config, training_data, seed, budget, continuation)
    card: dict[str, Any] = {"valid_for": _describe_validity(config), SUBSTRUCTURE_HEAD_KEY: SLOPE_KEY in config.infer}
    with set_torch_seed(seed):
        model = LensModel(config, card, directory.path.name)
    continuation.copy_weights(model)
    model.card = {}  # filled in after calibration
    with directory.lock_for_training(overwrite) as is_finished:
        if is_finished:
            return load_model(output)
        # On a CPU, half of the threads simulate the next batches while the other half train on the current one.
        with set_torch_threads(max(1, thread_count // 2)):
            held_out = budget.create_validation_deadline().iterate_until_expired(
                training_data.iterate_held_out(config.training.validation_images)
            )
            validation_batches = [build_batch(config, simulation) for simulation in held_out]
            if initial_model is None:
                model.network.set_whitening(
                    torch.cat([training_data.get_batch(batch_index)[0] for batch_index in range(2)]).cpu()
                )
            startup_seconds = time.monotonic() - start_time
            history = train_network(
                model.network,
                training_data.get_batch,
                validation_batches,
                config.training,
                budget,
                checkpoint_path=directory.get_checkpoint_path(),
                metadata=directory.training_specification,
                device=torch_device,
                loader_count=thread_count,
                callback=callback,
                log_directory=log_directory,
            )
        if get_rank_and_world_size()[0] == 0:
            # After a resume, history.seconds includes the earlier runs, and can exceed the elapsed time.
            deadline = budget.create_calibration_deadline(
                max(time.monotonic() - start_time, startup_seconds + history.seconds)
            )
            scores = calibrate_model(
                model.to(torch_device).eval(), training_data, history.sample_count, thread_count, deadline
            )
            card |= {"scores": scores, "history": history.to_dict()}
            if training_data.image_hashes is None:
                card["first_image"] = continuation.first_image
            model.card = {
                **card,
                **directory.training_specification,
                "request": directory.training_specification,
                "galaxies": training_data.galaxy_keys,
            }
            directory.save_model(model.cpu(), model.card)
    return load_model(output) if get_rank_and_world_size()[0] == 0 else model


def _build_training_directory(
    path: Path,
    config: LensConfig,
    training_data: TrainingData,
    seed: int,
    budget: TrainingBudget,
    continuation: Continuation,
) -> TrainingDirectory:
    """Describe the output directory: the specification that identifies this training, and its auxiliary files."""
    stored_config, input_checksums = config.to_dict(), dict(training_data.input_checksums)
    files = (
        {}
        if training_data.image_hashes is None
        else {IMAGE_HASHES_FILE: serialise_image_hashes(training_data.image_hashes)}
    )
    if config.instrument.psf_file is not None:
        psf = read_psf_image(str(config.instrument.psf_file))
        is_effective = config.instrument.psf_is_effective and not psf.optical
        stored_config["instrument"] |= {"psf_file": PSF_FILE, "psf_is_effective": is_effective}
        files[PSF_FILE], input_checksums["psf_file"] = _serialise_psf(
            psf.pixels, psf.pixel_scale or config.instrument.pixel_scale
        )
    training_specification = {
        "config": stored_config,
        "sources": training_data.sources,
        "seed": seed,
        "budget": budget.to_dict(),
        **continuation.to_dict(),
    }
    if input_checksums:
        training_specification["contents"] = input_checksums
    return TrainingDirectory(path, KIND, training_specification, files)


def _load_training_data(
    data: ConfigLike | Dataset,
    sources: Sources,
    overrides: Mapping[str, Any],
    seed: int,
    device: str,
    continuation: Continuation,
) -> tuple[LensConfig, TrainingData]:
    if not isinstance(data, Dataset) and (isinstance(data, LensConfig) or not is_dataset(data)):
        config = load_config_for_sources(data, overrides, sources, training=True)
        config = continuation.apply_architecture(config, config.training.model_fields_set)
        return config, build_simulated_training_data(config, sources, seed, device, continuation.first_image)
    dataset = data if isinstance(data, Dataset) else Dataset.open(data)
    simulation_keys = [
        key for key in overrides if key.split(".")[0].lower() not in ("training", "infer", "preparation")
    ]
    if simulation_keys or sources is not None:
        raise InputError(
            f"{dataset.path} is already simulated, so {', '.join(simulation_keys) or 'its sources'} cannot change"
        )
    if ineffective_keys := [key for key in overrides if key.lower() in ("training.repeats", "training.hardening")]:
        raise InputError(
            f"{', '.join(ineffective_keys)} applies only when training simulates, and {dataset.path} is stored"
        )
    explicit_keys = {key.lower().removeprefix("training.") for key in overrides}
    config = continuation.apply_architecture(load_config(dataset.config, overrides, training=True), explicit_keys)
    return config, build_stored_training_data(config, dataset, seed, device)


def _describe_validity(config: LensConfig) -> str:
    """Return the card's `valid_for` text: the inferred parameters, the image format and the prior ranges."""

    def format_range(name: str) -> str:
        scalar = config.scalars()[name]
        return "{:g} to {:g}".format(*scalar.bounds) if isinstance(scalar, Prior) else f"{scalar:g}"

    instrument = config.instrument
    return (
        f"measures {' and '.join(f'{name} ({format_range(name)})' for name in config.infer)} "
        f"of {config.subhalos.profile.replace('_', ' ')} subhalos, from {instrument.filter} images "
        f"of {instrument.grid_description} in e⁻/s, "
        f"{'with' if config.lens_light else 'without'} lens light, at z_lens {format_range('z_lens')}, "
        f"z_source {format_range('z_source')} and θ_E {format_range('lens.theta_E')}″"
        f"{'' if config.preparation else '; for simulations like its own, not for telescope images'}."
    )


def _serialise_psf(pixels: np.ndarray, pixel_scale: float) -> tuple[bytes, str]:
    """Return the PSF as FITS bytes, and its checksum. A model stores its PSF so that `check` needs no other file."""
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / PSF_FILE
        write_image(path, pixels, "psf", {"PIXSCALE": pixel_scale})
        return path.read_bytes(), compute_array_checksum([pixels, np.array(pixel_scale, np.float32)])
