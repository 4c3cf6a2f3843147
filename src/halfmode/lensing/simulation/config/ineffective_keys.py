"""Find the config keys that have no effect because of the values of other keys."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

SourceKind = Literal["synthetic", "function", "stamps", "cosmos"]

_HALO_SECTIONS = "subhalos", "line_of_sight"
_COSMOS_CUTS = "leave_out", "faintest", "max_redshift", "min_side", "min_radius"


@dataclass(frozen=True)
class IneffectiveKeys:
    """`keys` have no effect because of the values of the keys `causes`. `reason` completes "KEY has no effect ..."."""

    keys: tuple[str, ...]
    causes: tuple[str, ...]
    reason: str


def _build_dotted_keys(section: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names)


def _flag_overridden_keys(keys: tuple[str, ...], cause: str) -> IneffectiveKeys:
    return IneffectiveKeys(keys, (cause,), f'because {cause} overrides it; remove it, or set {cause} = "none"')


def _flag_disabled_keys(keys: tuple[str, ...], cause: str, value: object) -> IneffectiveKeys:
    return IneffectiveKeys(keys, (cause,), f"while {cause} is {str(value).lower()}; remove it, or change {cause}")


def find_ineffective_keys(values: Mapping[str, Any]) -> Iterator[IneffectiveKeys]:
    """Yield the ineffective keys of `values`, a complete config indexed by dotted key."""
    for cause, keys in {
        "subhalos.count": ("subhalos.log10_surface_density",),
        "wdm.particle_kev": ("wdm.inverse_kev",),
        "source.magnitude": _build_dotted_keys("source", "dimming", "spectral_index"),
        "instrument.background_rms": _build_dotted_keys("instrument", "sky_brightness", "read_noise"),
        "instrument.psf_file": _build_dotted_keys("instrument", "psf_fwhm", "psf_wings"),
    }.items():
        if values[cause] is not None:
            yield _flag_overridden_keys(keys, cause)
    envelope_keys = _build_dotted_keys("lens_light", "envelope_size", "envelope_n_sersic", "envelope_e1", "envelope_e2")
    for cause, value, keys in (
        ("lens.a3", 0, ("lens.phi3",)),
        ("lens.a4", 0, ("lens.phi4",)),
        ("lens_light.envelope_share", 0, envelope_keys),
        ("source.dimming", False, ("source.spectral_index",)),
        ("subhalos.placement", "field", ("subhalos.arc_threshold",)),
        ("instrument.psf_fwhm", 0, ("instrument.psf_wings",)),
        ("instrument.psf_file", None, ("instrument.psf_is_effective",)),
        ("training.head", "classifier", ("training.degree",)),
    ):
        if values.get(cause) == value:
            yield _flag_disabled_keys(keys, cause, value)
    yield from _find_ineffective_halo_keys(values)


def _find_ineffective_halo_keys(values: Mapping[str, Any]) -> Iterator[IneffectiveKeys]:
    profiles = {section: values[f"{section}.profile"] for section in _HALO_SECTIONS if f"{section}.profile" in values}
    if "power_law" not in profiles.values():
        causes = tuple(f"{section}.profile" for section in profiles)
        yield IneffectiveKeys(("gamma",), causes, "while no halos are power laws; remove it, or set subhalos.profile")
    for section, profile in profiles.items():
        if profile == "power_law":
            keys = _build_dotted_keys(
                section, "concentration_relation", "concentration_factor", "concentration_scatter"
            )
            keys += _build_dotted_keys(section, "collapsed_fraction", "collapsed_per_dex", "collapsed_gamma")
        else:
            keys = _build_dotted_keys(section, "gamma_scatter", "ellipticity")
        if profile != "cored_nfw":
            keys += _build_dotted_keys(section, "core_size")
        if profile not in ("truncated_nfw", "cored_nfw"):
            keys += _build_dotted_keys(section, "host_radius_kpc")
        yield _flag_disabled_keys(keys, f"{section}.profile", profile)
        collapse_keys = _build_dotted_keys(section, "collapsed_fraction", "collapsed_per_dex")
        if all(values[key] == 0 for key in collapse_keys):
            reason = f"while {section}.collapsed_fraction is 0; remove it, or increase that fraction"
            yield IneffectiveKeys(_build_dotted_keys(section, "collapsed_gamma"), collapse_keys, reason)
        if not values[f"{section}.mass_sheet"]:
            yield _flag_disabled_keys(_build_dotted_keys(section, "centred_sheet"), f"{section}.mass_sheet", False)
    if values["subhalos.mass_min"] == values["subhalos.mass_max"]:
        mass_bound_keys = _build_dotted_keys("subhalos", "mass_min", "mass_max")
        yield IneffectiveKeys(
            ("subhalos.mass_slope",), mass_bound_keys, "while mass_min equals mass_max; remove it, or widen the range"
        )


def find_ineffective_galaxy_keys(
    values: Mapping[str, Any], sources: SourceKind, training: bool
) -> Iterator[IneffectiveKeys]:
    """Yield the keys of `[galaxies]` that have no effect for this type of `sources`.

    Training selects the splits itself. By default, it augments real galaxies and mixes in synthetic ones.
    """

    def flag_keys(names: Iterable[str], reason: str) -> IneffectiveKeys:
        return IneffectiveKeys(_build_dotted_keys("galaxies", *names), (), reason)

    if sources in ("synthetic", "function"):
        real_galaxy_keys = "split", "where", "procedural_share", "vary", *_COSMOS_CUTS
        yield flag_keys(real_galaxy_keys, "without real galaxies; remove it, or supply them with --sources")
        if sources == "function":
            yield flag_keys(["procedural"], "while a function generates the sources; remove it")
        return
    if sources == "stamps":
        yield flag_keys(
            _COSMOS_CUTS, "on FITS stamps, since it filters a COSMOS catalogue; select them with galaxies.where"
        )
    if training:
        yield flag_keys(["split"], "in training, which uses the train and validation splits; remove it")
    synthetic_fraction, is_augmented = (
        training if values[key] is None else values[key]
        for key in _build_dotted_keys("galaxies", "procedural_share", "vary")
    )
    if not synthetic_fraction:
        unused_keys = ["procedural"] if is_augmented else ["procedural", "images_per_made_galaxy"]
        yield flag_keys(unused_keys, "while all sources are real; remove it, or set galaxies.procedural_share")
