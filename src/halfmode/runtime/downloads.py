"""Atomic, resumable downloads of files and tar archives."""

import hashlib
import shutil
import socket
import tarfile
import time
import zlib
from datetime import MAXYEAR
from email.utils import mktime_tz, parsedate_tz
from gzip import BadGzipFile
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse, InvalidURL
from pathlib import Path
from ssl import SSLEOFError
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import pooch

from halfmode.runtime import __version__
from halfmode.runtime.errors import InputError, translate_disk_full_error
from halfmode.runtime.outputs import get_hidden_path, lock_output, validate_output_path
from halfmode.runtime.progress import ProgressCallback, log, report_progress

# Zenodo has rejected the default User-Agent strings of HTTP libraries.
USER_AGENT = f"halfmode/{__version__}"
HTTP_TIMEOUT_SECONDS = 60
MAX_DOWNLOAD_ATTEMPTS = 5
# The delay doubles with each attempt, unless the server's Retry-After is longer.
FIRST_RETRY_DELAY_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 300.0
_TRANSIENT_STATUS_CODES = {408, 425, 429, 500, 502, 503, 504}
_BLOCK_BYTES = 2**20


def get_cache_directory() -> Path:
    """Return the user's cache directory for halfmode."""
    return Path(pooch.os_cache("halfmode"))


def _parse_checksum(checksum: str) -> tuple[str, str]:
    """Split "algorithm:HEX" into (algorithm, digest). The default algorithm is SHA-256."""
    algorithm, _, digest = checksum.lower().rpartition(":")
    if algorithm not in ("", *hashlib.algorithms_guaranteed):
        raise InputError(f"checksum is '{checksum}'; expected md5:HEX or sha256:HEX")
    return algorithm or "sha256", digest


def has_checksum(path: Path, checksum: str) -> bool:
    """Return whether `path` is a file whose hash matches `checksum`."""
    algorithm, digest = _parse_checksum(checksum)
    return path.is_file() and pooch.file_hash(str(path), algorithm) == digest


def download_file(
    url: str, path: Path, checksum: str | None = None, update_progress: ProgressCallback | None = None
) -> None:
    """Download `url` to `path`, resuming an interrupted transfer. `path` is created only once complete and verified.

    `checksum` has the form "md5:HEX" or "sha256:HEX". `update_progress` receives the fraction downloaded. A transient
    error is retried with exponential backoff, for `MAX_DOWNLOAD_ATTEMPTS` attempts in all.
    """
    if checksum:
        _parse_checksum(checksum)  # reject a malformed checksum before the transfer
    validate_output_path(path, overwrite=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path, origin_path = get_hidden_path(path, "download"), get_hidden_path(path, "origin")
    for attempt in range(1, MAX_DOWNLOAD_ATTEMPTS + 1):
        initial_size = _get_file_size(partial_path)
        try:
            with translate_disk_full_error(path):
                _download_remaining_bytes(url, partial_path, origin_path, update_progress)
            break
        except (OSError, HTTPException, ValueError) as error:
            has_progressed = _get_file_size(partial_path) != initial_size
            delay = 0.0 if has_progressed else _compute_retry_delay(error, attempt)
            if attempt == MAX_DOWNLOAD_ATTEMPTS or delay is None or delay > MAX_RETRY_DELAY_SECONDS:
                when = f" in {delay:,.0f} s" if delay and delay > MAX_RETRY_DELAY_SECONDS else ""
                remedy = f"run this again{when} to resume, or specify a mirror with --url"
                raise InputError(f"{url} could not be downloaded ({error}); {remedy}") from error
            log.info("%s: %s; retrying in %.0f s", url, error, delay)
            time.sleep(delay)
    origin_path.unlink()
    if checksum and not has_checksum(partial_path, checksum):
        partial_path.unlink()
        raise InputError(
            f"{url} does not match its checksum, {checksum}; run this again, or specify a mirror with --url"
        )
    validate_output_path(path, overwrite=False)
    partial_path.replace(path)


def _compute_retry_delay(error: Exception, attempt: int) -> float | None:
    """Return the seconds to wait after `attempt` (from 1) failed with `error`, or None if the error is permanent."""
    backoff = FIRST_RETRY_DELAY_SECONDS * 2 ** (attempt - 1)
    if isinstance(error, HTTPError):
        retry_after = _parse_retry_after(error.headers.get("Retry-After", ""))
        return max(backoff, retry_after) if error.code in _TRANSIENT_STATUS_CODES else None
    cause = error.reason if isinstance(error, URLError) else error
    if isinstance(cause, socket.gaierror):
        return backoff if cause.errno == socket.EAI_AGAIN else None
    is_transient = isinstance(cause, TimeoutError | ConnectionError | SSLEOFError | HTTPException)
    return backoff if is_transient and not isinstance(cause, InvalidURL) else None


def _parse_retry_after(header_value: str) -> float:
    """Convert Retry-After, a number of seconds or an HTTP date, to seconds from now. An invalid value gives 0."""
    if header_value.strip().isdecimal():
        return float(header_value)
    date = parsedate_tz(header_value)
    return mktime_tz(date) - time.time() if date and date[0] <= MAXYEAR else 0.0


def _get_file_size(partial_path: Path) -> int:
    return partial_path.stat().st_size if partial_path.exists() else 0


def _download_remaining_bytes(
    url: str, partial_path: Path, origin_path: Path, update_progress: ProgressCallback | None
) -> None:
    """Append the missing bytes to `partial_path`. `origin_path` stores the URL and validator of its source file."""
    with _open_request(url, partial_path, origin_path) as response:
        is_resumed = response.status == HTTPStatus.PARTIAL_CONTENT
        with partial_path.open("ab" if is_resumed else "wb") as file:
            if not is_resumed:
                origin_path.write_text(f"{url}\n{_get_range_validator(response)}", encoding="utf-8")
            total_bytes = file.tell() + int(response.headers.get("Content-Length", 0))
            while block := response.read1(_BLOCK_BYTES):
                file.write(block)
                if update_progress:
                    update_progress(file.tell() / max(total_bytes, file.tell()))
            if file.tell() < total_bytes:
                raise ConnectionError(f"connection closed after {file.tell():,} of {total_bytes:,} bytes")


def _get_range_validator(response: HTTPResponse) -> str:
    """Return the strong ETag, or else Last-Modified: If-Range does not accept a weak ETag."""
    etag = response.headers.get("ETag", "")
    return etag if etag.startswith('"') else response.headers.get("Last-Modified", "")


def _open_request(url: str, partial_path: Path, origin_path: Path) -> HTTPResponse:
    """Request `url`, with a Range header if `partial_path` contains the start of the same file."""
    headers = {"User-Agent": USER_AGENT}
    stored_url, _, validator = (origin_path.read_text(encoding="utf-8") if origin_path.exists() else "").partition("\n")
    if stored_url == url and _get_file_size(partial_path):
        headers["Range"] = f"bytes={_get_file_size(partial_path)}-"
        if validator:
            headers["If-Range"] = validator
    try:
        return urlopen(Request(url, headers=headers), timeout=HTTP_TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial_path.unlink(missing_ok=True)  # the next attempt restarts at byte 0
        raise


def fetch_archive(url: str, directory: Path, checksum: str | None = None) -> None:
    """Download the tar archive at `url` and unpack it atomically as `directory`, stripping a single root directory."""
    directory = directory.resolve()
    archive_path, staging_directory = get_hidden_path(directory, "archive"), get_hidden_path(directory, "unpacked")
    with lock_output(directory):
        if checksum and not has_checksum(archive_path, checksum):
            archive_path.unlink(missing_ok=True)
        if not archive_path.exists():
            with report_progress("Downloading", 1) as update_progress:
                download_file(url, archive_path, checksum, update_progress)
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            with translate_disk_full_error(directory):
                _unpack_archive(archive_path, staging_directory)
            contents = list(staging_directory.iterdir())
            has_single_root = len(contents) == 1 and contents[0].is_dir()
            root_directory = contents[0] if has_single_root else staging_directory
            root_directory.replace(directory)
        except (tarfile.TarError, EOFError, KeyError, BadGzipFile, zlib.error) as error:
            archive_path.unlink()
            raise InputError(f"{url} is not a valid tar archive ({error})") from error
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        archive_path.unlink()


def _unpack_archive(archive_path: Path, directory: Path) -> None:
    """Extract into a new `directory`. tarfile's default filter rejects members that would be written outside it."""
    directory.mkdir()
    with (
        report_progress("Unpacking", archive_path.stat().st_size) as update_progress,
        archive_path.open("rb") as archive_file,
        tarfile.open(fileobj=archive_file) as tar,
    ):
        for member in tar:
            tar.extract(member, directory, set_attrs=False)
            update_progress(archive_file.tell())
        tar.fileobj.read(2**24)  # gzip verifies its CRC only at the end of the stream
