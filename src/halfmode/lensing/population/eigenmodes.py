"""The best-measured eigenmodes of a lens's residual, and their linear response to populations of halos.

The modes are eigenvectors of the Fisher matrix of subhalo amplitudes (`SubhaloResponse.eigenmodes`). To first order, a
deflection field α adds W α to their amplitudes. W is tabulated on a small grid that covers the arcs, and α comes from
multi-plane ray tracing of that grid through the fitted lens and each simulated population.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from halfmode.lensing.modelling.subhalo_response import SubhaloResponse
from halfmode.lensing.population.calibration import ExpectedPowers, load_default_calibration
from halfmode.lensing.population.settings import POPULATION_SETTINGS
from halfmode.lensing.raytracing import cpu
from halfmode.lensing.raytracing.cpu import build_coefficient_table
from halfmode.lensing.raytracing.tiles import build_ray_grid
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.cpu_renderer import CpuRenderer
from halfmode.lensing.simulation.planes import draw_planes
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.scene_batch import Scenes

POPULATION_BATCH_SIZE = 100
_GRID_SIZE = POPULATION_SETTINGS.deflection_grid_size


@dataclass(frozen=True, eq=False)
class ResidualEigenmodes:
    """One lens's eigenmodes.

    Attributes:
        amplitudes: (modes,) of the fit's residual, in units of their noise.
        weights: W, (modes, 2, rows, columns), per arcsec of deflection, on a grid centred on the lens light.
        spacing: The step of that grid, in arcsec.
        smooth_deflectors: The fitted mass model, as deflector records.
        nuisance_delta_chi2: The χ² that the nuisance components of the `MarginalisedModel` absorb.
    """

    amplitudes: np.ndarray
    weights: np.ndarray
    spacing: float
    smooth_deflectors: np.ndarray
    nuisance_delta_chi2: float

    @classmethod
    def from_response(cls, response: SubhaloResponse) -> Self:
        """Tabulate W, by applying the adjoint of the map from deflections to images to each mode's matched filter."""
        marginalised_model = response.marginalised_model
        linearised_model, inversion = marginalised_model.linearised_model, marginalised_model.inversion
        ray_positions, source_gradient = linearised_model.image_plane_positions, linearised_model.source_gradient
        mode_templates = response.eigenmodes.astype(response.templates.dtype) @ response.templates
        pixel_filters = marginalised_model.apply_inverse_covariance(mode_templates)
        ray_filters = inversion.operator.apply_psf_adjoint(pixel_filters, linearised_model.ray_indices).T
        ray_sensitivity = np.einsum("ij,ij->i", ray_filters, ray_filters) * (source_gradient**2).sum(0)
        half_width = np.quantile(
            abs(ray_positions).max(0),
            POPULATION_SETTINGS.deflection_grid_quantile,
            weights=ray_sensitivity,
            method="inverted_cdf",
        )
        spacing = POPULATION_SETTINGS.deflection_grid_span * float(half_width) / (_GRID_SIZE - 1)
        # The forward map interpolates α to the rays and then removes its affine component. This is its transpose.
        interpolation = _build_interpolation_matrix(ray_positions / spacing)
        affine_fit_matrix, affine_basis = linearised_model.affine_projector
        component_weights = []
        for gradient_component in source_gradient:
            ray_weights = -ray_filters * gradient_component[:, None]
            grid_weights = interpolation.T @ ray_weights
            affine_weights = (interpolation.T @ affine_fit_matrix) @ (affine_basis @ ray_weights)
            component_weights.append((grid_weights - affine_weights).T)
        return cls(
            response.mode_amplitudes,
            np.stack(component_weights, 1).reshape(-1, 2, _GRID_SIZE, _GRID_SIZE).astype(np.float32),
            spacing,
            inversion.mass.smooth_deflectors,
            marginalised_model.nuisance_delta_chi2,
        )

    @property
    def grid(self) -> np.ndarray:
        """The x and y of the nodes of `weights`, (2, rows, columns), in arcsec."""
        axis = (np.arange(_GRID_SIZE) - (_GRID_SIZE - 1) / 2) * self.spacing
        return np.stack(np.meshgrid(axis, axis))

    @property
    def nuisance_power_ratio(self) -> float:
        """`nuisance_delta_chi2` over the value expected from the power in the first two bands.

        It is near 1 for a regular lens, whatever its halos. A twist adds more to the nuisances than to the modes.
        """
        power = self.amplitudes[: compute_band_edges(len(self.amplitudes))[2]] ** 2
        expected_delta_chi2 = POPULATION_SETTINGS.nuisance_delta_chi2_per_power * max(float(power.mean()), 1)
        return self.nuisance_delta_chi2 / expected_delta_chi2

    def predict_band_powers(self, signals: np.ndarray) -> ExpectedPowers:
        """Predict the residual band powers if halos add `signals` (…, modes) to the amplitudes."""
        mode_counts = np.diff(compute_band_edges(len(self.amplitudes)))
        return load_default_calibration().predict_band_powers(compute_band_powers(signals), mode_counts)

    def simulate_signals(self, config: LensConfig, samples: ParameterSamples) -> np.ndarray:
        """Simulate a halo population for each of `samples`, and return its W α, (samples, modes)."""
        instrument = config.instrument.model_copy(
            update={"pixels": _GRID_SIZE, "pixel_scale": self.spacing, "psf_file": None}
        )
        config = config.model_copy(update={"instrument": instrument})
        renderer, planes = CpuRenderer(config), draw_planes(config, samples)
        ray_grid = build_ray_grid(_GRID_SIZE, self.spacing)
        image_plane_positions = np.stack([ray_grid.x, ray_grid.y])
        smooth_table = build_coefficient_table(self.smooth_deflectors)
        tolerance = POPULATION_SETTINGS.deflection_tolerance

        # Rays are ordered by tile, and some nodes have more than one ray, so a node's weight is divided among its rays.
        rays_per_node = np.bincount(ray_grid.pixel_indices)[ray_grid.pixel_indices].astype(np.float32)
        ray_weights = self.weights.reshape(len(self.weights), 2, -1)[:, :, ray_grid.pixel_indices]
        ray_weights = (ray_weights / rays_per_node).reshape(len(ray_weights), -1)

        halo_free_plane = planes[0][planes[0]["is_main"] == 1]
        halo_free_plane["stop"] = 0
        halo_free_positions = image_plane_positions.copy()  # `shoot_rays` maps these to the source plane in place
        cpu.shoot_rays(smooth_table, smooth_table[:0], halo_free_plane, halo_free_positions, ray_grid.tiles, tolerance)

        signals = []
        for start in range(0, len(planes), POPULATION_BATCH_SIZE):
            halos = renderer.draw_halos(Scenes.from_planes(planes[start : start + POPULATION_BATCH_SIZE]))
            source_plane_positions = np.tile(image_plane_positions, (len(halos.planes), 1, 1))
            for sample_planes, rays in zip(halos.planes, source_plane_positions, strict=True):
                cpu.shoot_rays(smooth_table, halos.coefficient_table, sample_planes, rays, ray_grid.tiles, tolerance)
            halo_deflections = halo_free_positions - source_plane_positions
            signals.append(halo_deflections.reshape(len(halo_deflections), -1) @ ray_weights.T)
        return np.concatenate(signals)


def compute_band_edges(mode_count: int) -> np.ndarray:
    """Compute the index of each band's first mode, followed by `mode_count`."""
    return np.round(np.multiply(POPULATION_SETTINGS.band_edge_fractions, mode_count)).astype(int)


def compute_band_powers(amplitudes: np.ndarray) -> np.ndarray:
    """Compute the mean square of `amplitudes` (…, modes) in each band, (…, bands)."""
    bands = pairwise(compute_band_edges(amplitudes.shape[-1]))
    return np.stack([(amplitudes[..., start:stop] ** 2).mean(-1) for start, stop in bands], -1)


def _build_interpolation_matrix(positions: np.ndarray) -> sparse.csr_array:
    """Build the bilinear interpolation (points, nodes) from the grid to `positions` (2, points), in grid steps.

    Positions outside the grid are extrapolated linearly.
    """
    grid_coordinates = positions + (_GRID_SIZE - 1) / 2
    cell_origins = np.clip(np.floor(grid_coordinates), 0, _GRID_SIZE - 2)
    x, y = grid_coordinates - cell_origins
    origin_indices = (cell_origins[1] * _GRID_SIZE + cell_origins[0]).astype(int)
    weights = np.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y], 1).astype(np.float32)
    node_indices = origin_indices[:, None] + [0, 1, _GRID_SIZE, _GRID_SIZE + 1]
    row_pointers = 4 * np.arange(len(origin_indices) + 1)
    return sparse.csr_array((weights.ravel(), node_indices.ravel(), row_pointers), (len(origin_indices), _GRID_SIZE**2))
