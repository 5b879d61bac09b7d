"""Short hashes that detect changes of settings or files. They are stored, so their values must never change."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from pydantic_core import to_jsonable_python

from dotseg.core.errors import wrap_read_errors


def compute_fingerprint(*parts: object) -> str:
    """Hash settings, plain values and other fingerprints into 16 hexadecimal digits. Dict order has no effect."""
    serialised = json.dumps(to_jsonable_python(parts), sort_keys=True)
    return hashlib.sha256(serialised.encode()).hexdigest()[:16]


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Hash the names and contents of files, so that editing them changes the result and moving them does not.

    A directory stands for the files directly inside it, except hidden ones.
    """
    digests = []
    for path in paths:
        name = os.fsencode(path.name).decode(errors="backslashreplace")
        if path.is_dir():
            children = sorted(filter(Path.is_file, path.glob("[!.]*")))
            digests.append((name, fingerprint_files(children)))
        else:
            digests.append((name, compute_file_digest(path)))
    return compute_fingerprint(digests)


def compute_file_digest(path: Path) -> str:
    """Compute the SHA-256 of a file's content, in hexadecimal."""
    with wrap_read_errors(path, "a file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
