"""A fit as a COOLEST template: a JSON file, and the FITS images that it names.

COOLEST's grids are aligned with its axes, so the template is on the fit's pixel axes, and `meta` relates them to the
sky. Its angles are in degrees from the y axis, anticlockwise. Its shear is centred on the origin, which is therefore
placed at the centre of the mass.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.cosmology import Planck15
from astropy.io import fits

from halfmode.lensing.modelling.export.lenstronomy_mass import PIXEL_AXES
from halfmode.lensing.modelling.export.light_images import (
    LightImage,
    deconvolve_foreground,
    fill_missing_pixels,
    get_subpixels_per_side,
    render_whole_source,
    validate_has_model,
)
from halfmode.lensing.modelling.results import LensFit
from halfmode.lensing.modelling.sky_frame import SkyFrame
from halfmode.lensing.modelling.stored_model import pad_images_to_square, restore_best_model
from halfmode.runtime import __version__
from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath, validate_output_path, write_atomically, write_text

TEMPLATE_NAME = "coolest.json"
_IMAGE_NAMES = "data", "noise", "mask", "psf", "source", "lens_light", "multipole_potential"
FILE_NAMES = TEMPLATE_NAME, *(f"{name}.fits" for name in _IMAGE_NAMES)
_SAMPLE_COUNT = 4000


@dataclass
class _GridWriter:
    """Collects square images, and describes each as a `PixelatedRegularGrid` about the template's `origin` (x, y)."""

    origin: np.ndarray
    images: dict[str, np.ndarray] = field(default_factory=dict)

    def add_grid(self, name: str, image: np.ndarray, centre: np.ndarray, pixel_scale: float) -> dict[str, Any]:
        self.images[name], side, (x, y) = image, len(image), (centre - self.origin).tolist()
        half_width = side * pixel_scale / 2
        return {
            "field_of_view_x": [x - half_width, x + half_width],
            "field_of_view_y": [y - half_width, y + half_width],
            "num_pix_x": side,
            "num_pix_y": side,
            "fits_file": {"path": f"{name}.fits"},
        }

    def add_light(self, name: str, light: LightImage, data_pixel_scale: float) -> dict[str, Any]:
        """Describe a pixelated light profile, in flux per pixel of the data."""
        grid = self.add_grid(name, light.brightness * data_pixel_scale**2, light.centre, light.pixel_scale)
        return {"type": "PixelatedRegularGrid", "parameters": {"pixels": grid}}


def write_coolest(fit: LensFit, output_directory: StrPath, overwrite: bool) -> Path:
    """Write the files `FILE_NAMES` in `output_directory`, and return the template's path."""
    validate_has_model(fit)
    if any(model == "TNFW" for model, _ in fit.perturbers):
        raise InputError(f"{fit.name!r} has a truncated NFW halo, which COOLEST lacks; use `to_lenstronomy_model`")
    directory = Path(output_directory)
    for name in FILE_NAMES:
        validate_output_path(directory / name, overwrite)
    grids = _GridWriter(np.array([fit.parameters[name].mean for name in ("center_x", "center_y")]))
    template = _build_template(pad_images_to_square(fit), grids)
    for name, image in grids.images.items():
        with write_atomically(directory / f"{name}.fits", overwrite) as temporary_path:
            fits.writeto(temporary_path, image.astype(np.float32))
    write_text(directory / TEMPLATE_NAME, json.dumps(template, indent=2, allow_nan=False), overwrite)
    return directory / TEMPLATE_NAME


def _build_template(fit: LensFit, grids: _GridWriter) -> dict[str, Any]:
    model, metadata, frame = restore_best_model(fit), fit.facts, SkyFrame.from_metadata(fit.facts)
    pixel_scale, (data, noise) = model.imaging_data.pixel_scale, fill_missing_pixels(fit)
    foreground = deconvolve_foreground(fit, model)
    source = render_whole_source(fit, model, PIXEL_AXES)
    images = {"data": data, "noise": noise, "mask": fit.images["used"]}
    images["multipole_potential"] = _compute_multipole_potential(fit, grids.origin)
    image_grids = {name: grids.add_grid(name, image, foreground.centre, pixel_scale) for name, image in images.items()}
    power_law, shear, *subhalos = _build_mass_profiles(fit, grids.origin)
    multipoles = {"type": "PixelatedRegularGridPotential", "parameters": {"pixels": image_grids["multipole_potential"]}}
    ra, dec = frame.to_sky_coordinates(grids.origin) if frame else (0.0, 0.0)
    lens_light, source_light = (
        grids.add_light(name, light, pixel_scale) for name, light in (("lens_light", foreground), ("source", source))
    )
    return {
        "standard": "COOLEST",
        "mode": "MAP",
        "coordinates_origin": dict(
            zip(("ra", "dec"), SkyCoord(ra, dec, unit="deg").to_string("hmsdms").split(), strict=True)
        ),
        "lensing_entities": [
            _build_entity("Galaxy", fit.name, metadata.z_lens, [power_law], [lens_light]),
            _build_entity("MassField", "external shear", metadata.z_lens, [shear]),
            _build_entity("Galaxy", "source", metadata.z_source, [], [source_light]),
            _build_entity("MassField", "multipoles", metadata.z_lens, [multipoles]),
            *(
                _build_entity("Galaxy", f"subhalo {number}", metadata.z_lens, [subhalo])
                for number, subhalo in enumerate(subhalos, 1)
            ),
        ],
        "observation": {
            "pixels": image_grids["data"],
            "exposure_time": metadata.exposure,
            "mag_zero_point": metadata.zero_point,
            "noise": {"type": "NoiseMap", "noise_map": image_grids["noise"]},
        },
        "instrument": {
            "name": metadata.instrument or "",
            "band": metadata.filter or "",
            "pixel_size": pixel_scale,
            "psf": {
                "type": "PixelatedPSF",
                "pixels": grids.add_grid("psf", model.imaging_data.psf, grids.origin, pixel_scale),
            },
        },
        "likelihoods": [{"type": "ImagingDataLikelihood", "mask": image_grids["mask"]}],
        "cosmology": {"H0": float(Planck15.H0.value), "Om0": float(Planck15.Om0), "astropy_name": "FlatLambdaCDM"},
        "meta": {
            "code_name": "halfmode",
            "code_version": __version__,
            "status": str(fit.status),
            "fixed_parameters": list(fit.fixed_parameters),
            "supersampling_factor": get_subpixels_per_side(model),
            "xy_to_east_north": frame and frame.jacobian.tolist(),
        },
    }


def _build_entity(
    entity_type: str, name: str, redshift: float | None, mass: list[Any], light: list[Any] | None = None
) -> dict[str, Any]:
    entity = {"type": entity_type, "name": name, "redshift": redshift, "mass_model": mass, "light_model": light or []}
    return entity | ({"lensed": not mass} if entity_type == "Galaxy" else {})


def _compute_multipole_potential(fit: LensFit, centre: np.ndarray) -> np.ndarray:
    """Return Σ r a_m cos m(φ - φ_m) / (1 - m²) in arcsec², on the fit's images. COOLEST has no multipole profile."""
    rows, columns = np.indices(fit.images["data"].shape)
    x, y = fit.facts.first_pixel_position - centre
    positions = x + 1j * y + (columns + 1j * rows) * fit.facts.pixel_scale
    harmonics = [
        fit.parameters[f"a{m}"].mean * np.cos(m * (np.angle(positions) - fit.parameters[f"phi{m}"].mean)) / (1 - m**2)
        for m in (3, 4)
    ]
    return abs(positions) * np.sum(harmonics, 0)


def _to_polar(plus: Any, cross: Any) -> tuple[Any, Any]:
    """Convert a traceless tensor's components to its modulus, and its direction in [-90, 90) degrees from y."""
    return np.hypot(plus, cross), np.degrees(np.arctan2(cross, plus)) / 2 % 180 - 90


def _convert_power_law(values: Mapping[str, Any], origin: np.ndarray) -> dict[str, Any]:
    ellipticity, phi = _to_polar(values["e1"], values["e2"])
    centre = {"center_x": values["center_x"] - origin[0], "center_y": values["center_y"] - origin[1]}
    shape = {"q": (1 - ellipticity) / (1 + ellipticity), "phi": phi}
    return {"theta_E": values["theta_E"], "gamma": values["gamma"], **shape, **centre}


def _convert_shear(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(("gamma_ext", "phi_ext"), _to_polar(values["gamma1"], values["gamma2"]), strict=True))


def _build_mass_profiles(fit: LensFit, origin: np.ndarray) -> list[dict[str, Any]]:
    """Return the profiles of the power law, the shear and each subhalo. A fixed parameter has no posterior."""
    means = {name: estimate.mean for name, estimate in fit.parameters.items()}
    samples = {}
    if fit.covariance is not None:
        draws = fit.draw_samples(_SAMPLE_COUNT)
        converted = _convert_power_law(draws, origin) | _convert_shear(draws)
        samples = {name: values for name, values in converted.items() if not fit.is_fixed(name)}
    return [
        _build_profile("PEMD", _convert_power_law(means, origin), samples),
        _build_profile("ExternalShear", _convert_shear(means), samples),
        *(_build_profile("PEMD", _convert_power_law(kwargs, origin), {}) for _, kwargs in fit.perturbers),
    ]


def _build_profile(profile_type: str, values: Mapping[str, Any], samples: Mapping[str, np.ndarray]) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for name, value in values.items():
        parameters[name] = {"point_estimate": {"value": float(value)}}
        if name in samples:
            draws = value + (samples[name] - value + 90) % 180 - 90 if name.startswith("phi") else samples[name]
            statistics = [draws.mean(), *np.percentile(draws, [50, 16, 84])]
            keys = "mean", "median", "percentile_16th", "percentile_84th"
            parameters[name]["posterior_stats"] = dict(zip(keys, map(float, statistics), strict=True))
    return {"type": profile_type, "parameters": parameters}
