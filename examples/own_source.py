"""Use a custom source model: any function from a random generator to a `Stamp`."""

import numpy as np

from halfmode import lensing


def merging_pair(rng: np.random.Generator) -> lensing.Stamp:
    y, x = np.mgrid[-48:48, -48:48]
    half_separation = rng.uniform(5, 15)
    pixels = np.exp(-np.hypot(x - half_separation, y) / 5) + rng.uniform(0.3, 1) * np.exp(
        -np.hypot(x + half_separation, y) / 4
    )
    # With no redshift or zero point, each image draws a distance and a magnitude for it.
    return lensing.Stamp(pixels, pixel_scale=0.03)


dataset = lensing.simulate("zhang2022", 20, "pairs.h5", sources=merging_pair)
print(dataset)
