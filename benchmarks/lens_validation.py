"""Validate the status and the detections of `lens fit` and `lens scan` where the image is not a clean lens.

    python benchmarks/lens_validation.py published             θ_E of real lenses against the published values
    python benchmarks/lens_validation.py non-lenses [SPLIT]    real galaxies that are not lenses
    python benchmarks/lens_validation.py contaminants          stars, cosmic rays, dust and galaxies on real arcs
    python benchmarks/lens_validation.py coverage [SPLIT]      synthetic lenses with a neighbour and a PSF error

`-n` is the number of cases. Each prints one line, with its CPU time on one core. Requires `HALFMODE_TEST_DATA`.
"""

import argparse
import csv
import time
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
from astropy.io import fits
from lens_mocks import DATA, TELESCOPES, build_simulator
from scipy import ndimage, signal

import halfmode
from halfmode import lensing
from halfmode.lensing.data.inputs import read_lens
from halfmode.lensing.data.tables import read_lens_table

SEEDS = {"train": 400, "validation": 500, "test": 600}
# Deep lenses of `slacs42` with a good fit, a measured slope and no detection.
CLEAN_LENS_NAMES = "J0737+3216", "J0903+4116", "J0912+0029", "J1630+4520", "J2300+0022", "J2303+1422"
CONTAMINANT_KINDS = "star", "cosmic ray", "dust lane", "galaxy"


def run_timed(command, lens_input, label="", **overrides):
    """Fit or scan one lens, print a line for it, and return (its fit, CPU seconds)."""
    start = time.process_time()
    fit = command(lens_input, overrides=overrides, threads=1)[0]
    seconds, ratio = time.process_time() - start, fit.log_evidence_ratio
    print(f"{label}{fit} [ln ratio {np.nan if ratio is None else ratio:.0f}, {seconds:.1f} s]", flush=True)
    return fit, seconds


def iterate_published_lenses():
    """Yield (sample, table row, published θ_E). Every third lens of `dinos51` was held out during development."""
    for sample in ("dinos51", "gallery", "slacs42"):
        with (DATA / "lenses" / sample / "published.csv").open() as file:
            published = {row.get("name") or row["system"]: row for row in csv.DictReader(file)}
        for index, row in enumerate(read_lens_table(DATA / "lenses" / sample / "lenses.csv", {})):
            values = published[row.name.rpartition("_")[0] if sample == "dinos51" else row.name]
            subset = {"dinos51": " held out" * (index % 3 == 2), "slacs42": f" {values.get('depth')}"}.get(sample, "")
            yield sample + subset, row, float(values.get("theta_E") or values["bolton_theta_E"])


def validate_published(options):
    results = defaultdict(list)
    for sample, row, theta_E in islice(iterate_published_lenses(), options.n):
        overrides = row.model_dump(exclude_none=True, exclude={"image"})
        fit, seconds = run_timed(lensing.fit, row.image, f"{sample}, {theta_E:.2f}″, ", **overrides)
        error = abs(fit.parameters["theta_E"].mean / theta_E - 1) if fit.good else np.nan
        results[sample].append((error, seconds))
    for sample, rows in results.items():
        errors, seconds = np.transpose(rows)
        print(
            f"{sample}: {len(rows)} lenses, {np.isfinite(errors).sum()} good, {(errors < 0.05).sum()} good and within "
            f"5%, {(errors > 0.1).sum()} good and over 10% off; median {np.median(seconds):.1f} s, {sum(seconds):.0f} s"
        )


def validate_non_lenses(options):
    """Fit every space-based stamp of the split in random order, then nearby galaxies, with a Gaussian PSF."""
    rng, stamps = np.random.default_rng(SEEDS[options.split]), []
    for pattern in ("**/[hj]*.fits.gz", "**/efigi*.fits.gz"):
        hdus = [hdu for path in sorted((DATA / "sources").glob(pattern)) for hdu in fits.open(path)[1:]]
        hdus = [hdu for hdu in hdus if hdu.header["SPLIT"] == options.split]
        stamps += [hdus[index] for index in rng.permutation(len(hdus))]
    psf = ndimage.gaussian_filter(signal.unit_impulse((15, 15), "mid"), 1.3)
    results = []
    for hdu in stamps[: options.n or 200]:
        # Stamps are tapered at their edges, so noise at the level of their fine structure is added to all pixels.
        pixels = np.pad(hdu.data.astype(float), 12)
        differences = np.diff(hdu.data.astype(float), 2)
        noise = 1.48 * np.median(abs(differences[differences != 0]))
        pixels += noise * rng.normal(size=pixels.shape)
        observation = halfmode.observe(pixels, hdu.header["PIXSCALE"], noise=np.full_like(pixels, noise), psf=psf)
        results.append(run_timed(lensing.fit, replace(observation, name=hdu.name)))
    ratios = sorted(fit.log_evidence_ratio for fit, _ in results if fit.parameters)
    print(f"{len(results)} galaxies: {dict(Counter(str(fit.status) for fit, _ in results))}")
    print(f"Largest ln ratios: {np.round(ratios[-5:])}; mean {np.mean([seconds for _, seconds in results]):.1f} s")


def add_contaminant(observation, clean_fit, kind, rng):
    """Put a contaminant on a random bright pixel of the arcs, with a peak of 0.3 to 3 times theirs."""
    arcs = np.nan_to_num(clean_fit.images["arcs"])
    origin = np.subtract(clean_fit.facts.origin, observation.origin)[::-1]
    row, column = rng.choice(np.argwhere(arcs > 0.3 * arcs.max())) + origin
    y, x = np.indices(observation.pixels.shape) - (np.array([row, column]) + rng.uniform(-0.5, 0.5, 2))[:, None, None]
    angle, peak = rng.uniform(0, np.pi), arcs.max() * 10 ** rng.uniform(-0.5, 0.5)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    if kind == "cosmic ray":
        track = (abs(along) < rng.uniform(0.8, 2.5)) & (abs(across) < 0.6)
        return replace(observation, pixels=observation.pixels + peak * track * rng.uniform(0.5, 1, track.shape))
    if kind == "dust lane":
        profile = np.exp(-((along / rng.uniform(3, 8)) ** 2 + (across / rng.uniform(1, 2)) ** 2) / 2)
        model = np.zeros_like(observation.pixels)
        model[origin[0] : origin[0] + len(arcs), origin[1] : origin[1] + arcs.shape[1]] = arcs
        absorbed = signal.fftconvolve(rng.uniform(0.3, 0.9) * profile * model, observation.psf, "same")
        return replace(observation, pixels=observation.pixels - absorbed)
    scale_length, axis_ratio = (0.2, 1.0) if kind == "star" else (rng.uniform(0.7, 2.5), rng.uniform(0.4, 1))
    profile = signal.fftconvolve(np.exp(-np.hypot(along, across / axis_ratio) / scale_length), observation.psf, "same")
    return replace(observation, pixels=observation.pixels + peak * profile / profile.max())


def validate_contaminants(options):
    rows = {row.name: row for row in read_lens_table(DATA / "lenses" / "slacs42" / "lenses.csv", {})}
    rng, clean, results = np.random.default_rng(SEEDS[options.split]), {}, defaultdict(list)
    for name in CLEAN_LENS_NAMES:
        observation = read_lens(rows[name], 20).observation
        clean[name] = observation, run_timed(lensing.fit, observation)[0]
    for kind in islice(cycle(CONTAMINANT_KINDS), options.n or 200):
        observation, clean_fit = clean[rng.choice(CLEAN_LENS_NAMES)]
        fit, _ = run_timed(lensing.scan, add_contaminant(observation, clean_fit, kind, rng), f"{kind}, ")
        is_consistent = fit.good and all(
            abs(fit.parameters[key].mean - clean_fit.parameters[key].mean) < 2 * fit.parameters[key].std
            for key in ("theta_E", "gamma")
        )
        results[kind].append((fit.good, is_consistent, bool(fit.detections)))
    for kind, values in [*results.items(), ("all", [row for rows in results.values() for row in rows])]:
        print(
            f"{kind}: {len(values)} cases, {{}} good, {{}} within 2σ, {{}} with a detection".format(*np.sum(values, 0))
        )


def compute_magnification(simulator, index):
    """Return the lensed flux of the source over its true flux, from noiseless images without lens light."""
    no_light = {"lens_light.magnitude": 60.0}
    no_mass = {f"lens.{key}": 0.0 for key in ("gamma1", "gamma2", "a3", "a4")} | {"lens.theta_E": 1e-4}
    lensed, unlensed = (simulator.run([index], given, noise=False).images for given in (no_light, no_light | no_mass))
    return lensed.sum() / unlensed.sum()


def validate_coverage(options):
    """Fit lenses that have an exponential neighbour at 0.5 to 2.5 θ_E, with a PSF up to 20% too wide or narrow."""
    seed = SEEDS[options.split]
    simulators = [build_simulator(telescope, options.split, seed + index) for index, telescope in enumerate(TELESCOPES)]
    rng, pulls, names = np.random.default_rng(seed), [], ("theta_E", "gamma", "e1", "e2")
    for index, simulator in enumerate(islice(cycle(simulators), options.n or 300)):
        (observation,), truth = simulator.observations([index]), simulator.draws([index]).values
        offset = rng.uniform(0.5, 2.5) * truth["lens.theta_E"] * np.exp(2j * np.pi * rng.uniform())
        y, x = (np.indices(observation.pixels.shape) - (len(observation.pixels) - 1) / 2) * observation.pixel_scale
        neighbour = signal.fftconvolve(
            np.exp(-abs(x + 1j * y - offset) / rng.uniform(0.03, 0.2)), observation.psf, "same"
        )
        neighbour *= np.median(observation.noise) * 10 ** rng.uniform(0.3, 1.5) / neighbour.max()
        stretch, centre = rng.uniform(0.8, 1.2), len(observation.psf) // 2
        psf = ndimage.affine_transform(observation.psf, np.eye(2) / stretch, centre * (1 - 1 / stretch)).clip(0)
        observation = replace(observation, pixels=observation.pixels + neighbour, psf=psf / psf.sum())
        fit, _ = run_timed(
            lensing.scan, observation, f"θ_E {truth['lens.theta_E'][0]:.3f}, γ {truth['lens.gamma'][0]:.2f}, "
        )
        if fit.good:
            estimates = [*(fit.parameters[name] for name in names), fit.magnification]
            values = [*(truth[f"lens.{name}"][0] for name in names), compute_magnification(simulator, index)]
            pulls.append(
                [(estimate.mean - value) / estimate.std for estimate, value in zip(estimates, values, strict=True)]
            )
            pulls[-1].append(bool(fit.detections))
    coverage = dict(zip((*names, "magnification"), (np.abs(pulls) < 1).mean(0).round(2).tolist(), strict=False))
    print(f"{len(pulls)} of {index + 1} are good, {np.sum(pulls, 0)[-1]:.0f} with a detection. Coverage: {coverage}")
    print(f"Median pulls: {np.median(pulls, 0)[:-1].round(2)}")


STUDIES = {
    "published": validate_published,
    "non-lenses": validate_non_lenses,
    "contaminants": validate_contaminants,
    "coverage": validate_coverage,
}
if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("split", nargs="?", choices=SEEDS, default="test")
    parser.add_argument("-n", type=int)
    arguments = parser.parse_args()
    STUDIES[arguments.study](arguments)
