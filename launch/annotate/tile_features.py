"""Reading and editing the GeoJSON features of one image. An edit keeps every feature and property that it can."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shapely

from dotseg.core.colours import Colour
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations, is_ignored_class
from dotseg.datamodules.nuclei.clicks.files import read_single_image_annotations
from dotseg.datamodules.nuclei.clicks.geojson import (
    SUGGESTED_KEY,
    TILE_KEY,
    VALIDATION_KEY,
    get_feature_class,
    get_feature_metadata,
    read_geojson,
)
from dotseg.datamodules.nuclei.clicks.shape_roles import split_clicks_and_regions
from dotseg.launch.annotate.boxes import Box, format_point_key, is_inside_box, parse_tile_id

Feature = dict[str, Any]
_REGION_CLASS = "Region*"
_REGION_COLOUR = (0, 0, 180)


@dataclass(frozen=True)
class SavedAnnotations:
    """An image's GeoJSON file as training reads it.

    Attributes:
        clicks: The x, y and class of each nucleus, where pixel i spans i to i + 1.
        is_tile_suggested: For each finished tile, by id, whether its clicks began as suggestions.
        other_region_boxes: The bounds of the finished regions that were drawn in another program.
    """

    clicks: list[tuple[float, float, str]] = field(default_factory=list)
    is_tile_suggested: dict[str, bool] = field(default_factory=dict)
    other_region_boxes: list[Box] = field(default_factory=list)

    def select_clicks(self, tile_id: str) -> dict[str, str]:
        """Return the class of each nucleus in a tile, by point key."""
        box = parse_tile_id(tile_id)
        return {format_point_key(x, y): name for x, y, name in self.clicks if is_inside_box(box, x, y)}


def read_saved_annotations(path: Path) -> SavedAnnotations:
    """Read a GeoJSON file, which may not exist, with the reader that training uses."""
    return _interpret_annotations(read_single_image_annotations(path)) if path.exists() else SavedAnnotations()


def parse_features(path: Path, features: list[Feature]) -> SavedAnnotations:
    """Return what `read_saved_annotations` would return if `path` held `features`."""
    return _interpret_annotations(read_geojson(path, features)) if features else SavedAnnotations()


def _interpret_annotations(annotations: ImageAnnotations) -> SavedAnnotations:
    clicks, regions = split_clicks_and_regions(annotations)
    points = zip(clicks.points_xy.tolist(), clicks.classes, strict=True)
    saved = SavedAnnotations([(x, y, name) for (x, y), name in points if not is_ignored_class(name)])
    for area in regions.finished:
        left, top, right, bottom = map(round, area.shape.bounds)
        if area.tile:
            saved.is_tile_suggested[area.tile] = area.suggested
        else:
            saved.other_region_boxes.append((left, top, right, bottom))
    return saved


def build_tile_metadata(tile_id: str, is_suggested: bool, is_validation: bool) -> dict[str, str]:
    """Return the metadata of a tile's features. QuPath preserves it, and allows only strings."""
    metadata = {TILE_KEY: tile_id, SUGGESTED_KEY: "true" if is_suggested else "false"}
    if is_validation and not is_suggested:
        metadata[VALIDATION_KEY] = "true"
    return metadata


def add_region(features: list[Feature], metadata: Mapping[str, str]) -> list[Feature]:
    """Return `features` with the polygon that marks a tile as finished."""
    polygon = shapely.geometry.mapping(shapely.box(*parse_tile_id(metadata[TILE_KEY])))
    return [*features, _build_feature(polygon, _REGION_CLASS, _REGION_COLOUR, metadata)]


def remove_region(features: list[Feature], tile_id: str) -> list[Feature]:
    """Return `features` without the polygon that marks a tile as finished."""
    return [feature for feature in features if not _is_tile_feature(feature, tile_id, "Polygon", "MultiPolygon")]


def remove_points(features: list[Feature], point_keys: Collection[str]) -> list[Feature]:
    """Return `features` without the points in the given pixels, and without the features that this empties."""
    remaining_features = []
    for feature in features:
        points = _get_points(feature)
        remaining_points = [point for point in points if format_point_key(*point[:2]) not in point_keys]
        if len(remaining_points) == len(points):
            remaining_features.append(feature)
        elif remaining_points:
            remaining_features.append(_replace_points(feature, remaining_points))
    return remaining_features


def add_points(
    features: list[Feature], points_xy: list[list[float]], class_name: str, colour: Colour, metadata: Mapping[str, str]
) -> list[Feature]:
    """Return `features` with more points in a tile. A tile has one MultiPoint per class, as in QuPath."""
    for index, feature in enumerate(features):
        has_same_class = (get_feature_class(feature.get("properties") or {}) or DEFAULT_CLASS) == class_name
        if has_same_class and _is_tile_feature(feature, metadata[TILE_KEY], "Point", "MultiPoint"):
            extended = _replace_points(feature, [*_get_points(feature), *points_xy])
            return [*features[:index], extended, *features[index + 1 :]]
    geometry = {"type": "MultiPoint", "coordinates": points_xy}
    return [*features, _build_feature(geometry, class_name, colour, metadata)]


def _is_tile_feature(feature: Feature, tile_id: str, *geometry_types: str) -> bool:
    geometry = feature.get("geometry") or {}
    return get_feature_metadata(feature).get(TILE_KEY) == tile_id and geometry.get("type") in geometry_types


def _get_points(feature: Feature) -> list[list[float]]:
    geometry = feature.get("geometry") or {}
    if geometry.get("type") == "Point":
        return [geometry["coordinates"]]
    return list(geometry["coordinates"]) if geometry.get("type") == "MultiPoint" else []


def _replace_points(feature: Feature, points: list[list[float]]) -> Feature:
    return feature | {"geometry": feature["geometry"] | {"type": "MultiPoint", "coordinates": points}}


def _build_feature(geometry: Feature, class_name: str, colour: Colour, metadata: Mapping[str, str]) -> Feature:
    properties: Feature = {"objectType": "annotation", "metadata": dict(metadata)}
    if class_name != DEFAULT_CLASS:
        properties["classification"] = {"name": class_name, "color": list(colour)}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
