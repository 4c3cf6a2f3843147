"""Test fits at a given position, NFW halos and their redshifts, against lenstronomy and on synthetic lenses."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from synthetic_lens import (
    CENTRE,
    LENS_MODELS,
    PIXELS_PER_SIDE,
    REDSHIFTS,
    TRUE_KWARGS,
    build_supersampled_grid,
    create_observation,
    evaluate_source,
    render_lensed_source,
    simulate_lens,
)

from halfmode import InputError, lensing
from halfmode.lensing.modelling.mass import MassModel
from halfmode.lensing.modelling.nfw_halos import convert_to_nfw, describe_nfw_halo, set_halo_redshift
from halfmode.lensing.modelling.nfw_profile import NfwPlane
from halfmode.lensing.modelling.sensitivity import compute_amplitude_limit

Z_LENS, Z_SOURCE = REDSHIFTS["z_lens"], REDSHIFTS["z_source"]
TRUE_HALO = {"m200": 3e10, "concentration": 60.0, "redshift": 0.55}
APPARENT_POSITION = 0.95, 0.68
POSITION = tuple(np.subtract(APPARENT_POSITION, list(CENTRE.values())).tolist())


def build_lens_model(halo_redshift):
    from astropy.cosmology import Planck15
    from lenstronomy.LensModel.lens_model import LensModel

    redshifts = [Z_LENS, Z_LENS, halo_redshift]
    return LensModel(
        [*LENS_MODELS, "TNFW"], z_source=Z_SOURCE, lens_redshift_list=redshifts, cosmo=Planck15, multi_plane=True
    )


def build_nfw_kwargs(m200, concentration, redshift):
    from astropy.cosmology import Planck15
    from lenstronomy.Cosmo.lens_cosmo import LensCosmo

    scale_radius, alpha_Rs = LensCosmo(redshift, Z_SOURCE, Planck15).nfw_physical2angle(m200, concentration)
    return {"Rs": scale_radius, "alpha_Rs": alpha_Rs, "r_trunc": concentration * scale_radius}


@pytest.fixture(scope="module")
def smooth_fit():
    return lensing.fit(create_observation(*simulate_lens()), overrides=REDSHIFTS, threads=1)[0]


@pytest.fixture(scope="module")
def limit_scan(smooth_fit):
    return lensing.scan(smooth_fit, position=POSITION, threads=1)


@pytest.fixture(scope="module")
def halo_scan():
    """Scan a synthetic lens that has `TRUE_HALO` behind it."""
    lens, kwargs = build_lens_model(TRUE_HALO["redshift"]), [*TRUE_KWARGS, build_nfw_kwargs(**TRUE_HALO)]
    comoving_centre = lens.lens_model.ray_shooting_partial_comoving(
        0.0, 0.0, *APPARENT_POSITION, 0, TRUE_HALO["redshift"] - 1e-6, kwargs
    )[:2]
    centre = np.divide(comoving_centre, lens.cosmo.comoving_distance(TRUE_HALO["redshift"]).value)
    kwargs[-1] |= {"center_x": centre[0], "center_y": centre[1]}
    x, y = build_supersampled_grid()
    arcs = evaluate_source(*lens.ray_shooting(x.ravel(), y.ravel(), kwargs)).reshape(x.shape)
    change = ndimage.gaussian_filter(arcs - render_lensed_source(LENS_MODELS, TRUE_KWARGS), 3.0)
    image, noise = simulate_lens(seed=3)
    observation = create_observation(image + change.reshape(PIXELS_PER_SIDE, 3, -1, 3).mean((1, 3)), noise)
    options = {"position": POSITION, "profile": "nfw", "free_redshift": True}
    return lensing.scan(observation, overrides=REDSHIFTS, threads=1, **options)


@pytest.mark.parametrize(("m200", "concentration", "redshift"), [(1e7, 900, 0.1), (3e9, 60, 0.3), (1e12, 3, 1.0)])
def test_nfw_conversions_match_lenstronomy(m200, concentration, redshift):
    from lenstronomy.LensModel.Profiles.tnfw import TNFW

    kwargs, plane = build_nfw_kwargs(m200, concentration, redshift), NfwPlane(redshift, Z_SOURCE)
    radii = np.array([0.99, 1, 1.01]) / plane.kpc_per_arcsec
    deflections = TNFW().derivatives(radii, 0 * radii, **kwargs)[0]
    scale_radius = plane.solve_scale_radius(deflections[1], radii[1], np.log10(concentration))
    assert plane.compute_m200(scale_radius, concentration) == pytest.approx(m200, rel=0.01)
    slope = 2 - np.log(deflections[2] / deflections[0]) / np.log(radii[2] / radii[0])
    assert plane.compute_mass_and_slope(scale_radius, np.log10(concentration))[1] == pytest.approx(slope, abs=0.01)


@pytest.mark.parametrize("redshift", [0.1, Z_LENS, 0.8])
def test_two_plane_rays_match_lenstronomy(redshift):
    parameters = np.array([*TRUE_KWARGS[0].values(), *TRUE_KWARGS[1].values(), 0, 0, 0, 0])
    mass = MassModel(parameters, parameters, np.ones(12)).add_halo(np.array(APPARENT_POSITION), 0.05)
    mass = set_halo_redshift(convert_to_nfw(mass, 0, Z_LENS, Z_SOURCE), 0, redshift)
    _, halo_kwargs = describe_nfw_halo(mass, 0, mass.nfw_halos.compute_centres(mass)[0])
    shear_kwargs = TRUE_KWARGS[1] | {"ra_0": CENTRE["center_x"], "dec_0": CENTRE["center_y"]}
    positions = np.random.default_rng(0).normal(APPARENT_POSITION, 0.3, (200, 2)).T
    expected = build_lens_model(redshift).ray_shooting(*positions, [TRUE_KWARGS[0], shear_kwargs, halo_kwargs])
    np.testing.assert_allclose(mass.shoot_rays(positions) + mass.shear_offset[:, None], expected, atol=3e-5)


def test_halo_behind_the_lens_is_recovered(halo_scan):
    (halo,) = halo_scan[0].candidates
    assert halo.detected and halo.profile == "nfw" and not halo.upper_limits95
    np.testing.assert_allclose([halo.x, halo.y], POSITION, atol=0.06)
    for name, true_value in TRUE_HALO.items():
        lower, median, upper = np.log([halo.intervals68[name][0], getattr(halo, name).mean, halo.intervals68[name][1]])
        assert lower < median < upper and abs(median - np.log(true_value)) < 1.5 * (upper - lower) < 3, name
    assert halo.intervals68["redshift"][0] > Z_LENS + 0.1
    assert "as an NFW halo: log₁₀ M200" in str(halo_scan)


def test_empty_position_gives_upper_limits_below_the_detection_thresholds(limit_scan):
    fit = limit_scan[0]
    (candidate,) = fit.candidates
    assert not candidate.detected and candidate.requested_position == POSITION
    column, row = np.round(np.subtract([candidate.column, candidate.row], fit.facts.origin)).astype(int)
    assert 0.2 < candidate.upper_limits95["mass_within_1kpc"] / fit.images["least_mass"][row, column] < 1
    assert 0.005 < candidate.upper_limits95["m200"] / fit.images["least_m200"][row, column] < 1
    assert "95% upper limits" in str(fit)


def test_negative_estimate_does_not_tighten_the_limit():
    assert compute_amplitude_limit(-5.0, 1.0) == compute_amplitude_limit(0.0, 1.0) > 1.95


def test_sensitivity_maps_are_finite_on_the_arcs(limit_scan):
    images = limit_scan[0].images
    arc_mask = images["arcs"] > images["noise"]
    assert arc_mask.sum() > 300 and np.isfinite(images["least_m200"][arc_mask]).all()
    assert (images["least_m200"] > images["least_mass"])[arc_mask].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profile": "NFW2"}, "no halo profile"),
        ({"free_redshift": True}, "needs the profile 'nfw'"),
        ({"position": (1.0, np.nan)}, "two finite numbers"),
        ({"position": "12"}, "two finite numbers"),
        ({"position": (40, 35)}, "outside the fitted region"),
    ],
)
def test_invalid_options_are_rejected(smooth_fit, options, message):
    with pytest.raises(InputError, match=message):
        lensing.scan(smooth_fit, threads=1, **options)


def test_nfw_profile_needs_redshifts(smooth_fit):
    with pytest.raises(InputError, match="needs z_lens and z_source"):
        lensing.scan(replace(smooth_fit, facts=replace(smooth_fit.facts, z_source=None)), profile="nfw", threads=1)


def test_command_does_not_resume_a_scan_with_other_options(limit_scan, cli, tmp_path):
    arguments = "lens", "scan", limit_scan.path, "-o", tmp_path / "scan.h5", "--position"
    assert "no detection at (-0.80″, -0.70″)" in cli(*arguments, "-0.8", "-0.7").stdout
    cli(*arguments, "0.8", "0.7", status=2)
    assert "option of `lens scan`" in cli("lens", "fit", "lens.fits", "--profile", "nfw", status=2).stderr


def test_lenstronomy_renders_the_model_with_two_planes(halo_scan):
    from lenstronomy.Util.class_creator import create_image_model

    fit = halo_scan[0]
    export = fit.to_lenstronomy_model()
    assert export["kwargs_model"]["lens_model_list"][-1] == "TNFW" and export["kwargs_model"]["multi_plane"]
    model = create_image_model(*(export[f"kwargs_{name}"] for name in ("data", "psf", "numerics", "model")))
    difference = (model.image(**export["kwargs_params"]) - fit.images["model"])[fit.images["used"]]
    assert abs(difference).max() < 0.01 * np.nanmax(fit.images["model"])
    caustic = fit.lens.ray_shooting(*fit.images["critical_curve"])
    np.testing.assert_allclose(caustic, fit.images["caustic"], atol=1e-3)
    assert fit.to_dict()["lenstronomy"]["lens_redshift_list"] == export["kwargs_model"]["lens_redshift_list"]


def test_exports_that_cannot_describe_the_halo_are_refused(halo_scan, tmp_path):
    with pytest.raises(InputError, match="outside the lens plane"):
        halo_scan[0].to_lenstronomy()
    with pytest.raises(InputError, match="truncated NFW"):
        halo_scan[0].write_coolest(tmp_path)
    with pytest.raises(InputError, match="truncated NFW"):
        lensing.scan("absent.fits", profile="nfw", exports=lensing.FitExports(coolest_directory=tmp_path))


def test_table_and_report_have_the_follow_up_results(halo_scan, limit_scan):
    from halfmode.report.fit_pages import _format_candidate_row

    table, (halo,), (candidate,) = halo_scan.to_table(), halo_scan[0].candidates, limit_scan[0].candidates
    assert table["subhalo1_m200_upper68"].unit == "solMass" and table["subhalo1_redshift"][0] == halo.redshift.mean
    assert limit_scan.to_table()["m200_limit95"][0] == candidate.upper_limits95["m200"]
    assert "redshift" in _format_candidate_row(halo)[-1] and "upper limits" in _format_candidate_row(candidate)[-1]
