"""Selection of each image's source galaxy, and its position, size and brightness on the source plane."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from halfmode.imaging.noise import convert_magnitude_to_electron_rate
from halfmode.lensing.raytracing.rays import SOURCE_TRANSFORM
from halfmode.lensing.simulation.config import LensConfig
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.sources.procedural import MAGNITUDE_RANGE, augment_galaxy
from halfmode.lensing.simulation.sources.stamp import Catalogue, SourceGenerator, Stamp
from halfmode.physics.cosmology import compute_kpc_per_arcsec

# Generating a galaxy costs more than lensing it, so each is reused by several images. An image draws from a window of
# this many synthetic galaxies, which slides with the image index.
SYNTHETIC_WINDOW_SIZE = 256
PROCEDURAL_INDEX = -1
# Hashed into the random streams, like every stream name below: changing one changes the images of every seed.
_IS_SYNTHETIC_STREAM = "galaxy is made"


@dataclass(frozen=True)
class SourceSample:
    """The source of each image: its `SOURCE_TRANSFORM` record, its stamp, and its index in the catalogue.

    The index is `PROCEDURAL_INDEX` for a galaxy that is not derived from a real one.
    """

    source_transforms: np.ndarray
    stamps: list[Stamp]
    catalogue_indices: np.ndarray


class SourcePopulation:
    """A mixture of real galaxies from `catalogue`, augmented copies of them, and galaxies from `source_generator`."""

    def __init__(self, config: LensConfig, seed: int, catalogue: Catalogue, source_generator: SourceGenerator) -> None:
        self.config, self.seed, self.catalogue, self.source_generator = config, seed, catalogue, source_generator
        self.procedural_fraction = (config.galaxies.procedural_share or 0.0) if catalogue else 1.0
        self._synthetic_cache: dict[int, tuple[Stamp, int]] = {}

    def draw_sources(self, samples: ParameterSamples) -> SourceSample:
        """Draw the source galaxy of each image in `samples`."""
        selection = self.config.galaxies
        quantiles = samples.draw_uniform("galaxy")
        window_starts = samples.indices // selection.images_per_made_galaxy
        synthetic_indices = window_starts + (quantiles * SYNTHETIC_WINDOW_SIZE).astype(np.int64)
        synthetic_mask = (samples.draw_uniform(_IS_SYNTHETIC_STREAM) < self.procedural_fraction) | bool(selection.vary)
        stamps, catalogue_indices = [], []
        for is_synthetic, synthetic_index, quantile in zip(
            synthetic_mask.tolist(), synthetic_indices.tolist(), quantiles.tolist(), strict=True
        ):
            catalogue_index = int(quantile * len(self.catalogue))
            stamp, catalogue_index = (
                self._get_synthetic_galaxy(synthetic_index)
                if is_synthetic
                else (self.catalogue[catalogue_index].load(), catalogue_index)
            )
            stamps.append(stamp)
            catalogue_indices.append(catalogue_index)
        return SourceSample(
            _build_source_transforms(self.config, samples, stamps, synthetic_mask), stamps, np.array(catalogue_indices)
        )

    def _get_synthetic_galaxy(self, synthetic_index: int) -> tuple[Stamp, int]:
        """Return the (stamp, catalogue index) of a procedural or augmented galaxy, generating it on a cache miss."""
        if (cached := self._synthetic_cache.get(synthetic_index)) is not None:
            return cached
        rng = np.random.default_rng([self.seed, synthetic_index])
        if self.catalogue and self.config.galaxies.vary and rng.random() >= self.procedural_fraction:
            catalogue_index = int(rng.integers(len(self.catalogue)))
            galaxy = augment_galaxy(rng, self.catalogue[catalogue_index].load()), catalogue_index
        else:
            galaxy = self.source_generator(rng).checked(f"procedural galaxy {synthetic_index}"), PROCEDURAL_INDEX
        self._synthetic_cache[synthetic_index] = galaxy
        if len(self._synthetic_cache) > 3 * SYNTHETIC_WINDOW_SIZE:
            for evicted_index in list(self._synthetic_cache)[:SYNTHETIC_WINDOW_SIZE]:
                self._synthetic_cache.pop(evicted_index, None)  # another thread may have evicted it
        return galaxy


@cache
def _build_distance_table() -> tuple[np.ndarray, np.ndarray]:
    """Return (angular-diameter distance relative to that at z = 1, redshift), for interpolating the redshift."""
    z = np.linspace(0.01, 1.4, 200)
    return compute_kpc_per_arcsec(z) / compute_kpc_per_arcsec(1.0), z


def _build_source_transforms(
    config: LensConfig, samples: ParameterSamples, stamps: list[Stamp], synthetic_mask: np.ndarray
) -> np.ndarray:
    """Return one `SOURCE_TRANSFORM` record per image, which moves its stamp to the source redshift.

    The size and the flux come from the config where it sets them, and otherwise from the stamp.
    """

    def get_stamp_values(name: str) -> np.ndarray:
        return np.array([getattr(stamp, name) for stamp in stamps], float)

    redshift = get_stamp_values("redshift")
    random_redshift = np.interp(samples.draw_in_range("galaxy distance", 0.15, 1.05), *_build_distance_table())
    redshift = np.where(np.isnan(redshift), random_redshift, redshift)
    angular_size_ratio = compute_kpc_per_arcsec(redshift) / compute_kpc_per_arcsec(samples["z_source"])
    if config.source.R_half is None:
        source_pixel_scale = get_stamp_values("pixel_scale") * angular_size_ratio
    else:
        source_pixel_scale = samples["source.R_half"] / get_stamp_values("half_light_radius")

    zero_point = samples["instrument.zero_point" if config.source.zero_point is None else "source.zero_point"]
    if config.source.magnitude is None:
        random_magnitude = samples.draw_in_range("galaxy magnitude", *MAGNITUDE_RANGE)
        random_flux_scale = convert_magnitude_to_electron_rate(random_magnitude, zero_point) / get_stamp_values("flux")
        flux_scale = convert_magnitude_to_electron_rate(get_stamp_values("zero_point"), zero_point)
        flux_scale = np.where(np.isnan(flux_scale), random_flux_scale, flux_scale) * angular_size_ratio**2
        flux_scale *= np.where(synthetic_mask, 10 ** samples.draw_in_range("galaxy brightness", -0.15, 0.15), 1.0)
        if config.source.dimming:
            flux_scale *= ((1 + redshift) / (1 + samples["z_source"])) ** (3 + samples["source.spectral_index"])
    else:
        target_flux = convert_magnitude_to_electron_rate(samples["source.magnitude"], zero_point)
        flux_scale = target_flux / get_stamp_values("flux")

    # A synthetic galaxy gets a random reflection and an area-preserving stretch in each image.
    stretch = np.where(synthetic_mask, np.exp(samples.draw_in_range("galaxy stretch", -0.2, 0.2)), 1.0)
    mirror = np.where(synthetic_mask & (samples.draw_uniform("galaxy mirror") < 0.5), -1.0, 1.0)
    cos = np.cos(samples["source.angle"]) / source_pixel_scale
    sin = np.sin(samples["source.angle"]) / source_pixel_scale
    transforms = np.empty(len(stamps), SOURCE_TRANSFORM)
    transforms["x"], transforms["y"] = samples["source.center_x"], samples["source.center_y"]
    transforms["xx"], transforms["xy"] = cos * stretch * mirror, sin * stretch * mirror
    transforms["yx"], transforms["yy"] = -sin / stretch, cos / stretch
    transforms["brightness"] = (
        flux_scale * (config.instrument.pixel_scale / config.accuracy.supersampling / source_pixel_scale) ** 2
    )
    return transforms
