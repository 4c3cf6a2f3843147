"""Mock surveys: hosts from the mock suite, an image of each, and a lens with that host's subhalo abundance.

A mock lens's likelihood comes from a trained network, or from a small pool of simulated and fitted lenses.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from halfmode import galaxies
from halfmode.galaxies.images.camera import Camera
from halfmode.galaxies.predictor.builder import BuildSettings
from halfmode.galaxies.predictor.model import GalaxyModel
from halfmode.inference.grid_posterior import SharedSystematics
from halfmode.lensing.data.inputs import iterate_lens_inputs
from halfmode.lensing.modelling.single_lens import fit_lens_input
from halfmode.lensing.population.calibration import load_default_calibration
from halfmode.lensing.population.eigenmodes import ResidualEigenmodes
from halfmode.lensing.population.evaluation import compute_eigenmodes
from halfmode.lensing.population.likelihood import (
    BandPowerLikelihood,
    build_grid_axes,
    build_systematic_nodes,
    compute_effective_calibration_size,
    compute_log_ratio_shape,
)
from halfmode.lensing.ratio_estimation.model import LensModel, ModelLike, load_config_or_model
from halfmode.lensing.ratio_estimation.validation import (
    build_evaluation_config,
    evaluate_simulations,
    get_check_image_indices,
)
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.priors import get_bounds
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.simulator import Simulator
from halfmode.lensing.simulation.sources.catalogues import Sources, describe_sources, load_config_for_sources
from halfmode.physics.mass_function import compute_dreams_label_kev, compute_half_mode_mass_from_inverse
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import report_progress
from halfmode.runtime.workers import Workers
from halfmode.wdm import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY
from halfmode.wdm.assumptions import describe_simulation_assumptions
from halfmode.wdm.galaxy_priors import MOCK_SUITE_NOTE
from halfmode.wdm.hosts import Hosts, build_image_priors, build_population_priors
from halfmode.wdm.likelihood import DensityPriors
from halfmode.wdm.limits import (
    Limit,
    compute_mass_limit,
    get_joint_analysis_axes,
)
from halfmode.wdm.settings import LIMIT_SETTINGS
from halfmode.wdm.surface_density import (
    JointAnalysisSettings,
    add_line_of_sight_systematic,
    compute_log10_density_per_amplitude,
    compute_matched_amplitude,
)

DEFAULT_GALAXY_MODEL = "stand-in-lens"
DEFAULT_FITTED_LENS_COUNT, MAX_FITTED_LENS_COUNT = 24, 2000
# Host indices start here, so that no mock host is in the galaxy model's training set.
FIRST_HOST_INDEX = 2**40
# These offsets give the likelihoods' populations and the mock lenses' halos separate random streams.
_LIKELIHOOD_SEED_OFFSET, _MOCK_HALO_INDEX_OFFSET = 2**41, 2**42


class MockLenses(Protocol):
    """A deterministic, indexed sequence of mock lenses.

    `assumptions` describes them as text. `identity` is a JSON value that changes whenever the lenses would.
    """

    config: LensConfig
    axes: dict[str, np.ndarray]
    assumptions: str
    identity: Any

    def get_einstein_radii(self, indices: range) -> np.ndarray:
        """Return θ_E in arcsec for the lenses at `indices`."""

    def simulate_likelihoods(self, indices: range, truths: Mapping[str, Any]) -> tuple[SharedSystematics, np.ndarray]:
        """Simulate lenses with the parameters `truths`. Returns the valid lenses' ln ratios, and their mask."""


class NetworkLenses:
    """`MockLenses` that are simulated as images and evaluated by a trained network."""

    def __init__(self, model: LensModel, sources: Sources, seed: int) -> None:
        self.model, self.config, self.axes = model, model.config, model.axes
        self.simulator = Simulator(build_evaluation_config(model.config), sources=sources, seed=seed)
        source_description = describe_sources(sources, self.simulator.catalogue)
        self.assumptions = describe_simulation_assumptions(self.config, source_description)
        self.identity = model.card["weights_sha256"]

    def get_einstein_radii(self, indices: range) -> np.ndarray:
        """Return θ_E in arcsec for the lenses at `indices`."""
        return self.simulator.draws(get_check_image_indices(indices))["lens.theta_E"]

    def simulate_likelihoods(self, indices: range, truths: Mapping[str, Any]) -> tuple[SharedSystematics, np.ndarray]:
        """Return the ln ratios of the lenses that the network does not flag, and their mask."""
        evaluation = evaluate_simulations(self.model, self.simulator, indices, truths, 1)
        valid_mask, log10_density_grid = ~evaluation.flagged, next(iter(self.axes.values()))
        systematics = add_line_of_sight_systematic(
            self.config, evaluation.log_ratio[valid_mask], log10_density_grid, self.model.calibrated_on
        )
        return systematics, valid_mask


@dataclass(frozen=True)
class _FittedLens:
    theta_E: float
    arc_snr: float
    redshifts: dict[str, float]
    modes: ResidualEigenmodes
    likelihood: BandPowerLikelihood


class FittedLenses:
    """`MockLenses` that reuse a pool of `lens_count` simulated and fitted lenses, with new halos and noise each time.

    The halos pass through the fitted lens's linear response, and the calibration gives the residual band powers.
    """

    def __init__(
        self, config: LensConfig, sources: Sources, lens_count: int, z_lens: float, seed: int, threads: int | None
    ) -> None:
        self.config, self.axes, self.seed = config, build_grid_axes(config), seed
        simulator = Simulator(config, sources=sources, seed=seed)

        def fit_lens(index: int) -> _FittedLens | None:
            parameters = simulator.draws([index])
            redshifts = {"z_lens": z_lens, "z_source": float(parameters["z_source"][0])}
            (lens_input,) = iterate_lens_inputs(simulator.observations([index], redshifts, halos=False), redshifts)
            fit = fit_lens_input(lens_input)
            if isinstance(modes := compute_eigenmodes(fit), str):
                return None
            likelihood = BandPowerLikelihood.from_eigenmodes(modes, config, redshifts, _LIKELIHOOD_SEED_OFFSET + index)
            theta_E = float(parameters["lens.theta_E"][0])
            return _FittedLens(theta_E, fit.quality["arcs"] or 0, redshifts, modes, likelihood)

        self.pool: list[_FittedLens | None] = []
        with threadpool_limits(1, "blas"), report_progress("Fitting lenses", lens_count) as update_progress:
            for lens in Workers(threads).map(fit_lens, range(lens_count)):
                self.pool.append(lens)
                update_progress(len(self.pool))
        if not any(self.pool):
            raise InputError(f"none of the {lens_count} simulated lenses could be fitted; their arcs may be too faint")
        source_description = describe_sources(sources, simulator.catalogue)
        pool_text = f"Mocks reuse {sum(map(bool, self.pool))} fitted lenses, of {lens_count} tried."
        self.assumptions = f"{describe_simulation_assumptions(config, source_description)} {pool_text}"
        if np.median([lens.arc_snr for lens in self.pool if lens]) > LIMIT_SETTINGS.max_median_arc_snr:
            self.assumptions += " Their arcs are brighter than the calibration's, so `limit` may refuse real ones."
        self.identity: Any = {"config": config.to_dict(), "sources": source_description, "fitted": lens_count}

    def get_einstein_radii(self, indices: range) -> np.ndarray:
        """Return θ_E in arcsec for the lenses at `indices`, with a placeholder of 1 where the fit failed."""
        return np.array([lens.theta_E if (lens := self.pool[index % len(self.pool)]) else 1.0 for index in indices])

    def simulate_likelihoods(self, indices: range, truths: Mapping[str, Any]) -> tuple[SharedSystematics, np.ndarray]:
        """Return the ln ratios of the valid lenses, and their mask. Every mock of a failed fit is invalid."""
        lens_indices = np.array(indices)
        log_ratio = np.zeros((len(indices), *compute_log_ratio_shape(self.config)), np.float32)
        valid_mask = np.zeros(len(indices), bool)
        for pool_index, lens in enumerate(self.pool):
            row_mask = lens_indices % len(self.pool) == pool_index
            if lens is None or not row_mask.any():
                continue
            parameters = {name: np.broadcast_to(values, len(indices))[row_mask] for name, values in truths.items()}
            samples = ParameterSamples(
                self.config, self.seed, _MOCK_HALO_INDEX_OFFSET + lens_indices[row_mask], parameters | lens.redshifts
            )
            expected_powers = lens.modes.predict_band_powers(lens.modes.simulate_signals(self.config, samples))
            rng = np.random.default_rng([self.seed, indices.start, pool_index])
            band_powers = load_default_calibration().draw_band_powers(expected_powers, rng)
            log_ratio[row_mask] = [lens.likelihood.compute_log_ratios(powers).on_grid for powers in band_powers]
            valid_mask[row_mask] = True
        nodes = build_systematic_nodes(self.config)
        return SharedSystematics(nodes, log_ratio[valid_mask], compute_effective_calibration_size()), valid_mask


@dataclass(frozen=True)
class Survey:
    """The valid lenses of a mock survey, and their priors on Σ with and without galaxy images."""

    likelihoods: SharedSystematics
    image_priors: DensityPriors
    population_priors: DensityPriors


@dataclass(frozen=True)
class SurveySpecification:
    """The observations to simulate. `instrument` and `exposure` (seconds), if set, replace the config's."""

    instrument: str | None = None
    exposure: float | None = None
    sources: Sources = None
    fitted_lens_count: int = DEFAULT_FITTED_LENS_COUNT
    threads: int | None = None

    def apply_to_config(self, config: LensConfig) -> LensConfig:
        """Return `config` with this instrument and exposure, and the same field of view."""
        options: dict[str, Any] = {"instrument.name": self.instrument, "instrument.exposure": self.exposure}
        overrides = {key: value for key, value in options.items() if value is not None}
        survey_config = load_config_for_sources(config, overrides, self.sources)
        if self.instrument is None:
            return survey_config
        field_width = config.instrument.pixels * config.instrument.pixel_scale
        pixels_per_side = max(round(field_width / survey_config.instrument.pixel_scale), 40)
        return survey_config.replace({"instrument.pixels": pixels_per_side})

    def build_fitted_lenses(self, config: LensConfig, z_lens: float, seed: int) -> FittedLenses:
        """Simulate and fit the pool of `fitted_lens_count` lenses."""
        if not 1 <= self.fitted_lens_count <= MAX_FITTED_LENS_COUNT:
            raise InputError(
                f"fitted is {self.fitted_lens_count}; it must be from 1 to {MAX_FITTED_LENS_COUNT:,} lenses"
            )
        return FittedLenses(config, self.sources, self.fitted_lens_count, z_lens, seed, self.threads)

    def build_mock_lenses(self, model: LensModel | LensConfig, z_lens: float, seed: int) -> MockLenses:
        """Build mock lenses for a particle-mass limit, after validating the parameters that `model` infers."""
        if isinstance(model, LensConfig):
            config = self.apply_to_config(model)
            get_joint_analysis_axes(build_grid_axes(config), "this config")
            return self.build_fitted_lenses(config, z_lens, seed)
        if (
            self.instrument is not None
            or self.exposure is not None
            or self.fitted_lens_count != DEFAULT_FITTED_LENS_COUNT
        ):
            raise InputError(
                f"--instrument, --exposure and --fitted do not apply to the trained model {model.name}, which has its "
                "own instrument and fits no lenses; give a config"
            )
        get_joint_analysis_axes(model.axes, f"the model {model.name}")
        return NetworkLenses(model, self.sources, seed)


def convert_to_inverse_mass(particle_kev: float, model: LensModel | LensConfig) -> float:
    """Return 1/M in 1/keV. Raises `InputError` if `model` infers 1/M and its prior excludes that value."""
    config = model if isinstance(model, LensConfig) else model.config
    low, high = get_bounds(config.wdm.inverse_kev)
    if INVERSE_MASS_KEY in config.infer and not (particle_kev > 0 and low <= 1 / particle_kev <= high):
        raise InputError(f"the particle mass is {particle_kev:g} keV; the lens model knows those above {1 / high:.3g}")
    return 1 / particle_kev if particle_kev > 0 else 0.0


class MockSurveys:
    """Simulates surveys of lenses with their hosts, and computes their limits."""

    def __init__(
        self,
        model: ModelLike | LensConfig,
        galaxy_model: StrPath | GalaxyModel,
        settings: JointAnalysisSettings,
        seed: int,
        specification: SurveySpecification,
    ) -> None:
        self.settings, self.seed = settings, seed
        self.galaxy_model = galaxies.load_model(galaxy_model)
        if not self.galaxy_model.stand_in:
            raise InputError("mock hosts are drawn from the stand-in suite, so --galaxy-model must be trained on it")
        self.build_settings = BuildSettings.parse(self.galaxy_model.card["request"]["data"]["settings"])
        host_redshift = self.build_settings.redshift
        self.lenses = specification.build_mock_lenses(load_config_or_model(model), host_redshift, seed)
        self.axes = get_joint_analysis_axes(self.lenses.axes, "the model")
        low, high = get_bounds(self.lenses.config.z_lens)
        if not low <= host_redshift <= high:
            raise InputError(
                f"the galaxy model's hosts are at z = {host_redshift:g}, but z_lens is {low:g} to {high:g}; "
                "train a galaxy model at the lenses' redshift"
            )
        self.camera = Camera.from_settings(self.build_settings)

    def _simulate_hosts(self, indices: range, half_mode_mass: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each host's M200 in M☉, its log10 amplitude matched to `half_mode_mass`, and its image."""
        label_kev = float(compute_dreams_label_kev(half_mode_mass))
        suite = self.build_settings.stand_in.model_copy(update={"wdm_kev": (label_kev, label_kev)})
        masses, log10_amplitudes, images = [], [], []
        for index in indices:
            host = galaxies.draw_host(suite, FIRST_HOST_INDEX + index, self.seed, self.build_settings.redshift)
            masses.append(host.mass)
            log10_amplitudes.append(compute_matched_amplitude(host.log10_amplitude, host.log10_m_wdm, half_mode_mass))
            stars = galaxies.draw_stars(host, suite)
            projections, _ = self.camera.render_views(stars, 1, (self.seed, FIRST_HOST_INDEX + index, 1))
            images.append(projections[0])
        return np.array(masses), np.array(log10_amplitudes), np.array(images)

    def simulate_survey(self, indices: range, inverse_particle_mass: float, offset: float = 0.0) -> Survey:
        """Simulate the lenses and hosts at `indices`, for a true 1/M in 1/keV.

        `offset` is the true log10 Σ minus the value that the analysis derives from the host's mass function.
        """
        half_mode_mass = float(compute_half_mode_mass_from_inverse(inverse_particle_mass))
        masses, log10_amplitudes, images = self._simulate_hosts(indices, half_mode_mass)
        z = np.full(len(indices), self.build_settings.redshift)
        theta_E = self.lenses.get_einstein_radii(indices)
        log10_conversion = compute_log10_density_per_amplitude(self.settings, masses, z, theta_E)
        truths = {
            SURFACE_DENSITY_KEY: log10_amplitudes + log10_conversion + offset,
            INVERSE_MASS_KEY: inverse_particle_mass,
            "z_lens": z,
        }
        likelihoods, valid_mask = self.lenses.simulate_likelihoods(indices, truths)
        hosts, embeddings = Hosts(masses, z, theta_E), self.galaxy_model.summarise(images)
        inverse_mass_grid = self.axes.inverse_particle_mass
        image_priors = build_image_priors(self.settings, self.galaxy_model, embeddings, hosts, inverse_mass_grid)
        population_priors = build_population_priors(self.settings, hosts, len(inverse_mass_grid))
        return Survey(likelihoods, image_priors[valid_mask], population_priors[valid_mask])

    def compute_limit(self, survey: Survey, with_images: bool = True) -> Limit:
        """Compute the limit of `survey`, with priors from its galaxy images or from the population."""
        priors = survey.image_priors if with_images else survey.population_priors
        limit = compute_mass_limit(self.settings, self.lenses.config, self.axes, survey.likelihoods, priors)
        return replace(limit, notes=[*limit.notes, MOCK_SUITE_NOTE], conditions=self.lenses.assumptions)

    def build_metadata(self) -> dict[str, Any]:
        """Build the JSON values that identify these surveys. A run resumes only if they are unchanged."""
        models = {"lens_model": self.lenses.identity, "galaxy_model": self.galaxy_model.card["weights_sha256"]}
        return {**models, "settings": self.settings.to_dict(), "seed": self.seed, "label": MOCK_SUITE_NOTE}
