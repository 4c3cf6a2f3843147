"""A lens as an array of mass components, and its conversion to and from lenstronomy's model description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from halfmode.lensing.raytracing import MAX_HALOS, cpu
from halfmode.lensing.raytracing.cpu import build_coefficient_table
from halfmode.lensing.raytracing.halo_sampler import PLANE
from halfmode.lensing.raytracing.profiles import (
    ABSENT,
    CORED_NFW,
    CORED_SPHERE,
    DEFLECTOR,
    LINEAR,
    MAX_CORE_FRACTION,
    MAX_ELLIPTICITY,
    MULTIPOLE,
    NFW,
    POWER_LAW,
    TRUNCATED_NFW,
)
from halfmode.lensing.raytracing.rays import SMOOTH_DEFLECTOR_COUNT
from halfmode.lensing.raytracing.simd import SIMD_WIDTH
from halfmode.lensing.raytracing.tiles import add_direct_deflections, build_ray_grid
from halfmode.physics.cosmology import compute_comoving_distance
from halfmode.runtime.errors import InputError, suggest_name

DEFLECTOR_BATCH_SIZE = 256  # so that a batch of coefficient rows stays in the CPU cache
_CENTRE_FIELDS = {"center_x": "x", "center_y": "y"}
_ORIGIN_FIELDS = {"ra_0": "x", "dec_0": "y"}
_ELLIPSE_FIELDS = {"theta_E": "strength", "e1": "a", "e2": "b", **_CENTRE_FIELDS}
# Maps a lenstronomy model name to the profile kind and to the `DEFLECTOR` field of each keyword.
_LENSTRONOMY_MODELS = {
    "EPL": (POWER_LAW, {**_ELLIPSE_FIELDS, "gamma": "shape"}),
    "EPL_NUMBA": (POWER_LAW, {**_ELLIPSE_FIELDS, "gamma": "shape"}),
    "SPP": (POWER_LAW, {"theta_E": "strength", "gamma": "shape", **_CENTRE_FIELDS}),
    "SIE": (POWER_LAW, _ELLIPSE_FIELDS),
    "SIS": (POWER_LAW, {"theta_E": "strength", **_CENTRE_FIELDS}),
    "NFW": (NFW, {"alpha_Rs": "strength", "Rs": "shape", **_CENTRE_FIELDS}),
    "TNFW": (TRUNCATED_NFW, {"alpha_Rs": "strength", "Rs": "shape", "r_trunc": "a", **_CENTRE_FIELDS}),
    "TNFWC": (CORED_NFW, {"alpha_Rs": "strength", "Rs": "shape", "r_trunc": "a", "r_core": "b", **_CENTRE_FIELDS}),
    "CSE": (CORED_SPHERE, {"a": "strength", "s": "shape", "e1": "a", "e2": "b", **_CENTRE_FIELDS}),
    "SHEAR": (LINEAR, {"gamma1": "a", "gamma2": "b", **_ORIGIN_FIELDS}),
    "CONVERGENCE": (LINEAR, {"kappa": "strength", **_ORIGIN_FIELDS}),
    "MULTIPOLE": (MULTIPOLE, {"m": "shape", "a_m": "strength", "phi_m": "a", **_CENTRE_FIELDS}),
}
_EXPORTED_MODEL_NAMES = {
    POWER_LAW: "EPL",
    NFW: "NFW",
    TRUNCATED_NFW: "TNFW",
    CORED_NFW: "TNFWC",
    MULTIPOLE: "MULTIPOLE",
    CORED_SPHERE: "CSE",
}


def build_smooth_deflectors(
    *,
    theta_E: np.ndarray,
    gamma: np.ndarray,
    e1: np.ndarray,
    e2: np.ndarray,
    center_x: np.ndarray,
    center_y: np.ndarray,
    gamma1: np.ndarray,
    gamma2: np.ndarray,
    multipoles: Sequence[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Return the `DEFLECTOR` records (lens_count, 4) of a power law, external shear and two multipoles per lens.

    The parameters are lenstronomy's, each of shape (lens_count,). `multipoles` holds (a_m, phi_m) for m = 3 and 4.
    """
    deflectors = np.zeros((len(theta_E), SMOOTH_DEFLECTOR_COUNT), DEFLECTOR)
    deflectors["kind"] = POWER_LAW, LINEAR, MULTIPOLE, MULTIPOLE
    power_law, shear, *multipole_records = deflectors.T
    for record in (power_law, *multipole_records):
        record["x"], record["y"] = center_x, center_y
    power_law["strength"] = theta_E ** (gamma - 1)
    power_law["shape"], power_law["a"], power_law["b"] = gamma, e1, e2
    shear["a"], shear["b"] = gamma1, gamma2
    for order, record, (amplitude, angle) in zip((3, 4), multipole_records, multipoles, strict=True):
        record["shape"], record["strength"], record["a"] = order, amplitude, angle
    return deflectors


@dataclass(frozen=True)
class Lens:
    """A mass model, whose `components` are `DEFLECTOR` records.

    With `redshifts`, one per component, and `z_source`, rays are traced through multiple planes.
    """

    components: np.ndarray
    redshifts: np.ndarray | None = None
    z_source: float | None = None

    @classmethod
    def of_scene(cls, smooth: np.ndarray, planes: np.ndarray, halos: np.ndarray, z_source: float) -> Self:
        """Build the lens of one simulated image from its `smooth` deflectors, `halos` and mass sheets."""
        sheets = np.zeros(len(planes), DEFLECTOR)
        sheets["kind"], sheets["strength"] = LINEAR, -planes["sheet_convergence"]
        sheets["x"], sheets["y"] = planes["sheet_x"], planes["sheet_y"]
        main_z = planes["z"][planes["is_main"] == 1]
        components = np.concatenate([smooth, halos, sheets])
        halo_z = np.repeat(planes["z"], planes["stop"] - planes["start"])
        redshifts = np.concatenate([np.repeat(main_z, len(smooth)), halo_z, planes["z"]])
        is_shear = (components["kind"] == LINEAR) & ((components["a"] != 0) | (components["b"] != 0))
        is_present = (components["kind"] != ABSENT) & ((components["strength"] != 0) | is_shear)
        return cls(components[is_present], redshifts[is_present], z_source)

    @property
    def halos(self) -> np.ndarray:
        """The components that were drawn from a mass function."""
        return self.components[self.components["mass"] > 0]

    def __repr__(self) -> str:
        plane_count = 1 if self.redshifts is None else len(set(self.redshifts))
        plane_text = "one plane" if plane_count == 1 else f"{plane_count} planes"
        return f"<Lens: {len(self.components):,} components in {plane_text}>"

    @cached_property
    def _table_and_planes(self) -> tuple[np.ndarray, np.ndarray]:
        """The coefficient table sorted by redshift, and one `PLANE` record per distinct redshift."""
        z = np.zeros(len(self.components)) if self.redshifts is None else self.redshifts
        order = np.argsort(z, kind="stable")
        plane_z, starts, counts = np.unique(z[order], return_index=True, return_counts=True)
        planes = np.zeros(len(plane_z), PLANE)
        planes["start"], planes["stop"], planes["comoving_distance_ratio"] = starts, starts + counts, 0.5
        if len(planes) > 1 and self.z_source is not None:
            planes["comoving_distance_ratio"] = compute_comoving_distance(plane_z) / compute_comoving_distance(
                self.z_source
            )
        return build_coefficient_table(self.components[order]), planes

    def deflection(self, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the reduced deflection θ - β at the image-plane positions (x, y), by direct summation. In arcsec."""
        theta = np.stack(np.broadcast_arrays(x, y))
        ray_count = theta[0].size
        rays = np.zeros((2, -(-ray_count // SIMD_WIDTH) * SIMD_WIDTH), np.float32)
        rays[:, :ray_count] = theta.reshape(2, -1)
        table, planes = self._table_and_planes
        alpha = np.zeros_like(rays)
        if len(planes) > 1:
            alpha += rays
            cpu.shoot_rays(table[:0], table, planes, rays, build_ray_grid(1, 1.0).tiles, 0.0)
            alpha -= rays
        else:  # sum α directly: computing θ - β in float32 would lose a low-mass halo's deflection
            row_indices = np.arange(len(table), dtype=np.uint32)
            for start in range(0, len(table), DEFLECTOR_BATCH_SIZE):
                batch = row_indices[start : start + DEFLECTOR_BATCH_SIZE]
                add_direct_deflections(table, batch, len(batch), rays[0], rays[1], alpha, 0, rays.shape[1])
        alpha_x, alpha_y = alpha[:, :ray_count].astype(float).reshape(theta.shape)
        return alpha_x, alpha_y

    def ray_shooting(self, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the source-plane positions β of rays at the image-plane positions (x, y), in arcsec."""
        alpha_x, alpha_y = self.deflection(x, y)
        return x - alpha_x, y - alpha_y


def from_lenstronomy(
    lens_model_list: Sequence[str],
    kwargs_lens: Sequence[Mapping[str, Any]],
    lens_redshift_list: Sequence[float] | None = None,
    z_source: float | None = None,
) -> Lens:
    """Build a lens from lenstronomy's description. With redshifts it is multi-plane, in the Planck15 cosmology.

    Args:
        lens_model_list: lenstronomy's model name for each component.
        kwargs_lens: The keyword arguments of each component, with lengths in arcsec.
        lens_redshift_list: The redshift of each component.
        z_source: The source redshift, required with `lens_redshift_list`.

    Returns:
        A lens with `deflection(x, y)` and `ray_shooting(x, y)`.
    """
    if len(lens_model_list) != len(kwargs_lens):
        raise InputError(
            f"lens_model_list has length {len(lens_model_list)} but kwargs_lens has length {len(kwargs_lens)}"
        )
    if len(kwargs_lens) > MAX_HALOS:
        raise InputError(f"kwargs_lens has {len(kwargs_lens):,} components, above the limit of {MAX_HALOS:,}")
    indexed_models = enumerate(zip(lens_model_list, kwargs_lens, strict=True))
    components = np.array(
        [_parse_component(index, *model_and_kwargs) for index, model_and_kwargs in indexed_models], DEFLECTOR
    )
    if lens_redshift_list is None:
        return Lens(components)
    redshifts = np.array(lens_redshift_list, float)
    if redshifts.shape != components.shape:
        raise InputError(
            f"lens_model_list has length {len(components)} but lens_redshift_list has length {redshifts.size}"
        )
    if z_source is None or not ((redshifts > 0) & (redshifts < z_source)).all():
        redshift_range = f"{redshifts.min():g} to {redshifts.max():g}"
        raise InputError(
            f"lens_redshift_list spans {redshift_range} and z_source is {z_source}; 0 < z_lens < z_source is required"
        )
    return Lens(components, redshifts, z_source)


def _parse_component(index: int, model: str, kwargs: Mapping[str, Any]) -> tuple[float, ...]:
    """Validate one lenstronomy component, and return the field values of its `DEFLECTOR` record."""
    if model not in _LENSTRONOMY_MODELS:
        raise InputError(
            f"component {index} is a '{model}', which is not supported; {suggest_name(model, _LENSTRONOMY_MODELS)}"
        )
    kind, fields = _LENSTRONOMY_MODELS[model]
    # lenstronomy uses r_E only for the multipole of order 1, so it is accepted and ignored.
    if mismatched_keys := (set(kwargs) ^ set(fields)) - {*_CENTRE_FIELDS, *_ORIGIN_FIELDS, "r_E"}:
        raise InputError(
            f"component {index} ({model}) takes {', '.join(fields)}; check {', '.join(sorted(mismatched_keys))}"
        )
    values = {"x": 0.0, "y": 0.0, "strength": 0.0, "shape": 2.0, "a": 0.0, "b": 0.0}
    values |= {field: float(kwargs[key]) for key, field in fields.items() if key in kwargs}
    x, y, strength, shape, a, b = values.values()
    is_valid_by_kind = {
        POWER_LAW: strength >= 0 and 1 < shape < 3 and a * a + b * b <= MAX_ELLIPTICITY**2,
        NFW: shape > 0,
        CORED_SPHERE: shape > 0 and a == b == 0,
        TRUNCATED_NFW: shape > 0 and a > 0,
        CORED_NFW: 0 < 0.01 * min(shape, a) <= b <= (MAX_CORE_FRACTION + 1e-9) * min(shape, a),
        MULTIPOLE: 2 <= shape <= 64 and shape % 1 == 0,
    }
    if not is_valid_by_kind.get(kind, True) or not np.isfinite(x + y + strength + shape + a + b):
        raise InputError(f"component {index} ({model}) is outside the supported range: {dict(kwargs)}")
    if kind == POWER_LAW:
        strength **= shape - 1
    return kind, x, y, strength, shape, a, b, 0.0


def to_lenstronomy(lens: Lens) -> tuple[list[str], list[dict[str, float]]]:
    """Convert a lens to lenstronomy's description.

    Args:
        lens: From `Simulator.lens`, `LensFit.lens` or `from_lenstronomy`.

    Returns:
        (lens_model_list, kwargs_lens), in arcsec. A multi-plane lens's `redshifts` are in the same order.
    """
    models, kwargs = [], []
    for component in lens.components:
        model = _EXPORTED_MODEL_NAMES.get(component["kind"], "CONVERGENCE" if component["strength"] else "SHEAR")
        _, fields = _LENSTRONOMY_MODELS[model]
        values = {key: float(component[field]) for key, field in fields.items()}
        if model == "EPL":
            values["theta_E"] **= 1 / (values["gamma"] - 1)
        if model == "MULTIPOLE":
            values["m"] = int(values["m"])
        models.append(model)
        kwargs.append(values)
    return models, kwargs
