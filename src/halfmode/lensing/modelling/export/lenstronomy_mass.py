"""The mass of a fit as lenstronomy's keyword arguments, on the pixel axes or on the sky."""

from typing import Any

import numpy as np

from halfmode.lensing.modelling.results import LensFit, ObservationMetadata
from halfmode.lensing.modelling.sky_frame import SkyFrame
from halfmode.lensing.raytracing.lens import Lens, from_lenstronomy

PIXEL_AXES = np.eye(2)


def build_mass_kwargs(fit: LensFit, orientation: np.ndarray = PIXEL_AXES) -> tuple[list[str], list[dict[str, float]]]:
    """Return (lens_model_list, kwargs_lens) in the coordinates `orientation` · (x, y), for an orthogonal matrix."""
    if not fit.parameters:
        return [], []
    means = {name: estimate.mean for name, estimate in fit.parameters.items()}
    centre = {name: means[name] for name in ("center_x", "center_y")}
    shear_origin = {"ra_0": centre["center_x"], "dec_0": centre["center_y"]}
    components = [
        ("EPL", {name: means[name] for name in ("theta_E", "gamma", "e1", "e2")} | centre),
        ("SHEAR", {name: means[name] for name in ("gamma1", "gamma2")} | shear_origin),
        *(("MULTIPOLE", {"m": m, "a_m": means[f"a{m}"], "phi_m": means[f"phi{m}"], **centre}) for m in (3, 4)),
        *fit.perturbers,
    ]
    return [name for name, _ in components], [
        dict(kwargs) if orientation is PIXEL_AXES else _transform_kwargs(kwargs, orientation)
        for _, kwargs in components
    ]


def build_redshift_kwargs(fit: LensFit) -> dict[str, Any]:
    """Return the multi-plane arguments of lenstronomy's `LensModel`, or none if `fit` has one lens plane."""
    if not fit.perturber_redshifts:
        return {}
    main_component_count = len(build_mass_kwargs(fit)[0]) - len(fit.perturbers)
    redshifts = [*[fit.facts.z_lens] * main_component_count, *fit.perturber_redshifts]
    return {"multi_plane": True, "lens_redshift_list": redshifts, "z_source": fit.facts.z_source}


def _transform_kwargs(kwargs: dict[str, float], orientation: np.ndarray) -> dict[str, float]:
    """Rotate or reflect one component's position, its traceless tensor and its multipole direction."""
    transformed = dict(kwargs)
    for x_key, y_key in (("center_x", "center_y"), ("ra_0", "dec_0")):
        if x_key in kwargs:
            transformed[x_key], transformed[y_key] = (orientation @ [kwargs[x_key], kwargs[y_key]]).tolist()
    for plus_key, cross_key in (("e1", "e2"), ("gamma1", "gamma2")):
        if plus_key in kwargs:
            plus, cross = kwargs[plus_key], kwargs[cross_key]
            tensor = orientation @ [[plus, cross], [cross, -plus]] @ orientation.T
            transformed[plus_key], transformed[cross_key] = tensor[0].tolist()
    if "phi_m" in kwargs:
        x, y = orientation @ [np.cos(kwargs["phi_m"]), np.sin(kwargs["phi_m"])]
        transformed["phi_m"] = float(np.angle((x + 1j * y) ** kwargs["m"]) / kwargs["m"])
    return transformed


def build_pixel_transform(
    metadata: ObservationMetadata, first_pixel: tuple[int, int], orientation: np.ndarray
) -> dict[str, Any]:
    """Return the coordinate keys of `kwargs_data`, for an image that starts at `first_pixel` (column, row)."""
    ra_at_xy_0, dec_at_xy_0 = (orientation @ metadata.to_fit_coordinates(*first_pixel)).tolist()
    transform = (orientation * metadata.pixel_scale).tolist()
    return {"transform_pix2angle": transform, "ra_at_xy_0": ra_at_xy_0, "dec_at_xy_0": dec_at_xy_0}


def build_lenstronomy_summary(fit: LensFit) -> dict[str, Any]:
    """Return the `lenstronomy` key of the JSON: the mass and the input file's pixel transform, in both frames."""

    def describe_mass(orientation: np.ndarray) -> dict[str, Any]:
        models, kwargs = build_mass_kwargs(fit, orientation)
        transform = build_pixel_transform(fit.facts, (0, 0), orientation) if models else {}
        return {"lens_model_list": models, "kwargs_lens": kwargs, **build_redshift_kwargs(fit), **transform}

    frame = SkyFrame.from_metadata(fit.facts) if fit.parameters else None
    sky = frame and describe_mass(frame.orientation) | {"origin_ra": frame.ra, "origin_dec": frame.dec}
    return describe_mass(PIXEL_AXES) | {"sky": sky}


def build_lens(fit: LensFit) -> Lens:
    """Return the mass of `fit` as the simulator's lens."""
    redshifts = build_redshift_kwargs(fit).get("lens_redshift_list")
    return from_lenstronomy(*build_mass_kwargs(fit), redshifts, fit.facts.z_source)
