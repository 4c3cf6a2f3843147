"""Tests of the image reader on synthetic files in each archive's layout."""

import gzip

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from scipy import ndimage

from halfmode import InputError
from halfmode.imaging.headers import Header
from halfmode.imaging.noise_estimation import estimate_noise
from halfmode.imaging.observation import observe
from halfmode.imaging.psf_models import read_psf_image
from halfmode.imaging.reader import Stated, open_image, read_observation
from halfmode.runtime.progress import warn_once

SCALE_CARDS = {"PIXSCALE": 0.05}
JANSKY_PER_ELECTRON_RATE = 10 ** (-0.4 * (25.94 - 8.9))
PIXEL_SOLID_ANGLE = np.radians(0.05 / 3600) ** 2
RADII = np.hypot(*np.mgrid[-59.5:60, -59.5:60])
GALAXY = 3 / (1 + (RADII / 6) ** 2)
NOISE_RMS = np.sqrt(0.005**2 + GALAXY / 2000)
WHITE_NOISE = np.random.default_rng(0).standard_normal(RADII.shape)
IMAGE = GALAXY + NOISE_RMS * WHITE_NOISE
ONES = np.ones_like(IMAGE)


def build_gaussian_psf(side_length, sigma):
    squared_offsets = (np.arange(side_length) - (side_length - 1) / 2) ** 2
    psf = np.exp(-np.add.outer(squared_offsets, squared_offsets) / (2 * sigma**2))
    return psf / psf.sum()


def write_fits(path, *extensions, **primary_cards):
    """Write a FITS file. Each extension is (EXTNAME, pixels) or (EXTNAME, pixels, cards)."""
    hdus = [fits.ImageHDU(pixels, fits.Header(dict(*cards)), name or None) for name, pixels, *cards in extensions]
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(SCALE_CARDS | primary_cards)), *hdus]).writeto(path)
    return path


def build_photflam_cards(zero_point):
    return {"PHOTFLAM": 10 ** (-0.4 * (zero_point - 8.9)) / 3.33564e4 / 8045.0**2, "PHOTPLAM": 8045.0}


@pytest.mark.parametrize(
    ("factor", "cards"),
    [
        (1, {"BUNIT": "ELECTRONS/S", **build_photflam_cards(25.94)}),
        (1, {"BUNIT": "e-/s", "MAGZERO": 25.94}),
        (1, {"BUNIT": "electron s-1", "PHOTFNU": JANSKY_PER_ELECTRON_RATE}),
        (2000, {"BUNIT": "ELECTRONS", "EXPTIME": 2000, **build_photflam_cards(25.94)}),
        (0.5, {"BUNIT": "DN per second", "ZP": 25.94 - 2.5 * np.log10(2)}),
        (1, {"FLUXMAG0": 10 ** (0.4 * 25.94)}),
        (JANSKY_PER_ELECTRON_RATE, {"BUNIT": "JY/PIXEL"}),
        (JANSKY_PER_ELECTRON_RATE * 1e6, {"BUNIT": "microJansky"}),
        (JANSKY_PER_ELECTRON_RATE * 1e9, {"BUNIT": "nJy"}),
        (JANSKY_PER_ELECTRON_RATE * 1e8, {"BUNIT": "10.0*nanoJansky", "EXPTIME": 2000, **build_photflam_cards(28.9)}),
        (JANSKY_PER_ELECTRON_RATE * 1e8, {"BUNIT": "1e-8 Jy"}),
        (JANSKY_PER_ELECTRON_RATE / 1e6 / PIXEL_SOLID_ANGLE, {"BUNIT": "MJy/sr"}),
        (JANSKY_PER_ELECTRON_RATE * 1e3 / PIXEL_SOLID_ANGLE, {"BUNIT": "mJy/sr"}),
        (JANSKY_PER_ELECTRON_RATE * 1e6 / 0.05**2, {"BUNIT": "uJy/arcsec^2"}),
        (JANSKY_PER_ELECTRON_RATE / 3.6308e-6, {"BUNIT": "nanomaggies"}),
        (build_photflam_cards(25.94)["PHOTFLAM"], {"BUNIT": "erg/s/cm2/Angstrom", "PHOTPLAM": 8045.0}),
    ],
    ids=lambda value: value.get("BUNIT", "none") if isinstance(value, dict) else "",
)
def test_observation_is_independent_of_flux_unit(tmp_path, factor, cards):
    observation = read_observation(
        write_fits(tmp_path / "a.fits", ("SCI", IMAGE * factor), ("ERR", NOISE_RMS * factor), **cards)
    )
    assert observation.zero_point == 31.4
    np.testing.assert_allclose(observation.pixels, IMAGE * JANSKY_PER_ELECTRON_RATE * 1e9, rtol=1e-4)
    np.testing.assert_allclose(observation.noise, NOISE_RMS * JANSKY_PER_ELECTRON_RATE * 1e9, rtol=0.03)


@pytest.mark.parametrize("unit", ["Jy/beam", "mag/arcsec2", "MJY", "furlongs", "-1 Jy", "ADU"])
def test_unrecognised_unit_gives_no_flux_scale(tmp_path, unit):
    observation = read_observation(write_fits(tmp_path / "a.fits", ("SCI", IMAGE), BUNIT=unit))
    assert (observation.zero_point, observation.electron_rate) == (None, None)


def test_conflicting_zero_point_keywords_are_reported(tmp_path, caplog):
    warn_once.cache_clear()
    with_stale_keyword = read_observation(
        write_fits(tmp_path / "a.fits", ("SCI", IMAGE), BUNIT="10.0*nanoJansky", ZP=28.0)
    )
    np.testing.assert_allclose(with_stale_keyword.pixels, 10 * IMAGE, rtol=1e-6)
    assert "ZP = 28 is ignored" in caplog.text
    conflicting_path = write_fits(
        tmp_path / "b.fits", ("SCI", IMAGE), BUNIT="e-/s", MAGZERO=30, **build_photflam_cards(25.94)
    )
    with pytest.raises(InputError, match=r"MAGZERO gives 30, PHOTFLAM gives 25\.94"):
        read_observation(conflicting_path)
    np.testing.assert_allclose(read_observation(conflicting_path, Stated(zero_point=31.4)).pixels, IMAGE, rtol=1e-6)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"INSTRUME": "ACS", "FILTER1": "CLEAR1L", "FILTER2": "F814W", "EXPTIME": 2200}, ("ACS", "F814W", 2200)),
        ({"INSTRUME": "WFPC2", "FILTER1": 33, "FILTER2": 0, "FILTNAM1": "F606W"}, ("WFPC2", "F606W", None)),
        ({"INSTRUME": "WFC3", "DETECTOR": "IR", "FILTER": "F160W", "EXPTIME": 1}, ("WFC3/IR", "F160W", None)),
        ({"INSTRUME": "WFC3", "DETECTOR": "UVIS", "FILTER": "F350LP"}, ("WFC3/UVIS", "F350LP", None)),
        ({"INSTRUME": "NIRCAM", "FILTER": "F444W", "PUPIL": "F470N"}, ("NIRCam", "F470N", None)),
        ({"FILTER": "F150W2", "PUPIL": "CLEAR", "XPOSURE": 8000, "EFFEXPTM": 1000}, (None, "F150W2", 1000)),
        ({"INSTRUME": "NIRISS", "FILTER": "CLEAR", "PUPIL": "F200W"}, ("NIRISS", "F200W", None)),
        ({"FILTER": "F444W-CLEAR"}, (None, "F444W", None)),
        ({"FILTER": "VIS"}, ("VIS", "VIS", None)),
        ({"FILTER": "HSC-I"}, ("HSC", "HSC-I", None)),
    ],
)
def test_header_parses_instrument_filter_and_exposure_of_each_archive(cards, expected):
    header = Header("a", (cards,))
    assert (header.instrument, header.filter, header.exposure) == expected


@pytest.mark.parametrize(
    "cards",
    [
        {"PIXELSCL": 0.05},
        {"CDELT1": -0.05, "CDELT2": 0.05, "CUNIT1": "arcsec", "CUNIT2": "arcsec"},
        {"CDELT1": -0.05, "CDELT2": 0.05, "CUNIT1": "arcsec", "CUNIT2": "arcsec", "CTYPE1": "RA---TAN"}
        | {"CTYPE2": "DEC--TAN"},
        {"CDELT1": -0.05 / 3600, "CDELT2": 0.05 / 3600, "CROTA2": 30, "CUNIT1": "DEGREE", "CUNIT2": "DEGREE"},
        {"PC1_1": -0.6, "PC1_2": 0.8, "PC2_1": 0.8, "PC2_2": 0.6, "CDELT1": 0.05 / 3600, "CDELT2": 0.05 / 3600},
        {"CDELT1": 0.3, "CDELT2": 0.3, "CUNIT1": "kpc", "CUNIT2": "kpc"} | SCALE_CARDS,
        {"CD1_1": 1.0, "CD2_2": 1.0, "CTYPE1": "LINEAR", "CTYPE2": "LINEAR"} | SCALE_CARDS,
    ],
)
def test_header_parses_each_pixel_scale_convention(cards):
    assert Header("a", (fits.Header(cards),)).pixel_scale == pytest.approx(0.05)


def build_bad_pixel_map(value=0.0, fill_value=1.0):
    pixel_map = np.full(IMAGE.shape, fill_value)
    pixel_map[5, 7] = value
    return pixel_map


LAYOUTS = {
    "drizzled": ("", [("SCI", IMAGE), ("WHT", build_bad_pixel_map()), ("CTX", ONES)]),
    "named": ("[SCI]", [("SCI", IMAGE), ("WHT", build_bad_pixel_map())]),
    "any name": ("", [("F814W", IMAGE), ("WHT", build_bad_pixel_map())]),
    "empty ERR": ("", [("SCI", IMAGE), ("ERR", 0 * ONES), ("WHT", build_bad_pixel_map())]),
    "JWST": (
        "",
        [("SCI", IMAGE), ("ERR", NOISE_RMS), ("DQ", build_bad_pixel_map(1025, 4).astype("u4")), ("VAR_FLAT", 0 * ONES)],
    ),
    "second chip": (
        "[SCI,2]",
        [
            ("SCI", ONES),
            ("ERR", ONES),
            ("SCI", IMAGE, {"EXTVER": 2}),
            ("ERR", NOISE_RMS * build_bad_pixel_map(), {"EXTVER": 2}),
        ],
    ),
    "Euclid": (
        "[VIS_BGSUB]",
        [
            ("NIR_H_BGSUB", ONES),
            ("NIR_H_RMS", ONES),
            ("VIS_BGSUB", IMAGE),
            ("VIS_RMS", NOISE_RMS * build_bad_pixel_map(1e16)),
        ],
    ),
    "HSC": (
        "",
        [
            ("", IMAGE, {"EXTTYPE": "IMAGE"}),
            (
                "",
                build_bad_pixel_map(256, 32).astype("i4"),
                {"EXTTYPE": "MASK", "HIERARCH MP_NO_DATA": 8, "HIERARCH MP_DETECTED": 5},
            ),
            ("", NOISE_RMS**2, {"EXTTYPE": "VARIANCE"}),
        ],
    ),
    "unnamed pairs": (
        "[3]",
        [
            ("", ONES),
            ("", ONES, {"IMAGETYP": "invvar"}),
            ("", IMAGE),
            ("", build_bad_pixel_map(), {"IMAGETYP": "invvar"}),
        ],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_auxiliary_extensions_are_matched_to_their_image(tmp_path, layout):
    selector, extensions = LAYOUTS[layout]
    observation = read_observation(f"{write_fits(tmp_path / 'a.fits', *extensions)}{selector}")
    np.testing.assert_allclose(observation.pixels, IMAGE * build_bad_pixel_map(np.nan), rtol=1e-6)
    assert np.nanmedian(observation.noise / NOISE_RMS) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("names", [("a_drz_sci.fits", "a_drz_wht.fits"), ("b-image-g.fits", "b-invvar-g.fits")])
def test_weight_map_is_read_from_separate_file(tmp_path, names):
    fits.writeto(tmp_path / names[0], IMAGE, fits.Header(SCALE_CARDS))
    fits.writeto(tmp_path / names[1], build_bad_pixel_map())
    assert np.argwhere(~read_observation(tmp_path / names[0]).usable).tolist() == [[5, 7]]


def test_filter_selects_band_and_ambiguous_band_is_rejected(tmp_path):
    cards = {"SURVEY": "LegacySurvey", "BAND0": "g", "BAND1": "r", "PIXSCALE": 0.262}
    cube = fits.PrimaryHDU(np.stack([ONES, IMAGE]), fits.Header(cards))
    weights = fits.ImageHDU(np.stack([ONES, build_bad_pixel_map()]), fits.Header(cards | {"IMAGETYP": "invvar"}))
    fits.HDUList([cube, weights]).writeto(tmp_path / "a.fits")
    observation = read_observation(tmp_path / "a.fits", Stated(filter="r"))
    np.testing.assert_allclose(observation.pixels, 3630.8 * IMAGE * build_bad_pixel_map(np.nan), rtol=1e-4)
    for header_overrides in (Stated(), Stated(filter="z")):
        with pytest.raises(InputError, match="holds 2 images; give its filter, one of g, r"):
            read_observation(tmp_path / "a.fits", header_overrides)


def test_psf_is_selected_by_label_and_ambiguous_psf_is_rejected(tmp_path):
    path = write_fits(tmp_path / "a.fits", ("VIS_FLUX", IMAGE), ("VIS_PSF", build_gaussian_psf(21, 1.2)))
    for header_overrides in (Stated(), Stated(psf=path)):
        np.testing.assert_allclose(read_observation(path, header_overrides).psf, build_gaussian_psf(21, 1.2), atol=1e-7)
    with pytest.raises(InputError, match="holds 2 images"):
        read_psf_image(write_fits(tmp_path / "b.fits", ("A", IMAGE), ("B", build_gaussian_psf(21, 1.2))))


def test_webbpsf_oversampled_extension_is_binned_to_image_pixels(tmp_path):
    oversampled = build_gaussian_psf(100, 2.5)
    binned = oversampled.reshape(25, 4, 25, 4).sum((1, 3))
    extensions = (
        ("OVERSAMP", oversampled, {"PIXELSCL": 0.0125, "OVERSAMP": 4}),
        ("DET_SAMP", binned, {"PIXELSCL": 0.05}),
    )
    hdus = [fits.ImageHDU(pixels, fits.Header(cards), name) for name, pixels, cards in extensions]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "w.fits")
    psf = read_psf_image(tmp_path / "w.fits").to_effective_psf(0.05)
    np.testing.assert_allclose(psf, binned, atol=0.01 * binned.max())


@pytest.mark.parametrize(
    "psf", [build_gaussian_psf(20, 2), 7 * build_gaussian_psf(25, 2)[4:, :-2]], ids=["even", "off centre"]
)
def test_effective_psf_is_odd_centred_and_normalised(psf):
    effective_psf = observe(IMAGE, 0.05, psf=psf).psf
    assert [side_length % 2 for side_length in effective_psf.shape] == [1, 1]
    assert effective_psf[tuple(side_length // 2 for side_length in effective_psf.shape)] == pytest.approx(
        1 / (8 * np.pi), rel=0.01
    )


@pytest.mark.parametrize(
    ("side_length", "scale", "factor", "message"), [(99, 1e-4, 2, "would have no effect"), (1023, 0.05, 16, "256")]
)
def test_psf_outside_size_limits_is_rejected(tmp_path, side_length, scale, factor, message):
    fits.writeto(tmp_path / "p.fits", build_gaussian_psf(side_length, 3).astype("f4"), fits.Header({"PIXSCALE": scale}))
    with pytest.raises(InputError, match=message):
        read_psf_image(tmp_path / "p.fits").to_supersampled_kernel(0.05, factor)


@pytest.mark.parametrize("smoothing_sigma", [0, 0.5, 0.8, 1.3])
def test_noise_estimate_is_robust_to_galaxy_and_cosmic_rays(smoothing_sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(1).standard_normal((240, 240)), smoothing_sigma, mode="wrap")
    noise *= 0.02 / noise.std()
    image = noise + np.pad(GALAXY, 60, "linear_ramp") + 100
    image[::37, ::41] += 5
    rms, correlation = estimate_noise(image)
    assert rms == pytest.approx(0.02, rel=0.06)
    assert correlation == pytest.approx(np.mean(noise[1:] * noise[:-1]) / noise.var(), abs=0.04)


@pytest.mark.parametrize(
    "noise_options",
    [
        {},
        {"electron_rate": 1, "exposure": 2000},
        {"noise": 1.5 * NOISE_RMS},
        {"noise": 0.005 * ONES},
        {"weight": 77 * ONES},
    ],
    ids=["no metadata", "exposure", "overestimated map", "background-only map", "weights"],
)
def test_noise_map_includes_shot_noise_for_any_metadata(noise_options):
    ratio = observe(IMAGE, 0.05, **noise_options).noise / NOISE_RMS
    assert np.median(ratio[RADII < 10]) == pytest.approx(1, abs=0.15)
    assert np.median(ratio[RADII > 50]) == pytest.approx(1, abs=0.06)


def test_noise_map_determines_gain_and_noise_of_noiseless_mock():
    assert observe(IMAGE, 0.05, noise=NOISE_RMS).gain == pytest.approx(2000, rel=0.03)
    np.testing.assert_allclose(observe(GALAXY, 0.05, noise=NOISE_RMS).noise, NOISE_RMS)
    assert not observe(GALAXY, 0.05).usable.any()


WCS_CARDS = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150, "CRVAL2": 2, "CD1_1": -1e-5, "CD2_2": 1e-5}


@pytest.mark.parametrize("suffix", ["fits", "fits.gz", "fits.fz"])
def test_window_matches_full_image_and_wcs(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("halfmode.imaging.containers.LARGE_GZIP_BYTES", 0)
    monkeypatch.setattr("halfmode.imaging.containers.MAX_PIXELS", 2000)
    path, header = tmp_path / f"a.{suffix}", fits.Header(WCS_CARDS | {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-3})
    compressed_hdu = fits.CompImageHDU(IMAGE, header, compression_type="GZIP_1", quantize_level=0)
    fits.HDUList([fits.PrimaryHDU(), compressed_hdu if "fz" in suffix else fits.ImageHDU(IMAGE, header)]).writeto(path)
    with open_image(path) as image:
        observation = image.read_observation(image.get_window((110, 30), 20))
    assert observation.origin == (10, 90)
    np.testing.assert_allclose(observation.pixels, IMAGE[90:, 10:51], rtol=1e-6)
    np.testing.assert_allclose(
        observation.wcs.all_pix2world(20, 20, 0), WCS(fits.Header(WCS_CARDS)).all_pix2world(30, 110, 0)
    )
    with pytest.raises(InputError, match="past the limit"):
        read_observation(path)


def test_gzip_above_decompressed_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("halfmode.imaging.containers.LARGE_GZIP_BYTES", 0)
    monkeypatch.setattr("halfmode.imaging.containers.MAX_DECOMPRESSED_BYTES", 1000)
    (tmp_path / "a.fits.gz").write_bytes(gzip.compress(bytes(10**5)))
    with pytest.raises(InputError, match="gunzip it first"):
        read_observation(tmp_path / "a.fits.gz")


def test_filename_sets_map_role_and_image_is_not_used_as_noise_map(tmp_path):
    for name, pixels in {
        "lens_with_noise.fits": IMAGE,
        "lens_wht.fits": NOISE_RMS**-2,
        "lens_var.fits": NOISE_RMS**2,
    }.items():
        fits.writeto(tmp_path / name, pixels, fits.Header(SCALE_CARDS))
    for noise in (None, tmp_path / "lens_wht.fits", tmp_path / "lens_var.fits"):
        observation = read_observation(tmp_path / "lens_with_noise.fits", Stated(noise=noise))
        assert observation.usable.all()
        assert np.median((observation.noise / NOISE_RMS)[RADII < 10]) == pytest.approx(1, abs=0.2)


def test_masked_pixels_do_not_affect_noise_estimate():
    contaminated = np.where(RADII < 45, IMAGE, 50 * WHITE_NOISE)
    assert np.median((observe(contaminated, 0.05, mask=RADII < 45).noise / NOISE_RMS)[RADII < 45]) == pytest.approx(
        1, abs=0.15
    )


def test_bright_extended_galaxy_does_not_bias_noise_correlation():
    rms, correlation = estimate_noise(3e3 * np.exp(-RADII / 25) + WHITE_NOISE)
    assert rms == pytest.approx(1, rel=0.06)
    assert correlation < 0.06
