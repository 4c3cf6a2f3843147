"""Compare the CPU time and the fitted θ_E of `lens fit` and lenstronomy's particle swarm, on one core.

    python benchmarks/lens_swarm.py [PARTICLES ITERATIONS]

The swarm fits a power law, shear, a Sérsic lens light and shapelets of order 6, to the central 5″, without
supersampling. It starts from θ_E = 1.2 ± 0.3″. Requires `HALFMODE_TEST_DATA`.
"""

import contextlib
import io
import sys
import time

import numpy as np
from astropy.io import fits
from lenstronomy.Workflow.fitting_sequence import FittingSequence
from real_lenses import LENS_DIRECTORY, read_csv_rows

from halfmode import lensing

LENS_NAMES = "J0737+3216", "J0946+1006", "J1630+4520"
HALF_WIDTH_PIXELS, PIXEL_SCALE = 50, 0.05


def build_parameter_lists(*profiles):
    """Build lenstronomy's five kwargs lists from each profile's {name: (initial, sigma, lower, upper) or fixed
    value}.
    """
    free = [{name: value for name, value in profile.items() if isinstance(value, tuple)} for profile in profiles]
    fixed = [
        {name: profile[name] for name in profile.keys() - kwargs}
        for profile, kwargs in zip(profiles, free, strict=True)
    ]
    initial, sigma, lower, upper = (
        [{name: value[index] for name, value in kwargs.items()} for kwargs in free] for index in range(4)
    )
    return [
        [kwargs | fixed_kwargs for kwargs, fixed_kwargs in zip(initial, fixed, strict=True)],
        sigma,
        fixed,
        lower,
        upper,
    ]


def fit_with_swarm(directory, particle_count, iteration_count):
    image, noise, psf = (fits.getdata(directory / f"{name}.fits").astype(float) for name in ("image", "noise", "psf"))
    cutout = (slice(100 - HALF_WIDTH_PIXELS, 101 + HALF_WIDTH_PIXELS),) * 2
    data = {"image_data": image[cutout], "noise_map": noise[cutout], "transform_pix2angle": PIXEL_SCALE * np.eye(2)}
    data |= {"ra_at_xy_0": -HALF_WIDTH_PIXELS * PIXEL_SCALE, "dec_at_xy_0": -HALF_WIDTH_PIXELS * PIXEL_SCALE}
    band = [data, {"psf_type": "PIXEL", "kernel_point_source": psf / psf.sum()}, {"supersampling_factor": 1}]
    shape_priors = dict.fromkeys(("e1", "e2"), (0, 0.1, -0.5, 0.5)) | dict.fromkeys(
        ("center_x", "center_y"), (0, 0.03, -0.2, 0.2)
    )
    shear = dict.fromkeys(("gamma1", "gamma2"), (0, 0.05, -0.3, 0.3)) | {"ra_0": 0, "dec_0": 0}
    source = dict.fromkeys(("center_x", "center_y"), (0, 0.2, -1, 1)) | {"beta": (0.1, 0.05, 0.02, 0.5), "n_max": 6}
    parameters = {
        "lens_model": build_parameter_lists(
            {"theta_E": (1.2, 0.3, 0.4, 2.4), "gamma": (2, 0.1, 1.5, 2.5), **shape_priors}, shear
        ),
        "source_model": build_parameter_lists(source),
        "lens_light_model": build_parameter_lists(
            {"R_sersic": (1.5, 0.5, 0.2, 6), "n_sersic": (4, 1, 1, 8), **shape_priors}
        ),
    }
    models = {
        "lens_model_list": ["EPL", "SHEAR"],
        "source_light_model_list": ["SHAPELETS"],
        "lens_light_model_list": ["SERSIC_ELLIPSE"],
    }
    joint_data = {"multi_band_list": [band], "multi_band_type": "single-band"}
    with contextlib.redirect_stdout(io.StringIO()):
        sequence = FittingSequence(joint_data, models, {}, {}, parameters, verbose=False)
        sequence.fit_sequence(
            [["PSO", {"sigma_scale": 1.0, "n_particles": particle_count, "n_iterations": iteration_count}]]
        )
    return sequence.best_fit()["kwargs_lens"][0]["theta_E"]


def fit_with_halfmode(directory):
    overrides = {"noise": directory / "noise.fits", "psf": directory / "psf.fits", "pixel_scale": PIXEL_SCALE}
    return lensing.fit(directory / "image.fits", overrides=overrides, threads=1)[0].parameters["theta_E"].mean


def format_timed_fit(fit_lens, *arguments):
    """Call `fit_lens`, and format the θ_E that it returns with its CPU time."""
    start = time.process_time()
    return f"{fit_lens(*arguments):.3f}″ in {time.process_time() - start:.1f} s"


if __name__ == "__main__":
    swarm_arguments = [int(argument) for argument in sys.argv[1:]] or [40, 60]
    published = {
        row["name"]: row["bolton_theta_E"] for row in read_csv_rows(LENS_DIRECTORY / "slacs42" / "published.csv")
    }
    np.random.seed(0)  # noqa: NPY002  (the swarm draws from the global generator)
    fit_with_halfmode(LENS_DIRECTORY / "slacs42" / LENS_NAMES[0])  # warm-up, to exclude kernel loading from the timings
    print("| Lens | Bolton et al. 2008 | `lens fit` | The swarm |\n|---|---|---|---|")
    for name in LENS_NAMES:
        directory = LENS_DIRECTORY / "slacs42" / name
        halfmode_text = format_timed_fit(fit_with_halfmode, directory)
        swarm_text = format_timed_fit(fit_with_swarm, directory, *swarm_arguments)
        print(f"| {name} | {published[name]}″ | {halfmode_text} | {swarm_text} |", flush=True)
