"""Device selection, numerical precision and thread safety for torch."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from halfmode.runtime.gpus import NO_GPU_REASON, get_local_rank, should_use_gpu
from halfmode.runtime.workers import resolve_thread_count

# Relative to the largest absolute value. A GPU may convolve in TF32, which has three significant digits.
SELF_TEST_TOLERANCE = 0.02
_PRECISION_LOCK = Lock()
_LINALG_INITIALISATION_LOCK = Lock()


def choose_device(name: str = "auto") -> torch.device:
    """Resolve `name` ("auto", "cpu" or "cuda") to a device. A GPU must first pass a self-test against the CPU."""
    return get_local_gpu() if should_use_gpu(name, "Computing", check_torch_gpu) else torch.device("cpu")


def get_local_gpu() -> torch.device:
    """Get this process's GPU with an explicit index, because new threads do not inherit torch's current device."""
    local_rank = get_local_rank()
    return torch.device(
        "cuda", torch.cuda.current_device() if local_rank is None else local_rank % torch.cuda.device_count()
    )


def check_torch_gpu() -> str:
    """Return the reason why torch cannot use this process's GPU, or "" if it can."""
    if not torch.cuda.is_available():
        return NO_GPU_REASON
    process_count, gpu_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if process_count > gpu_count:
        return f"torchrun's {process_count} processes need a GPU each, and this machine has {gpu_count}"
    return "" if _is_consistent_with_cpu(get_local_gpu()) else "the GPU's self-test results differed from the CPU's"


@cache
def _is_consistent_with_cpu(gpu: torch.device) -> bool:
    pairs = zip(_run_self_test(gpu), _run_self_test(torch.device("cpu")), strict=True)
    return all(
        (actual - expected).abs().max() < SELF_TEST_TOLERANCE * expected.abs().max() for actual, expected in pairs
    )


def _run_self_test(device: torch.device) -> list[torch.Tensor]:
    """Return the result of one call to each library that the networks use: cuDNN, cuFFT, cuBLAS and cuSOLVER.

    This also loads torch's linear algebra library, which fails if several threads trigger the load concurrently.
    """
    images = torch.randn((4, 3, 16, 16), generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    features = torch.nn.functional.conv2d(images, images[..., :3, :3])
    gram = features.flatten(1) @ features.flatten(1).T
    solution = torch.linalg.solve(gram, features.flatten(1))
    return [result.cpu() for result in (features, torch.fft.rfft2(images).abs(), gram, solution)]


def create_training_autocast(device: torch.device) -> torch.autocast:
    """Create a bfloat16 autocast context, enabled only with hardware support: emulation is slower than float32."""
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bf16)


@contextmanager
def set_full_precision(device: torch.device) -> Iterator[None]:
    """Disable TF32 convolutions and matrix products in this block: their rounding error changes inference results.

    torch's precision settings are global to the process, so the block holds a lock.
    """
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    with _PRECISION_LOCK, ExitStack() as stack:
        # A getter returns the inherited value. Parents are set first, so a child that still differs was set
        # explicitly, and restoring it does not end its inheritance.
        for backend in (backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul):
            if backend.fp32_precision != "ieee":
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def set_torch_threads(threads: int | None) -> Iterator[None]:
    """Set torch's intra-op thread count in this block. None uses every available core."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(resolve_thread_count(threads))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@cache
def _initialise_linalg(device: torch.device) -> None:
    identity = torch.ones(1, 1, device=device)
    torch.linalg.solve(identity, identity)


def solve_linear_system(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Call `torch.linalg.solve` safely from any thread.

    torch loads CUDA's linear algebra library at the first call, and fails if two threads make that call concurrently.
    """
    with _LINALG_INITIALISATION_LOCK:
        _initialise_linalg(matrices.device)
    return torch.linalg.solve(matrices, vectors)
