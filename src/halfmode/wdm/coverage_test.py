"""`halfmode closed-loop`: a coverage test of the limit, on end-to-end mock surveys of known particle mass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.galaxies.predictor.model import GalaxyModel
from halfmode.inference.devices import set_torch_threads
from halfmode.lensing.ratio_estimation.model import ModelLike, load_config_or_model
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.sources.catalogues import Sources
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import open_hdf5
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.results import Plottable
from halfmode.runtime.row_store import ColumnSpecification, write_rows
from halfmode.runtime.workers import Workers
from halfmode.wdm.forecasts import PRIOR_KINDS, format_limit_summary, summarise_limits
from halfmode.wdm.galaxy_priors import MOCK_SUITE_NOTE
from halfmode.wdm.mock_surveys import (
    DEFAULT_FITTED_LENS_COUNT,
    DEFAULT_GALAXY_MODEL,
    MockSurveys,
    SurveySpecification,
    convert_to_inverse_mass,
)
from halfmode.wdm.posterior import compute_lower_limit_kev, compute_prior_lower_limit_kev
from halfmode.wdm.surface_density import JointAnalysisSettings

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.figure import Figure

KIND = "closed loop"
MAX_LENS_COUNT = 5000


@dataclass(frozen=True, repr=False)
class ClosedLoop(Plottable):
    """The true particle masses and the lower limits of mock surveys.

    Attributes:
        lenses: The lens count of each survey.
        truths: (surveys,), the true 1/M in 1/keV.
        limits: (2, surveys), the 95% lower limits in keV, with and without galaxy images.
        prior_limit_kev_95: The limit from the prior alone.
        conditions: The assumptions about the observations and the halos, as text.
    """

    lenses: int
    truths: np.ndarray
    limits: np.ndarray
    prior_limit_kev_95: float
    conditions: str

    @property
    def held(self) -> np.ndarray:
        """The coverage, with and without galaxy images: the fraction of surveys whose true mass exceeds their limit."""
        return (self.truths * self.limits <= 1).mean(1)

    def to_dict(self) -> dict[str, Any]:
        """Return the values that `closed-loop --json` prints."""
        summaries = {
            kind: {"held": float(self.held[index]), **summarise_limits(self.limits[index])}
            for index, kind in enumerate(PRIOR_KINDS)
        }
        metadata = {
            "surveys": len(self.truths),
            "lenses": self.lenses,
            "label": MOCK_SUITE_NOTE,
            "conditions": self.conditions,
        }
        return {**metadata, "prior_limit_kev_95": self.prior_limit_kev_95, **summaries}

    def to_table(self) -> "Table":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Return an astropy table with one row for each survey."""
        from astropy.table import Table

        names = "true_inverse_kev", "with_images_kev", "without_images_kev"
        return Table([self.truths, *self.limits], names=names, meta={"label": MOCK_SUITE_NOTE})

    def __str__(self) -> str:
        expectation = f"The prior alone gives {self.prior_limit_kev_95:.2f} keV."
        if np.ptp(self.truths) > 0:  # the nominal coverage applies only to true masses drawn from the prior
            standard_error = math.sqrt(0.95 * 0.05 / len(self.truths))
            expectation += f" A calibrated limit has a coverage of 95 ± {100 * standard_error:.1f}% here."
        lines = [
            f"{len(self.truths)} mock surveys of {self.lenses} lenses. {MOCK_SUITE_NOTE}",
            self.conditions,
            expectation,
            f"{'':<18}{'coverage':>8}   median keV (68%)      excludes 2, 3, 6 keV",
        ]
        for kind, coverage, limits in zip(PRIOR_KINDS, self.held, self.limits, strict=True):
            lines.append(f"{kind:<20}{coverage:>6.1%}  {format_limit_summary(summarise_limits(limits))}")
        return "\n".join(lines)

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.wdm.plots import plot_coverage_test

        return plot_coverage_test(self, **options)


@with_reserved_output
def closed_loop(
    model: ModelLike | LensConfig,
    output: StrPath,
    *,
    galaxy_model: StrPath | GalaxyModel = DEFAULT_GALAXY_MODEL,
    surveys: int = 200,
    lenses: int = 100,
    particle_kev: float | None = None,
    instrument: str | None = None,
    exposure: float | None = None,
    sources: Sources = None,
    fitted: int = DEFAULT_FITTED_LENS_COUNT,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    threads: int | None = None,
    overwrite: bool = False,
) -> ClosedLoop:
    """Measure the limit's coverage on mock surveys of known particle mass. The same call resumes an interrupted run.

    Args:
        model: A config such as "mass-function", or a model trained on one.
        output: The HDF5 file to write.
        galaxy_model: A galaxy model trained on stand-in hosts at the lenses' redshift.
        surveys: The number of surveys.
        lenses: The number of lenses in each survey.
        particle_kev: The true particle mass. By default, each survey draws one from the prior.
        instrument: A built-in instrument, such as "euclid-vis".
        exposure: The exposure time in seconds. The default is the config's, or the instrument's.
        sources: A COSMOS directory, FITS stamps, or a function from a numpy `Generator` to a `Stamp`. By default the
            source galaxies are synthetic.
        fitted: With a config, the number of lenses that are simulated and fitted. Each is reused for many mocks.
        overrides: Settings of the joint analysis, as `--set` takes them.
        seed: The random seed. The same seed gives the same output.
        threads: The number of threads. The default is one per core.
        overwrite: Whether to replace an existing output.

    Returns:
        Each survey's limit in keV, and the coverage.
    """
    if not (surveys >= 1 and 2 <= lenses <= MAX_LENS_COUNT):
        raise InputError(
            f"surveys is {surveys} and lenses is {lenses}; there must be at least one survey, "
            f"of 2 to {MAX_LENS_COUNT:,} lenses"
        )
    lens_model = load_config_or_model(model)
    fixed_inverse_mass = None if particle_kev is None else convert_to_inverse_mass(particle_kev, lens_model)
    settings = JointAnalysisSettings.parse({}, overrides)
    specification = SurveySpecification(instrument, exposure, sources, fitted, threads)
    mocks = MockSurveys(lens_model, galaxy_model, settings, seed, specification)
    inverse_mass_grid = mocks.axes.inverse_particle_mass

    def simulate_row(rows: range) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([seed, rows.start])
        sampled_inverse_mass = rng.uniform(inverse_mass_grid[0], inverse_mass_grid[-1])
        offset = rng.normal(0, settings.offset_sigma)
        true_inverse_mass = sampled_inverse_mass if fixed_inverse_mass is None else fixed_inverse_mass
        survey = mocks.simulate_survey(range(rows.start * lenses, rows.stop * lenses), true_inverse_mass, offset)
        log_likelihoods = [mocks.compute_limit(survey, with_images).log_likelihood for with_images in (True, False)]
        return {
            "inverse_kev": np.array([true_inverse_mass]),
            "offset": np.array([offset]),
            "log_likelihood": np.array([log_likelihoods]),
        }

    columns = {
        "inverse_kev": ColumnSpecification("f8"),
        "offset": ColumnSpecification("f8"),
        "log_likelihood": ColumnSpecification("f8", (2, len(inverse_mass_grid))),
    }
    metadata = {
        **mocks.build_metadata(),
        "lenses": lenses,
        "true_inverse_kev": fixed_inverse_mass,
        "grid": inverse_mass_grid.tolist(),
    }
    with set_torch_threads(1):
        write_rows(
            output,
            KIND,
            metadata,
            columns,
            simulate_row,
            row_count=surveys,
            rows_per_shard=1,
            workers=Workers(threads),
            task="Mock surveys",
            overwrite=overwrite,
        )
    with open_hdf5(output, KIND) as file:
        truths = file["inverse_kev"][:]
        limits = compute_lower_limit_kev(inverse_mass_grid, file["log_likelihood"][:]).T
    return ClosedLoop(
        lenses, truths, limits, compute_prior_lower_limit_kev(inverse_mass_grid), mocks.lenses.assumptions
    )
