"""`halfmode galaxy image`: mock images of one simulated galaxy."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.galaxies.images.camera import (
    COUNT_RATE,
    LUMINOSITY,
    MAX_VIEWS,
    Camera,
    CameraSettings,
    ImageSpecification,
)
from halfmode.galaxies.particles import Stars
from halfmode.galaxies.readers.snapshots import SnapshotSelection, read_stars
from halfmode.galaxies.results import GalaxyResult
from halfmode.imaging.fits_io import MAX_PIXELS, write_image
from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import with_reserved_output
from halfmode.runtime.outputs import StrPath, validate_output_path
from halfmode.runtime.progress import report_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "galaxy image"
_FITS_UNITS = {COUNT_RATE: "electron/s", LUMINOSITY: "erg/s/Hz"}


class ImageCommandSettings(CameraSettings, SnapshotSelection):
    """The `--set` keys of `galaxy image`."""


@dataclass(frozen=True, repr=False)
class GalaxyImages(GalaxyResult):
    """Mock images of one galaxy.

    `pixels` has shape (views, rows, columns), in `optics.unit`. `axes[view]` holds the unit vectors along increasing
    column, along increasing row and towards the observer. `particles` is the number of star particles.
    """

    pixels: np.ndarray
    axes: np.ndarray
    optics: ImageSpecification
    name: str
    particles: int
    stand_in: bool
    settings: Mapping[str, Any]
    seed: int

    @property
    def fluxes(self) -> np.ndarray:
        """The sum of each view's pixels, in `optics.unit`."""
        return self.pixels.sum((1, 2), dtype=float)

    def __str__(self) -> str:
        optics, view_count = self.optics, len(self.pixels)
        return (
            f"{self.name}{self.label_suffix}: {self.particles:,} stars\n"
            f"{view_count} {'view' if view_count == 1 else 'views'} in {optics.band} at z = {optics.redshift:g}, "
            f"{optics.pixels} × {optics.pixels} pixels of {optics.pixel_kpc:.4g} kpc\n"
            f"Light in the field {self.fluxes.mean():.4g} {optics.unit}, noise per pixel {optics.noise:.3g}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the image specification and the fluxes, as `--json` prints them."""
        metadata = {"name": self.name, "particles": self.particles, "label": self.label}
        return {**metadata, **self.optics.to_dict(), "fluxes": self.fluxes.tolist()}

    def to_table(self) -> Any:
        """Return an astropy table of each view's flux and line of sight."""
        from astropy.table import Table

        columns = {"view": range(len(self.pixels)), "flux": self.fluxes, "to_observer": self.axes[:, 2]}
        return Table(columns, meta=self.to_dict())

    def write(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the images as a FITS cube, with the image specification in its header."""
        optics = self.optics
        cards = {
            "BUNIT": _FITS_UNITS.get(optics.unit, optics.unit),
            "OBJECT": self.name,
            "FILTER": optics.band,
            "REDSHIFT": optics.redshift,
            "DISTMPC": self.settings["distance_mpc"],
            "PIXKPC": optics.pixel_kpc,
            "PIXSCALE": optics.pixel_arcsec,
            "PSFKPC": optics.psf_fwhm_kpc,
            "MAGZERO": optics.zero_point,
            "NOISE": optics.noise,
            "STANDIN": self.label,
            "SEED": self.seed,
            "SETTINGS": json.dumps(self.settings),
        }
        write_image(
            path,
            self.pixels,
            KIND,
            {keyword: value for keyword, value in cards.items() if value is not None},
            overwrite,
        )

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.galaxies.plots import plot_images

        return plot_images(self, **options)


def validate_view_count(view_count: int, pixels_per_side: int) -> None:
    """Raise `InputError` unless the image cube is non-empty and within the size limits."""
    max_view_count = min(MAX_VIEWS, MAX_PIXELS // pixels_per_side**2)
    if not 1 <= view_count <= max_view_count:
        raise InputError(f"views is {view_count}; at this image size it must be from 1 to {max_view_count:,}")


@with_reserved_output
def image(
    snapshot: StrPath | Stars,
    output: StrPath | None = None,
    *,
    views: int = 1,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    threads: int | None = None,
    overwrite: bool = False,
) -> GalaxyImages:
    """Render mock images of a simulated galaxy.

    Args:
        snapshot: An AREPO snapshot, its directory of chunk files, a TNG cut-out, or `Stars`.
        output: The FITS file to write the image cube to.
        views: The number of viewing directions.
        overrides: Host and camera settings, by key, as `--set` takes them.
        seed: The random seed.
        threads: The number of threads; by default one per core.
        overwrite: Replace existing outputs.

    Returns:
        The images, by default in erg/s/Hz per pixel, or in e⁻/s if a redshift or distance is set.
    """
    settings = ImageCommandSettings.parse({}, overrides)
    validate_view_count(views, settings.pixels)
    if output is not None:
        validate_output_path(output, overwrite)
    camera = Camera.from_settings(settings)
    if isinstance(snapshot, Stars):
        stars, name = snapshot, snapshot.name
    else:
        stars, name = read_stars(snapshot, settings, with_gas=settings.dust), Path(snapshot).name
    with report_progress("Imaging", views) as update_progress:
        pixels, axes = camera.render_views(stars, views, (seed,), threads, update_progress)
    images = GalaxyImages(
        pixels, axes, camera.specification, name, len(stars), stars.stand_in, settings.to_dict(), seed
    )
    if output is not None:
        images.write(output, overwrite)
    return images
