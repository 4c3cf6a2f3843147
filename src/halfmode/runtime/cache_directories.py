"""Fallback cache directories for a read-only installation and home directory, as in a container or on a cluster."""

import os
import stat
import sys
from pathlib import Path


def redirect_unwritable_caches() -> None:
    """Point each library that has no writable cache directory to a private one in the temporary directory.

    Without one, numba raises when a cached kernel is defined, and matplotlib warns and rebuilds its font list.
    """
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (`Path.home` raises for a user with no home directory)
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    user_config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    is_usable_by_variable = {
        "NUMBA_CACHE_DIR": _is_writable(Path(__file__).with_name("__pycache__")) or _is_writable(user_cache / "numba"),
        "MPLCONFIGDIR": _is_writable(user_cache / "matplotlib") and _is_writable(user_config / "matplotlib"),
        "CUPY_CACHE_DIR": _is_writable(home / ".cupy"),
    }
    variables = [
        variable
        for variable, is_usable in is_usable_by_variable.items()
        if not is_usable and not (os.environ.get(variable) and _is_writable(Path(os.environ[variable]).absolute()))
    ]
    if not variables:
        return
    try:
        directory = _create_private_directory()
    except OSError as error:
        from halfmode.runtime.progress import log

        log.warning("No cache directory is writable (%s); set %s to one that is", error, ", ".join(variables))
        return
    os.environ.update({variable: str(directory / variable.lower()) for variable in variables})
    if "NUMBA_CACHE_DIR" in variables and "numba" in sys.modules:  # numba reads the variable when it is imported
        sys.modules["numba"].config.reload_config()


def _is_writable(directory: Path) -> bool:
    """Return whether `directory` is absolute, and is writable or could be created."""
    existing_path = next((path for path in (directory, *directory.parents) if os.path.lexists(path)), directory)
    return directory.is_absolute() and existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)


def _create_private_directory() -> Path:
    """Return a temporary directory that only this user can write, since numba unpickles its cache.

    Later runs reuse it, unless its name is taken by a path that is not private.
    """
    import tempfile  # imported here to keep it out of the start-up time

    if sys.platform != "win32":
        directory = Path(tempfile.gettempdir()) / f"halfmode-cache-{os.getuid()}"
        if not os.path.lexists(directory):
            directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and stat.S_IMODE(status.st_mode) == 0o700:
            return directory
    return Path(tempfile.mkdtemp(prefix="halfmode-cache-"))
