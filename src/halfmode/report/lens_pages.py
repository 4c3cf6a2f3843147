"""The HTML pages of `lens infer`, `lens check` and `lens rmo`."""

import numpy as np

from halfmode.imaging.plots import plot_gallery
from halfmode.inference.coverage import METRIC_NAMES
from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.lensing.data.plots import plot_posteriors
from halfmode.lensing.ratio_estimation.plots import plot_lens_check
from halfmode.lensing.ratio_estimation.validation import LensCheck
from halfmode.lensing.simulation.observability import Observability
from halfmode.lensing.simulation.plots import plot_mean_convergence, plot_slope_histogram
from halfmode.report.html import Section, Table, write_page
from halfmode.runtime.outputs import StrPath

MAX_LENS_ROWS = 500
_METRIC_HEADERS = "Bias", "RMSE", "Posterior σ", "68% coverage", "95% coverage"
MAX_SUBHALO_ROWS = 50
# Column name: (header, format specification).
_RMO_COLUMNS = {
    "mass": ("Mass (M☉)", ".2e"),
    "x": ("x (″)", ".3f"),
    "y": ("y (″)", ".3f"),
    "rmo_inner": ("RMO from (″)", ".3f"),
    "rmo_outer": ("RMO to (″)", ".3f"),
    "effective_slope": ("Effective slope", ".3f"),
}


def _build_lens_table(result: LensResult) -> Table:
    """Tabulate each lens's posterior mean, its leave-one-out shift and its trust check, up to `MAX_LENS_ROWS`."""
    header = [text for name in result.measured for text in (name, "Leave-one-out shift")]
    if result.substructure is not None:
        header.append("ln evidence for substructure")
    lenses = result.to_table()
    if len(lenses) > MAX_LENS_ROWS:
        flagged_first = np.argsort(~result.flagged, kind="stable")
        lenses = lenses[flagged_first[:MAX_LENS_ROWS]]
    rows = []
    for lens in lenses:
        if lens["flagged"]:
            rows.append([lens["name"], *("" for _ in header), f"Excluded: {lens['reason']}"])
            continue
        cells = []
        for name in result.measured:
            mean, std, shift = (lens[f"{name}_{column}"] for column in ("mean", "std", "shift"))
            cells += [f"{mean:.2f} ± {std:.2f}", f"{shift:+.3f}"]
        if result.substructure is not None:
            cells.append(f"{lens['log_evidence']:+.1f}")
        rows.append([lens["name"], *cells, "Passed"])
    return Table(["Lens", *header, "Trust check"], rows)


def _build_per_lens_section(result: LensResult) -> Section:
    p_value = result.record["sample_p_value"]
    notes = [f"The p-value of the out-of-distribution test for the entire sample is {p_value:.2g}."]
    if result.measured:
        notes.append("The leave-one-out shift is the combined posterior mean with the lens minus that without it.")
    if len(result.names) > MAX_LENS_ROWS:
        notes.append(f"Only {MAX_LENS_ROWS} lenses are listed, the flagged ones first.")
    return Section("Individual lenses", [*notes, _build_lens_table(result)])


def _get_pixel_scale(result: LensResult) -> float:
    return result.record["config"]["instrument"]["pixel_scale"]


def write_result_page(result: LensResult, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of `lens infer`: the posteriors, the lens images, any simulations, and a per-lens table."""
    title = "No substructure" if result.no_substructure and not result.is_withheld else "Likelihoods"
    sections = [Section(title, [plot_posteriors(result)])]
    if len(result.previews):
        titles = [f"{name} ✗" if reason else name for name, reason in zip(result.names, result.reasons, strict=True)]
        note = f"The first {len(result.previews)} lenses after preprocessing. ✗ marks an excluded lens."
        sections.append(
            Section("The lenses", [note, plot_gallery(list(result.previews), _get_pixel_scale(result), titles)])
        )
    if len(result.simulated):
        halo_description = "with no halos" if result.no_substructure else "at the measured value"
        note = f"Synthetic lenses from the model's config {halo_description}, with the same preprocessing."
        figure = plot_gallery(list(result.simulated), _get_pixel_scale(result))
        sections.append(Section("Simulations, to compare", [note, figure]))
    sections.append(_build_per_lens_section(result))
    write_page(path, "Subhalos measured from lenses", result.headline, sections, overwrite)


def _build_metric_tables(check: LensCheck) -> tuple[Table, Table]:
    """Build the tables of metrics averaged over all true values, and at each true value."""
    overall_rows, per_value_rows = [], []
    for row in check.rows:
        metrics = [row.scores[name] for name in METRIC_NAMES]
        if row.truth is None:
            overall_rows.append([row.parameter, row.lenses, *metrics])
        else:
            true_values = ", ".join(f"{value:.3g}" for value in row.truth.values())
            per_value_rows.append([row.parameter, row.lenses, true_values, *metrics])
    return (
        Table(["Parameter", "Lenses", *_METRIC_HEADERS], overall_rows),
        Table(["Parameter", "Lenses", "True value", *_METRIC_HEADERS], per_value_rows),
    )


def write_lens_check_page(check: LensCheck, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of `lens check`: bias, error and coverage, and any misspecification tests."""
    overall_table, per_value_table = _build_metric_tables(check)
    note = (
        "Errors are bootstrapped over source galaxies. With few lenses the posterior mean shrinks towards "
        "the prior mean, so bias and coverage at a fixed true value are not expected to be ideal there."
    )
    sections = [Section("Over all true values", [overall_table, note, plot_lens_check(check)])]
    if check.wrong_assumptions:
        rows = [
            [test.change, *(f"{shift:+.3f}" for shift in test.shifts.values()), f"{test.flagged:.0%}"]
            for test in check.wrong_assumptions
        ]
        header = ["Change", *(f"Shift of {name}" for name in check.wrong_assumptions[0].shifts), "Flagged"]
        note = "The same scenes with one setting changed. Shifts are of the posterior mean of 50 lenses, before cuts."
        sections.append(Section("Misspecification tests", [note, Table(header, rows)]))
    sections.append(Section("At each true value", [per_value_table]))
    write_page(path, "Check of a lens model", check.headline, sections, overwrite)


def write_rmo_page(observability: Observability, path: StrPath, overwrite: bool = False) -> None:
    """Write the page of `lens rmo`: convergence profiles and effective slopes of the subhalos of one image."""
    columns = observability.get_columns()
    row_indices = range(min(len(observability.halos), MAX_SUBHALO_ROWS))
    rows = [[format(columns[name][row], spec) for name, (_, spec) in _RMO_COLUMNS.items()] for row in row_indices]
    table = Table([header for header, _ in _RMO_COLUMNS.values()], rows)
    histogram, _ = plot_slope_histogram(observability)
    sections = [
        Section("Mean convergence", [plot_mean_convergence(observability)]),
        Section("Effective slopes", [histogram, f"The {len(rows)} most massive subhalos:", table]),
    ]
    summary_text = (
        f"The radii at which a simulated image best constrains each of {len(observability.halos)} subhalos, "
        "and the effective slope at those radii."
    )
    write_page(path, "Regions of maximum observability", summary_text, sections, overwrite)
