import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from halfmode import InputError
from halfmode.lensing import Simulator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test extra installs numba-cuda only on Linux")


def run_program(*arguments, **environment):
    program = Path(__file__).with_name("cuda_programs.py")
    process = subprocess.run(
        [sys.executable, program, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]


def test_kernels_compile_to_ptx_and_accept_torch_memory_without_warnings():
    run_program("compile_every_kernel")


def test_gpu_images_match_cpu_and_failed_self_test_falls_back(tmp_path):
    run_program("check_images_match_cpu", tmp_path, NUMBA_ENABLE_CUDASIM=str(int(not torch.cuda.is_available())))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_missing_gpu_error_suggests_cpu_device():
    with pytest.raises(InputError, match="--device cpu"):
        Simulator("zhang2022", device="cuda")
