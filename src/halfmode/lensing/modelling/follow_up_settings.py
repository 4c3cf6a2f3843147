"""The constants of the subhalo follow-up: fits at a given position, NFW halos and their redshifts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FollowUpSettings:
    """The priors and grids of the subhalo follow-up."""

    # Arcsec: prior σ of a halo's x and y about a requested position, for its error and that of the lens's centre.
    position_sigma: float = 0.1
    # Offset from the requested position / `position_sigma` beyond which the fit has found a different halo.
    max_position_offset_sigmas: float = 3.0
    # (mean, σ) of log10 concentration. ±2σ spans 2 to 500: from below the CDM relation to core-collapsed halos.
    log_concentration_prior: tuple[float, float] = (1.5, 0.6)
    # Bounds of log10 concentration.
    log_concentration_range: tuple[float, float] = (0.3, 3.3)
    # The uniform prior of a free redshift spans this fraction of the interval to the observer, and to the source.
    redshift_range_fraction: float = 0.9
    # Redshifts on each side of the lens plane at which the model is first refitted.
    redshifts_per_side: int = 4
    # Further refits at quantiles of the redshift's posterior, which resolve its peak.
    max_refinement_count: int = 5
    # Drop in ln evidence beyond which redshifts further from the lens plane are not refitted.
    max_log_evidence_drop: float = 12.0
    # Gauss-Newton steps at each redshift. The evidence includes the predicted gain of one more.
    max_step_count: int = 3
    # Posterior samples of an NFW halo, for a sampling error of 3% of σ in each quantile.
    sample_count: int = 3000
    # log10 M200 in M☉ of the templates between which the sensitivity map is interpolated.
    map_log_masses: tuple[float, ...] = (9.0, 10.5, 12.0)
    # (first, last, count) of log10 M200 in M☉ on which an upper limit is integrated.
    limit_log_mass_grid: tuple[float, float, int] = (5.0, 14.0, 91)
    # S/N per pixel of the lensed source above which the sensitivity maps have a value, even outside the search region.
    min_arc_snr: float = 1.0


FOLLOW_UP = FollowUpSettings()
