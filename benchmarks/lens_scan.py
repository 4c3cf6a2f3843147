"""Validate `lens fit` and `lens scan` on synthetic lenses whose sources are real galaxies.

    python benchmarks/lens_scan.py null DIRECTORY [--split test] [-n 100]      no halos: coverage and false alarms
    python benchmarks/lens_scan.py planted DIRECTORY [--split test] [-n 30]    one subhalo near the sensitivity limit

`-n` is the lens count per telescope. The scans are cached in DIRECTORY, so a second run only prints the results.
The fit's uncertainty inflation and the scan's thresholds were calibrated with `--split train`.
"""

import argparse
from pathlib import Path

import numpy as np
from lens_mocks import TELESCOPES, build_simulator
from scipy.optimize import minimize

from halfmode import lensing, show_progress
from halfmode.physics.cosmology import compute_critical_surface_density, compute_kpc_per_arcsec

SEEDS = {"train": 100, "validation": 200, "test": 300}


def load_or_scan(simulator, observations, path, threads):
    """Scan `observations`, or load the cached scans from `path`."""
    redshifts = {"z_lens": simulator.config.z_lens, "z_source": simulator.config.z_source}
    if path.exists():
        return lensing.load_fits(path)
    return lensing.scan(observations, path, overrides=redshifts, threads=threads)


def scan_halo_free_lenses(options, telescope, count):
    simulator = build_simulator(telescope, options.split, SEEDS[options.split] + TELESCOPES.index(telescope))
    path = options.directory / f"null-{options.split}-{telescope}.h5"
    return simulator, load_or_scan(simulator, simulator.observations(range(count)), path, options.threads)


def run_null_study(options):
    """Report the parameter coverage and the false-alarm rate of halo-free lenses."""
    rows = {}
    for telescope in options.telescopes:
        simulator, fits = scan_halo_free_lenses(options, telescope, options.n)
        true_parameters, rows[telescope] = simulator.draws(range(len(fits))).values, []
        for index, fit in enumerate(fits.summaries):
            pulls = [
                (fit.parameters[name].mean - true_parameters[f"lens.{name}"][index]) / fit.parameters[name].std
                if fit.good
                else np.nan
                for name in ("theta_E", "gamma")
            ]
            score = max((candidate.score for candidate in fit.candidates), default=0)
            rows[telescope].append(
                [fit.good, *pulls, bool(fit.detections), fit.quality.get("halo_mode_power", np.nan), score]
            )
    rows["all"] = [row for telescope_rows in rows.values() for row in telescope_rows]
    print("telescope  lenses  good  θ_E covered  slope covered  detections  median power")
    for telescope, telescope_rows in rows.items():
        table = np.array(telescope_rows, float)
        good_rows = table[table[:, 0] == 1]
        coverage = (abs(good_rows[:, 1:3]) < 1).mean(0)
        print(
            f"{telescope:10} {len(table):6} {table[:, 0].mean():5.0%} {coverage[0]:12.0%} {coverage[1]:14.0%} "
            f"{table[:, 3].sum():11.0f} {np.median(good_rows[:, 4]):13.2f}"
        )
    print(
        "Fraction of good fits with a score above",
        *(f"{threshold}: {(good_rows[:, 5] > threshold).mean():.3f}" for threshold in (2, 3, 4, 5, 6)),
    )
    print(f"Pulls at the 68th percentile: {np.percentile(abs(good_rows[:, 1:3]), 68.27, axis=0).round(2)}")


def compute_halo_parameters(simulator, index, fixed_parameters):
    """Compute (x, y, projected M☉ within 1 kpc, slope) of the only subhalo of the lens `index`."""
    halo = simulator.lens(index, fixed_parameters).halos[0]
    aperture = 1 / compute_kpc_per_arcsec(simulator.config.z_lens)
    deflection_amplitude = halo["strength"] * aperture ** (2 - halo["shape"])
    critical_density = compute_critical_surface_density(simulator.config.z_lens, simulator.config.z_source)
    return halo["x"], halo["y"], float(np.pi * aperture * deflection_amplitude * critical_density), halo["shape"]


def insert_subhalo(simulator, index, halo_free_fit, rng):
    """Inject a subhalo near the sensitivity limit of `halo_free_fit`, or return None outside its sensitivity map.

    Returns (observation, `compute_halo_parameters`, the halo's mass over the sensitivity at its position).
    """
    fixed_parameters = {"subhalos.mass_min": 1e9, "subhalos.mass_max": 1e9}
    x, y, _, _ = compute_halo_parameters(simulator, index, fixed_parameters)
    column, row = (
        np.array([x, y]) / halo_free_fit.facts.pixel_scale
        + halo_free_fit.facts.reference_pixel
        - halo_free_fit.facts.origin
    )
    sensitivity = halo_free_fit.images["least_mass"][round(row), round(column)]
    if not np.isfinite(sensitivity):
        return None
    target_mass = sensitivity * 10 ** rng.uniform(-0.4, 0.6)
    for _ in range(4):
        mass = (
            fixed_parameters["subhalos.mass_min"]
            * (target_mass / compute_halo_parameters(simulator, index, fixed_parameters)[2]) ** 1.3
        )
        fixed_parameters = dict.fromkeys(fixed_parameters, min(mass, 1e13))
    halo = compute_halo_parameters(simulator, index, fixed_parameters)
    return simulator.observations([index], fixed_parameters)[0], halo, halo[2] / sensitivity


def run_injection_study(options):
    """Report the recovery rate of injected subhalos, and the coverage of their masses and slopes."""
    subhalo_settings = {
        "count": 1,
        "profile": "power_law",
        "placement": "arcs",
        "arc_threshold": 0.2,
        "ellipticity": 0,
        "mass_sheet": False,
    }
    overrides = {
        "gamma": {"uniform": [1.8, 2.3]},
        **{f"subhalos.{key}": value for key, value in subhalo_settings.items()},
    }
    log_mass_ratios, is_recovered, pulls = [], [], []
    for telescope in options.telescopes:
        halo_free_simulator, halo_free_fits = scan_halo_free_lenses(options, telescope, options.n)
        simulator, rng = (
            build_simulator(telescope, options.split, halo_free_simulator.seed, **overrides),
            np.random.default_rng(halo_free_simulator.seed),
        )
        cases = [
            case
            for index in range(options.n)
            if halo_free_fits.summaries[index].good
            and (case := insert_subhalo(simulator, index, halo_free_fits[index], rng))
        ]
        path = options.directory / f"planted-{options.split}-{telescope}.h5"
        fits = load_or_scan(simulator, [case[0] for case in cases], path, options.threads)
        for (_, (x, y, mass, slope), ratio), fit in zip(cases, fits.summaries, strict=True):
            pixel_position = np.array([x, y]) / fit.facts.pixel_scale + fit.facts.reference_pixel
            matches = [
                halo
                for halo in fit.detections
                if np.hypot(*(pixel_position - [halo.column, halo.row])) * fit.facts.pixel_scale < 0.3
            ]
            log_mass_ratios.append(np.log10(ratio))
            is_recovered.append(bool(matches))
            pulls += [
                [
                    (halo.mass_within_1kpc.mean - mass) / halo.mass_within_1kpc.std,
                    (halo.slope.mean - slope) / halo.slope.std,
                ]
                for halo in matches[:1]
            ]
    log_mass_ratios, signs = np.array(log_mass_ratios), 2 * np.array(is_recovered) - 1
    logistic = minimize(
        lambda coefficients: np.logaddexp(0, -signs * coefficients[1] * (log_mass_ratios - coefficients[0])).sum(),
        [0, 5],
    )
    print(f"{sum(is_recovered)} of {len(is_recovered)} subhalos were recovered within 0.3″.")
    print(f"50% recovery is at {logistic.x[0]:+.2f} ± {logistic.hess_inv[0, 0] ** 0.5:.2f} dex from the sensitivity.")
    print("Intervals cover the mass in {:.0%} of those, and the slope in {:.0%}.".format(*(np.abs(pulls) < 1).mean(0)))
    print("Median pulls, and their 68th percentile:", np.median(pulls, 0), np.percentile(np.abs(pulls), 68.27, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["null", "planted"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", choices=SEEDS, default="test")
    parser.add_argument("--telescopes", nargs="+", choices=TELESCOPES, default=TELESCOPES)
    parser.add_argument("--threads", type=int)
    parser.add_argument("-n", type=int, default=100)
    arguments = parser.parse_args()
    show_progress()
    {"null": run_null_study, "planted": run_injection_study}[arguments.study](arguments)
