"""Compiled loops of the lens fit: deflections, cubic B-splines at rays, and tiled PSF convolution.

A spline level has a square grid of knots centred on the origin of the source coordinates (u, v). Its `index_grid`
holds each knot's column in the mapping matrix, or -1, and `active_cells` marks the cells in the support of any knot.
A `layout` is an `imaging_operator.ConvolutionLayout`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from halfmode.lensing.raytracing.compilation import jit_inline, jit_kernel
from halfmode.lensing.raytracing.profiles import SERIES_TOLERANCE, precompute_coefficients
from halfmode.lensing.raytracing.tiles import add_direct_deflections

# Floats in one SIMD vector. The rows of a PSF kernel are zero-padded to a multiple of this.
VECTOR_WIDTH = 16
# The side length of a tile, in pixels.
TILE_SIZE = 16
# Vertically adjacent rays that are convolved in one pass. A PSF kernel has one zero row fewer than this at each end.
RAY_STACK_SIZE = 4
_FLOAT_VECTOR, _INDEX_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH), ir.VectorType(ir.IntType(32), VECTOR_WIDTH)


@intrinsic
def _accumulate_vectors(
    typing_context: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, stride: Any, factors: Any
) -> Any:
    """target[target_offset:][:VECTOR_WIDTH] += Σₖ factors[k] · source[source_offset - k stride:][:VECTOR_WIDTH].

    It is an intrinsic because LLVM does not vectorise such a short loop.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_pointer(argument_index: int, offset: Any) -> Any:
            array = context.make_array(signature.args[argument_index])(context, builder, arguments[argument_index])
            return builder.bitcast(builder.gep(array.data, [offset]), _FLOAT_VECTOR.as_pointer())

        target_pointer, offset = get_pointer(0, arguments[1]), arguments[3]
        total = builder.load(target_pointer, align=4)
        for k in range(RAY_STACK_SIZE):
            factor = builder.extract_value(arguments[5], k)
            scalar_vector = builder.insert_element(ir.Constant(_FLOAT_VECTOR, None), factor, ir.IntType(32)(0))
            broadcast = builder.shuffle_vector(scalar_vector, scalar_vector, ir.Constant(_INDEX_VECTOR, None))
            product = builder.fmul(builder.load(get_pointer(2, offset), align=4), broadcast, flags=("contract",))
            total, offset = builder.fadd(total, product, flags=("contract",)), builder.sub(offset, arguments[4])
        builder.store(total, target_pointer, align=4)

    factors_type = types.UniTuple(types.float32, RAY_STACK_SIZE)
    return types.void(target, types.intp, source, types.intp, types.intp, factors_type), emit_code


@jit_kernel
def add_deflections(lenses: Any, coefficient_table: Any, x: Any, y: Any, alpha: Any) -> None:
    """Add to `alpha` (lens_count, 2, ray_count) the deflection of each row of `DEFLECTOR` records in `lenses`."""
    deflector_indices = np.arange(0, lenses.shape[1], dtype=np.uint32)
    for lens in range(len(lenses)):
        for i in range(len(deflector_indices)):
            precompute_coefficients(lenses[lens, i], coefficient_table, i, SERIES_TOLERANCE)
        add_direct_deflections(
            coefficient_table, deflector_indices, len(deflector_indices), x, y, alpha[lens], 0, len(x)
        )


@jit_inline
def _compute_spline_weights(t: Any) -> Any:
    """Return the four non-zero cubic B-splines at the fractional position `t` in a cell."""
    s = 1.0 - t
    return s * s * s / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t * t * t / 6


@jit_inline
def _compute_spline_derivatives(t: Any) -> Any:
    """Return the derivatives of `_compute_spline_weights` with respect to `t`."""
    s = 1.0 - t
    return -s * s / 2, t * (1.5 * t - 2), s * (2 - 1.5 * s), t * t / 2


@jit_inline
def _find_cell(u: Any, v: Any, spacing: Any, knots_per_side: Any) -> Any:
    """Return the (row, column) of the first of the 4×4 knots that support (u, v), and its two fractional positions.

    The row is -1 outside the grid.
    """
    x, y = u * (1 / spacing) + (knots_per_side // 2 - 1), v * (1 / spacing) + (knots_per_side // 2 - 1)
    if not (0 <= x < knots_per_side - 3 and 0 <= y < knots_per_side - 3):
        return -1, -1, 0.0, 0.0
    return int(y), int(x), y - int(y), x - int(x)


@jit_kernel
def deposit_on_knots(u: Any, v: Any, values: Any, spacing: float, grid: Any) -> None:
    """Add `values` (point_count, channel_count) to `grid` (rows, columns, channel_count), with spline weights."""
    for point in range(len(u)):
        row, column, row_fraction, column_fraction = _find_cell(u[point], v[point], spacing, len(grid))
        if row >= 0:
            row_weights = _compute_spline_weights(row_fraction)
            column_weights = _compute_spline_weights(column_fraction)
            for channel in range(values.shape[1]):
                value = values[point, channel]
                for i in range(4):
                    for j in range(4):
                        grid[row + i, column + j, channel] += value * row_weights[i] * column_weights[j]


@jit_kernel
def add_brightness(u: Any, v: Any, spacing: float, coefficients: Any, active_cells: Any, out: Any) -> None:
    """Add one level's (S, ∂S/∂u, ∂S/∂v) to `out` (3, point_count). `coefficients` is on the knot grid."""
    for point in range(len(u)):
        row, column, row_fraction, column_fraction = _find_cell(u[point], v[point], spacing, len(coefficients))
        if row >= 0 and active_cells[row, column]:
            row_weights = _compute_spline_weights(row_fraction)
            column_weights = _compute_spline_weights(column_fraction)
            row_derivatives = _compute_spline_derivatives(row_fraction)
            column_derivatives = _compute_spline_derivatives(column_fraction)
            brightness = u_derivative = v_derivative = 0.0
            for i in range(4):
                row_value = row_u_derivative = 0.0
                for j in range(4):
                    row_value += coefficients[row + i, column + j] * column_weights[j]
                    row_u_derivative += coefficients[row + i, column + j] * column_derivatives[j]
                brightness, u_derivative, v_derivative = (
                    brightness + row_weights[i] * row_value,
                    u_derivative + row_weights[i] * row_u_derivative,
                    v_derivative + row_derivatives[i] * row_value,
                )
            out[0, point] += brightness
            out[1, point] += u_derivative / spacing
            out[2, point] += v_derivative / spacing


@jit_kernel
def build_spline_columns(
    u: Any, v: Any, spacing: float, index_grid: Any, active_cells: Any, spline_count: int, first_ray: int
) -> Any:
    """Evaluate one level's splines at the rays, as compressed sparse columns: (column_starts, ray_indices, values)."""
    column_starts, active_rays, active_count = np.zeros(spline_count + 1, np.int64), np.empty(len(u), np.int32), 0
    cell_ray_counts = np.zeros(active_cells.shape, np.int32)
    for ray in range(len(u)):
        row, column, _, _ = _find_cell(u[ray], v[ray], spacing, len(index_grid))
        if row >= 0 and active_cells[row, column]:
            active_rays[active_count] = ray
            active_count += 1
            cell_ray_counts[row, column] += 1
    for row in range(len(active_cells)):
        for column in range(len(active_cells)):
            if cell_ray_counts[row, column]:
                for i in range(4):
                    for j in range(4):
                        if index_grid[row + i, column + j] >= 0:
                            column_starts[index_grid[row + i, column + j] + 1] += cell_ray_counts[row, column]
    column_starts = np.cumsum(column_starts)
    ray_indices, values = np.empty(column_starts[-1], np.int32), np.empty(column_starts[-1], np.float32)
    write_offsets = column_starts[:-1].copy()
    for ray in active_rays[:active_count]:
        row, column, row_fraction, column_fraction = _find_cell(u[ray], v[ray], spacing, len(index_grid))
        row_weights, column_weights = _compute_spline_weights(row_fraction), _compute_spline_weights(column_fraction)
        for i in range(4):
            for j in range(4):
                spline = index_grid[row + i, column + j]
                if spline >= 0:
                    ray_indices[write_offsets[spline]] = first_ray + ray
                    values[write_offsets[spline]] = row_weights[i] * column_weights[j]
                    write_offsets[spline] += 1
    return column_starts, ray_indices, values


@jit_inline
def _add_psf_kernels(layout: Any, ray_indices: Any, values: Any, buffer: Any) -> None:
    """Add each ray's PSF kernel, times its value, to `buffer`. Vertically adjacent rays are added in one pass."""
    psf_kernels, width = layout.psf_kernels, layout.buffer_width
    _, row_count, column_count = psf_kernels.shape
    index, zero = 0, np.float32(0)
    while index < len(ray_indices):
        offset, subpixel = layout.ray_offsets[ray_indices[index]], layout.subpixel_indices[ray_indices[index]]
        stack_size = 1
        while stack_size < min(RAY_STACK_SIZE, len(ray_indices) - index):
            ray = ray_indices[index + stack_size]
            if layout.ray_offsets[ray] != offset + stack_size * width or layout.subpixel_indices[ray] != subpixel:
                break
            stack_size += 1
        factors = (
            values[index],
            values[index + 1] if stack_size > 1 else zero,
            values[index + 2] if stack_size > 2 else zero,
            values[index + 3] if stack_size > 3 else zero,
        )
        kernel_start = (subpixel * row_count + RAY_STACK_SIZE - 1) * column_count
        for column in range(0, column_count, VECTOR_WIDTH):
            for row in range(row_count - RAY_STACK_SIZE + 1):
                buffer_offset, kernel_offset = offset + row * width + column, kernel_start + row * column_count + column
                _accumulate_vectors(buffer, buffer_offset, psf_kernels, kernel_offset, column_count, factors)
        index += stack_size


@jit_kernel
def convolve_rays(layout: Any, ray_indices: Any, values: Any, out: Any) -> None:
    """Convolve `values` (image_count, len(ray_indices)) with the PSF core into the whitened vectors `out`."""
    buffer = np.empty(layout.buffer_width * (layout.buffer_width + RAY_STACK_SIZE), np.float32)
    pixel_offsets, inverse_noise = layout.pixel_offsets, layout.inverse_noise
    for image in range(len(values)):
        buffer[:] = 0
        _add_psf_kernels(layout, ray_indices, values[image], buffer)
        for pixel in range(len(pixel_offsets)):
            out[image, pixel] = buffer[pixel_offsets[pixel]] * inverse_noise[pixel]


@jit_kernel
def convolve_columns(layout: Any, column_starts: Any, ray_indices: Any, values: Any) -> Any:
    """Convolve sparse columns with the PSF core and whiten them, storing each only on the tiles that it overlaps.

    Returns (tile_columns, column_counts, block_offsets, blocks). Tile t has the columns
    `tile_columns[t, :column_counts[t]]`, whose pixels are contiguous in `blocks` from `block_offsets[t]`.
    """
    column_count, bounds, tile_ranges = len(column_starts) - 1, layout.tile_bounds, layout.tile_ranges
    width, pixel_offsets, inverse_noise = layout.buffer_width, layout.pixel_offsets, layout.inverse_noise
    tiles_per_side = width // TILE_SIZE
    overlaps = np.zeros((column_count, tiles_per_side * tiles_per_side), np.bool_)
    for column in range(column_count):
        previous_range = -1
        for index in range(column_starts[column], column_starts[column + 1]):
            tile_range = tile_ranges[ray_indices[index]]
            if tile_range != previous_range:
                previous_range = tile_range
                for row in range(tile_range >> 24, (tile_range >> 16 & 255) + 1):
                    row_start = row * tiles_per_side
                    overlaps[column, row_start + (tile_range >> 8 & 255) : row_start + (tile_range & 255) + 1] = True
    pixel_counts = bounds[1:] - bounds[:-1]
    block_offsets = np.zeros(len(bounds), np.int64)
    block_offsets[1:] = np.cumsum(overlaps.sum(0) * pixel_counts)
    tile_columns = np.empty((len(pixel_counts), column_count), np.int32)
    column_counts = np.zeros(len(pixel_counts), np.int64)
    blocks = np.empty(block_offsets[-1], inverse_noise.dtype)
    buffer = np.zeros(width * (width + RAY_STACK_SIZE), np.float32)
    for column in range(column_count):
        start, stop = column_starts[column], column_starts[column + 1]
        _add_psf_kernels(layout, ray_indices[start:stop], values[start:stop], buffer)
        for tile in range(len(pixel_counts)):
            if overlaps[column, tile]:
                block = blocks[block_offsets[tile] + column_counts[tile] * pixel_counts[tile] :]
                tile_offsets = pixel_offsets[bounds[tile] : bounds[tile + 1]]
                tile_inverse_noise = inverse_noise[bounds[tile] : bounds[tile + 1]]
                for pixel in range(len(tile_offsets)):
                    block[pixel] = buffer[np.uintp(tile_offsets[pixel])] * tile_inverse_noise[pixel]
                tile_columns[tile, column_counts[tile]] = column
                column_counts[tile] += 1
                tile_start = tile // tiles_per_side * TILE_SIZE * width + tile % tiles_per_side * TILE_SIZE
                for i in range(TILE_SIZE):
                    for j in range(TILE_SIZE):
                        buffer[np.uintp(tile_start + i * width + j)] = 0
    return tile_columns, column_counts, block_offsets, blocks


@jit_kernel
def add_curvature_block(curvature_matrix: Any, rows: Any, columns: Any, block: Any) -> None:
    """Add `block` at `rows` × `columns` to the lower triangle of `curvature_matrix`. `columns` must be ascending."""
    for i in range(len(rows)):
        matrix_row, block_row = curvature_matrix[rows[i]], block[i]
        for j in range(np.searchsorted(columns, rows[i], "right")):
            matrix_row[np.uintp(columns[j])] += block_row[j]


@jit_kernel
def build_posterior_precision(curvature_matrix: Any, indices: Any, sigmas: Any, jitter: float) -> Any:
    """Return the lower triangle of I + diag(σ) F diag(σ), for the submatrix F of `curvature_matrix` at `indices`.

    The data term on the diagonal is increased by the fraction `jitter`.
    """
    precision = np.zeros((len(indices), len(indices)), curvature_matrix.dtype)
    for i in range(len(indices)):
        matrix_row = curvature_matrix[indices[i]]
        for j in range(i + 1):
            precision[i, j] = matrix_row[np.uintp(indices[j])] * sigmas[i] * sigmas[j]
        precision[i, i] += 1 + jitter * precision[i, i]
    return precision


@jit_kernel
def score_counter_images(
    positions: Any, alpha: Any, hessian: Any, brightness: Any, weight: Any, trials: Any, cell_size: float
) -> Any:
    """Score each trial lens (θ_E, γ1, γ2) by the agreement of its outer images with its inner, negative-parity ones.

    `alpha` and `hessian` (ψ_xx, ψ_xy, ψ_yy) are those of a lens with θ_E = 1 at the image-plane `positions`. Pixels
    that map to one source-plane cell of side `cell_size` × θ_E should have equal `brightness`. Each cell adds the log
    ratio of the χ² of the two parities' sum to that of their difference, so a singly imaged field scores 0.
    """
    cells_per_side = int(2.6 / cell_size) + 2
    # The axes of `sums` are (outer or inner image, row, column, weight or weighted brightness).
    sums, scores = np.empty((2, cells_per_side, cells_per_side, 2), np.float32), np.zeros(len(trials))
    for trial in range(len(trials)):
        theta_E, gamma1, gamma2 = trials[trial]
        cells_per_arcsec = 1 / (cell_size * theta_E)
        sums[:] = 0
        for pixel in range(len(brightness)):
            x, y = positions[0, pixel], positions[1, pixel]
            u = (x - theta_E * alpha[0, pixel] - gamma1 * x - gamma2 * y) * cells_per_arcsec + cells_per_side / 2
            v = (y - theta_E * alpha[1, pixel] - gamma2 * x + gamma1 * y) * cells_per_arcsec + cells_per_side / 2
            if 0 <= u < cells_per_side and 0 <= v < cells_per_side:
                xx, yy = 1 - theta_E * hessian[0, pixel] - gamma1, 1 - theta_E * hessian[2, pixel] + gamma1
                xy = theta_E * hessian[1, pixel] + gamma2
                is_inner = np.uintp(xx * yy < xy * xy)
                sums[is_inner, np.uintp(v), np.uintp(u), 0] += weight[pixel]
                sums[is_inner, np.uintp(v), np.uintp(u), 1] += weight[pixel] * brightness[pixel]
        score = 0.0
        for row in range(cells_per_side):
            for column in range(cells_per_side):
                outer_weight, inner_weight = sums[0, row, column, 0], sums[1, row, column, 0]
                if inner_weight > 0:
                    # The outer image is the brighter one and is seldom masked, so an unobserved one counts as 0.
                    outer_mean = sums[0, row, column, 1] / outer_weight if outer_weight > 0 else 0.0
                    inner_mean = sums[1, row, column, 1] / inner_weight
                    pair_weight = inner_weight / (1 + inner_weight / outer_weight if outer_weight > 0 else 2)
                    if outer_mean + inner_mean > 0:
                        score += np.log(
                            (4 + pair_weight * (outer_mean + inner_mean) ** 2)
                            / (4 + 2 * pair_weight * (outer_mean - inner_mean) ** 2)
                        )
        scores[trial] = score
    return scores
