import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

from halfmode import InputError, galaxies
from halfmode.galaxies.images.observed import (
    GalaxyEntry,
    estimate_outer_noise,
    fill_missing_pixels,
    read_observed_galaxy,
)
from halfmode.imaging.psf import resample_image

NEARBY_OVERRIDES = {"distance_mpc": 50, "band": "F105W", "zero_point": 26.269, "psf_fwhm": 2.4}


def predict_amplitude(*arguments, **entry_overrides):
    return np.median(
        galaxies.predict("stand-in", *arguments, 4, threads=1, **entry_overrides).galaxies[0].draws[..., 0]
    )


@pytest.fixture(scope="module")
def mock_path(stars, tmp_path_factory):
    path = tmp_path_factory.mktemp("mock") / "mock.fits"
    galaxies.image(stars, path)
    return path


@pytest.fixture(scope="module")
def observed_image(stars):
    """The view of `mock_path` at 50 Mpc in e⁻/s, with smaller pixels, a centre offset and a sky level."""
    settings = {"distance_mpc": 50, "pixels": 240, "pixel_kpc": 0.5, "oversampling": 2}
    images = galaxies.image(stars, overrides=settings)
    return images.pixels[0, 9:, :-14] + 40 * images.optics.noise, images.optics.pixel_arcsec


def write_fits(path, pixels, pixel_scale, **cards):
    fits.writeto(path, pixels, fits.Header({"PIXSCALE": pixel_scale, **cards}))
    return path


@given(st.floats(0.3, 3.7), st.floats(-2, 2))
def test_resampling_conserves_flux(step, shift):
    image = np.pad(np.random.default_rng(0).random((10, 12)), 20)
    assert np.nansum(resample_image(image, (24.5 + shift, 25.5), step, int(30 / step))) == pytest.approx(image.sum())


def test_noise_estimate_and_inpainting_on_smooth_galaxy():
    rng, radii = np.random.default_rng(0), np.hypot(*np.mgrid[-63.5:64, -63.5:64])
    galaxy = 1e3 * np.exp(-radii / 15)
    image = galaxy + rng.normal(5, 2, galaxy.shape)
    assert estimate_outer_noise(image) == pytest.approx(2, rel=0.05)
    image[70:90, 70:90] = image[abs(radii - 40) < 2] = np.nan
    assert abs(fill_missing_pixels(image, 2, rng) - galaxy - 5).max() < 12


def test_prediction_is_invariant_to_unit_pixel_size_sky_and_centre(mock_path, observed_image, tmp_path):
    prediction = galaxies.predict(
        "stand-in", write_fits(tmp_path / "a.fits", *observed_image), 4, **NEARBY_OVERRIDES
    ).galaxies[0]
    assert prediction.centre == pytest.approx((119.5, 110.5), abs=1)
    mock_pixels = fits.getdata(mock_path)[0].astype(float)
    assert (prediction.image - 40e23 * 0.78125 / 0.5).sum(dtype=float) == pytest.approx(mock_pixels.sum(), rel=0.02)
    assert np.median(prediction.draws[..., 0]) == pytest.approx(predict_amplitude(mock_path), abs=0.04)


def test_prediction_is_invariant_to_fits_encoding(observed_image, tmp_path):
    pixels, pixel_scale = observed_image
    expected = predict_amplitude(write_fits(tmp_path / "a.fits", pixels, pixel_scale), **NEARBY_OVERRIDES)
    scaled = fits.ImageHDU(pixels.astype(float)[None], fits.Header({"PIXSCALE": pixel_scale}), "SCI")
    scaled.scale("int32", bscale=float(pixels.max()) / 2e9, bzero=0)
    fits.HDUList([fits.PrimaryHDU(), scaled]).writeto(tmp_path / "b.fits.gz")
    nanojansky_path = write_fits(
        tmp_path / "c.fits", pixels.astype(">f8") * 112.8, pixel_scale, BUNIT="nJy", FILTER="f105w"
    )
    assert predict_amplitude(tmp_path / "b.fits.gz", **NEARBY_OVERRIDES) == pytest.approx(expected, abs=1e-3)
    assert predict_amplitude(nanojansky_path, distance_mpc=50, psf_fwhm=2.4) == pytest.approx(expected, abs=1e-3)


def test_mask_excludes_neighbouring_source(mock_path, tmp_path):
    pixels, header = fits.getdata(mock_path, header=True)
    mask = np.zeros((128, 128), np.uint8)
    mask[85:100, 30:60] = 1
    fits.writeto(tmp_path / "arc.fits", pixels + mask * np.float32(1e27), header)
    fits.writeto(tmp_path / "mask.fits", mask)
    assert predict_amplitude(tmp_path / "arc.fits", mask=tmp_path / "mask.fits") == pytest.approx(
        predict_amplitude(mock_path), abs=0.02
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": 3e24}, "depth"),
        ({"psf_fwhm_kpc": 3}, "its resolution"),
        ({"band": "F814W"}, "band is F814W"),
        ({"redshift": 0.5}, "redshift is 0.5"),
        ({"pixels": 64}, "75% of the model's 100 kpc field"),
    ],
)
def test_out_of_distribution_image_is_rejected_with_reason(stars, tmp_path, settings, message):
    galaxies.image(stars, tmp_path / "a.fits", overrides=settings)
    with pytest.raises(InputError, match=f"a.fits is unlike.*{message}.*--like"):
        predict_amplitude(tmp_path / "a.fits")


def test_real_dwarf_is_rejected_with_its_flux_and_the_training_range(real_data, tmp_path):
    galaxies.image(real_data / "stars/TNG100_snap99_sub565261_stars.hdf5", tmp_path / "dwarf.fits", threads=1)
    with pytest.raises(InputError, match=r"total flux is 4.6e\+27 erg/s/Hz, outside the training range of \S+ to"):
        predict_amplitude(tmp_path / "dwarf.fits")


@pytest.mark.parametrize("scale", [0.01, 8])
def test_galaxy_of_typical_flux_is_rejected_for_its_size(stars, tmp_path, scale):
    galaxies.image(replace(stars, positions=scale * stars.positions, smoothing=None), tmp_path / "a.fits", threads=1)
    with pytest.raises(InputError, match=r"size: its half-light radius is \S+ kpc, outside the training range"):
        predict_amplitude(tmp_path / "a.fits")


def test_invalid_images_are_reported_and_skipped(cli, mock_path, create_point_source, tmp_path):
    galaxies.image(create_point_source(), tmp_path / "faint.fits")
    (tmp_path / "page.fits").write_text("<html>")
    (tmp_path / "<b>$a.fits").write_bytes(mock_path.read_bytes())
    images = [tmp_path / name for name in ("faint.fits", "page.fits", "<b>$a.fits")]
    outputs = "-o", tmp_path / "p.h5", "--report", tmp_path / "p.html"
    output = json.loads(cli("galaxy", "predict", "stand-in", *images, "--wdm-kev", "2:inf", *outputs, "--json").stdout)
    assert "brightness" in output["refused"][0] and "page.fits" in output["refused"][1]
    counts = [record["subhalos"]["median"] for record in output["predictions"]]
    assert len(counts) == 4 and counts == sorted(counts) and counts[-1] > 4 * counts[0]
    assert "inf keV is taken as" in output["notes"][0]
    assert "<b>" not in (tmp_path / "p.html").read_text()
    with h5py.File(tmp_path / "p.h5") as file:
        assert np.all(np.diff(file["dn_dlnm"][0], axis=1) > 0)


def test_predict_rejects_unknown_model_and_out_of_range_mass(cli, mock_path):
    assert "did you mean 'stand-in'" in cli("galaxy", "predict", "standin", mock_path, "--wdm-kev", 3, status=2).stderr
    assert "training range is 1.8" in cli("galaxy", "predict", "stand-in", mock_path, "--wdm-kev", 1, status=2).stderr
    assert len(galaxies.predict("stand-in", mock_path, [3, 5]).to_table()) == 30


@pytest.mark.parametrize("missing_key", list(NEARBY_OVERRIDES))
def test_missing_header_value_error_names_its_option(observed_image, tmp_path, missing_key):
    entry_overrides = {name: value for name, value in NEARBY_OVERRIDES.items() if name != missing_key}
    with pytest.raises(InputError, match=f"--{missing_key.replace('_', '-')}"):
        predict_amplitude(write_fits(tmp_path / "a.fits", *observed_image), **entry_overrides)


def test_hst_image_requires_model_built_with_like(cli, real_data, tmp_path):
    image, psf = (
        real_data / "galaxy_images" / filename
        for filename in ("abell_2744_spiral_galaxy_f105w.fits.gz", "f105w_psf.fits.gz")
    )
    header_options = (
        "--redshift",
        0.308,
        "--band",
        "F105W",
        "--zero-point",
        26.269,
        "--psf",
        psf,
    )  # the cluster's redshift
    assert "unlike" in cli("galaxy", "predict", "stand-in", image, "--wdm-kev", 3, *header_options, status=2).stderr
    assignments = "stand_in.particles=1000", "stand_in.host_mass=3e12", "oversampling=1"  # hosts of the spiral's size
    build_options = "-n", 24, "--views", 1, "--threads", 1, *(f"--set={assignment}" for assignment in assignments)
    cli("galaxy", "build", "stand-in", "-o", tmp_path / "a.h5", "--like", image, *header_options, *build_options)
    model = galaxies.train(
        tmp_path / "a.h5",
        tmp_path / "m",
        views=8,
        overrides={"baseline_steps": 2, "batch_size": 4},
        threads=1,
    )
    assert (model.optics.pixels, model.optics.pixel_arcsec) == (150, pytest.approx(0.06, rel=1e-3))
    assert "at 3 keV" in cli("galaxy", "predict", tmp_path / "m", image, "--wdm-kev", 3, *header_options).stdout


def test_zero_point_and_band_are_read_from_des_header(real_data):
    observation = read_observed_galaxy(
        GalaxyEntry(real_data / "galaxy_images/DES_z_spiral_J0151+0015.fits", 0.05, psf_fwhm=0.9)
    )
    assert observation.band == "z"
    assert observation.distance.jansky_per_luminosity / observation.luminosity_scale == pytest.approx(
        3.631e-9, rel=1e-3
    )
    assert observation.pixel_kpc / observation.distance.kpc_per_arcsec == pytest.approx(0.263)


def test_multiband_file_requires_explicit_band(mock_path, tmp_path):
    pixels, cards = fits.getdata(mock_path), {"BUNIT": "erg/s/Hz", "PIXKPC": 0.78125, "PSFKPC": 0.586}
    bands = {"F606W": pixels / 2, "F105W": pixels}
    extensions = [fits.ImageHDU(image, fits.Header(cards | {"BAND": band})) for band, image in bands.items()]
    fits.HDUList([fits.PrimaryHDU(), *extensions]).writeto(tmp_path / "a.fits")
    np.testing.assert_array_equal(read_observed_galaxy(GalaxyEntry(tmp_path / "a.fits", band="F105W")).pixels, pixels)
    with pytest.raises(InputError, match="holds 2 images"):
        predict_amplitude(tmp_path / "a.fits")


def test_mosaic_is_read_only_around_centre(mock_path, tmp_path, monkeypatch):
    pixels, header = fits.getdata(mock_path, header=True)
    fits.writeto(tmp_path / "a.fits", np.pad(pixels[0], ((700, 300), (400, 500)), "reflect"), header)
    monkeypatch.setattr("halfmode.imaging.containers.MAX_PIXELS", 300_000)
    (prediction,) = galaxies.predict("stand-in", tmp_path / "a.fits", 4, centre=(463.5, 763.5), threads=1).galaxies
    assert prediction.centre == (463.5, 763.5)
    np.testing.assert_allclose(prediction.image, pixels[0], rtol=1e-6)
