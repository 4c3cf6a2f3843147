"""Image-plane light that is neither the lens galaxy nor lensed: neighbours, stars, dust and outlier pixels.

A component is an elliptical Gaussian, convolved with the PSF. It enters the inversion as six columns: its image, and
the derivatives of that image by its centre and its covariance, so the inversion adjusts all six to first order.
An outlier, such as a cosmic ray or a hot pixel, is one pixel that the PSF does not blur, and has one non-zero column.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import fft

from halfmode.lensing.modelling.data import ImagingData
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.settings import UNLENSED

COLUMNS_PER_COMPONENT = 6


@dataclass(frozen=True)
class UnlensedComponent:
    """`x` and `y` are in arcsec from the lens's centre, and `covariance` is (xx, xy, yy) in arcsec², before the PSF.

    `flux`, in pixel value × arcsec², is the standard deviation of the flux's prior, and is negative for absorption.
    """

    x: float
    y: float
    covariance: tuple[float, float, float]
    flux: float = 1.0
    is_outlier: bool = False

    def compute_observed_variance(self, data: ImagingData) -> float:
        """Return the mean variance along an axis after the PSF, in arcsec²."""
        return (self.covariance[0] + self.covariance[2]) / 2 + data.core_variance * data.pixel_scale**2

    def render_patches(self, data: ImagingData, column_count: int) -> tuple[tuple[slice, slice], np.ndarray]:
        """Return the window of `data` that the component covers, and its first `column_count` columns there."""
        scale = data.pixel_scale
        position = np.add(data.centre, [self.y / scale, self.x / scale])
        xx, xy, yy = np.divide(self.covariance, scale**2)
        side_length = 32 * int(np.ceil((8 * np.sqrt(max(xx, yy)) + min(len(data.psf), 24)) / 32))
        origin = position.round().astype(int) - side_length // 2
        row, column = position - origin
        ky, kx = 2 * np.pi * fft.fftfreq(side_length)[:, None], 2 * np.pi * fft.rfftfreq(side_length)
        spectrum = np.exp(-(xx * kx**2 + 2 * xy * kx * ky + yy * ky**2) / 2 - 1j * (kx * column + ky * row))
        spectrum *= self.flux / scale**2 * data.get_transfer_function(side_length, not self.is_outlier)
        variance = self.compute_observed_variance(data) / scale**2
        shift, growth = (
            (0, 0) if self.is_outlier else UNLENSED.shape_prior_fraction * np.array([np.sqrt(variance), variance])
        )
        factors = (1, -1j * shift * kx, -1j * shift * ky, -growth * kx**2 / 2, -growth * kx * ky, -growth * ky**2 / 2)
        patches = fft.irfft2(np.array([spectrum * factor for factor in factors[:column_count]], np.complex64))
        start, stop = (np.clip(corner, 0, data.pixels.shape) for corner in (origin, origin + side_length))
        (top, left), (bottom, right) = np.clip([start - origin, stop - origin], 0, side_length)
        return np.s_[start[0] : stop[0], start[1] : stop[1]], patches[:, top:bottom, left:right]

    def apply_coefficients(self, coefficients: np.ndarray, data: ImagingData) -> Self:
        """Return the component after one Gauss-Newton step, from the fitted `coefficients` of its six columns."""
        if self.is_outlier or coefficients[0] <= 0:
            return self
        variance = self.compute_observed_variance(data)
        steps = np.clip(UNLENSED.shape_prior_fraction * coefficients[1:] / coefficients[0], -0.7, 0.7)
        x, y = [self.x, self.y] + np.sqrt(variance) * steps[:2]
        xx, xy, yy = self.covariance + variance * steps[2:]
        eigenvalues, axes = np.linalg.eigh([[xx, xy], [xy, yy]])
        matrix = (axes * np.clip(eigenvalues, 0, (data.radius.max() / 8) ** 2)) @ axes.T
        covariance = float(matrix[0, 0]), float(matrix[0, 1]), float(matrix[1, 1])
        return replace(self, x=float(x), y=float(y), covariance=covariance, flux=self.flux * float(coefficients[0]))


def build_component_columns(
    components: tuple[UnlensedComponent, ...], operator: ImagingOperator, column_count: int = COLUMNS_PER_COMPONENT
) -> np.ndarray:
    """Return the whitened columns of `components`, with shape (components × `column_count`, pixels)."""
    columns = np.zeros((len(components), column_count, len(operator.inverse_noise)), operator.dtype)
    for component, component_columns in zip(components, columns, strict=True):
        window, patches = component.render_patches(operator.imaging_data, column_count)
        is_fitted = operator.fit_mask[window]
        indices = operator.vector_indices[window][is_fitted]
        component_columns[:, indices] = patches[:, is_fitted] * operator.inverse_noise[indices]
    return columns.reshape(-1, len(operator.inverse_noise))


def render_components(
    components: tuple[UnlensedComponent, ...], coefficients: np.ndarray, data: ImagingData
) -> np.ndarray:
    """Return the image of `components` on the pixels of `data`, for `coefficients` of shape (components, 6)."""
    image = np.zeros(data.pixels.shape)
    for component, component_coefficients in zip(components, coefficients, strict=True):
        window, patches = component.render_patches(data, COLUMNS_PER_COMPONENT)
        image[window] += np.tensordot(component_coefficients, patches, 1)
    return image


class ImagePlaneBasis:
    """The columns of the inversion that do not depend on the mass: the lens light's, then those of `components`."""

    def __init__(self, operator: ImagingOperator, components: tuple[UnlensedComponent, ...] = ()) -> None:
        self.components = components
        self.component_columns = build_component_columns(components, operator)
        self.columns = (
            np.concatenate([operator.lens_light_basis, self.component_columns])
            if components
            else operator.lens_light_basis
        )
        self.component_curvature = self.component_columns @ self.columns.T
