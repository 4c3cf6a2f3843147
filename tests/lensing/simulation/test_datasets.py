import errno
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest

from halfmode import InputError, lensing
from halfmode.lensing import Dataset, Simulator
from halfmode.runtime import row_store
from halfmode.runtime.gpus import get_local_rank
from halfmode.runtime.outputs import lock_output

FEW_SUBHALOS = {"subhalos.count": {"integers": [0, 20]}}
# These tests assume the CPU's shard size; a GPU's is larger.
simulate = partial(lensing.simulate, device="cpu")


def test_dataset_matches_simulator_for_any_thread_count(tmp_path):
    for threads in (1, 3):
        simulate(
            "zhang2022",
            600,
            tmp_path / f"{threads}.h5",
            overrides=FEW_SUBHALOS,
            fix={"gamma": 2.2},
            seed=4,
            threads=threads,
        )
    assert (tmp_path / "1.h5").read_bytes() == (tmp_path / "3.h5").read_bytes()
    expected = Simulator("zhang2022", overrides=FEW_SUBHALOS | {"gamma": 2.2}, seed=4).run([0, 599])
    with h5py.File(tmp_path / "1.h5") as file:
        assert (file["images"].shape, file["images"].dtype, file.attrs["format_version"]) == (
            (600, 100, 100),
            "f4",
            1,
        )
        np.testing.assert_array_equal(file["images"][[0, 599]], expected.images)
        np.testing.assert_array_equal(file["parameters/gamma"], np.full(600, 2.2))


def read_committed_row_count(path):
    try:
        with h5py.File(path, locking=False) as file:
            return file[row_store.ROW_COUNTER_DATASET][0]
    except OSError:
        return 0


def test_killed_run_resumes_to_identical_bytes_and_rejects_different_config(tmp_path):
    output, partial_path = tmp_path / "data.h5", tmp_path / "data.h5.partial"
    program = (
        "import sys; from halfmode.runtime import row_store; row_store.COMMIT_INTERVAL_SECONDS = 0; import halfmode;"
        "halfmode.lensing.simulate('zhang2022', 1500, sys.argv[1], device='cpu')"
    )
    with subprocess.Popen([sys.executable, "-c", program, output]) as process:
        while process.poll() is None and not read_committed_row_count(partial_path):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert not output.exists()
    assert 0 < read_committed_row_count(partial_path) < 1500
    with pytest.raises(InputError, match="unfinished"):
        Dataset.open(partial_path)
    with pytest.raises(InputError, match=r"different config\.gamma"):
        simulate("zhang2022", 1500, output, fix={"gamma": 2})
    simulate("zhang2022", 1500, output)
    simulate("zhang2022", 1500, tmp_path / "uninterrupted.h5")
    assert output.read_bytes() == (tmp_path / "uninterrupted.h5").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["data.h5", "uninterrupted.h5"]  # noqa: PTH208


def test_existing_dataset_is_replaced_only_with_overwrite(tmp_path):
    path = tmp_path / "data.h5"
    simulate("zhang2022", 3, path)
    modified_time_ns = path.stat().st_mtime_ns
    simulate("zhang2022", 3, path)
    with pytest.raises(InputError, match="different seed"):
        simulate("zhang2022", 3, path, seed=1)
    with lock_output(path), pytest.raises(InputError, match="another run"):
        simulate("zhang2022", 3, path, overwrite=True)
    assert path.stat().st_mtime_ns == modified_time_ns
    assert simulate("zhang2022", 3, path, seed=1, overwrite=True).record["seed"] == 1


def test_full_disk_preserves_existing_file_and_run_resumes(tmp_path, monkeypatch):
    path, write_row_counter = tmp_path / "data.h5", row_store._write_row_counter
    simulate("zhang2022", 3, path)
    original_bytes = path.read_bytes()

    def write_until_disk_full(file, offset, row_count):
        if row_count > 256:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_row_counter(file, offset, row_count)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*data\.h5"):
        patch.setattr(row_store, "COMMIT_INTERVAL_SECONDS", 0)
        patch.setattr(row_store, "_write_row_counter", write_until_disk_full)
        simulate("zhang2022", 600, path, overrides=FEW_SUBHALOS, overwrite=True)
    assert path.read_bytes() == original_bytes
    assert read_committed_row_count(tmp_path / "data.h5.partial") == 256
    assert len(simulate("zhang2022", 600, path, overrides=FEW_SUBHALOS)) == 600
    with pytest.raises(InputError, match="MB free"):
        simulate("zhang2022", 10**12, tmp_path / "huge.h5")


def test_file_size_limit_raises_os_error_and_leaves_no_file(tmp_path):
    program = """
import resource, signal, numpy
from halfmode.runtime.file_format import create_hdf5
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
with create_hdf5("result.h5", "test", {}) as file:
    for name in "abcdef":
        file[name] = numpy.ones(1000)
"""
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr.splitlines()[-1]) == (1, "OSError: [Errno 27] File too large")
    assert not list(tmp_path.iterdir())


def test_peak_memory_is_independent_of_image_count(tmp_path):
    def measure_peak_memory(image_count):
        tracemalloc.start()
        simulate("zhang2022", image_count, tmp_path / f"{image_count}.h5", overrides={"subhalos.count": 0}, threads=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(4000) < 1.5 * measure_peak_memory(800) < 4000 * 40_000


def test_cluster_writes_identical_bytes_after_worker_is_killed(tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    simulate("zhang2022", 1100, tmp_path / "local.h5", overrides=FEW_SUBHALOS)
    options = {
        "host": "127.0.0.1",
        "processes": True,
        "dashboard_address": None,
        "worker_dashboard_address": None,
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        pids_to_kill, write_row_counter = list(client.run(os.getpid).values())[:1], row_store._write_row_counter

        def write_after_killing_worker(*arguments):
            if pids_to_kill:
                os.kill(pids_to_kill.pop(), signal.SIGKILL)
            write_row_counter(*arguments)

        monkeypatch.setattr(row_store, "COMMIT_INTERVAL_SECONDS", 0)
        monkeypatch.setattr(row_store, "_write_row_counter", write_after_killing_worker)
        simulate(
            "zhang2022", 1100, tmp_path / "distributed.h5", overrides=FEW_SUBHALOS, scheduler=cluster.scheduler_address
        )
        assert not pids_to_kill
        assert (tmp_path / "distributed.h5").read_bytes() == (tmp_path / "local.h5").read_bytes()

        client.wait_for_workers(2)
        rank_futures = [
            client.submit(get_local_rank, workers=[name], pure=False) for name in 2 * list(client.nthreads())
        ]
        first_rank, second_rank, *repeated_ranks = client.gather(rank_futures)
        assert {first_rank, second_rank} == {0, 1}  # so that each worker selects a different GPU
        assert repeated_ranks == [first_rank, second_rank]

        from halfmode.lensing import infer

        small_dataset = simulate("zhang2022", 140, tmp_path / "small.h5")
        np.testing.assert_allclose(
            infer("zhang2022", small_dataset, scheduler=client).log_ratio,
            infer("zhang2022", small_dataset).log_ratio,
            atol=1e-3,
        )


def test_data_loader_gives_the_batches_of_the_simulator(tmp_path):
    from torch.utils.data import DataLoader

    simulate("zhang2022", 5, tmp_path / "a.h5", overrides=FEW_SUBHALOS, seed=4)
    dataset, simulator = Dataset.open(tmp_path / "a.h5"), Simulator("zhang2022", overrides=FEW_SUBHALOS, seed=4)
    (actual,), (expected,) = (DataLoader(source, batch_sampler=[[3, 0, 3, 1]]) for source in (dataset, simulator))
    assert actual[0].equal(expected[0]) and actual[1].equal(expected[1])
    assert [len(images) for images, _ in DataLoader(dataset, batch_size=2, shuffle=True)] == [2, 2, 1]
    np.testing.assert_array_equal(dataset[-1][0], simulator[4][0])
    with pytest.raises(IndexError):
        dataset[5]
