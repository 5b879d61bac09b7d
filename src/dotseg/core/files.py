"""Atomic file writing, and setting aside the files that a write would replace."""

import csv
import filecmp
import json
import logging
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TextIO

log = logging.getLogger("dotseg")
PathLike = str | os.PathLike[str]

SET_ASIDE_DIRECTORY = "replaced"
SET_ASIDE_MARKER = ".dotseg-replaced"  # searches for inputs skip a directory that contains this file
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+(\.\d+)?")


def to_optional_path(path: PathLike | None) -> Path | None:
    """Convert `path` to a `Path`, and pass None through."""
    return None if path is None else Path(path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the suffix of `path`, and rename it to `path` when the block succeeds.

    Raises:
        OSError: If writing fails. The message names `path` and the free disk space.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Only the end of the name is kept, since a long name with this prefix would exceed the file system's limit.
    temporary_path = path.with_name(f".{threading.get_native_id()}.draft.{path.name[-40:]}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        # NumPy reports a full disk as a byte count, and every library names the temporary path instead of `path`.
        free_mb = shutil.disk_usage(path.parent).free / 1e6
        raise OSError(f"{path}: cannot be written: {error.strerror or error} ({free_mb:,.0f} MB are free)") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_with_backup(path: Path) -> Iterator[Path]:
    """Write `path` atomically, after copying an existing file with other content to `replaced/<number>/` beside it."""
    with write_atomically(path) as temporary_path:
        yield temporary_path
        if path.exists() and not filecmp.cmp(path, temporary_path, shallow=False):
            backup_path = _allocate_set_aside_path(path.parent, path.name)
            with write_atomically(backup_path) as temporary_backup_path:
                shutil.copy2(path, temporary_backup_path)
            log.warning("%s is replaced; its previous version is kept as %s", path, backup_path)


def set_aside_file(directory: Path, relative_path: str) -> None:
    """Move a file of `directory` to `directory/replaced/<number>/<relative_path>`, and log the destination."""
    destination = _allocate_set_aside_path(directory, relative_path)
    (directory / relative_path).rename(destination)
    log.warning("%s is set aside as %s", directory / relative_path, destination)


def _allocate_set_aside_path(directory: Path, relative_path: str) -> Path:
    """Return an unused path under the lowest possible number, with its parent directories created."""
    for number in count(1):
        version_directory = directory / SET_ASIDE_DIRECTORY / str(number)
        marker_path = version_directory / SET_ASIDE_MARKER
        belongs_to_user = version_directory.exists() and not marker_path.exists() and any(version_directory.iterdir())
        destination = version_directory / relative_path
        if not belongs_to_user and not os.path.lexists(destination):
            break
    version_directory.mkdir(parents=True, exist_ok=True)
    marker_path.touch()
    destination.parent.mkdir(parents=True, exist_ok=True)
    return destination


def remove_temporary_files(directory: Path, glob_prefix: str = "") -> None:
    """Delete the temporary files that killed processes left in `directory`, which no other process may be writing to.

    Args:
        glob_prefix: The subdirectories to search, such as `**/` for all.
    """
    for temporary_path in directory.glob(f"{glob_prefix}.[0-9]*.draft.*"):
        temporary_path.unlink()


@contextmanager
def open_text_atomically(path: Path) -> Iterator[TextIO]:
    """Open `path` for an atomic write of UTF-8 text without newline translation."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write `content` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8."""
    with open_text_atomically(path) as file:
        file.write(text)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    """Write `value` atomically as JSON."""
    write_text(path, json.dumps(value, indent=indent) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, with formulas escaped."""
    with open_text_atomically(path) as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([escape_csv_formula(cell) for cell in row] for row in rows)


def escape_csv_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula, such as the file name `=a.png`."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) and not _NEGATIVE_NUMBER_PATTERN.fullmatch(cell):
        return f"'{cell}"
    return cell


def unescape_csv_formula(cell: str) -> str:
    """Undo `escape_csv_formula`."""
    text = cell.removeprefix("'")
    return text if text.startswith(_FORMULA_PREFIXES) else cell
