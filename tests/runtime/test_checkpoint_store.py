"""Checkpoints, unordered results and batches, with stand-in jobs."""

import hashlib
import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from halfmode import InputError
from halfmode.runtime import workers
from halfmode.runtime.checkpoint_store import Job, JobResult, compute_digest, read_job_result, write_job_results
from halfmode.runtime.workers import Workers


def write_results(path, compute_result, threads=1):
    jobs = [Job(str(index), partial(compute_result, index)) for index in range(5)]
    options = {"finalise": lambda *_: None, "workers": Workers(threads), "task": "", "overwrite": False}
    write_job_results(path, "stand-in", {}, jobs, **options)


def compute_stand_in_result(index):
    return JobResult(f"γ {index}", {"images/data": np.full((2, 3), index, "f4"), "flag": np.array(True)})


def interrupt_at_third_job(index):
    if index == 2:
        raise KeyboardInterrupt
    return compute_stand_in_result(index)


@pytest.mark.parametrize("values", [(), ("a",), ("a", {"γ": 1.5}, None)])
def test_digest_is_the_hash_of_the_tuple_that_stored_files_use(values):
    assert compute_digest(*values) == hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def test_interrupted_run_computes_only_missing_results(tmp_path):
    path, computed_indices = tmp_path / "a b#%3F.h5", []
    with pytest.raises(KeyboardInterrupt):
        write_results(path, interrupt_at_third_job)
    write_results(path, lambda index: computed_indices.append(index) or compute_stand_in_result(index))
    assert computed_indices == [2, 3, 4] and list(tmp_path.iterdir()) == [path]
    result = read_job_result(path, "stand-in", 1)
    assert result.summary == "γ 1"
    np.testing.assert_equal(result.arrays, compute_stand_in_result(1).arrays)


def test_corrupt_checkpoint_file_is_named(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_results(tmp_path / "a.h5", interrupt_at_third_job)
    next(tmp_path.glob(".*/results.sqlite")).write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match=r"results\.sqlite is corrupt"):
        write_results(tmp_path / "a.h5", compute_stand_in_result)


def test_slow_task_does_not_block_later_tasks():
    last_task_started = threading.Event()

    def run_task(index):
        if index == 19:
            last_task_started.set()
        return index, index > 0 or last_task_started.wait(10)

    assert sorted(Workers(2).map(run_task, range(20), ordered=False)) == [(index, True) for index in range(20)]


def test_completion_order_does_not_change_the_file(tmp_path):
    write_results(tmp_path / "1.h5", compute_stand_in_result)
    write_results(tmp_path / "3.h5", lambda index: time.sleep(0.05 * (index == 0)) or compute_stand_in_result(index), 3)
    assert (tmp_path / "1.h5").read_bytes() == (tmp_path / "3.h5").read_bytes()


def test_fast_items_are_batched_and_slow_items_are_resubmitted(monkeypatch):
    monkeypatch.setattr(workers, "BATCH_SECONDS", 0.005)
    futures = []
    with ThreadPoolExecutor(2) as pool:

        def submit(function, batch, pure):
            futures.append(pool.submit(function, batch))
            return futures[-1]

        def run_task(index):
            if index >= 990:
                time.sleep(0.02)
            return index

        client = SimpleNamespace(submit=submit, nthreads=lambda: {"worker": 2})
        assert sorted(Workers(scheduler=client).map(run_task, range(1000), ordered=False)) == list(range(1000))
    assert len(futures) < 200
    assert max(sum(index >= 990 for index in future.result()[0]) for future in futures) == 1


PAGE_FAULT_PROGRAM = """
import resource
from halfmode.runtime.workers import _call_on_dask_worker

def count_page_faults(repeat_count):
    start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(repeat_count):
        bytearray(10**6)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start

print(count_page_faults(100), _call_on_dask_worker(count_page_faults, 100))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
def test_dask_worker_reuses_freed_memory():
    environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    output = subprocess.check_output([sys.executable, "-c", PAGE_FAULT_PROGRAM], env=environment)
    count_before, count_after = map(int, output.split())
    assert count_after < count_before / 10
