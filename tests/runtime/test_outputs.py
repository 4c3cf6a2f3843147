import errno
import fcntl
import os

import numpy as np
import pytest

from halfmode import InputError, galaxies
from halfmode.runtime.outputs import lock_output, write_text
from halfmode.runtime.row_store import ColumnSpecification, write_rows
from halfmode.runtime.workers import Workers


def write_dataset(path, compute_rows=lambda rows: {"x": np.array(rows)}, overwrite=False):
    columns = {"x": ColumnSpecification("i8")}
    write_rows(
        path,
        "test",
        {},
        columns,
        compute_rows,
        row_count=2,
        rows_per_shard=1,
        workers=Workers(1),
        task="",
        overwrite=overwrite,
    )


def raise_interrupt(rows):
    raise KeyboardInterrupt


@pytest.mark.parametrize("overwrite", [False, True])
def test_user_lock_and_partial_files_are_preserved(tmp_path, overwrite):
    (tmp_path / "a.h5.lock").write_text("user data")
    write_dataset(tmp_path / "a.h5", overwrite=overwrite)
    (tmp_path / "b.h5.partial").write_text("user data")
    with pytest.raises(InputError, match=r"b\.h5\.partial exists and is not an unfinished"):
        write_dataset(tmp_path / "b.h5", overwrite=overwrite)
    assert (tmp_path / "a.h5.lock").read_text() == (tmp_path / "b.h5.partial").read_text() == "user data"
    assert len(list(tmp_path.iterdir())) == 3


def test_complete_dataset_with_partial_suffix_is_preserved(tmp_path):
    write_dataset(tmp_path / "a.h5.partial")
    with pytest.raises(InputError, match="is not an unfinished"):
        write_dataset(tmp_path / "a.h5", overwrite=True)


def test_file_created_during_or_between_runs_is_not_replaced(tmp_path):
    path = tmp_path / "a.h5"

    def compute_rows(rows):
        path.write_text("user data")
        return {"x": np.array(rows)}

    with pytest.raises(InputError, match=r"a\.h5 exists"):
        write_dataset(path, compute_rows)
    os.utime(tmp_path / "a.h5.partial", (0, 0))
    with pytest.raises(InputError, match="newer than the unfinished"):
        write_dataset(path)
    assert path.read_text() == "user data"


def test_overwrite_restarts_interrupted_run(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_dataset(tmp_path / "a.h5", raise_interrupt)
    write_dataset(tmp_path / "a.h5", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_soft_lock_excludes_concurrent_run_without_flock(tmp_path, monkeypatch, error_number):
    def raise_unsupported(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with lock_output(tmp_path / "a.h5"):
        (lock_path,) = tmp_path.iterdir()
        with pytest.raises(InputError, match=f"another run.*delete {lock_path}"), lock_output(tmp_path / "a.h5"):
            pass
    assert not list(tmp_path.iterdir())


def test_named_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write_text(tmp_path / "pipe", "", overwrite=True)


def test_mock_suite_writes_nothing_if_any_output_exists(tmp_path):
    user_file = tmp_path / "Sims/WDM/MW_zooms/SB4/box_1/snap_090.hdf5"
    write_text(user_file, "user data")
    with pytest.raises(InputError, match=r"snap_090\.hdf5 exists"):
        galaxies.write_stand_in(tmp_path, 2)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [user_file]
