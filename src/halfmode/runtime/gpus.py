"""The choice between CPU and GPU, and the local rank that selects a GPU. This module does not import torch."""

import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable
from importlib.metadata import version
from itertools import count

from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import warn_once

NO_GPU_REASON, CPU_ONLY_TORCH_REASON = "no GPU was found", "torch is a CPU-only build"
_local_rank_mutex = threading.Lock()
_local_ranks: dict[str, tuple[int, object]] = {}


def validate_device_name(device: str) -> None:
    """Raise `InputError` unless `device` is "auto", "cpu" or "cuda"."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device is '{device}'; choose cpu, cuda or auto")


def should_use_gpu(device: str, task: str, check_gpu: Callable[[], str]) -> bool:
    """Return whether `task` should run on a GPU.

    `check_gpu` runs a self-test and returns the failure reason, or "" on success. On failure, `device="cuda"` raises
    `InputError`; "auto" falls back to the CPU, with a warning unless the machine has no GPU.
    """
    validate_device_name(device)
    if device == "cpu":
        return False
    # Check the package version first, because importing torch takes seconds.
    failure_reason = CPU_ONLY_TORCH_REASON if _is_torch_cpu_only() else _run_gpu_check(check_gpu)
    if failure_reason and device == "cuda":
        raise InputError(f"device is 'cuda', but {failure_reason}; use --device cpu")
    has_no_gpu = failure_reason in (NO_GPU_REASON, CPU_ONLY_TORCH_REASON) and shutil.which("nvidia-smi") is None
    if failure_reason and not has_no_gpu:
        warn_once(f"{task} on the CPU: {failure_reason}")
    return not failure_reason


def is_cuda_simulated() -> bool:
    """Return whether numba's CUDA simulator is enabled."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"


def _is_torch_cpu_only() -> bool:
    return not is_cuda_simulated() and version("torch").endswith("+cpu")


def _run_gpu_check(check_gpu: Callable[[], str]) -> str:
    """Call `check_gpu`, and convert any exception into a one-line failure reason."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns at length about an unsupported GPU
            return check_gpu()
    except Exception as error:  # drivers, compilers and torch have no common exception class
        first_line = str(error).strip().partition("\n")[0]
        return f"the GPU self-test failed ({type(error).__name__}: {first_line})"


def get_local_rank() -> int | None:
    """Return this process's index among its machine's `torchrun` ranks or Dask workers, or None if it is neither."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    if "distributed" not in sys.modules:
        return None
    from distributed import get_worker

    try:
        worker = get_worker()
    except ValueError:
        return None
    with _local_rank_mutex:
        if worker.id not in _local_ranks:
            _local_ranks[worker.id] = _reserve_local_rank(worker.ip)
    return _local_ranks[worker.id][0]


def _reserve_local_rank(host: str) -> tuple[int, object]:
    """Acquire the lowest free local rank on `host`, and return it with its lock.

    The scheduler releases the lock of a dead worker, so that its replacement reuses the rank.
    """
    from distributed import Lock

    locks = ((local_rank, Lock(f"halfmode local rank {local_rank} on {host}")) for local_rank in count())
    return next((local_rank, lock) for local_rank, lock in locks if lock.acquire(blocking=False))
