"""COCO files with run-length-encoded (RLE) masks: the interface between labellers and detectors."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import sub
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import open_text_atomically, write_json
from dotseg.core.nuclei.instances import DEFAULT_CLASS, Instance, build_label_image

FORMAT_VERSION = 1
_INFO = {"description": "dotseg instances", "dotseg_format": FORMAT_VERSION}


@dataclass(frozen=True)
class CocoImage:
    """One image of a COCO file, with its instances."""

    file_name: str
    shape_hw: tuple[int, int]
    instances: list[Instance]
    ignore_region: Instance | None = None  # the unannotated pixels, stored as a crowd annotation

    def __str__(self) -> str:
        return self.file_name

    def to_label_image(self) -> np.ndarray:
        """Return the label image, with -1 for the background of `ignore_region`."""
        labels = build_label_image(self.instances, self.shape_hw)
        if self.ignore_region:
            window = labels[self.ignore_region.window]
            window[self.ignore_region.mask & (window == 0)] = -1
        return labels


def encode_rles(instances: Sequence[Instance], shape_hw: Sequence[int]) -> list[dict[str, Any]]:
    """Encode instances as COCO's compressed, column-major RLE, without building a mask of the whole image."""
    if not instances:
        return []
    height, width = map(int, shape_hw)
    # Flattened column by column, with a background pixel above each column and one after the last.
    heights = np.array([len(instance.mask) + 1 for instance in instances])
    starts: np.ndarray = np.r_[0, np.cumsum(heights * [instance.mask.shape[1] for instance in instances] + 1)]
    packed = np.zeros(starts[-1], bool)
    for instance, (start, stop) in zip(instances, pairwise(starts.tolist()), strict=True):
        packed[start : stop - 1].reshape(instance.mask.shape[1], -1)[:, 1:] = instance.mask.T
    transitions = np.flatnonzero(packed[1:] != packed[:-1])
    instance_indices = np.searchsorted(starts, transitions, "right") - 1
    columns, rows = np.divmod(transitions - starts[instance_indices], heights[instance_indices])
    origins = np.array([instance.x * height + instance.y for instance in instances])
    all_edges = origins[instance_indices] + columns * height + rows

    uncompressed: Any = []
    offsets = np.searchsorted(transitions, starts)
    for instance, (start, stop) in zip(instances, pairwise(offsets.tolist()), strict=True):
        edges = all_edges[start:stop]
        if len(instance.mask) == height:  # a run may continue in the next column
            positions, occurrences = np.unique(edges, return_counts=True)
            edges = positions[occurrences == 1]
        stops = [*edges.tolist(), height * width]
        counts = list(map(sub, stops, [0, *stops]))
        uncompressed.append({"size": [height, width], "counts": counts if counts[-1] else counts[:-1]})
    compressed: Any = coco_mask.frPyObjects(uncompressed, height, width)
    return [{"size": [height, width], "counts": rle["counts"].decode("ascii")} for rle in compressed]


def decode_rle(rle: dict[str, Any], score: float = 1.0, category: str = DEFAULT_CLASS) -> Instance:
    """Invert `encode_rles` for one instance. Unlike pycocotools, this builds no mask of the whole image."""
    lengths = _decode_run_lengths(rle["counts"])
    edges = np.cumsum(lengths)[: len(lengths) // 2 * 2].reshape(-1, 2) - (0, 1)  # each run's first and last pixel
    columns, rows = np.divmod(edges, rle["size"][0])
    x = int(columns[0, 0])
    width = int(columns[-1, 1]) - x + 1
    spans_columns = (columns[:, 0] != columns[:, 1]).any()
    y, height = (0, rle["size"][0]) if spans_columns else (int(rows.min()), int(np.ptp(rows)) + 1)
    runs = np.diff(np.r_[0, ((columns - x) * height + rows - y + (0, 1)).ravel(), width * height])
    is_foreground = np.arange(len(runs)) % 2 == 1
    mask = np.repeat(is_foreground, runs).reshape(width, height).T
    return Instance(x, y, mask, score, category)


def _decode_run_lengths(text: str | bytes) -> list[int]:
    """Decode the RLE string: five bits and a continuation flag per character, delta-coded from the fourth run on."""
    lengths: list[int] = []
    value = shift = 0
    for character in text.encode("ascii") if isinstance(text, str) else text:
        bits = character - 48
        value |= (bits & 0b11111) << shift
        shift += 5
        if not bits & 0b100000:
            if bits & 0b10000:
                value -= 1 << shift
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return lengths


def write_coco(path: Path, images: Iterable[CocoImage], classes: Sequence[str] = (DEFAULT_CLASS,)) -> None:
    """Write every image, also those without an instance. Categories match `classes` in any letter case."""
    category_ids = {name.casefold(): number for number, name in enumerate(classes, 1)}
    records: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        height, width = image.shape_hw
        records.append({"id": image_id, "file_name": image.file_name, "height": height, "width": width})
        instances = list(filter(None, [*image.instances, image.ignore_region]))
        for instance, rle in zip(instances, encode_rles(instances, image.shape_hw), strict=True):
            is_crowd = instance is image.ignore_region
            x1, y1, x2, y2 = (round(edge, 2) for edge in instance.evaluation_box_xyxy)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": 1 if is_crowd else category_ids[instance.category.casefold()],
                    "iscrowd": int(is_crowd),
                    "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                    "area": instance.area,
                    "score": instance.score,
                    "segmentation": rle,
                }
            )
    content = {
        "info": _INFO,
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
        "images": records,
        "annotations": annotations,
    }
    write_json(path, content, indent=None)


def merge_coco_files(path: Path, source_paths: Iterable[Path], classes: Iterable[str] = ()) -> None:
    """Concatenate files that `write_coco` wrote, holding one at a time in memory.

    Args:
        classes: The first categories, in order. Any other category of a source follows them.
    """
    categories: dict[str, dict[str, Any]] = {}  # by case-folded name
    images: list[dict[str, Any]] = []
    annotation_count = 0

    def get_category_id(name: str) -> int:
        return int(categories.setdefault(name.casefold(), {"id": len(categories) + 1, "name": name})["id"])

    for name in classes:
        get_category_id(name)
    with open_text_atomically(path) as file:
        file.write(f'{{"info": {json.dumps(_INFO)}, "annotations": [')
        for source_path in source_paths:
            with wrap_read_errors(source_path, "a COCO file of instances"):
                content = json.loads(source_path.read_bytes())
            category_ids = {category["id"]: get_category_id(category["name"]) for category in content["categories"]}
            image_id_offset = len(images)
            images += [image | {"id": image_id_offset + image["id"]} for image in content["images"]]
            separator = ", " if annotation_count and content["annotations"] else ""
            for annotation in content["annotations"]:
                annotation_count += 1
                annotation["id"] = annotation_count
                annotation["image_id"] += image_id_offset
                annotation["category_id"] = category_ids[annotation["category_id"]]
            file.write(separator + json.dumps(content["annotations"])[1:-1])
        file.write(f'], "categories": {json.dumps(list(categories.values()))}, "images": {json.dumps(images)}}}\n')


def read_coco(path: Path) -> dict[str, CocoImage]:
    """Read any COCO instance file, and return its images by file name without the suffix."""
    with wrap_read_errors(path, "a COCO file of instances"):
        content = json.loads(path.read_bytes())
        if content.get("info", {}).get("dotseg_format", FORMAT_VERSION) > FORMAT_VERSION:
            raise DotsegError(f"{path}: was written by a newer dotseg; upgrade to read it")
        names = {category["id"]: str(category["name"]) for category in content["categories"]}
        annotations: dict[object, list[dict[str, Any]]] = {record["id"]: [] for record in content["images"]}
        for record in content["annotations"]:
            annotations[record["image_id"]].append(record)
        images: dict[str, CocoImage] = {}
        for record in content["images"]:
            name = os.path.splitext(record["file_name"])[0]  # noqa: PTH122  (it may be another system's path)
            if name in images:
                raise ValueError(f"it has two images named {name}")
            images[name] = _parse_coco_image(record, annotations[record["id"]], names)
    return images


def _parse_coco_image(
    record: dict[str, Any], annotations: list[dict[str, Any]], category_names: dict[object, str]
) -> CocoImage:
    shape_hw = int(record["height"]), int(record["width"])
    instances = []
    crowds = []
    for annotation in annotations:
        rle = _convert_to_rle(annotation, shape_hw)
        if not coco_mask.area(rle):  # a polygon too thin to cover a pixel
            continue
        if annotation.get("iscrowd"):
            crowds.append(rle)
            continue
        instance = decode_rle(rle, annotation.get("score", 1.0), category_names[annotation["category_id"]])
        x, y, width, height = annotation.get("bbox") or (0, 0, 0, 0)
        instances.append(replace(instance, predicted_box_xyxy=(x, y, x + width, y + height) if width else None))
    ignore_region = decode_rle(coco_mask.merge(crowds)) if crowds else None
    return CocoImage(record["file_name"], shape_hw, instances, ignore_region)


def _convert_to_rle(annotation: dict[str, Any], shape_hw: tuple[int, int]) -> Any:
    """Return an annotation's polygons, uncompressed RLE or compressed RLE as compressed RLE."""
    segmentation = annotation.get("segmentation")
    if not segmentation:
        raise ValueError(f"annotation {annotation.get('id')} has no segmentation, and boxes alone are not enough")
    if isinstance(segmentation, list):
        # The padding keeps pycocotools from reading a ring of four numbers as a box.
        rings = [ring + ring[:2] * 2 for ring in segmentation]
        return coco_mask.merge(coco_mask.frPyObjects(rings, *shape_hw))
    if tuple(segmentation["size"]) != shape_hw:
        raise ValueError(f"the mask of annotation {annotation.get('id')} has another size than its image")
    is_uncompressed = isinstance(segmentation["counts"], list)
    return coco_mask.frPyObjects(segmentation, *shape_hw) if is_uncompressed else segmentation
