"""Sliding-window inference: running a model on overlapping tiles of an image, and merging the results."""

from collections.abc import Callable, Iterator
from itertools import compress, pairwise, product

import cv2
import numpy as np

from dotseg.core.nuclei.instances import Instance, compute_sparse_box_iou, stack_boxes_xyxy

Window = tuple[slice, slice]

_CENTRE_TOLERANCE_PX = 8  # two tiles may disagree by this much on a nucleus's centre without losing it
_DUPLICATE_IOU = 0.4
_MAX_UNIFORM_RANGE = 10  # of 255


def round_scale_for_tiling(scale: float) -> float:
    """Round `scale` to a multiple of 1/64, so that block offsets of 2,048 px map to multiples of 32 px."""
    return max(round(64 * scale), 1) / 64


def iterate_tiles(shape_hw: tuple[int, ...], core_px: int, margin_px: int) -> Iterator[tuple[Window, Window]]:
    """Yield (tile, core) windows in row-major order. The cores partition the image; tiles add the margin."""
    row_spans = _split_axis(shape_hw[0], core_px, margin_px)
    column_spans = _split_axis(shape_hw[1], core_px, margin_px)
    for (rows, core_rows), (columns, core_columns) in product(row_spans, column_spans):
        yield (rows, columns), (core_rows, core_columns)


def _split_axis(length: int, core_px: int, margin_px: int) -> list[tuple[slice, slice]]:
    """Return the (tile, core) slices along one axis."""
    boundaries = [0, *range(core_px + margin_px, length - margin_px, core_px), length]
    return [
        (slice(max(start - margin_px, 0), min(stop + margin_px, length)), slice(start, stop))
        for start, stop in pairwise(boundaries)
    ]


def get_relative_window(inner: Window, outer: Window) -> Window:
    """Return `inner` in the coordinates of `outer`."""
    rows, columns = inner
    top = outer[0].start
    left = outer[1].start
    return slice(rows.start - top, rows.stop - top), slice(columns.start - left, columns.stop - left)


def map_in_tiles(
    model: Callable[[np.ndarray], np.ndarray], image: np.ndarray, core_px: int = 384, margin_px: int = 64
) -> np.ndarray:
    """Apply `model`, which maps a tile to one value per pixel, and return the (H, W) float32 result."""
    result = np.empty(image.shape[:2], np.float32)
    for tile, core in iterate_tiles(image.shape, core_px, margin_px):
        result[core] = model(image[tile])[get_relative_window(core, tile)]
    return result


def detect_in_tiles(
    model: Callable[[np.ndarray], list[Instance]], image: np.ndarray, core_px: int = 288, margin_px: int = 48
) -> list[Instance]:
    """Detect each nucleus in the tile whose core contains its centre. One narrower than two margins is never cut."""
    detections: list[Instance] = []
    tile_indices: list[int] = []
    for tile_index, (tile, core) in enumerate(iterate_tiles(image.shape, core_px, margin_px)):
        for instance in model(image[tile]):
            translated = instance.translate_by(tile[1].start, tile[0].start)
            if is_centred_in(translated, core):
                detections.append(translated)
                tile_indices.append(tile_index)
    return _remove_duplicates(detections, np.array(tile_indices, int))


def is_centred_in(instance: Instance, core: Window, tolerance_px: int = _CENTRE_TOLERANCE_PX) -> bool:
    """Return whether the centre of the instance's box lies in `core`, enlarged by `tolerance_px`."""
    x1, y1, x2, y2 = instance.box_xyxy
    rows, columns = core
    is_within_columns = columns.start - tolerance_px <= (x1 + x2) / 2 < columns.stop + tolerance_px
    is_within_rows = rows.start - tolerance_px <= (y1 + y2) / 2 < rows.stop + tolerance_px
    return bool(is_within_columns and is_within_rows)


def is_uniform(image: np.ndarray, cell_px: int = 4) -> bool:
    """Return whether a uint8 image has one colour after averaging over cells of `cell_px`, as empty glass has."""
    size_xy = [max(length // cell_px, 1) for length in image.shape[1::-1]]
    channels = cv2.split(cv2.resize(image, size_xy, interpolation=cv2.INTER_AREA))
    return all(np.ptp(channel) <= _MAX_UNIFORM_RANGE for channel in channels)


def _remove_duplicates(detections: list[Instance], tile_indices: np.ndarray) -> list[Instance]:
    """Apply non-maximum suppression by mask IoU between detections of different tiles."""
    boxes = stack_boxes_xyxy(detections)
    rank = np.argsort([-instance.score for instance in detections], kind="stable").argsort()
    better, worse, _ = compute_sparse_box_iou(boxes, boxes)
    conflicts = np.flatnonzero((tile_indices[better] != tile_indices[worse]) & (rank[better] < rank[worse]))
    keep = np.ones(len(detections), bool)
    for pair in conflicts[np.argsort(rank[better[conflicts]])]:
        if keep[better[pair]] and detections[better[pair]].compute_iou(detections[worse[pair]]) > _DUPLICATE_IOU:
            keep[worse[pair]] = False
    return list(compress(detections, keep))
