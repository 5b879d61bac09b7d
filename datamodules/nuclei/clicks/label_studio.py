"""Label Studio's full JSON export, whose coordinates are percentages of the image's size."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import shapely
from shapely.affinity import rotate

from dotseg.datamodules.nuclei.clicks.annotations import Area, ImageAnnotations, create_ellipse

_Result = dict[str, Any]


def parse_label_studio(source: Path, tasks: list[dict[str, Any]]) -> dict[str, ImageAnnotations]:
    """Return annotations by image name. Of several for one image, the ground truth is used, or else the last."""
    annotations_by_image = {}
    for task in tasks:
        submitted = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        if not submitted:
            continue
        selected = max(reversed(submitted), key=lambda annotation: bool(annotation.get("ground_truth")))
        image_name = unquote(task["data"].get("image") or task.get("file_upload") or next(iter(task["data"].values())))
        if image_name in annotations_by_image:
            raise ValueError(f"it has two tasks for {image_name}")
        annotations_by_image[image_name] = _parse_results(source, selected["result"])
    return annotations_by_image


def _parse_results(source: Path, results: list[_Result]) -> ImageAnnotations:
    # A shape's class is in its result, or in another result with the same id.
    labels_by_id = {result["id"]: _get_label(result) for result in results if "id" in result and _get_label(result)}
    points_xy, classes, areas = [], [], []
    size_xy = None
    for result in results:
        kind = result["type"].removesuffix("labels")
        if kind in ("brush", "bitmask"):
            raise ValueError("it has brush strokes; mark finished regions with polygons or rectangles")
        if kind not in ("keypoint", "polygon", "rectangle", "ellipse"):
            continue
        label = _get_label(result) or labels_by_id.get(result.get("id"), "")
        value = result["value"]
        size_xy = (result["original_width"], result["original_height"])
        px_per_percent = np.divide(size_xy, 100)
        if kind == "keypoint":
            # Rounded, since an integer coordinate does not survive the conversion to a percentage exactly.
            points_xy.append(np.round(px_per_percent * (value["x"], value["y"]), 6))
            classes.append(label)
        else:
            areas.append(Area(_build_shape(kind, value, px_per_percent), label))
    return replace(ImageAnnotations.from_points(source, points_xy, classes), areas=areas, size_xy=size_xy)


def _get_label(result: _Result) -> str:
    is_label = result["type"].endswith("labels") or result["type"] == "choices"
    return next(iter(result["value"].get(result["type"]) or ()), "") if is_label else ""


def _build_shape(kind: str, value: dict[str, Any], px_per_percent: np.ndarray) -> shapely.Geometry:
    if kind == "polygon":
        return shapely.Polygon(px_per_percent * value["points"])
    x, y = px_per_percent * (value["x"], value["y"])
    if kind == "ellipse":
        unrotated = create_ellipse(x, y, *px_per_percent * (value["radiusX"], value["radiusY"]))
    else:
        width, height = px_per_percent * (value["width"], value["height"])
        unrotated = shapely.box(x, y, x + width, y + height)
    return rotate(unrotated, value.get("rotation", 0), origin=(x, y))
