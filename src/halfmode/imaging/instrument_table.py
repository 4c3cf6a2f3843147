"""The typed contents of instruments.toml: names, quality flags, wavelengths and PSF parameters."""

import re
from functools import cache
from pathlib import Path

from pydantic import Field

from halfmode.runtime.settings import Settings, read_toml

INSTRUMENT_TABLE_PATH = Path(__file__).with_name("instruments.toml")


class LongWaveChannel(Settings):
    """A second detector, with pixels of `pixel_scale` arcsec, for wavelengths above `min_wavelength` µm."""

    min_wavelength: float
    pixel_scale: float


class Optics(Settings):
    """The parameters of a model PSF.

    Attributes:
        diameter: The aperture's diameter in metres.
        obscuration_ratio: The diameter of the central obscuration divided by `diameter`.
        pixel_scale: The detector's pixel scale in arcsec.
        detector_pixel_scales: Other pixel scales, by the header's DETECTOR or CAMERA.
        blur_sigma: The σ, in detector pixels, of the Gaussian that models charge diffusion, jitter and resampling.
        halo_fraction: The fraction of the flux that aberrations and scattering move to a halo.
        microns_per_filter_unit: Converts the number in a filter name, such as 814 in F814W, to µm.
        pivot_wavelengths: In µm, for the filters whose name does not give the wavelength to 4%.
        preset_filters: The filters whose simulator preset was fitted to a real PSF, and replaces this model.
    """

    diameter: float
    obscuration_ratio: float
    pixel_scale: float
    blur_sigma: float
    halo_fraction: float
    detector_pixel_scales: dict[str, float] = Field(default_factory=dict)
    long_wave_channel: LongWaveChannel | None = None
    microns_per_filter_unit: float = 0.01
    pivot_wavelengths: dict[str, float] = Field(default_factory=dict)
    preset_filters: tuple[str, ...] = ()

    def get_filter_wavelength(self, filter: str) -> float | None:
        """Return the pivot wavelength of `filter` in µm, or None if its name is not recognised."""
        name = re.sub(r"^(NIR|NISP)[-_ ]?|(?<=[YJH])_?E$", "", filter.upper())  # Euclid's Y is also NIR_Y and Y_E
        if name in self.pivot_wavelengths:
            return self.pivot_wavelengths[name]
        match = re.match(r"FQ?(\d{3,4})", name)
        return None if match is None else int(match[1]) * self.microns_per_filter_unit

    def get_detector_pixel_scale(self, detector: str | None, wavelength: float) -> float:
        """Return the pixel scale in arcsec of `detector` at `wavelength` µm."""
        if self.long_wave_channel is not None and wavelength > self.long_wave_channel.min_wavelength:
            return self.long_wave_channel.pixel_scale
        return self.detector_pixel_scales.get((detector or "").upper(), self.pixel_scale)


class InstrumentSpec(Settings):
    """One instrument. `bad_flags` are the quality flag values that exclude a pixel.

    `counts_are_electrons` is true if its pipeline writes electrons where BUNIT says counts.
    """

    pattern: str
    bad_flags: tuple[int, ...] = ()
    counts_are_electrons: bool = False
    optics: Optics | None = None


class InstrumentTable(Settings):
    """`instruments` is keyed by short name, and `telescope_bad_flags` by TELESCOP."""

    bad_mask_planes: tuple[str, ...]
    instruments: dict[str, InstrumentSpec]
    telescope_bad_flags: dict[str, tuple[int, ...]]


@cache
def load_instrument_table() -> InstrumentTable:
    return InstrumentTable.model_validate(read_toml(INSTRUMENT_TABLE_PATH))


def parse_instrument_name(text: str, filter: str | None = None) -> str | None:
    """Return the short name of the instrument that `text` mentions, or None. `filter` distinguishes WFC3's channels."""
    instruments = load_instrument_table().instruments
    name = next((name for name, spec in instruments.items() if re.search(spec.pattern, text.upper())), None)
    if name is None and text.upper() in map(str.upper, instruments):
        name = next(name for name in instruments if name.upper() == text.upper())
    return name if name is None or not filter else parse_instrument_name(f"{text} {filter}") or name


def find_instrument_spec(instrument: str | None) -> InstrumentSpec | None:
    """Return the entry of the instrument that `instrument` mentions, or None."""
    return load_instrument_table().instruments.get(parse_instrument_name(instrument or "") or "")
