"""A whole fit as the arguments of lenstronomy's `ImageModel`: data, PSF, mass, source and lens light."""

from typing import Any

import numpy as np
from astropy.cosmology import Planck15

from halfmode.lensing.modelling.export.lenstronomy_mass import (
    PIXEL_AXES,
    build_mass_kwargs,
    build_pixel_transform,
    build_redshift_kwargs,
)
from halfmode.lensing.modelling.export.light_images import (
    LightImage,
    deconvolve_foreground,
    fill_missing_pixels,
    get_subpixels_per_side,
    render_whole_source,
    validate_has_model,
)
from halfmode.lensing.modelling.results import LensFit
from halfmode.lensing.modelling.sky_frame import SkyFrame
from halfmode.lensing.modelling.stored_model import pad_images_to_square, restore_best_model
from halfmode.runtime.errors import InputError, suggest_name


def build_lenstronomy_model(fit: LensFit, frame: str) -> dict[str, Any]:
    """Return the dictionary that `LensFit.to_lenstronomy_model` describes."""
    validate_has_model(fit)
    fit = pad_images_to_square(fit)
    orientation, model = _get_orientation(fit, frame), restore_best_model(fit)
    (lens_models, kwargs_lens), (data, noise) = build_mass_kwargs(fit, orientation), fill_missing_pixels(fit)
    transform = build_pixel_transform(fit.facts, fit.facts.origin, orientation)
    transform["transform_pix2angle"] = np.array(transform["transform_pix2angle"])
    source, foreground = (
        render_whole_source(fit, model, orientation),
        deconvolve_foreground(fit, model),
    )
    return {
        "kwargs_data": {"image_data": data, "noise_map": noise, **transform},
        "kwargs_psf": {"psf_type": "PIXEL", "kernel_point_source": model.imaging_data.psf.astype(float)},
        "kwargs_numerics": {"supersampling_factor": get_subpixels_per_side(model), "supersampling_convolution": False},
        "kwargs_model": {
            "lens_model_list": lens_models,
            **_build_multi_plane_kwargs(fit),
            "source_light_model_list": ["INTERPOL"],
            "lens_light_model_list": ["INTERPOL"],
        },
        "kwargs_params": {
            "kwargs_lens": kwargs_lens,
            "kwargs_source": [_build_interpolation_kwargs(source, PIXEL_AXES)],
            "kwargs_lens_light": [_build_interpolation_kwargs(foreground, orientation)],
        },
        "likelihood_mask": fit.images["used"],
    }


def _build_multi_plane_kwargs(fit: LensFit) -> dict[str, Any]:
    """Return the keys of `kwargs_model` for a halo on the line of sight."""
    kwargs = build_redshift_kwargs(fit)
    return kwargs | {"cosmo": Planck15} if kwargs else {}


def _get_orientation(fit: LensFit, frame: str) -> np.ndarray:
    if frame == "pixel":
        return PIXEL_AXES
    if frame != "sky":
        raise InputError(f"frame is {frame!r}; {suggest_name(frame, ['pixel', 'sky'])}")
    if (sky_frame := SkyFrame.from_metadata(fit.facts)) is None:
        raise InputError(f"{fit.name} has no celestial WCS, which frame='sky' needs; use frame='pixel'")
    return sky_frame.orientation


def _build_interpolation_kwargs(light: LightImage, orientation: np.ndarray) -> dict[str, Any]:
    """Return the kwargs of an INTERPOL profile, whose own axes `orientation` rotates or reflects."""
    (center_x, center_y), is_reflection = (orientation @ light.centre).tolist(), np.linalg.det(orientation) < 0
    return {
        "image": light.brightness[::-1] if is_reflection else light.brightness,
        "amp": 1.0,
        "center_x": center_x,
        "center_y": center_y,
        "phi_G": float(np.arctan2(orientation[1, 0], orientation[0, 0])),
        "scale": light.pixel_scale,
    }
