"""The Voronoi diagram of clicks, computed on the pixel grid so that no click layout is degenerate."""

import math

import numpy as np
import scipy

from dotseg.postprocess.nuclei.tiling import Window, get_relative_window, iterate_tiles

_CORE_PX = 640  # the distance transform takes three times as long per pixel once it exceeds the CPU cache
_PROBE_STEP_PX = 16


def compute_voronoi_edges(points_xy: np.ndarray, shape_hw: tuple[int, ...]) -> np.ndarray:
    """Return the (H, W) mask of one-pixel boundaries between the Voronoi cells of (N, 2) pixel indices."""
    cells = find_nearest_clicks(points_xy, shape_hw)
    edges = np.zeros(shape_hw, bool)
    edges[1:] = cells[1:] != cells[:-1]
    edges[:, 1:] |= cells[:, 1:] != cells[:, :-1]
    return edges


def find_nearest_clicks(points_xy: np.ndarray, shape_hw: tuple[int, ...]) -> np.ndarray:
    """Return, for each pixel, the flat index (row * W + column) of its nearest click, as an (H, W) array."""
    width = shape_hw[1]
    background = np.ones(shape_hw, bool)
    background[points_xy[:, 1], points_xy[:, 0]] = False
    nearest = np.empty(shape_hw, np.int32)
    for window, core in _compute_search_windows(points_xy, shape_hw):
        indices = scipy.ndimage.distance_transform_edt(background[window], return_distances=False, return_indices=True)
        rows, columns = indices[:, *get_relative_window(core, window)]
        window_offset = window[0].start * width + window[1].start
        nearest[core] = rows * width + columns + window_offset
    return nearest


def _compute_search_windows(points_xy: np.ndarray, shape_hw: tuple[int, ...]) -> list[tuple[Window, Window]]:
    """Return (window, core) pairs. The cores partition the image; a window has its core's nearest clicks."""
    whole = np.s_[0 : shape_hw[0], 0 : shape_hw[1]]
    if max(shape_hw) <= _CORE_PX:
        return [(whole, whole)]
    click_tree = scipy.spatial.KDTree(points_xy[:, ::-1])
    windows = []
    for _, core in iterate_tiles(shape_hw, _CORE_PX, 0):
        probes_yx = np.mgrid[tuple(slice(span.start, span.stop, _PROBE_STEP_PX) for span in core)].reshape(2, -1).T
        distances_px, _ = click_tree.query(probes_yx)
        margin_px = math.ceil(distances_px.max() + math.sqrt(2) * _PROBE_STEP_PX)
        rows, columns = (
            slice(max(span.start - margin_px, 0), min(span.stop + margin_px, length))
            for span, length in zip(core, shape_hw, strict=True)
        )
        windows.append(((rows, columns), core))
    pixel_count = sum((rows.stop - rows.start) * (columns.stop - columns.start) for (rows, columns), _ in windows)
    # With sparse clicks the windows overlap so much that one transform of the whole image is faster.
    return windows if pixel_count < 2 * math.prod(shape_hw) else [(whole, whole)]
