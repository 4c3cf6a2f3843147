"""The result of fitting and scanning one lens, and its JSON and text forms. `export` has the other formats."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter

from halfmode.lensing.modelling.candidate_text import format_candidate
from halfmode.lensing.modelling.diagnostics import SUGGESTED_SETTINGS, FitStatus
from halfmode.lensing.modelling.mass import FIRST_MULTIPOLE, SMOOTH_PARAMETERS
from halfmode.lensing.modelling.scan_options import POWER_LAW_PROFILE
from halfmode.lensing.raytracing.lens import Lens
from halfmode.runtime.checkpoint_store import JobResult
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.results import Plottable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Fits that were stored without `fixed_parameters` are recognised as having a fixed slope by this exact text.
FIXED_SLOPE_NOTE = "the counter-image is too faint to measure the slope, which is held at 2 with the scatter of lenses"
FIXED_SLOPE_KEY = "lens.gamma"
# The keys of `LensFit.derived`, and their units by astropy's names.
DERIVED_UNITS = {
    "einstein_mass": "solMass",
    "axis_ratio": None,
    "position_angle": "deg",
    "shear_strength": None,
    "shear_position_angle": "deg",
    "source_magnitude": "mag",
    "source_half_light_radius": "arcsec",
    "lens_magnitude": "mag",
    "lens_half_light_radius": "arcsec",
}
# The fields of `LensFit` that hold a serialised model. Each is stored as a group of that name, beside the images.
_STATE_FIELDS = "state", "subhalo_state"
_STATE_PREFIXES = tuple(f"{name}/" for name in _STATE_FIELDS)


@dataclass(frozen=True)
class Estimate:
    """A posterior mean and standard deviation."""

    mean: float
    std: float

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}} ± {self.std:{spec}}"

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.mean) and math.isfinite(self.std)


@dataclass(frozen=True)
class Covariance:
    """The posterior covariance `matrix` of the parameters `names`, as a list of rows."""

    names: list[str]
    matrix: list[list[float]]


@dataclass(frozen=True)
class Candidate:
    """A subhalo candidate: a spherical power law or truncated NFW halo, fitted with the main lens and the source.

    Attributes:
        x, y: The offset from the lens's centre in arcsec, along the column and row axes.
        place_error: The position error in arcsec: the errors of `x` and `y` added in quadrature.
        column, row: The pixel coordinates in the input file.
        score: The detection statistic, in σ.
        false_alarm_probability: The probability of at least this `score` anywhere in a halo-free lens.
        mass_within_1kpc: The projected mass in M☉, or None unless both redshifts are known.
        slope: The logarithmic slope of the 3-D density. For an NFW halo, that of the power law whose projected mass
            grows at the same rate at 1 kpc.
        expected_count: For a detection with a mass, each population's expected number of subhalos in the search area
            with at least this mass and slope.
        rejection_reason: Why the candidate cannot be a detection whatever its `score`, or None.
        alternatives: For a `score` that reaches the threshold, the Δ ln evidence of each explanation with no mass:
            `unlensed_light`, `dust`, `outlier_pixels`, a `mixture` of those, and `psf_error`.
        luminous: Whether the model has unlensed light at this position, which makes it a luminous satellite.
        profile: "power_law" or "nfw".
        m200, concentration: For an NFW halo, its mass in M☉ and its concentration before truncation. Otherwise None.
        redshift: The halo's redshift if it was fitted, or None.
        intervals68: For an NFW halo, the central 68% interval of `m200`, `concentration` and any `redshift`, whose
            posteriors are skewed.
        requested_position: The (x, y) at which the user asked for this fit, or None for a peak of the search.
        upper_limits95: For a requested position with no detection, the 95% upper limits in M☉ on `mass_within_1kpc`
            and `m200`.
    """

    x: float
    y: float
    place_error: float
    column: float
    row: float
    detected: bool
    delta_log_evidence: float
    score: float
    false_alarm_probability: float
    mass_within_1kpc: Estimate | None
    slope: Estimate
    expected_count: dict[str, float] = field(default_factory=dict)
    rejection_reason: str | None = None
    alternatives: dict[str, float] = field(default_factory=dict)
    luminous: bool = False
    profile: str = POWER_LAW_PROFILE
    m200: Estimate | None = None
    concentration: Estimate | None = None
    redshift: Estimate | None = None
    intervals68: dict[str, tuple[float, float]] = field(default_factory=dict)
    requested_position: tuple[float, float] | None = None
    upper_limits95: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class BandResult:
    """One band of a multi-band fit.

    Attributes:
        exclusion_reason: Why the band does not constrain the mass, or None.
        centre: The (x, y) of the mass in arcsec from this band's stated centre, along its columns and rows.
        chi2: The mean χ² per pixel on its arcs.
    """

    name: str
    exclusion_reason: str | None = None
    centre: tuple[float, float] | None = None
    chi2: float | None = None
    arc_snr: float | None = None
    counter_image_snr: float | None = None


@dataclass(frozen=True)
class ObservationMetadata:
    """The properties of the fitted observation.

    Attributes:
        pixel_scale: Arcsec per pixel.
        exposure: The exposure time in seconds.
        noise: The median noise of a pixel, in the observation's flux unit.
        origin: The (column, row) in the input file of the first pixel of the fit's images.
        reference_pixel: The (column, row) in the input file of x = y = 0. Its stored key is "zero".
        wcs: The FITS WCS header of the fit's images.
        unit: The flux unit of the fit's images, if it is known.
        sky_level: The fitted constant background of a pixel, which the `lens_light` image includes.
    """

    pixel_scale: float | None = None
    z_lens: float | None = None
    z_source: float | None = None
    instrument: str | None = None
    filter: str | None = None
    exposure: float | None = None
    zero_point: float | None = None
    noise: float | None = None
    origin: tuple[int, int] = (0, 0)
    reference_pixel: Annotated[tuple[float, float], Field(alias="zero")] = (0.0, 0.0)
    wcs: str | None = None
    unit: str | None = None
    sky_level: float | None = None

    def to_fit_coordinates(self, column: float, row: float) -> np.ndarray:
        """Convert pixel coordinates in the input file to the (x, y) in arcsec of the fit's parameters."""
        return np.subtract((column, row), self.reference_pixel) * self.pixel_scale

    @property
    def first_pixel_position(self) -> np.ndarray:
        """The (x, y) in arcsec of the centre of the first pixel of the fit's images."""
        return self.to_fit_coordinates(*self.origin)


@dataclass(frozen=True, repr=False)
class LensFit(Plottable):
    """The model of one lens and, after a scan, its subhalo candidates.

    After a detection, the parameters, derived quantities, images and exports are those of the model with the subhalos.

    Attributes:
        reason: Empty for a good fit. Otherwise the value of `status`, a colon and the details.
        facts: The observation's metadata.
        parameters: The mass parameters by lenstronomy's names. x and y are in arcsec from the user's centre, or from
            the image's centre if none was specified.
        quality: The fit's diagnostics, as `FitDiagnostics.to_dict` gives them.
        candidates: The subhalo candidates, best first, or None until the lens is scanned.
        images: The data and model images that docs/fit-results.md lists.
        state: The serialised smooth model, from which a scan or `lens infer` continues.
        fixed_parameters: The config keys, such as "lens.gamma", of the parameters that were not measured.
        covariance: The covariance of `parameters` in the Laplace approximation, or None.
        derived: The Einstein mass, shapes, magnitudes and sizes. A quantity that cannot be computed is None.
        smooth_parameters: After a detection, the parameters of the model without subhalos. Otherwise None.
        perturbers: lenstronomy's (model name, kwargs) of each mass component other than the main lens.
        perturber_redshifts: The redshift of each of `perturbers` if the model has two lens planes. Otherwise empty.
        subhalo_state: After a detection, the arrays in which the model with subhalos differs from `state`.
        traceback: The traceback of an unexpected exception that ended this fit, or None.
        fit_config: The settings that reproduce this fit, as `fit` accepts them. It is empty for the defaults.
        satellites: The `center_x`, `center_y`, `theta_E` and `gamma` of each satellite of the fit config.
        bands: The bands of a `multiband_group`. The first is the reference, whose frame and images this result has.
    """

    name: str
    reason: str
    facts: ObservationMetadata = field(default_factory=ObservationMetadata)
    notes: tuple[str, ...] = ()
    parameters: dict[str, Estimate] = field(default_factory=dict)
    magnification: Estimate | None = None
    quality: dict[str, float | None] = field(default_factory=dict)
    candidates: tuple[Candidate, ...] | None = None
    images: Mapping[str, Any] = field(default_factory=dict, compare=False)
    state: Mapping[str, Any] = field(default_factory=dict, compare=False)
    fixed_parameters: tuple[str, ...] = ()
    covariance: Covariance | None = None
    derived: dict[str, Estimate | None] = field(default_factory=lambda: dict.fromkeys(DERIVED_UNITS))
    smooth_parameters: dict[str, Estimate] | None = None
    perturbers: tuple[tuple[str, dict[str, float]], ...] = ()
    subhalo_state: Mapping[str, Any] = field(default_factory=dict, compare=False)
    traceback: str | None = None
    perturber_redshifts: tuple[float, ...] = ()
    fit_config: dict[str, Any] = field(default_factory=dict)
    satellites: tuple[dict[str, Estimate], ...] = ()
    bands: tuple[BandResult, ...] = ()

    @property
    def status(self) -> FitStatus:
        """The outcome of the fit, parsed from `reason`."""
        return FitStatus.from_reason(self.reason)

    @property
    def suggestion(self) -> str | None:
        """The settings that may help a fit of this status, or None for a good fit or an internal error."""
        return None if self.traceback else SUGGESTED_SETTINGS.get(self.status)

    @property
    def log_evidence_ratio(self) -> float | None:
        """ln evidence of the lensed model less that of an unlensed one, or None if they were not compared."""
        return self.quality.get("log_evidence_ratio")

    @property
    def good(self) -> bool:
        """Whether the fit passed every check."""
        return not self.reason

    @property
    def detections(self) -> list[Candidate]:
        """The candidates that are detected."""
        return [candidate for candidate in self.candidates or () if candidate.detected]

    def is_fixed(self, parameter_name: str) -> bool:
        """Return whether the main lens's `parameter_name`, such as "gamma", was fixed instead of measured."""
        config_name = re.sub(r"^(?:a|phi)([34]).*", r"a\1", parameter_name)  # fixing a_m fixes the whole multipole
        return f"lens.{config_name}" in self.fixed_parameters

    def format_parameter(self, parameter_name: str, spec: str) -> str:
        """Format a parameter as "mean ± std" with the format `spec`, or as "fixed at mean"."""
        estimate = self.parameters[parameter_name]
        return (
            f"fixed at {round(estimate.mean, 3 if estimate.std == 0 else 2):g}"
            if self.is_fixed(parameter_name)
            else format(estimate, spec)
        )

    def draw_samples(self, sample_count: int = 10_000, seed: int = 0) -> dict[str, np.ndarray]:
        """Sample the Gaussian posterior of `parameters`, with the derived quantities that follow from the mass.

        Args:
            sample_count: The number of samples.
            seed: The random seed.

        Returns:
            An array (sample_count,) for each name. A slope that the fit could not measure is drawn from the scatter
            among lenses, and a parameter that the config fixes is constant.
        """
        from halfmode.lensing.modelling.posterior import draw_samples

        return draw_samples(self, sample_count, seed)

    def to_lenstronomy(self) -> tuple[list[str], list[dict[str, float]]]:
        """Return lenstronomy's (lens_model_list, kwargs_lens) for the mass, on the pixel axes."""
        from halfmode.lensing.modelling.export.lenstronomy_mass import build_mass_kwargs

        if self.perturber_redshifts:
            raise InputError(
                f"{self.name!r} has a halo outside the lens plane; `to_lenstronomy_model` has its redshift"
            )
        return build_mass_kwargs(self)

    def to_lenstronomy_model(self, frame: str = "pixel") -> dict[str, Any]:
        """Return all that lenstronomy needs to render the model image: the mass, the light, the source and the frame.

        Args:
            frame: "pixel" for x and y along the columns and rows, or "sky" for x to the east and y to the north.

        Returns:
            `kwargs_data`, `kwargs_psf`, `kwargs_numerics` and `kwargs_model` for `class_creator.create_image_model`,
            `kwargs_params` for `ImageModel.image`, and `likelihood_mask`.
        """
        from halfmode.lensing.modelling.export.lenstronomy_model import build_lenstronomy_model

        return build_lenstronomy_model(self, frame)

    def write_coolest(self, output_directory: StrPath, overwrite: bool = False) -> Path:
        """Write the model as `coolest.json` and its FITS images in `output_directory`. Return the JSON file's path."""
        from halfmode.lensing.modelling.export.coolest import write_coolest

        return write_coolest(self, output_directory, overwrite)

    def write_fit_config(self, path: StrPath, overwrite: bool = False) -> None:
        """Write `fit_config` as a TOML file to edit, with the fitted parameters as comments."""
        from halfmode.lensing.modelling.export.fit_config_file import write_fit_config

        write_fit_config(self, path, overwrite)

    @property
    def lens(self) -> Lens:
        """The mass, with `.deflection(x, y)`."""
        from halfmode.lensing.modelling.export.lenstronomy_mass import build_lens

        return build_lens(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` output, which excludes the images, the states and the WCS header."""
        from halfmode.lensing.modelling.export.lenstronomy_mass import build_lenstronomy_summary

        summary = dataclasses.asdict(replace(self, images={}, state={}, subhalo_state={}))
        del summary["images"], summary["state"], summary["subhalo_state"], summary["perturbers"]
        del summary["perturber_redshifts"], summary["facts"]["wcs"]
        summary["facts"]["zero"] = summary["facts"].pop("reference_pixel")
        if self.candidates is None:
            del summary["candidates"]
        return {
            "name": self.name,
            "good": self.good,
            "status": str(self.status),
            "log_evidence_ratio": self.log_evidence_ratio,
            **summary,
            "reason": self.reason or None,
            "suggestion": self.suggestion,
            "fixed_parameters": list(self.fixed_parameters),
            "lenstronomy": build_lenstronomy_summary(self),
        }

    def to_fits(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the images, with their units and WCS, and tables of the parameters, curves and candidates."""
        from halfmode.lensing.modelling.export.fits_file import write_fits_file

        write_fits_file(self, path, overwrite)

    def __str__(self) -> str:
        name = self.name if self.name.isprintable() else repr(self.name)
        clauses = []
        if self.parameters:
            clauses.append(f"θ_E {self.format_parameter('theta_E', '.3f')}″, γ {self.format_parameter('gamma', '.2f')}")
        clauses.append("good" if self.good else f"NOT GOOD ({self.reason})")
        if self.candidates is not None and self.good and not self.detections:
            clauses.append("no subhalo detected")
        lines = [f"{name}: {', '.join(clauses)}"]
        if self.suggestion and self.status is not FitStatus.UNREADABLE:
            lines.append(f"  may help: {self.suggestion}")
        if len(self.bands) > 1:
            lines.append(f"  bands: {', '.join(repr(band.name) for band in self.bands if not band.exclusion_reason)}")
        for satellite in self.satellites:
            x, y = satellite["center_x"].mean, satellite["center_y"].mean
            lines.append(f"  satellite at ({x:+.2f}″, {y:+.2f}″): θ_E {satellite['theta_E']:.3f}″")
        if smooth := self.smooth_parameters:
            slope_text = "" if self.is_fixed("gamma") else f", γ {smooth['gamma']:.2f}"
            lines.append(f"  without subhalos: θ_E {smooth['theta_E']:.3f}″{slope_text}")
        lines += [line for candidate in self.candidates or () for line in format_candidate(candidate)]
        return "\n".join(lines)

    def entry(self) -> JobResult:
        """Serialise this fit as a JSON summary and named arrays."""
        states = {f"{name}/{key}": array for name in _STATE_FIELDS for key, array in getattr(self, name).items()}
        summary = _JSON_ADAPTER.dump_json(self, exclude={"images", *_STATE_FIELDS}, by_alias=True)
        return JobResult(summary.decode(), {**self.images, **states})

    @classmethod
    def of_entry(cls, entry: JobResult) -> LensFit:
        """Deserialise the result of `LensFit.entry`."""
        fit = _JSON_ADAPTER.validate_json(entry.summary)
        arrays: dict[str, Any] = {name: {} for name in ("images", *_STATE_FIELDS)}
        for path, array in entry.arrays.items():
            field_name, _, key = path.partition("/") if path.startswith(_STATE_PREFIXES) else ("images", "", path)
            arrays[field_name][key] = array
        if FIXED_SLOPE_NOTE in fit.notes and not fit.is_fixed("gamma"):
            fit = replace(fit, fixed_parameters=(*fit.fixed_parameters, FIXED_SLOPE_KEY))
        return replace(fit, **arrays)

    def plot_corner(self, names: Sequence[str] | None = None) -> "Figure":  # noqa: UP037 (as for `plot`)
        """Plot the posterior of each pair of the parameters `names`; by default, of the power law and the shear.

        Parameters that the fit config fixes have no posterior, and are omitted.
        """
        from halfmode.lensing.modelling.plots import plot_corner

        if constant_names := {name for name, estimate in self.parameters.items() if estimate.std == 0}:
            names = [name for name in names or SMOOTH_PARAMETERS[:FIRST_MULTIPOLE] if name not in constant_names]
            if not names:
                raise InputError(f"the fit config of {self.name} fixes every parameter of the corner plot")
        return plot_corner(self, names)

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.lensing.modelling.plots import plot_lens_fit

        return plot_lens_fit(self, **options)


_JSON_ADAPTER = TypeAdapter(LensFit)
