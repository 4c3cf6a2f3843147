"""A free-form source: cubic B-splines on levels of halving knot spacing, with knots only where the data need them.

Each spline's coefficient has a zero-mean normal prior with its own variance. The variances are estimated by the update
of MacKay 1992 (Neural Computation 4, 415), pooled over neighbouring knots of a level.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from scipy import signal, sparse

from halfmode.lensing.modelling import kernels
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.settings import SOURCE


@dataclass(frozen=True, eq=False)
class SplineLevel:
    """The active `knots` (rows, columns) of a square grid that is centred on the origin, with `spacing` in arcsec."""

    spacing: float
    knots_per_side: int
    knots: tuple[np.ndarray, ...]

    def __len__(self) -> int:
        return len(self.knots[0])

    def to_grid(self, values: np.ndarray, fill_value: float = 0) -> np.ndarray:
        """Scatter one value for each active knot onto the square grid."""
        grid = np.full((self.knots_per_side, self.knots_per_side), fill_value, values.dtype)
        grid[self.knots] = values
        return grid

    @cached_property
    def index_grid(self) -> np.ndarray:
        """The index of each active knot on the square grid, and -1 elsewhere."""
        return self.to_grid(np.arange(len(self), dtype=np.int32), -1)

    @cached_property
    def active_cells(self) -> np.ndarray:
        """Whether any of the 4×4 knots that start at each (row, column) is active."""
        padded = np.zeros((self.knots_per_side + 3, self.knots_per_side + 3), bool)
        offsets = np.arange(4)
        padded[self.knots[0][:, None, None] + offsets[:, None], self.knots[1][:, None, None] + offsets] = True
        return np.ascontiguousarray(padded[3:-3, 3:-3])

    @cached_property
    def pooling_matrix(self) -> sparse.csr_array:
        """The Gaussian weight of each neighbour in a knot's variance update, (knot_count, knot_count)."""
        radius, (rows, columns) = SOURCE.pooling_radius, self.knots
        offsets = np.arange(-radius, radius + 1)
        padded = np.pad(self.index_grid, radius, constant_values=-1)
        neighbours = padded[rows[:, None, None] + offsets[:, None] + radius, columns[:, None, None] + offsets + radius]
        weights = np.exp(-(offsets[:, None] ** 2 + offsets**2) / 2) * (neighbours >= 0)
        row_starts = np.arange(len(self) + 1) * len(offsets) ** 2
        return sparse.csr_array((weights.ravel(), np.maximum(neighbours, 0).ravel(), row_starts), (len(self),) * 2)

    def select_rays(self, operator: ImagingOperator) -> slice:
        """Return the rays that sample this level: the sub-pixel rays if its spacing is small, else the centre rays."""
        needs_supersampling = self.spacing < SOURCE.supersampling_spacing * operator.imaging_data.pixel_scale
        return operator.subpixel_rays if needs_supersampling else operator.centre_rays

    def select_knots(self, knot_mask: np.ndarray) -> Self:
        """Return the level with only the knots in `knot_mask`."""
        return self if knot_mask.all() else replace(self, knots=(self.knots[0][knot_mask], self.knots[1][knot_mask]))


@dataclass(frozen=True, eq=False)
class SplineSource:
    """The source's basis and prior, without its coefficients. `variances` has one element per spline, level by level.

    The splines are defined in the warped coordinates (u, v) = `affine_transform` · (β_x, β_y, 1), which track the
    source as the mass changes. With fixed coordinates, the source prior would bias the mass, above all its slope.
    """

    levels: tuple[SplineLevel, ...]
    variances: np.ndarray
    affine_transform: np.ndarray

    def __len__(self) -> int:
        return len(self.variances)

    def split_by_level(self, values: np.ndarray) -> list[np.ndarray]:
        """Split `values` (spline_count,) into one view for each level."""
        return [values[start:stop] for start, stop in pairwise(accumulate(map(len, self.levels), initial=0))]

    def transform_positions(self, source_plane_positions: np.ndarray) -> np.ndarray:
        """Convert β (2, count) to warped coordinates."""
        transform = self.affine_transform.astype(np.float32)
        return transform[:, :2] @ source_plane_positions.astype(np.float32, copy=False) + transform[:, 2:]

    def build_sparse_columns(self, operator: ImagingOperator, warped_positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the unconvolved mapping matrix as compressed sparse columns: (column_starts, ray_indices, values)."""
        column_starts, ray_indices, values = np.zeros(1, np.int64), [np.empty(0, np.int32)], [np.empty(0, np.float32)]
        for level in self.levels:
            ray_slice = level.select_rays(operator)
            u, v = warped_positions[0, ray_slice], warped_positions[1, ray_slice]
            level_starts, level_ray_indices, level_values = kernels.build_spline_columns(
                u, v, level.spacing, level.index_grid, level.active_cells, len(level), ray_slice.start
            )
            column_starts = np.concatenate([column_starts, column_starts[-1] + level_starts[1:]])
            ray_indices.append(level_ray_indices)
            values.append(level_values)
        return column_starts, np.concatenate(ray_indices), np.concatenate(values)

    def evaluate(
        self, coefficients: np.ndarray, warped_positions: np.ndarray, operator: ImagingOperator | None = None
    ) -> np.ndarray:
        """Return (S, ∂S/∂u, ∂S/∂v) at `warped_positions`, as (3, count).

        With an `operator`, the positions are its rays, and each level contributes only to the rays that sample it.
        """
        result = np.zeros((3, warped_positions.shape[1]))
        for level, level_coefficients in zip(self.levels, self.split_by_level(coefficients), strict=True):
            ray_slice = slice(None) if operator is None else level.select_rays(operator)
            u, v = warped_positions[0, ray_slice], warped_positions[1, ray_slice]
            coefficient_grid = level.to_grid(level_coefficients.astype(float))
            kernels.add_brightness(u, v, level.spacing, coefficient_grid, level.active_cells, result[:, ray_slice])
        return result

    def update_prior_variances(
        self, coefficients: np.ndarray, degrees_of_freedom: np.ndarray, squared_norms: np.ndarray
    ) -> Self:
        """Return the source after a MacKay update, without the splines whose expected (S/N)² becomes negligible.

        Each argument has one element per spline. `squared_norms` are those of the whitened mapping matrix's columns.
        """
        levels, variances = [], [np.empty(0)]
        for level_index, level in enumerate(self.levels):
            level_coefficients, level_degrees, level_norms = (
                self.split_by_level(values)[level_index] for values in (coefficients, degrees_of_freedom, squared_norms)
            )
            if level_index < SOURCE.positive_level_count:
                level_coefficients = np.maximum(
                    level_coefficients, -SOURCE.negative_coefficient_weight * level_coefficients
                )
            pooled_squares = level.pooling_matrix @ level_coefficients**2
            level_variances = pooled_squares / np.maximum(level.pooling_matrix @ level_degrees, 1e-12)
            knot_mask = level_variances * level_norms > (0.15 if level_index else 1e-3)
            levels.append(level.select_knots(knot_mask))
            variances.append(level_variances[knot_mask])
        return replace(self, levels=tuple(levels), variances=np.concatenate(variances))

    def refine(
        self,
        operator: ImagingOperator,
        warped_positions: np.ndarray,
        residual: np.ndarray,
        min_spacing: float,
        max_spline_count: int,
    ) -> SplineSource:
        """Return the source with additional splines, and with a new level if `min_spacing` (arcsec) allows one.

        A candidate's prior variance is a fraction of its parent level's, or more if it would reduce the whitened
        `residual`. Candidates are added in order of expected (S/N)², up to `max_spline_count` splines in total.
        """
        levels, variances = list(self.levels), self.split_by_level(self.variances)
        if levels[-1].spacing / 2 >= min_spacing and len(levels[-1]):
            levels.append(_create_empty_level(levels[-1].spacing / 2, 2 * levels[-1].knots_per_side - 1))
            variances.append(np.empty(0))
        variance_grids = [level.to_grid(variance) for level, variance in zip(levels, variances, strict=True)]
        imaging_data = operator.imaging_data
        # The adjoint of the PSF convolution, applied to the inverse-variance weighted residual.
        backprojection = signal.fftconvolve(
            operator.to_image(residual) * imaging_data.weight, imaging_data.psf[::-1, ::-1], "same"
        )
        candidate_variances, expected_snr_squared = [variance_grids[0]], [np.zeros_like(variance_grids[0])]
        for level, grid, parent_grid in zip(levels[1:], variance_grids[1:], variance_grids, strict=False):
            squared_norms, gradient, _ = _compute_knot_sums(level, operator, warped_positions, backprojection)
            parent_variance, delta_chi2 = _upsample_grid(parent_grid), gradient**2 / np.maximum(squared_norms, 1e-30)
            is_supported = (delta_chi2 > SOURCE.min_spline_delta_chi2) & (parent_variance > 0)
            residual_variance = np.where(is_supported, 3 * delta_chi2 / np.maximum(squared_norms, 1e-30), 0)
            variance = np.maximum(0.15 * parent_variance, np.minimum(residual_variance, 30 * parent_variance))
            candidate_variances.append(variance)
            expected_snr_squared.append(variance * (grid == 0) * squared_norms)
        descending = np.sort(np.concatenate([values[values > 0] for values in expected_snr_squared]))[::-1]
        capacity, threshold = max(max_spline_count - len(self), 0), SOURCE.min_spline_snr_squared
        if capacity < len(descending):
            threshold = max(threshold, descending[capacity])
        refined_grids = [
            np.where(snr_squared > threshold, variance, grid)
            for grid, variance, snr_squared in zip(
                variance_grids, candidate_variances, expected_snr_squared, strict=True
            )
        ]
        return _build_source([level.spacing for level in levels], refined_grids, self.affine_transform)


NO_SPLINES = SplineSource((), np.empty(0), np.eye(2, 3))


def build_initial_source(
    operator: ImagingOperator, source_plane_positions: np.ndarray, spacing: float, level_count: int
) -> SplineSource:
    """Create splines where the operator's rays reach the source plane, with variances from the back-projected data.

    `spacing` is the knot spacing of the first level, in arcsec.
    """
    weighted_image = operator.imaging_data.pixels * operator.imaging_data.weight * operator.fit_mask
    half_width = min(abs(source_plane_positions[:, operator.centre_rays]).max(), 1.2 * operator.radius)
    knots_per_side = 2 * int(half_width / spacing) + 7
    spacings, variance_grids = [], []
    for level_index in range(level_count):
        level = _create_empty_level(spacing / 2**level_index, (knots_per_side - 1) * 2**level_index + 1)
        squared_norms, flux, weight = _compute_knot_sums(level, operator, source_plane_positions, weighted_image)
        variance = (0.5 * 0.7**level_index * flux / np.maximum(weight, 1e-30)) ** 2
        if level_index == 0:
            noise_variance = 1 / np.maximum(squared_norms, 0.05 * squared_norms.max())
            variance = np.maximum(variance, noise_variance) * (squared_norms > 0)
        else:
            variance *= (variance * squared_norms > 2) & (flux > 0)
        spacings.append(level.spacing)
        variance_grids.append(variance)
    return _build_source(spacings, variance_grids, np.eye(2, 3))


def _create_empty_level(spacing: float, knots_per_side: int) -> SplineLevel:
    return SplineLevel(spacing, knots_per_side, (np.empty(0, int), np.empty(0, int)))


def _build_source(
    spacings: list[float], variance_grids: list[np.ndarray], affine_transform: np.ndarray
) -> SplineSource:
    """Create a source with a knot at each non-zero element of `variance_grids`."""
    levels = tuple(
        SplineLevel(spacing, len(grid), np.nonzero(grid))
        for spacing, grid in zip(spacings, variance_grids, strict=True)
    )
    variances = np.concatenate([grid[level.knots] for level, grid in zip(levels, variance_grids, strict=True)])
    return SplineSource(levels, variances, affine_transform)


def _upsample_grid(grid: np.ndarray) -> np.ndarray:
    """Interpolate `grid` bilinearly onto the knots of the next level."""
    upsampled = np.zeros((2 * len(grid) - 1,) * 2)
    upsampled[::2, ::2] = grid
    for view in (upsampled, upsampled.T):
        view[1::2] = (view[:-1:2] + view[2::2]) / 2
    return upsampled


def _compute_knot_sums(
    level: SplineLevel, operator: ImagingOperator, warped_positions: np.ndarray, image: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return three knot grids: the approximate squared column norm, and the sums of `image` and of the pixel weights.

    The sums are over pixels, weighted by each knot's lensed spline.
    """
    ray_slice, imaging_data = level.select_rays(operator), operator.imaging_data
    pixel_indices = operator.ray_rows[ray_slice], operator.ray_columns[ray_slice]
    rays_per_pixel = (ray_slice.stop - ray_slice.start) / operator.centre_rays.stop
    pixel_weights = (imaging_data.weight * operator.fit_mask)[pixel_indices]
    values = np.stack([image[pixel_indices], pixel_weights, np.ones(len(pixel_weights))], 1)
    grid = np.zeros((level.knots_per_side, level.knots_per_side, 3))
    u, v = warped_positions[0, ray_slice], warped_positions[1, ray_slice]
    kernels.deposit_on_knots(u, v, values / rays_per_pixel, level.spacing, grid)
    image_sum, weight_sum, area = np.moveaxis(grid, -1, 0)
    # A resolved spline B has ∫B² = 0.23 ∫B. An unresolved one has two images, each with the PSF's beam area.
    return weight_sum * area / (area / 0.23 + 2 * imaging_data.beam_area), image_sum, weight_sum
