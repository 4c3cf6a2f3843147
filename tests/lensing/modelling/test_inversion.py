"""Test the fit's optimised linear algebra against dense algebra, and its formulas against independent ones."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import signal, stats

from halfmode.lensing import from_lenstronomy
from halfmode.lensing.modelling.cholesky import CpuCholesky, TorchCholesky
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.initial_search import SearchPriors
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.light import LensLight, subtract_lens_light
from halfmode.lensing.modelling.mass import compute_halo_deflections
from halfmode.lensing.modelling.noise import NoiseModel, estimate_residual_noise
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.source import build_initial_source

MASS = SearchPriors(1.5, True, np.zeros(2), 0.03, None).build_mass_model(
    0.7, np.array([0.1, -0.05, 0.02, 0, 0.03, 0.01])
)


@pytest.fixture(scope="module")
def inversion():
    rng, offsets = np.random.default_rng(0), np.arange(-4, 5)
    psf = np.exp(-((offsets[:, None] - 0.3) ** 2 + 0.7 * offsets**2) / 3)  # asymmetric, to detect a flip
    valid_mask = np.ones((45, 45), bool)
    valid_mask[30:34, 10:15] = False
    imaging_data = ImagingData.from_image(
        np.zeros((45, 45)), rng.uniform(1, 2, (45, 45)), valid_mask, psf / psf.sum(), 0.06, (22.2, 21.9)
    )
    source_positions = MASS.shoot_rays(imaging_data.grid.reshape(2, -1))
    arcs = 40 * np.exp(-((source_positions[0] - 0.05) ** 2 + source_positions[1] ** 2) / 0.02).reshape(45, 45)
    imaging_data.pixels[:] = signal.fftconvolve(arcs, imaging_data.psf, "same") + rng.normal(
        0, np.sqrt(imaging_data.variance)
    )
    imaging_data = subtract_lens_light(
        imaging_data, LensLight(np.zeros(2), np.zeros((2, 2)), np.array([0.1, 0.3]), np.ones((2, 2)), 0.0)
    )
    operator = ImagingOperator(imaging_data, 1.1, True)
    source_positions = MASS.shoot_rays(operator.ray_positions)
    return Inversion.from_model(
        operator, MASS, build_initial_source(operator, source_positions, 0.3, 3), source_positions
    )


def build_dense_columns(inversion):
    """Build the transposed mapping matrix densely: one row for each source spline and lens-light component."""
    operator, source = inversion.operator, inversion.source
    spline_brightness = [
        source.evaluate(coefficients, inversion.warped_positions, operator)[0] for coefficients in np.eye(len(source))
    ]
    return np.concatenate(
        [
            operator.apply_psf(np.arange(operator.ray_positions.shape[1]), np.array(spline_brightness)),
            operator.lens_light_basis,
        ]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_evidence_and_residual_match_dense_gaussian_process(inversion, dtype):
    imaging_data = inversion.operator.imaging_data
    rescaled_data = replace(imaging_data, variance=imaging_data.variance / (1 if dtype is np.float32 else 1e3))
    inversion = Inversion.from_model(
        ImagingOperator(rescaled_data, 1.1, True),
        MASS,
        inversion.source,
        MASS.shoot_rays(inversion.operator.ray_positions),
    )
    assert inversion.operator.dtype is dtype
    columns, data = build_dense_columns(inversion).astype(float), inversion.operator.whitened_data
    variances = np.concatenate([inversion.source.variances, inversion.lens_light_variances])
    covariance = np.eye(len(data)) + (columns.T * variances) @ columns
    expected = stats.multivariate_normal(cov=covariance).logpdf(data) + len(data) / 2 * np.log(2 * np.pi)
    assert inversion.log_evidence + MASS.prior_chi2 / 2 == pytest.approx(expected, abs=0.02)
    np.testing.assert_allclose(inversion.residual, np.linalg.solve(covariance, data), atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("factorise", [CpuCholesky, lambda matrix: TorchCholesky(matrix, "cpu")])
def test_cholesky_factor_matches_numpy(factorise, dtype):
    rng = np.random.default_rng(5)
    matrix, right_hand_sides = np.cov(rng.normal(size=(30, 80))), rng.normal(size=(30, 3))
    factor, lower = factorise(np.tril(matrix).astype(dtype)), np.linalg.cholesky(matrix)
    np.testing.assert_allclose(factor.diagonal, lower.diagonal(), atol=1e-4)
    np.testing.assert_allclose(factor.solve(right_hand_sides), np.linalg.solve(lower, right_hand_sides), atol=1e-4)
    np.testing.assert_allclose(
        factor.solve(right_hand_sides, transposed=True), np.linalg.solve(lower.T, right_hand_sides), atol=1e-4
    )
    np.testing.assert_allclose(factor.compute_inverse_diagonal(), np.linalg.inv(matrix).diagonal(), atol=1e-4)
    with pytest.raises(np.linalg.LinAlgError):
        factorise(np.tril(matrix - np.eye(30)).astype(dtype))


def test_inversion_handles_numerically_degenerate_splines(inversion):
    unregularised = replace(inversion, source=replace(inversion.source, variances=np.full(len(inversion.source), 1e12)))
    assert unregularised.residual @ unregularised.residual < 1.02 * inversion.residual @ inversion.residual


def test_apply_psf_matches_convolution(inversion):
    operator = inversion.operator
    brightness = np.zeros(operator.ray_positions.shape[1])
    brightness[operator.centre_rays] = np.random.default_rng(1).random(operator.centre_rays.stop)
    expected = operator.to_whitened_vector(
        signal.fftconvolve(operator.render_unconvolved(brightness), operator.imaging_data.psf, "same")
    )
    np.testing.assert_allclose(operator.apply_psf(np.arange(len(brightness)), brightness[None])[0], expected, atol=1e-5)


def test_subpixel_ray_image_is_centred_on_ray(inversion):
    operator = inversion.operator
    centre_ray = np.hypot(*(operator.ray_positions[:, operator.centre_rays] - [[0.3], [-0.3]])).argmin()
    rays = centre_ray + operator.centre_rays.stop * np.arange(5)
    images = [operator.to_image(operator.apply_psf(rays[index : index + 1], np.ones((1, 1)))[0]) for index in range(5)]
    centroids = np.array([(operator.imaging_data.grid * image).sum((1, 2)) / image.sum() for image in images])
    np.testing.assert_allclose(
        centroids - centroids[0], (operator.ray_positions[:, rays] - operator.ray_positions[:, rays[:1]]).T, atol=5e-4
    )


def test_jacobian_predicts_small_mass_perturbation(inversion):
    linearised, step = LinearisedModel(inversion), 2e-3 * np.random.default_rng(2).normal(size=12)
    perturbed = linearised.solve_for_mass(MASS.apply_step(step))
    change = perturbed.mapping_matrix.matvec(inversion.source_coefficients) - inversion.lensed_source_image
    assert np.linalg.norm(step @ linearised.jacobian - change) < 0.1 * np.linalg.norm(change)


def test_halo_deflection_matches_lenstronomy_spp():
    from lenstronomy.LensModel.lens_model import LensModel

    rays, (deflection_amplitude, slope, aperture) = np.random.default_rng(3).normal(size=(2, 50)), (0.04, 2.3, 0.25)
    theta_E = (deflection_amplitude * aperture ** (slope - 2)) ** (1 / (slope - 1))
    kwargs = [{"theta_E": theta_E, "gamma": slope, "center_x": 0.5, "center_y": -0.2}]
    actual = compute_halo_deflections(np.array([[0.5, -0.2, deflection_amplitude, slope]]), aperture, rays)[0]
    np.testing.assert_allclose(actual, LensModel(["SPP"]).alpha(*rays, kwargs), atol=1e-5)
    assert np.hypot(*from_lenstronomy(["SPP"], kwargs).deflection(0.5 + aperture, -0.2)) == pytest.approx(
        deflection_amplitude, 1e-4
    )


@pytest.mark.parametrize("side_tap", [0.0, 0.13, 0.17])
def test_noise_estimate_matches_large_scale_variance(side_tap):
    taps = np.array([side_tap, 1, side_tap]) / np.sqrt(1 + 2 * side_tap**2)
    pixels = signal.convolve2d(np.random.default_rng(4).normal(size=(202, 202)), np.outer(taps, taps), "valid")
    rows = np.indices(pixels.shape)[0]
    imaging_data = ImagingData.from_image(pixels, np.ones_like(pixels), rows >= 0, np.ones((1, 1)), 0.05, (100, 100))
    residual = pixels + 0.5 * np.sin(rows / 15)  # noise plus unmodelled smooth light
    noise = estimate_residual_noise(imaging_data, residual, imaging_data.valid_mask, 0.3)
    assert noise.compute_variance(imaging_data, 0 * pixels).mean() == pytest.approx(taps.sum() ** 4, rel=0.2)
    whitened = noise.apply_filter(pixels)[3:, 3:]
    assert abs(np.corrcoef(whitened[1:].ravel(), whitened[:-1].ravel())[0, 1]) < 0.04


def test_noise_filter_is_identical_for_image_psf_and_mask():
    noise, point_source = NoiseModel((1.3, -0.4, 0.1)), np.zeros((9, 9))
    point_source[4, 4] = 1
    np.testing.assert_allclose(
        noise.apply_filter(point_source)[2:-2, 2:-2], noise.filter_psf(np.ones((1, 1))), atol=1e-12
    )
    np.testing.assert_array_equal(
        noise.erode_mask(point_source == 0)[2:, 2:], noise.apply_filter(point_source)[2:, 2:] == 0
    )
