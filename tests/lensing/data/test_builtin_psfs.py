"""Tests of the built-in PSFs against real ones, and of the wavelength and detector that a header selects."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits

from halfmode.imaging.observation import observe
from halfmode.imaging.psf_models import read_psf_image
from halfmode.imaging.reader import Stated, read_observation
from halfmode.lensing.data.instruments import build_instrument_psf

IMAGE = np.random.default_rng(0).standard_normal((20, 20))


def compute_width(psf, half_width=12):
    """Compute the square root of the noise-equivalent area of the central pixels."""
    core = psf[(slice(len(psf) // 2 - half_width, len(psf) // 2 + half_width + 1),) * 2]
    return core.sum() / np.sqrt((core**2).sum())


@pytest.mark.parametrize(
    ("path", "instrument", "band", "pixel_scale"),
    [
        ("psf/psf-ceers-f606w.fits", "ACS", "F606W", 0.04),
        ("psf/psf-ceers-f814w.fits", "ACS", "F814W", 0.04),
        ("psf/psf-ceers-f105w.fits", "WFC3", "F105W", 0.04),
        ("psf/psf-ceers-f160w.fits", "WFC3/IR", "F160W", 0.04),
        ("galaxy_images/f105w_psf.fits.gz", "WFC3/IR", "F105W", 0.06),
        ("lenses/cosmos_web_ring/F277W/psf.fits", "NIRCam", "F277W", 0.06),
        ("lenses/cosmos_web_ring/F444W/psf.fits", "NIRCam", "F444W", 0.06),
        *((f"lenses/euclid_q1_102018665.fits[NIR_{band}_PSF]", "NISP", f"NIR_{band}", 0.1) for band in "YJH"),
    ],
)
def test_builtin_psf_has_width_of_real_psf(real_data, path, instrument, band, pixel_scale):
    psf, _ = build_instrument_psf(observe(IMAGE, pixel_scale, instrument=instrument, filter=band))
    real_psf = read_psf_image(real_data / path).to_effective_psf(pixel_scale)
    assert compute_width(psf) == pytest.approx(compute_width(real_psf), rel=0.1)


def build_psf_from_header(tmp_path, cards, **overrides):
    fits.writeto(tmp_path / "a.fits", IMAGE, fits.Header(cards | {"PIXSCALE": 0.04}), overwrite=True)
    return build_instrument_psf(read_observation(tmp_path / "a.fits", Stated(**overrides)))


@pytest.mark.parametrize(
    ("cards", "overrides", "expected"),
    [
        ({"INSTRUME": "WFC3", "FILTER": "F105W"}, {}, "WFC3/IR at 1.05 µm"),
        ({"INSTRUME": "WFC3"}, {"filter": "f098m"}, "WFC3/IR at 0.98 µm"),
        ({"FILTER": "F125W"}, {"instrument": "wfc3"}, "WFC3/IR at 1.25 µm"),
        ({"INSTRUME": "WFC3", "FILTER": "F350LP"}, {}, "WFC3/UVIS at 0.587 µm"),
        ({"INSTRUME": "WFC3", "FILTER": "F200LP", "PHOTPLAM": 5200.0}, {}, "WFC3/UVIS at 0.52 µm"),
        ({"INSTRUME": "ACS", "FILTER": "F814W", "PHOTPLAM": 4300.0}, {}, "ACS at 0.43 µm"),
        ({"INSTRUME": "ACS", "FILTER": "F606W", "PHOTPLAM": 5921.0}, {"filter": "F435W"}, "ACS at 0.435 µm"),
        ({"INSTRUME": "ACS", "FILTER": "F814W", "PHOTPLAM": 8045.0}, {}, "hst-acs-f814w"),
        ({"INSTRUME": "NIRCAM", "FILTER": "F150W2", "PHOTPLAM": 0.0}, {}, "NIRCam at 1.67 µm"),
        ({"FILTER": "F200W"}, {}, "NIRCam at 2 µm"),
        ({"FILTER": "NIR_Y"}, {}, "NISP at 1.08 µm"),
        ({"FILTER": "F184"}, {"instrument": "WFI"}, "WFI at 1.84 µm"),
    ],
)
def test_header_selects_instrument_and_wavelength(tmp_path, cards, overrides, expected):
    assert build_psf_from_header(tmp_path, cards, **overrides)[1].endswith(expected)


def test_detector_sets_pixel_response(tmp_path):
    cards = {"INSTRUME": "NICMOS", "FILTER": "F110W"}
    fine, coarse = (compute_width(build_psf_from_header(tmp_path, cards | {"CAMERA": camera})[0]) for camera in (1, 3))
    assert coarse > 1.5 * fine


def test_sharp_psf_is_compared_with_diffraction_limit():
    observation = observe(IMAGE, 0.05, instrument="ACS", filter="F435W")
    typical_psf, _ = build_instrument_psf(observation)
    assert "a model of" in build_instrument_psf(replace(observation, psf=typical_psf))[1]
    assert (
        "diffraction limit"
        in build_instrument_psf(replace(observation, psf=typical_psf**3 / (typical_psf**3).sum()))[1]
    )
