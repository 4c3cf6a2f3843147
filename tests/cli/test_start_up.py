import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

RESULT_PATH = Path(__file__).parents[1] / "fixtures" / "v1" / "two-parameter-result.h5"
SLOW_IMPORTS = {"astropy", "matplotlib", "numba", "torch"}


@pytest.mark.parametrize("command", [["limit", RESULT_PATH], ["galaxy", "fit", "masses.csv"]])
def test_fast_commands_avoid_slow_imports(tmp_path, command):
    masses = 1e8 * (1 + np.random.default_rng(0).pareto(0.9, 300))
    np.savetxt(tmp_path / "masses.csv", masses[masses < 1e11], header="mass", comments="")
    program = [sys.executable, "-X", "importtime", "-c", "from halfmode.cli import main; main()"]
    process = subprocess.run([*program, *command], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-1000:]
    imported_packages = {line.split("|")[-1].strip().split(".")[0] for line in process.stderr.splitlines()}
    assert "numpy" in imported_packages
    assert not imported_packages & SLOW_IMPORTS
    assert command[0] == "limit" or "scipy.interpolate" not in process.stderr


@pytest.mark.skipif(not find_spec("triton"), reason="only torch's GPU builds for Linux include triton")
def test_exit_prints_no_leak_report_with_triton_loaded():
    program = "import triton; from halfmode.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
