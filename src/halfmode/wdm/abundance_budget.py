"""The systematic errors between a box's projected abundance and the Σ that lenses measure. All lenses share them.

`benchmarks/galaxy_budget.py` measures the terms for TNG100, and `docs/limit.md` tabulates them. The change of Σ with
redshift is not a term here, because the limit marginalises over `JointAnalysisSettings.scalings`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple


class BudgetTerm(NamedTuple):
    """A correction to log10 Σ, and its standard deviation, in dex."""

    name: str
    shift: float
    sigma: float


@dataclass(frozen=True)
class AbundanceBudget:
    """Independent terms, whose shifts add linearly and whose standard deviations add in quadrature."""

    terms: tuple[BudgetTerm, ...]

    @property
    def shift(self) -> float:
        return sum(term.shift for term in self.terms)

    @property
    def sigma(self) -> float:
        return math.hypot(*(term.sigma for term in self.terms))


ABUNDANCE_BUDGET = AbundanceBudget(
    (
        # Symphony's projected density is 0.11 dex above TNG100's, and its count within the virial radius 0.20 dex.
        BudgetTerm("resolution and disruption", 0.05, 0.20),
        # The density within 10 kpc over that within 30 kpc. The error allows for Einstein radii below 10 kpc.
        BudgetTerm("aperture", 0.10, 0.05),
        # The measured slopes, -0.85 in TNG100 and -0.92 in Symphony, shift Σ at 1e8 M☉ by -0.07 and +0.03 dex.
        BudgetTerm("extrapolation below 1e9 M☉", -0.02, 0.07),
        # The shift is the setting `infall_factor`. The error, a factor of 2, is a judgement.
        BudgetTerm("bound against infall mass", 0.0, 0.30),
        # A judged 0.15 dex between real and simulated luminosities, times the measured d log Σ / d log L of 0.7.
        BudgetTerm("lens light", 0.0, 0.10),
    )
)
