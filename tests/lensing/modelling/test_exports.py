"""Test a fit's outputs with the programs that read them, on a synthetic lens with a rotated and mirrored WCS."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy import constants, units
from astropy.cosmology import Planck15
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from synthetic_lens import (
    CENTRE,
    HALO_KWARGS,
    LENS_MODELS,
    PIXEL_SCALE,
    PSF,
    TRUE_KWARGS,
    build_supersampled_grid,
    evaluate_source,
    render_lensed_source,
    simulate_lens,
)

from halfmode import InputError, lensing
from halfmode.lensing.modelling.results import FIXED_SLOPE_NOTE

FIXTURES = Path(__file__).parents[2] / "fixtures" / "v1"
ZERO_POINT, ROTATION = 25.0, np.radians(35)
SUBPIXELS_PER_PIXEL = 9
SOURCE_MAGNITUDE = ZERO_POINT - 2.5 * np.log10(evaluate_source(*build_supersampled_grid()).sum() / SUBPIXELS_PER_PIXEL)


def build_header():
    """Return a TAN-SIP header whose x axis points 35° north of east, which is the mirror image of the usual parity."""
    cosine, sine = np.array([np.cos(ROTATION), np.sin(ROTATION)]) * PIXEL_SCALE / 3600
    cards = {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "CRVAL1": 150, "CRVAL2": 62}
    cards |= {"CRPIX1": -300, "CRPIX2": 400, "CD1_1": cosine, "CD1_2": -sine, "CD2_1": sine, "CD2_2": cosine}
    cards |= {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-6, "A_1_1": -2e-6, "B_0_2": 2e-6}
    return fits.Header(cards | {"MAGZERO": ZERO_POINT, "FILTER": "F814W", "ZLENS": 0.3, "ZSOURCE": 1.2})


def to_sky(x, y):
    """Convert arcsec from the image's centre to a `SkyCoord`, with the input's WCS."""
    return WCS(build_header()).pixel_to_world(31.5 + np.divide(x, PIXEL_SCALE), 31.5 + np.divide(y, PIXEL_SCALE))


@pytest.fixture(scope="module")
def smooth_fit(tmp_path_factory):
    path, (image, noise) = tmp_path_factory.mktemp("lens") / "lens.fits", simulate_lens(has_halo=True, seed=1)
    hdus = [
        fits.ImageHDU(image, build_header(), "SCI"),
        fits.ImageHDU(noise, name="ERR"),
        fits.ImageHDU(PSF, name="PSF"),
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)
    return lensing.fit(path, threads=1)[0]


@pytest.fixture(scope="module")
def scan_results(smooth_fit):
    return lensing.scan(smooth_fit, threads=1)


@pytest.fixture(scope="module")
def best_fit(scan_results):
    assert len(scan_results[0].detections) == 1
    return scan_results[0]


def test_detection_reports_model_with_subhalo_beside_smooth_model(smooth_fit, best_fit):
    from lenstronomy.LensModel.lens_model import LensModel

    theta_E, smooth_theta_E = best_fit.parameters["theta_E"], best_fit.smooth_parameters["theta_E"]
    assert abs(theta_E.mean - 1.1) < 3 * theta_E.std and abs(theta_E.mean - 1.1) < abs(smooth_theta_E.mean - 1.1)
    assert best_fit.smooth_parameters == smooth_fit.parameters and smooth_fit.smooth_parameters is None
    np.testing.assert_equal(dict(best_fit.state), dict(smooth_fit.state))
    lens_model = LensModel(best_fit.to_lenstronomy()[0])
    best_error, smooth_error = (
        np.median(
            abs(1 / lens_model.magnification(*fit.images["critical_curve"].astype(float), best_fit.to_lenstronomy()[1]))
        )
        for fit in (best_fit, smooth_fit)
    )
    assert best_error < 0.002 < smooth_error
    assert not np.allclose(best_fit.images["arcs"], smooth_fit.images["arcs"], equal_nan=True)
    subhalo = best_fit.to_lenstronomy()[1][-1]
    for name in ("center_x", "center_y"):
        assert subhalo[name] == pytest.approx(HALO_KWARGS[name], abs=0.08)


def test_fits_headers_give_magnitudes_and_sky_positions(best_fit, tmp_path):
    from photutils.aperture import SkyCircularAperture, aperture_photometry

    best_fit.to_fits(tmp_path / "fit.fits")
    lensed_flux = render_lensed_source([*LENS_MODELS, "SIS"], [*TRUE_KWARGS, HALO_KWARGS]).sum() / SUBPIXELS_PER_PIXEL
    with fits.open(tmp_path / "fit.fits") as hdus:
        hdus.verify("exception")
        for name, position, radius, expected in [
            ("SOURCE", to_sky(0.16, -0.02), 0.45, SOURCE_MAGNITUDE),
            ("ARCS", to_sky(*CENTRE.values()), 2.0, ZERO_POINT - 2.5 * np.log10(lensed_flux)),
        ]:
            header, aperture = hdus[name].header, SkyCircularAperture(position, radius * units.arcsec)
            flux = aperture_photometry(hdus[name].data, aperture, wcs=WCS(header))["aperture_sum"][0]
            assert (flux * units.Unit(header["BUNIT"])).to_value(units.ABmag) == pytest.approx(expected, abs=0.2)
            assert (header["MAGZERO"], header["FILTER"]) == (31.4, "F814W")
        header, curve = hdus["DATA"].header, Table.read(hdus["CRITICAL_CURVE"])
        assert len(hdus["CAUSTIC"].data) == len(curve) > 100
    expected_position = WCS(build_header()).pixel_to_world(10 - header["LTV1"], 50 - header["LTV2"])
    assert WCS(header).pixel_to_world(10, 50).separation(expected_position).arcsec < 1e-4
    np.testing.assert_allclose(curve["dec"], to_sky(curve["x"].data, curve["y"].data).dec.deg, rtol=0, atol=1e-3 / 3600)
    np.testing.assert_allclose(curve["ra"], to_sky(curve["x"].data, curve["y"].data).ra.deg, rtol=0, atol=2e-3 / 3600)


@pytest.mark.parametrize("frame", ["pixel", "sky"])
def test_lenstronomy_renders_model_image_from_export(best_fit, frame):
    from lenstronomy.Util.class_creator import create_image_model

    export = best_fit.to_lenstronomy_model(frame)
    image_model = create_image_model(*(export[f"kwargs_{key}"] for key in ("data", "psf", "numerics", "model")))
    for name, options in {"model": {}, "arcs": {"lens_light_add": False}}.items():
        image, expected = image_model.image(**export["kwargs_params"], **options), best_fit.images[name]
        assert np.nanmax(abs(image - expected)) < 0.01 * np.nanmax(expected)


def test_stored_fit_that_is_not_square_exports_square_images(best_fit):
    shape = best_fit.images["data"].shape
    images = {name: image[:-1] if image.shape == shape else image for name, image in best_fit.images.items()}
    export = replace(best_fit, images=images).to_lenstronomy_model()
    assert export["kwargs_data"]["noise_map"].shape == export["likelihood_mask"].shape == (shape[1], shape[1]) == shape
    assert not export["likelihood_mask"][-1].any() and np.isfinite(export["kwargs_data"]["image_data"]).all()


def test_json_has_kwargs_and_pixel_transform_on_the_sky(best_fit):
    sky = json.loads(json.dumps(best_fit.to_dict()))["lenstronomy"]["sky"]
    origin, subhalo = to_sky(0, 0), best_fit.detections[0]
    assert (sky["origin_ra"], sky["origin_dec"]) == pytest.approx((origin.ra.deg, origin.dec.deg), abs=1e-7)
    position = WCS(build_header()).pixel_to_world(subhalo.column, subhalo.row)
    expected = [offset.arcsec for offset in origin.spherical_offsets_to(position)]
    transformed = np.array(sky["transform_pix2angle"]) @ [subhalo.column, subhalo.row]
    assert np.add(transformed, [sky["ra_at_xy_0"], sky["dec_at_xy_0"]]) == pytest.approx(expected, abs=0.005)
    assert [sky["kwargs_lens"][-1][key] for key in ("center_x", "center_y")] == pytest.approx(expected, abs=0.005)


def test_coolest_package_loads_template_and_reproduces_deflection(best_fit, tmp_path):
    from coolest.api.profiles import light, mass
    from coolest.template.json import JSONSerializer
    from lenstronomy.LensModel.lens_model import LensModel

    template = JSONSerializer(str(best_fit.write_coolest(tmp_path).with_suffix(""))).load(verbose=False)
    theta_E = template.lensing_entities[0].mass_model[0].parameters["theta_E"]
    assert theta_E.point_estimate.value == best_fit.parameters["theta_E"].mean
    interval = theta_E.posterior_stats.percentile_84th - theta_E.posterior_stats.percentile_16th
    assert interval / 2 == pytest.approx(best_fit.parameters["theta_E"].std, rel=0.1)
    (models, kwargs), (x, y) = best_fit.to_lenstronomy(), np.random.default_rng(0).uniform(-1.5, 1.5, (2, 20))
    lens_model, sky_x, sky_y = LensModel(models), x + kwargs[0]["center_x"], y + kwargs[0]["center_y"]
    for index in (0, 1, 4):
        (profile,) = template.lensing_entities[index].mass_model
        values = {name: parameter.point_estimate.value for name, parameter in profile.parameters.items()}
        deflection = getattr(mass, profile.type)().deflection(x, y, **values)
        np.testing.assert_allclose(deflection, lens_model.alpha(sky_x, sky_y, kwargs, k=index), atol=1e-6)
    grid = template.lensing_entities[3].mass_model[0].parameters["pixels"]
    corner = np.array(
        [grid.field_of_view_x[0] + kwargs[0]["center_x"], grid.field_of_view_y[0] + kwargs[0]["center_y"]]
    )
    expected_potential = lens_model.potential(*corner + np.array([7.5, 20.5]) * PIXEL_SCALE, kwargs, k=[2, 3])
    assert grid.get_pixels(directory=str(tmp_path))[20, 7] == pytest.approx(expected_potential, rel=1e-3)
    (x_min, x_max, y_min, _), source = best_fit.images["source_extent"], best_fit.images["source"]
    row, column = np.unravel_index(source.argmax(), source.shape)
    peak = np.array([x_min, y_min]) + np.array([column + 0.5, row + 0.5]) * (x_max - x_min) / len(source)
    peak_offset = (peak - [kwargs[0]["center_x"], kwargs[0]["center_y"]])[:, None]
    grid = template.lensing_entities[2].light_model[0].parameters["pixels"]
    profile = light.PixelatedRegularGrid(grid.field_of_view_x, grid.field_of_view_y, *grid.shape, "linear")
    brightness = profile.evaluate_surface_brightness(*peak_offset, grid.get_pixels(directory=str(tmp_path)))
    assert brightness == pytest.approx(source.max(), rel=0.15)


def test_derived_quantities_match_the_simulation(best_fit):
    from lenstronomy.LightModel.light_model import LightModel
    from lenstronomy.Util.param_util import ellipticity2phi_q

    direction, axis_ratio = ellipticity2phi_q(TRUE_KWARGS[0]["e1"], TRUE_KWARGS[0]["e2"])
    lens_distance, source_distance = Planck15.angular_diameter_distance([0.3, 1.2])
    distances = lens_distance * source_distance / Planck15.angular_diameter_distance(0.3, 1.2)
    mass = constants.c**2 / (4 * constants.G) * distances * (1.1 * units.arcsec).to_value("rad") ** 2
    (lens_flux,) = LightModel(["SERSIC"]).total_flux([{"amp": 0.25, "R_sersic": 0.9, "n_sersic": 3.5}])
    x, y = build_supersampled_grid()
    source = evaluate_source(x, y)
    radii = np.hypot(x - np.average(x, weights=source), y - np.average(y, weights=source))
    for name, (expected, max_error) in {
        "einstein_mass": (mass.to_value("Msun"), 3e10),
        "axis_ratio": (axis_ratio, 0.1),
        "position_angle": (to_sky(0, 0).position_angle(to_sky(np.cos(direction), np.sin(direction))).deg % 180, 20),
        "source_magnitude": (SOURCE_MAGNITUDE, 0.4),
        "source_half_light_radius": (np.quantile(radii, 0.5, weights=source, method="inverted_cdf"), 0.04),
        "lens_magnitude": (ZERO_POINT - 2.5 * np.log10(lens_flux / PIXEL_SCALE**2), 0.3),
        "lens_half_light_radius": (0.9, 0.3),
    }.items():
        estimate = best_fit.derived[name]
        assert abs(estimate.mean - expected) < 3 * estimate.std and estimate.std < max_error, (name, estimate, expected)


def test_samples_follow_covariance_and_seed(best_fit):
    samples, covariance = best_fit.draw_samples(20_000, seed=3), best_fit.covariance
    errors = np.array([best_fit.parameters[name].std for name in covariance.names])
    measured = np.cov([samples[name] for name in covariance.names])
    assert abs((measured - covariance.matrix) / np.outer(errors, errors)).max() < 0.05
    np.testing.assert_allclose(np.sqrt(np.diag(covariance.matrix)), errors)
    np.testing.assert_array_equal(samples["einstein_mass"], best_fit.draw_samples(20_000, seed=3)["einstein_mass"])
    assert samples["gamma"][0] != best_fit.draw_samples(1, seed=4)["gamma"][0]
    lower, upper = best_fit.plot_corner(["theta_E", "gamma"]).axes[1].get_ylim()
    assert lower < np.percentile(samples["gamma"], 1) < np.percentile(samples["gamma"], 99) < upper < 3
    with pytest.raises(InputError, match="did you mean 'theta_E'"):
        best_fit.plot_corner(["theta_e"])


@pytest.mark.parametrize("suffix", [".ecsv", ".fits", ".csv"])
def test_table_file_keeps_units_subhalos_and_text(scan_results, suffix, tmp_path):
    failed = [lensing.LensFit(name, "poor fit: χ² is 3") for name in ("#2", "=1+1", 'é, "a"\nb')]
    replace(scan_results, summaries=[*failed, *scan_results.summaries]).write_table(tmp_path / f"table{suffix}")
    table, detection = Table.read(tmp_path / f"table{suffix}"), scan_results[0].detections[0]
    accented_name = ("\\xe9" if suffix == ".fits" else "é") + ', "a"\\nb'
    assert list(table["name"]) == ["#2", "'" * (suffix == ".csv") + "=1+1", accented_name, "lens.fits"]
    assert (table["z_lens"][3], table["detections"][3], table["status"][0]) == (0.3, 1, "poor fit")
    assert table["subhalo1_mass_within_1kpc"][3] == detection.mass_within_1kpc.mean
    position = WCS(build_header()).pixel_to_world(detection.column, detection.row)
    assert table["subhalo1_dec"][3] == pytest.approx(position.dec.deg, abs=1e-3 / 3600)
    if suffix != ".csv":
        names = "theta_E_std", "smooth_theta_E", "einstein_mass", "position_angle", "subhalo1_mass_within_1kpc_std"
        assert [table[name].unit for name in names] == ["arcsec", "arcsec", "solMass", "deg", "solMass"]


def test_fixed_slope_is_flagged_in_every_output(smooth_fit, tmp_path):
    # A released file marks a fixed slope only by its note.
    fit = lensing.LensFit.of_entry(replace(smooth_fit, notes=(FIXED_SLOPE_NOTE,)).entry())
    assert fit.to_dict()["fixed_parameters"] == ["lens.gamma"] and "γ fixed at" in str(fit)
    assert list(lensing.LensFits(tmp_path, [fit, smooth_fit]).to_table()["gamma_fixed"]) == [True, False]
    fit.to_fits(tmp_path / "fit.fits")
    parameters = Table.read(tmp_path / "fit.fits", "PARAMETERS")
    assert list(parameters["name"][parameters["fixed"]]) == ["gamma"]
    power_law = json.loads(fit.write_coolest(tmp_path).read_text())["lensing_entities"][0]["mass_model"][0]
    assert [name for name, value in power_law["parameters"].items() if "posterior_stats" not in value] == ["gamma"]


def test_released_file_has_null_for_new_results_and_exports(tmp_path):
    stored = lensing.load_fits(FIXTURES / "lens-scan.h5")
    summary = stored.to_dict()["lenses"][1]
    assert summary["covariance"] is summary["derived"]["einstein_mass"] is None and summary["status"] == "good"
    assert summary["candidates"][0]["rejection_reason"] is None and np.isnan(stored.to_table()["axis_ratio"][1])
    stored.to_fits(tmp_path)
    assert len(fits.getdata(next(tmp_path.glob("1-*.fits")), "CAUSTIC")) > 100
    assert stored[1].write_coolest(tmp_path).exists()
    with pytest.raises(InputError, match="fit it again"):
        stored[1].draw_samples(10)
