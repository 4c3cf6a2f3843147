"""Fit the groups of a table of real bands, and compare them with published models.

Usage: python benchmarks/multiband.py DIRECTORY [GROUP...]. DIRECTORY has all_bands.csv and published.csv.
"""

import csv
import sys
import time
from collections import defaultdict
from pathlib import Path

from halfmode.lensing import FitConfig
from halfmode.lensing.modelling.configured_inputs import InputOptions, iterate_configured_inputs
from halfmode.lensing.modelling.multiband import fit_band_group


def main(directory, *group_names):
    with Path(directory, "published.csv").open() as file:
        published = {row["system"]: row for row in csv.DictReader(file)}
    groups = defaultdict(list)
    for configured in iterate_configured_inputs(Path(directory, "all_bands.csv"), InputOptions()):
        groups[configured.multiband_group].append(configured.lens_input)
    success_count = 0
    for name in group_names or groups:
        start_time = time.process_time()
        fit, theta_E = fit_band_group(name, groups[name], FitConfig()), float(published[name]["theta_E"])
        success_count += fit.good and abs(fit.parameters["theta_E"].mean / theta_E - 1) < 0.05
        print(fit, f"  published θ_E {theta_E:.3f}″, γ {float(published[name]['gamma']):.2f}", sep="\n")
        print(f"  {len(groups[name])} bands in {time.process_time() - start_time:.1f} s", flush=True)
    print(f"{success_count} of {len(group_names or groups)} are good and within 5%")


if __name__ == "__main__":
    main(*sys.argv[1:])
