"""The scan of one fitted lens, converted to candidates and maps in the units and pixel coordinates of its input."""

from dataclasses import astuple, replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from halfmode.lensing.modelling.derived_quantities import compute_fit_window, interpolate_to_pixels
from halfmode.lensing.modelling.diagnostics import RECOVERABLE_STATUSES, FitStatus, compute_diagnostics
from halfmode.lensing.modelling.expected_counts import compute_expected_counts
from halfmode.lensing.modelling.follow_up_settings import FOLLOW_UP
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import (
    CENTER_X,
    CENTER_Y,
    HALO_AMPLITUDE,
    HALO_SLOPE,
    HALO_X,
    HALO_Y,
    SMOOTH_PARAMETERS,
)
from halfmode.lensing.modelling.model_results import add_model_results
from halfmode.lensing.modelling.nfw_fit import NfwFitter
from halfmode.lensing.modelling.nfw_profile import NfwPlane
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.results import Candidate, Estimate, LensFit, ObservationMetadata
from halfmode.lensing.modelling.scan_options import NFW_PROFILE, ScanOptions
from halfmode.lensing.modelling.sensitivity import (
    compute_amplitude_limit,
    compute_m200_limit,
    compute_m200_thresholds,
    render_search_region,
    render_sensitivity_map,
)
from halfmode.lensing.modelling.single_lens import NUMERICAL_ERRORS, restore_fit_inversion
from halfmode.lensing.modelling.stored_model import (
    compute_centre_offset,
    pad_images_to_square,
    restore_model,
    serialise_subhalo_model,
)
from halfmode.lensing.modelling.subhalo_scan import SubhaloFit, SubhaloScan, scan_for_subhalos
from halfmode.physics.cosmology import compute_critical_surface_density
from halfmode.runtime.errors import InputError

# Notes are stored, and a repeated scan removes duplicates by their text.
NO_REDSHIFTS_NOTE = "z_lens or z_source is not given, so halos have no mass"
_RECOVERED_FIT_NOTE = "the fit is good only with its subhalo"
# A scan that was stored without `smooth_parameters` may have this note, which a repeated scan makes untrue.
_SMOOTH_PARAMETERS_NOTE = "the lens's parameters leave out its subhalo, which can move them by more than their errors"


def scan_lens_fit(fit: LensFit, options: ScanOptions) -> LensFit:
    """Return `fit` with its subhalo candidates, significance map and sensitivity maps.

    A failed fit gives a detection only if its status is in `RECOVERABLE_STATUSES` and the subhalo makes it good.
    """
    if not fit.state:
        return replace(fit, candidates=())
    try:
        inversion = restore_fit_inversion(fit)
        _validate_options(fit, inversion, options)
        return _add_scan_results(pad_images_to_square(fit), inversion, options)
    except NUMERICAL_ERRORS as error:
        reason = fit.reason or FitStatus.FAILED.format_reason(f"numerical error in the scan ({error})")
        return replace(fit, candidates=(), reason=reason)


def _validate_options(fit: LensFit, inversion: Inversion, options: ScanOptions) -> None:
    """Raise `InputError` if `options` cannot be applied to this lens."""
    if options.profile == NFW_PROFILE and None in (fit.facts.z_lens, fit.facts.z_source):
        raise InputError(f"the profile 'nfw' needs z_lens and z_source, which {fit.name!r} lacks; fit it with both")
    if options.free_redshift and len(inversion.mass.remove_halos().parameters) > len(SMOOTH_PARAMETERS):
        raise InputError(f"a free redshift is not supported with satellite galaxies, which {fit.name!r} has")
    position, radius = _to_inversion_position(inversion, options), inversion.operator.radius
    if position is not None and np.hypot(*position) > radius:
        raise InputError(
            f"position {options.position} is outside the fitted region of {fit.name!r}, whose radius is "
            f"{radius:.2f}″; give x and y in arcsec from the lens's centre"
        )


def _to_inversion_position(inversion: Inversion, options: ScanOptions) -> np.ndarray | None:
    return None if options.position is None else inversion.mass.parameters[[CENTER_X, CENTER_Y]] + options.position


def _add_scan_results(fit: LensFit, inversion: Inversion, options: ScanOptions) -> LensFit:
    position, metadata = _to_inversion_position(inversion, options), fit.facts
    scan = scan_for_subhalos(inversion, "" if fit.status in RECOVERABLE_STATUSES else fit.reason, position)
    mass_per_amplitude, maps = _compute_mass_per_amplitude(inversion, metadata), _render_maps(fit, scan)
    subhalos, samples = _apply_profile(scan, metadata, options)
    centre_offset = compute_centre_offset(inversion, metadata)
    search_area = render_search_region(scan.response).sum() * inversion.operator.imaging_data.pixel_scale**2
    candidates = tuple(
        _add_expected_counts(
            _add_nfw_estimates(_to_candidate(subhalo, centre_offset, metadata, mass_per_amplitude), halo_samples),
            metadata,
            search_area,
        )
        for subhalo, halo_samples in zip(subhalos, samples, strict=True)
    )
    detections = [subhalo for subhalo in subhalos if subhalo.detected]
    if position is not None:
        limits = _compute_upper_limits(scan, metadata, position) if fit.good and not detections else {}
        candidates = (replace(candidates[0], requested_position=options.position, upper_limits95=limits),)
    if detections or fit.smooth_parameters:
        fit = _report_best_model(fit, detections[-1].inversion if detections else inversion)
    is_recovered = bool(detections) and not fit.good
    note_conditions = {NO_REDSHIFTS_NOTE: mass_per_amplitude is None, _RECOVERED_FIT_NOTE: is_recovered}
    notes = [*fit.notes, *(note for note, applies in note_conditions.items() if applies)]
    return replace(
        fit,
        reason="" if is_recovered else fit.reason,
        notes=tuple(note for note in dict.fromkeys(notes) if note != _SMOOTH_PARAMETERS_NOTE),
        quality={**fit.quality, "halo_mode_power": scan.response.mode_power},
        candidates=candidates,
        images={**fit.images, **maps},
    )


def _get_lens_plane(metadata: ObservationMetadata) -> NfwPlane | None:
    return (
        None if metadata.z_lens is None or metadata.z_source is None else NfwPlane(metadata.z_lens, metadata.z_source)
    )


def _render_maps(fit: LensFit, scan: SubhaloScan) -> dict[str, np.ndarray]:
    """Return the significance map and, if both redshifts are known, the sensitivity maps."""
    response, inversion = scan.response, scan.response.marginalised_model.inversion
    data, window = inversion.operator.imaging_data, compute_fit_window(inversion)
    maps = {"significance": interpolate_to_pixels(data, window, response.trial_positions, response.significances)}
    if (plane := _get_lens_plane(fit.facts)) is None:
        return maps
    thresholds = {
        "least_mass": scan.detection_thresholds * _compute_mass_per_amplitude(inversion, fit.facts),
        "least_m200": compute_m200_thresholds(response, plane, scan.mode_power),
    }
    arc_mask = fit.images["arcs"] > FOLLOW_UP.min_arc_snr * fit.images["noise"]
    return maps | {name: render_sensitivity_map(response, values, arc_mask) for name, values in thresholds.items()}


def _apply_profile(
    scan: SubhaloScan, metadata: ObservationMetadata, options: ScanOptions
) -> tuple[list[SubhaloFit], list[dict[str, np.ndarray]]]:
    """Return the scan's subhalos with `options.profile`, and each one's posterior samples, which a power law lacks.

    The detection statistics remain those of the power law, for which the false-alarm probability is calibrated.
    """
    if options.profile != NFW_PROFILE:
        return scan.subhalo_fits, [{} for _ in scan.subhalo_fits]
    assert metadata.z_lens is not None and metadata.z_source is not None
    fitter = NfwFitter(metadata.z_lens, metadata.z_source, options.free_redshift, scan.mode_power)
    detections, subhalos, samples = [subhalo for subhalo in scan.subhalo_fits if subhalo.detected], [], []
    for subhalo in scan.subhalo_fits:
        # The detections come first, and are converted one after another in the model that has them all.
        inversion = detections[-1].inversion if subhalo.detected else subhalo.inversion
        nfw = fitter.fit_halo(inversion, len(subhalo.inversion.mass.halos) - 1, subhalo.detected)
        subhalos.append(replace(subhalo, inversion=nfw.inversion, parameters=nfw.parameters, errors=nfw.errors))
        samples.append(nfw.samples)
        if subhalo.detected:
            detections.append(subhalos[-1])
    return subhalos, samples


def _add_nfw_estimates(candidate: Candidate, samples: dict[str, np.ndarray]) -> Candidate:
    """Summarise any `samples` by their median, and half of the width of their central 68% interval."""
    if not samples:
        return candidate
    estimates: dict[str, Any] = {}
    intervals = {}
    for name, values in samples.items():
        lower, median, upper = np.quantile(values, ndtr([-1, 0, 1])).tolist()
        estimates[name], intervals[name] = Estimate(median, (upper - lower) / 2), (lower, upper)
    return replace(candidate, profile=NFW_PROFILE, intervals68=intervals, **estimates)


def _compute_upper_limits(scan: SubhaloScan, metadata: ObservationMetadata, position: np.ndarray) -> dict[str, float]:
    """Return the 95% upper limits in M☉ at `position`, or none without both redshifts."""
    response, (subhalo,) = replace(scan.response, user_positions=position[:, None]), scan.subhalo_fits
    mass_per_amplitude = _compute_mass_per_amplitude(subhalo.inversion, metadata)
    if (plane := _get_lens_plane(metadata)) is None or mass_per_amplitude is None:
        return {}
    # The source absorbs part of a halo's signal, which lowers the linear estimate. The refit recovers it, but far from
    # the arcs its error is only that of its prior. So the larger limit is used, and its S/N bounds that of M200.
    significance, error = float(response.significances[0]), float(response.amplitude_errors[0])
    amplitude_limit = max(
        compute_amplitude_limit(significance * error, error * np.sqrt(max(scan.mode_power, 1))),
        compute_amplitude_limit(subhalo.parameters[HALO_AMPLITUDE], subhalo.errors[HALO_AMPLITUDE]),
    )
    return {
        "mass_within_1kpc": amplitude_limit * mass_per_amplitude,
        "m200": compute_m200_limit(response, plane, position, scan.mode_power, amplitude_limit / error),
    }


def _report_best_model(fit: LensFit, inversion: Inversion) -> LensFit:
    """Replace the reported model with `inversion`. `fit.state` and the diagnostics remain those of the smooth model."""
    model, marginalised_model = restore_model(fit.state, inversion), MarginalisedModel(LinearisedModel(inversion))
    chi2, has_subhalos = compute_diagnostics(marginalised_model).chi2, len(inversion.mass.halos) > 0
    return replace(
        add_model_results(fit, model, marginalised_model, chi2),
        smooth_parameters=(fit.smooth_parameters or fit.parameters) if has_subhalos else None,
        subhalo_state=serialise_subhalo_model(model, fit.state) if has_subhalos else {},
        quality={**fit.quality, "chi2_with_subhalos": chi2 if has_subhalos else None},
    )


def _compute_mass_per_amplitude(inversion: Inversion, metadata: ObservationMetadata) -> float | None:
    """Return the projected M☉ within the aperture per arcsec of deflection amplitude, or None without redshifts."""
    if metadata.z_lens is None or metadata.z_source is None:
        return None
    return np.pi * inversion.mass.aperture * float(compute_critical_surface_density(metadata.z_lens, metadata.z_source))


def _add_expected_counts(candidate: Candidate, metadata: ObservationMetadata, search_area: float) -> Candidate:
    """Set `expected_count` in `search_area` arcsec², if `candidate` is a detection with a mass in the lens plane."""
    if candidate.redshift is not None:
        return candidate
    if not (candidate.detected and candidate.mass_within_1kpc and metadata.z_lens and metadata.z_source):
        return candidate
    mass, slope = astuple(candidate.mass_within_1kpc), astuple(candidate.slope)
    expected_count = compute_expected_counts(mass, slope, metadata.z_lens, metadata.z_source, search_area)
    return replace(candidate, expected_count=expected_count)


def _to_candidate(
    subhalo: SubhaloFit, centre_offset: np.ndarray, metadata: ObservationMetadata, mass_per_amplitude: float | None
) -> Candidate:
    position, pixel_scale = subhalo.parameters[[HALO_X, HALO_Y]], subhalo.inversion.operator.imaging_data.pixel_scale
    means, errors = subhalo.parameters.tolist(), subhalo.errors.tolist()
    x, y = (position - subhalo.inversion.mass.parameters[[CENTER_X, CENTER_Y]]).tolist()
    column, row = (metadata.reference_pixel + (position + centre_offset) / pixel_scale).tolist()
    mass = None
    if mass_per_amplitude is not None:
        mass = Estimate(means[HALO_AMPLITUDE] * mass_per_amplitude, errors[HALO_AMPLITUDE] * mass_per_amplitude)
    return Candidate(
        x=x,
        y=y,
        place_error=float(np.hypot(errors[HALO_X], errors[HALO_Y])),
        column=column,
        row=row,
        detected=subhalo.detected,
        delta_log_evidence=subhalo.delta_log_evidence,
        score=subhalo.score,
        false_alarm_probability=subhalo.false_alarm_probability,
        mass_within_1kpc=mass,
        slope=Estimate(means[HALO_SLOPE], errors[HALO_SLOPE]),
        rejection_reason=subhalo.failure_reason or None,
        alternatives=subhalo.alternatives,
        luminous=subhalo.is_luminous,
    )
