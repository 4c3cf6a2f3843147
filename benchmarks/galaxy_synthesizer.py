"""Imaging compared with Synthesizer, on one thread: python benchmarks/galaxy_synthesizer.py DATA [FIGURE.png].

It needs `pip install cosmos-synthesizer`. DATA holds the public files named in docs/galaxy-validation.md.
Synthesizer gets a local grid and filter curve, so nothing is downloaded.
"""

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from galaxies import draw_mock_stars, get_peak_megabytes, measure_cpu_seconds
from scipy.ndimage import gaussian_filter

from halfmode import galaxies
from halfmode.galaxies.images.photometry import load_builtin_band, read_filter
from halfmode.galaxies.plots import add_colour_bar, draw_image
from halfmode.imaging.psf import SIGMA_PER_FWHM
from halfmode.runtime.plotting import create_subplots

OVERSAMPLING, PIXELS, FIELD_KPC = 4, 128, 100.0


def render_with_synthesizer(stars, all_axes, data_directory):
    """Return supersampled images without a PSF, and the CPU seconds of the photometry and of all views."""
    os.environ.setdefault("SYNTHESIZER_DIR", tempfile.mkdtemp())
    from synthesizer.emission_models import IncidentEmission
    from synthesizer.grid import Grid
    from synthesizer.instruments import FilterCollection, PhotometricImager
    from synthesizer.kernel_functions import Kernel
    from synthesizer.particle import Stars
    from unyt import Msun, kpc, yr

    grid = Grid("bc03_r200_grid", grid_dir=str(data_directory / "ssp"), ignore_lines=True)
    curve = np.interp(grid.lam.value, *read_filter(data_directory / "ssp/hst_wfc3_ir_f105w.csv"), 0, 0)
    filters, kernel = FilterCollection(generic_dict={"F105W": curve}, new_lam=grid.lam), Kernel()
    kernel.get_kernel()
    imager = PhotometricImager("camera", filters=filters, resolution=FIELD_KPC / PIXELS / OVERSAMPLING * kpc)
    start = time.process_time()
    synthesizer_stars = Stars(
        initial_masses=stars.masses * Msun,
        ages=np.maximum(stars.ages, 1e5) * yr,
        metallicities=np.maximum(stars.metallicities, 1e-6),
        coordinates=stars.positions * kpc,
        smoothing_lengths=stars.smoothing * kpc,
        centre=np.zeros(3) * kpc,
        redshift=0,
    )
    synthesizer_stars.get_spectra(IncidentEmission(grid, per_particle=True), nthreads=1)
    synthesizer_stars.get_particle_photo_lnu(filters)
    photometry_end, images = time.process_time(), []
    for axes in all_axes:
        synthesizer_stars.coordinates = np.ascontiguousarray(stars.positions @ axes.T) * kpc
        band_images = synthesizer_stars.get_images_luminosity(
            "incident", fov=FIELD_KPC * kpc, instrument=imager, img_type="smoothed", kernel=kernel, nthreads=1
        )
        images.append(np.array(band_images["F105W"].arr).T)
    return images, photometry_end - start, time.process_time() - photometry_end


def convolve_and_bin(supersampled):
    convolved = gaussian_filter(supersampled, 3 * SIGMA_PER_FWHM, mode="nearest")
    return convolved.reshape(PIXELS, OVERSAMPLING, PIXELS, OVERSAMPLING).sum((1, 3))


def read_illustris_stars(path):
    """Read an Illustris star table. It has present-day masses, which both codes treat as initial masses here."""
    rows = np.loadtxt(path)
    frame = galaxies.Frame(hubble=0.704, omega_matter=0.2726, box=75_000)
    return galaxies.Stars.from_code_units(rows[:, :3], *rows[:, 6:].T, frame, name=path.name[:20]).smoothed(1)


def compare_accuracy(data_directory, figure_paths):
    figure, axes = create_subplots(2, 3, (3.0, 2.7))
    for row, path in enumerate(sorted(data_directory.glob("stars/Illustris1_*"))):
        stars = read_illustris_stars(path)
        images = galaxies.image(stars, views=3, overrides={"noise": 0}, threads=1)
        reference_images = [
            convolve_and_bin(image) for image in render_with_synthesizer(stars, images.axes, data_directory)[0]
        ]
        max_difference = max(
            abs(image - reference).sum() / reference.sum()
            for image, reference in zip(images.pixels, reference_images, strict=True)
        )
        wide_field = galaxies.image(stars, overrides={"noise": 0, "pixels": 1024, "pixel_kpc": 2, "oversampling": 2})
        flux_error = wide_field.fluxes[0] / load_builtin_band("F105W", 0).compute_luminosities(stars).sum() - 1
        print(
            f"{stars.name}, {len(stars):,} stars: from Synthesizer {max_difference:.2%}, flux error {flux_error:+.1e}"
        )
        noisy = galaxies.image(replace(stars, initial=False), views=3, threads=1)
        for panel, pixels in zip(axes[3 * row :], noisy.pixels, strict=False):
            axes_image = draw_image(panel, pixels, noisy.optics, 1e28)
        axes[3 * row + 1].set_title(stars.name, fontsize=10)
    add_colour_bar(figure, axes_image, axes, "F105W (erg/s/Hz per pixel)")
    if figure_paths:
        figure.savefig(figure_paths[0], dpi=70)


def compare_speed(data_directory):
    stars = draw_mock_stars(200_000)
    seconds = measure_cpu_seconds(lambda: galaxies.image(stars, views=12, threads=1))
    print(f"halfmode: {seconds:.3f} s, peak memory {get_peak_megabytes():.0f} MB")
    _, photometry_seconds, imaging_seconds = render_with_synthesizer(
        stars, galaxies.image(stars, views=12, threads=1).axes, data_directory
    )
    print(
        f"Synthesizer: {photometry_seconds:.1f} s of luminosities and {imaging_seconds:.1f} s of views, "
        f"{get_peak_megabytes():.0f} MB"
    )
    print(f"{(photometry_seconds + imaging_seconds) / seconds:.0f} times as long")


if __name__ == "__main__":
    compare_speed(Path(sys.argv[1]))
    compare_accuracy(Path(sys.argv[1]), sys.argv[2:])
