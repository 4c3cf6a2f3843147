"""Likelihoods are insensitive to rounding and to the sky level, and off-centre lenses are flagged."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from halfmode import lensing
from halfmode.lensing.ratio_estimation.centring import find_centring_errors
from halfmode.lensing.ratio_estimation.preprocessing import compute_second_centre_weight, preprocess_image_array

LOW_HALO_COUNTS = {"slacs": {"subhalos.count": 300}, "zhang2022": {"subhalos.count": 100}}


@pytest.fixture(scope="module", params=list(LOW_HALO_COUNTS))
def model_and_lenses(request):
    simulation = lensing.Simulator(request.param, seed=9, overrides=LOW_HALO_COUNTS[request.param]).run(range(16))
    return lensing.load_model(request.param), simulation.images, simulation.parameters


def test_log_ratio_is_stable_under_rounding_perturbations(model_and_lenses):
    model, images, lens_metadata = model_and_lenses
    jitter = 1 + 1e-6 * np.random.default_rng(0).choice([-1, 1], images.shape)
    before, after = (
        model.evaluate(pixels, lens_metadata).log_ratio for pixels in (images, (images * jitter).astype("f4"))
    )
    assert abs(after - before).max() < 0.02


@pytest.mark.parametrize("sky", [0.3, -0.1])
def test_arcs_and_log_ratio_are_invariant_to_sky_level(sky):
    model, simulation = (
        lensing.load_model("slacs"),
        lensing.Simulator("slacs", overrides=LOW_HALO_COUNTS["slacs"]).run(range(8)),
    )
    combined_images = simulation.images, simulation.images + np.float32(sky)
    before, after = (preprocess_image_array(model.config, images, simulation.parameters) for images in combined_images)
    assert abs(after - before).max() < 0.02 * simulation.parameters["instrument.background_rms"].min()
    before, after = (model.evaluate(images, simulation.parameters) for images in combined_images)
    np.testing.assert_allclose(after.log_ratio, before.log_ratio, atol=0.02)
    np.testing.assert_allclose(after.statistics, before.statistics, atol=0.01)


def test_log_ratio_is_continuous_across_patch_selection_tie():
    model = lensing.load_model("zhang2022")
    image = lensing.Simulator("zhang2022", seed=9).run([0], {"gamma": 2.2}).images[0]
    row, column = np.unravel_index(image.argmax(), image.shape)
    images = np.stack([image] * 3)
    images[:, row, column + 2] = image.max() * np.array([1 - 1e-6, 1 + 1e-6, 1.01])
    below, above, untied = model.evaluate(images, {}).log_ratio
    assert abs(above - below).max() < 0.02 < abs(untied - below).max()


def test_log_ratio_is_continuous_across_galaxy_centre_tie():
    overrides = LOW_HALO_COUNTS["slacs"] | {"lens.center_x": 0, "lens.center_y": 0.02}
    model, simulation = lensing.load_model("slacs"), lensing.Simulator("slacs", overrides=overrides).run([0, 0])
    core = simulation.images[:, 45:55, 45:55]
    core[:] = (core + core[..., ::-1]) / 2
    simulation.images[0, :, :50] *= 1 + 1e-6
    simulation.images[1, :, 50:] *= 1 + 1e-6
    assert compute_second_centre_weight(model.config, torch.tensor(simulation.images)).min() > 0.4
    assert np.ptp(model.evaluate(simulation.images, simulation.parameters).log_ratio, axis=0).max() < 0.02


@pytest.mark.parametrize("shift", [(0, 30), (50, 50)])
def test_periodically_wrapped_lens_is_flagged(model_and_lenses, shift):
    model, images, lens_metadata = model_and_lenses
    combined_images = np.concatenate([images, np.roll(images, shift, (1, 2))])
    result = lensing.infer(
        model, lensing.Simulation(combined_images, {k: np.tile(v, 2) for k, v in lens_metadata.items()}, np.empty(0))
    )
    assert result.flagged[:16].mean() < 0.2
    assert result.flagged[16:].mean() > 0.7


def test_off_centre_ring_is_flagged():
    simulator = lensing.Simulator("zhang2022", seed=9, overrides=LOW_HALO_COUNTS["zhang2022"])
    off_centre = simulator.run(range(16), {"lens.center_x": 2.5, "source.center_x": 2.5})
    reasons = lensing.infer("zhang2022", [off_centre, simulator.run([20, 21])]).reasons
    assert np.mean(["not centred in the image" in reason for reason in reasons[:16]]) > 0.6


def test_off_centre_galaxy_reports_only_centring_error():
    simulator = lensing.Simulator("slacs", overrides=LOW_HALO_COUNTS["slacs"])
    off_centre = simulator.run(range(4), {"lens.center_x": 0.7, "lens.center_y": 0, "source.center_x": 0.7})
    for reason in lensing.infer("slacs", [off_centre, simulator.run([20, 21])]).reasons[:4]:
        assert reason.startswith("the lens galaxy is 0.7″ off centre")
        assert "axis ratio" not in reason


def test_real_off_centre_lens_is_detected(real_data):
    with np.load(real_data / "lenses" / "dinos" / "SDSSJ0830+5116_F814W.npz") as file:
        image = ndimage.zoom(file["image"].astype("f4"), 0.05 / 0.04, order=1)[19:119, 19:119]
        noise = torch.tensor([float(file["background_rms"])])
    assert "″ off centre" in find_centring_errors(lensing.load_config("slacs"), torch.tensor(image[None]), noise)[0]
