"""Read the instrument, filter, exposure time and WCS from a header, following each archive's conventions."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from astropy import units
from astropy.io import fits

from halfmode.imaging.instrument_table import parse_instrument_name
from halfmode.runtime.errors import InputError

if TYPE_CHECKING:
    from astropy.wcs import WCS

Cards = Mapping[str, object]

_SCALE_KEYWORDS = "PIXSCALE", "PIXSCL", "PIXELSCL"
# JWST's XPOSURE was up to 8 times too high before pipeline 1.12, so EFFEXPTM comes first.
_EXPOSURE_KEYWORDS = "EXPTIME", "EFFEXPTM", "XPOSURE", "TEXPTIME"
# WFPC2 stores a filter's number in FILTER1 and its name in FILTNAM1. JWST's narrower filter is in PUPIL.
_FILTER_KEYWORDS = "FILTNAM1", "FILTNAM2", "PUPIL", "FILTER", "FILTER1", "FILTER2", "BAND"
_SPACE_FILTER = re.compile(r"\bF\d{3,4}[A-Z]+2?\b", re.IGNORECASE)
_NO_FILTER = re.compile(r"CLEAR.*|POL\d.*|N/A|NONE|[\d.]*", re.IGNORECASE)
_PIXEL_MATRIX_CARD = re.compile(r"(CD|PC)[12]_[12]|CDELT[12]")
_WCS_CARD = re.compile(r"(CTYPE|CUNIT|CRVAL|CRPIX|CROTA)[12]|PV[12]_\d+|L(ON|AT)POLE|RADESYS|EQUINOX")
_WCS_STRING_KEYWORDS = {"CTYPE1", "CTYPE2", "CUNIT1", "CUNIT2", "RADESYS", "EQUINOX"}
_SIP_CARD = re.compile(r"[AB]P?_(ORDER|\d+_\d+)")
# A PHOTPLAM outside this range, in Å, is a placeholder or in another unit.
_PIVOT_WAVELENGTH_RANGE = 1e3, 3e5


@dataclass(frozen=True)
class Header:
    """The keywords of the image `name`. `layers` lists its HDU's cards, then the inherited cards, in lookup order."""

    name: str
    layers: tuple[Cards, ...] = ()

    def __contains__(self, keyword: str) -> bool:
        return self.get(keyword) is not None

    def drop_inherited_cards(self) -> Header:
        return Header(self.name, self.layers[:1])

    def get(self, keyword: str) -> object:
        """Return the first value of `keyword` in `layers`, or None."""
        try:
            return next((value for cards in self.layers if (value := cards.get(keyword)) is not None), None)
        except fits.VerifyError:
            raise InputError(f"{self.name}: its keyword {keyword} cannot be read") from None

    def get_text(self, keyword: str) -> str:
        """Return the value of `keyword` as a stripped string, which is empty if the keyword is absent."""
        value = self.get(keyword)
        return "" if value is None else str(value).strip()

    def get_number(self, keyword: str) -> float | None:
        """Return the value of `keyword` as a float, or None if it is absent or blank."""
        if not (text := self.get_text(keyword)):
            return None
        try:
            return float(text)
        except ValueError:
            raise InputError(f"{self.name}: its keyword {keyword} is {text!r}, which is not a number") from None

    def get_first_positive(self, *keywords: str, lower_bound: float = 0) -> float | None:
        """Return the first finite value of `keywords` that exceeds `lower_bound`, or None."""
        values = (self.get_number(keyword) for keyword in keywords)
        return next((value for value in values if value is not None and lower_bound < value < math.inf), None)

    @property
    def exposure(self) -> float | None:
        """The exposure time in seconds. Values up to 1 are ignored: tools that normalise an image write 1."""
        return self.get_first_positive(*_EXPOSURE_KEYWORDS, lower_bound=1)

    @property
    def filter(self) -> str | None:
        """The filter name, ignoring clear and polarising elements."""
        for cards in self.layers:
            for keyword in _FILTER_KEYWORDS:
                text = Header(self.name, (cards,)).get_text(keyword)
                if names := _SPACE_FILTER.findall(text):
                    return names[-1]  # grizli concatenates the filter and pupil wheels, as in F444W-F470N
                if keyword != "PUPIL" and not _NO_FILTER.fullmatch(text):
                    return text.split()[0]
        return None

    @property
    def instrument(self) -> str | None:
        return parse_instrument_name(" ".join(map(self.get_text, ("TELESCOP", "INSTRUME", "DETECTOR", "FILTER"))))

    @property
    def detector(self) -> str | None:
        """DETECTOR, or NICMOS's CAMERA."""
        return self.get_text("CAMERA") or self.get_text("DETECTOR") or None

    @property
    def wavelength(self) -> float | None:
        """The pivot wavelength in µm, from PHOTPLAM."""
        minimum, maximum = _PIVOT_WAVELENGTH_RANGE
        angstroms = self.get_first_positive("PHOTPLAM", lower_bound=minimum)
        return angstroms / 1e4 if angstroms is not None and angstroms < maximum else None

    @cached_property
    def wcs(self) -> WCS | None:
        """The WCS of the two image axes, or None if the header has no CD, PC or CDELT card."""
        wcs_layer = next((cards for cards in self.layers if any(map(_PIXEL_MATRIX_CARD.fullmatch, cards))), None)
        if wcs_layer is None:
            return None
        from astropy.wcs import WCS

        # Drizzled files retain the SIP distortion terms of their exposures. They apply only if CTYPE1 contains -SIP.
        patterns = (
            [_PIXEL_MATRIX_CARD, _WCS_CARD, _SIP_CARD]
            if "-SIP" in self.get_text("CTYPE1")
            else [_PIXEL_MATRIX_CARD, _WCS_CARD]
        )
        cards = {key: self.get(key) for key in wcs_layer if any(pattern.fullmatch(key) for pattern in patterns)}
        for key in cards.keys() - _WCS_STRING_KEYWORDS:
            cards[key] = self.get_number(key)
        for key in cards.keys() & {"CUNIT1", "CUNIT2"}:
            cards[key] = re.sub(r"^degrees?$", "deg", self.get_text(key).lower())
        try:
            wcs = WCS(fits.Header({key: value for key, value in cards.items() if value is not None}), fix=False)
            wcs.wcs.set()
        except (ValueError, KeyError, TypeError, MemoryError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{self.name}: its WCS cannot be read ({cause}); correct or remove it") from None
        return wcs

    @cached_property
    def pixel_matrix(self) -> np.ndarray | None:
        """The (2, 2) Jacobian of sky position in arcsec with respect to (column, row), or None if unavailable."""
        if self.wcs is None or self.wcs.naxis != 2:
            return None
        matrix = self.wcs.wcs.get_cdelt()[:, None] * self.wcs.wcs.get_pc()
        unit = self.wcs.wcs.cunit[0]
        unit = units.deg if unit == units.one else unit
        # Many tools write an identity WCS as a placeholder.
        if not unit.is_equivalent(units.deg) or (unit == units.deg and np.allclose(abs(matrix), np.eye(2))):
            return None
        return matrix * unit.to(units.arcsec)

    @property
    def sky_axes(self) -> np.ndarray | None:
        """`pixel_matrix` with its rows in the order (longitude, latitude), scaled to a determinant of ±1.

        None if the header gives no orientation: CDELT without a celestial CTYPE or a rotation gives only a scale.
        """
        if (matrix := self.pixel_matrix) is None or not (pixel_scale := self.pixel_scale):
            return None
        assert self.wcs is not None
        if not (self.wcs.has_celestial or any(map(self.__contains__, ("CD1_1", "CD1_2", "PC1_1", "PC1_2", "CROTA2")))):
            return None
        return (matrix[::-1] if self.wcs.wcs.lng == 1 else matrix) / pixel_scale

    @property
    def pixel_scale(self) -> float | None:
        """Arcsec per pixel, from the WCS or else from a keyword."""
        if (matrix := self.pixel_matrix) is not None:
            return float(np.sqrt(abs(np.linalg.det(matrix))))
        return self.get_first_positive(*_SCALE_KEYWORDS)

    def validate_square_pixels(self) -> None:
        """Raise `InputError` if the sides of a pixel differ by more than 2%."""
        if (matrix := self.pixel_matrix) is not None:
            long_side, short_side = np.linalg.svd(matrix, compute_uv=False)
            if long_side > 1.02 * short_side:
                raise InputError(
                    f"{self.name} has pixels of {long_side:.4g}″ × {short_side:.4g}″; drizzle it to square pixels"
                )
