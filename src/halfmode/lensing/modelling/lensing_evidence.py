"""The evidence that an image is lensed: the fit against a null model with the same pixels and no deflection.

The null model has the fit's lens light and unlensed components, and adaptive splines in the image plane. Where lensing
alone does not beat it decisively, the null model's splines join the source in one inversion, each with its own prior
variance, so that the evidence assigns every feature to the source plane or to the image plane.
"""

from dataclasses import replace

from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.optimiser import LinearisedModel, optimise_mass
from halfmode.lensing.modelling.settings import OPTIMISER, SOURCE, UNLENSED
from halfmode.lensing.modelling.source import NO_SPLINES, SplineSource, build_initial_source


def fit_null_model(lensed: Inversion, initial_splines: SplineSource | None = None) -> Inversion:
    """Fit the pixels of `lensed` with splines at the rays' image-plane positions, which are the result's `source`.

    Refinement stops when a round gains little beside the difference in ln evidence between the two models.
    """
    operator, positions = lensed.operator, lensed.operator.ray_positions
    mass = replace(lensed.mass, mean=lensed.mass.parameters)  # it deflects nothing here, and its prior adds no χ²

    def invert(splines: SplineSource, previous: Inversion) -> Inversion:
        return Inversion.from_model(operator, mass, splines, positions, previous, NO_SPLINES).update_prior_variances()

    null = invert(initial_splines or build_initial_source(operator, positions, operator.radius / 6, 3), lensed)
    min_spacing = UNLENSED.min_spline_spacing_pixels * operator.imaging_data.pixel_scale
    for _ in range(7):
        splines = null.source.refine(operator, positions, null.residual, min_spacing, SOURCE.max_spline_count)
        previous, null = null, invert(splines, null).update_prior_variances()
        tolerance = max(OPTIMISER.convergence_delta_log_evidence, 0.15 * abs(lensed.log_evidence - null.log_evidence))
        if null.log_evidence - previous.log_evidence < tolerance:
            break
    # Where the comparison is close, the null model's prior must be as converged as the lensed model's.
    for _ in range(8):
        previous, null = null, null.update_prior_variances()
        if null.log_evidence - previous.log_evidence < max(0.3, 0.03 * abs(lensed.log_evidence - null.log_evidence)):
            break
    return null


def compute_log_evidence_ratio(lensed: Inversion, null: Inversion) -> float:
    """Return ln Z(lensed) - ln Z(null), with the mass integrated out in the Laplace approximation.

    The splines' prior variances are optimised and not integrated over, which favours the model with more of them.
    Each model is therefore charged for its splines' effective degrees of freedom, and a model with both sets of splines
    for the freedom to assign each feature to either.
    """
    lensed_count, null_count = (
        float(inversion.effective_degrees_of_freedom[: len(inversion.active_columns)].sum())
        for inversion in (lensed, null)
    )
    penalty = UNLENSED.degree_of_freedom_penalty * (lensed_count - null_count)
    penalty += UNLENSED.joint_model_penalty if lensed.unlensed_splines else 0
    return LinearisedModel(lensed).log_evidence - null.log_evidence - penalty


def add_unlensed_splines(lensed: Inversion, null: Inversion) -> Inversion:
    """Return `lensed` with the splines of `null` beside its source, after the priors and the mass have adapted."""
    operator, mass = lensed.operator, lensed.mass
    splines = replace(null.source, variances=UNLENSED.initial_variance_fraction * null.source.variances)
    joint = Inversion.from_model(
        operator, mass, lensed.source, mass.shoot_rays(operator.ray_positions), lensed, splines
    )
    for _ in range(4):
        joint = joint.update_prior_variances()
    for _ in range(2):
        joint = optimise_mass(joint, max_step_count=3).update_prior_variances()
    return joint
