"""The features on which nuclei are classified. All lengths are in working pixels.

Stored classifiers depend on these definitions, so a change needs a new `LinearClassifier.format`.
"""

from typing import Any

import numpy as np
import scipy

from dotseg.core.nuclei.outlines import DIRECTIONS_XY, RADIUS_PX
from dotseg.core.nuclei.stains import DAB, EOSIN, HAEMATOXYLIN

_POOLING_OFFSETS_XY = np.array([(0, 0), (4, 0), (-4, 0), (0, 4), (0, -4)])
_RAY_FRACTIONS = np.array([0.25, 0.5, 0.75])  # the sampling positions inside a nucleus
_RING_OFFSETS_PX = np.array([3, 6])  # those outside it
_OPTICAL_DENSITIES = -np.log10(np.arange(1, 257, dtype=np.float32) / 256)  # by 8-bit value
# From RGB optical densities to haematoxylin, eosin, DAB and their mean.
_STAIN_MATRIX = np.column_stack([np.linalg.inv([HAEMATOXYLIN, EOSIN, DAB]), np.full(3, 1 / 3)]).astype(np.float32)
_NEIGHBOUR_SIGMA_PX = 4.5 * RADIUS_PX
_NEIGHBOUR_RANGE_PX = 10 * RADIUS_PX  # within the margin of a slide's blocks


def pool_feature_map(feature_map: Any, image_height: int, centres_xy: np.ndarray) -> Any:
    """Average a (C, h, w) array or tensor over the middle of each nucleus, to (N, C).

    Args:
        image_height: Of the image that the map spans.
        centres_xy: (N, 2) pixel indices in that image.
    """
    _, height, width = feature_map.shape
    cells_xy = ((centres_xy[:, None] + _POOLING_OFFSETS_XY + 0.5) * height / image_height).astype(int)
    columns, rows = np.moveaxis(cells_xy.clip(0, (width - 1, height - 1)), -1, 0)
    return feature_map[:, rows, columns].mean(2).T


def measure_appearance(image: np.ndarray, centres_xy: np.ndarray, rays_px: np.ndarray) -> np.ndarray:
    """Measure the shape of N outlines, and the stains in and around them in an (H, W, 3) uint8 image, as (N, 21)."""
    log_rays = np.log(rays_px + 1)
    harmonics = np.abs(np.fft.rfft(log_rays)[:, 2:5]) / len(DIRECTIONS_XY)  # elongation, and then irregularity
    rays_px = rays_px[:, ::2, None]
    inside = _sample_stains(image, centres_xy, rays_px * _RAY_FRACTIONS)
    around = _sample_stains(image, centres_xy, rays_px + _RING_OFFSETS_PX)
    stains = inside.mean(1), inside.std(1), inside.max(1), around.mean(1)
    return np.column_stack([log_rays.mean(1), log_rays.std(1), harmonics, *stains])


def _sample_stains(image: np.ndarray, centres_xy: np.ndarray, radii_px: np.ndarray) -> np.ndarray:
    """Return (N, samples, 4) stain densities at (N, 16, R) distances along every second ray."""
    offsets_xy = (radii_px[..., None] * DIRECTIONS_XY[::2, None]).reshape(len(centres_xy), -1, 2)
    points_xy = np.rint(centres_xy[:, None] + offsets_xy).astype(int).clip(0, np.array(image.shape[1::-1]) - 1)
    return _OPTICAL_DENSITIES[image[points_xy[..., 1], points_xy[..., 0]]] @ _STAIN_MATRIX


def compute_neighbour_weights(centres_xy: np.ndarray, scores: np.ndarray) -> "scipy.sparse.csr_array":
    """Compute the (N, N) weights that average over each nucleus's neighbours, by distance and raw score.

    A row sums to less than 1, and to 0 for an isolated nucleus.
    """
    pairs = scipy.spatial.KDTree(centres_xy).query_pairs(_NEIGHBOUR_RANGE_PX, output_type="ndarray")
    rows, columns = np.concatenate([pairs, pairs[:, ::-1]]).T
    squared_distances = np.square(centres_xy[rows] - centres_xy[columns]).sum(1)
    weights = np.exp(-squared_distances / (2 * _NEIGHBOUR_SIGMA_PX**2)) * np.square(scores[columns])
    weights /= np.bincount(rows, weights, len(scores))[rows] + 0.5
    return scipy.sparse.csr_array((weights, (rows, columns)), shape=(len(scores),) * 2)
