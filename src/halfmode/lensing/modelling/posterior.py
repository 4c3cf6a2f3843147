"""Samples of a fit's Gaussian posterior, and the quantities that are derived from its mass parameters."""

from collections.abc import Mapping

import numpy as np

from halfmode.lensing.modelling.results import Covariance, Estimate, LensFit
from halfmode.lensing.modelling.sky_frame import SkyFrame
from halfmode.physics.cosmology import compute_critical_surface_density
from halfmode.runtime.errors import InputError

_ERROR_SAMPLE_COUNT = 4000


def get_covariance(fit: LensFit) -> Covariance:
    """Return the covariance of `fit`, or raise `InputError` with the reason that it has none."""
    if fit.covariance is None:
        cause = "was stored without a covariance; fit it again" if fit.parameters else f"has no model ({fit.reason})"
        raise InputError(f"{fit.name} {cause}")
    return fit.covariance


def draw_samples(fit: LensFit, sample_count: int, seed: int) -> dict[str, np.ndarray]:
    """Return `sample_count` samples of each parameter of `fit`, and of each quantity that follows from the mass."""
    covariance = get_covariance(fit)
    if sample_count < 1:
        raise InputError(f"sample_count is {sample_count}; it must be at least 1")
    means = [fit.parameters[name].mean for name in covariance.names]
    draws = np.random.default_rng(seed).multivariate_normal(means, covariance.matrix, sample_count, method="eigh")
    samples = dict(zip(covariance.names, draws.T, strict=True))
    for order in (3, 4):
        multipole = samples[f"a{order}_cos"] + 1j * samples[f"a{order}_sin"]
        samples |= {f"a{order}": abs(multipole), f"phi{order}": np.angle(multipole) / order}
    return samples | _derive_from_mass(fit, samples)


def _derive_from_mass(fit: LensFit, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Evaluate, for arrays of `parameters`, the derived quantities that the metadata of `fit` allow."""
    ellipticity, shear = parameters["e1"] + 1j * parameters["e2"], parameters["gamma1"] + 1j * parameters["gamma2"]
    derived = {"axis_ratio": (1 - abs(ellipticity)) / (1 + abs(ellipticity)), "shear_strength": abs(shear)}
    if fit.facts.z_lens is not None and fit.facts.z_source is not None:
        critical_density = compute_critical_surface_density(fit.facts.z_lens, fit.facts.z_source)
        derived["einstein_mass"] = np.pi * parameters["theta_E"] ** 2 * critical_density
    if frame := SkyFrame.from_metadata(fit.facts):
        derived["position_angle"] = frame.compute_position_angle(np.angle(ellipticity) / 2)
        derived["shear_position_angle"] = frame.compute_position_angle(np.angle(shear) / 2)
    return derived


def estimate_mass_quantities(fit: LensFit) -> dict[str, Estimate]:
    """Return each quantity at the best-fitting parameters, with the rms of posterior samples about that value."""
    best = _derive_from_mass(fit, {name: np.array([estimate.mean]) for name, estimate in fit.parameters.items()})
    samples, estimates = draw_samples(fit, _ERROR_SAMPLE_COUNT, seed=0), {}
    for name, value in best.items():
        deviations = samples[name] - value
        if name.endswith("position_angle"):
            deviations = (deviations + 90) % 180 - 90
        estimates[name] = Estimate(value.item(), float(np.sqrt(np.mean(deviations**2))))
    return estimates
