"""CUDA kernels, with one thread per halo, ray or pixel. They call the same inlined functions as the CPU kernels.

On a GPU arithmetic is cheap and branch divergence is expensive, so deflections use the direct sum and no tree.
"""

from typing import Any

import numpy as np
from numba import cuda

from halfmode.lensing.raytracing.halo_sampler import draw_halo
from halfmode.lensing.raytracing.profiles import precompute_coefficients
from halfmode.lensing.raytracing.random_streams import draw_normal
from halfmode.lensing.raytracing.rays import (
    BOUNDARY_POINT_COUNT,
    SMOOTH_DEFLECTOR_COUNT,
    add_pixel_noise,
    compute_boundary_point,
    compute_step_weights,
    evaluate_lens_light,
    interpolate_source_light,
    set_mass_sheet,
    step_to_next_plane,
    sum_deflections,
)


@cuda.jit
def draw_halos(
    planes: Any, arc_pixels: Any, pixels_per_side: Any, pixel_scale: Any, series_tolerance: Any, halos: Any, table: Any
) -> None:
    """Draw the `halos` of `planes` (image_count, plane_count) and fill their `table`. One block per image."""
    image_index = cuda.blockIdx.x
    for plane_index in range(planes.shape[1]):
        plane = planes[image_index, plane_index]
        for row in range(plane["start"] + cuda.threadIdx.x, plane["stop"], cuda.blockDim.x):
            draw_halo(plane, row - plane["start"], arc_pixels[image_index], pixels_per_side, pixel_scale, halos[row])
            precompute_coefficients(halos[row], table, row, series_tolerance)


@cuda.jit
def compute_mass_sheets(planes: Any, table: Any) -> None:
    """Set each plane's mass sheet to the mean convergence of its halos. One block per image."""
    for plane_index in range(cuda.threadIdx.x, planes.shape[1], cuda.blockDim.x):
        plane = planes[cuda.blockIdx.x, plane_index]
        if plane["subtracts_mass_sheet"]:
            radial_sum = alpha_x_sum = alpha_y_sum = 0.0
            for k in range(BOUNDARY_POINT_COUNT):
                x, y = compute_boundary_point(plane, k)
                alpha_x, alpha_y = sum_deflections(table, plane["start"], plane["stop"], x, y)
                radial_sum += alpha_x * x + alpha_y * y
                alpha_x_sum, alpha_y_sum = alpha_x_sum + alpha_x, alpha_y_sum + alpha_y
            set_mass_sheet(plane, radial_sum, alpha_x_sum, alpha_y_sum)


@cuda.jit
def render_supersampled(
    smooth_table: Any,
    halo_table: Any,
    planes: Any,
    source_transforms: Any,
    stamp_atlas: Any,
    stamp_layouts: Any,
    lens_lights: Any,
    ray_spacing: Any,
    supersampled: Any,
) -> None:
    """Fill `supersampled` (image_count, rays_per_side, rays_per_side) with the lensed source plus the lens light.

    blockIdx.y is the image index. `stamp_layouts` holds (start, row_count, column_count) of each image's stamp in the
    flat `stamp_atlas`.
    """
    ray = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    image_index = cuda.blockIdx.y
    rays_per_side = supersampled.shape[1]
    if ray >= rays_per_side * rays_per_side:
        return
    row, column = ray // rays_per_side, ray % rays_per_side
    theta_x = np.float32((column - (rays_per_side - 1) / 2) * ray_spacing)
    theta_y = np.float32((row - (rays_per_side - 1) / 2) * ray_spacing)
    x, y, accumulated_x, accumulated_y = theta_x, theta_y, np.float32(0), np.float32(0)
    for plane_index in range(planes.shape[1]):
        plane = planes[image_index, plane_index]
        alpha_x, alpha_y = sum_deflections(halo_table, plane["start"], plane["stop"], x, y)
        if plane["is_main"]:
            main_x, main_y = sum_deflections(
                smooth_table, image_index * SMOOTH_DEFLECTOR_COUNT, (image_index + 1) * SMOOTH_DEFLECTOR_COUNT, x, y
            )
            alpha_x, alpha_y = alpha_x + main_x, alpha_y + main_y
        weights = compute_step_weights(planes[image_index], plane_index)
        x, accumulated_x = step_to_next_plane(x, accumulated_x, alpha_x, np.float32(plane["sheet_x"]), weights)
        y, accumulated_y = step_to_next_plane(y, accumulated_y, alpha_y, np.float32(plane["sheet_y"]), weights)
    start = stamp_layouts[image_index, 0]
    row_count = stamp_layouts[image_index, 1]
    column_count = stamp_layouts[image_index, 2]
    source_flux = interpolate_source_light(
        source_transforms[image_index],
        stamp_atlas[start : start + row_count * column_count],
        row_count,
        column_count,
        x,
        y,
    )
    supersampled[image_index, row, column] = source_flux + evaluate_lens_light(
        lens_lights[image_index], theta_x, theta_y
    )


@cuda.jit
def filter_rows(images: Any, taps: Any, supersampling: Any, weight: Any, out: Any) -> None:
    """Filter each row with its image's `taps`, downsample it by `supersampling`, and add it to `out` as a column.

    The output is transposed, so two launches apply a separable 2-D convolution.
    """
    thread_index, image_index = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, cuda.blockIdx.y
    row, column = thread_index // out.shape[1], thread_index % out.shape[1]
    if row < images.shape[1]:
        start, total = column * supersampling - (taps.shape[1] - supersampling) // 2, np.float32(0)
        for k in range(taps.shape[1]):
            total += taps[image_index, k] * images[image_index, row, min(max(start + k, 0), images.shape[2] - 1)]
        out[image_index, column, row] += weight * total


@cuda.jit
def draw_white_noise(exposures: Any, out: Any) -> None:
    """Fill `out` (image_count, pixel_count) with standard normal deviates, from each exposure's random stream key."""
    pixel, image_index = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, cuda.blockIdx.y
    if pixel < out.shape[1]:
        out[image_index, pixel] = draw_normal(exposures[image_index]["key"], pixel)


@cuda.jit
def add_noise(images: Any, unit_noise: Any, exposures: Any) -> None:
    """Add background and shot noise to `images` (image_count, pixel_count), in place."""
    pixel, image_index = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, cuda.blockIdx.y
    if pixel < images.shape[1]:
        images[image_index, pixel] = add_pixel_noise(
            images[image_index, pixel], unit_noise[image_index, pixel], exposures[image_index]
        )
