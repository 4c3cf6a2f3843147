"""`halfmode galaxy predict`: each galaxy's subhalo mass function, for assumed particle masses.

Each image is resampled to the model's pixel grid and unit, and rejected if it is outside the training distribution.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from halfmode.galaxies.counts.likelihoods import AMPLITUDE, CUTOFF, compute_expected_counts
from halfmode.galaxies.images.camera import ImageSpecification
from halfmode.galaxies.images.lens_light import LensGalaxy
from halfmode.galaxies.images.observed import GalaxyEntry
from halfmode.galaxies.predictor.inputs import prepare_inputs
from halfmode.galaxies.predictor.model import GalaxyModel, load_model
from halfmode.galaxies.results import GalaxyResult
from halfmode.inference.devices import set_torch_threads
from halfmode.inference.grid_posterior import ONE_SIGMA
from halfmode.physics.mass_function import compute_count_per_log_mass
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import create_hdf5
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath, validate_output_path
from halfmode.runtime.progress import log, report_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "galaxy prediction"
SURFACE_DENSITY = "log10_surface_density"
SAMPLE_COUNT, MAX_PARTICLE_MASSES = 2000, 100
# The 95% band, the 68% band and the median, in ascending order.
BAND_LEVELS = (0.025, (1 - ONE_SIGMA) / 2, 0.5, (1 + ONE_SIGMA) / 2, 0.975)
_RANGE_TOLERANCE = 1.1

ImageInput = StrPath | GalaxyEntry | LensGalaxy


@dataclass(frozen=True)
class Prediction:
    """The prediction for one image.

    `draws` (particle masses, samples, 2) holds log10 amplitude and log10 cut-off. `image` is the network's input, cut
    out around `centre`, a (column, row) of the input file, and NaN beyond `radius_kpc`. `surface_density` (particle
    masses, 2) is the result of `GalaxyModel.predict_surface_density`, if the model has one.
    """

    name: str
    centre: tuple[float, float]
    image: np.ndarray
    filled_fraction: float
    draws: np.ndarray
    radius_kpc: float = math.inf
    surface_density: np.ndarray | None = None


def compute_mass_function_bands(masses: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the `BAND_LEVELS` quantiles (levels, ..., masses) of dN/dln m, from `samples` (..., samples, 2)."""
    return np.quantile(
        compute_count_per_log_mass(masses, 10 ** samples[..., :1], 10 ** samples[..., 1:]), BAND_LEVELS, axis=-2
    )


def _summarise_samples(values: np.ndarray) -> dict[str, Any]:
    low95, low68, median, high68, high95 = np.quantile(values, BAND_LEVELS).tolist()
    statistics = {"mean": float(values.mean()), "std": float(values.std()), "median": median}
    return {**statistics, "interval68": [low68, high68], "interval95": [low95, high95]}


@dataclass(frozen=True, repr=False)
class Predictions(GalaxyResult):
    """The predictions for several images and particle masses.

    `baseline` holds the samples of the image-free flow. `refused` holds the failure reason of each rejected image.
    """

    galaxies: Sequence[Prediction]
    baseline: np.ndarray
    wdm_kev: np.ndarray
    bin_edges: np.ndarray
    optics: ImageSpecification
    stand_in: bool
    refused: Sequence[str] = ()
    notes: Sequence[str] = ()
    is_catalogue_rendered: bool = False

    @property
    def masses(self) -> np.ndarray:
        """The geometric bin centres, in M☉, at which the bands are tabulated."""
        return np.sqrt(self.bin_edges[1:] * self.bin_edges[:-1])

    def _iterate_records(self) -> Iterator[dict[str, Any]]:
        """Yield the summary statistics of each pair of image and particle mass."""
        for galaxy in self.galaxies:
            for index, (particle_mass, samples) in enumerate(zip(self.wdm_kev.tolist(), galaxy.draws, strict=True)):
                density = None
                if galaxy.surface_density is not None:
                    density = dict(zip(("mean", "std"), galaxy.surface_density[index].tolist(), strict=True))
                yield {
                    "name": galaxy.name,
                    "wdm_kev": particle_mass if math.isfinite(particle_mass) else "inf",
                    "centre": list(galaxy.centre),
                    "filled_share": galaxy.filled_fraction,
                    "radius_kpc": galaxy.radius_kpc if math.isfinite(galaxy.radius_kpc) else None,
                    SURFACE_DENSITY: density,
                    AMPLITUDE: _summarise_samples(samples[:, 0]),
                    CUTOFF: _summarise_samples(samples[:, 1]),
                    "subhalos": _summarise_samples(compute_expected_counts(self.bin_edges[[0, -1]], samples)[:, 0]),
                    "dn_dlnm": compute_mass_function_bands(self.masses, samples).tolist(),
                }

    def to_dict(self) -> dict[str, Any]:
        """Return the summary statistics and mass-function bands, as `--json` prints them."""
        return {
            "label": self.label,
            "masses": self.masses.tolist(),
            "band_levels": list(BAND_LEVELS),
            "predictions": list(self._iterate_records()),
            "refused": list(self.refused),
            "notes": list(self.notes),
        }

    @property
    def heading(self) -> str:
        return f"Expected subhalos of {self.bin_edges[0]:.3g} to {self.bin_edges[-1]:.3g} M☉{self.label_suffix}"

    @property
    def remarks(self) -> list[str]:
        return [*self.notes, *(f"Refused: {reason}" for reason in self.refused)]

    def rows(self) -> list[list[str]]:
        """Return rows of formatted text: image name, particle mass, subhalo count, amplitude and cut-off."""
        return [
            [
                prediction["name"],
                f"{float(prediction['wdm_kev']):.3g}",
                "{:.0f} (68%: {:.0f} to {:.0f})".format(
                    prediction["subhalos"]["median"], *prediction["subhalos"]["interval68"]
                ),
                *(f"{prediction[name]['median']:.2f} ± {prediction[name]['std']:.2f}" for name in (AMPLITUDE, CUTOFF)),
            ]
            for prediction in self._iterate_records()
        ]

    def __str__(self) -> str:
        lines = []
        for row, record in zip(self.rows(), self._iterate_records(), strict=True):
            name, particle_mass, count, amplitude, cutoff = row
            line = f"{name} at {particle_mass} keV: {count}; {AMPLITUDE} = {amplitude}, {CUTOFF} = {cutoff}"
            if density := record[SURFACE_DENSITY]:
                line += f", log10 Σ = {density['mean']:.2f} ± {density['std']:.2f}"
            lines.append(line + (f" (from {record['radius_kpc']:.3g} kpc)" if record["radius_kpc"] else ""))
        return "\n".join([self.heading, *lines, *self.remarks])

    def to_table(self) -> Any:
        """Return an astropy table of dN/dln m, with a row for each image, particle mass and subhalo mass."""
        from astropy.table import Table

        rows = [
            (prediction["name"], float(prediction["wdm_kev"]), mass, *band)
            for prediction in self._iterate_records()
            for mass, band in zip(self.masses, np.transpose(prediction["dn_dlnm"]), strict=True)
        ]
        names = "name", "wdm_kev", "mass", "low95", "low68", "median", "high68", "high95"
        return Table(rows=rows, names=names, units={"wdm_kev": "keV", "mass": "Msun"}, meta={"label": self.label})

    def write(self, path: StrPath, record: dict[str, Any], overwrite: bool = False) -> None:
        """Write the samples and mass-function bands to an HDF5 file, with `record` added to its metadata."""
        metadata = {**record, "label": self.label, "refused": list(self.refused), "notes": list(self.notes)}
        samples = np.stack([galaxy.draws for galaxy in self.galaxies])
        with create_hdf5(path, KIND, metadata, overwrite) as file:
            file["names"] = [galaxy.name.encode(errors="replace") for galaxy in self.galaxies]
            file["wdm_kev"], file["masses"], file["band_levels"] = self.wdm_kev, self.masses, BAND_LEVELS
            file[f"samples/{AMPLITUDE}"], file[f"samples/{CUTOFF}"] = np.moveaxis(samples, -1, 0)
            file["radius_kpc"] = [galaxy.radius_kpc for galaxy in self.galaxies]
            if self.galaxies[0].surface_density is not None:
                file[SURFACE_DENSITY] = [galaxy.surface_density for galaxy in self.galaxies]
            file["dn_dlnm"] = [
                np.moveaxis(compute_mass_function_bands(self.masses, image_samples), 0, 1) for image_samples in samples
            ]

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.galaxies.plots import plot_predictions

        return plot_predictions(self, **options)


def _validate_particle_masses(wdm_kev: ArrayLike, model: GalaxyModel) -> tuple[np.ndarray, list[str]]:
    """Return `wdm_kev` as an array, and a note for each mass that will be clamped to the training range.

    A mass beyond the range by more than `_RANGE_TOLERANCE` is an error. There is no upper limit if the range extends
    above 15 keV, which is indistinguishable from cold dark matter.
    """
    masses = np.atleast_1d(np.asarray(wdm_kev, float))
    min_kev, max_kev = model.known.wdm_kev
    if masses.ndim != 1 or not 1 <= len(masses) <= MAX_PARTICLE_MASSES:
        raise InputError(f"wdm_kev has shape {masses.shape}; it must be a list of 1 to {MAX_PARTICLE_MASSES} masses")
    max_accepted_kev = math.inf if max_kev > 15 else max_kev * _RANGE_TOLERANCE
    notes: list[str] = []
    for mass in masses:
        if not model.known.inverse_wdm[1]:
            if math.isfinite(mass):
                raise InputError(f"wdm_kev is {mass:g}; the model was trained on cold dark matter only, which is inf")
            continue
        if not min_kev / _RANGE_TOLERANCE <= mass <= max_accepted_kev:
            raise InputError(f"wdm_kev is {mass:g}; the model's training range is {min_kev:.3g} to {max_kev:.3g} keV")
        if (clamped := np.clip(mass, min_kev, max_kev)) != mass:
            notes.append(f"{mass:g} keV is taken as {clamped:.3g} keV, the end of the model's range.")
    return masses, notes


def _apply_entry_overrides(source: ImageInput, overrides: dict[str, Any]) -> GalaxyEntry | LensGalaxy:
    if not isinstance(source, LensGalaxy):
        return replace(source if isinstance(source, GalaxyEntry) else GalaxyEntry(source), **overrides)
    if unused_keys := sorted(overrides.keys() - {"band", "zero_point"}):
        raise InputError(f"{unused_keys[0]} does not apply to lens fits, which take only band and zero_point")
    GalaxyEntry(source.name, **overrides)  # validates the values
    return replace(source, **overrides)


def _predict_galaxy(
    model: GalaxyModel, source: GalaxyEntry | LensGalaxy, particle_masses: np.ndarray, seed: int
) -> list[Prediction]:
    views, predictions = prepare_inputs(model, source), []
    for view, summary in zip(views, model.summarise(np.stack([view.pixels for view in views])), strict=True):
        summaries = np.tile(summary, (len(particle_masses), 1))
        samples = model.sample(summaries, particle_masses, SAMPLE_COUNT, np.random.default_rng(seed))
        density = model.predict_surface_density(summaries, particle_masses) if model.projected_radius_kpc else None
        predictions.append(
            Prediction(view.name, view.centre, view.pixels, view.filled_fraction, samples, view.radius_kpc, density)
        )
    return predictions


def _describe_model(model: GalaxyModel) -> list[str]:
    """Return the notes on the training sample, and the definition of Σ if the model predicts it."""
    if model.projected_radius_kpc is None:
        return []
    return [
        f"Σ is dN/dln m per kpc² within a projected {model.projected_radius_kpc:g} kpc at z = "
        f"{model.known.redshift[1]:g}, extrapolated to a bound mass of 1e8 M☉, before any suppression.",
        f"The model was trained on {' '.join(model.notes)}",
    ]


@with_reserved_output
def predict(
    model: StrPath | GalaxyModel,
    images: ImageInput | Iterable[ImageInput],
    wdm_kev: ArrayLike = math.inf,
    output: StrPath | None = None,
    *,
    seed: int = 0,
    threads: int | None = None,
    overwrite: bool = False,
    **entry_overrides: Any,
) -> Predictions:
    """Predict each galaxy's subhalo mass function from its image.

    An unreadable or out-of-distribution image is reported and skipped. It is an error if all images are skipped.

    Args:
        model: A model, its directory, or the name of a built-in model such as "tng100".
        images: FITS files, `GalaxyEntry`s, or the `LensGalaxy`s from `halfmode.wdm.lens_galaxies.read_lens_galaxies`.
        wdm_kev: The particle masses to assume, in keV as DREAMS labels them; by default cold dark matter.
        output: The HDF5 file to write the samples to.
        seed: The random seed.
        threads: The number of threads; by default one per core.
        overwrite: Replace existing outputs.
        **entry_overrides: Fields of `GalaxyEntry`, such as `redshift`, applied to all images.

    Returns:
        Samples of log10 amplitude and log10 cut-off (M☉), for each image and particle mass.
    """
    if output is not None:
        validate_output_path(output, overwrite)
    galaxy_model = load_model(model)
    particle_masses, notes = _validate_particle_masses(wdm_kev, galaxy_model)
    sources = [images] if isinstance(images, str | PathLike | GalaxyEntry | LensGalaxy) else list(images)
    predictions, failure_reasons = [], []
    with set_torch_threads(threads), report_progress("Predicting", len(sources)) as update_progress:
        for completed_count, source in enumerate(sources, 1):
            entry = _apply_entry_overrides(source, entry_overrides)
            try:
                predictions += _predict_galaxy(galaxy_model, entry, particle_masses, seed)
            except InputError as error:
                failure_reasons.append(str(error))
            update_progress(completed_count)
        if not predictions:
            raise InputError("\n".join(failure_reasons) or "no image was given")
        baseline = galaxy_model.sample(None, particle_masses, SAMPLE_COUNT, np.random.default_rng(seed))
    if failure_reasons:
        log.warning("%d of %d images were refused", len(failure_reasons), len(sources))
    bin_edges = galaxy_model.fit_settings.bin_edges
    result = Predictions(
        predictions,
        baseline,
        particle_masses,
        bin_edges,
        galaxy_model.optics,
        galaxy_model.stand_in,
        failure_reasons,
        [*notes, *_describe_model(galaxy_model)],
        galaxy_model.is_catalogue_rendered,
    )
    if output is not None:
        result.write(output, {"model": galaxy_model.card["weights_sha256"], "seed": seed}, overwrite)
    return result
