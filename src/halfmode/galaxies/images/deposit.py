"""Flux-conserving deposition of particles onto pixels with the projected Wendland C2 kernel.

A particle costs at most 16 × 16 kernel evaluations at any radius. A large particle is deposited on a grid that is
coarser by a power of two, and the grid levels are summed by bilinear upsampling. To preserve the second moment, each
kernel's variance is reduced by that of the upsampling and increased by that of a pixel.
"""

import math

import numpy as np
from numba import njit

from halfmode.runtime.workers import Workers

_MAX_STENCIL_SIZE = 16
_MAX_KERNEL_RADIUS = (_MAX_STENCIL_SIZE - 1) / 2
_PADDING = _MAX_STENCIL_SIZE + 2
_LEVEL_COUNT = 14
# The kernel's variance along one axis is h² / 15.
_RADIUS2_PER_VARIANCE = 15.0
# Fixed, so that sums, and hence images, do not depend on the number of threads.
_PARTICLES_PER_TASK = 2**18


def compute_projected_kernel(q: np.ndarray) -> np.ndarray:
    """Integrate W(r) = 21/2π (1 - r)⁴ (1 + 4r) along the line of sight, at projected radii `q` ≤ 1."""
    nodes, weights = np.polynomial.legendre.leggauss(64)
    half_chord = np.sqrt(1 - q**2)[:, None]
    r = np.hypot(q[:, None], half_chord * (nodes + 1) / 2)
    return (21 / (2 * np.pi) * (1 - r) ** 4 * (1 + 4 * r) * half_chord) @ weights


def _fit_kernel_polynomial() -> np.ndarray:
    """Fit the coefficients of P in kernel = u⁴ P(u), with u = 1 - q². Unlike a lookup table, this vectorises."""
    q = np.linspace(0, 1, 200)
    powers = (1 - q[:, None] ** 2) ** np.arange(4, 10)
    return np.linalg.lstsq(powers, compute_projected_kernel(q))[0].astype(np.float32)


def _build_stencils() -> np.ndarray:
    """Return the (row, column) offsets of the cells of a square stencil, for each stencil size.

    The shape is (size, 2, cell). Unused cells have an offset of 1e3, where the kernel is zero.
    """
    stencils = np.full((_MAX_STENCIL_SIZE + 1, 2, _MAX_STENCIL_SIZE**2), 1e3, np.float32)
    for stencil_size in range(1, _MAX_STENCIL_SIZE + 1):
        stencils[stencil_size, :, : stencil_size**2] = np.divmod(np.arange(stencil_size**2), stencil_size)
    return stencils


_C0, _C1, _C2, _C3, _C4, _C5 = _fit_kernel_polynomial()
_STENCILS = _build_stencils()


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _deposit_multigrid(
    positions: np.ndarray,
    axes: np.ndarray,
    radii: np.ndarray,
    weights: np.ndarray,
    pixel_size: float,
    pixels_per_side: int,
    stencils: np.ndarray,
) -> np.ndarray:
    """Deposit each particle on the finest grid level that its stencil fits, and sum the levels.

    `grids` stores all levels, each padded and flattened. Level n has pixels of 2ⁿ × `pixel_size`.
    """
    grid_widths = np.array([((pixels_per_side - 1) >> level) + 1 + 2 * _PADDING for level in range(_LEVEL_COUNT)])
    grid_ends = np.cumsum(grid_widths**2)
    grids = np.zeros(grid_ends[-1])
    values = np.empty(_MAX_STENCIL_SIZE**2, np.float32)
    column_axis, row_axis = axes[0] / pixel_size, axes[1] / pixel_size
    for index in range(len(weights)):
        level, scale, radius_pixels = 0, 1.0, radii[index] / pixel_size
        while radius_pixels * scale > _MAX_KERNEL_RADIUS - 0.1 and level < _LEVEL_COUNT:
            level, scale = level + 1, scale / 2
        px, py, pz = positions[index, 0], positions[index, 1], positions[index, 2]
        x = (
            (column_axis[0] * px + column_axis[1] * py + column_axis[2] * pz + pixels_per_side / 2) * scale
            - 0.5
            + _PADDING
        )
        y = (row_axis[0] * px + row_axis[1] * py + row_axis[2] * pz + pixels_per_side / 2) * scale - 0.5 + _PADDING
        if (
            level == _LEVEL_COUNT
            or min(x, y) < _MAX_STENCIL_SIZE / 2
            or max(x, y) > grid_widths[level] - _MAX_STENCIL_SIZE / 2 - 2
        ):
            continue
        variance_correction = scale**2 / 12 - (1 - scale**2) / 4
        radius = math.sqrt((radius_pixels * scale) ** 2 + _RADIUS2_PER_VARIANCE * variance_correction)
        origin_column, origin_row, stencil_size = int(x - radius) + 1, int(y - radius) + 1, int(2 * radius) + 1
        dx, dy, inverse_radius2 = np.float32(origin_column - x), np.float32(origin_row - y), np.float32(1 / radius**2)
        kernel_sum = np.float32(0)
        for cell in range((stencil_size * stencil_size + 31) & ~31):
            u = np.float32(1) - inverse_radius2 * (
                (stencils[stencil_size, 0, cell] + dy) ** 2 + (stencils[stencil_size, 1, cell] + dx) ** 2
            )
            u = max(u, np.float32(0))
            polynomial = _C0 + u * (_C1 + u * (_C2 + u * (_C3 + u * (_C4 + u * _C5))))
            value = (u * u) * (u * u) * max(polynomial, np.float32(0))
            values[cell] = value
            kernel_sum += value
        # `kernel_sum` includes cells outside the image, so flux is conserved and flux beyond the edge is lost.
        normalisation = weights[index] / kernel_sum
        origin_index = grid_ends[level] - grid_widths[level] ** 2 + origin_row * grid_widths[level] + origin_column
        for row in range(stencil_size):
            target, source = np.uint64(origin_index + row * grid_widths[level]), np.uint64(row * stencil_size)
            for column in range(np.uint64(stencil_size)):
                grids[target + column] += normalisation * values[source + column]
    coarse_grid = grids[grid_ends[-2] :].reshape(grid_widths[-1], grid_widths[-1])
    for level in range(_LEVEL_COUNT - 2, -1, -1):
        fine_grid = grids[grid_ends[level] - grid_widths[level] ** 2 : grid_ends[level]].reshape(
            grid_widths[level], grid_widths[level]
        )
        _add_upsampled_grid(coarse_grid, fine_grid)
        coarse_grid = fine_grid
    return coarse_grid[_PADDING:-_PADDING, _PADDING:-_PADDING]


@njit(cache=True, nogil=True, fastmath=True)
def _add_upsampled_grid(coarse_grid: np.ndarray, fine_grid: np.ndarray) -> None:
    """Upsample `coarse_grid` bilinearly by 2, and add it to the image area of `fine_grid` and a 2-cell border."""
    pair_count = (len(fine_grid) - 2 * _PADDING + 1) // 2 + 2
    interpolated_row = np.empty(pair_count + 2)
    for row in range(-2, 2 * pair_count - 2):
        nearest_row = coarse_grid[_PADDING + (row >> 1), _PADDING - 2 :]
        adjacent_row = coarse_grid[_PADDING + (row >> 1) + 2 * (row & 1) - 1, _PADDING - 2 :]
        for column in range(pair_count + 2):
            interpolated_row[column] = (3 * nearest_row[column] + adjacent_row[column]) / 64
        target = fine_grid[_PADDING + row, _PADDING - 2 :]
        for column in range(pair_count):
            target[2 * column] += 3 * interpolated_row[column + 1] + interpolated_row[column]
            target[2 * column + 1] += 3 * interpolated_row[column + 1] + interpolated_row[column + 2]


def deposit_particles(
    positions: np.ndarray,
    radii: np.ndarray,
    weights: np.ndarray,
    axes: np.ndarray,
    pixel_size: float,
    pixels_per_side: int,
    threads: int | None = 1,
) -> np.ndarray:
    """Return the sum of `weights` in each pixel of a square image centred on the origin.

    `positions` (N, 3), the kernel support `radii` (N,) and `pixel_size` have the same length unit. `axes[0]` is the
    direction of increasing column index, and `axes[1]` that of increasing row index.
    """

    def deposit_chunk(start: int) -> np.ndarray:
        rows = slice(start, start + _PARTICLES_PER_TASK)
        return _deposit_multigrid(
            positions[rows], axes, radii[rows], weights[rows], pixel_size, pixels_per_side, _STENCILS
        )

    axes = np.ascontiguousarray(axes, float)
    chunk_images = Workers(threads).map(deposit_chunk, range(0, max(len(weights), 1), _PARTICLES_PER_TASK))
    return sum(chunk_images, next(chunk_images))
