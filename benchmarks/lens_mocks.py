"""Simulators of synthetic lenses for three telescopes, for the benchmarks of `lens fit` and `lens scan`."""

import os
from pathlib import Path

from halfmode import lensing

DATA = Path(os.environ.get("HALFMODE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
STAMPS = DATA / "sources" / "hst_stamps.fits.gz"


def build_uniform_prior(low, high):
    return {"uniform": [low, high]}


def build_symmetric_prior(half_width):
    return build_uniform_prior(-half_width, half_width)


_LENS_PRIORS = {
    "gamma": {"normal": [2.0, 0.15], "within": [1.6, 2.4]},
    **{name: build_symmetric_prior(0.15) for name in ("e1", "e2")},
    **{name: build_symmetric_prior(0.1) for name in ("center_x", "center_y")},
    **{name: build_symmetric_prior(0.06) for name in ("gamma1", "gamma2")},
    **{name: build_uniform_prior(0, 0.015) for name in ("a3", "a4")},
}
_LIGHT_PRIORS = {
    "n_sersic": build_uniform_prior(2.5, 5),
    "envelope_share": build_uniform_prior(0, 0.5),
    "envelope_size": build_uniform_prior(1, 3),
    **{name: build_symmetric_prior(0.15) for name in ("e1", "e2", "envelope_e1", "envelope_e2")},
}
# Instrument, pixels per side, z_lens, z_source, and the ranges of: θ_E, lens magnitude, lens size, source magnitude
# and source size. Angles are in arcsec.
_TELESCOPE_SETTINGS = {
    "hst": ("hst-acs-f814w", 120, 0.2, 0.6, (0.8, 1.6), (16, 18), (0.8, 2.5), (21.8, 23.5), (0.08, 0.35)),
    "jwst": ("jwst-nircam-f200w", 150, 0.5, 2.0, (0.7, 1.3), (18.5, 20.5), (0.5, 1.2), (22.5, 24), (0.08, 0.3)),
    "euclid": ("euclid-vis", 70, 0.4, 1.5, (0.9, 1.8), (18, 20), (0.6, 1.5), (22, 23.5), (0.1, 0.35)),
}
TELESCOPES = tuple(_TELESCOPE_SETTINGS)


def build_simulator(telescope, split, seed, **overrides):
    """Build a simulator of halo-free lenses with the real sources of `split`. Light and mass are independent."""
    (
        instrument,
        pixels_per_side,
        z_lens,
        z_source,
        einstein_radius,
        lens_magnitude,
        lens_size,
        source_magnitude,
        source_size,
    ) = _TELESCOPE_SETTINGS[telescope]
    config = {
        "z_lens": z_lens,
        "z_source": z_source,
        "lens": {**_LENS_PRIORS, "theta_E": build_uniform_prior(*einstein_radius)},
        "lens_light": {
            **_LIGHT_PRIORS,
            "magnitude": build_uniform_prior(*lens_magnitude),
            "R_sersic": {"log_uniform": lens_size},
        },
        "source": {
            "center_x": build_symmetric_prior(0.25),
            "center_y": build_symmetric_prior(0.25),
            "magnitude": build_uniform_prior(*source_magnitude),
            "R_half": {"log_uniform": source_size},
        },
        "galaxies": {"split": split},
        "subhalos": {"count": 0},
        "instrument": {"name": instrument, "pixels": pixels_per_side},
        "accuracy": {"supersampling": 4},
    }
    return lensing.Simulator(lensing.LensConfig.parse(config, overrides), sources=STAMPS, seed=seed)
