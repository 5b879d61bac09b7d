"""JSON annotation files: detection of their format, and the parser of COCO keypoints."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.datamodules.nuclei.clicks.annotations import PIXEL_CENTRE_OFFSET, UNNAMED_IMAGE, ImageAnnotations
from dotseg.datamodules.nuclei.clicks.archives import AnnotationFile
from dotseg.datamodules.nuclei.clicks.geojson import list_top_level_items, read_geojson
from dotseg.datamodules.nuclei.clicks.label_studio import parse_label_studio

_GEOJSON_KEYS = {"geometry", "coordinates", "geometries", "childObjects", "properties"}


def parse_json(file: AnnotationFile) -> dict[str, ImageAnnotations]:
    """Parse GeoJSON, COCO keypoints or a Label Studio export into annotations by image name."""
    content = json.loads(file.content)
    items = list_top_level_items(content)
    if items and "images" in items[0]:
        return _parse_coco_keypoints(file.source, content)
    if items and "annotations" in items[0]:
        return parse_label_studio(file.source, items)
    if items and not _GEOJSON_KEYS & set(items[0]):
        raise ValueError("it is not GeoJSON, COCO or Label Studio's full JSON export")
    return {UNNAMED_IMAGE: read_geojson(file.source, items)}


def _parse_coco_keypoints(source: Path, content: dict[str, Any]) -> dict[str, ImageAnnotations]:
    if content["annotations"] and not any("keypoints" in annotation for annotation in content["annotations"]):
        raise ValueError("it is a COCO file without keypoints; to train from its outlines, pass it as --coco")
    class_names = {category["id"]: category["name"] for category in content.get("categories", ())}
    points_xy = defaultdict(list)
    classes = defaultdict(list)
    for annotation in content["annotations"]:
        for x, y, is_labelled in np.reshape(annotation.get("keypoints", ()), (-1, 3)):
            if is_labelled:
                points_xy[annotation["image_id"]].append((x, y))
                classes[annotation["image_id"]].append(class_names.get(annotation.get("category_id"), ""))

    annotations_by_image = {}
    # An export lists every image of its task, so one without a point may not have been annotated yet.
    for image in (image for image in content["images"] if image["id"] in points_xy):
        points = ImageAnnotations.from_points(source, points_xy[image["id"]], classes[image["id"]], PIXEL_CENTRE_OFFSET)
        size_xy = (image["width"], image["height"]) if image.get("width") else None
        annotations_by_image[image["file_name"]] = replace(points, size_xy=size_xy)
    return annotations_by_image
