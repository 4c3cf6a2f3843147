"""The lens galaxy's light: two sets of concentric elliptical Gaussians, and a linear basis of corrections to them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.settings import LENS_LIGHT

# One group for the sky, one for each Gaussian set, and one for each harmonic.
BASIS_GROUP_COUNT = 3 + len(LENS_LIGHT.harmonics) + len(LENS_LIGHT.disc_harmonics)


@dataclass(frozen=True)
class LensLight:
    """A multi-Gaussian model of the observed, PSF-convolved light.

    Attributes:
        offset: The (x, y) of the centre, in arcsec.
        ellipticities: The (e1, e2) of each of the two sets, (2, 2).
        widths: The Gaussians' σ in arcsec, (width_count,). Both sets use them.
        amplitudes: The Gaussians' peak values, (2, width_count).
        sky_level: The constant background.
    """

    offset: np.ndarray
    ellipticities: np.ndarray
    widths: np.ndarray
    amplitudes: np.ndarray
    sky_level: float

    def compute_mean_ellipticity(self, radius: float) -> np.ndarray:
        """Return the flux-weighted (e1, e2) within `radius` arcsec."""
        fluxes = (self.amplitudes * self.widths**2 * -np.expm1(-0.5 * (radius / self.widths) ** 2)).sum(1)
        return fluxes @ self.ellipticities / fluxes.sum() if fluxes.any() else np.zeros(2)


def _to_elliptical_coordinates(positions: np.ndarray, ellipticity: np.ndarray) -> np.ndarray:
    """Apply to `positions` (2, …) the area-preserving map that makes an ellipse of this (e1, e2) circular."""
    e1, e2 = ellipticity
    return np.tensordot(np.array([[1 - e1, -e2], [-e2, 1 + e1]]) / np.sqrt(1 - e1**2 - e2**2), positions, 1)


def _compute_squared_radius(positions: np.ndarray, ellipticity: np.ndarray) -> np.ndarray:
    return (_to_elliptical_coordinates(positions, ellipticity) ** 2).sum(0)


def _evaluate_gaussians(positions: np.ndarray, ellipticity: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return Gaussians of unit peak at `positions` (2, …), as (width_count, …)."""
    squared_radius = _compute_squared_radius(positions, ellipticity).astype(np.float32)
    return np.exp(np.maximum(np.multiply.outer((-0.5 / widths**2).astype(np.float32), squared_radius), -40))


def fit_lens_light(imaging_data: ImagingData, field_radius: float) -> LensLight:
    """Fit the pixels within `field_radius` arcsec by reweighted least squares, which discounts arcs and neighbours.

    Each iteration solves for non-negative amplitudes, and then takes a Gauss-Newton step in `geometry`: the centre and
    the two ellipticities.
    """
    psf_sigma = imaging_data.pixel_scale * np.sqrt(imaging_data.beam_area / (4 * np.pi))
    width_ratio = LENS_LIGHT.width_ratio
    widths = 0.8 * psf_sigma * width_ratio ** np.arange(np.log(2.2 * field_radius / psf_sigma) / np.log(width_ratio))
    positions, data, variance = _sample_pixels(imaging_data, field_radius)
    sample_mask = ~_find_radial_outliers(np.hypot(*positions), data, variance)
    positions, data, variance = positions[:, sample_mask], data[sample_mask], variance[sample_mask]
    sample_count = len(data)
    # A disc is far from circular, so the ellipticities start from the image's quadrupole moment.
    window = np.exp(-(positions**2).sum(0) / (2 * (field_radius / 3) ** 2))
    moment_weights = np.maximum(data - np.percentile(data, 20), 0) * window
    moment = moment_weights @ np.exp(2j * np.arctan2(positions[1], positions[0])) / (moment_weights.sum() + 1e-30)
    initial_ellipticity = np.array([moment.real, moment.imag])
    geometry = np.array([0, 0, *0.5 * initial_ellipticity, *_clip_ellipticity(2 * initial_ellipticity)])
    step_scales = np.array([0.05, 0.05, *[0.3] * 4])
    weight = 1 / np.sqrt(variance + (0.03 * data) ** 2)
    for iteration in range(12):
        centred_positions, ellipticities = positions - geometry[:2, None], geometry[2:].reshape(2, 2)
        gaussian_sets = [_evaluate_gaussians(centred_positions, ellipticity, widths) for ellipticity in ellipticities]
        # The last two rows are a positive and a negative sky level.
        design = np.concatenate([*gaussian_sets, np.ones((1, sample_count)), -np.ones((1, sample_count))]) * weight
        amplitudes = _solve_non_negative(design, data * weight)
        model = amplitudes @ design / weight
        if iteration == 11:
            break
        radial_derivatives = [
            (set_amplitudes / widths**2) @ gaussians
            for set_amplitudes, gaussians in zip(amplitudes[:-2].reshape(2, -1), gaussian_sets, strict=True)
        ]
        jacobian = _compute_geometry_jacobian(centred_positions, ellipticities, radial_derivatives) * weight
        # Project out the directions that the non-zero amplitudes can absorb.
        active_rows = design[amplitudes > 0]
        jacobian -= (
            np.linalg.lstsq(active_rows @ active_rows.T, active_rows @ jacobian.T, rcond=1e-12)[0].T @ active_rows
        )
        precision = jacobian @ jacobian.T + np.diag(step_scales**-2)
        step = np.linalg.solve(precision, jacobian @ ((data - model) * weight))
        geometry += step / max(1, 3 * abs(step / step_scales).max())
        geometry[2:] = np.concatenate([_clip_ellipticity(ellipticity) for ellipticity in geometry[2:].reshape(2, 2)])
        sigma = np.sqrt(variance + (0.01 * (model - amplitudes[-2] + amplitudes[-1])) ** 2)
        weight = compute_robust_weights((data - model) / sigma) / sigma
    sky_level = amplitudes[-2] - amplitudes[-1]
    return LensLight(geometry[:2], ellipticities, widths, amplitudes[:-2].reshape(2, -1), sky_level)


def compute_robust_weights(residuals: np.ndarray) -> np.ndarray:
    """Return factors on 1/σ for `residuals` in σ. They fall fastest for positive ones, since arcs only add light."""
    return np.where(residuals > 0, 1 + (residuals / 1.4) ** 2, 1 - residuals / 4) ** -0.5


def _find_radial_outliers(radius: np.ndarray, data: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Flag samples well above the 90th percentile of an inner annulus. A galaxy fades outwards, so they are arcs."""
    annuli = np.array_split(np.argsort(radius), max(len(radius) // 40, 1))
    annulus_bounds = np.minimum.accumulate([np.percentile(data[annulus], 90) for annulus in annuli])
    upper_bound = np.empty_like(data)
    upper_bound[np.concatenate(annuli)] = np.repeat(annulus_bounds, [len(annulus) for annulus in annuli])
    return data > upper_bound + 0.15 * (upper_bound - annulus_bounds[-1]) + 2.5 * np.sqrt(variance)


def _clip_ellipticity(ellipticity: np.ndarray) -> np.ndarray:
    return ellipticity / max(1, np.hypot(*ellipticity) / 0.8)


def _solve_non_negative(design: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Solve non-negative least squares for `design` (coefficient_count, sample_count), by its normal equations."""
    norms = np.linalg.norm(design, axis=1) + 1e-30
    factor = np.linalg.cholesky(design @ design.T / np.outer(norms, norms) + 1e-9 * np.eye(len(design)))
    try:
        return optimize.nnls(factor.T, np.linalg.solve(factor, design @ data / norms), maxiter=1000)[0] / norms
    except RuntimeError as error:
        raise np.linalg.LinAlgError(f"the lens light's amplitudes did not converge: {error}") from error


def _compute_geometry_jacobian(
    positions: np.ndarray, ellipticities: np.ndarray, radial_derivatives: list[np.ndarray]
) -> np.ndarray:
    """Return the light's derivatives (6, sample_count) by the centre and by each set's (e1, e2).

    `positions` are relative to the centre, and `radial_derivatives` holds -2 dI/d(r²) for each set.
    """
    jacobian, steps = np.zeros((6, positions.shape[1])), 1e-5 * np.eye(2)
    for set_index, (ellipticity, derivative) in enumerate(zip(ellipticities, radial_derivatives, strict=True)):
        squared_radius = _compute_squared_radius(positions, ellipticity)
        for axis, step in enumerate(steps):
            centre_difference = squared_radius - _compute_squared_radius(positions - step[:, None], ellipticity)
            ellipticity_difference = squared_radius - _compute_squared_radius(positions, ellipticity + step)
            jacobian[axis] += derivative * centre_difference / 2e-5
            jacobian[2 + 2 * set_index + axis] = derivative * ellipticity_difference / 2e-5
    return jacobian


def _sample_pixels(imaging_data: ImagingData, field_radius: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (positions, values, variances) of single pixels near the centre and of binned pixels further out."""
    pixel_scale = imaging_data.pixel_scale
    factor = max(1, round(field_radius / pixel_scale * np.sqrt(np.pi / LENS_LIGHT.max_fitted_pixel_count)))
    binned_data, transition_radius = imaging_data.bin_pixels(factor), 6 * factor * pixel_scale
    inner_mask = (imaging_data.radius < transition_radius) & imaging_data.valid_mask
    outer_mask = (
        (binned_data.radius >= transition_radius) & (binned_data.radius < field_radius) & binned_data.valid_mask
    )
    positions = np.concatenate([imaging_data.grid[..., inner_mask], binned_data.grid[..., outer_mask]], -1)
    values = np.concatenate([imaging_data.pixels[inner_mask], binned_data.pixels[outer_mask]])
    variances = np.concatenate([imaging_data.variance[inner_mask], binned_data.variance[outer_mask]])
    return positions, values.astype(float), variances


def subtract_lens_light(imaging_data: ImagingData, light: LensLight) -> ImagingData:
    """Subtract `light` from the pixels, and attach the basis of corrections that an inversion fits.

    The basis groups are a sky plane, each set's Gaussians, the harmonics of all the light, and those of any disc.
    """
    positions = imaging_data.grid - light.offset[:, None, None]
    gaussian_sets = [_evaluate_gaussians(positions, ellipticity, light.widths) for ellipticity in light.ellipticities]
    set_images = [
        np.tensordot(amplitudes, gaussians, 1)
        for amplitudes, gaussians in zip(light.amplitudes, gaussian_sets, strict=True)
    ]
    image = set_images[0] + set_images[1]
    noise = np.sqrt(np.median(imaging_data.variance[imaging_data.valid_mask]))
    groups = [[noise * np.ones_like(image), *(noise * imaging_data.grid / imaging_data.radius.max())]]
    for amplitudes, gaussians in zip(light.amplitudes, gaussian_sets, strict=True):
        # Each Gaussian's prior σ scales with the set's brightness at a radius equal to its width.
        local_brightness = np.exp(-0.5 * (light.widths[:, None] / light.widths) ** 2) @ amplitudes
        groups.append(list((0.15 * local_brightness + 0.05 * noise)[:, None, None] * gaussians))
    min_width, mean_ellipticity = light.widths[0], light.compute_mean_ellipticity(1.0)
    groups += _build_harmonic_basis(imaging_data, positions, image, mean_ellipticity, min_width, LENS_LIGHT.harmonics)
    disc_index = np.hypot(*light.ellipticities.T).argmax()
    disc_image, disc_ellipticity = set_images[disc_index], light.ellipticities[disc_index]
    if np.hypot(*disc_ellipticity) > LENS_LIGHT.min_disc_ellipticity:
        groups += _build_harmonic_basis(
            imaging_data, positions, disc_image, disc_ellipticity, min_width, LENS_LIGHT.disc_harmonics
        )
    return replace(
        imaging_data,
        pixels=(imaging_data.pixels - image - light.sky_level) * imaging_data.valid_mask,
        lens_light=image,
        lens_light_basis=np.array([basis_image for group in groups for basis_image in group], np.float32),
        basis_group_indices=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
    )


def _build_harmonic_basis(
    imaging_data: ImagingData,
    positions: np.ndarray,
    image: np.ndarray,
    ellipticity: np.ndarray,
    min_width: float,
    harmonics: tuple[tuple[int, float], ...],
) -> list[list[np.ndarray]]:
    """Return a group for each (m, fraction): `image` in elliptical annuli, times fraction · cos mφ and sin mφ."""
    coordinates = _to_elliptical_coordinates(positions, ellipticity)
    radius = np.maximum(np.hypot(*coordinates), 1e-9)
    phase_factor = ((coordinates[0] + 1j * coordinates[1]) / radius).astype(np.complex64)
    ratio = LENS_LIGHT.annulus_ratio
    annulus_indices = np.arange(np.log(0.65 * imaging_data.radius.max() / min_width) / np.log(ratio))
    annuli = [
        (image * np.exp(-0.5 * (np.log(radius / annulus_radius) / 0.42) ** 2)).astype(np.float32)
        for annulus_radius in 2 * min_width * ratio**annulus_indices
    ]
    groups = []
    for order, fraction in harmonics:
        harmonic = fraction * phase_factor**order
        detectable = [annulus for annulus in annuli if fraction**2 * (annulus**2 * imaging_data.weight).sum() > 2]
        groups.append([annulus * component for annulus in detectable for component in (harmonic.real, harmonic.imag)])
    return groups
