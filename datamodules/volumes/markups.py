"""Conversion between grids and 3D Slicer point point_lists. A selected point is a hit, and its label is its class."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from scipy.spatial import KDTree

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.volumes.grid import MISS, UNLABELLED, Grid

MARKUP_SUFFIXES = (".mrk.json",)
MAX_POINTS = 200_000
_SCHEMA = "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.3.json#"
_RAS_TO_LPS = np.array([-1, -1, 1])
_UNLABELLED_TEXT = "?"


def to_markups(grid: Grid, source: Path) -> dict[str, Any]:
    """Return the content of a `.mrk.json` file with every point of `grid`. `source` names the grid in errors."""
    values = np.concatenate([section.values for section in grid.sections])
    if len(values) > MAX_POINTS:
        raise DotsegError(f"{source}: has {len(values):,} points, past the limit of {MAX_POINTS:,} for markups")
    positions = (apply_affine(grid.geometry.affine, grid.compute_point_indices()) * _RAS_TO_LPS).round(5).tolist()
    points = [
        {
            "id": str(number),
            "label": _UNLABELLED_TEXT if value == UNLABELLED else str(value),
            "position": position,
            "selected": value > MISS,
            "locked": True,
            "positionStatus": "defined",
        }
        for number, (value, position) in enumerate(zip(values.tolist(), positions, strict=True), 1)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "controlPoints": points}
    return {"@schema": _SCHEMA, "markups": [markup | {"display": {"pointLabelsVisibility": False}}]}


def apply_markups(grid: Grid, path: Path, unlabelled_as_background: bool) -> Grid:
    """Return `grid` with the values of the point list at `path`. A point that the file omits keeps its value.

    Args:
        unlabelled_as_background: Whether all points that are still unlabelled become misses.

    Raises:
        DotsegError: If a point is off the grid, or its selection and label contradict each other.
    """
    with wrap_read_errors(path, "3D Slicer markups"):
        point_lists = [markup for markup in json.loads(path.read_bytes())["markups"] if markup["type"] == "Fiducial"]
        points = [
            (np.multiply(point["position"], 1 if markup.get("coordinateSystem") == "RAS" else _RAS_TO_LPS), point)
            for markup in point_lists
            for point in markup.get("controlPoints", ())
            if point.get("positionStatus", "defined") == "defined"
        ]
        if not points:
            raise ValueError("it holds no placed point")
        voxels = apply_affine(np.linalg.inv(grid.geometry.affine), np.array([ras_mm for ras_mm, _ in points]))
        distances, nearest_indices = KDTree(grid.compute_point_indices()).query(voxels, p=np.inf)
    values = np.concatenate([section.values for section in grid.sections])
    values_by_index: dict[int, int] = {}
    for (_, point), distance, index in zip(points, distances, nearest_indices.tolist(), strict=True):
        location = f"{path}: point {point.get('id', '')} '{point.get('label', '')}'"
        if distance > 0.5:
            raise DotsegError(
                f"{location} lies {distance:.1f} voxels from the nearest grid point; is it this grid's file?"
            )
        value = _parse_point_value(point, grid.classes, location)
        if value != UNLABELLED:
            if values_by_index.setdefault(index, value) != value:
                raise DotsegError(f"{location} has the same position as a point of another value")
            values[index] = value
    if unlabelled_as_background:
        values[values == UNLABELLED] = MISS
    parts = np.split(values, np.cumsum([len(section.values) for section in grid.sections])[:-1])
    sections = (replace(section, values=part) for section, part in zip(grid.sections, parts, strict=True))
    return replace(grid, sections=tuple(sections))


def _parse_point_value(point: dict[str, Any], classes: tuple[int, ...], location: str) -> int:
    label = str(point.get("label", "")).strip()
    if not point.get("selected", True):
        if label in map(str, classes):
            raise DotsegError(
                f"{location} has a class but is not selected; select it for a hit, or label it 0 for a miss"
            )
        return UNLABELLED if label == _UNLABELLED_TEXT else MISS
    if label in map(str, classes):
        return int(label)
    if len(classes) > 1:
        raise DotsegError(f"{location} is selected, so its label should be one of the classes {list(classes)}")
    return classes[0]
