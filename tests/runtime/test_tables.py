import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfmode import InputError
from halfmode.runtime import tables
from halfmode.runtime.tables import read_numeric_table, read_rows

TABLE_VARIANTS = {
    "commas": "name,z_lens\nJ1 Å,0.25\n",
    "semicolons and decimal commas": "name;z_lens\nJ1 Å;0,25\n",
    "tabs": "name\tz_lens\nJ1 Å\t0.25\n",
    "pipes": "name | z_lens\nJ1 Å | 0.25\n",
    "spaces": 'name   z_lens\n"J1 Å"   0.25\n',
    "commented header": '# name z_lens\n"J1 Å" 0.25\n',
    "byte-order mark and CRLF": "\ufeffname,z_lens\r\nJ1 Å,0.25\r\n",
    "letter case and spaces": " NAME , Z Lens \n J1 Å , 0.25 \n",
    "title and empty rows": "My lenses, 2026\n\nname,z_lens\n,\n\nJ1 Å,0.25,\n\n",
    "comment that names the columns": '# name and z_lens of each\nname z_lens\n"J1 Å" 0.25\n',
    "lone quotation marks": '"My lenses\nname z_lens\n# the "best one\n"J1 Å" 0.25\n',
    "quoted decimal comma": 'name,z_lens\n"J1 Å","0,25"\n',
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_read_rows_accepts_format_variants(tmp_path, variant):
    (tmp_path / "t.csv").write_bytes(TABLE_VARIANTS[variant].encode())
    (row,) = read_rows(tmp_path / "t.csv", ["name", "z_lens"])
    assert (row.cells["name"], row.get_number("z_lens")) == ("J1 Å", 0.25)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"name,z\n", "header and no rows"),
        (b"", "no header line"),
        (b"name,z\na,0,25\n", "line 2: 3 cells, but 2"),
        (b"name;z\na;2,200\n", "line 2: z is '2,200'"),
        (b"name,z,Z\na,1,2\n", "appears twice"),
        ("name,z\nÅ,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_read_rows_rejects_ambiguous_tables(tmp_path, text, message):
    (tmp_path / "t.csv").write_bytes(text)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "t.csv", ["name", "z"])[0].get_number("z")


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,4",
        "My filter,\nx,y\n1.5,2\n3,4",
        "1,500;2\n3,0;4",
        "A title\nx y\n1.5 2\n\n3  4\n",
        "x;y\r\n1,5;2\r\n3;4",
        "1.5, 2\n3, 4\n# end 9",
    ],
)
def test_read_numeric_table_accepts_format_variants(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    np.testing.assert_array_equal(read_numeric_table(tmp_path / "t.txt"), [[1.5, 2], [3, 4]])


def write_and_read_rows(tmp_path, text, *required):
    (tmp_path / "t.csv").write_text(text)
    return read_rows(tmp_path / "t.csv", required, ["name", "z_lens"])


@pytest.mark.parametrize(
    "text",
    [
        "# HST image list\nname image z_lens\na a.fits 0.2\n",
        "# HST image list\nimage\na.fits\n",
        "HST image list\nimage\na.fits\n",
        "HST image list\n# name image z_lens\na a.fits 0.2\n",
        "# name, image, and so on\nimage;name\na.fits;a\n",
    ],
)
def test_title_containing_column_name_is_not_header(tmp_path, text):
    assert [row.cells["image"] for row in write_and_read_rows(tmp_path, text, "image")] == ["a.fits"]


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("exposure", ["2.200", "2.200"], None),
        ("exposure", ["2.200", "950"], None),
        ("exposure", ["2,200", "950"], None),
        ("center_x", ["1.024"], None),
        ("exposure", ["2.200", "1800.5"], 2.2),
        ("exposure", ["2200.000"], 2200),
        ("exposure", ["2.2000"], 2.2),
        ("center_x", ["100.500"], 100.5),
        ("z_source", ["1.192", "2.059"], 1.192),
        ("z_source", ["1,192", "2,059"], 1.192),
    ],
)
def test_thousands_separator_is_resolved_per_column(tmp_path, column, cells, expected):
    row = write_and_read_rows(tmp_path, f"z_lens;{column}\n" + "".join(f"0,25;{cell}\n" for cell in cells), column)[0]
    if expected is None:
        with pytest.raises(InputError, match=f"line 2: {column} is '{cells[0]}', which could be"):
            row.get_number(column)
    else:
        assert row.get_number(column) == expected


def test_hash_prefixed_names_are_kept_and_commented_rows_warn(tmp_path, caplog):
    text = 'name,z_lens\nJ1,0.1\n#2,0.2\n"#b",0.3\n#J4,0.4\n# a remark\n#N/A,0.5\n'
    assert [row.cells["name"] for row in write_and_read_rows(tmp_path, text, "name")] == ["J1", "#2", "#b", "#N/A"]
    assert ["line 5, is skipped as a comment" in message for message in caplog.messages] == [True]
    assert [row.cells["name"] for row in write_and_read_rows(tmp_path, "name,z_lens\n1,0.1\n#2,0.2\n", "name")] == ["1"]


def test_oversized_table_is_rejected_before_reading(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        read_rows(tmp_path / "t.csv", ["name"])


@given(st.text('name,z;\t |"#\n\r0.1-e\x00', max_size=60))
def test_arbitrary_text_gives_rows_or_error_with_file_name(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_text("name,z\n" + text)
    for read_values in (
        lambda: [row.get_number("z") for row in read_rows(path, ["name"])],
        lambda: read_numeric_table(path),
    ):
        try:
            assert len(read_values())
        except InputError as error:
            assert "fuzzed.csv" in str(error)
