"""Files of every format version must remain readable. Never regenerate the fixtures: add a directory per version."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from halfmode import galaxies, lensing, limit

parametrise_versions = pytest.mark.parametrize(
    "fixture_directory", sorted((Path(__file__).parent / "fixtures").iterdir()), ids=str
)


@parametrise_versions
def test_stored_lens_model_reproduces_stored_result(fixture_directory):
    stored, dataset = (
        lensing.load_result(fixture_directory / "lens-result.h5"),
        lensing.Dataset.open(fixture_directory / "lenses.h5"),
    )
    recomputed = lensing.infer(fixture_directory / "lens-model", dataset)
    assert dataset.read().images.shape == (4, 32, 32)
    assert (recomputed.names, recomputed.reasons) == (stored.names, stored.reasons)
    assert np.ptp(stored.log_ratio) > 1
    np.testing.assert_allclose(recomputed.log_ratio, stored.log_ratio, rtol=0.01, atol=0.02)


@parametrise_versions
def test_stored_galaxy_model_reproduces_stored_samples(fixture_directory):
    dataset, model = (
        galaxies.open_dataset(fixture_directory / "galaxies.h5"),
        galaxies.load_model(fixture_directory / "galaxy-model"),
    )
    expected = json.loads((fixture_directory / "galaxy-draws.json").read_text())
    samples = model.sample(model.summarise(dataset.images(0)), 4.0, 2000, np.random.default_rng(0))
    np.testing.assert_allclose(samples.mean(1)[0], expected["mean"], atol=0.02)
    assert dataset.counts[0].tolist() == expected["counts"]


@parametrise_versions
def test_stored_two_parameter_model_reproduces_result_and_mass_likelihood(fixture_directory):
    stored = lensing.load_result(fixture_directory / "two-parameter-result.h5")
    recomputed = lensing.infer(fixture_directory / "two-parameter-model", fixture_directory / "two-parameter-lenses.h5")
    assert (recomputed.names, recomputed.reasons, list(recomputed.axes)) == (
        stored.names,
        stored.reasons,
        list(stored.axes),
    )
    assert np.ptp(stored.log_ratio) > 0.5
    np.testing.assert_allclose(recomputed.log_ratio, stored.log_ratio, atol=0.01)
    expected = json.loads((fixture_directory / "two-parameter-limit.json").read_text())["log_likelihood"]
    for result in (stored, recomputed):
        # The stored curve fixes the line-of-sight abundance at the model's value, so disable its marginalisation.
        fixed_line_of_sight = replace(
            result, record={**result.record, "config": result.record["config"] | {"line_of_sight": None}}
        )
        log_likelihood = limit(fixed_line_of_sight).log_likelihood
        np.testing.assert_allclose(log_likelihood - log_likelihood.max(), expected, atol=0.002)
