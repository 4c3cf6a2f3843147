"""Levenberg-Marquardt optimisation of the mass, with a linear inversion at each step and adaptive source refinement."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from halfmode.lensing.modelling.constrained_mass import ConstrainedMassModel
from halfmode.lensing.modelling.imaging_operator import ImagingOperator, compute_gram_matrix
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.mass import MassModel
from halfmode.lensing.modelling.settings import OPTIMISER, SOURCE
from halfmode.lensing.modelling.source import build_initial_source


@dataclass(frozen=True, eq=False)
class LinearisedModel:
    """The first-order response of an inversion's image to a change δα of the deflection: δI = -PSF[∇S · δα].

    The affine component of δα is excluded, since the source's coordinates absorb it. Arrays with a ray axis cover only
    `ray_indices`.
    """

    inversion: Inversion

    @cached_property
    def ray_indices(self) -> np.ndarray:
        """The operator's rays at which the source gradient is not negligible."""
        gradient_norm = np.hypot(*self.inversion.brightness_and_gradient[1:]).astype(np.float32)
        return np.flatnonzero(gradient_norm >= OPTIMISER.min_gradient_fraction * gradient_norm.max())

    @cached_property
    def image_plane_positions(self) -> np.ndarray:
        """θ in arcsec, (2, ray_count)."""
        return self.inversion.operator.ray_positions[:, self.ray_indices]

    @cached_property
    def source_gradient(self) -> np.ndarray:
        """∂S/∂β per arcsec, (2, ray_count)."""
        warped_gradient = self.inversion.brightness_and_gradient[1:, self.ray_indices]
        return (self.inversion.source.affine_transform[:, :2].T @ warped_gradient).astype(np.float32)

    @cached_property
    def _affine_regression(self) -> tuple[np.ndarray, np.ndarray]:
        """The (ray weights, design matrix with rows u, v and 1) of affine fits in the source's coordinates."""
        operator, rays = self.inversion.operator, self.ray_indices
        weight_image = operator.imaging_data.weight
        weights = (weight_image * operator.fit_mask)[operator.ray_rows[rays], operator.ray_columns[rays]]
        weights = (weights + 1e-6 * weight_image.max()) * ((self.source_gradient.astype(float) ** 2).sum(0) + 1e-30)
        return weights / weights.sum(), np.vstack([self.inversion.warped_positions[:, rays], np.ones(len(rays))])

    @cached_property
    def affine_projector(self) -> tuple[np.ndarray, np.ndarray]:
        """(A, B) of shapes (ray_count, 3) and (3, ray_count), such that f A B is the weighted affine fit to f."""
        weights, design = self._affine_regression
        pseudo_inverse = np.linalg.solve((design * weights) @ design.T, design * weights).T
        return pseudo_inverse.astype(np.float32), design.astype(np.float32)

    def remove_affine_component(self, delta_alpha: np.ndarray) -> np.ndarray:
        """Subtract from `delta_alpha` (…, ray_count) its weighted affine fit."""
        pseudo_inverse, design = self.affine_projector
        rows = delta_alpha.reshape(-1, len(pseudo_inverse))
        return (rows - (rows @ pseudo_inverse) @ design).reshape(delta_alpha.shape)

    def compute_image_perturbations(self, delta_alpha: np.ndarray) -> np.ndarray:
        """Return the whitened δI (count, pixel_count) for `delta_alpha` (count, 2, ray_count) in arcsec."""
        non_affine, gradient = self.remove_affine_component(delta_alpha), self.source_gradient
        delta_brightness = -(non_affine[:, 0] * gradient[0] + non_affine[:, 1] * gradient[1])
        return self.inversion.operator.apply_psf(self.ray_indices, delta_brightness)

    @cached_property
    def jacobian(self) -> np.ndarray:
        """The derivatives of the whitened image by the mass parameters, (parameter_count, pixel_count)."""
        derivatives = self.inversion.mass.compute_deflection_derivatives(self.image_plane_positions)
        return self.compute_image_perturbations(derivatives)

    @property
    def log_magnification_gradient(self) -> np.ndarray:
        """∂ ln μ by each mass parameter, from the change of the source's area under the affine component of δα."""
        derivatives = self.inversion.mass.compute_deflection_derivatives(self.image_plane_positions)
        affine_coefficients = derivatives @ self.affine_projector[0]
        return np.einsum("pij,ji->p", affine_coefficients[:, :, :2], self.inversion.source.affine_transform[:, :2])

    @cached_property
    def projected_jacobian(self) -> np.ndarray:
        """`Inversion.project_onto_basis` of `jacobian`."""
        return self.inversion.project_onto_basis(self.jacobian)

    @cached_property
    def precision(self) -> np.ndarray:
        """The posterior precision of the mass parameters, with the source and the lens light marginalised."""
        return compute_marginal_precision(self.jacobian, self.projected_jacobian, self.inversion.mass.effective_sigma)

    @cached_property
    def log_posterior_gradient(self) -> np.ndarray:
        """The gradient of -`penalised_chi2` / 2 by the mass parameters."""
        mass = self.inversion.mass
        gradient = self.jacobian @ self.inversion.residual - (mass.parameters - mass.mean) / mass.effective_sigma**2
        return gradient + mass.position_penalty_terms[1] if isinstance(mass, ConstrainedMassModel) else gradient

    @property
    def log_evidence(self) -> float:
        """ln evidence with the mass parameters integrated out, in the Laplace approximation."""
        sigma = self.inversion.mass.effective_sigma
        return self.inversion.log_evidence - float(np.linalg.slogdet(self.precision * np.outer(sigma, sigma))[1]) / 2

    def compute_step(self, damping: float) -> np.ndarray:
        """Return the Levenberg-Marquardt step, with `damping` in units of the prior's precision."""
        damped_precision = self.precision + np.diag(damping * self.inversion.mass.effective_sigma**-2)
        if isinstance(mass := self.inversion.mass, ConstrainedMassModel):
            damped_precision += mass.position_penalty_terms[0]
            return mass.solve_bounded_step(damped_precision, self.log_posterior_gradient)
        return np.linalg.solve(damped_precision, self.log_posterior_gradient)

    def solve_for_mass(self, mass: MassModel) -> Inversion:
        """Return the inversion for another `mass`, with the source's affine transform refitted to track the rays."""
        operator, (weights, design) = self.inversion.operator, self._affine_regression
        source_plane_positions = mass.shoot_rays(operator.ray_positions)
        targets = np.vstack([source_plane_positions[:, self.ray_indices], np.ones(len(weights))])
        # Regress the new β on the old (u, v) and invert. The opposite regression would shrink the source.
        warped_to_source_plane = np.linalg.solve((design * weights) @ design.T, (design * weights) @ targets.T).T
        source = replace(self.inversion.source, affine_transform=np.linalg.inv(warped_to_source_plane)[:2])
        return Inversion.from_model(operator, mass, source, source_plane_positions, self.inversion)


def compute_marginal_precision(jacobian: np.ndarray, projected_jacobian: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Return J C⁻¹ Jᵀ + diag(`sigma`⁻²), where `projected_jacobian` is `Inversion.project_onto_basis` of J."""
    prior_scales = np.outer(sigma, sigma)
    fisher_matrix = compute_gram_matrix(jacobian) - compute_gram_matrix(projected_jacobian.T)
    eigenvalues, eigenvectors = np.linalg.eigh(fisher_matrix * prior_scales)
    # Rounding can make an eigenvalue negative if the linear basis absorbs its direction almost entirely.
    return (eigenvectors * (np.maximum(eigenvalues, 0) + 1)) @ eigenvectors.T / prior_scales


def optimise_mass(inversion: Inversion, max_step_count: int, tolerance: float = 0.5) -> Inversion:
    """Take Levenberg-Marquardt steps until the predicted rise in ln evidence is below `tolerance`."""
    damping, linearised = 0.0, LinearisedModel(inversion)
    for _ in range(max_step_count):
        step = linearised.compute_step(damping)
        if step @ linearised.log_posterior_gradient / 2 < tolerance:
            break
        trial = linearised.solve_for_mass(inversion.mass.apply_step(step))
        if trial.penalised_chi2 < inversion.penalised_chi2 and trial.log_evidence > inversion.log_evidence - 1:
            inversion, damping = trial.update_prior_variances(), damping / 10
            linearised = LinearisedModel(inversion)
        else:
            squared_step_length = ((step / inversion.mass.effective_sigma) ** 2).sum()
            damping = max(10 * damping, float(step @ linearised.log_posterior_gradient / squared_step_length))
    return inversion


def transfer_inversion(operator: ImagingOperator, inversion: Inversion) -> Inversion:
    """Return the inversion of the same mass and source basis under another `operator`."""
    mass, source = inversion.mass, inversion.source
    transferred = Inversion.from_model(operator, mass, source, mass.shoot_rays(operator.ray_positions), inversion)
    return transferred.set_wing_image(inversion.source_coefficients, inversion.unlensed_spline_coefficients)


def refine_source(inversion: Inversion, max_round_count: int, max_step_count: int) -> Inversion:
    """Alternate between adding splines and `optimise_mass`, until the new splines stop raising the evidence."""
    operator, tolerance = inversion.operator, OPTIMISER.convergence_delta_log_evidence
    min_spacing = SOURCE.min_spacing_in_rays * operator.ray_spacing
    for _ in range(max_round_count):
        source = inversion.source.refine(
            operator, inversion.warped_positions, inversion.residual, min_spacing, SOURCE.max_spline_count
        )
        source_plane_positions = inversion.mass.shoot_rays(operator.ray_positions)
        refined = Inversion.from_model(operator, inversion.mass, source, source_plane_positions, inversion)
        refined = refined.update_prior_variances().update_prior_variances()
        delta_log_evidence = refined.log_evidence - inversion.log_evidence
        inversion = optimise_mass(refined if delta_log_evidence > -tolerance else inversion, max_step_count)
        if delta_log_evidence < tolerance:
            break
    return inversion


def optimise_to_convergence(inversion: Inversion) -> Inversion:
    """Alternate between the source prior and the mass, which are coupled, until the evidence stops rising."""
    for _ in range(4):
        previous = inversion
        inversion = refine_source(inversion.update_prior_variances(), max_round_count=1, max_step_count=5)
        if inversion.log_evidence < previous.log_evidence + OPTIMISER.convergence_delta_log_evidence:
            break
    return optimise_mass(inversion, max_step_count=4, tolerance=0.2)


def refit_with_new_source(operator: ImagingOperator, inversion: Inversion, max_step_count: int) -> Inversion:
    """Refit `inversion` under `operator`, from a source prior that has not adapted to an error of the earlier model."""
    positions = inversion.mass.shoot_rays(operator.ray_positions)
    source = build_initial_source(operator, positions, inversion.source.levels[0].spacing, level_count=3)
    initial = Inversion.from_model(operator, inversion.mass, source, positions, inversion).update_prior_variances()
    return refine_source(initial, max_round_count=4, max_step_count=max_step_count)
