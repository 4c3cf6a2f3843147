"""Quantities derived from a fitted model: parameter errors, the magnification, the critical curve and model images."""

import numpy as np
from scipy import ndimage
from scipy.interpolate import LinearNDInterpolator

from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import CENTER_X, CENTER_Y, FIRST_MULTIPOLE, SMOOTH_PARAMETERS, MassModel
from halfmode.lensing.modelling.settings import UNCERTAINTY
from halfmode.lensing.modelling.smooth_model import (
    SmoothModel,
    render_lens_light_correction,
    render_lensed_source,
    render_unlensed_light,
)


def compute_parameter_covariance(marginalised_model: MarginalisedModel, chi2: float) -> np.ndarray:
    """Return the reported covariance of `SMOOTH_PARAMETERS`, scaled by `chi2`, the χ² per arc pixel, if above 1."""
    covariance = marginalised_model.smooth_covariance * UNCERTAINTY.uncertainty_inflation**2 * max(chi2, 1)
    return (covariance + covariance.T) / 2


def estimate_parameters(
    marginalised_model: MarginalisedModel, covariance: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Return the (mean, standard deviation) of each smooth parameter, by lenstronomy's name, and of "magnification".

    Each multipole is given both as an amplitude and a direction, and as the cosine and sine terms of `covariance`.
    """
    parameters = marginalised_model.inversion.mass.parameters
    errors = np.sqrt(covariance.diagonal())
    estimates = {name: (parameters[i], errors[i]) for i, name in enumerate(SMOOTH_PARAMETERS[:FIRST_MULTIPOLE])}
    for order, index in ((3, FIRST_MULTIPOLE), (4, FIRST_MULTIPOLE + 2)):
        (cosine, sine), error = parameters[index : index + 2], np.sqrt(np.mean(errors[index : index + 2] ** 2))
        amplitude = np.hypot(cosine, sine)
        estimates[f"a{order}"] = amplitude, error
        estimates[f"phi{order}"] = np.arctan2(sine, cosine) / order, min(error / (amplitude + 1e-12), 1.8) / order
    estimates |= {name: (parameters[i], errors[i]) for i, name in enumerate(SMOOTH_PARAMETERS) if i >= FIRST_MULTIPOLE}
    gradient = marginalised_model.linearised_model.log_magnification_gradient[: len(SMOOTH_PARAMETERS)]
    magnification = _compute_magnification(marginalised_model.inversion)
    estimates["magnification"] = magnification, magnification * np.sqrt(gradient @ covariance @ gradient)
    return {name: (float(mean), float(error)) for name, (mean, error) in estimates.items()}


def evaluate_source(inversion: Inversion, source_plane_positions: np.ndarray) -> np.ndarray:
    """Return the surface brightness, summed over all spline levels, at `source_plane_positions` (2, …)."""
    warped_positions = inversion.source.transform_positions(source_plane_positions.reshape(2, -1))
    brightness = inversion.source.evaluate(inversion.source_coefficients, warped_positions)[0]
    return brightness.reshape(source_plane_positions.shape[1:])


def find_source_region(inversion: Inversion) -> tuple[np.ndarray, float, float]:
    """Return (centre, half-width, threshold) of a square in arcsec that contains the source above that brightness."""
    operator = inversion.operator
    positions = inversion.mass.shoot_rays(operator.ray_positions[:, operator.centre_rays])
    brightness = evaluate_source(inversion, positions) * operator.sample_at_centre_rays(operator.fit_mask)
    threshold = min(1.0, 0.2 * brightness.max())  # brightness is in units of the median noise
    lower, upper = np.percentile(positions[:, brightness >= threshold], [1, 99], axis=1)
    return (lower + upper) / 2, max(0.65 * float((upper - lower).max()), 0.2 * inversion.mass.theta_E), threshold


def render_source_image(inversion: Inversion) -> tuple[np.ndarray, np.ndarray]:
    """Return the source in flux per image pixel, and its extent (left, right, bottom, top) in arcsec."""
    (centre, half_width, _), pixels_per_side = find_source_region(inversion), UNCERTAINTY.source_pixels_per_side
    offsets = half_width * ((np.arange(pixels_per_side) + 0.5) * 2 / pixels_per_side - 1)
    image = evaluate_source(inversion, np.stack(np.meshgrid(centre[0] + offsets, centre[1] + offsets)))
    # The smallest splines are constrained only on average over the area that one ray samples.
    image = ndimage.gaussian_filter(image, 0.3 * inversion.operator.ray_spacing * pixels_per_side / (2 * half_width))
    return image, (centre[:, None] + [-half_width, half_width]).ravel()


def _compute_magnification(inversion: Inversion) -> float:
    """Return the magnification of the source above the noise. Fainter light is degenerate with the lens light."""
    operator, threshold = inversion.operator, find_source_region(inversion)[2]
    source_image, (x_min, x_max, y_min, y_max) = render_source_image(inversion)
    x, y = positions = inversion.mass.shoot_rays(operator.ray_positions[:, operator.subpixel_rays])
    ray_brightness = evaluate_source(inversion, positions) * ((x_min < x) & (x < x_max) & (y_min < y) & (y < y_max))
    source_pixel_area = ((x_max - x_min) / UNCERTAINTY.source_pixels_per_side) ** 2
    unlensed_flux = source_image[source_image >= threshold].sum() * source_pixel_area
    lensed_flux = ray_brightness[ray_brightness >= threshold].sum() * operator.ray_spacing**2
    return float(lensed_flux / max(unlensed_flux, 1e-30))


def compute_critical_curve(mass: MassModel) -> np.ndarray:
    """Return the tangential critical curve in arcsec, (2, point_count): the outermost zero of 1/μ at each angle."""
    angles, radii = np.linspace(0, 2 * np.pi, 241), mass.theta_E * np.geomspace(4, 0.2, 300)
    directions = np.stack([np.cos(angles), np.sin(angles)])
    centre = mass.parameters[[CENTER_X, CENTER_Y], None]
    positions = centre + (directions[:, :, None] * radii).reshape(2, -1)
    determinant = mass.compute_inverse_magnification(positions).reshape(len(angles), -1)
    inner_indices, angle_indices = np.maximum((determinant < 0).argmax(1), 1), np.arange(len(angles))
    outer_values, inner_values = (
        determinant[angle_indices, inner_indices - 1],
        determinant[angle_indices, inner_indices],
    )
    fraction = np.clip(outer_values / np.maximum(outer_values - inner_values, 1e-9), 0, 1)
    return centre + directions * (radii[inner_indices - 1] + fraction * np.diff(radii)[inner_indices - 1])


def compute_fit_window(inversion: Inversion) -> tuple[slice, slice]:
    """Return the (rows, columns) of the fitted region's bounding square in the imaging data."""
    operator = inversion.operator
    rows, columns = ndimage.find_objects((operator.imaging_data.radius < operator.radius).astype(int))[0]
    side = max(rows.stop - rows.start, columns.stop - columns.start)  # lenstronomy and COOLEST need square images
    return slice(rows.start, rows.start + side), slice(columns.start, columns.start + side)


def render_model_images(model: SmoothModel) -> dict[str, np.ndarray]:
    """Return the model's images by their stored keys, on the fit window and in units of the median noise."""
    data, inversion = model.imaging_data, model.inversion
    lens_light = data.lens_light + render_lens_light_correction(data, inversion) + model.lens_light.sky_level
    lensed_source = render_lensed_source(data, inversion)
    unlensed = render_unlensed_light(data, inversion)
    images = {"lens_light": lens_light, "arcs": lensed_source, "unlensed": unlensed}
    images["model"] = lens_light + lensed_source + unlensed
    region_mask, window = data.radius < inversion.operator.radius, compute_fit_window(inversion)
    cropped_images = {name: np.where(region_mask, image, np.nan)[window] for name, image in images.items()}
    return {**cropped_images, "used": (region_mask & data.valid_mask)[window]}


def interpolate_to_pixels(
    data: ImagingData, window: tuple[slice, slice], positions: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Interpolate `values` at `positions` (2, count) onto the pixels in `window`, with NaN outside their hull."""
    return LinearNDInterpolator(positions.T, values)(*data.grid[:, *window]).astype(np.float32)
