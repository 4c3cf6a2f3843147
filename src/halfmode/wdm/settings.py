"""Tuned constants of the particle-mass limit. A limit's JSON records them under the key `tuning`.

The settings that a user can override are in `surface_density.JointAnalysisSettings`.
"""

from dataclasses import asdict, dataclass
from typing import Any

from halfmode.lensing.data.misspecification import MisspecificationSettings


@dataclass(frozen=True)
class LimitSettings(MisspecificationSettings):
    """Numerical resolutions and decision thresholds of `halfmode limit`, with those of the misspecification tests."""

    # Surface density

    # M☉; lenses are sensitive to this range, so two mass functions are matched by their subhalo count in it.
    count_matching_mass_range: tuple[float, float] = (1e8, 1e10)
    # M☉; the range of the reported subhalo mass fraction, as in Vegetti et al. 2014 (arXiv:1405.3666).
    mass_fraction_range: tuple[float, float] = (4e6, 4e9)
    # M200 in M☉ at which `population_mean` is defined, and the default for a lens with no host mass.
    pivot_host_mass: float = 1e13
    # Redshift at which `population_mean` is defined, and the default for a lens with none.
    pivot_redshift: float = 0.5
    # Arcsec, for a lens with no θ_E; the projected density of subhalos hardly changes over a few arcsec.
    default_einstein_radius: float = 1.0
    # Redshift slices between the observer and the source, for the sum over line-of-sight halos.
    line_of_sight_slice_count: int = 200

    # Priors from galaxy images

    # Values of 1/M at which the galaxy model is sampled; its moments are smooth, so a spline gives the others.
    inverse_mass_node_count: int = 5
    # Samples of the galaxy model per host and node, from which a mean and a standard deviation are estimated.
    galaxy_sample_count: int = 96
    # Dex beyond the galaxy model's training masses within which a host's image is still used.
    host_mass_tolerance_dex: float = 0.05
    # Redshift difference beyond its training range within which a host's image is still used.
    host_redshift_tolerance: float = 0.15

    # Marginalisation

    # In prior standard deviations; the shared offset of log10 Σ is truncated here.
    max_offset_sigma: float = 4.0
    # Nodes of that offset; the sum over lenses is smooth, so it is interpolated between them.
    offset_node_count: int = 27
    # Nodes of the scatter between hosts, likewise interpolated.
    scatter_node_count: int = 4
    # Points of the interpolated posterior on 1/M, from which quantiles are taken.
    posterior_point_count: int = 701

    # Reporting

    # In ln L; if the likelihood varies by less over the prior, the data are uninformative and no limit is given.
    min_log_likelihood_range: float = 1.0
    # Bayes factor against cold dark matter above which an interval is reported; 19 is 95% at equal prior odds.
    warm_bayes_factor_threshold: float = 19.0
    # Lenses up to which limits were validated for a network whose bias was not measured.
    max_validated_lens_count: int = 100

    def to_dict(self) -> dict[str, Any]:
        """Return the constants by field name."""
        return asdict(self)


LIMIT_SETTINGS = LimitSettings()
