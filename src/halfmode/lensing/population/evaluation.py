"""`lens infer` with a config as its model: each lens's likelihood comes from its own fit, with no training."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.special import logsumexp
from scipy.stats import binom
from threadpoolctl import threadpool_limits

from halfmode.inference.grid_posterior import SharedSystematics, compute_trapezoid_weights
from halfmode.lensing.data.duplicates import compute_fingerprint, find_duplicates
from halfmode.lensing.data.inputs import as_list
from halfmode.lensing.data.likelihood_result import LensResult, format_flagged_lenses
from halfmode.lensing.modelling.collection import is_fit_collection
from halfmode.lensing.modelling.commands import PendingFit, build_fit_jobs
from halfmode.lensing.modelling.diagnostics import RECOVERABLE_STATUSES, FitStatus
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.results import LensFit
from halfmode.lensing.modelling.single_lens import restore_fit_inversion
from halfmode.lensing.modelling.subhalo_response import SubhaloResponse
from halfmode.lensing.modelling.unlensed_selection import remove_unlensed_light_on_arcs
from halfmode.lensing.population.eigenmodes import ResidualEigenmodes, compute_band_powers
from halfmode.lensing.population.likelihood import (
    BandPowerLikelihood,
    build_grid_axes,
    build_systematic_nodes,
    compute_effective_calibration_size,
    compute_log_ratio_shape,
    get_population_priors,
)
from halfmode.lensing.population.settings import POPULATION_SETTINGS
from halfmode.lensing.ratio_estimation.model import get_model_name
from halfmode.lensing.simulation.config import ConfigLike, LensConfig, load_config
from halfmode.lensing.simulation.priors import compute_log_prior
from halfmode.runtime.checkpoint_store import JobResult, NoResultError, run_checkpointed_jobs
from halfmode.runtime.outputs import StrPath, lock_output
from halfmode.runtime.workers import Workers

# The arrays of a lens's `JobResult`. Checkpoint files store these keys.
_GRID_LOG_RATIO_KEY = "on_grid"
_HALO_FREE_LOG_RATIO_KEY = "no_halos"
_IS_UNEXPLAINED_KEY = "unexplained"
_NUISANCE_POWER_RATIO_KEY = "irregularity"
_IMAGE_KEY = "data"


def compute_eigenmodes(fit: LensFit) -> ResidualEigenmodes | str:
    """Compute the residual eigenmodes of `fit`, or return the reason that the lens is excluded.

    A fit whose failure halos could have caused is included: excluding such lenses would favour warm dark matter.
    """
    if not (fit.good or fit.status in RECOVERABLE_STATUSES):
        return fit.reason
    inversion = remove_unlensed_light_on_arcs(restore_fit_inversion(fit))
    response = SubhaloResponse(MarginalisedModel(LinearisedModel(inversion)))
    mode_count, min_mode_count = len(response.eigenmodes), POPULATION_SETTINGS.min_mode_count
    if mode_count < min_mode_count:
        return f"its arcs span too few pixels: {mode_count} eigenmodes, below the minimum of {min_mode_count}"
    return ResidualEigenmodes.from_response(response)


def infer_population(
    model: ConfigLike,
    inputs: Any,
    output: StrPath | None,
    overrides: Mapping[str, Any] | None,
    device: str,
    workers: Workers,
    overwrite: bool,
) -> LensResult:
    """Fit each lens of `inputs` that has no fit yet, and compute its likelihood for the parameters that `model` infers.

    Finished lenses are checkpointed next to `output`, so an interrupted run resumes.
    """
    config = load_config(model)
    jobs = build_fit_jobs(partial(_evaluate_lens, config), inputs, overrides, device)
    with TemporaryDirectory(prefix="halfmode-") as temporary_directory, threadpool_limits(1, "blas"):
        path = Path(temporary_directory) / "result.h5" if output is None else Path(output)
        with (
            lock_output(path),
            run_checkpointed_jobs(path, config.to_dict(), jobs, workers, "Fitting lenses") as job_results,
        ):
            result = _build_lens_result(config, get_model_name(model), *_gather_results(config, job_results, len(jobs)))
            if len(items := as_list(inputs)) == 1 and is_fit_collection(items[0]):
                # `limit` reads the lens galaxies' light from the same fits.
                result = replace(result, record={**result.record, "fits": str(Path(items[0]).absolute())})
            if output is not None:
                result.save(output, overwrite)
    return result


def _evaluate_lens(config: LensConfig, pending_fit: PendingFit) -> JobResult:
    """Fit one lens and compute its log ratios. An excluded lens has a reason in its summary, and no arrays."""
    fit = pending_fit.compute_fit()
    redshifts = {"z_lens": fit.facts.z_lens or 0.0, "z_source": fit.facts.z_source or 0.0}
    modes: ResidualEigenmodes | str
    if all(redshifts.values()) or not fit.state:
        modes = compute_eigenmodes(fit)
    else:
        modes = "z_lens and z_source are needed to convert halo masses to deflections"
    if isinstance(modes, str):
        return JobResult(replace(fit, reason=modes).entry().summary, {})
    # The seed differs between lenses, so that their Monte Carlo errors are independent and do not accumulate.
    seed = 2**40 + zlib.crc32(fit.images["data"].tobytes())
    likelihood = BandPowerLikelihood.from_eigenmodes(modes, config, redshifts, seed)
    log_ratios = likelihood.compute_log_ratios(compute_band_powers(modes.amplitudes))
    values = {
        _GRID_LOG_RATIO_KEY: log_ratios.on_grid,
        _HALO_FREE_LOG_RATIO_KEY: log_ratios.halo_free,
        _IS_UNEXPLAINED_KEY: log_ratios.is_unexplained,
        _NUISANCE_POWER_RATIO_KEY: modes.nuisance_power_ratio,
        _IMAGE_KEY: fit.images["data"],
    }
    arrays = {key: np.asarray(value) for key, value in values.items()}
    return JobResult(replace(fit, reason="").entry().summary, arrays)


def _gather_results(
    config: LensConfig, job_results: Iterable[JobResult], lens_count: int
) -> tuple[list[LensFit], dict[str, np.ndarray]]:
    """Return the fits, with duplicates flagged, and the arrays of `_evaluate_lens` stacked with one row per lens."""
    log_ratio_shape = compute_log_ratio_shape(config)
    row_shapes = {
        _GRID_LOG_RATIO_KEY: log_ratio_shape,
        _HALO_FREE_LOG_RATIO_KEY: log_ratio_shape[:1],
        _IS_UNEXPLAINED_KEY: (),
        _NUISANCE_POWER_RATIO_KEY: (),
    }
    columns = {key: np.zeros((lens_count, *shape), np.float32) for key, shape in row_shapes.items()}
    fits, fingerprints = [], []
    for index, job_result in enumerate(job_results):
        arrays = job_result.arrays
        fits.append(LensFit.of_entry(JobResult(job_result.summary, {})))
        fingerprints.append(compute_fingerprint(arrays[_IMAGE_KEY]) if _IMAGE_KEY in arrays else None)
        for key, column in columns.items():
            column[index] = arrays.get(key, 0)
    for duplicate_index, original_index in find_duplicates(fingerprints).items():
        reason = f"it has the same pixels as {fits[original_index].name}"
        fits[duplicate_index] = replace(fits[duplicate_index], reason=reason)
    return fits, columns


def _build_lens_result(
    config: LensConfig, model_name: str, fits: list[LensFit], columns: Mapping[str, np.ndarray]
) -> LensResult:
    """Assemble the output of `_gather_results`. Raises `NoResultError` if every lens is excluded."""
    names, reasons = [fit.name for fit in fits], [fit.reason for fit in fits]
    if all(fit.status is FitStatus.UNREADABLE for fit in fits):
        raise NoResultError(reasons[0].removeprefix(f"{FitStatus.UNREADABLE}: "))
    if all(reasons):
        lines = ["no lens could be used, so there is no result", *format_flagged_lenses(names, reasons)]
        raise NoResultError("\n".join(lines))
    valid_mask, axes = np.array([fit.good for fit in fits]), build_grid_axes(config)
    lens_metadata = {
        **{key: np.array([getattr(fit.facts, key) for fit in fits], float) for key in ("z_lens", "z_source")},
        "lens.theta_E": np.array([fit.parameters["theta_E"].mean if fit.parameters else np.nan for fit in fits]),
        "irregularity": np.where(valid_mask, columns[_NUISANCE_POWER_RATIO_KEY], np.nan),
        **{key: np.array([fit.quality.get(key) for fit in fits], float) for key in ("chi2", "arcs")},
    }
    systematics = SharedSystematics(
        build_systematic_nodes(config), columns[_GRID_LOG_RATIO_KEY], compute_effective_calibration_size()
    )
    unexplained_count = columns[_IS_UNEXPLAINED_KEY][valid_mask].sum()
    sample_p_value = binom.sf(unexplained_count - 1, valid_mask.sum(), POPULATION_SETTINGS.unexplained_fraction)
    metadata = {
        "model": model_name,
        "config": config.to_dict(),
        "observations": _describe_observations([fit for fit in fits if fit.good]),
        "sample_p_value": float(sample_p_value),
        "tuning": POPULATION_SETTINGS.to_dict(),
    }
    result = LensResult(
        axes=axes,
        log_prior=compute_log_prior(get_population_priors(config), axes),
        log_ratio=np.array([systematics.marginalise(log_ratio) for log_ratio in systematics.log_ratio], np.float32),
        names=names,
        reasons=reasons,
        on_features_alone=np.zeros(len(fits), bool),
        known=lens_metadata,
        record=metadata,
        shared=systematics,
    )
    log_evidence = _compute_population_log_evidence(result, systematics, columns[_HALO_FREE_LOG_RATIO_KEY])
    return replace(result, record={**metadata, "log_evidence": log_evidence})


def _compute_population_log_evidence(
    result: LensResult, systematics: SharedSystematics, halo_free_log_ratios: np.ndarray
) -> float:
    """Compute the ln Bayes factor of the population against no halos. Both marginalise the shared excess power."""
    valid_mask = ~result.flagged
    halo_free_sum = systematics.compute_weight(valid_mask.sum()) * halo_free_log_ratios[valid_mask].sum(0)
    halo_free_log_evidence = systematics.marginalise(np.broadcast_to(halo_free_sum[:, None], systematics.shape))
    quadrature_weights = reduce(np.multiply.outer, map(compute_trapezoid_weights, result.axes.values()))
    prior_mass = result.prior.density * quadrature_weights
    population_log_evidence = logsumexp(result.log_likelihood(valid_mask), b=prior_mass / prior_mass.sum())
    return float(population_log_evidence - halo_free_log_evidence)


def _describe_observations(fits: list[LensFit]) -> str:
    """Describe the three commonest instruments, the median exposure and the median arc signal-to-noise ratio."""
    instrument_counts = Counter(
        " ".join(filter(None, (fit.facts.instrument, fit.facts.filter))) or "an unnamed camera" for fit in fits
    )
    exposures = [fit.facts.exposure for fit in fits if fit.facts.exposure]
    exposure_text = f"{np.median(exposures):,.0f} s, " if exposures else ""
    arc_snr = np.median([fit.quality["arcs"] or 0 for fit in fits])
    instruments = ", ".join(name for name, _ in instrument_counts.most_common(3))
    return f"{instruments}; {exposure_text}arcs at a median signal-to-noise of {arc_snr:.0f}; each lens's own source"
