import numpy as np
import pytest
from astropy.cosmology import Planck15

from halfmode.galaxies.images.lens_light import compute_population_luminosity
from halfmode.lensing.modelling.results import LensFit, ObservationMetadata

ZERO_POINT, PIXEL_SCALE = 25.94, 0.05


def _create_fit(name="lens 0", magnitude=-23.0, redshift=0.2, radius_kpc=11.0, sky=0.0, **facts):
    """Return a fit whose light is a de Vaucouleurs galaxy that fades to the absolute `magnitude` in F814W at z = 0."""
    pixel_kpc = PIXEL_SCALE * Planck15.kpc_proper_per_arcmin(redshift).value / 60
    radii = pixel_kpc * np.hypot(*(np.mgrid[-120:121, -120:121] + 0.3))
    profile = np.exp(-7.669 * (radii / 5.0) ** 0.25) * pixel_kpc**2 / (0.010584 * 5.0**2)
    brightening = (1 + redshift) * compute_population_luminosity("F814W", redshift, redshift)
    brightening /= compute_population_luminosity("F814W", 0, 0)
    flux = brightening * 10 ** (0.4 * (ZERO_POINT - magnitude - Planck15.distmod(redshift).value))
    metadata = {"pixel_scale": PIXEL_SCALE, "z_lens": redshift, "filter": "F814W", "zero_point": ZERO_POINT, **facts}
    light = np.where(radii < radius_kpc, flux * profile + sky, np.nan)
    return LensFit(name, "", ObservationMetadata(**metadata), images={"lens_light": light, "arcs": 1e3 + 0 * light})


@pytest.fixture
def create_fit():
    return _create_fit
