"""The sections of a config, with the default and the range of each key."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from halfmode.inference.hyperparameters import TrainingHyperparameters
from halfmode.lensing.raytracing import MAX_HALOS
from halfmode.lensing.simulation.config.layers import ConfigLayer, resolve_config
from halfmode.lensing.simulation.config.named_defaults import INSTRUMENT_DEFAULTS, RECIPE_DEFAULTS
from halfmode.lensing.simulation.priors import Prior, Scalar, build_range_validator, get_bounds
from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.settings import Settings

MAX_RAYS_PER_SIDE = 4096

PROFILES = {"power_law", "nfw", "truncated_nfw", "cored_nfw"}  # `register_profile` adds to these

Name = Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True)]
Ellipticity = Annotated[Scalar, build_range_validator(-0.6, 0.6)]
Offset = Annotated[Scalar, build_range_validator(-100, 100)]
Angle = Annotated[Scalar, build_range_validator(-7, 7)]
Magnitude = Annotated[Scalar, build_range_validator(5, 40)]
Size = Annotated[Scalar, build_range_validator(1e-3, 100)]
Mass = Annotated[Scalar, build_range_validator(1e4, 1e13)]
UnitInterval = Annotated[Scalar, build_range_validator(0, 1)]
_UNIFORM_ANGLE = Prior(uniform=(0, 2 * math.pi))


class MainLens(Settings):
    """An elliptical power law with external shear (`gamma1`, `gamma2`) and multipoles of order 3 and 4."""

    theta_E: Size = 1.0
    gamma: Annotated[Scalar, build_range_validator(1.01, 2.99)] = 2.0
    e1: Ellipticity = 0.0
    e2: Ellipticity = 0.0
    center_x: Offset = 0.0
    center_y: Offset = 0.0
    gamma1: Ellipticity = 0.0
    gamma2: Ellipticity = 0.0
    a3: Ellipticity = 0.0
    phi3: Angle = _UNIFORM_ANGLE
    a4: Ellipticity = 0.0
    phi4: Angle = _UNIFORM_ANGLE


class LensLight(Settings):
    """A Sérsic profile centred on the lens, with `envelope_share` of the flux in a second Sérsic profile."""

    magnitude: Magnitude = 17.0
    R_sersic: Size = 1.5
    n_sersic: Annotated[Scalar, build_range_validator(0.5, 8)] = 4.0
    e1: Ellipticity = 0.0
    e2: Ellipticity = 0.0
    envelope_share: Annotated[Scalar, build_range_validator(0, 0.99)] = 0.0
    envelope_size: Annotated[Scalar, build_range_validator(0.01, 100)] = 3.0
    envelope_n_sersic: Annotated[Scalar, build_range_validator(0.5, 8)] = 1.0
    envelope_e1: Ellipticity = 0.0
    envelope_e2: Ellipticity = 0.0


class Source(Settings):
    """The position, rotation, brightness and size of the source galaxy."""

    center_x: Offset = 0.0
    center_y: Offset = 0.0
    angle: Angle = _UNIFORM_ANGLE
    magnitude: Magnitude | None = None
    R_half: Size | None = None
    faintest_surface: Magnitude | None = None
    dimming: bool = True
    spectral_index: Annotated[Scalar, build_range_validator(-3, 8)] = 2.0
    zero_point: Magnitude | None = None


class Galaxies(Settings):
    """The selection of real source galaxies, their augmentation, and their mixing with synthetic ones."""

    infinite_key_suffixes = ("faintest", "max_redshift", "min_radius")

    split: Literal["all", "train", "validation", "test"] = "all"
    where: dict[str, bool | float | str] = Field(default_factory=dict)
    leave_out: Path | None = None
    faintest: float = 20.0
    max_redshift: float = 1.0
    min_side: int = 64
    min_radius: float = 10.0
    procedural_share: float | None = Field(None, ge=0, le=1)
    vary: bool | None = None
    procedural: Literal["broad", "smooth"] = "broad"
    images_per_made_galaxy: int = Field(64, ge=1)


class Halos(Settings):
    """The keys that subhalos and line-of-sight halos have in common. Masses are M200 in M☉."""

    profile: Name = "truncated_nfw"
    mass_min: Mass = 1e7
    mass_max: Mass = 1e10
    gamma_scatter: Annotated[Scalar, build_range_validator(0, 0.5)] = 0.1
    ellipticity: Annotated[Scalar, build_range_validator(0, 0.5)] = 0.2
    concentration_relation: (
        tuple[Annotated[float, Field(ge=0, le=2)], Annotated[float, Field(ge=-0.3, le=0.3)]] | None
    ) = None
    concentration_factor: Annotated[Scalar, build_range_validator(0.01, 100)] = 1.0
    concentration_scatter: UnitInterval = 0.1
    core_size: Annotated[Scalar, build_range_validator(0.02, 0.9)] = 0.5
    collapsed_fraction: UnitInterval = 0.0
    collapsed_per_dex: Annotated[Scalar, build_range_validator(-10, 10)] = 0.0
    collapsed_gamma: Annotated[Scalar, build_range_validator(2, 2.99)] = 2.8
    mass_sheet: bool = True
    centred_sheet: bool = True

    @model_validator(mode="after")
    def _validate_profile_and_masses(self) -> Self:
        if self.profile not in PROFILES:
            raise ValueError(f"unknown profile '{self.profile}'; {suggest_name(self.profile, PROFILES)}")
        if get_bounds(self.mass_min)[1] > get_bounds(self.mass_max)[0]:
            raise ValueError(f"mass_min ({self.mass_min}) is above mass_max ({self.mass_max})")
        return self


class Subhalos(Halos):
    """The subhalo population. `count`, if set, overrides `log10_surface_density`."""

    count: Annotated[Scalar, build_range_validator(0, MAX_HALOS)] | None = None
    log10_surface_density: Annotated[Scalar, build_range_validator(-10, 1)] = -1.6
    mass_slope: Annotated[Scalar, build_range_validator(-3, 0)] = -1.9
    placement: Literal["field", "arcs"] = "field"
    arc_threshold: UnitInterval = 0.5
    host_radius_kpc: Annotated[Scalar, build_range_validator(10, 5000)] = 400.0


class LineOfSight(Halos):
    """Field halos on `planes` lens planes. `amplitude` scales the Sheth-Tormen mass function."""

    amplitude: Annotated[Scalar, build_range_validator(0, 100)] = 1.0
    planes: int = Field(16, ge=2, le=500)


class WarmDarkMatter(Settings):
    """`inverse_kev` is the inverse particle mass, which is 0 for cold dark matter. `particle_kev` overrides it."""

    particle_kev: Annotated[Scalar, build_range_validator(0.1, math.inf)] | None = None
    inverse_kev: Annotated[Scalar, build_range_validator(0, 10)] = 0.0


class Instrument(Settings):
    """The pixel grid, noise and PSF. `name` selects defaults from instruments.toml."""

    name: str | None = None
    filter: str = "F814W"
    pixels: int = Field(100, ge=8, le=2048)
    pixel_scale: float = Field(0.04, gt=1e-4, le=2)
    zero_point: Magnitude = 25.94
    exposure: Annotated[Scalar, build_range_validator(1e-3, 1e12)] = 2200.0
    sky_brightness: Magnitude = 22.3
    read_noise: Annotated[Scalar, build_range_validator(0, 1000)] = 4.0
    background_rms: Annotated[Scalar, build_range_validator(1e-9, 1e6)] | None = None
    noise_correlation: Annotated[Scalar, build_range_validator(0, 0.7)] = 0.0
    shot_noise_share: Annotated[Scalar, build_range_validator(0.01, 1)] = 1.0
    cosmic_rays: Annotated[Scalar, build_range_validator(0, 1000)] = 0.0
    masked_share: Annotated[Scalar, build_range_validator(0, 0.9)] = 0.0
    psf_fwhm: Annotated[Scalar, build_range_validator(0, 5)] = 0.1
    psf_wings: tuple[tuple[Annotated[float, Field(gt=0, lt=1)], Annotated[float, Field(ge=1, le=50)]], ...] = ()
    psf_file: Path | None = None
    psf_is_effective: bool = True

    @model_validator(mode="before")
    @classmethod
    def _apply_instrument_defaults(cls, data: object) -> object:
        return INSTRUMENT_DEFAULTS.apply_defaults(cls.normalise_spelling(data)) if isinstance(data, Mapping) else data

    @model_validator(mode="after")
    def _validate_wing_fractions(self) -> Self:
        if sum(fraction for fraction, _ in self.psf_wings) >= 1:
            raise ValueError(f"psf_wings is {self.psf_wings}; its flux fractions must sum to less than 1")
        return self

    @property
    def grid_description(self) -> str:
        return f"{self.pixels}×{self.pixels} pixels of {self.pixel_scale:g}″"

    @property
    def psf_gaussians(self) -> tuple[tuple[float, float], ...]:
        """(flux fraction, σ relative to the core's σ) of the core Gaussian and of each wing."""
        return (1.0 - sum(fraction for fraction, _ in self.psf_wings), 1.0), *self.psf_wings


class PreprocessingSettings(Settings):
    """`[preparation]`, which makes a model apply to observed lenses. `known` lists the per-lens network inputs."""

    inner_radius: float = Field(0.4, ge=0, le=10)
    known: tuple[Literal["z_lens", "z_source"], ...] = ("z_lens", "z_source")


class Accuracy(Settings):
    """The rays per pixel side, and the approximate error in arcsec allowed in the halos' summed deflection."""

    supersampling: int = Field(4, ge=1, le=16)
    tolerance: float = Field(5e-6, ge=0, le=1e-2)


class Training(TrainingHyperparameters):
    """The network and its training. `recipe` selects the defaults of the other keys."""

    recipe: str = "halfmode"
    encoder: Name = "arcs"
    inputs: Literal["channels", "whitened"] = "channels"
    head: Literal["series", "classifier"] = "series"
    degree: int = Field(10, ge=1, le=30)
    turns: bool = True
    repeats: int = Field(2, ge=1, le=64)
    hardening: float = Field(0.15, ge=0, le=10)
    validation_images: int = Field(2000, ge=8, le=100_000)

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe_defaults(cls, data: object) -> object:
        if not isinstance(data, Mapping):
            return data
        return RECIPE_DEFAULTS.apply_defaults({"recipe": "halfmode", **cls.normalise_spelling(data)})


class LensConfig(Settings):
    """A lens population, its instrument, and the parameters to infer. Each scalar is a number or a prior."""

    infer: tuple[str, ...] = Field(("gamma",), min_length=1, max_length=2)
    gamma: Annotated[Scalar, build_range_validator(1.01, 2.99)] = Prior(uniform=(1.1, 2.9))
    z_lens: Annotated[Scalar, build_range_validator(-math.inf, 15)] = 0.5
    z_source: Annotated[Scalar, build_range_validator(-math.inf, 15)] = 1.0
    lens: MainLens = MainLens()
    lens_light: LensLight | None = None
    source: Source = Source()
    galaxies: Galaxies = Galaxies()
    subhalos: Subhalos = Subhalos()
    line_of_sight: LineOfSight | None = None
    wdm: WarmDarkMatter = WarmDarkMatter()
    instrument: Instrument = Instrument()
    preparation: PreprocessingSettings | None = None
    accuracy: Accuracy = Accuracy()
    training: Training = Training()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if get_bounds(self.z_lens)[0] < 1e-3 or get_bounds(self.z_lens)[1] >= get_bounds(self.z_source)[0]:
            raise ValueError(
                f"z_lens is {self.z_lens} and z_source is {self.z_source}; "
                "the lens must lie between the observer and the source, 0 < z_lens < z_source"
            )
        if self.instrument.pixels * self.accuracy.supersampling > MAX_RAYS_PER_SIDE:
            raise ValueError(
                f"instrument.pixels × accuracy.supersampling is {self.instrument.pixels} × "
                f"{self.accuracy.supersampling}, past the limit of {MAX_RAYS_PER_SIDE}"
            )
        if self.preparation is None and self.instrument.masked_share != 0:
            raise ValueError("instrument.masked_share needs a [preparation] section, which fills masked pixels")
        if self.source.faintest_surface is not None and None in (self.source.magnitude, self.source.R_half):
            raise ValueError("source.faintest_surface needs source.magnitude and source.R_half")
        scalars = self.scalars()
        for name in self.infer:
            if name not in scalars:
                raise ValueError(f"infer names '{name}', which is not a scalar key; {suggest_name(name, scalars)}")
        return self

    def replace(self, overrides: Mapping[str, Any] | None) -> Self:
        """Return a copy with `overrides` applied, by the same rules as for a preset."""
        return (
            resolve_config(type(self), self.to_explicit_dict(), [ConfigLayer.from_overrides(overrides)], "settings")
            if overrides
            else self
        )

    def __repr__(self) -> str:
        inferred = " and ".join(self.infer)
        return f"<LensConfig of {inferred}: {self.subhalos.profile} subhalos, {self.instrument.grid_description}>"

    def scalars(self) -> dict[str, float | Prior]:
        """Return every value that is a number or a prior, by dotted key."""
        return dict(_iterate_scalars(self, ""))


def get_inferred_priors(config: LensConfig) -> dict[str, Prior]:
    """Return the prior of each key in `config.infer`. Raise `InputError` if a key is fixed or overridden."""
    scalars = config.scalars()
    priors = {}
    for name in config.infer:
        if not isinstance(prior := scalars[name], Prior):
            raise InputError(f"{name} is to be inferred, so it needs a prior and not the fixed value {prior}")
        priors[name] = prior
    if config.wdm.particle_kev is not None and "wdm.inverse_kev" in config.infer:
        raise InputError("wdm.inverse_kev is to be inferred, but wdm.particle_kev overrides it")
    return priors


def _iterate_scalars(settings: Settings, prefix: str) -> Iterator[tuple[str, float | Prior]]:
    for name, value in settings:
        if isinstance(value, float | Prior):
            yield prefix + name, value
        elif isinstance(value, Settings) and not isinstance(
            value, Galaxies | PreprocessingSettings | Accuracy | Training
        ):
            yield from _iterate_scalars(value, f"{prefix}{name}.")
