"""Construction of `Scenes` from sampled parameters, with adaptive supersampling for undersampled sources."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import gammaincinv, gammaln

from halfmode.imaging.noise import compute_background_rms, convert_magnitude_to_electron_rate
from halfmode.lensing.raytracing.lens import build_smooth_deflectors
from halfmode.lensing.raytracing.rays import SERSIC
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.planes import draw_planes
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.scene_batch import EXPOSURE, Scenes
from halfmode.lensing.simulation.sources.population import SourcePopulation, SourceSample
from halfmode.runtime.errors import InputError

# Numbers of rays that hit the source. Below the minimum its flux error is 10% or more, and the supersampling is raised
# to reach the target.
MIN_SOURCE_RAY_COUNT, TARGET_SOURCE_RAY_COUNT = 20, 200
MAX_RAYS_PER_SIDE = 2048


def compute_supersampling_factors(
    config: LensConfig, samples: ParameterSamples, sources: SourceSample, background_rms: np.ndarray
) -> np.ndarray:
    """Return, for each image, the power of two by which to multiply the supersampling so that its source is sampled.

    On the config's ray grid, a very small source could be missed or counted twice.
    """
    transforms = sources.source_transforms
    ray_spacing = config.instrument.pixel_scale / config.accuracy.supersampling
    pixel_areas = 1 / abs(
        transforms["xx"].astype(float) * transforms["yy"] - transforms["xy"].astype(float) * transforms["yx"]
    )
    areas = pixel_areas * [stamp.area for stamp in sources.stamps]
    rays_per_arcsec2 = _estimate_magnification(samples, ray_spacing) / ray_spacing**2
    fluxes = transforms["brightness"] * pixel_areas * rays_per_arcsec2 * [stamp.flux for stamp in sources.stamps]
    # A source with less flux than one pixel's noise is undetectable and needs no extra rays. That is how a lens without
    # arcs is simulated.
    ray_counts = np.where(fluxes > background_rms, areas * rays_per_arcsec2, TARGET_SOURCE_RAY_COUNT)
    rays_per_side = config.instrument.pixels * config.accuracy.supersampling
    max_factor = 2 ** int(np.log2(max(MAX_RAYS_PER_SIDE // rays_per_side, 1)))
    if (undersampled := np.flatnonzero(ray_counts * max_factor**2 < MIN_SOURCE_RAY_COUNT)).size:
        row = undersampled[0]
        raise InputError(
            f"the source of image {samples.indices[row]} is {np.sqrt(areas[row]):.1g}″ across, "
            "too small for the ray grid to sample; check its pixel scale and redshift, raise source.R_half, "
            "or reduce instrument.pixels"
        )
    target_factors = 2 ** np.ceil(np.log2(TARGET_SOURCE_RAY_COUNT / ray_counts) / 2)
    return np.where(ray_counts < MIN_SOURCE_RAY_COUNT, np.minimum(target_factors, max_factor), 1).astype(int)


def _estimate_magnification(samples: ParameterSamples, ray_spacing: float) -> np.ndarray:
    """Estimate each source's total magnification from the isothermal value 2 θ_E / offset.

    An unlensed source gets 0.25 rather than 1, because its edges can align with the ray grid.
    """
    offset = np.hypot(*(samples[f"source.center_{axis}"] - samples[f"lens.center_{axis}"] for axis in "xy"))
    theta_E = samples["lens.theta_E"]
    return 0.25 + 2 * theta_E / (offset + np.maximum(0.1 * theta_E, ray_spacing))


def scale_supersampling(config: LensConfig, factor: int) -> LensConfig:
    """Return `config` with its supersampling multiplied by `factor`.

    The result is not validated: the config's limit on supersampling bounds the run time of all images, and this applies
    only to a few.
    """
    accuracy = config.accuracy.model_copy(update={"supersampling": config.accuracy.supersampling * factor})
    return config.model_copy(update={"accuracy": accuracy})


def draw_scenes(config: LensConfig, samples: ParameterSamples, population: SourcePopulation) -> Scenes:
    """Build the scene of each image in `samples`, with a source galaxy drawn from `population`."""
    sources, exposures = population.draw_sources(samples), _build_exposures(config, samples)
    return Scenes(
        _build_smooth_lenses(samples),
        draw_planes(config, samples),
        _build_lens_lights(config, samples),
        sources.source_transforms,
        [stamp.bordered for stamp in sources.stamps],
        sources.catalogue_indices,
        exposures,
        compute_supersampling_factors(config, samples, sources, exposures["background_rms"]),
    )


def _build_smooth_lenses(samples: ParameterSamples) -> np.ndarray:
    names = "theta_E", "gamma", "e1", "e2", "center_x", "center_y", "gamma1", "gamma2"
    multipoles = [(samples[f"lens.a{order}"], samples[f"lens.phi{order}"]) for order in (3, 4)]
    return build_smooth_deflectors(**{name: samples[f"lens.{name}"] for name in names}, multipoles=multipoles)


def _build_lens_lights(config: LensConfig, samples: ParameterSamples) -> np.ndarray:
    """Return `SERSIC` records (image_count, component_count): none, one profile, or a profile and its envelope."""
    if config.lens_light is None:
        return np.empty((len(samples), 0), SERSIC)
    ray_spacing = config.instrument.pixel_scale / config.accuracy.supersampling
    flux = convert_magnitude_to_electron_rate(samples["lens_light.magnitude"], samples["instrument.zero_point"])
    radius, envelope_fraction = samples["lens_light.R_sersic"], samples["lens_light.envelope_share"]
    components = [_build_sersic(samples, "lens_light.", flux * (1 - envelope_fraction), radius, ray_spacing)]
    if config.lens_light.envelope_share != 0:
        envelope_radius = radius * samples["lens_light.envelope_size"]
        components.append(
            _build_sersic(
                samples,
                "lens_light.envelope_",
                np.maximum(flux * envelope_fraction, 1e-20),
                envelope_radius,
                ray_spacing,
            )
        )
    return np.stack(components, axis=1)


def _build_sersic(
    samples: ParameterSamples, prefix: str, flux: np.ndarray, radius: np.ndarray, ray_spacing: float
) -> np.ndarray:
    """Return one `SERSIC` record per image, with total `flux` in e⁻/s and the shape parameters under `prefix`.

    `radius` is the geometric mean of the semi-axes of the half-light ellipse, in arcsec.
    """
    n, e1, e2 = (samples[prefix + name] for name in ("n_sersic", "e1", "e2"))
    ellipticity = np.hypot(e1, e2)
    sqrt_axis_ratio = np.sqrt((1 - ellipticity) / (1 + ellipticity))
    angle = np.arctan2(e2, e1) / 2
    b = gammaincinv(2 * n, 0.5)
    sersic = np.empty(len(samples), SERSIC)
    sersic["x"], sersic["y"] = samples["lens.center_x"], samples["lens.center_y"]
    sersic["xx"], sersic["xy"] = np.cos(angle) * sqrt_axis_ratio / radius, np.sin(angle) * sqrt_axis_ratio / radius
    sersic["yx"], sersic["yy"] = -np.sin(angle) / sqrt_axis_ratio / radius, np.cos(angle) / sqrt_axis_ratio / radius
    # Soften the cusp: a ray at the centre would greatly overestimate its pixel's flux. `compute_cusp_corrections`
    # restores the flux that this core removes.
    sersic["core"] = (0.25 * ray_spacing / radius) ** 2
    sersic["power"], sersic["falloff"] = 0.5 / n, b / np.log(2)
    log_area = np.log(2 * np.pi * n * (radius / ray_spacing) ** 2) + gammaln(2 * n) - 2 * n * np.log(b)
    sersic["log_peak"] = (np.log(flux) - log_area) / np.log(2)
    return sersic


def get_background_rms(config: LensConfig, samples: ParameterSamples | Mapping[str, Any]) -> np.ndarray:
    """Return each image's background noise per pixel in e⁻/s: the configured value, or that of sky and read noise."""
    if config.instrument.background_rms is not None:
        return samples["instrument.background_rms"]
    names = "sky_brightness", "zero_point", "pixel_scale", "exposure", "read_noise"
    return compute_background_rms(*(samples[f"instrument.{name}"] for name in names))


def _build_exposures(config: LensConfig, samples: ParameterSamples) -> np.ndarray:
    """Return one `EXPOSURE` record per image."""
    exposures = np.empty(len(samples), EXPOSURE)
    exposures["key"], exposures["background_rms"] = samples.derive_keys("noise"), get_background_rms(config, samples)
    exposures["exposure_time"] = samples["instrument.exposure"] / samples["instrument.shot_noise_share"]
    exposures["psf_fwhm"] = samples["instrument.psf_fwhm"]
    exposures["correlation"] = samples["instrument.noise_correlation"]
    exposures["arc_threshold"] = samples["subhalos.arc_threshold"]
    return exposures
