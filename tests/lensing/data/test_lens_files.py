"""Tests of reading lenses from image files and lens tables."""

from unittest.mock import Mock

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

from halfmode import InputError, lensing
from halfmode.imaging.observation import observe
from halfmode.lensing.data.inputs import iterate_lens_inputs, read_lens
from halfmode.lensing.data.instruments import build_instrument_psf
from halfmode.lensing.data.tables import read_lens_table
from halfmode.lensing.ratio_estimation import config_builder
from halfmode.lensing.ratio_estimation.cutouts import read_observed_cutouts
from halfmode.lensing.simulation.priors import compute_midpoint, get_bounds

REDSHIFTS = {"z_lens": 0.2, "z_source": 0.6}
CARDS = {"PIXSCALE": 0.04, "BUNIT": "ELECTRONS/S", "EXPTIME": 2200, "FILTER": "F814W"}
ARTEFACT_FREE_OVERRIDES = {
    "instrument.cosmic_rays": 0,
    "instrument.masked_share": 0,
    "subhalos.count": 0,
    "instrument.exposure": 2200,
}
SLACS = lensing.load_config("slacs")
JANSKY_PER_ELECTRON_RATE = 10 ** (-0.4 * (25.94 - 8.9))
RADII = np.hypot(*np.mgrid[-49.5:50, -49.5:50])


@pytest.fixture(scope="module")
def image():
    centred = {"lens.center_x": 0, "lens.center_y": 0, "lens.theta_E": 1.0}
    return lensing.Simulator("slacs", overrides=REDSHIFTS | ARTEFACT_FREE_OVERRIDES | centred).run([0]).images[0]


def write_lens_fits(path, pixels, noise=None, **cards):
    header = fits.Header({key: value for key, value in (CARDS | cards).items() if value is not None})
    noise_hdus = [] if noise is None else [fits.ImageHDU(noise, name="ERR")]
    fits.HDUList([fits.PrimaryHDU(pixels, header), *noise_hdus]).writeto(path)
    return path


def read_cutouts(path, **overrides):
    return read_observed_cutouts(SLACS, read_lens_table(path, REDSHIFTS | overrides))


def read_single_lens(path, width_arcsec=4, **overrides):
    return read_lens(read_lens_table(path, overrides)[0], width_arcsec)


def derive_config(path, theta_E=1.0, **overrides):
    return lensing.tailor(path, overrides=REDSHIFTS | {"theta_E": theta_E} | overrides).config


def compute_core_snr(config):
    """Compute the signal-to-noise ratio of the lens galaxy's core, at the midpoints of the config's priors."""
    midpoints = {key: compute_midpoint(value) for key, value in config.scalars().items()}
    signal = 0.003 * 10 ** (0.4 * (midpoints["instrument.zero_point"] - midpoints["lens_light.magnitude"]))
    return signal / np.sqrt(midpoints["instrument.background_rms"] ** 2 + signal / midpoints["instrument.exposure"])


UNITS = {
    "electrons": (2200, {"MAGZERO": 25.94 + 2.5 * np.log10(2200)}),
    "ADU/s": (0.5, {"CCDGAIN": 2, "MAGZERO": 25.94 - 2.5 * np.log10(2)}),
    "Jy": (JANSKY_PER_ELECTRON_RATE, {}),
    "nJy": (JANSKY_PER_ELECTRON_RATE * 1e9, {}),
    "10.0*nanoJansky": (JANSKY_PER_ELECTRON_RATE * 1e8, {}),
    "MJy/sr": (JANSKY_PER_ELECTRON_RATE / 1e6 / np.radians(0.04 / 3600) ** 2, {}),
    "nanomaggy": (JANSKY_PER_ELECTRON_RATE / 3.6308e-6, {}),
}


@pytest.fixture(scope="module")
def reference(image, tmp_path_factory):
    path = write_lens_fits(tmp_path_factory.mktemp("reference") / "a.fits", image, MAGZERO=25.94)
    return read_single_lens(path).observation, compute_core_snr(derive_config(path))


@pytest.mark.parametrize("unit", UNITS)
def test_observation_and_derived_snr_are_independent_of_unit(image, reference, tmp_path, unit):
    factor, cards = UNITS[unit]
    path = write_lens_fits(tmp_path / "a.fits", image * factor, BUNIT=unit, **cards)
    observation = read_single_lens(path).observation
    np.testing.assert_allclose(observation.pixels, reference[0].pixels, rtol=1e-4)
    np.testing.assert_allclose(observation.noise, reference[0].noise, rtol=0.01)
    assert compute_core_snr(derive_config(path)) == pytest.approx(reference[1], rel=0.01)


def test_unknown_instrument_needs_noise_map_or_electron_zero_point(image, reference, tmp_path):
    cards = {"BUNIT": "Jy", "FILTER": "F606W", "INSTRUME": "ACS"}
    path_without_noise = write_lens_fits(tmp_path / "a.fits", image * JANSKY_PER_ELECTRON_RATE, **cards)
    with pytest.raises(InputError, match="give electron_zero_point"):
        derive_config(path_without_noise)
    assert compute_core_snr(derive_config(path_without_noise, electron_zero_point=25.94)) == pytest.approx(
        reference[1], rel=0.03
    )
    noise = np.sqrt(0.005**2 + image.clip(0) / 2200)
    path_with_noise = write_lens_fits(
        tmp_path / "b.fits", image * JANSKY_PER_ELECTRON_RATE, noise * JANSKY_PER_ELECTRON_RATE, EXPTIME=None, **cards
    )
    assert compute_core_snr(derive_config(path_with_noise)) == pytest.approx(reference[1], rel=0.03)


def test_header_zero_point_applies_to_electron_rates(image, tmp_path):
    path = write_lens_fits(tmp_path / "a.fits", image * 10 ** (0.4 * (25.1 - 25.94)), MAGZERO=25.1)
    np.testing.assert_allclose(read_cutouts(path).images[0], image, rtol=1e-5)


def test_exposure_is_derived_from_noise_map_and_implausible_value_is_rejected(image, tmp_path):
    path_with_noise = write_lens_fits(tmp_path / "a.fits", image, np.sqrt(0.005**2 + image.clip(0) / 2400), EXPTIME=1)
    assert read_cutouts(path_with_noise).lens_metadata["instrument.exposure"] == pytest.approx([2400], rel=0.01)
    path_without_noise = write_lens_fits(tmp_path / "b.fits", image, EXPTIME=1)
    with pytest.raises(InputError, match="EXPTIME of 1 is a placeholder"):
        read_cutouts(path_without_noise)
    with pytest.raises(InputError, match=r"2\.2 s implies \d+ times the measured noise"):
        read_cutouts(path_without_noise, exposure=2.2)
    assert "exposure is 2.2e+06 s" in read_cutouts(path_without_noise, exposure=2.2e6).failure_reasons[0]


def test_filter_mismatch_excludes_only_that_row(image, tmp_path):
    write_lens_fits(tmp_path / "a.fits", image)
    write_lens_fits(tmp_path / "b.fits", image[::-1], FILTER="F444W", PUPIL="F470N")
    (tmp_path / "t.csv").write_text("image\na.fits\nb.fits")
    first, second = read_cutouts(tmp_path / "t.csv").failure_reasons
    assert first == ""
    assert "taken in F470N, and the model is for F814W" in second
    with pytest.raises(InputError, match="in F470N and F814W"):
        derive_config(tmp_path / "t.csv")


@pytest.mark.parametrize("columns", ["column,row", "center_x,center_y", "RA,Dec", "ra,dec in hours"])
def test_centre_accepts_pixel_or_sky_coordinates(image, tmp_path, columns):
    pixel_scale_degrees = 0.04 / 3600
    wcs_cards = {
        "CTYPE1": "RA---TAN",
        "CTYPE2": "DEC--TAN",
        "CRVAL1": 150,
        "CRVAL2": -2,
        "CD1_2": pixel_scale_degrees,
        "CD2_1": pixel_scale_degrees,
    }
    write_lens_fits(tmp_path / "a.fits", np.pad(image, ((30, 70), (200, 11)), "edge"), **wcs_cards)
    sky_position = WCS(fits.Header(wcs_cards)).pixel_to_world(249.5, 79.5)
    cells = {
        "RA,Dec": sky_position.to_string(precision=9),
        "ra,dec in hours": sky_position.to_string("hmsdms", sep=":", precision=5),
    }
    row = cells.get(columns, "249.5 79.5").replace(" ", ",")
    (tmp_path / "t.csv").write_text(f"image,{columns.split()[0]}\na.fits,{row}")
    np.testing.assert_allclose(read_cutouts(tmp_path / "t.csv").images[0], image, rtol=1e-6)


@pytest.mark.parametrize(
    ("column", "expected_field"),
    {
        "mask_file": "mask",
        "PSF path": "psf",
        "x_center": "column",
        "yc": "row",
        "rms_map": "noise",
        "zl": "z_lens",
    }.items(),
)
def test_synonym_column_is_rejected_and_custom_columns_are_accepted(tmp_path, column, expected_field):
    (tmp_path / "t.csv").write_text(f"image,{column}\na.fits,1")
    with pytest.raises(InputError, match=f"would be ignored; name it '{expected_field}'"):
        read_lens_table(tmp_path / "t.csv", {})
    (tmp_path / "t.csv").write_text(f"image,my {column},sigma,theta_E_err,notes\na.fits,1,250,0.1,good")
    assert len(read_lens_table(tmp_path / "t.csv", {})) == 1


def test_default_fills_blank_cells_and_is_rejected_if_ineffective(tmp_path):
    (tmp_path / "t.csv").write_text("image,z_lens,z_source\na.fits,0.2,0.6\nb.fits,,0.6")
    assert [table_row.z_lens for table_row in read_lens_table(tmp_path / "t.csv", {"Z_lens": 0.25})] == [0.2, 0.25]
    with pytest.raises(InputError, match=r"z_source=0\.7 would have no effect"):
        read_lens_table(tmp_path / "t.csv", {"z_source": 0.7})


def test_fit_config_is_relative_to_table_and_multiband_group_is_text(tmp_path):
    (tmp_path / "t.csv").write_text("image,fit_config,multiband_group\na.fits,configs/a.toml,007\nb.fits,,")
    first, second = read_lens_table(tmp_path / "t.csv", {})
    assert (first.fit_config, first.multiband_group) == (tmp_path / "configs" / "a.toml", "007")
    assert (second.fit_config, second.multiband_group) == (None, None)


def test_cache_key_covers_contents_of_every_input_file(tmp_path):
    names = "a_sci.fits", "a_wht.fits", "noise.fits", "psf.fits", "mask.reg", "fit.toml"
    (tmp_path / "t.csv").write_text(
        "image,noise,psf,mask,mask_use,fit_config\na_sci.fits[0],noise.fits,psf.fits,mask.reg,0,fit.toml"
    )

    def compute_key():
        (lens_input,) = iterate_lens_inputs([tmp_path / "t.csv"], {})
        return lens_input.key

    keys = [compute_key()]
    for contents in ("first", "second"):
        for name in names:
            (tmp_path / name).write_text(contents)
            keys.append(compute_key())
    assert len(set(keys)) == len(keys)
    (tmp_path / "b_wht.fits").write_text("unrelated")
    assert compute_key() == keys[-1]


def test_derived_config_scales_to_small_ring_and_ignores_outer_mask(image, tmp_path):
    np.save(tmp_path / "mask.npy", RADII < 36)
    small_ring_path = write_lens_fits(tmp_path / "a.fits", image, PIXSCALE=0.016)
    config = derive_config(small_ring_path, 0.4, mask=tmp_path / "mask.npy", mask_use=True)
    max_offset = get_bounds(config.source.center_x)[1] + get_bounds(config.lens.center_x)[1]
    assert max(max_offset, get_bounds(config.source.R_half)[1]) < 0.2
    assert get_bounds(config.instrument.masked_share)[1] < 0.05


def test_tailor_reads_pixels_of_only_a_sample_of_rows(image, tmp_path, monkeypatch):
    write_lens_fits(tmp_path / "a.fits", image)
    (tmp_path / "t.csv").write_text("name,image\n" + "".join(f"{index},a.fits\n" for index in range(20)))
    monkeypatch.setattr(config_builder, "MAX_MEASURED_LENSES", 5)
    monkeypatch.setattr(config_builder, "resample_cutout", spy := Mock(wraps=config_builder.resample_cutout))
    derive_config(tmp_path / "t.csv")
    assert spy.call_count == 5


@pytest.mark.parametrize(
    ("instrument", "band", "microns", "diameter"), [("NIRCam", "F444W", 4.44, 6.5), ("NICMOS", "F110W", 1.1, 2.4)]
)
def test_diffraction_psf_has_expected_encircled_energy(image, instrument, band, microns, diameter):
    resolution = np.degrees(microns * 1e-6 / diameter) * 3600
    psf, description = build_instrument_psf(observe(image, resolution / 2, instrument=instrument, filter=band))
    radii = np.hypot(*np.mgrid[-20:21, -20:21]) / 2
    assert 0.6 < psf[radii < 1.3].sum() < 0.84
    assert psf[radii > 3].sum() > 0.04
    assert instrument in description
    assert build_instrument_psf(observe(image, 0.05, filter=band)) is None


def read_real_table_rows(directory):
    table_rows = read_lens_table(directory / "slacs13" / "lenses.csv", {}) + read_lens_table(
        directory / "slacs42" / "lenses.csv", {}
    )
    table_rows += read_lens_table(directory / "b1938_nicmos_f160w_drz.fits.gz", {"column": 251, "row": 190})
    for band in ("VIS", "NIR_H", "DES_Z"):
        table_rows += read_lens_table(directory / "euclid_q1_102018665.fits", {"filter": band})
    for path in directory.glob("dinos/*.npz"):
        table_rows += read_lens_table(path, {})
    for noise in directory.glob("**/noise_map.fits"):
        (path,) = [*noise.parent.glob("data.fits"), *noise.parent.glob("image.fits")]
        scale = 0.06 if "cosmos_web" in str(noise) else 0.05
        table_rows += read_lens_table(path, {"noise": noise, "psf": noise.with_name("psf.fits"), "pixel_scale": scale})
    return table_rows


def test_every_real_lens_reads_into_an_observation(real_data):
    observations = [read_lens(table_row, 3).observation for table_row in read_real_table_rows(real_data / "lenses")]
    assert len(observations) == 13 + 42 + 1 + 3 + 14 + 4
    assert min(observation.usable.mean() for observation in observations) > 0.5
    assert sum(observation.psf is not None for observation in observations) == len(observations) - 14


def test_metadata_is_read_from_real_files(real_data):
    directory = real_data / "lenses"
    dinos = read_single_lens(directory / "dinos" / "SDSSJ0830+5116_F814W.npz")
    assert (dinos.table_row.z_lens, dinos.table_row.z_source, dinos.observation.instrument) == (0.5301, 1.3317, "ACS")
    peak_index = np.unravel_index(dinos.observation.pixels.argmax(), dinos.observation.pixels.shape)
    assert peak_index == pytest.approx(dinos.centre, abs=1)
    euclid = read_single_lens(directory / "euclid_q1_102018665.fits[VIS_BGSUB]").observation
    assert (euclid.psf.shape, euclid.filter, euclid.pixel_scale) == ((21, 21), "VIS", pytest.approx(0.1))
    table_row = read_lens_table(directory / "slacs42" / "lenses.csv", {})[0]
    slacs = read_lens(table_row, 11).observation
    assert np.nanmedian(slacs.noise / fits.getdata(table_row.noise)) == pytest.approx(0.68, abs=0.06)
    assert slacs.correlation == pytest.approx(0.25, abs=0.05)
