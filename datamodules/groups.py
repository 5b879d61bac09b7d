"""Groups of inputs, such as one patient's, that a train/validation split must not separate."""

import re
from collections.abc import Sequence
from pathlib import Path

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.datamodules.names import NameIndex, fold_name
from dotseg.datamodules.tables import TextTable

_NAME_COLUMNS = ("name", "image", "scan", "file", "filename", "file name")
_GROUP_COLUMNS = ("group", "patient", "patient id", "subject", "subject id", "case", "slide")
_TILE_SUFFIX_PATTERN = re.compile(
    r"""
    \ ?\[(d=[\d.,]+,)?x=-?\d+,y=-?\d+,w=\d+,h=\d+(,[zt]=\d+)*\].*     # QuPath's TileExporter
    | [\ _]?\([\d.]+(,\ ?-?\d+){4,6}\).*                              # QuPath's scripts: (downsample, x, y, w, h)
    | [-_]x[-_=]?\d+[-_]y[-_=]?\d+([-_][whzt][-_=]?\d+)*$             # a_x0_y64, a_x0_y64_w256_h256_z2
    """,
    re.IGNORECASE | re.VERBOSE,
)
_BIDS_SUBJECT_PATTERN = re.compile(r"(?<![^/])sub-[a-z0-9]+(?=[_/])", re.IGNORECASE)


def assign_groups(names: Sequence[str], table_path: Path | None) -> list[str]:
    """Return each input's group: from the table, or without one from tile and BIDS subject names.

    Raises:
        DotsegError: If the table lacks an input, or gives one two groups.
    """
    if table_path is None:
        return [_derive_group(name) for name in names]
    table = TextTable(table_path, [(name, group) for name in _NAME_COLUMNS for group in _GROUP_COLUMNS])
    name_cells = table.get_strings(table.find_column(_NAME_COLUMNS))
    group_cells = table.get_strings(table.find_column(_GROUP_COLUMNS))
    name_index = NameIndex(dict.fromkeys(names))
    groups_by_name: dict[str, str] = {}
    for row_index, (name_cell, group_cell) in enumerate(zip(name_cells, group_cells, strict=True)):
        match = name_index.find_match(name_cell, any_directory=True)
        group = fold_name(group_cell)
        if match and group and groups_by_name.setdefault(match.name, group) != group:
            raise DotsegError(f"{table.format_location(row_index)}: gives {match.name} a second group")
    if missing_names := [name for name in names if name not in groups_by_name]:
        raise DotsegError(f"{table_path}: has no group for {format_truncated_list(missing_names)}")
    return [groups_by_name[name] for name in names]


def _derive_group(name: str) -> str:
    if subject := _BIDS_SUBJECT_PATTERN.search(name):
        return subject[0]
    return _TILE_SUFFIX_PATTERN.sub("", name)
