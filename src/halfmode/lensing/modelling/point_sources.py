"""Recognise an image that is dominated by several point sources, such as a lensed quasar.

The source's splines cannot model those: their fluxes vary in time and by microlensing.
"""

import numpy as np
from scipy import ndimage

from halfmode.imaging.observation import Observation
from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.diagnostics import FitStatus
from halfmode.lensing.modelling.preprocessing import extract_imaging_data
from halfmode.lensing.modelling.settings import FIELD, UNLENSED
from halfmode.lensing.modelling.unlensed_light import COLUMNS_PER_COMPONENT, UnlensedComponent


def check_point_sources(observation: Observation, psf: np.ndarray, centre: tuple[float, float]) -> str:
    """Return a `POINT_SOURCES` reason if they dominate the field around `centre` (row, column), and otherwise ""."""
    field_radius = min(FIELD.default_radius, FIELD.max_radius_pixels * observation.pixel_scale)
    if count := _count_dominant_point_sources(extract_imaging_data(observation, psf, centre, field_radius)):
        return FitStatus.POINT_SOURCES.format_reason(
            f"{count} unresolved images dominate, as in a lensed quasar. Mask them to fit the host galaxy's arcs"
        )
    return ""


def _count_dominant_point_sources(data: ImagingData) -> int:
    """Return the number of bright point sources in `data`, or 0 if they hold little of its small-scale structure.

    `data` includes the lens galaxy. Each bright peak is fitted with a Gaussian component on a quadratic background,
    and is a point source if the component's size is consistent with zero beside the PSF's.
    """
    sigma = np.sqrt(data.core_variance)
    small_scales = data.pixels - ndimage.median_filter(data.pixels, 2 * int(np.ceil(3 * sigma)) + 1)
    snr_map = data.compute_snr_map(small_scales, sigma) * data.valid_mask
    is_peak = (snr_map == ndimage.maximum_filter(snr_map, 5)) & (snr_map > UNLENSED.min_point_source_snr)
    peaks = np.argwhere(is_peak)[np.argsort(-snr_map[is_peak])][:8]
    if len(peaks) < 2:
        return 0
    point_mask, positions = np.zeros_like(is_peak), []
    for row, column in peaks:
        position = data.to_image_plane(row, column)
        distances = np.hypot(*(data.grid - position[:, None, None])) / (sigma * data.pixel_scale)
        if _is_point_source(data, position, data.valid_mask & (distances < 4)):
            point_mask |= distances < 6
            positions.append(position)
    power = np.maximum(snr_map, 0) ** 2
    is_dominant = power[point_mask].sum() > UNLENSED.min_point_source_fraction * power.sum()
    # Images of one source lie on opposite sides of the lens. Stars in the field need not.
    are_opposite = any(first @ second < 0 for first in positions for second in positions)
    return len(positions) if is_dominant and are_opposite else 0


def _is_point_source(data: ImagingData, position: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether the peak at `position` (x, y), fitted within `mask`, is unresolved along its major axis."""
    x, y = (data.grid - position[:, None, None])[:, mask] / data.pixel_scale
    background = np.array([np.ones_like(x), x, y, x * x, x * y, y * y])
    component, weight = (
        UnlensedComponent(float(position[0]), float(position[1]), (0.0, 0.0, 0.0)),
        np.sqrt(data.weight[mask]),
    )
    for _ in range(3):
        window, patches = component.render_patches(data, COLUMNS_PER_COMPONENT)
        images = np.zeros((COLUMNS_PER_COMPONENT, *mask.shape))
        images[:, *window] = patches
        design = np.concatenate([images[:, mask], background]) * weight
        coefficients = np.linalg.lstsq(design.T, data.pixels[mask] * weight)[0][:COLUMNS_PER_COMPONENT]
        if coefficients[0] <= 0:
            return False
        component = component.apply_coefficients(coefficients, data)
    xx, xy, yy = component.covariance
    major_variance = np.linalg.eigvalsh([[xx, xy], [xy, yy]])[-1] / data.pixel_scale**2
    return bool(major_variance < UNLENSED.max_point_source_variance * data.core_variance)
