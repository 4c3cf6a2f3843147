"""`halfmode demo`: four analyses of synthetic data, in under a minute.

They measure the subhalos' density slope, detect a single subhalo, predict a galaxy's subhalo mass function from its
image, and derive a limit on the particle mass.
"""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from halfmode import galaxies, lensing
from halfmode.galaxies.counts.fit import MassFunctionFit
from halfmode.galaxies.plots import draw_counts
from halfmode.galaxies.predictor.prediction import Predictions
from halfmode.galaxies.results import MOCK_DATA_NOTICE
from halfmode.imaging.noise import compute_noise_variance
from halfmode.imaging.plots import plot_gallery, plot_subhalo_residuals
from halfmode.inference.devices import set_torch_threads
from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.lensing.data.plots import plot_posteriors
from halfmode.lensing.modelling.results import LensFit
from halfmode.physics.cosmology import compute_critical_surface_density, compute_kpc_per_arcsec
from halfmode.report.fit_pages import build_fit_section
from halfmode.report.html import Section, write_page
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath, validate_output_path
from halfmode.runtime.progress import log
from halfmode.runtime.results import Printable
from halfmode.wdm.limits import Limit
from halfmode.wdm.mock_surveys import DEFAULT_GALAXY_MODEL, MockSurveys, SurveySpecification
from halfmode.wdm.surface_density import JointAnalysisSettings

OUTPUT_FILENAMES = "index.html", "lenses.h5", "result.h5", "galaxy.fits"
SLOPE_LENS_COUNT, SURVEY_LENS_COUNT, FITTED_LENS_COUNT = 50, 100, 2
SLOPE_RANGE = 1.3, 2.7
CDM_INVERSE_PARTICLE_MASS = 0.0  # in 1/keV
# Differs from the seed of the shipped galaxy model's training set.
_GALAXY_SUITE_SEED = 2025
REDSHIFTS = {"z_lens": 0.2, "z_source": 0.6}
# A bright Einstein ring exposed for four HST orbits, with one isothermal subhalo at a random position on its arcs.
SUBHALO_LENS_CONFIG = {
    **REDSHIFTS,
    "gamma": 2.0,
    "lens": {"theta_E": 1.2, "e1": 0.08, "e2": -0.04, "gamma1": 0.03},
    "lens_light": {"magnitude": 17.5, "e1": 0.1, "e2": -0.05},
    "source": {"center_x": 0.06, "center_y": 0.03, "magnitude": 22.3, "R_half": 0.15},
    "subhalos": {
        "profile": "power_law",
        "count": 1,
        "placement": "arcs",
        "mass_min": 3e10,
        "mass_max": 3e10,
        "ellipticity": 0,
        "gamma_scatter": 0,
        "mass_sheet": False,
    },
    "instrument": {"name": "hst-acs-f814w", "pixels": 100, "exposure": 8800},
}


@dataclass(frozen=True)
class SubhaloDemo:
    """The scan `fit` of a lens with a subhalo at (`x`, `y`) arcsec, of `mass` M☉ projected within 1 kpc."""

    x: float
    y: float
    mass: float
    fit: LensFit

    def __str__(self) -> str:
        truth_text = f"A subhalo of {self.mass:.2g} M☉ within 1 kpc was injected at ({self.x:+.2f}″, {self.y:+.2f}″)."
        if not self.fit.detections:
            return f"{truth_text} The scan of this synthetic lens did not detect it."
        detection = self.fit.detections[0]
        position = f"({detection.x:+.2f}″, {detection.y:+.2f}″)"
        return f"{truth_text} The scan of this synthetic lens finds {detection.mass_within_1kpc:.2g} at {position}."

    def to_dict(self) -> dict[str, Any]:
        return {"true": {"x": self.x, "y": self.y, "mass_within_1kpc": self.mass}, **self.fit.to_dict()}

    def build_section(self) -> Section:
        return Section("Subhalo detection", [str(self), *build_fit_section(self.fit).blocks])


def run_subhalo_demo(seed: int) -> SubhaloDemo:
    """Simulate a lens with one subhalo, and scan it using only the image and the redshifts."""
    simulator = lensing.Simulator(lensing.LensConfig.parse(SUBHALO_LENS_CONFIG), seed=seed)
    observation = replace(simulator.observations([0])[0], name="Synthetic lens")
    fit = lensing.scan(observation, overrides=REDSHIFTS)[0]
    halo = simulator.lens(0).halos[0]
    aperture = 1 / compute_kpc_per_arcsec(REDSHIFTS["z_lens"])
    critical_density = compute_critical_surface_density(REDSHIFTS["z_lens"], REDSHIFTS["z_source"])
    mass = np.pi * aperture * halo["strength"] * critical_density
    return SubhaloDemo(float(halo["x"]), float(halo["y"]), float(mass), fit)


@dataclass(frozen=True)
class GalaxyDemo:
    """One mock galaxy's mass function: the `fit` to its catalogue, and the `predictions` from its image."""

    fit: MassFunctionFit
    predictions: Predictions

    def __str__(self) -> str:
        (prediction,) = self.predictions.to_dict()["predictions"]
        low, high = prediction["subhalos"]["interval68"]
        return (
            f"From its image, a galaxy ({MOCK_DATA_NOTICE}) at {prediction['wdm_kev']:g} keV is predicted to have "
            f"{prediction['subhalos']['median']:.0f} subhalos (68%: {low:.0f} to {high:.0f}, excluding Poisson "
            f"noise). Its catalogue has {self.fit.counts.sum()}."
        )

    def to_dict(self) -> dict[str, Any]:
        return {"fit": self.fit.to_dict(), **self.predictions.to_dict()}

    def build_sections(self) -> list[Section]:
        figure = self.predictions.plot()
        draw_counts(figure.axes[1], self.fit.counts, self.fit.bin_edges)
        note = (
            "The flow is conditioned only on the image and the particle mass; points are the true subhalo counts. "
            "The mock suite has no correlation between light and subhalos, so the image adds almost no information."
        )
        return [Section("A galaxy's subhalos, from its image", [str(self), figure, note])]


def run_galaxy_demo(
    output: StrPath,
    *,
    wdm_kev: float = 4.0,
    seed: int = 0,
    threads: int | None = None,
    overwrite: bool = False,
) -> GalaxyDemo:
    """Render a new mock galaxy to `output/galaxy.fits`, and both fit and predict its subhalo mass function."""
    population = galaxies.StandIn.parse({"wdm_kev": (wdm_kev, wdm_kev)})
    host = galaxies.draw_host(population, number=seed, seed=_GALAXY_SUITE_SEED)
    path = Path(output) / "galaxy.fits"
    galaxies.image(galaxies.draw_stars(host, population), path, seed=seed, threads=threads, overwrite=overwrite)
    predictions = galaxies.predict("stand-in", path, wdm_kev, seed=seed, threads=threads)
    fit = galaxies.fit(galaxies.Subhalos(host.subhalo_masses, stand_in=True))
    return GalaxyDemo(fit, predictions)


@dataclass(frozen=True, repr=False)
class Demo(Printable):
    """The results of the demo's four analyses, and the path of its HTML `page`."""

    seed: int
    true_gamma: float
    lenses: LensResult
    subhalo: SubhaloDemo
    galaxy: GalaxyDemo
    limit: Limit
    page: Path

    @property
    def slope_text(self) -> str:
        summary = self.lenses.combined["gamma"]
        lens_count = (~self.lenses.flagged).sum()
        deviation = abs(summary.mean - self.true_gamma) / summary.std
        return (
            f"The true slope is γ = {self.true_gamma:.3f}. {lens_count} synthetic lenses give "
            f"γ {summary}, which is {deviation:.1f}σ from it."
        )

    def to_dict(self) -> dict[str, Any]:
        metadata = {"seed": self.seed, "true_gamma": self.true_gamma, "page": str(self.page)}
        return {
            **metadata,
            **self.lenses.to_dict(),
            "subhalo": self.subhalo.to_dict(),
            "galaxy": self.galaxy.to_dict(),
            "limit": self.limit.to_dict(),
        }

    def __str__(self) -> str:
        limit = self.limit.headline.replace("\n", "\n   ")
        return (
            f"1. {self.slope_text}\n2. {self.subhalo}\n3. {self.galaxy}\n"
            f"4. A mock survey in cold dark matter: {limit}\n"
            f"Repeat this run with --seed {self.seed}."
        )


def _build_slope_sections(dataset: lensing.Dataset, result: LensResult, true_gamma: float) -> list[Section]:
    """Build the sections of the slope measurement: the lenses, the subhalos' residuals and the posterior."""
    simulation, pixel_scale = dataset.read(), dataset.config.instrument.pixel_scale
    simulator = lensing.Simulator(dataset.config, seed=dataset.record["seed"])
    with_halos, halo_free = (simulator.run(range(4), noise=False, halos=halos).images for halos in (True, False))
    background = simulation.parameters["instrument.background_rms"][:4, None, None]
    exposure = simulation.parameters["instrument.exposure"][:4, None, None]
    residuals = (with_halos - halo_free) / np.sqrt(compute_noise_variance(with_halos, background, exposure))
    gallery_note = (
        f"Twelve of {SLOPE_LENS_COUNT} simulated lenses, with synthetic source galaxies and up to 500 subhalos each."
    )
    residual_note = (
        "Bottom row: the difference from the same lens without subhalos. The network's input is the top row."
    )
    posterior_note = "A single lens constrains the slope weakly. The product of the likelihoods is narrow."
    return [
        Section("The lenses", [gallery_note, plot_gallery(list(simulation.images[:12]), pixel_scale)]),
        Section(
            "Residuals due to subhalos",
            [residual_note, plot_subhalo_residuals(simulation.images[:4], residuals, pixel_scale)],
        ),
        Section("The slope", [posterior_note, plot_posteriors(result, {"gamma": true_gamma})]),
    ]


@with_reserved_output
def demo(
    output: StrPath = "halfmode-demo",
    *,
    seed: int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> Demo:
    """On synthetic data, measure a slope, find a subhalo, predict a galaxy's subhalos, and limit the particle mass.

    Args:
        output: The output directory for `index.html` and the data.
        seed: The random seed; by default a different one for each call.
        threads: The thread count; by default one for each core.
        overwrite: Whether to replace existing outputs.

    Returns:
        Each result with its true value, and the path of the page.
    """
    page_path, dataset_path, result_path, image_path = (Path(output) / name for name in OUTPUT_FILENAMES)
    for path in (page_path, dataset_path, result_path, image_path):
        validate_output_path(path, overwrite)
    seed = secrets.randbelow(10_000) if seed is None else seed
    true_gamma = round(np.random.default_rng(seed).uniform(*SLOPE_RANGE), 3)
    log.info("Simulating and measuring %d lenses (a first run also compiles the kernels)", SLOPE_LENS_COUNT)
    common_options: dict[str, Any] = {"threads": threads, "overwrite": overwrite}
    dataset = lensing.simulate(
        "zhang2022", SLOPE_LENS_COUNT, dataset_path, fix={"gamma": true_gamma}, seed=seed, **common_options
    )
    result = lensing.infer("zhang2022", dataset, result_path, **common_options)
    log.info("Modelling a lens, and scanning it for an injected subhalo")
    subhalo = run_subhalo_demo(seed)
    log.info("Predicting a galaxy's subhalos from its image")
    galaxy = run_galaxy_demo(output, seed=seed, **common_options)
    log.info("Combining %d lenses and their galaxies into a limit", SURVEY_LENS_COUNT)
    survey_specification = SurveySpecification(fitted_lens_count=FITTED_LENS_COUNT, threads=threads)
    mock_surveys = MockSurveys(
        "mass-function", DEFAULT_GALAXY_MODEL, JointAnalysisSettings(), seed, survey_specification
    )
    with set_torch_threads(1):
        limit = mock_surveys.compute_limit(
            mock_surveys.simulate_survey(range(SURVEY_LENS_COUNT), CDM_INVERSE_PARTICLE_MASS)
        )
    demo_result = Demo(seed, true_gamma, result, subhalo, galaxy, limit, page_path)
    survey_text = f"A mock JWST survey in cold dark matter. {limit.headline}"
    sections = [*_build_slope_sections(dataset, result, true_gamma), subhalo.build_section(), *galaxy.build_sections()]
    sections.append(Section("A limit on the particle mass", [survey_text, limit.plot()]))
    write_page(page_path, "halfmode demo", demo_result.slope_text, sections, overwrite)
    return demo_result
