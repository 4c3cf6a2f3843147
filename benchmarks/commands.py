"""Time every command through the API and the CLI, on a small input and on one ten times as large."""
# ruff: noqa: E501

import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from astropy.io import fits
from timing import REAL_DATA, ROOT, SLACS, measure_min_time, run_cli, start_table

import halfmode
from halfmode import lensing

work_directory = Path(tempfile.mkdtemp())
OVERWRITE = {"overwrite": True}


def simulate_dataset(preset, image_count):
    return lensing.simulate(preset, image_count, work_directory / f"{preset}{image_count}.h5").path


def create_large_result(lens_count):
    """Save a result of `lens_count` lenses by repeating the likelihoods of four, and return its path."""
    base_result, path = (
        lensing.infer("mass-function", simulate_dataset("mass-function", 4)),
        work_directory / f"result{lens_count}.h5",
    )
    rows = np.resize(np.flatnonzero(~base_result.flagged), lens_count)
    lens_metadata = {name: values[rows] for name, values in base_result.known.items()}
    lens_columns = (
        base_result.log_ratio[rows],
        [*map(str, range(lens_count))],
        [""] * lens_count,
        np.zeros(lens_count, bool),
        lens_metadata,
    )
    lensing.LensResult(
        base_result.axes,
        base_result.log_prior,
        *lens_columns,
        base_result.record,
        shared=base_result.shared.select_rows(rows),
    ).save(path, overwrite=True)
    return path


def list_commands(scale):
    """Return (label, API call, CLI arguments) for each command, with input sizes proportional to `scale`."""
    model_directory, data, result = (
        work_directory / "out",
        simulate_dataset("zhang2022", 1000 * scale),
        create_large_result(1000 * scale),
    )
    output_path, nfw_overrides = work_directory / "out.h5", {"subhalos.count": 388 * scale}
    return [
        (f"`lens simulate`, {10_000 * scale:,}", lambda: lensing.simulate("zhang2022", 10_000 * scale, output_path, **OVERWRITE), f"lens simulate zhang2022 -n {10_000 * scale} -o {output_path} --overwrite"),
        (f"`lens train`, {4000 * scale:,} views", lambda: lensing.train("zhang2022", model_directory, views=4000 * scale, overrides={"training.validation_images": 200}, **OVERWRITE), f"lens train zhang2022 -o {model_directory} --views {4000 * scale} --set training.validation_images=200 --overwrite"),
        (f"`lens infer`, {1000 * scale:,}", lambda: lensing.infer("zhang2022", data), f"lens infer zhang2022 {data}"),
        (f"`lens check`, {100 * scale:,} at each slope", lambda: lensing.check("zhang2022", n=100 * scale), f"lens check zhang2022 -n {100 * scale}"),
        (f"`lens rmo`, {388 * scale:,} subhalos", lambda: lensing.rmo("zhang2022-nfw", overrides=nfw_overrides), f"lens rmo zhang2022-nfw --set subhalos.count={388 * scale}"),
        (f"`limit`, {1000 * scale:,} lenses", lambda: halfmode.limit(result), f"limit {result}"),
        (f"`forecast`, {200 * scale:,} lenses", lambda: halfmode.forecast("mass-function", pool=200 * scale), f"forecast mass-function --pool {200 * scale}"),
        (f"`closed-loop`, {2 * scale} surveys", lambda: halfmode.closed_loop("mass-function", output_path, surveys=2 * scale, **OVERWRITE), f"closed-loop mass-function -o {output_path} --surveys {2 * scale} --overwrite"),
    ]  # fmt: skip


def measure_scaling():
    print_row = start_table("Command", "API", "CLI", "CLI peak memory")
    for small_case, large_case in zip(list_commands(1), list_commands(10), strict=True):
        small_case[1]()
        for name, call_api, arguments in (small_case, large_case):
            start = time.perf_counter()
            call_api()
            api_seconds, (cli_seconds, peak_megabytes) = time.perf_counter() - start, run_cli(*arguments.split())
            print_row(name, f"{api_seconds:.2f} s", f"{cli_seconds:.1f} s", f"{peak_megabytes:.0f} MB")
    single_size_commands = {
        "`--help`": "--help",
        "`demo`": f"demo -o {work_directory}/demo",
        "`reproduce zhang2022`": f"reproduce zhang2022 -o {work_directory}/paper",
    }
    if SLACS.exists():
        single_size_commands["`lens infer slacs --report`, 13 lenses"] = (
            f"lens infer slacs {SLACS} --report {work_directory}/page.html"
        )
        single_size_commands["`lens tailor`, 13 lenses"] = f"lens tailor {SLACS} -o {work_directory}/mine.toml"
    for name, arguments in single_size_commands.items():
        cli_seconds, peak_megabytes = run_cli(*arguments.split())
        print_row(name, "", f"{cli_seconds:.2f} s", f"{peak_megabytes:.0f} MB")


def measure_start_up():
    """Measure start-up in CPU time, which is less sensitive to the machine's load than wall time."""
    fast_commands = {"`limit`, 4 lenses": ["limit", ROOT / "tests" / "fixtures" / "v1" / "two-parameter-result.h5"]}
    if (catalogue := REAL_DATA / "halos" / "TNG100-1_fof_subhalo_tab_099.174.hdf5").exists():
        fast_commands["`galaxy fit`, a TNG100 host"] = ["galaxy", "fit", catalogue, "--set", "host=most-massive"]

    def get_child_cpu_time():
        return os.times().children_user + os.times().children_system

    print_row = start_table("Command", "CPU time from the shell")
    for name, arguments in fast_commands.items():
        print_row(name, f"{measure_min_time(lambda: run_cli(*arguments), 5, get_child_cpu_time):.2f} s")


def measure_inference():
    data = simulate_dataset("zhang2022", 512)
    seconds = measure_min_time(lambda: lensing.infer("zhang2022", data, threads=1), 3, time.process_time)
    print(f"\n`lens infer zhang2022`: {1e3 * seconds / 512:.2g} ms of CPU time for each image")


def measure_config_variants():
    fits.writeto(work_directory / "psf.fits", np.outer(*[np.exp(-(np.arange(-50, 51) ** 2) / 8) + 1e-3] * 2))
    cases = {
        "Unmodified": {},
        "64 pixels": {"instrument.pixels": 64, "instrument.pixel_scale": 0.125},
        "400 pixels": {"instrument.pixels": 400, "instrument.pixel_scale": 0.02},
        "4× supersampling": {"accuracy.supersampling": 4},
        "No subhalos": {"subhalos.count": 0},
        "1,000 subhalos": {"subhalos.count": 1000},
        "10,000 subhalos": {"subhalos.count": 10_000},
        "A PSF file of 101×101": {"instrument.psf_file": str(work_directory / "psf.fits")},
        "The direct sum": {"accuracy.tolerance": 0},
    }
    print_row = start_table("`zhang2022`, on one core", "Each of 128 images", "One image alone")
    for name, overrides in cases.items():
        simulator = lensing.Simulator("zhang2022", overrides=overrides)
        print_row(
            name,
            *(
                f"{1e3 * measure_min_time(lambda: simulator.run(range(image_count)), 1) / image_count:.3g} ms"
                for image_count in (128, 1)
            ),
        )


if __name__ == "__main__":
    try:
        measure_config_variants()
        measure_inference()
        measure_start_up()
        measure_scaling()
    finally:
        shutil.rmtree(work_directory)
