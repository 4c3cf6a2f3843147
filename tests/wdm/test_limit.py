"""The particle-mass limit, mostly on Gaussian likelihoods with an analytic solution."""

import json
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from scipy import stats

import halfmode
from halfmode import InputError, galaxies
from halfmode.inference.grid_posterior import SharedSystematics
from halfmode.lensing import LensResult, load_config
from halfmode.physics.field_halos import LINE_OF_SIGHT_KEY
from halfmode.physics.mass_function import compute_expected_count
from halfmode.wdm import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY, lens_galaxies
from halfmode.wdm.abundance_budget import ABUNDANCE_BUDGET
from halfmode.wdm.likelihood import DensityPriors, compute_hierarchical_log_likelihood
from halfmode.wdm.posterior import average_unresolved_masses, compute_lower_limit_kev
from halfmode.wdm.settings import LIMIT_SETTINGS, LimitSettings
from halfmode.wdm.surface_density import (
    JointAnalysisSettings,
    compute_log10_density_per_amplitude,
    compute_log10_host_scalings,
    compute_matched_amplitude,
    compute_projected_overdensity,
    shift_surface_density,
)

AXES = {SURFACE_DENSITY_KEY: np.linspace(-4.6, 1.4, 61), INVERSE_MASS_KEY: np.linspace(0, 0.7, 29)}
MASS_COEFFICIENT, NOISE_STD, HOST_SCATTER = -3.0, 0.3, 0.2


def simulate_gaussian_lenses(lens_count, mass_coefficient=MASS_COEFFICIENT):
    """Return measurements of y = log10 Σ + `mass_coefficient` / M with Gaussian noise, and their `LensResult`."""
    measurements = np.random.default_rng(lens_count).normal(-1.6, np.hypot(NOISE_STD, HOST_SCATTER), lens_count)
    expected = AXES[SURFACE_DENSITY_KEY][:, None] + mass_coefficient * AXES[INVERSE_MASS_KEY]
    log_ratio = (-0.5 * ((measurements[:, None, None] - expected) / NOISE_STD) ** 2).astype("f4")
    lens_metadata = {
        "z_lens": np.full(lens_count, 0.5),
        "z_source": np.full(lens_count, 2.0),
        "lens.theta_E": np.ones(lens_count),
    }
    record = {
        "model": "toy",
        "sample_p_value": 0.5,
        "config": load_config("mass-function", {"subhalos.mass_min": 1e4}).to_dict() | {"line_of_sight": None},
    }
    names = [f"lens {index}" for index in range(lens_count)]
    return measurements, LensResult(
        AXES, 0 * expected, log_ratio, names, [""] * lens_count, np.zeros(lens_count, bool), lens_metadata, record
    )


def compute_analytic_limit(measurements, shared_std):
    std = np.sqrt(shared_std**2 + (NOISE_STD**2 + HOST_SCATTER**2) / len(measurements)) / abs(MASS_COEFFICIENT)
    mean = (measurements.mean() + 1.6) / MASS_COEFFICIENT
    return 1 / stats.truncnorm(-mean / std, (0.7 - mean) / std, mean, std).ppf(0.95)


@pytest.mark.parametrize("lens_count", [1, 100, 10_000])
def test_limit_matches_analytic_solution_with_shared_offset(lens_count):
    measurements, lenses = simulate_gaussian_lenses(lens_count)
    limit = halfmode.limit(lenses, overrides={"population_scatter": [HOST_SCATTER] * 2, "population_mean_sigma": 0.3})
    assert limit.lower_limit_kev_95 == pytest.approx(compute_analytic_limit(measurements, 0.3), rel=3e-3)
    assert limit.lower_limit_kev_95 < 6
    assert limit.prior_limit_kev_95 == pytest.approx(1 / (0.95 * 0.7))


def test_calibration_size_bounds_limit_from_large_sample():
    measurements, lenses = simulate_gaussian_lenses(5000)
    settings = {"population_scatter": [HOST_SCATTER] * 2, "population_mean_sigma": 0.02}
    limit = halfmode.limit(replace(lenses, record=lenses.record | {"calibrated_on": 10}), overrides=settings)
    bias = np.sqrt((NOISE_STD**2 + HOST_SCATTER**2) / 10)
    assert limit.lower_limit_kev_95 == pytest.approx(
        compute_analytic_limit(measurements, np.hypot(0.02, bias)), rel=0.01
    )
    assert not limit.notes and "not measured" in halfmode.limit(lenses).notes[0]


def test_limit_with_image_priors_matches_analytic_solution():
    measurements, lenses = simulate_gaussian_lenses(2000)
    shape = (2000, len(AXES[INVERSE_MASS_KEY]))
    priors = DensityPriors(np.ones(2000, bool), np.full(shape, -1.6), np.full(shape, HOST_SCATTER), np.zeros((2000, 2)))
    log_likelihood = compute_hierarchical_log_likelihood(
        JointAnalysisSettings(offset_sigma=0.15), lenses.log_ratio, AXES[SURFACE_DENSITY_KEY], priors
    )
    assert compute_lower_limit_kev(AXES[INVERSE_MASS_KEY], log_likelihood) == pytest.approx(
        compute_analytic_limit(measurements, 0.15), rel=3e-3
    )


def test_flat_likelihood_gives_no_limit(tmp_path, cli):
    simulate_gaussian_lenses(50, mass_coefficient=0)[1].save(tmp_path / "r.h5")
    assert "add nothing to the prior" in cli("limit", tmp_path / "r.h5", "--report", tmp_path / "p.html").stdout
    assert json.loads(cli("limit", tmp_path / "r.h5", "--json").stdout)["lower_limit_kev_95"] is None


def test_surface_density_shift_is_exact_for_linear_log_ratio():
    grid = np.linspace(-3, -0.5, 33)
    linear_log_ratio = np.broadcast_to(40 * 10 ** grid[:, None], (1, 33, 2))
    for density_shift in (0.02, -0.01):
        np.testing.assert_allclose(
            shift_surface_density(linear_log_ratio, grid, density_shift)[0, :-1, 0],
            40 * (10 ** grid[:-1] + density_shift),
            atol=1e-5,
        )


def test_surface_density_conversion_matches_reference_values():
    settings = JointAnalysisSettings(mass_definition="infall")
    assert compute_projected_overdensity(settings, 0.02) == pytest.approx(4.0, rel=0.02)
    assert compute_projected_overdensity(JointAnalysisSettings(radial_profile="nfw"), 0.02) == pytest.approx(
        22, rel=0.03
    )
    theta_E = 0.02 * 221 / 0.2114  # 0.2114 kpc to an arcsec at z = 0.01
    density = np.log10(88) + compute_log10_density_per_amplitude(settings, 1.2e12, 0.01, theta_E)
    assert 10**density == pytest.approx(2.3e-3, rel=0.04)
    scaled_density = 10 ** (
        density + compute_log10_host_scalings(settings, np.array([1e13]), np.array([0.5]), 1.2e12, 0.0)
    )
    np.testing.assert_allclose(scaled_density[0], [0.0095, 0.048], rtol=0.04)


@pytest.mark.parametrize(("cutoff", "half_mode_mass"), [(2e8, 5e8), (1e9, 1e9), (1e6, 0.0)])
def test_matched_amplitude_is_unbiased_for_any_fitted_cutoff(cutoff, half_mode_mass):
    rng, edges = np.random.default_rng(0), np.logspace(7.75, 11, 16)
    truth = np.log10(
        compute_expected_count(1e8, 1e10, 700, cutoff) / compute_expected_count(1e8, 1e10, 1, half_mode_mass)
    )
    matched_amplitudes, raw_amplitudes = [], []
    for counts in rng.poisson(compute_expected_count(edges[:-1], edges[1:], 700, cutoff), (30, 15)):
        samples = galaxies.fit_counts(counts).posterior.sample(200, rng)
        matched_amplitudes.append(compute_matched_amplitude(*samples.T, half_mode_mass))
        raw_amplitudes.append(samples[:, 0])
    assert np.mean(matched_amplitudes) == pytest.approx(truth, abs=0.015)
    assert np.std(matched_amplitudes) < np.std(raw_amplitudes)


@pytest.fixture
def hosts(tmp_path):
    """A table of three hosts: in the galaxy model's mass range, ten times more massive, and with no image."""
    model = galaxies.load_model("stand-in-lens")
    settings = model.card["request"]["data"]["settings"]
    population = galaxies.StandIn.parse(settings["stand_in"])
    image_settings = {
        key: settings[key]
        for key in ("band", "redshift", "pixels", "pixel_kpc", "oversampling", "psf_fwhm_kpc", "noise")
    }
    galaxies.image(
        galaxies.draw_stars(galaxies.draw_host(population, 0, 99, 0.5), population),
        tmp_path / "g.fits",
        overrides=image_settings,
    )
    (tmp_path / "hosts.csv").write_text("name,host_mass,image\nlens 0,1e13,g.fits\nlens 1,1e14,g.fits\nlens 2,1e13,\n")
    return tmp_path / "hosts.csv"


def test_out_of_range_host_falls_back_to_population_prior(hosts):
    lenses = simulate_gaussian_lenses(5)[1]
    limit = halfmode.limit(lenses, hosts=hosts, galaxy_model="stand-in-lens")
    assert (limit.with_images, list(limit.fallbacks)) == (1, ["lens 1"])
    assert "stand-in, not DREAMS" in str(limit)
    assert "clamped to the galaxy model's training range" in str(limit)
    assert limit.lower_limit_kev_95 != halfmode.limit(lenses).lower_limit_kev_95
    assert (
        halfmode.limit(lenses, hosts=hosts, galaxy_model="stand-in-lens", overrides={"extrapolate": True}).with_images
        == 2
    )
    assert halfmode.limit(lenses, hosts=hosts, galaxy_model="stand-in").with_images == 0


def test_limit_uses_fits_and_names_the_lens_that_falls_back(create_fit, tmp_path, monkeypatch):
    model = galaxies.load_model("tng100")
    stored_fits = [create_fit("lens 2"), create_fit("lens 1", -19), create_fit("lens 0")]
    monkeypatch.setattr(lens_galaxies, "load_fits", lambda _: stored_fits)
    lenses = simulate_gaussian_lenses(3)[1]
    lenses.save(tmp_path / "fits.h5")  # any HDF5 file will do for the mock reader
    limit = halfmode.limit(lenses, hosts=tmp_path / "fits.h5", galaxy_model=model)
    assert (limit.with_images, list(limit.fallbacks)) == (2, ["lens 1"])
    assert limit.settings.offset_sigma == pytest.approx(ABUNDANCE_BUDGET.sigma, abs=0.005)
    assert "catalogue-rendered" in str(limit) and "Population prior for 'lens 1'" in str(limit)
    assert limit.lower_limit_kev_95 != halfmode.limit(lenses).lower_limit_kev_95
    with_path = replace(lenses, record={**lenses.record, "fits": str(tmp_path / "fits.h5")})
    assert halfmode.limit(with_path, galaxy_model=model).lower_limit_kev_95 == limit.lower_limit_kev_95
    with pytest.raises(InputError, match="radial_profile has no effect"):
        halfmode.limit(with_path, galaxy_model=model, overrides={"radial_profile": "nfw"})
    with pytest.raises(InputError, match="cannot read lens fits"):
        halfmode.limit(with_path, galaxy_model="stand-in")
    stored_fits.pop()
    with pytest.raises(InputError, match="no fit of 'lens 0'"):
        halfmode.limit(with_path, galaxy_model=model)


def test_host_image_without_filter_is_rejected(hosts):
    fits.delval(hosts.with_name("g.fits"), "FILTER")
    limit = halfmode.limit(simulate_gaussian_lenses(5)[1], hosts=hosts, galaxy_model="stand-in-lens")
    assert limit.with_images == 0
    assert "has no FILTER" in limit.fallbacks["lens 0"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("name,host_mass\nlens 9,1e13", "no lens is named 'lens 9'"),
        ("name,host_mass\nlens 0,13.1", "give M200 in M☉"),
        ("name,host_mass\nlens 0,1e13\nlens 0,1e13", "listed twice"),
        ("name,host_mass,image\nlens 0,1e13,g.fits", "give --galaxy-model"),
        ("name,host_mass,images\nlens 0,1e13,g.fits", "did you mean 'image'"),
    ],
)
def test_invalid_host_table_raises_input_error(tmp_path, table, message):
    (tmp_path / "hosts.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        halfmode.limit(simulate_gaussian_lenses(3)[1], hosts=tmp_path / "hosts.csv")


def test_limit_is_capped_by_minimum_halo_mass():
    config, inverse_mass_grid = halfmode.lensing.load_config("mass-function"), np.linspace(0, 0.7, 33)
    averaged = average_unresolved_masses(config, inverse_mass_grid, -500 * inverse_mass_grid)
    assert 8 < compute_lower_limit_kev(inverse_mass_grid, averaged) < 10
    assert np.exp(averaged).sum() == pytest.approx(np.exp(-500 * inverse_mass_grid).sum())


def test_warm_sample_reports_interval_bayes_factor_and_abundance(tmp_path, cli):
    measurements, lenses = simulate_gaussian_lenses(200)
    assert not halfmode.limit(lenses).prefers_warm and halfmode.limit(lenses).interval_kev_95 is None
    # Shifting each likelihood by -1.5 dex in Σ corresponds to 1/M = 0.5.
    warm_lenses = replace(lenses, log_ratio=np.roll(lenses.log_ratio, -15, 1))
    warm_lenses.save(tmp_path / "r.h5")
    limit = json.loads(cli("limit", tmp_path / "r.h5", "--json", "--report", tmp_path / "p.html").stdout)
    std = np.hypot(0.4, 0.025) / 3
    mean = 0.5 + (measurements.mean() + 1.6) / MASS_COEFFICIENT
    posterior = stats.truncnorm(-mean / std, (0.7 - mean) / std, mean, std)
    assert limit["interval_kev_95"] == pytest.approx(1 / posterior.ppf([0.975, 0.025]), rel=0.05)
    assert np.log(limit["odds_against_cold"]) == pytest.approx(-np.log(0.7 * posterior.pdf(0)), abs=0.7)
    assert "prefer warm" in (tmp_path / "p.html").read_text() and "halos from 1e4 M☉" in limit["conditions"]
    # ∫ m (m / 1e8)^-0.9 dln m from 4e6 to 4e9 is 7.2e8, and half the critical density is 1.03e9 M☉/kpc².
    abundance = limit["abundance"]
    assert abundance["mass_fraction"]["median"] == pytest.approx(
        0.70 * 10 ** abundance["log10_surface_density"]["median"], 0.05
    )


def test_misspecified_sample_reports_reason_without_limit(tmp_path, cli):
    lenses = simulate_gaussian_lenses(3)[1]
    replace(lenses, record={**lenses.record, "sample_p_value": 0.001}).save(tmp_path / "r.h5")
    output = cli("limit", tmp_path / "r.h5", "--report", tmp_path / "p.html").stdout
    for text in (output, (tmp_path / "p.html").read_text()):
        assert "No limit: as a set" in text
        assert " keV" not in text
    limit = json.loads(cli("limit", tmp_path / "r.h5", "--json").stdout)
    assert (limit["lower_limit_kev_95"], limit["posterior"], limit["line_of_sight"]) == (None, None, {})
    assert limit["reason"] in output


def test_line_of_sight_abundance_is_marginalised_jointly():
    measurements, lenses = simulate_gaussian_lenses(3000)
    shifts = np.array([-1.0, 0.0, 1.0])
    expected = (
        AXES[SURFACE_DENSITY_KEY][:, None]
        + MASS_COEFFICIENT * AXES[INVERSE_MASS_KEY]
        + np.log10(2) * shifts[:, None, None]
    )
    log_ratio = (-0.5 * ((measurements[:, None, None, None] - expected) / NOISE_STD) ** 2).astype("f4")
    systematics = SharedSystematics({LINE_OF_SIGHT_KEY: np.stack([shifts, -0.5 * (shifts / 0.6) ** 2])}, log_ratio)
    settings = {"population_scatter": [HOST_SCATTER] * 2, "population_mean_sigma": 0.3}
    limit = halfmode.limit(replace(lenses, shared=systematics), overrides=settings)
    line_of_sight_std = np.log10(2) * stats.truncnorm(-1 / 0.6, 1 / 0.6, 0, 0.6).std()
    assert limit.lower_limit_kev_95 == pytest.approx(
        compute_analytic_limit(measurements, np.hypot(0.3, line_of_sight_std)), rel=0.02
    )


def test_each_misspecification_test_suppresses_limit():
    lenses = simulate_gaussian_lenses(20)[1]
    assert halfmode.limit(lenses).reason is None
    increasing_log_ratio = np.broadcast_to(
        AXES[SURFACE_DENSITY_KEY][:, None] + MASS_COEFFICIENT * AXES[INVERSE_MASS_KEY], lenses.log_ratio.shape
    )
    for replacements, reason in [
        ({"record": {**lenses.record, "sample_p_value": 0.001}}, "as a set"),
        ({"known": {**lenses.known, "irregularity": np.full(20, 2.2)}}, "irregularity is 2.2 times"),
        ({"known": {**lenses.known, "chi2": np.full(20, 1.25)}}, "χ² of 1.25"),
        ({"known": {**lenses.known, "arcs": np.full(20, 3500)}}, "more detail than the source model resolves"),
        ({"log_ratio": increasing_log_ratio}, "above the upper bound"),
        ({"log_ratio": -increasing_log_ratio}, "below the lower bound"),
    ]:
        result = replace(lenses, **replacements)
        limit = halfmode.limit(result)
        assert limit.lower_limit_kev_95 is None
        assert reason in limit.reason
        assert str(result).startswith(f"No result: {limit.reason}.")


def test_limit_json_records_tuning_constants():
    recorded = halfmode.limit(simulate_gaussian_lenses(3)[1]).to_dict()["tuning"]
    assert LimitSettings(**recorded) == LIMIT_SETTINGS
    assert json.loads(json.dumps(recorded))["max_offset_sigma"] == 4


def test_galaxy_setting_without_galaxy_model_is_rejected():
    with pytest.raises(InputError, match="offset_sigma applies only to galaxy images"):
        halfmode.limit(simulate_gaussian_lenses(3)[1], overrides={"offset_sigma": 0.1})
