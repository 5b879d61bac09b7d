"""Drawing functions that the figures of nuclei and of volumes share."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from dotseg.core.colours import HIGHLIGHT_COLOUR
from dotseg.core.files import write_atomically


class ErrorPoints(NamedTuple):
    """The positions of an image's detection errors. Each array is (N, 2), in pixels."""

    false_negatives_xy: np.ndarray
    false_positives_xy: np.ndarray
    misclassified_xy: np.ndarray


def save_image(path: Path, image: np.ndarray) -> None:
    """Write an (H, W, 3) uint8 image atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as temporary_path:
        Image.fromarray(image).save(temporary_path, quality=92, subsampling=0)


def find_inner_boundaries(labels: np.ndarray) -> np.ndarray:
    """Return the (H, W) mask of foreground pixels that have a 4-connected neighbour with another label."""
    is_boundary = np.zeros(labels.shape, bool)
    for first, second in ((np.s_[1:, :], np.s_[:-1, :]), (np.s_[:, 1:], np.s_[:, :-1])):
        differs = labels[first] != labels[second]
        is_boundary[first] |= differs
        is_boundary[second] |= differs
    return np.asarray(is_boundary & (labels > 0))


def draw_error_markers(image: np.ndarray, error_points: ErrorPoints, radius_px: float) -> None:
    """Draw in place an open shape around each error, which leaves a disc of `radius_px` uncovered.

    A false negative gets a circle, a false positive a triangle, and a misclassified point a square.
    """
    for points_xy, corner_count in zip(error_points, (32, 3, 4), strict=True):
        angles = np.pi * (2 * np.arange(corner_count) + 1) / corner_count
        corners_xy = np.column_stack([np.sin(angles), np.cos(angles)]) * (radius_px + 3) / np.cos(np.pi / corner_count)
        polygons = list(np.rint(points_xy[:, None] + corners_xy).astype(np.int32))
        draw_highlighted_polygons(image, polygons)


def draw_highlighted_polygons(image: np.ndarray, polygons_xy: Sequence[np.ndarray]) -> None:
    """Draw in place closed (N, 2) int32 polygons in `HIGHLIGHT_COLOUR`, with a black edge."""
    for colour, thickness in (((0, 0, 0), 2), (HIGHLIGHT_COLOUR, 1)):
        cv2.polylines(image, polygons_xy, True, colour, thickness, cv2.LINE_AA)


def draw_text(image: np.ndarray, text: str, origin_xy: Sequence[int], scale: float = 0.5) -> None:
    """Draw in place white ASCII text on a black box. `origin_xy` is the left end of its baseline."""
    x, y = origin_xy
    (width, height), descent = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
    cv2.rectangle(image, (x - 2, y - height - 2), (x + width + 2, y + descent), (0, 0, 0), cv2.FILLED)
    cv2.putText(image, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), 1, cv2.LINE_AA)
