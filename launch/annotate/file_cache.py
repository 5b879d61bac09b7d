"""Re-reading files only when they have changed, since the page polls and other programs may edit them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")
FileVersion = tuple[int, int, int] | None


def get_file_version(path: Path) -> FileVersion:
    """Return a file's inode, modification time and size, or None if it does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class FileCache(Generic[T]):
    """The result of `read`, which depends only on the files at `paths`. Concurrent callers may each call `read`."""

    def __init__(self, paths: Sequence[Path], read: Callable[[], T]) -> None:
        self._paths = paths
        self._read = read
        self._entry: tuple[list[FileVersion], T] | None = None

    def get_value(self) -> T:
        """Return the value for the files' current content."""
        versions = [get_file_version(path) for path in self._paths]
        entry = self._entry
        if entry is None or entry[0] != versions:
            entry = self._entry = versions, self._read()
        return entry[1]

    def clear(self) -> None:
        """Discard the value. A writer calls this, as modification times can be coarse."""
        self._entry = None
