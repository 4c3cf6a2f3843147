"""The linear response of a fit's residual to a subhalo, with the smooth model and the nuisances marginalised.

A subhalo adds the template t = -PSF[∇S · α] to the data d. With C the marginalised covariance of d, y = tᵀ C⁻¹ d and
H = tᵀ C⁻¹ t give the maximum-likelihood amplitude y/H, with an error of 1/√H.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import compute_halo_deflections
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.settings import RESPONSE


def compute_marginal_power(templates: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """Return H for each of `templates`, given their `projection` from `MarginalisedModel.project_templates`."""
    total_power, absorbed_power = (np.einsum("ij,ij->i", rows, rows) for rows in (templates, projection.T))
    return np.maximum(total_power - absorbed_power, 1e-9 * total_power + 1e-30)


def compute_absorbing_step(model: LinearisedModel, template: np.ndarray) -> np.ndarray:
    """Return the change of the mass parameters that best reproduces the whitened `template` (1, pixel_count)."""
    projected_template = model.inversion.project_onto_basis(template)[:, 0]
    cross_precision = model.jacobian @ template[0] - model.projected_jacobian.T @ projected_template
    return np.linalg.solve(model.precision, cross_precision)


@dataclass(frozen=True, eq=False)
class SubhaloResponse:
    """The matched filter for an isothermal subhalo at each of about `max_position_count` trial positions.

    `user_positions` (2, position_count), in arcsec, replace the grid of trial positions.
    """

    marginalised_model: MarginalisedModel
    max_position_count: int = RESPONSE.max_position_count
    user_positions: np.ndarray | None = None

    @cached_property
    def trial_positions(self) -> np.ndarray:
        """(2, position_count) in arcsec, on a grid that is dense near the arcs and sparse elsewhere."""
        if self.user_positions is not None:
            return self.user_positions
        inversion = self.marginalised_model.inversion
        operator, imaging_data = inversion.operator, inversion.operator.imaging_data
        gradient_image = operator.render_unconvolved(np.hypot(*inversion.brightness_and_gradient[1:]))
        gradient_snr = gradient_image * np.sqrt(imaging_data.weight) * operator.fit_mask
        psf_sigma = np.sqrt(imaging_data.core_variance)
        sensitivity = ndimage.gaussian_filter(gradient_snr, 2 * psf_sigma) * (imaging_data.radius < operator.radius)
        # The dense region holds 90% of the sum of sensitivity^1.5.
        descending = np.sort(sensitivity.ravel())[::-1]
        threshold = descending[np.searchsorted(np.cumsum(descending**1.5), 0.9 * (descending**1.5).sum())]
        dense_mask = sensitivity > threshold
        step_pixels = max(1.5, np.sqrt(dense_mask.sum() / (0.75 * self.max_position_count)))
        radius_in_steps = operator.radius / imaging_data.pixel_scale / step_pixels
        sparse_stride, max_index = max(2, round(radius_in_steps / 6)), int(radius_in_steps)
        row_steps, column_steps = np.mgrid[-max_index : max_index + 1, -max_index : max_index + 1]
        rows = imaging_data.centre[0] + step_pixels * row_steps
        columns = imaging_data.centre[1] + step_pixels * column_steps
        is_selected = dense_mask[rows.round().astype(int), columns.round().astype(int)]
        is_selected |= (row_steps % sparse_stride == 0) & (column_steps % sparse_stride == 0)
        is_selected &= np.hypot(row_steps, column_steps) <= max_index
        return imaging_data.to_image_plane(rows[is_selected], columns[is_selected])

    @cached_property
    def templates(self) -> np.ndarray:
        """The whitened image change for unit amplitude at each position, (position_count, pixel_count)."""
        linearised_model, position_count = self.marginalised_model.linearised_model, self.trial_positions.shape[1]
        aperture, batch_size = linearised_model.inversion.mass.aperture, RESPONSE.template_batch_size
        halos = np.column_stack([*self.trial_positions, np.ones(position_count), np.full(position_count, 2.0)])
        deflection_batches = (
            compute_halo_deflections(
                halos[start : start + batch_size], aperture, linearised_model.image_plane_positions
            )
            for start in range(0, position_count, batch_size)
        )
        return np.concatenate([linearised_model.compute_image_perturbations(alpha) for alpha in deflection_batches])

    @cached_property
    def _template_projection(self) -> tuple[np.ndarray, np.ndarray]:
        return self.marginalised_model.project_templates(self.templates)

    @cached_property
    def amplitude_errors(self) -> np.ndarray:
        """1/√H at each position, in arcsec."""
        return compute_marginal_power(self.templates, self._template_projection[0]) ** -0.5

    @cached_property
    def search_mask(self) -> np.ndarray:
        """The positions that are searched. Further from the arcs, a subhalo is degenerate with the smooth mass."""
        return self.amplitude_errors < RESPONSE.max_relative_error * np.percentile(self.amplitude_errors, 10)

    def is_in_search_region(self, position: np.ndarray) -> bool:
        """Return whether `position` (x, y) is within 0.15 θ_E of a searched position."""
        min_distance = np.hypot(*(self.trial_positions[:, self.search_mask] - position[:, None])).min()
        return bool(min_distance < 0.15 * self.marginalised_model.inversion.mass.theta_E)

    @cached_property
    def significances(self) -> np.ndarray:
        """y/√H at each position: the amplitude in σ."""
        return self._template_projection[1] * self.amplitude_errors

    @cached_property
    def eigenmodes(self) -> np.ndarray:
        """The leading eigenvectors (mode_count, position_count) of the Fisher matrix, scaled to unit error."""
        projection = self._template_projection[0]
        fisher_matrix = (self.templates @ self.templates.T - projection.T @ projection).astype(float)
        eigenvalues, eigenvectors = np.linalg.eigh(fisher_matrix)
        mode_count = min(RESPONSE.max_mode_count, int((eigenvalues > 1e-7 * eigenvalues[-1]).sum()))
        return (eigenvectors[:, ::-1][:, :mode_count] / np.sqrt(eigenvalues[::-1][:mode_count])).T

    @cached_property
    def mode_amplitudes(self) -> np.ndarray:
        """The residual's amplitude in each eigenmode. They are unit normals for a correct model with no halos."""
        return self.eigenmodes @ self._template_projection[1]

    @property
    def mode_power(self) -> float:
        """The mean square of `mode_amplitudes`, whose expectation is 1 with no halos."""
        return float(np.mean(self.mode_amplitudes**2))
