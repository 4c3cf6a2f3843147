"""Cored and core-collapsed halos of self-interacting dark matter, with pyHalo as the reference."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from astropy.cosmology import Planck15
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LensModel.Profiles.nfw_core_truncated import TNFWC
from scipy.integrate import quad

from halfmode.lensing import Lens, Simulator, from_lenstronomy, register_profile, to_lenstronomy
from halfmode.lensing.raytracing.profiles import CORED_NFW, POWER_LAW
from halfmode.physics import cosmology
from halfmode.physics.halos import compute_r200

BASE_OVERRIDES = {"z_lens": 0.5, "z_source": 1.5, "wdm.inverse_kev": 0, "line_of_sight": None, "instrument.pixels": 32}
RADII = np.geomspace(0.01, 300, 60)


def draw_subhalos(subhalo_settings, index=0):
    overrides = {f"subhalos.{key}": value for key, value in subhalo_settings.items()}
    return Simulator("mass-function", overrides=BASE_OVERRIDES | overrides).lens(index).halos


def build_centred_lens(halo):
    halo = np.array([halo])
    halo["x"] = halo["y"] = 0
    return Lens(halo)


def compute_halo_concentration(halo):
    return (
        compute_r200(halo["mass"], cosmology.compute_critical_density(0.5))
        / cosmology.compute_kpc_per_arcsec(0.5)
        / halo["shape"]
    )


@pytest.mark.parametrize(("core", "tau"), [(0.02, 30), (0.5, 3), (0.9, 10), (0.5, 1.01), (0.18, 0.2)])
def test_cored_nfw_deflection_matches_tnfwc(core, tau):
    kwargs = [{"alpha_Rs": 0.01, "Rs": 0.2, "r_core": 0.2 * core, "r_trunc": 0.2 * tau}]
    expected = LensModel(["TNFWC"]).alpha(0.12 * RADII, 0.16 * RADII, kwargs)
    actual = from_lenstronomy(["TNFWC"], kwargs).deflection(0.12 * RADII, 0.16 * RADII)
    np.testing.assert_allclose(actual, expected, rtol=0.005, atol=0.002 * np.max(expected))


def test_cored_nfw_has_m200_before_truncation_and_matches_truncated_nfw_draws():
    cusped, cored = (draw_subhalos({"count": 5, "profile": name}) for name in ("truncated_nfw", "cored_nfw"))
    for field in ("x", "mass", "shape"):
        np.testing.assert_array_equal(cored[field], cusped[field])
    np.testing.assert_allclose(cored["a"], cusped["a"], rtol=0.011)
    for halo, kwargs in zip(cored, to_lenstronomy(Lens(cored))[1], strict=True):
        scale_radius, core = kwargs["Rs"], kwargs["r_core"]
        central_density = TNFWC().alpha2rho0(kwargs["alpha_Rs"], scale_radius, core, kwargs["r_trunc"])
        mass_integral = quad(
            lambda x, b=core / scale_radius: x * x / np.hypot(x, b) / (1 + x * x), 0, compute_halo_concentration(halo)
        )[0]
        mass = (
            4
            * np.pi
            * central_density
            * scale_radius**3
            * mass_integral
            * cosmology.compute_critical_surface_density(0.5, 1.5)
        )
        assert mass == pytest.approx(halo["mass"], rel=1e-3)


def test_collapsed_halo_matches_coreless_pyhalo_power_law():
    from pyHalo.Cosmology.cosmology import Cosmology
    from pyHalo.Halos.HaloModels.powerlaw import PowerLawFieldHalo
    from pyHalo.Halos.lens_cosmo import LensCosmo

    lens_cosmo = LensCosmo(0.5, 1.5, Cosmology(astropy_instance=Planck15))
    profile_arguments = {"log_slope_halo": 2.5, "x_core_halo": 1e-6}
    collapsed = draw_subhalos({"count": 3, "collapsed_fraction": 1, "collapsed_gamma": 2.5})
    for halo, nfw_halo in zip(collapsed, draw_subhalos({"count": 3}), strict=True):
        c200 = compute_halo_concentration(nfw_halo)
        relation = SimpleNamespace(nfw_concentration=lambda *_, c200=c200: c200)
        reference = PowerLawFieldHalo(
            halo["mass"], 0, 0, None, 0.5, False, lens_cosmo, profile_arguments, None, relation, 1
        )
        radii = nfw_halo["shape"] * RADII[15:]
        expected = LensModel(reference.lenstronomy_ID).alpha(radii, 0 * radii, reference.lenstronomy_params[0])[0]
        np.testing.assert_allclose(build_centred_lens(halo).deflection(radii, 0)[0], expected, rtol=0.02)


def test_collapsed_counts_per_mass_decade_match_pyhalo(monkeypatch):
    # pyHalo 1.5.2 imports these, unused here. The first two need profiles that lenstronomy 1.14 lacks.
    for name in ("pyHalo.Halos.HaloModels.globular_cluster", "pyHalo.Halos.HaloModels.core_collapsed_halo", "mcfit"):
        monkeypatch.setitem(sys.modules, name, Mock())
    from pyHalo.realization_extensions import RealizationExtensions

    overrides = {"profile": "cored_nfw", "collapsed_fraction": 0.4, "collapsed_per_dex": -0.3}
    halos = draw_subhalos({"count": 9000, "mass_slope": -1} | overrides)
    assert set(halos["kind"]) == {POWER_LAW, CORED_NFW}
    pyhalo_halos = [SimpleNamespace(mass=mass, mdef="TNFW", is_subhalo=True) for mass in halos["mass"]]
    collapse_probabilities = [lambda halo: 0.4 - 0.3 * np.log10(halo.mass / 1e8)]
    np.random.seed(0)  # noqa: NPY002  (pyHalo draws from the global generator)
    reference = RealizationExtensions(SimpleNamespace(halos=pyhalo_halos)).core_collapse_by_mass(
        [[7, 10]], [], collapse_probabilities, []
    )
    actual, expected = (
        np.histogram(np.log10(halos["mass"][rows]), [7, 8, 9, 10])[0]
        for rows in (halos["kind"] == POWER_LAW, reference)
    )
    assert (abs(actual - expected) < 4 * np.sqrt(expected)).all()
    assert actual[0] > 2 * actual[1] > 10 * actual[2] > 0


def test_larger_collapsed_fraction_selects_superset_for_any_profile():
    register_profile("registered_burkert", lambda x: 1 / ((1 + x) * (1 + x**2)))
    low_fraction, high_fraction, registered = (
        draw_subhalos({"count": 40, "collapsed_fraction": fraction, "profile": name})
        for fraction, name in ((0.2, "nfw"), (0.6, "nfw"), (0.6, "registered_burkert"))
    )
    low_fraction, high_fraction, registered = (
        set(population["mass"][population["kind"] == POWER_LAW])
        for population in (low_fraction, high_fraction, registered)
    )
    assert set() < low_fraction < high_fraction == registered


def test_tree_sum_matches_direct_sum_for_mixed_profiles():
    overrides = BASE_OVERRIDES | {
        "subhalos.profile": "cored_nfw",
        "subhalos.collapsed_fraction": 0.3,
        "instrument.pixels": 64,
    }
    overrides |= {"subhalos.count": 300, "lens_light": None}
    tree_simulator, direct_simulator = (
        Simulator("mass-function", overrides=overrides | {"accuracy.tolerance": value}) for value in (5e-6, 0)
    )
    expected = direct_simulator.run(range(3), noise=False).images
    assert abs(direct_simulator.run(range(3), noise=False, halos=False).images - expected).max() > 0.01 * expected.max()
    np.testing.assert_allclose(tree_simulator.run(range(3), noise=False).images, expected, atol=1e-3 * expected.max())
