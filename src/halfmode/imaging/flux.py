"""Derive the flux scale of an image (AB zero point, electron rate, luminosity) from its unit and its header."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from astropy import units

from halfmode.imaging.headers import Header
from halfmode.imaging.instrument_table import find_instrument_spec
from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import warn_once

JANSKY_AB_MAGNITUDE = 8.9
ZERO_POINT_TOLERANCE = 0.1  # magnitudes
LEGACY_SURVEY_PIXEL_SCALE = 0.262  # arcsec
_ZERO_POINT_KEYWORDS = "MAGZERO", "ABMAG", "ZP", "MAGZP", "ZPAB", "PHOTZP"
_GAIN_KEYWORDS = "ATODGAIN", "ADCGAIN", "CCDGAIN", "EGAIN", "GAIN"
_FLAM_UNIT = units.erg / units.s / units.cm**2 / units.AA
# Case-insensitive substitutions, applied in order, from the spellings in headers to those of astropy.
_UNIT_SUBSTITUTIONS = {
    r"\s*(/|\bper\b)\s*pix(els?)?\b": "",
    r"\s*\bper\s+": "/",
    r"\beps\b": "electron/s",
    r"\bcps\b": "adu/s",
    r"\belectrons?\b|(?<![\w.])e[-⁻]?(?![\w+])": "electron",
    r"\b(counts?|cts?|adus?|dn)\b": "adu",
    r"\b(s|secs?|seconds?)\b": "s",
    r"\b(nanomagg(y|ie)s?|nmgy)\b": f"{10 ** (0.4 * (JANSKY_AB_MAGNITUDE - 22.5))} Jy",
    r"\b(maggy|maggies|mgy)\b": f"{10 ** (0.4 * JANSKY_AB_MAGNITUDE)} Jy",
    # In uniform case the prefix M is ambiguous. Per steradian it is JWST's mega; otherwise the unit is left unparsable.
    r"(?-i:MJY|mjy)\s*/\s*sr": "MJy/sr",
    r"(?-i:MJY)": "ambiguous",
    r"j(ansk(y|ie)s?|y)\b": "Jy",
    r"\bmicro-?Jy|[µμu]Jy": "uJy",
    r"\bn(ano-?)?Jy": "nJy",
    r"\bmilli-?Jy": "mJy",
    r"\bmega-?Jy": "MJy",
    r"\b(sr|steradians?)\b": "sr",
    r"\bergs?\b": "erg",
    r"\bhz\b": "Hz",
}


@dataclass(frozen=True)
class FluxScale:
    """A pixel value of 1 as an AB magnitude, a rate in e⁻/s and a luminosity in erg/s/Hz. Each is None if unknown."""

    zero_point: float | None = None
    electron_rate: float | None = None
    luminosity: float | None = None

    @property
    def electron_zero_point(self) -> float | None:
        """The AB magnitude of 1 e⁻/s."""
        if self.zero_point is None or self.electron_rate is None:
            return None
        return self.zero_point + 2.5 * math.log10(self.electron_rate)

    def resolve_electron_rate(self, electron_zero_point: float | None) -> float | None:
        """Return `electron_rate`, or derive it from `electron_zero_point`, the AB magnitude of 1 e⁻/s."""
        if self.electron_rate is not None or self.zero_point is None or electron_zero_point is None:
            return self.electron_rate
        return compute_flux_ratio(self.zero_point, electron_zero_point)


def compute_flux_ratio(zero_point: float, target_zero_point: float) -> float:
    """Compute the factor that converts pixel values from `zero_point` to `target_zero_point`."""
    return 10 ** (0.4 * (target_zero_point - zero_point))


@lru_cache(256)
def parse_unit(text: str) -> units.UnitBase:
    """Parse a BUNIT string. An unrecognised unit is returned as dimensionless, so it matches no flux unit."""
    for pattern, replacement in _UNIT_SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    # The FITS standard discourages multiple slashes, but archives use them, so each divisor is parsed separately.
    numerator, *divisors = text.split("/")
    try:
        unit = math.prod((units.Unit(divisor) ** -1 for divisor in divisors), start=units.Unit(numerator.strip()))
    except ValueError, TypeError:
        return units.one
    return unit if 0 < unit.scale < math.inf else units.one


def get_header_unit(header: Header) -> str | None:
    """Return BUNIT. Legacy Survey cut-outs have none, and are in nanomaggies at the survey's native pixel scale."""
    if unit := header.get_text("BUNIT"):
        return unit
    is_legacy_survey = re.match(r"legacy|decals|ls\b", header.get_text("SURVEY"), re.IGNORECASE)
    return (
        "nanomaggy" if is_legacy_survey and abs((header.pixel_scale or 0) - LEGACY_SURVEY_PIXEL_SCALE) < 0.002 else None
    )


def _get_conversion_factor(unit: units.UnitBase, target_unit: units.UnitBase) -> float | None:
    return float(unit.to(target_unit)) if unit.is_equivalent(target_unit) else None


def match_noise_unit(
    map_unit: str, image_unit: str, exposure: float | None, pixel_scale: float | None
) -> tuple[int, float] | None:
    """Relate the BUNIT of a noise map to that of its image, or return None if they are unrelated or unrecognised.

    Return (power, factor), where `power` is 1 for an rms, 2 for a variance and -2 for an inverse variance, and
    `factor` converts the rms to `image_unit`. `exposure` (s) and `pixel_scale` (arcsec) allow for rates and for
    surface brightnesses.
    """
    source, target = parse_unit(map_unit), parse_unit(image_unit)
    if not (source.bases and target.bases):
        return None
    multipliers = [units.one]
    if exposure:
        multipliers += [units.Unit(exposure * units.s) ** sign for sign in (1, -1)]
    if pixel_scale:
        multipliers += [units.Unit(pixel_scale * units.arcsec) ** power for power in (2, -2)]
    for power, multiplier in product((1, 2, -2), multipliers):
        if factor := _get_conversion_factor(source ** (1 / power) * multiplier, target):
            return power, factor
    return None


def _compute_ab_magnitude(jansky: float) -> float:
    return JANSKY_AB_MAGNITUDE - 2.5 * math.log10(jansky)


@lru_cache(256)
def _convert_unit_to_jansky(text: str, pivot_wavelength: float | None, pixel_scale: float | None) -> float | None:
    """Convert a pixel value of 1 in the unit `text` to Jy, or return None if that is not possible.

    A unit per wavelength needs `pivot_wavelength` (Å), and a surface brightness needs `pixel_scale` (arcsec).
    """
    unit = parse_unit(text)
    equivalencies = [] if pivot_wavelength is None else units.spectral_density(pivot_wavelength * units.AA)
    candidate_units = [unit] if pixel_scale is None else [unit, unit * units.Unit(pixel_scale * units.arcsec) ** 2]
    for candidate in candidate_units:
        if candidate.is_equivalent((units.Jy, _FLAM_UNIT)):
            return (
                float(candidate.to(units.Jy, 1, equivalencies))
                if candidate.is_equivalent(units.Jy, equivalencies)
                else None
            )
    return None


def _read_header_zero_points(header: Header, count_rate: float | None) -> dict[str, float]:
    """Read the AB zero point that each keyword implies.

    HST's PHOTFLAM and PHOTFNU calibrate a count rate, so they need `count_rate`, the counts/s of a pixel value of 1.
    """
    zero_points = {
        keyword: value for keyword in _ZERO_POINT_KEYWORDS if (value := header.get_number(keyword)) is not None
    }
    if flux := header.get_first_positive("FLUXMAG0"):
        zero_points["FLUXMAG0"] = 2.5 * math.log10(flux)
    if count_rate is None:
        return zero_points
    flam, pivot_wavelength = header.get_first_positive("PHOTFLAM"), header.get_first_positive("PHOTPLAM")
    if flam and pivot_wavelength:
        flux_density = flam * count_rate * _FLAM_UNIT
        zero_points["PHOTFLAM"] = _compute_ab_magnitude(
            flux_density.to_value(units.Jy, units.spectral_density(pivot_wavelength * units.AA))
        )
    if fnu := header.get_first_positive("PHOTFNU"):
        zero_points["PHOTFNU"] = _compute_ab_magnitude(fnu * count_rate)
    return zero_points


def _resolve_zero_point(header: Header, jansky: float | None, count_rate: float | None) -> float | None:
    """Return the AB zero point. Raise `InputError` if it comes from keywords that conflict or are implausible.

    A flux unit (`jansky`) takes precedence, because tools that convert an image leave its old keywords in place.
    """
    zero_points = _read_header_zero_points(header, count_rate)
    zero_point = next(iter(zero_points.values()), None) if jansky is None else _compute_ab_magnitude(jansky)
    if zero_point is None:
        return None
    conflicting_keywords = [
        keyword for keyword, value in zero_points.items() if not abs(value - zero_point) <= ZERO_POINT_TOLERANCE
    ]
    if jansky is not None:
        for keyword in conflicting_keywords:
            warn_once(
                f"{keyword} = {zero_points[keyword]:.4g} is ignored: the unit gives a zero point of {zero_point:.4g}"
            )
    elif conflicting_keywords or not 0 < zero_point < 50:
        summary = ", ".join(f"{keyword} gives {value:.4g}" for keyword, value in zero_points.items())
        raise InputError(f"{header.name} has conflicting or implausible zero points ({summary}); set zero_point")
    return zero_point


def derive_flux_scale(
    header: Header,
    unit: str | None = None,
    pixel_scale: float | None = None,
    exposure: float | None = None,
    zero_point: float | None = None,
) -> FluxScale:
    """Derive the flux scale from `header`. Each other argument that is not None overrides the header's value."""
    unit, exposure = unit or get_header_unit(header) or "", exposure or header.exposure
    parsed_unit = parse_unit(unit)
    exposure_seconds = exposure or header.get_first_positive("EXPTIME")
    rate_unit = (
        parsed_unit
        if exposure_seconds is None or units.s in parsed_unit.bases
        else parsed_unit / units.Unit(exposure_seconds * units.s)
    )
    electron_rate, adu_rate = (
        _get_conversion_factor(rate_unit, units.electron / units.s),
        _get_conversion_factor(rate_unit, units.adu / units.s),
    )
    if zero_point is None:
        jansky = _convert_unit_to_jansky(unit, header.get_first_positive("PHOTPLAM"), pixel_scale or header.pixel_scale)
        zero_point = _resolve_zero_point(header, jansky, electron_rate or adu_rate)
    if adu_rate is not None and (spec := find_instrument_spec(header.instrument)) and spec.counts_are_electrons:
        electron_rate = adu_rate
    elif "COMBINET" in header:
        # SWarp (COMBINET) rescales pixels regardless of BUNIT, and records the electrons per pixel value as GAIN.
        gain = header.get_first_positive("GAIN")
        electron_rate = gain / exposure if gain and exposure and zero_point else electron_rate
    elif adu_rate is not None and (gain := header.get_first_positive(*_GAIN_KEYWORDS)):
        electron_rate = adu_rate * gain
    return FluxScale(zero_point, electron_rate, _get_conversion_factor(parsed_unit, units.erg / units.s / units.Hz))
