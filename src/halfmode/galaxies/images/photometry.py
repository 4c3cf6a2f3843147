"""Luminosities of star particles in a photometric band: band tables, filter curves and dust attenuation.

Luminosity is interpolated in a table over age and metallicity, so no per-particle spectrum is computed.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from scipy.ndimage import map_coordinates

from halfmode.galaxies.images.deposit import deposit_particles
from halfmode.galaxies.particles import Gas, Stars
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.file_format import open_hdf5
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.progress import log
from halfmode.runtime.tables import read_numeric_table, read_preamble

V_BAND_WAVELENGTH = 5500.0
# Optical depths in V of the diffuse medium and of birth clouds, after Charlot & Fall 2000.
DIFFUSE_OPTICAL_DEPTH, BIRTH_CLOUD_OPTICAL_DEPTH, BIRTH_CLOUD_YEARS = 0.3, 0.7, 1e7
# V-band optical depth per M☉/kpc² of metals. The Milky Way has A_V = 1 at 1.9e21 H atoms/cm² and solar metallicity.
OPTICAL_DEPTH_PER_METAL_COLUMN = 3.2e-6
_SLAB_COUNT = 32


# Maps a pattern of unit names to that unit's length in Å.
_WAVELENGTH_UNITS = {r"[aå]ngstr\w+|å|aa|ang": 1.0, r"nm|nanomet\w+": 10.0, r"[uμµ]m|microns?|micromet\w+": 1e4}
# In Å. The Milky Way is opaque below the Lyman limit, and the atmosphere below 3,000 Å.
_LYMAN_LIMIT, _ATMOSPHERIC_CUTOFF = 912, 3000
_SWAPPED_COLUMNS_PATTERN = re.compile(r"(through|transmi|respon).*(wave|lambda|λ)", re.IGNORECASE)


BAND_TABLE_PATH = Path(__file__).with_name("band_luminosities.h5")
TABLE_KIND = "band luminosity table"
_UNIT_ALIASES = {"dimensionless": "", "angstrom": "AA", "å": "AA", "aa": "AA", "myr": "Myr", "gyr": "Gyr"}
_PARTICLE_BATCH_SIZE = 65_536


@dataclass(frozen=True)
class Band:
    """The luminosity of a simple stellar population in one band, tabulated over age and metallicity.

    `luminosity` (ages, metallicities) is in erg/s/Hz per M☉ of initial mass, in the rest-frame band.
    `surviving_mass_fraction` has the same shape, and is the present stellar mass over the initial mass.
    `pivot_wavelength` is in Å, in the observed frame. `zero_point` is the AB magnitude of 1 e⁻/s.
    """

    name: str
    log_ages: np.ndarray
    log_metallicities: np.ndarray
    luminosity: np.ndarray
    surviving_mass_fraction: np.ndarray | None
    pivot_wavelength: float
    zero_point: float | None = None

    def compute_luminosities(self, stars: Stars) -> np.ndarray:
        """Return each particle's luminosity in erg/s/Hz. Ages and metallicities are clamped to the table's range."""
        table = self.luminosity
        if not stars.initial:
            if self.surviving_mass_fraction is None:
                raise InputError(f"{stars.name} has no initial masses, and the grid has no star_fraction")
            table = table / self.surviving_mass_fraction
        batches = (slice(start, start + _PARTICLE_BATCH_SIZE) for start in range(0, len(stars), _PARTICLE_BATCH_SIZE))
        return stars.masses * np.concatenate(
            [self._interpolate_table(table, stars.ages[batch], stars.metallicities[batch]) for batch in batches]
        )

    def _interpolate_table(self, table: np.ndarray, ages: np.ndarray, metallicities: np.ndarray) -> np.ndarray:
        """Interpolate `table` bilinearly in log age and log metallicity."""
        i, u = _find_grid_interval(self.log_ages, np.log10(np.maximum(ages, 1.0)))
        j, v = _find_grid_interval(self.log_metallicities, np.log10(np.maximum(metallicities, 1e-12)))
        younger, older = (table[row, j] * (1 - v) + table[row, j + 1] * v for row in (i, i + 1))
        return younger * (1 - u) + older * u


def _find_grid_interval(axis: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the `axis` node below each value, and the interpolation weight of the next node."""
    fractional_index = np.interp(values, axis, np.arange(len(axis)))
    lower_index = np.minimum(fractional_index.astype(np.intp), len(axis) - 2)
    return lower_index, fractional_index - lower_index


def load_builtin_band(name: str, redshift: float) -> Band:
    """Load one of four HST bands, from Bruzual & Charlot 2003 as distributed with Carnall et al. 2018."""
    with open_hdf5(BAND_TABLE_PATH, TABLE_KIND) as file:
        if name.upper() not in file["bands"]:
            remedy = suggest_name(name.upper(), file["bands"])
            raise InputError(f"no table for band '{name}'; {remedy} (other bands need a grid and a filter)")
        redshifts, log_luminosities = file["redshifts"][:], file["bands"][name.upper()]
        if redshift > redshifts[-1]:
            raise InputError(
                f"redshift is {redshift:g}, but the built-in bands end at redshift {redshifts[-1]:g}; "
                "set grid and filter"
            )
        (lower_index,), (fraction,) = _find_grid_interval(redshifts, np.array([redshift]))
        lower_table, upper_table = log_luminosities[lower_index : lower_index + 2].astype(float)
        return Band(
            name.upper(),
            file["log_ages"][:],
            file["log_metallicities"][:],
            10 ** (lower_table * (1 - fraction) + upper_table * fraction),
            file["living"][:],
            float(log_luminosities.attrs["pivot"]),
            float(log_luminosities.attrs["zero_point"]),
        )


def compute_band_from_grid(name: str, grid_path: Path, filter_path: Path, redshift: float) -> Band:
    """Compute a `Band` as the photon-weighted mean of a Synthesizer grid's incident spectra over a filter."""
    filter_wavelengths, throughput = read_filter(filter_path)
    with translate_read_errors(grid_path, "a Synthesizer grid"), h5py.File(grid_path, "r") as file:
        axes = [axis.decode() if isinstance(axis, bytes) else axis for axis in file.attrs["axes"]]
        if sorted(axes) != ["ages", "metallicities"]:
            raise InputError(f"{grid_path} has the axes {', '.join(axes)}; it must have ages and metallicities")
        wavelengths = _read_in_unit(grid_path, file["spectra/wavelength"], "Angstrom")
        rest_passband = filter_wavelengths[throughput > 1e-3 * throughput.max()] / (1 + redshift)
        if rest_passband[0] < wavelengths[0] or rest_passband[-1] > wavelengths[-1]:
            raise InputError(
                f"{filter_path} at redshift {redshift:g} lies outside the {wavelengths[0]:.0f} to "
                f"{wavelengths[-1]:.0f} Å of {grid_path}; does its header name the unit of its wavelengths?"
            )
        weights = _compute_photon_weights(wavelengths, filter_wavelengths / (1 + redshift), throughput)
        band_indices = np.flatnonzero(weights)
        band_slice = slice(band_indices[0], band_indices[-1] + 1)
        luminosity = file["spectra/incident"][:, :, band_slice] @ weights[band_slice]
        luminosity *= _compute_unit_factor(grid_path, file["spectra/incident"], "erg/(s Hz)", "erg/(s Hz Msun)")
        surviving_fraction = file["star_fraction"][:] if "star_fraction" in file else None
        ages, metallicities = (
            _read_in_unit(grid_path, file["axes/ages"], "yr"),
            _read_in_unit(grid_path, file["axes/metallicities"], ""),
        )
    if axes[0] != "ages":
        luminosity, surviving_fraction = luminosity.T, None if surviving_fraction is None else surviving_fraction.T
    log_ages, log_metallicities = (np.log10(np.maximum(axis, 1e-12)) for axis in (ages, metallicities))
    is_ascending = all(len(axis) > 1 and np.all(np.diff(axis) > 0) for axis in (log_ages, log_metallicities))
    if not (is_ascending and luminosity.shape == (len(ages), len(metallicities)) and np.isfinite(luminosity).all()):
        raise InputError(f"{grid_path}: its axes must ascend and match its spectra, which must be finite")
    pivot_squared = np.trapezoid(throughput * filter_wavelengths, filter_wavelengths) / np.trapezoid(
        throughput / filter_wavelengths, filter_wavelengths
    )
    return Band(name, log_ages, log_metallicities, luminosity, surviving_fraction, float(np.sqrt(pivot_squared)))


def _read_in_unit(grid_path: Path, values: h5py.Dataset, unit: str) -> np.ndarray:
    return values[:] * _compute_unit_factor(grid_path, values, unit)


def _compute_unit_factor(grid_path: Path, dataset: h5py.Dataset, *accepted_units: str) -> float:
    """Return the factor from the unit of `dataset` to the first equivalent unit in `accepted_units`.

    A dataset without a unit attribute is assumed to be in `accepted_units[0]`.
    """
    from astropy import units

    declared_unit = next(
        (value for name, value in dataset.attrs.items() if name.lower() in ("unit", "units")), accepted_units[0]
    )
    declared_unit = declared_unit.decode() if isinstance(declared_unit, bytes) else declared_unit
    with warnings.catch_warnings(action="ignore", category=units.UnitsWarning):  # "erg/s/Hz" has two slashes
        unit = units.Unit(_UNIT_ALIASES.get(declared_unit.lower(), declared_unit), parse_strict="silent")
    for target_unit in accepted_units:
        if unit.is_equivalent(target_unit):
            return float(unit.to(target_unit))
    raise InputError(
        f"{grid_path}: {dataset.name} is in '{declared_unit}'; convert it to {accepted_units[0] or 'mass fractions'}"
    )


def _compute_photon_weights(
    wavelengths: np.ndarray, filter_wavelengths: np.ndarray, throughput: np.ndarray
) -> np.ndarray:
    """Return normalised photon-counting weights at the spectral grid's `wavelengths`.

    `filter_wavelengths` are in the rest frame. The integral uses the union of both wavelength sets, to resolve the
    features of both the spectrum and the filter.
    """
    merged_wavelengths = np.union1d(
        filter_wavelengths, wavelengths[(wavelengths > filter_wavelengths[0]) & (wavelengths < filter_wavelengths[-1])]
    )
    photon_weights = np.interp(merged_wavelengths, filter_wavelengths, throughput) * np.gradient(
        np.log(merged_wavelengths)
    )
    lower_index, fraction = _find_grid_interval(wavelengths, merged_wavelengths)
    lower_weights = np.bincount(lower_index, photon_weights * (1 - fraction), len(wavelengths))
    upper_weights = np.bincount(lower_index + 1, photon_weights * fraction, len(wavelengths))
    return (lower_weights + upper_weights) / photon_weights.sum()


def read_filter(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read a filter curve from a two-column table. Return ascending wavelengths in Å, and throughputs."""
    table = read_numeric_table(path)
    if table.shape[1] != 2 or len(table) < 2 or not np.isfinite(table).all():
        raise InputError(f"{path} must have two columns of numbers: wavelength, and throughput")
    if table[:, 0].max() <= 100 and any(_SWAPPED_COLUMNS_PATTERN.search(line) for line in read_preamble(path)[-1:]):
        raise InputError(f"{path} has its throughput first; put the wavelengths in the first column")
    wavelengths, throughput = table[np.argsort(table[:, 0])].T
    if wavelengths[0] <= 0 or throughput.max() <= 0 or wavelengths[-1] == wavelengths[0]:
        raise InputError(f"{path}: wavelengths must be positive and span a range, with a throughput above 0")
    angstroms_per_unit = _parse_wavelength_unit(path)
    if angstroms_per_unit is None:
        remedy = "name the unit in its header, as wavelength_nm, wavelength_um or wavelength_angstrom"
        if wavelengths[throughput > 0][0] < _LYMAN_LIMIT:
            raise InputError(f"{path} starts at {wavelengths[0]:g}, which cannot be in Å; {remedy}")
        if wavelengths[-1] < _ATMOSPHERIC_CUTOFF:
            log.warning("%s is read in Å, as an ultraviolet filter; to confirm the unit, %s", path, remedy)
    return wavelengths * (angstroms_per_unit or 1), np.maximum(throughput, 0)


def _parse_wavelength_unit(path: Path) -> float | None:
    """Return the wavelength unit in Å, from the last header line that names one, or None.

    A unit that follows a number, such as "1.6 um" in a title, is ignored: it is not a column's unit.
    """
    for line in reversed(read_preamble(path)):
        words = re.findall(r"[^\W\d_]+", re.sub(r"\b\d[\d.]* *[^\W\d_]+", "", line.lower()))
        unit_lengths = {
            unit_length
            for pattern, unit_length in _WAVELENGTH_UNITS.items()
            if any(re.fullmatch(pattern, word) for word in words)
        }
        if len(unit_lengths) > 1:
            raise InputError(f"{path} names several units in '{line}'; name only the wavelength unit")
        if unit_lengths:
            return unit_lengths.pop()
    return None


def compute_dust_transmission(
    stars: Stars, axes: np.ndarray, rest_wavelength: float, pixel_kpc: float, pixels_per_side: int
) -> np.ndarray:
    """Return the transmitted fraction of each star's luminosity, for an observer along `axes[2]`.

    Optical depth scales as `rest_wavelength`^-0.7 (in Å). If `stars.gas` is set, its metal column density replaces
    the uniform diffuse screen.
    """
    optical_depth = BIRTH_CLOUD_OPTICAL_DEPTH * (stars.ages < BIRTH_CLOUD_YEARS)
    if stars.gas is None:
        optical_depth += DIFFUSE_OPTICAL_DEPTH
    elif stars.gas.metals.any():
        optical_depth += OPTICAL_DEPTH_PER_METAL_COLUMN * _compute_metal_column_densities(
            stars.positions @ axes.T, stars.gas, axes, pixel_kpc, pixels_per_side
        )
    return np.exp(-optical_depth * (rest_wavelength / V_BAND_WAVELENGTH) ** -0.7)


def _compute_metal_column_densities(
    projected_positions: np.ndarray, gas: Gas, axes: np.ndarray, pixel_kpc: float, pixels_per_side: int
) -> np.ndarray:
    """Return the metal column density (M☉/kpc²) between each star and the observer.

    The gas is divided along the line of sight into slabs of equal cell count, and the cumulative sum of their maps is
    interpolated at `projected_positions` (N, 3).
    """
    distances = -gas.positions @ axes[2]
    slabs = np.array_split(np.argsort(distances), min(_SLAB_COUNT, len(distances)))
    slab_maps = [
        deposit_particles(gas.positions[slab], gas.smoothing[slab], gas.metals[slab], axes, pixel_kpc, pixels_per_side)
        for slab in slabs
    ]
    cumulative_density = np.cumsum([np.zeros((pixels_per_side, pixels_per_side)), *slab_maps], axis=0) / pixel_kpc**2
    slab_edges = [*(distances[slab[0]] for slab in slabs), distances.max()]
    x, y, z = projected_positions.T
    slab_coordinate = np.interp(-z, slab_edges, np.arange(len(slab_edges)))
    row, column = (offset / pixel_kpc + (pixels_per_side - 1) / 2 for offset in (y, x))
    return map_coordinates(cumulative_density, [slab_coordinate, row, column], order=1, mode="nearest")
