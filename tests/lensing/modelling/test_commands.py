"""Test `lens fit` and `lens scan` on lenses rendered by lenstronomy, on real lenses, and on images without a lens."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from scipy import ndimage, signal
from synthetic_lens import (
    CENTRE,
    HALO_KWARGS,
    LENS_MODELS,
    PIXEL_SCALE,
    PIXELS_PER_SIDE,
    PSF,
    TRUE_KWARGS,
    build_gaussian_psf,
    build_supersampled_grid,
    create_observation,
    evaluate_source,
    render_lensed_source,
    simulate_lens,
)

import halfmode
from halfmode import InputError, lensing
from halfmode.lensing.modelling import commands
from halfmode.lensing.population.evaluation import compute_eigenmodes


@pytest.fixture(scope="module")
def lens_table(tmp_path_factory):
    """Write a lens table: a smooth lens, a missing file, a lens with a subhalo, and a galaxy without arcs."""
    directory = tmp_path_factory.mktemp("lenses")
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.cdelt = (
        ["RA---TAN", "DEC--TAN"],
        [150, 2],
        [-PIXEL_SCALE / 3600, PIXEL_SCALE / 3600],
    )
    fits.writeto(directory / "psf.fits", PSF)
    for name, options in {
        "smooth": {},
        "halo": {"has_halo": True, "seed": 1},
        "no_arcs": {"source_amplitude": 0, "seed": 2},
    }.items():
        image, noise = simulate_lens(**options)
        hdus = [fits.PrimaryHDU(), fits.ImageHDU(image, wcs.to_header(), "SCI"), fits.ImageHDU(noise, name="ERR")]
        fits.HDUList(hdus).writeto(directory / f"{name}.fits")
    rows = [f"<b>{name},{name}.fits,psf.fits,0.3,1.2" for name in ("smooth", "missing", "halo", "no_arcs")]
    (directory / "lenses.csv").write_text("\n".join(["name,image,psf,z_lens,z_source", *rows]))
    return directory / "lenses.csv"


@pytest.fixture(scope="module")
def fit_results(lens_table):
    return lensing.fit(lens_table, lens_table.with_name("fits.h5"), threads=1)


@pytest.fixture(scope="module")
def scan_results(fit_results):
    return lensing.scan(fit_results, threads=1)


def test_twisted_mass_raises_nuisance_power_ratio(fit_results):
    (twisted_fit,) = lensing.fit(create_observation(*simulate_lens(has_twist=True, source_amplitude=8)), threads=1)
    assert (
        compute_eigenmodes(fit_results[0]).nuisance_power_ratio
        < 1.2
        < 1.6
        < compute_eigenmodes(twisted_fit).nuisance_power_ratio
    )


def test_fit_recovers_parameters_without_initial_values(fit_results):
    fit = fit_results[0]
    assert fit.good
    for name, true_value in (TRUE_KWARGS[0] | TRUE_KWARGS[1]).items():
        assert abs(fit.parameters[name].mean - true_value) < 3.5 * fit.parameters[name].std, name
    assert fit.parameters["theta_E"].std < 0.01
    magnification = (
        render_lensed_source(LENS_MODELS, TRUE_KWARGS).sum() / evaluate_source(*build_supersampled_grid()).sum()
    )
    assert abs(fit.magnification.mean - magnification) < 3 * fit.magnification.std < 0.8 * magnification
    residual = fit.images["residual"][fit.images["used"]]
    assert abs(residual.mean()) < 0.1 and 0.85 < residual.std() < 1.15


def test_exported_source_and_kwargs_reproduce_arcs_in_lenstronomy(fit_results):
    from lenstronomy.LensModel.lens_model import LensModel

    fit = fit_results[0]
    rows, columns = np.indices(fit.images["arcs"].shape)
    origin_offset = np.subtract(fit.facts.origin, fit.facts.reference_pixel)
    models, kwargs = fit.to_lenstronomy()
    beta_x, beta_y = LensModel(models).ray_shooting(
        (columns + origin_offset[0]) * PIXEL_SCALE, (rows + origin_offset[1]) * PIXEL_SCALE, kwargs
    )
    (x_min, x_max, y_min, _), source = fit.images["source_extent"], fit.images["source"]
    source_indices = np.array([beta_y - y_min, beta_x - x_min]) * len(source) / (x_max - x_min) - 0.5
    reconstruction = signal.fftconvolve(ndimage.map_coordinates(source, source_indices, order=1), PSF, "same")
    fit_mask = fit.images["used"]
    assert np.linalg.norm((reconstruction - fit.images["arcs"])[fit_mask]) < 0.08 * np.linalg.norm(
        reconstruction[fit_mask]
    )


def test_failed_lens_reports_reason_and_other_fits_continue(fit_results):
    statuses = [fit.reason.partition(":")[0] for fit in fit_results.summaries]
    assert (statuses[0], statuses[1], statuses[3]) == ("", "unreadable", "no arcs")
    assert "missing.fits" in fit_results[1].reason and not fit_results[3].parameters


def test_scan_detects_subhalo_without_false_positives(scan_results):
    from astropy import constants, units
    from astropy.cosmology import Planck15

    assert [len(fit.detections) for fit in scan_results.summaries] == [0, 0, 1, 0]
    assert all(candidate.false_alarm_probability > 0.01 for candidate in scan_results[0].candidates)
    assert scan_results[2].detections[0].false_alarm_probability < 1e-3
    detection, lens_distance = scan_results[2].detections[0], Planck15.angular_diameter_distance(0.3)
    position = np.array([HALO_KWARGS["center_x"], HALO_KWARGS["center_y"]])
    np.testing.assert_allclose([detection.x, detection.y], position - list(CENTRE.values()), atol=0.08)
    np.testing.assert_allclose(
        [detection.column, detection.row], position / PIXEL_SCALE + (PIXELS_PER_SIDE - 1) / 2, atol=1
    )
    distance_ratio = Planck15.angular_diameter_distance(1.2) / Planck15.angular_diameter_distance(0.3, 1.2)
    critical_density = constants.c**2 / (4 * np.pi * constants.G * lens_distance) * distance_ratio
    mass = (
        np.pi * critical_density * (HALO_KWARGS["theta_E"] * units.arcsec).to_value("rad") * lens_distance * units.kpc
    ).to_value("Msun")
    assert abs(detection.mass_within_1kpc.mean - mass) < 3.5 * detection.mass_within_1kpc.std < mass
    assert abs(detection.slope.mean - 2) < 3.5 * detection.slope.std
    column, row = np.round(np.subtract([detection.column, detection.row], scan_results[0].facts.origin)).astype(int)
    assert 0.01 * mass < scan_results[0].images["least_mass"][row, column] < mass


def test_scan_command_writes_json_html_hdf5_and_fits_outputs(fit_results, cli, tmp_path):
    page, image_directory, output = tmp_path / "page.html", tmp_path / "images", tmp_path / "scan.h5"
    process = cli("lens", "scan", fit_results.path, "-o", output, "--json", "--report", page, "--fits", image_directory)
    lenses = json.loads(process.stdout)["lenses"]
    assert [lens["good"] for lens in lenses] == [True, False, True, False]
    assert lenses[2]["candidates"][0]["detected"] and lenses[0]["parameters"]["theta_E"]["std"] > 0
    assert "&lt;b&gt;halo" in page.read_text() and "<b>" not in page.read_text()
    with h5py.File(output) as file:
        assert file["parameters/theta_E"][0, 0] == lenses[0]["parameters"]["theta_E"]["mean"]
    with (
        fits.open(next(image_directory.glob("0-*"))) as output_hdus,
        fits.open(fit_results.path.with_name("smooth.fits")) as input_hdus,
    ):
        column, row = WCS(input_hdus["SCI"].header).world_to_pixel(
            WCS(output_hdus["DATA"].header).pixel_to_world(30, 25)
        )
        assert output_hdus["DATA"].data[25, 30] == pytest.approx(
            input_hdus["SCI"].data[round(float(row)), round(float(column))]
        )


def test_fit_resumes_and_rejects_changed_input(lens_table, tmp_path, monkeypatch):
    calls, lenses = (
        [],
        [
            replace(create_observation(*simulate_lens(source_amplitude=0, seed=seed)), name=f"{seed}")
            for seed in range(3)
        ],
    )

    def fit_with_interruption(lens_input, config):
        calls.append(lens_input.name)
        if calls == ["0", "1", "2"]:
            raise KeyboardInterrupt
        return lensing.LensFit(lens_input.name, "no arcs: none")

    monkeypatch.setattr(commands, "fit_lens_input", fit_with_interruption)
    with pytest.raises(KeyboardInterrupt):
        lensing.fit(lenses, tmp_path / "fits.h5", threads=1)
    assert not (tmp_path / "fits.h5").exists()
    for _ in range(2):
        assert [fit.name for fit in lensing.fit(lenses, tmp_path / "fits.h5", threads=1)] == ["0", "1", "2"]
    assert calls == ["0", "1", "2", "2"] and [path.name for path in tmp_path.iterdir()] == ["fits.h5"]
    lenses[1].pixels[3, 3] += 1
    with pytest.raises(InputError, match="different inputs"):
        lensing.fit(lenses, tmp_path / "fits.h5", threads=1)


def test_dask_cluster_reproduces_local_fit(lens_table, fit_results):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "processes": True, "dashboard_address": None, "n_workers": 1}
    with LocalCluster(threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        cluster_fits = lensing.fit(
            lens_table.with_name("smooth.fits"), overrides={"psf": lens_table.with_name("psf.fits")}, scheduler=client
        )
    assert cluster_fits[0].parameters["theta_E"].mean == pytest.approx(
        fit_results[0].parameters["theta_E"].mean, abs=1e-3
    )


def test_fit_is_robust_to_neighbours_cosmic_rays_and_wrong_initial_values():
    image, noise = simulate_lens(seed=3)
    image[45:60, 6:21] += 40 * build_gaussian_psf(1.8)
    image[[20, 40, 12], [45, 30, 25]] += 5
    fit = lensing.scan(
        create_observation(1e-9 * image, 1e-9 * noise), overrides={"theta_E": 1.5, "column": 27, "row": 35}
    )[0]
    assert fit.good and not fit.detections
    assert fit.parameters["theta_E"].mean == pytest.approx(1.1, rel=0.02)
    assert fit.parameters["center_x"].mean == pytest.approx(CENTRE["center_x"] + 4.5 * PIXEL_SCALE, abs=0.03)


def test_fit_succeeds_without_lens_light():
    fit = lensing.fit(create_observation(*simulate_lens(light_amplitude=0, seed=4)))[0]
    assert fit.good and fit.parameters["theta_E"].mean == pytest.approx(1.1, rel=0.02)


@pytest.mark.parametrize("case", ["blank", "star", "flat", "no pixels", "wide PSF", "narrow PSF"])
def test_non_lens_or_wrong_psf_gives_failure_status_and_no_detection(case):
    image, noise = simulate_lens() if "PSF" in case else simulate_lens(source_amplitude=0, light_amplitude=0)
    image[25:40, 24:39] += 300 * PSF * (case == "star")
    image = {"flat": 0 * image + 1, "no pixels": np.nan * image}.get(case, image)
    psf = {"wide PSF": build_gaussian_psf(2.4), "narrow PSF": build_gaussian_psf(0.3)}.get(case, PSF)
    fit = lensing.scan(create_observation(image, noise, psf))[0]
    assert fit.reason.partition(":")[0] in (["wrong PSF"] if "PSF" in case else ["no arcs", "no data"])
    assert not fit.detections
    if "PSF" in case:
        assert {(halo.rejection_reason, halo.false_alarm_probability) for halo in fit.candidates} <= {(fit.reason, 1)}


def test_invalid_input_raises_error_naming_cause(lens_table, fit_results, tmp_path):
    np.save(tmp_path / "pixels.npy", simulate_lens()[0])
    for arguments, overrides, message in [
        ((tmp_path / "pixels.npy",), {}, "pixel_scale"),
        ((tmp_path / "pixels.npy",), {"pixel_scale": PIXEL_SCALE}, "has no PSF"),
        ((lens_table,), {"nonsense": 3}, "nonsense"),
        ((fit_results.path,), {}, "lens scan"),
        (([],), {}, "no lenses"),
    ]:
        with pytest.raises(InputError, match=message):
            lensing.fit(*arguments, overrides=overrides)
    with pytest.raises(InputError, match="both read and written"):
        lensing.fit(lens_table, lens_table.with_name("psf.fits"), overwrite=True)


def test_j0946_perturber_is_located_and_compared_with_unlensed_light(real_data):
    """The expected position is from Vegetti et al. 2010, and the expected mass from Minor 2024."""
    directory = real_data / "lenses" / "slacs42" / "J0946+1006"
    image, noise, psf = (fits.getdata(directory / f"{name}.fits")[:, ::-1] for name in ("image", "noise", "psf"))
    observation = halfmode.observe(image, 0.05, noise=np.where(noise < 1e3, noise, np.nan), psf=psf)
    fit = lensing.scan(observation, overrides={"z_lens": 0.222, "z_source": 0.609})[0]
    detection = max(fit.candidates, key=lambda candidate: candidate.score)
    # Mass and unlensed light fit this perturber about equally well, and the other alternatives do not.
    assert detection.score > 7 and detection.delta_log_evidence > detection.alternatives["dust"] + 20
    assert detection.detected == (detection.rejection_reason is None)
    assert fit.parameters["theta_E"].mean == pytest.approx(1.38, rel=0.05)
    assert np.hypot(detection.x - 0.65, detection.y - 1.04) < 0.15
    assert 1.5e9 < detection.mass_within_1kpc.mean < 4e9
