"""`halfmode data fetch`: download public HST images of source galaxies and of lenses.

cosmos  The 23.5 sample of Mandelbaum, Lackner, Leauthaud & Rowe (doi:10.5281/zenodo.3242143).
slacs   42 lenses of Bolton et al. 2008, as published with TinyLensGPU (Cao et al. 2025).
"""

from pathlib import Path

from halfmode.runtime.downloads import download_file, fetch_archive, get_cache_directory, has_checksum
from halfmode.runtime.errors import InputError, OutputExistsError, suggest_name
from halfmode.runtime.outputs import StrPath, lock_output, write_text
from halfmode.runtime.progress import report_progress
from halfmode.runtime.tables import TableRow, read_rows

_TINYLENSGPU = "https://raw.githubusercontent.com/caoxiaoyue/TinyLensGpu/c5dfafe6c6aaeae9ab43322ad80c140ada241c4f"
URLS = {
    "cosmos": "https://zenodo.org/record/3242143/files/COSMOS_23.5_training_sample.tar.gz",
    "slacs": f"{_TINYLENSGPU}/paper/slacs/dataset",
}
SLACS_CHECKSUMS_PATH = Path(__file__).with_name("slacs_checksums.csv")
_SLACS_FILE_TYPES = "image", "noise", "psf"
# The headers lack these values. The unit and the band are inferred from another reduction of J0946+1006.
_SLACS_INSTRUMENT_COLUMNS = {"pixel_scale": "0.05", "unit": "e-/s", "filter": "F814W"}


def fetch(name: str, output: StrPath | None = None, *, url: str | None = None, checksum: str | None = None) -> Path:
    """Download a public data set, unless it is already present. An interrupted download resumes.

    Args:
        name: "cosmos", source galaxies (4 GB; 6 GB unpacked), or "slacs", 42 lenses (14 MB).
        output: The output directory. The default is in the user's cache.
        url: A mirror of the COSMOS archive, or of the directory that contains each lens's `NAME/image.fits`.
        checksum: The checksum of the COSMOS archive, such as "md5:…".

    Returns:
        The data set's directory. For "slacs", it contains the table `lenses.csv`.
    """
    if name not in URLS:
        raise InputError(f"unknown data set '{name}'; {suggest_name(name, URLS)}")
    directory = get_cache_directory() / name if output is None else Path(output)
    if directory.is_file():
        raise OutputExistsError(f"{directory} is a file; set output to a directory")
    if name == "cosmos":
        _fetch_cosmos(url or URLS[name], directory, checksum)
    elif checksum is not None:
        raise InputError("checksum applies only to cosmos; the slacs files have built-in checksums")
    else:
        _fetch_slacs(url or URLS[name], directory)
    return directory


def _fetch_cosmos(url: str, directory: Path, checksum: str | None) -> None:
    if any(directory.glob("real_galaxy_catalog*.fits")):
        return
    if any(directory.glob("*")):
        raise OutputExistsError(f"{directory} contains other files; choose another directory")
    fetch_archive(url, directory, checksum)


def _fetch_slacs(url: str, directory: Path) -> None:
    """Download the missing files. The table is written last, to mark completion, and user edits to it are preserved."""
    lenses = read_rows(SLACS_CHECKSUMS_PATH, ["name", "z_lens", "z_source", *_SLACS_FILE_TYPES])
    checksums = {
        _get_relative_path(lens, file_type): f"sha256:{lens.cells[file_type]}"
        for lens in lenses
        for file_type in _SLACS_FILE_TYPES
    }
    table_path = directory / "lenses.csv"
    existing_files = [name for name in checksums if (directory / name).exists()]
    modified_paths = [
        directory / name for name in existing_files if not has_checksum(directory / name, checksums[name])
    ]
    if modified_paths or (table_path.exists() and not existing_files):
        conflicting_path = modified_paths[0] if modified_paths else table_path
        raise OutputExistsError(f"{conflicting_path} is not the published file; move it, or choose another directory")
    missing_files = [name for name in checksums if name not in existing_files]
    if table_path.exists() and not missing_files:
        return
    with lock_output(table_path), report_progress("Downloading", len(checksums)) as update_progress:
        for completed_count, name in enumerate(missing_files, len(existing_files) + 1):
            download_file(f"{url.rstrip('/')}/{name}", directory / name, checksums[name])
            update_progress(completed_count)
        if not table_path.exists():
            write_text(table_path, _format_lens_table(lenses))


def _get_relative_path(lens: TableRow, file_type: str) -> str:
    return f"{lens.cells['name']}/{file_type}.fits"


def _format_lens_table(lenses: list[TableRow]) -> str:
    """Format `lenses` as a CSV lens table, with paths relative to it."""
    lines = [["name", *_SLACS_FILE_TYPES, "z_lens", "z_source", *_SLACS_INSTRUMENT_COLUMNS]]
    for lens in lenses:
        paths = [_get_relative_path(lens, file_type) for file_type in _SLACS_FILE_TYPES]
        lines.append(
            [
                lens.cells["name"],
                *paths,
                lens.cells["z_lens"],
                lens.cells["z_source"],
                *_SLACS_INSTRUMENT_COLUMNS.values(),
            ]
        )
    return "".join(",".join(cells) + "\n" for cells in lines)
