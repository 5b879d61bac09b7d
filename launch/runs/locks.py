"""Exclusive write access to a directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dotseg.core.errors import DotsegError
from dotseg.core.files import remove_temporary_files


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, and delete the temporary files of killed processes in it.

    The operating system releases the lock when its process dies.

    Raises:
        DotsegError: If another command holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise DotsegError(f"{directory}: another dotseg command is writing to it") from None
    with lock:
        remove_temporary_files(directory)
        yield
