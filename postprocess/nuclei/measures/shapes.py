"""Size and shape descriptors in pixels, as scikit-image's `regionprops` defines them."""

from itertools import pairwise

import cv2
import numpy as np

from dotseg.core.nuclei.table import Table
from dotseg.postprocess.nuclei.measures.pixels import PackedPixels

# The length that a border pixel adds, by how many of its side and corner neighbours are on the border too
# (Benkrid et al., 2000).
_PERIMETER_WEIGHTS = np.zeros((5, 5))
_PERIMETER_WEIGHTS[2:4, 0:3] = 1
_PERIMETER_WEIGHTS[0, 2] = _PERIMETER_WEIGHTS[1, 3] = np.sqrt(2)
_PERIMETER_WEIGHTS[1, 1:3] = (1 + np.sqrt(2)) / 2
_EDGE_MIDPOINTS_XY = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)], np.int32)  # of a pixel, in half pixels


def measure_shapes(pixels: PackedPixels) -> Table:
    """Return the columns x, y, perimeter, major_axis, minor_axis, eccentricity and solidity, with a row per nucleus."""
    x = pixels.compute_means(pixels.x)
    y = pixels.compute_means(pixels.y)
    variance_x = pixels.compute_means(pixels.x * pixels.x) - x * x
    variance_y = pixels.compute_means(pixels.y * pixels.y) - y * y
    covariance = pixels.compute_means(pixels.x * pixels.y) - x * y
    # The eigenvalues of the covariance matrix.
    mean_variance = (variance_x + variance_y) / 2
    half_difference = np.hypot((variance_x - variance_y) / 2, covariance)
    major_variance = mean_variance + half_difference
    minor_variance = (mean_variance - half_difference).clip(0)
    variance_ratio = np.divide(minor_variance, major_variance, out=np.ones(len(x)), where=major_variance > 0)

    border = _find_border_pixels(pixels)
    nucleus_indices = np.searchsorted(pixels.start_indices, border, side="right") - 1
    return {
        "x": x + pixels.boxes_xywh[:, 0],
        "y": y + pixels.boxes_xywh[:, 1],
        "perimeter": np.bincount(nucleus_indices, _compute_perimeter_weights(pixels, border), pixels.nucleus_count),
        "major_axis": 4 * np.sqrt(major_variance),
        "minor_axis": 4 * np.sqrt(minor_variance),
        "eccentricity": np.sqrt(1 - variance_ratio),
        "solidity": pixels.areas / _compute_hull_areas(pixels, border, nucleus_indices),
    }


def _find_border_pixels(pixels: PackedPixels) -> np.ndarray:
    """Return the indices of the pixels that have a 4-connected background neighbour."""
    masks = pixels.packed_masks
    index = pixels.flat_indices
    row_length = pixels.row_lengths
    is_interior = masks[index - 1] & masks[index + 1] & masks[index - row_length] & masks[index + row_length]
    return np.flatnonzero(~is_interior)


def _compute_perimeter_weights(pixels: PackedPixels, border_indices: np.ndarray) -> np.ndarray:
    index = pixels.flat_indices[border_indices]
    row_length = pixels.row_lengths[border_indices]
    on_border = np.zeros(len(pixels.packed_masks), np.uint8)
    on_border[index] = 1
    side_offsets = (-1, 1, -row_length, row_length)
    corner_offsets = (-row_length - 1, -row_length + 1, row_length - 1, row_length + 1)
    side_counts = sum(on_border[index + offset] for offset in side_offsets)
    corner_counts = sum(on_border[index + offset] for offset in corner_offsets)
    return _PERIMETER_WEIGHTS[side_counts, corner_counts]


def _compute_hull_areas(pixels: PackedPixels, border_indices: np.ndarray, nucleus_indices: np.ndarray) -> np.ndarray:
    """Count, per nucleus, the pixel centres in or on the convex hull of the midpoints of its pixels' edges."""
    if not pixels.nucleus_count:
        return np.zeros(0)
    # In half pixels, so that all coordinates are integers.
    centres_xy = 2 * np.column_stack([pixels.x[border_indices], pixels.y[border_indices]])
    points_xy = (centres_xy[:, None] + _EDGE_MIDPOINTS_XY).reshape(-1, 2)
    offsets = 4 * np.searchsorted(nucleus_indices, np.arange(pixels.nucleus_count + 1))
    hulls = [cv2.convexHull(points_xy[start:stop])[:, 0] for start, stop in pairwise(offsets.tolist())]

    # One entry per edge. Each leads to the next corner, and a hull's last edge back to its first.
    corners = np.array([len(hull) for hull in hulls])
    x, y = np.concatenate(hulls).T
    next_corner = np.arange(len(x)) + 1
    next_corner[corners.cumsum() - 1] -= corners
    run = x[next_corner] - x
    rise = y[next_corner] - y

    # One entry per row of pixel centres that an edge crosses. Rising edges are a hull's right side.
    first_rows = -(-np.minimum(y, y + rise) // 2)
    crossings = -(-np.maximum(y, y + rise) // 2) - first_rows
    edge = np.repeat(np.arange(len(x)), crossings)
    row = first_rows[edge] + np.arange(len(edge)) - (crossings.cumsum() - crossings)[edge]
    column = (x[edge] * rise[edge] + (2 * row - y[edge]) * run[edge]) / (2 * rise[edge])
    ends = np.where(rise[edge] > 0, np.floor(column) + 1, -np.ceil(column))
    return np.bincount(np.repeat(np.arange(pixels.nucleus_count), corners)[edge], ends, pixels.nucleus_count)
