"""The tuned constants of the lens fit and the subhalo scan, grouped by stage.

Each stage reads the default instance of its group, and `serialise_settings` gives all of them for an output file's
metadata. "Field radius" is the radius in arcsec of the region that is modelled, and S/N is the signal-to-noise ratio.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from halfmode.lensing.data.field import FIELD_RADIUS_IN_EINSTEIN_RADII, LARGE_FIELD_RADIUS


@dataclass(frozen=True)
class FieldSettings:
    """The centres and field radii that are tried."""

    # Field radius / θ_E, when θ_E is known: it covers the outer image, with background around it.
    radius_in_einstein_radii: float = FIELD_RADIUS_IN_EINSTEIN_RADII
    # Arcsec: the first field radius when θ_E is unknown. It covers θ_E from 0.3″ to 2.3″.
    default_radius: float = 3.6
    # Arcsec: the second field radius, for lenses that are too small for the default.
    small_radius: float = 1.5
    # Arcsec: the third field radius, for lenses that are too large for the default.
    large_radius: float = LARGE_FIELD_RADIUS
    # θ_E / field radius: outside this range, the lens is fitted again in a field that suits it.
    suitable_theta_E_range: tuple[float, float] = (0.17, 0.6)
    # Pixels: the largest field radius, which bounds time and memory.
    max_radius_pixels: int = 250
    # Valid pixels near the centre: a field with fewer cannot constrain a model.
    min_pixel_count: int = 200
    # Counter-image score that a second or third field radius needs, so that it is not fitted to noise.
    min_retry_score: float = 10.0
    # Arcsec: σ of the offset between the lens galaxy and the user's centre, which may be approximate.
    galaxy_offset_sigma: float = 0.6
    # Arcsec: a light peak further than this from the user's centre may be an arc, so both centres are tried.
    max_galaxy_offset: float = 0.35


@dataclass(frozen=True)
class LensLightSettings:
    """The multi-Gaussian lens light and its linear corrections."""

    # Ratio of the σ of consecutive Gaussians: dense enough for a smooth radial profile.
    width_ratio: float = 1.6
    # Pixels in the non-linear fit: larger fields are binned to about this count, for speed.
    max_fitted_pixel_count: int = 4000
    # (azimuthal order, prior σ as a fraction of the light): galaxies are lopsided, twisted, boxy or discy.
    harmonics: tuple[tuple[int, float], ...] = ((1, 0.015), (2, 0.05), (3, 0.007), (4, 0.02), (6, 0.007))
    # |e| above which a Gaussian set is treated as a disc, whose isophotes are less elliptical.
    min_disc_ellipticity: float = 0.35
    # (azimuthal order, prior σ as a fraction of the disc's light): the additional corrections of a disc.
    disc_harmonics: tuple[tuple[int, float], ...] = ((2, 0.1), (4, 0.05), (6, 0.03))
    # Ratio of the radii of consecutive annuli, which let the harmonics vary with radius.
    annulus_ratio: float = 1.8
    # Multiple of the initial prior variance of a basis group: the cap keeps it from absorbing the arcs.
    max_basis_variance: float = 16.0


@dataclass(frozen=True)
class NoiseSettings:
    """The noise model that is estimated from the residual."""

    # Bins in log brightness for the excess variance, so that the few bright pixels carry weight.
    brightness_bin_count: int = 12
    # Fraction of the lens light: real galaxies depart from any smooth model by about this, in correlated patches.
    min_model_error_fraction: float = 0.005
    # Fraction of the lens light: a larger residual is a failed fit, and must show in χ².
    max_model_error_fraction: float = 0.025
    # Factor on the variance: a larger residual is a failed fit, and must show in χ².
    max_variance_inflation: float = 2.0
    # σ: residuals beyond this are outliers, and are excluded from the estimate.
    clip_sigma: float = 4.0
    # Fractional difference within which the observation's variance is retained, since a fit absorbs some noise.
    variance_tolerance: float = 0.15


@dataclass(frozen=True)
class OperatorSettings:
    """Ray sampling, PSF convolution and floating-point precision."""

    # Pixels by which the rays extend past the fitted region, since the PSF scatters their light into it.
    ray_margin_pixels: int = 3
    # Arcsec: larger pixels hide much source structure, and get 3×3 sub-pixel rays instead of 2×2.
    large_pixel_scale: float = 0.075
    # Fraction of the PSF's flux that its core must contain; otherwise the core's width is doubled.
    min_psf_core_fraction: float = 0.8
    # S/N on one tile below which a lens-light basis image is zeroed there, for speed.
    min_tile_basis_snr: float = 0.03
    # Total S/N of the data up to which float32 gives ln evidence to about 0.1.
    max_float32_snr: float = 3000.0
    # Multiples of machine epsilon, tried in turn on the precision's diagonal: spline levels can be degenerate.
    cholesky_jitters: tuple[float, ...] = (4.0, 128.0, 4096.0)
    # Matrix rows: below this, the copy to a GPU is expected to cost more than it saves.
    min_gpu_matrix_size: int = 500


@dataclass(frozen=True)
class MassSettings:
    """The priors and bounds of the mass model."""

    # σ of the 3-D density slope about 2: the scatter among lenses.
    slope_sigma: float = 0.15
    # σ of the slope when a faint counter-image cannot measure it: narrow enough to fix it.
    fixed_slope_sigma: float = 0.01
    # Mass ellipticity / light ellipticity, as the prior mean: mass is rounder than light.
    light_ellipticity_ratio: float = 0.8
    # σ of e1 and e2 about that mean, since the mass follows the light only loosely.
    ellipticity_sigma: float = 0.08
    # σ of e1 and e2 when there is no lens light to follow.
    dark_lens_ellipticity_sigma: float = 0.15
    # σ of the mass centre about the light's, as a fraction of the field radius: 0.03″ by default.
    centre_sigma_fraction: float = 0.008
    # σ of the mass centre about the user's, as a fraction of the field radius, when there is no lens light.
    dark_lens_centre_sigma_fraction: float = 0.04
    # σ of each external shear component, as is typical of galaxy lenses.
    shear_sigma: float = 0.05
    # σ of each multipole term, as a fraction of θ_E: lenses are elliptical to about 1%.
    multipole_sigma_fraction: float = 0.012
    # Degrees of freedom of the Student-t priors of the ellipticity, centre and shear: real lenses have heavy tails.
    prior_degrees_of_freedom: float = 4.0
    # Largest |e|, which bounds the length of the power law's deflection series.
    max_ellipticity: float = 0.55
    # Bounds of a subhalo's 3-D density slope, inside the range (1, 3) where a power law is defined.
    halo_slope_range: tuple[float, float] = (1.1, 2.95)


@dataclass(frozen=True)
class SourceSettings:
    """The multi-level spline source and its refinement."""

    # Pixels: splines with a smaller knot spacing vary within a pixel, and are sampled with sub-pixel rays.
    supersampling_spacing: float = 1.8
    # Smallest knot spacing / ray spacing: below 1, since lensing concentrates and interleaves the rays.
    min_spacing_in_rays: float = 0.35
    # Splines: the cap bounds the cost of the Cholesky factorisation.
    max_spline_count: int = 1800
    # Knots: the radius over which neighbours pool their variance estimates, since one coefficient is too noisy.
    pooling_radius: int = 2
    # Δχ² that a new spline could remove, above which its prior variance is set from the residual (2σ).
    min_spline_delta_chi2: float = 4.0
    # Expected (S/N)² that a new spline needs, since a fainter one adds only cost.
    min_spline_snr_squared: float = 1.5
    # Coarsest levels on which negative light is discouraged, since they are degenerate with the lens light.
    positive_level_count: int = 2
    # Weight of a negative coefficient in the variance update on those levels, so that it decays.
    negative_coefficient_weight: float = 0.3


@dataclass(frozen=True)
class OptimiserSettings:
    """The non-linear optimisation of the mass."""

    # Fraction of the largest source gradient: rays below it barely affect the image, and are left out of Jacobians.
    min_gradient_fraction: float = 0.01
    # Δ ln evidence below which a round of source refinement counts as converged.
    convergence_delta_log_evidence: float = 5.0


@dataclass(frozen=True)
class SearchSettings:
    """The grid search for initial mass models, and the masks of unlensed objects."""

    # Smallest and largest θ_E / field radius: smaller lenses are unresolved, and larger ones overflow the field.
    theta_E_range: tuple[float, float] = (0.09, 0.65)
    # Log-spaced values of θ_E in that range, about 4% apart.
    theta_E_count: int = 54
    # Source-plane cell side / θ_E: rays in one cell are compared as images of one point.
    cell_size: float = 0.08
    # Peaks of the counter-image score that are optimised, which bounds the time.
    max_proposal_count: int = 8
    # ln evidence below the best, beyond which an initial model is not worth fitting at full resolution.
    max_log_evidence_deficit: float = 150.0
    # Binned pixels per field radius, which makes the search's cost independent of the pixel scale.
    binned_radius_pixels: int = 36
    # Factors on the prior σ of `SMOOTH_PARAMETERS`, which restrict the search to nearly isothermal lenses.
    prior_sigma_factors: tuple[float, ...] = (0.03, 0.2, 1, 1, 0.5, 0.5, 1, 1, 0.2, 0.2, 0.2, 0.2)
    # S/N of a peak, and of its predicted counter-image, that is needed to call the counter-image missing.
    min_unlensed_snr: float = 6.0
    # Peaks that are segmented for masking, which bounds the time.
    max_segment_count: int = 40


@dataclass(frozen=True)
class SelectionSettings:
    """The choice among initial models, and whether the slope is fitted."""

    # Fractional difference in θ_E above which two models are distinct solutions.
    distinct_theta_E_fraction: float = 0.08
    # ln evidence per spline: the scatter between optimisation paths, within which a model is fitted again in full.
    log_evidence_scatter_per_spline: float = 0.25
    # Additional weight of the mass prior's χ² in the ranking, since that scatter would otherwise dominate it.
    prior_chi2_weight: float = 5.0
    # Counter-image S/N / total S/N: below this the slope would come from the source prior, so it is fixed.
    min_counter_image_fraction: float = 0.3
    # Counter-image score below which the slope is fixed, and no other solution is excluded.
    min_counter_image_score: float = 5.0


@dataclass(frozen=True)
class UnlensedSettings:
    """The unlensed components, the image-plane splines, and point sources."""

    # ln evidence charged for each component: about ln of the number of positions and sizes that it could have.
    component_penalty: float = 8.0
    # Components in one model, and candidates from one image, which bound the time.
    max_component_count: int = 30
    # σ of the candidates, in units of the PSF's: from a star to a galaxy.
    candidate_widths: tuple[float, ...] = (0.0, 1.5, 3.5, 8.0)
    # Prior σ of a component's offset and of the change in its covariance, as fractions of its observed size.
    shape_prior_fraction: float = 0.3
    # Fraction of a component's light that is added to the noise, since real objects are not sums of Gaussians.
    model_error_fraction: float = 0.05
    # Offset in the source plane / θ_E within which light counts as a counter-image, since the mass is approximate.
    counter_image_tolerance: float = 0.07
    # Δ ln evidence from components (10σ) above which the source prior has adapted to them, and is estimated anew.
    min_restart_delta_log_evidence: float = 50.0
    # Pixels: the smallest knot spacing in the image plane, where nothing is magnified.
    min_spline_spacing_pixels: float = 0.6
    # ln evidence charged for each effective degree of freedom of the splines, whose variances are optimised.
    degree_of_freedom_penalty: float = 0.5
    # ln evidence charged for having both sets of splines, which gains by overfitting where nothing is lensed.
    # `benchmarks/lens_validation.py non-lenses train` gives the largest such gain.
    joint_model_penalty: float = 20.0
    # ln evidence ratio above which the source alone explains the image, and no image-plane splines are added.
    decisive_log_evidence_ratio: float = 15.0
    # Initial prior variance of the image-plane splines / that in the null model, so that lensing is tried first.
    initial_variance_fraction: float = 0.3
    # S/N of a point source that splines cannot absorb. The knots of compact galaxies are fainter.
    min_point_source_snr: float = 100.0
    # Intrinsic variance along the major axis / the PSF's variance, which allows for an approximate PSF.
    max_point_source_variance: float = 0.35
    # Fraction of the small-scale (S/N)² that the point sources must hold.
    min_point_source_fraction: float = 0.6


@dataclass(frozen=True)
class UncertaintySettings:
    """Nuisance parameters, and the uncertainties and images that are reported."""

    # (m, p, σ of the deflection at θ_E / θ_E) of potentials r^p cos mφ and r^p sin mφ: lopsidedness, twists, discs.
    potentials: tuple[tuple[int, int, float], ...] = (
        (1, 2, 0.005),
        (1, 0, 0.005),
        (2, 0, 0.01),
        (2, 1, 0.01),
        (3, 0, 0.002),
        (4, 0, 0.003),
        (4, 2, 0.002),
        (6, 1, 0.0007),
    )
    # σ of PSF errors: its variance and two ellipticities (fractions of the variance), and its wings' flux fraction.
    psf_sigmas: tuple[float, float, float, float] = (0.25, 0.06, 0.06, 0.03)
    # Pixels²: errors of a sharper PSF are relative to this variance, since resampling blurs by about as much.
    min_psf_variance: float = 0.5
    # Δχ² of those four errors above which the PSF is corrected and the lens refitted: 1 in 2,000 by chance.
    min_psf_delta_chi2: float = 20.0
    # Δ ln evidence by which half or twice the width must win: optimisation paths differ by tens.
    min_psf_rescaling_delta_log_evidence: float = 50.0
    # Converged displacement / first Gauss-Newton step, since the source adapts after each step.
    step_extrapolation_factor: float = 2.0
    # Factor on errors: the source prior is estimated at the best mass, and simulations show them this much too small.
    uncertainty_inflation: float = 1.2
    # Pixels along each side of the source image, from which the unlensed flux is also summed.
    source_pixels_per_side: int = 128


@dataclass(frozen=True)
class DiagnosticSettings:
    """The thresholds that decide a fit's `FitStatus`."""

    # S/N of all the lensed light, below which there are no arcs.
    min_arc_snr: float = 12.0
    # Fraction of the lensed light's norm that is negative, above which it is a lens-light residual.
    max_negative_fraction: float = 0.6
    # S/N of the fainter of the inner and outer images, since a single image does not constrain a lens.
    min_counter_image_snr: float = 9.0
    # χ² per arc pixel above which a fit is poor, if `max_unexplained_fraction` is exceeded too.
    max_chi2: float = 2.0
    # Excess residual / lensed light, so that very bright arcs may have a high χ².
    max_unexplained_fraction: float = 0.05
    # χ² of the mass prior: one lens in a thousand exceeds it, if the priors of the 12 parameters are true.
    max_prior_chi2: float = 40.0
    # Largest |slope - 2|, over four times the scatter among lenses.
    max_slope_deviation: float = 0.65
    # Fractional error of θ_E above which the lens is unconstrained.
    max_theta_E_error: float = 0.07
    # ln Z(lensed) - ln Z(unlensed) that a lens needs: "strong" on the usual scale of Bayes factors.
    min_log_evidence_ratio: float = 5.0
    # Factor on the PSF's width, or its inverse, beyond which the input PSF is not that of this image.
    max_psf_width_factor: float = 1.7


@dataclass(frozen=True)
class ResponseSettings:
    """The linear response of the residual to a subhalo."""

    # Approximate number of trial positions, which bounds the time.
    max_position_count: int = 600
    # Best-measured eigenmodes of the Fisher matrix that are retained.
    max_mode_count: int = 160
    # Templates that are computed together, which bounds memory.
    template_batch_size: int = 64
    # Amplitude error / its 10th percentile: beyond this, a halo is degenerate with the smooth mass.
    max_relative_error: float = 4.5


@dataclass(frozen=True)
class ScanSettings:
    """Subhalo refits and the detection statistic."""

    # Detections per lens, after which the search is not repeated.
    max_detection_count: int = 3
    # Peaks of the significance map that are refitted in each round, which bounds the time.
    max_peak_count: int = 3
    # σ: a lower peak is refitted only if it is the highest.
    min_peak_significance: float = 3.3
    # Δ ln evidence of a short refit that justifies the cost of optimising it to convergence.
    min_refit_delta_log_evidence: float = 12.0
    # Trial positions in the search for massive halos, which needs less resolution.
    binned_position_count: int = 200
    # σ on binned pixels that a massive halo needs to be refitted.
    min_binned_significance: float = 4.5
    # Score: on halo-free simulations with training galaxies, P(score > s) ≤ exp(-(s - location) / scale).
    null_score_location: float = 2.0
    # Score: the scale of that exponential tail.
    null_score_scale: float = 0.8
    # Factor that widens the tail, since real lenses have structure that simulations lack.
    tail_inflation_factor: float = 1.1
    # ln evidence that the four parameters of an absent halo typically cost.
    occam_penalty: float = 4.0
    # False-alarm probability per lens below which a candidate is a detection.
    detection_probability: float = 0.01
    # Amplitude / its linear error at which half of the halos of `benchmarks/lens_scan.py planted` were recovered.
    half_completeness_snr: float = 12.7
    # Distance from a subhalo / θ_E within which unlensed light makes it a luminous satellite.
    max_luminous_offset: float = 0.1
    # Aperture radius / θ_E, used instead of 1 kpc when z_lens is unknown.
    aperture_in_einstein_radii: float = 0.2


@dataclass(frozen=True)
class ExpectedCountSettings:
    """The subhalo populations with which a detection is compared."""

    # (name, preset, config key, its value): no free-streaming cut-off, and half of the subhalos core-collapsed.
    populations: tuple[tuple[str, str, str, float], ...] = (
        ("cold", "mass-function", "wdm.inverse_kev", 0.0),
        ("self-interacting", "self-interacting", "subhalos.collapsed_fraction", 0.5),
    )
    # Subhalos per kpc² and ln m at `pivot_mass`: one normalisation, so that the populations are comparable.
    surface_density: float = 10**-1.6
    # M☉ at which the mass function is normalised.
    pivot_mass: float = 1e8
    # M☉: the sampled range, which covers every detectable subhalo.
    mass_range: tuple[float, float] = (1e6, 1e12)
    # Monte Carlo samples, to resolve the rare tail in mass and slope.
    sample_count: int = 30_000
    # kpc: the mass is measured at the second radius, and the slope between the first and the third.
    radii_kpc: tuple[float, float, float] = (0.7, 1.0, 1.4)


FIELD = FieldSettings()
LENS_LIGHT = LensLightSettings()
NOISE = NoiseSettings()
OPERATOR = OperatorSettings()
MASS = MassSettings()
SOURCE = SourceSettings()
OPTIMISER = OptimiserSettings()
SEARCH = SearchSettings()
SELECTION = SelectionSettings()
UNLENSED = UnlensedSettings()
UNCERTAINTY = UncertaintySettings()
DIAGNOSTICS = DiagnosticSettings()
RESPONSE = ResponseSettings()
SCAN = ScanSettings()
EXPECTED_COUNTS = ExpectedCountSettings()


def serialise_settings() -> dict[str, Any]:
    """Return `{group: {field: value}}` with JSON types, so that it compares equal to a stored copy."""
    groups: dict[str, Any] = {
        "field": FIELD,
        "lens_light": LENS_LIGHT,
        "noise": NOISE,
        "operator": OPERATOR,
        "mass": MASS,
        "source": SOURCE,
        "optimiser": OPTIMISER,
        "search": SEARCH,
        "selection": SELECTION,
        "unlensed": UNLENSED,
        "uncertainty": UNCERTAINTY,
        "diagnostics": DIAGNOSTICS,
        "response": RESPONSE,
        "scan": SCAN,
        "expected_counts": EXPECTED_COUNTS,
    }
    return json.loads(json.dumps({name: asdict(group) for name, group in groups.items()}))
