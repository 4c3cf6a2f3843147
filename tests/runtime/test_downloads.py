"""Every URL here points to a local server that the test starts."""

import hashlib
import io
import tarfile
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from halfmode import InputError
from halfmode.lensing import fetch
from halfmode.lensing.data import downloads as lens_downloads
from halfmode.runtime import downloads
from halfmode.runtime.downloads import download_file, fetch_archive

PAYLOAD = np.random.default_rng(0).bytes(1000)


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, and closes the connection after `server.max_response_bytes`.

    The first requests get `server.failures`: (status, Retry-After), "disconnect" or "timeout".
    """

    def do_GET(self):
        server, body = self.server, self.server.files.get(self.path)
        server.requests.append((self.path, self.headers["Range"]))
        if server.failures:
            return self.send_failure(server.failures.pop(0))
        if body is None or not self.headers["User-Agent"].startswith("halfmode/"):
            return self.send_error(404)
        etag = f'"{hashlib.md5(body).hexdigest()}"'
        is_resumed = server.supports_ranges and self.headers["If-Range"] == etag
        start = int(self.headers["Range"][6:-1]) if is_resumed else 0
        self.send_response(206 if is_resumed else 200)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", len(body) - start)
        self.end_headers()
        return self.wfile.write(body[start:][: server.max_response_bytes])

    def send_failure(self, failure):
        if failure == "timeout":
            self.rfile.read(1)  # blocks until the client closes the connection
        elif failure != "disconnect":
            status, retry_after = failure
            self.send_response(status)
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror():
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files, server.requests, server.max_response_bytes, server.supports_ranges = (
            {"/a": PAYLOAD},
            [],
            None,
            True,
        )
        server.failures = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_interrupted_download_resumes_at_last_byte(mirror, tmp_path):
    mirror.max_response_bytes = 150
    with pytest.raises(InputError, match=r"750 of 1,000 bytes.*run this again"):
        download_file(f"{mirror.url}/a", tmp_path / "a")
    assert not (tmp_path / "a").exists()
    download_file(f"{mirror.url}/a", tmp_path / "a", f"md5:{hashlib.md5(PAYLOAD).hexdigest()}")
    assert [range_header for _, range_header in mirror.requests] == [
        None,
        *(f"bytes={offset}-" for offset in range(150, 1000, 150)),
    ]
    assert (list_names(tmp_path), (tmp_path / "a").read_bytes()) == (["a"], PAYLOAD)


@pytest.mark.parametrize(
    ("supports_ranges", "body"), [(False, PAYLOAD), (True, PAYLOAD[::-1])], ids=["no range support", "changed file"]
)
def test_download_restarts_when_resume_is_impossible(mirror, tmp_path, monkeypatch, supports_ranges, body):
    monkeypatch.setattr(downloads, "MAX_DOWNLOAD_ATTEMPTS", 1)
    mirror.max_response_bytes = 150
    with pytest.raises(InputError, match="connection closed after"):
        download_file(f"{mirror.url}/a", tmp_path / "a")
    mirror.max_response_bytes, mirror.supports_ranges, mirror.files["/a"] = None, supports_ranges, body
    download_file(f"{mirror.url}/a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == body


@pytest.fixture
def delays(monkeypatch):
    """Record the retry delays instead of sleeping, with the clock fixed at 1000 s after the epoch."""
    recorded = []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=recorded.append, time=lambda: 1000.0))
    return recorded


@pytest.mark.parametrize(
    ("failures", "expected_delays"),
    [
        ([(503, None), (429, None), "disconnect", "timeout"], [1, 2, 4, 8]),
        ([(429, "30"), (503, formatdate(1045, usegmt=True))], [30, 45]),
        ([(429, "soon"), (429, "-5"), (503, formatdate(0, usegmt=True))], [1, 2, 4]),
    ],
    ids=["backoff", "Retry-After", "invalid or past Retry-After"],
)
def test_transient_errors_are_retried(mirror, tmp_path, monkeypatch, delays, failures, expected_delays):
    monkeypatch.setattr(downloads, "HTTP_TIMEOUT_SECONDS", 1)
    mirror.failures = list(failures)
    download_file(f"{mirror.url}/a", tmp_path / "a")
    assert (delays, (tmp_path / "a").read_bytes()) == (expected_delays, PAYLOAD)


@pytest.mark.parametrize(
    ("failure", "request_count", "message"),
    [((503, None), 5, "503"), ((404, None), 1, "404"), ((403, "1"), 1, "403"), ((429, "86400"), 1, "in 86,400 s")],
)
def test_retries_are_bounded(mirror, tmp_path, delays, failure, request_count, message):
    mirror.failures = [failure] * 10
    with pytest.raises(InputError, match=message):
        download_file(f"{mirror.url}/a", tmp_path / "a")
    assert (len(mirror.requests), len(delays)) == (request_count, request_count - 1)


def build_archive(name):
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
            member = tarfile.TarInfo(name)
            member.size = len(PAYLOAD)
            tar.addfile(member, io.BytesIO(PAYLOAD))
        return buffer.getvalue()


def test_archive_fetch_preserves_similarly_named_user_files(mirror, tmp_path):
    mirror.files["/a"] = build_archive("top/stamps.fits")
    (tmp_path / "output.partial").mkdir()
    (tmp_path / "output.partial/archive").write_text("user data")
    (tmp_path / "output.lock").write_text("user data")
    fetch_archive(f"{mirror.url}/a", tmp_path / "output")
    assert (tmp_path / "output/stamps.fits").read_bytes() == PAYLOAD
    assert list_names(tmp_path) == ["output", "output.lock", "output.partial"]
    assert (tmp_path / "output.partial/archive").read_text() == (tmp_path / "output.lock").read_text() == "user data"


@pytest.mark.parametrize(
    "body", [build_archive("../outside"), build_archive("top/a")[:-8] + bytes(8)], ids=["path traversal", "corrupt"]
)
def test_invalid_archive_creates_no_files(mirror, tmp_path, body):
    mirror.files["/a"] = body
    with pytest.raises(InputError, match="not a valid tar archive"):
        fetch_archive(f"{mirror.url}/a", tmp_path / "output")
    assert list_names(tmp_path) == []


@pytest.fixture
def slacs_directory(mirror, tmp_path, monkeypatch):
    rows = ["name,z_lens,z_source,image,noise,psf"]
    for name in ("J1+1", "J2-2"):
        files = {f"/{name}/{role}.fits": f"{name} {role}".encode() for role in ("image", "noise", "psf")}
        mirror.files |= files
        rows.append(",".join([name, "0.2", "0.6", *(hashlib.sha256(body).hexdigest() for body in files.values())]))
    (tmp_path / "list.csv").write_text("\n".join(rows))
    monkeypatch.setattr(lens_downloads, "SLACS_CHECKSUMS_PATH", tmp_path / "list.csv")
    return tmp_path / "slacs"


def test_slacs_fetch_verifies_checksums_skips_existing_files_and_writes_table_last(mirror, slacs_directory, cli):
    command = "data", "fetch", "slacs", "-o", slacs_directory, "--url", mirror.url
    valid_contents, mirror.files["/J2-2/noise.fits"] = mirror.files["/J2-2/noise.fits"], b"<html>"
    assert "J2-2/noise.fits does not match its checksum" in cli(*command, status=2).stderr
    assert list_names(slacs_directory) == ["J1+1", "J2-2"]
    mirror.files["/J2-2/noise.fits"], mirror.requests = valid_contents, []
    assert cli(*command).stdout.strip() == str(slacs_directory)
    table = slacs_directory / "lenses.csv"
    assert (
        table.read_text().splitlines()[1]
        == "J1+1,J1+1/image.fits,J1+1/noise.fits,J1+1/psf.fits,0.2,0.6,0.05,e-/s,F814W"
    )
    table.write_text("edited")
    cli(*command)
    assert table.read_text() == "edited"
    assert [path for path, _ in mirror.requests] == ["/J2-2/noise.fits", "/J2-2/psf.fits"]


@pytest.mark.parametrize("name", ["lenses.csv", "J2-2/psf.fits"])
def test_slacs_fetch_rejects_conflicting_user_file(mirror, slacs_directory, name):
    (slacs_directory / "J2-2").mkdir(parents=True)
    (slacs_directory / name).write_text("user data")
    with pytest.raises(InputError, match=f"{name} is not the published file"):
        fetch("slacs", slacs_directory, url=mirror.url)
    assert ((slacs_directory / name).read_text(), mirror.requests) == ("user data", [])


def test_real_slacs_files_match_published_checksums_and_table(mirror, real_data, tmp_path):
    source_directory = real_data / "lenses/slacs42"
    mirror.files = {
        f"/{path.relative_to(source_directory).as_posix()}": path.read_bytes()
        for path in source_directory.glob("*/*.fits")
    }
    directory = fetch("slacs", tmp_path, url=mirror.url)
    assert (directory / "lenses.csv").read_text() == (source_directory / "lenses.csv").read_text()
    assert len(mirror.requests) == 126
