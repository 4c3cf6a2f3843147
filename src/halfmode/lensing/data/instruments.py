"""Built-in zero points and model PSFs, for images that lack their own."""

from functools import cache

import numpy as np

from halfmode.imaging.instrument_psf import build_optics_psf
from halfmode.imaging.instrument_table import find_instrument_spec, parse_instrument_name
from halfmode.imaging.observation import Observation
from halfmode.imaging.psf import SIGMA_PER_FWHM
from halfmode.imaging.psf_models import build_gaussian_mixture_psf
from halfmode.lensing.simulation.config import INSTRUMENTS_PATH, Instrument
from halfmode.runtime.settings import read_toml

PSF_HALF_WIDTH = 20  # pixels
_PSF_SUPERSAMPLING = 7
# A preset's PSF applies if the header's pivot wavelength is within this fraction of its filter's.
_PRESET_WAVELENGTH_TOLERANCE = 0.1


@cache
def _load_instruments() -> dict[str, Instrument]:
    return {name: Instrument.parse(values) for name, values in read_toml(INSTRUMENTS_PATH).items()}


def find_builtin_instrument(instrument: str | None, filter: str | None) -> tuple[str, Instrument] | None:
    """Find the (name, entry) of the simulator's preset for `filter`. If `instrument` is set, it must match as well."""
    instrument_prefix = (instrument or "").lower().partition("/")[0]
    for name, builtin in _load_instruments().items():
        if builtin.filter.upper() == (filter or "").upper() and instrument_prefix in ("", name, *name.split("-")):
            return name, builtin
    return None


def build_instrument_psf(observation: Observation) -> tuple[np.ndarray, str] | None:
    """Build a model PSF for the instrument and filter of `observation`, in the format of `Observation.psf`.

    The model is that of a typical drizzled image. If `observation` has its own PSF, the model is a reference for its
    width. A valid PSF can be as narrow as the diffraction limit, so that limit is returned if it is the closer one.

    Return (PSF, description), or None if there is no model for them.
    """
    preset = find_builtin_instrument(observation.instrument, observation.filter)
    name = parse_instrument_name(preset[0] if preset else observation.instrument or "", observation.filter)
    if (spec := find_instrument_spec(name)) is None or (optics := spec.optics) is None:
        return None
    filter_wavelength = optics.get_filter_wavelength(observation.filter or name or "")
    if (wavelength := observation.wavelength or filter_wavelength) is None:
        return None
    detector_pixel_scale = optics.get_detector_pixel_scale(observation.detector, wavelength)
    if (
        preset is not None
        and preset[1].filter in optics.preset_filters
        and detector_pixel_scale == optics.pixel_scale
        and abs((filter_wavelength or 0) / wavelength - 1) < _PRESET_WAVELENGTH_TOLERANCE
    ):
        return _build_gaussian_psf(preset[1], observation.pixel_scale), f"the built-in model of {preset[0]}"
    psf = build_optics_psf(optics, wavelength, detector_pixel_scale, observation.pixel_scale, PSF_HALF_WIDTH)
    if observation.psf is not None:
        ideal_optics = optics.model_copy(update={"blur_sigma": 0.0, "halo_fraction": 0.0})
        ideal_psf = build_optics_psf(ideal_optics, wavelength, 0, observation.pixel_scale, PSF_HALF_WIDTH)
        if np.sum(observation.psf**2) ** 2 > np.sum(psf**2) * np.sum(ideal_psf**2):
            return ideal_psf, f"the diffraction limit of {name} at {wavelength:.3g} µm"
    return psf, f"a model of {name} at {wavelength:.3g} µm"


def _build_gaussian_psf(instrument: Instrument, pixel_scale: float) -> np.ndarray:
    assert isinstance(instrument.psf_fwhm, float)
    core_sigma = instrument.psf_fwhm * SIGMA_PER_FWHM * _PSF_SUPERSAMPLING / pixel_scale
    return build_gaussian_mixture_psf(core_sigma, instrument.psf_gaussians, _PSF_SUPERSAMPLING, PSF_HALF_WIDTH)
