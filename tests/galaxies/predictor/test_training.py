import json
import shutil
import subprocess
import sys
from functools import partial

import h5py
import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from halfmode import InputError, galaxies
from halfmode.galaxies.counts.likelihoods import compute_count_posterior
from halfmode.galaxies.predictor.dataset import PosteriorSamples
from halfmode.galaxies.predictor.validation import ScoringTargets, compute_scores, select_held_out_galaxies
from halfmode.inference.model_store import CHECKPOINT_FILENAME

FAST_TRAINING = {"views": 160, "overrides": {"baseline_steps": 30, "batch_size": 16}, "threads": 1}


def test_model_records_training_ranges(model, dataset):
    rows = dataset.in_split("train")
    assert model.known.host_mass[1] == dataset.parameters["host_mass"][rows].max()
    assert model.known.wdm_kev[0] == pytest.approx(1 / dataset.parameters["inverse_wdm"][rows].max())
    assert model.known.redshift == (0, 0)
    assert "stand-in, not DREAMS" in str(model)
    assert set(model.to_table()["stage"]) == {"baseline", "image"} == {x.get_title() for x in model.plot().axes}


def test_interrupted_training_resumes_to_identical_weights(model, dataset, tmp_path, interrupt_training):
    train, baseline_checkpoint = (
        partial(galaxies.train, dataset, tmp_path / "m", **FAST_TRAINING),
        tmp_path / "m" / CHECKPOINT_FILENAME,
    )
    with interrupt_training(lambda run: baseline_checkpoint.exists() and run.history.step_count == 6):
        train()
    with pytest.raises(InputError, match="unfinished"):
        galaxies.load_model(tmp_path / "m")
    assert train().card["weights_sha256"] == model.card["weights_sha256"] == train().card["weights_sha256"]
    with pytest.raises(InputError, match="different seed"):
        train(seed=1)


def test_training_identifies_dataset_by_checksum_and_preserves_user_files(model, dataset, tmp_path):
    shutil.copytree(model.folder, tmp_path / "m")
    dataset_copy = shutil.copy(dataset.path, tmp_path / "copy.h5")
    assert galaxies.train(dataset_copy, tmp_path / "m", **FAST_TRAINING).card == model.card
    with h5py.File(dataset_copy, "r+") as file:
        file["images"][3] *= 2
    with pytest.raises(InputError, match=r"different contents\.dataset"):
        galaxies.train(dataset_copy, tmp_path / "m", **FAST_TRAINING)
    (tmp_path / "m" / "image.checkpoint.safetensors").write_text("mine")
    with pytest.raises(InputError, match=r"holds image\.checkpoint"):
        galaxies.train(dataset_copy, tmp_path / "m", overwrite=True, **FAST_TRAINING)
    assert (tmp_path / "m" / "image.checkpoint.safetensors").read_text() == "mine"


def test_samples_are_reproducible_in_another_process_and_directory(model, tmp_path):
    shutil.copytree(model.folder, tmp_path / "moved")
    sample_expression = "m.sample(m.summarise(np.eye(32)[None] * 1e26), 3.0, 4, np.random.default_rng(0)).tolist()"
    code = f"import numpy as np, halfmode.galaxies as g; m = g.load_model('moved'); print({sample_expression})"
    output = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True)
    expected = model.sample(model.summarise(np.eye(32)[None] * 1e26), 3.0, 4, np.random.default_rng(0))
    np.testing.assert_allclose(json.loads(output.stdout), expected, rtol=1e-5)


def test_paper_recipe_trains_on_test_split_and_scores_validation_split(cli, dataset, tmp_path):
    training_options = "--set", "baseline_steps=3", "--set", "batch_size=4", "--views", 12, "--threads", 1
    output = json.loads(
        cli(
            "galaxy", "train", dataset.path, "-o", tmp_path / "m", "--recipe", "paper", *training_options, "--json"
        ).stdout
    )
    assert output["galaxies"] == {"train": 36, "validation": 4}
    assert list(output["stages"]) == ["baseline", "pretraining", "image"]
    paper_model = galaxies.load_model(tmp_path / "m")
    assert paper_model.fit_settings.likelihood == "paper"
    assert sum(weight.numel() for weight in paper_model.network.parameters()) > 11e6
    assert select_held_out_galaxies(paper_model, dataset)[0] == "validation"


def test_check_excludes_training_and_validation_galaxies(cli, model, dataset, tmp_path, small_camera):
    output = json.loads(
        cli(
            "galaxy",
            "check",
            model.folder,
            dataset.path,
            "--json",
            "--threads",
            1,
            "--report",
            tmp_path / "c.html",
        ).stdout
    )
    assert (output["split"], output["galaxies"]) == ("test", 6)
    assert "stand-in, not DREAMS" in (tmp_path / "c.html").read_text()
    settings = {**small_camera, "stand_in.particles": 200}
    larger_dataset = galaxies.build("stand-in", tmp_path / "more.h5", galaxies=45, views=1, overrides=settings)
    assert select_held_out_galaxies(model, larger_dataset)[1].tolist() == [*dataset.in_split("test"), *range(40, 45)]
    with pytest.raises(InputError, match=r"differs from the model's training images in .*pixel_kpc"):
        galaxies.check("stand-in", dataset)


def test_count_log_probability_matches_grid_integral(dataset):
    model, counts = galaxies.load_model("stand-in"), dataset.counts[:6]
    head, contexts = model.conditioned(None, dataset.parameters["inverse_wdm"][:6])
    estimates = []
    for seed in range(12):
        posterior_samples = PosteriorSamples.from_counts(counts, model.fit_settings, "poisson", 500, seed)
        targets = ScoringTargets(counts, posterior_samples, posterior_samples.samples, dataset.truth[:6])
        estimates.append(compute_scores(head, contexts, targets, np.random.default_rng(seed))["log_probability"])
    for row, galaxy_counts in enumerate(counts):
        grid = compute_count_posterior(galaxy_counts, model.fit_settings.bin_edges, model.fit_settings)
        nodes = np.stack(np.meshgrid(*grid.axes.values(), indexing="ij"), -1).reshape(1, -1, 2)
        log_density = head.flow.log_prob(torch.tensor(nodes, dtype=torch.float32), contexts[[row]]).detach().numpy()
        cell_area = np.prod([axis[1] - axis[0] for axis in grid.axes.values()])
        if dataset.truth[row, 1] > 6:  # for a lower cut-off, the flow has support below the grid
            exact = logsumexp(log_density + grid.log_density.ravel()) + np.log(cell_area)
            assert np.mean(estimates, 0)[row] == pytest.approx(exact, abs=0.15)


def test_coverage_drops_with_incorrect_particle_masses(dataset):
    model, inverse_wdm = galaxies.load_model("stand-in"), dataset.parameters["inverse_wdm"]
    posterior_samples = PosteriorSamples.from_counts(dataset.counts, model.fit_settings, "poisson", 500, 0)
    targets, coverages = ScoringTargets(dataset.counts, posterior_samples, posterior_samples.samples, dataset.truth), []
    for assumed_inverse_wdm in (inverse_wdm, 0.59 - inverse_wdm):
        levels = compute_scores(*model.conditioned(None, assumed_inverse_wdm), targets, np.random.default_rng(0))[
            "count_level"
        ]
        coverages.append((levels <= 0.68).mean())
    assert coverages[0] > 0.5 > 0.3 > coverages[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "papr"}, "did you mean 'paper'"),
        ({"views": 0}, "positive"),
        ({"overrides": {"likelihood": "paper"}}, "objective"),
    ],
)
def test_train_rejects_invalid_options(dataset, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        galaxies.train(dataset, tmp_path / "m", **options)


def test_informative_image_has_positive_gain_and_shuffled_image_negative(tmp_path, small_camera):
    population = {"particles": 300, "host_mass_scatter": 0.4, "amplitude_scatter": 0, "wdm_kev": [10, 20]}
    settings = {**small_camera, "stand_in": population, "test_share": 0.2}
    data = galaxies.build("stand-in", tmp_path / "a.h5", galaxies=200, views=1, overrides=settings, threads=1)
    training_overrides = {"baseline_steps": 40, "batch_size": 32, "draws": 8, "learning_rate": 5e-3}
    model = galaxies.train(data, tmp_path / "m", views=5000, overrides=training_overrides, threads=1)
    result = galaxies.check(model, data, threads=1)
    gain, control = (result.scores[flow]["gain"] for flow in ("with_image", "shuffled_image"))
    assert gain.value > 2 * gain.error and control.value < 0
    assert f"hold {result.scores['with_image']['count_coverage68'].value:.0%}" in result.verdict
    assert "improves" in str(result) and len(result.to_table()) == 36
    scatters = [
        result.scores[flow]["count_scatter"].value for flow in ("with_image", "without_image", "shuffled_image")
    ]
    assert scatters == sorted(scatters)
