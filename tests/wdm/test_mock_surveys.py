"""Forecasts and coverage tests, on a pool of fitted synthetic lenses and on a stored network."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import halfmode
from halfmode import InputError
from halfmode.wdm import mock_surveys
from halfmode.wdm.mock_surveys import FittedLenses

NETWORK_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "v1" / "two-parameter-model"
# Bright arcs on few pixels are fast to fit and informative.
BRIGHT_ARC_OVERRIDES = {"source.magnitude": 21.0, "instrument.name": "hst-wfc3-f160w", "instrument.pixels": 44}


@pytest.fixture(scope="module")
def fitted_lenses():
    return FittedLenses(halfmode.lensing.load_config("mass-function", BRIGHT_ARC_OVERRIDES), None, 2, 0.5, 0, 1)


@pytest.fixture
def reuse_fitted_lenses(fitted_lenses, monkeypatch):
    monkeypatch.setattr(mock_surveys, "FittedLenses", lambda *arguments: fitted_lenses)


def test_coverage_test_separates_warm_from_cold_and_resumes(reuse_fitted_lenses, tmp_path):
    options = {"surveys": 2, "lenses": 60, "threads": 1}
    cold, warm = (
        halfmode.closed_loop("mass-function", tmp_path / f"{kev}.h5", particle_kev=kev, **options)
        for kev in (np.inf, 1.6)
    )
    # The prior alone also covers 1.6 keV, so the data must move each limit away from the prior's.
    assert warm.limits.max() < warm.prior_limit_kev_95 < cold.limits.min()
    assert (warm.held == 1).all()
    assert (replace(warm, truths=2 * warm.truths).held == 0).all()  # the same limits exclude 0.8 keV
    resumed = halfmode.closed_loop("mass-function", tmp_path / "1.6.h5", particle_kev=1.6, **options)
    np.testing.assert_array_equal(resumed.limits, warm.limits)
    assert warm.plot().axes[0].has_data()


def test_forecast_improves_with_survey_size_and_reports_assumptions(reuse_fitted_lenses, tmp_path, cli):
    options = "--pool", 160, "--size", 10, "--size", 40, "--target-kev", 50, "--report", tmp_path / "f.html"
    forecast = json.loads(cli("forecast", "mass-function", "--json", *options).stdout)
    small_survey, large_survey = forecast["surveys"]
    for kind in ("with galaxy images", "population prior"):
        assert small_survey[kind]["median_kev"] < large_survey[kind]["median_kev"]
        assert forecast["lenses_needed"][kind] is None
    for assumption in ("hst-wfc3-f160w", "5,400 s", "synthetic", "halos from 1e7 M☉"):
        assert assumption in forecast["conditions"] and assumption in (tmp_path / "f.html").read_text()


def test_parameter_forecast_errors_shrink_with_survey_size(cli, tmp_path):
    (config := tmp_path / "c.toml").write_text(
        'preset = "self-interacting"\n' + "".join(f"{key} = {value!r}\n" for key, value in BRIGHT_ARC_OVERRIDES.items())
    )
    options = "--fitted", 1, "--pool", 200, "--size", 10, "--size", 50, "--report", tmp_path / "f.html"
    fix_options = "--fix", "subhalos.collapsed_fraction=0.8", "--fix", "subhalos.log10_surface_density=-1"
    forecast = json.loads(cli("forecast", config, "--json", *options, *fix_options).stdout)
    small_survey, large_survey = forecast["surveys"]
    for name, prior_error in forecast["prior_error"].items():
        assert large_survey["median_error"][name] < small_survey["median_error"][name] < prior_error
    assert small_survey["median_significance"] < large_survey["median_significance"] > 2
    assert "collapsed_fraction = 0.8" in (tmp_path / "f.html").read_text()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("self-interacting", {"fix": {"gamma": 2}}, "gamma is not inferred"),
        ("halo-slope", {"fix": {"gamma": 3}}, "within its prior, 1.1 to 2.9"),
        ("halo-slope", {"particle_kev": 3}, "does not infer the particle mass"),
        ("mass-function", {"fix": {"wdm.inverse_kev": 0.5}}, "with --wdm-kev"),
    ],
)
def test_forecast_rejects_inapplicable_true_values(model, options, message):
    with pytest.raises(InputError, match=message):
        halfmode.forecast(model, **options)


def test_forecast_accepts_trained_model(cli):
    cold, warm = (
        halfmode.forecast(NETWORK_DIRECTORY, pool=40, particle_kev=kev, threads=1).to_dict() for kev in (np.inf, 1.6)
    )
    (cold_survey,), (warm_survey,) = cold["surveys"], warm["surveys"]
    assert cold_survey["population prior"]["median_kev"] > warm_survey["population prior"]["median_kev"]
    with pytest.raises(InputError, match="its own instrument"):
        halfmode.forecast(NETWORK_DIRECTORY, instrument="euclid-vis")
    assert "measures gamma; a limit needs" in cli("forecast", "zhang2022", status=2).stderr
