"""A correction of the PSF's width, ellipticity and wings, estimated from the arcs."""

from collections.abc import Callable

import numpy as np
from scipy import fft, linalg, ndimage

from halfmode.lensing.modelling.data import compute_beam_area
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.optimiser import (
    LinearisedModel,
    optimise_mass,
    refine_source,
    refit_with_new_source,
    transfer_inversion,
)
from halfmode.lensing.modelling.settings import UNCERTAINTY
from halfmode.lensing.modelling.unlensed_selection import update_components
from halfmode.runtime.progress import log


def correct_psf(psf: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Return `psf` blurred or stretched, with some of its light moved into a wing that is four times as wide.

    `parameters` are the ln of the factor on its variance, two ellipticities of that variance, and the wing's fraction.
    """
    if not parameters.any():
        return psf
    log_variance, e1, e2, wing_fraction = parameters
    if log_variance > 0:  # a stretch cannot widen an undersampled PSF
        variance = max(compute_beam_area(psf) / (4 * np.pi), UNCERTAINTY.min_psf_variance)
        k_squared = 2 - 2 * np.cos(2 * np.pi * fft.fftfreq(len(psf) + 8))  # of the discrete Laplacian
        diffusion = np.exp(-variance * np.expm1(log_variance) * (k_squared[:, None] + k_squared) / 2)
        psf, log_variance = fft.ifft2(fft.fft2(np.pad(psf, 4)) * diffusion).real, 0.0
    stretch = linalg.expm(np.array([[log_variance - e1, e2], [e2, log_variance + e1]]) / 2)  # on (row, column)
    inverse, centre = np.linalg.inv(stretch), np.full(2, len(psf) // 2)
    stretched = ndimage.affine_transform(psf, inverse, centre - inverse @ centre, order=3, mode="grid-constant")
    wings = ndimage.gaussian_filter(stretched, 4 * np.sqrt(compute_beam_area(stretched) / (4 * np.pi)), mode="constant")
    corrected = stretched + wing_fraction * (wings - stretched)
    return corrected * psf.sum() / corrected.sum()


def fit_psf_correction(
    inversion: Inversion, build_operator: Callable[[np.ndarray], ImagingOperator]
) -> tuple[Inversion, np.ndarray]:
    """Return the refitted `inversion`, and the parameters of `correct_psf` from which `build_operator` made its PSF.

    Gauss-Newton steps are taken while they are significant and raise the evidence. The source absorbs most of a large
    error and the steps then stall, so if a second one is needed, half or twice the width is tried with a new source.
    """
    correction, step_count = np.zeros(len(UNCERTAINTY.psf_sigmas)), 0 if inversion.mass.is_slope_fixed else 1
    for iteration in range(5):
        model = MarginalisedModel(LinearisedModel(inversion))
        if iteration == 0 and model.psf_delta_chi2 >= UNCERTAINTY.min_psf_delta_chi2:
            # A cosmic ray on an arc asks for a sharper PSF too, and is the simpler explanation.
            inversion = update_components(inversion, is_source_converged=False)
            model = MarginalisedModel(LinearisedModel(inversion))
        if model.psf_delta_chi2 < UNCERTAINTY.min_psf_delta_chi2:
            break
        trial_correction = correction + np.clip(model.psf_posterior[0] * UNCERTAINTY.psf_sigmas, -0.5, 0.5)
        trial_correction[-1] = max(trial_correction[-1], -0.1)  # a PSF has no more light than this in such a wing
        trial = transfer_inversion(build_operator(trial_correction), inversion)
        trial = optimise_mass(trial.update_prior_variances().update_prior_variances(), step_count)
        if iteration == 1:
            rescaling = np.array([np.copysign(np.log(4), trial_correction[0]), 0, 0, 0])
            rescaled = refit_with_new_source(build_operator(rescaling), inversion, 2 * step_count)
            trial = refine_source(trial, max_round_count=2, max_step_count=2 * step_count)
            if rescaled.log_evidence > trial.log_evidence:  # the gain may be due to the new source, and not the PSF
                control = refit_with_new_source(trial.operator, inversion, 2 * step_count)
                trial = max(trial, control, key=lambda candidate: candidate.log_evidence)
            if rescaled.log_evidence > trial.log_evidence + UNCERTAINTY.min_psf_rescaling_delta_log_evidence:
                trial, trial_correction = rescaled, rescaling
        log.debug("PSF %s: Δ ln evidence %.0f", trial_correction.round(2), trial.log_evidence - inversion.log_evidence)
        if trial.log_evidence < inversion.log_evidence:
            break
        inversion, correction = trial, trial_correction
    return inversion, correction
