"""The fit config: a user's fixed values, priors, mask radius, image positions and satellites, read and validated.

Keys and priors are those of the simulator's config. Positions are in arcsec along the columns and rows, from the
lens's stated centre, or from the image's centre if none is stated.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from halfmode.lensing.modelling.settings import MASS
from halfmode.lensing.simulation.config.schema import Angle, Ellipticity, Offset, Size
from halfmode.lensing.simulation.priors import Prior, Scalar, build_range_validator, compute_midpoint, get_bounds
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath
from halfmode.runtime.settings import Settings, apply_overrides, read_toml

# The range to which `MassModel.apply_step` clips the slope.
Slope = Annotated[Scalar, build_range_validator(1.2, 2.8)]


class _ScalarSection(Settings):
    """A section whose values may be priors."""

    @model_validator(mode="after")
    def _validate_continuous_priors(self) -> Self:
        for name, value in self:
            if isinstance(value, Prior) and value.integers:
                raise ValueError(f"{name} is continuous, so its prior cannot be integers; use uniform")
        return self


class LensPriors(_ScalarSection):
    """The main lens. A number fixes a parameter, a prior replaces its default prior, and None retains that default."""

    theta_E: Size | None = None
    gamma: Slope | None = None
    e1: Ellipticity | None = None
    e2: Ellipticity | None = None
    center_x: Offset | None = None
    center_y: Offset | None = None
    gamma1: Ellipticity | None = None
    gamma2: Ellipticity | None = None
    a3: Ellipticity | None = None
    phi3: Angle | None = None
    a4: Ellipticity | None = None
    phi4: Angle | None = None

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        min_components = [max(low, -high, 0) for low, high in (get_bounds(e or 0.0) for e in (self.e1, self.e2))]
        if (ellipticity := abs(complex(*min_components))) > MASS.max_ellipticity:
            raise ValueError(f"e1 and e2 need |e| ≥ {ellipticity:.2f}, above the fit's limit of {MASS.max_ellipticity}")
        for order, amplitude, direction in ((3, self.a3, self.phi3), (4, self.a4, self.phi4)):
            is_amplitude_fixed = isinstance(amplitude, float)
            if isinstance(direction, Prior) or (direction is not None and not is_amplitude_fixed):
                raise ValueError(f"phi{order} can only be fixed, and only together with a{order}")
            if is_amplitude_fixed and amplitude and direction is None:
                raise ValueError(f"a{order} is fixed at {amplitude}, so phi{order} must be fixed too")
            if isinstance(amplitude, Prior) and (compute_midpoint(amplitude) or (amplitude.normal or (0,))[0]):
                raise ValueError(
                    f"the prior of a{order} applies to its cosine and sine terms, so it must be symmetric about 0"
                )
        return self


class Satellite(_ScalarSection):
    """A galaxy in the lens plane: a spherical power law, with light within about `light_radius` arcsec."""

    center_x: Offset
    center_y: Offset
    theta_E: Annotated[Scalar, build_range_validator(0, 100)] = Prior(normal=(0.1, 0.2), within=(0, 2))
    gamma: Slope = 2.0
    light_radius: float = Field(0.3, ge=0, le=10)


class Mask(Settings):
    """The fitted region: a circle of `radius` arcsec around the lens galaxy. By default it follows from θ_E."""

    radius: float | None = Field(None, gt=0, le=100)


class SourceOptions(Settings):
    """What the user knows of the source.

    Attributes:
        allow_unresolved: Fit images that look like point sources, as those of a compact galaxy may.
        assume_lensed: Lensing is known from spectra or colours, so the fit need not beat an unlensed model.
    """

    assume_lensed: bool = False
    allow_unresolved: bool = False


class Positions(Settings):
    """Images of one feature of the source, as `images` (x, y) or as a DS9 region `file`.

    In the source plane, each must lie within `tolerance` arcsec of their mean.
    """

    images: tuple[tuple[float, float], ...] | None = Field(None, min_length=2)
    file: Path | None = None
    tolerance: float = Field(0.1, ge=1e-3, le=10)

    @model_validator(mode="after")
    def _validate_images(self) -> Self:
        if (self.images is None) == (self.file is None):
            raise ValueError("set exactly one of images = [[x, y], [x, y], …] and file")
        if self.images and len(set(self.images)) < len(self.images):
            raise ValueError("images lists one position twice")
        return self


class FitConfig(Settings):
    """The user's settings for the fit of a lens. docs/fit-config.md describes the keys."""

    lens: LensPriors = LensPriors()
    mask: Mask = Mask()
    source: SourceOptions = SourceOptions()
    positions: Positions | None = None
    satellites: tuple[Satellite, ...] = Field((), max_length=10)

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        """The keys of the fixed parameters, such as "lens.gamma" and "satellites.0.center_x"."""
        sections = {"lens": self.lens} | {f"satellites.{index}": item for index, item in enumerate(self.satellites)}
        return tuple(
            f"{prefix}.{name}"
            for prefix, section in sections.items()
            for name, value in section
            if isinstance(value, float) and name != "light_radius"
        )

    def to_minimal_dict(self) -> dict[str, Any]:
        """Return the values that differ from the defaults, as JSON types that `parse` accepts."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def merge(self, other: FitConfig, origin: str) -> Self:
        """Return a copy with each key that `other` sets. Positions and satellites are replaced as a whole."""
        overrides = other.model_dump(mode="json", exclude_unset=True)
        for section in ("lens", "mask", "source"):
            overrides |= {f"{section}.{key}": value for key, value in overrides.pop(section, {}).items()}
        return self.parse(self.to_minimal_dict(), overrides, origin)


FitConfigLike = FitConfig | Mapping[str, Any] | StrPath


def load_fit_config(config: FitConfigLike | None) -> FitConfig:
    """Read and validate a fit config.

    Args:
        config: A TOML file, a mapping with nested or dotted keys, a `FitConfig`, or None for the defaults.

    Returns:
        The config. The path of a region file is made absolute, and in a TOML file it is relative to that file.
    """
    if config is None or isinstance(config, FitConfig):
        parsed, directory = config or FitConfig(), Path()
    elif isinstance(config, Mapping):
        parsed, directory = FitConfig.parse(apply_overrides({}, config), origin="fit_config"), Path()
    else:
        parsed, directory = FitConfig.parse(read_toml(Path(config)), origin=str(config)), Path(config).parent
    if not (parsed.positions and parsed.positions.file):
        return parsed
    if not (path := (directory / parsed.positions.file.expanduser()).absolute()).is_file():
        raise InputError(f"positions.file in the fit config is {path}, which is not a file")
    return parsed.model_copy(update={"positions": parsed.positions.model_copy(update={"file": path})})


def fix_parameters(config: FitConfig, values: Mapping[str, Any]) -> FitConfig:
    """Return `config` with `values`, whose keys are dotted as in `--fix lens.gamma=2`."""
    for key in values:
        if key.lower() in map(str.lower, LensPriors.model_fields):
            raise InputError(f"--fix {key}: the main lens's key is lens.{key}")
        if not key.lower().startswith(("lens.", "mask.")):
            raise InputError(f"--fix {key}: only keys of lens and mask can be fixed; set others in a fit config")
    return FitConfig.parse(config.to_minimal_dict(), values, origin="--fix") if values else config
