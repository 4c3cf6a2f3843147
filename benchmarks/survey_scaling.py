"""Measure the overhead and memory of the survey path, with stand-in jobs in place of lens fits.

    python benchmarks/survey_scaling.py [ROWS]

A stand-in job returns a 2 kB summary and one small array, so all of the measured time is overhead: scheduling,
checkpointing and writing the output. Reading the table of lenses and loading the finished fits are not included.
"""

import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
from distributed import Client
from timing import start_table

from halfmode.runtime.checkpoint_store import RESULTS_GROUP, Job, JobResult, write_job_results
from halfmode.runtime.workers import Workers

SUMMARY_LENGTH = 2000


def run_stand_in_job(index, kill_marker):
    """Return a result that identifies row `index`. If `kill_marker` is a new path, create it and kill the process."""
    if kill_marker and not kill_marker.exists():
        kill_marker.touch()
        psutil.Process().kill()
    return JobResult(str(index).ljust(SUMMARY_LENGTH), {"image": np.full((8, 8), index)})


class StandInJobs(Sequence):
    """Jobs that are created on demand. With `kill_marker`, the middle job kills its worker the first time it runs."""

    def __init__(self, row_count, kill_marker):
        self.rows, self.kill_marker = range(row_count), kill_marker

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        kill_marker = self.kill_marker if index == len(self) // 2 else None
        return Job(str(self.rows[index]), partial(run_stand_in_job, index, kill_marker))


def measure_cpu_seconds():
    """Return the CPU time of this process, which runs the scheduler too, and of its live and killed workers."""
    return sum(os.times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def measure_survey(row_count, workers):
    """Return the wall and CPU milliseconds per row, and this process's peak memory so far."""
    with tempfile.TemporaryDirectory() as directory:
        path, kill_marker = Path(directory) / "survey.h5", Path(directory) / "killed" if workers.scheduler else None
        start = np.array([time.perf_counter(), measure_cpu_seconds()])
        options = {"finalise": lambda *_: None, "workers": workers, "task": "Stand-in jobs", "overwrite": False}
        write_job_results(path, "stand-in survey", {}, StandInJobs(row_count, kill_marker), **options)
        milliseconds = ([time.perf_counter(), measure_cpu_seconds()] - start) * 1000 / row_count
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        assert kill_marker is None or kill_marker.exists()
        with h5py.File(path) as file:
            assert len(file[RESULTS_GROUP]) == row_count
            for index in [*range(0, row_count, 997), *range(row_count // 2 - 100, row_count // 2 + 100)]:
                assert int(file["summaries"][index]) == file[f"{RESULTS_GROUP}/{index}/image"][0, 0] == index
    return *(f"{value:.2f}" for value in milliseconds), f"{peak_megabytes:.0f}"


if __name__ == "__main__":
    max_row_count = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as local_client:
        print_survey_row = start_table("Rows, with a killed worker", "Wall ms per row", "CPU ms per row", "Peak MB")
        for count in (max_row_count // 10, max_row_count):
            print_survey_row(f"{count:,}", *measure_survey(count, Workers(scheduler=local_client)))
