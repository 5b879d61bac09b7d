"""Outlines as GeoJSON and as ImageJ ROIs. They follow pixel edges, so a polygon's area equals its pixel count."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path

import cv2
import numpy as np
import roifile
import shapely
from pydantic_core import to_json

from dotseg.core.colours import assign_class_colours
from dotseg.core.files import write_atomically
from dotseg.core.nuclei.instances import DEFAULT_CLASS, Instance
from dotseg.core.nuclei.table import Table

_POSITION_COLUMNS = ("x", "y", "box_x", "box_y", "box_width", "box_height")  # redundant with the outline
_FEATURE_TEMPLATE = b'{"type":"Feature","geometry":%b,"properties":%b}'
Ring = Sequence[Sequence[float]]


def extract_polygons(instance: Instance) -> list[list[Ring]]:
    """Trace an instance as valid polygons, each given as its closed outer ring followed by its holes."""
    return next(iterate_polygons([instance]))


def iterate_polygons(instances: Sequence[Instance]) -> Iterator[list[list[Ring]]]:
    """Yield `extract_polygons` of each instance. The vertices of all instances are processed together."""
    if not instances:
        return
    contours = [_find_doubled_contours(instance.mask) for instance in instances]
    vertex_counts = [len(instance_contours[0]) for instance_contours in contours]
    instance_indices = np.repeat(np.arange(len(instances)), vertex_counts)
    corners_xy = (np.concatenate([instance_contours[0] for instance_contours in contours])[:, 0] + 1) // 2
    side = int(corners_xy.max()) + 1
    keys = (instance_indices * side + corners_xy[:, 0]) * side + corners_xy[:, 1]
    previous_keys = np.roll(keys, 1)
    stops = np.cumsum(vertex_counts)
    previous_keys[stops - vertex_counts] = keys[stops - 1]  # each ring is closed
    is_kept = keys != previous_keys
    sorted_keys = np.sort(keys[is_kept])
    self_touching = set((sorted_keys[1:][np.diff(sorted_keys) == 0] // side**2).tolist())

    origins_xy = np.array([(instance.x, instance.y) for instance in instances])
    corners_xy = corners_xy[is_kept] + origins_xy[instance_indices[is_kept]]
    offsets = np.searchsorted(instance_indices[is_kept], np.arange(len(instances) + 1)).tolist()
    for index, (start, stop) in enumerate(pairwise(offsets)):
        if len(contours[index]) > 1 or index in self_touching:
            yield _merge_pixel_runs(instances[index])
        else:
            ring = corners_xy[start:stop].tolist()
            yield [[[*ring, ring[0]]]]


def _find_doubled_contours(mask: np.ndarray) -> Sequence[np.ndarray]:
    """At twice the resolution, each boundary pixel identifies the pixel corner that the outline passes."""
    doubled_mask = cv2.resize(mask.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    return cv2.findContours(doubled_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]


def _merge_pixel_runs(instance: Instance) -> list[list[Ring]]:
    """Trace the rare instance with several components, holes or diagonal contacts, by the slower path of shapely."""
    steps = np.diff(instance.mask.astype(np.int8), axis=1, prepend=0, append=0)
    rows, starts = np.nonzero(steps > 0)
    _, stops = np.nonzero(steps < 0)
    runs = shapely.box(starts + instance.x, rows + instance.y, stops + instance.x, rows + instance.y + 1)
    return [part.__geo_interface__["coordinates"] for part in shapely.get_parts(shapely.union_all(runs).simplify(0))]


def encode_geometries(instances: Sequence[Instance]) -> list[bytes]:
    """Encode each instance's outline as a GeoJSON geometry."""
    return [
        to_json({"type": "Polygon", "coordinates": polygons[0]})
        if len(polygons) == 1
        else to_json({"type": "MultiPolygon", "coordinates": polygons})
        for polygons in iterate_polygons(instances)
    ]


def write_geojson(path: Path, batches: Iterable[tuple[Sequence[bytes], Table]], classes: Sequence[str] = ()) -> None:
    """Write QuPath detections, one per line, named by the tables' `id`, with the numeric columns as measurements.

    Args:
        batches: Results of `encode_geometries`, each with its table.
    """
    colours = assign_class_colours(classes)
    rows = (
        row
        for geometries, table in batches
        for row in zip(geometries, table["class"], _iterate_measurements(table), strict=True)
    )
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(b'{"type": "FeatureCollection", "features": [')
        for index, (geometry, category, measurements) in enumerate(rows):
            name = str(measurements.get("id", index + 1))
            properties = {"objectType": "detection", "name": name, "measurements": measurements}
            if category != DEFAULT_CLASS:
                properties["classification"] = {"name": category, "color": colours[category]}
            file.write(b",\n" if index else b"\n")
            file.write(_FEATURE_TEMPLATE % (geometry, to_json(properties, ensure_ascii=True)))
        file.write(b"\n]}\n")


def _iterate_measurements(table: Table) -> Iterator[dict[str, float]]:
    """Yield each row's numeric values, without NaN, which JSON cannot represent."""
    numbers = {
        name: values for name, values in table.items() if values.dtype != object and name not in _POSITION_COLUMNS
    }
    numbers = {name: values for name, values in numbers.items() if not np.isnan(values).all()}
    columns_with_nan = [name for name, values in numbers.items() if np.isnan(values).any()]
    for values in zip(*(column.tolist() for column in numbers.values()), strict=True):
        row = dict(zip(numbers, values, strict=True))
        for name in columns_with_nan:
            if math.isnan(row[name]):
                del row[name]
        yield row


def write_rois(
    path: Path, instances: Iterable[Instance], classes: Sequence[str] = (), ids: Iterable[int] | None = None
) -> None:
    """Write a zip for ImageJ's ROI Manager, with each nucleus's largest outer ring.

    Args:
        ids: The ROIs' names. The default counts from 1.
    """
    colours = assign_class_colours(classes)

    def create_roi(instance: Instance, nucleus_id: int) -> roifile.ImagejRoi:
        outer_rings = [polygon[0] for polygon in extract_polygons(instance)]
        ring = max(outer_rings, key=lambda ring: shapely.Polygon(ring).area)
        roi = roifile.ImagejRoi.frompoints(np.array(ring[:-1], np.int32), name=str(nucleus_id))
        roi.roitype = roifile.ROI_TYPE.TRACED
        if instance.category != DEFAULT_CLASS:
            roi.stroke_color = bytes((255, *colours[instance.category]))
            roi.props = f"class: {instance.category}\n"
        return roi

    with write_atomically(path) as temporary_path:
        roifile.roiwrite(temporary_path, map(create_roi, instances, count(1) if ids is None else ids), mode="w")
