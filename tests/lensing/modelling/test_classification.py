"""The status of a fit, and the false-alarm probability of a subhalo candidate."""

from dataclasses import replace

import numpy as np
import pytest

from halfmode.lensing.modelling.diagnostics import FitDiagnostics, FitStatus, classify_fit
from halfmode.lensing.modelling.settings import SCAN
from halfmode.lensing.modelling.subhalo_scan import SubhaloFit

GOOD_DIAGNOSTICS = FitDiagnostics(
    arc_snr=100,
    counter_image_snr=40,
    chi2=1.0,
    unexplained_fraction=0.0,
    negative_fraction=0.0,
    prior_chi2=10,
    slope=2.1,
    theta_E_error=0.01,
    alternative_theta_E=None,
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "good"),
        ({"arc_snr": 3}, "no arcs"),
        ({"negative_fraction": 0.9}, "no arcs"),
        ({"counter_image_snr": 2}, "no counter-image"),
        ({"alternative_theta_E": 0.7}, "ambiguous"),
        ({"alternative_theta_E": 0.7, "chi2": 5, "unexplained_fraction": 0.3}, "ambiguous"),
        ({"chi2": 5, "unexplained_fraction": 0.3}, "poor fit"),
        ({"prior_chi2": 200}, "unlikely lens"),
        ({"slope": 1.1}, "unlikely lens"),
        ({"slope": 2.9}, "unlikely lens"),
        ({"ellipticity": 0.55}, "unlikely lens"),
        ({"theta_E_error": 0.3}, "unconstrained"),
    ],
    ids=str,
)
def test_each_failed_diagnostic_gives_its_status(changes, expected):
    assert FitStatus.from_reason(classify_fit(replace(GOOD_DIAGNOSTICS, **changes))) == expected


def test_false_alarm_probability_is_calibrated_on_null_scores():
    """Scores drawn from the null distribution must give uniform probabilities."""
    excess = np.random.default_rng(0).exponential(SCAN.null_score_scale, 4000)
    fit = SubhaloFit(None, np.zeros(4), np.zeros(4), delta_log_evidence=50.0, score=0.0, failure_reason="")
    fits = [replace(fit, score=score) for score in SCAN.tail_inflation_factor * (SCAN.null_score_location + excess)]
    probabilities = np.array([fit.false_alarm_probability for fit in fits])
    for threshold in (0.01, 0.1, 0.5):
        assert (probabilities < threshold).mean() == pytest.approx(threshold, abs=3 * np.sqrt(threshold / len(fits)))
    assert fit.false_alarm_probability == 1 and replace(fit, score=10.0).detected
    assert replace(fit, score=10.0, failure_reason="at the edge of the mask").false_alarm_probability == 1
