"""Rows of a DREAMS parameter table are matched to boxes by the feedback values in synthetic catalogue headers."""

from dataclasses import astuple

import h5py
import numpy as np
import pytest

from halfmode import InputError
from halfmode.galaxies.readers.dreams import FIDUCIAL_FEEDBACK, Box, read_parameters

ROWS = np.exp(np.random.default_rng(0).uniform(np.log([0.04, 0.25, 0.5, 0.25]), np.log([0.5, 4, 2, 4]), (1024, 4)))
CORRUPT_BOXES = [1, 2, 4, 5, 6, 9, 10, 11, 14, 17, 18, 19, 20, 21, 30, 42, 88]


def write_box(directory, index, row):
    """Write a catalogue with the feedback of a table `row`, or with none if that is None."""
    path = directory / f"groups_box{index}.hdf5"
    with h5py.File(path, "w") as file:
        file.create_group("Header")
        if row is not None:
            feedback = zip(FIDUCIAL_FEEDBACK, row[1:] * [3.6, 7.4, 0.1], strict=True)
            file.create_group("Parameters").attrs.update(dict(feedback))
    return Box(index, path, path, path)


def match_rows(directory, rows, box_rows):
    """Return the table row that is matched to each box of `box_rows`."""
    np.savetxt(directory / "table.txt", rows, "%.6f", header="WDM SN1 SN2 AGN")
    boxes = [write_box(directory, index, row) for index, row in box_rows.items()]
    return {index: astuple(row) for index, row in read_parameters(directory / "table.txt", boxes).items()}


@pytest.mark.parametrize(
    "row_order",
    [np.arange(1024), np.delete(np.arange(1024), CORRUPT_BOXES), np.arange(1024)[::-1], [89, 3], [*range(1024), 3]],
    ids=["complete", "1,007 rows", "reversed", "two rows", "duplicate row"],
)
def test_rows_are_matched_for_any_row_count_and_order(tmp_path, row_order):
    box_indices = [0, 1, 3, 88, 89, 1023]
    actual = match_rows(tmp_path, ROWS[row_order], {index: ROWS[index] for index in box_indices})
    assert actual == {index: pytest.approx(ROWS[index], abs=1e-6) for index in box_indices if index in row_order}


def test_box_with_deleted_row_does_not_take_a_similar_row(tmp_path):
    assert list(match_rows(tmp_path, ROWS[1:], {0: ROWS[500] * 1.01, 7: ROWS[7] * 1.01})) == [7]


def test_catalogue_without_feedback_is_matched_only_in_complete_ordered_table(tmp_path):
    box_rows = {3: ROWS[3], 5: None}
    assert match_rows(tmp_path, ROWS, box_rows)[5] == pytest.approx(ROWS[5], abs=1e-6)
    assert list(match_rows(tmp_path, ROWS[:-1], box_rows)) == list(match_rows(tmp_path, ROWS[::-1], box_rows)) == [3]


@pytest.mark.parametrize(
    ("rows", "box_rows", "message"),
    [
        (ROWS, {0: ROWS[0] * 1.1, 5: None}, "none of its 1024 rows matches"),
        ([ROWS[0], ROWS[0] * [2, 1, 1, 1]], {1: ROWS[0]}, "box 1 are not unique"),
        (ROWS[:2], {0: ROWS[0], 1: ROWS[0]}, "box 1 are not unique"),
    ],
)
def test_unrelated_or_ambiguous_table_is_rejected(tmp_path, rows, box_rows, message):
    with pytest.raises(InputError, match=message):
        match_rows(tmp_path, rows, box_rows)


def test_every_row_of_real_table_is_unique(real_data, tmp_path):
    table_path = real_data / "dreams/WDM_TNG_MW_SB4_parameters.txt"
    rows = np.loadtxt(table_path)
    boxes = [write_box(tmp_path, index + 5, row) for index, row in enumerate(rows)]
    np.testing.assert_array_equal([astuple(row) for row in read_parameters(table_path, boxes).values()], rows)
