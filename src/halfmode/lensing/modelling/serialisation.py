"""Conversion between a fitted model and the arrays of `LensFit.state`, whose keys are part of the file format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from halfmode.lensing.modelling.constrained_mass import ConstrainedMassModel
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.light import LensLight, subtract_lens_light
from halfmode.lensing.modelling.mass import MassModel
from halfmode.lensing.modelling.nfw_halos import NfwHalos
from halfmode.lensing.modelling.noise import NoiseModel
from halfmode.lensing.modelling.smooth_model import SmoothModel
from halfmode.lensing.modelling.source import NO_SPLINES, SplineLevel, SplineSource
from halfmode.lensing.modelling.unlensed_light import UnlensedComponent

_CONSTRAINT_FIELDS = "bounds", "is_flat", "image_positions", "position_tolerance", "is_counter_image_faint"


def serialise_model(model: SmoothModel) -> dict[str, np.ndarray]:
    """Return the arrays from which `restore_inversion` rebuilds `model.inversion`."""
    data, light, inversion = model.imaging_data, model.lens_light, model.inversion
    mass = inversion.mass
    state = {
        "pixels": (data.pixels + data.lens_light + light.sky_level).astype(np.float32),
        "variance": data.variance.astype(np.float32),
        "white_variance": inversion.operator.imaging_data.variance.astype(np.float32),
        "usable": data.valid_mask,
        "psf": data.psf,
        "geometry": [data.pixel_scale, *data.centre, inversion.operator.radius],
        "taps": model.noise.taps,
        "light_variances": inversion.basis_group_variances,
        **_serialise_splines("source", inversion.source, inversion.source_coefficients),
        **_serialise_splines("unlensed", inversion.unlensed_splines, inversion.unlensed_spline_coefficients),
        "components": [
            (item.x, item.y, *item.covariance, item.flux, item.is_outlier) for item in inversion.basis.components
        ],
        "light/offset": light.offset,
        "light/shapes": light.ellipticities,
        "light/widths": light.widths,
        "light/heights": light.amplitudes,
        "light/sky": light.sky_level,
        **({"mass/nfw_halos": mass.nfw_halos.to_array()} if mass.nfw_halos else {}),
        "mass/values": mass.parameters,
        "mass/mean": mass.mean,
        "mass/sigma": mass.sigma,
        "mass/aperture": mass.aperture,
        "mass/degrees_of_freedom": mass.degrees_of_freedom,
    }
    if isinstance(mass, ConstrainedMassModel):
        state |= {f"constraints/{name}": getattr(mass, name) for name in _CONSTRAINT_FIELDS}
    return {key: np.asarray(value) for key, value in state.items()}


def _serialise_splines(prefix: str, splines: SplineSource, coefficients: np.ndarray) -> dict[str, Any]:
    if not splines.levels:
        return {}
    return {
        f"{prefix}/spacings": [level.spacing for level in splines.levels],
        f"{prefix}/sides": [level.knots_per_side for level in splines.levels],
        f"{prefix}/counts": [len(level) for level in splines.levels],
        f"{prefix}/knots": np.concatenate([np.stack(level.knots, 1) for level in splines.levels]),
        f"{prefix}/variances": splines.variances,
        f"{prefix}/heights": coefficients,
        f"{prefix}/warp": splines.affine_transform,
    }


def restore_inversion(state: Mapping[str, np.ndarray], aperture: float) -> Inversion:
    """Rebuild a stored inversion. `aperture` is the radius in arcsec within which subhalo masses are measured.

    Fits of release 0.1.0 have no unlensed light, and normal priors.
    """
    operator, degrees_of_freedom = _restore_operator(state), float(state.get("mass/degrees_of_freedom", np.inf))
    mass = MassModel(state["mass/values"], state["mass/mean"], state["mass/sigma"], aperture, degrees_of_freedom)
    if "constraints/bounds" in state:
        values: dict[str, Any] = {name: state[f"constraints/{name}"][()] for name in _CONSTRAINT_FIELDS}
        mass = ConstrainedMassModel(**vars(mass), **values)
    source, unlensed_splines = _restore_splines(state, "source"), _restore_splines(state, "unlensed")
    if "mass/nfw_halos" in state:
        mass = replace(mass, nfw_halos=NfwHalos.from_array(state["mass/nfw_halos"]))
    positions = mass.shoot_rays(operator.ray_positions)
    inversion = Inversion.from_model(operator, mass, source, positions, unlensed_splines=unlensed_splines)
    components = tuple(
        UnlensedComponent(x, y, (xx, xy, yy), flux, bool(is_outlier))
        for x, y, xx, xy, yy, flux, is_outlier in state.get("components", np.empty(0)).tolist()
    )
    inversion = replace(inversion.replace_components(components), basis_group_variances=state["light_variances"])
    return inversion.set_wing_image(state["source/heights"], state.get("unlensed/heights", np.empty(0)))


def _restore_operator(state: Mapping[str, np.ndarray]) -> ImagingOperator:
    pixel_scale, centre_row, centre_column, fit_radius = state["geometry"].tolist()
    pixels, variance = state["pixels"].astype(float), state["variance"].astype(float)
    light = LensLight(
        offset=state["light/offset"],
        ellipticities=state["light/shapes"],
        widths=state["light/widths"],
        amplitudes=state["light/heights"],
        sky_level=float(state["light/sky"]),
    )
    centre = centre_row, centre_column
    data = ImagingData.from_image(pixels, variance, state["usable"], state["psf"], pixel_scale, centre)
    whitened_data = NoiseModel(tuple(state["taps"].tolist())).whiten(
        subtract_lens_light(data, light), np.zeros_like(pixels)
    )
    whitened_data = replace(whitened_data, variance=state["white_variance"].astype(float))
    return ImagingOperator(whitened_data, fit_radius, is_supersampled=True)


def _restore_splines(state: Mapping[str, np.ndarray], prefix: str) -> SplineSource:
    if f"{prefix}/knots" not in state:
        return NO_SPLINES
    knots_by_level = np.split(state[f"{prefix}/knots"], np.cumsum(state[f"{prefix}/counts"])[:-1])
    levels = tuple(
        SplineLevel(spacing, knots_per_side, (knots[:, 0], knots[:, 1]))
        for spacing, knots_per_side, knots in zip(
            state[f"{prefix}/spacings"].tolist(), state[f"{prefix}/sides"].tolist(), knots_by_level, strict=True
        )
    )
    return SplineSource(levels, state[f"{prefix}/variances"], state[f"{prefix}/warp"])
