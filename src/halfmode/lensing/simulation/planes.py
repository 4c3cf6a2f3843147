"""The lens planes of each image: their redshifts, geometry, halo populations and halo counts."""

import numpy as np
from scipy.special import pdtrik

from halfmode.lensing.raytracing.halo_sampler import PLANE
from halfmode.lensing.raytracing.profiles import CORED_NFW, NFW, POWER_LAW, TRUNCATED_NFW
from halfmode.lensing.raytracing.random_streams import derive_key, draw_uniform
from halfmode.lensing.simulation.config import MAX_HALOS, Halos, LensConfig
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.physics import cosmology
from halfmode.physics.field_halos import compute_field_mass_function
from halfmode.physics.halos import compute_concentration_coefficients
from halfmode.physics.mass_function import compute_expected_count, compute_half_mode_mass_from_inverse
from halfmode.runtime.errors import InputError

PROFILE_KINDS = {"power_law": POWER_LAW, "nfw": NFW, "truncated_nfw": TRUNCATED_NFW, "cored_nfw": CORED_NFW}
_HALO_POPULATION_SCALARS = (
    "mass_min",
    "mass_max",
    "gamma_scatter",
    "ellipticity",
    "concentration_factor",
    "concentration_scatter",
    "core_size",
    "collapsed_fraction",
    "collapsed_per_dex",
    "collapsed_gamma",
)
# The line-of-sight volume narrows behind the lens, as rays converge: its radius shrinks by this fraction between the
# lens and the source.
_CONE_TAPER_FRACTION = 0.8


def draw_planes(config: LensConfig, samples: ParameterSamples) -> np.ndarray:
    """Return `PLANE` records (image_count, plane_count) in order of increasing redshift.

    The field `stop` holds each plane's halo count, before thinning for warm dark matter.
    """
    planes = _draw_main_plane(config, samples)
    if config.line_of_sight is not None:
        planes = np.concatenate([planes, _draw_field_planes(config, config.line_of_sight.planes, samples)], axis=1)
        planes = np.take_along_axis(planes, np.argsort(planes["z"], axis=1, kind="stable"), axis=1)
    if (max_halo_count := planes["stop"].sum(axis=1).max()) > MAX_HALOS:
        raise InputError(f"an image has {max_halo_count:,} halos, past the limit of {MAX_HALOS:,}; raise mass_min")
    return planes


def _build_planes(section: str, halo_settings: Halos, samples: ParameterSamples, z: np.ndarray) -> np.ndarray:
    """Return `PLANE` records at the redshifts `z`, with the cosmology and the halo settings of a config `section`."""
    planes = np.zeros(z.shape, PLANE)
    z_source = samples["z_source"][:, None]
    planes["key"] = derive_key(samples.derive_keys(section)[:, None], np.arange(z.shape[1]))
    planes["kind"], planes["z"] = PROFILE_KINDS.get(halo_settings.profile, NFW), z
    planes["subtracts_mass_sheet"], planes["has_centred_sheet"] = halo_settings.mass_sheet, halo_settings.centred_sheet
    planes["comoving_distance_ratio"] = cosmology.compute_comoving_distance(z) / cosmology.compute_comoving_distance(
        z_source
    )
    planes["kpc_per_arcsec"] = cosmology.compute_kpc_per_arcsec(z)
    planes["critical_density"] = cosmology.compute_critical_density(z) * planes["kpc_per_arcsec"] ** 3
    planes["critical_surface_density"] = cosmology.compute_critical_surface_density(z, z_source)
    planes["concentration_a"], planes["concentration_b"] = (
        halo_settings.concentration_relation or compute_concentration_coefficients(z)
    )
    planes["gamma"] = samples["gamma"][:, None]
    planes["half_mode_mass"] = compute_half_mode_mass_from_inverse(samples["wdm.inverse_kev"])[:, None]
    for name in _HALO_POPULATION_SCALARS:
        planes[name] = samples[f"{section}.{name}"][:, None]
    return planes


def _compute_field_radius(config: LensConfig) -> float:
    """Return the radius in arcsec of the circle through the image's corners."""
    return config.instrument.pixels * config.instrument.pixel_scale / np.sqrt(2)


def _draw_halo_counts(planes: np.ndarray, per_arcsec2_at_pivot: np.ndarray) -> np.ndarray:
    """Draw a Poisson halo count for each plane, by inverting the cumulative distribution.

    `per_arcsec2_at_pivot` is the amplitude of the mass function per arcsec², at its pivot mass.
    """
    amplitude = per_arcsec2_at_pivot * np.pi * planes["radius"] ** 2
    expected_counts = compute_expected_count(
        planes["mass_min"], planes["mass_max"], amplitude, slope=planes["log_slope"]
    )
    u = draw_uniform(planes["key"], np.array([2**40]))
    return np.where(u > np.exp(-expected_counts), np.ceil(pdtrik(u, np.clip(expected_counts, 1e-9, 1e9))), 0)


def _draw_main_plane(config: LensConfig, samples: ParameterSamples) -> np.ndarray:
    """Return the main deflector's plane (image_count, 1), which contains the subhalos."""
    planes = _build_planes("subhalos", config.subhalos, samples, samples["z_lens"][:, None])
    planes["is_main"], planes["on_arcs"] = True, config.subhalos.placement == "arcs"
    planes["log_slope"] = samples["subhalos.mass_slope"][:, None] + 1
    planes["host_radius_kpc"] = samples["subhalos.host_radius_kpc"][:, None]
    # For halos placed on the arcs, the mass sheet is computed over a disc with the same area as the image.
    planes["radius"] = _compute_field_radius(config) * (
        np.sqrt(2 / np.pi) if config.subhalos.placement == "arcs" else 1
    )
    if config.subhalos.count is not None:
        planes["stop"] = np.round(samples["subhalos.count"])[:, None]
    else:
        amplitude_per_kpc2 = 10 ** samples["subhalos.log10_surface_density"][:, None]
        planes["stop"] = _draw_halo_counts(planes, amplitude_per_kpc2 * planes["kpc_per_arcsec"] ** 2)
    return planes


def _draw_field_planes(config: LensConfig, plane_count: int, samples: ParameterSamples) -> np.ndarray:
    """Return the line-of-sight planes (image_count, plane_count): half in front of the lens and half behind it.

    Each plane represents a redshift slice, and the slices on one side of the lens have equal widths.
    """
    assert config.line_of_sight is not None
    z_lens, z_source = samples["z_lens"][:, None], samples["z_source"][:, None]
    foreground_fractions = np.linspace(0, 1, plane_count // 2 + 1)
    background_fractions = np.linspace(0, 1, plane_count - plane_count // 2 + 1)[1:]
    z_edges = np.concatenate(
        [z_lens * foreground_fractions, z_lens + (z_source - z_lens) * background_fractions], axis=1
    )
    planes = _build_planes("line_of_sight", config.line_of_sight, samples, (z_edges[:, 1:] + z_edges[:, :-1]) / 2)
    lens_distance_ratio = cosmology.compute_comoving_distance(z_lens) / cosmology.compute_comoving_distance(z_source)
    taper_position = np.maximum(1 - lens_distance_ratio / planes["comoving_distance_ratio"], 0) / (
        1 - lens_distance_ratio
    )
    planes["radius"] = _compute_field_radius(config) * (1 - _CONE_TAPER_FRACTION * taper_position)
    amplitude_per_volume, planes["log_slope"] = compute_field_mass_function(planes["z"])
    volume_per_arcsec2 = (
        np.diff(cosmology.compute_comoving_distance(z_edges) ** 3, axis=1) / 3 * cosmology.RADIANS_PER_ARCSEC**2
    )
    planes["stop"] = _draw_halo_counts(
        planes, samples["line_of_sight.amplitude"][:, None] * amplitude_per_volume * volume_per_arcsec2
    )
    return planes
