"""Tests of quality flags, astrocut and Roman files, and DS9 regions, on synthetic files."""

import sys

import asdf
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

from halfmode import InputError
from halfmode.imaging import extensions
from halfmode.imaging.ds9_regions import read_region_positions
from halfmode.imaging.reader import Stated, list_input_files, open_image, read_observation
from halfmode.runtime.progress import warn_once

IMAGE = np.random.default_rng(0).standard_normal((60, 80))
ROWS, COLUMNS = np.indices(IMAGE.shape)
WCS_CARDS = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150.0, "CRVAL2": 2.0, "CRPIX1": 11, "CRPIX2": 21}
WCS_CARDS |= {"CD1_1": -0.03 / 3600, "CD1_2": 0.04 / 3600, "CD2_1": 0.04 / 3600, "CD2_2": 0.03 / 3600}
IMAGE_WCS = WCS(fits.Header(WCS_CARDS))


def write_fits(path, *image_hdus, **primary_cards):
    fits.HDUList([fits.PrimaryHDU(header=fits.Header({"PIXSCALE": 0.05} | primary_cards)), *image_hdus]).writeto(path)
    return path


def find_excluded_bits(tmp_path, label, primary_cards, flag_cards=()):
    flags = np.zeros(IMAGE.shape, np.uint16)
    flags[5, :16] = 1 << np.arange(16)
    hdus = fits.ImageHDU(IMAGE, name="SCI"), fits.ImageHDU(flags, fits.Header(flag_cards), label)
    return set(np.nonzero(~read_observation(write_fits(tmp_path / "a.fits", *hdus, **primary_cards)).usable)[1])


@pytest.mark.parametrize(
    ("label", "cards", "excluded_values", "retained_values"),
    [
        ("DQ", {"INSTRUME": "ACS"}, [4, 16, 256, 4096, 8192], [64]),
        ("DQ", {"INSTRUME": "WFC3", "DETECTOR": "UVIS"}, [4, 256, 2048, 8192, 32768], [64]),
        ("DQ", {"INSTRUME": "WFC3", "FILTER": "F160W"}, [4, 32, 256, 4096], [2048, 8192]),
        ("DQ", {"INSTRUME": "WFPC2"}, [2, 8, 512], [1024]),
        ("DQ", {"INSTRUME": "NICMOS"}, [32, 64], [512, 1024]),
        ("DQ", {"TELESCOP": "HST", "INSTRUME": "STIS"}, [4, 16, 256], [64]),
        ("DQ", {"INSTRUME": "NIRCAM"}, [1], [2, 4, 16, 256, 4096]),
        ("FLG", {"FILTER": "VIS"}, [1], [2, 64, 512]),
        ("MSK", {"INSTRUME": "DECam"}, [1, 2, 16, 1024], [32, 2048]),
    ],
)
def test_flags_follow_instrument_convention(tmp_path, label, cards, excluded_values, retained_values):
    values = {1 << bit for bit in find_excluded_bits(tmp_path, label, cards)}
    assert values >= set(excluded_values)
    assert not values & set(retained_values)


@pytest.mark.parametrize(
    "cards",
    [
        {"MP_SAT": 3, "HIERARCH MP_NO_DATA": 0, "HIERARCH MP_DETECTED": 5},
        {"MSKN0000": "NO_DATA", "MSKM0000": 1, "MSKN0003": "SATURATED", "MSKM0003": 8, "MSKN0005": "DETECTED"},
        {"MSKN0000": "NO_DATA", "MSKN0003": "SATURATED"},
    ],
)
def test_mask_planes_are_read_from_header(tmp_path, cards):
    assert find_excluded_bits(tmp_path, "MASK", {}, cards) == {0, 3}


@pytest.mark.parametrize(("label", "expected"), [("DQ", {0}), ("MASK", set())])
def test_unknown_flag_convention_is_reported(tmp_path, caplog, label, expected):
    warn_once.cache_clear()
    assert find_excluded_bits(tmp_path, label, {}) == expected
    assert "unknown convention" in caplog.text


@pytest.mark.parametrize(
    ("keyword", "names"), [("O_EXT_NM", ("SCI", "WHT")), ("ORIG_FLE", ("a_sci.fits", "a_wht.fits"))]
)
@pytest.mark.parametrize("selector", ["", "[1]", "[SCI]", "[CUTOUT]"])
def test_astrocut_weight_map_is_read(tmp_path, keyword, names, selector):
    weight = np.where(COLUMNS < 40, 1, 0.04) * (ROWS > 1)
    planes = IMAGE * np.where(COLUMNS < 40, 1, 5), weight
    hdus = [
        fits.ImageHDU(plane, fits.Header({keyword: name}), "CUTOUT") for plane, name in zip(planes, names, strict=True)
    ]
    observation = read_observation(f"{write_fits(tmp_path / 'a.fits', *hdus)}{selector}")
    assert (~observation.usable).sum() == 160
    assert [np.nanmedian(half) for half in np.hsplit(observation.noise, 2)] == pytest.approx([1, 5], rel=0.08)


def write_roman_file(path, meta, **arrays):
    asdf.AsdfFile({"roman": {"meta": meta, "data": IMAGE.astype("f4"), **arrays}}).write_to(path)
    return path


def test_roman_coadd_is_read_with_its_wcs_and_flux_scale(tmp_path):
    wcsinfo = {"ra_ref": 150.0, "dec_ref": 2.0, "x_ref": 10, "y_ref": 20, "pixel_scale_ref": 0.05 / 3600}
    wcsinfo |= {"rotation_matrix": [[-0.6, 0.8], [0.8, 0.6]], "image_shape": [80, 60]}
    meta = {"wcsinfo": wcsinfo, "instrument": {"optical_element": "F158"}, "coadd_info": {"exposure_time": 600.0}}
    arrays = {"err": (ROWS > 0).astype("f2"), "context": np.ones((1, 60, 80), "u4")}
    observation = read_observation(write_roman_file(tmp_path / "a.asdf", meta, **arrays))
    assert (observation.instrument, observation.filter, observation.exposure) == ("WFI", "F158", 600)
    assert (~observation.usable).sum() == 80
    np.testing.assert_allclose(observation.pixels[1:], IMAGE[1:] * 1e15 * np.radians(0.05 / 3600) ** 2, rtol=1e-5)
    assert observation.wcs.pixel_to_world(3, 50).separation(IMAGE_WCS.pixel_to_world(3, 50)).arcsec < 1e-6
    wcsinfo["image_shape"] = [5000, 5000]
    cutout = read_observation(write_roman_file(tmp_path / "cutout.asdf", meta))
    assert (cutout.wcs, cutout.pixel_scale) == (None, pytest.approx(0.05))


def test_roman_exposure_is_read_with_its_flags_and_flux_scale(tmp_path):
    meta = {"photometry": {"conversion_megajanskys": 0.5, "pixel_area": 2.8e-13}}
    flags = np.where(ROWS == 0, 1, 4).astype("u4")
    observation = read_observation(write_roman_file(tmp_path / "a.asdf", meta, dq=flags))
    assert observation.pixel_scale == pytest.approx(0.109, abs=0.001)
    np.testing.assert_allclose(observation.pixels, np.where(ROWS == 0, np.nan, IMAGE * 140), rtol=1e-5)


def test_roman_tags_need_no_extension_package(tmp_path):
    path = write_roman_file(tmp_path / "a.asdf", {})
    tag = b"roman: !<asdf://stsci.edu/datamodels/roman/tags/wfi_mosaic-1.4.0>"
    path.write_bytes(path.read_bytes().split(b"#ASDF BLOCK INDEX")[0].replace(b"roman:", tag))
    assert read_observation(path, Stated(pixel_scale=0.05)).pixels.shape == IMAGE.shape


def test_unreadable_asdf_file_names_the_remedy(tmp_path, monkeypatch):
    asdf.AsdfFile({"data": IMAGE}).write_to(tmp_path / "other.asdf")
    with pytest.raises(InputError, match=r"no roman\.data; save the image as FITS"):
        read_observation(tmp_path / "other.asdf")
    asdf.AsdfFile({"roman": {"data": IMAGE}}).write_to(tmp_path / "exploded.asdf", all_array_storage="external")
    with pytest.raises(InputError, match="implode"):
        read_observation(tmp_path / "exploded.asdf")
    path = write_roman_file(tmp_path / "truncated.asdf", {})
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"truncated\.asdf"):
        read_observation(path, Stated(pixel_scale=0.05))
    monkeypatch.setitem(sys.modules, "asdf", None)
    with pytest.raises(InputError, match=r"install halfmode\[asdf\]"):
        read_observation(path)


@pytest.mark.parametrize(
    ("contents", "message"), [(b"\x89PNG", "in PNG format"), (b"<html>", "HTML"), (b"text", "FITS header")]
)
def test_other_formats_are_named(tmp_path, contents, message):
    (tmp_path / "a.fits").write_bytes(contents * 999)
    with pytest.raises(InputError, match=message):
        read_observation(tmp_path / "a.fits")


def test_input_files_are_exactly_the_opened_files(tmp_path, monkeypatch):
    paths = {name: tmp_path / f"a_{name}.fits" for name in ("sci", "wht", "rms", "psf", "mask")}
    for name, path in paths.items():
        fits.writeto(path, {"sci": IMAGE, "psf": np.ones((3, 3))}.get(name, np.ones(IMAGE.shape)))
    opened_paths, open_hdus = set(), extensions.open_validated_hdus
    monkeypatch.setattr(extensions, "open_validated_hdus", lambda path: opened_paths.add(path) or open_hdus(path))
    overrides = Stated(noise=paths["rms"], psf=paths["psf"], mask=paths["mask"], mask_use=True, pixel_scale=0.05)
    read_observation(paths["sci"], overrides)
    assert opened_paths == set(list_input_files(paths["sci"], overrides).values()) == set(paths.values())


def read_with_regions(tmp_path, text, mask_use=False, cards=WCS_CARDS):
    """Read the window of rows 10 to 50 and columns 20 to 60, with the region file `text` as the mask."""
    fits.writeto(tmp_path / "a.fits", IMAGE, fits.Header(cards), overwrite=True)
    (tmp_path / "a.reg").write_text(f"# Region file format: DS9 version 4.1\r\nglobal color=green\r\n{text}\r\n")
    with open_image(tmp_path / "a.fits", Stated(mask=tmp_path / "a.reg", mask_use=mask_use)) as image:
        return image.read_observation(image.get_window((30, 40), 20))


def format_sky_position(column, row, frame="icrs"):
    return IMAGE_WCS.pixel_to_world(column, row).transform_to(frame).to_string(precision=9).replace(" ", ",")


DISTANCES = np.hypot(COLUMNS - 35, ROWS - 25)[10:51, 20:61]


@pytest.mark.parametrize(
    ("text", "mask_use", "expected"),
    [
        ("image\ncircle(36,26,5.5)\n# text(3,3) text={a note}", False, DISTANCES > 5.5),
        ("physical\ncircle(36,26,5.5)", True, DISTANCES < 5.5),
        ("image\npoint(36,26)", False, DISTANCES > 0),
        ("image\ncircle(36,26,9.5)\n-circle(36,26,5.5)", True, (DISTANCES > 5.5) & (DISTANCES < 9.5)),
        ("image\nannulus(36,26,5.5,9.5)", True, (DISTANCES > 5.5) & (DISTANCES < 9.5)),
        ("image\n-circle(36,26,5.5)", False, DISTANCES > 5.5),
        ("image\npolygon(0,0,30.5,0,30.5,99,0,99)", True, COLUMNS[10:51, 20:61] < 30),
        (f'fk5\ncircle({format_sky_position(35, 25, "fk5")},0.275")', False, DISTANCES > 5.5),
        (f'galactic\ncircle({format_sky_position(35, 25, "galactic")},0.275")', False, DISTANCES > 5.5),
    ],
    ids=["image", "physical", "point", "hole", "annulus", "excluded only", "polygon", "fk5", "galactic"],
)
def test_region_file_is_read_as_mask(tmp_path, text, mask_use, expected):
    np.testing.assert_array_equal(read_with_regions(tmp_path, text, mask_use).mask, expected)


@pytest.mark.parametrize(
    ("text", "cards", "message"),
    [
        ('icrs\ncircle(150,2,1")', {"PIXSCALE": 0.05}, "has no WCS"),
        ("physical\ncircle(36,26,5)", WCS_CARDS | {"LTV1": -100}, "physical coordinates"),
        ("image\ncircle(36,26,5)\npanda(36,26,0,360,4,1,2,1)", WCS_CARDS, "panda"),
        ("image\ncircle(36,x,5)", WCS_CARDS, "cannot be read as a DS9 region file"),
        ("image\nline(1,1,9,9)", WCS_CARDS, "no area"),
        ("image", WCS_CARDS, "contains no regions"),
    ],
)
def test_unusable_region_file_is_rejected(tmp_path, text, cards, message):
    with pytest.raises(InputError, match=message):
        read_with_regions(tmp_path, text, cards=cards)


def test_region_positions_are_in_pixels_of_cutout(tmp_path):
    text = f'image\npoint(36.5,26) # point=cross\nicrs\ncircle({format_sky_position(50, 12.25)},0.1")'
    observation = read_with_regions(tmp_path, text)
    np.testing.assert_allclose(
        read_region_positions(tmp_path / "a.reg", observation), [[15.5, 15], [30, 2.25]], atol=1e-3
    )
    (tmp_path / "b.reg").write_text("image\npoint(36,26)\npoint(2,2)")
    with pytest.raises(InputError, match="region 2 lies outside"):
        read_region_positions(tmp_path / "b.reg", observation)
