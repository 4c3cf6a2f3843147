"""Training and calibration, at sizes that run in seconds."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from astropy.io import fits
from test_sources import write_cosmos

from halfmode import InputError, lensing
from halfmode.inference import devices
from halfmode.inference.bias_correction import GROUP_SIZE
from halfmode.inference.grid_posterior import interpolate_rows
from halfmode.lensing.ratio_estimation.out_of_distribution import FALSE_POSITIVE_RATE
from halfmode.lensing.ratio_estimation.training_data import GroupedSimulator
from halfmode.lensing.ratio_estimation.validation import build_evaluation_config, select_held_out_sources
from halfmode.lensing.simulation.sources.catalogues import read_catalogue
from halfmode.runtime.workers import Workers

SMALL_IMAGES = {"instrument.pixels": 32, "instrument.pixel_scale": 0.25, "subhalos.count": {"integers": [0, 9]}}
FAST_TRAINING = {"training.batch_size": 32, "training.validation_images": 40}
# The Einstein radius is strongly constrained, so a few thousand training images suffice.
EINSTEIN_RADIUS_TASK = (
    SMALL_IMAGES | FAST_TRAINING | {"infer": ["lens.theta_E"], "lens.theta_E": {"uniform": [1.5, 3]}, "gamma": 2}
)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "model"
    overrides = EINSTEIN_RADIUS_TASK | {"training.validation_images": 200, "training.hardening": 2}
    lensing.train("zhang2022", directory, views=2500, overrides=overrides, threads=1)
    return directory


def test_trained_model_recovers_inferred_parameter(model_directory):
    lens_model = lensing.load_model(model_directory)
    assert lens_model.card["scores"]["information"] > 0.7
    assert (lens_model.card["seed"], lens_model.card["history"]["views"]) == (0, 2528)
    assert sorted(path.name for path in model_directory.iterdir()) == ["model.json", "weights.safetensors"]
    simulation = lensing.Simulator(lens_model.config, seed=5).run(range(30), {"lens.theta_E": 2.0})
    assert lensing.infer(model_directory, simulation).combined["lens.theta_E"].mean == pytest.approx(2.0, abs=0.1)
    result = lensing.check(model_directory, n=30, sizes=[4], wrong_assumptions=False)
    scores, worst_row = result.overall(4), result.get_worst_row(4)
    assert worst_row.scores["coverage68"].value == min(row.scores["coverage68"].value for row in result.rows)
    assert f"{worst_row.scores['coverage68']:.2f} at lens.theta_E = {worst_row.truth['lens.theta_E']:.3g}" in str(
        result
    )
    assert scores["rmse"].value < 0.1  # the prior's is 0.43
    assert 0.55 < scores["coverage68"].value < 0.9


def test_continued_training_starts_from_stored_weights_on_new_images(model_directory, tmp_path, cli):
    initial = lensing.load_model(model_directory)
    options = [f"--set={key}={json.dumps(value).replace(':', ' =')}" for key, value in EINSTEIN_RADIUS_TASK.items()]
    arguments = "lens", "train", "zhang2022", "--views", 64, "--from", model_directory, "--threads", 1, *options
    cli(*arguments, "-o", tmp_path / "m", "--report", tmp_path / "loss.html", "--set", "training.learning_rate=1e-4")
    card = lensing.load_model(tmp_path / "m").card
    assert card["history"]["validations"][-1][1] < -0.5  # an untrained network's loss is 0
    assert card["first_image"] == initial.card["first_image"] + initial.card["history"]["views"]
    assert card["initial_model"]["weights_sha256"] == initial.card["weights_sha256"]
    assert "data:image/png" in (tmp_path / "loss.html").read_text()
    assert "has 'arcs'" in cli(*arguments, "-o", tmp_path / "n", "--set", "training.encoder=ring", status=2).stderr


def test_trained_model_has_low_false_positive_rate_and_inflates_posterior_for_bias(model_directory, tmp_path):
    lens_model = lensing.load_model(model_directory)
    simulator = lensing.Simulator(build_evaluation_config(lens_model.config), seed=5)
    result = lensing.infer(lens_model, simulator.run(range(400), {"lens.theta_E": 2.0}), tmp_path / "r.h5")
    assert result.flagged.mean() < 4 * FALSE_POSITIVE_RATE
    scaled_evaluation = lens_model.evaluate(1000 * simulator.run(range(8)).images, {})
    assert lens_model.reference.find_outliers(scaled_evaluation.statistics).any(1).all()
    unbiased = replace(result, record={**result.record, "calibrated_on": np.inf})
    inflated_std, uninflated_std = (
        item.combined["lens.theta_E"].std for item in (lensing.load_result(tmp_path / "r.h5"), unbiased)
    )
    assert (inflated_std / uninflated_std) ** 2 == pytest.approx(
        1 + (~result.flagged).sum() / lens_model.calibrated_on, rel=0.05
    )
    assert inflated_std > 1.3 * uninflated_std


def test_copied_model_gives_same_posterior_in_subprocess(model_directory, tmp_path):
    data = lensing.simulate(lensing.load_model(model_directory).config, 5, tmp_path / "x.h5")
    shutil.copytree(model_directory, tmp_path / "moved")
    command = [
        sys.executable,
        "-c",
        "from halfmode.cli import main; main()",
        "lens",
        "infer",
        "moved",
        "x.h5",
        "--json",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(process.stdout)["combined"]["lens.theta_E"]["mean"] == pytest.approx(
        lensing.infer(model_directory, data).combined["lens.theta_E"].mean, abs=1e-5
    )


def test_load_model_rejects_corrupt_newer_or_unknown_model(model_directory, tmp_path):
    shutil.copytree(model_directory, tmp_path / "m")
    (tmp_path / "m" / "weights.safetensors").write_bytes(b"\x80\x04cos\nsystem\n.")
    with pytest.raises(InputError, match="damaged"):
        lensing.load_model(tmp_path / "m")
    card = json.loads((model_directory / "model.json").read_text())
    (tmp_path / "m" / "model.json").write_text(json.dumps(card | {"format_version": 99}))
    with pytest.raises(InputError, match="upgrade halfmode"):
        lensing.load_model(tmp_path / "m")
    with pytest.raises(InputError, match="did you mean 'zhang2022'"):
        lensing.load_model("zhang2023")


def test_interrupted_training_resumes_to_identical_weights(tmp_path, interrupt_training):
    options = {"views": 320, "overrides": EINSTEIN_RADIUS_TASK, "threads": 1}
    uninterrupted = lensing.train("zhang2022", tmp_path / "a", **options)
    with interrupt_training(lambda run: run.history.step_count == 6):
        lensing.train("zhang2022", tmp_path / "b", **options)
    with pytest.raises(InputError, match="unfinished training"):
        lensing.load_model(tmp_path / "b")
    for _ in range(2):
        assert (
            lensing.train("zhang2022", tmp_path / "b", **options).card["weights_sha256"]
            == uninterrupted.card["weights_sha256"]
        )
    with pytest.raises(InputError, match="different seed"):
        lensing.train("zhang2022", tmp_path / "b", seed=1, **options)


@pytest.mark.parametrize(
    "overrides",
    [
        {"training.recipe": "paper"},
        {"training.encoder": "compact"},
        {"training.encoder": "ring", "infer": ["gamma", "lens.theta_E"], "gamma": {"uniform": [1.5, 2.5]}},
    ],
    ids=["paper", "compact", "two parameters"],
)
def test_each_training_variant_trains_and_validates(tmp_path, overrides):
    trained = lensing.train("zhang2022", tmp_path / "m", views=96, overrides=EINSTEIN_RADIUS_TASK | overrides)
    result = lensing.infer(trained, lensing.Simulator(trained.config).run(range(6)))
    assert result.log_ratio.shape == (6, *[181 if len(result.axes) == 1 else 33] * len(result.axes))
    prior_mean = np.exp(result.log_ratio[~result.flagged]).reshape((~result.flagged).sum(), -1).mean(1)
    np.testing.assert_allclose(prior_mean, 1, atol=0.05)
    check_result = lensing.check(trained, n=8, sizes=[2], wrong_assumptions=False)
    for name, prior in trained.targets.priors.items():
        assert 0 < check_result.overall(2, name)["rmse"].value < np.ptp(prior.bounds)


def test_training_and_check_use_disjoint_galaxies(tmp_path):
    cosmos = write_cosmos(tmp_path / "cosmos", 120)
    records = read_catalogue(cosmos, lensing.load_config("zhang2022").galaxies)
    held_out = {record.key for record in records if record.split == "test"}
    dataset = lensing.simulate("zhang2022", 700, tmp_path / "x.h5", sources=cosmos, overrides=SMALL_IMAGES)
    assert held_out and held_out <= set(dataset.read().galaxies)
    overrides = FAST_TRAINING | {
        "training.encoder": "compact"
    }  # the default is slow on these uniform stamps: all pixels tie
    for trained in (
        lensing.train("zhang2022", tmp_path / "a", sources=cosmos, views=64, overrides=SMALL_IMAGES | overrides),
        lensing.train(tmp_path / "x.h5", tmp_path / "b", views=64, overrides=overrides),
    ):
        assert {record.key for record in select_held_out_sources(trained, cosmos, trained.config)} == held_out
    with pytest.raises(InputError, match="already simulated"):
        lensing.train(dataset, tmp_path / "c", overrides={"z_lens": 0.2})


def test_groups_have_only_source_and_slope_in_common():
    overrides = {"galaxies.images_per_made_galaxy": GROUP_SIZE}
    samples, scenes = GroupedSimulator("slacs", overrides=overrides).scenes(range(2 * GROUP_SIZE))

    def count_distinct(values):
        return [len(set(values[:GROUP_SIZE])), len(set(values))]

    for shared in (samples["gamma"], samples["source.magnitude"], [id(stamp) for stamp in scenes.stamps]):
        assert count_distinct(shared) == [1, 2]
    for independent_key in ("lens.e1", "source.angle", "line_of_sight.amplitude"):
        assert count_distinct(samples[independent_key]) == [GROUP_SIZE, 2 * GROUP_SIZE]


def test_correction_reduces_per_source_bias(model_directory):
    trained = lensing.load_model(model_directory)
    simulator = GroupedSimulator(trained.config, seed=5, overrides={"galaxies.images_per_made_galaxy": GROUP_SIZE})
    simulation = simulator.run(range(30 * GROUP_SIZE))

    output = trained.examine(simulation.images, simulation.parameters)

    def compute_group_bias(log_ratio):
        """Return the mean square of each group's mean score at the true value, in units of the group's variance."""
        scores = interpolate_rows(trained.axes, log_ratio, simulation.parameters["lens.theta_E"][:, None], 0).reshape(
            -1, GROUP_SIZE
        )
        return np.mean(scores.mean(1) ** 2 / scores.var(1))

    assert compute_group_bias(trained.corrected(output.log_ratio, output.features).numpy()) < 0.7 * compute_group_bias(
        output.log_ratio.numpy()
    )


def test_model_stores_its_psf_file(tmp_path):
    fits.writeto(tmp_path / "psf.fits", np.outer([1.0, 4, 1], [1, 4, 1]))
    lensing.train(
        "zhang2022",
        tmp_path / "m",
        views=64,
        overrides=EINSTEIN_RADIUS_TASK | {"instrument.psf_file": str(tmp_path / "psf.fits")},
    )
    (tmp_path / "psf.fits").unlink()
    assert lensing.check(tmp_path / "m", n=20, sizes=[5]).images == 120


def test_peak_memory_does_not_scale_with_dataset_size(tmp_path):
    def measure_peak_memory(n):
        data, test_data = (
            lensing.simulate("zhang2022", n, tmp_path / f"{n}-{seed}.h5", overrides={"subhalos.count": 0}, seed=seed)
            for seed in range(2)
        )
        tracemalloc.start()
        trained = lensing.train(
            data, tmp_path / f"m{n}", views=64, threads=1, overrides=FAST_TRAINING | {"training.turns": False}
        )
        lensing.infer(trained, test_data, threads=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(200)  # imports and caches
    assert measure_peak_memory(1500) - measure_peak_memory(300) < 0.25 * 1200 * 40_000


def test_time_budget_includes_calibration(tmp_path, monkeypatch):
    """Uses a fake clock that advances only during simulation, at 20 images per second."""
    clock, run = [0.0], lensing.Simulator.run

    def run_with_delay(simulator, indices, *arguments, **options):
        clock[0] += len(indices) / 20
        return run(simulator, indices, *arguments, **options)

    monkeypatch.setattr(lensing.Simulator, "run", run_with_delay)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    overrides = SMALL_IMAGES | {"training.repeats": 1, "training.turns": False}
    trained = lensing.train("zhang2022", tmp_path / "m", minutes=4, overrides=overrides, threads=1)
    assert 0.9 * 240 < clock[0] < 1.02 * 240
    assert trained.card["history"]["seconds"] > 0.6 * 240
    assert trained.card["scores"]["images"] >= 250


def test_first_linear_solve_is_serialised(monkeypatch):
    """On a GPU the first call loads a library, and torch fails if a second thread calls it concurrently."""
    calls, second_call, original_solve = [], threading.Event(), torch.linalg.solve

    def solve_with_delay(*arguments):
        calls.append("start")
        if len(calls) == 1:
            second_call.wait(0.2)
        second_call.set()
        calls.append("end")
        return original_solve(*arguments)

    monkeypatch.setattr(torch.linalg, "solve", solve_with_delay)
    devices._initialise_linalg.cache_clear()
    solutions = Workers(4).map(
        lambda k: devices.solve_linear_system(2 * torch.eye(1), k * torch.ones(1)).item(), range(4)
    )
    assert list(solutions) == [0, 0.5, 1, 1.5]
    assert calls[:2] == ["start", "end"]


def test_train_and_check_reject_ineffective_overrides(model_directory, tmp_path):
    data = lensing.simulate("zhang2022", 2, tmp_path / "x.h5", overrides=SMALL_IMAGES | {"subhalos.profile": "nfw"})
    with pytest.raises(InputError, match="gamma is to be inferred, but has no effect"):
        lensing.train(data, tmp_path / "m")
    for call in (partial(lensing.train, "zhang2022", tmp_path / "m"), partial(lensing.check, model_directory)):
        with pytest.raises(InputError, match="has no effect without real galaxies"):
            call(overrides={"galaxies.faintest": 22})


def test_train_command_explains_invalid_config(tmp_path, cli):
    assert "has no effect" in cli("lens", "train", "zhang2022-nfw", "-o", tmp_path / "m", status=2).stderr
    assert "needs a prior" in cli("lens", "train", "zhang2022", "-o", tmp_path, "--set", "gamma=2", status=2).stderr
    assert "positive number" in cli("lens", "train", "zhang2022", "-o", tmp_path / "m", "--minutes", 0, status=2).stderr
