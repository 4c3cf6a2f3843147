import gzip

import h5py
import numpy as np
import pytest

from halfmode import InputError, galaxies
from halfmode.galaxies import subhalos as subhalos_module
from halfmode.galaxies.readers.dreams import Box, find_suite
from halfmode.galaxies.subhalos import SubhaloSelection

HEADER = "#a = 1.0\n#Om = 0.3; Ol = 0.7; h = 0.5\n#Box size: 100.000000 Mpc/h\n"
ROCKSTAR_LIST = (
    f"#ID DescID Mvir Rvir X Y Z Mvir_all\n{HEADER}"
    "7 -1 1e12 200 99.95 5 5 2e12\n8 -1 1e9 20 0.10 5 5 3e9\n9 -1 2e9 20 0.20 5 5 4e9\n"
)
MAX_MASS_SELECTION = SubhaloSelection(host="most-massive")


def write_and_read(tmp_path, text, name="out_90.list", **selection):
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "wb") as file:
        file.write(text.encode())
    return galaxies.read_subhalos(tmp_path / name, SubhaloSelection(**selection))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out_90.list", ROCKSTAR_LIST),
        ("out_90.list.gz", ROCKSTAR_LIST),
        ("out_90.list", "\ufeff" + ROCKSTAR_LIST.replace("\n", "\r\n\r\n").replace(" 5 ", "\t5  ")),
    ],
)
def test_rockstar_reader_converts_units_across_periodic_boundary(tmp_path, name, text):
    subhalos = write_and_read(tmp_path, text, name)
    assert (subhalos.host, subhalos.host_mass, subhalos.radius, subhalos.masses.tolist()) == (7, 2e12, 400, [2e9])


def test_selection_sets_aperture_mass_column_and_host(tmp_path):
    assert write_and_read(tmp_path, ROCKSTAR_LIST, aperture=1.5, mass_column="Mvir_all").masses.tolist() == [6e9, 8e9]
    assert write_and_read(tmp_path, ROCKSTAR_LIST, host=8, aperture=6).masses.tolist() == [4e9]
    with pytest.raises(InputError, match="did you mean 'mvir_all'"):
        write_and_read(tmp_path, ROCKSTAR_LIST, mass_column="mvirall")


def test_ascii_chunks_are_concatenated_and_use_bound_mass(tmp_path):
    header = f"#id num_p mvir mbound_vir rvir x y z\n{HEADER}"
    (tmp_path / "halos_90.1.ascii").write_text(header + "1 50 3e9 1e9 20 5.1 5 5\n")
    subhalos = write_and_read(tmp_path, header + "0 9000 1.1e12 1e12 200 5 5 5\n", "halos_90.0.ascii")
    assert (subhalos.host_mass, subhalos.masses.tolist()) == (2e12, [2e9])


def test_tree_file_is_read_at_last_snapshot(tmp_path):
    text = (
        "#scale(0) id(1) upid(2) Mvir(3) Rvir(4) x(5) y(6) z(7)\n#Omega_M = 0.3; Omega_L = 0.7; h0 = 0.5\n2\n"
        "#tree 1\n1.0 1 -1 1e12 200 5 5 5\n0.9 3 -1 9e11 200 5 5 5\n#tree 2\n1.0 2 1 1e9 20 5.1 5 5\n"
    )
    assert write_and_read(tmp_path, text, "tree_0_0_0.dat").masses.tolist() == [2e9]


TREE_HEADER = "#scale(0) id(1) upid(2) Mvir(3) Rvir(4) x(5) y(6) z(7)\n#Omega_M = 0.3; h0 = 0.5\n"
HOST_TREE, OTHER_TREE = "#tree 1\n1.0 1 -1 1e12 200 49.99 5 5\n", "#tree 2\n1.0 2 1 1e9 20 50.1 5 5\n"


def test_tree_files_are_concatenated_and_missing_or_truncated_ones_rejected(tmp_path):
    with pytest.raises(InputError, match=r"tree_0_0_0\.dat is missing"):
        write_and_read(tmp_path, f"{TREE_HEADER}1\n{OTHER_TREE}", "tree_1_0_0.dat.gz")
    assert write_and_read(tmp_path, f"{TREE_HEADER}1\n{HOST_TREE}", "tree_0_0_0.dat").masses.tolist() == [2e9]
    with pytest.raises(InputError, match="1 of its 2 trees"):
        write_and_read(tmp_path, f"{TREE_HEADER}2\n{HOST_TREE}", "tree_0_0_0.dat")
    (tmp_path / "locations.dat").write_text("#TreeRootID FileID Offset Filename\n3 2 99 tree_1_1_0.dat\n")
    with pytest.raises(InputError, match=r"tree_1_1_0\.dat is missing"):
        write_and_read(tmp_path, f"{TREE_HEADER}1\n{HOST_TREE}", "tree_0_0_0.dat")


def test_tree_file_covering_part_of_host_is_rejected(tmp_path):
    def read_tree_file(positions):
        rows = [
            f"1.0 {halo_id} {0 if halo_id else -1} {1e9 if halo_id else 1e12} 200 {x} {y} {z}"
            for halo_id, (x, y, z) in enumerate(positions)
        ]
        text = "\n".join(["#scale(0) id(1) upid(2) mvir(3) rvir(4) x(5) y(6) z(7)", HEADER, *rows])
        return write_and_read(tmp_path, text, "tree_0_0_0.dat")

    host = np.array([49.97, 20, 20])
    positions = np.vstack([host, host + np.random.default_rng(0).uniform(-0.11, 0.11, (100, 3))])
    assert len(read_tree_file(positions).masses) == 100
    with pytest.raises(InputError, match="the other side of the host"):
        read_tree_file(positions[positions[:, 0] < 50])


def test_missing_chunk_is_detected_by_index_or_bounds(tmp_path):
    def read_with_chunk(index, min_x, max_x, row):
        text = f"#id mvir rvir x y z\n{HEADER}#Bounds: ({min_x}, 0.0, 0.0) - ({max_x}, 100.0, 100.0)\n{row}\n"
        return write_and_read(tmp_path, text, f"halos_9.{index}.ascii")

    with pytest.raises(InputError, match="Bounds cover the rest of the host"):
        read_with_chunk(0, 0, 50, "0 1e12 200 49.99 5 5")
    with pytest.raises(InputError, match="chunk 1 is missing"):
        read_with_chunk(2, 70, 100, "2 1e9 20 80 5 5")
    assert read_with_chunk(1, 50, 70, "1 1e9 20 50.1 5 5").masses.tolist() == [2e9]


def test_subfind_group_with_missing_subhalos_is_rejected(suite):
    path = Box.from_suite_directory(find_suite(suite), 0, 90).groups
    with h5py.File(path, "a") as file:
        file["Group/GroupNsubs"][0] += 1
    with pytest.raises(InputError, match="subhalos of group 0; download the complete"):
        galaxies.read_subhalos(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROCKSTAR_LIST.split("7 -1")[0], "a header and no halos"),
        ("<html>Log in</html>", "not a Rockstar list"),
        (ROCKSTAR_LIST[:-8], "cannot be read"),
        (ROCKSTAR_LIST.replace("h = 0.5", ""), "must state h"),
        (ROCKSTAR_LIST.replace("#a =", "#Units: Masses in Msun\n#a ="), "Msun/h is needed"),
        (ROCKSTAR_LIST.replace("#a =", "#Units: Positions in kpc / h (comoving)\n#a ="), "Mpc/h is needed"),
        (ROCKSTAR_LIST.replace("#a =", "#Rvir: Halo radius (kpc/h physical).\n#a ="), "kpc/h is needed"),
        (ROCKSTAR_LIST.replace("Mpc/h", "Mpc"), "Mpc/h is needed"),
        (ROCKSTAR_LIST.replace("1e9", "nan"), "not finite"),
        (ROCKSTAR_LIST.replace("1e12", "1e10"), "no host of 7e.11 to 2.5e.12"),
    ],
)
def test_invalid_rockstar_list_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=f"out_90.list.*{message}"):
        write_and_read(tmp_path, text)


def test_halo_count_above_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(subhalos_module, "MAX_HALOS", 2)
    with pytest.raises(InputError, match="more than 2 halos"):
        write_and_read(tmp_path, ROCKSTAR_LIST)


def test_mass_table_accepts_spreadsheet_export(tmp_path):
    text = "\ufeffMy halos\r\n\r\nName;Mass\r\né;1,5e9\r\n\r\nb;2e8\r\n"
    assert write_and_read(tmp_path, text, "masses.csv").masses.tolist() == [1.5e9, 2e8]


@pytest.mark.parametrize(
    "text", ["1.5e9\n2e8\n", "# Above 1e8 Msun\nM_sub\n1.5e9\n2e8", "# subhalo mass list\nid mass\n1 1.5e9\n2 2e8\n"]
)
@pytest.mark.parametrize("name", ["masses.txt", "masses.csv", "masses"])
def test_mass_table_accepts_format_variants(tmp_path, name, text):
    assert write_and_read(tmp_path, text, name).masses.tolist() == [1.5e9, 2e8]


@pytest.mark.parametrize(
    ("text", "selection", "message"),
    [
        ("1 1e9\n2 2e9\n", {}, "2 columns; name one of them 'mass'"),
        ("name,mass\na,1e9\nTotal,1e9\n", {}, "line 3: a total"),
        ("mass [Msun/h]\n1e9\n", {}, "with no h"),
        ("# in units of 1e6 Msun\nmass\n50000\n", {}, "give masses in M☉"),
        ("mass\n1e9\ninf\n", {}, "line 3: mass is inf"),
        ("mass\n1e9\n", {"aperture": 0.5}, "aperture does not apply"),
    ],
)
def test_ambiguous_mass_table_is_rejected(tmp_path, text, selection, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, text, "masses.txt", **selection)


def test_rockstar_uses_subfind_host_and_gives_same_masses(suite):
    box = Box.from_suite_directory(find_suite(suite), 2, 90)
    with box.rockstar.open("a") as file:
        file.write("9999 -1 1.7e12 250 1 1 1\n")  # a more massive halo at another position
    true_masses = galaxies.draw_host(galaxies.StandIn(), 2).subhalo_masses
    for catalogue in (box.rockstar, box.groups):
        subhalos = galaxies.read_subhalos(catalogue)
        np.testing.assert_allclose(subhalos.masses, true_masses, rtol=1e-7)
        assert subhalos.stand_in


@pytest.mark.parametrize("file_type", ["rockstar", "gzip", "groups", "snapshot"])
def test_corrupt_file_is_read_or_rejected_with_its_name(suite, file_type):
    box, rng, rejection_count = Box.from_suite_directory(find_suite(suite), 0, 90), np.random.default_rng(0), 0
    path = box.rockstar.with_suffix(".list.gz") if file_type == "gzip" else getattr(box, file_type)
    original_bytes = gzip.compress(box.rockstar.read_bytes(), mtime=0) if file_type == "gzip" else path.read_bytes()
    for trial in range(40):
        corrupted = np.frombuffer(original_bytes, np.uint8).copy()[
            : rng.integers(len(original_bytes)) if trial % 4 == 0 else None
        ]
        if file_type in ("rockstar", "gzip") or trial % 4:
            # HDF5 validates its metadata itself, so corrupt the values at the end of the file.
            start = 0 if file_type in ("rockstar", "gzip") else len(corrupted) * 9 // 10
            corrupted[rng.integers(start, len(corrupted), 6)] = rng.integers(32, 256 if trial % 2 else 127, 6)
        path.write_bytes(corrupted.tobytes())
        try:
            subhalos = galaxies.read_stars(path) if file_type == "snapshot" else galaxies.read_subhalos(path)
            assert np.isfinite(subhalos.masses).all()
        except InputError as error:
            assert path.name in str(error)
            rejection_count += 1
    assert rejection_count >= 10


@pytest.mark.parametrize(
    ("name", "redshift"),
    [("rockstar_galaxies_zoom_a0.096.list.gz", 9.38), ("bolshoi_planck_hlist_0.07812_excerpt.list", 11.80)],
)
def test_real_rockstar_lists_give_host_mass_and_redshift(real_data, name, redshift):
    path = real_data / "halos" / name
    with pytest.raises(InputError, match="set host to an ID or to most-massive"):
        galaxies.read_subhalos(path)
    subhalos, is_rockstar = galaxies.read_subhalos(path, MAX_MASS_SELECTION), "rockstar" in name
    masses = np.loadtxt(path, usecols=2 if is_rockstar else 10)
    assert subhalos.host_mass == pytest.approx(masses.max() / (0.6781 if is_rockstar else 0.68))
    assert subhalos.redshift == pytest.approx(redshift, abs=0.01)


def test_real_subfind_chunk_gives_group_subhalos(real_data):
    path = real_data / "halos/TNG100-1_fof_subhalo_tab_099.174.hdf5"
    with h5py.File(path) as file:
        member_masses = file["Subhalo/SubhaloMass"][:][file["Subhalo/SubhaloGrNr"][:] == 620] * 1e10 / 0.6774
    subhalos = galaxies.read_subhalos(path, SubhaloSelection(host=620))
    assert 0.3 * len(member_masses) < len(subhalos.masses) < len(member_masses)
    assert subhalos.masses.max() <= member_masses[1] * 1.0001
    assert galaxies.read_subhalos(path, MAX_MASS_SELECTION).host in range(617, 629)
    with pytest.raises(InputError, match="1 of its 448 files"):
        galaxies.read_subhalos(path, SubhaloSelection(host=620, aperture=3))


def test_real_files_in_unsupported_formats_are_rejected(real_data):
    unsupported_paths = [
        *real_data.glob("halos/cozmic/*"),
        *real_data.glob("halos/mao15*"),
        *real_data.glob("dreams/*"),
    ]
    for path in [*unsupported_paths, real_data / "stars/camels_subhalo.hdf5"]:
        with pytest.raises(InputError, match=path.name):
            galaxies.read_subhalos(path)


def test_gzipped_mass_table_is_read(tmp_path):
    assert write_and_read(tmp_path, "host,mass\r\n7,1e9\r\n7,2e9\r\n", "masses.csv.gz").masses.tolist() == [1e9, 2e9]


@pytest.mark.parametrize("name", ["mao15_subhalos.csv.gz", "mao15_hosts.csv"])
def test_csv_export_of_rockstar_list_is_identified(real_data, name):
    with pytest.raises(InputError, match=r"exported from a Rockstar list.*column named 'mass'"):
        galaxies.read_subhalos(real_data / "halos" / name)


@pytest.mark.parametrize("host_column", ["host", "UPID"])
def test_mass_table_of_several_hosts_is_rejected(tmp_path, host_column):
    with pytest.raises(InputError, match=f"2 different values of {host_column.lower()}; save one host"):
        write_and_read(tmp_path, f"{host_column},mvir\n7,1e9\n8,2e9\n", "masses.csv", mass_column="mvir")
