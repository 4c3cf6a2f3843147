"""Priors on each lens's Σ: from an image of its host if the galaxy model covers that host, else from the population."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.interpolate import CubicSpline

from halfmode.lensing.data.likelihood_result import LensResult
from halfmode.physics.mass_function import (
    compute_dreams_half_mode_mass,
    compute_dreams_label_kev,
    compute_half_mode_mass_from_inverse,
    compute_particle_kev,
)
from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import report_progress
from halfmode.runtime.tables import TableRow, read_rows
from halfmode.wdm.abundance_budget import ABUNDANCE_BUDGET
from halfmode.wdm.likelihood import DensityPriors
from halfmode.wdm.settings import LIMIT_SETTINGS
from halfmode.wdm.surface_density import (
    JointAnalysisSettings,
    compute_log10_density_per_amplitude,
    compute_log10_host_scalings,
    compute_matched_amplitude,
)

if TYPE_CHECKING:
    from halfmode.galaxies.predictor.model import GalaxyModel

# Optional columns of the host table, which describe its images.
_NUMERIC_COLUMNS = "zero_point", "pixel_scale", "psf_fwhm"
_PATH_COLUMNS = "psf", "mask"


@dataclass(frozen=True)
class Hosts:
    """Arrays with one value per lens: M200 in M☉, the redshift, and θ_E in arcsec."""

    mass: np.ndarray
    z: np.ndarray
    theta_E: np.ndarray

    @classmethod
    def from_result(cls, result: LensResult, rows: Mapping[int, TableRow]) -> Self:
        """Combine the masses in `rows`, by lens index, with the lenses' metadata. Missing values take defaults."""
        masses = np.full(len(result.names), LIMIT_SETTINGS.pivot_host_mass)
        masses[list(rows)] = [row.get_number("host_mass") for row in rows.values()]
        z = np.nan_to_num(result.known["z_lens"], nan=LIMIT_SETTINGS.pivot_redshift)
        theta_E = np.nan_to_num(result.known["lens.theta_E"], nan=LIMIT_SETTINGS.default_einstein_radius)
        return cls(masses, z, theta_E)

    def __getitem__(self, rows: np.ndarray) -> Hosts:
        return Hosts(self.mass[rows], self.z[rows], self.theta_E[rows])

    def clip_to_training_ranges(self, model: GalaxyModel) -> Hosts:
        """Return a copy with masses and redshifts clipped to the ranges on which `model` was trained."""
        return replace(self, mass=np.clip(self.mass, *model.known.host_mass), z=np.clip(self.z, *model.known.redshift))


def build_population_priors(settings: JointAnalysisSettings, hosts: Hosts, inverse_mass_count: int) -> DensityPriors:
    """Give every host the population prior, for a grid of `inverse_mass_count` values of 1/M."""
    shifts = compute_log10_host_scalings(
        settings, hosts.mass, hosts.z, LIMIT_SETTINGS.pivot_host_mass, LIMIT_SETTINGS.pivot_redshift
    )
    mean, std = np.zeros((2, len(shifts), inverse_mass_count))
    return DensityPriors(np.zeros(len(shifts), bool), mean, std, shifts)


def build_image_priors(
    settings: JointAnalysisSettings,
    model: GalaxyModel,
    embeddings: np.ndarray,
    hosts: Hosts,
    inverse_mass_grid: np.ndarray,
) -> DensityPriors:
    """Predict each host's log10 Σ on `inverse_mass_grid` (1/keV), from its image's `embeddings` (hosts, features).

    The lens and galaxy models are matched in half-mode mass, since DREAMS relates it to keV by a different formula.
    """
    if model.projected_radius_kpc is not None:
        return _build_projected_priors(settings, model, embeddings, hosts, inverse_mass_grid)
    nodes = np.linspace(inverse_mass_grid[0], inverse_mass_grid[-1], LIMIT_SETTINGS.inverse_mass_node_count)
    moments = []
    for half_mode_mass in compute_half_mode_mass_from_inverse(nodes):
        # Common random numbers at all nodes make the moments smooth in 1/M.
        rng, label_kev = np.random.default_rng(0), compute_dreams_label_kev(half_mode_mass)
        samples = model.sample(embeddings, label_kev, LIMIT_SETTINGS.galaxy_sample_count, rng)
        clipped_half_mode_mass = np.clip(half_mode_mass, *compute_dreams_half_mode_mass(model.known.wdm_kev[::-1]))
        log10_amplitude, log10_cutoff = np.moveaxis(samples, -1, 0)
        matched_amplitudes = compute_matched_amplitude(log10_amplitude, log10_cutoff, clipped_half_mode_mass)
        moments.append([matched_amplitudes.mean(1), matched_amplitudes.std(1, ddof=1)])
    mean, std = CubicSpline(nodes, moments)(inverse_mass_grid).transpose(1, 2, 0)
    clipped_hosts = hosts.clip_to_training_ranges(model)
    mean += compute_log10_density_per_amplitude(settings, clipped_hosts.mass, clipped_hosts.z, hosts.theta_E)[:, None]
    shifts = compute_log10_host_scalings(settings, hosts.mass, hosts.z, clipped_hosts.mass, clipped_hosts.z)
    return DensityPriors(np.ones(len(mean), bool), mean, std, shifts)


def _build_projected_priors(
    settings: JointAnalysisSettings,
    model: GalaxyModel,
    embeddings: np.ndarray,
    hosts: Hosts,
    inverse_mass_grid: np.ndarray,
) -> DensityPriors:
    """Take log10 Σ from the model's projected abundance, which needs neither a radial profile nor a host mass."""
    labels_kev = compute_dreams_label_kev(compute_half_mode_mass_from_inverse(inverse_mass_grid))
    mean, std = np.array([model.predict_surface_density(embeddings, label_kev) for label_kev in labels_kev]).T
    mean += ABUNDANCE_BUDGET.shift + settings.log10_infall_factor
    model_z = np.clip(hosts.z, *model.known.redshift)
    shifts = compute_log10_host_scalings(settings, hosts.mass, hosts.z, hosts.mass, model_z)
    return DensityPriors(np.ones(len(mean), bool), mean, std, shifts)


def format_clamp_note(model: GalaxyModel, inverse_mass_grid: np.ndarray) -> str:
    """State the particle masses of `inverse_mass_grid` that are outside the training range of `model`."""
    min_kev, max_kev = compute_particle_kev(compute_dreams_half_mode_mass(model.known.wdm_kev))
    lower_clause = f", and below {min_kev:.3g} keV" if min_kev * inverse_mass_grid[-1] > 1 else ""
    return f"Above {max_kev:.3g} keV{lower_clause}, the particle mass is clamped to the galaxy model's training range."


def read_hosts(table_path: Path, lens_names: Sequence[str]) -> dict[int, TableRow]:
    """Read and validate a host table. Returns its rows, keyed by the index of their lens in `lens_names`."""
    index_by_name = {name: index for index, name in enumerate(lens_names)}
    if len(index_by_name) < len(lens_names):
        raise InputError(f"the lens names are not unique, so the rows of {table_path} cannot be matched to them")
    rows = {}
    optional_columns = ["image", "band", *_NUMERIC_COLUMNS, *_PATH_COLUMNS]
    for row in read_rows(table_path, required=["name", "host_mass"], optional=optional_columns):
        name, mass = row.cells.get("name", ""), row.get_number("host_mass")
        if name not in index_by_name:
            raise row.build_error(f"no lens is named '{name}'; the first is '{lens_names[0]}'")
        if index_by_name[name] in rows:
            raise row.build_error(f"the host of '{name}' is listed twice")
        if mass is None or not 1e10 <= mass <= 1e16:
            raise row.build_error(f"host_mass is {row.cells.get('host_mass', 'blank')}; give M200 in M☉, such as 2e13")
        rows[index_by_name[name]] = row
    return rows


def encode_host_images(
    settings: JointAnalysisSettings, model: GalaxyModel, rows: dict[int, TableRow], hosts: Hosts
) -> tuple[dict[int, np.ndarray], dict[int, str]]:
    """Return the embedding of each valid image in `rows`, and the reason for each rejected one, both by lens index."""
    from halfmode.galaxies.images.observed import GalaxyEntry
    from halfmode.galaxies.predictor.inputs import convert_bands, read_bands

    embeddings, rejection_reasons = {}, {}
    clipped_hosts = hosts.clip_to_training_ranges(model)
    is_out_of_range = abs(np.log10(hosts.mass / clipped_hosts.mass)) > LIMIT_SETTINGS.host_mass_tolerance_dex
    is_out_of_range |= abs(hosts.z - clipped_hosts.z) > LIMIT_SETTINGS.host_redshift_tolerance
    with report_progress("Reading hosts", len(rows)) as update_progress:
        for completed_count, (index, row) in enumerate(rows.items(), 1):
            if (image_path := row.get_path("image")) is None:
                continue
            if is_out_of_range[index] and not settings.extrapolate:
                rejection_reasons[index] = (
                    f"a host of {hosts.mass[index]:.2g} M☉ at z = {hosts.z[index]:.2g} is outside the galaxy model's "
                    "{:.2g} to {:.2g} M☉ at z = {:g} to {:g}".format(*model.known.host_mass, *model.known.redshift)
                )
                continue
            image_options: dict[str, Any] = {key: row.get_number(key) for key in _NUMERIC_COLUMNS}
            image_options |= {key: row.get_path(key) for key in _PATH_COLUMNS}
            entry = GalaxyEntry(image_path, float(hosts.z[index]), band=row.cells.get("band"), **image_options)
            observations = read_bands(model, entry)  # an unreadable file is an error, not a fallback
            try:
                embeddings[index] = model.summarise(convert_bands(model, observations, 0).pixels[None])[0]
            except InputError as error:
                rejection_reasons[index] = str(error)
            update_progress(completed_count)
    return embeddings, rejection_reasons


def encode_lens_galaxies(
    settings: JointAnalysisSettings, model: GalaxyModel, fits_path: Path, index_by_name: Mapping[str, int]
) -> tuple[dict[int, np.ndarray], dict[int, str]]:
    """As `encode_host_images`, from the light in the fit of each lens in `index_by_name`."""
    from halfmode.galaxies.predictor.inputs import prepare_inputs
    from halfmode.wdm.lens_galaxies import read_lens_galaxies

    if not model.known.apertures or model.projected_radius_kpc is None:
        raise InputError(
            f"the galaxy model {model.folder.name} cannot read lens fits; use tng100, or give --hosts a table of images"
        )
    embeddings, rejection_reasons, previous_names = {}, {}, set()
    with report_progress("Reading hosts", len(index_by_name)) as update_progress:
        for lens in read_lens_galaxies(fits_path):
            if lens.name not in index_by_name:
                continue
            if lens.name in previous_names:
                raise InputError(f"{fits_path} has two lenses named '{lens.name}', so they cannot be matched")
            previous_names.add(lens.name)
            try:
                (view,) = prepare_inputs(model, replace(lens, zero_point=settings.zero_point or lens.zero_point))
                embeddings[index_by_name[lens.name]] = model.summarise(view.pixels[None])[0]
            except InputError as error:
                rejection_reasons[index_by_name[lens.name]] = str(error)
            update_progress(len(previous_names))
    if missing_names := [name for name in index_by_name if name not in previous_names]:
        raise InputError(f"{fits_path} has no fit of '{missing_names[0]}'; give the fits that the result was made from")
    return embeddings, rejection_reasons
