"""The refit of a subhalo candidate as an NFW halo, and the posterior of its mass, concentration and redshift.

The evidence has a kink at the lens's redshift, and often a peak on each side of it, so the redshift is not a parameter
of the optimiser. The model is refitted on a grid of redshifts, with the Laplace approximation at each.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.interpolate import Akima1DInterpolator
from scipy.stats import truncnorm

from halfmode.lensing.modelling.follow_up_settings import FOLLOW_UP
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.mass import HALO_AMPLITUDE
from halfmode.lensing.modelling.nfw_halos import (
    HALO_LOG_CONCENTRATION,
    convert_to_nfw,
    get_halo_indices,
    set_halo_redshift,
)
from halfmode.lensing.modelling.nfw_profile import NfwPlane
from halfmode.lensing.modelling.optimiser import LinearisedModel, optimise_mass, optimise_to_convergence
from halfmode.lensing.modelling.settings import UNCERTAINTY
from halfmode.lensing.modelling.subhalo_response import compute_absorbing_step


@dataclass(frozen=True)
class _RedshiftFit:
    """The Laplace approximation at one redshift: the halo's `HALO_PARAMETERS`, and ln evidence up to a constant."""

    mean: np.ndarray
    covariance: np.ndarray
    log_evidence: float


class _RedshiftGrid:
    """Refits of the NFW halo `index` at several redshifts. They share a source prior, so their evidences compare.

    `variance_factor` scales the covariances, and divides the differences in ln evidence.
    """

    def __init__(self, inversion: Inversion, index: int, variance_factor: float) -> None:
        assert inversion.mass.nfw_halos is not None
        self.index, self.variance_factor, self.halos = index, variance_factor, inversion.mass.nfw_halos
        self.fits: dict[float, _RedshiftFit] = {}
        self.best_model = LinearisedModel(inversion)
        self._record_fit(self.best_model, self.halos.redshifts[index])

    def _record_fit(self, model: LinearisedModel, redshift: float) -> None:
        marginalised, mass = MarginalisedModel(model), model.inversion.mass
        log_volume = np.log(mass.effective_sigma).sum() + np.linalg.slogdet(marginalised.precision)[1] / 2
        log_evidence = model.inversion.log_evidence + marginalised.nuisance_delta_chi2 / 2 - log_volume
        indices, covariance = get_halo_indices(mass, self.index), marginalised.covariance
        fit = _RedshiftFit(
            mass.parameters[indices] + covariance[indices] @ marginalised.log_posterior_gradient,
            covariance[np.ix_(indices, indices)] * self.variance_factor,
            float(log_evidence) / self.variance_factor,
        )
        if self.fits and fit.log_evidence > self.best_fit.log_evidence:
            self.best_model = model
        self.fits[redshift] = fit

    @property
    def best_fit(self) -> _RedshiftFit:
        """The fit of `best_model`."""
        return max(self.fits.values(), key=lambda fit: fit.log_evidence)

    def _fit_redshift(self, start: LinearisedModel, redshift: float) -> LinearisedModel:
        """Move the halo of `start` to `redshift`, with the linear change of the mass that compensates for that."""
        inversion, positions = start.inversion, start.image_plane_positions
        moved = set_halo_redshift(inversion.mass, self.index, redshift)
        template = start.compute_image_perturbations(
            (inversion.mass.shoot_rays(positions) - moved.shoot_rays(positions))[None]
        )
        model = LinearisedModel(start.solve_for_mass(moved.apply_step(-compute_absorbing_step(start, template))))
        damping = 0.0
        for _ in range(FOLLOW_UP.max_step_count):
            step, mass = model.compute_step(damping), model.inversion.mass
            if (gain := step @ model.log_posterior_gradient) < 1:
                break
            trial = model.solve_for_mass(mass.apply_step(step))
            if trial.penalised_chi2 < model.inversion.penalised_chi2:
                model, damping = LinearisedModel(trial), damping / 10
            else:
                damping = max(10 * damping, float(gain / ((step / mass.effective_sigma) ** 2).sum()))
        self._record_fit(model, redshift)
        return model

    def scan_prior_range(self) -> None:
        """Refit at evenly spaced redshifts, outwards from the first fit, until the evidence is negligible."""
        z_lens, first_model, (first_redshift,) = self.halos.z_lens, self.best_model, self.fits
        fractions = np.linspace(0, FOLLOW_UP.redshift_range_fraction, FOLLOW_UP.redshifts_per_side + 1)
        redshifts = np.unique(z_lens + np.outer([-z_lens, self.halos.z_source - z_lens], fractions))
        for direction in (-1, 1):
            model = first_model
            for redshift in redshifts[::direction][direction * (redshifts[::direction] - first_redshift) > 0].tolist():
                model = self._fit_redshift(model, redshift)
                drop = self.best_fit.log_evidence - self.fits[redshift].log_evidence
                if drop > FOLLOW_UP.max_log_evidence_drop and direction * (redshift - z_lens) > 0:
                    break

    def refine_peak(self) -> None:
        """Refit at the posterior's quantile that is furthest from any fit, until they all have one nearby."""
        for _ in range(FOLLOW_UP.max_refinement_count):
            quantiles = self.compute_quantiles(np.array([0.05, 0.5, 0.95]))
            distances = abs(quantiles[:, None] - list(self.fits)).min(1)
            if distances.max() < np.ptp(quantiles) / 6:
                return
            self._fit_redshift(self.best_model, float(quantiles[distances.argmax()]))

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return quantiles of the redshift, for a uniform prior and the interpolated ln evidence."""
        redshifts = sorted(self.fits)
        if len(redshifts) == 1:
            return np.full(len(probabilities), redshifts[0])
        log_evidences = np.array([self.fits[redshift].log_evidence for redshift in redshifts])
        grid = np.linspace(redshifts[0], redshifts[-1], 2000)
        log_density = Akima1DInterpolator(redshifts, log_evidences - log_evidences.max(), method="makima")(grid)
        cumulative = np.exp(log_density - log_density.max()).cumsum()
        return np.interp(probabilities, cumulative / cumulative[-1], grid)

    def draw_samples(self) -> dict[str, np.ndarray]:
        """Sample the posterior. Each redshift takes the halo of one of its two neighbouring fits."""
        rng, count, redshifts = np.random.default_rng(0), FOLLOW_UP.sample_count, sorted(self.fits)
        sampled_redshifts = self.compute_quantiles((np.arange(count) + 0.5) / count)
        fit_indices = (np.interp(sampled_redshifts, redshifts, range(len(redshifts))) + rng.random(count)).astype(int)
        aperture, batches = self.best_model.inversion.mass.aperture, []
        for fit_index, batch_size in zip(*np.unique(fit_indices, return_counts=True), strict=True):
            plane = NfwPlane(redshifts[fit_index], self.halos.z_source)
            amplitude, log_concentration = _sample_halo(self.fits[plane.redshift], batch_size, rng)
            scale_radius = plane.solve_scale_radius(amplitude, aperture, log_concentration)
            m200 = plane.compute_m200(scale_radius, 10**log_concentration)
            batches.append(
                [m200, 10**log_concentration, *plane.compute_mass_and_slope(scale_radius, log_concentration)]
            )
        samples = dict(zip(("m200", "concentration", "mass_within_1kpc", "slope"), np.hstack(batches), strict=True))
        return samples | ({"redshift": sampled_redshifts} if len(redshifts) > 1 else {})


def _sample_halo(fit: _RedshiftFit, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample a positive amplitude, and then log10 concentration within its bounds."""

    def sample_truncated_normal(mean: np.ndarray, variance: float, bounds: tuple[float, float]) -> np.ndarray:
        lower, upper = ((bound - mean) / np.sqrt(variance) for bound in bounds)
        return truncnorm.rvs(lower, upper, mean, np.sqrt(variance), size=count, random_state=rng)

    indices = [HALO_AMPLITUDE, HALO_LOG_CONCENTRATION]
    mean, covariance = fit.mean[indices], fit.covariance[np.ix_(indices, indices)]
    amplitude, regression = (
        sample_truncated_normal(mean[0], covariance[0, 0], (0, np.inf)),
        covariance[0, 1] / covariance[0, 0],
    )
    conditional_mean = mean[1] + regression * (amplitude - mean[0])
    conditional_variance = covariance[1, 1] - regression * covariance[0, 1]
    return amplitude, sample_truncated_normal(conditional_mean, conditional_variance, FOLLOW_UP.log_concentration_range)


@dataclass(frozen=True, eq=False)
class NfwFit:
    """The best `inversion` with an NFW halo, and that halo's posterior.

    `parameters` and `errors` are its `HALO_PARAMETERS` at the best redshift. `samples` has the names of `Candidate`.
    """

    inversion: Inversion
    parameters: np.ndarray
    errors: np.ndarray
    samples: dict[str, np.ndarray]


@dataclass(frozen=True)
class NfwFitter:
    """Refits power-law halos as NFW halos. `mode_power` is the residual's, and widens the posterior if above 1."""

    z_lens: float
    z_source: float
    free_redshift: bool
    mode_power: float

    @cached_property
    def _variance_factor(self) -> float:
        return UNCERTAINTY.uncertainty_inflation**2 * max(self.mode_power, 1)

    def fit_halo(self, inversion: Inversion, index: int, is_detected: bool) -> NfwFit:
        """Refit the halo `index` of `inversion`. The source is optimised to convergence only for a detection."""
        mass = convert_to_nfw(inversion.mass, index, self.z_lens, self.z_source)
        inversion = optimise_mass(LinearisedModel(inversion).solve_for_mass(mass), 8 if is_detected else 2)
        if is_detected:
            if self.free_redshift:
                grid = _RedshiftGrid(inversion, index, self._variance_factor)
                grid.scan_prior_range()
                inversion = grid.best_model.inversion
            inversion = optimise_to_convergence(inversion)
        grid = _RedshiftGrid(inversion, index, self._variance_factor)
        if self.free_redshift:
            grid.scan_prior_range()
            grid.refine_peak()
        inversion, errors = grid.best_model.inversion, np.sqrt(grid.best_fit.covariance.diagonal())
        return NfwFit(inversion, inversion.mass.halos[index], errors, grid.draw_samples())
