"""A synthetic lens that lenstronomy renders, for the tests of the lens fit and its outputs."""

import numpy as np
from scipy import ndimage

import halfmode

PIXEL_SCALE, PIXELS_PER_SIDE, BACKGROUND_RMS = 0.08, 64, 0.02
LENS_MODELS = ["EPL", "SHEAR"]
CENTRE = {"center_x": 0.11, "center_y": -0.06}
TRUE_KWARGS = [{"theta_E": 1.1, "gamma": 2.1, "e1": 0.08, "e2": -0.05, **CENTRE}, {"gamma1": 0.03, "gamma2": 0.02}]
HALO_KWARGS = {"theta_E": 0.05, "center_x": 0.95, "center_y": 0.68}
TWIST_KWARGS = {"theta_E": 0.6, "s_scale": 1.0, "e1": -0.1, "e2": 0.6, **CENTRE}
REDSHIFTS = {"z_lens": 0.3, "z_source": 1.2}
_OFFSETS = np.arange(-7, 8)


def build_gaussian_psf(sigma, offsets=_OFFSETS):
    image = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * sigma**2))
    return image / image.sum()


PSF = build_gaussian_psf(np.sqrt(1 + 1 / 12))


def evaluate_source(x, y):
    """Evaluate the source's surface brightness: three Gaussian clumps."""
    clumps = (0.16, -0.02, 0.12, 1.0), (0.22, 0.05, 0.04, 2.0), (0.07, -0.08, 0.05, 1.5)
    return sum(
        peak * np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / (2 * sigma**2))
        for centre_x, centre_y, sigma, peak in clumps
    )


def build_supersampled_grid():
    return np.meshgrid(*[(np.arange(3 * PIXELS_PER_SIDE) - (3 * PIXELS_PER_SIDE - 1) / 2) * PIXEL_SCALE / 3] * 2)


def render_lensed_source(models, kwargs):
    from lenstronomy.LensModel.lens_model import LensModel

    return evaluate_source(*LensModel(models).ray_shooting(*build_supersampled_grid(), kwargs))


def simulate_lens(source_amplitude=1.0, light_amplitude=1.0, has_halo=False, seed=0, has_twist=False):
    """Simulate (image, noise map) with lenstronomy, independently of halfmode's code."""
    from lenstronomy.LightModel.light_model import LightModel

    light_kwargs = [{"amp": 0.25 * light_amplitude, "R_sersic": 0.9, "n_sersic": 3.5, "e1": 0.1, "e2": -0.04, **CENTRE}]
    supersampled = LightModel(["SERSIC_ELLIPSE"]).surface_brightness(*build_supersampled_grid(), light_kwargs)
    supersampled += source_amplitude * render_lensed_source(
        LENS_MODELS + ["SIS"] * has_halo + ["NIE"] * has_twist,
        TRUE_KWARGS + [HALO_KWARGS] * has_halo + [TWIST_KWARGS] * has_twist,
    )
    image = ndimage.gaussian_filter(supersampled, 3.0).reshape(PIXELS_PER_SIDE, 3, PIXELS_PER_SIDE, 3).mean((1, 3))
    noise = np.sqrt(BACKGROUND_RMS**2 + image / 3000)
    return image + 0.3 + noise * np.random.default_rng(seed).normal(size=image.shape), noise


def create_observation(image, noise, psf=PSF):
    return halfmode.observe(image, PIXEL_SCALE, noise=noise, psf=psf)
