"""Detection of incompletely copied volume files, without decoding their voxels."""

import gzip
import zlib
from pathlib import Path

from dotseg.core.errors import DotsegError

_GZIP_SIZE_BYTES = 4  # a gzip stream ends with its uncompressed size, modulo 2**32 (RFC 1952)
_CHUNK_BYTES = 2**22


def make_truncation_error(path: Path, detail: str) -> DotsegError:
    """Return the error for a file that ends early."""
    return DotsegError(f"{path}: cannot be read: the file is cut short ({detail}); copy it again")


def check_file_size(path: Path, expected_bytes: int) -> None:
    """Raise a `DotsegError` if the file has fewer than `expected_bytes`."""
    size = path.stat().st_size
    if size < expected_bytes:
        raise make_truncation_error(path, f"it has {size:,} of {expected_bytes:,} bytes" if size else "it is empty")


def check_gzip_size(path: Path, expected_bytes: int, offset: int = 0) -> None:
    """Raise a `DotsegError` if the gzip stream that starts at `offset` holds fewer than `expected_bytes`.

    The stream is decompressed only if its trailer states another size, as that of a multi-member stream does.
    """
    check_file_size(path, offset + _GZIP_SIZE_BYTES)
    with path.open("rb") as file:
        file.seek(-_GZIP_SIZE_BYTES, 2)
        if int.from_bytes(file.read(), "little") == expected_bytes % 2**32:
            return
        file.seek(offset)
        remaining_bytes = expected_bytes
        try:
            with gzip.GzipFile(fileobj=file) as stream:
                while remaining_bytes and (chunk := stream.read(min(remaining_bytes, _CHUNK_BYTES))):
                    remaining_bytes -= len(chunk)
        except (EOFError, zlib.error) as error:
            raise make_truncation_error(path, "its compressed data end early or are damaged") from error
    if remaining_bytes:
        raise make_truncation_error(path, f"{remaining_bytes:,} of its {expected_bytes:,} bytes are missing")
