import hashlib
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest

from halfmode import InputError, galaxies
from halfmode.galaxies.predictor import builder
from halfmode.galaxies.readers.dreams import Box, find_suite, get_default_parameter_table
from halfmode.runtime import row_store


@pytest.fixture
def build(tmp_path, small_camera):
    def run(suite, name="data.h5", settings=None, **options):
        options = {"views": 2, "threads": 1, **options}
        return galaxies.build(suite, tmp_path / name, overrides={**small_camera, **(settings or {})}, **options)

    return run


def test_mock_suite_round_trips_through_dreams_readers(build, suite):
    from_files = build(suite)
    in_memory = build("stand-in", "direct.h5", {"stand_in.particles": 500}, galaxies=5)
    assert from_files.stand_in
    assert np.array_equal(from_files.counts, in_memory.counts)
    assert np.array_equal(from_files.fingerprints, in_memory.fingerprints)
    assert np.array_equal(build(suite, "subfind.h5", {"finder": "subfind"}).counts, in_memory.counts)
    np.testing.assert_allclose(from_files.images(3), in_memory.images(3), atol=1e-4 * in_memory.images(3).max())


@pytest.mark.parametrize("subdirectory", ["", "Sims", "Sims/WDM/MW_zooms/SB4", "Rockstar/WDM"])
def test_suite_is_located_from_any_level_of_the_layout(suite, subdirectory):
    assert find_suite(suite / subdirectory) == suite / "Sims/WDM/MW_zooms/SB4"


def test_cold_suite_with_absolute_feedback_values_is_read(build, suite):
    expected, table = build(suite), get_default_parameter_table(find_suite(suite))
    feedback = np.loadtxt(table)[:, 1:4] * [3.6, 7.4, 0.1]
    table.unlink()
    for top_directory in suite.iterdir():
        zooms = (top_directory / "WDM").rename(top_directory / "CDM") / "MW_zooms"
        if (zooms / "SB4").exists():
            (zooms / "SB4").rename(zooms / "SB5")
    columns = np.column_stack([np.full((len(feedback), 2), [0.3, 0.8]), feedback])
    np.savetxt(suite / "Parameters/CDM/MW_zooms/CDM_TNG_MW_SB5.txt", columns, header="Om s8 SN1 SN2 AGN")
    cold = build(suite, "cold.h5")
    assert np.array_equal(cold.counts, expected.counts) and not cold.parameters["inverse_wdm"].any()
    np.testing.assert_allclose(cold.parameters["sn2"], expected.parameters["sn2"])
    (suite / "Sims/CDM/varied_mass/SB6/box_0").mkdir(parents=True)
    with pytest.raises(InputError, match="several suites"):
        find_suite(suite)


def test_missing_and_corrupt_boxes_are_reported_and_skipped(cli, suite, tmp_path):
    boxes = [Box.from_suite_directory(find_suite(suite), index, 90) for index in range(5)]
    boxes[1].rockstar.unlink()
    boxes[2].snapshot.write_bytes(boxes[2].snapshot.read_bytes()[:3000])
    shutil.rmtree(boxes[3].snapshot.parent)
    output = json.loads(cli("galaxy", "build", suite, "-o", tmp_path / "a.h5", "--views", 1, "--json").stdout)
    assert (output["galaxies"], list(output["skipped"])) == (2, ["1", "2", "3"])
    assert "box_2/snap_090.hdf5" in output["skipped"]["2"]
    dataset = galaxies.open_dataset(tmp_path / "a.h5")
    assert dataset.boxes.tolist() == [0, 4]
    assert dataset.parameters["sn1"][1] == galaxies.draw_host(galaxies.StandIn(), 4).parameters.sn1


def test_build_skips_box_whose_parameter_row_is_deleted(build, suite):
    table = get_default_parameter_table(find_suite(suite))
    _, header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, *rows[1:]]))
    dataset = build(suite)
    assert dataset.boxes.tolist() == [1, 2, 3, 4]
    assert dataset.parameters["inverse_wdm"][3] == galaxies.draw_host(galaxies.StandIn(), 4).parameters.inverse_wdm


def test_build_accepts_spreadsheet_csv_with_box_column(build, suite, tmp_path):
    text = "\ufeffMy boxes\r\n\r\nBox;WDM;SN1;SN2;AGN\r\n4;0,25;1;1;1\r\n;;;;\r\n2;0,5;1;1;1\r\n"
    (tmp_path / "mine.csv").write_text(text, "utf-8")
    dataset = build(suite, settings={"parameters": str(tmp_path / "mine.csv")})
    assert (dataset.boxes.tolist(), dataset.parameters["inverse_wdm"].tolist()) == ([2, 4], [0.5, 0.25])


def test_default_split_has_85_of_815_validation_galaxies():
    split = builder._assign_splits(815, builder.BuildSettings(), 0)
    assert [(split == name).sum() for name in (b"train", b"validation", b"test")] == [608, 85, 122]


def test_dataset_is_identical_across_thread_counts_and_resumption(build, monkeypatch, tmp_path):
    options = {"galaxies": 6, "views": 24, "settings": {"stand_in.particles": 200}}
    uninterrupted, build_rows, shard_starts = (
        build("stand-in", "whole.h5", **options, threads=2),
        builder._RowBuilder.__call__,
        [],
    )

    def interrupt_second_shard(self, rows):
        shard_starts.append(rows.start)
        if shard_starts == [0, 2]:
            raise KeyboardInterrupt
        return build_rows(pickle.loads(pickle.dumps(self)), rows)  # as Dask sends it

    monkeypatch.setattr(builder._RowBuilder, "__call__", interrupt_second_shard)
    monkeypatch.setattr(row_store, "COMMIT_INTERVAL_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        build("stand-in", **options)
    with pytest.raises(InputError, match="unfinished"):
        galaxies.open_dataset(tmp_path / "data.h5.partial")
    with pytest.raises(InputError, match="different seed"):
        build("stand-in", **options, seed=1)
    assert build("stand-in", **options).path.read_bytes() == uninterrupted.path.read_bytes()
    assert shard_starts == [0, 2, 2, 4]


def test_suite_checksum_matches_stored_format(build, suite):
    box = Box.from_suite_directory(find_suite(suite), 0, 90)
    dataset = build(suite, galaxies=1)
    values = ", ".join(f"{name}={float(dataset.parameters[name][0])}" for name in ("inverse_wdm", "sn1", "sn2", "agn"))
    file_sizes = [path.stat().st_size for path in (box.snapshot, box.groups, box.rockstar)]
    expected = hashlib.sha256(f"[(Parameters({values}), {file_sizes})]".encode()).hexdigest()[:16]
    assert dataset.record["suite"]["files"] == expected


def test_dataset_has_expected_shapes_label_and_summary(dataset):
    with h5py.File(dataset.path) as file:
        assert (file["images"].shape, file["fit_samples"].shape) == ((40, 2, 32, 32), (40, 100, 2))
        assert file["label"][0] == b"stand-in, not DREAMS"
    assert dataset.to_table()["counts"].shape == (40, 15)
    assert dataset.plot().get_suptitle() == "stand-in, not DREAMS"
    assert "30 train, 4 validation, 6 test" in str(dataset)


def test_build_rejects_ineffective_settings(build, suite):
    with pytest.raises(InputError, match="aperture does not apply to the stand-in"):
        build("stand-in", settings={"aperture": 0.5})
    with pytest.raises(InputError, match="do not apply"):
        build(suite, settings={"stand_in.link": 0.5})
    with pytest.raises(InputError, match="not a DREAMS"):
        build(suite.parent)
