"""The printed form of subhalo candidates."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfmode.lensing.modelling.results import Candidate

_LIMIT_LABELS = {"mass_within_1kpc": "M☉ within 1 kpc", "m200": "M☉ in M200"}


def format_candidate(candidate: Candidate) -> list[str]:
    """Return the lines of `candidate` in a printed fit: none unless it is detected or at a requested position."""
    if candidate.detected:
        return _format_detection(candidate)
    if candidate.requested_position is None:
        return []
    x, y = candidate.requested_position
    outcome = candidate.rejection_reason or f"score {candidate.score:.1f}"
    lines = [f"  no detection at ({x:+.2f}″, {y:+.2f}″): {outcome}"]
    return [*lines, f"    {format_upper_limits(candidate)}"] if candidate.upper_limits95 else lines


def format_upper_limits(candidate: Candidate) -> str:
    """Format the `upper_limits95` of `candidate`, which must not be empty."""
    limits = [f"{limit:.1e} {_LIMIT_LABELS[name]}" for name, limit in candidate.upper_limits95.items()]
    return f"95% upper limits: {', '.join(limits).replace('e+0', 'e').replace('e+', 'e')}"


def format_nfw_parameters(candidate: Candidate) -> str:
    """Format the medians and 68% intervals of an NFW `candidate`."""
    clauses = []
    for name, label, spec in (
        ("m200", "log₁₀ M200/M☉", ".2f"),
        ("concentration", "log₁₀ c", ".2f"),
        ("redshift", "redshift", ".3f"),
    ):
        if (estimate := getattr(candidate, name)) is not None:
            values = estimate.mean, *candidate.intervals68[name]
            median, lower, upper = values if name == "redshift" else map(math.log10, values)
            clauses.append(f"{label} {median:{spec}} ({lower:{spec}} to {upper:{spec}})")
    return ", ".join(clauses)


def _format_detection(detection: Candidate) -> list[str]:
    mass_text = ""
    if (mass := detection.mass_within_1kpc) is not None:
        mass_text = f"({replace(mass, mean=mass.mean / 1e9, std=mass.std / 1e9):.2f})e9 M☉ within 1 kpc, "
    kind = "luminous satellite" if detection.luminous else "halo" if detection.redshift else "subhalo"
    lines = [
        f"  {kind} at ({detection.x:+.2f}″, {detection.y:+.2f}″): {mass_text}slope {detection.slope:.2f}, "
        f"false-alarm probability {detection.false_alarm_probability:.1g}"
    ]
    if detection.m200 is not None:
        lines.append(f"    as an NFW halo: {format_nfw_parameters(detection)}")
    if detection.expected_count:
        counts = ", ".join(
            f"{_format_expected_count(count)} if {population}" for population, count in detection.expected_count.items()
        )
        lines.append(f"    expected here, as heavy and as steep: {counts}")
    return lines


def _format_expected_count(count: float) -> str:
    """Format `count`, with a floor: the populations' tails are too uncertain to quote smaller values."""
    return f"{count:.1g}" if count >= 1e-4 else "under 0.0001"
