"""Decoding the dense detector's output: tiling, peaks of the centre heat map, and an outline at each peak."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from dotseg.core.nuclei.instances import Instance, resolve_overlaps
from dotseg.core.nuclei.outlines import CELL_PX, Outlines, resize_image
from dotseg.postprocess.nuclei.class_features import measure_appearance
from dotseg.postprocess.nuclei.tiling import Window, is_uniform, iterate_tiles, round_scale_for_tiling

_MIN_PEAK_HEIGHT = 0.06
_BORDER_PX = 16  # of white padding, as training crops have at an image's edge
# Both are multiples of every network stride, so that all tiles share one cell grid.
_CORE_PX = 1088
_MARGIN_PX = 64
_OUTLINE_BATCH_SIZE = 128


class OutlinePredictions(NamedTuple):
    """The star-convex outline, its predicted IoU and its class at each of N points."""

    rays_px: np.ndarray  # (N, rays)
    predicted_iou: np.ndarray  # (N,)
    class_indices: np.ndarray  # (N,)
    pooled_features: Sequence[np.ndarray] = ()  # (N, C) of each level of the network, if they are extracted


class TileMaps(NamedTuple):
    """A network's output for one tile."""

    heat_map: np.ndarray  # (h, w), one value per cell: from 0 to 1 at a nucleus's centre
    predict_outlines: Callable[[np.ndarray], OutlinePredictions]  # at (N, 2) float32 points in the tile


TileNetwork = Callable[[np.ndarray], TileMaps]  # of an (H, W, 3) uint8 tile


def detect_at_peaks(network: TileNetwork, image: np.ndarray, scale: float, classes: Sequence[str]) -> list[Instance]:
    """Detect non-overlapping nuclei with raw scores. Uniform tiles are skipped.

    Args:
        image: (H, W, 3) uint8.
        scale: The factor that brings the image's nuclei to the working size.
        classes: The class name of each class index.
    """
    scale = round_scale_for_tiling(scale)
    working = resize_image(image, scale)
    padding = [(_BORDER_PX, _BORDER_PX + -length % 32) for length in working.shape[:2]]
    padded = np.pad(working, [*padding, (0, 0)], constant_values=255)
    batches: list[tuple[np.ndarray, ...]] = []
    for tile, core in iterate_tiles(padded.shape, _CORE_PX, _MARGIN_PX):
        unpadded = tuple(slice(max(span.start - _BORDER_PX, 0), span.stop - _BORDER_PX) for span in tile)
        if not is_uniform(working[unpadded]):
            batches += _decode_core_peaks(network, padded[tile], tile, core)
    if not batches:
        return []
    centres_xy, rays_px, scores, class_indices, *features = map(np.concatenate, zip(*batches, strict=True))
    outlines = Outlines(centres_xy - _BORDER_PX, rays_px).scale_by(1 / scale)
    detections = outlines.to_instances(image.shape, scores, [classes[index] for index in class_indices], *features)
    return resolve_overlaps(detections, image.shape[:2])


def find_peaks_xy(heat_map: np.ndarray) -> np.ndarray:
    """Return the (N, 2) column and row indices of the local maxima of the smoothed (h, w) heat map."""
    smoothed = heat_map + cv2.blur(heat_map, (3, 3), borderType=cv2.BORDER_CONSTANT)
    is_maximum = smoothed == cv2.dilate(smoothed, np.ones((3, 3), np.uint8))
    return np.argwhere(is_maximum & (heat_map > _MIN_PEAK_HEIGHT))[:, ::-1]


def _decode_core_peaks(
    network: TileNetwork, pixels: np.ndarray, tile: Window, core: Window
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield batches of the centres, rays, scores, class indices and, if any, features of the tile's core's peaks."""
    maps = network(pixels)
    origin_xy = np.array([tile[1].start, tile[0].start], np.float32)
    core_start_xy = core[1].start, core[0].start
    core_stop_xy = core[1].stop, core[0].stop
    cells_xy = find_peaks_xy(maps.heat_map)
    positions_xy = cells_xy * CELL_PX + origin_xy
    is_in_core = ((positions_xy >= core_start_xy) & (positions_xy < core_stop_xy)).all(1)
    cells_xy = cells_xy[is_in_core]
    for start in range(0, len(cells_xy), _OUTLINE_BATCH_SIZE):
        batch_xy = cells_xy[start : start + _OUTLINE_BATCH_SIZE]
        centres_xy = (batch_xy * CELL_PX + (CELL_PX - 1) / 2).astype(np.float32)
        predictions = maps.predict_outlines(centres_xy)
        scores = np.sqrt(maps.heat_map[batch_xy[:, 1], batch_xy[:, 0]] * predictions.predicted_iou)
        batch = [centres_xy + origin_xy, predictions.rays_px, scores, predictions.class_indices]
        if predictions.pooled_features:
            appearance = measure_appearance(pixels, centres_xy, predictions.rays_px)
            batch.append(np.hstack([*predictions.pooled_features, appearance], dtype=np.float32))
        yield tuple(batch)
