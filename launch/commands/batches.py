"""Processing a batch of inputs, in which an input that fails does not stop the others."""

import logging
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.progress import iterate_with_progress

S = TypeVar("S")
log = logging.getLogger("dotseg")
_MAX_MESSAGE_LENGTH = 400
_ABSOLUTE_DIRECTORY_PATTERN = re.compile(r"(?<![\w/])/(?:[^\s/]+/)+")


def capture_input_error(process_input: Callable[[], object], source: object) -> str:
    """Call `process_input`, and return the logged message of any exception, or an empty string if there is none.

    Only the message is kept, because the traceback references the input's pixels and the GPU's tensors.
    """
    try:
        process_input()
    except DotsegError as error:
        message = str(error)
    except Exception as error:
        log.debug("%s failed", source, exc_info=True)
        cause = textwrap.shorten(str(error), _MAX_MESSAGE_LENGTH)
        message = f"{source}: {type(error).__name__}: {cause}".removesuffix(": ")
    else:
        return ""
    log.error("%s", message)
    return message


def raise_for_failures(failed_sources: Sequence[object], input_count: int) -> None:
    """Raise a `DotsegError` that names the failed inputs, if there are any."""
    if failed_sources:
        raise DotsegError(
            f"{len(failed_sources)} of {input_count} inputs failed: {format_truncated_list(failed_sources)}"
        )


def collect_input_errors(
    inputs: Mapping[str, S], title: str, process_input: Callable[[str, S], object]
) -> dict[str, str]:
    """Call `process_input(name, source)` for every input, and return the error messages by input name."""
    errors = {}
    for name, source in iterate_with_progress(inputs.items(), title):
        if message := capture_input_error(partial(process_input, name, source), source):
            errors[name] = message
    return errors


def process_inputs(inputs: Mapping[str, S], title: str, process_input: Callable[[str, S], object]) -> None:
    """Call `process_input(name, source)` for every input, and then raise a `DotsegError` if any call failed."""
    errors = collect_input_errors(inputs, title, process_input)
    raise_for_failures([inputs[name] for name in errors], len(inputs))


def remove_directory_names(message: str, source: object, label: str, paths: Iterable[Path]) -> str:
    """Return an error message for a table or a report, where a directory's name could identify a patient.

    Args:
        source: The input, which `label` replaces in the message.
        paths: Files and directories that the message may mention, spelt as the command was given them.
    """
    message = message.removeprefix(f"{source}: ").replace(str(source), label)
    directories = {str(directory) for path in paths for directory in (path.parent, path.parent.absolute())} - {".", "/"}
    for directory in sorted(directories, key=len, reverse=True):
        ending = r"(/|(?!\w))" if "/" in directory else "/"  # a bare name may also be a word of the message
        message = re.sub(rf"(?<![\w/]){re.escape(directory)}{ending}", "", message)
    return _ABSOLUTE_DIRECTORY_PATTERN.sub("", message)
