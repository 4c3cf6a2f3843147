"""Artefacts of real observations: cosmic rays that survived drizzling, and masked regions."""

import numpy as np

from halfmode.lensing.simulation.sampling import ParameterSamples

# Radius around the lens galaxy's centre that is never masked, as a fraction of the image width. The fit of the lens
# light depends on these pixels.
UNMASKED_RADIUS_FRACTION = 0.12
# Hashed into the random streams: changing the value changes the images of every seed.
_ARTEFACT_STREAM = "blemishes"
_COSMIC_RAY_STENCIL = np.stack(np.meshgrid(np.arange(-3, 4), np.arange(-3, 4), indexing="ij"), -1).reshape(-1, 2)


def add_artefacts(
    images: np.ndarray, samples: ParameterSamples, background_rms: np.ndarray, pixel_scale: float
) -> None:
    """Add cosmic rays to `images` (image_count, rows, columns) and set masked pixels to NaN, in place."""
    mean_cosmic_ray_counts, masked_fractions = samples["instrument.cosmic_rays"], samples["instrument.masked_share"]
    keys, pixels_per_side = samples.derive_keys(_ARTEFACT_STREAM), images.shape[-1]
    lens_centres = (
        np.stack([samples["lens.center_y"], samples["lens.center_x"]], 1) / pixel_scale + (pixels_per_side - 1) / 2
    )
    for index in np.flatnonzero((mean_cosmic_ray_counts > 0) | (masked_fractions > 0)):
        rng = np.random.default_rng(keys[index])
        artefact_image = (
            _draw_cosmic_rays(rng, pixels_per_side, rng.poisson(mean_cosmic_ray_counts[index])) * background_rms[index]
        )
        mask = _draw_masked_regions(rng, pixels_per_side, masked_fractions[index], lens_centres[index])
        artefact_image[mask] = np.nan
        images[index] += artefact_image


def _draw_cosmic_rays(rng: np.random.Generator, pixels_per_side: int, count: int) -> np.ndarray:
    """Return an image of `count` Gaussian spots no wider than the PSF, peaking at 3 to 100 background RMS."""
    centres = rng.uniform(3, pixels_per_side - 4, (count, 1, 2))
    pixels = np.round(centres).astype(int) + _COSMIC_RAY_STENCIL
    scaled_radius_squared = ((pixels - centres) ** 2 / rng.uniform(0.4, 1.2, (count, 1, 2)) ** 2).sum(-1)
    artefact_image = np.zeros((pixels_per_side, pixels_per_side), np.float32)
    np.add.at(
        artefact_image,
        (pixels[..., 0], pixels[..., 1]),
        10 ** rng.uniform(0.5, 2, (count, 1)) * np.exp(-scaled_radius_squared / 2),
    )
    return artefact_image


def _draw_masked_regions(
    rng: np.random.Generator, pixels_per_side: int, area_fraction: float, lens_centre: np.ndarray
) -> np.ndarray:
    """Return a boolean mask of 1 to 4 discs, like those drawn over neighbouring galaxies.

    The disc areas sum to `area_fraction` of the image. `lens_centre` is (row, column) in pixels.
    """
    areas = rng.dirichlet(np.ones(rng.integers(1, 5))) * area_fraction * pixels_per_side**2
    centres = np.vstack([rng.uniform(0, pixels_per_side, (len(areas), 2)), lens_centre])
    dy_squared, dx_squared = (np.arange(pixels_per_side) - centres.T[:, :, None]) ** 2
    distance_squared = dy_squared[:, :, None] + dx_squared[:, None]
    in_discs = (distance_squared[:-1] < areas[:, None, None] / np.pi).any(0)
    is_maskable = distance_squared[-1] > (UNMASKED_RADIUS_FRACTION * pixels_per_side) ** 2
    return in_discs & is_maskable
