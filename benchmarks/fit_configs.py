"""Fit real lenses that the defaults get wrong or reject, with and without a fit config.

Usage: python benchmarks/fit_configs.py [--configured-only] [NAME...]. HALFMODE_TEST_DATA is the data directory.
"""

import os
import sys
import tomllib
from pathlib import Path

from halfmode.lensing import load_fit_config
from halfmode.lensing.data.inputs import iterate_lens_inputs
from halfmode.lensing.modelling.single_lens import fit_lens_input

# (sample, name, published θ_E in arcsec, config). The positions were read from the lens-subtracted images.
CASES = [
    ("gallery", "J0029+2544", 1.34, "positions.images = [[0.2, 1.2], [1.4, 0.05], [-1.2, -0.9]]"),
    ("slacs42", "J0936+0913", 1.09, "satellites = [{center_x = 1.55, center_y = 0.68, light_radius = 0.5}]"),
    ("dinos51", "SDSSJ0936+0913_F606W", 1.10, "satellites = [{center_x = -1.2, center_y = -1.15, light_radius = 0.5}]"),
    (
        "slacs42",
        "J0157-0056",
        0.79,
        "positions.images = [[0.1, -1.1], [0.2, 0.75]]\nmask.radius = 1.9\nlens.theta_E = {uniform = [0.7, 1.3]}",
    ),
    ("dinos51", "SDSSJ1352+3216_F814W", 1.69, "source.assume_lensed = true"),
    (
        "slacs42",
        "J1451-0239",
        1.04,
        "positions.images = [[-0.5, 0.65], [0.75, -0.95]]\nmask.radius = 1.6\nsource.assume_lensed = true",
    ),
    (
        "gallery",
        "J0237-0641",
        0.65,
        "positions.images = [[0.55, 0.18], [-0.62, -0.35]]\nmask.radius = 1.2\n"
        "source = {assume_lensed = true, allow_unresolved = true}",
    ),
    (
        "dinos51",
        "SL2SJ0226-0406_F606W",
        1.29,
        "positions.images = [[1.25, 0.35], [-1.15, -0.6]]\nsource.assume_lensed = true",
    ),
]


def main(arguments):
    names = [argument for argument in arguments if not argument.startswith("--")]
    for sample, name, published_theta_E, text in CASES:
        if names and name not in names:
            continue
        table = Path(os.environ["HALFMODE_TEST_DATA"], "lenses", sample, "lenses.csv")
        lens_input = next(item for item in iterate_lens_inputs([table], {}) if item.name == name)
        for config_text in [text] if "--configured-only" in arguments else ["", text]:
            fit = fit_lens_input(lens_input, load_fit_config(tomllib.loads(config_text)))
            theta_E = f"{fit.parameters['theta_E']:.3f}" if fit.parameters else "none"
            print(
                f"{name}, {'config' if config_text else 'defaults'}: {fit.status}, θ_E {theta_E} "
                f"(published {published_theta_E}), ln evidence ratio {fit.log_evidence_ratio or float('nan'):.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
