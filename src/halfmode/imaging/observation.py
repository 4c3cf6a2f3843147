"""`Observation`: a real or simulated telescope image, with its noise, mask and PSF."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.imaging.flux import compute_flux_ratio
from halfmode.imaging.noise_estimation import build_noise_model
from halfmode.imaging.psf_models import PsfImage
from halfmode.runtime.errors import InputError
from halfmode.runtime.results import Plottable

if TYPE_CHECKING:
    from astropy.wcs import WCS
    from matplotlib.figure import Figure

NANOJANSKY_AB_MAGNITUDE = 31.4


@dataclass(frozen=True, eq=False, repr=False)
class Observation(Plottable):
    """An image on the pixel grid of its file, with shape (rows, columns).

    `pixels` is NaN where data are missing. A pixel value of 1 has the AB magnitude `zero_point`, and equals
    `electron_rate` e⁻/s or `gain` electrons. A file is converted to nJy if its flux scale is known, or else to e⁻/s
    if its electron rate is known. Otherwise it keeps its unit. `pixel_scale` is in arcsec and `exposure` in seconds.

    `noise` is the rms of each pixel, shot noise included, and `correlation` is the noise correlation coefficient of
    adjacent pixels. `mask` is true for the pixels that the user allows. `psf` is the effective PSF (it includes the
    pixel response) on the same grid: centred, with odd side lengths and a sum of 1. `origin` is the (column, row) of
    `pixels[0, 0]` in the file. `wavelength` is the pivot wavelength in µm and `detector` the detector's name, if the
    header gives them.
    """

    name: str
    pixels: np.ndarray
    noise: np.ndarray
    correlation: float
    mask: np.ndarray
    pixel_scale: float
    psf: np.ndarray | None = None
    wcs: "WCS | None" = None  # noqa: UP037 (`inspect.signature` evaluates it, and WCS is imported late)
    zero_point: float | None = None
    instrument: str | None = None
    filter: str | None = None
    exposure: float | None = None
    origin: tuple[int, int] = (0, 0)
    electron_rate: float | None = None
    gain: float | None = None
    wavelength: float | None = None
    detector: str | None = None

    @property
    def usable(self) -> np.ndarray:
        """True where `mask` is true, and both the pixel value and its noise are finite."""
        return self.mask & np.isfinite(self.pixels) & np.isfinite(self.noise)

    def __str__(self) -> str:
        row_count, column_count = self.pixels.shape
        details = [f"{column_count}×{row_count} pixels of {self.pixel_scale:.3g}″", self.instrument, self.filter]
        details += [f"{self.usable.mean():.0%} usable", "no PSF" if self.psf is None else "with a PSF"]
        return f"Observation of {self.name}: {', '.join(filter(None, details))}"

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot the image as a matplotlib figure."""
        from halfmode.imaging.plots import plot_observation

        return plot_observation(self, **options)


def observe(
    pixels: np.ndarray,
    pixel_scale: float,
    *,
    name: str = "the array",
    noise: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    psf: np.ndarray | PsfImage | None = None,
    zero_point: float | None = None,
    electron_rate: float | None = None,
    exposure: float | None = None,
    filter: str | None = None,
    instrument: str | None = None,
) -> Observation:
    """Create an `Observation` from an array, estimating its noise in the same way as for a file.

    Args:
        pixels: A 2-D image of shape (rows, columns), with NaN where data are missing.
        pixel_scale: Arcsec per pixel.
        name: The name used in messages and results.
        noise: An rms map, in the unit of `pixels`.
        weight: A relative inverse-variance map, as an alternative to `noise`.
        mask: True where a pixel may be used.
        psf: An effective PSF, such as the image of a star, on the same pixel grid.
        zero_point: The AB magnitude of a pixel value of 1.
        electron_rate: The rate in e⁻/s of a pixel value of 1.
        exposure: The exposure time in seconds.
        filter: A filter name, such as "F814W".
        instrument: An instrument name, such as "ACS" or "NIRCam". It selects a model PSF if `psf` is None.

    Returns:
        The image in nJy if `zero_point` is set, or else in e⁻/s if `electron_rate` is set, or else in its input unit.
    """
    if np.ndim(pixels) != 2:
        raise InputError(f"{name} has shape {np.shape(pixels)}; expected one 2-D image")
    for map_name, values in {"noise": noise, "weight": weight, "mask": mask}.items():
        if values is not None and np.shape(values) != np.shape(pixels):
            raise InputError(f"{name} has shape {np.shape(pixels)}, but its {map_name} has shape {np.shape(values)}")
    unit_factor = (
        (electron_rate or 1.0) if zero_point is None else compute_flux_ratio(zero_point, NANOJANSKY_AB_MAGNITUDE)
    )
    pixels = np.where(np.isfinite(pixels), np.asarray(pixels, float) * unit_factor, np.nan)
    converted_rate = None if electron_rate is None else electron_rate / unit_factor
    mask = np.ones(pixels.shape, bool) if mask is None else np.asarray(mask, bool)
    if noise is not None:
        noise = np.where(noise > 0, noise * unit_factor, np.nan)
    if weight is not None:
        weight = np.where(weight > 0, weight, np.nan)
    gain = converted_rate * exposure if converted_rate and exposure else None
    noise_model = build_noise_model(pixels, mask, noise, weight, gain)
    if isinstance(psf, np.ndarray):
        psf = PsfImage(f"the PSF of {name}", psf)
    return Observation(
        name,
        pixels,
        noise_model.noise,
        noise_model.correlation,
        mask,
        pixel_scale,
        psf=None if psf is None else psf.to_effective_psf(pixel_scale),
        zero_point=None if zero_point is None else NANOJANSKY_AB_MAGNITUDE,
        instrument=instrument,
        filter=filter,
        exposure=exposure,
        electron_rate=converted_rate,
        gain=noise_model.gain,
    )
