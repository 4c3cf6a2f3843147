"""`halfmode galaxy check`: scores of both flows on held-out galaxies, and of a control with shuffled images."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pqm import pqm_chi2
from scipy.stats import poisson

from halfmode.galaxies.predictor.dataset import GalaxyDataset, PosteriorSamples, open_dataset
from halfmode.galaxies.predictor.model import GalaxyModel, load_model
from halfmode.galaxies.predictor.network import FlowHead
from halfmode.galaxies.results import GalaxyResult
from halfmode.inference.coverage import ValueWithError, estimate_with_bootstrap
from halfmode.inference.devices import set_torch_threads
from halfmode.runtime.errors import InputError
from halfmode.runtime.file_format import find_differing_keys
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.progress import report_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SAMPLE_COUNT, PQM_REFERENCE_COUNT = 500, 100
COVERAGE_LEVELS = (0.68, 0.95)
_MARGINAL_SAMPLE_COUNT = 250

IMAGE_FLOW, BASELINE_FLOW = "with_image", "without_image"
FLOWS = IMAGE_FLOW, BASELINE_FLOW, "shuffled_image"
MIN_HELD_OUT_GALAXIES = 2
_COVERAGE_TARGETS = {
    "count": "the total count",
    "amplitude": "the true amplitude",
    "truth": "true amplitude and cut-off",
}
SCORE_TITLES = {
    "log_probability": "Log-probability of the counts (nats)",
    "gain": "Gain over the baseline (nats)",
    **{
        f"{target}_coverage{100 * level:.0f}": f"{level:.0%} coverage of {description}"
        for target, description in _COVERAGE_TARGETS.items()
        for level in COVERAGE_LEVELS
    },
    "count_scatter": "Scatter of the total count (dex)",
    "projected_log_probability": "Log-probability of the projected count",
    "rmse": "Median RMSE, paired draws (dex)",
    "rmse_of_means": "Median RMSE of the means (dex)",
    "pqmass_chi2": "Mean PQMass χ²",
}
PQM_DESCRIPTION = (
    f"PQMass uses {SAMPLE_COUNT} draws a side and {PQM_REFERENCE_COUNT} reference points, so equal distributions "
    f"give {PQM_REFERENCE_COUNT - 1} ± {np.sqrt(2 * (PQM_REFERENCE_COUNT - 1)):.0f}; its value grows with the draws."
)


@dataclass(frozen=True)
class ScoringTargets:
    """The targets of `compute_scores`, one row per image. `reference_samples` use the model's own likelihood."""

    counts: np.ndarray
    poisson_posterior: PosteriorSamples
    reference_samples: np.ndarray
    true_parameters: np.ndarray
    projected_counts: np.ndarray | None = None


@contextmanager
def _set_global_seed(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator, which pqm uses, and restore its state on exit."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


@torch.no_grad()
def compute_scores(
    head: FlowHead, contexts: torch.Tensor, targets: ScoringTargets, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each score of `head` as an array with one value per row of `contexts`.

    A `*_level` score is the credible level of the smallest region that contains the target. It is uniformly
    distributed if the flow is calibrated.
    """
    base_samples = torch.as_tensor(rng.standard_normal((len(contexts), SAMPLE_COUNT, 2), np.float32))
    flow_samples = head.flow.transform(base_samples, contexts)
    posterior_samples, log_evidence = (
        torch.as_tensor(array) for array in (targets.poisson_posterior.samples, targets.poisson_posterior.log_evidence)
    )
    log_probability = head.compute_log_marginal(
        contexts,
        flow_samples[:, :_MARGINAL_SAMPLE_COUNT],
        posterior_samples[:, :_MARGINAL_SAMPLE_COUNT],
        torch.as_tensor(targets.counts),
        log_evidence,
    )
    expected_totals = head.likelihood.compute_log_expected_counts(flow_samples).exp().sum(-1).numpy()
    differences = flow_samples.numpy() - targets.reference_samples
    with _set_global_seed(int(rng.integers(2**32))):
        chi2 = [
            pqm_chi2(*pair, PQM_REFERENCE_COUNT)
            for pair in zip(flow_samples.numpy(), targets.reference_samples, strict=True)
        ]
    scores = {
        "log_probability": log_probability.numpy(),
        **compute_count_scores(targets.counts.sum(1), expected_totals, rng),
        "rmse": np.sqrt((differences**2).mean((1, 2))),
        "rmse_of_means": np.sqrt((differences.mean(1) ** 2).mean(1)),
        # pqm returns inf if its p-value underflows. The χ² of its contingency table is at most the total sample count.
        "pqmass_chi2": np.minimum(chi2, 2 * SAMPLE_COUNT),
    }
    if head.projected is not None and targets.projected_counts is not None and targets.projected_counts.size:
        projected_counts = torch.as_tensor(targets.projected_counts)
        scores["projected_log_probability"] = head.projected.compute_log_probability(contexts, projected_counts).numpy()
    if np.isfinite(targets.true_parameters).all():
        true_parameters = torch.as_tensor(targets.true_parameters, dtype=torch.float32)[:, None]
        log_density = head.flow.log_prob(torch.cat([true_parameters, flow_samples], 1), contexts)
        scores["truth_level"] = (log_density[:, 1:] > log_density[:, :1]).double().mean(1).numpy()
        scores["amplitude_level"] = abs(
            2 * (flow_samples[..., 0] < true_parameters[..., 0]).double().mean(1).numpy() - 1
        )
    return scores


def compute_count_scores(
    total_counts: np.ndarray, expected_totals: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Score `total_counts` (N,) against predictive samples of their means, `expected_totals` (N, samples).

    `count_level` is the level of the central interval bounded by each count, randomised as counts are discrete.
    `count_error` is log10 of the count over the predicted median; a count of 0 is taken as 0.5.
    """
    lower_tail = poisson.cdf(total_counts[:, None] - 1, expected_totals).mean(1)
    point_mass = poisson.pmf(total_counts[:, None], expected_totals).mean(1)
    return {
        "count_level": abs(2 * (lower_tail + rng.random(len(total_counts)) * point_mass) - 1),
        "count_error": np.log10(np.maximum(total_counts, 0.5) / np.median(expected_totals, 1)),
    }


@dataclass(frozen=True, repr=False)
class GalaxyCheck(GalaxyResult):
    """The scores of each of `FLOWS` on held-out galaxies.

    `scores[flow][name]` has a bootstrap error. `per_image[flow][name]` has shape (galaxies, views). `galaxies` holds
    indices into the dataset.
    """

    scores: Mapping[str, Mapping[str, ValueWithError]]
    per_image: Mapping[str, Mapping[str, np.ndarray]]
    galaxies: np.ndarray
    split: str
    recipe: str
    stand_in: bool
    is_catalogue_rendered: bool = False

    @property
    def heading(self) -> str:
        view_count = self.per_image[IMAGE_FLOW]["rmse"].shape[1]
        return (
            f"{len(self.galaxies)} {self.split} galaxies{self.label_suffix} × {view_count} views, {self.recipe} recipe"
        )

    @property
    def verdict(self) -> str:
        """A text summary of the image's log-probability gain and of the coverage."""
        gain = self.scores[IMAGE_FLOW]["gain"]
        effect = "improves" if gain.value > 0 else "worsens"
        if abs(gain.value) <= 2 * gain.error:
            effect = "does not measurably change"
        caution = (
            " These galaxies selected the checkpoint, so the scores are optimistic."
            if self.split == "validation"
            else ""
        )
        return f"The image {effect} the prediction: {gain:+.3f} nats per galaxy. {self._coverage_text}{caution}"

    @property
    def _coverage_text(self) -> str:
        coverage = self.scores[IMAGE_FLOW]["count_coverage68"].value
        z_score = abs(coverage - 0.68) / np.sqrt(0.68 * 0.32 / len(self.galaxies))
        assessment = "within sampling error" if z_score <= 2 else f"which is {z_score:.1f}σ off"
        return f"Its 68% intervals hold {coverage:.0%} of the counts, {assessment}."

    def rows(self) -> list[list[str]]:
        """Return a row of formatted text for each score: its title, and a cell for each of `FLOWS`."""
        rows = []
        for name, title in SCORE_TITLES.items():
            if name in self.scores[IMAGE_FLOW]:
                number_format = ".0f" if name == "pqmass_chi2" else ".3f"
                rows.append([title, *(format(self.scores[flow][name], number_format) for flow in FLOWS)])
        return rows

    def __str__(self) -> str:
        table = [["", *(flow.replace("_", " ") for flow in FLOWS)], *self.rows()]
        lines = [f"{title:<44}" + "".join(f"{cell:>18}" for cell in cells) for title, *cells in table]
        return "\n".join(
            [self.heading, *lines, f"Errors are from a bootstrap over galaxies. {PQM_DESCRIPTION}", self.verdict]
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the scores and their errors, as `--json` prints them."""
        return {
            "label": self.label,
            "recipe": self.recipe,
            "split": self.split,
            "galaxies": len(self.galaxies),
            "pqmass": {"draws": SAMPLE_COUNT, "references": PQM_REFERENCE_COUNT},
            **{flow: {name: asdict(score) for name, score in self.scores[flow].items()} for flow in FLOWS},
        }

    def to_table(self) -> Any:
        """Return an astropy table with a row for each flow and score."""
        from astropy.table import Table

        rows = [(flow, name, score.value, score.error) for flow in FLOWS for name, score in self.scores[flow].items()]
        return Table(rows=rows, names=("flow", "score", "value", "error"), meta={"heading": self.heading})

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.galaxies.plots import plot_check

        return plot_check(self, **options)


def select_held_out_galaxies(model: GalaxyModel, dataset: GalaxyDataset) -> tuple[str, np.ndarray]:
    """Return a split name and galaxy indices: those unused in training, or else the model's validation galaxies."""
    if differing_keys := find_differing_keys(model.optics.to_dict(), dataset.optics.to_dict()):
        raise InputError(f"{dataset.path} differs from the model's training images in {', '.join(differing_keys)}")
    if model.bands != dataset.bands:
        raise InputError(f"{dataset.path} has the bands {dataset.bands}, but the model reads {model.bands}")
    if model.projected_radius_kpc not in (None, dataset.record["suite"].get("projected_radius_kpc")) and (
        dataset.projected_counts.size
    ):
        raise InputError(f"{dataset.path} has another box.projected_radius_kpc than the model's")
    if not np.array_equal(model.fit_settings.bin_edges, dataset.fit_settings.bin_edges):
        raise InputError(f"{dataset.path} has other mass bins than the model's; build it with the same settings")
    is_training, is_validation = (
        np.isin(dataset.fingerprints, model.card["galaxies"][name]) for name in ("train", "validation")
    )
    for split, mask in (("test", ~is_training & ~is_validation), ("validation", is_validation)):
        if mask.sum() >= MIN_HELD_OUT_GALAXIES:
            return split, np.flatnonzero(mask)
    raise InputError(
        f"{dataset.path} has fewer than {MIN_HELD_OUT_GALAXIES} galaxies that the model did not train on; "
        "build more, or use another --seed"
    )


def _compute_per_image_scores(
    model: GalaxyModel, dataset: GalaxyDataset, galaxy_indices: np.ndarray, summaries: np.ndarray, seed: int
) -> dict[str, dict[str, np.ndarray]]:
    """Return `scores[flow][name]` of shape (galaxies, views). The baseline has one view per galaxy."""
    counts, view_count, settings = dataset.counts[galaxy_indices], dataset.views, model.fit_settings
    # A cyclic permutation, so that no galaxy is paired with its own image.
    order = np.random.default_rng([seed, 0, 0, 10]).permutation(len(galaxy_indices))
    shuffled_indices = np.roll(order, 1)[np.argsort(order)]
    poisson_posterior = PosteriorSamples.from_counts(counts, settings, "poisson", SAMPLE_COUNT, seed)
    reference_samples = PosteriorSamples.from_counts(
        counts, settings, settings.likelihood, SAMPLE_COUNT, seed + 1
    ).samples
    galaxy_scores: dict[str, list[dict[str, np.ndarray]]] = {flow: [] for flow in FLOWS}
    with report_progress("Checking", len(galaxy_indices)) as update_progress:
        for index, galaxy_index in enumerate(galaxy_indices):
            for flow, flow_summaries in zip(
                FLOWS, (summaries[index], None, summaries[shuffled_indices[index]]), strict=True
            ):
                rows = np.full(1 if flow_summaries is None else view_count, index)
                posterior_samples = PosteriorSamples(
                    poisson_posterior.samples[rows], poisson_posterior.log_evidence[rows]
                )
                targets = ScoringTargets(
                    counts[rows],
                    posterior_samples,
                    reference_samples[rows],
                    dataset.truth[galaxy_indices[rows]],
                    dataset.projected_counts[galaxy_indices[rows]],
                )
                head, contexts = model.conditioned(flow_summaries, dataset.parameters["inverse_wdm"][galaxy_index])
                galaxy_scores[flow].append(
                    compute_scores(head, contexts, targets, np.random.default_rng([seed, index, 0, 11]))
                )
            update_progress(index + 1)
    return {
        flow: {name: np.stack([scores[name] for scores in rows]) for name in rows[0]}
        for flow, rows in galaxy_scores.items()
    }


def _summarise_scores(
    per_image_scores: Mapping[str, np.ndarray], baseline_log_probability: np.ndarray, seed: int
) -> dict[str, ValueWithError]:
    """Aggregate one flow's per-image scores, with errors from a bootstrap over galaxies."""

    def estimate_over_galaxies(
        values: np.ndarray, statistic: Callable[[np.ndarray], float] = np.mean
    ) -> ValueWithError:
        return estimate_with_bootstrap(values, np.arange(len(values)), np.random.default_rng(seed), statistic)

    return {
        "log_probability": estimate_over_galaxies(per_image_scores["log_probability"]),
        "gain": estimate_over_galaxies(per_image_scores["log_probability"] - baseline_log_probability),
        **{
            f"{target}_coverage{100 * level:.0f}": estimate_over_galaxies(per_image_scores[f"{target}_level"] <= level)
            for target in _COVERAGE_TARGETS
            for level in COVERAGE_LEVELS
            if f"{target}_level" in per_image_scores
        },
        **{name: estimate_over_galaxies(per_image_scores[name], np.median) for name in ("rmse", "rmse_of_means")},
        "count_scatter": estimate_over_galaxies(per_image_scores["count_error"], np.std),
        **{
            name: estimate_over_galaxies(per_image_scores[name])
            for name in ("pqmass_chi2", "projected_log_probability")
            if name in per_image_scores
        },
    }


def check(
    model: StrPath | GalaxyModel, data: StrPath | GalaxyDataset, *, seed: int = 0, threads: int | None = None
) -> GalaxyCheck:
    """Score a model on galaxies that it was not trained on.

    Args:
        model: A model, its directory, or the name of a built-in model such as "stand-in".
        data: A dataset from `build`, or its file.
        seed: The random seed.
        threads: The number of threads; by default one per core.

    Returns:
        Log-probabilities (nats), coverage and RMSE (dex): with the image, without it, and with shuffled images.
    """
    galaxy_model = load_model(model)
    dataset = data if isinstance(data, GalaxyDataset) else open_dataset(data)
    split, galaxy_indices = select_held_out_galaxies(galaxy_model, dataset)
    with set_torch_threads(threads):
        summaries = np.stack([galaxy_model.summarise(dataset.images(galaxy_index)) for galaxy_index in galaxy_indices])
    with set_torch_threads(1):  # the flow's operations are too small to parallelise
        per_image = _compute_per_image_scores(galaxy_model, dataset, galaxy_indices, summaries, seed)
    baseline = per_image[BASELINE_FLOW]["log_probability"]
    scores = {flow: _summarise_scores(values, baseline, seed) for flow, values in per_image.items()}
    return GalaxyCheck(
        scores,
        per_image,
        galaxy_indices,
        split,
        galaxy_model.recipe,
        galaxy_model.stand_in or dataset.stand_in,
        galaxy_model.is_catalogue_rendered or dataset.is_catalogue_rendered,
    )
