"""Resumable downloads with checksum verification."""

import hashlib
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import requests

from dotseg.core.errors import DotsegError

log = logging.getLogger("dotseg")
ProgressCallback = Callable[[float], None]  # receives the completed fraction, from 0 to 1
_RETRY_DELAYS_S = (2, 5, 15, 30, 60, 120)  # before each retry; an attempt that makes progress resets the sequence
_PERMANENT_HTTP_ERRORS = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.GONE)


def download_file(
    url: str, path: Path, checksum: str, report_progress: ProgressCallback = lambda fraction: None
) -> Path:
    """Download `url` to `path`, resuming a partial download, and return `path`.

    An existing file at `path` is returned unverified, since it may be the user's own; see `matches_checksum`.

    Args:
        checksum: `<algorithm>:<hex digest>`, with an algorithm of hashlib.

    Raises:
        DotsegError: If the download fails after all retries, or its checksum differs.
    """
    if path.exists():
        return path
    partial_path = path.with_name(path.name + ".part")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        _fetch_with_retries(url, partial_path, report_progress)
    except requests.RequestException as error:
        raise DotsegError(
            f"{url}: the download failed ({type(error).__name__}). "
            f"Repeat the command to resume it, or put your own copy at {path}"
        ) from error
    algorithm, expected_digest = checksum.split(":")
    digest = _compute_digest(partial_path, algorithm)
    if digest != expected_digest:
        partial_path.unlink()
        raise DotsegError(
            f"{url}: its {algorithm} is {digest}, not {expected_digest}; repeat the command to start again"
        )
    return partial_path.replace(path)


def matches_checksum(path: Path, checksum: str) -> bool:
    """Return whether `path` is a file whose content has `checksum`, given as `<algorithm>:<hex digest>`."""
    algorithm, expected_digest = checksum.split(":")
    return path.is_file() and _compute_digest(path, algorithm) == expected_digest


def _compute_digest(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _fetch_with_retries(url: str, partial_path: Path, report_progress: ProgressCallback) -> None:
    delays_s = list(_RETRY_DELAYS_S)
    max_byte_count = _get_file_size(partial_path)
    while True:
        try:
            return _fetch_remaining_bytes(url, partial_path, report_progress)
        except requests.RequestException as error:
            if _get_file_size(partial_path) > max_byte_count:
                delays_s = list(_RETRY_DELAYS_S)
                max_byte_count = _get_file_size(partial_path)
            if not delays_s or getattr(error.response, "status_code", None) in _PERMANENT_HTTP_ERRORS:
                raise
            log.warning("%s: %s; trying again in %d s", url, type(error).__name__, delays_s[0])
            time.sleep(delays_s.pop(0))


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_remaining_bytes(url: str, partial_path: Path, report_progress: ProgressCallback) -> None:
    headers = {"Range": f"bytes={_get_file_size(partial_path)}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the partial file is complete
        response.raise_for_status()
        with partial_path.open("ab" if response.status_code == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
            total_bytes = file.tell() + int(response.headers.get("Content-Length", 0))
            for chunk in response.iter_content(2**16):
                file.write(chunk)
                report_progress(file.tell() / max(total_bytes, file.tell()))
