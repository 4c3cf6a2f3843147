"""Compiled ray tracing. Each `jit_inline` function is written for one ray, and shared by the CPU and CUDA kernels."""

MAX_HALOS = 200_000  # per image
