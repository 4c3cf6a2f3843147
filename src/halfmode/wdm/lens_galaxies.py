"""The lens galaxies of a set of lens fits, as inputs of a galaxy model."""

from collections.abc import Iterator

import numpy as np

from halfmode.galaxies.images.lens_light import LensGalaxy
from halfmode.lensing.modelling.collection import LensFits, load_fits
from halfmode.lensing.modelling.results import LensFit
from halfmode.runtime.outputs import StrPath

# The centre is the centroid of the pixels within this fraction of the light profile's range from its peak.
_CORE_FRACTION = 0.5


def extract_lens_galaxy(fit: LensFit) -> LensGalaxy:
    """Return the model light of the lens galaxy of `fit`, and of any neighbours that it models, without the arcs."""
    if "lens_light" not in fit.images or not np.isfinite(fit.images["lens_light"]).any():
        return LensGalaxy(fit.name, None, reason=fit.reason)
    light, facts = np.asarray(fit.images["lens_light"], float), fit.facts
    threshold = np.nanmax(light) - _CORE_FRACTION * (np.nanmax(light) - np.nanmin(light))
    row, column = np.mean(np.nonzero(light >= threshold), axis=1).tolist()
    pixels = light + np.nan_to_num(fit.images.get("unlensed", 0.0))
    return LensGalaxy(
        fit.name, pixels, (row, column), facts.origin, facts.pixel_scale, facts.z_lens, facts.filter, facts.zero_point
    )


def read_lens_galaxies(fits: StrPath | LensFits) -> Iterator[LensGalaxy]:
    """Yield the galaxy of each lens, for `galaxies.predict`.

    Args:
        fits: The result of `lensing.fit` or `lensing.scan`, or its HDF5 file.

    Returns:
        Each fit's lens light and neighbours, with the arcs removed.
    """
    return map(extract_lens_galaxy, fits if isinstance(fits, LensFits) else load_fits(fits))
