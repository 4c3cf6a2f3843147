import h5py
import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM

from halfmode import InputError, galaxies
from halfmode.galaxies import particles
from halfmode.galaxies.images.photometry import load_builtin_band
from halfmode.galaxies.readers.snapshots import SnapshotSelection


def build_star_fields(coordinates, formation_times=0.5, **extra_fields):
    count = len(coordinates)
    fields = {
        "GFM_InitialMass": 1e-4,
        "GFM_StellarFormationTime": formation_times,
        "GFM_Metallicity": 0.02,
        **extra_fields,
    }
    return {
        "PartType4/Coordinates": np.array(coordinates, float),
        **{f"PartType4/{name}": np.broadcast_to(value, count) for name, value in fields.items()},
    }


def build_type_table(*rows):
    return np.array([[0, dark_matter, low_resolution, 0, stars, 0] for dark_matter, low_resolution, stars in rows])


@pytest.fixture
def zoom_snapshot(tmp_path, write_hdf5):
    """At a = 0.5 and h = 0.5, group 0 is contaminated, group 1 is the host, and it lies on the box's edge."""
    coordinates = [[500, 500, 500]] * 2 + [[999, 5, 5], [1, 5, 5], [999, 5, 5], [59, 5, 5]] + [[300, 300, 300]]
    formation_times = [0.4, 0.4, 0.4, 0.4, -0.3, 0.4, 0.4]
    for chunk_index, rows in enumerate((slice(0, 3), slice(3, 7))):
        fields = build_star_fields(coordinates[rows], formation_times[rows], SubfindHsml=3.0)
        write_hdf5(tmp_path / f"snapdir_050/snap_050.{chunk_index}.hdf5", fields, Time=0.5, NumFilesPerSnapshot=2)
    groups = {
        "Group/GroupMassType": build_type_table((60, 40, 1), (60, 0, 1), (1, 0, 0)),
        "Group/GroupLenType": build_type_table((9, 9, 2), (9, 0, 4), (9, 0, 1)),
        "Group/GroupPos": [coordinates[0], coordinates[2], coordinates[6]],
    }
    write_hdf5(tmp_path / "groups_050/fof_subhalo_tab_050.0.hdf5", groups, Time=0.5)
    return tmp_path / "snapdir_050"


@pytest.mark.parametrize("name", ["", "snap_050.1.hdf5"])
def test_uncontaminated_host_is_read_across_chunks_and_periodic_boundary(zoom_snapshot, name):
    stars = galaxies.read_stars(zoom_snapshot / name)
    np.testing.assert_allclose(stars.positions, [[0, 0, 0], [2, 0, 0], [60, 0, 0]])
    np.testing.assert_allclose(stars.masses, 2e6)
    np.testing.assert_allclose(stars.smoothing, 3.0)
    ages = FlatLambdaCDM(50, 0.3).age([1.0, 1.5]).to_value("yr")
    np.testing.assert_allclose(stars.ages, ages[0] - ages[1], rtol=1e-5)


def test_contaminated_host_and_missing_chunk_are_rejected(zoom_snapshot):
    with pytest.raises(InputError, match="40% of group 0 is low-resolution"):
        galaxies.read_stars(zoom_snapshot, SnapshotSelection(host=0))
    (zoom_snapshot / "snap_050.1.hdf5").unlink()
    with pytest.raises(InputError, match="1 of its 2 files"):
        galaxies.read_stars(zoom_snapshot)


@pytest.mark.parametrize(
    ("hdf5_path", "attributes", "message"),
    [
        ("Parameters", {"ComovingIntegrationOn": 0}, "not cosmological"),
        ("Header", {"Time": 0.5, "Redshift": 0.0}, "not cosmological"),
        ("Header", {"OmegaLambda": 0.0}, "do not add up to 1"),
        ("Header", {"UnitLength_In_CGS": 3.0857e24}, "UnitLength_In_CGS"),
        ("Units", {"UnitMass_in_g": 1.989e33}, "UnitMass_in_g"),
        ("PartType4/Coordinates", {"to_cgs": 3.0857e24}, "Coordinates has to_cgs"),
        ("PartType4/Coordinates", {"a_scaling": 0.0}, "Coordinates has a_scaling"),
        ("PartType4/Coordinates", {"units": "Mpc/h"}, "Coordinates has units"),
        ("PartType4/GFM_InitialMass", {"h-scale-exponent": 0.0}, "not in 1e10 M☉/h"),
        ("PartType4/GFM_StellarFormationTime", {"Units": "Gyr"}, "not in scale factors"),
    ],
)
def test_non_default_units_are_rejected_in_any_attribute(tmp_path, write_hdf5, hdf5_path, attributes, message):
    path = write_hdf5(tmp_path / "cutout.hdf5", build_star_fields([[5, 5, 5]]), CutoutID=1, Redshift=0.0)
    with h5py.File(path, "a") as file:
        file["PartType4/Coordinates"].attrs.update(units="ckpc/h", to_cgs=3.0857e21, a_scaling=1, h_scaling=-1)
    assert len(galaxies.read_stars(path)) == 1
    with h5py.File(path, "a") as file:
        (file[hdf5_path] if hdf5_path in file else file.create_group(hdf5_path)).attrs.update(attributes)
    with pytest.raises(InputError, match=message):
        galaxies.read_stars(path)


def test_chunks_with_index_gap_or_different_time_are_rejected(zoom_snapshot):
    last_chunk = (zoom_snapshot / "snap_050.1.hdf5").rename(zoom_snapshot / "snap_050.2.hdf5")
    with pytest.raises(InputError, match="2 of its 3 files"):
        galaxies.read_stars(zoom_snapshot)
    with h5py.File(last_chunk, "a") as file:
        file["Header"].attrs["Time"] = 0.6
    with pytest.raises(InputError, match="different Time"):
        galaxies.read_stars(zoom_snapshot)


def test_sentinel_values_give_finite_image_without_wind_particles(tmp_path, write_hdf5):
    fields = build_star_fields([[5, 5, 5]] * 4, [1.0, 0.9997, 0.5, -0.5], GFM_Metallicity=[0, 0, -1e-9, 0])
    path = write_hdf5(tmp_path / "cutout.hdf5", fields, Time=0.9999999999999998, CutoutID=1)
    images = galaxies.image(path, overrides={"noise": 0})
    assert images.particles == 3
    luminosities = load_builtin_band("F105W", 0).compute_luminosities(galaxies.read_stars(path))
    assert images.fluxes[0] == pytest.approx(luminosities.sum(), rel=1e-5)
    assert luminosities[0] > luminosities[2] > 0


def test_cutout_is_centred_on_density_peak(tmp_path, write_hdf5):
    rng = np.random.default_rng(0)
    coordinates = np.vstack([rng.normal(40, 8, (1500, 3)), rng.laplace(0, 1, (3000, 3))]) % 1000
    stars = galaxies.read_stars(write_hdf5(tmp_path / "cutout.hdf5", build_star_fields(coordinates), CutoutID=1))
    np.testing.assert_allclose(stars.positions[1500:].mean(0), 0, atol=0.5)


def test_neighbour_distances_match_32nd_nearest_neighbour():
    coordinates = np.random.default_rng(1).normal(size=(200, 3))
    distances = np.sort(np.linalg.norm(coordinates[:, None] - coordinates, axis=-1), axis=1)
    np.testing.assert_allclose(particles.compute_neighbour_distances(coordinates, 1), distances[:, 32])


def test_particle_count_above_limit_is_rejected_before_reading(tmp_path, write_hdf5):
    path = write_hdf5(tmp_path / "snap.hdf5", {})
    with h5py.File(path, "a") as file:
        file.create_dataset("PartType4/Coordinates", (10**10, 3), "f4", chunks=True)
        for name in ("GFM_StellarFormationTime", "GFM_Metallicity", "Masses"):
            file.create_dataset(f"PartType4/{name}", (10**10,), "f4", chunks=True)
    with pytest.raises(InputError, match="above the limit of 30,000,000"):
        galaxies.read_stars(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"masses": [np.nan]}, "masses"),
        ({"ages": [1, 2]}, "shape"),
        ({"metallicities": [2.0]}, "metallicities"),
    ],
)
def test_invalid_star_arrays_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        galaxies.Stars(**{"positions": [[0, 0, 0]], "masses": [1], "ages": [1], "metallicities": [0], **overrides})


@pytest.mark.parametrize(
    ("name", "count"),
    [("TNG100_snap99_sub565261_stars.hdf5", 517), ("SimSpin_example_IllustrisTNG.hdf5", 1996)],
)
def test_real_cutouts_are_centred_and_imaged(real_data, name, count):
    images = galaxies.image(real_data / "stars" / name, overrides={"dust": True})
    assert images.particles == count
    stars = galaxies.read_stars(real_data / "stars" / name).smoothed(1)
    assert np.linalg.norm(stars.positions[stars.smoothing.argmin()]) < stars.smoothing.min()
    assert images.fluxes[0] > 1e3 * images.optics.noise


def test_real_luminosities_match_tng_photometry(real_data):
    path = real_data / "stars/TNG100_snap99_sub565261_stars.hdf5"
    with h5py.File(path) as file:
        i_band = file["PartType4/GFM_StellarPhotometrics"][:, 6]
    magnitudes = 51.595 - 2.5 * np.log10(load_builtin_band("F814W", 0).compute_luminosities(galaxies.read_stars(path)))
    assert abs(np.median(magnitudes - i_band)) < 0.2  # another IMF, and a nearby filter


def test_real_camels_subhalo_is_selected_by_id(real_data):
    selection = SnapshotSelection(catalogue=real_data / "stars/camels_subhalo.hdf5", host=3)
    stars = galaxies.read_stars(real_data / "stars/camels_snap.hdf5", selection, with_gas=True)
    assert len(stars) == 726
    assert np.median(np.linalg.norm(stars.positions, axis=1)) < 10


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("TNG50_tiny_cutout.hdf5", "lacks GFM_StellarFormationTime and GFM_Metallicity"),
        ("camels_subhalo.hdf5", "no star particles"),
        ("Illustris1_sub417175_stars.txt.gz", "cannot be read as an AREPO file"),
    ],
)
def test_unsupported_real_snapshots_are_rejected(real_data, name, message):
    with pytest.raises(InputError, match=message):
        galaxies.read_stars(real_data / "stars" / name)


@pytest.mark.parametrize("subhalo_id", [417175, 420815])
def test_real_illustris_images_conserve_flux(real_data, subhalo_id):
    rows = np.loadtxt(real_data / f"stars/Illustris1_sub{subhalo_id}_stars.txt.gz")
    frame = galaxies.Frame(hubble=0.704, omega_matter=0.2726, box=75_000)
    stars = galaxies.Stars.from_code_units(rows[:, :3], *rows[:, 6:].T, frame, initial=False)
    assert len(stars) == (rows[:, 7] > 0).sum() < len(rows)
    images = galaxies.image(stars, overrides={"noise": 0, "pixels": 256, "pixel_kpc": 8}, threads=1)
    assert images.fluxes[0] == pytest.approx(load_builtin_band("F105W", 0).compute_luminosities(stars).sum(), rel=1e-4)
