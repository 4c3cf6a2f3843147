"""`lens tailor`: derive a config whose priors cover a sample of observed lenses."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from halfmode.imaging.noise_estimation import estimate_noise
from halfmode.imaging.psf_models import fit_psf_fwhm
from halfmode.lensing.data.inputs import LensFile, open_lens
from halfmode.lensing.data.instruments import build_instrument_psf
from halfmode.lensing.data.tables import LensTableRow, read_lens_table
from halfmode.lensing.ratio_estimation.cutouts import (
    ResampledCutout,
    measure_psf_fwhm,
    resample_cutout,
    validate_required_metadata,
)
from halfmode.lensing.ratio_estimation.preprocessing import build_network_inputs
from halfmode.lensing.simulation.config import LensConfig, load_config
from halfmode.lensing.simulation.priors import compute_midpoint, get_bounds
from halfmode.lensing.simulation.simulator import Simulator
from halfmode.physics.cosmology import compute_kpc_per_arcsec
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath, validate_output_path, write_text
from halfmode.runtime.progress import report_progress
from halfmode.runtime.results import Printable
from halfmode.runtime.settings import format_toml

FIELD_IN_EINSTEIN_RADII = 2.8
MAX_MEASURED_LENSES, MAX_MEASURED_PIXELS = 500, 5_000_000
# The smallest Einstein radius (arcsec) that the preset's offsets and source sizes suit. Below it they are scaled down.
PRESET_EINSTEIN_RADIUS = 1.0
_OFFSET_KEYS = "lens.center_x", "lens.center_y", "source.center_x", "source.center_y"
_MASS_FUNCTION_KEYS = "infer", "gamma", "wdm", "subhalos", "line_of_sight"


@dataclass(frozen=True, repr=False)
class DerivedConfig(Printable):
    """The result of `tailor`: the `config`, the number of `lenses` that it covers, and `notes` on its assumptions."""

    config: LensConfig
    lenses: int
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return {"lenses": self.lenses, "notes": list(self.notes), "config": self.config.to_dict()}

    def __str__(self) -> str:
        summary_keys = "z_lens", "z_source", "lens.theta_E", "instrument.background_rms", "instrument.psf_fwhm"
        lines = [f"A config that covers {self.lenses} lenses, to infer {' and '.join(self.config.infer)}:"]
        return "\n".join([*lines, *(f"  {name}: {self.config.scalars()[name]}" for name in summary_keys), *self.notes])


def _build_uniform_prior(
    values: ArrayLike, lower_margin: float, upper_margin: float, limits: tuple[float, float] = (0, math.inf)
) -> dict[str, Any]:
    """Return a uniform prior from min(values) - `lower_margin` to max(values) + `upper_margin`, within `limits`."""
    bounds = np.clip([np.nanmin(values) - lower_margin, np.nanmax(values) + upper_margin], *limits)
    return {"uniform": [float(f"{bound:.4g}") for bound in bounds]}


def _build_log_uniform_prior(values: ArrayLike, lower_factor: float, upper_factor: float) -> dict[str, Any]:
    """Return a log-uniform prior from min(values) × `lower_factor` to max(values) × `upper_factor`."""
    return {
        "log_uniform": [
            float(f"{bound:.4g}") for bound in (np.nanmin(values) * lower_factor, np.nanmax(values) * upper_factor)
        ]
    }


@dataclass(frozen=True)
class _LensCalibration:
    """One lens's metadata, from its table row and its header.

    `psf_fwhm` is in arcsec. `zero_point` is the AB magnitude of a pixel value of 1, and `electron_zero_point` that of 1
    e⁻/s.
    """

    table_row: LensTableRow
    psf_fwhm: float | None
    zero_point: float | None
    electron_zero_point: float | None


def _read_lens_calibration(preset: LensConfig, table_row: LensTableRow) -> _LensCalibration:
    with open_lens(table_row) as file:
        validate_required_metadata(file, "z_lens", "z_source", "theta_E")
        zero_point = file.image.flux_scale.zero_point
        electron_zero_point = (
            None if zero_point is None else file.electron_zero_point or _estimate_electron_zero_point(preset, file)
        )
        return _LensCalibration(file.table_row, measure_psf_fwhm(preset, file), zero_point, electron_zero_point)


def _estimate_electron_zero_point(preset: LensConfig, file: LensFile) -> float:
    """Estimate the AB magnitude of 1 e⁻/s from the gain that the shot noise implies.

    Only the product of count rate and exposure affects the noise, so an unknown exposure is taken from `preset`.
    """
    observation = file.read_cutout(FIELD_IN_EINSTEIN_RADII * (file.table_row.theta_E or 0)).observation
    if observation.gain is None or observation.zero_point is None:
        raise InputError(
            f"{file.table_row.name}: the gain, which sets the shot noise, is unknown; "
            "give electron_zero_point, the AB magnitude of 1 e⁻/s, or a noise map that includes the shot noise"
        )
    return observation.zero_point + 2.5 * math.log10(
        observation.gain / (observation.exposure or compute_midpoint(preset.instrument.exposure))
    )


def _derive_source_geometry(preset: LensConfig, einstein_radii: Sequence[float]) -> dict[str, Any]:
    """Scale the preset's offsets and source sizes to the smallest Einstein radius.

    A source forms an arc only if both its offset and its size are smaller than the Einstein radius.
    """
    scale_factor, scalars = min(1, min(einstein_radii) / PRESET_EINSTEIN_RADIUS), preset.scalars()
    config_overrides: dict[str, Any] = {}
    for name in _OFFSET_KEYS:
        config_overrides[name] = {"uniform": [round(scale_factor * bound, 4) for bound in get_bounds(scalars[name])]}
    config_overrides["source.R_half"] = _build_log_uniform_prior(
        get_bounds(scalars["source.R_half"]), scale_factor, scale_factor
    )
    config_overrides["source.faintest_surface"] = compute_midpoint(scalars["source.faintest_surface"]) + 5 * math.log10(
        scale_factor
    )
    return config_overrides


def _derive_metadata_overrides(lenses: Sequence[_LensCalibration]) -> dict[str, Any]:
    """Derive the redshift and θ_E priors, the filter and the pixel grid from the table and the headers."""

    def get_values(field: str) -> list[Any]:
        return [getattr(lens.table_row, field) for lens in lenses]

    if len(filters := sorted({name.upper() for name in get_values("filter")})) > 1:
        raise InputError(f"the lenses are in {' and '.join(filters)}; a model supports one filter, so split the table")
    pixel_scale = float(f"{np.median(get_values('pixel_scale')):.3g}")
    max_einstein_radius = max(get_values("theta_E"))
    # z_lens and z_source are sampled independently, so their priors must not overlap.
    redshift_gap = min(get_values("z_source")) - max(get_values("z_lens"))
    if redshift_gap <= 0.01:
        raise InputError(
            f"the largest z_lens is {max(get_values('z_lens')):g} and the smallest z_source is "
            f"{min(get_values('z_source')):g}; "
            "split the table by redshift, so that all its lenses lie in front of all its sources"
        )
    margin = min(0.02, redshift_gap / 3)
    config_overrides = {
        "z_lens": _build_uniform_prior(get_values("z_lens"), margin, margin, (0.01, 15)),
        "z_source": _build_uniform_prior(get_values("z_source"), margin, margin),
        "lens.theta_E": _build_uniform_prior(
            get_values("theta_E"), 0.1 * min(get_values("theta_E")), 0.1 * max_einstein_radius
        ),
        "instrument.filter": filters[0],
        "instrument.pixel_scale": pixel_scale,
        "instrument.pixels": max(32, 4 * math.ceil(FIELD_IN_EINSTEIN_RADII * max_einstein_radius / pixel_scale / 4)),
        "preparation.inner_radius": round(0.4 * min(get_values("theta_E")), 3),
    }
    if zero_points := [lens.electron_zero_point for lens in lenses if lens.electron_zero_point is not None]:
        config_overrides["instrument.zero_point"] = round(float(np.median(zero_points)), 3)
    return config_overrides


def _measure_signals(config: LensConfig, images: np.ndarray, lens_metadata: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return each image's total flux above the sky, and the peak of its smoothed arcs: (2, image_count)."""
    pixels = torch.tensor(images, dtype=torch.float32)
    arc_peaks = torch.nn.functional.avg_pool2d(build_network_inputs(config, pixels, lens_metadata)[0], 3, 1).amax(
        (1, 2)
    )
    total_fluxes = np.nansum(images - np.nanpercentile(images, 2, axis=(1, 2), keepdims=True), (1, 2))
    return np.stack([np.maximum(total_fluxes, 1e-9), arc_peaks])


def _build_padded_prior(values: Sequence[float]) -> dict[str, Any]:
    """Return a uniform prior that extends 10% beyond the range of `values`."""
    return _build_uniform_prior(values, 0.1 * min(values), 0.1 * max(values))


def _read_sample_cutouts(config: LensConfig, lenses: Sequence[_LensCalibration]) -> list[ResampledCutout]:
    """Read an evenly spaced subset of `lenses`, so that memory does not grow with the table."""
    max_count = min(MAX_MEASURED_LENSES, max(MAX_MEASURED_PIXELS // config.instrument.pixels**2, 8))
    cutouts = []
    for lens in lenses[:: -(-len(lenses) // max_count)]:
        with open_lens(lens.table_row) as file:
            cutouts.append(resample_cutout(config, file))
        if cutouts[-1].exposure is None:
            raise InputError(
                f"{lens.table_row.name}: its noise map excludes shot noise, so exposure is needed; give it"
            )
    return cutouts


def _derive_psf_overrides(
    config: LensConfig, lenses: Sequence[_LensCalibration], first_cutout: ResampledCutout
) -> tuple[dict[str, Any], list[str]]:
    """Return the override of the `instrument.psf_fwhm` prior, and notes on any PSF that was assumed."""
    if fwhms := [lens.psf_fwhm for lens in lenses if lens.psf_fwhm is not None]:
        return {"instrument.psf_fwhm": _build_padded_prior(fwhms)}, []
    observation = first_cutout.lens.observation
    if config.instrument.filter == "F814W" and observation.instrument in (None, "ACS"):
        return {}, ["The table has no psf column, so the PSF is that of HST ACS F814W."]
    if (instrument_psf := build_instrument_psf(observation)) is None:
        raise InputError(f"{observation.name} has no PSF, and none is built in for its instrument; add a psf column")
    psf, description = instrument_psf
    fwhm = observation.pixel_scale * fit_psf_fwhm(psf, config.instrument.psf_gaussians)
    return {"instrument.psf_fwhm": _build_padded_prior([fwhm])}, [
        f"The table has no psf column, so the PSF is {description}."
    ]


def _describe_unit_conversion(config: LensConfig, lenses: Sequence[_LensCalibration]) -> list[str]:
    zero_points = [lens.zero_point for lens in lenses if lens.zero_point is not None]
    if not zero_points or abs(np.median(zero_points) - compute_midpoint(config.instrument.zero_point)) < 0.01:
        return []
    return [f"The files have zero_point = {np.median(zero_points):.4g}; the config, like every model, is in e⁻/s."]


def _derive_noise_and_mask_overrides(cutouts: Sequence[ResampledCutout]) -> dict[str, Any]:
    """Derive the priors of the noise rms, the noise correlation and the masked fraction."""
    noise, correlation = np.transpose([estimate_noise(cutout.image) for cutout in cutouts])
    if not (noise > 0).all():
        name = cutouts[(noise > 0).argmin()].lens.table_row.name
        raise InputError(f"{name} has too few usable pixels to measure its noise, or it has no noise")
    # Simulated masks are discs at random positions, so a masked border outside the arcs is not counted.
    masked_fraction = max((np.isnan(cutout.image) & ~cutout.border_mask).mean() for cutout in cutouts)
    return {
        # The measured rms includes the lens light's shot noise, so the prior extends further below it.
        "instrument.background_rms": _build_log_uniform_prior(noise, 0.5, 1.1),
        "instrument.noise_correlation": _build_uniform_prior(correlation, 0.1, 0.15, (0, 0.7)),
        "instrument.masked_share": _build_uniform_prior([0, masked_fraction], 0, 0.03, (0, 0.9)),
    }


def _derive_magnitude_overrides(config: LensConfig, cutouts: Sequence[ResampledCutout]) -> dict[str, Any]:
    """Derive the source and lens-light magnitude priors, calibrated by the same measurements on 64 simulations."""
    table_rows, images = [cutout.lens.table_row for cutout in cutouts], np.stack([cutout.image for cutout in cutouts])
    lens_metadata = {"instrument.exposure": np.array([cutout.exposure for cutout in cutouts])}
    lens_metadata |= {
        name: np.array([getattr(table_row, name) for table_row in table_rows]) for name in ("z_lens", "z_source")
    }
    total_fluxes, arc_peaks = _measure_signals(config, images, lens_metadata)
    simulation = Simulator(config).run(range(64))
    simulated_fluxes, simulated_peaks = _measure_signals(config, simulation.images, simulation.parameters)

    def estimate_magnitudes(name: str, simulated_signals: np.ndarray, observed_signals: np.ndarray) -> np.ndarray:
        return np.median(simulation.parameters[name] + 2.5 * np.log10(simulated_signals)) - 2.5 * np.log10(
            np.maximum(observed_signals, 1e-9)
        )

    source_prior = _build_uniform_prior(
        estimate_magnitudes("source.magnitude", simulated_peaks, arc_peaks), 0.3, 0.3, (10, 32)
    )
    scalars = config.scalars()
    magnitude_shift = source_prior["uniform"][1] - get_bounds(scalars["source.magnitude"])[1]
    config_overrides: dict[str, Any] = {
        "source.magnitude": source_prior,
        "source.faintest_surface": round(compute_midpoint(scalars["source.faintest_surface"]) + magnitude_shift, 2),
    }
    has_lens_light = [not table_row.lens_light_subtracted for table_row in table_rows]
    if any(has_lens_light):
        lens_magnitudes = estimate_magnitudes("lens_light.magnitude", simulated_fluxes, total_fluxes)[has_lens_light]
        config_overrides["lens_light.magnitude"] = _build_uniform_prior(
            lens_magnitudes, 0.4, 0.4 if all(has_lens_light) else 3, (10, 32)
        )
    return config_overrides


@with_reserved_output
def tailor(
    table: StrPath,
    output: StrPath | None = None,
    *,
    measure: str = "slope",
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> DerivedConfig:
    """Derive a config from the `slacs` preset, with its priors, PSF, noise and masks matched to observed lenses.

    Args:
        table: A table of lenses, or one image.
        output: A TOML file for the config.
        measure: "slope" or "mass-function".
        overrides: Values that the table omits, by column, such as `{"exposure": 2200}`.
        overwrite: Replace existing outputs.

    Returns:
        The config, in e⁻/s regardless of the files' unit, with notes on its assumptions.
    """
    if measure not in ("slope", "mass-function"):
        raise InputError(f"measure is '{measure}'; {suggest_name(measure, ['slope', 'mass-function'])}")
    if output is not None:
        validate_output_path(output, overwrite)
    table_rows = read_lens_table(Path(table), overrides or {})
    preset = load_config("slacs")
    lenses = []
    with report_progress("Reading lenses", len(table_rows)) as update_progress:
        for table_row in table_rows:
            lenses.append(_read_lens_calibration(preset, table_row))
            update_progress(len(lenses))
    config_overrides = _derive_metadata_overrides(lenses) | _derive_source_geometry(
        preset, [lens.table_row.theta_E or 0 for lens in lenses]
    )
    area_ratio = min(config_overrides["instrument.pixels"] / preset.instrument.pixels, 1) ** 2
    config_overrides["instrument.cosmic_rays"] = _build_uniform_prior(
        np.multiply(get_bounds(preset.instrument.cosmic_rays), area_ratio), 0, 0
    )
    angular_size_ratio = float(
        compute_kpc_per_arcsec(0.2) / compute_kpc_per_arcsec(np.median([lens.table_row.z_lens or 0 for lens in lenses]))
    )
    config_overrides["lens_light.R_sersic"] = _build_log_uniform_prior([angular_size_ratio], 0.6, 2.5)
    if measure == "mass-function":
        mass_function_preset = load_config("mass-function").to_dict()
        config_overrides |= {key: mass_function_preset[key] for key in _MASS_FUNCTION_KEYS} | {"training.degree": 6}
    config = load_config("slacs", config_overrides)
    cutouts = _read_sample_cutouts(config, lenses)
    exposures = [lens.table_row.exposure for lens in lenses] + [cutout.exposure for cutout in cutouts]
    psf_overrides, notes = _derive_psf_overrides(config, lenses, cutouts[0])
    config_overrides |= psf_overrides | {
        "instrument.exposure": _build_padded_prior([seconds for seconds in exposures if seconds])
    }
    noise_overrides = _derive_noise_and_mask_overrides(cutouts)
    config_overrides |= _derive_magnitude_overrides(load_config("slacs", config_overrides), cutouts) | noise_overrides
    config = load_config("slacs", config_overrides)
    notes += _describe_unit_conversion(config, lenses)
    if output is not None:
        title = f"Covers the {len(lenses)} lenses of {json.dumps(Path(table).name)}. Train with `halfmode lens train`."
        comments = "".join(f"# {line}\n" for line in (title, *notes))
        write_text(output, comments + format_toml(config.to_dict()), overwrite)
    return DerivedConfig(config, len(lenses), notes)
