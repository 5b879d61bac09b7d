"""Running a detector on a few small windows of an image, to estimate the nucleus size or to check recall."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from dotseg.core.nuclei.instances import Instance, compute_centroids
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.inference.nuclei.detectors import Detector
from dotseg.postprocess.nuclei.tiling import Window

PROBE_PX = 224  # the side of a probe window, in working pixels
_MIN_SCALE_PROBE_SCORE, _MIN_CONFIDENT_SCORE = 0.45, 0.62  # on the starter's raw scores
_MIN_SCALE, _MAX_SCALE = 0.15, 4.0  # for an image without a pixel size
_MIN_RADIUS_UM, _TYPICAL_RADIUS_UM, _MAX_RADIUS_UM = 1.8, 3.2, 9.0  # of an image's median nucleus


class WindowReader(Protocol):
    """An image that can be read one window at a time."""

    shape_hw: tuple[int, int]

    def read(self, window: Window) -> np.ndarray:
        """Return the (h, w, 3) uint8 pixels of `window`."""
        ...


class _ProbeResult(NamedTuple):
    coverage: float  # the fraction of the probe windows that confident nuclei cover, weighted by score
    scale: float  # the factor that brings their median radius to the working size


def compute_probe_windows(shape_hw: Sequence[int], centres_xy: np.ndarray, scale: float) -> list[Window]:
    """Compute distinct windows around (N, 2) centres, inside the image, that `scale` enlarges to `PROBE_PX`."""
    size_xy = np.array(shape_hw[1::-1])
    sides_xy = np.minimum(round(PROBE_PX / scale), size_xy)
    corners_xy = np.clip(centres_xy - sides_xy / 2, 0, size_xy - sides_xy).astype(int)
    return [np.s_[y : y + sides_xy[1], x : x + sides_xy[0]] for x, y in np.unique(corners_xy, axis=0).tolist()]


def estimate_scale(reader: WindowReader, centres_xy: np.ndarray, detector: Detector, um_per_px: float | None) -> float:
    """Estimate the factor that brings the image's median nucleus to the working size.

    Args:
        centres_xy: (N, 2) centres of the probe windows.
        detector: One whose `scale` is 1, such as the starter's.
        um_per_px: If known, it gives the initial estimate and bounds the result to plausible nucleus sizes.
    """
    if um_per_px:
        radii_um = _MAX_RADIUS_UM, _TYPICAL_RADIUS_UM, _MIN_RADIUS_UM
        min_scale, default_scale, max_scale = (RADIUS_PX * um_per_px / radius_um for radius_um in radii_um)
        initial_scales = [default_scale]
    else:
        min_scale, default_scale, max_scale = _MIN_SCALE, 1.0, _MAX_SCALE
        initial_scales = [1.0, 0.5, 2.0]

    @cache
    def run_probe(scale: float) -> _ProbeResult:
        result = _probe_at_scale(reader, centres_xy, detector, scale)
        if result is None:
            return _ProbeResult(0.0, default_scale)
        return _ProbeResult(result.coverage, float(np.clip(result.scale, min_scale, max_scale)))

    def get_coverage(scale: float) -> float:
        return run_probe(scale).coverage

    best_scale = max(initial_scales, key=get_coverage)
    if not um_per_px and best_scale == min(initial_scales):  # the nuclei may be larger still, as at 63x
        best_scale = max(best_scale, best_scale / 2, key=get_coverage)
    first_estimate = run_probe(best_scale).scale
    return run_probe(first_estimate).scale  # outlines are biased towards the working size, so one step is not enough


def _probe_at_scale(
    reader: WindowReader, centres_xy: np.ndarray, detector: Detector, scale: float
) -> _ProbeResult | None:
    """Detect in the probe windows at one scale. Returns None if there is no confident detection."""
    patches = [reader.read(window) for window in compute_probe_windows(reader.shape_hw, centres_xy, scale)]
    detections = [nucleus for patch in patches for nucleus in detector.detect(patch, scale)]
    confident = [nucleus for nucleus in detections if nucleus.score >= _MIN_SCALE_PROBE_SCORE]
    if not confident:
        return None
    areas_px = np.array([nucleus.area for nucleus in confident], float)
    scores = np.array([nucleus.score for nucleus in confident])
    coverage = areas_px @ scores**4 / sum(patch[..., 0].size for patch in patches)
    median_radius_px = np.sqrt(np.median(areas_px) / np.pi)
    return _ProbeResult(coverage, RADIUS_PX / median_radius_px)


def detect_confident_nuclei_xy(
    read_window: Callable[[Window], np.ndarray], windows: Sequence[Window], scale: float, detector: Detector
) -> np.ndarray:
    """Return the (N, 2) image coordinates of high-scoring nuclei that no window's edge truncates.

    Args:
        scale: The factor that brings the image's nuclei to the working size.
        detector: The starter's, for which the score threshold was chosen.
    """
    centroids_xy = [np.empty((0, 2))]
    for rows, columns in windows:
        patch = read_window((rows, columns))
        confident = [
            nucleus
            for nucleus in detector.detect(patch, scale)
            if nucleus.score >= _MIN_CONFIDENT_SCORE and _is_inside_window(nucleus, patch.shape)
        ]
        centroids_xy.append(compute_centroids(confident) + np.array([columns.start, rows.start]))
    return np.concatenate(centroids_xy)


def _is_inside_window(nucleus: Instance, shape_hw: Sequence[int]) -> bool:
    left, top, right, bottom = nucleus.box_xyxy
    return left > 0 and top > 0 and right < shape_hw[1] and bottom < shape_hw[0]


def is_inside_any_box(points_xy: np.ndarray, boxes_xywh: np.ndarray) -> np.ndarray:
    """Return, for each of (N, 2) points, whether it lies in at least one of (M, 4) boxes."""
    offsets_xy = points_xy[:, None] - boxes_xywh[:, :2]
    is_inside = ((offsets_xy >= 0) & (offsets_xy < boxes_xywh[:, 2:])).all(2)
    return np.asarray(is_inside.any(1))
