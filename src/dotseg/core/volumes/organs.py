"""The names of a volume model's classes."""

import re
import unicodedata
from collections.abc import Mapping

from dotseg.core.errors import DotsegError

OrganNames = dict[int, str]  # by class number
MAX_LABEL = 2**16 - 1


def normalise_organ_name(name: str) -> str:
    """Return the key by which names are compared, which ignores case, Unicode form and the kind of separator."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def format_default_name(label: int) -> str:
    """Return the name under which a file stores an unnamed class."""
    return f"class {label}"


def parse_default_name(name: str) -> int | None:
    """Return the class number in a result of `format_default_name`, or None for any other name."""
    match = re.fullmatch(r"class ([1-9]\d{0,4})", name)
    return int(match[1]) if match and int(match[1]) <= MAX_LABEL else None


def parse_organ_names(text: str) -> OrganNames:
    """Parse `--classes`: either `liver,spleen`, which is numbered from 1, or `6=liver,1=spleen`."""
    names: OrganNames = {}
    for part in text.split(","):
        number, _, name = map(str.strip, part.rpartition("="))
        label = int(number) if number.isdecimal() else max(names, default=0) + 1
        is_valid_number = (number.isdecimal() or not number) and 0 < label <= MAX_LABEL
        is_valid_name = name and name.isprintable() and not name.isdecimal()
        if not (is_valid_name and is_valid_number) or label in names:
            raise DotsegError(f"--classes: cannot read '{part}'; write liver,spleen or 6=liver,1=spleen")
        names[label] = name
    return merge_organ_names({"--classes": names})


def merge_organ_names(names_by_source: Mapping[object, Mapping[int, str]]) -> OrganNames:
    """Return the union of the class names of several files or options.

    Raises:
        DotsegError: If one number has two names, or one name has two numbers.
    """
    by_label: dict[int, tuple[object, str]] = {}
    by_name: dict[str, tuple[object, int]] = {}
    for source, names in names_by_source.items():
        for label, name in names.items():
            key = normalise_organ_name(name)
            other, other_name = by_label.setdefault(label, (source, name))
            if normalise_organ_name(other_name) != key:
                raise DotsegError(f"{source}: calls class {label} '{name}', and {other} calls it '{other_name}'")
            other, other_label = by_name.setdefault(key, (source, label))
            if other_label != label:
                raise DotsegError(f"{source}: has '{name}' as class {label}, and {other} has it as class {other_label}")
    return {label: name for label, (_, name) in sorted(by_label.items())}
