"""Files that an image refers to by name. A reference may not lead out of the image's directory."""

import os
import re
from pathlib import Path

from dotseg.core.errors import DotsegError

MIRAX_SUFFIX = ".mrxs"
INDEXED_SLIDE_SUFFIXES = (MIRAX_SUFFIX, ".vms", ".vmu")  # an INI file lists the data files of these formats
_FILE_ENTRY_PATTERN = re.compile(
    rb"^\s*(?:INDEXFILE|FILE_\d+|ImageFile[^=\n]*|MapFile|OptimisationFile|MacroImage)\s*=[ \t]*([^\r\n]+)",
    re.MULTILINE,
)


def resolve_reference(referring_file: Path, name: str, directory: Path) -> Path:
    """Return `directory / name`, for a `name` in the metadata of `referring_file`.

    Raises:
        DotsegError: If the target, with symbolic links followed, lies neither under `directory` nor under the
            directory that really holds `referring_file`.
    """
    target = directory / name
    allowed_directories = (directory.resolve(), referring_file.resolve().parent)
    if not any(map(target.resolve().is_relative_to, allowed_directories)):
        raise DotsegError(
            f"{referring_file}: refers to '{name}', which lies outside its directory and is not read; "
            "keep the files of one image in one directory"
        )
    return target


def list_indexed_files(path: Path) -> list[Path]:
    """List the index and data files of a MIRAX, VMS or VMU slide, whether or not the data files exist.

    Raises:
        DotsegError: If a MIRAX slide lacks its data directory, or a file lies outside the slide's directory.
    """
    index_file = path.with_suffix("") / "Slidedat.ini" if path.suffix.lower() == MIRAX_SUFFIX else path
    if not index_file.is_file():
        raise DotsegError(f"{path}: holds only a thumbnail, and {index_file} is missing; copy that directory too")
    names = map(os.fsdecode, _FILE_ENTRY_PATTERN.findall(index_file.read_bytes()))
    return [index_file, *(resolve_reference(index_file, name, index_file.parent) for name in names)]
