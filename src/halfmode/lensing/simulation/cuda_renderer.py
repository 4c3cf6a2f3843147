"""Rendering of `Scenes` on a GPU. Halos are drawn on the device, and the images are returned as a device tensor.

All device memory comes from torch's caching allocator. numba would call the driver for each array, which stalls the
GPU.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numba import config, cuda
from torch import Tensor
from torch.nn.functional import pad

from halfmode.imaging.noise import compute_correlation_taps
from halfmode.lensing.raytracing import cuda as kernels
from halfmode.lensing.raytracing.cpu import build_coefficient_table
from halfmode.lensing.raytracing.profiles import DEFLECTOR
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.cpu_renderer import (
    PsfConvolver,
    compute_halo_column_count,
    compute_halo_series_tolerance,
)
from halfmode.lensing.simulation.cusps import compute_cusp_corrections
from halfmode.lensing.simulation.scene_batch import Scenes

MAX_BATCH_SIZE = 8192
MAX_RAYS_PER_BATCH = 50_000_000
MAX_HALOS_PER_BATCH = 5_000_000
THREADS_PER_BLOCK = 128
_launch_lock = threading.Lock()


@contextmanager
def lock_kernel_launches(device: torch.device) -> Iterator[None]:
    """Serialise kernel launches on `device`, and suppress numba's low-occupancy warning for small batches."""
    with _launch_lock, cuda.gpus[device.index or 0]:
        previous_setting, config.CUDA_LOW_OCCUPANCY_WARNINGS = config.CUDA_LOW_OCCUPANCY_WARNINGS, 0
        try:
            yield
        finally:
            config.CUDA_LOW_OCCUPANCY_WARNINGS = previous_setting


def compute_launch_dimensions(image_count: int, threads_per_image: int) -> tuple[tuple[int, int], int]:
    """Return (grid dimensions, block size) for a launch in which blockIdx.y is the image index."""
    return (-(-threads_per_image // THREADS_PER_BLOCK), image_count), THREADS_PER_BLOCK


def as_kernel_array(tensor: Tensor) -> Any:
    """Return a view of `tensor` that a kernel accepts: a host array under numba's CUDA simulator."""
    return tensor.numpy() if tensor.is_cpu else cuda.as_cuda_array(tensor, sync=False)


def upload_array(array: np.ndarray, device: torch.device) -> Any:
    """Copy `array`, which may have a structured dtype, to `device` as a kernel argument."""
    raw_bytes = np.frombuffer(array.tobytes(), np.uint8)
    return _cast_device_memory(torch.tensor(raw_bytes, device=device), array.shape, array.dtype)


def create_device_array(count: int, dtype: np.dtype, device: torch.device) -> Any:
    """Allocate an uninitialised kernel array of `count` elements on `device`."""
    return _cast_device_memory(torch.empty(count * dtype.itemsize, dtype=torch.uint8, device=device), (count,), dtype)


def _cast_device_memory(memory: Tensor, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """View the byte tensor `memory` as a kernel array of `shape` and `dtype`."""
    if memory.is_cpu:
        return np.ndarray(shape, dtype, memory.numpy())
    array_interface = {"shape": shape, "typestr": dtype, "data": (memory.data_ptr(), False), "version": 3}
    return cuda.from_cuda_array_interface(array_interface, owner=memory, sync=False)


def _add_separable_convolution(
    supersampled: Tensor, taps: np.ndarray, supersampling: int, weight: float, out: Tensor
) -> None:
    """Run the GPU equivalent of `imaging.psf.add_separable_convolution_batch`.

    torch's convolution is not used because it may run in TF32, whose precision is too low for bright arcs.
    """
    image_count, input_size, output_size = len(supersampled), supersampled.shape[1], out.shape[1]
    device_taps = upload_array(taps.astype(np.float32), supersampled.device)
    row_filtered = as_kernel_array(supersampled.new_zeros((image_count, output_size, input_size)))
    kernels.filter_rows[compute_launch_dimensions(image_count, output_size * input_size)](
        as_kernel_array(supersampled), device_taps, supersampling, np.float32(1), row_filtered
    )
    kernels.filter_rows[compute_launch_dimensions(image_count, output_size**2)](
        row_filtered, device_taps, supersampling, np.float32(weight), as_kernel_array(out)
    )


class CudaRenderer:
    """Renders the scenes of one config on `device`, with the same random streams as `CpuRenderer`."""

    def __init__(self, config: LensConfig, device: torch.device) -> None:
        self.config, self.psf_convolver, self.device = config, PsfConvolver(config), device
        self.pixels_per_side, self.supersampling = config.instrument.pixels, config.accuracy.supersampling
        self.rays_per_side = self.pixels_per_side * self.supersampling

    def render_images(self, scenes: Scenes, noise: bool = True) -> Tensor:
        """Return the images (image_count, rows, columns) in e⁻/s, on the device."""
        max_halo_count = int(scenes.planes["stop"].sum(axis=1).max()) + 1
        batch_size = max(
            1, min(MAX_BATCH_SIZE, MAX_RAYS_PER_BATCH // self.rays_per_side**2, MAX_HALOS_PER_BATCH // max_halo_count)
        )
        with lock_kernel_launches(self.device):
            return torch.cat(
                [
                    self._render_batch(scenes[start : start + batch_size], noise)
                    for start in range(0, len(scenes), batch_size)
                ]
            )

    def _render_batch(self, scenes: Scenes, noise: bool) -> Tensor:
        stamp_atlas = self._upload_stamp_atlas(scenes)
        images = self._render_noiseless(scenes, stamp_atlas, *self._draw_halos(scenes, stamp_atlas))
        return self._add_noise(images, scenes.exposures) if noise else images

    def _create_tensor(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _upload_array(self, array: np.ndarray) -> Any:
        return upload_array(array, self.device)

    def _upload_stamp_atlas(self, scenes: Scenes) -> tuple[Any, Any]:
        """Upload each distinct stamp once. Return the flat atlas, and (start, rows, columns) of each image's stamp."""
        unique_stamps = {id(stamp): stamp for stamp in scenes.stamps}
        starts = dict(
            zip(unique_stamps, np.cumsum([0, *(stamp.size for stamp in unique_stamps.values())]), strict=False)
        )
        stamp_layouts = np.array([(starts[id(stamp)], *stamp.shape) for stamp in scenes.stamps])
        atlas = np.concatenate([stamp.ravel() for stamp in unique_stamps.values()])
        return self._upload_array(atlas), self._upload_array(stamp_layouts)

    def _draw_halos(self, scenes: Scenes, stamp_atlas: tuple[Any, Any]) -> tuple[Any, Tensor]:
        """Draw the halos of `scenes`. Return the device's planes, with their mass sheets, and coefficient table."""
        indexed_planes = scenes.compute_indexed_planes()
        halo_count, planes = int(indexed_planes["stop"][-1, -1]), self._upload_array(indexed_planes)
        halo_table = self._create_tensor(max(halo_count, 1), compute_halo_column_count(indexed_planes))
        if halo_count:
            arc_pixels, pixel_scale = self._find_arc_pixels(scenes, stamp_atlas), self.config.instrument.pixel_scale
            deflectors = create_device_array(halo_count, DEFLECTOR, self.device)
            kernels.draw_halos[len(scenes), THREADS_PER_BLOCK](
                planes,
                as_kernel_array(arc_pixels),
                self.pixels_per_side,
                pixel_scale,
                compute_halo_series_tolerance(self.config),
                deflectors,
                as_kernel_array(halo_table),
            )
            kernels.compute_mass_sheets[len(scenes), 32](planes, as_kernel_array(halo_table))
        return planes, halo_table

    def _find_arc_pixels(self, scenes: Scenes, stamp_atlas: tuple[Any, Any]) -> Tensor:
        """Return the pixels on which subhalos may be placed, in the format of `cpu.find_arc_pixels`."""
        if self.config.subhalos.placement != "arcs":
            return torch.zeros((len(scenes), 1), dtype=torch.int32, device=self.device)
        source_only = scenes.remove_halos().remove_lens_light()
        lensed_sources = self._render_noiseless(
            source_only, stamp_atlas, *self._draw_halos(source_only, stamp_atlas)
        ).flatten(1)
        peaks = lensed_sources.amax(1, keepdim=True)
        thresholds = lensed_sources.new_tensor(scenes.exposures["arc_threshold"].copy())[:, None]
        is_below_threshold = lensed_sources < torch.minimum(peaks * thresholds, peaks)
        return torch.cat(
            [is_below_threshold.byte().argsort(dim=1, stable=True), (~is_below_threshold).sum(1, keepdim=True)], 1
        ).int()

    def _render_noiseless(
        self, scenes: Scenes, stamp_atlas: tuple[Any, Any], planes: Any, halo_table: Tensor
    ) -> Tensor:
        supersampled = self._create_tensor(len(scenes), self.rays_per_side, self.rays_per_side)
        smooth_table, source_transforms, lens_lights = map(
            self._upload_array,
            (build_coefficient_table(scenes.smooth_deflectors), scenes.source_transforms, scenes.lens_lights),
        )
        ray_spacing = self.config.instrument.pixel_scale / self.supersampling
        kernels.render_supersampled[compute_launch_dimensions(len(scenes), self.rays_per_side**2)](
            smooth_table,
            as_kernel_array(halo_table),
            planes,
            source_transforms,
            *stamp_atlas,
            lens_lights,
            ray_spacing,
            as_kernel_array(supersampled),
        )
        if scenes.lens_lights.size:
            indices, fluxes = compute_cusp_corrections(scenes.lens_lights, self.rays_per_side, ray_spacing)
            supersampled.view(-1).index_add_(
                0, torch.as_tensor(indices, device=self.device), supersampled.new_tensor(fluxes)
            )
        if self.psf_convolver.kernel is not None:
            return self._convolve_with_kernel(supersampled, supersampled.new_tensor(self.psf_convolver.kernel))
        images = self._create_tensor(len(scenes), self.pixels_per_side, self.pixels_per_side).zero_()
        for flux_fraction, taps in self.psf_convolver.iterate_gaussian_components(scenes.exposures["psf_fwhm"]):
            _add_separable_convolution(supersampled, taps, self.supersampling, flux_fraction, images)
        return images

    def _convolve_with_kernel(self, supersampled: Tensor, kernel: Tensor) -> Tensor:
        """Run the GPU equivalent of `imaging.psf.convolve_with_kernel`."""
        row_padding, column_padding = ((length - self.supersampling) // 2 for length in kernel.shape)
        padded = pad(supersampled, (column_padding, column_padding, row_padding, row_padding), "replicate")
        shape = padded.shape[1:]
        blurred = torch.fft.irfft2(torch.fft.rfft2(padded) * torch.fft.rfft2(kernel, shape), shape)
        return blurred[
            :, kernel.shape[0] - 1 :: self.supersampling, kernel.shape[1] - 1 :: self.supersampling
        ].contiguous()

    def _add_noise(self, images: Tensor, exposures: np.ndarray) -> Tensor:
        device_exposures, padded_size = self._upload_array(exposures), self.pixels_per_side + 2
        unit_noise = self._create_tensor(len(images), padded_size, padded_size)
        kernels.draw_white_noise[compute_launch_dimensions(len(images), padded_size**2)](
            device_exposures, as_kernel_array(unit_noise.flatten(1))
        )
        if exposures["correlation"].any():
            white_noise, unit_noise = unit_noise, torch.zeros_like(unit_noise)
            _add_separable_convolution(
                white_noise, compute_correlation_taps(exposures["correlation"]), 1, 1.0, unit_noise
            )
        cropped_noise = unit_noise[:, 1:-1, 1:-1].contiguous().flatten(1)
        kernels.add_noise[compute_launch_dimensions(len(images), self.pixels_per_side**2)](
            as_kernel_array(images.flatten(1)), as_kernel_array(cropped_noise), device_exposures
        )
        return images
