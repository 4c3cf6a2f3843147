import json
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from astropy import units as u
from astropy.cosmology import Planck15
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import fftconvolve

from halfmode import InputError, galaxies
from halfmode.galaxies.images.deposit import deposit_particles
from halfmode.galaxies.images.photometry import compute_band_from_grid, load_builtin_band, read_filter
from halfmode.galaxies.readers.dreams import Box, find_suite

NOISELESS = {"noise": 0, "orientation": "z"}


def deposit_one_particle(x, y, radius, size=64):
    return deposit_particles(np.array([[x, y, 0.0]]), np.array([float(radius)]), np.ones(1), np.eye(3), 1.0, size)


@pytest.mark.parametrize("radius", [0, 0.01, 0.3, 3, 7.4, 20])
@pytest.mark.parametrize("size", [64, 65])
def test_deposit_conserves_flux_at_pixel_corner_and_centre(radius, size):
    image = deposit_one_particle(0, 0, radius, size)
    assert image.sum() == pytest.approx(1, abs=1e-6)
    assert image.min() >= 0


@given(st.floats(-20, 20), st.floats(-20, 20), st.floats(2, 60))
def test_deposit_preserves_flux_centroid_and_variance(x, y, radius):
    image, offsets = deposit_one_particle(x, y, radius, 255), np.arange(255) - 127
    assert image.sum() == pytest.approx(1, abs=1e-6)
    assert (image.sum(0) @ offsets, image.sum(1) @ offsets) == pytest.approx((x, y), abs=0.02 + 0.002 * radius)
    assert image.sum(0) @ (offsets - x) ** 2 == pytest.approx(radius**2 / 15 + 1 / 12, rel=0.05)


@pytest.mark.parametrize(("x", "radius"), [(0.3, 5), (14.0, 12), (25.0, 45), (0.0, 300)])
def test_deposit_matches_monte_carlo_kernel_including_image_edge(x, radius):
    rng, q = np.random.default_rng(0), np.linspace(0, 1, 2000)
    cumulative_mass = np.cumsum(q**2 * (1 - q) ** 4 * (1 + 4 * q))
    points = rng.normal(size=(3, 1_000_000))
    points *= (
        radius
        * np.interp(rng.random(points.shape[1]), cumulative_mass / cumulative_mass[-1], q)
        / np.linalg.norm(points, axis=0)
    )
    expected = np.histogram2d(points[1], points[0] + x, 8, [(-16, 16)] * 2)[0] / points.shape[1]
    deposited = deposit_one_particle(x, 0, radius, 32).reshape(8, 4, 8, 4).sum((1, 3))
    assert abs(deposited - expected).sum() < 0.015 * expected.sum() + np.sqrt(expected / points.shape[1]).sum()


def test_images_depend_on_seed_but_not_thread_count(stars):
    images_by_thread_count = [galaxies.image(stars, views=3, threads=threads).pixels for threads in (1, 2)]
    assert np.array_equal(*images_by_thread_count)
    assert not np.isin(
        galaxies.image(stars, views=3, seed=1).fluxes, images_by_thread_count[0].sum((1, 2), dtype=float)
    ).any()
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(300_000, 3)), np.zeros(300_000), rng.random(300_000), np.eye(3), 1.0, 16
    assert np.array_equal(deposit_particles(*arguments, threads=1), deposit_particles(*arguments, threads=2))
    assert deposit_particles(*arguments).sum() == pytest.approx(arguments[2].sum())


def test_columns_are_x_and_rows_are_y(create_point_source):
    image = galaxies.image(create_point_source((10.5, -3.5, 0)), overrides={**NOISELESS, "pixel_kpc": 1}).pixels[0]
    assert np.unravel_index(image.argmax(), image.shape) == (60, 74)


def test_default_camera_matches_filipp2025(create_point_source):
    images = galaxies.image(create_point_source((500, 500, 500)), overrides={"orientation": "z"})
    assert (images.optics.band, images.optics.pixel_kpc, images.optics.unit) == ("F105W", 0.78125, "erg/s/Hz")
    assert images.pixels.astype(float).std() == pytest.approx(1e23, rel=0.02)
    assert galaxies.image(create_point_source(), overrides=NOISELESS).fluxes[0] == pytest.approx(
        3.563e18 * 1e6, rel=0.015
    )


def test_redshift_dims_and_shifts_the_band(create_point_source):
    rest_luminosity = (
        load_builtin_band("F105W", 0.5).compute_luminosities(create_point_source())[0] * u.erg / u.s / u.Hz
    )
    magnitude = (1.5 * rest_luminosity / (4 * np.pi * Planck15.luminosity_distance(0.5) ** 2)).to(u.ABmag).value
    images = galaxies.image(create_point_source(), overrides={**NOISELESS, "redshift": 0.5})
    assert images.optics.unit == "e-/s"
    assert 26.269 - 2.5 * np.log10(images.fluxes[0]) == pytest.approx(magnitude, abs=0.005)
    assert rest_luminosity.value < 0.8 * load_builtin_band("F105W", 0).compute_luminosities(create_point_source())[0]


def test_poisson_noise_has_analytic_variance(create_point_source):
    settings = {"redshift": 0.01, "pixel_arcsec": 0.1, "exposure": 100, "read_noise": 5, "pixels": 8}
    settings.update(orientation="z", psf_fwhm_kpc=0.02)
    noiseless = galaxies.image(create_point_source(), overrides={**settings, "noise": 0}).pixels[0]
    noisy = galaxies.image(create_point_source(), views=1500, overrides=settings, threads=1).pixels
    sky = 10 ** (0.4 * (26.269 - 22.3)) * 0.01
    assert noiseless.max() > sky
    np.testing.assert_allclose(noisy.var(0), (25 + 100 * (sky + noiseless)) / 100**2, rtol=0.15)


def test_background_is_sampled_from_blank_sky_image(create_point_source, tmp_path):
    sky = np.random.default_rng(0).exponential(1e22, (9, 9)).astype(np.float32)
    fits.writeto(tmp_path / "sky.fits", sky)
    settings = {"pixels": 8, "blank_sky": tmp_path / "sky.fits"}
    images = galaxies.image(create_point_source((900, 900, 900)), views=4, overrides=settings)
    assert np.isin(images.pixels, sky - np.median(sky)).all()
    assert len(np.unique(images.pixels, axis=0)) > 1


def test_a_psf_file_is_convolved_and_not_correlated(stars, tmp_path):
    psf = np.zeros((7, 7))
    psf[3, 3], psf[4, 5] = 0.7, 0.3
    fits.writeto(tmp_path / "psf.fits", psf)
    settings = {**NOISELESS, "oversampling": 1, "psf_fwhm_kpc": 0}
    unconvolved = galaxies.image(stars, overrides=settings).pixels[0].astype(float)
    convolved = galaxies.image(stars, overrides={**settings, "psf": tmp_path / "psf.fits"}).pixels[0]
    expected = fftconvolve(unconvolved, psf, "same")
    np.testing.assert_allclose(convolved[4:-4, 4:-4], expected[4:-4, 4:-4], atol=1e-5 * unconvolved.max())


def test_hst_psf_preserves_flux_and_centre(create_point_source, real_data):
    settings = {**NOISELESS, "redshift": 0.3, "pixel_arcsec": 0.06}
    images = galaxies.image(
        create_point_source(), overrides={**settings, "psf": real_data / "galaxy_images/f105w_psf.fits.gz"}
    )
    assert images.fluxes[0] == pytest.approx(
        galaxies.image(create_point_source(), overrides=settings).fluxes[0], rel=5e-3
    )
    assert 0.15 < images.optics.psf_fwhm_kpc / images.optics.pixel_kpc * 0.06 < 0.25
    assert abs(np.array(np.unravel_index(images.pixels[0].argmax(), (128, 128))) - 63.5).max() == 0.5


def test_optical_depth_depends_on_age_and_foreground_gas(create_point_source):
    def measure_optical_depth(stars, **overrides):
        attenuated_flux, intrinsic_flux = (
            galaxies.image(stars, overrides={**NOISELESS, "dust": has_dust, **overrides}).fluxes[0]
            for has_dust in (True, False)
        )
        return -np.log(attenuated_flux / intrinsic_flux) * (10551 / 5500) ** 0.7

    assert (
        measure_optical_depth(create_point_source()),
        measure_optical_depth(create_point_source(age=1e6)),
    ) == pytest.approx((0.3, 1.0), rel=1e-3)
    sheet = np.mgrid[-8:8:0.5, -8:8:0.5, 5:6].reshape(3, -1).T
    gas = galaxies.Gas(sheet, np.full(len(sheet), 0.25e5), np.full(len(sheet), 3.0))
    assert measure_optical_depth(create_point_source(gas=gas)) == pytest.approx(
        0.32, rel=0.02
    )  # 1e5 M☉ of metals per kpc²
    assert measure_optical_depth(create_point_source((0, 0, 9), gas=gas)) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("name", "curve"), [("F105W", "wfc3_ir"), ("F160W", "wfc3_ir"), ("F606W", "acs_wfc")])
def test_grid_and_builtin_bands_match_published_luminosities(real_data, stars, name, curve):
    rows = np.genfromtxt(real_data / "ssp/bc03_hst_lnu.csv", delimiter=",", names=True)
    files = real_data / "ssp/bc03_r200_grid.hdf5", real_data / f"ssp/hst_{curve}_{name.lower()}.csv"
    np.testing.assert_allclose(
        compute_band_from_grid(name, *files, 0).luminosity.T.ravel(), rows[f"lnu_{name}"], rtol=3e-3
    )
    for redshift in (0, 0.45):
        exact, interpolated = (
            band.compute_luminosities(stars)
            for band in (compute_band_from_grid(name, *files, redshift), load_builtin_band(name, redshift))
        )
        assert abs(interpolated - exact).sum() < 0.015 * exact.sum()
    with pytest.raises(InputError, match="lies outside"):
        compute_band_from_grid(name, *files, 15)


@pytest.mark.parametrize(
    ("header_text", "unit"),
    [
        ("wavelength,throughput", 1),
        ("A 1.6 um filter,\nwavelength,throughput", 1),
        ("Converted from nm\nλ (Å),T", 1),
        ("wavelength_nm,throughput", 10),
        ("# Wavelengths in nanometres", 10),
        ("Wavelength [µm],T", 1e4),
    ],
)
def test_filter_reader_uses_header_unit(tmp_path, header_text, unit):
    (tmp_path / "f.csv").write_text(f"{header_text}\n{14000 / unit},0.5\n{17000 / unit},0.4\n", "utf-8")
    np.testing.assert_allclose(read_filter(tmp_path / "f.csv")[0], [14000, 17000])


def test_filter_reader_requires_unit_below_lyman_limit(tmp_path):
    (tmp_path / "f.csv").write_text("700,0.5\n950,0.4\n")
    with pytest.raises(InputError, match="wavelength_nm"):
        read_filter(tmp_path / "f.csv")


def test_filter_reader_rejects_swapped_columns(tmp_path):
    (tmp_path / "f.csv").write_text("throughput,wavelength_um\n0.5,1.4\n0.4,1.7\n")
    with pytest.raises(InputError, match="throughput first"):
        read_filter(tmp_path / "f.csv")


def test_grid_reader_converts_declared_units(tmp_path):
    def compute_band(**declared_units):
        fields = {
            "spectra/wavelength": (np.linspace(4000, 7000, 31), "Å"),
            "spectra/incident": (np.full((2, 2, 31), 1e19), "erg/s/Hz"),
            "axes/ages": (np.array([1e7, 1e10]), "yr"),
            "axes/metallicities": (np.array([0.001, 0.02]), "dimensionless"),
        }
        with h5py.File(tmp_path / "grid.hdf5", "w") as file:
            file.attrs["axes"] = ["ages", "metallicities"]
            for name, (values, default_unit) in fields.items():
                unit_scale, unit = declared_units.get(name.split("/")[1], (1, default_unit))
                file.create_dataset(name, data=values / unit_scale).attrs["Units"] = unit
        return compute_band_from_grid("V", tmp_path / "grid.hdf5", tmp_path / "f.csv", 0)

    (tmp_path / "f.csv").write_text("5000,1\n6000,1\n")
    for band in (compute_band(), compute_band(wavelength=(10, "nm"), incident=(1e7, "W/Hz"), ages=(1e6, "Myr"))):
        np.testing.assert_allclose(band.luminosity, 1e19)
        np.testing.assert_allclose(band.log_ages, [7, 10])
    for declared_units in ({"incident": (1, "erg/s/Angstrom")}, {"metallicities": (0.02, "Zsun")}):
        with pytest.raises(InputError, match="convert it"):
            compute_band(**declared_units)


def test_filter_reader_accepts_spreadsheet_csv(tmp_path):
    (tmp_path / "f.csv").write_text("\ufeffMy filter\nλ;T\n6000;0,1\n\n5000;0,5\n", "utf-8")
    assert np.array(read_filter(tmp_path / "f.csv")).tolist() == [[5000, 6000], [0.5, 0.1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nosie": 0}, "did you mean 'noise'"),
        ({"band": "F150W"}, "no table for band"),
        ({"exposure": 100}, "needs a distance"),
        ({"pixels": 10**5}, "exceeds the limit"),
        ({"redshift": 3}, "end at redshift 2"),
    ],
)
def test_image_rejects_invalid_settings(create_point_source, settings, message):
    with pytest.raises(InputError, match=message):
        galaxies.image(create_point_source(), overrides=settings)


def test_image_command_writes_labelled_cube_without_overwriting(cli, suite, tmp_path):
    command = "galaxy", "image", Box.from_suite_directory(find_suite(suite), 1, 90).snapshot, "-o", tmp_path / "a.fits"
    result = cli(*command, "--views", 3, "--set", "noise=0", "--json", "--report", tmp_path / "a.html")
    cube, header = fits.getdata(tmp_path / "a.fits", header=True)
    assert (cube.shape, header["BUNIT"], header["STANDIN"]) == (
        (3, 128, 128),
        "erg/s/Hz",
        "stand-in, not DREAMS",
    )
    assert cube.min() >= 0
    assert json.loads(result.stdout)["fluxes"] == pytest.approx(cube.sum((1, 2), dtype=float))
    assert "exists" in cli(*command, status=2).stderr


def test_object_name_is_escaped_in_fits_header(create_point_source, tmp_path):
    images = galaxies.image(replace(create_point_source(), name="<b>é$\n"), tmp_path / "a.fits")
    assert fits.getval(tmp_path / "a.fits", "OBJECT").encode().decode("unicode_escape") == "<b>é$\n"
    assert len(images.to_table()) == 1


def test_image_fit_and_build_do_not_import_torch():
    code = "import sys, halfmode.cli, halfmode.galaxies as g; g.image, g.fit, g.build"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
