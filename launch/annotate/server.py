"""The page's HTTP server. It answers only on loopback, to its own origin, under a secret path."""

import gzip
import json
import os
import secrets
import stat
import sys
import zlib
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_atomically
from dotseg.launch.annotate.encoded_images import EncodedImage
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import Request, Router
from dotseg.launch.annotate.units import InvalidEditError

_STATIC_FILES = {file.name: file for file in (files("dotseg.launch.annotate") / "page").iterdir()}
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_FORBIDDEN_MESSAGE = "This address is no longer valid. Open the address that dotseg printed in the terminal"
_MAX_BODY_BYTES = 20_000_000
_DEFAULT_PORTS = range(20_000, 30_000)


class AnnotationServer(ThreadingHTTPServer):
    """Serves one project. Its address is the same after a restart, so that open tabs can reconnect.

    Args:
        port: None derives the port from the project's path, or takes any free port if that one is in use.
    """

    request_queue_size = 64  # a page requests all of its scripts at once

    def __init__(self, router: Router, project: ProjectStore, port: int | None = None) -> None:
        self.router = router
        self.access_token = _load_access_token(project.state_directory)
        default_port = _DEFAULT_PORTS[zlib.crc32(project.key.encode()) % len(_DEFAULT_PORTS)]
        try:
            super().__init__(("127.0.0.1", default_port if port is None else port), _RequestHandler)
        except OSError as error:
            if port is not None:
                raise DotsegError(f"--port {port}: {error.strerror}") from None
            super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.is_closed = False

    @property
    def url(self) -> str:
        """The address of the page."""
        return f"http://127.0.0.1:{self.server_port}/{self.access_token}/"

    def server_close(self) -> None:
        """Stop answering, also on the connections that browsers keep alive."""
        self.is_closed = True
        super().server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Report an error in a request, unless its tab was closed."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


def _load_access_token(state_directory: Path) -> str:
    """Return the secret part of the address, which keeps out the machine's other users.

    A stored token is used again only while its file is private to this user.
    """
    path = state_directory / f"token-{os.getuid()}"
    with suppress(FileNotFoundError):
        status = path.stat()
        if status.st_uid == os.getuid() and stat.S_IMODE(status.st_mode) == 0o600 and status.st_size:
            return path.read_text()
    token = secrets.token_urlsafe(16)
    with write_atomically(path) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_text(token)
    return token


class _RequestHandler(BaseHTTPRequestHandler):
    server: AnnotationServer
    protocol_version = "HTTP/1.1"  # keep-alive saves a round trip per request over an SSH tunnel
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.server.is_closed:
            self.close_connection = True
            return
        address = urlsplit(self.path)
        token, *path = address.path.removeprefix("/").split("/")
        if not self._is_authorised(token):
            self._send_error(HTTPStatus.FORBIDDEN, _FORBIDDEN_MESSAGE)
        elif not path:  # without the final slash, the page's relative addresses would lose the token
            self._send_content(b"", "text/plain", HTTPStatus.TEMPORARY_REDIRECT, {"Location": f"/{token}/"})
        elif self.command == "GET" and (name := "/".join(path) or "index.html") in _STATIC_FILES:
            self._send_content(_STATIC_FILES[name].read_bytes(), _CONTENT_TYPES.get(Path(name).suffix, "text/plain"))
        else:
            self._handle_api_request(path, dict(parse_qsl(address.query)))

    do_POST = do_GET

    def _is_authorised(self, token: str) -> bool:
        host = self.headers.get("Host", "")
        is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")  # on any port, as a tunnel may use another
        is_same_origin = self.headers.get("Origin") in (None, f"http://{host}")
        return is_local and is_same_origin and secrets.compare_digest(token.encode(), self.server.access_token.encode())

    def _handle_api_request(self, path: list[str], query: dict[str, str]) -> None:
        try:
            result = self.server.router(Request(self.command, path, query, self._read_body()))
        except (DotsegError, OSError) as error:
            self._send_error(HTTPStatus.SERVICE_UNAVAILABLE, str(error))  # the page retries an edit
        except InvalidEditError as error:
            self._send_error(HTTPStatus.BAD_REQUEST, str(error))
        except (LookupError, TypeError, ValueError) as error:
            self._send_error(HTTPStatus.BAD_REQUEST, f"Invalid request: {type(error).__name__}: {error}")
        else:
            if isinstance(result, EncodedImage):
                self._send_content(result.content, result.content_type)
            else:
                self._send_content(json.dumps(result).encode(), "application/json")

    def _read_body(self) -> Any:
        if self.command == "GET":
            return None
        length = int(self.headers["Content-Length"])
        if not 0 < length <= _MAX_BODY_BYTES:
            raise ValueError(f"Content-Length is {length}")
        return json.loads(self.rfile.read(length))

    def _send_error(self, status: HTTPStatus, message: str) -> None:
        """Send plain text, which a browser shows legibly. The connection is closed, as a body may be unread."""
        content = message.encode(errors="backslashreplace")
        self._send_content(content, "text/plain; charset=utf-8", status, {"Connection": "close"})

    def _send_content(
        self,
        content: bytes,
        content_type: str,
        status: HTTPStatus = HTTPStatus.OK,
        extra_headers: dict[str, str] | None = None,
    ) -> None:
        headers = _HEADERS | {"Content-Type": content_type} | (extra_headers or {})
        if not content_type.startswith("image/") and "gzip" in self.headers.get("Accept-Encoding", ""):
            content = gzip.compress(content, 3)
            headers["Content-Encoding"] = "gzip"
        headers["Content-Length"] = str(len(content))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log requests."""
