import json

import numpy as np
import pytest

from halfmode.lensing import Simulator, rmo
from halfmode.lensing.simulation.observability import RingResponse, compute_mean_convergence
from halfmode.lensing.simulation.sources.procedural import generate_smooth_galaxy
from halfmode.studies.zhang2022_page import compute_published_scalars


def test_published_scalars_match_expected_values():
    actual = [value for _, value in compute_published_scalars().values()]
    assert actual == [
        pytest.approx(*pair) for pair in ((12.171, 1e-4), (0.00930, 1e-3), (2.553291, 1e-5), (2.132909, 1e-5))
    ]


@pytest.mark.parametrize("supersampling", [1, 2])
def test_linear_response_matches_simulator_finite_difference(supersampling):
    overrides = {"subhalos.count": 1, "subhalos.mass_min": 1e8, "subhalos.mass_max": 1e8, "lens.gamma1": 0.09}
    simulator = Simulator(
        "zhang2022-nfw",
        sources=generate_smooth_galaxy,
        overrides=overrides | {"accuracy.supersampling": supersampling},
    )
    (halo,), response = simulator.lens(0).halos, RingResponse(simulator, simulator.scenes([0])[1])
    image_difference = (
        simulator.run([0], noise=False).images[0] - simulator.run([0], noise=False, halos=False).images[0]
    )
    ring_radii = (response.ring_edges[1:] + response.ring_edges[:-1]) / 2
    linear_response = np.tensordot(
        compute_mean_convergence(halo, ring_radii), response.compute_ring_templates(halo["x"], halo["y"]), 1
    )
    axis = (np.arange(100) - 49.5) * 0.08
    radius = np.hypot(axis - halo["x"], axis[:, None] - halo["y"])
    annulus_mask = (radius > 0.25) & (radius < 0.85)
    assert np.linalg.norm((linear_response - image_difference)[annulus_mask]) < 0.08 * np.linalg.norm(
        image_difference[annulus_mask]
    )


def test_convergence_errors_match_least_squares_scatter():
    simulator = Simulator("zhang2022-nfw", overrides={"subhalos.count": 1})
    (halo,), response = simulator.lens(0).halos, RingResponse(simulator, simulator.scenes([0])[1])
    design_matrix = (
        (response.compute_ring_templates(halo["x"], halo["y"]) / np.sqrt(response.variance)).reshape(20, -1).T
    )
    fitted_convergences = np.linalg.lstsq(
        design_matrix, np.random.default_rng(0).standard_normal((len(design_matrix), 400))
    )[0]
    np.testing.assert_allclose(
        response.compute_convergence_errors(halo["x"], halo["y"]), fitted_convergences.std(1), rtol=0.15
    )


def test_effective_slope_of_power_law_equals_gamma():
    observability = rmo("zhang2022", overrides={"subhalos.count": 8})
    np.testing.assert_allclose(observability.slopes, observability.halos["shape"], atol=1e-4)


def test_low_mass_nfw_halos_have_steeper_effective_slopes(tmp_path, cli):
    result = cli(
        "lens",
        "rmo",
        "zhang2022-nfw",
        "--set",
        "subhalos.count=150",
        "--json",
        "--report",
        tmp_path / "p.html",
    )
    masses, slopes = np.array(
        [(row["mass"], row["effective_slope"]) for row in json.loads(result.stdout)["subhalos"]]
    ).T
    assert np.median(slopes[masses < 3e7]) > np.median(slopes[masses > 2e8]) + 0.1
    assert "has 0 subhalos" in cli("lens", "rmo", "zhang2022-nfw", "--set", "subhalos.count=0", status=2).stderr
