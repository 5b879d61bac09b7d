"""Detecting image files that an interrupted copy or download left incomplete.

Decoders are lenient: they drop a pyramid level, a channel or the metadata, or fill the missing rows, without an error.
"""

import logging
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

from tifffile import TIFF, TiffFile, TiffFileError, TiffPage, TiffTag

from dotseg.core.errors import DotsegError

# tifffile logs the damage that is raised as an error here. Without a handler, Python would print that too.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_TIFF_BYTES = 16
_PNG_SIGNATURE = b"\x89PNG"
_PNG_END_CHUNK = b"\0\0\0\0IEND"
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_START_OF_SCAN = 0xDA
# Editors leave stale offsets in other tags of complete files.
_REQUIRED_TAG_CODES = frozenset(
    TIFF.TAGS[name]
    for name in (
        *("BitsPerSample", "ColorMap", "JPEGTables", "SubIFDs", "XResolution", "YResolution"),
        *("StripOffsets", "StripByteCounts", "TileOffsets", "TileByteCounts", "ImageDescription", "IJMetadata"),
    )
)


def is_tiff(path: Path) -> bool:
    """Return whether the file starts with a TIFF or BigTIFF signature."""
    with path.open("rb") as file:
        return file.read(4) in _TIFF_SIGNATURES


def make_truncation_error(path: Path) -> DotsegError:
    """Build the error for a truncated file."""
    return DotsegError(f"{path}: is cut short at {path.stat().st_size:,} bytes; copy or download it again")


def check_file_complete(path: Path) -> None:
    """Raise a `DotsegError` if the file is empty, or is a truncated TIFF, PNG, JPEG, JPEG 2000 or WebP file."""
    if not path.stat().st_size or (_is_tiff_truncated(path) if is_tiff(path) else _is_end_marker_missing(path)):
        raise make_truncation_error(path)


def _is_end_marker_missing(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        header = content[:12]
        if header.startswith(_PNG_SIGNATURE):
            return content.rfind(_PNG_END_CHUNK) < 0
        if header.startswith(_JPEG_SIGNATURE):
            return content.rfind(_JPEG_END_MARKER) < _find_jpeg_scan(content)
        if header.startswith(_JPEG_2000_SIGNATURES):
            return content.rfind(_JPEG_END_MARKER) < 0
        if header.startswith(b"RIFF"):
            return 8 + int.from_bytes(header[4:8], "little") > len(content)
    return False


def _find_jpeg_scan(content: mmap.mmap) -> int:
    """Return the offset of the entropy-coded data. A thumbnail before it has an end marker of its own."""
    offset = 2
    while offset + 4 <= len(content) and content[offset] == 0xFF and content[offset + 1] != _JPEG_START_OF_SCAN:
        is_fill_byte = content[offset + 1] == 0xFF
        offset += 1 if is_fill_byte else 2 + int.from_bytes(content[offset + 2 : offset + 4], "big")
    return offset


def _is_tiff_truncated(path: Path) -> bool:
    file_size = path.stat().st_size
    if file_size < _MIN_TIFF_BYTES:
        return True
    try:
        with TiffFile(path) as file:
            if not file.pages:
                return True
            pages = (page.aspage() for page in file.pages)
            return any(offset > file_size for page in pages for offset in _iterate_end_offsets(file, page))
    except (TiffFileError, struct.error) as error:
        # These are tifffile's errors for a directory that ends before its last entry.
        if isinstance(error, struct.error) or any(text in str(error) for text in ("corrupted", "missing data offset")):
            return True
        raise


def _iterate_end_offsets(file: TiffFile, page: TiffPage) -> Iterator[float]:
    """Yield a lower bound of the file size for everything that `page` and its sub-IFDs refer to."""
    if not page.tags:  # the zeros of a preallocated file
        yield float("inf")
        return
    layout, handle = file.tiff, file.filehandle
    handle.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    first_entry = handle.tell()
    handle.seek(first_entry + tag_count * layout.tagsize)
    (next_page_offset,) = struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))
    yield next_page_offset + layout.tagnosize

    if len(page.tags) < tag_count:  # tifffile drops a tag whose value lies past the end
        for index in range(tag_count):
            tag = TiffTag.fromfile(file, offset=first_entry + index * layout.tagsize, validate=False)
            if tag.code in _REQUIRED_TAG_CODES:
                yield tag.valueoffset + tag.valuebytecount

    if page.is_final:  # some writers round up the byte count of the last uncompressed strip
        yield page.dataoffsets[0] + page.nbytes
    elif not file.is_lsm:  # whose byte counts are those before compression
        yield max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0)

    for index, offset in enumerate(page.subifds or ()):
        yield offset + layout.tagnosize
        if offset > page.offset:  # which also rules out a cycle
            handle.seek(offset)
            yield from _iterate_end_offsets(file, TiffPage(file, (*page.treeindex, index)))
