"""Decompression of annotation files, so that no format's parser needs to know about it."""

import gzip
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dotseg.datamodules.tables import MAX_ANNOTATION_BYTES, check_byte_count, check_file_size


@dataclass(frozen=True)
class AnnotationFile:
    """A decompressed file, or a member of an archive."""

    source: Path  # the file on disk, for messages and fingerprints
    name: PurePosixPath  # the member's path, or the file's name without `.gz`
    content: bytes

    @property
    def suffix(self) -> str:
        return self.name.suffix.lower()


def unpack_file(path: Path, member_suffixes: Collection[str]) -> list[AnnotationFile]:
    """Return the content of a plain or gzip file, or the members of a zip archive that have one of the suffixes.

    Raises:
        DotsegError: If the content exceeds the size limit once it is decompressed.
    """
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if _is_annotation_member(member, member_suffixes)]
            check_byte_count(path, sum(member.file_size for member in members))
            return [AnnotationFile(path, PurePosixPath(member.filename), archive.read(member)) for member in members]
    if suffix == ".gz":
        with gzip.open(path) as file:
            content = file.read(MAX_ANNOTATION_BYTES + 1)
        check_byte_count(path, len(content))
        return [AnnotationFile(path, PurePosixPath(path.stem), content)]
    check_file_size(path)
    return [AnnotationFile(path, PurePosixPath(path.name), path.read_bytes())]


def _is_annotation_member(member: zipfile.ZipInfo, suffixes: Collection[str]) -> bool:
    name = PurePosixPath(member.filename)
    is_hidden = name.name.startswith(".") or "__MACOSX" in name.parts
    return not (member.is_dir() or is_hidden) and name.suffix.lower() in suffixes
