"""Rendering of `Scenes` on the CPU: halo sampling, ray tracing, PSF convolution and noise."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from halfmode.imaging.noise import compute_correlation_taps
from halfmode.imaging.psf import (
    SIGMA_PER_FWHM,
    add_separable_convolution_batch,
    compute_gaussian_taps,
    convolve_with_kernel,
)
from halfmode.imaging.psf_models import read_psf_image
from halfmode.lensing.raytracing import cpu
from halfmode.lensing.raytracing.cpu import build_coefficient_table
from halfmode.lensing.raytracing.profiles import DEFLECTOR, SERIES_TOLERANCE, compute_column_count
from halfmode.lensing.raytracing.tiles import build_ray_grid
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.cusps import compute_cusp_corrections
from halfmode.lensing.simulation.custom_profiles import expand_custom_halos, has_custom_profile
from halfmode.lensing.simulation.scene_batch import Scenes

# The kernel receives a tuple of exactly this many stamps, because a tuple's length is part of its numba type.
MAX_BATCH_SIZE = 16
MAX_RAYS_PER_BATCH = 700_000
MAX_HALOS_PER_BATCH = 400_000
MAX_CONVOLUTION_BATCH_PIXELS = 20_000_000


class PsfConvolver:
    """Applies a config's PSF to supersampled images.

    `kernel` is the supersampled kernel of the PSF file. Without a file it is None, and the PSF is a sum of Gaussians
    whose FWHM may differ between images.
    """

    def __init__(self, config: LensConfig) -> None:
        self.instrument, self.supersampling = config.instrument, config.accuracy.supersampling
        self.kernel = None if self.instrument.psf_file is None else self._read_kernel()

    def _read_kernel(self) -> np.ndarray:
        psf = read_psf_image(str(self.instrument.psf_file))
        return psf.to_supersampled_kernel(
            self.instrument.pixel_scale, self.supersampling, self.instrument.psf_is_effective
        )

    def iterate_gaussian_components(self, fwhm: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """Yield (flux fraction, 1-D taps per image) of each Gaussian component, for the core's `fwhm` in arcsec."""
        sigma = fwhm.astype(float) * SIGMA_PER_FWHM * self.supersampling / self.instrument.pixel_scale
        for flux_fraction, relative_width in self.instrument.psf_gaussians:
            yield float(flux_fraction), compute_gaussian_taps(sigma * relative_width, self.supersampling)

    def convolve_and_bin(self, supersampled: np.ndarray, fwhm: np.ndarray) -> np.ndarray:
        """Convolve `supersampled` (image_count, rows, columns) with the PSF, and bin it to detector pixels."""
        if self.kernel is not None:
            batch_size = max(1, MAX_CONVOLUTION_BATCH_PIXELS // (supersampled.shape[-1] + max(self.kernel.shape)) ** 2)
            batches = np.split(supersampled, range(batch_size, len(supersampled), batch_size))
            return np.concatenate([convolve_with_kernel(batch, self.kernel, self.supersampling) for batch in batches])
        images = np.zeros((len(supersampled), self.instrument.pixels, self.instrument.pixels), np.float32)
        for flux_fraction, taps in self.iterate_gaussian_components(fwhm):
            add_separable_convolution_batch(supersampled, taps, self.supersampling, flux_fraction, images)
        return images


@dataclass(frozen=True)
class HaloSample:
    """The halos of a batch of images.

    The `start` and `stop` of `planes` (image_count, plane_count) index both `deflectors` and `coefficient_table`.
    """

    planes: np.ndarray
    deflectors: np.ndarray
    coefficient_table: np.ndarray


def compute_halo_column_count(planes: np.ndarray) -> int:
    """Return the coefficient table width for the most elliptical halo that `planes` can contain."""
    return compute_column_count(planes["ellipticity"].max() * np.sqrt(2))


def compute_halo_series_tolerance(config: LensConfig) -> float:
    """Return the relative truncation tolerance of the angular series of power-law halos.

    It can exceed the main lens's, because halo deflections are far below an arcsec and their errors are uncorrelated.
    """
    return max(SERIES_TOLERANCE, 4 * config.accuracy.tolerance)


class CpuRenderer:
    """Renders the scenes of one config on the calling thread, in batches of at most `MAX_BATCH_SIZE`."""

    def __init__(self, config: LensConfig) -> None:
        self.config, self.psf_convolver = config, PsfConvolver(config)
        self.pixels_per_side = config.instrument.pixels
        self.rays_per_side = self.pixels_per_side * config.accuracy.supersampling
        self.ray_grid = build_ray_grid(
            self.rays_per_side, config.instrument.pixel_scale / config.accuracy.supersampling
        )

    def render_images(self, scenes: Scenes, noise: bool = True) -> np.ndarray:
        """Return the images (image_count, rows, columns) in e⁻/s."""
        max_halo_count = int(scenes.planes["stop"].sum(axis=1).max()) + 1
        batch_size = max(
            1, min(MAX_BATCH_SIZE, MAX_RAYS_PER_BATCH // self.rays_per_side**2, MAX_HALOS_PER_BATCH // max_halo_count)
        )
        images = np.empty((len(scenes), self.pixels_per_side, self.pixels_per_side), np.float32)
        for start in range(0, len(scenes), batch_size):
            batch, out = scenes[start : start + batch_size], images[start : start + batch_size]
            out[:] = self.render_noiseless(batch, self.draw_halos(batch))
            if noise:
                add_noise(out, batch.exposures)
        return images

    def draw_halos(self, scenes: Scenes) -> HaloSample:
        """Draw the halos of at most `MAX_BATCH_SIZE` scenes, and compute their coefficients and mass sheets."""
        planes = scenes.compute_indexed_planes()
        deflectors = np.zeros(planes["stop"][-1, -1], DEFLECTOR)
        if len(deflectors):
            pixel_scale = self.config.instrument.pixel_scale
            cpu.draw_halos(planes, self._find_arc_pixels(scenes), self.pixels_per_side, pixel_scale, deflectors)
        if has_custom_profile(self.config):
            deflectors = expand_custom_halos(self.config, planes, deflectors)
        table = np.empty((len(deflectors), compute_halo_column_count(planes)), np.float32)
        cpu.fill_coefficient_table(deflectors, table, compute_halo_series_tolerance(self.config))
        cpu.compute_mass_sheets(planes.ravel(), table)
        return HaloSample(planes, deflectors, table)

    def _find_arc_pixels(self, scenes: Scenes) -> np.ndarray:
        """Return the pixels on which subhalos may be placed, in the format of `cpu.find_arc_pixels`."""
        if self.config.subhalos.placement != "arcs":
            return np.zeros((len(scenes), 1), np.int32)
        source_only = scenes.remove_halos().remove_lens_light()
        lensed_sources = self.render_noiseless(source_only, self.draw_halos(source_only)).reshape(len(scenes), -1)
        peaks = lensed_sources.max(axis=1)
        arc_pixels = np.empty((len(scenes), lensed_sources.shape[1] + 1), np.int32)
        cpu.find_arc_pixels(lensed_sources, np.minimum(peaks * scenes.exposures["arc_threshold"], peaks), arc_pixels)
        return arc_pixels

    def render_noiseless(self, scenes: Scenes, halos: HaloSample) -> np.ndarray:
        """Return the PSF-convolved images, in e⁻/s, of at most `MAX_BATCH_SIZE` scenes."""
        return self.psf_convolver.convolve_and_bin(
            self.render_supersampled(scenes, halos), scenes.exposures["psf_fwhm"]
        )

    def render_supersampled(self, scenes: Scenes, halos: HaloSample) -> np.ndarray:
        """Return the flux of each ray in e⁻/s, before PSF convolution, for at most `MAX_BATCH_SIZE` scenes."""
        supersampled = np.empty((len(scenes), self.rays_per_side, self.rays_per_side), np.float32)
        stamps = (*scenes.stamps, *[scenes.stamps[0]] * (MAX_BATCH_SIZE - len(scenes)))
        cpu.render_supersampled(
            build_coefficient_table(scenes.smooth_deflectors),
            halos.coefficient_table,
            halos.planes,
            scenes.source_transforms,
            stamps,
            scenes.lens_lights,
            self.ray_grid,
            self.config.accuracy.tolerance,
            supersampled.reshape(len(scenes), -1),
        )
        if scenes.lens_lights.size:
            ray_spacing = self.config.instrument.pixel_scale / self.config.accuracy.supersampling
            indices, fluxes = compute_cusp_corrections(scenes.lens_lights, self.rays_per_side, ray_spacing)
            supersampled.ravel()[indices] += fluxes
        return supersampled


def add_noise(images: np.ndarray, exposures: np.ndarray) -> None:
    """Add background and shot noise to `images` in place, given one `EXPOSURE` record per image."""
    image_count, row_count, column_count = images.shape
    unit_noise = np.empty((image_count, row_count + 2, column_count + 2), np.float32)
    cpu.draw_white_noise(exposures["key"].copy(), unit_noise.reshape(image_count, -1))
    if exposures["correlation"].any():
        white_noise, unit_noise = unit_noise, np.zeros_like(unit_noise)
        add_separable_convolution_batch(
            white_noise, compute_correlation_taps(exposures["correlation"]), 1, 1.0, unit_noise
        )
    cpu.add_noise(images, unit_noise, exposures)
