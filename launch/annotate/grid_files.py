"""Storage of one scan's labels, which is its grid file alone.

A slice's items are the labels of its corrections by pixel, as "x,y". A section also has the labels of its labelled
points by index, DONE, SUGGESTED and OUTLINE_SHOWN. Once it is done, every point without an item is a miss.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dotseg.core.files import write_text
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.volumes.grid import MISS, UNLABELLED, Correction, Grid, Section
from dotseg.datamodules.volumes.grid_file import read_grid, read_grid_record, serialise_grid
from dotseg.launch.annotate.file_cache import FileCache
from dotseg.launch.annotate.slices import compute_pixels_xy, locate_voxel
from dotseg.launch.annotate.units import DONE, SUGGESTED, InvalidEditError, UnitItems

OUTLINE_SHOWN = "outline_shown"


def is_section_done(section: Section) -> bool:
    """Return whether every point of a section has a label."""
    return UNLABELLED not in section.values


def select_point_labels(values: np.ndarray, selection_mask: np.ndarray) -> UnitItems:
    """Return the selected labels of a section as items."""
    keys = map(str, np.flatnonzero(selection_mask))
    return dict(zip(keys, values[selection_mask].tolist(), strict=True))


class GridSummary(NamedTuple):
    """A grid's scan key, its numbers of finished and of all sections, and whether any began as suggestions.

    The key depends on the points' positions, so that no edit lands on a regenerated grid.
    """

    key: str
    done_count: int
    section_count: int
    is_suggested: bool


class GridFile:
    """Reads and writes the slices of one grid file.

    Raises:
        DotsegError: If the file cannot be read.
    """

    def __init__(self, name: str, path: Path) -> None:
        self._name = name
        self._path = path
        self._grid_cache = FileCache([path], lambda: read_grid(path))
        self._summary_cache = FileCache([path], self._summarise_grid)
        self.key = self.read_summary().key

    def _summarise_grid(self) -> GridSummary:
        record = read_grid_record(self._path)  # decoding the points of 500 grids would take seconds
        layout = [(section.index, section.offset) for section in record.sections]
        key = compute_fingerprint(self._name, record.slice_axis, record.stride, layout)
        done_count = sum(None not in dict(section.runs) for section in record.sections)
        return GridSummary(key, done_count, len(layout), any(section.suggested for section in record.sections))

    def read_grid(self) -> Grid:
        """Return the grid as the file now has it, or raise InvalidEditError if its points have moved."""
        grid = self._grid_cache.get_value()
        if self.read_summary().key != self.key:
            raise InvalidEditError(f"The grid of {self._name} was regenerated; start dotseg again")
        return grid

    def read_summary(self) -> GridSummary:
        """Return the grid's progress, without keeping the grid in memory."""
        return self._summary_cache.get_value()

    def read_items(self, slice_index: int) -> UnitItems:
        """Return the items of one slice."""
        grid = self.read_grid()
        items: UnitItems = {key: point.label for key, point in _get_corrections(grid, slice_index).items()}
        for section in grid.sections:
            if section.index == slice_index:
                is_done = is_section_done(section)
                flags = {DONE: is_done, SUGGESTED: section.suggested, OUTLINE_SHOWN: section.outline_shown}
                items |= select_point_labels(section.values, section.values > (MISS if is_done else UNLABELLED))
                items |= {key: True for key, is_set in flags.items() if is_set}
        return items

    def write_items(self, items_by_slice: Mapping[int, UnitItems]) -> None:
        """Replace the items of the given slices, in one atomic write."""
        grid = self.read_grid()
        sections = {section.index: section for section in grid.sections}
        for slice_index, items in items_by_slice.items():
            _validate_items(items, sections.get(slice_index), grid.classes)
            grid = _apply_corrections(grid, slice_index, items)
            if slice_index in sections:
                sections[slice_index] = _apply_point_items(sections[slice_index], items)
        write_text(self._path, serialise_grid(replace(grid, sections=tuple(sections.values()))))
        self._grid_cache.clear()
        self._summary_cache.clear()


def select_labelled_items(items: UnitItems) -> UnitItems:
    """Return the hits and the corrections among `items`."""
    return {
        key: label for key, label in items.items() if _is_correction_key(key) or (key.isdecimal() and label != MISS)
    }


def _get_corrections(grid: Grid, slice_index: int) -> dict[str, Correction]:
    """Return the corrections on one slice, by item key."""
    corrections = [point for point in grid.corrections if point[grid.slice_axis] == slice_index]
    if not corrections:
        return {}
    pixels_xy = compute_pixels_xy(grid, np.array(corrections)[:, :3])
    return {f"{x},{y}": point for (x, y), point in zip(pixels_xy, corrections, strict=True)}


def _apply_corrections(grid: Grid, slice_index: int, items: UnitItems) -> Grid:
    """Replace one slice's corrections. Those that stay keep their order, and new ones come last."""
    corrections = []
    for key in filter(_is_correction_key, items):
        try:
            x, y, z = locate_voxel(grid, slice_index, *map(int, key.split(",")))
        except IndexError:
            raise InvalidEditError(f"The pixel {key} is outside the slice") from None
        corrections.append(Correction(x, y, z, int(items[key])))
    kept = [point for point in grid.corrections if point[grid.slice_axis] != slice_index or point in corrections]
    return replace(grid, corrections=tuple(dict.fromkeys([*kept, *corrections])))


def _apply_point_items(section: Section, items: UnitItems) -> Section:
    values = np.full(len(section.values), MISS if items.get(DONE) else UNLABELLED, np.int32)
    for key in filter(str.isdecimal, items):
        values[int(key)] = items[key]
    return replace(
        section, values=values, suggested=bool(items.get(SUGGESTED)), outline_shown=bool(items.get(OUTLINE_SHOWN))
    )


def _validate_items(items: UnitItems, section: Section | None, classes: tuple[int, ...]) -> None:
    point_count = len(section.values) if section else 0
    for key in items.keys() - ({DONE, SUGGESTED, OUTLINE_SHOWN} if section else set()):
        is_valid_key = _is_correction_key(key) or (key.isdecimal() and int(key) < point_count)
        if not is_valid_key or items[key] not in (MISS, *classes):
            raise InvalidEditError(f"The label {items[key]} at point {key} does not fit this grid")


def _is_correction_key(key: str) -> bool:
    return bool(re.fullmatch(r"\d+,\d+", key))
