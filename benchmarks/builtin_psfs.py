"""Compare the width of the built-in PSFs with real PSFs, and fit `blur_sigma` and `halo_fraction` of each instrument.

    python benchmarks/builtin_psfs.py [--fit]

It reads the real files in HALFMODE_TEST_DATA. `--fit` prints the values for imaging/instruments.toml.
"""

import os
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.optimize import least_squares

from halfmode.imaging.instrument_psf import build_optics_psf
from halfmode.imaging.instrument_table import load_instrument_table
from halfmode.imaging.observation import Observation
from halfmode.imaging.psf_models import read_psf_image
from halfmode.imaging.reader import open_image
from halfmode.lensing.data.instruments import PSF_HALF_WIDTH, build_instrument_psf
from halfmode.lensing.data.tables import read_lens_table

DATA_DIRECTORY = Path(os.environ.get("HALFMODE_TEST_DATA", "../shared/data"))
EUCLID_FILE = "lenses/euclid_q1_102018665.fits"
# (set, path or glob, instrument, filter, pixel scale in arcsec)
PSF_FILES = [
    ("CEERS", "psf/psf-ceers-f606w.fits", "ACS", "F606W", 0.04),
    ("CEERS", "psf/psf-ceers-f814w.fits", "ACS", "F814W", 0.04),
    ("CEERS", "psf/psf-ceers-f105w.fits", "WFC3/IR", "F105W", 0.04),
    ("CEERS", "psf/psf-ceers-f160w.fits", "WFC3/IR", "F160W", 0.04),
    ("COSMOS", "psf/hst_cosmos_effective_psf.fits", "ACS", "F814W", 0.03),
    ("Abell 2744", "galaxy_images/f105w_psf.fits.gz", "WFC3/IR", "F105W", 0.06),
    ("SLACS", "lenses/slacs42/*/psf.fits", "ACS", "F814W", 0.05),
    ("SLACS", "lenses/slacs[02]*/psf.fits", "ACS", "F814W", 0.05),
    ("COSMOS-Web", "lenses/cosmos_web_ring/F277W/psf.fits", "NIRCam", "F277W", 0.06),
    ("COSMOS-Web", "lenses/cosmos_web_ring/F444W/psf.fits", "NIRCam", "F444W", 0.06),
    ("Euclid Q1", f"{EUCLID_FILE}[VIS_PSF]", "VIS", "VIS", 0.1),
    *(("Euclid Q1", f"{EUCLID_FILE}[NIR_{band}_PSF]", "NISP", f"NIR_{band}", 0.1) for band in "YJH"),
]
LENS_TABLES = {"GALLERY": "gallery/lenses.csv", "J0946": "j0946_bands/lenses.csv", "Dinos": "dinos51/all_bands.csv"}
# The (set, filters...) that each instrument is fitted to. All other PSFs are held out.
FITTED_SETS = {
    "ACS": ("CEERS", "F606W"),
    "WFC3/IR": ("CEERS", "F105W"),
    "WFC3/UVIS": ("GALLERY", "F606W"),
    "WFPC2": ("J0946", "F606W"),
    "NIRCam": ("COSMOS-Web", "F277W"),
    "VIS": ("Euclid Q1", "VIS"),
    "NISP": ("Euclid Q1", "NIR_Y", "NIR_J", "NIR_H"),
}


@dataclass(frozen=True)
class RealPsf:
    set_name: str
    instrument: str
    filter: str
    pixel_scale: float
    pixels: np.ndarray

    def build_builtin_psf(self):
        blank = np.zeros((1, 1))
        observation = Observation("", blank, blank, 0, blank, self.pixel_scale)
        return build_instrument_psf(replace(observation, instrument=self.instrument, filter=self.filter))[0]


def iterate_real_psfs():
    for set_name, pattern, instrument, band, pixel_scale in PSF_FILES:
        for path in sorted(DATA_DIRECTORY.glob(pattern)) if "*" in pattern else [DATA_DIRECTORY / pattern]:
            yield RealPsf(set_name, instrument, band, pixel_scale, read_psf_image(path).to_effective_psf(pixel_scale))
    for set_name, table in LENS_TABLES.items():
        for row in read_lens_table(DATA_DIRECTORY / "lenses" / table, {}):
            with open_image(row.image) as image:
                pixels = read_psf_image(row.psf).to_effective_psf(image.pixel_scale)
                yield RealPsf(set_name, image.instrument, image.filter, image.pixel_scale, pixels)


def measure_widths(psf, half_width):
    """Return the square roots of the area above half maximum and of the noise-equivalent area, in a central crop."""
    centre = len(psf) // 2
    psf = psf[centre - half_width : centre + half_width + 1, centre - half_width : centre + half_width + 1]
    upsampled = ndimage.zoom(psf, 9, mode="grid-constant", grid_mode=True)
    # A soft threshold keeps the area differentiable for the fit.
    half_maximum_area = np.clip((upsampled / upsampled.max() - 0.45) / 0.1, 0, 1).sum()
    return np.sqrt([half_maximum_area, psf.sum() ** 2 / (psf**2).sum()])


def compute_width_ratios(model, real):
    half_width = min(len(model), len(real)) // 2
    return measure_widths(model, half_width) / measure_widths(real, half_width)


def fit_optics(optics, psf_groups):
    """Fit (blur_sigma, halo_fraction) to the median width ratios of each of `psf_groups`, which holds one filter."""

    def compute_log_ratios(trial, psfs):
        wavelength, pixel_scale = optics.get_filter_wavelength(psfs[0].filter), psfs[0].pixel_scale
        detector_pixel_scale = optics.get_detector_pixel_scale(None, wavelength)
        model = build_optics_psf(trial, wavelength, detector_pixel_scale, pixel_scale, PSF_HALF_WIDTH)
        return np.median([np.log(compute_width_ratios(model, psf.pixels)) for psf in psfs], axis=0)

    def compute_residuals(parameters):
        trial = optics.model_copy(update=dict(zip(("blur_sigma", "halo_fraction"), parameters, strict=True)))
        return np.concatenate([compute_log_ratios(trial, psfs) for psfs in psf_groups])

    return least_squares(compute_residuals, [0.4, 0.1], bounds=([0, 0], [2, 0.6]), diff_step=0.01, max_nfev=12).x


def main():
    groups = defaultdict(list)
    for psf in iterate_real_psfs():
        groups[psf.instrument, psf.set_name, psf.filter].append(psf)
    if "--fit" in sys.argv:
        for instrument, (set_name, *bands) in FITTED_SETS.items():
            optics = load_instrument_table().instruments[instrument].optics
            blur_sigma, halo_fraction = fit_optics(optics, [groups[instrument, set_name, band] for band in bands])
            print(f"{instrument}: blur_sigma = {blur_sigma:.2f}, halo_fraction = {halo_fraction:.2f}")
        return
    print("Built-in over real width: FWHM and √(noise-equivalent area), as median (range); PSFs within 10% in both")
    for (instrument, set_name, band), psfs in sorted(groups.items()):
        ratios = np.array([compute_width_ratios(psf.build_builtin_psf(), psf.pixels) for psf in psfs])
        summary = "  ".join(f"{np.median(column):.2f} ({column.min():.2f}-{column.max():.2f})" for column in ratios.T)
        passed_count = (abs(ratios - 1) <= 0.1).all(1).sum()
        note = "fitted" if {set_name, band} <= set(FITTED_SETS[instrument]) else ""
        print(f"{instrument:10}{set_name:12}{band:8}{summary}  {passed_count}/{len(psfs)} {note}")


if __name__ == "__main__":
    main()
