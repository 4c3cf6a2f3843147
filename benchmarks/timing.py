"""Timing functions and data paths shared by the benchmarks."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
REAL_DATA = Path(os.environ.get("HALFMODE_TEST_DATA", ROOT.parent / "shared" / "data"))
COSMOS = REAL_DATA / "sources" / "cosmos_galsim_example"
STAMPS = REAL_DATA / "sources" / "hst_stamps.fits.gz"
SLACS = REAL_DATA / "lenses" / "slacs13" / "lenses.csv"
sys.path.append(str(ROOT / "tests" / "lensing"))


def measure_min_time(function, repeats=3, clock=time.perf_counter):
    """Return the minimum duration in seconds over `repeats` calls of `function`, after one warm-up call."""
    function()
    durations = []
    for _ in range(repeats):
        start = clock()
        function()
        durations.append(clock() - start)
    return min(durations)


def run_cli(*arguments):
    """Run one `halfmode` command in a new process, and return (wall time in seconds, peak memory in MB)."""
    start = time.perf_counter()
    command = [str(Path(sys.executable).with_name("halfmode")), *map(str, arguments)]
    # A child inherits its parent's peak RSS, so launch the command from a small intermediate process.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak_kilobytes = subprocess.run(
        [sys.executable, "-S", "-c", launcher, *command], check=True, stdout=subprocess.PIPE
    ).stdout
    return time.perf_counter() - start, int(peak_kilobytes) / 1024


def start_table(*header):
    """Print the header of a Markdown table, and return a function that prints one row."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    return lambda *cells: print("| " + " | ".join(map(str, cells)) + " |", flush=True)
