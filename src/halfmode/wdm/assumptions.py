"""The text that states the observations and halo masses on which a limit or a forecast is conditional."""

from collections.abc import Mapping
from typing import Any

from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import compute_midpoint, get_bounds


def describe_simulation_assumptions(config: LensConfig, sources: Mapping[str, Any] | None = None) -> str:
    """Describe the instrument, source galaxies and minimum halo mass. `sources` comes from `describe_sources`."""
    if sources and "checksum" in sources:
        source_text = sources["description"]
    else:
        source_text = f"synthetic, {config.galaxies.procedural}"
    if config.source.magnitude is not None:
        brightest, faintest = get_bounds(config.source.magnitude)
        source_text += f" of magnitude {brightest:g} to {faintest:g}"
    instrument = config.instrument
    instrument_text = f"{instrument.name or instrument.filter}, {compute_midpoint(instrument.exposure):,.0f} s"
    return f"{instrument_text}; sources: {source_text}; {_format_minimum_halo_mass(config)}."


def describe_result_assumptions(result: LensResult, config: LensConfig) -> str:
    """Describe the observations of a result from fits, or the training simulations of a result from a network."""
    if "observations" in result.record:
        return f"Lenses: {result.record['observations']}; {_format_minimum_halo_mass(config)}."
    return f"The lens model was trained on {describe_simulation_assumptions(config, result.record.get('sources'))}"


def _format_minimum_halo_mass(config: LensConfig) -> str:
    return f"halos from {get_bounds(config.subhalos.mass_min)[0]:.0e} M☉".replace("e+0", "e").replace("e+", "e")
