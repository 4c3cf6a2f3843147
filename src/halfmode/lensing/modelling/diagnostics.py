"""Goodness-of-fit diagnostics, and the classification of a fit as good or as one kind of failure."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from halfmode.lensing.modelling.constrained_mass import CONSTRAINTS, ConstrainedMassModel
from halfmode.lensing.modelling.mass import E1, E2, GAMMA, THETA_E
from halfmode.lensing.modelling.settings import DIAGNOSTICS, MASS

if TYPE_CHECKING:
    from halfmode.lensing.modelling.inversion import Inversion
    from halfmode.lensing.modelling.marginalisation import MarginalisedModel


class FitStatus(StrEnum):
    """The outcome of a fit. Files store it as the prefix of `LensFit.reason`, which is empty for `GOOD`."""

    GOOD = "good"
    UNREADABLE = "unreadable"
    NO_DATA = "no data"
    FAILED = "failed"
    NO_ARCS = "no arcs"
    NO_COUNTER_IMAGE = "no counter-image"
    NOT_LENSED = "not lensed"
    POINT_SOURCES = "point sources"
    WRONG_PSF = "wrong PSF"
    AMBIGUOUS = "ambiguous"
    POOR_FIT = "poor fit"
    UNLIKELY_LENS = "unlikely lens"
    UNCONSTRAINED = "unconstrained"

    @classmethod
    def from_reason(cls, reason: str) -> FitStatus:
        """Parse a stored `reason`. A non-empty one with no recognised failure prefix is `FAILED`."""
        if not reason:
            return cls.GOOD
        prefix = reason.partition(":")[0]
        return cls(prefix) if prefix in cls and prefix != cls.GOOD else cls.FAILED

    def format_reason(self, details: str) -> str:
        """Return the stored `reason` for a failure with this status."""
        return f"{self}: {details}"


# The settings that may turn each failure into a good fit.
SUGGESTED_SETTINGS = {
    FitStatus.UNREADABLE: "correct the file, the table column or the fit config key that the reason names",
    FitStatus.NO_DATA: "check the columns noise, mask and mask_use",
    FitStatus.FAILED: "set mask.radius or a prior on lens.theta_E in a fit config",
    FitStatus.NO_ARCS: "check the centre (column and row), or set positions.images or lens.theta_E in a fit config",
    FitStatus.NO_COUNTER_IMAGE: "set positions.images, a prior on lens.theta_E or a larger mask.radius in a fit config",
    FitStatus.NOT_LENSED: "set positions.images and mask.radius, or source.assume_lensed, in a fit config",
    FitStatus.POINT_SOURCES: "mask a quasar's images, or set source.allow_unresolved for a compact galaxy",
    FitStatus.WRONG_PSF: "set the column psf to a PSF of this image",
    FitStatus.AMBIGUOUS: "set positions.images or a prior on lens.theta_E in a fit config",
    FitStatus.POOR_FIT: "set positions.images, add satellites or reduce mask.radius in a fit config",
    FitStatus.UNLIKELY_LENS: "add satellites, or widen the priors of lens.e1, e2, gamma1 and gamma2 in a fit config",
    FitStatus.UNCONSTRAINED: "fix lens.gamma, or set priors on lens.gamma1 and lens.gamma2 in a fit config",
}
# A massive subhalo can cause these statuses, and adding it to the model can make the fit good.
RECOVERABLE_STATUSES = FitStatus.POOR_FIT, FitStatus.UNLIKELY_LENS
NO_ARCS_REASON = FitStatus.NO_ARCS.format_reason("no lensed light is detected above the noise and the lens light")


@dataclass(frozen=True)
class FitDiagnostics:
    """The statistics from which a fit is classified.

    Attributes:
        arc_snr: The S/N of all the lensed light.
        counter_image_snr: The S/N of the fainter of the inner and the outer images.
        chi2: The mean χ² per pixel on the arcs.
        unexplained_fraction: The norm of the residual in excess of the noise, over that of the lensed light.
        negative_fraction: The norm of the negative lensed light, over that of all of it.
        prior_chi2: The χ² of the smooth mass's prior.
        slope: The main lens's 3-D density slope.
        theta_E_error: The fractional error of the Einstein radius.
        alternative_theta_E: The Einstein radius in arcsec of a distinct solution with comparable evidence, or None.
        log_evidence_ratio: ln Z(lensed) - ln Z(unlensed), or None if it was not computed.
        psf_correction: The parameters of `correct_psf` that the fit applied to the input PSF.
        psf_width_factor: The noise-equivalent width of the corrected PSF, over that of the input PSF.
        ellipticity: The modulus of the main lens's (e1, e2).
        is_slope_configured: Whether the fit config sets the slope's value or its prior.
        position_offset_ratio: The largest source-plane offset of the configured image positions, over its tolerance.
        is_lensing_assumed: Whether the fit config waives the test of `log_evidence_ratio`.
    """

    arc_snr: float
    counter_image_snr: float
    chi2: float
    unexplained_fraction: float
    negative_fraction: float
    prior_chi2: float
    slope: float
    theta_E_error: float
    alternative_theta_E: float | None = None
    log_evidence_ratio: float | None = None
    psf_correction: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    psf_width_factor: float = 1.0
    ellipticity: float = 0.0
    is_slope_configured: bool = False
    position_offset_ratio: float = 0.0
    is_lensing_assumed: bool = False

    def to_dict(self) -> dict[str, float | None]:
        """Return the diagnostics under the stored keys of `LensFit.quality`."""
        return {
            "arcs": self.arc_snr,
            "counter_image": self.counter_image_snr,
            "chi2": self.chi2,
            "unexplained": self.unexplained_fraction,
            "negative": self.negative_fraction,
            "tension": self.prior_chi2,
            "slope": self.slope,
            "theta_E_error": self.theta_E_error,
            "rival": self.alternative_theta_E,
            "log_evidence_ratio": self.log_evidence_ratio,
            "psf_width_factor": self.psf_width_factor,
            "psf_e1": self.psf_correction[1] / 2,
            "psf_e2": self.psf_correction[2] / 2,
            "psf_wing_fraction": self.psf_correction[3],
        }

    @property
    def is_multiply_imaged(self) -> bool:
        """Whether there is a significant counter-image of a mostly positive source, and evidence of lensing."""
        is_lensed = self.is_lensing_assumed or self.log_evidence_ratio is None or self.log_evidence_ratio > 0
        return is_lensed and self.counter_image_snr > DIAGNOSTICS.min_counter_image_snr and self.negative_fraction < 0.5


def classify_fit(diagnostics: FitDiagnostics) -> str:
    """Return the stored `reason` of the first check that fails, or "" for a good fit."""
    limits = DIAGNOSTICS
    if diagnostics.arc_snr < limits.min_arc_snr or diagnostics.negative_fraction > limits.max_negative_fraction:
        return NO_ARCS_REASON
    if diagnostics.counter_image_snr < limits.min_counter_image_snr:
        return FitStatus.NO_COUNTER_IMAGE.format_reason(
            f"its signal-to-noise ratio is {diagnostics.counter_image_snr:.1f}, below {limits.min_counter_image_snr:g}"
        )
    ratio = diagnostics.log_evidence_ratio
    if ratio is not None and ratio < limits.min_log_evidence_ratio and not diagnostics.is_lensing_assumed:
        return FitStatus.NOT_LENSED.format_reason(
            f"ln evidence against an unlensed model is {ratio:+.1f}, below {limits.min_log_evidence_ratio:g}"
        )
    if not 1 / limits.max_psf_width_factor < diagnostics.psf_width_factor < limits.max_psf_width_factor:
        return FitStatus.WRONG_PSF.format_reason(
            f"the arcs need a PSF of {diagnostics.psf_width_factor:.2f} times the width. Check the PSF's pixel scale"
        )
    # This precedes `RECOVERABLE_STATUSES`, since a subhalo cannot resolve an ambiguity.
    if diagnostics.alternative_theta_E is not None:
        return FitStatus.AMBIGUOUS.format_reason(
            f"an Einstein radius of {diagnostics.alternative_theta_E:.2f}″ has comparable evidence"
        )
    if diagnostics.position_offset_ratio > CONSTRAINTS.max_position_offset_ratio:
        return FitStatus.POOR_FIT.format_reason(
            f"the images miss one source point by {diagnostics.position_offset_ratio:.1f} × positions.tolerance"
        )
    if diagnostics.chi2 > limits.max_chi2 and diagnostics.unexplained_fraction > limits.max_unexplained_fraction:
        return FitStatus.POOR_FIT.format_reason(f"χ² per pixel on the arcs is {diagnostics.chi2:.1f}")
    if diagnostics.prior_chi2 > limits.max_prior_chi2:
        return FitStatus.UNLIKELY_LENS.format_reason(
            f"the prior χ² of the mass parameters is {diagnostics.prior_chi2:.1f}, above {limits.max_prior_chi2:g}"
        )
    if diagnostics.ellipticity > 0.999 * MASS.max_ellipticity:
        return FitStatus.UNLIKELY_LENS.format_reason(f"the ellipticity is at its bound of {MASS.max_ellipticity:g}")
    if abs(diagnostics.slope - 2) > limits.max_slope_deviation and not diagnostics.is_slope_configured:
        return FitStatus.UNLIKELY_LENS.format_reason(
            f"the slope gamma is {diagnostics.slope:.2f}, more than {limits.max_slope_deviation:g} from 2"
        )
    if diagnostics.theta_E_error > limits.max_theta_E_error:
        return FitStatus.UNCONSTRAINED.format_reason(
            f"the Einstein radius is uncertain by {diagnostics.theta_E_error:.0%}"
        )
    return ""


def find_negative_parity_rays(inversion: Inversion) -> np.ndarray:
    """Return the mask (ray_count,) of the operator's rays whose pixel centre has negative magnification."""
    operator = inversion.operator
    is_negative = inversion.mass.compute_inverse_magnification(operator.ray_positions[:, operator.centre_rays]) < 0
    return np.tile(is_negative, operator.ray_positions.shape[1] // len(is_negative))


def compute_image_snrs(inversion: Inversion) -> np.ndarray:
    """Return the S/N of the inner (negative-parity) and of the outer images, with the lens light marginalised."""
    operator, brightness = inversion.operator, inversion.brightness_and_gradient[0]
    is_inner = find_negative_parity_rays(inversion)
    images = operator.apply_psf(np.arange(len(brightness)), np.stack([brightness * is_inner, brightness * ~is_inner]))
    basis_products = operator.lens_light_basis @ images.T
    basis_precision = operator.lens_light_curvature + np.diag(1 / inversion.lens_light_variances)
    basis_coefficients = np.linalg.solve(basis_precision, basis_products)
    return np.sqrt(np.maximum((images**2).sum(1) - (basis_products * basis_coefficients).sum(0), 0))


def compute_diagnostics(marginalised_model: MarginalisedModel) -> FitDiagnostics:
    """Compute the diagnostics of a fit. Pixels are weighted in `chi2` by the arcs' (S/N)², capped at 9."""
    inversion = marginalised_model.inversion
    operator, mass, image_snrs = inversion.operator, inversion.mass, compute_image_snrs(inversion)
    arcs = inversion.lensed_source_image
    weights = np.minimum(arcs**2, 9.0)
    chi2 = float(weights @ inversion.residual**2 / max(weights.sum(), 1e-30))
    smoothed = ndimage.gaussian_filter(operator.to_image(arcs), 1.0)[operator.pixel_indices] * operator.inverse_noise
    return FitDiagnostics(
        arc_snr=float(np.hypot(*image_snrs)),
        counter_image_snr=float(image_snrs.min()),
        chi2=chi2,
        unexplained_fraction=float(np.sqrt(max(chi2 - 1, 0) * weights.sum() / 9 / max(arcs @ arcs, 1e-30))),
        negative_fraction=float(np.linalg.norm(np.minimum(smoothed, 0)) / (np.linalg.norm(smoothed) + 1e-30)),
        prior_chi2=mass.remove_halos().prior_chi2,
        ellipticity=float(np.hypot(*mass.parameters[[E1, E2]])),
        slope=float(mass.parameters[GAMMA]),
        theta_E_error=float(np.sqrt(marginalised_model.smooth_covariance[THETA_E, THETA_E])) / mass.theta_E,
        is_slope_configured=marginalised_model.is_slope_configured,
        position_offset_ratio=mass.position_offset_ratio if isinstance(mass, ConstrainedMassModel) else 0.0,
    )
