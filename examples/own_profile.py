"""Register a custom subhalo profile: here the Burkert profile, which has a central core rather than a cusp."""

import numpy as np

from halfmode import lensing

lensing.register_profile("burkert", lambda x: 1 / ((1 + x) * (1 + x**2)))

for profile in ("nfw", "burkert"):
    overrides = {"subhalos.profile": profile, "subhalos.count": 1, "subhalos.mass_min": 1e10}
    simulator = lensing.Simulator("zhang2022-nfw", overrides=overrides)
    difference = simulator.run([0], noise=False).images - simulator.run([0], noise=False, halos=False).images
    print(f"{profile}: the largest change to a pixel is {np.abs(difference).max():.4f} e⁻/s")
