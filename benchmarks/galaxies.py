"""Speed of the galaxy commands, in CPU seconds on one thread: python benchmarks/galaxies.py [NAME ...].

The names are `imaging`, `fit` and `commands`. `benchmarks/galaxy_synthesizer.py` compares imaging with Synthesizer.
"""

import resource
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from timing import measure_min_time, run_cli

from halfmode import galaxies
from halfmode.galaxies.counts.likelihoods import FitSettings, compute_expected_counts, compute_paper_log_likelihood

measure_cpu_seconds = partial(measure_min_time, clock=time.process_time)


def draw_mock_stars(count):
    """Draw a Milky Way analogue with a disc, a bulge, a halo and satellites, of exactly `count` particles."""
    population = galaxies.StandIn(particles=count, host_mass=3e12 * count / 2e5, spheroid_share=0)
    host = replace(galaxies.draw_host(population, 3), stellar_mass=1e6 * count, stellar_halo_fraction=0.3, radius=220)
    stars = galaxies.draw_stars(host, population)
    columns = (stars.positions, stars.masses, stars.ages, stars.metallicities, stars.smoothing)
    rows = np.sort(np.random.default_rng(0).choice(len(stars), count, replace=len(stars) < count))
    return galaxies.Stars(*(column[rows] for column in columns), stand_in=True)


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_imaging_benchmark():
    times = []
    for count in (200_000, 2_000_000):
        stars = draw_mock_stars(count)
        times.append(measure_cpu_seconds(lambda stars=stars: galaxies.image(stars, views=12, threads=1)))
        print(f"12 views of {count:,} particles: {times[-1]:.3f} s, peak memory {get_peak_megabytes():.0f} MB")
    print(f"Ten times the particles take {times[1] / times[0]:.1f} times as long")


def run_emcee(counts, settings, vectorize, walker_count=32, step_count=2000):
    import emcee

    edges, (low, high) = settings.bin_edges, settings.prior_bounds
    masses, widths = np.sqrt(edges[1:] * edges[:-1]), np.diff(np.log(edges))

    def compute_log_probability(theta):  # evaluated at bin centres, which is fastest
        amplitude, cutoff = 10 ** theta[..., :1], 10 ** theta[..., 1:]
        mean = amplitude * widths * (masses / 1e8) ** -0.9 * (1 + cutoff / masses) ** -1.3
        if settings.likelihood == "paper":
            value = compute_paper_log_likelihood(counts, mean)
        else:
            value = (counts * np.log(mean) - mean).sum(-1)
        return np.where(((theta > low) & (theta < high)).all(-1), value, -np.inf)

    sampler = emcee.EnsembleSampler(walker_count, 2, compute_log_probability, vectorize=vectorize)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(np.random.default_rng(0).normal([2, 8], 0.05, (walker_count, 2)), step_count)
    return sampler.get_chain(discard=step_count // 4, flat=True)


def run_fit_benchmark():
    rng, settings = np.random.default_rng(0), FitSettings()
    counts = rng.poisson(compute_expected_counts(settings.bin_edges, np.array([2.0, 8.5])))

    def fit_on_grid():
        result = galaxies.fit_counts(counts)
        return result.summaries, result.sample(100)

    seconds = measure_cpu_seconds(lambda: [fit_on_grid() for _ in range(200)]) / 200
    print(f"One fit, with summaries and 100 samples: {seconds * 1e3:.2f} ms")
    for vectorize in (False, True):
        emcee_seconds = measure_cpu_seconds(lambda vectorize=vectorize: run_emcee(counts, settings, vectorize), 1)
        print(
            f"emcee, 32 × 2000 steps, vectorize={vectorize}: {emcee_seconds:.2f} s, "
            f"{emcee_seconds / seconds:.0f} times as long"
        )
    for cutoff in (6.0, 7.8, 8.5, 9.3):
        mean = compute_expected_counts(settings.bin_edges, np.array([2.0, cutoff]))
        mocks, line = (
            rng.poisson(mean, (2000, len(mean))),
            f"log10 cut-off {cutoff}, {mean.sum():.0f} subhalos:",
        )
        for likelihood, mock_subset in (("poisson", mocks), ("paper", mocks[:300])):
            fit_settings = FitSettings(likelihood=likelihood)
            totals = [galaxies.fit_counts(mock, settings=fit_settings).mean_counts().sum() for mock in mock_subset]
            bias, error = np.mean(totals) / mean.sum() - 1, np.std(totals) / mean.sum() / np.sqrt(len(mock_subset))
            chain = run_emcee(mocks[0], fit_settings, True, 1024, 4000)  # long: the cut-off's flat tail mixes slowly
            summaries = galaxies.fit_counts(mocks[0], settings=fit_settings).summaries.values()
            quantiles = [(summary.interval68[0], summary.median, summary.interval68[1]) for summary in summaries]
            max_difference = abs(np.transpose(quantiles) - np.quantile(chain, [0.1587, 0.5, 0.8413], axis=0)).max()
            line += f" {likelihood} bias {bias:+.1%} ± {error:.1%}, from emcee {max_difference:.3f} dex;"
        print(line)


def time_commands(directory, scale):
    from halfmode.galaxies.readers.dreams import Box, find_suite

    population = {"particles": 20_000 * scale, "host_mass": 1.2e12 * scale}
    box = Box.from_suite_directory(
        find_suite(galaxies.write_stand_in(directory / "suite", 1, overrides=population)), 0, 90
    )
    cube, data, model, mock = (directory / name for name in ("cube.fits", "data.h5", "model", "mock.fits"))
    host, options = {"host": "most-massive"}, {"threads": 1, "overwrite": True}
    flags = ["--threads", 1, "--overwrite"]
    default_population = galaxies.StandIn()
    galaxies.image(
        galaxies.draw_stars(galaxies.draw_host(default_population, 0, 1), default_population), mock, views=10 * scale
    )
    cases = {
        f"image, 12 views of {20 * scale},000 particles": (
            lambda: galaxies.image(box.snapshot, cube, views=12, overrides=host, **options),
            ["image", box.snapshot, "-o", cube, "--views", 12, "--set", "host=most-massive", *flags],
        ),
        f"fit, a host of {1.2e12 * scale:.2g} M☉": (
            lambda: galaxies.fit(box.rockstar, overrides=host).summaries,
            ["fit", box.rockstar, "--set", "host=most-massive"],
        ),
        f"build, {12 * scale} galaxies": (
            lambda: galaxies.build("stand-in", data, galaxies=12 * scale, seed=1, **options),
            ["build", "stand-in", "-o", data, "-n", 12 * scale, "--seed", 1, *flags],
        ),
        f"train, {1000 * scale:,} views": (
            lambda: galaxies.train(data, model, views=1000 * scale, overrides={"baseline_steps": 20}, **options),
            ["train", data, "-o", model, "--views", 1000 * scale, "--set", "baseline_steps=20", *flags],
        ),
        f"check, {12 * scale} galaxies": (
            lambda: galaxies.check("stand-in", data, threads=1),
            ["check", "stand-in", data, "--threads", 1],
        ),
        f"predict, {10 * scale} images": (
            lambda: str(galaxies.predict("stand-in", mock, 4, threads=1)),
            ["predict", "stand-in", mock, "--wdm-kev", 4, "--threads", 1],
        ),
    }
    for title, (call, arguments) in cases.items():
        print(f"| {title} | {measure_cpu_seconds(call, 1):.3f} | {run_cli('galaxy', *arguments)[0]:.2f} |")


def run_command_benchmark():
    print("| Command | API (s) | CLI (s) |")
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            time_commands(Path(directory), scale)


if __name__ == "__main__":
    benchmarks = {"imaging": run_imaging_benchmark, "fit": run_fit_benchmark, "commands": run_command_benchmark}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
