"""The fit of a group of bands: the choice of a reference band, the start of the others, and the joint result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halfmode.lensing.data.inputs import LensInput
from halfmode.lensing.modelling.constrained_mass import ConstrainedMassModel
from halfmode.lensing.modelling.diagnostics import FitStatus, classify_fit, compute_diagnostics
from halfmode.lensing.modelling.fit_config import FitConfig
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.joint_mass import Band, JointModel, build_parameter_transform, fit_joint_mass
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import CENTER_X, CENTER_Y, SMOOTH_PARAMETERS
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.pipeline import FitTrial
from halfmode.lensing.modelling.preprocessing import find_lens_galaxy
from halfmode.lensing.modelling.results import BandResult, LensFit
from halfmode.lensing.modelling.single_lens import NUMERICAL_ERRORS, PreparedLens, prepare_lens
from halfmode.runtime.errors import InputError


@dataclass(frozen=True)
class MultibandSettings:
    """The constants of a fit of several bands."""

    # Fractional difference in θ_E within which a band's own fit is the reference's solution, and is its start.
    max_theta_E_difference: float = 0.04
    # Half-width of the ranges of θ_E (as a fraction), the ellipticity and the shear in which any other band is started.
    start_half_width: float = 0.02
    # Arcsec: σ of the offset between the centres of the lens light in two bands, and of the stated centres without it.
    offset_sigmas: tuple[float, float] = (0.05, 0.3)


MULTIBAND = MultibandSettings()
_CENTRE = [CENTER_X, CENTER_Y]
# A band with one of these statuses at the reference's solution would add only its systematic errors.
_EXCLUDED_STATUSES = FitStatus.NO_ARCS, FitStatus.WRONG_PSF


def fit_band_group(name: str, lens_inputs: Sequence[LensInput], config: FitConfig) -> LensFit:
    """Fit one mass model to the bands `lens_inputs`. The result has the frame and the images of the reference band.

    A `config` with coordinates or directions is in the first band's frame, which makes that band the reference.
    """
    has_frame = _is_frame_dependent(config)
    shared_config = FitConfig(mask=config.mask, source=config.source) if has_frame else config
    prepared = [prepare_lens(item, shared_config if index else config) for index, item in enumerate(lens_inputs)]
    lenses = [item for item in prepared if isinstance(item, PreparedLens)]
    failures = [item for item in prepared if isinstance(item, LensFit)]
    if unreadable := [fit for fit in failures if fit.status is FitStatus.UNREADABLE]:
        return replace(unreadable[0], name=name)
    if not lenses or (has_frame and lenses[0] is not prepared[0]):
        return replace(failures[0], name=name)
    try:
        fit = _fit_prepared_bands(_merge_redshifts(lenses), has_frame)
    except InputError as error:
        return LensFit(name, FitStatus.UNREADABLE.format_reason(str(error)))
    except NUMERICAL_ERRORS as error:
        fit = lenses[0].build_numerical_failure(error)
    bands = (*fit.bands, *(BandResult(failure.name, failure.reason) for failure in failures))
    notes = [f"the band {band.name} was not used ({band.exclusion_reason})" for band in bands if band.exclusion_reason]
    return replace(fit, name=name, bands=bands, notes=(*fit.notes, *notes))


def _is_frame_dependent(config: FitConfig) -> bool:
    scalar_keys = "theta_E", "gamma", "a3", "a4"
    has_direction = any(value is not None for key, value in config.lens if key not in scalar_keys)
    return has_direction or bool(config.positions or config.satellites)


def _merge_redshifts(lenses: list[PreparedLens]) -> list[PreparedLens]:
    """Give every band the redshifts that any of them states."""
    redshifts: dict[str, Any] = {}
    for key in ("z_lens", "z_source"):
        if len(values := {getattr(lens.empty_fit.facts, key) for lens in lenses} - {None}) > 1:
            raise InputError(f"the bands of one multiband_group have different {key}: {sorted(values)}")
        redshifts[key] = next(iter(values), None)
    return [
        replace(lens, empty_fit=replace(lens.empty_fit, facts=replace(lens.empty_fit.facts, **redshifts)))
        for lens in lenses
    ]


def _compute_orientations(lenses: list[PreparedLens]) -> list[np.ndarray]:
    """Return each band's orthogonal map from (x, y) to the sky. Bands with no WCS must all share their axes."""
    frames = [lens.build_sky_frame() for lens in lenses]
    if any(frames) and not all(frames):
        name = lenses[frames.index(None)].empty_fit.name
        raise InputError(f"{name} has no WCS, but other bands of its multiband_group have one; give all or none a WCS")
    return [frame.orientation if frame else np.eye(2) for frame in frames]


def _compute_trial_rank(trial: FitTrial | None) -> tuple[bool, bool, float]:
    if trial is None:
        return False, False, -np.inf
    return not trial.failure_reason, trial.diagnostics.is_multiply_imaged, trial.model.log_evidence_ratio


def _fit_prepared_bands(lenses: list[PreparedLens], is_first_band_reference: bool) -> LensFit:
    orientations = _compute_orientations(lenses)
    trials = [None if index and is_first_band_reference else lens.fit_trial() for index, lens in enumerate(lenses)]
    reference_index = max(range(len(lenses)), key=lambda index: _compute_trial_rank(trials[index]))
    reference_lens, reference = lenses.pop(reference_index), trials.pop(reference_index)
    reference_orientation = orientations.pop(reference_index)
    if reference is None or not reference.diagnostics.is_multiply_imaged:
        others = [BandResult(lens.empty_fit.name, "no band gave a lens to start from") for lens in lenses]
        return replace(
            reference_lens.build_result(reference), bands=(BandResult(reference_lens.empty_fit.name), *others)
        )
    bands, used, excluded = [], [(reference_lens, reference)], []
    for lens, trial, orientation in zip(lenses, trials, orientations, strict=True):
        rotation = orientation.T @ reference_orientation
        if trial is None or not _has_same_solution(trial, reference):
            trial = replace(lens, config=_build_start_config(lens, reference_lens, reference, rotation)).fit_trial()
        status = FitStatus.from_reason(trial.failure_reason) if trial else FitStatus.NO_ARCS
        if trial is None or status in _EXCLUDED_STATUSES:
            excluded.append(BandResult(lens.empty_fit.name, str(status)))
        else:
            bands.append(_build_band(trial, reference, rotation))
            used.append((lens, trial))
    model = fit_joint_mass(reference.model.inversion, bands) if bands else JointModel(reference.model.inversion, ())
    results = [
        _describe_band(lens, trial, inversion) for (lens, trial), inversion in zip(used, model.inversions, strict=True)
    ]
    trial = _build_joint_trial(reference, model, results) if bands else reference
    return replace(reference_lens.build_result(trial), bands=(*results, *excluded))


def _has_same_solution(trial: FitTrial, reference: FitTrial) -> bool:
    ratio = trial.model.inversion.mass.theta_E / reference.model.inversion.mass.theta_E
    return trial.diagnostics.is_multiply_imaged and abs(ratio - 1) < MULTIBAND.max_theta_E_difference


def _build_start_config(
    lens: PreparedLens, reference_lens: PreparedLens, reference: FitTrial, rotation: np.ndarray
) -> FitConfig:
    """Return a config that confines the fit of `lens` to the neighbourhood of the `reference` solution."""
    mass, width = reference.model.inversion.mass, MULTIBAND.start_half_width
    count = len(mass.parameters)
    parameters = build_parameter_transform(rotation, count)[:count, :count] @ mass.parameters
    values = dict(zip(SMOOTH_PARAMETERS, parameters.tolist(), strict=False))
    priors: dict[str, Any] = {
        name: {"uniform": np.clip([values[name] - width, values[name] + width], -0.6, 0.6).tolist()}
        for name in ("e1", "e2", "gamma1", "gamma2")
    }
    priors |= {"theta_E": {"uniform": [mass.theta_E * (1 - width), mass.theta_E * (1 + width)]}}
    satellites = []
    if isinstance(mass, ConstrainedMassModel) and len(mass.satellites):
        observation, centre = lens.lens.observation, lens.lens.centre
        galaxy = None if lens.lens.table_row.lens_light_subtracted else find_lens_galaxy(observation, lens.psf, centre)
        origin = np.subtract(galaxy or centre, centre)[::-1] * observation.pixel_scale
        rows = parameters[len(SMOOTH_PARAMETERS) :].reshape(-1, 4) + np.append(origin, [0, 0])
        satellites = [
            {"center_x": x, "center_y": y, "theta_E": theta_E, "gamma": slope, "light_radius": item.light_radius}
            for (x, y, theta_E, slope), item in zip(rows.tolist(), reference_lens.config.satellites, strict=True)
        ]
    config = {"lens": priors | {"gamma": values["gamma"]}, "satellites": satellites, "source": {"assume_lensed": True}}
    return FitConfig.parse(config, {"mask.radius": lens.config.mask.radius})


def _build_band(trial: FitTrial, reference: FitTrial, rotation: np.ndarray) -> Band:
    inversion, reference_centre = trial.model.inversion, reference.model.inversion.mass.parameters[_CENTRE]
    has_lens_light = all(item.model.lens_light.amplitudes.any() for item in (trial, reference))
    return Band(
        inversion,
        rotation,
        offset=inversion.mass.parameters[_CENTRE] - rotation @ reference_centre,
        offset_sigma=MULTIBAND.offset_sigmas[0 if has_lens_light else 1],
        weight=max(reference.diagnostics.chi2, 1) / max(trial.diagnostics.chi2, 1),
    )


def _describe_band(lens: PreparedLens, trial: FitTrial, inversion: Inversion) -> BandResult:
    diagnostics, data = compute_diagnostics(MarginalisedModel(LinearisedModel(inversion))), trial.model.imaging_data
    origin = (np.add(trial.origin_index, data.centre) - lens.lens.centre)[::-1] * data.pixel_scale
    x, y = (origin + inversion.mass.parameters[_CENTRE]).tolist()
    return BandResult(
        lens.empty_fit.name, None, (x, y), diagnostics.chi2, diagnostics.arc_snr, diagnostics.counter_image_snr
    )


def _build_joint_trial(reference: FitTrial, model: JointModel, results: list[BandResult]) -> FitTrial:
    """The S/N is that of all the bands. The evidence ratio, the PSF and any rival solution are the reference's."""
    marginalised_model, initial = model.marginalise(), reference.diagnostics
    diagnostics = replace(
        compute_diagnostics(marginalised_model),
        arc_snr=float(np.linalg.norm([band.arc_snr or 0.0 for band in results])),
        counter_image_snr=float(np.linalg.norm([band.counter_image_snr or 0.0 for band in results])),
        alternative_theta_E=initial.alternative_theta_E,
        log_evidence_ratio=initial.log_evidence_ratio,
        is_lensing_assumed=initial.is_lensing_assumed,
        psf_correction=initial.psf_correction,
        psf_width_factor=initial.psf_width_factor,
    )
    smooth_model = replace(reference.model, inversion=model.reference)
    return FitTrial(smooth_model, reference.origin_index, marginalised_model, diagnostics, classify_fit(diagnostics))
