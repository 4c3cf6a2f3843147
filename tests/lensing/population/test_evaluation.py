"""`lens infer` with a config as its model."""

import json
from dataclasses import replace

import numpy as np
import pytest

import halfmode
from halfmode import InputError, lensing
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import compute_halo_deflections
from halfmode.lensing.modelling.optimiser import LinearisedModel
from halfmode.lensing.modelling.single_lens import restore_fit_inversion
from halfmode.lensing.modelling.subhalo_response import SubhaloResponse
from halfmode.lensing.population.calibration import load_default_calibration
from halfmode.lensing.population.eigenmodes import ResidualEigenmodes
from halfmode.lensing.population.evaluation import compute_eigenmodes
from halfmode.lensing.population.likelihood import BandPowerLikelihood
from halfmode.lensing.population.settings import POPULATION_SETTINGS
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.wdm import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY

REDSHIFTS = {"z_lens": 0.5, "z_source": 2.0}
BRIGHT_ARC_OVERRIDES = {
    "source.magnitude": 21.0,
    "instrument.name": "hst-wfc3-f160w",
    "instrument.pixels": 44,
    **REDSHIFTS,
}
HIGH_RESOLUTION_OVERRIDES = {"source.magnitude": 22.0, "lens.theta_E": 0.8, "instrument.pixels": 80, **REDSHIFTS}


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    """Fits of a lens with a low subhalo density, one with a high density, and a duplicate of the first."""
    simulator = lensing.Simulator("mass-function", seed=2, overrides=BRIGHT_ARC_OVERRIDES)
    low_density, high_density = simulator.observations(
        [0, 0], {SURFACE_DENSITY_KEY: [-3, -0.6], INVERSE_MASS_KEY: [0.7, 0]}
    )
    lenses = [
        replace(observation, name=name)
        for name, observation in {"low": low_density, "high": high_density, "copy": low_density}.items()
    ]
    return lensing.fit(lenses, tmp_path_factory.mktemp("fits") / "fits.h5", overrides=REDSHIFTS, threads=1)


@pytest.fixture(scope="module")
def response():
    simulator = lensing.Simulator("mass-function", seed=2, overrides=HIGH_RESOLUTION_OVERRIDES)
    (fit,) = lensing.fit(
        simulator.observations([0], {SURFACE_DENSITY_KEY: [-3], INVERSE_MASS_KEY: [0.7]}),
        overrides=REDSHIFTS,
        threads=1,
    )
    return SubhaloResponse(MarginalisedModel(LinearisedModel(restore_fit_inversion(fit))))


def test_grid_weights_match_image_space_projection(response):
    modes, halo = ResidualEigenmodes.from_response(response), np.array([[0.7, 0.6, 0.01, 1.5]])
    marginalised_model = response.marginalised_model
    linearised_model = marginalised_model.linearised_model
    deflections = compute_halo_deflections(halo, 0.2, linearised_model.image_plane_positions)
    image = linearised_model.compute_image_perturbations(deflections)
    expected = response.eigenmodes @ response.templates @ marginalised_model.apply_inverse_covariance(image)[0]
    actual = (
        modes.weights.reshape(len(expected), -1)
        @ compute_halo_deflections(halo, 0.2, modes.grid.reshape(2, -1)).ravel()
    )
    assert np.linalg.norm(actual - expected) < 0.15 * np.linalg.norm(expected)


def test_likelihood_is_calibrated_on_simulated_band_powers(response):
    config, modes, lens_count = lensing.load_config("mass-function"), ResidualEigenmodes.from_response(response), 400
    likelihood = BandPowerLikelihood.from_eigenmodes(modes, config, REDSHIFTS, 1)
    samples = ParameterSamples(config, 2, np.arange(lens_count), REDSHIFTS)
    powers = load_default_calibration().draw_band_powers(
        modes.predict_band_powers(modes.simulate_signals(config, samples)), np.random.default_rng(0)
    )
    posteriors = np.array(
        [np.exp(likelihood.compute_log_ratios(band_powers).on_grid[1, 1]).sum(0) for band_powers in powers]
    )
    true_indices = np.round(samples[INVERSE_MASS_KEY] / 0.7 * (posteriors.shape[1] - 1)).astype(int)
    posteriors /= posteriors.mean(1, keepdims=True)
    information_gain, expected_gain = (
        np.log(posteriors[np.arange(lens_count), true_indices]),
        (posteriors * np.log(posteriors)).mean(1),
    )
    assert information_gain.mean() > 0.03
    assert (
        abs((information_gain - expected_gain).mean())
        < 3 * (information_gain - expected_gain).std() / np.sqrt(lens_count) + 0.01
    )


def test_infer_on_stored_fits_writes_result_for_limit(fits, cli, tmp_path):
    process = cli(
        "lens", "infer", "mass-function", fits.path, "-o", tmp_path / "r.h5", "--json", "--report", tmp_path / "p.html"
    )
    assert [lens["reason"] for lens in json.loads(process.stdout)["lenses"]] == [
        None,
        None,
        "it has the same pixels as low",
    ]
    result = lensing.load_result(tmp_path / "r.h5")
    assert result.record["tuning"] == json.loads(json.dumps(POPULATION_SETTINGS.to_dict()))
    low_density, high_density = result.log_ratio[:2, -1, 0] - result.log_ratio[:2, 0, -1]
    assert low_density < 0 < 0.5 < high_density
    assert "hst-wfc3-f160w" in halfmode.limit(result).conditions
    assert sorted(path.name for path in tmp_path.iterdir()) == ["p.html", "r.h5"]


def test_nuisance_power_ratio_is_insensitive_to_halos(fits):
    assert all(0.2 < compute_eigenmodes(fit).nuisance_power_ratio < 1.5 for fit in list(fits)[:2])


def test_config_can_infer_concentration_factor(fits):
    overrides = {
        "infer": ["subhalos.concentration_factor"],
        "subhalos.concentration_factor": {"log_uniform": [0.3, 10]},
    }
    result = lensing.infer(
        lensing.load_config("mass-function", overrides | {SURFACE_DENSITY_KEY: -1.3, INVERSE_MASS_KEY: 0}),
        fits,
        threads=1,
    )
    nominal_log_ratio = result.shared.log_ratio[:2, 1, 1]
    low_density, high_density = nominal_log_ratio[:, 45] - nominal_log_ratio[:, 15]
    assert low_density < 0.5 and low_density < high_density - 1
    assert result.shared.compute_weight(1000) * 1000 < 100


def test_slope_is_unreported_without_substructure_evidence(fits, tmp_path):
    low_density, high_density = (lensing.infer("halo-slope", [fit], threads=1) for fit in list(fits)[:2])
    assert low_density.log_evidence < 0.5 < high_density.log_evidence
    low_density.save(tmp_path / "r.h5")
    assert lensing.load_result(tmp_path / "r.h5").combined["gamma"].status == "no substructure"
    assert "against no halos" in low_density.plot().axes[0].get_xlabel()


def test_unsupported_configs_are_rejected(fits):
    with pytest.raises(InputError, match="not a parameter of the halo population"):
        lensing.infer(lensing.load_config("mass-function", {"infer": ["lens.gamma"]}), fits)
    with pytest.raises(InputError, match="needs a trained model"):
        lensing.infer("zhang2022-nfw", fits)
    with pytest.raises(InputError, match="no trained model"):
        lensing.check("mass-function")


def test_unavailable_gpu_raises_input_error(fits, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(InputError, match="GPU"):
        lensing.scan(fits, device="cuda", threads=1)
