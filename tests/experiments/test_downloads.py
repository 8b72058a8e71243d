"""Downloads, against a server that the test starts on the loopback address."""

import gzip
import hashlib
import io
import struct
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from spatialvar_cuda.experiments.common.errors import ExperimentError
from spatialvar_cuda.experiments.data import downloads
from spatialvar_cuda.experiments.data.downloads import Archive, locate
from spatialvar_cuda.experiments.data.uci_sources import SOURCES

CONTENT = b"1,2\n3,4\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.body is None:
            return
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("SPATIALVAR_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads.pooch, "os_cache", lambda name: tmp_path / "cache")
    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests, httpd.status, httpd.body = 0, 200, zipped({"folder/a.csv": CONTENT})
        url = f"http://127.0.0.1:{httpd.server_port}/set.zip"
        httpd.source = Archive("uci/set", url, {"a.csv": hashlib.sha256(CONTENT).hexdigest()})
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def rar(name, content, method):
    """A RAR 3 archive of one file. Method 0x30 is "stored", which needs no outside program."""

    def block(kind, flags, body):
        header = struct.pack("<BHH", kind, flags, 7 + len(body)) + body
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    size, crc = len(content), zlib.crc32(content)
    entry = struct.pack("<IIBIIBBHI", size, size, 2, crc, 0x210000, 29, method, len(name), 0x20)
    return (
        b"Rar!\x1a\x07\x00" + block(0x73, 0, bytes(6)) + block(0x74, 0x8000, entry + name) + content
    )


def test_a_set_is_downloaded_once(server, tmp_path):
    first, second = locate(server.source), locate(server.source)
    assert first == second == [tmp_path / "cache/uci/set/a.csv"]
    assert first[0].read_bytes() == CONTENT
    assert server.requests == 1


def test_a_rar_inside_the_zip_is_unpacked(server):
    server.body = zipped({"inner.rar": rar(b"a.csv", CONTENT, 0x30)})
    assert locate(server.source)[0].read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, zipped({"a.csv": b"other"}), "SHA-256 of a.csv"),
        (200, zipped({"b.csv": CONTENT}), "holds no a.csv"),
        (200, b"<html>Sign in</html>", "not a zip file"),
        (404, b"", "404"),
        (200, None, "Connection aborted"),
        (200, zipped({"inner.rar": rar(b"a.csv", CONTENT, 0x33)}), "inner.rar .* needs unrar"),
    ],
    ids=["checksum", "missing", "web page", "404", "no connection", "rar"],
)
def test_a_failed_download_keeps_nothing_and_says_what_to_put_where(
    status, body, cause, server, tmp_path
):
    server.status, server.body = status, body
    with pytest.raises(ExperimentError, match=cause) as error:
        locate(server.source)
    folder = tmp_path / "cache/uci/set"
    assert f"{server.source.url}, and put a.csv in {folder}" in str(error.value)
    assert not (folder / "a.csv").exists()
    (folder / "a.csv").write_bytes(CONTENT)
    assert locate(server.source) == [folder / "a.csv"]


def test_a_given_folder_is_used_and_nothing_is_downloaded(server, tmp_path, monkeypatch):
    for name in ("option", "variable"):
        (tmp_path / name / "uci/set").mkdir(parents=True)
        (tmp_path / name / "uci/set/a.csv").write_bytes(CONTENT)
    monkeypatch.setenv("SPATIALVAR_DATA", str(tmp_path / "variable"))
    assert locate(server.source) == [tmp_path / "variable/uci/set/a.csv"]
    assert locate(server.source, tmp_path / "option") == [tmp_path / "option/uci/set/a.csv"]
    with pytest.raises(ExperimentError, match="(?s)--data .* lacks uci/set.*put a.csv in"):
        locate(server.source, tmp_path)
    with pytest.raises(ExperimentError, match="is not a folder"):
        locate(server.source, tmp_path / "typo")
    assert server.requests == 0


def test_the_checksums_are_those_of_the_real_files(data_dir):
    for source in SOURCES.values():
        for path, checksum in zip(locate(source, data_dir), source.files.values(), strict=True):
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
                assert hashlib.file_digest(file, "sha256").hexdigest() == checksum, path
