"""Conversion of a model, with or without subhalos, to the parameters, derived quantities and images of a `LensFit`."""

from dataclasses import replace

import numpy as np

from halfmode.lensing.modelling.constrained_mass import SATELLITE_PARAMETERS, ConstrainedMassModel
from halfmode.lensing.modelling.derived_quantities import (
    compute_critical_curve,
    compute_parameter_covariance,
    estimate_parameters,
    render_model_images,
    render_source_image,
)
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import SMOOTH_PARAMETERS, MassModel
from halfmode.lensing.modelling.nfw_halos import describe_nfw_halo
from halfmode.lensing.modelling.photometry import Photometry, measure_lens_galaxy, measure_source
from halfmode.lensing.modelling.posterior import estimate_mass_quantities
from halfmode.lensing.modelling.results import (
    DERIVED_UNITS,
    FIXED_SLOPE_KEY,
    FIXED_SLOPE_NOTE,
    Covariance,
    Estimate,
    LensFit,
    ObservationMetadata,
)
from halfmode.lensing.modelling.settings import UNCERTAINTY
from halfmode.lensing.modelling.smooth_model import SmoothModel
from halfmode.lensing.modelling.stored_model import compute_centre_offset, compute_source_offset

_BOUND_NOTE = "is at a bound of its prior, where its Gaussian error is only approximate"


def add_model_results(fit: LensFit, model: SmoothModel, marginalised_model: MarginalisedModel, chi2: float) -> LensFit:
    """Describe `model` in `fit`, which must have its metadata and its `data` and `noise` images.

    `chi2` is the χ² per arc pixel. Raises `FloatingPointError` if a parameter or an error is not finite.
    """
    fit = _add_parameters(fit, marginalised_model, chi2)
    assert fit.magnification is not None
    derived = {
        **dict.fromkeys(DERIVED_UNITS),
        **estimate_mass_quantities(fit),
        **_convert_photometry("source", measure_source(model, fit.magnification), fit.facts),
        **_convert_photometry("lens", measure_lens_galaxy(model), fit.facts),
    }
    return replace(
        fit,
        facts=replace(fit.facts, sky_level=float(model.lens_light.sky_level * (fit.facts.noise or 1))),
        derived={name: estimate if estimate and estimate.is_finite else None for name, estimate in derived.items()},
        images={**fit.images, **_render_images(fit, model)},
    )


def _add_parameters(fit: LensFit, marginalised_model: MarginalisedModel, chi2: float) -> LensFit:
    inversion, covariance = marginalised_model.inversion, compute_parameter_covariance(marginalised_model, chi2)
    if isinstance(inversion.mass, ConstrainedMassModel):
        is_free = ~inversion.mass.is_fixed[: len(SMOOTH_PARAMETERS)]
        covariance = covariance * np.outer(is_free, is_free)
    estimates = {name: Estimate(*pair) for name, pair in estimate_parameters(marginalised_model, covariance).items()}
    if non_finite_names := [name for name, estimate in estimates.items() if not estimate.is_finite]:
        raise FloatingPointError(f"the estimate of {non_finite_names[0]} is not finite")
    centre_offset = compute_centre_offset(inversion, fit.facts)
    for name, offset in zip(("center_x", "center_y"), centre_offset.tolist(), strict=True):
        estimates[name] = replace(estimates[name], mean=estimates[name].mean + offset)
    if inversion.mass.is_slope_fixed and FIXED_SLOPE_KEY not in fit.fixed_parameters:
        fit = replace(
            fit, notes=(*fit.notes, FIXED_SLOPE_NOTE), fixed_parameters=(*fit.fixed_parameters, FIXED_SLOPE_KEY)
        )
    fit = replace(
        fit,
        magnification=estimates.pop("magnification"),
        perturber_redshifts=_list_halo_redshifts(inversion.mass),
        parameters=estimates,
        covariance=Covariance(list(SMOOTH_PARAMETERS), covariance.tolist()),
        perturbers=_describe_subhalos(inversion.mass, centre_offset),
    )
    if isinstance(inversion.mass, ConstrainedMassModel):
        errors = np.sqrt(marginalised_model.covariance.diagonal() * max(chi2, 1)) * UNCERTAINTY.uncertainty_inflation
        return _add_constraint_results(fit, inversion.mass, errors, centre_offset)
    return fit


def _add_constraint_results(
    fit: LensFit, mass: ConstrainedMassModel, errors: np.ndarray, centre_offset: np.ndarray
) -> LensFit:
    """Add the satellites, which follow the subhalos in `perturbers`, and a note for each parameter at a bound."""
    count, satellite_count = len(mass.is_flat), len(mass.satellites)
    is_free = ~mass.is_fixed[:count]
    satellite_errors = (errors[:count] * is_free)[len(SMOOTH_PARAMETERS) :].reshape(mass.satellites.shape)
    satellites = tuple(
        dict(zip(SATELLITE_PARAMETERS, map(Estimate, means.tolist(), stds.tolist(), strict=True), strict=True))
        for means, stds in zip(mass.satellites + np.append(centre_offset, [0, 0]), satellite_errors, strict=True)
    )
    perturbers = [
        ("EPL", {name: estimate.mean for name, estimate in satellite.items()} | {"e1": 0.0, "e2": 0.0})
        for satellite in satellites
    ]
    keys = [f"lens.{name}" for name in SMOOTH_PARAMETERS]
    keys += [f"satellites.{index}.{name}" for index in range(satellite_count) for name in SATELLITE_PARAMETERS]
    is_at_bound = np.isclose(mass.parameters[:count], mass.bounds, rtol=0).any(0) & is_free
    notes = [note for note in fit.notes if not note.endswith(_BOUND_NOTE)]
    notes += [f"{key} {_BOUND_NOTE}" for key, flag in zip(keys, is_at_bound, strict=True) if flag]
    return replace(fit, satellites=satellites, perturbers=(*fit.perturbers, *perturbers), notes=tuple(notes))


def _describe_subhalos(mass: MassModel, centre_offset: np.ndarray) -> tuple[tuple[str, dict[str, float]], ...]:
    """Return lenstronomy's (model name, kwargs) of each subhalo. A power law deflects by θ_E^(γ - 1) r^(2 - γ)."""
    subhalos, centres = [], mass.nfw_halos.compute_centres(mass) if mass.nfw_halos else mass.halos[:, :2]
    for index, (centre, halo) in enumerate(zip(centres + centre_offset, mass.halos, strict=True)):
        if mass.nfw_halos and index in mass.nfw_halos.redshifts:
            subhalos.append(describe_nfw_halo(mass, index, centre))
            continue
        (x, y), (amplitude, slope) = centre.tolist(), halo[2:].tolist()
        theta_E = (max(amplitude, 0) * mass.aperture ** (slope - 2)) ** (1 / (slope - 1))
        kwargs = {"theta_E": theta_E, "gamma": slope, "e1": 0.0, "e2": 0.0, "center_x": x, "center_y": y}
        subhalos.append(("EPL", kwargs))
    return tuple(subhalos)


def _list_halo_redshifts(mass: MassModel) -> tuple[float, ...]:
    """Return each halo's redshift, or nothing if they are all in the lens plane."""
    if (halos := mass.nfw_halos) is None or set(halos.redshifts.values()) == {halos.z_lens}:
        return ()
    return tuple(halos.redshifts.get(index, halos.z_lens) for index in range(len(mass.halos)))


def _convert_photometry(
    galaxy: str, photometry: Photometry | None, metadata: ObservationMetadata
) -> dict[str, Estimate]:
    """Return the half-light radius of `galaxy`, and its AB magnitude if the zero point is known."""
    if photometry is None:
        return {}
    estimates, flux = {f"{galaxy}_half_light_radius": photometry.half_light_radius}, photometry.flux
    if metadata.zero_point is not None and metadata.noise is not None:
        magnitude = metadata.zero_point - 2.5 * np.log10(flux.mean * metadata.noise)
        estimates[f"{galaxy}_magnitude"] = Estimate(float(magnitude), float(2.5 / np.log(10) * flux.std / flux.mean))
    return estimates


def render_calibrated_images(model: SmoothModel, flux_unit: float) -> dict[str, np.ndarray]:
    """Return `render_model_images` in the observation's unit, in which the median noise is `flux_unit`."""
    return {
        name: image if image.dtype == bool else (image * flux_unit).astype(np.float32)
        for name, image in render_model_images(model).items()
    }


def _render_images(fit: LensFit, model: SmoothModel) -> dict[str, np.ndarray]:
    inversion, flux_unit = model.inversion, fit.facts.noise or 1.0
    images = render_calibrated_images(model, flux_unit)
    source_image, source_extent = render_source_image(inversion)
    critical_curve, source_offset = compute_critical_curve(inversion.mass), compute_source_offset(inversion, fit.facts)
    derived_images = {
        "residual": np.where(images["used"], (fit.images["data"] - images["model"]) / fit.images["noise"], np.nan),
        "source": source_image * flux_unit,
        "source_extent": source_extent + source_offset.repeat(2),
        "critical_curve": critical_curve + compute_centre_offset(inversion, fit.facts)[:, None],
        "caustic": inversion.mass.shoot_rays(critical_curve) + source_offset[:, None],
    }
    return images | {name: image.astype(np.float32) for name, image in derived_images.items()}
