"""The options of `lens scan` that follow up a subhalo: its position, its density profile and its redshift."""

import math
from dataclasses import dataclass
from typing import Any

from halfmode.runtime.errors import InputError, suggest_name

POWER_LAW_PROFILE, NFW_PROFILE = PROFILES = "power_law", "nfw"


@dataclass(frozen=True)
class ScanOptions:
    """Where a scan fits a halo, and with which model.

    Attributes:
        position: The (x, y) in arcsec from the lens's centre at which to fit one halo, or None to search the arcs.
        profile: One of `PROFILES`.
        free_redshift: Whether the halo's redshift is fitted, instead of being that of the lens.
    """

    position: tuple[float, float] | None = None
    profile: str = POWER_LAW_PROFILE
    free_redshift: bool = False

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise InputError(f"there is no halo profile {self.profile!r}; {suggest_name(str(self.profile), PROFILES)}")
        if self.free_redshift and self.profile != NFW_PROFILE:
            raise InputError(f"a free redshift needs the profile {NFW_PROFILE!r}; add `--profile {NFW_PROFILE}`")
        if self.position is not None:
            object.__setattr__(self, "position", _parse_position(self.position))


def _parse_position(position: Any) -> tuple[float, float]:
    message = f"position must be two finite numbers, x and y in arcsec from the lens's centre, not {position!r}"
    try:
        x, y = map(float, position)
    except TypeError, ValueError:
        raise InputError(message) from None
    if isinstance(position, str | bytes) or not (math.isfinite(x) and math.isfinite(y)):
        raise InputError(message)
    return x, y
