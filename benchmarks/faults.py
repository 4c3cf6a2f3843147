"""Fault injection: kill each long command at random times, run it twice concurrently, and fill its disk.

    python benchmarks/faults.py kills concurrent
    python benchmarks/faults.py full-disk DIRECTORY

DIRECTORY must be a small, empty, dedicated file system, such as a 64 MB tmpfs, because it is filled. After each fault,
the rerun must produce the same files as an uninterrupted run.
"""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# Checkpoint frequently, so that some kills occur during a checkpoint write.
LAUNCHER_PROGRAM = """
import sys
from halfmode.runtime import row_store
row_store.COMMIT_INTERVAL_SECONDS = 0.1
if {"train", "reproduce"} & set(sys.argv):
    from halfmode.inference import training
    training.CHECKPOINT_INTERVAL_SECONDS = 0.1
from halfmode.cli import main
main()
"""
LENS_OVERRIDES = "--set instrument.pixels=48 --set instrument.pixel_scale=0.17"
GALAXY_OVERRIDES = "--set pixels=32 --set pixel_kpc=3 --set stand_in.particles=2000"
# Keyed by output name. Later commands read the outputs of earlier ones from the directory INPUTS.
COMMANDS = {
    "lenses.h5": "lens simulate zhang2022 -n 1000",
    "result.h5": "lens infer zhang2022 INPUTS/lenses.h5",
    "lens-model": f"lens train zhang2022 --views 8000 {LENS_OVERRIDES} --set training.validation_images=100",
    "galaxies.h5": f"galaxy build stand-in -n 200 --views 4 {GALAXY_OVERRIDES}",
    "galaxy-model": "galaxy train INPUTS/galaxies.h5 --views 4000 --set baseline_steps=100",
    "loop.h5": "closed-loop mass-function --fitted 2 --surveys 6 --lenses 50",
    "filipp": f"reproduce filipp2025 --galaxies 30 {GALAXY_OVERRIDES} "
    "--set train.baseline_steps=50 --set train.epochs=4",
}
KILL_COUNT = 4


def start_command(name, reference_directory, output_directory):
    arguments = [argument.replace("INPUTS", str(reference_directory)) for argument in COMMANDS[name].split()]
    command = [sys.executable, "-c", LAUNCHER_PROGRAM, *arguments, "--threads", "1", "-o", output_directory / name]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_command(process):
    """Wait for `process`, and return its error message, or "" on success."""
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode in (0, 2) and "Traceback" not in stderr, (process.returncode, stderr)
    return stderr[stderr.index("error: ") :].strip() if process.returncode else ""


def compute_checksums(path):
    """Return the checksums of the files at `path`, without the training times in HTML and model cards."""
    files = [file for file in [path, *sorted(path.rglob("*"))] if file.is_file() and file.suffix != ".html"]
    return [
        json.loads(file.read_text())["weights_sha256"]
        if file.name == "model.json"
        else hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    ]


def verify_completion(name, reference_directory, output_directory):
    """Rerun to completion, compare with the reference output, and return the names of any extra files.

    A command that does not resume rejects its own complete output, which is accepted here.
    """
    message = wait_for_command(start_command(name, reference_directory, output_directory))
    assert not message or "exists" in message, message
    assert compute_checksums(output_directory / name) == compute_checksums(reference_directory / name), (
        f"{name} differs from an uninterrupted run"
    )
    return [path.name for path in output_directory.iterdir() if path.name != name]


def simulate_kills(name, reference_directory, output_directory, reference_seconds):
    for _ in range(KILL_COUNT):
        process = start_command(name, reference_directory, output_directory)
        time.sleep(random.uniform(0.3, 0.8) * reference_seconds)
        process.kill()
        process.communicate()


def run_concurrently(name, reference_directory, output_directory, reference_seconds):
    messages = [
        wait_for_command(process)
        for process in [start_command(name, reference_directory, output_directory) for _ in range(2)]
    ]
    assert "" in messages, messages
    return max(messages)


def simulate_full_disk(name, reference_directory, output_directory, reference_seconds):
    """Fill the disk from outside the run: at the start, leaving a few blocks free, and then fully during the run."""
    messages = set()
    for delay_fraction, free_blocks in ((0, 0), (0, 3), (0, 12), (0.6, 0), (0.8, 0)):
        process = start_command(name, reference_directory, output_directory)
        time.sleep(delay_fraction * reference_seconds)
        with suppress(OSError), (output_directory / "filler").open("wb", 0) as filler_file:
            for _ in range(20_000):
                filler_file.write(bytes(4096))
        os.truncate(
            output_directory / "filler", max((output_directory / "filler").stat().st_size - free_blocks * 4096, 0)
        )
        messages.add(wait_for_command(process))
        (output_directory / "filler").unlink()
    assert any(messages), "the disk never filled"
    return " / ".join(filter(None, messages))


if __name__ == "__main__":
    random.seed(0)
    small_file_system = sys.argv[2] if sys.argv[1] == "full-disk" else None
    faults = (
        [simulate_full_disk]
        if small_file_system
        else [{"kills": simulate_kills, "concurrent": run_concurrently}[name] for name in sys.argv[1:]]
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        reference_directory = Path(temporary_directory)
        for name in COMMANDS:
            start_time = time.monotonic()
            assert not wait_for_command(start_command(name, reference_directory, reference_directory))
            reference_seconds = time.monotonic() - start_time
            for inject_fault in faults:
                output_directory = Path(tempfile.mkdtemp(dir=small_file_system))
                error_text = inject_fault(name, reference_directory, output_directory, reference_seconds) or ""
                extra_files = verify_completion(name, reference_directory, output_directory)
                extra_text = f"Extra files: {extra_files}" if extra_files else ""
                print(f"{name}, {inject_fault.__name__}: identical files. {error_text} {extra_text}", flush=True)
                shutil.rmtree(output_directory)
