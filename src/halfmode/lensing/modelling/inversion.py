"""The linear solve for the source, the lens light and unlensed light at a fixed mass model, and its Bayesian evidence.

This is the semi-linear inversion of Warren & Dye 2003 (ApJ 590, 673), with the evidence of Suyu et al. 2006
(MNRAS 371, 983). Below, M is the whitened mapping matrix of the splines and the image-plane basis, Σ is the diagonal
prior covariance of their coefficients, and C = I + M Σ Mᵀ is the covariance of the whitened data.
"""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from halfmode.lensing.modelling import kernels
from halfmode.lensing.modelling.cholesky import CholeskyFactor, compute_cholesky
from halfmode.lensing.modelling.imaging_operator import ImagingOperator
from halfmode.lensing.modelling.light import BASIS_GROUP_COUNT
from halfmode.lensing.modelling.mass import MassModel
from halfmode.lensing.modelling.settings import LENS_LIGHT, OPERATOR, UNLENSED
from halfmode.lensing.modelling.source import NO_SPLINES, SplineSource
from halfmode.lensing.modelling.unlensed_light import COLUMNS_PER_COMPONENT, ImagePlaneBasis, UnlensedComponent


class BlurredMappingMatrix:
    """The lensed, PSF-convolved and whitened image of each source spline, followed by each image-plane spline.

    A spline covers few pixels, so `tiles` stores one dense block for each tile: (spline indices, pixel slice, values).
    `curvature_matrix` holds the lower triangle of MᵀM, with the splines first and then the image-plane basis.
    """

    def __init__(
        self,
        operator: ImagingOperator,
        source: SplineSource,
        warped_positions: np.ndarray,
        unlensed_splines: SplineSource = NO_SPLINES,
    ) -> None:
        starts, ray_indices, values = source.build_sparse_columns(operator, warped_positions)
        if unlensed_splines:
            extra = unlensed_splines.build_sparse_columns(operator, operator.ray_positions)
            starts = np.concatenate([starts, starts[-1] + extra[0][1:]])
            ray_indices, values = np.concatenate([ray_indices, extra[1]]), np.concatenate([values, extra[2]])
        tile_columns, column_counts, block_offsets, blocks = kernels.convolve_columns(
            operator.layout, starts, ray_indices, values
        )
        self.spline_count, self.pixel_count = len(starts) - 1, len(operator.inverse_noise)
        tile_bounds, occupied_tiles = operator.layout.tile_bounds, np.flatnonzero(np.diff(block_offsets))
        self.tiles = [
            (
                tile_columns[tile, : column_counts[tile]],
                slice(tile_bounds[tile], tile_bounds[tile + 1]),
                blocks[block_offsets[tile] : block_offsets[tile + 1]].reshape(column_counts[tile], -1),
            )
            for tile in occupied_tiles
        ]
        self.curvature_matrix = np.zeros((self.spline_count + len(operator.lens_light_basis),) * 2, operator.dtype)
        for tile, (spline_indices, _, block) in zip(occupied_tiles, self.tiles, strict=True):
            kernels.add_curvature_block(self.curvature_matrix, spline_indices, spline_indices, block @ block.T)
            basis_indices, tile_basis = operator.tile_lens_light_basis[tile]
            basis_rows = self.spline_count + basis_indices.astype(np.int32)
            kernels.add_curvature_block(self.curvature_matrix, basis_rows, spline_indices, tile_basis @ block.T)
        self.curvature_matrix[self.spline_count :, self.spline_count :] = operator.lens_light_curvature

    def attach_basis(self, basis: ImagePlaneBasis) -> Self:
        """Return a copy whose curvature matrix has the rows of the unlensed components of `basis`, and of no others."""
        size, matrix = self.spline_count + len(basis.columns) - len(basis.component_columns), copy(self)
        if len(self.curvature_matrix) > size or basis.components:
            matrix.curvature_matrix = np.pad(self.curvature_matrix[:size, :size], (0, len(basis.component_columns)))
            matrix.curvature_matrix[size:, : self.spline_count] = self.rmatvec(basis.component_columns).T
            matrix.curvature_matrix[size:, self.spline_count :] = basis.component_curvature
        return matrix

    def rmatvec(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply whitened `vectors` (vector_count, pixel_count) by the transpose: (spline_count, vector_count)."""
        products = np.zeros((self.spline_count, len(vectors)), self.curvature_matrix.dtype)
        for spline_indices, pixel_slice, block in self.tiles:
            products[spline_indices] += block @ vectors[:, pixel_slice].T
        return products

    def matvec(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the whitened images (…, pixel_count) of sources with `coefficients` (…, spline_count)."""
        vectors = np.zeros((*coefficients.shape[:-1], self.pixel_count), self.curvature_matrix.dtype)
        for spline_indices, pixel_slice, block in self.tiles:
            vectors[..., pixel_slice] = coefficients[..., spline_indices] @ block
        return vectors


@dataclass(frozen=True, eq=False)
class Inversion:
    """The posterior of the linear coefficients for one `mass`. It is evaluated lazily.

    They are ordered as the source's splines, `unlensed_splines`, the lens-light basis and the unlensed components.

    Attributes:
        warped_positions: The operator's rays in the source's coordinates, (2, ray_count).
        active_columns: The column of `mapping_matrix` for each spline, since splines may have been pruned.
        psf_wing_image: The whitened light in the PSF's wings. It is fixed at the value from a previous inversion.
        basis_group_variances: The prior variance of each group of the lens-light basis.
        unlensed_splines: Splines in the image plane, for extended unlensed light. They are often empty.
    """

    operator: ImagingOperator
    mass: MassModel
    source: SplineSource
    warped_positions: np.ndarray
    mapping_matrix: BlurredMappingMatrix
    active_columns: np.ndarray
    psf_wing_image: np.ndarray
    basis_group_variances: np.ndarray
    basis: ImagePlaneBasis
    unlensed_splines: SplineSource

    @classmethod
    def from_model(
        cls,
        operator: ImagingOperator,
        mass: MassModel,
        source: SplineSource,
        source_plane_positions: np.ndarray,
        previous: Self | None = None,
        unlensed_splines: SplineSource | None = None,
    ) -> Self:
        """Build the mapping matrix, for `source_plane_positions` = `mass.shoot_rays(operator.ray_positions)`.

        `previous` supplies `basis_group_variances`, the unlensed components, the default of `unlensed_splines`, and
        `psf_wing_image` if it has the same operator.
        """
        warped_positions = source.transform_positions(source_plane_positions)
        if previous and previous.operator is operator:
            psf_wing_image, basis = previous.psf_wing_image, previous.basis
        else:
            psf_wing_image = np.zeros_like(operator.inverse_noise)
            basis = ImagePlaneBasis(operator, previous.basis.components if previous else ())
        if unlensed_splines is None:
            unlensed_splines = previous.unlensed_splines if previous else NO_SPLINES
        return cls(
            operator,
            mass,
            source,
            warped_positions,
            BlurredMappingMatrix(operator, source, warped_positions, unlensed_splines).attach_basis(basis),
            np.arange(len(source) + len(unlensed_splines)),
            psf_wing_image,
            previous.basis_group_variances if previous else np.ones(BASIS_GROUP_COUNT),
            basis,
            unlensed_splines,
        )

    def replace_components(self, components: tuple[UnlensedComponent, ...]) -> Self:
        """Return the inversion with these unlensed components. The splines' mapping matrix is reused."""
        basis = ImagePlaneBasis(self.operator, components)
        return replace(self, basis=basis, mapping_matrix=self.mapping_matrix.attach_basis(basis))

    def set_wing_image(self, source_coefficients: np.ndarray, unlensed_coefficients: np.ndarray) -> Self:
        """Return the inversion with the `psf_wing_image` of these coefficients of its two sets of splines."""
        operator = self.operator
        brightness = self.source.evaluate(source_coefficients, self.warped_positions, operator)[0]
        brightness += self.unlensed_splines.evaluate(unlensed_coefficients, operator.ray_positions, operator)[0]
        return replace(self, psf_wing_image=operator.apply_psf_wings(brightness))

    @property
    def lens_light_variances(self) -> np.ndarray:
        """The prior variance of each lens-light coefficient."""
        return self.basis_group_variances[self.operator.imaging_data.basis_group_indices]

    @cached_property
    def _prior_sigmas(self) -> np.ndarray:
        component_variances = np.ones(len(self.basis.component_columns))
        parts = self.source.variances, self.unlensed_splines.variances, self.lens_light_variances, component_variances
        return np.sqrt(np.concatenate(parts)).astype(self.operator.dtype)

    @cached_property
    def _cholesky(self) -> CholeskyFactor:
        """The factor of the standardised coefficients' posterior precision, with the smallest jitter that succeeds.

        Splines on different levels can be degenerate, and under broad priors rounding errors exceed their differences.
        """
        curvature = self.mapping_matrix.curvature_matrix
        indices = np.concatenate([self.active_columns, np.arange(self.mapping_matrix.spline_count, len(curvature))])
        *smaller_jitters, max_jitter = np.array(OPERATOR.cholesky_jitters) * np.finfo(curvature.dtype).eps
        sigmas = self._prior_sigmas
        for jitter in smaller_jitters:
            with suppress(np.linalg.LinAlgError):
                return compute_cholesky(kernels.build_posterior_precision(curvature, indices, sigmas, jitter))
        return compute_cholesky(kernels.build_posterior_precision(curvature, indices, sigmas, max_jitter))

    def project_onto_basis(self, vectors: np.ndarray) -> np.ndarray:
        """Return Z (coefficient_count, vector_count) with V C⁻¹ Vᵀ = V Vᵀ - ZᵀZ, for whitened `vectors` V."""
        vectors = vectors.astype(self.operator.dtype, copy=False)
        products = np.concatenate(
            [self.mapping_matrix.rmatvec(vectors)[self.active_columns], self.basis.columns @ vectors.T]
        )
        return self._cholesky.solve(products * self._prior_sigmas[:, None])

    def _solve_standardised_coefficients(self, vectors: np.ndarray) -> np.ndarray:
        """Return the posterior means divided by their prior σ, (vector_count, coefficient_count)."""
        return self._cholesky.solve(self.project_onto_basis(vectors), transposed=True).T

    def _render_splines(self, standardised_coefficients: np.ndarray, spline_count: int) -> np.ndarray:
        """Return the whitened images of the first `spline_count` splines, without the PSF's wings."""
        shape = (*standardised_coefficients.shape[:-1], self.mapping_matrix.spline_count)
        column_coefficients = np.zeros(shape, self.operator.dtype)
        coefficients = standardised_coefficients * self._prior_sigmas
        column_coefficients[..., self.active_columns[:spline_count]] = coefficients[..., :spline_count]
        return self.mapping_matrix.matvec(column_coefficients)

    def _render_model(self, standardised_coefficients: np.ndarray) -> np.ndarray:
        spline_count = len(self.active_columns)
        basis_coefficients = (standardised_coefficients * self._prior_sigmas)[..., spline_count:]
        return self._render_splines(standardised_coefficients, spline_count) + basis_coefficients @ self.basis.columns

    def apply_inverse_covariance(self, vectors: np.ndarray) -> np.ndarray:
        """Apply C⁻¹ to whitened `vectors` (vector_count, pixel_count): the residual of the linear fit to each."""
        return vectors - self._render_model(self._solve_standardised_coefficients(vectors))

    @cached_property
    def standardised_coefficients(self) -> np.ndarray:
        """Every coefficient, divided by its prior σ."""
        return self._solve_standardised_coefficients((self.operator.whitened_data - self.psf_wing_image)[None])[0]

    def _split_coefficients(self, values: np.ndarray) -> list[np.ndarray]:
        counts = len(self.source), len(self.unlensed_splines), len(self.operator.lens_light_basis)
        return np.split(values, np.cumsum(counts))

    @cached_property
    def _coefficients(self) -> list[np.ndarray]:
        return self._split_coefficients(self.standardised_coefficients * self._prior_sigmas)

    @property
    def source_coefficients(self) -> np.ndarray:
        return self._coefficients[0]

    @property
    def unlensed_spline_coefficients(self) -> np.ndarray:
        return self._coefficients[1]

    @property
    def lens_light_coefficients(self) -> np.ndarray:
        return self._coefficients[2]

    @property
    def component_coefficients(self) -> np.ndarray:
        """The coefficients of the unlensed components, (component_count, 6)."""
        return self._coefficients[3].reshape(-1, COLUMNS_PER_COMPONENT)

    @cached_property
    def lensed_source_image(self) -> np.ndarray:
        """The PSF-convolved lensed source, as a whitened vector. It includes the PSF's wings of all the splines."""
        return self._render_splines(self.standardised_coefficients, len(self.source)) + self.psf_wing_image

    @property
    def component_image(self) -> np.ndarray:
        """The unlensed components, as a whitened vector."""
        return self.component_coefficients.ravel() @ self.basis.component_columns

    @cached_property
    def residual(self) -> np.ndarray:
        """The data minus the model, as a whitened vector."""
        return self.operator.whitened_data - self.psf_wing_image - self._render_model(self.standardised_coefficients)

    @cached_property
    def penalised_chi2(self) -> float:
        """The χ² of the residual, plus those of the coefficients' and the mass's priors."""
        squares = np.square(np.concatenate([self.residual, self.standardised_coefficients]))
        return float(squares.sum(dtype=float)) + self.mass.prior_chi2

    @cached_property
    def log_evidence(self) -> float:
        """ln p(data | mass) + ln p(mass), up to a constant that depends on the operator."""
        log_determinant = np.log(self._cholesky.diagonal).sum(dtype=float)
        return float(
            -self.penalised_chi2 / 2 - log_determinant - UNLENSED.component_penalty * len(self.basis.components)
        )

    @cached_property
    def brightness_and_gradient(self) -> np.ndarray:
        """The source's (S, ∂S/∂u, ∂S/∂v) at the operator's rays, (3, ray_count)."""
        return self.source.evaluate(self.source_coefficients, self.warped_positions, self.operator)

    @property
    def unlensed_brightness(self) -> np.ndarray:
        """The surface brightness of `unlensed_splines` at the operator's rays."""
        operator = self.operator
        return self.unlensed_splines.evaluate(self.unlensed_spline_coefficients, operator.ray_positions, operator)[0]

    @cached_property
    def effective_degrees_of_freedom(self) -> np.ndarray:
        """1 - posterior variance / prior variance, for each coefficient."""
        return np.maximum(1 - self._cholesky.compute_inverse_diagonal(), 0)

    def update_prior_variances(self) -> Self:
        """Return the inversion after one MacKay update of the priors, which also updates `psf_wing_image`."""
        degrees_of_freedom = self._split_coefficients(self.effective_degrees_of_freedom)
        diagonal, updated_splines, active_columns = self.mapping_matrix.curvature_matrix.diagonal(), [], []
        for index, splines in enumerate((self.source, self.unlensed_splines)):
            columns = self._split_coefficients(self.active_columns)[index]
            updated = splines.update_prior_variances(
                self._coefficients[index], degrees_of_freedom[index], diagonal[columns]
            )
            levels = zip(splines.levels, updated.levels, splines.split_by_level(columns), strict=True)
            active_columns += [level_columns[old.index_grid[new.knots]] for old, new, level_columns in levels]
            updated_splines.append(updated)
        group_indices = self.operator.imaging_data.basis_group_indices
        # The +1 terms are a pseudo-observation of unit variance, so that a small group's variance does not diverge.
        group_variances = (np.bincount(group_indices, self.lens_light_coefficients**2, BASIS_GROUP_COUNT) + 1) / (
            np.bincount(group_indices, degrees_of_freedom[2], BASIS_GROUP_COUNT) + 1
        )
        return replace(
            self,
            source=updated_splines[0],
            unlensed_splines=updated_splines[1],
            active_columns=np.concatenate(active_columns),
            psf_wing_image=self.operator.apply_psf_wings(self.brightness_and_gradient[0] + self.unlensed_brightness),
            basis_group_variances=np.minimum(group_variances, LENS_LIGHT.max_basis_variance),
        )
