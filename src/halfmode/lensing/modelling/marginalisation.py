"""Linear marginalisation over the mass and over nuisances that would otherwise mimic subhalos.

The nuisances are large-scale perturbations of the potential, and errors in the PSF.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, signal

from halfmode.lensing.modelling.constrained_mass import ConstrainedMassModel
from halfmode.lensing.modelling.mass import CENTER_X, CENTER_Y, GAMMA, SMOOTH_PARAMETERS
from halfmode.lensing.modelling.optimiser import LinearisedModel, compute_marginal_precision
from halfmode.lensing.modelling.settings import MASS, UNCERTAINTY


def _compute_psf_templates(linearised_model: LinearisedModel) -> np.ndarray:
    """Return the whitened image changes (4, pixel_count) for 1σ errors in the PSF's width, ellipticity and wings."""
    inversion = linearised_model.inversion
    operator, imaging_data = inversion.operator, inversion.operator.imaging_data
    unconvolved = operator.render_unconvolved(inversion.brightness_and_gradient[0])
    image = signal.fftconvolve(unconvolved, imaging_data.psf, "same")
    variance = max(imaging_data.core_variance, UNCERTAINTY.min_psf_variance)
    xx, yy = (ndimage.correlate1d(image, [1, -2, 1], axis) for axis in (1, 0))
    xy = np.gradient(np.gradient(image, axis=0), axis=1)
    wing_derivative = ndimage.gaussian_filter(image, 4 * np.sqrt(variance)) - image
    derivatives = variance / 2 * (xx + yy), variance / 2 * (xx - yy), variance * xy, wing_derivative
    templates = [sigma * derivative for sigma, derivative in zip(UNCERTAINTY.psf_sigmas, derivatives, strict=True)]
    return operator.to_whitened_vector(np.stack(templates))


def _compute_potential_templates(linearised_model: LinearisedModel) -> np.ndarray:
    """Return the whitened image changes for 1σ of the cosine and sine terms of each of `UNCERTAINTY.potentials`."""
    mass = linearised_model.inversion.mass
    centre = mass.parameters[[CENTER_X, CENTER_Y], None].astype(np.float32)
    x, y = (linearised_model.image_plane_positions - centre) / np.float32(mass.theta_E)
    radius = np.maximum(np.hypot(x, y), np.float32(0.2))
    direction, delta_alpha = (x + 1j * y) / radius, []
    for order, power, sigma in UNCERTAINTY.potentials:
        harmonic, scale = direction**order, np.float32(sigma * mass.theta_E / np.hypot(order, power))
        for radial, tangential in ((harmonic.real, -harmonic.imag), (harmonic.imag, harmonic.real)):
            deflection = (power * radial + 1j * order * tangential) * direction * radius ** (power - 1)
            delta_alpha.append(scale * np.stack([deflection.real, deflection.imag]))
    return linearised_model.compute_image_perturbations(np.array(delta_alpha))


class MarginalisedModel:
    """The linearised model with nuisances. C is the data's covariance with all of its parameters marginalised.

    `jacobian`, `precision` and `log_posterior_gradient` are ordered as the mass parameters, the potential nuisances and
    the PSF nuisances. The nuisances have unit normal priors. `other_bands` holds the (precision, gradient) that each
    other band adds to the mass and the potential nuisances.
    """

    def __init__(
        self, linearised_model: LinearisedModel, other_bands: Sequence[tuple[np.ndarray, np.ndarray]] = ()
    ) -> None:
        self.linearised_model, self.inversion = linearised_model, linearised_model.inversion
        nuisance_jacobian = np.concatenate(
            [_compute_potential_templates(linearised_model), _compute_psf_templates(linearised_model)]
        )
        self.jacobian = np.concatenate([linearised_model.jacobian, nuisance_jacobian])
        self.projected_jacobian = np.concatenate(
            [linearised_model.projected_jacobian, self.inversion.project_onto_basis(nuisance_jacobian)], 1
        )
        mass = self.inversion.mass
        prior_precision = np.concatenate([mass.effective_sigma**-2, np.ones(len(nuisance_jacobian))])
        self.is_slope_configured = isinstance(mass, ConstrainedMassModel) and bool(mass.is_configured[GAMMA])
        if not self.is_slope_configured:
            prior_precision[GAMMA] = MASS.slope_sigma**-2  # the slope is marginalised even if the fit fixed it
        self.precision = compute_marginal_precision(self.jacobian, self.projected_jacobian, prior_precision**-0.5)
        self.log_posterior_gradient = np.concatenate(
            [linearised_model.log_posterior_gradient, nuisance_jacobian @ self.inversion.residual]
        )
        slope_offset = (mass.parameters - mass.mean)[GAMMA]
        self.log_posterior_gradient[GAMMA] += slope_offset * (
            mass.effective_sigma[GAMMA] ** -2 - prior_precision[GAMMA]
        )
        if other_bands:
            self._add_bands(other_bands, prior_precision)
        self._inverse_cholesky = np.linalg.inv(np.linalg.cholesky(self.precision))

    def _add_bands(self, bands: Sequence[tuple[np.ndarray, np.ndarray]], prior_precision: np.ndarray) -> None:
        """Add the normal equations of `bands`, with a floor on the error of each mass parameter.

        The floor is the inverse-variance combination of the bands' separate errors. A band's estimated source prior
        fixes the relative positions of its compact features, which can appear to break a degeneracy of another band.
        """
        count = len(self.inversion.mass.parameters)
        max_precision = 1 / np.linalg.inv(self.precision).diagonal()[:count]
        for precision, gradient in bands:
            size = len(gradient)
            variances = np.linalg.inv(precision + np.diag(prior_precision[:size])).diagonal()
            max_precision += np.maximum(1 / variances - prior_precision[:size], 0)[:count]
            self.precision[:size, :size] += precision
            self.log_posterior_gradient[:size] += gradient
        scales = np.ones(len(self.precision))
        scales[:count] = np.sqrt(np.minimum(max_precision * np.linalg.inv(self.precision).diagonal()[:count], 1))
        self.precision *= np.outer(scales, scales)
        self.log_posterior_gradient *= scales

    @property
    def covariance(self) -> np.ndarray:
        """The inverse of `precision`."""
        return self._inverse_cholesky.T @ self._inverse_cholesky

    @property
    def nuisance_delta_chi2(self) -> float:
        """The reduction in χ² from one Gauss-Newton step in the nuisances and the mass."""
        return float(self.log_posterior_gradient @ self.covariance @ self.log_posterior_gradient)

    @property
    def psf_posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of the PSF nuisances, in units of `UNCERTAINTY.psf_sigmas`."""
        count = len(UNCERTAINTY.psf_sigmas)
        return (self.covariance @ self.log_posterior_gradient)[-count:], self.covariance[-count:, -count:]

    @property
    def psf_delta_chi2(self) -> float:
        """The reduction in χ² that is due to the PSF nuisances."""
        mean, covariance = self.psf_posterior
        return float(mean @ np.linalg.solve(covariance, mean))

    @property
    def smooth_covariance(self) -> np.ndarray:
        """The covariance of `SMOOTH_PARAMETERS`.

        A fixed slope gets the scatter among lenses, which propagates to the correlated parameters. Such a fit is also
        not optimised against the refined source, so its remaining distance to the optimum is added as an error.
        """
        count = len(SMOOTH_PARAMETERS)
        covariance = self.covariance[:count, :count]
        if not self.inversion.mass.is_slope_fixed:
            return covariance
        slope_regression = covariance[GAMMA] / covariance[GAMMA, GAMMA] * (not self.is_slope_configured)
        step = (self.covariance @ self.log_posterior_gradient)[:count]
        remaining_step = UNCERTAINTY.step_extrapolation_factor * (step - step[GAMMA] * slope_regression)
        added_slope_variance = 0 if self.is_slope_configured else MASS.slope_sigma**2 - covariance[GAMMA, GAMMA]
        slope_covariance = np.outer(slope_regression, slope_regression) * added_slope_variance
        return covariance + slope_covariance + np.outer(remaining_step, remaining_step)

    def project_templates(self, templates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (Z, T C⁻¹ d) for whitened `templates` T (template_count, pixel_count), where T C⁻¹ Tᵀ = T Tᵀ - ZᵀZ."""
        light_projection = self.inversion.project_onto_basis(templates)
        mass_projection = self._inverse_cholesky @ (
            self.jacobian @ templates.T - self.projected_jacobian.T @ light_projection
        )
        whitened_gradient = self._inverse_cholesky @ self.log_posterior_gradient
        data_products = templates @ self.inversion.residual - mass_projection.T @ whitened_gradient
        return np.concatenate([light_projection, mass_projection], dtype=templates.dtype), data_products

    def apply_inverse_covariance(self, vectors: np.ndarray) -> np.ndarray:
        """Apply C⁻¹ to whitened `vectors` (vector_count, pixel_count)."""
        residuals = self.inversion.apply_inverse_covariance(vectors)
        steps = (residuals @ self.jacobian.T) @ self.covariance
        return residuals - steps.astype(residuals.dtype) @ self.inversion.apply_inverse_covariance(self.jacobian)
