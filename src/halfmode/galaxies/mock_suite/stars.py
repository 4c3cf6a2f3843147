"""Star particles of a mock host: a disc, a bulge, a stellar halo and satellites.

Each smoothing length is the radius that encloses 32 particles at the local density of the particle's component.
"""

from dataclasses import dataclass, fields

import numpy as np

from halfmode.galaxies.mock_suite.hosts import HUBBLE, OMEGA_MATTER, Host, StandIn, draw_unit_vectors
from halfmode.galaxies.particles import SMOOTHING_NEIGHBOUR_COUNT, Frame, Stars

_MIN_PARTICLE_MASS = 2.75e5
_SOLAR_METALLICITY = 0.0134
_SURVIVING_MASS_FRACTION = 0.5
# The half-mass radius of a Hernquist profile, in scale radii.
_HERNQUIST_HALF_MASS = 1 + np.sqrt(2)


@dataclass(frozen=True)
class _Component:
    """The particles of one stellar component. `formation_times` are fractions of the age of the universe."""

    positions: np.ndarray
    smoothing: np.ndarray
    masses: np.ndarray
    formation_times: np.ndarray
    log_metallicity: np.ndarray


def _concatenate_components(components: list[_Component]) -> _Component:
    names = [field.name for field in fields(_Component)]
    return _Component(
        **{name: np.concatenate([getattr(component, name) for component in components]) for name in names}
    )


def draw_stars(host: Host, population: StandIn) -> Stars:
    """Draw the star particles of a mock host.

    Args:
        host: A result of `draw_host`.
        population: The population that `host` was drawn from.

    Returns:
        Particles for `image`, in kpc, M☉ and years.
    """
    rng = np.random.default_rng([*host.seed_key, 0, 3])
    bulge_fraction = rng.uniform(0.7, 1.0) if rng.random() < population.spheroid_share else rng.uniform(0.05, 0.4)
    half_mass_radius = 0.02 * host.radius * 10 ** (0.15 * rng.standard_normal())
    stellar_halo_mass = host.stellar_mass * host.stellar_halo_fraction
    central_mass = host.stellar_mass - stellar_halo_mass

    def count_particles(mass: float, particle_fraction: float) -> int:
        return int(np.clip(mass / _MIN_PARTICLE_MASS, 1, max(particle_fraction * population.particles, 1)))

    disc_mass, bulge_mass = central_mass * (1 - bulge_fraction), central_mass * bulge_fraction
    bulge_scale = half_mass_radius * (0.2 + 0.8 * bulge_fraction) / _HERNQUIST_HALF_MASS
    components = [
        _draw_disc(disc_mass, count_particles(disc_mass, 0.7 * (1 - bulge_fraction)), half_mass_radius / 1.68, rng),
        _draw_spheroid(
            bulge_mass, count_particles(bulge_mass, 0.7 * bulge_fraction), bulge_scale, host.radius / 4, 0.0, rng
        ),
        _draw_spheroid(
            stellar_halo_mass, count_particles(stellar_halo_mass, 0.3), 0.07 * host.radius, host.radius, -0.8, rng
        ),
    ]
    if host.satellite_stellar_masses.any():
        components.append(_draw_satellites(host, population.particles, rng))
    stars = _concatenate_components(components)
    universe_age = Frame(HUBBLE, OMEGA_MATTER).years(1 / (1 + host.redshift))
    log_metallicity = stars.log_metallicity + 0.2 * rng.standard_normal(len(stars.masses))
    _, host_index = host.seed_key
    return Stars(
        positions=stars.positions,
        masses=stars.masses / _SURVIVING_MASS_FRACTION,
        ages=universe_age * (1 - stars.formation_times),
        metallicities=_SOLAR_METALLICITY * 10**log_metallicity,
        smoothing=np.minimum(stars.smoothing, host.radius / 4),
        name=f"host {host_index}",
        stand_in=True,
    )


def _compute_smoothing_lengths(number_density: np.ndarray) -> np.ndarray:
    return np.cbrt(3 * SMOOTHING_NEIGHBOUR_COUNT / (4 * np.pi * number_density))


def _draw_disc(mass: float, count: int, scale_length: float, rng: np.random.Generator) -> _Component:
    """Draw `count` particles of a disc that is exponential in radius and in height."""
    scale_height = 0.12 * scale_length
    radii, angles = rng.gamma(2, scale_length, count), rng.uniform(0, 2 * np.pi, count)
    z = rng.laplace(0, scale_height, count)
    surface_density = count / (2 * np.pi * scale_length**2) * np.exp(-radii / scale_length)
    # Where the smoothing length exceeds `scale_height`, the neighbours are distributed in two dimensions.
    planar_smoothing = np.hypot(
        np.sqrt(SMOOTHING_NEIGHBOUR_COUNT / (np.pi * surface_density)), np.maximum(abs(z) - scale_height, 0)
    )
    smoothing = np.maximum(_compute_smoothing_lengths(surface_density / (2 * scale_height)), planar_smoothing)
    positions = np.stack([radii * np.cos(angles), radii * np.sin(angles), z], 1)
    return _Component(
        positions,
        smoothing,
        np.full(count, mass / count),
        rng.uniform(0.25, 0.995, count),
        -0.05 * radii / scale_length,
    )


def _draw_hernquist_particles(
    counts: np.ndarray, scale_radii: np.ndarray, truncation_radii: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw positions and smoothing lengths from truncated Hernquist profiles.

    Each array has one element per particle: the particle count, scale radius and truncation radius of its galaxy.
    """
    enclosed_fraction = (truncation_radii / (truncation_radii + scale_radii)) ** 2
    sqrt_mass_fraction = np.sqrt(enclosed_fraction * rng.random(len(counts)))
    x = sqrt_mass_fraction / (1 - sqrt_mass_fraction)
    # Soften the cusp by the approximate radius of the central smoothing sphere. Like `x`, it is in scale radii.
    softened_x = np.hypot(x, 0.5 * np.sqrt(SMOOTHING_NEIGHBOUR_COUNT / counts))
    density = counts / enclosed_fraction / (2 * np.pi * scale_radii**3 * softened_x * (1 + softened_x) ** 3)
    return (x * scale_radii)[:, None] * draw_unit_vectors(len(counts), rng), _compute_smoothing_lengths(density)


def _draw_spheroid(
    mass: float,
    count: int,
    scale_radius: float,
    truncation_radius: float,
    log_metallicity: float,
    rng: np.random.Generator,
) -> _Component:
    """Draw `count` particles of a triaxial Hernquist spheroid."""
    ones = np.ones(count)
    positions, smoothing = _draw_hernquist_particles(count * ones, scale_radius * ones, truncation_radius * ones, rng)
    axis_ratios = np.array([1.0, rng.uniform(0.8, 1.0), rng.uniform(0.55, 0.9)])
    axis_ratios /= np.cbrt(axis_ratios.prod())
    formation_times = rng.uniform(0.1, 0.5, count)
    return _Component(positions * axis_ratios, smoothing, mass / count * ones, formation_times, log_metallicity * ones)


def _draw_satellites(host: Host, particle_budget: int, rng: np.random.Generator) -> _Component:
    """Draw a Hernquist sphere of particles at the position of each luminous subhalo."""
    is_luminous = host.satellite_stellar_masses > 0
    stellar_masses = host.satellite_stellar_masses[is_luminous]
    counts = np.clip(stellar_masses / _MIN_PARTICLE_MASS, 1, max(particle_budget // 40, 1)).astype(int)
    satellite_indices = np.repeat(np.arange(len(stellar_masses)), counts)
    half_mass_radii = 1.0 * (stellar_masses / 1e8) ** 0.2 * 10 ** (0.15 * rng.standard_normal(len(stellar_masses)))
    scale_radii = (half_mass_radii / _HERNQUIST_HALF_MASS)[satellite_indices]
    positions, smoothing = _draw_hernquist_particles(counts[satellite_indices], scale_radii, 20 * scale_radii, rng)
    log_metallicity = np.minimum(-1.69 + 0.30 * np.log10(stellar_masses / 1e6), 0)  # Kirby et al. 2013
    return _Component(
        positions + host.subhalo_positions[is_luminous][satellite_indices],
        smoothing,
        (stellar_masses / counts)[satellite_indices],
        rng.uniform(0.1, 0.8, len(satellite_indices)),
        log_metallicity[satellite_indices],
    )
