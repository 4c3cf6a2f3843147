"""Measure the terms of the abundance budget: python benchmarks/galaxy_budget.py HOSTS SYMPHONY.

HOSTS is the TNG100 host table, and SYMPHONY the directory of the Symphony group suite's subhalo distributions.
"""

import sys
from pathlib import Path

import h5py
import numpy as np

from halfmode.galaxies.images.lens_light import compute_population_luminosity
from halfmode.galaxies.readers.boxes import open_box
from halfmode.physics.cosmology import compute_critical_density
from halfmode.physics.mass_function import LOG_SLOPE, compute_expected_count
from halfmode.wdm.abundance_budget import ABUNDANCE_BUDGET
from halfmode.wdm.surface_density import JointAnalysisSettings

APERTURE_KPC, RING_KPC, MASS_RANGE = 30.0, 10.0, (1e9, 1e11)
SYMPHONY_OMEGA_MATTER, HOST_MATCH_DEX = 0.286, 0.2


def compute_projected_density(radii_kpc, aperture_kpc):
    """Return each subhalo's contribution to the density within `aperture_kpc`, averaged over lines of sight."""
    return (1 - np.sqrt(1 - np.minimum(aperture_kpc / radii_kpc, 1) ** 2)) / (np.pi * aperture_kpc**2)


def read_symphony(directory, redshift_label):
    """Return the mean log10 host mass, the count, the projected density and its error (dex), and the slope."""
    with h5py.File(directory / f"hostHaloMasses_z{redshift_label}.hdf5") as file:
        host_masses = file["treeRootMass"][:]
    with h5py.File(directory / f"subhaloDistributions_z{redshift_label}.hdf5") as file:
        radial, redshift = file["radialDistribution"], file.attrs["redshift"]
        fractions, counts, errors = (
            radial[name][:] for name in ("radiusFractional", "radialDistribution", "radialDistributionError")
        )
        ratios, bin_counts = (file["massFunction"][name][:] for name in ("massRatio", "massFunction"))
        min_mass = radial.attrs["massMinimum"]
    host_mass = np.exp(np.log(host_masses).mean())
    matter_density = SYMPHONY_OMEGA_MATTER * (1 + redshift) ** 3
    x = matter_density / (matter_density + 1 - SYMPHONY_OMEGA_MATTER) - 1
    overdensity = 18 * np.pi**2 + 82 * x - 39 * x**2  # Bryan & Norman 1998
    radius = np.cbrt(3 * host_mass / (4 * np.pi * overdensity * compute_critical_density(redshift)))
    weights = compute_projected_density(fractions * radius, APERTURE_KPC)
    in_range = ratios * host_mass < MASS_RANGE[1]
    slope = np.polyfit(np.log(ratios[in_range]), np.log(bin_counts[in_range]), 1, w=np.sqrt(bin_counts[in_range]))[0]
    density = weights @ counts
    error = np.linalg.norm(weights * errors) / density / np.log(10)
    return {
        "mass": host_mass,
        "min_mass": min_mass,
        "count": counts.sum(),
        "density": density,
        "error": error,
        "slope": slope,
    }


def estimate_log_ratio(numerators, denominators):
    """Return log10 of the ratio of two means over hosts, and its bootstrap error."""
    indices = np.random.default_rng(0).integers(len(numerators), size=(500, len(numerators)))
    replicates = np.log10(numerators[indices].mean(1) / denominators[indices].mean(1))
    return np.log10(numerators.mean() / denominators.mean()), replicates.std()


def main(hosts_path, symphony_directory):
    box, symphony = open_box(hosts_path), read_symphony(symphony_directory, "0.000")
    hosts = [host for _, host in box.iterate_hosts(0, np.inf)]
    with h5py.File(hosts_path) as file:
        virial_masses = box.frame.solar_masses(file["hosts/Group_M_TopHat200"][:])
        virial_radii = box.frame.kpc(file["hosts/Group_R_TopHat200"][:])
    rows, masses_in_range = [], []
    for host, virial_radius in zip(hosts, virial_radii, strict=True):
        members = box.read_members(host)
        radii, masses = (
            values[1:][members.is_cosmological[1:]]
            for values in (np.linalg.norm(members.offsets, axis=1), members.masses)
        )
        matched_radii = radii[(masses > symphony["min_mass"]) & (radii < virial_radius)]
        is_counted = (masses > MASS_RANGE[0]) & (masses < MASS_RANGE[1]) & (radii < host.radius)
        masses_in_range.append(masses[is_counted])
        selections = (matched_radii, APERTURE_KPC), (radii[is_counted], APERTURE_KPC), (radii[is_counted], RING_KPC)
        rows.append([len(matched_radii), *(compute_projected_density(*pair).sum() for pair in selections)])
    counts, matched_densities, densities, ring_densities = np.transpose(rows)
    host_masses = np.array([host.mass for host in hosts])

    is_matched = abs(np.log10(virial_masses / symphony["mass"])) < HOST_MATCH_DEX
    log_density, error = estimate_log_ratio(matched_densities[is_matched], np.ones(is_matched.sum()))
    print(f"{is_matched.sum()} TNG100 hosts within {HOST_MATCH_DEX} dex of Symphony's {symphony['mass']:.3g} M☉")
    print(f"Count: TNG100 {counts[is_matched].mean():.0f}, Symphony {symphony['count']:.0f}")
    difference, error = np.log10(symphony["density"]) - log_density, np.hypot(error, symphony["error"])
    print(
        f"Projected density: {10**log_density:.2g} and {symphony['density']:.2g} per kpc², "
        f"{difference:.2f} ± {error:.2f} dex"
    )

    print(
        "Within {:g} against {:g} kpc: {:+.2f} ± {:.2f} dex".format(
            RING_KPC, APERTURE_KPC, *estimate_log_ratio(ring_densities, densities)
        )
    )

    bin_counts, edges = np.histogram(np.log(np.concatenate(masses_in_range)), 8, tuple(np.log(MASS_RANGE)))
    tng_slope = np.polyfit(edges[1:], np.log(bin_counts), 1, w=np.sqrt(bin_counts))[0]
    count_per_amplitude = compute_expected_count(*MASS_RANGE, 1.0)
    for name, slope in (("TNG100", tng_slope), ("Symphony", symphony["slope"])):
        shift = np.log10(count_per_amplitude / compute_expected_count(*MASS_RANGE, 1.0, slope=slope))
        print(f"{name}'s slope is {slope:.2f}, not {LOG_SLOPE}: {shift:+.2f} dex at 1e8 M☉")

    settings = JointAnalysisSettings()
    for label in ("0.504", "0.990"):
        earlier, redshift = read_symphony(symphony_directory, label), float(label)
        scalings = ", ".join(f"{k2 * np.log10((redshift + 0.5) / 0.5):+.2f}" for _, k2 in settings.scalings)
        shift, error = np.log10(earlier["density"] / symphony["density"]), np.hypot(earlier["error"], symphony["error"])
        print(f"Symphony's same hosts at z = {label}: {shift:+.2f} ± {error:.2f} dex; the scalings give {scalings}")

    luminosities = [
        compute_population_luminosity("F814W", 0, 0, z) / compute_population_luminosity("F814W", 0.2, 0.2, z)
        for z in (1.5, 3, 6)
    ]
    print(f"Passive evolution from z = 0.2, if formed at z = 1.5, 3 and 6: {np.round(np.log10(luminosities), 3)} dex")

    bin_indices = np.digitize(np.log10(host_masses), [12.6, 12.8, 13.0, 13.3, 13.6])
    log_masses, log_densities = (
        np.log10(np.bincount(bin_indices, values) / np.bincount(bin_indices)) for values in (host_masses, densities)
    )
    k1, pivot = np.polyfit(log_masses - 13, log_densities - np.log10(count_per_amplitude), 1)
    print(f"TNG100: log10 Σ = {pivot:.2f} + {k1:.2f} log10 (M200 / 1e13 M☉), for bound masses at z = 0")
    corrected = pivot + ABUNDANCE_BUDGET.shift + np.log10(settings.infall_factor)
    values = ", ".join(f"{corrected + k2 * np.log10(2):.2f}" for _, k2 in settings.scalings)
    print(
        f"Corrected, at z = 0.5: {values} ± {ABUNDANCE_BUDGET.sigma:.2f}; "
        f"the population prior is {settings.population_mean}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
