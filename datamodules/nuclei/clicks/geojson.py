"""GeoJSON as QuPath and the labelling page write it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import shapely
import shapely.geometry

from dotseg.core.errors import wrap_read_errors
from dotseg.datamodules.nuclei.clicks.annotations import Area, ImageAnnotations, check_single_plane

Feature = dict[str, Any]

# Metadata keys that the labelling page writes. QuPath preserves them.
TILE_KEY = "dotseg_tile"
SUGGESTED_KEY = "dotseg_suggested"
VALIDATION_KEY = "dotseg_validation"

_CHILDREN_KEY = "childObjects"
# The second spellings are those of QuPath 0.2 and 0.3.
_DETECTION_TYPES = ("detection", "cell", "PathDetectionObject", "PathCellObject")
_TMA_CORE_TYPES = ("tmaCore", "tma_core", "TMACoreObject")
_TILE_TYPES = ("tile", "PathTileObject")


def read_features(path: Path) -> list[Feature]:
    """Return the features of a GeoJSON file as a flat list, for a caller that rewrites the file."""
    with wrap_read_errors(path, "GeoJSON"):
        return _flatten_features(list_top_level_items(json.loads(path.read_bytes())))


def list_top_level_items(content: Any) -> list[Feature]:
    """Return the items of a FeatureCollection or an array, or a list of the one object that `content` is."""
    return list(content if isinstance(content, list) else content.get("features", [content]))


def read_geojson(source: Path, top_level_features: list[Feature]) -> ImageAnnotations:
    """Sort features, and those nested in them, into points, drawn shapes, detections, TMA cores and tiles."""
    features = _flatten_features(top_level_features)
    points_xy, classes, planes = [], [], []
    areas, detections, tma_cores, tiles = [], [], [], []
    for feature in features:
        properties = _get_properties(feature)
        geometry = feature.get("geometry", feature)
        object_type = _get_object_type(feature)
        if object_type == "root" or geometry is None:
            continue
        metadata = get_feature_metadata(feature)
        area = Area(
            shapely.geometry.shape(feature.get("nucleusGeometry") or geometry),
            label=get_feature_class(properties),
            name=str(properties.get("name") or ""),
            suggested=metadata.get(SUGGESTED_KEY) == "true",
            tile=str(metadata.get(TILE_KEY) or ""),
            validation=metadata.get(VALIDATION_KEY) == "true",
        )
        if object_type in _TMA_CORE_TYPES or properties.get("isMissing") is not None:
            if not properties.get("isMissing"):
                tma_cores.append(area)
            continue
        if object_type in _TILE_TYPES:
            tiles.append(area)
            continue

        plane = geometry.get("plane") or {}
        parts = shapely.get_parts(shapely.get_parts(area.shape))  # a GeometryCollection may hold multi-part shapes
        parts = [part for part in parts if not part.is_empty]
        for point in (part for part in parts if isinstance(part, shapely.Point)):
            points_xy.append((point.x, point.y))
            classes.append(area.label)
            planes.append((plane.get("z", point.z if point.has_z else 0), plane.get("t", 0)))
        polygons = [part for part in parts if isinstance(part, shapely.Polygon)]
        if object_type not in _DETECTION_TYPES:
            areas += [replace(area, shape=polygon) for polygon in polygons]
        elif polygons:
            detections.append(area)
            planes.append((plane.get("z", 0), plane.get("t", 0)))
    check_single_plane(source, planes)
    return replace(
        ImageAnnotations.from_points(source, points_xy, classes),
        areas=areas,
        detections=detections,
        tma_cores=tma_cores,
        tiles=tiles,
        reader_version=2 if len(features) > len(top_level_features) else 1,
    )


def get_feature_metadata(feature: Feature) -> dict[str, Any]:
    """Return a feature's QuPath metadata, or an empty dictionary."""
    metadata = _get_properties(feature).get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def get_feature_class(properties: dict[str, Any]) -> str:
    """Return the class in a feature's properties, or "". A derived class is spelt as in QuPath: `Tumor: Positive`."""
    classification = properties.get("classification") or properties.get("class") or properties.get("label") or ""
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names", [])
    return ": ".join(classification) if isinstance(classification, list) else str(classification)


def _flatten_features(top_level_features: list[Feature]) -> list[Feature]:
    # An export of all objects with their hierarchy lists each child twice: nested, and at the top level.
    seen_ids = {_get_unique_id(feature) for feature in top_level_features}

    def iterate_subtree(feature: Feature) -> Iterator[Feature]:
        properties = _get_properties(feature)
        children = properties.get(_CHILDREN_KEY) or feature.get(_CHILDREN_KEY)
        # The children of a cell are subcellular spots, not nuclei.
        if not children or _get_object_type(feature) in _DETECTION_TYPES:
            yield feature
            return
        yield _remove_children(feature) | {"properties": _remove_children(properties)}
        for child in list_top_level_items(children):
            child_id = _get_unique_id(child)
            if child_id is None or child_id not in seen_ids:
                seen_ids.add(child_id)
                yield from iterate_subtree(child)

    return [feature for root in top_level_features for feature in iterate_subtree(root)]


def _remove_children(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != _CHILDREN_KEY}


def _get_properties(feature: Feature) -> dict[str, Any]:
    return feature.get("properties") or {}


def _get_object_type(feature: Feature) -> object:
    properties = _get_properties(feature)
    return properties.get("objectType") or properties.get("object_type") or feature.get("id")


def _get_unique_id(feature: Feature) -> str | None:
    """Return the feature's id. QuPath 0.2 wrote the object's type there, which is no id."""
    feature_id = feature.get("id")
    return None if feature_id is None or str(feature_id).endswith("Object") else str(feature_id)
