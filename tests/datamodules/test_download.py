import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from dotseg.core.errors import DotsegError
from dotseg.datamodules.download import download_file

BODY = np.random.default_rng(0).bytes(400_000)
CHECKSUM = "sha256:" + hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers["Range"][6:-1]) if self.path != "/no-ranges" else 0
        self.server.range_starts.append(start)
        if self.path == "/outage" and len(self.server.range_starts) < 6:
            self.send_error(503)
            return
        if self.path == "/gone":
            self.send_response(404)
        elif start == len(BODY):
            self.send_response(416)
        else:
            self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(BODY) - start))
        self.end_headers()
        self.wfile.write(BODY[start : start + 150_000] if self.path == "/flaky" else BODY[start:])

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def delays_s(monkeypatch):
    recorded_delays = []
    monkeypatch.setattr("time.sleep", recorded_delays.append)
    return recorded_delays


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.range_starts = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_dropped_connection_resumes_and_complete_file_is_not_refetched(tmp_path, server):
    for _ in range(2):
        assert download_file(f"{server.url}/flaky", tmp_path / "a.zip", CHECKSUM).read_bytes() == BODY
    assert len(server.range_starts) == 3
    assert server.range_starts[0] < server.range_starts[1] < server.range_starts[2]


@pytest.mark.parametrize(("path", "byte_count"), [("/no-ranges", 1000), ("/file", len(BODY))])
def test_partial_download_is_completed(tmp_path, server, path, byte_count):
    (tmp_path / "a.zip.part").write_bytes(BODY[:byte_count])
    assert download_file(server.url + path, tmp_path / "a.zip", CHECKSUM).read_bytes() == BODY


@pytest.mark.parametrize(("path", "cause"), [("/file", "its md5 is"), ("/gone", "your own copy")])
def test_failed_download_leaves_no_file(tmp_path, server, path, cause):
    with pytest.raises(DotsegError, match=cause):
        download_file(server.url + path, tmp_path / "a.zip", "md5:0")
    assert not list(tmp_path.iterdir())


def test_server_errors_are_retried_with_backoff(tmp_path, server, delays_s):
    assert download_file(f"{server.url}/outage", tmp_path / "a.zip", CHECKSUM).read_bytes() == BODY
    assert delays_s == [2, 5, 15, 30, 60]
