"""Inference with the shipped zhang2022 model, on simulations and on invalid inputs."""

import json

import h5py
import numpy as np
import oracle
import pytest
from astropy.io import fits
from safetensors.torch import load_file

from halfmode import InputError, lensing, write_report
from halfmode.lensing.ratio_estimation.model import SHIPPED_MODELS_DIRECTORY
from halfmode.lensing.simulation.config import Galaxies
from halfmode.lensing.simulation.sources.catalogues import read_catalogue
from halfmode.lensing.simulation.sources.procedural import generate_galaxy

PIXEL_SCALE_HEADER = fits.Header({"PIXSCALE": 0.08})


@pytest.fixture(scope="module")
def model():
    return lensing.load_model("zhang2022")


@pytest.fixture(scope="module")
def images():
    return lensing.Simulator("zhang2022", seed=7).run(range(40), {"gamma": 2.2}).images


@pytest.mark.parametrize("directory", sorted(SHIPPED_MODELS_DIRECTORY.iterdir()), ids=lambda directory: directory.name)
def test_shipped_model_is_small_and_matches_its_preset(directory):
    assert sum(path.stat().st_size for path in directory.iterdir()) < 6e6
    assert lensing.load_model(directory.name).config.scalars() == lensing.load_config(directory.name).scalars()


@pytest.mark.parametrize("directory", sorted(SHIPPED_MODELS_DIRECTORY.iterdir()), ids=lambda directory: directory.name)
def test_shipped_model_needs_no_migration(directory):
    shipped = lensing.load_model(directory.name)
    untrained = lensing.LensModel(shipped.config, shipped.card, shipped.name)
    assert load_file(directory / "weights.safetensors").keys() == untrained.state_dict().keys()


def test_slope_is_recovered_with_real_hst_sources(real_data, tmp_path, cli):
    sources = real_data / "sources" / "cosmos_galsim_example"
    cli(
        "lens",
        "simulate",
        "zhang2022",
        "--sources",
        sources,
        "--fix",
        "gamma=2.2",
        "-n",
        50,
        "-o",
        tmp_path / "x.h5",
    )
    output = json.loads(cli("lens", "infer", "zhang2022", tmp_path / "x.h5", "-o", tmp_path / "r.h5", "--json").stdout)
    gamma = output["combined"]["gamma"]
    assert abs(gamma["mean"] - 2.2) < 3 * gamma["std"] < 0.15
    assert output["sample_p_value"] > 0.01
    assert gamma["interval95"][0] < gamma["interval68"][0] < gamma["median"] < gamma["interval68"][1]
    with h5py.File(tmp_path / "r.h5") as file:
        assert file["log_ratio"].shape == (50, len(file["grid/gamma"]))
        assert len(file["names"]) == len(file["flagged"]) == len(output["lenses"])
    assert json.loads(json.dumps(lensing.load_result(tmp_path / "r.h5").to_dict())) == output


@pytest.mark.parametrize("sources", ["synthetic", "real"])
def test_slope_is_recovered_from_lenstronomy_images(request, sources, model, tmp_path):
    rng = np.random.default_rng(0)
    if sources == "real":
        directory = request.getfixturevalue("real_data") / "sources" / "cosmos_galsim_example"
        stamps = [record.load() for record in read_catalogue(directory, Galaxies())]
    else:
        galaxies = [generate_galaxy(rng).pixels for _ in range(8)]
        stamps = [lensing.Stamp(300 * pixels / pixels.sum(), 0.03, 0.3, 25.94) for pixels in galaxies]
    for index, stamp in enumerate(stamps):
        fits.writeto(tmp_path / f"{index}.fits", oracle.draw_image(rng, 2.4, stamp), PIXEL_SCALE_HEADER)
    gamma = lensing.infer(model, sorted(tmp_path.iterdir())).combined["gamma"]
    assert abs(gamma.mean - 2.4) < 3 * gamma.std < 0.35


def test_log_ratio_is_invariant_to_byte_order_dtype_and_parity(model, images, tmp_path):
    image, expected = images[0], lensing.infer(model, images[0]).log_ratio
    np.save(tmp_path / "big.npy", image.astype(">f4"))
    np.save(tmp_path / "flipped.npy", image[::-1])
    fits.writeto(tmp_path / "double.fits", image.astype(">f8"), PIXEL_SCALE_HEADER)
    for sign in (1, -1):
        wcs = fits.Header({"CD1_1": sign * 0.08 / 3600, "CD2_2": 0.08 / 3600})
        fits.writeto(tmp_path / f"{sign}.fits", image[:, ::sign], wcs)
    fits.writeto(
        tmp_path / "electrons.fits",
        image * 100,
        PIXEL_SCALE_HEADER + fits.Header({"BUNIT": "ELECTRONS", "EXPTIME": 100}),
    )
    log_ratio = lensing.infer(model, [*sorted(tmp_path.iterdir()), image[:, ::-1]]).log_ratio
    np.testing.assert_allclose(log_ratio, np.repeat(expected, 7, 0), atol=1e-3)
    scaled = fits.PrimaryHDU(image.copy(), PIXEL_SCALE_HEADER)
    scaled.scale("int16", "minmax")
    scaled.writeto(tmp_path / "scaled.fits")
    np.testing.assert_allclose(lensing.infer(model, tmp_path / "scaled.fits").log_ratio, expected, atol=0.2)


def test_invalid_images_are_reported_and_excluded(model, images, tmp_path, cli):
    corrupted = images[:20].copy()
    corrupted[3, 50, 50], corrupted[8], corrupted[12] = np.nan, corrupted[8] * 1000, 0
    for index, image in enumerate(corrupted):
        fits.writeto(tmp_path / f"{index:02}.fits", image, PIXEL_SCALE_HEADER)
    output = cli("lens", "infer", "zhang2022", *sorted(tmp_path.iterdir())).stdout
    for line in ("03.fits: 1 of its pixels", "08.fits: noise is", "12.fits: it has no finite signal"):
        assert line in output
    assert str(lensing.infer(model, np.delete(corrupted, [3, 8, 12], 0)).combined["gamma"]) in output


@pytest.mark.parametrize(
    ("pixels", "header_cards", "message"),
    [
        (np.ones((64, 64)), {"PIXSCALE": 0.08}, r"bad\.fits is 64×64 pixels, and the model takes 100×100"),
        (np.ones((100, 100)), {"PIXSCALE": 0.05}, r"bad\.fits has pixels of 0\.05″"),
        (np.ones((100, 100)), {}, r"bad\.fits does not give pixel_scale"),
        (np.full((100, 100), np.nan), {"PIXSCALE": 0.08}, r"bad\.fits: it has no finite signal"),
    ],
)
def test_unusable_image_error_names_file(model, tmp_path, pixels, header_cards, message):
    fits.writeto(tmp_path / "bad.fits", pixels, fits.Header(header_cards))
    with pytest.raises(InputError, match=message):
        lensing.infer(model, tmp_path / "bad.fits")


def test_slope_at_prior_edge_is_reported_as_limit(model):
    result = lensing.infer(model, lensing.Simulator("zhang2022").run(range(30), {"gamma": 2.99}))
    assert result.combined["gamma"].status == "lower limit"
    assert str(result).startswith("gamma > 2.")


@pytest.mark.parametrize("corruption", ["flux", "noise", "blank", "unlensed"])
def test_outlier_detector_flags_corrupted_images(model, images, corruption):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(images.shape) * oracle.BACKGROUND
    unlensed = lensing.Simulator("zhang2022", overrides={"lens.theta_E": 1e-3, "subhalos.count": 0})
    outliers = {
        "flux": lambda: images * 1000,
        "noise": lambda: images + np.sqrt(8) * noise,
        "blank": lambda: noise,
        "unlensed": lambda: unlensed.run(range(40)).images,
    }[corruption]()
    flagged = lensing.infer(model, np.concatenate([outliers, images])).flagged
    assert flagged[:40].mean() >= 0.95
    assert flagged[40:].mean() <= 0.05


def test_sample_with_large_feature_distances_triggers_caution(model):
    sample = lensing.Simulator("zhang2022", seed=7).run(range(200), {"gamma": 2.2}).images
    outlier_rows = np.argsort(model.evaluate(sample, {}).statistics[:, -1])[-25:]
    assert "Caution" in str(lensing.infer(model, sample[outlier_rows]))
    assert "Caution" not in str(lensing.infer(model, sample))


def test_idealised_model_rejects_real_lenses(model, real_data):
    with pytest.raises(InputError, match="every lens is flagged"):
        lensing.infer(model, sorted((real_data / "lenses" / "slacs13").glob("*.npy")))


def test_lens_shift_equals_leave_one_out_difference(model, images):
    result, leave_one_out = lensing.infer(model, images[:8]), lensing.infer(model, images[1:8])
    assert result.shifts["gamma"][0] == pytest.approx(
        result.combined["gamma"].mean - leave_one_out.combined["gamma"].mean, abs=1e-3
    )
    assert result.to_table()["gamma_shift"][0] == result.shifts["gamma"][0]


def test_names_are_escaped_and_duplicate_paths_rejected(images, tmp_path, cli):
    for index in range(2):
        np.save(tmp_path / f"{index}.npy", images[index])
    (tmp_path / "t.csv").write_text("name,image\n<script>alert(1)</script>,0.npy\n=1+1 $\\x$,1.npy\n")
    cli(
        "lens",
        "infer",
        "zhang2022",
        tmp_path / "t.csv",
        "--report",
        tmp_path / "p.html",
        "-o",
        tmp_path / "r.h5",
    )
    page = (tmp_path / "p.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert list(lensing.load_result(tmp_path / "r.h5").to_table()["name"]) == [
        "<script>alert(1)</script>",
        "=1+1 $\\x$",
    ]
    assert "count twice" in cli("lens", "infer", "zhang2022", tmp_path / "0.npy", tmp_path / "0.npy", status=2).stderr
    assert (
        "exists"
        in cli("lens", "infer", "zhang2022", tmp_path / "t.csv", "--report", tmp_path / "p.html", status=2).stderr
    )


def test_check_scores_model_and_detects_misspecification(tmp_path, cli):
    output = cli("lens", "check", "zhang2022", "-n", 100, "--json", "--report", tmp_path / "p.html").stdout
    result = json.loads(output)
    overall = {row["lenses"]: row["scores"] for row in result["rows"] if row["truth"] is None}
    assert result["information"]["value"] > 0.6
    assert overall[1]["rmse"]["value"] > overall[10]["rmse"]["value"] > overall[50]["rmse"]["value"]
    assert [row["truth"]["gamma"] for row in result["rows"][1:7]] == pytest.approx([1.3, 1.6, 1.9, 2.2, 2.5, 2.7])
    shifts = {test["change"]: test["shifts"]["gamma"]["value"] for test in result["wrong_assumptions"]}
    assert shifts["PSF 30% wider"] < -0.01
    assert result["wrong_assumptions"][2]["flagged"] > result["flagged"]["overall"]


def test_duplicates_are_detected_under_any_name_unit_or_rotation(model, tmp_path):
    subset, superset = (lensing.simulate("zhang2022", n, tmp_path / f"{n}.h5", seed=7) for n in (4, 8))
    rotated = np.rot90(superset.read().images[6]) * 100
    fits.writeto(
        tmp_path / "rotated.fits", rotated, PIXEL_SCALE_HEADER + fits.Header({"BUNIT": "ELECTRONS", "EXPTIME": 100})
    )
    deduplicated, result = (
        lensing.infer(model, superset),
        lensing.infer(model, [subset, superset, tmp_path / "rotated.fits"]),
    )
    assert result.reasons[4] == "it duplicates the pixels of '4.h5[0]', and would count twice"
    assert "'8.h5[6]'" in result.reasons[-1]
    assert (~result.flagged).sum() == (~deduplicated.flagged).sum()
    assert result.combined["gamma"].std == pytest.approx(deduplicated.combined["gamma"].std, abs=1e-3)


def test_infer_and_check_reject_inapplicable_overrides(model, images, tmp_path):
    np.save(tmp_path / "0.npy", images[0])
    for inputs, overrides, message in [
        (tmp_path / "0.npy", {"nonsense": 3}, "unknown key"),
        (images, {"nonsense": 3}, "no input is one"),
        (images, {"z_lens": 0.5}, "no input is one"),
        (tmp_path / "0.npy", {"center_x": 40, "center_y": 40}, "takes uncropped images"),
    ]:
        with pytest.raises(InputError, match=message):
            lensing.infer(model, inputs, overrides=overrides)
    for key in ("gamma", "training.degree"):
        with pytest.raises(InputError, match=f"{key} cannot apply"):
            lensing.check(model, overrides={key: 2})


def test_check_rejects_negative_seed(model):
    with pytest.raises(InputError, match="seed is -1"):
        lensing.check(model, seed=-1)


def test_report_shows_simulations_only_with_compare(tmp_path):
    simulation = lensing.Simulator("slacs", seed=1).run(range(2))
    for compare in (False, True):
        write_report(lensing.infer("slacs", simulation, compare=compare), tmp_path / "p.html", overwrite=True)
        assert ("Simulations, to compare" in (tmp_path / "p.html").read_text()) == compare
