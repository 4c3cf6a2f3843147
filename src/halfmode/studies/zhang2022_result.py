"""The results of the reproduction of Zhang et al. 2022."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from halfmode.runtime.file_format import build_format_header
from halfmode.runtime.results import Printable

CONCENTRATION_FACTORS = 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10
FOOTNOTE = "* The paper's method gives this slope, but the set shows no substructure, so `lens infer` reports none."


@dataclass(frozen=True)
class SlopeEstimate:
    """The maximum-likelihood `slope`, and its 1σ interval from `low` to `high`."""

    slope: float
    low: float
    high: float
    no_substructure: bool

    @property
    def footnote_marker(self) -> str:
        return "*" if self.no_substructure else ""

    def __str__(self) -> str:
        return f"{self.slope:.2f} (+{self.high - self.slope:.2f}, −{self.slope - self.low:.2f}){self.footnote_marker}"


@dataclass(frozen=True, repr=False)
class Reproduction(Printable):
    """The reproduced values, and the path of their HTML `page`.

    `recovery` maps each true slope to the estimate from 10 images of power-law subhalos. Each of `curves` has an
    estimate from 50 images of NFW subhalos at each of `CONCENTRATION_FACTORS`. `scalars` maps a label to (the published
    value, halfmode's value). `sources` describes the source galaxies.
    """

    page: Path
    sources: str
    recovery: Mapping[float, SlopeEstimate]
    curves: Mapping[str, Sequence[SlopeEstimate]]
    mass_fractions: Mapping[str, Mapping[str, float]]
    scalars: Mapping[str, tuple[float, float]]

    @property
    def has_footnote(self) -> bool:
        return any(estimate.no_substructure for curve in self.curves.values() for estimate in curve)

    def to_dict(self) -> dict[str, Any]:
        return {
            **build_format_header("reproduction"),
            **asdict(self),
            "page": self.page.name,
            "factors": CONCENTRATION_FACTORS,
        }

    def __str__(self) -> str:
        lines = [f"Slopes inferred for NFW subhalos, against the concentration factor; sources: {self.sources}"]
        lines.append(f"{'factor':<22}" + "".join(f"{factor:>6g}" for factor in CONCENTRATION_FACTORS))
        for name, curve in self.curves.items():
            lines.append(
                f"{name:<23}" + "".join(f"{estimate.slope:>5.2f}{estimate.footnote_marker:1}" for estimate in curve)
            )
        if self.has_footnote:
            lines.append(FOOTNOTE)
        return "\n".join(lines)
