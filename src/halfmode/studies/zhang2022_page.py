"""The values that Zhang et al. 2022 published, and the HTML page that compares them with halfmode's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halfmode import lensing
from halfmode.inference.grid_posterior import GridPosterior
from halfmode.lensing.simulation.observability import Observability, compute_effective_slope
from halfmode.lensing.simulation.plots import plot_mean_convergence, plot_slope_histogram
from halfmode.physics.cosmology import compute_critical_density, compute_kpc_per_arcsec
from halfmode.physics.halos import compute_r200
from halfmode.report.html import Section, Table, write_page
from halfmode.runtime.outputs import write_atomically
from halfmode.runtime.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, create_subplots
from halfmode.studies.zhang2022_result import CONCENTRATION_FACTORS, FOOTNOTE, Reproduction, SlopeEstimate

# At each of `CONCENTRATION_FACTORS`. Read from the plots in the authors' notebook, with a precision of 0.01-0.05.
PUBLISHED_SLOPES = {
    "1e7–1e10": (1.92, 2.01, 2.06, 2.14, 2.14, 2.26, 2.35, 2.42, 2.45, 2.47),
    "1e8–1e10": (1.69, 1.86, 1.91, 1.96, 1.98, 2.10, 2.23, 2.28, 2.28, 2.34),
    "1e9 toy": (1.65, 1.77, 1.88, 1.93, 1.98, 2.10, 2.14, 2.26, 2.29, 2.38),
}
PUBLISHED_PRECISION = 0.05
# In the order of the page. The recovery plot is from the authors' notebook; the others have the paper's numbers.
FIGURE_FILENAMES = "recovery.png", "figure2.png", "figure3.png", "figure4.png", "figure5.png"
_CURVE_NOTE = (
    "An NFW halo is not a power law, so its slope depends on the scales that an estimator weights. Two networks that "
    "are both unbiased for power laws can therefore differ here. Their source galaxies and bias corrections differ too."
)
_C200_LABEL = "c200 at 1e9 M☉"


class _PublishedSubhalo(NamedTuple):
    """A subhalo of the paper: its mass (M☉), region of maximum observability (RMO, arcsec) and effective slope."""

    mass: float
    rmo: tuple[float, float]
    slope: float


LOW_MASS_SUBHALO = _PublishedSubhalo(1.488604e7, (0.310, 0.770), 2.55)
HIGH_MASS_SUBHALO = _PublishedSubhalo(1.599722e9, (0.356, 0.816), 2.13)


def simulate_nfw_halo(mass: float) -> np.ndarray:
    """Simulate the halo record of one subhalo of `mass` M☉ in the paper's NFW population."""
    overrides = {
        "subhalos.count": 1,
        "subhalos.mass_min": mass,
        "subhalos.mass_max": mass,
        "subhalos.placement": "field",
    }
    return lensing.Simulator("zhang2022-nfw", overrides=overrides).lens(0).halos[0]


def _compute_max_deflection(mass: float) -> float:
    halo = simulate_nfw_halo(mass)
    deflection_x, _ = lensing.Lens(np.array([halo])).deflection(halo["x"] + np.linspace(0.01, 3, 1000), halo["y"])
    return float(deflection_x.max())


def _compute_concentration(mass: float) -> float:
    radius = compute_r200(mass, compute_critical_density(0.5)) / compute_kpc_per_arcsec(0.5)
    return float(radius / simulate_nfw_halo(mass)["shape"])


def _compute_effective_slope(example: _PublishedSubhalo) -> float:
    return compute_effective_slope(simulate_nfw_halo(example.mass), *example.rmo)


def compute_published_scalars() -> dict[str, tuple[float, float]]:
    """Map the label of each scalar in the paper to (the published value, halfmode's value)."""
    return {
        _C200_LABEL: (12.2, _compute_concentration(1e9)),
        "Largest deflection at 1e10 M☉ (arcsec)": (0.009, _compute_max_deflection(1e10)),
        "Effective slope of 1.5e7 M☉, on the paper's RMO": (
            LOW_MASS_SUBHALO.slope,
            _compute_effective_slope(LOW_MASS_SUBHALO),
        ),
        "Effective slope of 1.6e9 M☉, on the paper's RMO": (
            HIGH_MASS_SUBHALO.slope,
            _compute_effective_slope(HIGH_MASS_SUBHALO),
        ),
    }


def _draw_estimates(
    axes: Axes,
    x: Sequence[float],
    estimates: Sequence[SlopeEstimate],
    style: str,
    colour: str,
    label: str | None = None,
) -> None:
    errors = np.transpose([(estimate.slope - estimate.low, estimate.high - estimate.slope) for estimate in estimates])
    axes.errorbar(
        x, [estimate.slope for estimate in estimates], errors, fmt=style, ms=4, lw=1, color=colour, label=label
    )


def _plot_slope_curves(result: Reproduction, names: Sequence[str], x: Sequence[float], x_label: str) -> Figure:
    figure, (axes,) = create_subplots(panel_size=(6.6, 3.9))
    colours = (BLUE, ORANGE, PURPLE) if len(names) > 1 else (GREEN,)
    for name, colour in zip(names, colours, strict=False):
        _draw_estimates(axes, x, result.curves[name], "o-", colour, name)
        if name in PUBLISHED_SLOPES:
            axes.plot(x, PUBLISHED_SLOPES[name], "x--", color=colour, lw=0.8, alpha=0.7, label=f"{name}, as published")
    axes.set(xscale="log", xlabel=x_label, ylabel="Inferred slope γ")
    axes.legend(frameon=False, fontsize=8, title="Subhalo masses (M☉)", title_fontsize=8)
    return figure


def _build_slope_table(result: Reproduction, names: Sequence[str]) -> Table:
    header, columns = ["Factor"], [[f"{factor:g}" for factor in CONCENTRATION_FACTORS]]
    for name in names:
        header.append(f"Ours, {name}")
        columns.append([str(estimate) for estimate in result.curves[name]])
        if name in PUBLISHED_SLOPES:
            header.append("Published")
            columns.append([f"{slope:.2f}" for slope in PUBLISHED_SLOPES[name]])
    return Table(header, list(zip(*columns, strict=True)))


def describe_curve_difference(name: str, estimates: Sequence[SlopeEstimate]) -> str:
    """Describe how the curve `name` differs from the published one, and at which factors the difference is resolved."""
    differences = np.array([estimate.slope for estimate in estimates]) - PUBLISHED_SLOPES[name]
    half_widths = np.array([(estimate.high - estimate.low) / 2 for estimate in estimates])
    # The published point is a single set of 50 images, so its statistical error is about that of one of our sets.
    is_resolved = abs(differences) > np.hypot(2 * half_widths, PUBLISHED_PRECISION)
    text = (
        f"{name}: our slope minus the published one is {differences.mean():+.2f} on average, "
        f"and ranges from {differences.min():+.2f} to {differences.max():+.2f}. "
    )
    tolerance = f"2σ of one set and the {PUBLISHED_PRECISION} of reading the plot, combined"
    if not is_resolved.any():
        return f"{text}Every point agrees within {tolerance}."
    factors = ", ".join(f"{factor:g}" for factor in np.array(CONCENTRATION_FACTORS)[is_resolved])
    return f"{text}The difference exceeds {tolerance}, at concentration factors of {factors}."


def _build_curve_section(
    result: Reproduction, title: str, names: Sequence[str], x: Sequence[float], x_label: str
) -> Section:
    comments = [describe_curve_difference(name, result.curves[name]) for name in names if name in PUBLISHED_SLOPES]
    figure, table = _plot_slope_curves(result, names, x, x_label), _build_slope_table(result, names)
    return Section(title, [figure, *comments, _CURVE_NOTE, table])


def _describe_ratio_peak(result: Reproduction, observability: Observability, likelihood: GridPosterior) -> str:
    """Compare the peak of one image's ratio with the histogram of effective slopes, and with a set of 50 images."""
    grid, log_ratio = likelihood.axes["gamma"], likelihood.log_density
    interval = grid[log_ratio >= log_ratio.max() - 0.5]
    low, median, high = np.nanquantile(observability.slopes, [0.05, 0.5, 0.95])
    return (
        f"The ratio peaks at {grid[log_ratio.argmax()]:.2f} (1σ: {interval[0]:.2f} to {interval[-1]:.2f}). "
        f"The effective slopes have a median of {median:.2f}, and 90% are between {low:.2f} and {high:.2f}. The peak "
        f"of one image is noisy: 50 images give {result.curves['1e7–1e10'][CONCENTRATION_FACTORS.index(1)]}. "
        "The histogram counts subhalos, most of which are light and steep, whereas massive, shallow ones perturb the "
        "image most. The paper's curve peaks mid-histogram, but its code evaluates that image without the whitening "
        "used in training."
    )


def _build_recovery_section(result: Reproduction) -> Section:
    """Build the section that plots the inferred slope against the true slope of power-law subhalos."""
    figure, (axes,) = create_subplots(panel_size=(5.2, 3.9))
    axes.plot([1.1, 2.9], [1.1, 2.9], color=GREY, lw=1, ls="--")
    _draw_estimates(axes, list(result.recovery), list(result.recovery.values()), "o", BLUE)
    axes.set(xlabel="True slope γ", ylabel="Inferred slope γ, from 10 images")
    median_error = np.median([(estimate.high - estimate.low) / 2 for estimate in result.recovery.values()])
    note = (
        f"Our median 1σ for ten images is ±{median_error:.2f}. The authors' plots show about ±0.04, from a network "
        "trained on the same catalogue of bright galaxies that it was tested on."
    )
    return Section("Recovery of power-law slopes", [figure, note])


def _build_rmo_sections(result: Reproduction, observability: Observability, likelihood: GridPosterior) -> list[Section]:
    """Build the sections on effective slopes: the two subhalos nearest the paper's in mass, and the histogram."""
    masses = np.where(np.isfinite(observability.slopes), observability.halos["mass"], np.nan)
    rows = [int(np.nanargmin(abs(np.log(masses / example.mass)))) for example in (LOW_MASS_SUBHALO, HIGH_MASS_SUBHALO)]
    shear_note = (
        "The paper finds 2.55 and 2.13. Its code traces rays without the shear, which moves the arcs away from the "
        "subhalos, pushes the RMO outward and raises these slopes by 0.1 to 0.2. We trace through the full lens."
    )
    figure, axes = plot_slope_histogram(observability)
    scaled_ratio = likelihood.density * 0.9 * axes.get_ylim()[1]
    axes.plot(likelihood.axes["gamma"], scaled_ratio, "k--", lw=1, label="Network's ratio, scaled")
    axes.legend(frameon=False, fontsize=8)
    return [
        Section(
            "Figure 2: a low-mass and a high-mass subhalo", [plot_mean_convergence(observability, rows), shear_note]
        ),
        Section(
            f"Figure 3: the {len(observability.halos)} subhalos of one image",
            [figure, _describe_ratio_peak(result, observability, likelihood)],
        ),
    ]


def write_reproduction_page(
    result: Reproduction, observability: Observability, likelihood: GridPosterior, set_count: int, overwrite: bool
) -> None:
    """Write `result.page`, and `FIGURE_FILENAMES` beside it. `observability` and `likelihood` are of one image."""
    toy_curves, other_curves = ["1e9 toy"], [name for name in result.curves if name != "1e9 toy"]
    _, base_concentration = result.scalars[_C200_LABEL]
    concentrations = [factor * base_concentration for factor in CONCENTRATION_FACTORS]
    scalar_rows = [
        [name, f"{published:g}", f"{reproduced:.4g}"] for name, (published, reproduced) in result.scalars.items()
    ]
    fraction_rows = [
        [name, *(f"{fraction:.2%}" for fraction in fractions.values())]
        for name, fractions in result.mass_fractions.items()
    ]
    sections = [
        Section("Scalar quantities", [Table(["Quantity", "Published", "Ours"], scalar_rows)]),
        _build_recovery_section(result),
        *_build_rmo_sections(result, observability, likelihood),
        _build_curve_section(
            result, "Figure 4: slope against concentration", toy_curves, concentrations, "Concentration c200"
        ),
        _build_curve_section(
            result,
            "Figure 5: slope against concentration factor",
            other_curves,
            CONCENTRATION_FACTORS,
            "Concentration factor",
        ),
        Section(
            "Substructure mass fractions",
            [Table(["Preset", "Of the mass inside θ_E", "Of the paper's 1.6e13 M☉ host"], fraction_rows)],
        ),
    ]
    summary_text = (
        f"Source galaxies: {result.sources}. Slopes are maximum-likelihood estimates, with the 1σ interval for a set "
        f"of 50 images (10 for power laws), averaged over {set_count} sets. As in the paper, no lens is excluded."
    )
    if result.has_footnote:
        summary_text += f"\n{FOOTNOTE}"
    figures = [block for section in sections for block in section.blocks if isinstance(block, Figure)]
    for filename, figure in zip(FIGURE_FILENAMES, figures, strict=True):
        with write_atomically(result.page.with_name(filename), overwrite) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=150)
    write_page(result.page, "Zhang et al. 2022, reproduced", summary_text, sections, overwrite)
