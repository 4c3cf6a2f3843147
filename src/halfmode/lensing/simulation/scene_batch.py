"""The input of a renderer: the description of a batch of images, as arrays that kernels can read."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from halfmode.lensing.raytracing.rays import SERSIC

# The observing conditions of one image. `key` seeds its noise, `background_rms` is in e⁻/s, `exposure_time` is the
# effective time for shot noise in seconds, and `psf_fwhm` is in arcsec. `correlation` is that of the noise in adjacent
# pixels. Arc pixels are those at or above `arc_threshold` times the peak of the lensed source.
EXPOSURE = np.dtype(
    [("key", "u8")]
    + [(name, "f4") for name in ("background_rms", "exposure_time", "correlation", "psf_fwhm", "arc_threshold")],
    align=True,
)


@dataclass(frozen=True)
class Scenes:
    """A batch of scenes. Each field has one row per image. The renderer draws the individual halos from `planes`.

    Attributes:
        smooth_deflectors: `DEFLECTOR` records (image_count, SMOOTH_DEFLECTOR_COUNT).
        planes: `PLANE` records (image_count, plane_count), whose `stop` is the plane's halo count.
        lens_lights: `SERSIC` records (image_count, component_count).
        source_transforms: `SOURCE_TRANSFORM` records.
        stamps: The source images, each with a border of zeros.
        catalogue_indices: The index of each source in the catalogue, or -1 for a procedural one.
        exposures: `EXPOSURE` records.
        supersampling_factors: The multiple of the config's supersampling that each image requires.
    """

    smooth_deflectors: np.ndarray
    planes: np.ndarray
    lens_lights: np.ndarray
    source_transforms: np.ndarray
    stamps: list[np.ndarray]
    catalogue_indices: np.ndarray
    exposures: np.ndarray
    supersampling_factors: np.ndarray

    @classmethod
    def from_planes(cls, planes: np.ndarray) -> Self:
        """Build scenes that contain only `planes`, for drawing halos without rendering."""
        empty = np.empty((len(planes), 0))
        return cls(empty, planes, empty, empty, [], empty, empty, empty)

    def __len__(self) -> int:
        return len(self.smooth_deflectors)

    def __getitem__(self, image_slice: slice) -> Self:
        return replace(self, **{name: values[image_slice] for name, values in vars(self).items()})

    def select_images(self, indices: np.ndarray) -> Self:
        """Return the scenes at `indices`."""
        arrays = {name: values[indices] for name, values in vars(self).items() if name != "stamps"}
        return replace(self, stamps=[self.stamps[index] for index in indices], **arrays)

    def compute_indexed_planes(self) -> np.ndarray:
        """Return a copy of `planes` whose `start` and `stop` index one table of all the batch's halos."""
        planes = self.planes.copy()
        planes["stop"] = np.cumsum(self.planes["stop"]).reshape(planes.shape)
        planes["start"] = planes["stop"] - self.planes["stop"]
        return planes

    def rescale_for_supersampling(self, factor: int) -> Self:
        """Return the scenes for a ray grid `factor` times denser per axis. Fluxes are per ray, so they scale too."""
        source_transforms, lens_lights = self.source_transforms.copy(), self.lens_lights.copy()
        source_transforms["brightness"] /= factor**2
        lens_lights["core"] /= factor**2
        lens_lights["log_peak"] -= np.log2(factor**2)
        return replace(self, source_transforms=source_transforms, lens_lights=lens_lights)

    def remove_halos(self) -> Self:
        """Return a copy with only the main plane, and no subhalos."""
        planes = self.planes[self.planes["is_main"] == 1][:, None]
        planes["stop"] = 0
        return replace(self, planes=planes)

    def remove_lens_light(self) -> Self:
        """Return a copy with no lens light."""
        return replace(self, lens_lights=np.empty((len(self), 0), SERSIC))
