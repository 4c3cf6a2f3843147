import json
import statistics

import pytest

from halfmode import InputError, galaxies
from halfmode.galaxies.predictor.validation import BASELINE_FLOW, IMAGE_FLOW
from halfmode.report.html import write_page
from halfmode.studies.demo import run_galaxy_demo
from halfmode.studies.filipp2025 import reproduce_filipp2025

FLOWS = IMAGE_FLOW, BASELINE_FLOW
FAST_OVERRIDES = {"pixels": 32, "pixel_kpc": 3.0, "train.baseline_steps": 5, "train.batch_size": 8, "train.epochs": 1}


def test_dreams_directory_produces_table_and_both_figures(tmp_path):
    suite = galaxies.write_stand_in(tmp_path / "dreams", 14, overrides={"particles": 300})
    result = reproduce_filipp2025(
        tmp_path / "out", suite=suite, recipe="default", views=2, overrides=FAST_OVERRIDES, threads=1
    )
    stored = json.loads((tmp_path / "out/table1.json").read_text())
    # The table must summarise the per-image scores of the stored model, which are recomputed here.
    check = galaxies.check(tmp_path / "out/model", tmp_path / "out/data.h5", threads=1)
    for metric, average in (("rmse", statistics.median), ("pqmass_chi2", statistics.mean)):
        with_image, without_image = (scores[metric].ravel().tolist() for scores in map(check.per_image.get, FLOWS))
        assert with_image != without_image
        for flow, values in zip(FLOWS, (with_image, without_image), strict=True):
            expected = {"value": average(values), "std": statistics.pstdev(values)}
            assert stored["table1"][metric][flow] == pytest.approx(expected, rel=1e-4)
    assert "stand-in, not DREAMS" in str(result) and "stand-in, not DREAMS" in stored["caveat"]
    for name in ("figure2.png", "figure3.png"):
        assert (tmp_path / "out" / name).read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "out/report.html").read_text().count("<img") == 4
    (tmp_path / "out/figure2.png").write_text("edited")
    (tmp_path / "out/figure3.png").unlink()
    reproduce_filipp2025(tmp_path / "out", suite=suite, recipe="default", views=2, overrides=FAST_OVERRIDES, threads=1)
    assert (tmp_path / "out/figure2.png").read_text() == "edited"
    assert (tmp_path / "out/figure3.png").exists()
    with pytest.raises(InputError, match="different views"):
        reproduce_filipp2025(tmp_path / "out", suite=suite, recipe="default", views=3, overrides=FAST_OVERRIDES)


def test_box_reproduction_states_how_its_sample_differs_from_dreams(real_data, tmp_path):
    overrides = {**FAST_OVERRIDES, "oversampling": 1, "host_mass_range": [1e12, 4e12]}
    suite = real_data / "halos/tng100_hosts.h5"
    result = reproduce_filipp2025(
        tmp_path, suite=suite, recipe="default", galaxy_count=12, views=1, overrides=overrides, threads=1
    )
    assert "not DREAMS" in result.caveat and "12 hosts of TNG100-1" in result.caveat and "thinning" in result.caveat
    assert "catalogue-rendered" in result.check.heading and "on a cosmological box" in result.page.read_text()


def test_misspelt_key_or_foreign_file_is_rejected_before_build(tmp_path):
    with pytest.raises(InputError, match="did you mean 'epochs'"):
        reproduce_filipp2025(tmp_path, overrides={"train.epoch": 1})
    (tmp_path / "report.html").write_text("user content")
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match=r"report\.html exists"):
        reproduce_filipp2025(tmp_path)
    assert not (tmp_path / "data.h5").exists()


def test_demo_prediction_is_consistent_with_true_subhalo_count(tmp_path):
    demo = run_galaxy_demo(tmp_path, threads=1)
    (prediction,) = demo.to_dict()["predictions"]
    assert 0.4 < demo.fit.counts.sum() / prediction["subhalos"]["median"] < 2.5
    write_page(tmp_path / "demo.html", "Demo", str(demo), demo.build_sections())
    assert "stand-in, not DREAMS" in (tmp_path / "demo.html").read_text()


def test_insufficient_galaxy_count_is_rejected_before_training(tmp_path):
    with pytest.raises(InputError, match="at least 12"):
        reproduce_filipp2025(tmp_path, galaxy_count=11, views=1, overrides={"pixels": 16, "stand_in.particles": 500})
    assert not (tmp_path / "model").exists()
