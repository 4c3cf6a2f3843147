"""Joint analysis of lens likelihoods and galaxy predictions, for a posterior on the dark-matter particle mass.

`docs/limit.md` derives the method. The thermal-relic mass M is parameterised as 1/M in 1/keV, so that cold dark matter
is 0, and sets the half-mode mass by the relation of Viel et al. 2005. Σ is the surface density of subhalos.
"""

from halfmode.physics.mass_function import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY

__all__ = ["INVERSE_MASS_KEY", "SURFACE_DENSITY_KEY"]
