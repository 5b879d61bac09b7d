"""A digest inside each exported segmentation, which shows whether the file has been edited since it was written."""

import hashlib
import re
from pathlib import Path

from dotseg.core.files import write_bytes

DIGEST_PLACEHOLDER = b"dotseg sha256 " + 64 * b"0"
_DIGEST_PATTERN = re.compile(rb"dotseg sha256 [0-9a-f]{64}")
_SEARCH_BYTES = 128  # the length of a DICOM preamble


def write_with_digest(path: Path, content: bytes) -> None:
    """Write `content`, with its digest instead of the `DIGEST_PLACEHOLDER` in its first 128 bytes."""
    write_bytes(path, content.replace(DIGEST_PLACEHOLDER, _compute_digest_field(content), 1))


def is_unedited_export(path: Path) -> bool:
    """Return whether `path` is exactly as `write_with_digest` wrote it."""
    content = path.read_bytes() if path.is_file() else b""
    field = _DIGEST_PATTERN.search(content[:_SEARCH_BYTES])
    return field is not None and field[0] == _compute_digest_field(content.replace(field[0], DIGEST_PLACEHOLDER, 1))


def _compute_digest_field(content: bytes) -> bytes:
    return b"dotseg sha256 " + hashlib.sha256(content).hexdigest().encode()
