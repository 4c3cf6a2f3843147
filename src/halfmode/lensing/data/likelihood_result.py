"""`LensResult`: per-lens likelihood ratios on a parameter grid, their joint posterior, and their HDF5 file.

The module also holds two tests that qualify a result: whether the lenses show substructure, and whether a trained
model is informative. It does not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from scipy.special import logsumexp

from halfmode.inference.coverage import ValueWithError
from halfmode.inference.grid_posterior import (
    GridPosterior,
    PosteriorSummary,
    SharedSystematics,
    compute_moments,
    compute_trapezoid_weights,
)
from halfmode.lensing.data.misspecification import find_misspecification
from halfmode.physics.mass_function import SURFACE_DENSITY_KEY
from halfmode.runtime.file_format import create_hdf5, open_hdf5, read_metadata
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.results import Plottable, format_truncation_notice

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.figure import Figure

KIND = "lens result"
SLOPE_KEY = "gamma"
NO_SUBSTRUCTURE_STATUS = "no substructure"
MISSPECIFIED_STATUS = "misspecified"
# A slope is reported only if the Bayes factor for substructure is at least e³ ≈ 20.
MIN_SUBSTRUCTURE_LOG_EVIDENCE = 3.0
# In nats per image. Below this, the posterior of 100 lenses is hardly narrower than the prior.
MIN_INFORMATION_GAIN = 0.01
UNINFORMATIVE_MODEL_WARNING = (
    "The model has learnt nothing of use: its information gain over the prior is negligible, so do not rely on its "
    "posteriors. Train it for longer, or on lenses with a stronger signal."
)
# Points per axis of the interpolated posterior, by parameter count.
REFINED_GRID_POINTS = {1: 1001, 2: 121}
MAX_LISTED_LENSES = 10
_LEAVE_ONE_OUT_BATCH_SIZE = 500


def compute_substructure_log_evidence(prior: GridPosterior, substructure: np.ndarray) -> np.ndarray:
    """Compute ln p(lenses | halos) / p(lenses | no halos), marginalised over the slope that the lenses share.

    `substructure` (…, slopes) holds that ln ratio at each slope of the `prior`'s grid.
    """
    prior_mass = prior.compute_marginal(SLOPE_KEY) * compute_trapezoid_weights(prior.axes[SLOPE_KEY])
    return logsumexp(substructure, -1, b=prior_mass)


def is_information_negligible(information: ValueWithError) -> bool:
    """Test whether a model's information gain, in nats per image, is too small to use.

    The margin is three standard errors because a model card's score is optimistic: it is measured on the images to
    which the bias correction was fitted.
    """
    return information.value <= max(3 * information.error, MIN_INFORMATION_GAIN)


@dataclass(frozen=True, repr=False)
class LensResult(Plottable):
    """The likelihood ratios of a set of lenses, and their joint posterior.

    Attributes:
        axes: The grid of each inferred parameter, by config key.
        log_prior: (grid…), up to a constant.
        log_ratio: (lenses, grid…), each lens's ln likelihood ratio, with any systematics marginalised for it alone.
        names: The name of each lens.
        reasons: Why each lens is flagged, or "". Flagged lenses are excluded from the joint posterior.
        on_features_alone: (lenses,), true if a lens is flagged only as an outlier in the network's embedding.
        known: Each lens's redshifts, Einstein radius and any fit diagnostics, or NaN.
        record: Metadata. Its `calibrated_on` is the effective calibration size for a network's measured bias.
        previews: The first few lenses as network inputs. They are not stored.
        simulated: Simulations matched to `previews`, if they were requested. They are not stored.
        substructure: (lenses, slopes), ln p(image | halos of that slope) / p(image | no halos), if the model gives it.
        shared: The ln ratios at each node of the systematics that all lenses share. The joint posterior sums these
            over lenses before it marginalises the systematics.
    """

    axes: Mapping[str, np.ndarray]
    log_prior: np.ndarray
    log_ratio: np.ndarray
    names: list[str]
    reasons: list[str]
    on_features_alone: np.ndarray
    known: Mapping[str, np.ndarray]
    record: Mapping[str, Any]
    previews: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 0)))
    simulated: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 0)))
    substructure: np.ndarray | None = None
    shared: SharedSystematics | None = None

    @cached_property
    def flagged(self) -> np.ndarray:
        """(lenses,) mask of the lenses that are excluded from the joint posterior."""
        return np.array([bool(reason) for reason in self.reasons])

    @cached_property
    def prior(self) -> GridPosterior:
        """The model's prior on `axes`."""
        return GridPosterior(self.axes, self.log_prior)

    @cached_property
    def log_evidence(self) -> float | None:
        """The ln Bayes factor for substructure against none in the unflagged lenses, if the model gives one."""
        if self.substructure is None:
            return self.record.get("log_evidence")  # the population likelihood gives only the joint value
        summed_log_ratio = self.substructure[~self.flagged].sum(0, dtype=float)
        return float(compute_substructure_log_evidence(self.prior, summed_log_ratio))

    @cached_property
    def log_evidence_by_lens(self) -> np.ndarray:
        """Each lens's ln Bayes factor for substructure. NaN for a flagged lens, or if `substructure` is None."""
        if self.substructure is None:
            return np.full(len(self.names), np.nan)
        return np.where(self.flagged, np.nan, compute_substructure_log_evidence(self.prior, self.substructure))

    @property
    def no_substructure(self) -> bool:
        """Whether `log_evidence` is too low to report a slope, jointly or for any single lens."""
        return (
            SLOPE_KEY in self.axes
            and self.log_evidence is not None
            and self.log_evidence < MIN_SUBSTRUCTURE_LOG_EVIDENCE
        )

    @cached_property
    def misspecification(self) -> str | None:
        """The misspecification test that the unflagged lenses fail as a set, as text, or None if they pass all."""
        valid_mask = ~self.flagged
        diagnostics = {key: values[valid_mask] for key, values in self.known.items()}
        log_likelihood = self.log_likelihood(valid_mask)
        return find_misspecification(self.record["sample_p_value"], diagnostics, self.axes, log_likelihood)

    @property
    def is_withheld(self) -> bool:
        """Whether `misspecification` rules out a result: one from lens fits, or one that includes the abundance.

        Both measure the power in the residuals, to which any unmodelled structure adds.
        """
        return (self.shared is not None or SURFACE_DENSITY_KEY in self.axes) and self.misspecification is not None

    @property
    def measured(self) -> list[str]:
        """The names of the parameters that are reported."""
        if self.is_withheld:
            return []
        return [name for name in self.axes if not (name == SLOPE_KEY and self.no_substructure)]

    def _summarise_posterior(self, posterior: GridPosterior) -> dict[str, PosteriorSummary]:
        status = MISSPECIFIED_STATUS if self.is_withheld else NO_SUBSTRUCTURE_STATUS
        return {
            name: summary if name in self.measured else PosteriorSummary.create_unmeasured(status)
            for name, summary in posterior.summarise().items()
        }

    @cached_property
    def _systematics(self) -> SharedSystematics:
        return self.shared or SharedSystematics({}, self.log_ratio, self.record.get("calibrated_on", np.inf))

    def log_likelihood(self, used: np.ndarray) -> np.ndarray:
        """Compute the joint ln likelihood (grid…) of the lenses in the boolean mask `used`."""
        log_ratio = self._systematics.log_ratio
        summed_log_ratio = log_ratio.sum(0, dtype=float, where=used.reshape(-1, *[1] * (log_ratio.ndim - 1)))
        return self._systematics.marginalise(summed_log_ratio * self._systematics.compute_weight(used.sum()))

    def _compute_joint_posterior(self, lens_mask: np.ndarray) -> GridPosterior:
        return GridPosterior(self.axes, self.log_likelihood(lens_mask) + self.log_prior)

    def _compute_refined_posterior(self, lens_mask: np.ndarray) -> GridPosterior:
        return self._compute_joint_posterior(lens_mask).refine_around_peak(REFINED_GRID_POINTS[len(self.axes)])

    @cached_property
    def posterior(self) -> GridPosterior:
        """The joint posterior of the unflagged lenses, conditional on their having halos."""
        return self._compute_refined_posterior(~self.flagged)

    @cached_property
    def combined(self) -> dict[str, PosteriorSummary]:
        """The summary of each parameter's marginal in `posterior`."""
        return self._summarise_posterior(self.posterior)

    @cached_property
    def combined_with_unusual(self) -> dict[str, PosteriorSummary] | None:
        """As `combined`, with the embedding outliers included, since substructure also shifts the embedding."""
        if not (self.on_features_alone.any() and self.measured):
            return None
        return self._summarise_posterior(self._compute_refined_posterior(~self.flagged | self.on_features_alone))

    def lens(self, number: int) -> GridPosterior:
        """Return the posterior from the single lens at index `number`."""
        return GridPosterior(self.axes, self.log_ratio[number] + self.log_prior)

    @cached_property
    def shifts(self) -> dict[str, np.ndarray]:
        """Each lens's influence on each parameter: the joint mean minus the mean with that lens left out.

        NaN for a flagged lens, and for a parameter that is not `measured`.
        """
        lens_indices = np.flatnonzero(~self.flagged)
        # With few lenses, leaving one out can move the posterior outside the bounds of the refined grid.
        axes = self.axes if len(lens_indices) < 50 else self.posterior.axes
        bounds = {name: (grid[0], grid[-1]) for name, grid in axes.items()}
        joint_log_density = self._compute_joint_posterior(~self.flagged).log_density
        point_count = REFINED_GRID_POINTS[len(self.axes)] // 3
        shifts = {name: np.full(len(self.names), np.nan) for name in self.axes}
        for batch_indices in np.array_split(lens_indices, -(-len(lens_indices) // _LEAVE_ONE_OUT_BATCH_SIZE)):
            leave_one_out = self._compute_leave_one_out_log_posteriors(batch_indices, joint_log_density)
            log_densities = np.concatenate([[joint_log_density], leave_one_out])
            posteriors = GridPosterior(self.axes, log_densities).refine(point_count, bounds)
            for name in self.measured:
                means = compute_moments(posteriors.axes[name], posteriors.compute_marginal(name))[0]
                shifts[name][batch_indices] = means[0] - means[1:]
        return shifts

    def _compute_leave_one_out_log_posteriors(self, indices: np.ndarray, joint_log_density: np.ndarray) -> np.ndarray:
        """Compute (indices, grid…): `joint_log_density` with each lens of `indices` left out in turn."""
        weight = self._systematics.compute_weight((~self.flagged).sum())
        if self.shared is None:
            return joint_log_density - weight * self.log_ratio[indices]
        summed_log_ratio = self.shared.log_ratio[~self.flagged].sum(0, dtype=float)
        log_likelihoods = [
            self.shared.marginalise((summed_log_ratio - log_ratio) * weight)
            for log_ratio in self.shared.log_ratio[indices]
        ]
        return np.array(log_likelihoods) + self.log_prior

    def to_dict(self) -> dict[str, Any]:
        """Return the values that `lens infer --json` prints."""
        lens_rows = []
        for index, (name, reason) in enumerate(zip(self.names, self.reasons, strict=True)):
            row: dict[str, Any] = {"name": name, "flagged": bool(reason), "reason": reason or None}
            if not reason:
                row |= _serialise_summaries(self._summarise_posterior(self.lens(index)))
                row["shift"] = {key: _to_json_number(values[index]) for key, values in self.shifts.items()}
                row["log_evidence"] = _to_json_number(self.log_evidence_by_lens[index])
            lens_rows.append(row)
        with_outliers = self.combined_with_unusual
        return {
            "combined": _serialise_summaries(self.combined),
            "combined_with_unusual": None if with_outliers is None else _serialise_summaries(with_outliers),
            "log_evidence": self.log_evidence,
            "sample_p_value": self.record["sample_p_value"],
            "misspecification": self.misspecification,
            "model": self.record["model"],
            "learnt_nothing": self.record.get("learnt_nothing"),
            "lenses": lens_rows,
        }

    def to_table(self) -> "Table":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Return an astropy table with one row for each lens."""
        from astropy.table import Table

        table = Table({"name": self.names, "flagged": self.flagged, "reason": self.reasons})
        lens_posteriors = GridPosterior(self.axes, self.log_ratio + self.log_prior)
        for name, grid in self.axes.items():
            is_missing = self.flagged | (name not in self.measured)
            mean, std = np.where(is_missing, np.nan, compute_moments(grid, lens_posteriors.compute_marginal(name)))
            table[f"{name}_mean"], table[f"{name}_std"], table[f"{name}_shift"] = mean, std, self.shifts[name]
        if self.substructure is not None:
            table["log_evidence"] = self.log_evidence_by_lens
        return table

    def _format_evidence_line(self) -> str:
        if self.log_evidence is None:
            return (
                "Caution: this model does not test for substructure, so it reports a slope even for lenses with no "
                "halos. Retrain it to add the test."
            )
        line = f"ln evidence for substructure against none: {self.log_evidence:.1f}"
        if self.no_substructure:
            return (
                f"{line}, and a slope needs {MIN_SUBSTRUCTURE_LOG_EVIDENCE:g}. "
                "Any halos here are too weak for this model to see."
            )
        return line

    @property
    def headline(self) -> str:
        """The joint result and its warnings, as text."""
        lens_count = int((~self.flagged).sum())
        lines = [f"{name} {summary}" for name, summary in self.combined.items()]
        if self.is_withheld:
            lines = [f"No result: {self.misspecification}."]
        lines.append(f"from {lens_count:,} of {len(self.names):,} lenses, with the model {self.record['model']}")
        if self.record.get("learnt_nothing"):
            lines.append(UNINFORMATIVE_MODEL_WARNING)
        if "observations" in self.record:
            lines.append(f"Each lens's likelihood is from its own fit ({self.record['observations']}).")
        if SLOPE_KEY in self.axes and not self.is_withheld:
            lines.append(self._format_evidence_line())
        if self.combined_with_unusual:
            summaries = ", ".join(f"{name} {summary}" for name, summary in self.combined_with_unusual.items())
            lines.append(f"With the {self.on_features_alone.sum()} flagged on features alone: {summaries}")
        if self.misspecification and not self.is_withheld:
            lines.append(f"Caution: {self.misspecification}, so this result may be biased.")
        return "\n".join(lines)

    def __str__(self) -> str:
        return "\n".join([self.headline, *format_flagged_lenses(self.names, self.reasons)])

    def save(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the HDF5 file that `load_result` reads."""
        status = {name: summary.status for name, summary in self.combined.items()}
        metadata = {**self.record, "parameters": list(self.axes), "status": status, "log_evidence": self.log_evidence}
        with create_hdf5(path, KIND, metadata, overwrite) as file:
            if self.substructure is not None:
                file["substructure"] = self.substructure
            if self.shared is not None:
                file["shared/log_ratio"] = self.shared.log_ratio
                file["shared"].attrs["calibrated_on"] = self.shared.effective_calibration_size
                file["shared"].create_group("nodes", track_order=True).update(self.shared.nodes)
            for group, columns in (("grid", self.axes), ("known", self.known)):
                for name, values in columns.items():
                    file[f"{group}/{name}"] = values
            file["log_prior"] = self.log_prior
            file["log_ratio"] = self.log_ratio
            file["flagged"] = self.flagged
            file["on_features_alone"] = self.on_features_alone
            file.create_dataset("names", data=self.names, dtype=h5py.string_dtype())
            file.create_dataset("reasons", data=self.reasons, dtype=h5py.string_dtype())

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.lensing.data.plots import plot_posteriors

        return plot_posteriors(self, **options)


def _serialise_summaries(summaries: Mapping[str, PosteriorSummary]) -> dict[str, Any]:
    return {name: summary.to_dict() for name, summary in summaries.items()}


def _to_json_number(value: float) -> float | None:
    """Convert NaN, which JSON lacks, to None."""
    return None if np.isnan(value) else float(value)


def format_flagged_lenses(names: list[str], reasons: list[str]) -> list[str]:
    """Format one line for each of the first `MAX_LISTED_LENSES` flagged lenses, and a count of any others."""
    flagged_lenses = [(name, reason) for name, reason in zip(names, reasons, strict=True) if reason]
    # Control characters in a name are escaped, so that it cannot move the terminal's cursor or inject a line.
    lines = [
        f"Left out {name if name.isprintable() else repr(name)}: {reason}"
        for name, reason in flagged_lenses[:MAX_LISTED_LENSES]
    ]
    return lines + format_truncation_notice(len(flagged_lenses), MAX_LISTED_LENSES)


def load_result(path: StrPath) -> LensResult:
    """Read a result that `infer` wrote.

    Args:
        path: The HDF5 file.

    Returns:
        Each lens's likelihood ratio, and their joint posterior.
    """
    with open_hdf5(path, KIND) as file:
        metadata = read_metadata(file)
        return LensResult(
            axes={name: file["grid"][name][:] for name in metadata["parameters"]},
            log_prior=file["log_prior"][:],
            log_ratio=file["log_ratio"][:],
            names=list(file["names"].asstr()[:]),
            reasons=list(file["reasons"].asstr()[:]),
            on_features_alone=file["on_features_alone"][:],
            known={name: values[:] for name, values in file["known"].items()},
            record=metadata,
            substructure=file["substructure"][:] if "substructure" in file else None,
            shared=_read_systematics(file["shared"]) if "shared" in file else None,
        )


def _read_systematics(group: h5py.Group) -> SharedSystematics:
    nodes = {name: values[:] for name, values in group["nodes"].items()}
    return SharedSystematics(nodes, group["log_ratio"][:], float(group.attrs["calibrated_on"]))
