"""Tuned constants of the population likelihood. A lens result records them under the key `tuning`."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class PopulationSettings:
    """Band powers are mean squared eigenmode amplitudes, in units of the noise variance.

    Real lenses have structure that simulations lack, mostly in the best-measured modes, where halos also add power.
    The excess power u models it: u × (`excess_band_profile` + `excess_halo_fraction` × a typical population's power)
    is added to the bands. All lenses share one u, which is marginalised.
    """

    # Eigenmodes

    # Nodes per side of the grid on which halo deflections are evaluated; the grid spans the arcs.
    deflection_grid_size: int = 56
    # Quantile of the rays' distance from the lens, weighted by sensitivity, that sets that grid's half-width.
    deflection_grid_quantile: float = 0.999
    # The grid's side in units of that half-width, which leaves a margin of 5%.
    deflection_grid_span: float = 2.1
    # Arcsec; the error allowed in the tree sum of halo deflections.
    deflection_tolerance: float = 5e-5
    # Band edges as fractions of the mode count, best-measured first; `calibration.json` is fitted to these bands.
    band_edge_fractions: tuple[float, ...] = (0, 0.04, 0.13, 0.35, 1)
    # Modes; with this many, the first band holds one.
    min_mode_count: int = 25
    # Nuisance Δχ² per unit power in the first two bands: the median of simulated lenses with training galaxies.
    nuisance_delta_chi2_per_power: float = 38.0

    # Band-power likelihood

    # In ln power; the error of a real lens's noise level, added in quadrature to that of simulations.
    noise_level_error: float = 0.3
    # Prior probability that a fit failed in a way that carries no information on halos.
    failed_fit_fraction: float = 0.02
    # Fraction of simulated lenses that no population explains: the null rate in `sample_p_value`.
    unexplained_fraction: float = 0.03

    # Excess power

    # Band power; the values of u. One is negative since the calibration has an error too. The second must be 0.
    excess_nodes: tuple[float, ...] = (-0.3, 0.0, 0.3, 0.7, 1.3, 2.2, 4.0)
    # Band power; the scale of u's prior below and above 0.
    excess_prior_scales: tuple[float, float] = (0.25, 0.5)
    # The k in that prior, (1 + (u / scale)²)^-k; its heavy tail includes the u ≈ 0.6 of SLACS lenses.
    excess_prior_exponent: float = 1.5
    # Power added to each band per unit u, as measured on SLACS lenses.
    excess_band_profile: tuple[float, ...] = (1, 0.4, 0.15, 0.05)
    # Fraction of a typical population's power added per unit u, since unmodelled structure resembles halos.
    excess_halo_fraction: float = 0.25

    # Emulator

    # Halo populations simulated for each lens; each is one importance sample.
    population_count: int = 1000
    # Points per axis of the likelihood grid, for one and for two inferred parameters.
    grid_point_counts: tuple[int, int] = (61, 22)
    # Degree of the polynomial from the parameters to the mean ln band powers.
    trend_degree: int = 4
    # Total degree of the Legendre basis in the two principal components of those powers.
    basis_degree: int = 3
    # Lenses whose mean errs as much as the emulator does at its worst (`benchmarks/population.py smoothing`).
    emulator_effective_lens_count: float = 120.0

    def to_dict(self) -> dict[str, Any]:
        """Return the constants by field name."""
        return asdict(self)


POPULATION_SETTINGS = PopulationSettings()
