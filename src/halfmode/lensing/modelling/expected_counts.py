"""The expected number of subhalos at least as massive and as concentrated as a detected one, for each population."""

from collections.abc import Mapping

import numpy as np
from scipy.special import ndtr

from halfmode.lensing.modelling.mass import compute_deflections
from halfmode.lensing.modelling.settings import EXPECTED_COUNTS
from halfmode.lensing.simulation.config import load_config
from halfmode.lensing.simulation.cpu_renderer import CpuRenderer
from halfmode.lensing.simulation.planes import draw_planes
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.scene_batch import Scenes
from halfmode.physics.cosmology import compute_critical_surface_density, compute_kpc_per_arcsec


def compute_expected_counts(
    mass: tuple[float, float], slope: tuple[float, float], z_lens: float, z_source: float, area: float
) -> dict[str, float]:
    """Return each population's expected count in `area` arcsec² of subhalos that exceed `mass` and `slope`.

    `mass` (projected M☉ within 1 kpc) and `slope` are (mean, error), and the count allows for both errors.
    """
    (mass_mean, mass_error), (slope_mean, slope_error), counts = mass, slope, {}
    for name, preset, config_key, value in EXPECTED_COUNTS.populations:
        masses, slopes, number_densities = sample_population(preset, {config_key: value}, z_lens, z_source)
        exceedance = ndtr((masses - mass_mean) / mass_error) * ndtr((slopes - slope_mean) / slope_error)
        # Without the cut at half the mean, the many low-mass halos would dominate when `mass_error` is large.
        count_per_kpc2 = number_densities @ (exceedance * (masses > mass_mean / 2))
        counts[name] = float(count_per_kpc2 * area * compute_kpc_per_arcsec(z_lens) ** 2)
    return counts


def sample_population(
    preset: str, fixed_parameters: Mapping[str, float], z_lens: float, z_source: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample subhalos from `preset`.

    Returns each one's projected M☉ within 1 kpc, the 3-D slope of the power law that matches it there, and its
    importance weight in subhalos per kpc².
    """
    settings, config = EXPECTED_COUNTS, load_config(preset)
    samples = ParameterSamples(config, 0, np.arange(1), {**fixed_parameters, "z_lens": z_lens, "z_source": z_source})
    planes = draw_planes(config, samples)
    main_plane = planes[planes["is_main"] == 1][:, None]
    # Sample uniformly in ln m, so that the rare massive halos are well represented.
    main_plane["mass_min"], main_plane["mass_max"] = min_mass, max_mass = settings.mass_range
    main_plane["log_slope"], main_plane["stop"] = 0, settings.sample_count
    halos = CpuRenderer(config).draw_halos(Scenes.from_planes(main_plane)).deflectors.copy()
    halos["x"] = halos["y"] = 0
    radii = np.array(settings.radii_kpc) / compute_kpc_per_arcsec(z_lens)
    deflections = compute_deflections(halos[:, None], np.stack([radii, 0 * radii]))[:, 0].astype(float)
    slopes = 2 - np.log(deflections[:, 2] / deflections[:, 0]) / np.log(radii[2] / radii[0])
    mass_function_slope = samples["subhalos.mass_slope"][0]
    density_per_ln_mass = settings.surface_density * (halos["mass"] / settings.pivot_mass) ** (mass_function_slope + 1)
    masses = np.pi * radii[1] * deflections[:, 1] * compute_critical_surface_density(z_lens, z_source)
    return masses, slopes, density_per_ln_mass * np.log(max_mass / min_mass) / settings.sample_count
