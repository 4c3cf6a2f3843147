"""Semi-analytic hosts and subhalos of the mock suite. They are not DREAMS data.

Scores on the mock suite test the code, not the physics. The default values are fits to 204 real DREAMS hosts and
their luminous satellites (Nguyen et al. 2024, Rose et al. 2025); `benchmarks/galaxy_real_hosts.py` compares the two.
Those fits are in M☉/h.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import expit, gammainc, gammaincinv

from halfmode.galaxies.readers.dreams import BoxParameters
from halfmode.physics.cosmology import compute_critical_density
from halfmode.physics.halos import compute_r200
from halfmode.physics.mass_function import compute_dreams_half_mode_mass, compute_expected_count
from halfmode.runtime.settings import Settings

HUBBLE, OMEGA_MATTER = 0.6909, 0.302
MILKY_WAY_MASS = 1.2e12
MIN_SUBHALO_MASS = 10**7.5
# In M☉. Far enough below MIN_SUBHALO_MASS to equal cold dark matter, while its logarithm is finite.
_MIN_CUTOFF_MASS = 1e5
_MAX_SUBHALO_MASS_FRACTION = 0.2
_CENTRAL_SCATTER, _SATELLITE_SCATTER, _STELLAR_HALO_SCATTER = 0.155, 0.78, 0.3
_STELLAR_HALO_FRACTION = 0.06


def validate_wdm_range(wdm_kev: tuple[float, float]) -> None:
    """Raise `ValueError` unless `wdm_kev` is an ordered range of particle masses."""
    if not 0.7 <= wdm_kev[0] <= wdm_kev[1]:
        raise ValueError(f"wdm_kev is {list(wdm_kev)}; it must be [low, high], with low ≥ 0.7; inf is cold dark matter")


class StandIn(Settings):
    """The host population of the mock suite. Scatters are in dex.

    `amplitude` is dN/dln m at 1e8 M☉ for a host of 1.2e12 M☉, and scales linearly with host mass. `link` is the
    correlation coefficient between the scatters of the amplitude and of the stellar halo fraction. The real hosts
    neither show nor exclude that correlation, so it defaults to 0. `spheroid_share` is the fraction of
    bulge-dominated hosts, and `particles` limits the central galaxy's star particle count.
    """

    host_mass: float = Field(default=MILKY_WAY_MASS, ge=1e11, le=1e14)
    host_mass_scatter: float = Field(default=0.085, ge=0, le=0.4)
    wdm_kev: tuple[float, float] = (1.8, 30.3)
    amplitude: float = Field(default=88.0, gt=0, le=1000)
    amplitude_scatter: float = Field(default=0.15, ge=0, le=0.4)
    cutoff_scatter: float = Field(default=0.1, ge=0, le=0.5)
    link: float = Field(default=0.0, ge=-1, le=1)
    spheroid_share: float = Field(default=0.5, ge=0, le=1)
    particles: int = Field(default=20_000, ge=100, le=10_000_000)

    @model_validator(mode="after")
    def _validate_wdm_range(self) -> Self:
        validate_wdm_range(self.wdm_kev)
        return self


@dataclass(frozen=True)
class Host:
    """A mock host halo and its subhalos, in M☉ and physical kpc.

    `radius` is r200. `seed_key` is (seed, host index). `satellite_stellar_masses` is 0 for dark subhalos.
    """

    seed_key: tuple[int, int]
    parameters: BoxParameters
    redshift: float
    mass: float
    radius: float
    log10_amplitude: float
    log10_m_wdm: float
    stellar_mass: float
    stellar_halo_fraction: float
    subhalo_masses: np.ndarray
    subhalo_positions: np.ndarray
    satellite_stellar_masses: np.ndarray


def draw_parameters(population: StandIn, box_index: int, seed: int) -> BoxParameters:
    """Draw a box's parameters from the DREAMS priors: uniform in 1/keV, and log-uniform in feedback."""
    rng = np.random.default_rng([seed, box_index, 0, 1])
    low, high = population.wdm_kev
    feedback = np.array([4.0, 2.0, 4.0]) ** rng.uniform(-1, 1, 3)
    return BoxParameters(rng.uniform(1 / high, 1 / low), *feedback.tolist())


def draw_host(population: StandIn, number: int, seed: int = 0, redshift: float = 0.0) -> Host:
    """Draw one host of the mock suite.

    Args:
        population: The population to draw from.
        number: The host's index. Each index has an independent random stream.
        seed: The random seed.
        redshift: Affects only the host's size and stellar ages.

    Returns:
        The host, with its mass and subhalo masses (M☉), radius (kpc) and true mass-function parameters.
    """
    parameters = draw_parameters(population, number, seed)
    rng = np.random.default_rng([seed, number, 0, 2])
    mass_deviate, amplitude_deviate, cutoff_deviate, stellar_mass_deviate, independent_deviate = rng.standard_normal(5)
    mass_deviate *= 1.25 if mass_deviate < 0 else 0.7  # the real hosts have a low-mass tail
    mass = population.host_mass * 10 ** (population.host_mass_scatter * mass_deviate)
    amplitude = population.amplitude * mass / MILKY_WAY_MASS * 10 ** (population.amplitude_scatter * amplitude_deviate)
    half_mode_mass = float(compute_dreams_half_mode_mass(1 / max(parameters.inverse_wdm, 1e-9)))
    cutoff = max(half_mode_mass, _MIN_CUTOFF_MASS) * 10 ** (population.cutoff_scatter * cutoff_deviate)
    stellar_halo_deviate = population.link * amplitude_deviate + np.sqrt(1 - population.link**2) * independent_deviate
    masses = _draw_subhalo_masses(amplitude, cutoff, _MAX_SUBHALO_MASS_FRACTION * mass, rng)
    radius = float(compute_r200(mass, compute_critical_density(redshift)))
    return Host(
        seed_key=(seed, number),
        parameters=parameters,
        redshift=redshift,
        mass=mass,
        radius=radius,
        log10_amplitude=float(np.log10(amplitude)),
        log10_m_wdm=float(np.log10(cutoff)),
        stellar_mass=_compute_central_stellar_mass(mass, parameters) * 10 ** (_CENTRAL_SCATTER * stellar_mass_deviate),
        stellar_halo_fraction=float(
            expit(np.log(_STELLAR_HALO_FRACTION) + np.log(10) * _STELLAR_HALO_SCATTER * stellar_halo_deviate)
        ),
        subhalo_masses=masses,
        subhalo_positions=radius * _draw_subhalo_radii(len(masses), rng)[:, None] * draw_unit_vectors(len(masses), rng),
        satellite_stellar_masses=_draw_satellite_stellar_masses(masses, parameters, rng),
    )


def draw_unit_vectors(count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw isotropic unit vectors (count, 3)."""
    vectors = rng.standard_normal((count, 3))
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]


def _draw_subhalo_masses(amplitude: float, cutoff: float, max_mass: float, rng: np.random.Generator) -> np.ndarray:
    """Draw a Poisson realisation of the mass function by inverse transform sampling, in descending order."""
    edges = np.geomspace(MIN_SUBHALO_MASS, max_mass, 400)
    cumulative_counts = np.append(0, np.cumsum(compute_expected_count(edges[:-1], edges[1:], amplitude, cutoff)))
    uniform_samples = np.sort(rng.uniform(0, cumulative_counts[-1], rng.poisson(cumulative_counts[-1])))[::-1]
    return np.exp(np.interp(uniform_samples, cumulative_counts, np.log(edges)))


def _draw_subhalo_radii(count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw radii in units of r200, truncated at r200, from the Einasto profile of Springel et al. 2008."""
    alpha, scale = 0.678, 0.81
    enclosed_fraction = gammainc(3 / alpha, 2 / alpha * scale**-alpha)
    return scale * (alpha / 2 * gammaincinv(3 / alpha, enclosed_fraction * rng.random(count))) ** (1 / alpha)


def _compute_central_stellar_mass(host_mass: float, parameters: BoxParameters) -> float:
    """Return the stellar mass (M☉): a fit in feedback at Milky Way mass, scaled following Moster et al. 2013."""

    def compute_moster_relation(halo_mass: float) -> float:
        return halo_mass / ((halo_mass / 10**11.59) ** -1.376 + (halo_mass / 10**11.59) ** 0.608)

    log_sn1, log_sn2 = np.log10([parameters.sn1, parameters.sn2])
    log_stellar_mass = (
        10.49 - 0.73 * log_sn1 - 1.56 * log_sn2 - 0.60 * log_sn1**2 - 0.61 * log_sn2**2 - 2.28 * log_sn1 * log_sn2
    )
    return float(
        10**log_stellar_mass / HUBBLE * compute_moster_relation(host_mass) / compute_moster_relation(10**11.9 / HUBBLE)
    )


def _draw_satellite_stellar_masses(
    subhalo_masses: np.ndarray, parameters: BoxParameters, rng: np.random.Generator
) -> np.ndarray:
    """Draw each subhalo's stellar mass (M☉), which is 0 for a dark subhalo.

    Warm dark matter has fewer subhalos, but a larger fraction of the low-mass subhalos is luminous.
    """
    is_luminous = rng.random(len(subhalo_masses)) < expit(
        (np.log10(subhalo_masses) - 9.10 + 0.90 * parameters.inverse_wdm) / 0.35
    )
    mean_log_stellar_mass = 7.74 + 1.77 * (np.log10(subhalo_masses * HUBBLE) - 10) - 1.60 * np.log10(parameters.sn1)
    stellar_masses = (
        10 ** (mean_log_stellar_mass + _SATELLITE_SCATTER * rng.standard_normal(len(subhalo_masses))) + 2e5
    ) / HUBBLE
    return np.where(is_luminous, np.minimum(stellar_masses, 0.1 * subhalo_masses), 0.0)
