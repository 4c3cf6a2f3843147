"""The same tests for every mass profile, with lenstronomy as the reference."""

import numpy as np
import oracle
import pytest
from astropy.cosmology import Planck15
from hypothesis import given
from hypothesis import strategies as st
from lenstronomy.LensModel.lens_model import LensModel

from halfmode import InputError
from halfmode.lensing import Simulator, from_lenstronomy, to_lenstronomy

CENTRE = {"center_x": 0.11, "center_y": -0.07}
PROFILES = {
    "SIE": {"theta_E": 2.8, "e1": 0.2, "e2": -0.2, **CENTRE},
    "SIS": {"theta_E": 1.0, **CENTRE},
    "EPL": {"theta_E": 1.3, "gamma": 2.3, "e1": -0.5, "e2": 0.3, **CENTRE},
    "SPP": {"theta_E": 0.01, "gamma": 1.4, **CENTRE},
    "NFW": {"Rs": 0.23, "alpha_Rs": 0.002, **CENTRE},
    "TNFW": {"Rs": 0.23, "alpha_Rs": 0.002, "r_trunc": 0.6, **CENTRE},
    "MULTIPOLE": {"m": 3, "a_m": 0.04, "phi_m": 0.4, **CENTRE},
    "CSE": {"a": 0.02, "s": 0.3, "e1": 0.0, "e2": 0.0, **CENTRE},
    "SHEAR": {"gamma1": 0.05, "gamma2": -0.08},
    "CONVERGENCE": {"kappa": -0.02},
}
parametrize_profiles = pytest.mark.parametrize("name", PROFILES)
RAYS = np.random.default_rng(0).uniform(-3, 3, (2, 500)).astype(np.float32).astype(float)


def compute_deflection(name, kwargs, x, y):
    return np.array(from_lenstronomy([name], [kwargs]).deflection(x, y))


@parametrize_profiles
def test_deflection_agrees_with_lenstronomy(name):
    expected = np.array(LensModel([name]).alpha(*RAYS, [PROFILES[name]]))
    assert abs(compute_deflection(name, PROFILES[name], *RAYS) - expected).max() < 2e-5 * abs(expected).max()


@parametrize_profiles
def test_divergence_is_twice_the_convergence(name):
    x, y = RAYS[:, np.hypot(*RAYS) > 0.6]
    step = 0.01
    alpha_x_difference = (
        compute_deflection(name, PROFILES[name], x + step, y)[0]
        - compute_deflection(name, PROFILES[name], x - step, y)[0]
    )
    alpha_y_difference = (
        compute_deflection(name, PROFILES[name], x, y + step)[1]
        - compute_deflection(name, PROFILES[name], x, y - step)[1]
    )
    kappa = LensModel([name]).kappa(x, y, [PROFILES[name]])
    assert abs((alpha_x_difference + alpha_y_difference) / (4 * step) - kappa).max() < 5e-3 * max(
        abs(kappa).max(), abs(alpha_x_difference).max() / step
    )


@parametrize_profiles
def test_lenstronomy_round_trip_preserves_deflection(name):
    models, kwargs = to_lenstronomy(from_lenstronomy([name], [PROFILES[name]]))
    expected = LensModel([name]).alpha(*RAYS, [PROFILES[name]])
    np.testing.assert_allclose(LensModel(models).alpha(*RAYS, kwargs), expected, atol=1e-6)


@parametrize_profiles
def test_deflection_is_zero_at_profile_centre(name):
    centred_kwargs = {key: 0.0 if key.startswith("center") else value for key, value in PROFILES[name].items()}
    assert (compute_deflection(name, centred_kwargs, 0.0, 0.0) == 0).all()


@parametrize_profiles
def test_deflection_is_equivariant_under_rotation(name):
    kwargs = dict(PROFILES[name])
    kwargs |= {key: -kwargs[key] for key in ("e1", "e2", "gamma1", "gamma2") if key in kwargs}
    if "center_x" in kwargs:
        kwargs |= {"center_x": -CENTRE["center_y"], "center_y": CENTRE["center_x"]}
    if "phi_m" in kwargs:
        kwargs["phi_m"] += np.pi / 2
    alpha_x, alpha_y = compute_deflection(name, PROFILES[name], *RAYS)
    np.testing.assert_allclose(
        compute_deflection(name, kwargs, -RAYS[1], RAYS[0]), [-alpha_y, alpha_x], atol=1e-5 * abs(alpha_x).max()
    )


def compute_exact_nfw_mass(x, tau=None):
    """Evaluate the projected mass as published by Baltz et al. 2009, with 60 significant digits."""
    import mpmath as mp

    with mp.workdps(60):
        x = mp.mpf(float(x)) + mp.mpf(10) ** -25
        f = mp.re(mp.acos(1 / x) / mp.sqrt(x * x - 1))
        f = abs(f)
        if tau is None:
            return float(mp.log(x / 2) + f)
        tau = mp.mpf(tau)
        s = mp.sqrt(tau**2 + x * x)
        bracket_term = (tau**2 - 1 + 2 * x * x) * f + mp.pi * tau + (tau**2 - 1) * mp.log(tau)
        bracket_term += s * (-mp.pi + (tau**2 - 1) / tau * mp.log(x / (tau + s)))
        return float(tau**2 / (tau**2 + 1) ** 2 * bracket_term)


BRANCH_BOUNDARY_RADII = [
    1,
    0.5,
    *(centre * (1 + sign * offset) for centre in (0.5, 1) for sign in (1, -1) for offset in (1e-3, 1e-5, 1e-7)),
]
RADII = np.array([*np.geomspace(1e-6, 1e4, 61), *BRANCH_BOUNDARY_RADII], np.float32)


@pytest.mark.parametrize(("tau", "tolerance"), [(None, 3e-6), (0.3, 1e-3), (1, 1e-3), (5, 1e-3), (40, 1e-3)])
def test_nfw_mass_is_accurate_in_float32_at_all_radii_and_branch_boundaries(tau, tolerance):
    kwargs = {"Rs": 1.0, "alpha_Rs": 1 - np.log(2)} | ({} if tau is None else {"r_trunc": tau})
    actual = compute_deflection("NFW" if tau is None else "TNFW", kwargs, RADII, 0.0)[0] * RADII
    expected = np.array([compute_exact_nfw_mass(x, tau) for x in RADII])
    np.testing.assert_allclose(actual, expected, rtol=tolerance)
    np.testing.assert_allclose(
        actual[-len(BRANCH_BOUNDARY_RADII) :], expected[-len(BRANCH_BOUNDARY_RADII) :], rtol=3e-5
    )


@pytest.mark.parametrize(("tau", "tolerance"), [(500, 2e-3), (1e5, 1e-5), (1e12, 1e-5)])
def test_truncated_nfw_converges_to_nfw_at_large_tau(tau, tolerance):
    nfw_kwargs, radii = {"Rs": 1.0, "alpha_Rs": 1.0}, np.geomspace(1e-3, 10, 50)
    np.testing.assert_allclose(
        compute_deflection("TNFW", nfw_kwargs | {"r_trunc": tau}, radii, 0.0),
        compute_deflection("NFW", nfw_kwargs, radii, 0.0),
        rtol=tolerance,
    )


@given(st.floats(1.01, 2.99), st.floats(-0.2, 0.2), st.floats(-0.2, 0.2), st.floats(-4.5, -1.5))
def test_power_law_agrees_with_lenstronomy_across_subhalo_prior(gamma, e1, e2, log_strength):
    theta_E = 10 ** max(log_strength / (gamma - 1), -300)
    kwargs = {"theta_E": theta_E, "gamma": gamma, "e1": e1, "e2": e2, "center_x": 0.0, "center_y": 0.0}
    x, y = RAYS[:, :60] * np.geomspace(0.01, 1, 60)
    expected = np.array(LensModel(["EPL"]).alpha(x, y, [kwargs]))
    assert (np.hypot(*(compute_deflection("EPL", kwargs, x, y) - expected)) <= 2e-5 * np.hypot(*expected)).all()


@pytest.mark.parametrize("gamma", [1.01, 1.1, 2.0, 2.9, 2.99])
def test_simulated_lens_deflection_agrees_with_lenstronomy(gamma):
    lens = Simulator("zhang2022", overrides={"gamma": gamma, "subhalos.count": 60}).lens(3)
    halos = lens.halos
    assert len(halos) == 60
    assert (halos["strength"] > 1e-6).all()
    x, y = np.concatenate([RAYS, [halos["x"] + 0.008, halos["y"] + 0.008]], 1).astype(np.float32).astype(float)
    models, kwargs = to_lenstronomy(lens)
    error = np.hypot(*(np.array(lens.deflection(x, y)) - LensModel(models).alpha(x, y, kwargs)))
    distances = np.hypot(x[:, None] - halos["x"], y[:, None] - halos["y"])
    nearest = halos[distances.argmin(1)]
    tolerance = 1e-5 + 1e-4 * nearest["strength"] * distances.min(1) ** (2 - nearest["shape"])
    assert (error < tolerance)[distances.min(1) > 0.01].all()


@pytest.mark.parametrize("log_half_mode_mass", [0, 7.5], ids=["cold", "warm"])
def test_pyhalo_realisation_ray_shooting_agrees_with_lenstronomy(log_half_mode_mass):
    realisation = oracle.draw_pyhalo_realisation(log_half_mode_mass, log_mlow=8)
    models, redshifts, kwargs, _ = realisation.lensing_quantities()
    models = ["SIE", *models]
    redshifts = [0.5, *redshifts]
    kwargs = [PROFILES["SIE"] | {"theta_E": 1.0}, *kwargs]
    reference_model = LensModel(models, z_source=1.5, lens_redshift_list=redshifts, multi_plane=True, cosmo=Planck15)
    assert len(set(redshifts)) > 10
    actual = from_lenstronomy(models, kwargs, redshifts, z_source=1.5).ray_shooting(*RAYS / 2)
    assert abs(np.array(actual) - reference_model.ray_shooting(*RAYS / 2, kwargs)).max() < 1e-4


@pytest.mark.parametrize(
    ("models", "kwargs", "message"),
    [
        (["NFV"], [{}], "did you mean 'NFW'"),
        (["SIS"], [{"theta_e": 1}], "check theta_E, theta_e"),
        (["SIS", "SHEAR"], [{"theta_E": 1}], "length 2 but kwargs_lens has length 1"),
        (["SPP"], [{"theta_E": 1, "gamma": 3.2}], "outside the supported range"),
        (["SIS"], [{"theta_E": np.nan}], "outside the supported range"),
    ],
)
def test_from_lenstronomy_rejects_invalid_components(models, kwargs, message):
    with pytest.raises(InputError, match=message):
        from_lenstronomy(models, kwargs)
