"""Tests that a PSF and a noise map give the same `Observation` however they are stored. All images are synthetic."""

import numpy as np
import pytest
from astropy.io import fits

from halfmode import InputError
from halfmode.imaging.observation import observe
from halfmode.imaging.psf_models import read_psf_image
from halfmode.imaging.reader import Stated, open_image, read_observation
from halfmode.runtime.progress import warn_once

PIXEL_SCALE, EXPOSURE = 0.05, 2000
RADII = np.hypot(*np.mgrid[-40:41, -40:41])
LENS = 3 / (1 + (RADII / 4) ** 2) + np.exp(-((RADII - 24) ** 2) / 4)
NOISE_RMS = np.sqrt(0.005**2 + LENS / EXPOSURE)
IMAGE = LENS + NOISE_RMS * np.random.default_rng(0).standard_normal(LENS.shape)
NORTH_UP = np.diag([-1.0, 1.0])


def build_axes(angle, is_mirrored=False):
    """Return the unit sky vectors of the column and row axes, as matrix columns."""
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return rotation @ (np.eye(2) if is_mirrored else NORTH_UP)


def build_wcs_cards(axes, pixel_scale=PIXEL_SCALE):
    cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150.0, "CRVAL2": 2.0, "CRPIX1": 41, "CRPIX2": 41}
    return cards | {f"CD{i + 1}_{j + 1}": value * pixel_scale / 3600 for (i, j), value in np.ndenumerate(axes)}


def sample_psf(axes=NORTH_UP, oversampling=1, side_length=25, offset=(0, 0), width=1.0):
    """Sample an analytic effective PSF that has no mirror or rotational symmetry: an ellipse with an offset ghost."""
    indices = np.arange(side_length) - (side_length - 1) / 2
    pixels = np.meshgrid(indices - offset[0], indices - offset[1])
    east, north = np.tensordot(axes, pixels, 1) / (oversampling * width)
    psf = np.exp(-(east**2) / 2.6 - north**2 / 5) + 0.05 * np.exp(-((east - 6.5) ** 2 + (north - 4) ** 2) / 4)
    return psf / psf.sum()


def assert_same_psf(actual, expected, tolerance=0.02):
    margin = (len(actual) - len(expected)) // 2
    actual, expected = np.pad(actual, max(-margin, 0)), np.pad(expected, max(margin, 0))
    np.testing.assert_allclose(actual, expected, atol=tolerance * expected.max())


def write_fits(path, primary_cards=(), **extensions):
    """Each extension is (pixels, cards)."""
    hdus = [fits.ImageHDU(pixels, fits.Header(cards), name) for name, (pixels, cards) in extensions.items()]
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary_cards)), *hdus]).writeto(path, overwrite=True)
    return path


def read_with_psf(tmp_path, psf, cards):
    image_path = write_fits(tmp_path / "a.fits", SCI=(IMAGE, build_wcs_cards(NORTH_UP)))
    return read_observation(image_path, Stated(psf=write_fits(tmp_path / "p.fits", PSF=(psf, cards))))


NOISE_MAPS = [
    ("ERR", NOISE_RMS, "ELECTRONS/S"),
    ("ERR", NOISE_RMS * EXPOSURE, "ELECTRONS"),
    ("VAR", (NOISE_RMS * EXPOSURE) ** 2, "electron2"),
    ("ERR", NOISE_RMS**2, "electron2 s-2"),
    ("ERR", NOISE_RMS**-2, "s2 electron-2"),
    ("ERR", NOISE_RMS * 153, ""),
    ("ERR", NOISE_RMS * 1e12, "furlongs"),
    ("VAR", NOISE_RMS**2 * 1e-14, ""),
]


@pytest.mark.parametrize("seed", range(24))
def test_observation_is_independent_of_psf_geometry_and_noise_unit(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rotation_count, is_transposed = rng.integers(4), rng.random() < 0.5

    def store(pixels):
        return np.rot90(pixels.T if is_transposed else pixels, rotation_count)

    columns, rows = map(store, np.meshgrid(*[np.arange(2)] * 2))
    to_original_axes = np.array([[grid[0, 1] - grid[0, 0], grid[1, 0] - grid[0, 0]] for grid in (columns, rows)])
    original_axes = build_axes(rng.uniform(0, 2 * np.pi), rng.random() < 0.5)
    image_axes = original_axes @ to_original_axes
    if seed % 3:
        psf_axes, oversampling = build_axes(rng.uniform(0, 2 * np.pi), rng.random() < 0.5), rng.uniform(1, 4)
        psf_cards = build_wcs_cards(psf_axes, PIXEL_SCALE / oversampling)
    else:
        psf_axes, oversampling = image_axes, int(rng.integers(1, 5))
        psf_cards = {"OVERSAMP": oversampling}
    psf = sample_psf(psf_axes, oversampling, int(27 * oversampling) + rng.integers(2), rng.uniform(-1.5, 1.5, 2))
    label, noise_map, unit = NOISE_MAPS[seed % len(NOISE_MAPS)]
    path = write_fits(
        tmp_path / "a.fits",
        {"EXPTIME": EXPOSURE},
        SCI=(store(IMAGE), build_wcs_cards(image_axes) | {"BUNIT": "ELECTRONS/S"}),
        PSF=(7 * psf, psf_cards),
        **{label: (store(noise_map), {"BUNIT": unit})},
    )
    observation = read_observation(path)
    reference = observe(IMAGE, PIXEL_SCALE, noise=NOISE_RMS, electron_rate=1, exposure=EXPOSURE)
    np.testing.assert_allclose(observation.pixels, store(reference.pixels), rtol=1e-6)
    np.testing.assert_allclose(observation.noise, store(reference.noise), rtol=0.002)
    assert_same_psf(observation.psf, store(sample_psf(original_axes)))


@pytest.mark.parametrize(
    "cards",
    [
        {"OVERSAMP": 2},
        {"DET_SAMP": 2},
        {"PSF_SAMP": 0.5},
        {"PIXSCALE": 0.025, "OVERSAMP": 2},
        {"OVERSAMP": 4, "FOV": 1.3, "FOVPIXEL": 13, "NUM_PSFS": 1},  # detector pixels of 0.1″, drizzled to 0.05″
        {"PIXELSCL": 0.025, "OVERSAMP": 2, "NUM_PSFS": 1},
        {"CDELT1": 0.025 / 3600, "CDELT2": 0.025 / 3600},  # a scale with no orientation
    ],
    ids=" ".join,
)
def test_oversampling_keywords_set_psf_scale(tmp_path, cards):
    psf = sample_psf(oversampling=2, side_length=50)[None]
    assert_same_psf(read_with_psf(tmp_path, psf, cards).psf, sample_psf(), 0.005)


def test_psf_extension_does_not_inherit_image_wcs(tmp_path):
    image = fits.PrimaryHDU(IMAGE, fits.Header(build_wcs_cards(NORTH_UP)))
    for cards in ({"PIXSCALE": 0.025}, {"OVERSAMP": 2}):
        psf = fits.ImageHDU(sample_psf(oversampling=2, side_length=51), fits.Header(cards), "PSF")
        fits.HDUList([image, psf]).writeto(tmp_path / "a.fits", overwrite=True)
        assert_same_psf(read_observation(tmp_path / "a.fits").psf, sample_psf(), 0.005)


def test_psf_with_latitude_as_first_axis_is_oriented(tmp_path):
    axes = build_axes(0.7)
    cards = build_wcs_cards(axes[::-1]) | {"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CRVAL1": 2.0, "CRVAL2": 150.0}
    assert_same_psf(read_with_psf(tmp_path, sample_psf(axes), cards).psf, sample_psf())


@pytest.mark.parametrize(
    ("psf", "cards", "message"),
    [
        (sample_psf(), {"PIXSCALE": 0.05, "OVERSAMP": 2}, "sampling is ambiguous.*OVERSAMP"),
        (sample_psf(), build_wcs_cards(NORTH_UP) | {"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN"}, "GLON and RA"),
        (np.tile(sample_psf(), (3, 3)), {}, "9 separate peaks"),
        (np.hstack([sample_psf(), sample_psf(width=1.3)]), {"STMPSIZE": 25}, "many different PSFs.*STMPSIZE"),
        (np.stack([sample_psf(), sample_psf(width=1.3)]), {}, "many different PSFs, as a cube"),
    ],
    ids=["sampling", "frame", "unlabelled grid", "grid", "cube"],
)
def test_ambiguous_psf_is_rejected(tmp_path, psf, cards, message):
    with pytest.raises(InputError, match=message):
        read_with_psf(tmp_path, psf, cards)


def test_psf_geometry_that_needs_the_image_is_reported(tmp_path, caplog):
    with pytest.raises(InputError, match="OVERSAMP implies an oversampling of 2"):
        read_psf_image(write_fits(tmp_path / "p.fits", PSF=(sample_psf(), {"OVERSAMP": 2})))
    warn_once.cache_clear()
    psf = sample_psf(), build_wcs_cards(build_axes(1))
    read_observation(write_fits(tmp_path / "a.fits", SCI=(IMAGE, {"PIXSCALE": 0.05}), PSF=psf))
    assert "orientation is ambiguous" in caplog.text


def test_grid_of_equal_stamps_gives_one_stamp(tmp_path):
    grid = np.tile(sample_psf(), (3, 3))
    grid[50:, 25:] = 0
    assert_same_psf(read_with_psf(tmp_path, grid, {"STMPSIZE": 25}).psf, sample_psf(), 0.005)


@pytest.mark.parametrize("first_pixel", [0, 1])
def test_stamp_nearest_to_window_is_selected(tmp_path, first_pixel):
    stamps = [sample_psf(), sample_psf(width=1.2)]
    image_path = write_fits(tmp_path / "a.fits", SCI=(IMAGE, build_wcs_cards(NORTH_UP)))
    columns = {"RA": [150, 150], "Dec": [1.9996, 2.0004], "x_center": np.add([12, 37], first_pixel)}
    columns["y_center"] = [12 + first_pixel] * 2
    table = fits.BinTableHDU.from_columns([fits.Column(name, "D", array=values) for name, values in columns.items()])
    grid = fits.ImageHDU(np.pad(np.hstack(stamps), (0, 2)), fits.Header({"STMPSIZE": 25}))
    fits.HDUList([fits.PrimaryHDU(), grid, table]).writeto(tmp_path / "p.fits")
    with open_image(image_path, Stated(psf=tmp_path / "p.fits")) as image:
        for row, stamp in zip((15, 65), stamps, strict=True):
            assert_same_psf(image.read_observation(image.get_window((row, 40), 15)).psf, stamp, 0.005)


@pytest.mark.parametrize("factor", [1e-6, 30, 153, 1e6])
def test_gain_is_independent_of_noise_map_scale(factor):
    assert observe(IMAGE, PIXEL_SCALE, noise=factor * NOISE_RMS).gain == pytest.approx(EXPOSURE, rel=0.2)


def test_noise_map_of_noiseless_mock_is_converted_by_its_unit(tmp_path):
    path = write_fits(
        tmp_path / "a.fits",
        {"PIXSCALE": PIXEL_SCALE},
        SCI=(3 / (1 + (RADII / 6) ** 2), {"BUNIT": "nJy"}),
        ERR=(np.full(RADII.shape, 2e-5), {"BUNIT": "uJy"}),
    )
    assert np.median(read_observation(path).noise) == pytest.approx(0.02, rel=0.02)
