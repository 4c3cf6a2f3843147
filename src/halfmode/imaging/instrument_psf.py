"""A model of a space telescope's PSF in a drizzled image: diffraction, a scattering halo, the detector and blur."""

import numpy as np
from scipy import ndimage, special

from halfmode.imaging.instrument_table import Optics
from halfmode.imaging.psf_models import sample_at_pixel_centres
from halfmode.physics.cosmology import RADIANS_PER_ARCSEC

_SUPERSAMPLING = 7
_BAND_WAVELENGTH_RATIOS = np.linspace(0.9, 1.1, 5)
# The core radius of the halo, a Moffat profile with β = 2, in units of λ/D and detector pixels added in quadrature.
_HALO_RADIUS = 2.5


def build_optics_psf(
    optics: Optics, wavelength: float, detector_pixel_scale: float, pixel_scale: float, half_width: int
) -> np.ndarray:
    """Build an effective PSF with a side of 2 × `half_width` + 1 pixels and a sum of 1.

    An obscured Airy pattern for a 20% band around `wavelength` (µm) loses `optics.halo_fraction` of its flux to a
    halo. It is convolved with a Gaussian for the detector's pixel and `optics.blur_sigma`, and with the image's pixel.
    `detector_pixel_scale` and `pixel_scale` are in arcsec.
    """
    subpixel_scale = pixel_scale / _SUPERSAMPLING
    offsets = np.arange(-half_width * _SUPERSAMPLING, half_width * _SUPERSAMPLING + 1) * subpixel_scale
    radii = np.maximum(np.hypot(offsets[:, None], offsets), 1e-9)
    resolution = 1e-6 * wavelength / optics.diameter / RADIANS_PER_ARCSEC  # λ/D in arcsec
    obscuration = optics.obscuration_ratio
    # Both profiles are in flux per arcsec², and integrate to 1 over the plane.
    airy = np.zeros_like(radii)
    for band_resolution in resolution * _BAND_WAVELENGTH_RATIOS:
        phase = np.pi * radii / band_resolution
        amplitude = special.j1(phase) - obscuration * special.j1(obscuration * phase)
        airy += amplitude**2 / (np.pi * radii**2 * (1 - obscuration**2) * len(_BAND_WAVELENGTH_RATIOS))
    halo_radius = _HALO_RADIUS * np.hypot(resolution, detector_pixel_scale)
    halo = (1 + (radii / halo_radius) ** 2) ** -2 / (np.pi * halo_radius**2)
    intensity = (1 - optics.halo_fraction) * airy + optics.halo_fraction * halo
    sigma = detector_pixel_scale * np.sqrt(1 / 12 + optics.blur_sigma**2)
    blurred = ndimage.gaussian_filter(intensity, sigma / subpixel_scale, mode="constant")
    return sample_at_pixel_centres(ndimage.uniform_filter(blurred, _SUPERSAMPLING, mode="constant"), _SUPERSAMPLING)
