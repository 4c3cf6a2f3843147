"""Read lenses onto a model's pixel grid in e⁻/s, with their metadata, and check that the model applies to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from halfmode.imaging.flux import compute_flux_ratio
from halfmode.imaging.psf import resample_image
from halfmode.imaging.psf_models import fit_psf_fwhm
from halfmode.lensing.data.inputs import LensFile, ObservedLens, open_lens
from halfmode.lensing.data.tables import LensTableRow
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.datasets import Dataset
from halfmode.lensing.simulation.priors import compute_midpoint, get_bounds
from halfmode.runtime.errors import InputError

PIXEL_SCALE_TOLERANCE = 0.005
# The largest distance of an arc from the lens centre, in Einstein radii.
MAX_ARC_RADIUS = 1.3

LIGHT_SUBTRACTED_KEY = "lens_light_subtracted"
GEOMETRY_KEYS = "z_lens", "z_source", "lens.theta_E"
LENS_METADATA_KEYS = *GEOMETRY_KEYS, "instrument.exposure"
MAX_MASKED_FRACTION = 0.3
# The relative tolerance by which a metadata value may lie outside the model's prior.
PRIOR_RANGE_TOLERANCES = {"z_lens": 0.02, "z_source": 0.02, "lens.theta_E": 0.03, "instrument.psf_fwhm": 0.1}
# The noise is measured from the image, so an exposure is rejected only if it is outside its prior by this factor.
EXPOSURE_TOLERANCE_FACTOR = 10


@dataclass(frozen=True)
class ResampledCutout:
    """One observed lens on a model's pixel grid.

    `image` is in the model's e⁻/s, with NaN for missing pixels. `border_mask` marks a masked region that surrounds the
    lens outside its arcs. `exposure` (s) is from the file, or else from its noise map, or else None.
    """

    lens: ObservedLens
    image: np.ndarray
    border_mask: np.ndarray
    exposure: float | None


def validate_pixel_grid(config: LensConfig, name: str, shape: tuple[int, ...], pixel_scale: float) -> None:
    """Raise `InputError` unless `shape` and `pixel_scale` (arcsec) are those of the model's `config`."""
    side_length, expected_scale = config.instrument.pixels, config.instrument.pixel_scale
    if shape != (side_length, side_length):
        raise InputError(
            f"{name} is {'×'.join(map(str, shape))} pixels, and the model takes {side_length}×{side_length}"
        )
    if abs(pixel_scale / expected_scale - 1) > PIXEL_SCALE_TOLERANCE:
        raise InputError(f"{name} has pixels of {pixel_scale:.4g}″, and the model takes {expected_scale:g}″")


def validate_required_metadata(file: LensFile, *extra_fields: str) -> None:
    """Raise `InputError` unless `file` has the metadata that a model for observed lenses needs, and `extra_fields`."""
    unit = [] if file.image.flux_scale.zero_point else ["unit"]
    exposure = [] if file.image.has_noise_map else ["exposure"]
    file.validate_required_fields("pixel_scale", *unit, *exposure, "filter", *extra_fields)


def _compute_count_rate_factor(
    config: LensConfig, file: LensFile, zero_point: float | None, electron_rate: float | None
) -> float:
    """Return the factor from the file's pixel values to the model's e⁻/s."""
    if zero_point is not None:
        return compute_flux_ratio(zero_point, compute_midpoint(config.instrument.zero_point))
    if electron_rate is not None:
        return electron_rate
    raise InputError(
        f"{file.table_row.name}: the unit '{file.table_row.unit}' has no flux calibration; "
        "give zero_point, the AB magnitude of a pixel value of 1, or the exposure if the unit is electrons"
    )


def read_image_stack(config: LensConfig, file: LensFile) -> np.ndarray:
    """Read images (image_count, rows, columns) for a model with no preprocessing. They must be on its pixel grid."""
    image = file.image
    if image.header.layers:
        file.validate_required_fields("pixel_scale")
    shape = image.shape[-2:] if len(image.shape) <= 3 else image.shape
    validate_pixel_grid(config, image.name, shape, image.pixel_scale or config.instrument.pixel_scale)
    image.header.validate_square_pixels()
    section = image.read_section()
    stack = np.where(section.mask, section.pixels, np.nan).reshape(-1, *shape)
    if file.table_row.unit is None and image.flux_scale.zero_point is None:
        return stack
    return stack * _compute_count_rate_factor(config, file, image.flux_scale.zero_point, image.flux_scale.electron_rate)


def resample_cutout(config: LensConfig, file: LensFile) -> ResampledCutout:
    """Resample one lens onto the pixel grid of a `config` with a [preparation] section, and convert it to e⁻/s."""
    assert config.preparation is not None
    table_row, instrument = file.table_row, config.instrument
    validate_required_metadata(file, *config.preparation.known)
    if config.lens_light is None and not table_row.lens_light_subtracted:
        raise InputError(
            f"{table_row.name}: the model was trained without lens light; subtract it, and set lens_light_subtracted"
        )
    lens = file.read_cutout((instrument.pixels + 2) * instrument.pixel_scale)
    observation, (row, column) = lens.observation, lens.centre
    scale_ratio, centre_index = instrument.pixel_scale / observation.pixel_scale, (instrument.pixels - 1) / 2
    if abs(scale_ratio - 1) < PIXEL_SCALE_TOLERANCE:
        # An integer offset needs no interpolation, which would smooth the noise.
        origin_column, origin_row = observation.origin
        scale_ratio = 1.0
        row = round(row + origin_row - centre_index) + centre_index - origin_row
        column = round(column + origin_column - centre_index) + centre_index - origin_column
    unmasked, masked = (
        resample_image(pixels, (row, column), scale_ratio, instrument.pixels)
        for pixels in (observation.pixels, np.where(observation.mask, observation.pixels, np.nan))
    )
    # Users' masks often cover the galaxy's core. Preprocessing zeroes it too, but needs it to fit the lens light.
    offsets = (np.arange(instrument.pixels) - centre_index) * instrument.pixel_scale
    radius = np.hypot(offsets[:, None], offsets)
    image = np.where(radius < config.preparation.inner_radius, unmasked, masked)
    count_rate_factor = _compute_count_rate_factor(config, file, observation.zero_point, observation.electron_rate)
    exposure = observation.exposure or (None if observation.gain is None else observation.gain / count_rate_factor)
    border_mask = np.zeros(image.shape, bool)
    if table_row.theta_E is not None and not observation.mask.all():
        border_mask = _find_border_mask(np.isnan(image), radius > MAX_ARC_RADIUS * table_row.theta_E)
    return ResampledCutout(lens, image * count_rate_factor, border_mask, exposure)


def _find_border_mask(missing_mask: np.ndarray, outside_arcs: np.ndarray) -> np.ndarray:
    """Return the masked regions outside the arcs that touch a corner, if all four corners are masked."""
    labels, _ = ndimage.label(missing_mask & outside_arcs)
    corner_labels = labels[[0, 0, -1, -1], [0, -1, 0, -1]]
    return np.isin(labels, corner_labels) & corner_labels.all()


@dataclass(frozen=True)
class Cutouts:
    """A batch of `images` (image_count, rows, columns) on a model's pixel grid.

    `lens_metadata` is NaN where a value is unknown. `failure_reasons` says why each lens is invalid, or is "".
    """

    names: list[str]
    images: np.ndarray
    lens_metadata: Mapping[str, np.ndarray]
    failure_reasons: list[str]

    @classmethod
    def from_images(
        cls, config: LensConfig, names: list[str], images: np.ndarray, lens_metadata: Mapping[str, np.ndarray]
    ) -> Self:
        """Build cut-outs, checking each image's pixels, and its metadata against the priors of `config`."""
        lens_metadata = {LIGHT_SUBTRACTED_KEY: np.zeros(len(names)), **lens_metadata}
        failure_reasons = [
            _check_pixels(config, image, lens_metadata[LIGHT_SUBTRACTED_KEY][row] == 1)
            or _check_prior_ranges(config, {key: lens_metadata[key][row] for key in lens_metadata})
            for row, image in enumerate(images)
        ]
        return cls(names, images, lens_metadata, failure_reasons)


def _check_pixels(
    config: LensConfig, image: np.ndarray, is_light_subtracted: bool, border_mask: np.ndarray | bool = False
) -> str:
    """Return why the pixels of `image` are invalid, or "". Pixels in `border_mask` do not count as masked."""
    finite_mask = np.isfinite(image)
    if finite_mask.all():
        return "" if image.max() > max(image.min(), 0) else "it has no signal"
    if not finite_mask.any():
        return "it has no finite signal"
    if config.preparation is None:
        return f"{np.count_nonzero(~finite_mask)} of its pixels are NaN, infinite or masked"
    if _is_core_missing(config, finite_mask) and not is_light_subtracted:
        return "the lens galaxy's centre has no data, which the lens-light fit needs"
    masked_fraction = 1 - (finite_mask | border_mask).mean()
    max_fraction = max(MAX_MASKED_FRACTION, 1.2 * get_bounds(config.instrument.masked_share)[1])
    return (
        f"{masked_fraction:.0%} of the model's field is masked or off the image"
        if masked_fraction > max_fraction
        else ""
    )


def _is_core_missing(config: LensConfig, finite_mask: np.ndarray) -> bool:
    half_width = max(1, len(finite_mask) // 32)
    core = slice(len(finite_mask) // 2 - half_width, len(finite_mask) // 2 + half_width)
    return config.lens_light is not None and finite_mask[core, core].mean() < 0.7


def _check_prior_ranges(config: LensConfig, lens_metadata: Mapping[str, float]) -> str:
    """Return a description of the first value in `lens_metadata` that is outside its prior, or ""."""
    scalars = {"z_lens": config.z_lens, "z_source": config.z_source, "lens.theta_E": config.lens.theta_E}
    scalars["instrument.psf_fwhm"] = config.instrument.psf_fwhm
    for name, scalar in scalars.items():
        low, high = get_bounds(scalar)
        value = lens_metadata.get(name, np.nan)
        if value < low * (1 - PRIOR_RANGE_TOLERANCES[name]) or value > high * (1 + PRIOR_RANGE_TOLERANCES[name]):
            prior_range = f"{low:g} to {high:g}" if high > low else f"{low:g}"
            return f"{name} is {value:.3g}, and the model's prior is {prior_range}"
    return ""


def read_dataset_cutouts(config: LensConfig, dataset: Dataset, rows: range) -> Cutouts:
    """Read `rows` of a simulated dataset."""
    simulation = dataset.read(slice(rows.start, rows.stop))
    names = [f"{dataset.path.name}[{row}]" for row in rows]
    return Cutouts.from_images(
        config, names, simulation.images, {key: simulation.parameters[key] for key in LENS_METADATA_KEYS}
    )


def read_observed_cutouts(config: LensConfig, table_rows: Sequence[LensTableRow]) -> Cutouts:
    """Read the file of each of `table_rows`, and concatenate their cut-outs."""
    file_cutouts = []
    for table_row in table_rows:
        with open_lens(table_row) as file:
            file_cutouts.append(_read_file_cutouts(config, file))
    return Cutouts(
        [name for cutouts in file_cutouts for name in cutouts.names],
        np.concatenate([cutouts.images for cutouts in file_cutouts]),
        {
            key: np.concatenate([cutouts.lens_metadata[key] for cutouts in file_cutouts])
            for key in file_cutouts[0].lens_metadata
        },
        [failure_reason for cutouts in file_cutouts for failure_reason in cutouts.failure_reasons],
    )


def _read_file_cutouts(config: LensConfig, file: LensFile) -> Cutouts:
    table_row, instrument = file.table_row, config.instrument
    if table_row.filter is not None and table_row.filter.upper() != instrument.filter.upper():
        nan_image = np.full((1, instrument.pixels, instrument.pixels), np.nan, np.float32)
        failure_reason = (
            f"it was taken in {table_row.filter}, and the model is for {instrument.filter}; "
            "`halfmode lens tailor` makes a config for it"
        )
        return Cutouts(
            [table_row.name],
            nan_image,
            _build_lens_metadata(table_row, compute_midpoint(instrument.exposure), None, 1),
            [failure_reason],
        )
    psf_fwhm = None if instrument.psf_file else measure_psf_fwhm(config, file)
    if config.preparation is None:
        stack = read_image_stack(config, file).astype(np.float32)
        names = [table_row.name] if len(stack) == 1 else [f"{table_row.name}[{row}]" for row in range(len(stack))]
        return Cutouts.from_images(
            config, names, stack, _build_lens_metadata(table_row, table_row.exposure, psf_fwhm, len(stack))
        )
    cutout = resample_cutout(config, file)
    lens_metadata = _build_lens_metadata(
        table_row, cutout.exposure or compute_midpoint(instrument.exposure), psf_fwhm, 1
    )
    failure_reason = (
        _check_pixels(config, cutout.image, table_row.lens_light_subtracted, cutout.border_mask)
        or _check_prior_ranges(config, {key: values[0] for key, values in lens_metadata.items()})
        or _check_exposure(config, table_row.exposure)
    )
    return Cutouts([table_row.name], cutout.image[None].astype(np.float32), lens_metadata, [failure_reason])


def _build_lens_metadata(
    table_row: LensTableRow, exposure: float | None, psf_fwhm: float | None, image_count: int
) -> dict[str, np.ndarray]:
    values = {
        "z_lens": table_row.z_lens,
        "z_source": table_row.z_source,
        "lens.theta_E": table_row.theta_E,
        "instrument.exposure": exposure,
        "instrument.psf_fwhm": psf_fwhm,
        LIGHT_SUBTRACTED_KEY: table_row.lens_light_subtracted,
    }
    return {key: np.full(image_count, np.nan if value is None else float(value)) for key, value in values.items()}


def measure_psf_fwhm(config: LensConfig, file: LensFile) -> float | None:
    """Fit `instrument.psf_fwhm` (arcsec) to the PSF of `file`, or return None if it has no PSF."""
    if file.image.psf is None:
        return None
    pixel_scale = file.image.pixel_scale or config.instrument.pixel_scale
    return pixel_scale * fit_psf_fwhm(file.image.psf.to_effective_psf(pixel_scale), config.instrument.psf_gaussians)


def _check_exposure(config: LensConfig, exposure: float | None) -> str:
    """Return a description if `exposure` (s) is far outside its prior, or ""."""
    low, high = get_bounds(config.instrument.exposure)
    if exposure is None or low / EXPOSURE_TOLERANCE_FACTOR <= exposure <= high * EXPOSURE_TOLERANCE_FACTOR:
        return ""
    return f"its exposure is {exposure:g} s, and the model's prior is {low:g} to {high:g} s"
