"""`lens infer` applies the misspecification tests of `limit` to every population result."""

import json
from dataclasses import replace

import numpy as np
import pytest

from halfmode import write_report
from halfmode.inference.grid_posterior import SharedSystematics
from halfmode.lensing import LensResult, load_result
from halfmode.physics.mass_function import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY

LENS_COUNT = 20
OTHER_KEYS = [INVERSE_MASS_KEY, "gamma", "subhalos.collapsed_fraction"]


def build_result(keys, log10_density=-1.5, chi2=1.0):
    """Build a synthetic result on the axes `keys`, with independent Gaussian likelihoods."""
    axes = {key: np.linspace(-3, 0, 22) if key == SURFACE_DENSITY_KEY else np.linspace(0, 1, 21) for key in keys}
    grids = zip(keys, np.meshgrid(*axes.values(), indexing="ij"), strict=True)
    surface = sum(-2 * (grid - (log10_density if key == SURFACE_DENSITY_KEY else 0.5)) ** 2 for key, grid in grids)
    log_ratio = np.stack([surface] * LENS_COUNT)
    return LensResult(
        axes,
        0 * surface,
        log_ratio,
        [f"lens {index}" for index in range(LENS_COUNT)],
        [""] * LENS_COUNT,
        np.zeros(LENS_COUNT, bool),
        {"chi2": np.full(LENS_COUNT, chi2)},
        {"model": "synthetic", "sample_p_value": 0.5, "log_evidence": 10.0},
        shared=SharedSystematics({}, log_ratio),
    )


@pytest.mark.parametrize("keys", [*([SURFACE_DENSITY_KEY, key] for key in OTHER_KEYS), ["gamma"]], ids=str)
def test_poor_fits_withhold_every_parameter(keys, tmp_path):
    assert build_result(keys).combined[keys[-1]].mean == pytest.approx(0.5, abs=0.01)
    build_result(keys, chi2=1.25).save(tmp_path / "result.h5")
    result = load_result(tmp_path / "result.h5")
    assert str(result).startswith("No result:") and "χ² of 1.25" in str(result) and "evidence" not in str(result)
    values = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert "χ² of 1.25" in values["misspecification"]
    for key in keys:
        assert (values["combined"][key]["status"], values["combined"][key]["mean"]) == ("misspecified", None)
        assert np.isnan(result.to_table()[f"{key}_mean"]).all()


@pytest.mark.parametrize("other_keys", [[], *([key] for key in OTHER_KEYS)], ids=str)
@pytest.mark.parametrize(("log10_density", "message"), [(0.5, "above the upper"), (-3.5, "below the lower")])
def test_abundance_outside_grid_is_detected_in_any_axis_order(other_keys, log10_density, message):
    for keys in ([SURFACE_DENSITY_KEY, *other_keys], [*other_keys, SURFACE_DENSITY_KEY]):
        assert build_result(keys).misspecification is None
        if other_keys != [INVERSE_MASS_KEY] or log10_density > 0:  # the warmest particle must also fit best
            assert message in build_result(keys, log10_density).misspecification


def test_flagged_lenses_are_not_tested():
    result = build_result(["gamma"], chi2=1.25)
    result.known["chi2"][:5] = 1.0
    assert replace(result, reasons=[""] * 5 + ["poor fit"] * 15).misspecification is None


def test_report_states_the_failed_test(tmp_path):
    write_report(build_result([SURFACE_DENSITY_KEY, "gamma"], chi2=1.25), tmp_path / "page.html")
    assert "No result: these lenses have unmodelled structure" in (tmp_path / "page.html").read_text()
