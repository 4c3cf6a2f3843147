"""Synthetic lenses outside the calibration's distribution. Each public function takes a simulator and image indices."""

from dataclasses import replace

import numpy as np
from astropy.cosmology import Planck15
from lenstronomy.ImSim.Numerics.convolution import MultiGaussianConvolution
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.Util.image_util import re_size
from pyHalo.PresetModels.wdm import WDM
from scipy import ndimage
from scipy.interpolate import RectBivariateSpline

from halfmode import lensing
from halfmode.imaging.psf import SIGMA_PER_FWHM
from halfmode.physics.mass_function import compute_half_mode_mass_from_inverse
from halfmode.wdm import INVERSE_MASS_KEY, SURFACE_DENSITY_KEY

SUPERSAMPLING_FACTOR = 3  # rays per pixel along each axis


def simulate_wide_psf(simulator, indices):
    """Simulate lenses whose supplied PSF is 10% wider than the true one."""

    def widen_psf(observation):
        psf = ndimage.affine_transform(observation.psf, [1 / 1.1] * 2, len(observation.psf) // 2 * (1 - 1 / 1.1))
        return replace(observation, psf=psf / psf.sum())

    return list(map(widen_psf, simulator.observations(indices)))


def simulate_pyhalo_halos(simulator, indices):
    """Simulate lenses with pyHalo's halos, concentrations and tidal stripping, rendered by lenstronomy."""
    return [
        _create_observation(
            simulator, index, _render_source(simulator, index, *_shoot_rays_through_pyhalo(simulator, index))
        )
        for index in indices
    ]


def simulate_twist_and_disc(simulator, indices):
    """Simulate power-law lenses with a misaligned cored halo and a luminous disc of axis ratio 0.3."""

    def simulate_observation(index):
        (x, y), rng = _build_rays(simulator), np.random.default_rng([simulator.seed, index])
        halo, disc = (
            {"e1": ellipticity * np.cos(angle), "e2": ellipticity * np.sin(angle), "center_x": 0, "center_y": 0}
            for ellipticity, angle in zip((0.2, 0.54), rng.uniform(0, 2 * np.pi, 2), strict=True)
        )
        mass_kwargs = [{"theta_E": 0.3, "s_scale": 1.0, **halo}, {"alpha_1": 0.12, "w_c": 0.1, "w_t": 1.0, **disc}]
        source_plane_positions = np.subtract(
            simulator.lens(index).ray_shooting(x, y), LensModel(["NIE", "CHAMELEON"]).alpha(x, y, mass_kwargs)
        )
        disc_brightness = _render_sersic(simulator, index, 21.0, x, y, {"R_sersic": 0.6, **disc})
        return _create_observation(
            simulator, index, _render_source(simulator, index, *source_plane_positions) + disc_brightness
        )

    return list(map(simulate_observation, indices))


def simulate_second_source(simulator, indices):
    """Simulate lenses with a second source at z = 4, for which deflections are 1.17 times as large."""

    def simulate_observation(index):
        (x, y), rng = _build_rays(simulator), np.random.default_rng([simulator.seed, index])
        alpha_x, alpha_y = simulator.lens(index).deflection(x, y)
        centre_x, centre_y, e1, e2 = rng.uniform(-0.2, 0.2, 4)
        shape = {"R_sersic": 0.08, "e1": e1, "e2": e2, "center_x": centre_x, "center_y": centre_y}
        second_source = _render_sersic(simulator, index, 25.5, x - 1.17 * alpha_x, y - 1.17 * alpha_y, shape)
        return _create_observation(
            simulator, index, _render_source(simulator, index, x - alpha_x, y - alpha_y) + second_source
        )

    return list(map(simulate_observation, indices))


def _build_axis(simulator, supersampling_factor):
    rays_per_side = simulator.config.instrument.pixels * supersampling_factor
    return (
        (np.arange(rays_per_side) - (rays_per_side - 1) / 2)
        * simulator.config.instrument.pixel_scale
        / supersampling_factor
    )


def _build_rays(simulator, supersampling_factor=SUPERSAMPLING_FACTOR):
    return [component.ravel() for component in np.meshgrid(*[_build_axis(simulator, supersampling_factor)] * 2)]


def _shoot_rays_through_pyhalo(simulator, index):
    """Return source-plane x and y. The halos' displacement is traced with one ray per pixel and interpolated."""
    parameters, z_lens, z_source = simulator.draws([index]), simulator.config.z_lens, simulator.config.z_source
    np.random.seed([simulator.seed, index])  # noqa: NPY002  (pyHalo draws from the global generator)
    models, redshifts, kwargs, _ = WDM(
        z_lens,
        z_source,
        log_mc=np.log10(max(compute_half_mode_mass_from_inverse(parameters[INVERSE_MASS_KEY][0]), 1)),
        sigma_sub=10 ** parameters[SURFACE_DENSITY_KEY][0],
        log_mlow=7,
        log_m_host=13,
        cone_opening_angle_arcsec=4,
    ).lensing_quantities()
    # Fully stripped subhalos have a truncation radius of 0, which lenstronomy cannot trace.
    surviving_halos = [halo for halo in zip(models, redshifts, kwargs, strict=True) if halo[2].get("r_trunc", 1) > 0]
    models, redshifts, kwargs = map(list, zip(*surviving_halos, strict=True))
    main_models, main_kwargs = lensing.to_lenstronomy(lensing.Lens(simulator.scenes([index])[1].smooth_deflectors[0]))
    plane_redshifts = [*[z_lens] * len(main_models), *redshifts]
    full_model = LensModel(
        main_models + models, z_source=z_source, lens_redshift_list=plane_redshifts, multi_plane=True, cosmo=Planck15
    )
    smooth_model, pixel_rays, axis = LensModel(main_models), _build_rays(simulator, 1), _build_axis(simulator, 1)
    halo_displacements = np.subtract(
        full_model.ray_shooting(*pixel_rays, main_kwargs + kwargs), smooth_model.ray_shooting(*pixel_rays, main_kwargs)
    )
    splines = (RectBivariateSpline(axis, axis, component.reshape(len(axis), -1)) for component in halo_displacements)
    return np.add(
        smooth_model.ray_shooting(*_build_rays(simulator), main_kwargs),
        [spline(*[_build_axis(simulator, SUPERSAMPLING_FACTOR)] * 2).ravel() for spline in splines],
    )


def _compute_flux(simulator, index, magnitude):
    return 10 ** (0.4 * (simulator.draws([index])["instrument.zero_point"][0] - magnitude))


def _render_source(simulator, index, x, y):
    """Evaluate the source galaxy of image `index` at source-plane `x` and `y`, in e⁻/s per arcsec²."""
    parameters = simulator.draws([index])
    (stamp,) = simulator.population.draw_sources(parameters).stamps
    scale = parameters["source.R_half"][0] / stamp.half_light_radius
    light = {"image": stamp.pixels, "scale": scale, "phi_G": parameters["source.angle"][0]}
    light |= {name: parameters[f"source.{name}"][0] for name in ("center_x", "center_y")}
    light["amp"] = _compute_flux(simulator, index, parameters["source.magnitude"][0]) / stamp.flux / scale**2
    return LightModel(["INTERPOL"]).surface_brightness(x, y, [light])


def _render_sersic(simulator, index, magnitude, x, y, shape):
    model, light = LightModel(["SERSIC_ELLIPSE"]), {"amp": 1, "n_sersic": 1, **shape}
    return (
        model.surface_brightness(x, y, [light])
        * _compute_flux(simulator, index, magnitude)
        / model.total_flux([light])[0]
    )


def _create_observation(simulator, index, brightness):
    """Add `brightness`, convolved with the PSF and with shot noise, to the simulator's lens light and sky."""
    (observation,), instrument = (
        simulator.observations([index], {"source.magnitude": 40}, halos=False),
        simulator.config.instrument,
    )
    fractions, widths = np.transpose(instrument.psf_gaussians)
    sigmas = widths * SIGMA_PER_FWHM * simulator.draws([index])["instrument.psf_fwhm"][0]
    convolution = MultiGaussianConvolution(
        list(sigmas), list(fractions), observation.pixel_scale / SUPERSAMPLING_FACTOR, truncation=4
    )
    light = (
        re_size(
            convolution.convolution2d(brightness.reshape(SUPERSAMPLING_FACTOR * instrument.pixels, -1)),
            SUPERSAMPLING_FACTOR,
        )
        * observation.pixel_scale**2
    )
    variance = np.maximum(light, 0) / observation.exposure
    noisy_light = np.random.default_rng([simulator.seed, index, 1]).normal(light, np.sqrt(variance))
    return replace(
        observation,
        pixels=(observation.pixels + noisy_light).astype(np.float32),
        noise=np.sqrt(observation.noise**2 + variance),
    )
