"""Cholesky factorisation A = L Lᵀ of an inversion's posterior precision, on the CPU or on a GPU."""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from halfmode.lensing.modelling.settings import OPERATOR

_active_gpu: ContextVar[Any] = ContextVar("active_gpu", default=None)
_NOT_POSITIVE_DEFINITE = "the posterior precision of the source coefficients is not positive definite"


@cache
def _load_lapack_routine(name: str, argument_count: int) -> Any:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def _to_pointer(argument: bytes | int | np.ndarray) -> Any:
    if isinstance(argument, int):
        return ctypes.byref(ctypes.c_int(argument))
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument


def _call_lapack(name: str, dtype: np.dtype, *arguments: bytes | int | np.ndarray) -> None:
    """Call a LAPACK routine through ctypes, which releases the GIL; scipy's wrappers do not.

    LAPACK reads a C-ordered array as its transpose, so L is passed as an upper factor.
    """
    status = ctypes.c_int()
    routine = _load_lapack_routine({"f": "s", "d": "d"}[dtype.char] + name, len(arguments) + 1)
    routine(*map(_to_pointer, arguments), ctypes.byref(status))
    if status.value:
        raise np.linalg.LinAlgError(_NOT_POSITIVE_DEFINITE)


class CpuCholesky:
    """The factor L of a C-ordered matrix that is zero above its diagonal, computed in place."""

    def __init__(self, matrix: np.ndarray) -> None:
        _call_lapack("potrf", matrix.dtype, b"U", len(matrix), matrix, len(matrix))
        self._lower, self.diagonal = matrix, matrix.diagonal()

    def solve(self, right_hand_sides: np.ndarray, transposed: bool = False) -> np.ndarray:
        """Return L⁻¹ B, or L⁻ᵀ B if `transposed`, for B = `right_hand_sides` (size, count)."""
        lower, solution = self._lower, np.array(right_hand_sides, self._lower.dtype, order="F")
        size, transpose_flag = len(lower), b"N" if transposed else b"T"
        _call_lapack(
            "trtrs", lower.dtype, b"U", transpose_flag, b"N", size, solution.shape[1], lower, size, solution, size
        )
        return solution

    def compute_inverse_diagonal(self) -> np.ndarray:
        """Return the diagonal of A⁻¹."""
        inverse = self._lower.copy()
        _call_lapack("trtri", inverse.dtype, b"U", b"N", len(inverse), inverse, len(inverse))
        return np.einsum("ij,ij->j", inverse, inverse)


class TorchCholesky:
    """The interface of `CpuCholesky`, with L stored on a torch device."""

    def __init__(self, matrix: np.ndarray, device: Any) -> None:
        import torch

        self._torch = torch
        self._lower, status = torch.linalg.cholesky_ex(torch.from_numpy(matrix).to(device))
        if status:
            raise np.linalg.LinAlgError(_NOT_POSITIVE_DEFINITE)
        self.diagonal = self._lower.diagonal().cpu().numpy()

    def solve(self, right_hand_sides: np.ndarray, transposed: bool = False) -> np.ndarray:
        """Return L⁻¹ B, or L⁻ᵀ B if `transposed`, for B = `right_hand_sides` (size, count)."""
        factor = self._lower.T if transposed else self._lower
        tensor = self._torch.from_numpy(right_hand_sides).to(self._lower)
        return self._torch.linalg.solve_triangular(factor, tensor, upper=transposed).cpu().numpy()

    def compute_inverse_diagonal(self) -> np.ndarray:
        """Return the diagonal of A⁻¹."""
        return self._torch.cholesky_inverse(self._lower).diagonal().cpu().numpy()


CholeskyFactor = CpuCholesky | TorchCholesky


def compute_cholesky(matrix: np.ndarray) -> CholeskyFactor:
    """Factorise `matrix`, which may be overwritten. A large one uses the GPU that `run_on_device` selected."""
    gpu = _active_gpu.get()
    if gpu is None or len(matrix) < OPERATOR.min_gpu_matrix_size:
        return CpuCholesky(matrix)
    return TorchCholesky(matrix, gpu)


def run_on_device[Result](device: str, function: Callable[[], Result]) -> Result:
    """Call `function` with its factorisations on `device`. "auto" means the CPU: only large fits gain from a GPU."""
    token = _active_gpu.set(_select_gpu() if device == "cuda" else None)
    try:
        return function()
    finally:
        _active_gpu.reset(token)


def _select_gpu() -> Any:
    from halfmode.inference.devices import choose_device  # torch takes seconds to import

    return choose_device("cuda")
