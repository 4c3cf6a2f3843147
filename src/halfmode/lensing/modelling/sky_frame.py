"""The relation between a fit's pixel axes and the sky."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from halfmode.lensing.modelling.results import ObservationMetadata

ARCSEC_PER_RADIAN = 180 * 3600 / np.pi


@dataclass(frozen=True, eq=False)
class SkyFrame:
    """The linearised WCS at the origin x = y = 0 of a fit.

    Attributes:
        ra, dec: The ICRS coordinates of the origin, in degrees.
        jacobian: The offset (east, north) in arcsec per unit of (x, y), as (2, 2). It includes any distortion.
    """

    ra: float
    dec: float
    jacobian: np.ndarray

    @classmethod
    def from_metadata(cls, metadata: ObservationMetadata) -> Self | None:
        """Linearise the WCS of `metadata`, or return None if it has none."""
        from astropy.io import fits
        from astropy.wcs import WCS, FITSFixedWarning

        if metadata.wcs is None or metadata.pixel_scale is None:
            return None
        with warnings.catch_warnings(action="ignore", category=FITSFixedWarning):
            wcs = WCS(fits.Header.fromstring(metadata.wcs))
        column, row = np.subtract(metadata.reference_pixel, metadata.origin)
        try:
            points = wcs.pixel_to_world(column + np.array([0, 1, 0, -1, 0]), row + np.array([0, 0, 1, 0, -1])).icrs
        except AttributeError:  # astropy has no celestial frame for these axes, and returned bare angles
            return None
        ra, dec = points.ra.rad, points.dec.rad
        east = np.cos(dec) * np.sin(ra - ra[0])
        north = np.sin(dec) * np.cos(dec[0]) - np.cos(dec) * np.sin(dec[0]) * np.cos(ra - ra[0])
        offsets = np.stack([east, north]) * ARCSEC_PER_RADIAN
        jacobian = (offsets[:, 1:3] - offsets[:, 3:]) / (2 * metadata.pixel_scale)
        return cls(float(np.degrees(ra[0])), float(np.degrees(dec[0])), jacobian)

    @property
    def orientation(self) -> np.ndarray:
        """The rotation or reflection (2, 2) nearest to `jacobian`. The fit itself assumes square pixels."""
        left, _, right = np.linalg.svd(self.jacobian)
        return left @ right

    def compute_position_angle(self, direction: np.ndarray) -> np.ndarray:
        """Convert an axis's `direction` (radians from x towards y) to degrees east of north, in [0, 180)."""
        east, north = self.jacobian @ np.stack([np.cos(direction), np.sin(direction)])
        return np.degrees(np.arctan2(east, north)) % 180

    def to_sky_coordinates(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert `positions` (2, …), x and y in arcsec, to ICRS (ra, dec) in degrees, by the gnomonic projection."""
        east, north = self.jacobian @ positions / ARCSEC_PER_RADIAN
        sine, cosine = np.sin(np.radians(self.dec)), np.cos(np.radians(self.dec))
        ra = self.ra + np.degrees(np.arctan2(east, cosine - north * sine))
        return ra % 360, np.degrees(np.arctan2(sine + north * cosine, np.hypot(east, cosine - north * sine)))
