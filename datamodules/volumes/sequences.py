"""Grouping of numbered files into scans with several sequences."""

import logging
from collections.abc import Collection, Mapping
from itertools import count, takewhile
from pathlib import Path

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import (
    FIRST_SEQUENCE_SUFFIX,
    MAX_SEQUENCES,
    RedactedFile,
    ScanSource,
    SequenceFiles,
    get_former_name,
    sort_scans,
)

log = logging.getLogger("dotseg")


def group_sequence_files(
    scans: Mapping[str, ScanSource], annotated_names: Collection[str] | None = None
) -> dict[str, ScanSource]:
    """Combine the files `a_0000`, `a_0001` and so on into the scan `a`.

    Args:
        annotated_names: The names of the grids or label volumes. Files are combined only if `a` is among them.
            With None, they are combined if they have the same geometry.
    """
    grouped = dict(scans)
    stems = []
    for stem in (name.removesuffix(FIRST_SEQUENCE_SUFFIX) for name in scans if name.endswith(FIRST_SEQUENCE_SUFFIX)):
        names = list(takewhile(scans.__contains__, (f"{stem}_{index:04d}" for index in count())))
        files = tuple(source for name in names if isinstance(source := scans[name], Path | RedactedFile))
        if stem in scans or not 1 < len(files) == len(names) <= MAX_SEQUENCES:
            continue
        sequences = SequenceFiles(files)
        if annotated_names is None:
            is_one_scan = _has_one_geometry(sequences)
        else:
            is_one_scan = stem in annotated_names or get_former_name(sequences) in annotated_names
        if is_one_scan:
            for name in names:
                del grouped[name]
            grouped[stem] = sequences
            stems.append(stem)
    if stems:
        log.info("Read as scans with several sequences: %s", format_truncated_list(stems))
    return sort_scans(grouped)


def _has_one_geometry(sequences: SequenceFiles) -> bool:
    try:
        open_scan(sequences)
    except DotsegError:  # an unreadable file is reported when it is processed
        return False
    return True
