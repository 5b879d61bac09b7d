"""The XML of slide viewers: ASAP, and Aperio ImageScope, whose schema HALO shares. Both use full-size pixels."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from dotseg.datamodules.nuclei.clicks.annotations import Area, ImageAnnotations, create_ellipse

# What the viewers call a shape, group or layer that the user has not named.
_DEFAULT_NAME_PATTERN = re.compile(r"None|(Annotation|Annotation Group|Layer) \d+")
# ImageScope numbers its region types, and HALO names them. Arrows and rulers are neither points nor areas.
_POLYGON_TYPES = ("0", "Polygon")
_RECTANGLE_TYPES = ("1", "Rectangle")
_ELLIPSE_TYPES = ("2", "Ellipse")
_POINT_TYPES = ("5", "Pin")


def parse_asap(source: Path, root: Element) -> ImageAnnotations:
    """Parse ASAP's annotations. A group is a class; a spline is read as the polygon of its control points."""
    points_xy, classes, areas = [], [], []
    for annotation in root.iterfind("Annotations/Annotation"):
        coordinates = sorted(annotation.iter("Coordinate"), key=lambda element: int(element.get("Order", 0)))
        vertices_xy = _parse_vertices(coordinates)
        annotation_type = annotation.get("Type", "").lower()
        label = _get_name(annotation, "PartOfGroup")
        if annotation_type in ("dot", "pointset"):
            points_xy += list(vertices_xy)
            classes += [label] * len(vertices_xy)
        elif annotation_type in ("polygon", "rectangle", "spline") and len(vertices_xy) >= 3:
            areas.append(Area(shapely.Polygon(vertices_xy), label, _get_name(annotation, "Name")))
    return replace(ImageAnnotations.from_points(source, points_xy, classes), areas=areas)


def parse_imagescope(source: Path, root: Element) -> ImageAnnotations:
    """Parse ImageScope's or HALO's annotations. A layer is a class; a negative region is a hole within its layer."""
    points_xy, classes, areas = [], [], []
    for layer in root.iterfind("Annotation"):
        label = _get_name(layer, "Name")
        layer_areas, holes = [], []
        for region in layer.iterfind("Regions/Region"):
            vertices_xy = _parse_vertices(region.iterfind("Vertices/*"))
            region_type = region.get("Type", "0")
            if region_type in _POINT_TYPES:
                points_xy += list(vertices_xy)
                classes += [label] * len(vertices_xy)
            elif shape := _build_imagescope_shape(region_type, vertices_xy):
                if region.get("NegativeROA") == "1":
                    holes.append(shape)
                else:
                    layer_areas.append(Area(shape, label, _get_name(region, "Text")))
        areas += [_subtract_holes(area, holes) for area in layer_areas]
    return replace(ImageAnnotations.from_points(source, points_xy, classes), areas=areas)


def _build_imagescope_shape(region_type: str, vertices_xy: np.ndarray) -> shapely.Geometry | None:
    if region_type in (*_POLYGON_TYPES, *_RECTANGLE_TYPES) and len(vertices_xy) >= 3:
        return shapely.make_valid(shapely.Polygon(vertices_xy), method="structure", keep_collapsed=False)
    if len(vertices_xy) < 2:
        return None
    # These are stored as opposite corners of their bounding box.
    low_xy, high_xy = vertices_xy.min(0), vertices_xy.max(0)
    if region_type in _RECTANGLE_TYPES:
        return shapely.box(*low_xy, *high_xy)
    if region_type in _ELLIPSE_TYPES:
        return create_ellipse(*(low_xy + high_xy) / 2, *(high_xy - low_xy) / 2)
    return None


def _subtract_holes(area: Area, holes: Iterable[shapely.Geometry]) -> Area:
    shape = area.shape
    for hole in holes:
        if not hole.contains(area.shape):  # a region within a hole is an island
            shape = shape.difference(hole)
    return replace(area, shape=shape)


def _parse_vertices(elements: Iterable[Element]) -> np.ndarray:
    """Return (N, 2) coordinates. ASAP writes decimal commas under some locales."""
    vertices_xy = np.array([[float(element.attrib[axis].replace(",", ".")) for axis in "XY"] for element in elements])
    if not np.isfinite(vertices_xy).all():
        raise ValueError("it has a vertex that is not finite")
    return vertices_xy.reshape(-1, 2)


def _get_name(element: Element, attribute: str) -> str:
    name = element.get(attribute, "")
    return "" if _DEFAULT_NAME_PATTERN.fullmatch(name) else name
