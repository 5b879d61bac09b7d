"""References to scans that can be stored beside results, since they contain no patient name or id."""

import glob
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.datamodules.directories import list_files
from dotseg.datamodules.pseudonyms import REDACTED, PatientIdentifiers
from dotseg.datamodules.volumes.dicom import DicomSeries, find_series
from dotseg.datamodules.volumes.sources import (
    RedactedFile,
    ScanSource,
    SequenceFiles,
    get_identifiers,
    get_location,
    list_source_files,
)


def make_source_reference(source: ScanSource) -> dict[str, Any]:
    """Return a JSON-serialisable reference for `resolve_source_reference`.

    It holds a glob pattern, with a wildcard for each path component that identifies the patient, and a digest that
    selects the scan among the matches.
    """
    if isinstance(source, SequenceFiles):
        return {"sequences": [make_source_reference(file) for file in source.files]}
    if isinstance(source, Path):
        return {"path": str(source.absolute())}
    first_file = list_source_files(source)[0].absolute()
    identifiers = get_identifiers(source)
    parts = ("*" if identifiers.matches_text(part) else glob.escape(part) for part in first_file.parts)
    reference: dict[str, Any] = {"pattern": str(Path(*parts)), "digest": _fingerprint_start(first_file)}
    if isinstance(source, DicomSeries):
        depth = len(first_file.relative_to(get_location(source)).parts)
        reference |= {"depth": depth, "label": source.label}
    return reference


def resolve_source_reference(reference: Mapping[str, Any]) -> ScanSource:
    """Return the scan that `make_source_reference` described.

    Raises:
        DotsegError: If a DICOM series or a redacted file has been moved or changed.
    """
    if "sequences" in reference:
        files = map(resolve_source_reference, reference["sequences"])
        return SequenceFiles(tuple(file for file in files if isinstance(file, Path | RedactedFile)))
    if "path" in reference:
        return Path(reference["path"])
    pattern = Path(reference["pattern"])
    for path in sorted(Path(pattern.anchor).glob(str(pattern.relative_to(pattern.anchor)))):
        if not path.is_file() or _fingerprint_start(path) != reference["digest"]:
            continue
        if "label" not in reference:
            hidden_parts = [part for part, template in zip(path.parts, pattern.parts, strict=True) if template == "*"]
            return RedactedFile(path, PatientIdentifiers.from_values(ids=hidden_parts))
        directory = path.parents[reference["depth"] - 1]
        nearby_files = (file for file in list_files(directory) if reference["depth"] > 1 or file.parent == directory)
        for series in find_series(nearby_files).series:
            if series.label == reference["label"] and path in series.files:
                return series
    raise DotsegError(f"{str(pattern).replace('*', REDACTED)}: the scan has been moved or changed; put it back")


def _fingerprint_start(path: Path) -> str:
    """Return a digest of a file's name and first mebibyte, which holds its UIDs and is quick to read."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        return hashlib.sha256(os.fsencode(path.name) + file.read(2**20)).hexdigest()[:16]
