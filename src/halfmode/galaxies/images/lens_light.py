"""The light of a lens galaxy with its arcs removed, and its passive evolution to a model's redshift and band."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.optimize import nnls

from halfmode.galaxies.images.camera import ImageSpecification, RedshiftDistance, compute_jansky_per_count
from halfmode.galaxies.images.observed import ObservedGalaxy
from halfmode.galaxies.images.photometry import load_builtin_band
from halfmode.galaxies.particles import Frame, Stars
from halfmode.physics.cosmology import LITTLE_H, OMEGA_MATTER
from halfmode.runtime.errors import InputError

# A lens galaxy is assumed to be one stellar population of solar metallicity that formed at this redshift.
FORMATION_REDSHIFT, METALLICITY = 3.0, 0.02
# In kpc. The sky is fitted outside this radius, where the PSF and any core do not affect the profile.
_MIN_PROFILE_RADIUS_KPC = 1.0
_EFFECTIVE_RADII_KPC = np.geomspace(0.5, 50, 60)
_PROFILE_BIN_COUNT = 16


@dataclass(frozen=True)
class LensGalaxy:
    """The model light of a lens galaxy and its neighbours, from a lens fit.

    `pixels` is NaN outside the fitted region, and None if the fit failed for `reason`. `centre` is the galaxy's (row,
    column) in `pixels`, and `origin` the (column, row) of their first pixel in the lens's file. `pixel_scale` is in
    arcsec, and `zero_point` is the AB magnitude of a pixel value of 1.
    """

    name: str
    pixels: np.ndarray | None
    centre: tuple[float, float] = (0.0, 0.0)
    origin: tuple[int, int] = (0, 0)
    pixel_scale: float | None = None
    redshift: float | None = None
    band: str | None = None
    zero_point: float | None = None
    reason: str = ""


def compute_population_luminosity(
    band: str, band_redshift: float, redshift: float, formation_redshift: float = FORMATION_REDSHIFT
) -> float:
    """Return the population's luminosity at `redshift`, per M☉ formed, in `band` as observed from `band_redshift`."""
    times = Frame(LITTLE_H, OMEGA_MATTER).years(1 / (1 + np.array([redshift, formation_redshift])))
    population = Stars(np.zeros((1, 3)), np.ones(1), times[:1] - times[1], np.full(1, METALLICITY))
    return float(load_builtin_band(band, band_redshift).compute_luminosities(population)[0])


def apply_passive_evolution(
    lens: LensGalaxy, specification: ImageSpecification, host_redshift: float
) -> ObservedGalaxy:
    """Return the galaxy as it would be at `host_redshift`, in the band and at the resolution of `specification`."""
    if lens.pixels is None:
        raise InputError(f"{lens.name} has no model of its light: {lens.reason}")
    distance = RedshiftDistance.from_redshift(lens.redshift, None)
    if distance is None or lens.pixel_scale is None:
        raise InputError(f"{lens.name} has no z_lens; add that column to the table of lenses")
    if lens.band is None:
        raise InputError(f"{lens.name} has no filter; give --band")
    if lens.zero_point is None:
        raise InputError(
            f"{lens.name} has no flux calibration; give --zero-point (for `limit`, --set zero_point), the AB magnitude "
            "of a pixel value of 1"
        )
    try:
        evolution_factor = compute_population_luminosity(
            specification.band, specification.redshift, host_redshift
        ) / compute_population_luminosity(lens.band, distance.redshift, distance.redshift)
    except InputError as error:
        raise InputError(f"{lens.name} cannot be evolved to the model's band: {error}") from None
    luminosity_scale = distance.jansky_per_luminosity / compute_jansky_per_count(lens.zero_point) / evolution_factor
    return ObservedGalaxy(
        lens.name,
        lens.pixels[None],
        lens.centre,
        RedshiftDistance.from_redshift(specification.redshift, None),
        luminosity_scale,
        lens.pixel_scale * distance.kpc_per_arcsec,
        # The built-in bands are HST's, whose PSF is below 1.5 kpc at any redshift.
        specification.psf_fwhm_kpc,
        specification.band,
        lens.origin,
        is_noiseless=True,
    )


def estimate_sky_level(pixels: np.ndarray, centre: tuple[float, float], pixel_kpc: float) -> float:
    """Estimate the sky of an image that the galaxy fills, by fitting a de Vaucouleurs profile plus a constant."""
    rows, columns = np.nonzero(np.isfinite(pixels))
    radii = pixel_kpc * np.hypot(rows - centre[0], columns - centre[1])
    edges = np.geomspace(_MIN_PROFILE_RADIUS_KPC, max(radii.max(), 2 * _MIN_PROFILE_RADIUS_KPC), _PROFILE_BIN_COUNT)
    bin_indices = np.searchsorted(edges, radii)
    populated_bins, pixel_counts = np.unique(bin_indices[bin_indices > 0], return_counts=True)
    if len(populated_bins) < 4:
        return 0.0
    profile, bin_radii = (
        np.array(ndimage.median(values, bin_indices, populated_bins)) for values in (pixels[rows, columns], radii)
    )
    minimum = profile.min()
    scale = np.ptp(profile) or 1.0
    # Weighting by area makes the outer bins, where the sky matters, dominate. The sky is at most the minimum.
    weights = pixel_counts.astype(float)
    fits = [
        nnls(
            np.stack([np.exp(-7.669 * (bin_radii / radius) ** 0.25), -np.ones(len(profile))], 1) * weights[:, None],
            (profile - minimum) / scale * weights,
        )
        for radius in _EFFECTIVE_RADII_KPC
    ]
    (_, deficit), _ = min(fits, key=lambda fit: fit[1])
    return float(minimum - scale * deficit)
