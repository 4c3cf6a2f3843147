"""Test fits of several bands, on lenses that lenstronomy renders."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from synthetic_lens import CENTRE, PIXEL_SCALE, PSF, TRUE_KWARGS, simulate_lens

from halfmode import InputError, lensing
from halfmode.lensing.modelling.joint_mass import build_parameter_transform
from halfmode.lensing.modelling.mass import MassModel

HEADER = "name,image,noise,psf,multiband_group,z_lens,fit_config"


def write_band(directory, name, image, noise, axes):
    """Write a band whose columns and rows point along `axes` on the sky."""
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], [150, 2], [32.5, 32.5]
    wcs.wcs.cd = np.array(axes) * PIXEL_SCALE / 3600
    fits.writeto(directory / f"{name}.fits", image, wcs.to_header())
    fits.writeto(directory / f"{name}_noise.fits", noise)
    fits.writeto(directory / "psf.fits", PSF, overwrite=True)
    return f"{name},{name}.fits,{name}_noise.fits,psf.fits"


@pytest.fixture
def rows(tmp_path):
    """Write two bands. The second is fainter, transposed, and shifted by two of its columns."""
    second = [np.roll(array.T, 2, axis=1) for array in simulate_lens(0.8, 0.5, seed=1)]
    return [
        write_band(tmp_path, "red", *simulate_lens(), [[-1, 0], [0, 1]]),
        write_band(tmp_path, "blue", *second, [[0, -1], [1, 0]]),
    ]


def test_two_bands_give_one_result_with_their_offset_and_smaller_errors(rows, tmp_path):
    (tmp_path / "t.csv").write_text(
        "\n".join([HEADER, f"{rows[0]},A,,", f"single{rows[0][3:]},,,", f"{rows[1]},A,0.3,"])
    )
    joint, single = lensing.fit(tmp_path / "t.csv", threads=1)
    assert (joint.name, single.name, joint.good, joint.facts.z_lens) == ("A", "single", True, 0.3)
    centres = {band.name: band.centre for band in joint.bands}
    assert list(centres) == ["red", "blue"]
    assert centres["red"] == pytest.approx((CENTRE["center_x"], CENTRE["center_y"]), abs=0.015)
    assert centres["blue"] == pytest.approx((CENTRE["center_y"] + 2 * PIXEL_SCALE, CENTRE["center_x"]), abs=0.015)
    assert max(band.chi2 for band in joint.bands) < 1.2
    for name, value in (TRUE_KWARGS[0] | TRUE_KWARGS[1]).items():
        assert abs(joint.parameters[name].mean - value) < 3 * joint.parameters[name].std
    assert 0.6 * single.parameters["gamma"].std < joint.parameters["gamma"].std < single.parameters["gamma"].std


@pytest.mark.parametrize(("cells", "message"), [("A,0.4,", "different z_lens"), ("A,,a.toml", "differ in fit_config")])
def test_inconsistent_group_is_rejected(rows, tmp_path, cells, message):
    (tmp_path / "a.toml").write_text("lens.gamma = 2")
    (tmp_path / "t.csv").write_text("\n".join([HEADER, f"{rows[0]},A,0.3,", f"{rows[1]},{cells}"]))
    with pytest.raises(InputError, match=message):
        lensing.fit(tmp_path / "t.csv")


@pytest.mark.parametrize("parity", [1, -1])
def test_transformed_mass_deflects_transformed_rays_identically(parity):
    rng = np.random.default_rng(0)
    rotation = np.array([[np.cos(0.7), -np.sin(0.7)], [np.sin(0.7), np.cos(0.7)]]) * [1, parity]
    parameters, rays = np.array([1.1, 2.1, *rng.normal(0, 0.08, 10)]), rng.uniform(-2, 2, (2, 30))
    original, transformed = (
        MassModel(values, values, np.ones(12))
        for values in (parameters, build_parameter_transform(rotation, 12)[:12, :12] @ parameters)
    )
    np.testing.assert_allclose(transformed.shoot_rays(rotation @ rays), rotation @ original.shoot_rays(rays), atol=1e-4)
