"""Seeded images and stored lens fits of format version 1. The expected values were written by that release."""

import json
from pathlib import Path

import numpy as np
import pytest

import halfmode
from halfmode import lensing
from halfmode.lensing.simulation import planes

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
PRESET_NAMES = sorted(json.loads((FIXTURES / "seeded-images.json").read_text()))


def read_fixture(name):
    return json.loads((FIXTURES / name).read_text())


def summarise_seeded_images(preset_name):
    """Random projections of three images, which depend on every pixel and tolerate rounding differences."""
    simulation = lensing.Simulator(preset_name, seed=11).run([0, 1, 7])
    pixels = np.nan_to_num(simulation.images).reshape(3, -1).astype(float)
    directions = np.random.default_rng(0).normal(size=(pixels.shape[1], 4))
    return {
        "projections": (pixels @ directions / np.linalg.norm(pixels, axis=1, keepdims=True)).tolist(),
        "masked_pixel_counts": np.isnan(simulation.images).sum((1, 2)).tolist(),
        "parameters": {name: values.tolist() for name, values in simulation.parameters.items()},
    }


def assert_contains(actual, expected):
    """Every key of `expected` is in `actual` with the same value. Later releases may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def cancel_wdm_redshift_term(monkeypatch):
    """Divide out the redshift term of Bose et al. 2016, which that release omitted from warm halos' concentrations."""
    build_planes = planes._build_planes

    def build_planes_without_term(*arguments):
        records = build_planes(*arguments)
        assert (records["half_mode_mass"] > 0).all()
        records["concentration_factor"] /= (1 + records["z"]) ** (0.026 * records["z"] - 0.04)
        return records

    monkeypatch.setattr(planes, "_build_planes", build_planes_without_term)


@pytest.mark.parametrize("preset_name", PRESET_NAMES)
def test_seeded_images_match_the_release(preset_name, monkeypatch):
    if preset_name == "mass-function":  # the only preset with warm dark matter
        cancel_wdm_redshift_term(monkeypatch)
    actual, expected = summarise_seeded_images(preset_name), read_fixture("seeded-images.json")[preset_name]
    np.testing.assert_allclose(actual["projections"], expected["projections"], atol=1e-3)
    assert actual["masked_pixel_counts"] == expected["masked_pixel_counts"]
    for name, values in expected["parameters"].items():
        np.testing.assert_allclose(actual["parameters"][name], values, rtol=1e-9, err_msg=name)


def test_stored_scan_opens_with_all_its_values():
    scans = lensing.load_fits(FIXTURES / "lens-scan.h5")
    assert_contains(json.loads(json.dumps(scans.to_dict())), read_fixture("lens-scan.json"))
    assert {"data", "model", "source", "significance", "least_mass"} <= set(scans[1].images)


def test_stored_fits_scan_to_the_stored_candidate():
    expected = lensing.load_fits(FIXTURES / "lens-scan.h5")[1].candidates[0]
    actual = lensing.scan(FIXTURES / "lens-fits.h5", threads=1)[1].candidates[0]
    assert np.hypot(actual.x - expected.x, actual.y - expected.y) < expected.place_error
    assert actual.delta_log_evidence == pytest.approx(expected.delta_log_evidence, abs=4)
    assert actual.false_alarm_probability == pytest.approx(expected.false_alarm_probability, rel=0.5)


def test_stored_fits_give_the_stored_population_result():
    expected = lensing.load_result(FIXTURES / "population-result.h5")
    actual = lensing.infer("mass-function", FIXTURES / "lens-fits.h5", threads=1)
    assert np.ptp(expected.log_ratio) > 0.5
    np.testing.assert_allclose(actual.log_ratio, expected.log_ratio, rtol=0.03, atol=0.05)


def test_stored_population_result_gives_the_stored_mass_likelihood():
    log_likelihood = halfmode.limit(FIXTURES / "population-result.h5").log_likelihood
    expected = read_fixture("population-limit.json")["log_likelihood"]
    np.testing.assert_allclose(log_likelihood - log_likelihood.max(), expected, atol=0.002)
