import numpy as np
import pytest
from scipy.stats import ks_2samp

from halfmode import galaxies
from halfmode.galaxies.counts.likelihoods import FitSettings, compute_expected_counts
from halfmode.galaxies.mock_suite.hosts import HUBBLE
from halfmode.galaxies.particles import compute_neighbour_distances


def draw_hosts(count, **settings):
    return [galaxies.draw_host(galaxies.StandIn(**settings), index) for index in range(count)]


def test_mock_hosts_match_dreams_distributions(real_data):
    dreams_hosts = np.genfromtxt(real_data / "dreams/nehod_example_cond.csv", delimiter=",", names=True)
    mock_hosts = draw_hosts(400)
    satellite_counts = np.array(
        [(host.subhalo_masses[host.satellite_stellar_masses > 0] > 1e8 / HUBBLE).sum() for host in mock_hosts]
    )
    inverse_wdm = np.array([host.parameters.inverse_wdm for host in mock_hosts])
    pairs = [
        (dreams_hosts["halo_mvir"], np.log10([host.mass * HUBBLE for host in mock_hosts])),
        (dreams_hosts["center_subhalo_mstar"], np.log10([host.stellar_mass * HUBBLE for host in mock_hosts])),
        (dreams_hosts["num_subhalos"][dreams_hosts["inv_wdm_mass"] < 0.3], satellite_counts[inverse_wdm < 0.3]),
        (dreams_hosts["num_subhalos"][dreams_hosts["inv_wdm_mass"] > 0.3], satellite_counts[inverse_wdm > 0.3]),
    ]
    assert min(ks_2samp(*pair).pvalue for pair in pairs) > 0.01


def test_subhalo_counts_are_poisson_samples_of_true_parameters():
    edges, hosts = FitSettings().bin_edges, draw_hosts(200)
    counts = sum(np.histogram(host.subhalo_masses, edges)[0] for host in hosts)
    mean = compute_expected_counts(edges, np.array([(host.log10_amplitude, host.log10_m_wdm) for host in hosts])).sum(0)
    assert abs((counts - mean) / np.sqrt(mean)).max() < 3.5


@pytest.mark.parametrize("link", [0.0, 0.9])
def test_link_sets_correlation_of_stellar_halo_and_amplitude(link):
    hosts = draw_hosts(300, link=link) if link else draw_hosts(300)
    amplitude_residuals = [host.log10_amplitude - np.log10(host.mass) for host in hosts]
    assert np.corrcoef(amplitude_residuals, np.log([host.stellar_halo_fraction for host in hosts]))[
        0, 1
    ] == pytest.approx(link, abs=0.13)


def test_smoothing_lengths_approximate_32nd_neighbour_distance(stars):
    ratios = compute_neighbour_distances(stars.positions, 1) / stars.smoothing
    assert 0.8 < np.median(ratios) < 1.25


def test_settings_produce_lens_mass_hosts(tmp_path, small_camera):
    settings = {"stand_in.host_mass": 1e13, "stand_in.wdm_kev": [np.inf, np.inf], "redshift": 0.5}
    dataset = galaxies.build("stand-in", tmp_path / "a.h5", galaxies=8, views=1, overrides={**small_camera, **settings})
    assert np.median(dataset.parameters["host_mass"]) == pytest.approx(1e13, rel=0.25)
    assert set(dataset.parameters["redshift"]) == {0.5}
    np.testing.assert_allclose(
        dataset.counts.sum(1), compute_expected_counts(dataset.fit_settings.bin_edges, dataset.truth).sum(1), rtol=0.15
    )
    assert dataset.counts.sum(1).min() > 400
