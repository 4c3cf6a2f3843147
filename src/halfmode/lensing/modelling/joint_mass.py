"""One mass model that is fitted to several bands, each with its own pixels, source, light, PSF and noise.

The reference band's mass carries the priors. Every other band's mass is that one, rotated or mirrored onto its pixel
axes and shifted by a fitted offset. The bands are independent at a fixed mass, so their normal equations add, and the
time is proportional to their number.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from halfmode.lensing.modelling.constrained_mass import ConstrainedMassModel
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import CENTER_X, SMOOTH_PARAMETERS, MassModel
from halfmode.lensing.modelling.optimiser import LinearisedModel, refine_source
from halfmode.lensing.modelling.settings import MASS, OPTIMISER, UNCERTAINTY
from halfmode.lensing.modelling.source import build_initial_source


def build_parameter_transform(rotation: np.ndarray, parameter_count: int) -> np.ndarray:
    """Return the matrix that converts the mass parameters, and then the potential nuisances, to other pixel axes.

    `rotation` is the orthogonal (2, 2) map of positions. Terms of order m rotate by m times its angle.
    """
    angle, parity = np.arctan2(rotation[1, 0], rotation[0, 0]), np.sign(np.linalg.det(rotation))
    satellite_count = (parameter_count - len(SMOOTH_PARAMETERS)) // 4
    # The order of each pair of parameters. 0 is a pair of scalars.
    orders = [0, 2, 1, 2, 3, 4, *[1, 0] * satellite_count, *(order for order, _, _ in UNCERTAINTY.potentials)]
    blocks = [
        np.array([[np.cos(m * angle), -np.sin(m * angle) * parity], [np.sin(m * angle), np.cos(m * angle) * parity]])
        if m
        else np.eye(2)
        for m in orders
    ]
    return linalg.block_diag(*blocks)


@dataclass(frozen=True, eq=False)
class Band:
    """A band other than the reference.

    Attributes:
        rotation: The orthogonal map from the reference band's (x, y) to this band's.
        offset: The position in this band's inversion of the reference inversion's origin, in arcsec.
        offset_sigma: The σ of the offset's normal prior about 0.
        weight: The factor on its χ², which is below 1 if its residual is larger than that of the reference band.
    """

    inversion: Inversion
    rotation: np.ndarray
    offset: np.ndarray
    offset_sigma: float
    weight: float

    @property
    def penalised_chi2(self) -> float:
        return self.weight * self.inversion.penalised_chi2 + float(self.offset @ self.offset) / self.offset_sigma**2

    def _build_offset_matrix(self, parameter_count: int, row_count: int) -> np.ndarray:
        """Return the derivatives (`row_count`, 2) by the offset, which moves the lens and its satellites."""
        matrix = np.zeros((row_count, 2))
        for index in (CENTER_X, *range(len(SMOOTH_PARAMETERS), parameter_count, 4)):
            matrix[index : index + 2] = np.eye(2)
        return matrix

    def solve_for_mass(self, reference_mass: MassModel, offset: np.ndarray) -> Band:
        """Return this band's inversion of `reference_mass` at `offset`. Its mass's prior adds no χ² and no gradient."""
        count = len(reference_mass.parameters)
        parameters = build_parameter_transform(self.rotation, count)[:count, :count] @ reference_mass.parameters
        parameters += self._build_offset_matrix(count, count) @ offset
        sigma = np.full(count, MASS.slope_sigma)
        mass = replace(reference_mass, parameters=parameters, mean=parameters, sigma=sigma, degrees_of_freedom=np.inf)
        if isinstance(mass, ConstrainedMassModel):
            mass = replace(mass, bounds=np.full((2, count), [[-np.inf], [np.inf]]), image_positions=np.empty((2, 0)))
        return replace(self, inversion=LinearisedModel(self.inversion).solve_for_mass(mass), offset=offset)

    def compute_normal_equations(self, has_nuisances: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (precision, gradient) of the shared parameters, with this band's own ones marginalised.

        The shared parameters are the reference's mass, and its potential nuisances if `has_nuisances`. The third
        result is the matrix (2, shared_count + 1) that maps their step, followed by a 1, to the offset's step.
        """
        linearised, count = LinearisedModel(self.inversion), len(self.inversion.mass.parameters)
        model = MarginalisedModel(linearised) if has_nuisances else linearised
        size, psf_count = len(model.precision), len(UNCERTAINTY.psf_sigmas) * has_nuisances
        shared_count = size - psf_count
        fisher_matrix = model.precision - np.diag([*self.inversion.mass.sigma**-2, *np.ones(size - count)])
        transform = build_parameter_transform(self.rotation, count)[:shared_count, :shared_count]
        design = np.hstack([linalg.block_diag(transform, np.eye(psf_count)), self._build_offset_matrix(count, size)])
        precision = self.weight * design.T @ fisher_matrix @ design
        precision += np.diag([*np.zeros(shared_count), *np.ones(psf_count), *[self.offset_sigma**-2] * 2])
        gradient = self.weight * design.T @ model.log_posterior_gradient
        gradient[-2:] -= self.offset / self.offset_sigma**2
        shared, private = slice(shared_count), slice(shared_count, None)
        regression = np.linalg.solve(
            precision[private, private], np.column_stack([-precision[private, shared], gradient[private]])
        )
        return (
            precision[shared, shared] + precision[shared, private] @ regression[:, :-1],
            gradient[shared] - precision[shared, private] @ regression[:, -1],
            regression[-2:],
        )


@dataclass(frozen=True, eq=False)
class JointModel:
    """The inversion of the `reference` band, and the other `bands` at the same mass."""

    reference: Inversion
    bands: tuple[Band, ...]

    @property
    def penalised_chi2(self) -> float:
        return self.reference.penalised_chi2 + sum(band.penalised_chi2 for band in self.bands)

    @property
    def log_evidence(self) -> float:
        return self.reference.log_evidence + sum(band.inversion.log_evidence for band in self.bands)

    def replace_inversions(self, inversions: list[Inversion]) -> JointModel:
        """Return a copy with `inversions`, in the order of `JointModel.inversions`."""
        bands = zip(self.bands, inversions[1:], strict=True)
        return JointModel(inversions[0], tuple(replace(band, inversion=inversion) for band, inversion in bands))

    @property
    def inversions(self) -> list[Inversion]:
        """The inversion of each band, with the reference first."""
        return [self.reference, *(band.inversion for band in self.bands)]

    def marginalise(self) -> MarginalisedModel:
        """Return the reference band's marginalised model, with the constraints of the other bands on the mass."""
        equations = [band.compute_normal_equations(has_nuisances=True)[:2] for band in self.bands]
        return MarginalisedModel(LinearisedModel(self.reference), equations)


def _optimise_shared_mass(model: JointModel, max_step_count: int) -> JointModel:
    """Take Gauss-Newton steps in the mass and the offsets. A step that raises the total χ² is shortened."""
    for _ in range(max_step_count):
        linearised, mass = LinearisedModel(model.reference), model.reference.mass
        equations = [band.compute_normal_equations(has_nuisances=False) for band in model.bands]
        precision = linearised.precision + sum(terms[0] for terms in equations)
        gradient = linearised.log_posterior_gradient + sum(terms[1] for terms in equations)
        if isinstance(mass, ConstrainedMassModel):
            step = mass.solve_bounded_step(precision + mass.position_penalty_terms[0], gradient)
        else:
            step = np.linalg.solve(precision, gradient)
        for fraction in (1.0, 0.3):
            trial_mass = mass.apply_step(fraction * step)
            bands = tuple(
                band.solve_for_mass(trial_mass, band.offset + fraction * terms[2] @ [*step, 1])
                for band, terms in zip(model.bands, equations, strict=True)
            )
            trial = JointModel(linearised.solve_for_mass(trial_mass), bands)
            if (delta_chi2 := model.penalised_chi2 - trial.penalised_chi2) > 0:
                model = trial.replace_inversions([inversion.update_prior_variances() for inversion in trial.inversions])
                break
        if delta_chi2 < 1:
            break
    return model


def _refine_sources(model: JointModel, max_round_count: int) -> JointModel:
    return model.replace_inversions(
        [refine_source(inversion.update_prior_variances(), max_round_count, 0) for inversion in model.inversions]
    )


def _reset_source(inversion: Inversion) -> Inversion:
    operator, mass = inversion.operator, inversion.mass
    positions = mass.shoot_rays(operator.ray_positions)
    source = build_initial_source(operator, positions, inversion.source.levels[0].spacing, level_count=3)
    return Inversion.from_model(operator, mass, source, positions, inversion).update_prior_variances()


def fit_joint_mass(reference: Inversion, bands: list[Band]) -> JointModel:
    """Optimise the mass of `reference` on all the bands, alternating with the refinement of their sources."""
    model = JointModel(reference, tuple(band.solve_for_mass(reference.mass, band.offset) for band in bands))
    if reference.mass.is_slope_fixed:
        # As in one band, a faint counter-image allows the mass to be fitted only with a low-resolution source.
        model = _refine_sources(model.replace_inversions([_reset_source(item) for item in model.inversions]), 1)
        return _refine_sources(_optimise_shared_mass(model, max_step_count=3), max_round_count=4)
    model = _optimise_shared_mass(model, max_step_count=4)
    for _ in range(3):
        previous, model = model, _optimise_shared_mass(_refine_sources(model, max_round_count=1), max_step_count=4)
        if model.log_evidence < previous.log_evidence + OPTIMISER.convergence_delta_log_evidence:
            break
    return model
