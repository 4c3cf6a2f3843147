"""Conversion of an observed galaxy to a model's input: its pixel grid, unit and bands.

An image outside the training distribution raises `InputError`, with each quantity and its training range.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from halfmode.galaxies.images.camera import ImageSpecification
from halfmode.galaxies.images.lens_light import LensGalaxy, apply_passive_evolution, estimate_sky_level
from halfmode.galaxies.images.observed import (
    GalaxyEntry,
    ObservedGalaxy,
    estimate_outer_noise,
    fill_from_radial_profile,
    fill_missing_pixels,
    read_observed_galaxy,
)
from halfmode.galaxies.predictor.apertures import find_valid_radius, truncate_image
from halfmode.galaxies.predictor.model import GalaxyModel, TrainingRanges
from halfmode.galaxies.predictor.ranges import find_aperture_violations, find_field_violations, find_noise_violations
from halfmode.imaging.psf import SIGMA_PER_FWHM, resample_image
from halfmode.imaging.reader import iterate_science_images
from halfmode.runtime.errors import InputError

MAX_REDSHIFT_DIFFERENCE, MAX_RESOLUTION_RATIO, MAX_FILLED_FRACTION = 0.1, 1.25, 0.4
# The FWHM, in pixels, of a Gaussian with the variance of one pixel.
_PIXEL_FWHM = 1 / (np.sqrt(12) * SIGMA_PER_FWHM)
# In pixels. A smaller aperture lies within the central galaxy, where the background noise is negligible.
_MIN_NOISE_TEST_RADIUS = 16


@dataclass(frozen=True)
class ModelInput:
    """One view on the model's grid: `pixels` ([bands,] rows, columns), NaN beyond `radius_kpc` and in absent bands.

    `filled_fraction` of the pixels within that radius were masked or off the image, and are inpainted. `centre` is the
    galaxy's (column, row) in the input file.
    """

    name: str
    centre: tuple[float, float]
    pixels: np.ndarray
    filled_fraction: float
    radius_kpc: float


# An observation in each of a model's bands. An additional band that is absent is None.
type Bands = tuple[ObservedGalaxy, *tuple[ObservedGalaxy | None, ...]]


def prepare_inputs(model: GalaxyModel, source: GalaxyEntry | LensGalaxy) -> list[ModelInput]:
    """Read `source`, and convert each of its views to the input of `model`."""
    bands = read_bands(model, source)
    return [convert_bands(model, bands, view_index) for view_index in range(len(bands[0].pixels))]


def convert_bands(model: GalaxyModel, bands: Bands, view_index: int) -> ModelInput:
    """Convert one view of `bands` to the input of `model`."""
    model_input = _resample_first_band(bands[0], view_index, model.optics, model.known)
    if len(bands[0].pixels) > 1:
        model_input = replace(model_input, name=f"{model_input.name}[{view_index}]")
    images = [
        _resample_extra_band(observation, view_index, specification, model_input)
        for observation, specification in zip(bands[1:], model.extra_optics, strict=True)
    ]
    if not images:
        return model_input
    return replace(model_input, pixels=np.stack([model_input.pixels, *images], dtype=np.float32))


def read_bands(model: GalaxyModel, source: GalaxyEntry | LensGalaxy) -> Bands:
    """Read the model's bands from the extensions of a file, or evolve a lens's light to the first of them."""
    absent_bands = [None] * len(model.extra_optics)
    if isinstance(source, LensGalaxy):
        if not model.known.apertures:
            raise InputError(
                f"{source.name}: the model needs its whole field, but a lens fit covers a few kpc; "
                "use tng100, or train with the recipe 'annular'"
            )
        return apply_passive_evolution(source, model.optics, model.known.redshift[1]), *absent_bands
    field_kpc = model.optics.pixels * model.optics.pixel_kpc
    available_bands = set()
    if absent_bands:
        available_bands = {(image.filter or "").upper() for image in iterate_science_images(source.path)}
        if not (model.known.apertures or available_bands.issuperset(model.bands)):
            raise InputError(f"{source.path} must have an extension for each of the bands {', '.join(model.bands)}")
    if len(available_bands) < 2 or model.optics.band not in available_bands:
        return read_observed_galaxy(source, field_kpc), *absent_bands
    if source.zero_point is not None:
        raise InputError(f"{source.path} has several bands, so each needs a zero point in its header; omit zero_point")
    first_band = read_observed_galaxy(replace(source, band=model.optics.band), field_kpc)
    extra_bands = [
        read_observed_galaxy(replace(source, band=band), field_kpc) if band in available_bands else None
        for band in model.bands[1:]
    ]
    if any(band is not None and len(band.pixels) != len(first_band.pixels) for band in extra_bands):
        raise InputError(f"{source.path}: its bands have different numbers of views")
    return first_band, *extra_bands


def _resample_view(
    observation: ObservedGalaxy, view_index: int, specification: ImageSpecification, subtract_sky: bool
) -> np.ndarray:
    view = observation.pixels[view_index]
    if subtract_sky:
        view = view - estimate_sky_level(view, observation.centre, observation.pixel_kpc)
    scale_ratio = specification.pixel_kpc / observation.pixel_kpc
    pixels = resample_image(view, observation.centre, scale_ratio, specification.pixels)
    return pixels * (specification.per_luminosity / observation.luminosity_scale)


def _resample_first_band(
    observation: ObservedGalaxy, view_index: int, specification: ImageSpecification, ranges: TrainingRanges
) -> ModelInput:
    """Resample, inpaint and test one view. The sky is subtracted here only if the view is truncated."""
    if observation.band is None:
        raise InputError(
            f"{observation.name} has no FILTER; give --band, or a table's column band "
            f"(this model reads {specification.band})"
        )
    pixels = _resample_view(observation, view_index, specification, subtract_sky=False)
    reasons, rng = _find_instrument_mismatches(observation, specification), np.random.default_rng(0)
    radius = find_valid_radius(pixels) if ranges.apertures else math.inf
    radius_kpc = radius * specification.pixel_kpc
    aperture = next((item for item in ranges.apertures if math.isclose(item.radius_kpc, radius_kpc)), None)
    in_aperture = np.isfinite(truncate_image(np.zeros_like(pixels), radius))
    filled_fraction = float(np.isnan(pixels[in_aperture]).sum() / max(in_aperture.sum(), 1))
    central_slice = slice(specification.pixels // 2 - 1, specification.pixels // 2 + 2)
    if filled_fraction > MAX_FILLED_FRACTION:
        field_kpc = specification.pixels * specification.pixel_kpc
        reasons.append(f"{filled_fraction:.0%} of the model's {field_kpc:.0f} kpc field is masked or outside it")
    elif np.isnan(pixels[central_slice, central_slice]).all():
        reasons.append("its centre is masked (a mask value of 1 excludes a pixel)")
    elif math.isfinite(radius) and aperture is None:
        min_radius_kpc = ranges.apertures[0].radius_kpc
        reasons.append(f"field: its valid pixels end within the smallest training radius, {min_radius_kpc:.3g} kpc")
    else:
        noise_rms = specification.noise
        if not observation.is_noiseless and radius >= _MIN_NOISE_TEST_RADIUS:
            noise_rms = estimate_outer_noise(truncate_image(pixels, radius))
            reasons += find_noise_violations(noise_rms, specification, ranges)
        if aperture is not None:
            pixels = _resample_view(observation, view_index, specification, subtract_sky=True)
            pixels = truncate_image(fill_from_radial_profile(pixels, noise_rms, rng), radius)
            reasons += find_aperture_violations(pixels, specification, aperture)
        else:
            # A model of partial images counts satellites, which inpainting by reflection would duplicate.
            pixels = (fill_from_radial_profile if ranges.apertures else fill_missing_pixels)(pixels, noise_rms, rng)
            reasons += find_field_violations(pixels, specification, ranges)
    _validate_no_mismatches(observation, reasons)
    return ModelInput(
        observation.name, observation.centre_in_file, pixels.astype(np.float32), filled_fraction, radius_kpc
    )


def _resample_extra_band(
    observation: ObservedGalaxy | None, view_index: int, specification: ImageSpecification, first_band: ModelInput
) -> np.ndarray:
    """Resample an additional band, and truncate it as `first_band` is. It is all NaN if `observation` is None."""
    if observation is None:
        return np.full_like(first_band.pixels, np.nan)
    pixels = _resample_view(observation, view_index, specification, math.isfinite(first_band.radius_kpc))
    reasons, in_aperture = _find_instrument_mismatches(observation, specification), np.isfinite(first_band.pixels)
    if (missing_fraction := np.isnan(pixels[in_aperture]).mean()) > MAX_FILLED_FRACTION:
        reasons.append(f"{missing_fraction:.0%} of its {specification.band} image is masked or missing")
    _validate_no_mismatches(observation, reasons)
    filled = fill_from_radial_profile(pixels, specification.noise, np.random.default_rng(1))
    return np.where(in_aperture, filled, np.nan)


def _validate_no_mismatches(observation: ObservedGalaxy, reasons: list[str]) -> None:
    if reasons:
        remedy = "" if observation.is_noiseless else ". Train a model for it, from `halfmode galaxy build --like`"
        raise InputError(f"{observation.name} is unlike the model's training images: {'; '.join(reasons)}{remedy}")


def _find_instrument_mismatches(observation: ObservedGalaxy, specification: ImageSpecification) -> list[str]:
    """Return a message for each of band, redshift and resolution that differs from `specification`."""
    reasons = []
    if observation.band is not None and observation.band.upper() != specification.band.upper():
        reasons.append(f"its band is {observation.band}, not {specification.band}")
    redshift = observation.distance.redshift if observation.distance else 0.0
    if abs(redshift - specification.redshift) > MAX_REDSHIFT_DIFFERENCE:
        reasons.append(f"its redshift is {redshift:g}, not near {specification.redshift:g}")
    # After resampling, the resolution is the quadrature sum of the PSF's FWHM and that of the larger pixel.
    resolution = np.hypot(observation.psf_fwhm_kpc, _PIXEL_FWHM * max(observation.pixel_kpc, specification.pixel_kpc))
    expected_resolution = np.hypot(specification.psf_fwhm_kpc, _PIXEL_FWHM * specification.pixel_kpc)
    if not 1 / MAX_RESOLUTION_RATIO <= resolution / expected_resolution <= MAX_RESOLUTION_RATIO:
        reasons.append(f"its resolution (PSF and pixel FWHM) is {resolution:.2g} kpc, not {expected_resolution:.2g}")
    return reasons
