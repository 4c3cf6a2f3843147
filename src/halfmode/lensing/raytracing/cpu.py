"""CPU kernels for halo sampling, ray tracing and noise. Each processes a small batch of images on one thread."""

from typing import Any

import numpy as np

from halfmode.lensing.raytracing.compilation import jit_kernel
from halfmode.lensing.raytracing.halo_sampler import draw_halo
from halfmode.lensing.raytracing.profiles import (
    POWER_LAW,
    SERIES_TOLERANCE,
    compute_column_count,
    precompute_coefficients,
)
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
)
from halfmode.lensing.raytracing.simd import SIMD_WIDTH, load_vector, store_vector
from halfmode.lensing.raytracing.tiles import add_direct_deflections, add_tree_deflections


@jit_kernel
def fill_coefficient_table(deflectors: Any, table: Any, series_tolerance: Any) -> None:
    """Fill one row of `table` from each `DEFLECTOR` record in `deflectors`."""
    for row in range(len(deflectors)):
        precompute_coefficients(deflectors[row], table, row, series_tolerance)


@jit_kernel
def find_arc_pixels(images: Any, thresholds: Any, arc_pixels: Any) -> None:
    """List the pixels of each flat image that are at or above its threshold.

    `arc_pixels` has shape (image_count, pixel_count + 1). Each row receives the flat indices, and their count as its
    last element.
    """
    for image_index in range(len(images)):
        count, image, threshold = 0, images[image_index], thresholds[image_index]
        for pixel in range(len(image)):
            if image[pixel] >= threshold:
                arc_pixels[image_index, count] = pixel
                count += 1
        arc_pixels[image_index, -1] = count


@jit_kernel
def draw_halos(planes: Any, arc_pixels: Any, pixels_per_side: Any, pixel_scale: Any, halos: Any) -> None:
    """Fill the `DEFLECTOR` array `halos` with the halos of `planes` (image_count, plane_count)."""
    for image_index in range(planes.shape[0]):
        image_arc_pixels = arc_pixels[image_index]
        for plane_index in range(planes.shape[1]):
            plane = planes[image_index, plane_index]
            for row in range(plane["start"], plane["stop"]):
                draw_halo(plane, row - plane["start"], image_arc_pixels, pixels_per_side, pixel_scale, halos[row])


@jit_kernel
def compute_mass_sheets(planes: Any, table: Any) -> None:
    """Set each plane's mass sheet to its halos' mean convergence, from their deflection on the disc's boundary."""
    x, y = np.empty(BOUNDARY_POINT_COUNT, np.float32), np.empty(BOUNDARY_POINT_COUNT, np.float32)
    for plane in planes:
        if plane["subtracts_mass_sheet"] and plane["stop"] > plane["start"]:
            for k in range(BOUNDARY_POINT_COUNT):
                x[k], y[k] = compute_boundary_point(plane, k)
            alpha = np.zeros((2, BOUNDARY_POINT_COUNT), np.float32)
            row_indices = np.arange(plane["start"], plane["stop"], dtype=np.uint32)
            add_direct_deflections(table, row_indices, len(row_indices), x, y, alpha, 0, BOUNDARY_POINT_COUNT)
            radial_sum = 0.0
            for k in range(BOUNDARY_POINT_COUNT):
                radial_sum += alpha[0, k] * x[k] + alpha[1, k] * y[k]
            set_mass_sheet(plane, radial_sum, alpha[0].sum(), alpha[1].sum())


@jit_kernel
def shoot_rays(smooth_table: Any, halo_table: Any, planes: Any, rays: Any, tiles: Any, tolerance: Any) -> None:
    """Trace `rays` (2, ray_count) from the image plane to the source plane, in place, through one image's `planes`.

    `ray_count` must be a multiple of `SIMD_WIDTH`. `tiles` and `tolerance` are passed to `add_tree_deflections`.
    """
    ray_count = rays.shape[1]
    x, y = rays[0], rays[1]
    alpha, accumulated_deflection = np.zeros((2, ray_count), np.float32), np.zeros((2, ray_count), np.float32)
    smooth_rows = np.arange(0, len(smooth_table), dtype=np.uint32)
    for plane_index in range(len(planes)):
        plane = planes[plane_index]
        if plane["is_main"]:
            add_direct_deflections(smooth_table, smooth_rows, len(smooth_table), x, y, alpha, 0, ray_count)
        if plane["stop"] > plane["start"]:
            add_tree_deflections(halo_table, plane["start"], plane["stop"], x, y, alpha, tiles, tolerance)
        weights = compute_step_weights(planes, plane_index)
        centre_x, centre_y = np.float32(plane["sheet_x"]), np.float32(plane["sheet_y"])
        for offset in range(0, 2 * ray_count, SIMD_WIDTH):
            deflection, centre = load_vector(alpha, offset), centre_x if offset < ray_count else centre_y
            position, accumulated = step_to_next_plane(
                load_vector(rays, offset), load_vector(accumulated_deflection, offset), deflection, centre, weights
            )
            store_vector(rays, offset, position)
            store_vector(accumulated_deflection, offset, accumulated)
            store_vector(alpha, offset, deflection * 0)


@jit_kernel
def render_supersampled(
    smooth_table: Any,
    halo_table: Any,
    planes: Any,
    source_transforms: Any,
    stamps: Any,
    lens_lights: Any,
    grid: Any,
    tolerance: Any,
    supersampled: Any,
) -> None:
    """Fill `supersampled` (image_count, rays_per_side²) with the flux of the lensed source plus the lens light."""
    ray_count, pixel_indices, theta_x, theta_y = len(grid.x), grid.pixel_indices, grid.x, grid.y
    rays, fluxes = np.empty((2, ray_count), np.float32), np.empty(ray_count, np.float32)
    for image_index in range(len(supersampled)):
        for ray in range(0, ray_count, SIMD_WIDTH):
            store_vector(rays, ray, load_vector(theta_x, ray))
            store_vector(rays, ray_count + ray, load_vector(theta_y, ray))
        shoot_rays(
            smooth_table[image_index * SMOOTH_DEFLECTOR_COUNT : (image_index + 1) * SMOOTH_DEFLECTOR_COUNT],
            halo_table,
            planes[image_index],
            rays,
            grid.tiles,
            tolerance,
        )
        transform = source_transforms[image_index]
        components = lens_lights[image_index]
        image = supersampled[image_index]
        stamp, (row_count, column_count) = stamps[image_index].ravel(), stamps[image_index].shape
        for ray in range(0, ray_count, SIMD_WIDTH):
            source_flux = interpolate_source_light(
                transform, stamp, row_count, column_count, load_vector(rays, ray), load_vector(rays, ray_count + ray)
            )
            store_vector(
                fluxes,
                ray,
                source_flux + evaluate_lens_light(components, load_vector(theta_x, ray), load_vector(theta_y, ray)),
            )
        for ray in range(ray_count):
            image[pixel_indices[ray]] = fluxes[ray]


@jit_kernel
def draw_white_noise(keys: Any, out: Any) -> None:
    """Fill `out` (image_count, pixel_count) with standard normal deviates, from one random stream key per image."""
    for image_index in range(len(keys)):
        key = keys[image_index]
        for pixel in range(out.shape[1]):
            out[image_index, pixel] = draw_normal(key, pixel)


@jit_kernel
def add_noise(images: Any, unit_noise: Any, exposures: Any) -> None:
    """Add background and shot noise to `images` (image_count, rows, columns), in place.

    `unit_noise` has unit variance and a one-pixel border, so that its correlation is valid up to the image's edge.
    """
    for image_index in range(len(images)):
        exposure = exposures[image_index]
        for row in range(images.shape[1]):
            image_row, noise_row = images[image_index, row], unit_noise[image_index, row + 1, 1:]
            for column in range(len(image_row)):
                image_row[column] = add_pixel_noise(image_row[column], noise_row[column], exposure)


def build_coefficient_table(deflectors: np.ndarray, series_tolerance: float = SERIES_TOLERANCE) -> np.ndarray:
    """Return the float32 coefficient table (deflectors.size, column_count) of an array of `DEFLECTOR` records."""
    flat_deflectors = np.ascontiguousarray(deflectors.ravel())
    power_laws = flat_deflectors[flat_deflectors["kind"] == POWER_LAW]
    table = np.empty(
        (len(flat_deflectors), compute_column_count(np.hypot(power_laws["a"], power_laws["b"]).max(initial=0))),
        np.float32,
    )
    fill_coefficient_table(flat_deflectors, table, series_tolerance)
    return table
