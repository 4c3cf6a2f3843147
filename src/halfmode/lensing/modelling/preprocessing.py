"""Conversion of an observation to `ImagingData`: centring, cut-out, lens-light subtraction and cosmic-ray masking."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from halfmode.imaging.observation import Observation
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.light import LensLight, compute_robust_weights, fit_lens_light, subtract_lens_light
from halfmode.lensing.modelling.settings import FIELD


def extract_cutout(image: np.ndarray, origin_index: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    """Return a cut-out of `shape` whose first pixel is `origin_index` (row, column), with NaN outside `image`."""
    rows, columns = (np.arange(start, start + length) for start, length in zip(origin_index, shape, strict=True))
    in_bounds = np.outer((rows >= 0) & (rows < image.shape[0]), (columns >= 0) & (columns < image.shape[1]))
    return np.where(in_bounds, image.take(rows, 0, mode="clip").take(columns, 1, mode="clip").astype(float), np.nan)


def compute_median_noise(observation: Observation) -> float:
    """Return the median noise of the valid pixels, which is the flux unit of `ImagingData`."""
    return float(np.median(observation.noise[observation.usable & (observation.noise > 0)]))


def extract_imaging_data(
    observation: Observation, psf: np.ndarray, centre: tuple[float, float], field_radius: float
) -> ImagingData:
    """Cut out the field and divide it by the median noise, so that float32 suffices for any flux unit."""
    half_width, flux_unit = int(field_radius / observation.pixel_scale) + 6, compute_median_noise(observation)
    origin_index, shape = (round(centre[0]) - half_width, round(centre[1]) - half_width), (2 * half_width + 1,) * 2
    pixels, noise, validity = (
        extract_cutout(image, origin_index, shape)
        for image in (observation.pixels, observation.noise, observation.usable)
    )
    valid_mask = (validity == 1) & (noise > 0)
    pixels, variance = np.where(valid_mask, pixels / flux_unit, 0), np.where(valid_mask, noise / flux_unit, 1) ** 2
    cutout_centre = centre[0] - origin_index[0], centre[1] - origin_index[1]
    return ImagingData.from_image(pixels, variance, valid_mask, psf, observation.pixel_scale, cutout_centre)


def find_lens_galaxy(
    observation: Observation, psf: np.ndarray, approximate_centre: tuple[float, float]
) -> tuple[float, float] | None:
    """Return the (row, column) of the light peak that best combines brightness and proximity, or None."""
    offset_sigma = FIELD.galaxy_offset_sigma
    unmasked_observation = replace(observation, mask=np.ones_like(observation.mask))
    data = extract_imaging_data(unmasked_observation, psf, approximate_centre, 4 * offset_sigma)
    if not data.valid_mask.any():
        return None
    smoothing_sigma = max(0.1 / data.pixel_scale, 1.0)
    valid_fraction = ndimage.gaussian_filter(data.valid_mask.astype(float), smoothing_sigma)
    sky_subtracted = (data.pixels - np.percentile(data.pixels[data.valid_mask], 20)) * data.valid_mask
    smoothed = ndimage.gaussian_filter(sky_subtracted, smoothing_sigma) / np.maximum(valid_fraction, 0.2)
    snr_map = data.compute_snr_map(sky_subtracted, smoothing_sigma)
    is_peak = (smoothed == ndimage.maximum_filter(smoothed, 3)) & (snr_map > 10)
    score = is_peak * np.sqrt(np.maximum(smoothed, 0)) * np.exp(-0.5 * (data.radius / offset_sigma) ** 2)
    if not (score * (data.radius < 3 * offset_sigma)).any():
        return None
    row, column = np.unravel_index(score.argmax(), score.shape)
    return row + approximate_centre[0] - data.centre[0], column + approximate_centre[1] - data.centre[1]


def prepare_imaging_data(
    observation: Observation, psf: np.ndarray, centre: tuple[float, float], field_radius: float, has_lens_light: bool
) -> tuple[ImagingData, LensLight, tuple[int, int]]:
    """Cut out `field_radius` arcsec around `centre` (row, column), recentre on the lens light, and subtract it.

    Returns the data, the lens light, and the (row, column) in `observation` of the data's first pixel.
    """
    data = extract_imaging_data(observation, psf, centre, field_radius)
    light = fit_lens_light(data, field_radius)
    if has_lens_light:
        centre = centre[0] + light.offset[1] / data.pixel_scale, centre[1] + light.offset[0] / data.pixel_scale
        data = extract_imaging_data(observation, psf, centre, field_radius)
        # The Gaussians are not convolved with the PSF, and cannot reproduce its structure in the galaxy's core.
        data = data.mask_pixels(data.radius < 2.4 * data.pixel_scale * np.sqrt(data.core_variance))
    else:
        sky_level = float(np.median(data.pixels[data.valid_mask]))
        light = replace(light, ellipticities=np.zeros((2, 2)), amplitudes=0 * light.amplitudes, sky_level=sky_level)
    light = replace(light, offset=np.zeros(2))
    data = subtract_lens_light(data, light)
    origin_index = round(centre[0] - data.centre[0]), round(centre[1] - data.centre[1])
    return _subtract_light_residual(data.mask_pixels(_find_cosmic_rays(data))), light, origin_index


def _subtract_light_residual(data: ImagingData) -> ImagingData:
    """Fit the lens-light basis to binned pixels with weights that discount the arcs, and subtract the result."""
    binned_data = data.bin_pixels(max(1, len(data.pixels) // 70))
    mask = binned_data.valid_mask
    design, values = binned_data.lens_light_basis[:, mask].astype(float), binned_data.pixels[mask]
    variance = 2 * binned_data.variance[mask] + (0.01 * binned_data.lens_light[mask]) ** 2
    coefficients = np.zeros(len(design))
    for _ in range(5):
        residuals = (values - coefficients @ design) / np.sqrt(variance)
        weights = compute_robust_weights(residuals) / np.sqrt(variance)
        weighted_design = design * weights
        precision = weighted_design @ weighted_design.T + np.eye(len(design))
        coefficients = np.linalg.solve(precision, weighted_design @ (values * weights))
    correction = np.tensordot(coefficients.astype(np.float32), data.lens_light_basis, 1)
    return replace(data, pixels=(data.pixels - correction) * data.valid_mask, lens_light=data.lens_light + correction)


def _find_cosmic_rays(data: ImagingData) -> np.ndarray:
    """Return the dilated mask of pixels whose contrast with their neighbours exceeds that of the PSF."""
    centre = len(data.psf) // 2
    psf_core = data.psf[centre - 1 : centre + 2, centre - 1 : centre + 2]
    footprint = np.ones((3, 3), bool)
    footprint[1, 1] = False
    neighbour_median = ndimage.median_filter(data.pixels, footprint=footprint)
    max_contrast = 1.3 * psf_core[1, 1] / max(np.median(psf_core[footprint]), 1e-9)
    noise = np.sqrt(data.variance + (0.03 * data.lens_light) ** 2)
    is_cosmic_ray = data.valid_mask & (data.pixels - max_contrast * np.maximum(neighbour_median, 0) > 6 * noise)
    return ndimage.binary_dilation(is_cosmic_ray, np.ones((3, 3)))
