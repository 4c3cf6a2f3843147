"""Measure how `lens fit`, `lens scan` and `lens infer` scale with the number of lenses and with a second core.

Run it on an otherwise idle machine. The lenses are synthetic HST images. The large set repeats the small set ten times,
so that the cost per lens is equal. The times exclude start-up.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean

from distributed import Client
from lens_mocks import build_simulator
from timing import run_cli, start_table

from halfmode import lensing

SMALL_LENS_COUNT, REDSHIFTS = 2, {"z_lens": 0.2, "z_source": 0.6}


def build_steps(lenses, fits_path):
    """Map each command's name to a function that runs it. The scan and the inference read the stored fits."""
    return {
        "lens fit": lambda **options: lensing.fit(lenses, fits_path, overrides=REDSHIFTS, overwrite=True, **options),
        "lens scan": lambda **options: lensing.scan(fits_path, **options),
        "lens infer mass-function": lambda **options: lensing.infer("mass-function", fits_path, **options),
    }


def measure_seconds(step, **options):
    start = time.perf_counter()
    step(**options)
    return time.perf_counter() - start


def report_scaling(directory, client):
    small_set = list(build_simulator("hst", "validation", 1).observations(range(SMALL_LENS_COUNT)))
    large_set = [replace(observation, name=f"{index}") for index, observation in enumerate(10 * small_set)]
    paths = directory / "few.h5", directory / "many.h5"
    small_steps, large_steps = build_steps(small_set, paths[0]), build_steps(large_set, paths[1])
    print_row = start_table(
        "Command",
        f"{SMALL_LENS_COUNT} lenses",
        f"{10 * SMALL_LENS_COUNT} take",
        "Two threads gain",
        "Two Dask workers gain",
    )
    for name in small_steps:
        large_steps[name](scheduler=client)  # warm-up, so that both workers have loaded their kernels
        small_steps[name](threads=1)
        small_seconds, large_seconds = (
            mean(measure_seconds(small_steps[name], threads=1) for _ in range(3)),
            measure_seconds(large_steps[name], threads=1),
        )
        speedups = (
            f"{large_seconds / measure_seconds(large_steps[name], **options):.2f}×"
            for options in ({"threads": 2}, {"scheduler": client})
        )
        print_row(f"`{name}`", f"{small_seconds:.1f} s", f"{large_seconds / small_seconds:.1f}×", *speedups)


def report_memory(directory):
    print_row, paths = (
        start_table("Peak memory", f"{SMALL_LENS_COUNT} lenses", f"{10 * SMALL_LENS_COUNT}"),
        [directory / f"{factor}.h5" for factor in (1, 10)],
    )
    for count, path in zip((SMALL_LENS_COUNT, 10 * SMALL_LENS_COUNT), paths, strict=True):
        lensing.simulate(build_simulator("euclid", "validation", 1).config, count, path)
    for name in ("lens fit", "lens scan", "lens infer mass-function"):
        print_row(f"`{name}`", *(f"{run_cli(*name.split(), path, '--threads', 1)[1]:.0f} MB" for path in paths))


if __name__ == "__main__":
    cluster_options = {"host": "127.0.0.1", "processes": True, "dashboard_address": None}
    with tempfile.TemporaryDirectory() as directory_name:
        with Client(n_workers=2, threads_per_worker=1, **cluster_options) as cluster:
            report_scaling(Path(directory_name), cluster)
        report_memory(Path(directory_name))
