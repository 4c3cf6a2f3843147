"""The region of maximum observability (RMO) of a subhalo, and its effective density slope there.

This follows Şengül & Dvorkin 2022 (arXiv:2206.10635). A circular perturber at θ0 with mean convergence κ̄(r) changes
the surface brightness by -κ̄(r) (θ - θ0)·∇I(β). That is linear in κ̄, so the pixel noise determines the uncertainty of
κ̄ in each ring. The RMO spans the rings whose relative uncertainty is below twice the minimum, and the effective slope
is the mean of 1 - dlnκ̄/dlnr over it. Rays are traced through the full smooth lens, shear included.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from halfmode.imaging.noise import compute_noise_variance
from halfmode.lensing.raytracing.lens import Lens
from halfmode.lensing.raytracing.profiles import POWER_LAW
from halfmode.lensing.simulation.config import ConfigLike
from halfmode.lensing.simulation.cpu_renderer import CpuRenderer, PsfConvolver
from halfmode.lensing.simulation.custom_profiles import has_custom_profile
from halfmode.lensing.simulation.scene_batch import Scenes
from halfmode.lensing.simulation.simulator import Simulator
from halfmode.lensing.simulation.sources.catalogues import Sources
from halfmode.runtime.errors import InputError
from halfmode.runtime.progress import report_progress
from halfmode.runtime.results import Plottable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RING_COUNT = 20
OUTER_RADIUS = 1.0
SLOPE_POINT_COUNT = 51


def compute_mean_convergence(halo: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return κ̄ inside each of `radii` (arcsec), for the `DEFLECTOR` record `halo` with its ellipticity set to zero."""
    circular_halo = np.array([halo])
    circular_halo["x"] = circular_halo["y"] = 0
    if halo["kind"] == POWER_LAW:
        circular_halo["a"] = circular_halo["b"] = 0
    return Lens(circular_halo).deflection(radii, 0.0)[0] / radii


def compute_effective_slope(halo: np.ndarray, inner_radius: float, outer_radius: float) -> float:
    """Return the mean of 1 - dlnκ̄/dlnr between `inner_radius` and `outer_radius`, in arcsec."""
    radii = np.linspace(inner_radius, outer_radius, SLOPE_POINT_COUNT)
    return float(np.mean(1 - np.diff(np.log(compute_mean_convergence(halo, radii))) / np.diff(np.log(radii))))


class RingResponse:
    """The linear response of one scene's image to the mean convergence in each ring around a circular perturber."""

    def __init__(self, simulator: Simulator, scene: Scenes) -> None:
        config = simulator.config
        renderer, self.scene = CpuRenderer(config), scene.remove_halos()
        self.psf_convolver: PsfConvolver = renderer.psf_convolver
        self.ring_edges = np.linspace(
            min(config.instrument.pixel_scale, OUTER_RADIUS / 2), OUTER_RADIUS, RING_COUNT + 1
        )
        self.ray_spacing = config.instrument.pixel_scale / config.accuracy.supersampling
        self.ray_coordinates = (np.arange(renderer.rays_per_side) - (renderer.rays_per_side - 1) / 2) * self.ray_spacing
        exposure = scene.exposures[0]
        smooth_image = renderer.render_images(self.scene, noise=False)[0]
        self.variance = compute_noise_variance(smooth_image, exposure["background_rms"], exposure["exposure_time"])
        self.source_gradient = [self._compute_source_gradient(renderer, axis) for axis in "xy"]

    def _compute_source_gradient(self, renderer: CpuRenderer, axis: str) -> np.ndarray:
        """Return dI/dβ along `axis` at each ray, by a central difference over one stamp pixel, its resolution limit."""
        transform = self.scene.source_transforms[0]
        half_step = 0.5 / np.sqrt(abs(transform["xx"] * transform["yy"] - transform["xy"] * transform["yx"]))
        shifted_images = []
        for sign in (-1, 1):
            shifted_transforms = self.scene.source_transforms.copy()
            shifted_transforms[axis] += sign * half_step
            scene = replace(self.scene.remove_lens_light(), source_transforms=shifted_transforms)
            shifted_images.append(renderer.render_supersampled(scene, renderer.draw_halos(scene))[0])
        return (shifted_images[0] - shifted_images[1]) / (2 * half_step)

    def compute_ring_templates(self, x: float, y: float) -> np.ndarray:
        """Return (RING_COUNT, rows, columns): the change of the image in e⁻/s for κ̄ = 1 in each ring around (x, y)."""
        dx, dy = self.ray_coordinates - x, (self.ray_coordinates - y)[:, None]
        ring_indices = np.floor(
            (np.hypot(dx, dy) - self.ring_edges[0]) / (self.ring_edges[1] - self.ring_edges[0])
        ).astype(int)
        rows, columns = np.nonzero((ring_indices >= 0) & (ring_indices < RING_COUNT))
        supersampled = np.zeros((RING_COUNT, *ring_indices.shape), np.float32)
        radial_derivative = (
            dx[columns] * self.source_gradient[0][rows, columns] + dy[rows, 0] * self.source_gradient[1][rows, columns]
        )
        supersampled[ring_indices[rows, columns], rows, columns] = -radial_derivative
        return self.psf_convolver.convolve_and_bin(
            supersampled, np.repeat(self.scene.exposures["psf_fwhm"], RING_COUNT)
        )

    def compute_convergence_errors(self, x: float, y: float) -> np.ndarray:
        """Return the uncertainty of κ̄ in each ring, marginalised over the other rings. It is inf if unconstrained."""
        templates = self.compute_ring_templates(x, y).reshape(RING_COUNT, -1)
        pixel_mask = templates.any(0)
        whitened = templates[:, pixel_mask] / np.sqrt(self.variance.ravel()[pixel_mask], dtype=float)
        fisher = whitened @ whitened.T
        scale = np.sqrt(np.diag(fisher))
        is_constrained = scale > 0
        errors = np.full(RING_COUNT, np.inf)
        correlation = fisher[np.ix_(is_constrained, is_constrained)] / np.outer(
            scale[is_constrained], scale[is_constrained]
        )
        errors[is_constrained] = (
            np.sqrt(np.diag(np.linalg.inv(correlation + 1e-10 * np.eye(is_constrained.sum())))) / scale[is_constrained]
        )
        return errors


@dataclass(frozen=True, repr=False)
class Observability(Plottable):
    """The RMO of each subhalo, in order of decreasing mass.

    `mean_convergence` and `errors` have shape (subhalo_count, RING_COUNT), and are evaluated at `radii` (arcsec).
    `regions` holds the inner and outer radius of each RMO, and `slopes` the effective slope. Both are NaN for a subhalo
    with no source light near it.
    """

    halos: np.ndarray
    radii: np.ndarray
    mean_convergence: np.ndarray
    errors: np.ndarray
    regions: np.ndarray
    slopes: np.ndarray

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return each subhalo's mass (M☉), position and RMO radii (arcsec), and effective slope, by column name."""
        halo_columns = {name: self.halos[name] for name in ("mass", "x", "y")}
        return halo_columns | {
            "rmo_inner": self.regions[:, 0],
            "rmo_outer": self.regions[:, 1],
            "effective_slope": self.slopes,
        }

    def to_table(self) -> Any:
        """Return the columns as an astropy table with units."""
        from astropy.table import Table

        return Table(
            self.get_columns(),
            units={"mass": "Msun"} | dict.fromkeys(("x", "y", "rmo_inner", "rmo_outer"), "arcsec"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serialisable data, with None for non-finite values."""
        columns = self.get_columns() | {"mean_convergence": self.mean_convergence, "error": self.errors}
        json_columns = {
            name: np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
            for name, values in columns.items()
        }
        rows = [dict(zip(json_columns, row, strict=True)) for row in zip(*json_columns.values(), strict=True)]
        return {"radii": self.radii.tolist(), "subhalos": rows}

    def group_slopes_by_mass(self) -> dict[str, np.ndarray]:
        """Return the finite effective slopes in each non-empty decade of mass, keyed by a label of that decade."""
        decades = np.floor(np.log10(self.halos["mass"]) + 1e-9).astype(int)
        has_slope = np.isfinite(self.slopes)
        return {
            f"1e{k} to 1e{k + 1} M☉": self.slopes[has_slope & (decades == k)] for k in np.unique(decades[has_slope])
        }

    def __str__(self) -> str:
        lines = [f"{'mass (M☉)':>10}{'RMO (arcsec)':>18}{'effective slope':>18}"]
        for mass, (inner, outer), slope in zip(self.halos["mass"][:10], self.regions, self.slopes, strict=False):
            lines.append(f"{mass:>10.2e}{f'{inner:.3f} to {outer:.3f}':>18}{slope:>18.3f}")
        if len(self.halos) > 10:
            lines.append(f"and {len(self.halos) - 10} lighter ones. Median effective slopes:")
            lines += [
                f"  {name}: {np.median(slopes):.2f} ({len(slopes)})"
                for name, slopes in self.group_slopes_by_mass().items()
            ]
        return "\n".join(lines)

    def plot(self, **options: Any) -> "Figure":  # noqa: UP037 (`inspect.signature` evaluates it)
        """Plot this result as a matplotlib figure."""
        from halfmode.lensing.simulation.plots import plot_mean_convergence

        return plot_mean_convergence(self, **options)


def compute_observability(response: RingResponse, halos: np.ndarray) -> Observability:
    """Compute the RMO and the effective slope of each `DEFLECTOR` record in `halos`."""
    radii = (response.ring_edges[1:] + response.ring_edges[:-1]) / 2
    mean_convergences, errors = np.empty((2, len(halos), RING_COUNT))
    regions, slopes = np.full((len(halos), 2), np.nan), np.full(len(halos), np.nan)
    with report_progress("Finding regions", len(halos)) as update_progress:
        for row, halo in enumerate(halos):
            mean_convergences[row] = compute_mean_convergence(halo, radii)
            errors[row] = response.compute_convergence_errors(halo["x"], halo["y"])
            relative_errors = errors[row] / mean_convergences[row]
            if len(rmo_rings := np.flatnonzero(relative_errors < 2 * relative_errors.min())):
                regions[row] = response.ring_edges[rmo_rings[0]], response.ring_edges[rmo_rings[-1] + 1]
                slopes[row] = compute_effective_slope(halo, *regions[row])
            update_progress(row + 1)
    return Observability(halos, radii, mean_convergences, errors, regions, slopes)


def rmo(
    config: ConfigLike,
    *,
    image: int = 0,
    subhalo: int | None = None,
    sources: Sources = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Observability:
    """Compute the region of maximum observability of each subhalo in one simulated image.

    Args:
        config: A preset's name, a TOML file or a `LensConfig`.
        image: The image index.
        subhalo: The index of a single subhalo, in order of decreasing mass. By default all are included.
        sources: A COSMOS directory, FITS stamps, or a function from a numpy `Generator` to a `Stamp`. By default the
            source galaxies are synthetic.
        overrides: Changes to the config, by dotted key, such as `{"subhalos.count": 300}`.
        seed: The random seed. The same seed gives the same output.

    Returns:
        Each subhalo's mass (M☉), its region of maximum observability (arcsec), and its effective slope there.
    """
    simulator = Simulator(config, sources=sources, seed=seed, overrides=overrides)
    if has_custom_profile(simulator.config):
        raise InputError("the RMO supports only built-in halo profiles, and this config uses a registered one")
    samples, scene = simulator.scenes([image])
    lens = simulator.lens(image)
    halos = lens.components[(lens.components["mass"] > 0) & (lens.redshifts == samples["z_lens"][0])]
    halos = halos[np.argsort(-halos["mass"], kind="stable")]
    if not 0 <= (subhalo or 0) < len(halos):
        raise InputError(
            f"image {image} has {len(halos)} subhalos, so subhalo {subhalo or 0} does not exist; "
            "choose another image or subhalo"
        )
    return compute_observability(
        RingResponse(simulator, scene), halos if subhalo is None else halos[subhalo : subhalo + 1]
    )
