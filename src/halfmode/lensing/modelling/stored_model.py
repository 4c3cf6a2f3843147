"""The models that a `LensFit` stores: the smooth one in `state`, and any with subhalos in `subhalo_state`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.derived_quantities import compute_fit_window
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.light import LensLight, subtract_lens_light
from halfmode.lensing.modelling.noise import NoiseModel
from halfmode.lensing.modelling.results import LensFit, ObservationMetadata
from halfmode.lensing.modelling.serialisation import restore_inversion, serialise_model
from halfmode.lensing.modelling.smooth_model import SmoothModel


def compute_centre_offset(inversion: Inversion, metadata: ObservationMetadata) -> np.ndarray:
    """Return the (x, y) in arcsec of the inversion's origin, relative to `metadata.reference_pixel`."""
    data, (rows, columns) = inversion.operator.imaging_data, compute_fit_window(inversion)
    centre_pixel = np.add(metadata.origin, [data.centre[1] - columns.start, data.centre[0] - rows.start])
    return (centre_pixel - metadata.reference_pixel) * data.pixel_scale


def compute_source_offset(inversion: Inversion, metadata: ObservationMetadata) -> np.ndarray:
    """Return the shift in arcsec from the inversion's source plane to that of the reported parameters.

    The reported shear is centred on the mass, which translates the source plane.
    """
    return compute_centre_offset(inversion, metadata) + inversion.mass.shear_offset


def restore_model(state: Mapping[str, np.ndarray], inversion: Inversion) -> SmoothModel:
    """Combine `inversion`, which was restored or optimised from `state`, with the unwhitened data of `state`."""
    pixel_scale, centre_row, centre_column, _ = state["geometry"].tolist()
    light_arrays = (state[f"light/{key}"] for key in ("offset", "shapes", "widths", "heights"))
    offset, ellipticities, widths, amplitudes = light_arrays
    light = LensLight(offset, ellipticities, widths, amplitudes, float(state["light/sky"]))
    pixels, variance, centre = state["pixels"].astype(float), state["variance"], (centre_row, centre_column)
    data = ImagingData.from_image(pixels, variance, state["usable"], state["psf"], pixel_scale, centre)
    return SmoothModel(subtract_lens_light(data, light), light, NoiseModel(tuple(state["taps"].tolist())), inversion)


def serialise_subhalo_model(model: SmoothModel, smooth_state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays of `model`, which has subhalos, that differ from those of `smooth_state`."""
    state = serialise_model(model)
    del state["pixels"]  # these differ only by rounding, and where they are masked
    return {key: array for key, array in state.items() if not np.array_equal(array, smooth_state.get(key, ()))}


def pad_images_to_square(fit: LensFit) -> LensFit:
    """Extend the images of a stored fit, which may be one pixel short of square, with missing pixels."""
    shape = fit.images["data"].shape
    padding = [(0, max(shape) - length) for length in shape]
    padded = {
        name: np.pad(image, padding, constant_values=False if image.dtype == bool else np.nan)
        for name, image in fit.images.items()
        if image.shape == shape
    }
    return replace(fit, images={**fit.images, **padded})


def restore_best_model(fit: LensFit) -> SmoothModel:
    """Rebuild the model that `fit.parameters` and `fit.images` describe, including any detected subhalos."""
    state = {**fit.state, **fit.subhalo_state}
    return restore_model(state, restore_inversion(state, float(state["mass/aperture"])))
