"""Time a GPU against one CPU core. Arguments select among simulation, training, inference and fits (default: all)."""

import sys
import tempfile
import time
from pathlib import Path

import torch
from lens_mocks import build_simulator
from timing import STAMPS, measure_min_time, start_table

from halfmode import lensing

DEVICES = "cpu", "cuda"


def measure_simulation():
    print_row = start_table("Images a second", "One core", "GPU, 128 at once", "GPU, 4,096 at once")

    def measure_image_rate(preset, device, image_count):
        lens_simulator = lensing.Simulator(preset, device=device)
        seconds = measure_min_time(
            lambda: float(lens_simulator.run(range(image_count), on_device=True).images.sum()), 2
        )
        return f"{image_count / seconds:,.0f}"

    for preset in ("zhang2022", "zhang2022-nfw", "slacs"):
        print_row(
            f"`{preset}`",
            measure_image_rate(preset, "cpu", 128),
            measure_image_rate(preset, "cuda", 128),
            measure_image_rate(preset, "cuda", 4096),
        )


def measure_training():
    print_row = start_table("`lens train zhang2022`", "Views a second")
    large_batch_overrides = {"training.batch_size": 2048, "training.repeats": 4, "galaxies.images_per_made_galaxy": 256}
    for name, device, overrides in (
        ("One core", "cpu", {}),
        ("GPU", "cuda", {}),
        ("GPU, batches of 2,048", "cuda", large_batch_overrides),
    ):
        with tempfile.TemporaryDirectory() as directory:
            options = {"sources": STAMPS, "minutes": 0.25, "device": device, "threads": 1}
            model = lensing.train("zhang2022", Path(directory) / "model", overrides=overrides, **options)
            history = model.card["history"]
        print_row(name, f"{history['views'] / history['seconds']:,.0f}")


def measure_inference():
    print_row = start_table("`lens infer zhang2022`", "Images a second")
    images = lensing.Simulator("zhang2022").run(range(2048)).images
    for device in DEVICES:
        seconds = measure_min_time(lambda: lensing.infer("zhang2022", images, device=device, threads=1), 1)
        print_row(device, f"{len(images) / seconds:,.0f}")


def measure_fits():
    print_row = start_table(
        "Seconds for each of three synthetic lenses", "One core", "With the GPU", "Largest change of θ_E, in σ"
    )
    for telescope in ("euclid", "hst", "jwst"):
        lenses, seconds, einstein_radii = build_simulator(telescope, "validation", 1).observations(range(3)), [], []
        for device in DEVICES:
            lensing.fit(lenses[:1], device=device, threads=1)
            start = time.perf_counter()
            summaries = lensing.fit(lenses, device=device, threads=1).summaries
            seconds.append(f"{(time.perf_counter() - start) / len(lenses):.1f}")
            einstein_radii.append([fit.parameters["theta_E"] for fit in summaries])
        max_shift = max(abs(cpu.mean - gpu.mean) / cpu.std for cpu, gpu in zip(*einstein_radii, strict=True))
        print_row(telescope, *seconds, f"{max_shift:.2f}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    benchmarks = {
        "simulation": measure_simulation,
        "training": measure_training,
        "inference": measure_inference,
        "fits": measure_fits,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
