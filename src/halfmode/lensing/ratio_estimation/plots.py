"""The figures of `lens train` and `lens check`."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from halfmode.lensing.data.plots import get_parameter_label
from halfmode.lensing.ratio_estimation.validation import LensCheck
from halfmode.runtime.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, create_subplots

_METRIC_LABELS = {
    "bias": "Bias of the mean",
    "rmse": "RMSE of the mean",
    "coverage68": "Coverage of the 68% interval",
}


def plot_loss_curves(history: Mapping[str, Any]) -> Figure:
    """Plot the training and validation losses of a model card's `history`. Older cards have no training loss."""
    figure, (panel,) = create_subplots(panel_size=(6.0, 3.6))
    if history.get("training_losses"):
        panel.plot(*np.transpose(history["training_losses"]), lw=1, color=BLUE, label="Training")
    panel.plot(*np.transpose(history["validations"]), "o-", ms=3, lw=1, color=ORANGE, label="Validation")
    panel.set(xlabel="Training images, counting repeats", ylabel="Loss (nats per image)")
    panel.legend(frameon=False)
    return figure


def _collect_metric_series(check: LensCheck, parameter: str, set_size: int, metric: str) -> np.ndarray:
    """Return rows of true values, values of `metric` and their errors, for sets of `set_size` lenses."""
    points = [
        (row.truth[parameter], row.scores[metric].value, row.scores[metric].error)
        for row in check.rows
        if row.truth and row.parameter == parameter and row.lenses == set_size
    ]
    return np.transpose(points)


def plot_lens_check(check: LensCheck) -> Figure:
    """Plot bias, RMSE and coverage against the true value, for each set size."""
    parameters = list(dict.fromkeys(row.parameter for row in check.rows))
    set_sizes = sorted({row.lenses for row in check.rows})
    figure, axes = create_subplots(len(parameters), len(_METRIC_LABELS), (3.9, 3.2))
    for panel, (parameter, metric) in zip(axes, product(parameters, _METRIC_LABELS), strict=True):
        for series_index, (set_size, colour) in enumerate(
            zip(set_sizes[::-1], (PURPLE, BLUE, ORANGE, GREEN), strict=False)
        ):
            truths, values, errors = _collect_metric_series(check, parameter, set_size, metric)
            offset_truths = truths + 0.012 * np.ptp(truths) * (series_index - 1.5)
            style = "o-" if len(parameters) == 1 else "o"
            panel.errorbar(
                offset_truths, values, errors, fmt=style, ms=3, lw=1, color=colour, label=f"Sets of {set_size}"
            )
        label = get_parameter_label(parameter)
        panel.set(xlabel=f"True {label[0].lower()}{label[1:]}", ylabel=_METRIC_LABELS[metric])
        if metric == "rmse":
            panel.set_yscale("log")
        else:
            panel.axhline(0 if metric == "bias" else 0.683, color=GREY, ls="--", lw=1)
    axes[0].legend(frameon=False, fontsize=8)
    return figure
