"""An independent reference for the `zhang2022` preset, built on lenstronomy and pyHalo. Benchmarks use it too."""

import numpy as np
from astropy.cosmology import Planck15
from lenstronomy.Cosmo.lens_cosmo import LensCosmo
from lenstronomy.Data.imaging_data import ImageData
from lenstronomy.Data.psf import PSF
from lenstronomy.ImSim.image_model import ImageModel
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LensModel.Profiles.spp import SPP
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.Util.simulation_util import data_configure_simple

BACKGROUND, EXPOSURE = 0.00185882, 54_000  # RMS in e⁻/s, and seconds


def compute_noise_rms(pixels):
    """Return the background and shot noise of each pixel, in e⁻/s."""
    return np.sqrt(BACKGROUND**2 + np.maximum(pixels, 0) / EXPOSURE)


def build_source_kwargs(stamp, angle, x, y):
    """Return lenstronomy's INTERPOL keywords for `stamp` moved to z = 1, with the paper's zero point."""
    angular_size_ratio = float(
        Planck15.angular_diameter_distance(stamp.redshift) / Planck15.angular_diameter_distance(1.0)
    )
    brightness = stamp.pixels.astype(float) / stamp.pixel_scale**2 * 10 ** (0.4 * (25.127 - stamp.zero_point))
    return {
        "image": brightness,
        "center_x": x,
        "center_y": y,
        "phi_G": angle,
        "scale": stamp.pixel_scale * angular_size_ratio,
    }


def render_image(models, kwargs, source_kwargs):
    """Render a noiseless image of 100×100 pixels, in e⁻/s."""
    model = ImageModel(
        ImageData(**data_configure_simple(100, 0.08)),
        PSF("GAUSSIAN", fwhm=0.08),
        LensModel(models),
        LightModel(["INTERPOL"]),
        kwargs_numerics={"supersampling_factor": 1},
    )
    return model.image(kwargs, [source_kwargs], point_source_add=False)


def compute_power_law_theta_E(mass, gamma):
    """Return θ_E in arcsec of a power-law halo with M200 = `mass`, for z_lens = 0.5 and z_source = 1."""
    cosmo = LensCosmo(0.5, 1.0, Planck15)
    r200 = cosmo.phys2arcsec_lens(cosmo.nfw_param.r200_M(mass * cosmo.h, 0.5) / cosmo.h)
    return SPP.rho2theta((3 - gamma) * mass * r200 ** (gamma - 3) / (4 * np.pi * cosmo.sigma_crit_angle), gamma)


def draw_image(rng, gamma, stamp):
    """Draw one noisy image without using halfmode's sampling or rendering."""
    e1, e2, x, y = rng.uniform(-0.2, 0.2, 4)
    gamma1, gamma2 = rng.uniform(-0.1, 0.1, 2)
    models = ["SIE", "SHEAR"]
    kwargs = [{"theta_E": rng.uniform(2.7, 3), "e1": e1, "e2": e2, "center_x": x, "center_y": y}]
    kwargs.append({"gamma1": gamma1, "gamma2": gamma2})
    source_kwargs = build_source_kwargs(stamp, rng.uniform(0, 2 * np.pi), *rng.uniform(-0.1, 0.1, 2))
    smooth_image = render_image(models, kwargs, source_kwargs)
    arc_pixels = np.argwhere(smooth_image > smooth_image.max() / 2)
    for _ in range(rng.integers(500)):
        mass = (1e7**-0.9 + rng.random() * (1e10**-0.9 - 1e7**-0.9)) ** (-1 / 0.9)
        slope = next(s for s in rng.normal(gamma, 0.1 * gamma, 100) if 1.01 < s < 2.99)
        y, x = (rng.choice(arc_pixels) - 49.5 + rng.uniform(-0.5, 0.5, 2)) * 0.08
        e1, e2 = rng.uniform(-0.2, 0.2, 2)
        theta_E = compute_power_law_theta_E(mass, slope)
        models.append("EPL_NUMBA")
        kwargs.append({"theta_E": theta_E, "gamma": slope, "e1": e1, "e2": e2, "center_x": x, "center_y": y})
    noiseless = render_image(models, kwargs, source_kwargs)
    return noiseless + compute_noise_rms(noiseless) * rng.standard_normal(noiseless.shape)


def draw_pyhalo_realisation(log_half_mode_mass, seed=1, **options):
    """Draw a WDM realisation.

    pyHalo 1.5.2's CDM preset fails to import with lenstronomy 1.14, so CDM is approximated by a half-mode mass of 1 M☉.
    """
    from pyHalo.PresetModels.wdm import WDM

    np.random.seed(seed)  # noqa: NPY002 (pyHalo draws from the global generator)
    return WDM(0.5, 1.5, log_mc=log_half_mode_mass, cone_opening_angle_arcsec=4, **options)
