"""Cosmological boxes as suites: a synthetic box in IllustrisTNG's layout, and real TNG100 catalogues."""

import tracemalloc

import h5py
import numpy as np
import pytest
from astropy.io import fits

from halfmode import InputError, galaxies
from halfmode.galaxies.images.camera import Camera, CameraSettings
from halfmode.galaxies.images.catalogue_rendering import render_catalogue_stars
from halfmode.galaxies.images.observed import measure_half_light_radius
from halfmode.galaxies.predictor.box_suite import BoxSuite, count_projected_subhalos
from halfmode.galaxies.predictor.builder import BuildSettings
from halfmode.galaxies.readers import boxes
from halfmode.physics.mass_function import compute_dreams_half_mode_mass, compute_wdm_suppression

COLD = {"box.wdm_kev": [np.inf, np.inf]}
CAMERA = {"pixels": 32, "pixel_kpc": 8.0, "oversampling": 1, "noise": 0}
TNG100_CHUNK = "halos/TNG100-1_fof_subhalo_tab_099.174.hdf5"


@pytest.fixture
def write_box(write_hdf5, tmp_path):
    """Write a box with h = 0.5, in two chunks. Host i has i + 1 satellites of 3e9 M☉, 60 kpc from its centre.

    Each host's stars are `star_count` in the central, 10 in each satellite and 5 unbound. Host 0 is on the boundary.
    `small_group_count` empty groups follow the hosts.
    """

    def write(name="box", host_count=12, star_count=200, small_group_count=3):
        rng, directory = np.random.default_rng(0), tmp_path / name / "output"
        member_counts = np.arange(host_count) + 2
        groups = np.repeat(np.arange(host_count), member_counts)
        is_central = np.diff(groups, prepend=-1) > 0
        centres = np.arange(host_count)[:, None] * np.full(3, 1000.0)
        directions = rng.standard_normal((len(groups), 3))
        positions = (
            centres[groups] + 30 * ~is_central[:, None] * directions / np.linalg.norm(directions, axis=1)[:, None]
        )
        star_counts = np.where(is_central, star_count, 10)
        star_centres = [
            np.vstack([np.repeat(positions[groups == i], star_counts[groups == i], 0), np.tile(centres[i], (5, 1))])
            for i in range(host_count)
        ]
        lengths, masses = np.zeros((2, len(groups), 6))
        lengths[:, 4], masses[:, 4], masses[:, 1] = star_counts, 1e-3 * star_counts, np.where(is_central, 100, 0.14)
        group_lengths = np.zeros((host_count, 6))
        group_lengths[:, 4] = list(map(len, star_centres))
        group_fields = {
            "Group_M_Crit200": np.linspace(500, 100, host_count),
            "Group_R_Crit200": np.full(host_count, 150.0),
            "GroupPos": centres,
            "GroupNsubs": member_counts,
            "GroupLenType": group_lengths,
        }
        catalogue = {
            **{
                f"Group/{key}": np.concatenate([values, np.zeros((small_group_count, *values.shape[1:]))])
                for key, values in group_fields.items()
            },
            "Subhalo/SubhaloPos": positions % 1e5,
            "Subhalo/SubhaloMass": masses.sum(1),
            "Subhalo/SubhaloMassType": masses,
            "Subhalo/SubhaloLenType": lengths,
        }
        coordinates = np.vstack(star_centres)
        star_values = {
            "GFM_InitialMass": 1e-3,
            "GFM_StellarFormationTime": 0.5,
            "GFM_Metallicity": 0.02,
            "StellarHsml": 2,
        }
        snapshot = {
            "PartType4/Coordinates": (coordinates + rng.standard_normal(coordinates.shape)) % 1e5,
            **{f"PartType4/{key}": np.full(len(coordinates), value) for key, value in star_values.items()},
        }
        header = {"BoxSize": 1e5, "NumFiles": 2, "MassTable": [0, 4e-4, 0, 0, 0, 0]}
        for stem, fields in (("groups_099/fof_subhalo_tab_099", catalogue), ("snapdir_099/snap_099", snapshot)):
            for chunk in range(2):
                chunk_fields = {key: np.array_split(values, 2)[chunk] for key, values in fields.items()}
                write_hdf5(directory / f"{stem}.{chunk}.hdf5", chunk_fields, **header)
        return directory.parent

    return write


@pytest.fixture
def build(tmp_path):
    def run(suite, name="data.h5", settings=None, **options):
        options = {"views": 1, "threads": 1, **options}
        return galaxies.build(suite, tmp_path / name, overrides={**CAMERA, **(settings or {})}, **options)

    return run


def open_suite(path, overrides):
    settings = BuildSettings.parse({}, overrides)
    return BoxSuite.open(boxes.find_box(path, None), settings, settings, None, False, 0)


def test_box_with_particles_separates_the_stars_and_subhalos_of_hosts(write_box, build, monkeypatch):
    monkeypatch.setattr(boxes, "GROUPS_PER_BLOCK", 5)
    dataset = build(write_box(), settings=COLD)
    assert dataset.label is None and dataset.boxes.tolist() == list(range(12))
    assert dataset.fit_settings.log10_mass_range == (9, 11)  # 100 particles are 8e8 M☉
    assert dataset.counts.sum(1).tolist() == list(range(1, 13))
    assert dataset.parameters["host_mass"][[0, -1]].tolist() == [1e13, 2e12]
    fluxes = np.array([dataset.images(index).sum(dtype=float) for index in range(12)])
    star_counts = 205 + 10 * np.arange(1, 13)
    np.testing.assert_allclose(fluxes / fluxes[0], star_counts / star_counts[0], rtol=1e-4)


def test_thinning_removes_the_stars_of_removed_subhalos(write_box, build):
    box = write_box()
    cold, warm = build(box, "cold.h5", COLD), build(box, "warm.h5", {"box.wdm_kev": [1.5, 1.5]})
    survival = compute_wdm_suppression(3e9, compute_dreams_half_mode_mass(1.5))
    assert warm.counts.sum() == pytest.approx(78 * survival, abs=3 * np.sqrt(78 * survival * (1 - survival)))
    flux_ratios = [warm.images(index).sum(dtype=float) / cold.images(index).sum(dtype=float) for index in range(12)]
    expected = (205 + 10 * warm.counts.sum(1)) / (205 + 10 * cold.counts.sum(1))
    np.testing.assert_allclose(flux_ratios, expected, rtol=1e-4)
    assert np.array_equal(warm.projected_counts, cold.projected_counts) and cold.projected_counts.any()
    assert np.array_equal(warm.fingerprints, cold.fingerprints)
    assert "thinning" in str(warm) and "thinning" not in str(cold)


def test_memory_follows_the_largest_host_and_not_the_box(write_box, monkeypatch):
    def measure_peak_bytes(box):
        tracemalloc.start()
        suite = open_suite(box, COLD)
        for index in suite.box_indices:
            suite.load_galaxy(index)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    monkeypatch.setattr(boxes, "GROUPS_PER_BLOCK", 4096)
    small_box = measure_peak_bytes(write_box("a", 2, 10_000))
    assert measure_peak_bytes(write_box("b", 12, 10_000, small_group_count=40_000)) < 1.3 * small_box
    assert measure_peak_bytes(write_box("c", 2, 40_000)) > 3 * small_box


@pytest.mark.parametrize("path", ["", "output", "output/groups_099", "output/snapdir_099/snap_099.1.hdf5"])
def test_box_is_located_from_any_path_in_the_layout(write_box, path):
    box = write_box()
    assert boxes.find_box(box / path, None) == boxes.BoxPaths(box / "output/groups_099", box / "output/snapdir_099")


def test_camels_snapshot_is_paired_with_its_catalogue(tmp_path):
    snapshot, catalogue = tmp_path / "Sims/CV_0/snapshot_090.hdf5", tmp_path / "FOF_Subfind/CV_0/groups_090.hdf5"
    for path in (snapshot, catalogue, catalogue.with_name("groups_044.hdf5")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert boxes.find_box(snapshot.parent, None) == boxes.BoxPaths(catalogue, snapshot)
    assert boxes.find_box(snapshot.parent, 44).snapshot is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_mass_range": [1e14, 1e15]}, "no host with M200 of 1e\\+14"),
        ({"log10_mass_range": [8, 11]}, "resolves no subhalo below 1.6e\\+08"),
        ({"snapshot": 50}, "no group catalogue for snapshot 50"),
        ({"finder": "subfind", "host": 3}, "does not apply to the box"),
        ({"extra_bands": ["f105w"]}, "must be unique"),
    ],
)
def test_invalid_box_settings_are_rejected(write_box, build, settings, message):
    with pytest.raises(InputError, match=message):
        build(write_box(), settings=settings)


def test_single_dreams_zoom_is_rejected(suite, build):
    with pytest.raises(InputError, match="one DREAMS zoom"):
        build(suite / "Sims/WDM/MW_zooms/SB4/box_0")


def test_projected_count_of_a_shell_matches_its_solid_angle():
    rng = np.random.default_rng(0)
    offsets = rng.standard_normal((20_000, 3))
    counts = count_projected_subhalos(50 * offsets / np.linalg.norm(offsets, axis=1)[:, None], 30, rng)
    assert counts.mean() == pytest.approx(20_000 * (1 - 0.8), rel=0.02)


def test_host_table_and_raw_catalogue_agree_on_real_hosts(real_data, build):
    raw = build(real_data / TNG100_CHUNK, "raw.h5", COLD)
    table = open_suite(real_data / "halos/tng100_hosts.h5", COLD)
    assert raw.label == "catalogue-rendered" and raw.boxes[0] == 617 and len(table.hosts) == 618
    shared_indices = np.flatnonzero(np.isin(raw.boxes, table.box_indices))
    assert len(shared_indices) >= 10
    for index in shared_indices:
        subhalos = table.load_galaxy(int(raw.boxes[index])).subhalos
        assert np.array_equal(np.histogram(subhalos.masses, table.bin_edges)[0], raw.counts[index])


def test_catalogue_rendering_reproduces_magnitudes_and_size():
    magnitudes, ones = np.array([[-22.3, -23.0]]), np.ones(1)
    members = boxes.GroupMembers(
        np.zeros((1, 3)), 1e13 * ones, ones > 0, 2e11 * ones, 8 * ones, 0.02 * ones, magnitudes
    )
    stars = render_catalogue_stars(members, ones > 0, np.random.default_rng(0), "host")
    for (band, redshift), magnitude in zip((("F606W", 0.25), ("F814W", 0.3)), magnitudes[0], strict=True):
        settings = CameraSettings(
            band=band, redshift=redshift, unit="erg/s/Hz", noise=0, pixels=400, pixel_kpc=1, oversampling=1
        )
        camera = Camera.from_settings(settings)
        luminosity = camera.band.compute_luminosities(stars).sum()
        assert 51.595 - 2.5 * np.log10(luminosity) == pytest.approx(magnitude, abs=0.02)
    # In projection, Jaffe's and Hernquist's profiles have 0.74 and 0.75 of their three-dimensional half-mass radii.
    assert measure_half_light_radius(camera.render_views(stars, 1, (0,))[0][0]) == pytest.approx(6, rel=0.12)


def test_convolutional_model_requires_each_of_its_bands(write_box, build, tmp_path):
    dataset = build(write_box(), settings={"extra_bands": ["F606W"], "noise": 1e25, "box.rendering": "catalogue"})
    first_band, second_band = dataset.images(0)[0]
    assert abs(np.corrcoef(first_band[0], second_band[0])[0, 1]) < 0.6  # the bands' noise is independent
    model = galaxies.train(
        dataset, tmp_path / "m", views=16, overrides={"baseline_steps": 2, "batch_size": 4}, threads=1
    )
    assert model.label == "catalogue-rendered" and not model.stand_in and "thinning" in " ".join(model.card["notes"])
    cards = {"BUNIT": "erg/s/Hz", "PIXKPC": 8.0, "PSFKPC": 0.586, "HMKIND": "mock"}
    images = dataset.images(dataset.in_split("train")[0])[0]
    extensions = [
        fits.ImageHDU(image, fits.Header(cards | {"FILTER": band}))
        for band, image in zip(model.bands, images, strict=True)
    ]
    fits.HDUList([fits.PrimaryHDU(), *extensions[::-1]]).writeto(tmp_path / "both.fits")
    np.testing.assert_allclose(galaxies.predict(model, tmp_path / "both.fits", 4).galaxies[0].image, images, rtol=1e-5)
    fits.HDUList([fits.PrimaryHDU(), extensions[0]]).writeto(tmp_path / "one.fits")
    with pytest.raises(InputError, match="an extension for each of the bands F105W, F606W"):
        galaxies.predict(model, tmp_path / "one.fits", 4)
    with h5py.File(dataset.path) as file:
        assert file["images"].shape == (12, 1, 2, 32, 32)
