"""Compare `lens scan` of real lenses with their published models, and measure its CPU time on one core.

    python benchmarks/real_lenses.py [developed|held-out|dinos|others ...]

Every third row of `slacs42` was held out while the fit's defaults were chosen. Requires `HALFMODE_TEST_DATA`.
"""

import csv
import resource
import sys
import time
from dataclasses import replace

import numpy as np
from lens_mocks import DATA

from halfmode import lensing
from halfmode.lensing.data.inputs import read_lens
from halfmode.lensing.data.tables import read_lens_table

LENS_DIRECTORY = DATA / "lenses"


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def measure_scan(lens_input, **overrides):
    """Scan one lens, and return (its fit, CPU seconds)."""
    start = time.process_time()
    fit = lensing.scan(lens_input, overrides=overrides, threads=1).summaries[0]
    return fit, time.process_time() - start


def print_fit(fit, seconds, published_text=""):
    score_text = "".join(f", best score {candidate.score:.1f}" for candidate in fit.candidates[:1])
    print(f"{fit}\n    {published_text} {seconds:.1f} s{score_text}", flush=True)


def compute_theta_e_error(fit, published_theta_E):
    """Compute the relative error of θ_E, which is infinite if the fit failed or no value is published."""
    return (
        abs(fit.parameters["theta_E"].mean / float(published_theta_E) - 1)
        if fit.parameters and published_theta_E
        else np.inf
    )


def run_slacs(held_out):
    entries, results = read_lens_table(LENS_DIRECTORY / "slacs42" / "lenses.csv", {}), []
    for index, (entry, row) in enumerate(
        zip(entries, read_csv_rows(LENS_DIRECTORY / "slacs42" / "published.csv"), strict=True)
    ):
        if (index % 3 == 2) == held_out:
            overrides = entry.model_dump(exclude_none=True, exclude={"image"})
            results.append((*measure_scan(entry.image, **overrides), row))
            print_fit(
                *results[-1][:2], f"{row['depth']}, Bolton {row['bolton_theta_E']}, ΔlnZ {row['subhalo_dlnZ_most']};"
            )
    deep_matches = [
        compute_theta_e_error(fit, row["bolton_theta_E"]) < 0.05 for fit, _, row in results if row["depth"] == "deep"
    ]
    good_fits = [(fit, row) for fit, _, row in results if fit.good]
    outliers = [
        fit.name
        for fit, row in good_fits
        if compute_theta_e_error(fit, row["bolton_theta_E"]) > 0.1
        and compute_theta_e_error(fit, row["tan_theta_E"]) > 0.05
    ]
    detections = {fit.name: row["subhalo_dlnZ_most"] for fit, row in good_fits if fit.detections}
    print(
        f"{sum(deep_matches)} of {len(deep_matches)} deep lenses are within 5%; "
        f"{len(good_fits)} of {len(results)} are good."
    )
    print(f"Good and 10% off: {outliers}. Detections, with the published ΔlnZ: {detections}.")
    print(f"Median {np.median([seconds for _, seconds, _ in results]):.1f} s.")


def run_dinos():
    matches = []
    for row in read_csv_rows(LENS_DIRECTORY / "dinos" / "index.csv"):
        fit, seconds = measure_scan(LENS_DIRECTORY / "dinos" / f"{row['name']}_{row['band']}.npz")
        print_fit(fit, seconds, f"Tan {float(row['theta_E']):.3f};")
        matches.append(compute_theta_e_error(fit, row["theta_E"]) < 0.05)
    print(f"{sum(matches)} of {len(matches)} are within 5%.")


def run_other_lenses():
    def build_map_overrides(directory, pixel_scale):
        filenames = {"noise": "noise_map", "psf": "psf", "mask": "mask_extra_galaxies"}
        return {key: directory / f"{name}.fits" for key, name in filenames.items()} | {
            "mask_use": 0,
            "pixel_scale": pixel_scale,
        }

    j0946_redshifts, ring_redshifts = {"z_lens": 0.222, "z_source": 0.609}, {"z_lens": 2.0, "z_source": 5.1}
    j0946_directory = LENS_DIRECTORY / "slacs0946+1006"
    print_fit(
        *measure_scan(
            j0946_directory / "data.fits",
            name="J0946, slacs0946+1006",
            **build_map_overrides(j0946_directory, 0.05),
            **j0946_redshifts,
        )
    )
    for name, entry in {
        "slacs0946+1006": read_lens_table(j0946_directory / "data.fits", build_map_overrides(j0946_directory, 0.05))[0],
        "slacs42": next(
            row for row in read_lens_table(LENS_DIRECTORY / "slacs42" / "lenses.csv", {}) if row.name == "J0946+1006"
        ),
    }.items():
        observation = read_lens(entry, 20).observation
        flipped = {
            attribute: getattr(observation, attribute)[:, ::-1] for attribute in ("pixels", "noise", "mask", "psf")
        }
        print_fit(*measure_scan(replace(observation, name=f"J0946, {name}, mirrored", **flipped), **j0946_redshifts))
    print_fit(
        *measure_scan(
            LENS_DIRECTORY / "slacs13" / "SDSSJ0946+1006_npix100.npy",
            pixel_scale=0.04,
            filter="F814W",
            **j0946_redshifts,
        )
    )
    for band in ("F277W", "F444W"):
        directory = LENS_DIRECTORY / "cosmos_web_ring" / band
        print_fit(
            *measure_scan(
                directory / "data.fits",
                name=f"COSMOS-Web ring, {band}",
                **build_map_overrides(directory, 0.06),
                **ring_redshifts,
            )
        )
    print_fit(*measure_scan(LENS_DIRECTORY / "euclid_q1_102018665.fits", filter="VIS"))
    print_fit(
        *measure_scan(
            LENS_DIRECTORY / "b1938_nicmos_f160w_drz.fits.gz", row=190, column=251, z_lens=0.881, z_source=2.059
        )
    )


LENS_SETS = {
    "developed": lambda: run_slacs(False),
    "held-out": lambda: run_slacs(True),
    "dinos": run_dinos,
    "others": run_other_lenses,
}
if __name__ == "__main__":
    for name in sys.argv[1:] or LENS_SETS:
        print(f"== {name}")
        LENS_SETS[name]()
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
