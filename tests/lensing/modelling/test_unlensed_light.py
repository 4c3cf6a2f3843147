"""Unlensed light, the evidence of lensing and the PSF correction, on synthetic lenses that lenstronomy draws."""

import numpy as np
import pytest
from scipy import signal, stats
from synthetic_lens import PIXEL_SCALE, PSF, build_gaussian_psf, create_observation, simulate_lens

from halfmode import lensing
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.diagnostics import FitStatus
from halfmode.lensing.modelling.mass import E1, E2, MassModel
from halfmode.lensing.modelling.psf_correction import correct_psf
from halfmode.lensing.modelling.single_lens import restore_fit_inversion
from halfmode.lensing.modelling.unlensed_light import UnlensedComponent, render_components


def add_point_sources(image, positions, flux):
    points = np.zeros_like(image)
    points[*np.transpose(positions)] = flux
    return image + signal.fftconvolve(points, PSF, "same")


def test_component_is_a_gaussian_convolved_with_the_psf():
    ones = np.ones((41, 41))
    data = ImagingData.from_image(ones, ones, ones > 0, PSF, 0.1, (20.0, 20.0))
    component = UnlensedComponent(0.23, -0.41, (0.04, 0.01, 0.02), flux=3.0)
    gaussian = stats.multivariate_normal([0.23, -0.41], [[0.04, 0.01], [0.01, 0.02]]).pdf(np.moveaxis(data.grid, 0, -1))
    expected = signal.fftconvolve(3.0 * gaussian, PSF / PSF.sum(), "same")
    np.testing.assert_allclose(
        render_components((component,), np.eye(1, 6), data), expected, atol=1e-3 * expected.max()
    )


def test_ellipticity_prior_is_a_bivariate_student_t():
    parameters = np.zeros(12)
    parameters[[E1, E2]] = 0.3, -0.1
    mass = MassModel(parameters, np.zeros(12), np.full(12, 0.08), degrees_of_freedom=4)
    log_density = stats.multivariate_t(shape=0.08**2 * np.eye(2), df=4).logpdf
    assert mass.prior_chi2 == pytest.approx(2 * (log_density([0, 0]) - log_density([0.3, -0.1])))
    gradient = (log_density([0.3 - 1e-6, -0.1]) - log_density([0.3 + 1e-6, -0.1])) / 2e-6
    assert 0.3 / mass.effective_sigma[E1] ** 2 == pytest.approx(gradient, rel=1e-4)


def test_psf_correction_scales_the_second_moments():
    def compute_variances(psf):
        return np.array([(psf * offsets**2).sum() for offsets in np.indices(psf.shape)[::-1] - len(psf) // 2])

    ratios = compute_variances(correct_psf(PSF, np.array([0.3, 0.1, 0, 0]))) / compute_variances(PSF)
    np.testing.assert_allclose(ratios, np.exp([0.4, 0.2]), rtol=0.03)


def test_star_on_the_arc_is_unlensed_light_and_no_subhalo():
    image, noise = simulate_lens()
    arcs = image - simulate_lens(source_amplitude=0)[0]
    row, column = np.unravel_index(arcs.argmax(), arcs.shape)
    fit = lensing.scan(create_observation(add_point_sources(image, [(row + 1, column)], 3.0), noise))[0]
    assert fit.good and not fit.detections and fit.log_evidence_ratio > 20
    assert fit.parameters["theta_E"].mean == pytest.approx(1.1, rel=0.01)
    assert np.nansum(fit.images["unlensed"]) == pytest.approx(3.0, rel=0.25)
    restored = restore_fit_inversion(fit)
    assert restored.basis.components and np.mean(restored.residual**2) < 1.2


def test_psf_that_is_too_narrow_is_corrected():
    fit = lensing.fit(create_observation(*simulate_lens(), build_gaussian_psf(0.75)))[0]
    assert fit.good and fit.quality["psf_width_factor"] == pytest.approx(np.sqrt(1 + 1 / 12) / 0.75, rel=0.15)
    assert fit.parameters["theta_E"].mean == pytest.approx(1.1, rel=0.01)


def test_galaxy_with_unlensed_clumps_is_not_a_good_lens():
    image, noise = simulate_lens(source_amplitude=0)
    clumps = np.zeros_like(image)
    clumps[[20, 27, 44, 38, 47], [37, 46, 22, 16, 40]] = 20, 8, 12, 25, 6
    fit = lensing.fit(create_observation(image + signal.fftconvolve(clumps, build_gaussian_psf(2.0), "same"), noise))[0]
    assert not fit.good and fit.log_evidence_ratio < 5


def test_lensed_quasar_has_point_source_status():
    image, noise = simulate_lens(source_amplitude=0.1)
    radius = round(1.1 / PIXEL_SCALE)
    positions = [(31 + radius, 35), (31 - radius, 31), (33, 33 - radius), (28, 33 + radius)]
    image = add_point_sources(image, positions, [200, 150, 90, 60])
    fit = lensing.scan(create_observation(image, np.hypot(noise, np.sqrt(image.clip(0) / 3000))))[0]
    assert fit.status is FitStatus.POINT_SOURCES and "4 unresolved" in fit.reason and not fit.detections
