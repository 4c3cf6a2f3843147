"""Mass-function fits to N-body subhalos, and a comparison of the mock suite with DREAMS hosts.

    python benchmarks/galaxy_real_hosts.py DATA OUTPUT_DIRECTORY

DATA holds the public files named in docs/galaxy-validation.md. Two figures are written to OUTPUT_DIRECTORY.
"""

import sys
from pathlib import Path

import h5py
import numpy as np
from scipy.stats import ks_2samp

from halfmode import galaxies
from halfmode.galaxies.mock_suite.hosts import HUBBLE
from halfmode.galaxies.plots import AMPLITUDE_LABEL, CUTOFF_LABEL
from halfmode.physics.mass_function import compute_half_mode_mass
from halfmode.runtime.plotting import BLUE, GREY, ORANGE, create_subplots

COZMIC_KEV = (3, 4, 5, 6, 6.5, 10)


def fit_cdm_hosts(data_directory):
    """Return the host masses, and the fit to each host's subhalos within its virial radius."""
    hosts = np.genfromtxt(data_directory / "halos/mao15_hosts.csv", delimiter=",", names=True)
    subhalos = np.genfromtxt(data_directory / "halos/mao15_subhalos.csv.gz", delimiter=",", names=True)
    fits = []
    for host in hosts:
        host_subhalos = subhalos[subhalos["host"] == host["host"]]
        distances = 1000 * np.sqrt(sum((host_subhalos[axis] - host[axis]) ** 2 for axis in "xyz"))
        fits.append(galaxies.fit(host_subhalos["mvir"][distances <= host["rvir"]] / 0.7))
    return hosts["mvir"] / 0.7, fits


def fit_cozmic_run(data_directory, run):
    """Fit the published binned counts of one high-resolution COZMIC run."""
    with h5py.File(data_directory / f"halos/cozmic/{run}_hostHaloMasses_z0.000.hdf5") as file:
        host_mass = file["treeRootMass"][0]
    with h5py.File(data_directory / f"halos/cozmic/{run}_subhaloDistributions_z0.000.hdf5") as file:
        centres, counts = host_mass * file["massFunction/massRatio"][:], file["massFunction/massFunction"][:]
    half_step = np.sqrt(centres[1] / centres[0])
    return galaxies.fit_counts(counts, np.append(centres / half_step, centres[-1] * half_step))


def compute_error_bars(summaries):
    medians = np.array([summary.median for summary in summaries])
    return medians, abs(np.transpose([summary.interval68 for summary in summaries]) - medians)


def plot_simulation_fits(data_directory, figure_path):
    figure, (amplitude_panel, cutoff_panel) = create_subplots(1, 2)
    masses, fits = fit_cdm_hosts(data_directory)
    amplitudes, cutoffs = ([fit.summaries[name] for fit in fits] for name in fits[0].summaries)
    amplitude_panel.errorbar(masses / 1e12, *compute_error_bars(amplitudes), fmt="o", color=BLUE, ms=3, lw=0.8)
    amplitude_panel.set(xlabel=r"host mass (10$^{12}$ M$_\odot$)", ylabel=AMPLITUDE_LABEL, title="43 CDM hosts")
    medians, upper_limit_count = compute_error_bars(amplitudes)[0], sum(x.status == "upper limit" for x in cutoffs)
    print(
        f"CDM: log10 amplitude {medians.mean():.2f} ± {medians.std():.2f}; {upper_limit_count} of {len(fits)} cut-offs"
    )
    print(f"are upper limits; median log10 cut-off {np.median(compute_error_bars(cutoffs)[0]):.2f}")
    runs = [f"COZMIC_X8_WDM{kev}keV" for kev in COZMIC_KEV]
    cutoffs = [fit_cozmic_run(data_directory, run).summaries["log10_m_wdm"] for run in [*runs, "Symphony_X8_CDM"]]
    for kev, cutoff in zip([*COZMIC_KEV, np.inf], cutoffs, strict=True):
        print(f"{kev} keV: log10 cut-off {cutoff}; median {cutoff.median:.2f}")
    cutoff_panel.errorbar(
        [*(1 / np.array(COZMIC_KEV)), 0], *compute_error_bars(cutoffs), fmt="o", color=BLUE, label="fit (68%)"
    )
    inverse_wdm = np.linspace(0.05, 0.35)
    cutoff_panel.plot(
        inverse_wdm, np.log10(compute_half_mode_mass(1 / inverse_wdm)), color=GREY, label="half-mode mass"
    )
    cutoff_panel.set(xlabel="1 / particle mass (1/keV)", ylabel=CUTOFF_LABEL, title="COZMIC, one host")
    cutoff_panel.legend(frameon=False, loc="lower right")
    figure.savefig(figure_path, dpi=90)


def plot_mock_suite_comparison(data_directory, figure_path):
    """Compare mock and DREAMS hosts. The DREAMS satellites are luminous and more massive than 1e8 M☉/h."""
    dreams_hosts = np.genfromtxt(data_directory / "dreams/nehod_example_cond.csv", delimiter=",", names=True)
    hosts = [galaxies.draw_host(galaxies.StandIn(), index) for index in range(815)]
    inverse_wdm = np.array([host.parameters.inverse_wdm for host in hosts])
    satellites = [((host.satellite_stellar_masses > 0) & (host.subhalo_masses > 1e8 / HUBBLE)).sum() for host in hosts]
    quantities = {
        r"log$_{10}$ halo mass (M$_\odot$)": (
            dreams_hosts["halo_mvir"] - np.log10(HUBBLE),
            np.log10([x.mass for x in hosts]),
        ),
        r"log$_{10}$ stellar mass (M$_\odot$)": (
            dreams_hosts["center_subhalo_mstar"] - np.log10(HUBBLE),
            np.log10([x.stellar_mass for x in hosts]),
        ),
        "luminous satellites (number)": (dreams_hosts["num_subhalos"], np.array(satellites)),
    }
    figure, axes = create_subplots(1, 3, (3.7, 3.2))
    edges = np.linspace(0.033, 0.556, 6)
    for panel, (label, (dreams_values, mock_values)) in zip(axes, quantities.items(), strict=True):
        panel.plot(dreams_hosts["inv_wdm_mass"], dreams_values, ".", color=BLUE, ms=3, alpha=0.5)
        samples = (
            (dreams_hosts["inv_wdm_mass"], dreams_values, BLUE, "204 DREAMS hosts"),
            (inverse_wdm, mock_values, ORANGE, "stand-in, not DREAMS"),
        )
        for x, y, colour, name in samples:
            bands = np.transpose([np.percentile(y[np.digitize(x, edges) == n], [16, 50, 84]) for n in range(1, 6)])
            bin_centres = (edges[1:] + edges[:-1]) / 2
            panel.fill_between(bin_centres, bands[0], bands[2], color=colour, alpha=0.2, lw=0)
            panel.plot(bin_centres, bands[1], color=colour, label=name)
            print(label, name, np.percentile(y, [16, 50, 84]).round(2), "by bin:", bands[1].round(2))
        print(f"  Kolmogorov-Smirnov p = {ks_2samp(dreams_values, mock_values).pvalue:.2f}")
        panel.set(xlabel="1 / particle mass (1/keV)", ylabel=label)
    axes[2].legend(frameon=False, fontsize=9, title="median and 68%", title_fontsize=9)
    figure.savefig(figure_path, dpi=90)


if __name__ == "__main__":
    input_directory, output_directory = map(Path, sys.argv[1:])
    plot_simulation_fits(input_directory, output_directory / "galaxy-real-fits.png")
    plot_mock_suite_comparison(input_directory, output_directory / "galaxy-stand-in.png")
