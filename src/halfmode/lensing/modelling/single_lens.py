"""The fit of one lens, converted to a `LensFit` in the units and pixel coordinates of its input."""

from dataclasses import dataclass, replace

import numpy as np

from halfmode.imaging.observation import NANOJANSKY_AB_MAGNITUDE, Observation
from halfmode.lensing.data.inputs import LensInput, ObservedLens
from halfmode.lensing.data.instruments import build_instrument_psf
from halfmode.lensing.modelling.configured_inputs import resolve_config
from halfmode.lensing.modelling.derived_quantities import compute_fit_window
from halfmode.lensing.modelling.diagnostics import NO_ARCS_REASON, FitStatus
from halfmode.lensing.modelling.export.text import escape_unprintable
from halfmode.lensing.modelling.fit_config import FitConfig
from halfmode.lensing.modelling.inversion import Inversion
from halfmode.lensing.modelling.model_results import add_model_results, render_calibrated_images
from halfmode.lensing.modelling.pipeline import FitTrial, fit_best_trial
from halfmode.lensing.modelling.point_sources import check_point_sources
from halfmode.lensing.modelling.preprocessing import compute_median_noise, extract_cutout
from halfmode.lensing.modelling.results import LensFit, ObservationMetadata
from halfmode.lensing.modelling.serialisation import restore_inversion, serialise_model
from halfmode.lensing.modelling.settings import SCAN
from halfmode.lensing.modelling.sky_frame import SkyFrame
from halfmode.physics.cosmology import compute_kpc_per_arcsec
from halfmode.runtime.errors import InputError

_CORRECTED_PSF_NOTE = "the PSF was corrected to fit the arcs; `quality` has its width factor, ellipticity and wings"
_ASSUMED_LENSING_NOTE = (
    "source.assume_lensed is set, so the status does not test the evidence against an unlensed model"
)
NUMERICAL_ERRORS = np.linalg.LinAlgError, FloatingPointError


@dataclass(frozen=True, eq=False)
class PreparedLens:
    """A lens that is ready to fit. `config` has no region file, and `empty_fit` is its result if it shows no arcs."""

    lens: ObservedLens
    psf: np.ndarray
    config: FitConfig
    empty_fit: LensFit

    def fit_trial(self) -> FitTrial | None:
        """Return the best trial, or None if no trial finds a lens."""
        lens, row = self.lens, self.lens.table_row
        return fit_best_trial(
            lens.observation, self.psf, lens.centre, row.theta_E, row.lens_light_subtracted, self.config
        )

    def build_result(self, trial: FitTrial | None) -> LensFit:
        """Convert `trial` to a `LensFit`."""
        return self.empty_fit if trial is None else _add_trial_results(self.empty_fit, self.lens, trial)

    def build_sky_frame(self) -> SkyFrame | None:
        """Linearise the WCS at the lens's centre, or return None if there is no WCS."""
        return SkyFrame.from_metadata(_add_pixel_coordinates(self.empty_fit.facts, self.lens, (0, 0)))

    def build_numerical_failure(self, error: Exception) -> LensFit:
        """Return the result of a fit that raised one of `NUMERICAL_ERRORS`."""
        return replace(self.empty_fit, reason=FitStatus.FAILED.format_reason(f"numerical error in the fit ({error})"))


def fit_lens_input(lens_input: LensInput, config: FitConfig | None = None) -> LensFit:
    """Read and fit one lens. Unreadable input and numerical errors are returned in `reason`, and are not raised."""
    if isinstance(prepared := prepare_lens(lens_input, config or FitConfig()), LensFit):
        return prepared
    try:
        return prepared.build_result(prepared.fit_trial())
    except NUMERICAL_ERRORS as error:
        return prepared.build_numerical_failure(error)


def prepare_lens(lens_input: LensInput, config: FitConfig) -> PreparedLens | LensFit:
    """Read and check one lens. If it cannot be fitted, return a `LensFit` with the reason."""
    try:
        lens = lens_input.read()
        psf, notes = _select_psf(lens.observation)
        config = resolve_config(config, lens)
    except InputError as error:
        reason = FitStatus.UNREADABLE.format_reason(escape_unprintable(str(error)))
        return LensFit(lens_input.name, reason, fit_config=config.to_minimal_dict())
    observation, table_row = lens.observation, lens.table_row
    metadata = ObservationMetadata(
        pixel_scale=observation.pixel_scale,
        z_lens=table_row.z_lens,
        z_source=table_row.z_source,
        instrument=observation.instrument,
        filter=observation.filter,
        exposure=observation.exposure,
        zero_point=observation.zero_point,
        unit=_get_flux_unit(lens),
    )
    notes += (_ASSUMED_LENSING_NOTE,) * config.source.assume_lensed
    empty_fit = LensFit(lens_input.name, NO_ARCS_REASON, metadata, notes)
    empty_fit = replace(empty_fit, fit_config=config.to_minimal_dict(), fixed_parameters=config.fixed_keys)
    if not (observation.usable & (observation.noise > 0)).any():
        reason = FitStatus.NO_DATA.format_reason("no unmasked pixel has both a finite value and a positive noise")
        return replace(empty_fit, reason=reason)
    prepared = PreparedLens(lens, psf, config, empty_fit)
    try:
        if not config.source.allow_unresolved and (reason := check_point_sources(observation, psf, lens.centre)):
            return replace(empty_fit, reason=reason)
    except NUMERICAL_ERRORS as error:
        return prepared.build_numerical_failure(error)
    return prepared


def _get_flux_unit(lens: ObservedLens) -> str | None:
    """Return the unit of the observation's pixels: nJy or e⁻/s if they were converted, or else that of its file."""
    if lens.observation.zero_point == NANOJANSKY_AB_MAGNITUDE:
        return "nJy"
    return "electron/s" if lens.observation.electron_rate == 1 else lens.table_row.unit


def _select_psf(observation: Observation) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return (the observation's PSF, no notes), or else (its instrument's built-in PSF, a note that says so)."""
    if observation.psf is not None:
        return observation.psf, ()
    if (psf_and_description := build_instrument_psf(observation)) is None:
        raise InputError(
            f"{observation.name} has no PSF, and none is built in for instrument={observation.instrument!r} and "
            f"filter={observation.filter!r}; set psf, or instrument and filter"
        )
    psf, description = psf_and_description
    return psf, (f"no PSF was given, so the fit used {description}",)


def _add_pixel_coordinates(
    metadata: ObservationMetadata, lens: ObservedLens, origin_index: tuple[int, int]
) -> ObservationMetadata:
    """Set the file coordinates and the WCS of images that start at `origin_index` (row, column) in the observation."""
    observation = lens.observation
    origin_column, origin_row = observation.origin
    first_row, first_column = origin_index
    centre_row, centre_column = lens.centre
    header = None
    if observation.wcs is not None:
        wcs = observation.wcs.celestial.deepcopy()
        wcs.wcs.crpix -= (first_column, first_row)
        header = wcs.to_header(relax=True).tostring()  # `relax` includes the SIP distortion
    return replace(
        metadata,
        origin=(origin_column + first_column, origin_row + first_row),
        reference_pixel=(origin_column + centre_column, origin_row + centre_row),
        wcs=header,
    )


def _add_trial_results(fit: LensFit, lens: ObservedLens, trial: FitTrial) -> LensFit:
    """Fill `fit` from `trial`. A fit with no arcs gets only the data and lens-light images."""
    observation, inversion = lens.observation, trial.model.inversion
    flux_unit, (rows, columns) = compute_median_noise(observation), compute_fit_window(inversion)
    origin_index = trial.origin_index[0] + rows.start, trial.origin_index[1] + columns.start
    images = render_calibrated_images(trial.model, flux_unit)
    data, noise = (
        extract_cutout(image, origin_index, images["used"].shape).astype(np.float32)
        for image in (observation.pixels, observation.noise)
    )
    metadata = replace(_add_pixel_coordinates(fit.facts, lens, origin_index), noise=flux_unit)
    fit = replace(fit, reason=trial.failure_reason, facts=metadata, quality=trial.diagnostics.to_dict())
    if fit.status is FitStatus.NO_ARCS:
        return replace(fit, images={"data": data, "lens_light": images["lens_light"]})
    if trial.model.psf_correction.any():
        fit = replace(fit, notes=(*fit.notes, _CORRECTED_PSF_NOTE))
    fit = replace(fit, images={"data": data, "noise": noise}, state=serialise_model(trial.model))
    return add_model_results(fit, trial.model, trial.marginalised_model, trial.diagnostics.chi2)


def restore_fit_inversion(fit: LensFit) -> Inversion:
    """Rebuild the inversion of `fit`, with a subhalo aperture of 1 kpc, or a fraction of θ_E if z_lens is unknown."""
    if fit.facts.z_lens is None:
        aperture = SCAN.aperture_in_einstein_radii * (fit.smooth_parameters or fit.parameters)["theta_E"].mean
    else:
        aperture = 1 / float(compute_kpc_per_arcsec(fit.facts.z_lens))
    return restore_inversion(fit.state, aperture)
