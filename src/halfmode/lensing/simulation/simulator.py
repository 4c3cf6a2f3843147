"""The in-memory lens simulator, and the conversion of its images to `Observation` objects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage

from halfmode.imaging.noise import compute_noise_variance
from halfmode.imaging.observation import Observation
from halfmode.imaging.psf import SIGMA_PER_FWHM
from halfmode.lensing.raytracing.lens import Lens
from halfmode.lensing.simulation.artefacts import add_artefacts
from halfmode.lensing.simulation.config import ConfigLike, LensConfig
from halfmode.lensing.simulation.cpu_renderer import CpuRenderer
from halfmode.lensing.simulation.priors import Prior
from halfmode.lensing.simulation.renderers import choose_renderer
from halfmode.lensing.simulation.sampling import ParameterSamples
from halfmode.lensing.simulation.scene_batch import Scenes
from halfmode.lensing.simulation.scenes import draw_scenes, get_background_rms, scale_supersampling
from halfmode.lensing.simulation.sources.catalogues import Sources, load_config_for_sources, open_sources
from halfmode.lensing.simulation.sources.population import SourcePopulation
from halfmode.physics.mass_function import compute_half_mode_mass_from_inverse
from halfmode.runtime.errors import InputError

PSF_HALF_WIDTH_SIGMA = 4


def build_observations(
    config: LensConfig,
    names: Sequence[str],
    images: np.ndarray,
    sampled_parameters: Mapping[str, np.ndarray],
    supersampled_kernel: np.ndarray | None,
) -> list[Observation]:
    """Wrap simulated `images` as `Observation` objects, the type that telescope files are read into.

    `sampled_parameters` holds one value per image of each scalar that varies. `supersampled_kernel` is the kernel of
    the config's PSF file, or None for a Gaussian PSF.
    """
    instrument = config.instrument
    file_psf = (
        None
        if supersampled_kernel is None
        else _resample_psf_to_detector(supersampled_kernel, config.accuracy.supersampling)
    )
    fixed_parameters = {key: value for key, value in config.scalars().items() if isinstance(value, float)}
    observations = []
    for row, (name, pixels) in enumerate(zip(names, images, strict=True)):
        values = fixed_parameters | {key: float(column[row]) for key, column in sampled_parameters.items()}
        exposure = values["instrument.exposure"]
        shot_noise_exposure = exposure / values["instrument.shot_noise_share"]
        variance = compute_noise_variance(pixels, float(get_background_rms(config, values)), shot_noise_exposure)
        observations.append(
            Observation(
                name=name,
                pixels=pixels,
                noise=np.sqrt(variance),
                correlation=values["instrument.noise_correlation"],
                mask=np.isfinite(pixels),
                pixel_scale=instrument.pixel_scale,
                psf=_build_gaussian_psf(config, values["instrument.psf_fwhm"]) if file_psf is None else file_psf,
                zero_point=values["instrument.zero_point"],
                instrument=instrument.name,
                filter=instrument.filter,
                exposure=exposure,
                electron_rate=1.0,
                gain=exposure,
            )
        )
    return observations


def _build_gaussian_psf(config: LensConfig, fwhm: float) -> np.ndarray:
    """Return the image of a point source at a pixel's centre, sampled on the config's ray grid. `fwhm` is in arcsec."""
    instrument, supersampling = config.instrument, config.accuracy.supersampling
    core_sigma = max(fwhm * SIGMA_PER_FWHM / instrument.pixel_scale, 1e-6)
    max_sigma = core_sigma * max(relative_width for _, relative_width in instrument.psf_gaussians)
    half_width = min(int(np.ceil(PSF_HALF_WIDTH_SIGMA * max_sigma)), instrument.pixels - 1)
    ray_offsets = (
        np.arange(-half_width, half_width + 1)[:, None]
        + (np.arange(supersampling) - (supersampling - 1) / 2) / supersampling
    )
    # Subtracting the minimum prevents underflow for a Gaussian narrower than the ray spacing.
    squared_offsets = ray_offsets**2 - (ray_offsets**2).min()
    psf = np.zeros((len(ray_offsets), len(ray_offsets)))
    for flux_fraction, relative_width in instrument.psf_gaussians:
        profile = np.exp(-0.5 * squared_offsets / (core_sigma * relative_width) ** 2).sum(axis=1)
        psf += flux_fraction * np.outer(profile, profile) / profile.sum() ** 2
    return psf


def _resample_psf_to_detector(supersampled_kernel: np.ndarray, supersampling: int) -> np.ndarray:
    """Sample the kernel at detector pixel centres. It is not binned, because it already includes the pixel response."""
    coordinates = []
    for length in supersampled_kernel.shape:
        centre = (length - 1) / 2
        half_width = int(centre / supersampling)
        coordinates.append(centre + supersampling * np.arange(-half_width, half_width + 1))
    psf = ndimage.map_coordinates(
        supersampled_kernel.astype(float), np.meshgrid(*coordinates, indexing="ij"), mode="grid-constant"
    )
    return psf / psf.sum()


@dataclass(frozen=True)
class Simulation:
    """A batch of simulated `images` (image_count, rows, columns) in e⁻/s, with one value per image in `parameters`.

    `galaxies` holds the key of each real source galaxy, or -1 for a procedural one.
    """

    images: Any
    parameters: dict[str, np.ndarray]
    galaxies: np.ndarray

    def __repr__(self) -> str:
        count, rows, columns = self.images.shape
        return f"<Simulation: {count:,} images of {columns}×{rows} pixels, with {len(self.parameters)} parameters each>"


class Simulator:
    """Simulates lenses in memory. The image at an index is determined by the config, the sources and the seed.

    It is a map-style torch dataset: `simulator[n]` is (image, inferred parameters). Called on a batch of inferred
    parameters, it returns new images, which is the simulator interface of `sbi`.

    Args:
        config: A preset's name, a TOML file or a `LensConfig`.
        sources: A COSMOS directory, FITS stamps, or a function from a numpy `Generator` to a `Stamp`. By default the
            source galaxies are synthetic.
        seed: The random seed of all images.
        overrides: Changes to the config, by dotted key, such as `{"subhalos.count": 300}`.
        device: "cpu", "cuda" or "auto".
        length: The value of `len(simulator)`, for use as a torch dataset.
    """

    def __init__(
        self,
        config: ConfigLike,
        *,
        sources: Sources = None,
        seed: int = 0,
        overrides: Mapping[str, Any] | None = None,
        device: str = "cpu",
        length: int = 1_000_000,
    ) -> None:
        if not 0 <= seed < 2**63:
            raise InputError(f"seed is {seed}; it must be an integer from 0 to 2^63 - 1")
        self.seed, self.length = seed, length
        self.config = load_config_for_sources(config, overrides, sources)
        self.catalogue, source_generator = open_sources(sources, self.config.galaxies)
        self.population = SourcePopulation(self.config, seed, self.catalogue, source_generator)
        self._create_renderer = choose_renderer(self.config, device)
        self.renderer = self._create_renderer(self.config)
        self._galaxy_keys = np.array([*(record.key for record in self.catalogue), -1])

    def draws(self, indices: Iterable[int], given: Mapping[str, Any] | None = None) -> ParameterSamples:
        """Sample the scalar parameters of the images at `indices`, with the values in `given` fixed."""
        return ParameterSamples(self.config, self.seed, np.fromiter(indices, np.int64), given)

    def scenes(self, indices: Iterable[int], given: Mapping[str, Any] | None = None) -> tuple[ParameterSamples, Scenes]:
        """Return the sampled parameters and the renderer input of the images at `indices`."""
        samples = self.draws(indices, given)
        return samples, draw_scenes(self.config, samples, self.population)

    def run(
        self,
        indices: Iterable[int],
        given: Mapping[str, Any] | None = None,
        *,
        noise: bool = True,
        halos: bool = True,
        on_device: bool = False,
    ) -> Simulation:
        """Simulate the images at `indices`.

        Args:
            indices: Image indices, such as `range(100)`.
            given: Config scalars to fix, by dotted key, each with one value for all images or one per image.
            noise: Whether to add noise, cosmic rays and masks.
            halos: Whether to include the subhalos and the line-of-sight halos.
            on_device: Return images that were rendered on a GPU as a tensor on that device.

        Returns:
            The images, in e⁻/s, and their parameters.
        """
        samples, scenes = self.scenes(indices, given)
        images = self._render_images(scenes if halos else scenes.remove_halos(), noise)
        if noise:
            self._add_artefacts(images, samples, scenes)
        if not (on_device or isinstance(images, np.ndarray)):
            images = images.cpu().numpy()
        parameters = {name: samples[name] for name in self.recorded_scalars}
        parameters["instrument.background_rms"] = get_background_rms(self.config, samples)
        parameters["wdm.half_mode_mass"] = compute_half_mode_mass_from_inverse(samples["wdm.inverse_kev"])
        return Simulation(images, parameters, self._galaxy_keys[scenes.catalogue_indices])

    def _render_images(self, scenes: Scenes, noise: bool) -> Any:
        """Render all `scenes`, then render again those that require higher supersampling."""
        images = self.renderer.render_images(scenes, noise)
        for factor in set(scenes.supersampling_factors.tolist()) - {1}:
            indices = np.flatnonzero(scenes.supersampling_factors == factor)
            renderer = self._create_renderer(scale_supersampling(self.config, factor))
            images[indices] = renderer.render_images(
                scenes.select_images(indices).rescale_for_supersampling(factor), noise
            )
        return images

    def _add_artefacts(self, images: Any, samples: ParameterSamples, scenes: Scenes) -> None:
        """Add artefacts to `images` in place. For GPU images they are drawn on the host and uploaded together."""
        host_images = images if isinstance(images, np.ndarray) else np.zeros(images.shape, np.float32)
        add_artefacts(host_images, samples, scenes.exposures["background_rms"], self.config.instrument.pixel_scale)
        if host_images is not images and host_images.any():
            images += images.new_tensor(host_images)

    def observations(
        self, indices: Iterable[int], given: Mapping[str, Any] | None = None, *, noise: bool = True, halos: bool = True
    ) -> list[Observation]:
        """Return the images of `run` with their noise maps, masks and PSFs. Shot noise is estimated from each image."""
        image_indices = list(indices)
        images = self.run(image_indices, given, noise=noise, halos=halos).images
        names = [f"image {index}" for index in image_indices]
        sampled_parameters = self.draws(image_indices, given).values
        return build_observations(self.config, names, images, sampled_parameters, self.renderer.psf_convolver.kernel)

    @cached_property
    def recorded_scalars(self) -> list[str]:
        """The names of the scalars that `run` returns: those with a prior, the inferred ones, and a fixed set."""
        sampled_names = [name for name, scalar in self.config.scalars().items() if isinstance(scalar, Prior)]
        required_names = ["gamma", "z_lens", "z_source", "lens.theta_E", "instrument.exposure", "wdm.inverse_kev"]
        return sorted({*sampled_names, *self.config.infer, *required_names})

    def lens(self, index: int, given: Mapping[str, Any] | None = None) -> Lens:
        """Return the mass model of the image at `index`, including its halos and mass sheets."""
        samples, scenes = self.scenes([index], given)
        factor = int(scenes.supersampling_factors[0])
        halos = CpuRenderer(scale_supersampling(self.config, factor)).draw_halos(
            scenes.rescale_for_supersampling(factor)
        )
        return Lens.of_scene(
            scenes.smooth_deflectors[0], halos.planes[0], halos.deflectors, float(samples["z_source"][0])
        )

    def __repr__(self) -> str:
        grid_description = self.config.instrument.grid_description
        sources = f"{len(self.catalogue):,} real source galaxies" if self.catalogue else "synthetic sources"
        return f"<Simulator of {' and '.join(self.config.infer)}: {grid_description}, {sources}, seed {self.seed}>"

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.__getitems__([range(self.length)[index]])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        simulation = self.run(indices)
        targets = np.stack([simulation.parameters[name] for name in self.config.infer], axis=1).astype(np.float32)
        return list(zip(simulation.images, targets, strict=True))

    def __call__(self, parameters: Any) -> Any:
        """Simulate one image per row of `parameters` (image_count, len(config.infer)). A tensor input gives a tensor.

        The image indices come from the global generator of torch or numpy, which `sbi` reseeds for each batch. With a
        counter, each worker's copy of the simulator would produce the same images.
        """
        is_tensor = hasattr(parameters, "new_tensor")
        values = np.asarray(parameters.tolist() if is_tensor else parameters, float).reshape(-1, len(self.config.infer))
        if is_tensor:
            start_index = int(parameters.new_empty(()).long().random_(2**48))
        else:
            start_index = int(np.random.randint(2**48, dtype=np.int64))  # noqa: NPY002  (Windows defaults to 32 bits)
        fixed_parameters = dict(zip(self.config.infer, values.T, strict=True))
        images = self.run(range(start_index, start_index + len(values)), fixed_parameters).images
        return parameters.new_tensor(images) if is_tensor else images
