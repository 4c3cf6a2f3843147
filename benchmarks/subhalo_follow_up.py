"""Validate the subhalo follow-up on synthetic lenses that lenstronomy renders, each with one truncated NFW halo.

    python benchmarks/subhalo_follow_up.py coverage DIRECTORY [-n 60]   intervals of M200, concentration and redshift
    python benchmarks/subhalo_follow_up.py limits DIRECTORY [-n 60]     upper limits on halos near the detection limit

In `coverage`, every second halo is on the line of sight. Each scan is given the halo's position with an error of
0.03″. The scans are cached in DIRECTORY, so a second run only prints the results.
"""

import argparse
from pathlib import Path

import numpy as np
from astropy.cosmology import Planck15
from lenstronomy.Cosmo.lens_cosmo import LensCosmo
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from scipy import ndimage

import halfmode
from halfmode import lensing
from halfmode.physics.halos import compute_concentration, compute_concentration_coefficients

Z_LENS, Z_SOURCE = 0.3, 1.2
PIXEL_SCALE, PIXELS_PER_SIDE, SUPERSAMPLING, PSF_SIGMA_PIXELS = 0.08, 56, 3, 1.0
AXIS = (np.arange(SUPERSAMPLING * PIXELS_PER_SIDE) - (SUPERSAMPLING * PIXELS_PER_SIDE - 1) / 2) / SUPERSAMPLING
X, Y = (coordinate.ravel() for coordinate in np.meshgrid(*[AXIS * PIXEL_SCALE] * 2))


def draw_halo(study, index, rng):
    """Draw the true `m200`, `concentration` and `redshift`."""
    if study == "limits":
        m200 = 10 ** rng.uniform(10.0, 11.5)
        concentration = compute_concentration(m200, *compute_concentration_coefficients(Z_LENS))
        return {"m200": m200, "concentration": concentration, "redshift": Z_LENS}
    redshift = rng.uniform(0.08, 0.8) if index % 2 else Z_LENS
    return {"m200": 10 ** rng.uniform(9.9, 10.6), "concentration": 10 ** rng.uniform(1.4, 2.0), "redshift": redshift}


def simulate_lens(halo, rng):
    """Return (an observation with `halo` on a bright part of its arcs, that halo's apparent (x, y) in arcsec)."""
    e1, e2, gamma1, gamma2 = rng.uniform(-1, 1, 4) * [0.1, 0.1, 0.04, 0.04]
    power_law = {"theta_E": rng.uniform(0.95, 1.15), "gamma": rng.normal(2, 0.1), "e1": e1, "e2": e2}
    models, kwargs = ["EPL", "SHEAR"], [power_law, {"gamma1": gamma1, "gamma2": gamma2}]
    clump_centres = rng.uniform(-0.08, 0.08, 2) + rng.normal(0, 0.06, (4, 2))
    clumps = list(zip(clump_centres, (0.12, *rng.uniform(0.035, 0.06, 3)), (1, *rng.uniform(1, 2.5, 3)), strict=True))

    def evaluate_source(x, y):
        return sum(peak * np.exp(-((x - u) ** 2 + (y - v) ** 2) / (2 * sigma**2)) for (u, v), sigma, peak in clumps)

    smooth_lens = LensModel(models)
    smooth_arcs = evaluate_source(*smooth_lens.ray_shooting(X, Y, kwargs))
    ray_index = rng.choice(np.flatnonzero(smooth_arcs > 0.4 * smooth_arcs.max()))
    position, redshift = np.array([X[ray_index], Y[ray_index]]), halo["redshift"]
    lens_cosmo = LensCosmo(redshift, Z_SOURCE, Planck15)
    centre = position
    if redshift > Z_LENS:
        lens_distance, halo_distance, source_distance = Planck15.comoving_distance([Z_LENS, redshift, Z_SOURCE]).value
        beta = (1 - lens_distance / halo_distance) / (1 - lens_distance / source_distance)
        centre = position - beta * np.array(smooth_lens.alpha(*position, kwargs))
    scale_radius, alpha_Rs = lens_cosmo.nfw_physical2angle(halo["m200"], halo["concentration"])
    nfw = {"Rs": scale_radius, "alpha_Rs": alpha_Rs, "r_trunc": halo["concentration"] * scale_radius}
    lens = LensModel(
        [*models, "TNFW"],
        z_source=Z_SOURCE,
        lens_redshift_list=[Z_LENS, Z_LENS, redshift],
        cosmo=Planck15,
        multi_plane=True,
    )
    rays = lens.ray_shooting(X, Y, [*kwargs, nfw | {"center_x": centre[0], "center_y": centre[1]}])
    light = {"amp": 0.25, "R_sersic": 0.9, "n_sersic": 3.5, "e1": e1, "e2": e2}
    brightness = evaluate_source(*rays) + LightModel(["SERSIC_ELLIPSE"]).surface_brightness(X, Y, [light])
    blurred = ndimage.gaussian_filter(brightness.reshape(len(AXIS), -1), SUPERSAMPLING * PSF_SIGMA_PIXELS)
    image = blurred.reshape(PIXELS_PER_SIDE, SUPERSAMPLING, PIXELS_PER_SIDE, SUPERSAMPLING).mean((1, 3))
    noise, offsets = np.sqrt(0.02**2 + image / 3000), np.arange(-6, 7)
    psf = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * (PSF_SIGMA_PIXELS**2 + 1 / 12)))
    return halfmode.observe(rng.normal(image, noise), PIXEL_SCALE, noise=noise, psf=psf / psf.sum()), position


def load_or_scan(options, index):
    """Return (the true halo, the candidate at its position or None) of the lens `index`."""
    rng = np.random.default_rng([options.seed, index])
    halo, path = draw_halo(options.study, index, rng), options.directory / f"{options.study}-{options.seed}-{index}.h5"
    if not path.exists():
        observation, position = simulate_lens(halo, rng)
        model = {"profile": "nfw", "free_redshift": True} if options.study == "coverage" else {}
        overrides = {"z_lens": Z_LENS, "z_source": Z_SOURCE}
        lensing.scan(observation, path, overrides=overrides, position=rng.normal(position, 0.03), threads=1, **model)
    return halo, next(iter(lensing.load_fits(path).summaries[0].candidates), None)


def report_coverage(cases):
    detections = [(halo, candidate) for halo, candidate in cases if candidate and candidate.detected]
    print(f"{len(detections)} of {len(cases)} halos are detected. Their 68% intervals cover:")
    for name in ("m200", "concentration", "redshift"):
        lower, upper = np.transpose([candidate.intervals68[name] for _, candidate in detections])
        truth = np.array([halo[name] for halo, _ in detections])
        is_covered = (lower <= truth) & (truth <= upper)
        is_subhalo = np.array([halo["redshift"] == Z_LENS for halo, _ in detections])
        widths = upper - lower if name == "redshift" else np.log10(upper / lower)
        print(
            f"{name:14} {is_covered.sum()} ({is_covered.mean():.0%}): {is_covered[is_subhalo].sum()} of "
            f"{is_subhalo.sum()} subhalos, {is_covered[~is_subhalo].sum()} of {(~is_subhalo).sum()} on the line of "
            f"sight; median half-width {np.median(widths) / 2:.3f}{'' if name == 'redshift' else ' dex'}"
        )


def report_limits(cases):
    ratios = np.array([fit.upper_limits95["m200"] / halo["m200"] for halo, fit in cases if fit and fit.upper_limits95])
    print(
        f"{len(ratios)} of {len(cases)} halos get an upper limit, which is above the true M200 for {sum(ratios > 1)}."
    )
    print(f"The median limit is {np.median(ratios):.1f} times the true M200.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["coverage", "limits"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("-n", type=int, default=60)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    halfmode.show_progress()
    results = [load_or_scan(arguments, index) for index in range(arguments.n)]
    {"coverage": report_coverage, "limits": report_limits}[arguments.study](results)
