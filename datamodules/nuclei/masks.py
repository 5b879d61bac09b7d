"""Label images of nuclei. A CSV table of the same name may give each id its class."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.nuclei.instances import Instance, extract_instances
from dotseg.datamodules.directories import check_link_target
from dotseg.datamodules.nuclei.images.raster import check_size
from dotseg.datamodules.nuclei.images.tiffs import get_single_scene, open_tiff_file
from dotseg.datamodules.nuclei.images.truncation import check_file_complete, is_tiff
from dotseg.datamodules.tables import CLASS_COLUMNS, TextTable, normalise_class_name

LABEL_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
_ID_COLUMNS = ("id", "label", "instance", "instance id", "object", "object id", "label id", "nucleus id")
_MIN_COMPONENT_AREA_PX = 10


def read_pixel_values(path: Path) -> np.ndarray:
    """Return an image's stored values, without any colour conversion. A palette image gives its indices."""
    check_link_target(path)
    with wrap_read_errors(path, "an image"):
        check_file_complete(path)
        if is_tiff(path):
            with open_tiff_file(path) as file:
                series = get_single_scene(file, path)
                check_size(path, (series.sizes["height"], series.sizes["width"]))
                return series.asarray()
        with Image.open(path) as image:
            check_size(path, image.size[::-1])
            return np.asarray(image)


def read_labels(path: Path) -> np.ndarray:
    """Return a label image as (H, W) non-negative integers."""
    labels = read_pixel_values(path)
    if labels.ndim != 2:
        raise DotsegError(f"{path}: has shape {labels.shape}; a label image has one channel of ids")
    if labels.min() < 0 or (labels.dtype.kind == "f" and np.any(labels % 1 != 0)):
        raise DotsegError(f"{path}: holds negative or fractional values, which cannot be ids")
    return labels if labels.dtype.kind in "iu" else labels.astype(np.int64)


def read_nuclei(path: Path) -> tuple[list[Instance], tuple[int, ...]]:
    """Return a label image's nuclei in the order of their ids, and its (H, W) shape.

    Raises:
        DotsegError: If it is a binary or semantic mask, or its class table lacks an id.
    """
    labels = read_labels(path)
    nuclei = extract_instances(labels)
    ids = np.unique(labels[labels != 0]).tolist()
    table_path = find_class_table(path)
    classes_by_id = _read_classes_by_id(table_path) if table_path else None
    if classes_by_id is None:
        check_instance_ids(path, nuclei, ids)
        return nuclei, labels.shape
    if missing_ids := [nucleus_id for nucleus_id in ids if nucleus_id not in classes_by_id]:
        raise DotsegError(f"{table_path}: has no row for id {missing_ids[0]} of {path}")
    classes = [classes_by_id[nucleus_id] for nucleus_id in ids]
    return [replace(nucleus, category=name) for nucleus, name in zip(nuclei, classes, strict=True)], labels.shape


def find_class_table(labels_path: Path) -> Path | None:
    """Return the CSV file of the same name as a label image, if there is one."""
    candidates = (labels_path.with_suffix(suffix) for suffix in (".csv", ".CSV"))
    return next((path for path in candidates if path.is_file()), None)


def check_same_size(path: Path, shape: tuple[int, ...], other_path: Path, other_shape: tuple[int, ...]) -> None:
    """Raise DotsegError unless two (H, W, ...) shapes have the same height and width."""
    if shape[:2] != other_shape[:2]:
        raise DotsegError(
            f"{path}: is {shape[1]}x{shape[0]} pixels, but {other_path} is {other_shape[1]}x{other_shape[0]}"
        )


def _read_classes_by_id(path: Path) -> dict[float, str] | None:
    """Return None for a table of something else, such as clicks."""
    table = TextTable(path, [("id", "class"), ("x", "y"), *((name,) for name in _ID_COLUMNS)])
    id_column = table.find_column(_ID_COLUMNS)
    class_column = table.find_column([name for name in CLASS_COLUMNS if name != id_column])
    if not (id_column and class_column):
        return None
    if id_column == "label" and "x" in table.header and not _is_numeric(table.get_strings(id_column)):
        return None
    class_names = [normalise_class_name(text, path) for text in table.get_strings(class_column)]
    return dict(zip(table.parse_numbers(id_column)[:, 0].tolist(), class_names, strict=True))


def _is_numeric(cells: Sequence[str]) -> bool:
    return all(cell.replace(".", "").isdecimal() for cell in cells)


def check_instance_ids(path: Path, nuclei: Sequence[Instance], ids: Sequence[int]) -> None:
    """Reject a binary or semantic mask, in which touching nuclei cannot be separated."""
    component_counts = [_count_separate_components(nucleus) for nucleus in nuclei]
    excess_count = sum(component_counts) - len(nuclei)
    if excess_count >= max(3, 0.1 * len(nuclei)) or (excess_count and len(ids) == 1):
        worst_index = int(np.argmax(component_counts))
        raise DotsegError(
            f"{path}: the value {ids[worst_index]} covers {component_counts[worst_index]} separate nuclei; "
            "give each nucleus a distinct id, and save it with 16 bits"
        )


def _count_separate_components(nucleus: Instance) -> int:
    """Count connected components. A few adjacent ones count as one, as when another nucleus occludes the middle."""
    stats = cv2.connectedComponentsWithStats(nucleus.mask.view(np.uint8))[2][1:]
    stats = stats[stats[:, cv2.CC_STAT_AREA] >= _MIN_COMPONENT_AREA_PX]
    if len(stats) < 2:
        return 1
    median_side_px = np.median(stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(1))
    is_scattered = len(stats) > 3 or max(nucleus.mask.shape) > 3 * median_side_px
    return len(stats) if is_scattered else 1
