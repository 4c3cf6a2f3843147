"""The shipped model tng100 on the light of lens fits. The lens fits here are synthetic."""

import json
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits

from halfmode import InputError, galaxies
from halfmode.galaxies.images.lens_light import compute_population_luminosity, estimate_sky_level
from halfmode.wdm.abundance_budget import ABUNDANCE_BUDGET
from halfmode.wdm.hosts import Hosts, build_image_priors
from halfmode.wdm.lens_galaxies import extract_lens_galaxy
from halfmode.wdm.surface_density import JointAnalysisSettings


@pytest.fixture(scope="module")
def model():
    return galaxies.load_model("tng100")


def predict_one(model, fit, **options):
    return galaxies.predict(model, extract_lens_galaxy(fit), threads=1, **options).galaxies[0]


def test_lens_light_is_moved_to_the_rest_frame_whatever_its_redshift_and_sky(model, create_fit):
    nearby, distant = (predict_one(model, create_fit(redshift=z, sky=sky)) for z, sky in ((0.15, 0), (0.6, 0.1)))
    assert nearby.radius_kpc == distant.radius_kpc == 10
    # A de Vaucouleurs profile has 69% of its light within two effective radii.
    assert np.nansum(nearby.image[0], dtype=float) == pytest.approx(0.69 * 4.345e20 * 10 ** (0.4 * 23), rel=0.05)
    assert np.nansum(distant.image[0]) == pytest.approx(np.nansum(nearby.image[0]), rel=0.07)
    assert np.isnan(nearby.image[1]).all()
    assert distant.surface_density[0, 0] == pytest.approx(nearby.surface_density[0, 0], abs=0.05)


def test_old_population_brightens_by_about_a_magnitude_per_unit_redshift():
    ratio = compute_population_luminosity("F814W", 0, 0.5) / compute_population_luminosity("F814W", 0, 0)
    assert 0.35 < 2.5 * np.log10(ratio) < 0.65


def test_brighter_lens_has_more_subhalos_and_neighbours_are_added(model, create_fit):
    faint, bright = (predict_one(model, create_fit(magnitude=magnitude)) for magnitude in (-22.5, -23.7))
    assert bright.surface_density[0, 0] > faint.surface_density[0, 0] + 0.1
    assert np.median(bright.draws[..., 0]) > np.median(faint.draws[..., 0]) + 0.25
    fit, neighbour = create_fit(), np.zeros((241, 241))
    neighbour[140:143, 120:123] = np.nansum(fit.images["lens_light"]) / 90
    with_neighbour = predict_one(model, replace(fit, images={**fit.images, "unlensed": neighbour}))
    added_fraction = np.nansum(with_neighbour.image[0]) / np.nansum(predict_one(model, fit).image[0]) - 1
    assert added_fraction == pytest.approx(0.1, abs=0.02)


def test_sky_estimate_of_a_blank_image_is_its_level():
    assert estimate_sky_level(np.full((41, 41), 3.0), (20, 20), 0.3) == pytest.approx(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"magnitude": -19}, r"its flux within 10 kpc is \S+ erg/s/Hz, outside the training range of \S+ to"),
        ({"magnitude": 30, "sky": 0.1}, "its flux within 10 kpc"),
        ({"radius_kpc": 2.5}, "smallest training radius, 4 kpc"),
        ({"zero_point": None}, "give --zero-point"),
        ({"z_lens": None}, "no z_lens"),
        ({"filter": "F200W"}, "no table for band 'F200W'"),
    ],
)
def test_unsuitable_lens_is_rejected_with_reason(model, create_fit, options, message):
    with pytest.raises(InputError, match=message):
        predict_one(model, create_fit(**options))


def test_prior_applies_the_budget_and_redshift_and_ignores_host_mass(model, create_fit):
    prediction = predict_one(model, create_fit())
    summaries = np.repeat(model.summarise(prediction.image[None]), 2, 0)
    hosts = Hosts(np.array([1e12, 1e14]), np.full(2, 0.5), np.ones(2))
    priors = build_image_priors(JointAnalysisSettings(), model, summaries, hosts, np.array([0, 0.3, 0.7]))
    mean, std = prediction.surface_density[0]
    np.testing.assert_allclose(priors.mean[:, 0], mean + ABUNDANCE_BUDGET.shift + np.log10(3), atol=1e-5)
    np.testing.assert_allclose(priors.std[:, 0], std, atol=1e-5)
    np.testing.assert_allclose(priors.shifts, np.log10(2) * np.array([[0.37, 1.7]] * 2))


def test_predict_reads_a_stored_set_of_fits(cli, request, tmp_path):
    path = request.config.rootpath / "tests/fixtures/v1/lens-fits.h5"
    output = json.loads(cli("galaxy", "predict", "tng100", path, "--json", "--report", tmp_path / "p.html").stdout)
    assert [record["name"] for record in output["predictions"]] == ["synthetic-perturbed"]
    assert output["refused"][0].startswith("synthetic-smooth is unlike the model's training images: brightness")
    assert output["label"] == "catalogue-rendered" and "thinning" in (tmp_path / "p.html").read_text()
    assert all(-3.2 < record["log10_surface_density"]["mean"] < -2.2 for record in output["predictions"])
    assert "does not apply to lens fits" in cli("galaxy", "predict", "tng100", path, "--redshift", 1, status=2).stderr


def test_limit_reads_the_stored_fits_of_a_stored_result(cli, request):
    directory = request.config.rootpath / "tests/fixtures/v1"
    options = "--galaxy-model", "tng100", "--hosts", directory / "lens-fits.h5", "--json"
    output = json.loads(cli("limit", directory / "population-result.h5", *options).stdout)
    assert (output["with_galaxy_images"], list(output["fallbacks"])) == (1, ["synthetic-smooth"])


def test_shipped_model_predicts_real_hosts_from_whole_and_cropped_images(model, real_data, tmp_path):
    settings = model.card["request"]["data"]["settings"]
    overrides = {key: settings[key] for key in ("band", "extra_bands", "pixels", "pixel_kpc", "oversampling", "noise")}
    overrides |= {"host_mass_range": [2e13, 4e13], "box.wdm_kev": [np.inf, np.inf]}
    dataset = galaxies.build(
        real_data / "halos/tng100_hosts.h5", tmp_path / "a.h5", galaxies=4, views=1, overrides=overrides, seed=5
    )
    header = fits.Header({"BUNIT": "erg/s/Hz", "PIXKPC": 2.0, "PSFKPC": 0.586, "FILTER": "F814W", "HMKIND": "mock"})
    for name, margin, radius_kpc in (("whole.fits", 0, None), ("cropped.fits", 50, 58)):
        images = np.stack([dataset.images(index)[0, 0] for index in range(4)])[
            :, margin : 160 - margin, margin : 160 - margin
        ]
        fits.writeto(tmp_path / name, images + np.float32(1e27), header)
        records = galaxies.predict(model, tmp_path / name, threads=1).to_dict()["predictions"]
        assert [record["radius_kpc"] for record in records] == [radius_kpc] * 4
        errors = np.log10(dataset.counts.sum(1) / [record["subhalos"]["median"] for record in records])
        assert abs(errors.mean()) < 0.3  # the sample's median count is 0.7 dex lower than these hosts'
