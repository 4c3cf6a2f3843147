"""Masks for the initial search, which has no unlensed components: objects that have no counter-image."""

import numpy as np
from scipy import ndimage

from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.settings import SEARCH


def _segment_peaks(snr_map: np.ndarray, min_peak_snr: float) -> list[np.ndarray]:
    """Return a mask around each peak, highest first, at the lowest threshold that excludes every higher peak."""
    is_peak = (snr_map == ndimage.maximum_filter(snr_map, 5)) & (snr_map > min_peak_snr)
    peaks = np.argwhere(is_peak)[np.argsort(-snr_map[is_peak])][: SEARCH.max_segment_count]
    segments = []
    for peak in map(tuple, peaks):
        for threshold in np.geomspace(max(2.5, 0.03 * snr_map[peak]), 0.8 * snr_map[peak], 5):
            labels = ndimage.label(snr_map > threshold)[0]
            if snr_map[segment := labels == labels[peak]].max() == snr_map[peak]:
                segments.append(segment)
                break
    return segments


def mask_unlensed_objects(inversion: Inversion) -> np.ndarray:
    """Return the mask of objects whose predicted counter-images are absent. `inversion` must be on binned pixels."""
    operator, imaging_data = inversion.operator, inversion.operator.imaging_data
    whitened_data = inversion.lensed_source_image + inversion.residual
    image, object_mask = operator.to_image(whitened_data), np.zeros_like(operator.fit_mask)
    cell_coordinates = np.floor(inversion.mass.shoot_rays(operator.ray_positions) / imaging_data.pixel_scale)
    cell_indices = np.unique_inverse(cell_coordinates.T @ [1, 4096]).inverse_indices
    snr_map = imaging_data.compute_snr_map(image, 0.8) * operator.fit_mask
    for segment in _segment_peaks(snr_map, SEARCH.min_unlensed_snr):
        dilated = ndimage.binary_dilation(segment, iterations=2)
        in_segment, in_dilated = operator.sample_at_centre_rays(segment), operator.sample_at_centre_rays(dilated)
        # Map the segment to source-plane cells, and then to the other pixels that sample those cells.
        cell_flux = np.bincount(cell_indices, operator.sample_at_centre_rays(image) * in_segment)
        cell_brightness = cell_flux / np.maximum(np.bincount(cell_indices, in_dilated), 1)
        counter_image = cell_brightness[cell_indices] * ~in_dilated
        expected = operator.apply_psf(np.arange(len(cell_indices)), counter_image[None])[0]
        expected = expected * ~dilated[operator.pixel_indices]
        if expected @ expected > SEARCH.min_unlensed_snr**2 and expected @ whitened_data < 0.25 * expected @ expected:
            object_mask |= ndimage.binary_dilation(segment)
    return object_mask


def upsample_mask(binned_mask: np.ndarray, binned_data: ImagingData, imaging_data: ImagingData) -> np.ndarray:
    """Convert a mask on the pixels of `binned_data` to one on the pixels of `imaging_data`."""
    factor = round(binned_data.pixel_scale / imaging_data.pixel_scale)
    mask = binned_mask.repeat(factor, 0).repeat(factor, 1)
    return np.pad(mask, [(0, padding) for padding in np.subtract(imaging_data.pixels.shape, mask.shape)])
