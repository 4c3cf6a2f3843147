import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# Test files run in parallel, one per core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real public data files, which are not in the repository."""
    directory = Path(os.environ.get("HALFMODE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("real files are absent; point HALFMODE_TEST_DATA at them")
    return directory


@pytest.fixture
def interrupt_training(monkeypatch):
    """A context manager that interrupts training, just after a checkpoint, once `should_interrupt(state)`."""
    from halfmode.inference import training

    @contextmanager
    def interrupt_when(should_interrupt):
        original_step = training._TrainingState.step

        def step_or_interrupt(state, *arguments):
            if should_interrupt(state):
                raise KeyboardInterrupt
            original_step(state, *arguments)
            patch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", -1 if should_interrupt(state) else 30)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(training._TrainingState, "step", step_or_interrupt)
            yield

    return interrupt_when


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run `halfmode ARGUMENTS` in this process, assert its exit status, and return its captured output."""
    from halfmode.cli import main

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["halfmode", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, captured.err
        return subprocess.CompletedProcess(arguments, status, captured.out, captured.err)

    return run_command
