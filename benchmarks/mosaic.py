"""Time and memory of reading many lenses from one synthetic mosaic of 100 million pixels, with its weight map.

python benchmarks/mosaic.py [gz] [rows]

`gz` compresses the mosaic first. `rows` adds `lens tailor` on a table of 10,000 rows.
"""

import gzip
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from timing import run_cli, start_table

from halfmode import lensing
from halfmode.lensing.data.inputs import read_lens
from halfmode.lensing.data.tables import read_lens_table

SIDE_LENGTH, LENS_COUNT, SPACING = 10_000, 200, 600
CARDS = {"BUNIT": "ELECTRONS/S", "EXPTIME": 2200, "FILTER": "F814W", "CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN"}
CARDS |= {"CRVAL1": 150.0, "CRVAL2": 2.0, "CD1_1": -0.04 / 3600, "CD2_2": 0.04 / 3600}


def write_mosaic(path):
    """Write the mosaic, and return the (ra, dec) of each lens in degrees."""
    simulation = lensing.Simulator("slacs", overrides={"z_lens": 0.2, "z_source": 0.6}).run(range(LENS_COUNT))
    mosaic, header = np.full((SIDE_LENGTH, SIDE_LENGTH), 0.01, ">f4"), fits.Header(CARDS)
    origins = SPACING * (1 + np.array([divmod(index, 15) for index in range(LENS_COUNT)]))
    for (row, column), image in zip(origins, simulation.images, strict=True):
        mosaic[row : row + 100, column : column + 100] = image
    hdus = [fits.ImageHDU(mosaic, header, "SCI"), fits.ImageHDU(np.ones_like(mosaic), name="WHT")]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)
    return WCS(header).all_pix2world(origins[:, ::-1] + 49.5, 0)


def write_table(path, mosaic_path, sky_positions):
    rows = [f"lens {index},{mosaic_path.name},{ra},{dec},0.2,0.6,1.4" for index, (ra, dec) in enumerate(sky_positions)]
    path.write_text("\n".join(["name,image,ra,dec,z_lens,z_source,theta_E", *rows]))
    return path


with tempfile.TemporaryDirectory() as temporary_directory:
    directory, print_row = Path(temporary_directory), start_table("Command", "Lenses", "Seconds", "Peak MB")
    mosaic_path = directory / "mosaic.fits"
    sky_positions = write_mosaic(mosaic_path)
    if "gz" in sys.argv:
        with (
            mosaic_path.open("rb") as uncompressed,
            gzip.open(mosaic_path := directory / "mosaic.fits.gz", "wb", 1) as compressed,
        ):
            shutil.copyfileobj(uncompressed, compressed)
    table_path = write_table(directory / "lenses.csv", mosaic_path, sky_positions)
    start = time.perf_counter()
    for table_row in read_lens_table(table_path, {}):
        read_lens(table_row, 4)
    print_row("Reading alone", LENS_COUNT, f"{time.perf_counter() - start:.1f}", "")
    runs = [
        ("infer", LENS_COUNT, ["slacs", table_path, "--threads", 1]),
        ("tailor", LENS_COUNT, [table_path, "-o", directory / "a.toml"]),
    ]
    if "rows" in sys.argv:
        large_table_path = write_table(directory / "many.csv", mosaic_path, np.tile(sky_positions, (50, 1)))
        runs.append(("tailor", 50 * LENS_COUNT, [large_table_path, "-o", directory / "b.toml"]))
    for command, lens_count, arguments in runs:
        seconds, megabytes = run_cli("lens", command, *arguments)
        print_row(f"`lens {command}`", lens_count, f"{seconds:.1f}", f"{megabytes:.0f}")
