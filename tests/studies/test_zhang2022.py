import json

import numpy as np
import pytest
from scipy import stats

import halfmode
from halfmode.studies.zhang2022_page import FIGURE_FILENAMES, PUBLISHED_SLOPES, describe_curve_difference
from halfmode.studies.zhang2022_result import CONCENTRATION_FACTORS, SlopeEstimate


def test_reproduction_matches_published_trends(tmp_path):
    result = halfmode.reproduce("zhang2022", tmp_path, sets=1)
    slopes = {name: np.array([estimate.slope for estimate in curve]) for name, curve in result.curves.items()}
    for curve in slopes.values():
        assert stats.spearmanr(CONCENTRATION_FACTORS, curve).statistic > 0.9
    assert np.mean(slopes["1e7–1e10"] - slopes["1e8–1e10"]) > 0.05
    assert np.median([abs(estimate.slope - true_slope) for true_slope, estimate in result.recovery.items()]) < 0.15
    # 50 subhalos of 1e9 M☉ on average, in a lens with 3.0e12 M☉ inside its Einstein radius.
    assert result.mass_fractions["zhang2022-toy"]["of_einstein_mass"] == pytest.approx(49.5e9 / 3.03e12, rel=0.12)
    assert json.loads((tmp_path / "numbers.json").read_text())["format_version"] == 1
    assert result.page.read_text().count("data:image/png") == 5
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in FIGURE_FILENAMES)
    assert result.page.read_text().count("our slope minus the published one") == 3
    with pytest.raises(FileExistsError):
        halfmode.reproduce("zhang2022", tmp_path)


@pytest.mark.parametrize(("offset", "expected"), [(0.03, "Every point agrees"), (-0.2, "factors of 8, 10.")])
def test_curve_comment_lists_factors_that_differ_from_paper(offset, expected):
    slopes = np.add(PUBLISHED_SLOPES["1e9 toy"], [0] * 8 + [offset] * 2)
    estimates = [SlopeEstimate(slope, slope - 0.02, slope + 0.02, False) for slope in slopes]
    assert expected in describe_curve_difference("1e9 toy", estimates)


@pytest.mark.parametrize("overwrite", [False, True])
def test_retraining_forwards_overwrite_option(tmp_path, monkeypatch, overwrite):
    def train(*_, overwrite=False, **__):
        raise RuntimeError(f"overwrite is {overwrite}")

    monkeypatch.setattr(halfmode.lensing, "train", train)
    with pytest.raises(RuntimeError, match=f"overwrite is {overwrite}"):
        halfmode.reproduce("zhang2022", tmp_path, retrain=True, overwrite=overwrite)
