"""Measure the CPU time of `lens scan`, including the fit, against one lenstronomy likelihood and by image size.

Requires `HALFMODE_TEST_DATA`.
"""

import time
from dataclasses import replace

import numpy as np
from astropy.io import fits
from lens_mocks import build_simulator
from lenstronomy.Data.imaging_data import ImageData
from lenstronomy.Data.psf import PSF
from lenstronomy.ImSim.image_linear_solve import ImageLinearFit
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from real_lenses import LENS_DIRECTORY, measure_scan, read_csv_rows

# (telescope, image pixels per side, PSF pixels per side or None for the instrument's PSF)
SIZES = ("euclid", 60, None), ("hst", 120, None), ("hst", 400, None), ("hst", 400, 101), ("jwst", 150, None)


def measure_likelihood_seconds(directory):
    """Measure one lenstronomy likelihood with 190 shapelets, on 100×100 pixels with 2×2 supersampling."""
    image, noise, psf = (fits.getdata(directory / f"{name}.fits").astype(float) for name in ("image", "noise", "psf"))
    coordinate_kwargs = {"ra_at_xy_0": -2.5, "dec_at_xy_0": -2.5, "transform_pix2angle": 0.05 * np.eye(2)}
    model = ImageLinearFit(
        ImageData(image[50:150, 50:150], noise_map=noise[50:150, 50:150], **coordinate_kwargs),
        PSF(psf_type="PIXEL", kernel_point_source=psf / psf.sum()),
        LensModel(["EPL"]),
        LightModel(["SHAPELETS"]),
        kwargs_numerics={"supersampling_factor": 2},
    )
    centre, durations = {"center_x": 0, "center_y": 0}, []
    for _ in range(4):
        start = time.process_time()
        model.likelihood_data_given_model(
            [{"theta_E": 1.2, "gamma": 2, "e1": 0.1, "e2": 0, **centre}], [{"n_max": 18, "beta": 0.15, **centre}]
        )
        durations.append(time.process_time() - start)
    return min(durations)


def measure_slacs_seconds(row):
    map_paths = {name: LENS_DIRECTORY / "slacs42" / row[name] for name in ("noise", "psf")}
    return measure_scan(LENS_DIRECTORY / "slacs42" / row["image"], pixel_scale=0.05, **map_paths)[1]


def add_psf_wings(observation, psf_size):
    """Move 10% of the PSF's flux into wings that cover `psf_size` × `psf_size` pixels."""
    wings = (4 + ((np.indices((psf_size, psf_size)) - psf_size // 2) ** 2).sum(0)) ** -1.5
    return replace(
        observation,
        psf=0.9 * np.pad(observation.psf, (psf_size - len(observation.psf)) // 2) + 0.1 * wings / wings.sum(),
    )


def measure_synthetic_seconds(telescope, pixels_per_side, psf_size):
    lenses = build_simulator(telescope, "validation", 1, **{"instrument.pixels": pixels_per_side}).observations(
        range(3)
    )
    return np.median(
        [measure_scan(add_psf_wings(observation, psf_size) if psf_size else observation)[1] for observation in lenses]
    )


if __name__ == "__main__":
    lenses = read_csv_rows(LENS_DIRECTORY / "slacs42" / "lenses.csv")[::6]
    measure_slacs_seconds(lenses[0])  # warm-up, to exclude kernel loading from the timings
    scan_seconds = np.median(list(map(measure_slacs_seconds, lenses)))
    likelihood_seconds = measure_likelihood_seconds(LENS_DIRECTORY / "slacs42" / lenses[0]["name"])
    print(
        f"The median SLACS lens takes {scan_seconds:.2f} s, "
        f"or {scan_seconds / likelihood_seconds:.1f} likelihoods of {likelihood_seconds:.3f} s."
    )
    for size in SIZES:
        print(size, f"{measure_synthetic_seconds(*size):.1f} s", flush=True)
