"""A tree code that sums the deflections of many halos over a grid of rays without evaluating every pair.

Rays are stored in 8×8 leaves, under a binary tree of tiles. The summed deflection of the halos far from a tile (its far
field) is smooth, so it is evaluated only on 8×8 Chebyshev nodes and interpolated. Each tile passes its Chebyshev series
and its list of near halos to its children. Bounding boxes are computed from the current ray positions, so the rays may
have been deflected by earlier planes.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from halfmode.lensing.raytracing.compilation import jit_inline, jit_kernel
from halfmode.lensing.raytracing.profiles import ABSENT, HALF, KIND, ONE, X, Y, compute_deflection
from halfmode.lensing.raytracing.simd import SIMD_WIDTH, load_vector, reduce_min_max, store_vector, zero_like

LEAF_SIDE_LENGTH = 8
LEAF_SIZE = LEAF_SIDE_LENGTH * LEAF_SIDE_LENGTH
PARENT, DEPTH, FIRST_RAY = range(3)  # columns of `RayGrid.tiles`
MAX_DEPTH = 26

_NODES = np.polynomial.chebyshev.chebpts1(LEAF_SIDE_LENGTH)
_NODE_X, _NODE_Y = (grid.ravel().astype(np.float32) for grid in np.meshgrid(_NODES, _NODES))
_AXIS_FIT_MATRIX = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, LEAF_SIDE_LENGTH - 1))
_FIT_MATRIX = np.ascontiguousarray(np.kron(_AXIS_FIT_MATRIX, _AXIS_FIT_MATRIX).T, np.float32)
# Radii in arcsec at which a halo's peak deflection is estimated. The set of values is the same for any SIMD_WIDTH.
_PROBE_RADII = np.resize(np.geomspace(0.2, 2.0, 32, dtype=np.float32), SIMD_WIDTH)
_MIN_SEPARATION = 0.6  # in tile half-widths


class RayGrid(NamedTuple):
    """Ray positions in arcsec, ordered by leaf. Leaves that extend past the image repeat its last row or column."""

    x: np.ndarray
    y: np.ndarray
    pixel_indices: np.ndarray  # flat index in the image
    tiles: np.ndarray  # (tile_count, 3), parents before children; FIRST_RAY is -1 unless the tile is a leaf


@cache
def build_ray_grid(rays_per_side: int, ray_spacing: float) -> RayGrid:
    """Build a square grid of rays, `ray_spacing` arcsec apart and centred on the origin, and its tree of tiles."""
    leaves_per_side = -(-rays_per_side // LEAF_SIDE_LENGTH)
    tiles: list[tuple[int, int, int]] = []

    def add_subtree(rows: range, columns: range, parent: int, depth: int) -> None:
        is_leaf = len(rows) == len(columns) == 1
        if not is_leaf or parent < 0:
            tiles.append((parent, depth, -1))
            parent, depth = len(tiles) - 1, depth + 1
        if is_leaf:
            tiles.append((parent, depth, (rows[0] * leaves_per_side + columns[0]) * LEAF_SIZE))
        elif len(rows) >= len(columns):
            for subrange in _split_range(rows):
                add_subtree(subrange, columns, parent, depth)
        else:
            for subrange in _split_range(columns):
                add_subtree(rows, subrange, parent, depth)

    add_subtree(range(leaves_per_side), range(leaves_per_side), -1, 1)
    padded_indices = np.minimum(np.arange(leaves_per_side * LEAF_SIDE_LENGTH), rays_per_side - 1)
    axis_indices = padded_indices.reshape(leaves_per_side, LEAF_SIDE_LENGTH)
    rows, columns = (
        indices.ravel() for indices in np.broadcast_arrays(axis_indices[:, None, :, None], axis_indices[None, :, None])
    )
    x, y = (((indices - (rays_per_side - 1) / 2) * ray_spacing).astype(np.float32) for indices in (columns, rows))
    return RayGrid(x, y, (rows * rays_per_side + columns).astype(np.uint32), np.array(tiles))


def _split_range(indices: range) -> tuple[range, range]:
    return indices[: len(indices) // 2], indices[len(indices) // 2 :]


@jit_kernel
def add_direct_deflections(
    table: Any, row_indices: Any, row_count: Any, x: Any, y: Any, alpha: Any, first_ray: Any, ray_count: Any
) -> None:
    """Add the deflections of the table rows row_indices[:row_count] to `alpha` (2, len(x)), by direct summation.

    Only the `ray_count` rays from `first_ray` on are updated. `ray_count` must be a multiple of `SIMD_WIDTH`.
    """
    for ray in range(first_ray, first_ray + ray_count, SIMD_WIDTH):
        ray_x, ray_y = load_vector(x, ray), load_vector(y, ray)
        # Sum from zero: adding each halo directly to the main lens's arcsecond-scale deflection would round it.
        sum_x = sum_y = zero_like(ray_x)
        for k in range(row_count):
            alpha_x, alpha_y = compute_deflection(table, row_indices[k], ray_x, ray_y)
            sum_x, sum_y = sum_x + alpha_x, sum_y + alpha_y
        store_vector(alpha, ray, load_vector(alpha, ray) + sum_x)
        store_vector(alpha, alpha.shape[1] + ray, load_vector(alpha, alpha.shape[1] + ray) + sum_y)


@jit_inline
def _compute_bounding_boxes(tiles: Any, x: Any, y: Any) -> Any:
    """Return (tile_count, 4): the centre x, centre y, half-width and half-height of each tile's rays."""
    boxes = np.empty((len(tiles), 4), np.float32)
    boxes[:, :2], boxes[:, 2:] = np.inf, -np.inf
    for tile in range(len(tiles) - 1, -1, -1):
        for axis, coordinates in enumerate((x, y)):
            low, high = boxes[tile, axis], boxes[tile, axis + 2]
            if tiles[tile, FIRST_RAY] >= 0:
                for ray in range(tiles[tile, FIRST_RAY], tiles[tile, FIRST_RAY] + LEAF_SIZE, SIMD_WIDTH):
                    vector_min, vector_max = reduce_min_max(load_vector(coordinates, ray))
                    low, high = min(low, vector_min), max(high, vector_max)
            parent = max(tiles[tile, PARENT], 0)
            boxes[parent, axis] = min(boxes[parent, axis], low)
            boxes[parent, axis + 2] = max(boxes[parent, axis + 2], high)
            boxes[tile, axis], boxes[tile, axis + 2] = HALF * (low + high), max(HALF * (high - low), 1e-4)
    return boxes


@jit_inline
def _compute_squared_separations(table: Any, start: Any, stop: Any, tolerance: Any) -> Any:
    """Return, for each halo, the squared separation from a tile (in half-widths) beyond which it is in the far field.

    A singularity at separation g limits the error of 8-node Chebyshev interpolation to ρ^-8 of the halo's deflection,
    with ρ = g + √(1 + g²). Each axis gets half of `tolerance`, divided among the halos in quadrature, as for
    independent errors.
    """
    squared_separations = np.empty(stop - start, np.float32)
    radii = load_vector(_PROBE_RADII, 0)
    halo_tolerance = 0.5 * tolerance / np.sqrt(stop - start)
    for row in range(start, stop):
        alpha_x, alpha_y = compute_deflection(table, row, radii + table[row, X], zero_like(radii) + table[row, Y])
        max_deflection = np.sqrt(reduce_min_max(alpha_x * alpha_x + alpha_y * alpha_y)[1])
        rho = np.sqrt(np.sqrt(np.sqrt(max_deflection / halo_tolerance)))
        squared_separations[row - start] = max(0.5 * (rho - 1 / rho), _MIN_SEPARATION) ** 2
    return squared_separations


@jit_inline
def _is_near(
    parallel_offset: Any,
    transverse_offset: Any,
    parallel_half_width: Any,
    transverse_half_width: Any,
    minor_squared: Any,
) -> Any:
    """Return whether a halo at these offsets from a tile's centre is too close for interpolation along one axis.

    For the nearest line of nodes the halo is a singularity in the complex plane. It must lie outside the Bernstein
    ellipse, whose foci are the ends of the line and whose squared semi-minor axis is `minor_squared` (in half-widths).
    """
    clearance = max(abs(transverse_offset) - transverse_half_width, np.float32(0))
    major_squared = ONE + minor_squared
    return (
        parallel_offset * parallel_offset * minor_squared + clearance * clearance * major_squared
        < minor_squared * major_squared * parallel_half_width**2
    )


@jit_inline
def _evaluate_chebyshev_basis(u: Any) -> Any:
    """Return the Chebyshev polynomials T_1 to T_7 at `u`."""
    two_u = u + u
    t2 = two_u * u - ONE
    t3 = two_u * t2 - u
    t4 = two_u * t3 - t2
    t5 = two_u * t4 - t3
    t6 = two_u * t5 - t4
    return u, t2, t3, t4, t5, t6, two_u * t6 - t5


@jit_kernel
def _add_far_field(series: Any, box: Any, x: Any, y: Any, alpha: Any, first_ray: Any) -> None:
    """Evaluate a tile's Chebyshev `series` (2, 64) on one leaf of rays inside `box`, and add it to `alpha`."""
    for ray in range(first_ray, first_ray + LEAF_SIZE, SIMD_WIDTH):
        u, v = (load_vector(x, ray) - box[0]) * (1 / box[2]), (load_vector(y, ray) - box[1]) * (1 / box[3])
        basis_u = _evaluate_chebyshev_basis(u)
        for axis in range(2):
            b0, b1 = zero_like(u), zero_like(u)
            for order in range(LEAF_SIDE_LENGTH - 1, -1, -1):
                row_sum = series[axis, order * LEAF_SIDE_LENGTH] - b1
                for k in range(1, LEAF_SIDE_LENGTH):
                    row_sum = row_sum + basis_u[k - 1] * series[axis, order * LEAF_SIDE_LENGTH + k]
                b0, b1 = (v + v) * b0 + row_sum, b0
            flat_index = axis * alpha.shape[1] + ray
            store_vector(alpha, flat_index, load_vector(alpha, flat_index) + (b0 - v * b1))


@jit_inline
def _fit_far_field(node_deflections: Any, series: Any) -> None:
    """Fill `series` (2, 64) with the Chebyshev coefficients that interpolate `node_deflections` (2, 64)."""
    for offset in range(0, LEAF_SIZE, SIMD_WIDTH):
        coefficients_x = coefficients_y = zero_like(load_vector(node_deflections, 0))
        for node in range(LEAF_SIZE):
            weights = load_vector(_FIT_MATRIX, node * LEAF_SIZE + offset)
            coefficients_x = coefficients_x + weights * node_deflections[0, node]
            coefficients_y = coefficients_y + weights * node_deflections[1, node]
        store_vector(series, offset, coefficients_x)
        store_vector(series, LEAF_SIZE + offset, coefficients_y)


@jit_kernel
def add_tree_deflections(
    table: Any, start: Any, stop: Any, x: Any, y: Any, alpha: Any, tiles: Any, tolerance: Any
) -> None:
    """Add the deflections of rows `start` to `stop` of `table` to `alpha` (2, len(x)), to about `tolerance` arcsec.

    `x`, `y` and `tiles` are in the layout of a `RayGrid`. With `tolerance` = 0, or fewer than 8 halos, this is the
    direct sum.
    """
    near_rows, near_counts = np.empty((MAX_DEPTH, stop - start), np.uint32), np.zeros(MAX_DEPTH, np.int64)
    for row in range(start, stop):
        near_rows[0, near_counts[0]] = row
        near_counts[0] += table[row, KIND] != ABSENT
    if tolerance == 0 or near_counts[0] < 8:
        add_direct_deflections(table, near_rows[0], near_counts[0], x, y, alpha, 0, len(x))
        return
    boxes = _compute_bounding_boxes(tiles, x, y)
    squared_separations = _compute_squared_separations(table, start, stop, tolerance)
    far_rows = np.empty(stop - start, np.uint32)
    series, node_deflections = np.empty((MAX_DEPTH, 2, LEAF_SIZE), np.float32), np.empty((2, LEAF_SIZE), np.float32)
    node_x, node_y = np.empty(LEAF_SIZE, np.float32), np.empty(LEAF_SIZE, np.float32)
    for tile in range(len(tiles)):
        parent, depth, first_ray = tiles[tile, PARENT], tiles[tile, DEPTH], tiles[tile, FIRST_RAY]
        has_parent_field = near_counts[depth - 1] < near_counts[0]
        if first_ray >= 0:
            if has_parent_field:
                _add_far_field(series[depth - 1], boxes[parent], x, y, alpha, first_ray)
            add_direct_deflections(
                table, near_rows[depth - 1], near_counts[depth - 1], x, y, alpha, first_ray, LEAF_SIZE
            )
            continue
        centre_x, centre_y, half_width, half_height = boxes[tile, 0], boxes[tile, 1], boxes[tile, 2], boxes[tile, 3]
        near_count, far_count = 0, 0
        for k in range(near_counts[depth - 1]):
            row = near_rows[depth - 1, k]
            dx, dy, threshold = table[row, X] - centre_x, table[row, Y] - centre_y, squared_separations[row - start]
            is_near_along_x = _is_near(dx, dy, half_width, half_height, threshold)
            is_near = is_near_along_x | _is_near(dy, dx, half_height, half_width, threshold)
            near_rows[depth, near_count], far_rows[far_count] = row, row
            near_count, far_count = near_count + is_near, far_count + (not is_near)
        near_counts[depth] = near_count
        if near_count < near_counts[0]:
            for node in range(0, LEAF_SIZE, SIMD_WIDTH):
                store_vector(node_x, node, load_vector(_NODE_X, node) * half_width + centre_x)
                store_vector(node_y, node, load_vector(_NODE_Y, node) * half_height + centre_y)
            node_deflections[:] = 0
            if has_parent_field:
                _add_far_field(series[depth - 1], boxes[parent], node_x, node_y, node_deflections, 0)
            add_direct_deflections(table, far_rows, far_count, node_x, node_y, node_deflections, 0, LEAF_SIZE)
            _fit_far_field(node_deflections, series[depth])
