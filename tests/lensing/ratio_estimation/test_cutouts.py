"""Reading and preprocessing telescope images for the shipped slacs model."""

import csv

import numpy as np
import pytest
from astropy.io import fits
from scipy import ndimage

from halfmode import InputError, lensing
from halfmode.lensing.data.tables import LensTableRow, read_lens_table
from halfmode.lensing.ratio_estimation.cutouts import read_observed_cutouts
from halfmode.lensing.ratio_estimation.preprocessing import preprocess_image_array

REDSHIFTS = {"z_lens": 0.2, "z_source": 0.6}
HEADER_CARDS = {"PIXSCALE": 0.04, "BUNIT": "ELECTRONS/S", "EXPTIME": 2200, "FILTER1": "CLEAR1L", "FILTER2": "F814W"}
ARTEFACT_FREE = {"instrument.cosmic_rays": 0, "instrument.masked_share": 0, "source.magnitude": 22.5, "gamma": 1.8}
SLACS = lensing.load_config("slacs")


@pytest.fixture(scope="module")
def simulation():
    return lensing.Simulator("slacs", overrides=REDSHIFTS | ARTEFACT_FREE).run(range(8))


def read_cutouts(path, **metadata):
    return read_observed_cutouts(SLACS, read_lens_table(path, REDSHIFTS | metadata))


def test_archive_file_raw_array_and_other_units_give_identical_cutouts(simulation, tmp_path):
    image, mosaic = simulation.images[0], np.pad(simulation.images[0], ((30, 70), (200, 11)), constant_values=0.05)
    primary = fits.PrimaryHDU(header=fits.Header(HEADER_CARDS))
    weights = np.ones_like(mosaic)
    weights[35, 207] = 0
    fits.HDUList([primary, fits.ImageHDU(mosaic, name="SCI"), fits.ImageHDU(weights, name="WHT")]).writeto(
        tmp_path / "drz.fits"
    )
    expected = image.copy()
    expected[5, 7] = np.nan
    np.testing.assert_array_equal(
        read_cutouts(tmp_path / "drz.fits", center_x=249.5, center_y=79.5).images[0], expected
    )
    jansky = 10 ** (-0.4 * (25.94 - 8.9))
    per_steradian = jansky / 1e6 / (0.04 * np.pi / 648_000) ** 2
    for index, (unit, factor) in enumerate({"electron": 2200, "uJy": jansky * 1e6, "MJy/sr": per_steradian}.items()):
        fits.writeto(tmp_path / f"{index}.fits", image * factor, fits.Header(HEADER_CARDS | {"BUNIT": unit}))
        np.testing.assert_allclose(read_cutouts(tmp_path / f"{index}.fits").images[0], image, rtol=1e-5)
    np.save(tmp_path / "bare.npy", image.astype(">f8"))
    metadata = {"pixel_scale": 0.04, "unit": "e-/s", "exposure": 2200, "filter": "f814w"}
    np.testing.assert_array_equal(read_cutouts(tmp_path / "bare.npy", **metadata).images[0], image)


def test_finer_pixels_are_summed_onto_model_grid(simulation, tmp_path):
    fits.writeto(
        tmp_path / "fine.fits",
        np.kron(simulation.images[0], np.ones((2, 2))) / 4,
        fits.Header(HEADER_CARDS | {"PIXSCALE": 0.02}),
    )
    np.testing.assert_allclose(read_cutouts(tmp_path / "fine.fits").images[0], simulation.images[0], atol=1e-6)


@pytest.mark.parametrize("mask_use", [0, 1])
def test_mask_use_is_applied_and_required(simulation, tmp_path, mask_use):
    mask = np.full((100, 100), mask_use)
    mask[10:14, 20:25] = 1 - mask_use
    fits.writeto(tmp_path / "i.fits", simulation.images[0], fits.Header(HEADER_CARDS))
    np.save(tmp_path / "mask.npy", mask)
    np.testing.assert_array_equal(
        np.isnan(read_cutouts(tmp_path / "i.fits", mask=tmp_path / "mask.npy", mask_use=mask_use).images[0]),
        mask != mask_use,
    )
    with pytest.raises(InputError, match="needs mask_use"):
        read_cutouts(tmp_path / "i.fits", mask=tmp_path / "mask.npy")


def test_errors_name_missing_metadata(simulation, tmp_path, cli):
    np.save(tmp_path / "bare.npy", simulation.images[0])
    message = cli("lens", "infer", "slacs", tmp_path / "bare.npy", status=2).stderr
    assert "does not give pixel_scale, unit, exposure, filter, z_lens, z_source" in message
    fits.writeto(tmp_path / "counts.fits", simulation.images[0], fits.Header(HEADER_CARDS | {"BUNIT": "COUNTS"}))
    with pytest.raises(InputError, match="give zero_point"):
        read_cutouts(tmp_path / "counts.fits")
    assert (
        "z_lens is 0.4, and the model's prior is 0.13 to 0.26"
        in read_cutouts(tmp_path / "counts.fits", unit="e/s", z_lens=0.4).failure_reasons[0]
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("name,image,z_lense\na,a.npy,0.2", "did you mean 'z_lens'"),
        ("name,image\na,a.npy\na,b.npy", "line 3: the lens 'a' is listed twice"),
        ("name,image,z_lens,z_source\na,a.npy,0.7,0.6", "line 2: z_lens is 0.7 and z_source is 0.6"),
        ("name,image,z_lens,z_source\na,a.npy,0,", "line 2: z_lens is 0.0; give one above 0"),
        ("name,image\na,", "line 2: the image is missing"),
    ],
)
def test_invalid_table_error_names_line(tmp_path, table, message):
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        read_lens_table(tmp_path / "t.csv", {})


def test_preprocessing_removes_sky_lens_light_and_cosmic_rays(simulation):
    preprocessed = preprocess_image_array(SLACS, simulation.images, simulation.parameters)
    noise = simulation.parameters["instrument.background_rms"][:, None, None]
    contaminated = simulation.images + 0.3
    contaminated[:, 20, 30] += 5
    change = abs(preprocess_image_array(SLACS, contaminated, simulation.parameters) - preprocessed)
    assert np.median(np.quantile(change / noise, 0.99, (1, 2))) < 0.5
    assert change.max() < 0.2
    sourceless = lensing.Simulator("slacs", overrides=REDSHIFTS | ARTEFACT_FREE | {"source.magnitude": 40}).run(
        range(8)
    )
    residual = ndimage.uniform_filter(
        preprocess_image_array(SLACS, sourceless.images, sourceless.parameters), (1, 5, 5)
    )
    assert np.median(residual.std((1, 2)) / noise.ravel()) < 1.5


def test_files_and_simulation_give_equal_log_ratios(simulation, tmp_path):
    for index, image in enumerate(simulation.images):
        header_cards = HEADER_CARDS | {"EXPTIME": simulation.parameters["instrument.exposure"][index]}
        fits.writeto(tmp_path / f"{index}.fits", image, fits.Header(header_cards))
    from_files = lensing.infer("slacs", sorted(tmp_path.iterdir()), overrides=REDSHIFTS)
    np.testing.assert_allclose(from_files.log_ratio, lensing.infer("slacs", simulation).log_ratio, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"source.magnitude": 40}, "significance of the arcs"), ({"lens_light.e1": 0.5}, "axis ratio of the lens galaxy")],
    ids=["no arcs", "an edge-on disc"],
)
def test_out_of_distribution_galaxy_is_flagged(simulation, change, reason):
    outliers = lensing.Simulator("slacs", overrides=REDSHIFTS | ARTEFACT_FREE | change).run(range(20))
    assert (
        np.mean([reason in description for description in lensing.infer("slacs", [outliers, simulation]).reasons[:20]])
        >= 0.9
    )


def test_masked_galaxy_core_is_used_for_light_fit(simulation, tmp_path):
    core_mask = np.hypot(*np.mgrid[-49.5:50, -49.5:50]) < 8
    fits.writeto(tmp_path / "whole.fits", simulation.images[0], fits.Header(HEADER_CARDS))
    fits.writeto(tmp_path / "holed.fits", np.where(core_mask, np.nan, simulation.images[0]), fits.Header(HEADER_CARDS))
    np.save(tmp_path / "mask.npy", core_mask)
    cutouts = read_cutouts(tmp_path / "whole.fits", mask=tmp_path / "mask.npy", mask_use=False)
    np.testing.assert_allclose(cutouts.images[0], simulation.images[0], rtol=1e-6)
    assert "centre has no data" in read_cutouts(tmp_path / "holed.fits").failure_reasons[0]
    assert read_cutouts(tmp_path / "holed.fits", lens_light_subtracted=True).failure_reasons == [""]


def test_simulated_masks_exclude_galaxy_core():
    masked = lensing.Simulator("slacs", overrides={"instrument.masked_share": 0.2, "subhalos.count": 0}).run(range(30))
    assert np.isnan(masked.images).mean() > 0.1
    assert not np.isnan(masked.images[:, 47:53, 47:53]).any()


def test_slacs_sample_produces_report(real_data, tmp_path, cli):
    process = cli(
        "lens",
        "infer",
        "slacs",
        real_data / "lenses" / "slacs13" / "lenses.csv",
        "--report",
        tmp_path / "p.html",
    )
    assert "of 13 lenses" in process.stdout
    assert "Simulations, to compare" in (tmp_path / "p.html").read_text()


def write_dinos_table(real_data, path, band):
    directory = real_data / "lenses" / "dinos"
    with (directory / "index.csv").open() as index_file, path.open("w") as table:
        table.write("name,image,psf,mask,mask_use,z_lens,z_source,theta_E,pixel_scale,unit,exposure,filter\n")
        for row in csv.DictReader(index_file):
            file = directory / f"{row['name']}_{row['band']}.npz"
            metadata_values = [row[key] for key in ("z_lens", "z_source", "theta_E", "pixel_scale")]
            cells = [
                row["name"],
                f"{file}[image]",
                f"{file}[psf]",
                f"{file}[mask]",
                "1",
                *metadata_values,
                "e-/s",
                row["median_exposure"],
                band,
            ]
            table.write((",".join(cells) + "\n") * (row["band"] == band))
    return path


@pytest.mark.parametrize(("band", "count"), [("F555W", 6), ("F814W", 8)])
def test_derived_config_covers_its_sample(real_data, tmp_path, cli, band, count):
    table = write_dinos_table(real_data, tmp_path / "t.csv", band)
    cli("lens", "tailor", table, "-o", tmp_path / "mine.toml")
    config = lensing.load_config(tmp_path / "mine.toml")
    cutouts = read_observed_cutouts(config, read_lens_table(table, {}))
    assert (config.instrument.filter, config.instrument.pixel_scale) == (band, 0.05)
    assert cutouts.failure_reasons == [""] * count
    simulated = lensing.Simulator(config).run(range(60))
    peaks, observed_peaks = (
        ndimage.uniform_filter(preprocess_image_array(config, *lenses), (1, 3, 3)).max((1, 2))
        for lenses in ((simulated.images, simulated.parameters), (cutouts.images, cutouts.lens_metadata))
    )
    assert peaks.min() < np.median(observed_peaks) < peaks.max()
    assert lensing.tailor(table, measure="mass-function").config.infer == lensing.load_config("mass-function").infer


def test_other_real_lenses_are_preprocessed_or_flagged_with_reason(real_data):
    directory = real_data / "lenses"
    shared_metadata = {
        "pixel_scale": 0.05,
        "unit": "e-/s",
        "exposure": 2200,
        "filter": "F814W",
        "z_lens": 0.222,
        "z_source": 0.609,
    }
    j0946, j2303 = directory / "slacs0946+1006", directory / "slacs2303+1422"
    table_rows = [
        LensTableRow(
            name="0946",
            image=j0946 / "data.fits",
            noise=j0946 / "noise_map.fits",
            psf=j0946 / "psf.fits",
            mask=j0946 / "mask_extra_galaxies.fits",
            mask_use=False,
            theta_E=1.38,
            **shared_metadata,
        ),
        LensTableRow(
            name="2303",
            image=j2303 / "image.fits",
            noise=j2303 / "noise_map.fits",
            psf=j2303 / "psf.fits",
            lens_light_subtracted=True,
            theta_E=1.62,
            **shared_metadata,
        ),
    ]
    cutouts = read_observed_cutouts(SLACS, table_rows)
    assert cutouts.failure_reasons == ["", "lens.theta_E is 1.62, and the model's prior is 0.9 to 1.5"]
    assert np.isfinite(preprocess_image_array(SLACS, cutouts.images, cutouts.lens_metadata)).all()
    metadata = {"z_lens": 0.881, "z_source": 2.059, "center_x": 251, "center_y": 190}
    (failure_reason,) = read_cutouts(directory / "b1938_nicmos_f160w_drz.fits.gz", **metadata).failure_reasons
    assert "was taken in F160W, and the model is for F814W" in failure_reason
    nicmos = SLACS.replace({"instrument.filter": "F160W", "instrument.pixel_scale": 0.025, "instrument.pixels": 64})
    (image,) = read_observed_cutouts(
        nicmos, read_lens_table(directory / "b1938_nicmos_f160w_drz.fits.gz", metadata)
    ).images
    assert np.hypot(*(np.array(np.unravel_index(np.nanargmax(image), image.shape)) - 31.5)) < 4
