"""Rendering, PSF convolution, noise and the interfaces of `Simulator`."""

from functools import partial

import numpy as np
import oracle
import pytest
import torch
from astropy.cosmology import Planck15
from astropy.io import fits
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from scipy import ndimage, signal, stats

from halfmode import InputError
from halfmode.lensing import LensConfig, Simulator, load_config, to_lenstronomy
from halfmode.lensing.simulation.sources.procedural import generate_galaxy

BASE_OVERRIDES = {"instrument.pixels": 41, "instrument.pixel_scale": 0.08, "subhalos.count": 0, "source.angle": 0.0}


def write_stamp(directory, pixels, **cards):
    path = directory / "source.fits"
    fits.writeto(path, np.float32(pixels), fits.Header({"PIXSCALE": 0.03, "REDSHIFT": 0.3, "MAGZERO": 25.94} | cards))
    return path


@pytest.fixture
def galaxy_path(tmp_path):
    return write_stamp(tmp_path, generate_galaxy(np.random.default_rng(3)).pixels)


@pytest.fixture
def cosmos_directory(real_data):
    return real_data / "sources" / "cosmos_galsim_example"


def create_simulator(overrides, **options):
    return Simulator(LensConfig(), overrides=BASE_OVERRIDES | overrides, **options)


@pytest.mark.parametrize("preset", ["zhang2022", "zhang2022-nfw", "zhang2022-toy"])
@pytest.mark.parametrize("source", ["galaxy_path", "cosmos_directory"])
def test_images_agree_with_lenstronomy(request, source, preset):
    simulator = Simulator(preset, sources=request.getfixturevalue(source), overrides={"subhalos.count": 40})
    for index in range(2):
        samples, scene = simulator.scenes([index])
        source_placement = (samples[f"source.{name}"][0] for name in ("angle", "center_x", "center_y"))
        source_kwargs = oracle.build_source_kwargs(
            simulator.catalogue[scene.catalogue_indices[0]].load(), *source_placement
        )
        expected = oracle.render_image(*to_lenstronomy(simulator.lens(index)), source_kwargs)
        actual = simulator.run([index], noise=False).images[0]
        assert expected.max() > 10 * oracle.BACKGROUND
        assert abs((actual - expected) / oracle.compute_noise_rms(expected)).max() < 0.1


def test_multi_plane_lens_agrees_with_lenstronomy_export():
    config = load_config("mass-function", {"line_of_sight.mass_min": 1e8, "subhalos.mass_min": 1e8})
    lens = Simulator(config).lens(0)
    models, kwargs = to_lenstronomy(lens)
    expected = LensModel(
        models,
        z_source=lens.z_source,
        lens_redshift_list=list(lens.redshifts),
        multi_plane=True,
        cosmo=Planck15,
    )
    x, y = np.random.default_rng(0).uniform(-1.5, 1.5, (2, 200))
    assert min(lens.redshifts) < lens.redshifts[0] < max(lens.redshifts)
    assert abs(np.array(lens.ray_shooting(x, y)) - expected.ray_shooting(x, y, kwargs)).max() < 2e-5


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("zhang2022", {}),
        ("zhang2022-nfw", {}),
        ("zhang2022", {"instrument.pixels": 67, "accuracy.supersampling": 3}),
        ("slacs", {}),
        ("mass-function", {}),
    ],
)
def test_tree_sum_agrees_with_direct_sum(preset, overrides):
    tree_sum, direct_sum = (
        Simulator(preset, overrides=overrides | extra_overrides).run(range(12), noise=False)
        for extra_overrides in ({}, {"accuracy.tolerance": 0})
    )
    background, exposure = (
        direct_sum.parameters[f"instrument.{name}"][:, None, None] for name in ("background_rms", "exposure")
    )
    error = (tree_sum.images - direct_sum.images) / np.sqrt(background**2 + abs(direct_sum.images) / exposure)
    assert 0 < abs(error).max() < 0.1
    assert (error**2).sum((1, 2)).max() < 1


def test_faintest_surface_bounds_source_surface_brightness():
    samples = Simulator("slacs", overrides={"source.faintest_surface": 21}).draws(range(200))
    surface_brightness = samples["source.magnitude"] + 2.5 * np.log10(2 * np.pi * samples["source.R_half"] ** 2)
    assert surface_brightness.max() == pytest.approx(21)
    assert surface_brightness.min() < 20


@pytest.mark.parametrize("profile", ["power_law", "nfw", "truncated_nfw"])
def test_lens_and_halo_at_pixel_centre_give_finite_image(profile):
    from halfmode.lensing.raytracing.cpu import build_coefficient_table

    overrides = {"subhalos.count": 1, "subhalos.profile": profile, "lens.a4": 0.02, "accuracy.supersampling": 1}
    simulator = create_simulator(overrides | {"lens_light.n_sersic": 6})
    scene = simulator.scenes([0])[1]
    halos = simulator.renderer.draw_halos(scene)
    halos.deflectors["x"] = halos.deflectors["y"] = 0
    halos.coefficient_table[:, :3] = build_coefficient_table(halos.deflectors)[:, :3]
    assert np.isfinite(simulator.renderer.render_noiseless(scene, halos)).all()


@pytest.mark.parametrize("count", [0, 5000])
@pytest.mark.parametrize("gamma", [1.01, 2.99])
def test_extreme_gamma_and_halo_count_give_finite_images(gamma, count):
    simulator = Simulator("zhang2022", overrides={"gamma": gamma, "subhalos.count": count})
    assert np.isfinite(simulator.run(range(3)).images).all()
    assert np.count_nonzero(simulator.lens(0).halos["strength"].astype(np.float32)) == count


def test_image_is_equivariant_under_rotation(galaxy_path):
    original = {
        "lens.e1": 0.1,
        "lens.e2": -0.15,
        "lens.gamma1": 0.04,
        "lens.gamma2": 0.03,
        "lens_light.e1": 0.2,
    }
    rotated = {key: -value for key, value in original.items()}
    for name, (x, y) in {"lens": (0.1, 0.05), "source": (-0.04, 0.12)}.items():
        original |= {f"{name}.center_x": x, f"{name}.center_y": y}
        rotated |= {f"{name}.center_x": -y, f"{name}.center_y": x}
    for key, angle in {"lens.phi3": 0.3, "lens.phi4": 1.0, "source.angle": 0.7}.items():
        original[key], rotated[key] = angle, angle + np.pi / 2
    multipoles = {"lens.a3": 0.03, "lens.a4": 0.02, "lens_light.magnitude": 20}
    first_image, second_image = (
        create_simulator(overrides | multipoles, sources=galaxy_path).run([0], noise=False).images[0]
        for overrides in (original, rotated)
    )
    np.testing.assert_allclose(second_image, np.rot90(first_image, -1), atol=1e-4 * first_image.max())


def render_compact_lens_light(overrides):
    """Render a compact circular lens light with a negligible source."""
    light = {"lens_light.R_sersic": 0.12, "lens_light.n_sersic": 0.5, "source.magnitude": 40}
    return create_simulator(light | overrides).run([0], noise=False).images[0]


def write_gaussian_psf(path, side_length, sigma=1.5, centre=None):
    squared_offsets = (np.arange(side_length) - ((side_length - 1) / 2 if centre is None else centre)) ** 2
    fits.writeto(path, np.exp(-np.add.outer(squared_offsets, squared_offsets) / (2 * sigma**2)))
    return str(path)


def compute_second_moment(image):
    return (image.sum(0) * (np.arange(len(image)) - (len(image) - 1) / 2) ** 2).sum() / image.sum()


@pytest.mark.parametrize("supersampling", [1, 2, 3])
@pytest.mark.parametrize(("side_length", "centre"), [(21, None), (20, None), (20, 10)])
def test_odd_and_even_psf_sizes_preserve_centroid(tmp_path, side_length, centre, supersampling):
    psf = write_gaussian_psf(tmp_path / "psf.fits", side_length, centre=centre)
    image = render_compact_lens_light({"instrument.psf_file": psf, "accuracy.supersampling": supersampling})
    np.testing.assert_allclose(ndimage.center_of_mass(image), 20, atol=2e-3)


@pytest.mark.parametrize("supersampling", [2, 3])
def test_pixel_response_is_applied_once(tmp_path, supersampling):
    overrides = {
        "instrument.psf_file": write_gaussian_psf(tmp_path / "psf.fits", 21),
        "accuracy.supersampling": supersampling,
    }
    effective, optical = (
        render_compact_lens_light(overrides | {"instrument.psf_is_effective": flag}) for flag in (True, False)
    )
    intrinsic_variance = (0.12 / 0.08) ** 2 / (2 * np.log(2))
    assert compute_second_moment(effective) == pytest.approx(intrinsic_variance + 1.5**2, abs=0.01)
    assert compute_second_moment(optical) - compute_second_moment(effective) == pytest.approx(
        (1 - supersampling**-2) / 12, abs=0.005
    )


def test_psf_is_applied_by_convolution_not_correlation(tmp_path):
    psf = np.zeros((7, 7))
    psf[1, 5] = 1
    fits.writeto(tmp_path / "psf.fits", psf)
    unconvolved = render_compact_lens_light({"instrument.psf_fwhm": 0, "accuracy.supersampling": 1})
    convolved = render_compact_lens_light(
        {"instrument.psf_file": str(tmp_path / "psf.fits"), "accuracy.supersampling": 1}
    )
    np.testing.assert_allclose(convolved, signal.fftconvolve(unconvolved, psf, "same"), atol=1e-5 * unconvolved.max())


def test_lens_light_matches_magnitude_and_lenstronomy_profile():
    overrides = {
        "lens_light.R_sersic": 0.2,
        "lens_light.n_sersic": 1.2,
        "lens_light.e1": 0.1,
        "lens_light.e2": -0.2,
    }
    image = render_compact_lens_light(overrides | {"instrument.psf_fwhm": 0, "lens_light.magnitude": 18})
    assert image.sum() == pytest.approx(10 ** (0.4 * (25.94 - 18)), rel=5e-3)
    axis = (np.arange(164) - 81.5) * 0.02
    kwargs = {"amp": 1, "R_sersic": 0.2, "n_sersic": 1.2, "e1": 0.1, "e2": -0.2, "center_x": 0, "center_y": 0}
    expected = LightModel(["SERSIC_ELLIPSE"]).surface_brightness(*np.meshgrid(axis, axis), [kwargs])
    expected = expected.reshape(41, 4, 41, 4).sum((1, 3))
    assert abs(image / image.sum() - expected / expected.sum()).sum() < 0.01


def test_default_supersampling_is_converged():
    default, converged, undersampled = (
        create_simulator({"instrument.pixel_scale": 0.05, "instrument.pixels": 64} | overrides).run(
            range(20), noise=False
        )
        for overrides in ({}, {"accuracy.supersampling": 12}, {"accuracy.supersampling": 1})
    )
    noise = np.sqrt(converged.parameters["instrument.background_rms"][0] ** 2 + abs(converged.images) / 2200)
    assert np.median(abs((default.images - converged.images) / noise).max((1, 2))) < 0.3
    assert np.median(abs((undersampled.images - converged.images) / noise).max((1, 2))) > 1


def test_asymmetric_source_is_neither_mirrored_nor_transposed(tmp_path):
    letter = np.zeros((60, 40))
    letter[5:55, 5:12] = letter[48:55, 5:35] = letter[28:35, 5:25] = 1
    overrides = {
        "instrument.pixels": 60,
        "instrument.pixel_scale": 0.03,
        "instrument.psf_fwhm": 0,
        "lens.theta_E": 1e-3,
    }
    overrides |= {"z_source": 0.3, "z_lens": 0.1, "accuracy.supersampling": 1}
    image = create_simulator(overrides, sources=write_stamp(tmp_path, letter)).run([0], noise=False).images[0]
    np.testing.assert_allclose(image[:, 10:50], letter, atol=0.07)


def test_sources_are_dimmed_by_one_plus_z_to_the_three_plus_p(galaxy_path):
    dimmed, undimmed = (
        create_simulator({"source.dimming": flag}, sources=galaxy_path).run([0], noise=False).images
        for flag in (True, False)
    )
    assert dimmed.sum() / undimmed.sum() == pytest.approx((1.3 / 2) ** 5, rel=1e-5)


def test_source_with_negative_pixels_gives_finite_images(tmp_path):
    pixels = np.random.default_rng(0).normal(0.002, 0.003, (30, 30))
    pixels[::7, ::5] = -0.015
    overrides = {"instrument.pixels": 16, "instrument.pixel_scale": 0.5, "subhalos.count": {"integers": [0, 9]}}
    simulator = Simulator("zhang2022", sources=write_stamp(tmp_path, pixels), overrides=overrides)
    assert np.isfinite(simulator.run(range(10_000)).images).all()


def test_negative_flux_source_is_rejected_with_file_name(tmp_path):
    with pytest.raises(InputError, match=r"source\.fits.*total flux"):
        Simulator("zhang2022", sources=write_stamp(tmp_path, -np.ones((20, 20))))


@pytest.mark.parametrize(("sky", "rms"), [(22.3, 0.00185882), (23.3, 0.00117424)])
def test_background_noise_matches_analytic_rms(sky, rms):
    overrides = {"source.magnitude": 40, "instrument.sky_brightness": sky, "subhalos.count": 0}
    pixels = Simulator("zhang2022", overrides=overrides).run(range(50)).images.ravel()
    assert pixels.std() == pytest.approx(rms, rel=3e-3)
    assert stats.kstest(pixels / rms, "norm").pvalue > 0.01


def test_shot_noise_and_correlation_match_config():
    simulator = create_simulator({"instrument.noise_correlation": 0.4, "lens_light.magnitude": 15})
    noisy, noiseless = simulator.run(range(100)), simulator.run(range(100), noise=False).images
    unit_noise = (noisy.images - noiseless) / np.sqrt(
        noisy.parameters["instrument.background_rms"][0] ** 2 + noiseless / 2200
    )
    assert unit_noise.std() == pytest.approx(1, abs=0.01)
    for adjacent_products in (unit_noise[:, 1:] * unit_noise[:, :-1], unit_noise[..., 1:] * unit_noise[..., :-1]):
        assert adjacent_products.mean() == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize("preset", ["zhang2022", "slacs"])
def test_image_depends_only_on_seed_and_index(preset):
    batch = Simulator(preset).run(range(20)).images
    np.testing.assert_array_equal(Simulator(preset).run([17, 2]).images, batch[[17, 2]])
    other_seed_batch = Simulator(preset, seed=1).run(range(20)).images
    assert len({image.tobytes() for image in (*batch, *other_seed_batch)}) == 40


def test_simulator_is_torch_dataset_and_sbi_simulator():
    simulator = Simulator("zhang2022", length=10)
    batches = list(torch.utils.data.DataLoader(simulator, batch_size=4))
    assert [tuple(images.shape) for images, _ in batches] == [(4, 100, 100), (4, 100, 100), (2, 100, 100)]
    np.testing.assert_allclose(batches[0][1][:, 0], simulator.run(range(4)).parameters["gamma"], rtol=1e-6)
    torch.manual_seed(0)
    high_gamma_images, low_gamma_images = simulator(torch.tensor([[2.8]] * 20 + [[1.3]] * 20)).split(20)
    roughness = [
        (group.diff(2).square().sum((1, 2)) / group.square().sum((1, 2))).median()
        for group in (high_gamma_images, low_gamma_images)
    ]
    assert roughness[0] > roughness[1]


@pytest.mark.parametrize(
    "name", ["hst-acs-f814w", "hst-wfc3-f160w", "jwst-nircam-f200w", "euclid-vis", "roman-wfi-f129"]
)
def test_arc_exceeds_background_noise_for_every_instrument(tmp_path, name):
    (tmp_path / "c.toml").write_text(
        f'[instrument]\nname = "{name}"\npixels = 80\n[source]\nmagnitude = 22\nR_half = 0.2'
    )
    simulation = Simulator(tmp_path / "c.toml").run([0])
    assert simulation.images.max() > 8 * simulation.parameters["instrument.background_rms"][0]


@pytest.mark.parametrize(
    ("name", "radius", "max_fraction"),
    [("jwst-nircam-f200w", 0.075, 0.81), ("roman-wfi-f129", 0.14, 0.84), ("euclid-vis", 0.2, 0.86)],
)
def test_psf_encircled_energy_is_below_diffraction_limit(name, radius, max_fraction):
    instrument = LensConfig.parse({"instrument": {"name": name}}).instrument
    weights, widths = np.transpose(instrument.psf_gaussians)
    enclosed_fraction = weights @ stats.rayleigh.cdf(radius, scale=widths * instrument.psf_fwhm / 2.355)
    assert 0.6 < enclosed_fraction <= max_fraction


@pytest.mark.parametrize(("name", "single_read_noise"), [("hst-acs-f814w", 4), ("hst-wfc3-f160w", 12)])
def test_hst_read_noise_covers_four_dithers(name, single_read_noise):
    assert LensConfig.parse({"instrument": {"name": name}}).instrument.read_noise >= np.sqrt(4) * single_read_noise


def test_batch_call_works_with_32_bit_default_integers(monkeypatch):
    monkeypatch.setattr(np.random, "randint", partial(np.random.randint, dtype=np.int32))  # as on Windows
    assert Simulator("zhang2022")(np.array([[2.0]])).shape == (1, 100, 100)


def test_simulator_copies_draw_different_images_from_global_generator():
    first_simulator, second_simulator = Simulator("zhang2022"), Simulator("zhang2022")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        images = [simulator(torch.full((2, 1), 2.0)) for simulator in (first_simulator, second_simulator)]
        torch.manual_seed(0)
        assert torch.equal(second_simulator(torch.full((2, 1), 2.0)), images[0])
    assert not torch.equal(*images)
