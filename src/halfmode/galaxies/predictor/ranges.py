"""The ranges of a model's training images, and the test of a new image against them."""

import math
from collections.abc import Iterable

import numpy as np

from halfmode.galaxies.images.camera import ImageSpecification
from halfmode.galaxies.images.observed import estimate_outer_noise, measure_half_light_radius, measure_total_flux
from halfmode.galaxies.predictor.apertures import compute_annulus_edges, measure_aperture
from halfmode.galaxies.predictor.dataset import GalaxyDataset
from halfmode.galaxies.predictor.model import ApertureRanges, Range, TrainingRanges
from halfmode.runtime.errors import InputError

# The factors by which an image's noise, flux and radius may lie outside the training ranges.
NOISE_TOLERANCE, FLUX_TOLERANCE, RADIUS_TOLERANCE = 1.3, 1.2, 1.2
# The fraction of the training galaxies beyond each end of the flux and radius ranges. A network does not learn from
# single outliers, so they must not widen the accepted range.
_TAIL_FRACTION = 0.005
_MAX_MEASURED_GALAXIES = 2000


def list_aperture_radii(specification: ImageSpecification, min_radius_kpc: float) -> np.ndarray:
    """Return the radii, in pixels, at which training images are truncated."""
    edges = compute_annulus_edges(specification.pixels)
    if min_radius_kpc > (max_radius_kpc := edges[-1] * specification.pixel_kpc):
        raise InputError(f"min_radius_kpc is {min_radius_kpc:g}; for these images it is at most {max_radius_kpc:g}")
    return edges[edges * specification.pixel_kpc >= min_radius_kpc]


def _compute_central_range(values: np.ndarray) -> Range:
    sorted_values, tail_count = np.sort(values), int(_TAIL_FRACTION * len(values))
    return float(sorted_values[tail_count]), float(sorted_values[-1 - tail_count])


def measure_training_ranges(
    dataset: GalaxyDataset, galaxy_indices: np.ndarray, min_radius_kpc: float | None
) -> TrainingRanges:
    """Measure the ranges on the first view and band of each galaxy in `galaxy_indices`."""
    pixel_kpc, size = dataset.optics.pixel_kpc, dataset.optics.pixels
    radii = np.empty(0) if min_radius_kpc is None else list_aperture_radii(dataset.optics, min_radius_kpc)
    measurements, aperture_measurements = [], []
    with dataset.image_reader() as read_images:
        for galaxy in galaxy_indices[:_MAX_MEASURED_GALAXIES]:
            image = read_images(galaxy[None], np.zeros(1, int)).reshape(-1, size, size)[0]
            measurements.append(
                (estimate_outer_noise(image), measure_total_flux(image), measure_half_light_radius(image) * pixel_kpc)
            )
            aperture_measurements.append([measure_aperture(image, radius) for radius in radii])
    values = {name: dataset.parameters[name][galaxy_indices] for name in dataset.parameters}
    values["noise"], fluxes, half_light_radii = np.transpose(measurements)
    apertures = [
        ApertureRanges(
            radius_kpc=radius * pixel_kpc,
            light=_compute_central_range(columns[:, 0]),
            mean_radius=_compute_central_range(columns[:, 1] * pixel_kpc),
        )
        for radius, columns in zip(radii, np.swapaxes(aperture_measurements, 0, 1), strict=True)
    ]
    extrema = {name: (float(column.min()), float(column.max())) for name, column in values.items()}
    return TrainingRanges.parse(
        {
            **{name: extrema[name] for name in TrainingRanges.model_fields if name in extrema},
            "light": _compute_central_range(fluxes),
            "half_light_radius": _compute_central_range(half_light_radii),
            "apertures": apertures,
        }
    )


def _list_violations(tests: Iterable[tuple[str, float, str, Range | None, float]]) -> list[str]:
    """Return a message for each (description, value, unit, range, tolerance) whose value is out of range."""
    reasons = []
    for description, value, unit, training_range, tolerance in tests:
        low, high = training_range or (-math.inf, math.inf)
        if not min(low / tolerance, low * tolerance) <= value <= high * tolerance:
            reasons.append(
                f"{description} is {value:.2g} {unit}, outside the training range of {low:.2g} to {high:.2g}"
            )
    return reasons


def find_noise_violations(noise_rms: float, specification: ImageSpecification, ranges: TrainingRanges) -> list[str]:
    """Return a message if `noise_rms` is outside the training range."""
    return _list_violations(
        [("depth: its noise per pixel", noise_rms, specification.unit, ranges.noise, NOISE_TOLERANCE)]
    )


def find_field_violations(pixels: np.ndarray, specification: ImageSpecification, ranges: TrainingRanges) -> list[str]:
    """Return a message for the flux and for the size of a complete image, if outside the training range."""
    flux, radius_kpc = measure_total_flux(pixels), measure_half_light_radius(pixels) * specification.pixel_kpc
    return _list_violations(
        [
            ("brightness: its total flux", flux, specification.unit, ranges.light, FLUX_TOLERANCE),
            ("size: its half-light radius", radius_kpc, "kpc", ranges.half_light_radius, RADIUS_TOLERANCE),
        ]
    )


def find_aperture_violations(
    pixels: np.ndarray, specification: ImageSpecification, ranges: ApertureRanges
) -> list[str]:
    """Return a message for the flux and for the size of a truncated image, if outside the training range."""
    flux, mean_radius = measure_aperture(pixels, ranges.radius_kpc / specification.pixel_kpc)
    suffix, radius_kpc = f"within {ranges.radius_kpc:.3g} kpc", mean_radius * specification.pixel_kpc
    return _list_violations(
        [
            (f"brightness: its flux {suffix}", flux, specification.unit, ranges.light, FLUX_TOLERANCE),
            (f"size: its light's mean radius {suffix}", radius_kpc, "kpc", ranges.mean_radius, RADIUS_TOLERANCE),
        ]
    )
