"""Generate the built-in table of band luminosities: python benchmarks/galaxy_table.py DIRECTORY.

DIRECTORY holds the Bruzual & Charlot 2003 spectra as a Synthesizer grid, and STScI's throughput curves.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.interpolate import interp1d

from halfmode.galaxies.images.photometry import BAND_TABLE_PATH, TABLE_KIND, compute_band_from_grid, read_filter
from halfmode.runtime.file_format import create_hdf5

CURVES = {"F105W": "wfc3_ir", "F160W": "wfc3_ir", "F814W": "acs_wfc", "F606W": "acs_wfc"}
CREDIT = (
    "Band averages of the models of Bruzual & Charlot 2003 (MNRAS 344, 1000), as distributed with "
    "bagpipes (Carnall et al. 2018, MNRAS 480, 4379), through STScI's throughput curves from sedpy."
)
REDSHIFTS = np.linspace(0, 2, 21)
LOG_AGES = np.concatenate([np.arange(6, 7.99, 0.1), np.arange(8, 10.26, 0.05)])
HST_AREA_CM2, PLANCK_ERG_S = np.pi * 120**2, 6.62607e-27


def compute_zero_point(filter_path):
    wavelengths, throughput = read_filter(filter_path)
    electron_rate = HST_AREA_CM2 / PLANCK_ERG_S * np.trapezoid(throughput, np.log(wavelengths))
    return 2.5 * np.log10(electron_rate) - 48.6


def resample_ages(band, table):
    return interp1d(band.log_ages, table, axis=0)(LOG_AGES)


def main(directory):
    with create_hdf5(BAND_TABLE_PATH, TABLE_KIND, {"credit": CREDIT}, overwrite=True) as file:
        for name, camera in CURVES.items():
            filter_path = directory / f"hst_{camera}_{name.lower()}.csv"
            bands = [compute_band_from_grid(name, directory / "bc03_r200_grid.hdf5", filter_path, z) for z in REDSHIFTS]
            log_luminosities = np.log10([resample_ages(band, band.luminosity) for band in bands]).astype(np.float32)
            dataset = file.create_dataset(
                f"bands/{name}", data=log_luminosities, scaleoffset=3, chunks=log_luminosities.shape
            )
            dataset.attrs.update(pivot=bands[0].pivot_wavelength, zero_point=compute_zero_point(filter_path))
            print(f"{name}: pivot {bands[0].pivot_wavelength:.0f} Å, zero point {compute_zero_point(filter_path):.3f}")
        file["redshifts"], file["log_ages"] = REDSHIFTS, LOG_AGES
        file["log_metallicities"] = bands[0].log_metallicities
        file["living"] = resample_ages(bands[0], bands[0].surviving_mass_fraction)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
