"""The errors that the command line prints as one line, without a traceback."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_MAX_CAUSE_LENGTH = 400


class DotsegError(Exception):
    """An error that the user can fix. The message names the file or value, and the cause."""


@contextmanager
def wrap_read_errors(path: object, kind: str) -> Iterator[None]:
    """Convert any exception of a decoder into a DotsegError that names `path`. MemoryError passes through.

    Args:
        kind: What the file should be, as a noun phrase such as "a TIFF image".
    """
    try:
        yield
    except (DotsegError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise DotsegError(f"{path}: cannot be read as {kind}: {cause}") from error


@contextmanager
def wrap_library_errors(description: str) -> Iterator[None]:
    """Convert any exception that a user's model or config causes in a library into a DotsegError.

    Args:
        description: The user's choice, as a noun phrase such as "the encoder resnet18".
    """
    try:
        yield
    except (DotsegError, MemoryError):
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error), _MAX_CAUSE_LENGTH)
        raise DotsegError(f"{description} does not work: {type(error).__name__}: {cause}") from error


def format_truncated_list(items: Sequence[object], max_items: int = 3) -> str:
    """Format the first `max_items` items for a message, such as "a, b, c and 2 more"."""
    listed = ", ".join(map(str, items[:max_items]))
    if len(items) > max_items:
        return f"{listed} and {len(items) - max_items} more"
    return listed
