import numpy as np
import pytest
from astropy.cosmology import Planck15
from hypothesis import given
from hypothesis import strategies as st
from lenstronomy.Cosmo.lens_cosmo import LensCosmo
from scipy import integrate, ndimage, signal

from halfmode.imaging import psf
from halfmode.imaging.psf import resample_image
from halfmode.physics import cosmology, halos, mass_function
from halfmode.physics.field_halos import compute_field_mass_function


@pytest.mark.parametrize("z", [0.01, 0.5, 3.0, 12.0])
def test_distances_match_astropy(z):
    assert cosmology.compute_luminosity_distance(z) == pytest.approx(
        Planck15.luminosity_distance(z).to_value("kpc"), rel=1e-7
    )
    # lenstronomy's solar mass and G are older, by 3 parts in 10,000.
    assert cosmology.compute_critical_surface_density(z, z + 1) == pytest.approx(
        LensCosmo(z, z + 1, Planck15).sigma_crit_angle, rel=4e-4
    )


def test_cosmology_matches_astropy_planck15():
    z = np.linspace(0, cosmology.MAX_REDSHIFT, 50)
    expected = Planck15.critical_density(z).to_value("Msun/kpc3")
    np.testing.assert_allclose(cosmology.compute_critical_density(z), expected, rtol=1e-9)
    actual = (
        cosmology.LITTLE_H,
        cosmology.OMEGA_BARYONS,
        cosmology.CMB_KELVIN,
        cosmology.SIGMA_8,
        cosmology.SPECTRAL_INDEX,
    )
    reference = Planck15.h, Planck15.Ob0, Planck15.Tcmb0.value, Planck15.meta["sigma8"], Planck15.meta["n"]
    assert actual == pytest.approx(reference, rel=1e-12)


@given(st.floats(4, 11), st.floats(-1.2, -0.5))
def test_expected_count_equals_mass_function_integral(log_half_mode, slope):
    expected = integrate.quad(
        lambda x: mass_function.compute_count_per_log_mass(np.exp(x), 3, 10**log_half_mode, slope), *np.log([1e7, 1e10])
    )[0]
    assert mass_function.compute_expected_count(1e7, 1e10, 3, 10**log_half_mode, slope) == pytest.approx(
        expected, rel=1e-6
    )


def test_transfer_function_is_one_half_at_half_mode_mass():
    mass, h, omega = mass_function.compute_half_mode_mass(3.0), Planck15.h, Planck15.Om0
    k = np.pi / np.cbrt(3 * mass / (4 * np.pi * omega * Planck15.critical_density0.to_value("Msun/Mpc3")))
    a = 0.049 * 3**-1.11 * (omega / 0.25) ** 0.11 * (h / 0.7) ** 1.22 / h
    assert (1 + (a * k) ** 2.24) ** (-5 / 1.12) == pytest.approx(0.5, rel=1e-6)
    assert mass_function.compute_particle_kev([mass, 0]).tolist() == [pytest.approx(3), np.inf]
    np.testing.assert_allclose(
        mass_function.compute_dreams_half_mode_mass([3, 5, 10]), [3.5e8, 5.9e7, 5.4e6], rtol=0.02
    )
    assert mass_function.compute_dreams_label_kev(5.9e7) == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("z", [0.2, 0.5, 2.0])
def test_field_mass_function_and_concentration_match_colossus(z):
    from colossus.cosmology.cosmology import setCosmology
    from colossus.halo.concentration import concentration
    from colossus.lss.mass_function import massFunction

    h, mass = setCosmology("planck15", persistence="").h, np.geomspace(1e7, 1e10, 7)
    expected = massFunction(mass * h, z, mdef="fof", model="sheth99", q_out="dndlnM") * h**3 * 1e-9
    amplitude, slope = compute_field_mass_function(z)
    np.testing.assert_allclose(
        mass_function.compute_count_per_log_mass(mass, amplitude, slope=slope), expected, rtol=0.06
    )
    reference = concentration(mass * 0.7, "200c", z, model="dutton14", range_warning=False)
    np.testing.assert_allclose(
        halos.compute_concentration(mass, *halos.compute_concentration_coefficients(z)), reference, rtol=1e-6
    )


@given(st.floats(0.3, 6), st.integers(1, 4))
def test_gaussian_convolution_matches_scipy_with_binning(sigma, supersampling_factor):
    supersampled = np.random.default_rng(0).random((9 * supersampling_factor, 11 * supersampling_factor))
    expected = (
        ndimage.gaussian_filter(supersampled, sigma, mode="nearest")
        .reshape(9, supersampling_factor, 11, supersampling_factor)
        .sum((1, 3))
    )
    np.testing.assert_allclose(
        psf.convolve_with_gaussian(supersampled, sigma, supersampling_factor), expected, rtol=1e-5
    )


def test_kernel_convolution_matches_scipy():
    rng = np.random.default_rng(0)
    image, kernel = np.pad(rng.random((20, 24)), 6), rng.random((7, 9))
    convolved = psf.convolve_with_kernel(image, psf.build_supersampled_kernel(kernel, 1, 1, effective=True), 1)
    np.testing.assert_allclose(convolved, signal.fftconvolve(image, kernel / kernel.sum(), "same"), atol=1e-6)


@given(st.floats(0.4, 3), st.floats(28, 32))
def test_resampling_conserves_flux(step, centre):
    image = np.pad(np.random.default_rng(0).random((8, 8)), 26)
    assert np.nansum(resample_image(image, (centre, 30.0), step, 40)) == pytest.approx(image.sum())


@pytest.mark.parametrize(("z", "expected"), [(0, 0.4972), (0.5, 0.4917), (2, 0.5038), (5, 0.5842)])
def test_wdm_concentration_has_redshift_term_of_bose2016_and_cdm_has_none(z, expected):
    assert halos.compute_wdm_concentration_factor(1e8, 1e8, z) == pytest.approx(expected, abs=1e-4)
    assert halos.compute_wdm_concentration_factor(1e8, 0.0, z) == 1
