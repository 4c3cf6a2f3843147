"""Rendering of star particles into mock images with a band, a PSF and a noise model.

The defaults are the imaging configuration of Filipp et al. 2025.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from halfmode.galaxies.images.deposit import deposit_particles
from halfmode.galaxies.images.photometry import (
    Band,
    compute_band_from_grid,
    compute_dust_transmission,
    load_builtin_band,
)
from halfmode.galaxies.particles import Stars
from halfmode.imaging.fits_io import read_image, read_psf_image
from halfmode.imaging.flux import JANSKY_AB_MAGNITUDE
from halfmode.imaging.noise import compute_background_rms
from halfmode.imaging.psf import SIGMA_PER_FWHM, build_supersampled_kernel, convolve_with_gaussian, convolve_with_kernel
from halfmode.physics.cosmology import RADIANS_PER_ARCSEC, compute_luminosity_distance
from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import ProgressCallback
from halfmode.runtime.settings import Settings
from halfmode.runtime.workers import Workers, resolve_thread_count

LUMINOSITY, COUNT_RATE, JANSKY = "erg/s/Hz", "e-/s", "Jy"
_CM_PER_KPC = 3.0856775814913673e21


PAPER_PIXEL_KPC, PAPER_NOISE = 0.78125, 1e23
MAX_SUPERSAMPLED_PIXELS = 8192
MAX_VIEWS = 10_000
_AXIS_PERMUTATIONS = {"z": [0, 1, 2], "x": [1, 2, 0], "y": [2, 0, 1]}


@dataclass(frozen=True)
class RedshiftDistance:
    """A galaxy's redshift and luminosity distance, which convert physical units to observed units."""

    redshift: float
    luminosity_distance_kpc: float

    @classmethod
    def from_redshift(cls, redshift: float | None, distance_mpc: float | None) -> RedshiftDistance | None:
        """Use `distance_mpc` if set, else derive the distance from `redshift`. Return None if both are 0 or None."""
        if distance_mpc:
            return cls(redshift or 0.0, 1000 * distance_mpc)
        return cls(redshift, float(compute_luminosity_distance(redshift))) if redshift else None

    @property
    def kpc_per_arcsec(self) -> float:
        return self.luminosity_distance_kpc / (1 + self.redshift) ** 2 * RADIANS_PER_ARCSEC

    @property
    def jansky_per_luminosity(self) -> float:
        """The flux density in Jy of 1 erg/s/Hz: f_ν = (1 + z) L_ν / 4πD², with L_ν in the rest-frame band."""
        return 1e23 * (1 + self.redshift) / (4 * np.pi * (self.luminosity_distance_kpc * _CM_PER_KPC) ** 2)


def compute_jansky_per_count(zero_point: float) -> float:
    """Return the flux density in Jy of a pixel value of 1, whose AB magnitude is `zero_point`."""
    return 10 ** (0.4 * (JANSKY_AB_MAGNITUDE - zero_point))


class CameraSettings(Settings):
    """The band, pixel grid, PSF and noise of mock images. docs/galaxy-reference.md describes each key."""

    band: str | None = None
    grid: Path | None = None
    filter: Path | None = None
    dust: bool = False
    redshift: float = Field(default=0.0, ge=0, le=15)
    distance_mpc: float | None = Field(default=None, gt=0, le=1e6)
    unit: Literal["erg/s/Hz", "e-/s", "Jy"] | None = None
    zero_point: float | None = Field(default=None, ge=0, le=50)
    orientation: Literal["random", "x", "y", "z"] = "random"
    pixels: int = Field(default=128, ge=8)
    pixel_kpc: float = Field(default=PAPER_PIXEL_KPC, ge=1e-3, le=1e3)
    pixel_arcsec: float | None = Field(default=None, ge=1e-3, le=1e3)
    oversampling: int = Field(default=4, ge=1, le=16)
    psf_fwhm_kpc: float = Field(default=3 * PAPER_PIXEL_KPC / 4, ge=0, le=1e3)
    psf: Path | None = None
    psf_effective: bool = True
    noise: float | None = Field(default=None, ge=0, le=1e35)
    exposure: float | None = Field(default=None, gt=0, le=1e8)
    sky_brightness: float = Field(default=22.3, ge=5, le=40)
    read_noise: float = Field(default=20.0, ge=0, le=1e4)
    blank_sky: Path | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.pixels * self.oversampling > MAX_SUPERSAMPLED_PIXELS:
            raise ValueError(
                f"pixels × oversampling = {self.pixels} × {self.oversampling} exceeds the limit of "
                f"{MAX_SUPERSAMPLED_PIXELS}"
            )
        if (self.grid is None) != (self.filter is None):
            raise ValueError("only one of grid and filter is set; set both or neither")
        if self.blank_sky and self.noise:
            raise ValueError(f"blank_sky and noise = {self.noise:g} both define the background noise; set one")
        return self


class ImageSpecification(Settings):
    """The image properties resolved from `CameraSettings`. Images, datasets and models store them as `optics`.

    `pixels` is the side length. `per_luminosity` is the pixel value, in `unit`, of 1 erg/s/Hz. `noise` is the RMS of
    a background pixel, in `unit`.
    """

    band: str
    redshift: float
    unit: str
    pixels: int
    pixel_kpc: float
    pixel_arcsec: float | None
    psf_fwhm_kpc: float
    per_luminosity: float
    zero_point: float | None
    noise: float


@dataclass(frozen=True)
class Camera:
    """A renderer of mock images. It holds the contents of its input files, so it can be pickled to remote workers."""

    settings: CameraSettings
    specification: ImageSpecification
    band: Band
    psf_kernel: np.ndarray | None
    blank_sky: np.ndarray | None

    @classmethod
    def from_settings(cls, settings: CameraSettings) -> Self:
        """Read the files that `settings` names, and resolve the unit, pixel size and noise level."""
        distance, band = RedshiftDistance.from_redshift(settings.redshift, settings.distance_mpc), _load_band(settings)
        unit = settings.unit or (COUNT_RATE if distance else LUMINOSITY)
        zero_point = band.zero_point if settings.zero_point is None else settings.zero_point
        _validate_units(settings, unit, zero_point, distance)
        pixel_kpc, pixel_arcsec = _compute_pixel_size(settings, distance)
        luminosity_scale = _compute_luminosity_scale(unit, zero_point, distance)
        psf_kernel, fwhm_pixels = _build_psf_kernel(settings, pixel_arcsec) if settings.psf else (None, None)
        blank_sky = _read_blank_sky(settings, pixel_arcsec) if settings.blank_sky and settings.noise != 0 else None
        if settings.noise is not None:
            noise = settings.noise
        elif blank_sky is not None:
            noise = float(blank_sky.std(dtype=float))
        elif settings.exposure:
            background_parameters = (
                settings.sky_brightness,
                zero_point,
                pixel_arcsec,
                settings.exposure,
                settings.read_noise,
            )
            noise = float(compute_background_rms(*background_parameters))
        else:  # the depth of Filipp et al. 2025 in mag/arcsec²; in luminosity it grows with cosmological dimming
            dimming = (1 + settings.redshift) ** 3
            noise = PAPER_NOISE * luminosity_scale * dimming * pixel_kpc / PAPER_PIXEL_KPC
        if fwhm_pixels is None and settings.psf_fwhm_kpc > settings.pixels * pixel_kpc:
            raise InputError(
                f"psf_fwhm_kpc = {settings.psf_fwhm_kpc:g} is wider than the image "
                f"({settings.pixels * pixel_kpc:g} kpc); lower it, or raise pixels"
            )
        specification = ImageSpecification(
            band=band.name,
            redshift=settings.redshift,
            unit=unit,
            pixels=settings.pixels,
            pixel_kpc=pixel_kpc,
            pixel_arcsec=pixel_arcsec,
            psf_fwhm_kpc=settings.psf_fwhm_kpc if fwhm_pixels is None else fwhm_pixels * pixel_kpc,
            per_luminosity=luminosity_scale,
            zero_point=zero_point if unit == COUNT_RATE else None,
            noise=noise,
        )
        return cls(settings, specification, band, psf_kernel, blank_sky)

    def compute_checksum(self) -> str:
        """Hash the arrays read from files, so that a resumed run detects a changed input."""
        arrays = (self.band.luminosity, self.psf_kernel, self.blank_sky)
        # Drop the low 8 mantissa bits, which may differ between machines.
        truncated = (np.asarray(array, np.float32).view(np.uint32) >> 8 for array in arrays if array is not None)
        return hashlib.sha256(b"".join(array.tobytes() for array in truncated)).hexdigest()[:16]

    def render_views(
        self,
        stars: Stars,
        view_count: int,
        seed_key: tuple[int, ...],
        threads: int | None = 1,
        update_progress: ProgressCallback | None = None,
        band_index: int = 0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return images (view_count, pixels, pixels) and their projection axes (view_count, 3, 3).

        The axes are unit vectors along increasing column, along increasing row, and towards the observer. A view's
        orientation and noise depend only on `seed_key` and the view's index. `band_index` changes only the noise.
        """
        stars = stars.smoothed(threads)
        luminosities = self.band.compute_luminosities(stars)
        worker_count = min(resolve_thread_count(threads), view_count)

        def render_view(view_index: int) -> tuple[np.ndarray, np.ndarray]:
            rng = np.random.default_rng([*seed_key, view_index])
            axes = self._sample_projection_axes(rng)
            signal = self._render_noiseless_image(
                stars, luminosities, axes, resolve_thread_count(threads) // worker_count
            )
            noise_rng = np.random.default_rng([*seed_key, view_index, band_index]) if band_index else rng
            return self._add_noise(signal, noise_rng), axes

        size = self.settings.pixels
        images, view_axes = np.empty((view_count, size, size), np.float32), np.empty((view_count, 3, 3))
        for view_index, result in enumerate(Workers(worker_count).map(render_view, range(view_count))):
            images[view_index], view_axes[view_index] = result
            if update_progress:
                update_progress(view_index + 1)
        return images, view_axes

    def _sample_projection_axes(self, rng: np.random.Generator) -> np.ndarray:
        """Return the axes (3, 3) of `settings.orientation`: a coordinate axis, or an isotropic random direction."""
        if self.settings.orientation != "random":
            return np.eye(3)[_AXIS_PERMUTATIONS[self.settings.orientation]]
        line_of_sight, random_vector = rng.normal(size=(2, 3))
        column_axis = np.cross(random_vector, line_of_sight)
        axes = np.array([column_axis, np.cross(line_of_sight, column_axis), line_of_sight])
        return axes / np.linalg.norm(axes, axis=1, keepdims=True)

    def _render_noiseless_image(
        self, stars: Stars, luminosities: np.ndarray, axes: np.ndarray, threads: int
    ) -> np.ndarray:
        """Attenuate, deposit, convolve and bin the particle `luminosities` into an image in the output unit."""
        specification, oversampling = self.specification, self.settings.oversampling
        if self.settings.dust:
            rest_wavelength = self.band.pivot_wavelength / (1 + specification.redshift)
            luminosities = luminosities * compute_dust_transmission(
                stars, axes, rest_wavelength, specification.pixel_kpc, specification.pixels
            )
        assert stars.smoothing is not None
        subpixel_kpc = specification.pixel_kpc / oversampling
        supersampled = deposit_particles(
            stars.positions,
            stars.smoothing,
            luminosities,
            axes,
            subpixel_kpc,
            specification.pixels * oversampling,
            threads,
        )
        if self.psf_kernel is None:
            convolved = convolve_with_gaussian(
                supersampled, specification.psf_fwhm_kpc * SIGMA_PER_FWHM / subpixel_kpc, oversampling
            )
        else:
            convolved = convolve_with_kernel(supersampled, self.psf_kernel, oversampling)
        return convolved.astype(float) * specification.per_luminosity

    def _add_noise(self, signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add shot noise if `exposure` is set, then Gaussian background noise or a random blank-sky cut-out."""
        exposure = self.settings.exposure
        if self.settings.noise == 0:
            return signal
        if exposure:
            signal = rng.poisson(np.clip(signal * exposure, 0, 1e18)) / exposure
        if self.blank_sky is None:
            return signal + self.specification.noise * rng.standard_normal(signal.shape)
        size = len(signal)
        row, column = rng.integers(np.subtract(self.blank_sky.shape, size - 1))
        sky_cutout = self.blank_sky[row : row + size, column : column + size]
        row_step, column_step = rng.choice([-1, 1], 2)
        return signal + sky_cutout[::row_step, ::column_step]


def _load_band(settings: CameraSettings) -> Band:
    if settings.grid is None or settings.filter is None:
        return load_builtin_band(settings.band or "F105W", settings.redshift)
    name = settings.band or settings.filter.stem
    return compute_band_from_grid(name, settings.grid, settings.filter, settings.redshift)


def _compute_pixel_size(settings: CameraSettings, distance: RedshiftDistance | None) -> tuple[float, float | None]:
    """Return the pixel size in kpc and in arcsec. The latter is None without a `distance`."""
    if distance is None:
        return settings.pixel_kpc, None
    if settings.pixel_arcsec:
        return settings.pixel_arcsec * distance.kpc_per_arcsec, settings.pixel_arcsec
    return settings.pixel_kpc, settings.pixel_kpc / distance.kpc_per_arcsec


def _compute_luminosity_scale(unit: str, zero_point: float | None, distance: RedshiftDistance | None) -> float:
    """Return the pixel value, in `unit`, of 1 erg/s/Hz."""
    if distance is None or unit == LUMINOSITY:
        return 1.0
    jansky_per_unit = 1.0 if unit == JANSKY else compute_jansky_per_count(zero_point or 0)
    return distance.jansky_per_luminosity / jansky_per_unit


def _validate_units(
    settings: CameraSettings, unit: str, zero_point: float | None, distance: RedshiftDistance | None
) -> None:
    angular_keys = [key for key in ("pixel_arcsec", "exposure") if getattr(settings, key)]
    if distance is None and (angular_keys or unit != LUMINOSITY):
        raise InputError(f"{angular_keys[0] if angular_keys else unit} needs a distance; set redshift or distance_mpc")
    if unit == COUNT_RATE and zero_point is None:
        raise InputError("unit e-/s with a custom filter requires zero_point, the AB magnitude of 1 e-/s")
    if settings.exposure and unit != COUNT_RATE:
        raise InputError(f"exposure models electron counts, so unit must be {COUNT_RATE}, not {unit}")


def read_psf(path: Path) -> tuple[np.ndarray, float | None, float]:
    """Return a PSF image, its pixel scale in arcsec (None if absent), and its FWHM in PSF pixels.

    The FWHM derives from the area above half maximum, and stored models record it. `fit_psf_fwhm` is no substitute:
    it also weights the wings, and its result is larger by more than a model's tolerance.
    """
    from scipy.ndimage import zoom

    psf = read_psf_image(path)
    row, column = np.unravel_index(psf.pixels.argmax(), psf.pixels.shape)
    core = psf.pixels[max(row - 24, 0) : row + 25, max(column - 24, 0) : column + 25]
    upsampled_core = zoom(core.astype(float), 8, mode="grid-constant", grid_mode=True)
    half_maximum_area = (upsampled_core > upsampled_core.max() / 2).sum()
    return psf.pixels, psf.pixel_scale, float(2 * np.sqrt(half_maximum_area / np.pi) / 8)


def _build_psf_kernel(settings: CameraSettings, pixel_arcsec: float | None) -> tuple[np.ndarray, float]:
    """Return the PSF on the supersampled grid, and its FWHM in image pixels.

    A PSF file without a pixel scale is assumed to have the image's.
    """
    assert settings.psf is not None
    psf, psf_pixel_arcsec, fwhm = read_psf(settings.psf)
    if psf_pixel_arcsec and pixel_arcsec is None:
        raise InputError(f"{settings.psf} is in arcsec, which needs a distance; set redshift or distance_mpc")
    scale_ratio = psf_pixel_arcsec / pixel_arcsec if psf_pixel_arcsec and pixel_arcsec else 1.0
    if max(psf.shape) * scale_ratio * settings.oversampling > MAX_SUPERSAMPLED_PIXELS:
        raise InputError(f"{settings.psf} spans more than {MAX_SUPERSAMPLED_PIXELS} subpixels; crop it")
    # Sampling a PSF much narrower than a subpixel would miss its core.
    if fwhm * scale_ratio * settings.oversampling < 1 and psf_pixel_arcsec:
        raise InputError(f"{settings.psf} is narrower than a subpixel; set pixel_arcsec, or raise oversampling")
    return build_supersampled_kernel(
        psf, scale_ratio, settings.oversampling, settings.psf_effective
    ), fwhm * scale_ratio


def _read_blank_sky(settings: CameraSettings, pixel_arcsec: float | None) -> np.ndarray:
    """Read `settings.blank_sky`, validate it against the camera's pixel grid, and subtract its median."""
    assert settings.blank_sky is not None
    sky = read_image(settings.blank_sky)
    if sky.pixels.ndim != 2 or min(sky.pixels.shape) < settings.pixels:
        raise InputError(
            f"{sky.name} has shape {sky.pixels.shape}; blank_sky must be one image of at least "
            f"{settings.pixels} pixels per side"
        )
    if not np.isfinite(sky.pixels).all() or (sky.pixels == 0).mean() > 0.05:
        raise InputError(f"{sky.name} has pixels with no data (NaN or 0); crop it to a fully exposed region")
    if sky.pixel_scale and not np.isclose(sky.pixel_scale, pixel_arcsec or 0, rtol=0.02):
        raise InputError(
            f"{sky.name} has pixels of {sky.pixel_scale:.4g} arcsec; set pixel_arcsec to that, and a redshift"
        )
    return sky.pixels - np.median(sky.pixels)
