"""No slope is reported without evidence for subhalos, and an uninformative model is reported as such."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from halfmode import lensing
from halfmode.inference.model_store import set_torch_seed
from halfmode.lensing.data.likelihood_result import MIN_SUBSTRUCTURE_LOG_EVIDENCE
from halfmode.lensing.ratio_estimation.network import MIN_HALO_FREE_MARGIN, SubstructureHead

V1_FIXTURES = Path(__file__).parents[2] / "fixtures" / "v1"
SMALL_IMAGES = {"instrument.pixels": 32, "instrument.pixel_scale": 0.25, "subhalos.count": {"integers": [0, 9]}}
FAST_TRAINING = {"training.batch_size": 32, "training.validation_images": 40, "training.turns": False}
SLOPE_GRID = torch.linspace(-1, 1, 5)


@pytest.mark.parametrize("name", ["zhang2022", "zhang2022-toy", "zhang2022-high-mass", "slacs"])
def test_shipped_model_reports_slope_only_for_lenses_with_halos(name):
    simulator = lensing.Simulator(name, seed=4, overrides={"galaxies.images_per_made_galaxy": 1})
    with_halos, halo_free = (
        lensing.infer(name, simulator.run(range(30), {"gamma": 2.2}, halos=halos)) for halos in (True, False)
    )
    assert (with_halos.combined["gamma"].status, halo_free.combined["gamma"].status) == (
        "measurement",
        "no substructure",
    )
    assert with_halos.log_evidence > 10 and halo_free.log_evidence < -5
    assert "learnt nothing" not in str(with_halos)


def test_no_output_reports_slope_for_halo_free_lenses(tmp_path, cli):
    data = lensing.simulate("zhang2022", 12, tmp_path / "x.h5", overrides={"subhalos.count": 0})
    output_options = "-o", tmp_path / "r.h5", "--report", tmp_path / "p.html"
    output = json.loads(cli("lens", "infer", "zhang2022", data.path, "--json", *output_options).stdout)
    for entry in (output["combined"], *(lens for lens in output["lenses"] if not lens["flagged"])):
        assert set(entry["gamma"].values()) == {None, "no substructure"}
    assert output["log_evidence"] < 0
    stored = lensing.load_result(tmp_path / "r.h5")
    assert stored.to_dict() == output
    assert str(stored).startswith("gamma is not measured: no substructure")
    assert np.isnan([stored.to_table()[f"gamma_{column}"] for column in ("mean", "std", "shift")]).all()
    with h5py.File(tmp_path / "r.h5") as file:
        assert json.loads(file.attrs["record"])["status"] == {"gamma": "no substructure"}
    page = (tmp_path / "p.html").read_text()
    assert "no substructure" in page
    assert "±" not in page + str(stored)


def test_flagged_lenses_do_not_contribute_to_log_evidence():
    simulator = lensing.Simulator("zhang2022", seed=4)
    halo_free = simulator.run(range(5), halos=False).images
    with_halos = simulator.run(range(5, 15), {"gamma": 2.6, "subhalos.count": 400}).images
    noisy = with_halos + np.random.default_rng(0).normal(0, 0.02, with_halos.shape)
    result = lensing.infer("zhang2022", [halo_free, noisy])
    assert result.flagged[5:].all()
    assert result.substructure.sum(0).max() > 10
    assert result.log_evidence == pytest.approx(lensing.infer("zhang2022", halo_free).log_evidence, abs=0.01)


def test_result_without_substructure_test_reports_slope_with_note():
    result = lensing.infer("zhang2022", lensing.Simulator("zhang2022").run(range(8), halos=False))
    field_names = "axes", "log_prior", "log_ratio", "names", "reasons", "on_features_alone", "known", "record"
    untested = lensing.LensResult(*(getattr(result, key) for key in field_names))
    assert np.isfinite(untested.combined["gamma"].mean)
    assert "does not test for substructure" in str(untested)
    assert lensing.load_result(V1_FIXTURES / "lens-result.h5").to_dict()["log_evidence"] is None


@pytest.mark.parametrize("stored", [False, True])
def test_uninformative_model_is_reported_in_every_output(tmp_path, cli, stored):
    overrides = SMALL_IMAGES | {"subhalos.count": 0}
    if stored:
        data = lensing.simulate("zhang2022", 900, tmp_path / "x.h5", overrides=overrides)
        trained = lensing.train(data, tmp_path / "m", views=64, overrides=FAST_TRAINING, threads=1)
    else:
        trained = lensing.train("zhang2022", tmp_path / "m", views=64, overrides=overrides | FAST_TRAINING, threads=1)
    result = lensing.infer(trained, lensing.Simulator(trained.config, seed=1).run(range(20)), tmp_path / "r.h5")
    check_result = lensing.check(trained, n=8, sizes=[2], wrong_assumptions=False)
    for reportable in (trained, check_result, result, lensing.load_result(tmp_path / "r.h5")):
        assert "has learnt nothing" in str(reportable)
        assert reportable.to_dict()["learnt_nothing"] is True
    assert result.no_substructure


def test_second_parameter_is_measured_when_slope_is_not(tmp_path):
    overrides = SMALL_IMAGES | FAST_TRAINING | {"infer": ["lens.theta_E", "gamma"]}
    trained = lensing.train("zhang2022", tmp_path / "m", views=64, overrides=overrides, threads=1)
    output = lensing.infer(trained, lensing.Simulator(trained.config).run(range(6), halos=False)).to_dict()
    assert output["combined"]["gamma"]["status"] == "no substructure"
    assert 2.7 < output["combined"]["lens.theta_E"]["mean"] < 3
    json.dumps(output, allow_nan=False)


def test_substructure_head_recovers_analytic_log_ratio():
    """Halos shift a feature of unit variance by m = 1 + slope / 2, so the log ratio is m x - m² / 2."""
    with set_torch_seed(0):
        head, slopes, noise = SubstructureHead(1, SLOPE_GRID), torch.rand(8000) * 2 - 1, torch.randn(8000, 1)
    head.fit(noise + 1 + slopes[:, None] / 2, noise, slopes)
    x, shift = torch.linspace(-0.5, 1.5, 5)[:, None], 1 + SLOPE_GRID / 2
    np.testing.assert_allclose(head(x[None]).detach()[:, 1:-1], (shift * x - shift**2 / 2)[:, 1:-1], atol=0.2)


@pytest.mark.parametrize("scatter", [0.1, 1, 3])
def test_logit_offset_prevents_accumulation_of_estimation_error(scatter):
    """The head has no signal, and is biased towards halos for the real sources, which are the minority."""
    rng, head, is_real = np.random.default_rng(0), SubstructureHead(1, SLOPE_GRID), np.arange(20_000) < 5000
    logits = rng.normal(0.3 * is_real[:, None], scatter, (len(is_real), len(SLOPE_GRID))).astype("f4")
    head.calibrate_logit_offset(logits, is_real)
    offset_logits = logits[is_real, 0] - head.logit_offset[0].item()
    assert offset_logits.mean() < -0.99 * MIN_HALO_FREE_MARGIN
    for set_size in (1, 5, 50, 500):
        assert np.mean(rng.choice(offset_logits, (2000, set_size)).sum(1) > MIN_SUBSTRUCTURE_LOG_EVIDENCE) < 0.06
