import hashlib
import tarfile
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from halfmode import InputError
from halfmode.lensing import Simulator, fetch
from halfmode.lensing.simulation.config import Galaxies
from halfmode.lensing.simulation.sources.catalogues import read_catalogue


def write_cosmos(directory, row_count, stamp_count=4, order=slice(None)):
    """Write a catalogue in GalSim's layout, whose `row_count` rows share `stamp_count` stamps."""
    directory.mkdir()
    pixels = [np.full((70, 80), index + 1, np.float32) for index in range(stamp_count)]
    fits.HDUList([fits.PrimaryHDU(pixels[0]), *map(fits.ImageHDU, pixels[1:])]).writeto(directory / "images.fits")
    indices = np.arange(row_count)[order]
    catalogue_table = {
        "IDENT": 1000 + indices,
        "GAL_FILENAME": ["images.fits"] * len(indices),
        "GAL_HDU": indices % stamp_count,
    }
    Table(catalogue_table | {"PIXEL_SCALE": np.full(len(indices), 0.03)}).write(
        directory / "real_galaxy_catalog_23.5.fits"
    )
    fit_table = {
        "mag_auto": np.where(indices % 2, 21, 19.0),
        "flux_radius": 0 * indices + 15.0,
        "zphot": 0 * indices + 0.3,
    }
    Table(fit_table).write(directory / "real_galaxy_catalog_23.5_fits.fits")
    return directory


def test_default_cuts_select_twelve_galsim_examples(real_data):
    directory = real_data / "sources" / "cosmos_galsim_example"
    records = read_catalogue(directory, Galaxies())
    catalogue_table = fits.getdata(directory / "real_galaxy_catalog_23.5_example.fits")
    assert len(records) == 12
    for record in records:
        (hdu,) = catalogue_table["GAL_HDU"][catalogue_table["IDENT"] == record.key]
        np.testing.assert_array_equal(
            record.load().pixels, fits.getdata(directory / "real_galaxy_images.fits", int(hdu))
        )


def test_reader_accepts_full_sample_file_names_and_exclusion_list(real_data):
    selection = Galaxies(faintest=30, min_radius=0, min_side=0, max_redshift=5)
    selection_with_exclusions = selection.model_copy(
        update={"leave_out": real_data / "sources" / "cosmos_rejected_rows.csv"}
    )
    assert len(read_catalogue(real_data / "sources" / "cosmos_paltas_excerpt", selection_with_exclusions)) == 10


def test_declared_splits_are_preserved_and_validation_is_drawn_from_train(real_data):
    path = real_data / "sources" / "hst_stamps.fits.gz"
    assert Counter(record.split for record in read_catalogue(path, Galaxies())) == {
        "train": 62,
        "validation": 24,
        "test": 29,
    }
    assert [record.split for record in read_catalogue(path, Galaxies(where={"papercut": True}))] == ["test"] * 14


def test_full_size_catalogue_is_split_by_key_and_loaded_lazily(tmp_path):
    records = read_catalogue(write_cosmos(tmp_path / "full", 56_062), Galaxies())
    split_counts = Counter(record.split for record in records)
    assert len(records) == 28_031
    np.testing.assert_allclose(
        [split_counts[name] / 28_031 for name in ("train", "validation", "test")], [0.8, 0.1, 0.1], atol=0.01
    )
    reordered = read_catalogue(write_cosmos(tmp_path / "subset", 500, order=slice(None, None, -1)), Galaxies())
    assert {(record.key, record.split) for record in reordered} <= {(record.key, record.split) for record in records}
    (tmp_path / "full" / "images.fits").unlink()
    with pytest.raises(InputError, match=r"images\.fits"):
        records[0].load()


def test_leave_out_excludes_listed_rows(tmp_path):
    (tmp_path / "rows.csv").write_text("\ufeff0\r\n\r\n4\r\n", encoding="utf-8")
    records = read_catalogue(write_cosmos(tmp_path / "c", 8), Galaxies(leave_out=tmp_path / "rows.csv"))
    assert [record.key for record in records] == [1002, 1006]


def test_stamp_directory_and_multi_extension_file_give_identical_images(tmp_path):
    (tmp_path / "stamps").mkdir()
    rng, hdus = np.random.default_rng(0), [fits.PrimaryHDU()]
    for index, split in enumerate(["TEST", "val", "Train"]):
        pixels, header = rng.random((20, 30), np.float32), fits.Header({"PIXSCALE": 0.03, "SPLIT": split})
        fits.writeto(tmp_path / "stamps" / f"{index}.FITS", pixels, header)
        hdus.append(fits.ImageHDU(pixels, header))
    fits.HDUList(hdus).writeto(tmp_path / "all.fits.gz")
    from_directory, from_file = (Simulator("zhang2022", sources=tmp_path / name) for name in ("stamps", "all.fits.gz"))
    assert [record.split for record in from_directory.catalogue] == ["test", "validation", "train"]
    np.testing.assert_array_equal(from_directory.run(range(6)).images, from_file.run(range(6)).images)


def test_procedural_source_fraction_matches_config(tmp_path):
    overrides = {"galaxies.procedural_share": 0.3, "subhalos.count": 0}
    galaxies = (
        Simulator("zhang2022", sources=write_cosmos(tmp_path / "c", 8), overrides=overrides).run(range(400)).galaxies
    )
    assert set(galaxies) == {-1, 1000, 1002, 1004, 1006}
    assert np.mean(galaxies == -1) == pytest.approx(0.3, abs=0.07)


@pytest.fixture
def mirror_url(tmp_path):
    served_directory = tmp_path / "served"
    served_directory.mkdir()
    with tarfile.open(served_directory / "cosmos.tar.gz", "w:gz") as archive:
        archive.add(write_cosmos(tmp_path / "sample", 8), "COSMOS_23.5_training_sample")
    (served_directory / "page.tar.gz").write_text("<html>Not found</html>")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetched_catalogue_is_readable_and_not_downloaded_again(mirror_url, tmp_path, cli):
    checksum = "md5:" + hashlib.md5((tmp_path / "served" / "cosmos.tar.gz").read_bytes()).hexdigest()
    result = cli(
        "data",
        "fetch",
        "cosmos",
        "-o",
        tmp_path / "download",
        "--url",
        f"{mirror_url}/cosmos.tar.gz",
        "--checksum",
        checksum,
    )
    assert len(read_catalogue(result.stdout.strip(), Galaxies())) == 4
    assert fetch("cosmos", tmp_path / "download", url=f"{mirror_url}/absent") == tmp_path / "download"


@pytest.mark.parametrize(
    ("name", "checksum", "message"),
    [
        ("absent", None, "404"),
        ("page.tar.gz", None, "not a valid tar"),
        ("cosmos.tar.gz", "md5:00", "does not match"),
    ],
)
def test_failed_download_leaves_no_directory(mirror_url, tmp_path, name, checksum, message):
    with pytest.raises(InputError, match=message):
        fetch("cosmos", tmp_path / "download", url=f"{mirror_url}/{name}", checksum=checksum)
    assert not (tmp_path / "download").exists()


def test_invalid_cosmos_stamp_is_skipped_with_warning_at_read_time(tmp_path, caplog):
    directory = write_cosmos(tmp_path / "c", 4)
    with fits.open(directory / "images.fits", "update") as hdus:
        hdus[2].data *= -1
    assert [record.key for record in read_catalogue(directory, Galaxies())] == [1000]
    assert "skipping row 2," in caplog.text


def test_reader_skips_auxiliary_maps_and_converts_flux_units(tmp_path):
    galaxy, uniform_map, header = np.outer(*[np.hanning(31)] * 2), np.ones((31, 31)), fits.Header({"PIXSCALE": 0.03})
    extensions = [
        fits.ImageHDU(pixels, name=name)
        for name, pixels in (("SCI", galaxy), ("WHT", uniform_map), ("PSF", uniform_map))
    ]
    fits.HDUList([fits.PrimaryHDU(header=header), *extensions]).writeto(tmp_path / "a.fits")
    fits.writeto(tmp_path / "b_rms.fits", uniform_map, header)
    header["BUNIT"] = "nJy"
    fits.writeto(tmp_path / "b.fits", 2 * galaxy, header)
    stamps = [record.load() for record in read_catalogue(tmp_path, Galaxies())]
    assert [(stamp.pixels.max(), stamp.zero_point) for stamp in stamps] == [(1, None), (2, pytest.approx(31.4))]
