"""Pools of synthetic lenses with halos, fitted as real ones are, for the calibration and the tests of the limit."""

from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path

import population_unlike
from lens_mocks import STAMPS

from halfmode import lensing
from halfmode.wdm import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY

BATCH_SIZE = 60
REDSHIFTS = {"z_lens": 0.5, "z_source": 2.0}
HST_OVERRIDES = {"instrument.name": "hst-acs-f814w", "instrument.pixels": 72, "instrument.exposure": 8800}
DEEP_OVERRIDES = {"instrument.exposure": 36000}
EUCLID_OVERRIDES = {"instrument.name": "euclid-vis", "instrument.pixels": 40}


@dataclass(frozen=True)
class Pool:
    """A seeded set of lenses. If `inverse_particle_mass` (1/keV) is None, it and Σ follow the preset's priors."""

    split: str
    seed: int
    lens_count: int
    inverse_particle_mass: float | None = None
    overrides: dict = field(default_factory=dict)
    simulate_observations: object = lensing.Simulator.observations
    preset: str = "mass-function"

    def build_simulator(self):
        selection = {"galaxies.split": self.split, "galaxies.procedural_share": 0.25 * (self.split == "train")}
        # Hosts scatter about the mean that `limit` assumes.
        truths = {
            INVERSE_MASS_KEY: self.inverse_particle_mass,
            SURFACE_DENSITY_KEY: {"normal": [-1.6, 0.2], "within": [-2.6, -0.6]},
        }
        overrides = REDSHIFTS | selection | ({} if self.inverse_particle_mass is None else truths) | self.overrides
        return lensing.Simulator(self.preset, sources=STAMPS, seed=self.seed, overrides=overrides)

    def fit_batch(self, directory, name, batch_index):
        """Fit batch `batch_index` of the pool, unless its file exists."""
        indices = range(self.lens_count)[batch_index * BATCH_SIZE : (batch_index + 1) * BATCH_SIZE]
        path = directory / f"{name}.{batch_index}.h5"
        if indices and not path.exists():
            lensing.fit(
                self.simulate_observations(self.build_simulator(), indices), path, overrides=REDSHIFTS, threads=1
            )


def list_fitted_batches(directory, name):
    """List the files of the pool's consecutive fitted batches."""
    return list(takewhile(Path.exists, (directory / f"{name}.{batch_index}.h5" for batch_index in count())))


CALIBRATION_POOLS = {
    "train-jwst-1": Pool("train", 11, 60),
    "train-jwst-2": Pool("train", 12, 60),
    "train-jwst-3": Pool("train", 15, 240, {"uniform": [0, 0.55]}),
    "train-hst": Pool("train", 13, 30, overrides=HST_OVERRIDES),
    "train-euclid": Pool("train", 14, 30, overrides=EUCLID_OVERRIDES),
}
TEST_POOLS = {
    "cold": Pool("test", 21, 120, 0.0),
    "2kev": Pool("test", 22, 120, 1 / 2),
    "3kev": Pool("test", 23, 120, 1 / 3),
    "5kev": Pool("test", 24, 120, 1 / 5),
    "8kev": Pool("test", 25, 120, 1 / 8),
    "fixed-density": Pool("test", 20, 120, {"uniform": [0, 0.7]}, {SURFACE_DENSITY_KEY: -1.6}),
    "2kev-hst": Pool("test", 126, 120, 1 / 2, HST_OVERRIDES),
    "cold-hst": Pool("test", 136, 30, 0.0, HST_OVERRIDES),
    "2kev-euclid": Pool("test", 127, 30, 1 / 2, EUCLID_OVERRIDES),
    "cold-euclid": Pool("test", 137, 30, 0.0, EUCLID_OVERRIDES),
    "2kev-deep": Pool("test", 131, 30, 1 / 2, DEEP_OVERRIDES),
    "cold-deep": Pool("test", 141, 30, 0.0, DEEP_OVERRIDES),
    "2kev-pyhalo": Pool("test", 132, 30, 1 / 2, simulate_observations=population_unlike.simulate_pyhalo_halos),
    "cold-pyhalo": Pool("test", 142, 30, 0.0, simulate_observations=population_unlike.simulate_pyhalo_halos),
    "2kev-wide-psf": Pool("test", 128, 30, 1 / 2, simulate_observations=population_unlike.simulate_wide_psf),
    "2kev-twisted": Pool("test", 133, 30, 1 / 2, {"lens.theta_E": 0.85}, population_unlike.simulate_twist_and_disc),
    "2kev-two-sources": Pool("test", 134, 30, 1 / 2, simulate_observations=population_unlike.simulate_second_source),
    "2kev-correlated": Pool("test", 129, 30, 1 / 2, {"instrument.noise_correlation": 0.3}),
    "no-halos": Pool("test", 130, 30, 0.7, {SURFACE_DENSITY_KEY: -9, "line_of_sight.amplitude": 0}),
}
COLLAPSED_POOLS = {
    f"collapsed-{fraction}": Pool(
        "test", seed, lens_count, 0.0, {"subhalos.collapsed_fraction": fraction}, preset="self-interacting"
    )
    for seed, lens_count, fraction in ((51, 60, 0.0), (52, 120, 0.5))
}
POOLS = CALIBRATION_POOLS | TEST_POOLS | COLLAPSED_POOLS
