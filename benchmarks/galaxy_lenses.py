"""Compare a galaxy model's predictions for real lenses with their Einstein masses, which the model is not given.

python benchmarks/galaxy_lenses.py MODEL FITS ZERO_POINT FIGURE
"""

import sys
from dataclasses import replace

import numpy as np
from scipy import stats

from halfmode import galaxies, lensing
from halfmode.physics.cosmology import compute_critical_surface_density
from halfmode.runtime.plotting import BLUE, create_subplots
from halfmode.wdm.lens_galaxies import read_lens_galaxies


def predict_records(model, lenses, zero_point):
    predictions = galaxies.predict(model, lenses, zero_point=zero_point, threads=1)
    return {record["name"]: record for record in predictions.to_dict()["predictions"]}, predictions.refused


def compute_partial_rank_correlation(first, second, control):
    """Return Spearman's correlation of `first` and `second` at fixed `control`, with its p-value."""
    first, second, control = stats.rankdata([first, second, control], axis=1)
    return stats.pearsonr(*(ranks - np.polyval(np.polyfit(control, ranks, 1), control) for ranks in (first, second)))


def main(model, fits_path, zero_point, figure_path):
    fits = lensing.load_fits(fits_path)
    lenses = list(read_lens_galaxies(fits))
    records, refusals = predict_records(model, lenses, zero_point)
    print(f"{len(records)} of {len(fits)} lenses are in the model's range", *refusals, sep="\n")
    good_fits = [fit for fit in fits.summaries if fit.good and fit.name in records]
    redshifts, source_redshifts, radii = np.transpose(
        [(fit.facts.z_lens, fit.facts.z_source, fit.parameters["theta_E"].mean) for fit in good_fits]
    )
    masses = np.pi * radii**2 * compute_critical_surface_density(redshifts, source_redshifts)
    good_records = [records[fit.name] for fit in good_fits]
    counts = np.array([[r["subhalos"]["median"], *r["subhalos"]["interval68"]] for r in good_records]).T
    densities, density_errors = np.transpose([list(r["log10_surface_density"].values()) for r in good_records])
    apertures = [record["radius_kpc"] for record in good_records]
    print(f"{len(good_fits)} have a good fit, with apertures of {min(apertures):g} to {max(apertures):g} kpc")
    print(
        f"Counts: {np.percentile(counts[0], [0, 50, 100]).round()};"
        f" log10 Σ: {np.percentile(densities, [0, 50, 100]).round(2)}"
    )
    correlation = stats.spearmanr(masses, counts[0])
    print(f"Count against Einstein mass: Spearman {correlation.statistic:.2f} (p = {correlation.pvalue:.1g})")
    # The fitted region scales with the Einstein radius, so its size could reveal the Einstein mass.
    for name, control in (("aperture", apertures), ("redshift", redshifts)):
        correlation = compute_partial_rank_correlation(masses, counts[0], control)
        print(f"At fixed {name}: {correlation.statistic:.2f} (p = {correlation.pvalue:.1g})")
    brighter, _ = predict_records(model, [replace(lens, pixels=lens.pixels * 10**0.1) for lens in lenses], zero_point)
    slopes = [
        (brighter[name]["log10_surface_density"]["mean"] - record["log10_surface_density"]["mean"]) / 0.1
        for name, record in records.items()
        if name in brighter
    ]
    print(f"d log Σ / d log L: {np.median(slopes):.2f}")
    figure, (count_panel, density_panel) = create_subplots(1, 2)
    count_panel.errorbar(masses, counts[0], abs(counts[1:] - counts[0]), fmt="o", color=BLUE, ms=4, lw=0.6)
    count_panel.set(yscale="log", ylabel="predicted subhalos within R200")
    density_panel.errorbar(masses, densities, density_errors, fmt="o", color=BLUE, ms=4, lw=0.6)
    density_panel.set(ylabel=r"predicted log$_{10}$ Σ (bound mass, per kpc$^2$)")
    for panel in (count_panel, density_panel):
        panel.set(xscale="log", xlabel=r"Einstein mass (M$_\odot$)")
        panel.tick_params(which="minor", labelbottom=False)
    figure.savefig(figure_path, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), sys.argv[4])
