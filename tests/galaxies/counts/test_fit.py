import json

import emcee
import h5py
import numpy as np
import pytest
from scipy import integrate, stats

from halfmode import InputError, galaxies
from halfmode.galaxies.counts.likelihoods import (
    FitSettings,
    compute_expected_counts,
    compute_log_evidence,
    compute_paper_log_likelihood,
)
from halfmode.galaxies.readers.dreams import Box, find_suite

BIN_EDGES = FitSettings().bin_edges


def draw_mock_counts(amplitude, cutoff, count=None):
    mean = compute_expected_counts(BIN_EDGES, np.array([amplitude, cutoff]))
    return np.random.default_rng(0).poisson(mean, None if count is None else (count, 15))


def test_counts_are_per_logarithmic_bin():
    def compute_dn_dm(m):
        return 100 / m * (m / 1e8) ** -0.9 * (1 + 1e9 / m) ** -1.3

    assert compute_expected_counts(BIN_EDGES, np.array([2.0, 9.0]))[3] == pytest.approx(
        integrate.quad(compute_dn_dm, *BIN_EDGES[3:5])[0]
    )


def test_paper_likelihood_matches_equation_2_including_empty_bins():
    low, high = stats.chi2.ppf(0.158655, 6) / 2, stats.chi2.ppf(0.841345, 8) / 2
    variance, slope = (3 - low) * (high - 3), (high - 3) - (3 - low)
    expected = -0.5 * 4 / (variance + 2 * slope) - 0.5 * 2 / 1.841
    assert compute_paper_log_likelihood(np.array([3, 0]), np.array([5.0, 2.0])) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("likelihood", ["poisson", "paper"])
def test_grid_posterior_matches_emcee(likelihood):
    counts, settings = draw_mock_counts(2.0, 8.5), FitSettings(likelihood=likelihood)
    masses, width = np.sqrt(BIN_EDGES[1:] * BIN_EDGES[:-1]), np.log(BIN_EDGES[1] / BIN_EDGES[0])

    def compute_log_probability(theta):
        mean = 10 ** theta[:, :1] * width * (masses / 1e8) ** -0.9 * (1 + 10 ** theta[:, 1:] / masses) ** -1.3
        value = (
            compute_paper_log_likelihood(counts, mean)
            if likelihood == "paper"
            else (counts * np.log(mean) - mean).sum(1)
        )
        return np.where(theta[:, 1] > 5, value, -np.inf)

    sampler = emcee.EnsembleSampler(256, 2, compute_log_probability, vectorize=True)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(np.random.default_rng(0).normal([2, 8.5], 0.05, (256, 2)), 1000)
    fit, levels = galaxies.fit_counts(counts, settings=settings), [0.1587, 0.5, 0.8413]
    emcee_quantiles = np.quantile(sampler.get_chain(discard=200, flat=True), levels, axis=0)
    grid_quantiles = [(x.interval68[0], x.median, x.interval68[1]) for x in fit.summaries.values()]
    np.testing.assert_allclose(np.transpose(grid_quantiles), emcee_quantiles, atol=0.02)
    np.testing.assert_allclose(np.quantile(fit.sample(50_000), levels, axis=0), emcee_quantiles, atol=0.02)


@pytest.mark.parametrize("cutoff", [6.0, 9.3])
def test_fitted_counts_are_unbiased(cutoff):
    counts = draw_mock_counts(2.0, cutoff, 200)
    fitted = [galaxies.fit_counts(mock).mean_counts().sum() for mock in counts]
    assert np.mean(fitted) == pytest.approx(counts.sum(1).mean(), rel=0.003)


@pytest.mark.parametrize(("amplitude", "cutoff"), [(-9, 8), (0.5, 9), (2, 6), (2, 10.5), (4.5, 8)])
def test_adaptive_grid_evidence_matches_full_grid(amplitude, cutoff):
    counts = draw_mock_counts(amplitude, cutoff)
    amplitudes, cutoffs = np.linspace(0, 5, 2001), np.linspace(5, 11, 601)
    templates = compute_expected_counts(BIN_EDGES, np.stack([0 * cutoffs, cutoffs], -1))
    log_likelihood = sum(
        stats.poisson.logpmf(n, np.outer(10**amplitudes, x)) for n, x in zip(counts, templates.T, strict=True)
    )
    evidence = np.trapezoid(np.trapezoid(np.exp(log_likelihood), cutoffs), amplitudes)
    assert compute_log_evidence(galaxies.fit_counts(counts).posterior) == pytest.approx(np.log(evidence), abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: galaxies.fit([8.1, 9.0]), "not their logarithms"),
        (lambda: galaxies.fit([1e9, np.nan]), "finite"),
        (lambda: galaxies.fit_counts([1.5] * 15), "non-negative integers"),
        (lambda: galaxies.fit_counts([1, 2]), "one more than"),
        (lambda: galaxies.fit([1e9], overrides={"log10_mass_range": [11, 8]}), "low, high"),
    ],
)
def test_fit_rejects_invalid_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_cozmic_cutoff_increases_with_inverse_particle_mass(real_data):
    medians = []
    for run in ("Symphony_X8_CDM", *(f"COZMIC_X8_WDM{kev}keV" for kev in (10, 6, 4, 3))):
        with h5py.File(real_data / f"halos/cozmic/{run}_subhaloDistributions_z0.000.hdf5") as file:
            centres, counts = (
                1.03e12 * file["massFunction/massRatio"][:],
                file["massFunction/massFunction"][:],
            )
        edges = np.append(centres, centres[-1] * centres[1] / centres[0]) * np.sqrt(centres[0] / centres[1])
        medians.append(galaxies.fit_counts(counts, edges).summaries["log10_m_wdm"].median)
    assert np.all(np.diff(medians) > 0)


def test_cdm_hosts_give_upper_limits(real_data):
    rows = np.loadtxt(real_data / "halos/mao15_subhalos.csv.gz", delimiter=",", skiprows=1, usecols=(0, 3))
    cutoffs = [galaxies.fit(rows[rows[:, 0] == x, 1] / 0.7).summaries["log10_m_wdm"] for x in np.unique(rows[:, 0])]
    assert len(cutoffs) == 43
    assert sum(cutoff.status == "upper limit" for cutoff in cutoffs) >= 40


def draw_cdm_masses(min_mass):
    """Draw cold dark matter subhalo masses above `min_mass`. About 2,000 exceed 10^7.75 M☉."""
    masses = 10**7.5 * np.random.default_rng(1).uniform(size=3400) ** (-1 / 0.9)
    return masses[masses > min_mass]


@pytest.mark.parametrize(("amplitude", "cutoff"), [(2, 6), (2, 9.3), (4, 8)])
def test_p_values_are_uniform_under_true_model(amplitude, cutoff):
    p_values = np.array(
        [galaxies.fit_counts(mock).goodness.p_value for mock in draw_mock_counts(amplitude, cutoff, 400)]
    )
    assert np.mean(p_values < 0.5) == pytest.approx(0.5, abs=0.11)
    assert 0.01 < np.mean(p_values < 0.05) < 0.09


@pytest.mark.parametrize(
    ("comment", "column", "resolution"), [("#Particle mass: 2e6 Msun/h", "vx", 4e8), ("", "np", 4e8), ("", "vx", 3e8)]
)
def test_resolution_limit_is_not_fitted_as_cutoff(tmp_path, comment, column, resolution):
    rows = [f"{n} {m / 2} {m / 4e6:.0f} 200 5 5 5" for n, m in enumerate([2e12, *draw_cdm_masses(3e8)])]
    (tmp_path / "a.list").write_text("\n".join([f"#id mvir {column} rvir x y z", "#a = 1; h = 0.5", comment, *rows]))
    fit = galaxies.fit(tmp_path / "a.list", overrides={"host": 0})
    assert fit.resolution == pytest.approx(resolution, rel=0.02)
    assert fit.resolution <= fit.bin_edges[0] <= BIN_EDGES[resolution < BIN_EDGES][0]
    assert fit.summaries["log10_m_wdm"].status == "upper limit"
    assert "lower bins are left out" in str(fit)


def test_true_cutoff_excludes_no_bins():
    rng = np.random.default_rng(2)
    masses = np.concatenate([rng.uniform(*BIN_EDGES[k : k + 2], n) for k, n in enumerate(draw_mock_counts(3, 9))])
    fit = galaxies.fit(masses)
    assert len(fit.counts) == 15
    assert fit.summaries["log10_m_wdm"].mean == pytest.approx(9, abs=0.3)


def test_incomplete_catalogue_warns_without_particle_mass():
    cdm_masses = draw_cdm_masses(BIN_EDGES[0])
    detected_masses = cdm_masses[np.random.default_rng(0).random(len(cdm_masses)) < 1 / (1 + (1.5e8 / cdm_masses) ** 2)]
    default_fit, resolved_fit = (
        galaxies.fit(detected_masses),
        galaxies.fit(detected_masses, overrides={"particle_mass": 7.5e6}),
    )
    assert default_fit.summaries["log10_m_wdm"].status == "measurement"
    assert "Set particle_mass" in default_fit.to_dict()["caution"] in str(default_fit)
    assert (resolved_fit.summaries["log10_m_wdm"].status, resolved_fit.resolution, resolved_fit.caution) == (
        "upper limit",
        7.5e8,
        None,
    )


def test_rejected_fit_reports_no_measurement(cli, tmp_path):
    np.savetxt(tmp_path / "m.txt", draw_cdm_masses(3e8))
    command = "galaxy", "fit", tmp_path / "m.txt", "--set", "min_particles=0"
    output = json.loads(cli(*command, "--json", "-o", tmp_path / "fit.h5").stdout)
    assert not output["good"] and output["goodness"]["p_value"] < 1e-9
    assert (output["log10_m_wdm"]["status"], output["log10_m_wdm"]["mean"]) == ("bad fit", None)
    with h5py.File(tmp_path / "fit.h5") as file:
        assert not len(file["samples/log10_m_wdm"])
    assert "log10_m_wdm is not measured" in cli(*command, "--report", tmp_path / "fit.html").stdout


def test_build_rejects_unresolved_mass_bins(suite, tmp_path, small_camera):
    path = Box.from_suite_directory(find_suite(suite), 0, 90).rockstar
    path.write_text(path.read_text().replace("#a =", "#Particle mass: 5e6 Msun/h\n#a ="))
    with pytest.raises(InputError, match=r"start log10_mass_range above 8\.16"):
        galaxies.build(suite, tmp_path / "data.h5", galaxies=1, views=1, overrides=small_camera)


def test_low_resolution_cdm_host_gives_upper_limit(real_data):
    path = real_data / "halos/TNG100-1_fof_subhalo_tab_099.174.hdf5"
    fit = galaxies.fit(path, overrides={"host": "most-massive"})
    assert fit.subhalos.particle_mass == pytest.approx(7.5e6, rel=0.01)
    assert fit.summaries["log10_m_wdm"].status == "upper limit"
    assert not galaxies.fit(path, overrides={"host": "most-massive", "min_particles": 0}).goodness.is_acceptable


def test_fit_command_recovers_mock_amplitude(cli, suite, tmp_path):
    catalogue = Box.from_suite_directory(find_suite(suite), 0, 90).rockstar
    output = json.loads(cli("galaxy", "fit", catalogue, "--json", "-o", tmp_path / "fit.h5").stdout)
    host = galaxies.draw_host(galaxies.StandIn(), 0)
    assert output["counts"] == np.histogram(host.subhalo_masses, output["bin_edges"])[0].tolist()
    assert abs(output["log10_amplitude"]["mean"] - host.log10_amplitude) < 3 * output["log10_amplitude"]["std"]
    with h5py.File(tmp_path / "fit.h5") as file:
        assert file["samples/log10_m_wdm"].shape == (100,)
    assert "stand-in, not DREAMS" in cli("galaxy", "fit", catalogue, "--report", tmp_path / "fit.html").stdout
    assert galaxies.fit(catalogue).to_table()["fitted"].sum() == pytest.approx(sum(output["counts"]), rel=0.01)


def test_summary_formats_host_without_radius():
    masses = galaxies.draw_host(galaxies.StandIn(), 0).subhalo_masses
    assert "Host: 1e+12 M☉\n" in str(galaxies.fit(galaxies.Subhalos(masses, host_mass=1e12)))
