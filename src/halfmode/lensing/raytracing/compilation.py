"""Decorators that compile inlined functions and cached CPU kernels with numba."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit
from numba.extending import register_jitable

from halfmode.imaging import noise
from halfmode.physics import halos, mass_function

_JIT_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
_KERNEL_SOURCE_FILES = [
    *sorted(Path(__file__).parent.glob("*.py")),
    halos.__file__,
    mass_function.__file__,
    noise.__file__,
]
_KERNEL_SOURCE_CHECKSUM = zlib.crc32(b"".join(Path(str(source)).read_bytes() for source in _KERNEL_SOURCE_FILES))

# Registered here rather than in `physics`, so that commands that run no kernel do not import numba.
for _physics_function in (
    halos.compute_r200,
    halos.compute_concentration,
    halos.compute_wdm_concentration_factor,
    halos.compute_nfw_enclosed_mass,
    halos.compute_collapse_probability,
    halos.compute_tidal_radius,
    mass_function.compute_wdm_suppression,
):
    register_jitable(_physics_function)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Register `function` for inlining into CPU and CUDA kernels. It stays callable from Python."""
    return register_jitable(forceinline=True, **_JIT_OPTIONS)(function)


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` as a CPU kernel that is cached on disk and releases the GIL."""
    # numba invalidates its cache only when the kernel's own file changes. With the checksum in the cache name, an edit
    # to an inlined function invalidates it too.
    function.__qualname__ += f"_{_KERNEL_SOURCE_CHECKSUM:08x}"
    return njit(cache=True, nogil=True, **_JIT_OPTIONS)(function)
