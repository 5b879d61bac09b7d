"""Labelling grids. An annotation unit is a slice.

A section's id is "<scan key>-<section index>", and any other slice's is "<scan key>-slice<slice index>".
"""

import logging
import threading
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dotseg.core.colours import assign_organ_colours
from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.volumes.grid import Grid
from dotseg.datamodules.volumes.cases import Case
from dotseg.launch.annotate.grid_files import GridFile, is_section_done, select_labelled_items, select_point_labels
from dotseg.launch.annotate.grid_suggestions import GridSuggestions, SuggestionJob
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.slices import ScanSlices, compute_pixels_xy
from dotseg.launch.annotate.units import InvalidEditError, UnitItems
from dotseg.postprocess.volumes.cavalieri import estimate_volume, suggest_grid_options
from dotseg.postprocess.volumes.soft_mask import SoftMask

if TYPE_CHECKING:
    from dotseg.launch.annotate.grid_outlines import ScanOutlines

log = logging.getLogger("dotseg")
_SLICE_UNIT_PREFIX = "slice"


class GridAnnotationService:
    """Connects the page to the grid files, the scans and a model's suggestions.

    Attributes:
        cases: The scans, by key.
    """

    def __init__(self, project: ProjectStore, cases: Sequence[Case]) -> None:
        self.project = project
        self.cases: dict[str, Case] = {}
        self._files: dict[str, GridFile] = {}
        self._errors: dict[str, str] = {}
        for case in cases:
            self._add_case(case)
        self._suggestions: GridSuggestions | None = None
        self._validation_keys: set[str] = set()
        self._get_cached_slices = lru_cache(maxsize=2)(lambda key: ScanSlices(self.cases[key]))
        self._get_cached_outlines = lru_cache(maxsize=1)(_create_outlines)
        self._slices_lock = threading.Lock()  # so that concurrent requests decode a scan once

    def _add_case(self, case: Case) -> None:
        try:
            file = GridFile(case.name, case.grid_file)
        except DotsegError as error:
            key = compute_fingerprint(case.name)
            self._record_error(key, error)
        else:
            key = file.key
            self._files[key] = file
        self.cases[key] = case

    def _record_error(self, key: str, error: DotsegError) -> None:
        if key not in self._errors:
            log.error("%s", error)
        self._errors[key] = str(error)

    def enable_suggestions(self, model_path: Path, temporary_directory: Path) -> GridSuggestions:
        """Have a model segment the scans without a finished grid that are not in the validation set."""
        summaries = {key: file.read_summary() for key, file in self._files.items()}
        names = {key: self.cases[key].name for key, summary in summaries.items() if summary.section_count}
        required_roles = {names[key]: False for key, summary in summaries.items() if summary.is_suggested}
        validation_names = self.project.assign_validation_set(list(names.values()), required_roles)
        self._validation_keys = {key for key, name in names.items() if name in validation_names}
        unfinished_keys = [
            key for key, summary in summaries.items() if not 0 < summary.section_count == summary.done_count
        ]
        pending_cases = {key: self.cases[key] for key in unfinished_keys if key not in self._validation_keys}
        self._suggestions = GridSuggestions(SuggestionJob(model_path, pending_cases, temporary_directory))
        return self._suggestions

    def _get_file(self, key: str) -> GridFile:
        if key not in self._files:
            raise InvalidEditError("Its grid was removed or regenerated")
        return self._files[key]

    def describe_inputs(self) -> dict[str, Any]:
        """Return the scans, with their progress."""
        return {"kind": "grids", "scans": self._list_scans()}

    def _list_scans(self) -> list[dict[str, Any]]:
        return [self._summarise_scan(key) for key in self.cases]

    def _summarise_scan(self, key: str) -> dict[str, Any]:
        error_message = self._errors.get(key, "")
        scan = {"key": key, "name": self.cases[key].name, "error": error_message, "done_count": 0, "section_count": 0}
        if key not in self._files:
            return scan
        try:
            summary = self._files[key].read_summary()
        except DotsegError as error:
            return scan | {"error": str(error)}
        return scan | {"done_count": summary.done_count, "section_count": summary.section_count}

    def list_related_units(self, unit_id: str) -> list[str]:
        """Return all slices of the same scan."""
        key, _ = self._parse_unit_id(unit_id)
        grid = self._get_file(key).read_grid()
        section_ids = {section.index: f"{key}-{index}" for index, section in enumerate(grid.sections)}
        slice_indices = range(grid.geometry.shape[grid.slice_axis])
        return [section_ids.get(index, f"{key}-{_SLICE_UNIT_PREFIX}{index}") for index in slice_indices]

    def read_items(self, unit_id: str) -> UnitItems:
        """Return a slice's items."""
        key, slice_index = self._parse_unit_id(unit_id)
        return self._get_file(key).read_items(slice_index)

    def can_edit_hidden_unit(self, before: UnitItems, after: UnitItems) -> bool:
        """Return whether the section has no hit and keeps its corrections, as when marking the ends of an organ."""
        labelled_items = select_labelled_items(before)
        return labelled_items == select_labelled_items(after) and not any(map(str.isdecimal, labelled_items))

    def write_items(self, items_by_unit: Mapping[str, UnitItems]) -> None:
        """Validate and save slices of one scan."""
        parsed_ids = {unit_id: self._parse_unit_id(unit_id) for unit_id in items_by_unit}
        (key,) = {key for key, _ in parsed_ids.values()}
        self._get_file(key).write_items({index: items_by_unit[unit_id] for unit_id, (_, index) in parsed_ids.items()})

    def get_progress(self, unit_id: str | None) -> dict[str, Any]:
        """Return every scan's progress, and the volume estimates and suggestion status of the open scan."""
        progress: dict[str, Any] = {"scans": self._list_scans()}
        if unit_id is None:
            return progress
        key, _ = self._parse_unit_id(unit_id)
        grid = self._get_file(key).read_grid()
        suggestion_status = self._get_suggestion_status(key)
        estimates = [estimate_volume(grid, label) for label in grid.classes if grid.sections]
        hit_estimates = [estimate for estimate in estimates if estimate.hits]
        advice = ""
        if hit_estimates and all(map(is_section_done, grid.sections)):
            smallest = min(hit_estimates, key=lambda estimate: estimate.hits)
            advice = suggest_grid_options(grid, smallest.hits, smallest.sections)
        return progress | {
            "scan": key,
            "estimates": [asdict(estimate) for estimate in estimates],
            "gaps": [_find_gaps(grid, label) for label in grid.classes],
            "advice": advice,
            "suggestions": suggestion_status,
            "mask_version": compute_fingerprint(
                zlib.crc32(grid.concatenate_values().data), grid.corrections, suggestion_status
            ),
        }

    def _get_suggestion_status(self, key: str) -> dict[str, Any]:
        if key in self._validation_keys:
            return {"state": "validation"}
        return self._suggestions.get_status(key) if self._suggestions else {"state": "none"}

    def _open_slices(self, key: str) -> ScanSlices:
        with self._slices_lock:
            try:
                slices = self._get_cached_slices(key)
            except DotsegError as error:
                self._record_error(key, error)
                raise
        self._errors.pop(key, None)
        return slices

    def describe_scan(self, key: str) -> dict[str, Any]:
        """Return a scan's layout and classes, and have its suggestions computed next."""
        slices = self._open_slices(key)
        if self._suggestions:
            self._suggestions.prioritise_scan(key)
        grid = slices.grid
        colours = assign_organ_colours(grid.classes)
        classes = [
            {"value": label, "name": grid.names.get(label, f"Class {label}"), "colour": colours[label]}
            for label in grid.classes
        ]
        return {"key": key, "name": self.cases[key].name, "classes": classes} | slices.describe_layout()

    def describe_unit(self, unit_id: str) -> dict[str, Any]:
        """Return a section's points as pixel indices, and the suggested hits, which are None unless ready."""
        key, slice_index = self._parse_unit_id(unit_id)
        grid = self._open_slices(key).grid
        (section,) = (section for section in grid.sections if section.index == slice_index)
        voxels = replace(grid, sections=(section,)).compute_point_indices()
        suggestions = None
        if predicted_mask := self._read_predicted_mask(key):
            values = predicted_mask.labels[tuple(voxels.T)]
            suggestions = select_point_labels(values, values > 0)
        return {"unit": unit_id, "points": compute_pixels_xy(grid, voxels).tolist(), "suggestions": suggestions}

    def trace_outline(self, key: str, slice_index: int) -> list[dict[str, Any]]:
        """Return the contours of the scan's filled mask on one slice, as `ScanOutlines.trace_slice` does."""
        outlines = self._get_cached_outlines(self._open_slices(key))
        return outlines.trace_slice(self._get_file(key).read_grid(), self._read_predicted_mask(key), slice_index)

    def _read_predicted_mask(self, key: str) -> SoftMask | None:
        if self._suggestions and self._get_suggestion_status(key)["state"] == "ready":
            return self._suggestions.read_mask(key)
        return None

    def render_slice(self, key: str, slice_index: int, sequence_index: int, low: float, high: float) -> np.ndarray:
        """Render a slice of a scan, as `ScanSlices.render_slice` does."""
        return self._open_slices(key).render_slice(slice_index, sequence_index, low, high)

    def _parse_unit_id(self, unit_id: str) -> tuple[str, int]:
        """Return a unit's scan key and slice index."""
        key, index = unit_id.split("-")
        if index.startswith(_SLICE_UNIT_PREFIX):
            return key, int(index.removeprefix(_SLICE_UNIT_PREFIX))
        return key, self._get_file(key).read_grid().sections[int(index)].index


def _create_outlines(slices: ScanSlices) -> "ScanOutlines":
    from dotseg.launch.annotate.grid_outlines import ScanOutlines  # SciPy loads after the first slice is on screen

    return ScanOutlines(slices.sequences)


def _find_gaps(grid: Grid, label: int) -> list[int]:
    """Return the indices of the finished sections without a hit of `label` that lie between sections with one."""
    hit_indices = [index for index, section in enumerate(grid.sections) if label in section.values]
    if not hit_indices:
        return []
    inner_indices = range(hit_indices[0], hit_indices[-1])
    return [index for index in inner_indices if index not in hit_indices and is_section_done(grid.sections[index])]
