"""The explanations of a subhalo's signal that have no mass: unlensed light, dust, outlier pixels and a PSF error."""

import numpy as np

from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.marginalisation import MarginalisedModel
from halfmode.lensing.modelling.optimiser import LinearisedModel, optimise_mass
from halfmode.lensing.modelling.settings import SCAN, UNLENSED
from halfmode.lensing.modelling.unlensed_light import UnlensedComponent
from halfmode.lensing.modelling.unlensed_selection import propose_components, select_components


def fit_alternatives(
    baseline: LinearisedModel, with_halo: Inversion, components: tuple[UnlensedComponent, ...]
) -> dict[str, tuple[float, tuple[UnlensedComponent, ...]]]:
    """Return each alternative's Δ ln evidence over the halo-free `baseline`, and its components.

    The candidates are `components`, those of `with_halo`, and new ones at the halo and at the peaks of the baseline's
    residual. `mixture` may select from all of them.
    """
    inversion, (x, y) = baseline.inversion, with_halo.mass.halos[-1, :2].tolist()
    data = inversion.operator.imaging_data
    variances = np.square(UNLENSED.candidate_widths) * data.core_variance * data.pixel_scale**2
    candidates = [item for sign in (1, -1) for item in propose_components(inversion, inversion.residual, sign)]
    candidates += [UnlensedComponent(x, y, (size, 0.0, size), sign) for size in variances.tolist() for sign in (1, -1)]
    candidates += [*components, *with_halo.basis.components]
    candidates_by_name = {
        "unlensed_light": [item for item in candidates if item.flux > 0 and not item.is_outlier],
        "dust": [item for item in candidates if item.flux < 0 and not item.is_outlier],
        "outlier_pixels": [item for item in candidates if item.is_outlier],
        "mixture": candidates,
    }
    alternatives: dict[str, tuple[float, tuple[UnlensedComponent, ...]]] = {}
    # The source prior gains a little from any further update, which is not the components' gain.
    reference = add_components(inversion, ()).log_evidence
    for name, subset in candidates_by_name.items():
        selected, _ = select_components(baseline, subset, UNLENSED.component_penalty, replaces_components=False)
        gain = add_components(inversion, selected).log_evidence - reference if selected else 0.0
        alternatives[name] = max(gain, 0.0), selected
    # The Savage-Dickey ratio of the PSF nuisances, whose priors are unit normals.
    model = MarginalisedModel(baseline)
    alternatives["psf_error"] = (model.psf_delta_chi2 + float(np.linalg.slogdet(model.psf_posterior[1])[1])) / 2, ()
    return alternatives


def add_components(inversion: Inversion, components: tuple[UnlensedComponent, ...]) -> LinearisedModel:
    """Return `inversion` with these additional `components`, after the source prior and the mass have adapted."""
    trial = inversion.replace_components(inversion.basis.components + components).update_prior_variances()
    return LinearisedModel(optimise_mass(trial.update_prior_variances(), max_step_count=4))


def is_last_halo_luminous(inversion: Inversion) -> bool:
    """Return whether an emitting unlensed component coincides with the last halo of `inversion`."""
    x, y = inversion.mass.halos[-1, :2]
    return any(
        item.flux > 0
        and not item.is_outlier
        and np.hypot(item.x - x, item.y - y) < SCAN.max_luminous_offset * inversion.mass.theta_E
        for item in inversion.basis.components
    )
