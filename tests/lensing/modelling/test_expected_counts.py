"""Test the expected subhalo counts against the halos that the simulator draws."""

import numpy as np
import pytest

from halfmode import lensing
from halfmode.lensing.modelling.expected_counts import compute_expected_counts
from halfmode.physics.cosmology import compute_critical_surface_density, compute_kpc_per_arcsec

REDSHIFTS = 0.5, 2.0


def test_expected_count_matches_simulated_lenses():
    overrides = {"z_lens": 0.5, "z_source": 2.0, "wdm.particle_kev": np.inf, "subhalos.log10_surface_density": -1.6}
    simulator = lensing.Simulator(
        "mass-function", overrides=overrides | {"subhalos.mass_min": 1e8, "subhalos.mass_max": 1e12}
    )
    lenses, radius = [simulator.lens(index) for index in range(40)], 1 / compute_kpc_per_arcsec(0.5)
    halos = np.concatenate(
        [lens.components[(lens.redshifts == 0.5) & (lens.components["mass"] > 0)] for lens in lenses]
    )
    deflections = np.array([lensing.Lens(halo[None]).deflection(halo["x"] + radius, halo["y"])[0] for halo in halos])
    massive_count = (np.pi * radius * deflections * compute_critical_surface_density(*REDSHIFTS) > 1e8).sum()
    area = 40 * np.pi * (simulator.config.instrument.pixels * simulator.config.instrument.pixel_scale) ** 2 / 2
    assert massive_count > 50
    assert compute_expected_counts((1e8, 1e5), (0, 0.01), *REDSHIFTS, area)["cold"] == pytest.approx(
        massive_count, abs=3 * massive_count**0.5
    )


def test_high_slope_massive_halos_require_core_collapse():
    counts = compute_expected_counts((1e9, 1e8), (2.5, 0.1), *REDSHIFTS, 10.0)
    assert counts["self-interacting"] > 0.01 > 1000 * counts["cold"]
