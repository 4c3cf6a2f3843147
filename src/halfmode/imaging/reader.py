"""Read telescope images of lenses, galaxies and source stamps, with their noise maps, masks and PSFs."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import binary_opening

from halfmode.imaging.containers import ExtensionRole
from halfmode.imaging.ds9_regions import is_region_file, read_region_mask
from halfmode.imaging.extensions import (
    FULL_WINDOW,
    ImageExtension,
    ImageFile,
    Window,
    get_window_origin,
    open_image_file,
    split_extension_selector,
)
from halfmode.imaging.flux import FluxScale, derive_flux_scale, get_header_unit, match_noise_unit
from halfmode.imaging.headers import Header
from halfmode.imaging.instrument_table import parse_instrument_name
from halfmode.imaging.observation import Observation, observe
from halfmode.imaging.psf_files import PsfTarget
from halfmode.imaging.psf_models import PsfImage
from halfmode.imaging.quality_flags import decode_bad_pixels, has_flag_convention
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import warn_once

# Noise maps flag bad pixels with huge values: at least this multiple of the map's 5th percentile.
BAD_NOISE_FACTOR = 1000
_NOISE_ROLES = ExtensionRole.NOISE, ExtensionRole.VARIANCE
# grizli and the Legacy Survey store the weight map in a separate file in the same directory.
_WEIGHT_FILENAME_SUBSTITUTIONS = (r"_sci(?=\.fits)", "_wht"), (r"(?<=-)image(?=-\w\.fits)", "invvar")


@dataclass(frozen=True)
class Stated:
    """User-supplied properties of an image, which override its header.

    `noise`, `weight`, `psf` and `mask` are file paths, and `mask_use` is the mask value of the pixels to use.
    `mask` may be a DS9 region file, whose value is 1 inside its shapes.
    `pixel_scale` is in arcsec, `exposure` in seconds, and `zero_point` is the AB magnitude of a pixel value of 1.
    """

    noise: StrPath | None = None
    weight: StrPath | None = None
    psf: StrPath | None = None
    mask: StrPath | None = None
    mask_use: bool | None = None
    pixel_scale: float | None = None
    unit: str | None = None
    zero_point: float | None = None
    exposure: float | None = None
    filter: str | None = None
    instrument: str | None = None


def list_input_files(path: StrPath, header_overrides: Stated) -> dict[str, StrPath]:
    """List every file that reading the image `path` may open, by purpose, without opening any.

    `TelescopeImage` opens no other file, so a cache key that covers these covers all of its input.
    """
    image_path, _ = split_extension_selector(path)
    weight_candidates = (
        image_path.parent / re.sub(pattern, replacement, image_path.name)
        for pattern, replacement in _WEIGHT_FILENAME_SUBSTITUTIONS
    )
    files = {name: getattr(header_overrides, name) for name in ("noise", "weight", "psf", "mask")}
    files["adjacent_weight"] = next(
        (candidate for candidate in weight_candidates if candidate != image_path and candidate.is_file()), None
    )
    return {"image": path} | {name: file for name, file in files.items() if file is not None}


@dataclass(frozen=True, eq=False)
class ImageSection:
    """A window of an image or cube, in the file's unit. `pixels`, `noise` and `weight` are NaN for missing data."""

    pixels: np.ndarray
    mask: np.ndarray
    noise: np.ndarray | None
    weight: np.ndarray | None


class TelescopeImage:
    """An open image with its auxiliary extensions. Only the requested windows are read."""

    def __init__(
        self, file: ImageFile, extension: ImageExtension, header_overrides: Stated, exit_stack: ExitStack
    ) -> None:
        self.extension, self.header_overrides = extension, header_overrides
        self._file, self._exit_stack = file, exit_stack
        self.name, self.shape = extension.name, extension.shape
        self.header: Header = extension.header
        self.pixel_scale = header_overrides.pixel_scale or self.header.pixel_scale
        self.exposure = header_overrides.exposure or self.header.exposure
        self.filter = header_overrides.filter or self.header.filter
        instrument = header_overrides.instrument or self.header.instrument
        self.instrument = parse_instrument_name(instrument or "", self.filter) or instrument
        self.input_files = list_input_files(extension.path, header_overrides)

    @cached_property
    def flux_scale(self) -> FluxScale:
        return derive_flux_scale(
            self.header, self.header_overrides.unit, self.pixel_scale, self.exposure, self.header_overrides.zero_point
        )

    @cached_property
    def psf(self) -> PsfImage | None:
        """The PSF at the centre of the image."""
        return self.read_psf()

    def read_psf(self, window: Window = FULL_WINDOW) -> PsfImage | None:
        """Read the PSF at the centre of `window`, with its geometry relative to the image. None if there is no PSF."""
        extension = self._open_external_extension("psf", ExtensionRole.PSF)
        extension = extension or self._find_auxiliary_extension(ExtensionRole.PSF)
        if extension is None:
            return None
        position = None
        if "STMPSIZE" in extension.header and (wcs := self.header.wcs) is not None and wcs.has_celestial:
            row, column = (np.mean(range(length)[axis]) for length, axis in zip(self.shape[-2:], window, strict=True))
            position = wcs.pixel_to_world(column, row)
        is_same_file = extension.path.samefile(self.extension.path)
        return PsfImage.from_extension(extension, PsfTarget(self.pixel_scale, self.header, position, is_same_file))

    @property
    def has_noise_map(self) -> bool:
        return ExtensionRole.NOISE in self._user_maps or self._find_auxiliary_extension(*_NOISE_ROLES) is not None

    def get_window(self, centre: tuple[float, float], half_width: float) -> Window:
        """Return the window within `half_width` pixels of (row, column) `centre`, clipped to the image."""
        rows, columns = (
            slice(
                max(int(np.floor(position - half_width + 0.5)), 0),
                min(int(np.ceil(position + half_width + 0.5)), length),
            )
            for position, length in zip(centre, self.shape[-2:], strict=True)
        )
        return rows, columns

    def read_section(self, window: Window = FULL_WINDOW) -> ImageSection:
        """Read `window`, with NaN for pixels that are flagged or unexposed, or have an invalid noise or weight."""
        pixels = self.extension.read(window)
        valid_mask = np.isfinite(pixels) & ~self._read_bad_pixel_flags(window)
        if "HMKIND" not in self.header:  # in halfmode's outputs, zeros are valid data
            valid_mask &= ~_find_unexposed_pixels(pixels)
        noise, weight = self._read_noise_map(window), self._read_weight_map(window)
        for values in (noise, weight):
            if values is not None:
                valid_mask &= np.isfinite(values)
        if self._user_maps.keys() == {ExtensionRole.WEIGHT}:
            noise = None  # the user's weight map overrides the file's noise map
        pixels[~valid_mask] = np.nan
        return ImageSection(pixels, self._read_mask(window, pixels.shape[-2:]), noise, weight)

    def read_observation(self, window: Window = FULL_WINDOW, electron_zero_point: float | None = None) -> Observation:
        """Read `window` as an `Observation`.

        `electron_zero_point`, the AB magnitude of 1 e⁻/s, is used if the file does not determine the electron rate.
        """
        if len(self.shape) != 2:
            raise InputError(f"{self.name} has shape {self.shape}; expected one 2-D image")
        if self.pixel_scale is None:
            raise InputError(f"{self.name} gives no pixel scale; add a WCS, or PIXSCALE in arcsec")
        self.header.validate_square_pixels()
        section, wcs = self.read_section(window), self.header.wcs
        observation = observe(
            section.pixels,
            self.pixel_scale,
            name=self.name,
            noise=section.noise,
            weight=section.weight,
            mask=section.mask,
            psf=self.read_psf(window),
            zero_point=self.flux_scale.zero_point,
            electron_rate=self.flux_scale.resolve_electron_rate(electron_zero_point),
            exposure=self.exposure,
            filter=self.filter,
            instrument=self.instrument,
        )
        window_wcs = wcs.slice(window) if wcs is not None and wcs.has_celestial else None
        # PHOTPLAM describes the header's filter, which the user may have overridden.
        is_header_filter = self.header.filter is None or self.extension.matches_band(self.filter or "")
        return replace(
            observation,
            origin=get_window_origin(window),
            wcs=window_wcs,
            wavelength=self.header.wavelength if is_header_filter else None,
            detector=self.header.detector,
        )

    def _open_external_extension(self, purpose: str, *roles: ExtensionRole) -> ImageExtension | None:
        """Open the entry `purpose` of `input_files`, or return None if there is none."""
        if (path := self.input_files.get(purpose)) is None:
            return None
        return open_image_file(path, self._exit_stack).select_extension(roles, self.extension.prefix or self.filter)

    @cached_property
    def _auxiliary_extensions(self) -> list[ImageExtension]:
        return self._file.find_auxiliary_extensions(self.extension)

    def _find_auxiliary_extension(self, *roles: ExtensionRole) -> ImageExtension | None:
        return next(
            (extension for role in roles for extension in self._auxiliary_extensions if extension.role == role), None
        )

    def _read_aligned_map(self, extension: ImageExtension, window: Window, dtype: type = float) -> np.ndarray:
        """Read `window` of `extension`, whose shape must match that of the image."""
        if extension.shape not in (self.shape, self.shape[-2:]):
            raise InputError(f"{extension.name} has shape {extension.shape}, but {self.name} has shape {self.shape}")
        return extension.read(window, dtype)

    @cached_property
    def _user_maps(self) -> dict[ExtensionRole, ImageExtension]:
        """The user's noise and weight maps. A role that a map's label or filename declares overrides the user's."""
        extensions = {
            ExtensionRole.NOISE: self._open_external_extension("noise", *_NOISE_ROLES),
            ExtensionRole.WEIGHT: self._open_external_extension("weight", ExtensionRole.WEIGHT),
        }
        canonical_roles = {
            ExtensionRole.NOISE: ExtensionRole.NOISE,
            ExtensionRole.VARIANCE: ExtensionRole.NOISE,
            ExtensionRole.WEIGHT: ExtensionRole.WEIGHT,
        }
        return {
            canonical_roles.get(extension.role, role): extension
            for role, extension in extensions.items()
            if extension is not None
        }

    def _read_noise_map(self, window: Window) -> np.ndarray | None:
        """Read the rms map in the unit of the image, with NaN for bad pixels. Return None if there is none."""
        extension = self._user_maps.get(ExtensionRole.NOISE) or self._find_auxiliary_extension(*_NOISE_ROLES)
        if extension is None:
            return None
        noise = _mask_non_positive(self._read_aligned_map(extension, window))
        if np.isnan(noise).all():
            # Pipelines write a blank ERR extension as a placeholder, so only the user's map counts as all bad.
            return noise if ExtensionRole.NOISE in self._user_maps else None
        image_unit = self.header_overrides.unit or get_header_unit(self.header) or ""
        map_unit = extension.header.get_text("BUNIT")
        power, factor = match_noise_unit(map_unit, image_unit, self.exposure, self.pixel_scale) or (1, 1.0)
        if extension.role == ExtensionRole.VARIANCE and power == 1:  # variance maps often repeat the image's BUNIT
            power = 2
        noise = factor * noise ** (1 / power)
        return np.where(noise < BAD_NOISE_FACTOR * np.nanpercentile(noise, 5), noise, np.nan)

    def _read_weight_map(self, window: Window) -> np.ndarray | None:
        extension = self._user_maps.get(ExtensionRole.WEIGHT) or self._find_auxiliary_extension(ExtensionRole.WEIGHT)
        extension = extension or self._open_external_extension("adjacent_weight", ExtensionRole.WEIGHT)
        return None if extension is None else _mask_non_positive(self._read_aligned_map(extension, window))

    def _read_bad_pixel_flags(self, window: Window) -> np.ndarray:
        if (extension := self._find_auxiliary_extension(ExtensionRole.FLAGS)) is None:
            return np.array(False)
        if not has_flag_convention(extension, self.instrument) and (
            "mask" in self.input_files or extension.shape not in (self.shape, self.shape[-2:])
        ):
            return np.array(False)
        return decode_bad_pixels(self._read_aligned_map(extension, window, np.int64), extension, self.instrument)

    def _read_mask(self, window: Window, shape: tuple[int, ...]) -> np.ndarray:
        if (path := self.input_files.get("mask")) is not None and is_region_file(path):
            use_interior = bool(self.header_overrides.mask_use)
            return read_region_mask(path, self.header, get_window_origin(window), shape, use_interior)
        extension = self._open_external_extension("mask", ExtensionRole.FLAGS, ExtensionRole.APERTURE)
        if extension is not None:
            return (self._read_aligned_map(extension, window) != 0) == bool(self.header_overrides.mask_use)
        extension = self._find_auxiliary_extension(ExtensionRole.APERTURE)
        return np.ones(shape, bool) if extension is None else self._read_aligned_map(extension, window, bool)


def _mask_non_positive(values: np.ndarray) -> np.ndarray:
    return np.where((values > 0) & np.isfinite(values), values, np.nan)


def _find_unexposed_pixels(pixels: np.ndarray) -> np.ndarray:
    """Find regions of zeros of at least 3 × 3 pixels, which mark unexposed areas. An isolated 0 is valid data."""
    is_zero = pixels == 0
    if not is_zero.any():
        return is_zero
    structuring_element = np.ones((3, 3))
    return binary_opening(is_zero, np.array(structuring_element, ndmin=pixels.ndim))


@contextmanager
def open_image(path: StrPath, header_overrides: Stated | None = None) -> Iterator[TelescopeImage]:
    """Open the science image of `path`. An extension selector or `header_overrides.filter` selects one of several."""
    header_overrides = header_overrides or Stated()
    with ExitStack() as exit_stack:
        file = open_image_file(path, exit_stack)
        extension = file.select_extension([ExtensionRole.SCIENCE], header_overrides.filter)
        if header_overrides.filter and extension.header.filter and not extension.matches_band(header_overrides.filter):
            warn_once(f"filter={header_overrides.filter} overrides the header's filter, {extension.header.filter}")
        yield TelescopeImage(file, extension, header_overrides, exit_stack)


def iterate_science_images(path: StrPath) -> Iterator[TelescopeImage]:
    """Yield each science image in a file, skipping the auxiliary extensions."""
    with ExitStack() as exit_stack:
        file = open_image_file(path, exit_stack)
        for extension in file.selected_extensions:
            if extension.role == ExtensionRole.SCIENCE:
                yield TelescopeImage(file, extension, Stated(), exit_stack)


def read_observation(path: StrPath, stated: Stated | None = None) -> Observation:
    """Read a complete image, with its noise map, mask and PSF.

    Args:
        path: A FITS, Roman ASDF, npy or npz file. "file.fits[2]" selects one of several images.
        stated: Values that the header lacks, or that override it.

    Returns:
        The image on the pixel grid of the file, in nJy if its flux scale is known.
    """
    with open_image(path, stated) as image:
        return image.read_observation()
