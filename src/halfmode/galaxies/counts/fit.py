"""`halfmode galaxy fit`: the amplitude and cut-off of one host's subhalo mass function."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from halfmode.galaxies.counts.likelihoods import (
    CUTOFF,
    FitSettings,
    GoodnessOfFit,
    build_count_templates,
    compute_best_fit_counts,
    compute_count_posterior,
    compute_goodness_of_fit,
    select_resolved_bins,
)
from halfmode.galaxies.readers.catalogues import read_subhalos
from halfmode.galaxies.results import GalaxyResult
from halfmode.galaxies.subhalos import Subhalos, SubhaloSelection
from halfmode.inference.grid_posterior import GridPosterior, PosteriorSummary
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import create_hdf5
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath, validate_output_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "mass-function fit"
MAX_SAMPLES = 10_000_000
_MIN_BIN_COUNT = 3


class CatalogueFitSettings(FitSettings, SubhaloSelection):
    """The `--set` keys of `galaxy fit`.

    Bins that extend below the mass of `min_particles` particles are excluded; 0 disables this. `particle_mass` (M☉)
    is for a catalogue that does not record it.
    """

    min_particles: int = Field(default=100, ge=0, le=10**9)
    particle_mass: float | None = Field(default=None, ge=1, le=1e13)


class _BadFitSummary(PosteriorSummary):
    """The posterior summary of a rejected fit. All of its statistics are NaN, or None in `to_dict`."""

    def __init__(self) -> None:
        nan = math.nan
        super().__init__(nan, nan, nan, nan, (nan, nan), (nan, nan), "bad fit", None)

    def to_dict(self) -> dict[str, Any]:
        return dict.fromkeys(super().to_dict()) | {"status": self.status}

    def __str__(self) -> str:
        return "is not measured: the fit is bad"


@dataclass(frozen=True, repr=False)
class MassFunctionFit(GalaxyResult):
    """The posterior of a subhalo mass function's amplitude (dN/dln m at 1e8 M☉, before suppression) and cut-off.

    `counts` and `bin_edges` (M☉) describe the fitted bins, which lie above the resolution limit `resolution` (M☉).
    """

    counts: np.ndarray
    bin_edges: np.ndarray
    posterior: GridPosterior
    settings: FitSettings
    subhalos: Subhalos | None = None
    resolution: float | None = None

    @cached_property
    def goodness(self) -> GoodnessOfFit:
        """The deviance test at the maximum of the Poisson likelihood."""
        return compute_goodness_of_fit(self.counts, compute_best_fit_counts(self.counts, self.bin_edges, self.settings))

    @property
    def reason(self) -> str | None:
        """The failure reason if the goodness-of-fit test rejects the fit, else None."""
        if self.goodness.is_acceptable:
            return None
        return (
            "No amplitude and cut-off fit these counts. If the catalogue is incomplete at low mass, "
            "start log10_mass_range where it is complete."
        )

    @property
    def caution(self) -> str | None:
        """A warning if the measured cut-off may be a resolution artefact, else None."""
        if self.subhalos is None or self.subhalos.particle_mass is not None or self.stand_in:
            return None
        if self.summaries[CUTOFF].status not in ("measurement", "lower limit"):
            return None
        return (
            "Caution: no particle mass is stated, and unresolved subhalos mimic a cut-off. "
            "Set particle_mass, or read log10_m_wdm as an upper limit."
        )

    @cached_property
    def summaries(self) -> dict[str, PosteriorSummary]:
        """The marginal posterior summary of each parameter, by name."""
        if self.goodness.is_acceptable:
            return self.posterior.summarise()
        return {name: _BadFitSummary() for name in self.posterior.axes}

    @property
    def stand_in(self) -> bool:
        return self.subhalos is not None and self.subhalos.stand_in

    @property
    def name(self) -> str:
        return "counts" if self.subhalos is None else self.subhalos.name + self.label_suffix

    def sample(self, count: int = 100, seed: int = 0) -> np.ndarray:
        """Draw posterior samples (count, 2) of log10 amplitude and log10 cut-off."""
        return self.posterior.sample(count, np.random.default_rng(seed))

    def mean_counts(self) -> np.ndarray:
        """Return the posterior mean of the expected count in each bin."""
        amplitudes, cutoffs = self.posterior.axes.values()
        templates = build_count_templates(tuple(self.bin_edges), *self.settings.log10_m_wdm_range)
        density = self.posterior.density
        return 10**amplitudes @ density @ templates.counts[np.searchsorted(templates.cutoffs, cutoffs)] / density.sum()

    def __str__(self) -> str:
        low, high = self.bin_edges[[0, -1]]
        lines = [f"{self.name}: {self.counts.sum()} subhalos of {low:.3g} to {high:.3g} M☉"]
        if (host := self.subhalos) and host.host_mass:
            name = "Host" if host.host is None else f"Host {host.host}"
            aperture = "" if host.radius is None else f", counted within {host.radius:.0f} kpc"
            lines.append(f"{name}: {host.host_mass:.3g} M☉{aperture}")
        if self.resolution is not None and low > self.settings.bin_edges[0]:
            lines.append(f"The catalogue resolves {self.resolution:.3g} M☉, so lower bins are left out")
        lines.append(f"Counts: {' '.join(map(str, self.counts))} ({self.settings.likelihood} likelihood)")
        lines.append(f"Goodness: {self.goodness}")
        lines += [f"{name} {summary}" for name, summary in self.summaries.items()]
        return "\n".join(filter(None, [*lines, self.reason, self.caution]))

    def to_dict(self) -> dict[str, Any]:
        """Return the counts, goodness of fit and posterior summaries, as `--json` prints them."""
        host = self.subhalos or Subhalos(np.empty(0))
        return {
            "name": self.name,
            "host": {"id": host.host, "mass": host.host_mass, "radius_kpc": host.radius},
            "likelihood": self.settings.likelihood,
            "counts": self.counts.tolist(),
            "bin_edges": self.bin_edges.tolist(),
            "resolution": self.resolution,
            "goodness": asdict(self.goodness),
            "good": self.goodness.is_acceptable,
            "reason": self.reason,
            "caution": self.caution,
            **{name: summary.to_dict() for name, summary in self.summaries.items()},
        }

    def to_table(self) -> Any:
        """Return an astropy table of each bin's edges (M☉), count and fitted count."""
        from astropy.table import Table

        low, high = self.bin_edges[:-1], self.bin_edges[1:]
        columns = {"mass_low": low, "mass_high": high, "count": self.counts, "fitted": self.mean_counts()}
        return Table(columns, units={"mass_low": "Msun", "mass_high": "Msun"}, meta={"name": self.name})

    def write(self, path: StrPath, samples: int = 100, seed: int = 0, overwrite: bool = False) -> None:
        """Write the likelihood grid and `samples` posterior samples (none for a rejected fit) to an HDF5 file."""
        metadata = {"settings": self.settings.to_dict(), "seed": seed, **self.to_dict()}
        with create_hdf5(path, KIND, metadata, overwrite) as file:
            file["counts"], file["bin_edges"] = self.counts, self.bin_edges
            file["log_likelihood"] = self.posterior.log_density
            parameter_samples = self.sample(samples if self.goodness.is_acceptable else 0, seed).T
            for (name, grid), column in zip(self.posterior.axes.items(), parameter_samples, strict=True):
                file[f"grid/{name}"], file[f"samples/{name}"] = grid, column

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.galaxies.plots import plot_fit

        return plot_fit(self, **options)


def fit_counts(
    counts: ArrayLike, bin_edges: ArrayLike | None = None, settings: FitSettings | None = None
) -> MassFunctionFit:
    """Fit the mass function to binned subhalo counts.

    Args:
        counts: One non-negative integer per bin.
        bin_edges: Ascending masses in M☉; by default those of `settings`.
        settings: The likelihood, priors and bins; by default those of `fit`.

    Returns:
        The posterior and goodness of fit, as `fit` returns them.
    """
    settings = settings or FitSettings()
    bin_edges = settings.bin_edges if bin_edges is None else np.asarray(bin_edges, float)
    count_values = np.asarray(counts, float)
    if (
        bin_edges.ndim != 1
        or count_values.shape != (len(bin_edges) - 1,)
        or not np.all(np.diff(bin_edges, prepend=0) > 0)
    ):
        raise InputError("bin_edges must be ascending masses in M☉, one more than there are counts")
    if not np.all((count_values >= 0) & (count_values < 1e12) & (count_values == np.round(count_values))):
        raise InputError("counts must be non-negative integers; pass totals, not means over hosts")
    return MassFunctionFit(
        count_values.astype(np.int64), bin_edges, compute_count_posterior(count_values, bin_edges, settings), settings
    )


def _validate_mass_units(subhalos: Subhalos) -> None:
    if subhalos.host_mass is None and len(subhalos.masses) and subhalos.masses.max() < 1e4:
        raise InputError(f"{subhalos.name}: no mass is above 10,000; give masses in M☉, not their logarithms")
    if subhalos.masses.max(initial=0) > 1e17:
        raise InputError(f"{subhalos.name}: a mass is above 1e17; give masses in M☉")


def _apply_particle_mass(subhalos: Subhalos, settings: CatalogueFitSettings) -> Subhalos:
    if settings.particle_mass is None:
        return subhalos
    if not settings.min_particles:
        raise InputError("particle_mass has no effect with min_particles = 0; remove one")
    return replace(subhalos, particle_mass=settings.particle_mass)


def _select_fitted_bins(subhalos: Subhalos, settings: CatalogueFitSettings) -> tuple[np.ndarray, float | None]:
    """Return the edges of the resolved bins and the resolution limit (M☉). Raise if too few bins remain."""
    if subhalos.particle_mass is None and settings.min_particles and "min_particles" in settings.model_fields_set:
        raise InputError(f"{subhalos.name} states no particle mass for min_particles; set particle_mass")
    bin_edges, resolution = select_resolved_bins(subhalos, settings, settings.min_particles)
    if len(bin_edges) <= min(_MIN_BIN_COUNT, settings.bins):
        raise InputError(
            f"{subhalos.name} resolves only subhalos above {resolution:.3g} M☉, which leaves too few bins; "
            "raise log10_mass_range"
        )
    return bin_edges, resolution


@with_reserved_output
def fit(
    catalogue: StrPath | Subhalos | ArrayLike,
    output: StrPath | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    samples: int = 100,
    seed: int = 0,
    overwrite: bool = False,
) -> MassFunctionFit:
    """Fit the amplitude and the cut-off of one host's subhalo mass function.

    Args:
        catalogue: A Subfind or Rockstar catalogue, a table of masses, or an array of masses, in M☉.
        output: The HDF5 file to write the posterior grid and samples to.
        overrides: Host and fit settings, by key, as `--set` takes them.
        samples: The number of posterior samples to store.
        seed: The random seed.
        overwrite: Replace existing outputs.

    Returns:
        The posterior of log10 amplitude (dN/dln m at 1e8 M☉) and log10 cut-off (M☉), and the goodness of fit.
    """
    settings = CatalogueFitSettings.parse({}, overrides)
    if not 1 <= samples <= MAX_SAMPLES:
        raise InputError(f"samples is {samples}; it must be from 1 to {MAX_SAMPLES:,}")
    if output is not None:
        validate_output_path(output, overwrite)
    if isinstance(catalogue, str | PathLike):
        subhalos = read_subhalos(catalogue, settings)
    else:
        subhalos = catalogue if isinstance(catalogue, Subhalos) else Subhalos(np.asarray(catalogue))
    _validate_mass_units(subhalos)
    subhalos = _apply_particle_mass(subhalos, settings)
    bin_edges, resolution = _select_fitted_bins(subhalos, settings)
    counts = np.histogram(subhalos.masses, bin_edges)[0]
    result = replace(fit_counts(counts, bin_edges, settings), subhalos=subhalos, resolution=resolution)
    if output is not None:
        result.write(output, samples, seed, overwrite)
    return result
