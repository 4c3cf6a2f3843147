"""Fallback cache directories. A path below a regular file is unwritable for every user, including root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import halfmode
from halfmode.runtime.cache_directories import redirect_unwritable_caches

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
CACHE_VARIABLES = "NUMBA_CACHE_DIR", "MPLCONFIGDIR", "CUPY_CACHE_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"
KERNEL_PROGRAM = """
import numba
from halfmode.kernel import add_one
print(add_one(1), add_one.stats.cache_path)
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A copy of the environment with an unwritable HOME, and `tmp_path` as the temporary directory."""
    (tmp_path / "home").touch()
    variables = {name: value for name, value in os.environ.items() if name not in CACHE_VARIABLES}
    monkeypatch.setattr(os, "environ", variables | {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return os.environ


def test_kernel_is_cached_with_unwritable_package_and_home(environment, tmp_path):
    source_directory, package_directory = Path(halfmode.__file__).parent, tmp_path / "halfmode"
    shutil.copytree(source_directory, package_directory, ignore=shutil.ignore_patterns("__pycache__", "models"))
    (package_directory / "kernel.py").write_text("import numba\nadd_one = numba.njit(cache=True)(lambda x: x + 1)\n")
    for directory in (package_directory, package_directory / "runtime"):
        (directory / "__pycache__").touch()
    process = subprocess.run(
        [sys.executable, "-c", KERNEL_PROGRAM], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stdout.startswith(f"2 {tmp_path}/halfmode-cache-{os.getuid()}/"), process.stderr
    assert not process.stderr


def test_writable_directories_are_not_redirected(environment, tmp_path):
    environment["HOME"] = str(tmp_path)
    redirect_unwritable_caches()
    assert not set(CACHE_VARIABLES) & set(environment)
    environment.update(HOME=str(tmp_path / "home"), MPLCONFIGDIR=str(tmp_path / "chosen"))
    redirect_unwritable_caches()
    assert environment["MPLCONFIGDIR"] == str(tmp_path / "chosen")


def test_world_writable_directory_is_not_reused(environment, tmp_path):
    (shared_directory := tmp_path / f"halfmode-cache-{os.getuid()}").mkdir()
    shared_directory.chmod(0o777)
    redirect_unwritable_caches()
    directory = Path(environment["MPLCONFIGDIR"]).parent
    assert directory != shared_directory and directory.stat().st_mode & 0o777 == 0o700
