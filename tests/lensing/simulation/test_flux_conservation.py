"""Flux conservation for lens light and sources that are smaller than the ray spacing."""

import numpy as np
import pytest

from halfmode import InputError
from halfmode.lensing import LensConfig, Simulator, Stamp

BASE_OVERRIDES = {
    "instrument.pixels": 41,
    "instrument.pixel_scale": 0.11,
    "instrument.psf_fwhm": 0.13,
    "subhalos.count": 0,
}
LENS_LIGHT_OVERRIDES = {
    "source.magnitude": 40,
    "lens_light.magnitude": 20,
    "lens_light.R_sersic": 0.35,
    "lens_light.n_sersic": 4,
}
EXPECTED_FLUX = 10 ** (0.4 * (25.94 - 20))


def render_image(overrides, supersampling, sources=None):
    simulator = Simulator(
        LensConfig(), sources=sources, overrides=BASE_OVERRIDES | overrides | {"accuracy.supersampling": supersampling}
    )
    return simulator.run([0], noise=False).images[0]


@pytest.mark.parametrize("supersampling", [2, 3, 4, 5])
def test_sersic_peak_matches_galsim(supersampling):
    assert render_image(LENS_LIGHT_OVERRIDES, supersampling).max() == pytest.approx(17.92, rel=0.015)


@pytest.mark.parametrize("supersampling", [1, 2, 3])
@pytest.mark.parametrize(
    "overrides",
    [
        {"lens_light.R_sersic": 0.002},
        {"lens_light.R_sersic": 0.002, "lens_light.n_sersic": 8, "lens.center_x": 0.03, "lens.center_y": -0.05},
        {"lens_light.R_sersic": 0.08, "lens_light.n_sersic": 1, "lens_light.e1": 0.2, "lens_light.e2": -0.3},
        {"lens_light.R_sersic": 0.02, "lens_light.envelope_share": 0.5},
    ],
)
def test_unresolved_lens_light_conserves_flux(overrides, supersampling):
    assert render_image(LENS_LIGHT_OVERRIDES | overrides, supersampling).sum() == pytest.approx(
        EXPECTED_FLUX, rel=0.015
    )


def test_cusp_correction_outside_image_does_not_wrap_around():
    pixels = render_image(LENS_LIGHT_OVERRIDES | {"lens.center_x": 2.3, "lens_light.R_sersic": 0.02}, 2)
    assert abs(pixels[:, :5]).max() < 1e-4 * pixels[:, -1].max()


def create_square_source_generator(side_length):
    return lambda rng: Stamp(np.ones((3, 3)), side_length / 3, redshift=1.0)


@pytest.mark.parametrize(("supersampling", "side_length"), [(1, 0.06), (1, 0.15), (2, 0.08), (4, 0.06), (4, 0.12)])
@pytest.mark.parametrize(("theta_E", "magnification"), [(1e-3, 1), (1, 2 / 0.4)])
def test_unresolved_source_conserves_flux(supersampling, side_length, theta_E, magnification):
    overrides = {"source.magnitude": 20, "source.center_x": 0.4, "lens.theta_E": theta_E}
    assert render_image(overrides, supersampling, create_square_source_generator(side_length)).sum() == pytest.approx(
        magnification * EXPECTED_FLUX, rel=0.05
    )


def test_adaptive_supersampling_preserves_lens_light_and_noise():
    overrides = (
        BASE_OVERRIDES
        | LENS_LIGHT_OVERRIDES
        | {
            "accuracy.supersampling": 3,
            "source.magnitude": 32,
            "source.center_x": 0.3,
            "instrument.background_rms": 0.01,
        }
    )
    resolved, unresolved = (
        Simulator(LensConfig(), sources=create_square_source_generator(side_length), overrides=overrides)
        for side_length in (0.5, 0.02)
    )
    assert resolved.scenes([0])[1].supersampling_factors[0] == 1 < unresolved.scenes([0])[1].supersampling_factors[0]
    np.testing.assert_allclose(unresolved.run([0]).images, resolved.run([0]).images, rtol=0.02, atol=0.02)


def test_source_too_small_for_maximum_supersampling_is_rejected():
    with pytest.raises(InputError, match=r"the source of image 0 is 0\.0001″ across"):
        render_image({"source.magnitude": 20}, 4, create_square_source_generator(1e-4))
    assert (
        render_image({"source.magnitude": 40, "source.center_x": 0.3}, 4, create_square_source_generator(1e-4)).sum()
        < 1e-3
    )
