"""A trained galaxy model: loading, training ranges, and sampling from its flows."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from halfmode.galaxies.counts.likelihoods import FitSettings
from halfmode.galaxies.images.camera import ImageSpecification
from halfmode.galaxies.predictor.dataset import list_bands
from halfmode.galaxies.predictor.network import Architecture, FlowHead, Predictor
from halfmode.galaxies.results import CATALOGUE_RENDERING_NOTICE, MOCK_DATA_NOTICE, GalaxyResult
from halfmode.inference.devices import set_torch_threads
from halfmode.inference.model_store import CARD_FILENAME, find_model_directory, load_weights, read_card
from halfmode.physics.mass_function import compute_expected_count
from halfmode.runtime.errors import InputError
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "galaxy model"
BUILTIN_MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
_PIXELS_PER_BATCH, _SAMPLES_PER_BATCH = 2**20, 2**14

Range = tuple[float, float]


class ApertureRanges(Settings):
    """The ranges of the flux, and of the flux-weighted mean radius in kpc, within `radius_kpc`."""

    radius_kpc: float
    light: Range
    mean_radius: Range


class TrainingRanges(Settings):
    """The (minimum, maximum) of each property of the training galaxies.

    `noise` (RMS per pixel) and `light` (total flux) are measured on the training images, in the images' unit, and
    `half_light_radius` in kpc. The last two span the central 99% of the galaxies. Older models have no radius.
    `redshift` is that of the simulated hosts, whereas `ImageSpecification.redshift` is that at which they were
    imaged. `apertures` lists the radii at which training images were truncated.
    """

    host_mass: Range
    host_radius: Range
    redshift: Range
    inverse_wdm: Range
    noise: Range
    light: Range
    half_light_radius: Range | None = None
    apertures: tuple[ApertureRanges, ...] = ()

    @property
    def wdm_kev(self) -> Range:
        """The range of particle masses, in keV."""
        min_inverse_wdm, max_inverse_wdm = self.inverse_wdm
        return 1 / max(max_inverse_wdm, 1e-300), 1 / max(min_inverse_wdm, 1e-300)


@dataclass(frozen=True, repr=False)
class GalaxyModel(GalaxyResult):
    """A trained predictor of log10 amplitude and log10 cut-off mass. Particle masses are in keV, as DREAMS labels them.

    `folder` is the model directory, `card` the contents of model.json, `optics` the specification of the training
    images, and `known` the training ranges.
    """

    folder: Path
    card: Mapping[str, Any]
    network: Predictor
    optics: ImageSpecification
    fit_settings: FitSettings
    known: TrainingRanges

    @property
    def stand_in(self) -> bool:
        return self.card["label"] == MOCK_DATA_NOTICE

    @property
    def is_catalogue_rendered(self) -> bool:
        return self.card["label"] == CATALOGUE_RENDERING_NOTICE

    @property
    def bands(self) -> list[str]:
        return list_bands(self.card)

    @property
    def extra_optics(self) -> list[ImageSpecification]:
        """The specifications of the bands after the first."""
        return [ImageSpecification.parse(optics) for optics in self.card.get("extra_optics", ())]

    @property
    def notes(self) -> list[str]:
        """Sentences that describe the training sample of a model of a cosmological box."""
        return self.card.get("notes", [])

    @property
    def projected_radius_kpc(self) -> float | None:
        """The aperture of the projected abundance, or None if the model does not predict it."""
        return self.card.get("projected_radius_kpc")

    @property
    def recipe(self) -> str:
        return self.card["request"]["recipe"]

    @torch.no_grad()
    def summarise(self, images: np.ndarray) -> np.ndarray:
        """Encode `images` (N, [bands,] pixels, pixels), which must match `optics`, as summaries (N, summary).

        If the model has `known.apertures`, images may be NaN beyond one of them, and in bands after the first.
        """
        size = self.optics.pixels
        shape = (len(self.bands), size, size) if self.extra_optics else (size, size)
        if images.shape[1:] != shape or (np.isinf(images) if self.known.apertures else ~np.isfinite(images)).any():
            shape_text = ", ".join(map(str, shape))
            raise InputError(f"this model takes finite images of shape (N, {shape_text}), not {images.shape}")
        pixels = torch.from_numpy(np.array(images, np.float32, order="C"))
        batches = pixels.split(max(_PIXELS_PER_BATCH // size**2, 1))
        return torch.cat([self.network.with_image.summarise_images(batch) for batch in batches]).numpy()

    def conditioned(self, summaries: np.ndarray | None, inverse_wdm: ArrayLike) -> tuple[FlowHead, torch.Tensor]:
        """Return the flow head and its context vectors. With `summaries` None, the head is the image-free baseline."""
        head = self.network.baseline if summaries is None else self.network.with_image
        if summaries is None:
            summaries = np.zeros((np.size(inverse_wdm), head.architecture.summary), np.float32)
        inverse_masses = np.broadcast_to(inverse_wdm, len(summaries)).astype(np.float32)
        return head, head.build_context(torch.as_tensor(summaries), torch.as_tensor(inverse_masses))

    def sample(
        self, summaries: np.ndarray | None, wdm_kev: ArrayLike, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw samples (N, count, 2), for one particle mass or for one mass per summary.

        `wdm_kev` is clamped to the training range, and the samples to the prior bounds of the fit.
        """
        head, contexts = self.conditioned(summaries, self._clip_inverse_mass(wdm_kev))
        base_samples = torch.as_tensor(rng.standard_normal((len(contexts), count, 2), np.float32))
        batch_size = max(_SAMPLES_PER_BATCH // count, 1)
        with set_torch_threads(1):  # the flow's operations are too small to parallelise
            samples = list(
                map(head.flow.transform, base_samples.split(batch_size), contexts.split(batch_size), strict=True)
            )
        return np.clip(torch.cat(samples).numpy().astype(float), *self.fit_settings.prior_bounds)

    def _clip_inverse_mass(self, wdm_kev: ArrayLike) -> np.ndarray:
        if not np.all(np.greater(wdm_kev, 0)):
            raise InputError(f"wdm_kev must be positive, not {np.min(wdm_kev):g}; inf is cold dark matter")
        return np.clip(np.divide(1, wdm_kev), *self.known.inverse_wdm)

    @torch.no_grad()
    def predict_surface_density(self, summaries: np.ndarray | None, wdm_kev: ArrayLike) -> np.ndarray:
        """Return the mean and the standard deviation (N, 2) of log10 Σ within `projected_radius_kpc`.

        Σ is dN/dln m per kpc² at a bound mass of 1e8 M☉, before warm dark matter's suppression. It is extrapolated from
        the model's mass range with the mass function's fixed slope.
        """
        head, contexts = self.conditioned(summaries, self._clip_inverse_mass(wdm_kev))
        if head.projected is None or self.projected_radius_kpc is None:
            raise InputError(f"{self.folder} predicts no projected abundance; train it on a cosmological box")
        log_mean, log_std = (values.double().numpy() for values in head.projected(contexts))
        min_mass, max_mass = self.fit_settings.bin_edges[[0, -1]]
        count_per_density = np.pi * self.projected_radius_kpc**2 * compute_expected_count(min_mass, max_mass, 1.0)
        return np.stack([log_mean - np.log(count_per_density), log_std], -1) / np.log(10)

    def to_dict(self) -> dict[str, Any]:
        """Return the training ranges and history, as `--json` prints them."""
        return {
            "folder": str(self.folder),
            "label": self.label,
            "recipe": self.recipe,
            "galaxies": {name: len(fingerprints) for name, fingerprints in self.card["galaxies"].items()},
            "optics": self.optics.to_dict(),
            "bands": self.bands,
            "notes": self.notes,
            "known": self.known.to_dict(),
            "stages": self.card["stages"],
            **{key: self.card[key] for key in ("credit", "cross_validation") if key in self.card},
        }

    def __str__(self) -> str:
        galaxy_counts, ranges = self.to_dict()["galaxies"], self.known
        dark_matter = "{:.3g} to {:.3g} keV".format(*ranges.wdm_kev) if ranges.inverse_wdm[1] else "cold dark matter"
        lines = [
            f"Galaxy model{self.label_suffix}, {self.recipe} recipe: "
            f"{galaxy_counts['train']} training and {galaxy_counts['validation']} validation galaxies",
            f"Trained on hosts of {ranges.host_mass[0]:.2g} to {ranges.host_mass[1]:.2g} M☉ "
            f"at z = {ranges.redshift[1]:g}, "
            f"and {dark_matter}, in {', '.join(self.bands)}",
            *self.notes,
        ]
        for name, stage in self.card["stages"].items():
            cost_text = f"{stage['views']:,} views in {stage['seconds']:.0f} s"
            best_loss = min(loss for _, loss in stage["validations"])
            lines.append(f"{name}: best validation loss {best_loss:.3f}, {cost_text}")
        return "\n".join(lines)

    def to_table(self) -> Any:
        """Return an astropy table of the validation losses of each training stage."""
        from astropy.table import Table

        rows = [(name, *point) for name, stage in self.card["stages"].items() for point in stage["validations"]]
        return Table(rows=rows, names=("stage", "views", "validation_loss"), meta={"label": self.label})

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.galaxies.plots import plot_training

        return plot_training(self, **options)


def load_model(model: StrPath | GalaxyModel) -> GalaxyModel:
    """Load a galaxy model. There is no default model.

    Args:
        model: A model, its directory, or the name of a built-in model such as "stand-in".

    Returns:
        The model, with its training ranges and image specification.
    """
    if isinstance(model, GalaxyModel):
        return model
    directory = find_model_directory(model, BUILTIN_MODEL_DIRECTORY)
    card, origin = read_card(directory, KIND), str(directory / CARD_FILENAME)
    with translate_read_errors(directory / CARD_FILENAME, "a galaxy model's card"):
        specification = ImageSpecification.parse(card["optics"], origin=origin)
        training_ranges = TrainingRanges.parse(card["known"], origin=origin)
        fit_settings = FitSettings.parse(card["fit"], origin=origin)
        with torch.random.fork_rng(devices=[]):  # the initial weights are overwritten, so need no seed
            architecture, band_count = Architecture.parse(card["architecture"], origin=origin), len(list_bands(card))
            network = Predictor(
                architecture, fit_settings, specification.pixels, band_count, "projected_radius_kpc" in card
            )
    load_weights(network, directory, card)
    return GalaxyModel(directory, card, network, specification, fit_settings, training_ranges)
