"""XML annotation files: detection of their format, and the parsers of CVAT's and ImageJ Cell Counter's."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import shapely
from shapely.affinity import rotate

from dotseg.datamodules.nuclei.clicks.annotations import (
    PIXEL_CENTRE_OFFSET,
    UNNAMED_IMAGE,
    Area,
    ImageAnnotations,
    check_single_plane,
    create_ellipse,
)
from dotseg.datamodules.nuclei.clicks.archives import AnnotationFile
from dotseg.datamodules.nuclei.clicks.slide_viewers import parse_asap, parse_imagescope

_CVAT_AREA_TAGS = ("polygon", "box", "ellipse")


def parse_xml(file: AnnotationFile) -> dict[str, ImageAnnotations]:
    """Parse a file of CVAT, Cell Counter, ASAP, ImageScope or HALO into annotations by image name."""
    root = ElementTree.fromstring(file.content)
    if root.tag == "CellCounter_Marker_File":
        return {root.findtext(".//Image_Filename") or UNNAMED_IMAGE: _parse_cell_counter(file.source, root)}
    if root.tag == "annotations" and root.find("image") is not None:
        # An export lists every image of its task, so one without a shape or tag may not have been annotated yet.
        images = [image for image in root.findall("image") if len(image)]
        return {image.attrib["name"]: _parse_cvat_image(file.source, image) for image in images}
    if root.tag == "ASAP_Annotations":
        return {UNNAMED_IMAGE: parse_asap(file.source, root)}
    if root.tag == "Annotations":
        return {UNNAMED_IMAGE: parse_imagescope(file.source, root)}
    raise ValueError("it is not the XML of 'CVAT for images', Cell Counter, ASAP, ImageScope or HALO")


def _parse_cell_counter(source: Path, root: Element) -> ImageAnnotations:
    points_xy, classes, planes = [], [], []
    for marker_type in root.iter("Marker_Type"):
        for marker in marker_type.findall("Marker"):
            points_xy.append([float(marker.findtext(tag, "")) for tag in ("MarkerX", "MarkerY")])
            classes.append(marker_type.findtext("Name") or marker_type.findtext("Type", ""))
            planes.append(marker.findtext("MarkerZ", ""))
    check_single_plane(source, planes)
    return ImageAnnotations.from_points(source, points_xy, classes, PIXEL_CENTRE_OFFSET)


def _parse_cvat_image(source: Path, image: Element) -> ImageAnnotations:
    if image.find("mask") is not None:
        raise ValueError("it has painted masks; mark finished regions with polygons or rectangles")
    points_xy, classes = [], []
    for shape in image.iter("points"):
        if shape.get("outside") != "1":
            vertices_xy = _parse_cvat_vertices(shape)
            points_xy += vertices_xy
            classes += [shape.get("label", "")] * len(vertices_xy)
    areas = [Area(_parse_cvat_shape(shape), shape.get("label", "")) for shape in image if shape.tag in _CVAT_AREA_TAGS]
    size_xy = (int(image.attrib["width"]), int(image.attrib["height"]))
    return replace(ImageAnnotations.from_points(source, points_xy, classes), areas=areas, size_xy=size_xy)


def _parse_cvat_vertices(shape: Element) -> list[list[float]]:
    return [[float(value) for value in vertex.split(",")] for vertex in shape.attrib["points"].split(";")]


def _parse_cvat_shape(shape: Element) -> shapely.Geometry:
    if shape.tag == "polygon":
        return shapely.Polygon(_parse_cvat_vertices(shape))
    if shape.tag == "box":
        unrotated = shapely.box(*(float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")))
    else:
        unrotated = create_ellipse(*(float(shape.attrib[key]) for key in ("cx", "cy", "rx", "ry")))
    return rotate(unrotated, float(shape.get("rotation", 0)))
