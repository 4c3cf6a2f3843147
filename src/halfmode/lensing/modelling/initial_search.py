"""The search for initial mass models, with no starting values.

A grid of isothermal lenses is scored by the agreement of their outer and inner images (the counter-image score, see
`kernels.score_counter_images`). The best ones are then optimised on binned pixels.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import ndimage

from halfmode.lensing.modelling import kernels
from halfmode.lensing.modelling.constraints import Constraints, get_theta_E_range
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.mass import E1, GAMMA2, THETA_E, MassModel
from halfmode.lensing.modelling.optimiser import optimise_mass
from halfmode.lensing.modelling.settings import MASS, SEARCH
from halfmode.lensing.modelling.source import build_initial_source
from halfmode.runtime.progress import log

# Ellipticities, centres and shears on the search grid are complex numbers, arranged in hexagons.
_UNIT_HEXAGON = np.exp(2j * np.pi * np.arange(6) / 6)


@dataclass(frozen=True)
class SearchPriors:
    """The information that is available before the search. Angles are in arcsec.

    Attributes:
        light_ellipticity: The (e1, e2) of the lens light, or zeros.
        centre_sigma: The prior σ of the mass centre about the origin.
        theta_E: An additional starting value of the Einstein radius, or None.
        noise_correlation: The observation's noise correlation between adjacent pixels.
        constraints: The user's fit config, or None.
    """

    field_radius: float
    has_lens_light: bool
    light_ellipticity: np.ndarray
    centre_sigma: float
    theta_E: float | None
    noise_correlation: float = 0.0
    constraints: Constraints | None = None

    @property
    def mask_radius(self) -> float | None:
        """The configured radius of the fitted region, or None."""
        return self.constraints.config.mask.radius if self.constraints else None

    @property
    def is_lensing_assumed(self) -> bool:
        return self.constraints is not None and self.constraints.config.source.assume_lensed

    @property
    def mean_ellipticity(self) -> np.ndarray:
        """The prior mean of the mass's (e1, e2)."""
        return MASS.light_ellipticity_ratio * self.light_ellipticity

    def build_mass_model(self, theta_E: float, geometry: np.ndarray) -> MassModel:
        """Create an isothermal lens and its priors. `geometry` is (e1, e2, center_x, center_y, gamma1, gamma2)."""
        ellipticity_sigma = MASS.ellipticity_sigma if self.has_lens_light else MASS.dark_lens_ellipticity_sigma
        mean = np.array([theta_E, 2.0, *self.mean_ellipticity, *np.zeros(8)])
        sigma = [
            theta_E,
            MASS.slope_sigma,
            *[ellipticity_sigma] * 2,
            *[self.centre_sigma] * 2,
            *[MASS.shear_sigma] * 2,
            *[MASS.multipole_sigma_fraction * theta_E] * 4,
        ]
        return MassModel(np.array([theta_E, 2.0, *geometry, *np.zeros(4)]), mean, np.array(sigma))


def _compute_deflection_and_hessian(mass: MassModel, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return α (2, count) and (ψ_xx, ψ_xy, ψ_yy) at `positions`."""
    (xx, xy), (_, yy) = mass.compute_lensing_jacobian(positions)
    return positions - mass.shoot_rays(positions), np.stack([1 - xx, -xy, 1 - yy])


def _extract_scoring_inputs(data: ImagingData) -> tuple[np.ndarray, ...]:
    """Return the valid pixels' (positions, brightness, weights). An asinh limits the weight of bright neighbours."""
    variance = data.variance[data.valid_mask]
    brightness = 6 * np.arcsinh(data.pixels[data.valid_mask] / 6 / np.sqrt(np.median(variance)))
    arrays = data.grid[:, data.valid_mask], brightness, np.median(variance) / variance
    return tuple(np.ascontiguousarray(array, np.float32) for array in arrays)


def compute_counter_image_score(inversion: Inversion) -> float:
    """Return the agreement of the outer and inner images in the data, under the mass of `inversion`."""
    mass, (positions, brightness, weight) = inversion.mass, _extract_scoring_inputs(inversion.operator.imaging_data)
    alpha, hessian = (array / np.float32(mass.theta_E) for array in _compute_deflection_and_hessian(mass, positions))
    trial = np.array([[mass.theta_E, 0, 0]], np.float32)
    scores = kernels.score_counter_images(positions, alpha, hessian, brightness, weight, trial, SEARCH.cell_size)
    return float(scores[0])


def _propose_mass_models(data: ImagingData, priors: SearchPriors) -> list[MassModel]:
    """Return the isothermal lenses of the grid with the highest counter-image scores, at distinct Einstein radii."""
    positions, brightness, weight = _extract_scoring_inputs(data)
    radii = priors.field_radius * np.geomspace(*SEARCH.theta_E_range, SEARCH.theta_E_count)
    if priors.constraints:
        min_theta_E, max_theta_E = get_theta_E_range(priors.constraints.config)
        if min_theta_E > radii[-1] or max_theta_E < radii[0]:
            return []
        radii = np.unique(np.clip(radii, min_theta_E, max_theta_E))
    shears = np.array([0, *0.05 * _UNIT_HEXAGON, *0.1 * _UNIT_HEXAGON * np.exp(1j * np.pi / 6)])
    trials = np.array([(radius, shear.real, shear.imag) for radius in radii for shear in shears], np.float32)
    # The mass may follow the light's ellipticity, or be nearly circular regardless of it.
    mean_ellipticity = complex(*priors.mean_ellipticity)
    ellipticities = [mean_ellipticity, *(mean_ellipticity + 0.09 * _UNIT_HEXAGON[::2])]
    ellipticities += [
        value for value in (0j, *0.11 * _UNIT_HEXAGON) if abs(value - np.array(ellipticities)).min() > 0.06
    ]
    centres = [0j] if priors.has_lens_light else [0j, *priors.centre_sigma * _UNIT_HEXAGON]
    geometries = [
        np.array([ellipticity.real, ellipticity.imag, centre.real, centre.imag, 0, 0])
        for ellipticity, centre in product(ellipticities, centres)
    ]

    def score_geometry(geometry: np.ndarray) -> np.ndarray:
        alpha, hessian = _compute_deflection_and_hessian(priors.build_mass_model(1.0, geometry), positions)
        return kernels.score_counter_images(positions, alpha, hessian, brightness, weight, trials, SEARCH.cell_size)

    scores = np.array([score_geometry(geometry) for geometry in geometries]).reshape(-1, len(radii), len(shears))
    radius_scores = scores.max((0, 2))
    radius_indices: list[int] = []
    while len(radius_indices) < SEARCH.max_proposal_count and radius_scores.max() > max(0.45 * scores.max(), 0):
        radius_indices.append(int(radius_scores.argmax()))
        radius_scores[max(radius_indices[-1] - 1, 0) : radius_indices[-1] + 2] = -np.inf
    # In an asymmetric double the inner image is faint and blended with the lens light, which biases the peak high.
    smaller_indices = [min(radius_indices[:3]) - offset for offset in (3, 6)] if radius_indices else []
    radius_indices += [index for index in smaller_indices if index >= 0 and radius_scores[index] > -np.inf]
    proposals = []
    for index in radius_indices:
        geometry_index, shear_index = np.unravel_index(scores[:, index].argmax(), scores[:, index].shape)
        geometry = geometries[geometry_index] + [0, 0, 0, 0, shears[shear_index].real, shears[shear_index].imag]
        proposals.append(priors.build_mass_model(radii[index], geometry))
    return proposals


def _constrain_proposals(proposals: list[MassModel], priors: SearchPriors, constraints: Constraints) -> list[MassModel]:
    """Apply `constraints` to `proposals`. With image positions, return the distinct masses that focus them."""
    if not constraints.image_positions.size:
        return [constraints.apply(proposal) for proposal in proposals]
    mean_radius = float(np.hypot(*constraints.image_positions).mean())
    initial = priors.build_mass_model(mean_radius, np.array([*priors.mean_ellipticity, 0, 0, 0, 0]))
    focused = constraints.fit_positions(constraints.apply(initial))
    if not SEARCH.theta_E_range[0] < focused.theta_E / priors.field_radius < SEARCH.theta_E_range[1]:
        return []
    # Two images leave the ellipticity and the shear unconstrained, so consistent proposals of the grid are retained.
    consistent = [mass for mass in map(constraints.apply, proposals) if mass.position_offset_ratio < 1]
    return [focused, *(mass for mass in consistent if _is_distinct_mass(mass, focused))]


def find_initial_models(data: ImagingData, priors: SearchPriors) -> list[Inversion]:
    """Return up to four distinct inversions on binned pixels, in descending order of evidence."""
    binned_data = bin_for_search(data, priors.field_radius)
    if priors.mask_radius:
        binned_data = binned_data.mask_pixels(binned_data.radius >= priors.mask_radius)
    proposals, constraints = _propose_mass_models(binned_data, priors), priors.constraints
    if priors.theta_E is not None:
        proposals.append(priors.build_mass_model(priors.theta_E, np.array([*priors.mean_ellipticity, 0, 0, 0, 0])))
    if constraints:
        proposals = _constrain_proposals(proposals, priors, constraints)
    if not proposals:
        return []
    operator = build_tempered_operator(binned_data, 0.88 * priors.field_radius, arc_error_fraction=0.1)
    sigma_factors = np.array(SEARCH.prior_sigma_factors)

    def optimise_proposal(proposal: MassModel, theta_E_sigma_factor: float, max_step_count: int) -> Inversion:
        mass = priors.build_mass_model(proposal.theta_E, proposal.parameters[E1 : GAMMA2 + 1])
        mass = replace(mass, sigma=mass.sigma * [theta_E_sigma_factor, *sigma_factors[1:]])
        if constraints:
            mass = constraints.apply_for_search(mass, proposal)
        inversion = build_initial_inversion(operator, mass, priors.field_radius / 8)
        return optimise_mass(inversion, max_step_count, tolerance=1.0)

    # θ_E is fixed at first. With a wrong ellipticity, it would otherwise shrink until the ring is singly imaged.
    fixed_radius_fits = [optimise_proposal(proposal, 1e-3, 3) for proposal in proposals]
    top_scoring = sorted(fixed_radius_fits, key=lambda fit: -compute_counter_image_score(fit))[:2]
    selected = top_scoring + [fit for fit in _select_distinct(fixed_radius_fits, 3) if fit not in top_scoring]
    fits = [
        optimise_proposal(fit.mass, sigma_factors[THETA_E], 6).update_prior_variances().update_prior_variances()
        for fit in selected
    ]
    # A singly imaged source can reproduce any data, so a high evidence also needs a counter-image score.
    scores = np.array([compute_counter_image_score(fit) for fit in fits])
    multiply_imaged = [fit for fit, score in zip(fits, scores, strict=True) if score >= 0.25 * scores.max() - 15]
    log.debug(
        "Proposed θ_E: %s. Optimised (θ_E, counter-image score, ln evidence): %s",
        [round(proposal.theta_E, 2) for proposal in proposals],
        [
            (round(fit.mass.theta_E, 2), round(score), round(fit.log_evidence))
            for fit, score in zip(fits, scores, strict=True)
        ],
    )

    def restore_priors(mass: MassModel) -> MassModel:
        if constraints:
            return constraints.apply(
                priors.build_mass_model(mass.mean[THETA_E], mass.parameters[E1 : GAMMA2 + 1]), mass
            )
        return replace(mass, sigma=mass.sigma / sigma_factors)

    return [replace(fit, mass=restore_priors(fit.mass)) for fit in _select_distinct(multiply_imaged, 4)]


def build_tempered_operator(binned_data: ImagingData, radius: float, arc_error_fraction: float) -> ImagingOperator:
    """Create an operator whose noise includes `arc_error_fraction` of the arcs' brightness.

    A low-resolution source cannot fit bright arcs to their true noise, and that excess χ² would favour no lens at all.
    """
    arc_image = np.maximum(ndimage.gaussian_filter(binned_data.pixels * binned_data.valid_mask, 1.0), 0)
    variance = binned_data.variance + (arc_error_fraction * arc_image) ** 2
    return ImagingOperator(replace(binned_data, variance=variance), radius, is_supersampled=False)


def build_initial_inversion(operator: ImagingOperator, mass: MassModel, spacing: float) -> Inversion:
    """Invert with a new three-level source, whose prior depends on no earlier mass. `spacing` is in arcsec."""
    source_plane_positions = mass.shoot_rays(operator.ray_positions)
    source = build_initial_source(operator, source_plane_positions, spacing, level_count=3)
    return Inversion.from_model(operator, mass, source, source_plane_positions).update_prior_variances()


def bin_for_search(data: ImagingData, field_radius: float) -> ImagingData:
    """Bin `data` to the search's resolution, rescale the variance to the measured scatter, and add a 1% light error."""
    binned_data = data.bin_pixels(max(1, round(field_radius / SEARCH.binned_radius_pixels / data.pixel_scale)))
    normalised = np.where(binned_data.valid_mask, binned_data.pixels / np.sqrt(binned_data.variance), np.nan)
    noise_rms = max(1.48 * np.nanmedian(abs(normalised[2:] - normalised[:-2])) / np.sqrt(2), 0.5)
    return replace(binned_data, variance=binned_data.variance * noise_rms**2 + (0.01 * binned_data.lens_light) ** 2)


def _is_distinct_mass(first: MassModel, second: MassModel) -> bool:
    geometry_differences = abs(first.parameters - second.parameters)[E1 : GAMMA2 + 1]
    return abs(first.theta_E / second.theta_E - 1) > 0.03 or bool(geometry_differences.max() > 0.06)


def _select_distinct(inversions: list[Inversion], max_count: int) -> list[Inversion]:
    """Return the inversions with the highest evidence, without near-duplicate masses."""
    selected: list[Inversion] = []
    for candidate in sorted(inversions, key=lambda inversion: -inversion.log_evidence):
        if all(_is_distinct_mass(candidate.mass, inversion.mass) for inversion in selected):
            selected.append(candidate)
    return selected[:max_count]
