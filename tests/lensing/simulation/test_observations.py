from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from scipy.signal import fftconvolve

from halfmode import InputError
from halfmode.lensing import Dataset, Simulator, simulate

BASE_OVERRIDES = {"instrument.pixels": 48, "subhalos.count": 0, "line_of_sight": None}


def write_psf(path, sigma):
    y, x = np.mgrid[-7:8, -7:8]
    psf = np.exp(-((x / sigma) ** 2 + (y / (1.3 * sigma)) ** 2) / 2)
    fits.writeto(path, psf, overwrite=True)
    return psf / psf.sum()


def test_noise_map_and_correlation_match_simulated_noise():
    simulator = Simulator("slacs", overrides=BASE_OVERRIDES | {"instrument.cosmic_rays": 0})
    fixed_parameters = {"instrument.noise_correlation": 0.4, "instrument.masked_share": 0.1}
    observations = simulator.observations(range(16), fixed_parameters)
    noiseless = simulator.run(range(16), fixed_parameters, noise=False).images
    normalised_residuals = np.array(
        [
            (observation.pixels - image) / observation.noise
            for observation, image in zip(observations, noiseless, strict=True)
        ]
    )
    assert np.nanstd(normalised_residuals) == pytest.approx(1, abs=0.03)
    assert np.nanstd(normalised_residuals[noiseless > 1]) == pytest.approx(1, abs=0.15)
    assert np.nanmean(normalised_residuals[..., 1:] * normalised_residuals[..., :-1]) == pytest.approx(
        observations[0].correlation, abs=0.03
    )
    np.testing.assert_array_equal([observation.mask for observation in observations], np.isfinite(normalised_residuals))
    assert not np.isfinite(normalised_residuals).all()


@pytest.mark.parametrize("supersampling", [2, 3])
def test_observation_psf_matches_simulator_convolution(supersampling):
    light_overrides = {"lens_light": {"n_sersic": 0.5, "R_sersic": 0.08}, "source.magnitude": 40, "lens.center_x": 0}
    overrides = (
        BASE_OVERRIDES | light_overrides | {"lens.center_y": 0, "instrument.pixels": 65, "instrument.psf_fwhm": 0.06}
    )
    simulator = Simulator("slacs", overrides=overrides | {"accuracy.supersampling": supersampling})
    (observation,) = simulator.observations([0], noise=False)
    sigma = 0.08 / 0.04 / np.sqrt(2 * np.log(2))
    profile = np.exp(-0.5 * (np.arange(-32, 33) / sigma) ** 2)
    expected = fftconvolve(np.outer(profile, profile) / profile.sum() ** 2, observation.psf, "same") * 10 ** (
        0.4 * (25.94 - 17)
    )
    assert observation.psf.sum() == pytest.approx(1)
    np.testing.assert_allclose(observation.pixels, expected, atol=0.02 * expected.max())


def test_dataset_observations_match_simulator_and_reject_changed_psf_file(tmp_path):
    psf = write_psf(tmp_path / "psf.fits", 1.2)
    overrides = BASE_OVERRIDES | {"instrument.psf_file": tmp_path / "psf.fits"}
    dataset = simulate("slacs", 3, tmp_path / "d.h5", overrides=overrides, threads=1, device="cpu")
    stored, simulated = dataset.observations([2, 0]), Simulator("slacs", overrides=overrides).observations([2, 0])
    assert [observation.name for observation in stored] == ["d.h5[2]", "d.h5[0]"]
    for observation, expected in zip(stored, simulated, strict=True):
        np.testing.assert_array_equal(observation.noise, expected.noise)
        assert (observation.exposure, observation.correlation, observation.zero_point) == (
            expected.exposure,
            expected.correlation,
            25.94,
        )
        np.testing.assert_allclose(observation.psf, psf, atol=0.01 * psf.max())
    with pytest.raises(InputError, match="has no row 3"):
        dataset.observations([3])
    write_psf(tmp_path / "psf.fits", 2.0)
    with pytest.raises(InputError, match="is not the PSF that"):
        dataset.observations()


def test_format_1_dataset_returns_observations():
    dataset = Dataset.open(Path(__file__).parents[2] / "fixtures" / "v1" / "lenses.h5")
    observations = dataset.observations()
    np.testing.assert_array_equal([observation.pixels for observation in observations], dataset.read().images)
    assert all(
        observation.noise[observation.usable].min() > 0 and len(observation.psf) % 2 == 1
        for observation in observations
    )
