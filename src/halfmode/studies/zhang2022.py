"""Reproduce the figures of Zhang, Mishra-Sharma & Dvorkin 2022 (arXiv:2208.13796)."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from halfmode import lensing
from halfmode.inference.devices import choose_device
from halfmode.inference.grid_posterior import GridPosterior
from halfmode.lensing.data.likelihood_result import MIN_SUBSTRUCTURE_LOG_EVIDENCE, compute_substructure_log_evidence
from halfmode.lensing.ratio_estimation.model import LensModel
from halfmode.lensing.ratio_estimation.validation import (
    SimulatedEvaluation,
    build_evaluation_config,
    evaluate_simulations,
    select_held_out_sources,
)
from halfmode.lensing.simulation.observability import Observability
from halfmode.lensing.simulation.sources.catalogues import Sources, describe_sources, load_config_for_sources
from halfmode.physics.cosmology import compute_critical_surface_density
from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import with_reserved_files
from halfmode.runtime.outputs import StrPath, write_text
from halfmode.runtime.progress import report_progress
from halfmode.studies.zhang2022_page import FIGURE_FILENAMES, compute_published_scalars, write_reproduction_page
from halfmode.studies.zhang2022_result import CONCENTRATION_FACTORS, Reproduction, SlopeEstimate

MAIN_PRESET, HIGH_MASS_PRESET, TOY_PRESET = "zhang2022", "zhang2022-high-mass", "zhang2022-toy"
TRUE_SLOPES = 1.2, 1.4, 1.6, 1.8, 2.0, 2.2, 2.4, 2.6, 2.8
# Curve label: (the simulated population's preset, the inference model's preset).
CURVES = {
    "1e7–1e10": (MAIN_PRESET, MAIN_PRESET),
    "1e8–1e10": (HIGH_MASS_PRESET, HIGH_MASS_PRESET),
    "1e9 toy": (TOY_PRESET, TOY_PRESET),
    "1e8–1e10, main model": (HIGH_MASS_PRESET, MAIN_PRESET),
}
DEFAULT_SET_COUNT = 8
PAPER_HOST_MASS = 1.6e13  # M☉
NFW_OVERRIDES = {"subhalos.profile": "nfw", "subhalos.concentration_scatter": 0.0}


def _estimate_slope(model: LensModel, evaluation: SimulatedEvaluation, lens_count: int) -> SlopeEstimate:
    """Estimate the maximum-likelihood slope, and its 1σ interval, for a set of `lens_count` lenses.

    The paper uses a single set. The mean log ratio over several sets has the same expectation and less variance.
    """
    curve = GridPosterior(model.axes, evaluation.log_ratio.mean(0, dtype=float) * lens_count).refine(1801)
    grid, log_likelihood = curve.axes["gamma"], curve.log_density
    interval_slopes = grid[log_likelihood >= log_likelihood.max() - 0.5]
    no_substructure = False
    if evaluation.substructure is not None:
        log_evidence = compute_substructure_log_evidence(
            model.prior, evaluation.substructure.mean(0, dtype=float) * lens_count
        )
        no_substructure = bool(log_evidence < MIN_SUBSTRUCTURE_LOG_EVIDENCE)
    return SlopeEstimate(
        float(grid[log_likelihood.argmax()]), float(interval_slopes[0]), float(interval_slopes[-1]), no_substructure
    )


def _compute_mass_fractions(simulator: lensing.Simulator) -> dict[str, float]:
    """Compute the subhalos' total M200 as a fraction of the lens mass within θ_E, and of `PAPER_HOST_MASS`."""
    parameters = simulator.draws(range(200))
    subhalo_mass = np.array([simulator.lens(index).halos["mass"].sum() for index in range(200)])
    lens_mass = (
        np.pi
        * parameters["lens.theta_E"] ** 2
        * compute_critical_surface_density(parameters["z_lens"], parameters["z_source"])
    )
    return {
        "of_einstein_mass": float(np.mean(subhalo_mass / lens_mass)),
        "of_paper_host": float(subhalo_mass.mean() / PAPER_HOST_MASS),
    }


def _evaluate_example_image(model: LensModel, sources: Sources, seed: int) -> tuple[Observability, np.ndarray]:
    """Return the observability and the network's log ratio for an image with the paper's 388 NFW subhalos."""
    config = build_evaluation_config(model.config).replace({**NFW_OVERRIDES, "subhalos.count": 388})
    simulation = lensing.Simulator(config, sources=sources, seed=seed).run([0])
    return lensing.rmo(config, sources=sources, seed=seed), model.evaluate(
        simulation.images, simulation.parameters
    ).log_ratio[0]


@with_reserved_files("index.html", "numbers.json", *FIGURE_FILENAMES)
def reproduce_zhang2022(
    output: StrPath,
    *,
    sources: Sources = None,
    retrain: bool = False,
    recipe: str | None = None,
    minutes: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    sets: int = DEFAULT_SET_COUNT,
    seed: int = 0,
    threads: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Reproduction:
    """Measure the slopes of power-law and NFW subhalos, and write the page and its figures to `output`.

    The shipped models are used unless `retrain` is set, which trains three models in `output` for `minutes` each.
    `overrides` changes the config of the test images, for example {"galaxies.where.PAPERCUT": True}. Each slope is
    averaged over `sets` sets of lenses.
    """
    output_directory = Path(output)
    if not retrain and (recipe is not None or minutes is not None):
        raise InputError(f"recipe and minutes apply only with --retrain; got recipe={recipe!r}, minutes={minutes}")

    def get_model(name: str) -> LensModel:
        if not retrain:
            return lensing.load_model(name)
        return lensing.train(
            name,
            output_directory / name,
            sources=sources,
            minutes=minutes,
            overrides={"training.recipe": recipe} if recipe else {},
            seed=seed,
            threads=threads,
            device=device,
            overwrite=overwrite,
        )

    models = {name: get_model(name).to(choose_device(device)) for name in (MAIN_PRESET, HIGH_MASS_PRESET, TOY_PRESET)}
    configs = {
        name: load_config_for_sources(build_evaluation_config(model.config), overrides, sources)
        for name, model in models.items()
    }
    held_out_sources = select_held_out_sources(models[MAIN_PRESET], sources, configs[MAIN_PRESET])

    def build_simulator(population: str, config_overrides: Mapping[str, Any]) -> lensing.Simulator:
        return lensing.Simulator(
            configs[population], sources=held_out_sources, seed=seed, overrides=config_overrides, device=device
        )

    def measure_slope(
        model_name: str, simulator: lensing.Simulator, lens_count: int, fixed_parameters: Mapping[str, float]
    ) -> SlopeEstimate:
        evaluation = evaluate_simulations(
            models[model_name], simulator, range(sets * lens_count), fixed_parameters, threads
        )
        return _estimate_slope(models[model_name], evaluation, lens_count)

    power_law_simulator = build_simulator(MAIN_PRESET, {})
    recovery = {gamma: measure_slope(MAIN_PRESET, power_law_simulator, 10, {"gamma": gamma}) for gamma in TRUE_SLOPES}
    curves = {}
    with report_progress("Measuring NFW subhalos", len(CURVES)) as update_progress:
        for name, (population, model_name) in CURVES.items():
            nfw_simulator = build_simulator(population, NFW_OVERRIDES)
            curves[name] = [
                measure_slope(model_name, nfw_simulator, 50, {"subhalos.concentration_factor": factor})
                for factor in CONCENTRATION_FACTORS
            ]
            update_progress(len(curves))
    observability, log_ratio = _evaluate_example_image(models[MAIN_PRESET], held_out_sources, seed)
    result = Reproduction(
        output_directory / "index.html",
        describe_sources(sources, power_law_simulator.catalogue)["description"],
        recovery,
        curves,
        {name: _compute_mass_fractions(build_simulator(name, {})) for name in models},
        compute_published_scalars(),
    )
    write_text(output_directory / "numbers.json", json.dumps(result.to_dict(), indent=1), overwrite)
    write_reproduction_page(result, observability, GridPosterior(models[MAIN_PRESET].axes, log_ratio), sets, overwrite)
    return result
