"""The simulated halo populations and mass sheets, with lenstronomy and pyHalo as references."""

import numpy as np
import oracle
import pytest
from astropy.cosmology import Planck15
from lenstronomy.Cosmo.lens_cosmo import LensCosmo
from lenstronomy.LensModel.lens_model import LensModel
from scipy import stats

from halfmode.lensing import Simulator, to_lenstronomy
from halfmode.physics.cosmology import compute_kpc_per_arcsec
from halfmode.physics.mass_function import compute_expected_count, compute_half_mode_mass


def test_subhalo_distributions_match_zhang2022():
    simulator = Simulator("zhang2022", overrides={"gamma": 2.7, "subhalos.count": 5000})
    halos, halo_free = simulator.lens(1).halos, simulator.run([1], noise=False, halos=False).images[0]
    assert stats.kstest(halos["mass"], stats.truncpareto(0.9, 1000, scale=1e7).cdf).pvalue > 0.01
    assert stats.kstest(halos["shape"], stats.truncnorm(-1.69 / 0.27, 0.29 / 0.27, 2.7, 0.27).cdf).pvalue > 0.01
    assert stats.kstest(halos["a"], stats.uniform(-0.2, 0.4).cdf).pvalue > 0.01
    occupied = np.histogram2d(halos["y"], halos["x"], 100, [[-4, 4]] * 2)[0] > 0
    np.testing.assert_array_equal(occupied, halo_free > halo_free.max() / 2)
    theta_E = oracle.compute_power_law_theta_E(halos["mass"][:50], halos["shape"][:50])
    np.testing.assert_allclose(halos["strength"][:50], theta_E ** (halos["shape"][:50] - 1), rtol=1e-3)


def test_nfw_parameters_match_lenstronomy():
    overrides = {
        "subhalos.count": 1,
        "subhalos.mass_min": 1e9,
        "subhalos.mass_max": 1e9,
        "subhalos.concentration_factor": 2,
    }
    (halo,) = Simulator("zhang2022-nfw", overrides=overrides).lens(0).halos
    expected = LensCosmo(0.5, 1.0, Planck15).nfw_physical2angle(1e9, 2 * 12.171)
    np.testing.assert_allclose([halo["shape"], halo["strength"]], expected, rtol=1e-3)


def test_mass_sheet_cancels_mean_subhalo_convergence():
    lens = Simulator("zhang2022-toy", overrides={"gamma": 1.6, "subhalos.count": 30}).lens(0)
    models, kwargs = to_lenstronomy(lens)
    x, y = np.random.default_rng(0).uniform(-4, 4, (2, 4000))
    assert models[-1] == "CONVERGENCE"
    assert LensModel(models[2:-1]).kappa(x, y, kwargs[2:-1]).mean() == pytest.approx(-kwargs[-1]["kappa"], rel=0.05)


def test_centred_mass_sheet_cancels_net_deflection():
    x, y = 8 / np.sqrt(np.pi) * np.array([f(np.linspace(0, 2 * np.pi, 200, endpoint=False)) for f in (np.cos, np.sin)])

    def compute_net_deflection(centred):
        overrides = {"gamma": 1.1, "subhalos.count": 99, "source.center_x": 0.5, "subhalos.centred_sheet": centred}
        models, kwargs = to_lenstronomy(Simulator("zhang2022-toy", overrides=overrides).lens(0))
        return np.hypot(*np.mean(LensModel(models[2:]).alpha(x, y, kwargs[2:]), 1))

    assert compute_net_deflection(True) < 1e-4
    assert compute_net_deflection(False) > 0.05


def test_wdm_suppresses_halo_counts_and_concentrations():
    overrides = {"subhalos.log10_surface_density": -0.5, "subhalos.concentration_scatter": 0, "z_lens": 0.5}
    overrides |= {"instrument.pixels": 100}
    cold, warm = (
        Simulator("mass-function", overrides=overrides | {"wdm.particle_kev": kev}).lens(0) for kev in ("inf", 4)
    )
    cold, warm = (lens.components[(lens.redshifts == 0.5) & (lens.components["mass"] > 0)] for lens in (cold, warm))
    amplitude = 10**-0.5 * np.pi * 3.1**2 / 2 * compute_kpc_per_arcsec(0.5) ** 2
    for halos, half_mode_mass in ((cold, 0), (warm, compute_half_mode_mass(4))):
        expected = compute_expected_count(1e7, 1e10, amplitude, half_mode_mass)
        assert abs(len(halos) - expected) < 3.5 * np.sqrt(expected)
    matching_cold = cold[np.isin(cold["mass"], warm["mass"])]
    np.testing.assert_allclose(
        matching_cold["shape"] / warm["shape"],
        (1 + 60 * compute_half_mode_mass(4) / warm["mass"]) ** -0.17 * 1.5**-0.027,
    )


@pytest.mark.parametrize("kev", [np.inf, 5])
def test_halo_counts_agree_with_pyhalo(kev, monkeypatch):
    # pyHalo's line-of-sight volume tapers more than halfmode's.
    monkeypatch.setattr("halfmode.lensing.simulation.planes._CONE_TAPER_FRACTION", 0.95)
    pyhalo_options = {"log_mlow": 7.5, "log_m_host": 13, "sigma_sub": 0.05, "two_halo_contribution": False}
    pyhalo_options |= {
        "mass_function_model_subhalos": "SHMF_LOVELL2014",
        "mass_function_model_fieldhalos": "LOVELL2014",
    }
    realisations = [
        oracle.draw_pyhalo_realisation(np.log10(max(compute_half_mode_mass(kev), 1)), seed, **pyhalo_options).halos
        for seed in range(8)
    ]
    reference = np.array([(halo.z, halo.is_subhalo) for halos in realisations for halo in halos])
    overrides = {
        "z_lens": 0.5,
        "z_source": 1.5,
        "wdm.particle_kev": kev,
        "subhalos.log10_surface_density": np.log10(0.05),
    }
    overrides |= {"subhalos.mass_min": 10**7.5, "line_of_sight.mass_min": 10**7.5, "line_of_sight.planes": 30}
    overrides |= {"instrument.pixels": 100, "instrument.pixel_scale": 0.02 * np.sqrt(2)}
    simulator = Simulator("mass-function", overrides=overrides)
    actual_redshifts = np.concatenate(
        [lens.redshifts[lens.components["mass"] > 0] for lens in map(simulator.lens, range(80))]
    )
    field_redshifts = reference[reference[:, 1] == 0, 0]
    count_pairs = [
        (reference[:, 1].sum(), np.sum(actual_redshifts == 0.5)),
        (np.sum(field_redshifts < 0.5), np.sum(actual_redshifts < 0.5)),
    ]
    for expected, actual in [*count_pairs, (np.sum(field_redshifts >= 0.5), np.sum(actual_redshifts > 0.5))]:
        assert actual / 10 == pytest.approx(expected, abs=3 * np.sqrt(expected) + 0.05 * expected)


def test_wdm_concentrations_agree_with_pyhalo_for_same_cdm_relation():
    from colossus.cosmology.cosmology import setCosmology
    from colossus.halo.concentration import concentration
    from pyHalo.Halos.concentration import ConcentrationWDMPolynomial

    class DuttonMaccio:
        def __init__(self, cosmo, **_):
            setCosmology("planck15", persistence="")

        def nfw_concentration(self, mass, z, **_):
            return concentration(0.7 * mass, "200c", z, model="dutton14", range_warning=False)

    reference = ConcentrationWDMPolynomial(
        Planck15, DuttonMaccio, np.log10(compute_half_mode_mass(5)), mc_suppression_redshift_evolution=True
    )
    overrides = {"wdm.particle_kev": 5, "subhalos.concentration_scatter": 0, "line_of_sight.concentration_scatter": 0}
    lens = Simulator("mass-function", overrides=overrides).lens(0)
    for halo, z in zip(lens.halos, lens.redshifts[lens.components["mass"] > 0], strict=True):
        expected = LensCosmo(z, lens.z_source, Planck15).nfw_physical2angle(
            halo["mass"], reference.nfw_concentration(halo["mass"], z)
        )
        np.testing.assert_allclose([halo["shape"], halo["strength"]], expected, rtol=1e-3)
