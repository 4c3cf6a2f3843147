"""Test fit configs: validation, precedence, resume keys, and fits of a lens that lenstronomy renders."""

import json
from dataclasses import replace

import numpy as np
import pytest
import synthetic_lens
from astropy.io import fits
from scipy import ndimage, optimize
from synthetic_lens import LENS_MODELS, PIXEL_SCALE, PSF, TRUE_KWARGS, create_observation, simulate_lens

from halfmode import InputError, lensing
from halfmode.lensing.modelling import single_lens
from halfmode.lensing.modelling.configured_inputs import InputOptions, iterate_configured_inputs
from halfmode.lensing.modelling.constraints import Constraints
from halfmode.lensing.modelling.diagnostics import FitDiagnostics, FitStatus, classify_fit
from halfmode.lensing.modelling.initial_search import SearchPriors

SATELLITE = {"theta_E": 0.12, "center_x": -1.05, "center_y": 0.95}
SATELLITE_CONFIG = {
    "lens": {"gamma": 2.1, "center_x": 0.11, "a3": 0, "a4": 0},
    "mask": {"radius": 2.0},
    "satellites": [{"center_x": -1.05, "center_y": 0.95, "theta_E": {"uniform": [0, 0.4]}}],
}


def build_mass(config, origin=(0.0, 0.0)):
    default = SearchPriors(3.0, True, np.zeros(2), 0.1, None).build_mass_model(1.0, np.zeros(6))
    constraints = Constraints(lensing.load_fit_config(config), np.array(origin))
    return constraints, constraints.apply(default)


def find_true_images():
    from lenstronomy.LensModel.lens_model import LensModel
    from lenstronomy.LensModel.Solver.lens_equation_solver import LensEquationSolver

    return np.transpose(LensEquationSolver(LensModel(LENS_MODELS)).image_position_from_source(0.16, -0.02, TRUE_KWARGS))


@pytest.fixture(scope="module")
def satellite_fit():
    image, noise = simulate_lens(source_amplitude=0)
    x, y = synthetic_lens.build_supersampled_grid()
    light = 1.5 * np.exp(-np.hypot(x - SATELLITE["center_x"], y - SATELLITE["center_y"]) / 0.07)
    light += synthetic_lens.render_lensed_source([*LENS_MODELS, "SIS"], [*TRUE_KWARGS, SATELLITE])
    image += ndimage.gaussian_filter(light, 3.0).reshape(64, 3, 64, 3).mean((1, 3))
    return lensing.scan(create_observation(image, noise), fit_config=SATELLITE_CONFIG, threads=1)[0]


@pytest.fixture
def table(tmp_path):
    image, noise = simulate_lens()
    for name, pixels in {"image": image, "noise": noise, "psf": PSF}.items():
        fits.writeto(tmp_path / f"{name}.fits", pixels)
    (tmp_path / "configs").mkdir()
    regions = [f"point({x / PIXEL_SCALE + 32.5},{y / PIXEL_SCALE + 32.5})" for x, y in find_true_images()]
    (tmp_path / "configs" / "images.reg").write_text("\n".join(["image", *regions]))
    (tmp_path / "configs" / "a.toml").write_text("lens.e1 = {uniform = [0.1, 0.2]}\npositions.file = 'images.reg'")
    (tmp_path / "lenses.csv").write_text(
        "name,image,noise,psf,pixel_scale,fit_config\na,image.fits,noise.fits,psf.fits,0.08,configs/a.toml"
    )
    return tmp_path / "lenses.csv"


def test_satellite_mass_and_light_are_fitted_and_the_scan_retains_it(satellite_fit):
    (satellite,) = satellite_fit.satellites
    assert satellite_fit.good
    assert abs(satellite["theta_E"].mean - 0.12) < 3 * satellite["theta_E"].std < 0.09
    assert satellite_fit.parameters["theta_E"].mean == pytest.approx(1.1, abs=0.02)
    assert satellite_fit.detections == []
    assert satellite_fit.to_lenstronomy()[1][-1] == pytest.approx(
        {**SATELLITE, "theta_E": satellite["theta_E"].mean, "gamma": 2, "e1": 0, "e2": 0}
    )
    expected_flux = 1.5 * 2 * np.pi * (0.07 / PIXEL_SCALE) ** 2
    assert np.nansum(satellite_fit.images["unlensed"]) == pytest.approx(expected_flux, rel=0.2)
    assert satellite_fit.images["used"].sum() * PIXEL_SCALE**2 == pytest.approx(np.pi * 2.0**2, rel=0.03)


def test_fixed_parameters_have_their_values_and_no_posterior(satellite_fit):
    assert {"lens.gamma", "lens.center_x", "lens.a3", "satellites.0.center_y"} <= set(satellite_fit.fixed_parameters)
    samples = satellite_fit.draw_samples(100)
    for name, value in {"gamma": 2.1, "center_x": 0.11, "a3_cos": 0, "a4": 0}.items():
        assert satellite_fit.is_fixed(name)
        assert satellite_fit.parameters[name].std == 0
        np.testing.assert_allclose(samples[name], value, atol=1e-8)
    assert samples["center_y"].std() > 1e-4
    assert len(satellite_fit.plot_corner().axes) == 6 * 7 // 2


def test_written_config_reads_back_as_the_input(satellite_fit, tmp_path):
    satellite_fit.write_fit_config(tmp_path / "fit.toml")
    assert lensing.load_fit_config(tmp_path / "fit.toml") == lensing.load_fit_config(SATELLITE_CONFIG)
    assert "# theta_E = 1." in (tmp_path / "fit.toml").read_text()


def test_command_applies_table_config_region_file_and_fix(table, cli):
    (lens,) = json.loads(cli("lens", "fit", table, "--fix", "lens.gamma=2", "--json").stdout)["lenses"]
    assert lens["fixed_parameters"] == ["lens.gamma"]
    assert lens["parameters"]["gamma"] == {"mean": 2, "std": 0}
    assert lens["parameters"]["e1"]["mean"] == pytest.approx(0.1)  # the true value, 0.08, is below the bound
    assert any(note.startswith("lens.e1 is at a bound") for note in lens["notes"])
    np.testing.assert_allclose(lens["fit_config"]["positions"]["images"], find_true_images(), atol=1e-4)


@pytest.mark.parametrize(
    ("values", "expected_status"),
    [
        ({"position_offset_ratio": 2.0}, FitStatus.POOR_FIT),
        ({"slope": 2.7}, FitStatus.UNLIKELY_LENS),
        ({"slope": 2.7, "is_slope_configured": True}, FitStatus.GOOD),
        ({"log_evidence_ratio": -20.0}, FitStatus.NOT_LENSED),
        ({"log_evidence_ratio": -20.0, "is_lensing_assumed": True}, FitStatus.GOOD),
        ({"counter_image_snr": 3.0, "is_lensing_assumed": True}, FitStatus.NO_COUNTER_IMAGE),
    ],
)
def test_status_accounts_for_config(values, expected_status):
    diagnostics = replace(FitDiagnostics(200, 80, 1.0, 0.0, 0.01, 10, 2.0, 0.005), **values)
    assert FitStatus.from_reason(classify_fit(diagnostics)) is expected_status


def test_table_config_overrides_shared_config_and_fix_overrides_both(table):
    shared = lensing.load_fit_config({"lens.e1": {"normal": [0, 1], "within": [-0.1, 0.1]}, "lens.e2": 0.1})
    (configured,) = iterate_configured_inputs(table, InputOptions({}, shared, {"lens.E2": 0.2}))
    assert configured.config.to_minimal_dict()["lens"] == {"e1": {"uniform": [0.1, 0.2]}, "e2": 0.2}


def test_resume_key_covers_config_and_region_file(table):
    def compute_key(**options):
        return next(iterate_configured_inputs(table, InputOptions(**options))).lens_input.key

    keys = [compute_key(), compute_key(), compute_key(fix={"lens.gamma": 2})]
    (table.parent / "configs" / "images.reg").write_text("image\npoint(20,20)\npoint(40,40)")
    assert keys[0] == keys[1]
    assert len({*keys, compute_key()}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit_config": {"lens.gama": 2}}, "unknown key 'gama'"),
        ({"fit_config": {"lens.gamma": 3.5}}, "outside the allowed range"),
        ({"fit_config": {"lens.theta_E": {"integers": [1, 2]}}}, "cannot be integers"),
        ({"fit_config": {"lens.a4": 0.01}}, "phi4 must be fixed too"),
        ({"fit_config": {"lens.e1": 0.5, "lens.e2": 0.5}}, "above the fit's limit"),
        ({"fit_config": {"positions.images": [[1, 0]]}}, "no shorter than 2"),
        ({"fit_config": {"positions.file": "absent.reg"}}, "not a file"),
        ({"fit_config": {"positions.images": [[10, 12], [50, 40]]}}, "outside the image"),
        ({"fit_config": {"mask.radius": 0.1}}, "mask.radius is 0.1"),
        ({"fit_config": {"satellites": [{"center_x": 1}]}}, "center_y"),
        ({"fix": {"gamma": 2}}, "lens.gamma"),
    ],
)
def test_invalid_config_is_rejected_before_the_fit(options, message, monkeypatch):
    monkeypatch.setattr(single_lens, "fit_best_trial", None)
    with pytest.raises(InputError, match=message):
        lensing.fit(create_observation(np.ones((64, 64)), np.ones((64, 64))), **options)


def test_config_is_rejected_for_a_stored_fit(satellite_fit):
    with pytest.raises(InputError, match="cannot be set for stored fits"):
        lensing.scan(satellite_fit, fix={"lens.gamma": 2})


def test_every_failure_status_suggests_a_setting():
    fit = lensing.LensFit("a", "")
    assert fit.suggestion is None
    assert all(replace(fit, reason=f"{status}: x").suggestion for status in set(FitStatus) - {FitStatus.GOOD})
    assert "positions.images" in str(replace(fit, reason="ambiguous: x"))


def test_constrained_mass_matches_lenstronomy_and_finite_differences():
    from lenstronomy.LensModel.lens_model import LensModel

    satellite = {**SATELLITE, "gamma": 2.3}
    priors = {name: {"normal": [value, 0.1], "within": [value - 0.1, value + 0.1]} for name, value in satellite.items()}
    lens = {"center_x": 0.1, "center_y": -0.2, "a4": 0.02, "phi4": 0.3}
    mass = build_mass({"lens": lens, "satellites": [priors]}, origin=(0.1, -0.2))[1].add_halo(
        np.array([0.7, 0.7]), 0.05
    )
    rays = np.random.default_rng(0).uniform(-2, 2, (2, 40)).astype(np.float32)
    kwargs = [
        {"theta_E": 1.0, "center_x": 0.1, "center_y": -0.2},
        {"m": 4, "a_m": 0.02, "phi_m": 0.3, "center_x": 0.1, "center_y": -0.2},
        satellite,
        {"theta_E": 0.05, "center_x": 0.8, "center_y": 0.5},
    ]
    expected = LensModel(["SIS", "MULTIPOLE", "SPP", "SIS"]).alpha(*(rays + np.array([[0.1], [-0.2]])), kwargs)
    np.testing.assert_allclose(rays - mass.shoot_rays(rays), expected, atol=2e-4)
    assert (len(mass.halos), len(mass.remove_halos().satellites)) == (1, 1)
    for index in range(12, 20):
        moved = mass.apply_step(1e-3 * np.eye(20)[index])
        difference = (mass.shoot_rays(rays) - moved.shoot_rays(rays)) / 1e-3
        np.testing.assert_allclose(mass.compute_deflection_derivatives(rays)[index], difference, atol=0.02)


def test_bounded_step_matches_bounded_least_squares():
    mass = build_mass({"lens": {"gamma": {"uniform": [1.99, 2.01]}, "e1": 0.1}})[1]
    rng = np.random.default_rng(1)
    design, target = rng.normal(size=(30, 12)), 5 * rng.normal(size=30)
    lower, upper = mass.bounds - mass.parameters
    expected = optimize.lsq_linear(design, target, (lower, upper + 1e-12), method="bvls").x
    assert abs(expected[1]) == pytest.approx(0.01)
    np.testing.assert_allclose(mass.solve_bounded_step(design.T @ design, design.T @ target), expected, atol=1e-8)


def test_positions_alone_give_the_einstein_radius():
    constraints, mass = build_mass({"positions.images": find_true_images().tolist(), "positions.tolerance": 0.03})
    focused = constraints.fit_positions(mass)
    assert focused.position_offset_ratio < 1 < mass.position_offset_ratio
    assert focused.prior_chi2 < 10 < mass.prior_chi2
    assert focused.theta_E == pytest.approx(1.1, abs=0.03)
