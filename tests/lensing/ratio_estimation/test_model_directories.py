"""File ownership in a model's directory, detection of a changed training, and rejection of training images."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy.io import fits

from halfmode import InputError, lensing
from halfmode.lensing.ratio_estimation.training_data import build_batch, build_simulated_training_data

SMALL_IMAGES = {"instrument.pixels": 32, "instrument.pixel_scale": 0.25, "subhalos.count": {"integers": [0, 9]}}
FAST_TRAINING = {"training.batch_size": 32, "training.validation_images": 16, "training.turns": False}


def train_model(directory, psf=None, **options):
    overrides = SMALL_IMAGES | FAST_TRAINING | ({"instrument.psf_file": str(psf)} if psf else {})
    return lensing.train("zhang2022", directory, views=32, overrides=overrides, threads=1, **options)


def write_psf(path, peak):
    fits.writeto(path, np.outer([1.0, peak, 1], [1, peak, 1]), overwrite=True)
    return path


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["psf.fits", "weights.safetensors", "model.json", "checkpoint.safetensors"])
def test_training_does_not_overwrite_user_files(tmp_path, name, overwrite):
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / name).write_text("{}")
    with pytest.raises(InputError, match=f"holds {name}"):
        train_model(tmp_path / "m", write_psf(tmp_path / "user_psf.fits", 4), overwrite=overwrite)
    assert {path.name: path.read_text() for path in (tmp_path / "m").iterdir()} == {name: "{}"}


def test_training_detects_changed_psf_and_preserves_unrelated_files(tmp_path):
    directory, psf = tmp_path / "m", write_psf(tmp_path / "user_psf.fits", 4)
    directory.mkdir()
    (directory / "my-checkpoint.safetensors").write_text("mine")
    first_card = train_model(directory, psf).card
    assert train_model(directory, shutil.copy(psf, tmp_path / "copy.fits")).card == first_card
    with pytest.raises(InputError, match=r"different contents\.psf_file"):
        train_model(directory, write_psf(psf, 2))
    shutil.copytree(directory, tmp_path / "swapped")
    write_psf(tmp_path / "swapped" / "psf.fits", 2)
    with pytest.raises(InputError, match=r"psf\.fits is damaged, or belongs to another model"):
        lensing.load_model(tmp_path / "swapped")
    assert train_model(directory, psf, overwrite=True).card["files"] != first_card["files"]
    train_model(directory, overwrite=True)
    assert {path.name for path in directory.iterdir()} == {
        "model.json",
        "weights.safetensors",
        "my-checkpoint.safetensors",
    }


def test_training_detects_changed_source_generator(tmp_path):
    def build_source_generator(width):
        return lambda rng: lensing.Stamp(np.exp(-np.hypot(*np.mgrid[-15:16, -15:16]) / width))

    train_model(tmp_path / "m", sources=build_source_generator(3))
    with pytest.raises(InputError, match=r"different contents\.sources"):
        train_model(tmp_path / "m", sources=build_source_generator(4))


def test_model_rejects_training_images_and_detects_changed_dataset(tmp_path):
    data = lensing.simulate("zhang2022", 400, tmp_path / "x.h5", overrides=SMALL_IMAGES)
    model = lensing.train(data, tmp_path / "m", views=32, overrides=FAST_TRAINING, threads=1)
    np.save(tmp_path / "one.npy", data.read().images[7].astype(">f8"))
    for training_input in (shutil.copy(data.path, tmp_path / "copy.h5"), tmp_path / "one.npy"):
        with pytest.raises(InputError, match="was trained on"):
            lensing.infer(model, training_input)
    assert len(lensing.infer(model, lensing.Simulator(data.config).run(range(400, 440))).names) == 40

    card = json.loads((tmp_path / "m" / "model.json").read_text())
    shutil.copytree(tmp_path / "m", tmp_path / "keyless")
    (tmp_path / "keyless" / "model.json").write_text(json.dumps({key: card[key] for key in card if key != "files"}))
    with pytest.raises(InputError, match="was trained on the images of"):
        lensing.infer(tmp_path / "keyless", data)

    with h5py.File(data.path, "r+") as file:
        file["images"][50] *= 2
    with pytest.raises(InputError, match=r"different contents\.dataset"):
        lensing.train(data, tmp_path / "m", views=32, overrides=FAST_TRAINING)
    with pytest.raises(InputError, match="applies only when training simulates"):
        lensing.train(data, tmp_path / "other", overrides={"training.hardening": 1})


def test_training_images_differ_from_dataset_with_same_seed():
    config = lensing.load_config("zhang2022", SMALL_IMAGES | FAST_TRAINING)
    true_parameters = build_simulated_training_data(config, None, 0, "cpu").get_batch(0)[2]
    assert not np.isin(true_parameters, build_batch(config, lensing.Simulator(config).run(range(32)))[2]).any()


def test_legacy_model_rejects_dataset_with_its_training_seed(tmp_path):
    model = lensing.load_model(Path(__file__).parents[2] / "fixtures" / "v1" / "two-parameter-model")
    seed = model.card["seed"]
    with pytest.raises(InputError, match="another --seed"):
        lensing.infer(model, lensing.simulate(model.config, 3, tmp_path / "0.h5", seed=seed))
    assert len(lensing.infer(model, lensing.simulate(model.config, 3, tmp_path / "1.h5", seed=seed + 1)).names) == 3
