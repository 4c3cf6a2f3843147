"""Reproduce Table 1 and Figures 2 and 3 of Filipp et al. 2025: build a dataset, train the flows and score them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from halfmode import galaxies
from halfmode.galaxies.images.camera import ImageSpecification
from halfmode.galaxies.plots import (
    add_label,
    draw_counts,
    draw_image,
    draw_mass_function,
    draw_sample_contours,
)
from halfmode.galaxies.predictor.builder import MIN_GALAXIES_FOR_CHECK
from halfmode.galaxies.predictor.dataset import GalaxyDataset
from halfmode.galaxies.predictor.model import GalaxyModel
from halfmode.galaxies.predictor.suites import PAPER_GALAXY_COUNT
from halfmode.galaxies.predictor.training import resolve_train_settings
from halfmode.galaxies.predictor.validation import BASELINE_FLOW, IMAGE_FLOW, PQM_DESCRIPTION, GalaxyCheck
from halfmode.galaxies.results import MOCK_DATA_NOTICE
from halfmode.inference.model_store import CARD_FILENAME
from halfmode.report.galaxy_pages import build_check_section
from halfmode.report.html import Section, Table, write_page
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import build_format_header
from halfmode.runtime.output_reservations import reserve_output_files, with_reserved_output
from halfmode.runtime.outputs import StrPath, write_atomically, write_text
from halfmode.runtime.plotting import BLUE, ORANGE, create_subplots
from halfmode.runtime.results import Printable

# Table 1 as published, for the flows with and without the image.
PUBLISHED_TABLE1 = {"pqmass_chi2": ("343.7 ± 92.5", "385.8 ± 121.7"), "rmse": ("0.26 ± 0.20", "0.55 ± 0.17")}
_METRIC_TITLES = {"pqmass_chi2": "PQMass χ²", "rmse": "Median RMSE (dex)"}
_OUTPUT_FILENAMES = ("table1.json", "figure2.png", "figure3.png", "report.html")
_TABLE_FILE_TYPE = "filipp2025 table"
_SAMPLE_COUNT = 10_000


@dataclass(frozen=True, repr=False)
class Reproduction(Printable):
    """The held-out scores, the directory of the outputs, and how a box's sample differs from DREAMS."""

    output_directory: Path
    check: GalaxyCheck
    sample_differences: str = ""

    @property
    def page(self) -> Path:
        return self.output_directory / "report.html"

    @property
    def caveat(self) -> str:
        """A sentence on how far these scores are comparable with the published table."""
        if self.check.stand_in:
            return f"These galaxies are a {MOCK_DATA_NOTICE}: the scores test the code, and are not the paper's."
        if self.sample_differences:
            return self.sample_differences
        if self.check.recipe != "paper":
            return "Only the recipe 'paper' is comparable with the published table."
        return "The paper does not state its PQMass settings or its RMSE formula, so compare gaps, not values."

    def compute_table1(self) -> dict[str, dict[str, dict[str, float]]]:
        """Compute each metric for each flow as the paper does: the mean (median for the RMSE) and std over images."""

        def summarise_metric(values: np.ndarray, name: str) -> dict[str, float]:
            central_value = np.median(values) if name == "rmse" else np.mean(values)
            return {"value": float(central_value), "std": float(values.std())}

        per_image_scores = self.check.per_image
        return {
            name: {flow: summarise_metric(per_image_scores[flow][name], name) for flow in (IMAGE_FLOW, BASELINE_FLOW)}
            for name in PUBLISHED_TABLE1
        }

    def build_comparison_table(self) -> Table:
        """Build the table of halfmode's values and the published values."""
        rows = []
        for name, flows in self.compute_table1().items():
            digits = 2 if name == "rmse" else 1
            cells = (f"{summary['value']:.{digits}f} ± {summary['std']:.{digits}f}" for summary in flows.values())
            rows.append([_METRIC_TITLES[name], *cells, *PUBLISHED_TABLE1[name]])
        return Table(["Table 1", "With image", "Without image", "Paper: with", "Paper: without"], rows)

    def __str__(self) -> str:
        table = self.build_comparison_table()
        rows = [table.header, *table.rows]
        lines = [f"{title!s:<20}" + "".join(f"{cell!s:>16}" for cell in cells) for title, *cells in rows]
        return "\n".join([self.check.heading, *lines, self.check.verdict, self.caveat])

    def to_dict(self) -> dict[str, Any]:
        return {"table1": self.compute_table1(), "caveat": self.caveat, "check": self.check.to_dict()}

    def to_table(self) -> Any:
        return self.check.to_table()

    def plot(self, **options: Any) -> Figure:
        return self.check.plot(**options)


@dataclass(frozen=True)
class GalaxyExample:
    """One row of a figure: a galaxy, samples from the image flow, and the samples that they are compared with."""

    title: str
    image: np.ndarray
    counts: np.ndarray
    predicted_samples: np.ndarray
    reference_samples: np.ndarray


def plot_examples(
    examples: Sequence[GalaxyExample],
    reference_label: str,
    image_specification: ImageSpecification,
    bin_edges: np.ndarray,
    label: str | None,
) -> Figure:
    """Plot each galaxy's image, its mass function, and the contours of the amplitude and cut-off mass."""
    figure, axes = create_subplots(len(examples), 3, (3.5, 2.7))
    for row, example in enumerate(examples):
        image_panel, mass_function_panel, parameter_panel = axes[3 * row : 3 * row + 3]
        draw_image(image_panel, example.image, image_specification)
        image_panel.set_title(example.title, fontsize=10)
        for samples, colour, legend_label in (
            (example.reference_samples, BLUE, reference_label),
            (example.predicted_samples, ORANGE, "flow with image"),
        ):
            draw_mass_function(mass_function_panel, samples, bin_edges, colour, legend_label)
            draw_sample_contours(parameter_panel, samples, colour)
        parameter_panel.autoscale()
        draw_counts(mass_function_panel, example.counts, bin_edges)
    axes[1].legend(frameon=False, fontsize=8, loc="lower left")
    return add_label(figure, label)


def _plot_paper_figure(
    model: GalaxyModel, dataset: GalaxyDataset, galaxy_indices: np.ndarray, figure_number: int, seed: int
) -> Figure:
    """Plot Figure 2 or 3 for six of `galaxy_indices`, at fixed quantiles of the particle mass.

    Figure 2 compares the image flow with the baseline flow. Figure 3 uses another projection, and compares the image
    flow with the fit to the galaxy's subhalo counts.
    """
    inverse_masses, rng = dataset.parameters["inverse_wdm"], np.random.default_rng(seed)
    ranks = np.unique((np.array([0.1, 0.2, 0.45, 0.55, 0.8, 0.9]) * len(galaxy_indices)).astype(int))
    projection = 0 if figure_number == 2 else min(1, dataset.views - 1)
    examples = []
    for galaxy in galaxy_indices[np.argsort(inverse_masses[galaxy_indices])][ranks]:
        image, counts = dataset.images(galaxy)[projection], dataset.counts[galaxy]
        mass_kev = 1 / max(inverse_masses[galaxy], 1e-9)
        if figure_number == 2:
            reference_samples = model.sample(None, mass_kev, _SAMPLE_COUNT, rng)[0]
        else:
            reference_samples = galaxies.fit_counts(counts, settings=model.fit_settings).sample(_SAMPLE_COUNT, seed)
        predicted_samples = model.sample(model.summarise(image[None]), mass_kev, _SAMPLE_COUNT, rng)[0]
        examples.append(
            GalaxyExample(
                f"{dataset.get_name(galaxy)}, {mass_kev:.3g} keV", image, counts, predicted_samples, reference_samples
            )
        )
    reference_label = "flow without image" if figure_number == 2 else "fit to the counts"
    return plot_examples(examples, reference_label, dataset.optics, dataset.fit_settings.bin_edges, dataset.label)


def describe_sample_differences(dataset: GalaxyDataset) -> str:
    """Describe how the hosts of a cosmological box differ from the paper's. Empty for other suites."""
    if not dataset.is_box:
        return ""
    low, high = np.log10(dataset.fit_settings.bin_edges[[0, -1]])
    return (
        f"This sample is not DREAMS, so its scores are not comparable with the paper's. "
        f"It is {' '.join(dataset.notes)} "
        f"Subhalos are counted from 10^{low:g} to 10^{high:g} M☉, and all hosts share one feedback model. "
        f"The paper has {PAPER_GALAXY_COUNT} isolated hosts of the Milky Way's mass, each simulated with its own warm "
        "dark matter and feedback, imaged from star particles, with subhalos from 10^7.75 M☉. "
        f"Host masses here scatter by {np.log10(dataset.parameters['host_mass']).std():.2f} dex, against 0.09 in "
        "DREAMS; an image reveals host mass, so a wider range raises its gain."
    )


def _list_pending_outputs(output_directory: Path, overwrite: bool) -> list[Path]:
    """List the outputs to write. A rerun without `overwrite` writes only the missing ones."""
    paths = [output_directory / name for name in _OUTPUT_FILENAMES]
    table_path = output_directory / "table1.json"
    is_rerun = (
        (output_directory / "model" / CARD_FILENAME).exists()
        and table_path.is_file()
        and _TABLE_FILE_TYPE.encode() in table_path.read_bytes()
    )
    return [path for path in paths if not path.exists()] if is_rerun and not overwrite else paths


def _write_outputs(
    result: Reproduction, model: GalaxyModel, dataset: GalaxyDataset, seed: int, paths: list[Path], overwrite: bool
) -> None:
    """Write the outputs in `paths`. The table is first, because `_list_pending_outputs` identifies a rerun by it."""
    if (path := result.output_directory / "table1.json") in paths:
        write_text(
            path, json.dumps({**build_format_header(_TABLE_FILE_TYPE), **result.to_dict()}, indent=1) + "\n", overwrite
        )
    figures = {
        figure_number: _plot_paper_figure(model, dataset, result.check.galaxies, figure_number, seed)
        for figure_number in (2, 3)
    }
    for figure_number, figure in figures.items():
        if (path := result.output_directory / f"figure{figure_number}.png") in paths:
            with write_atomically(path, overwrite) as temporary_path:
                figure.savefig(temporary_path, dpi=120)
    if result.page in paths:
        _write_page(result, model, dataset, figures, overwrite)


def _write_page(
    result: Reproduction, model: GalaxyModel, dataset: GalaxyDataset, figures: Mapping[int, Figure], overwrite: bool
) -> None:
    legend_note = "Bands enclose 68% and 95%, and contours 68%, 95% and 99.7%. Open triangles are empty bins."
    sections = [
        Section("Table 1", [result.build_comparison_table(), f"± is the scatter between images. {PQM_DESCRIPTION}"]),
        build_check_section(result.check),
        Section("Figure 2: with and without the image", [legend_note, figures[2]]),
        Section("Figure 3: the flow compared with the fit to each galaxy's counts", [figures[3]]),
        Section("Data and training", [*str(dataset).splitlines(), *str(model).splitlines(), model.plot()]),
    ]
    suite_name = "a cosmological box" if dataset.is_box else "DREAMS"
    title = f"The method of Filipp et al. 2025, on {'the stand-in' if dataset.stand_in else suite_name}"
    summary_text = f"{result.check.heading}.\n{result.check.verdict}\n{result.caveat}"
    write_page(result.page, title, summary_text, sections, overwrite)


@with_reserved_output
def reproduce_filipp2025(
    output: StrPath,
    *,
    suite: StrPath = "stand-in",
    recipe: str | None = None,
    galaxy_count: int | None = None,
    views: int = 12,
    overrides: Mapping[str, Any] | None = None,
    minutes: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str = "auto",
    scheduler: Any = None,
    overwrite: bool = False,
) -> Reproduction:
    """Build, train and check in the directory `output`, and write Table 1, Figures 2 and 3 and an HTML page.

    `recipe` defaults to "paper" for a simulation, and "default" for the mock suite "stand-in". `overrides` takes
    the keys of `galaxy build`, and those of `galaxy train` with the prefix "train.". Repeating the call resumes it.
    """
    output_directory, build_overrides = Path(output), dict(overrides or {})
    if output_directory.is_file():
        raise InputError(f"{output_directory} is a file; output must be a directory")
    recipe = recipe or ("default" if suite == "stand-in" else "paper")
    training_overrides = {
        key.removeprefix("train."): build_overrides.pop(key)
        for key in list(build_overrides)
        if key.startswith("train.")
    }
    resolve_train_settings(recipe, training_overrides)  # validate the settings before the slow build
    common_options: dict[str, Any] = {"seed": seed, "threads": threads, "overwrite": overwrite}
    paths = _list_pending_outputs(output_directory, overwrite)
    with reserve_output_files(paths, overwrite):
        dataset = galaxies.build(
            suite,
            output_directory / "data.h5",
            galaxies=galaxy_count,
            views=views,
            overrides=build_overrides,
            scheduler=scheduler,
            **common_options,
        )
        if len(dataset) < MIN_GALAXIES_FOR_CHECK:
            raise InputError(
                f"{dataset.path} has {len(dataset)} galaxies; "
                f"training and checking need at least {MIN_GALAXIES_FOR_CHECK}"
            )
        model = galaxies.train(
            dataset,
            output_directory / "model",
            recipe=recipe,
            overrides=training_overrides,
            minutes=minutes,
            device=device,
            **common_options,
        )
        check = galaxies.check(model, dataset, seed=seed, threads=threads)
        result = Reproduction(output_directory, check, describe_sample_differences(dataset))
        _write_outputs(result, model, dataset, seed, paths, overwrite)
    return result
