"""The posterior on 1/M and its quantiles. `log_likelihood` is (…, grid), so one call can cover many surveys."""

import numpy as np
from scipy.interpolate import Akima1DInterpolator
from scipy.special import logsumexp

from halfmode.inference.grid_posterior import GridPosterior, compute_cdf
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import get_bounds
from halfmode.physics.mass_function import find_coldest_resolved_index
from halfmode.wdm import INVERSE_MASS_KEY
from halfmode.wdm.settings import LIMIT_SETTINGS


def compute_inverse_mass_posterior(inverse_mass_grid: np.ndarray, log_likelihood: np.ndarray) -> GridPosterior:
    """Interpolate `log_likelihood` to a posterior under a prior that is uniform in 1/M."""
    refined_grid = np.linspace(inverse_mass_grid[0], inverse_mass_grid[-1], LIMIT_SETTINGS.posterior_point_count)
    # With thousands of lenses, the likelihood drops steeply where the hyperparameters reach their bounds. A cubic
    # spline would oscillate there.
    log_density = Akima1DInterpolator(inverse_mass_grid, log_likelihood, axis=-1)(refined_grid)
    return GridPosterior({INVERSE_MASS_KEY: refined_grid}, log_density)


def average_unresolved_masses(
    config: LensConfig, inverse_mass_grid: np.ndarray, log_likelihood: np.ndarray
) -> np.ndarray:
    """Replace the likelihood by its mean over the particle masses whose half-mode mass is below the lightest halo.

    Otherwise, a thousand lenses would distinguish those masses by the network's errors alone, and give a false limit.
    """
    min_halo_mass = get_bounds(config.subhalos.mass_min)[0]
    unresolved = slice(find_coldest_resolved_index(inverse_mass_grid, min_halo_mass) + 1)
    averaged = np.array(log_likelihood)
    log_sum = logsumexp(averaged[..., unresolved], -1, keepdims=True)
    averaged[..., unresolved] = log_sum - np.log(len(inverse_mass_grid[unresolved]))
    return averaged


def compute_lower_limit_kev(inverse_mass_grid: np.ndarray, log_likelihood: np.ndarray) -> np.ndarray:
    """Compute the particle mass, in keV, above which 95% of each posterior lies."""
    posterior = compute_inverse_mass_posterior(inverse_mass_grid, log_likelihood)
    grid = posterior.axes[INVERSE_MASS_KEY]
    return 1 / np.apply_along_axis(lambda cdf: np.interp(0.95, cdf, grid), -1, compute_cdf(grid, posterior.density))


def compute_prior_lower_limit_kev(inverse_mass_grid: np.ndarray) -> float:
    """Compute the 95% lower limit, in keV, that the prior gives with no data."""
    return float(compute_lower_limit_kev(inverse_mass_grid, np.zeros_like(inverse_mass_grid)))
