"""The hot spot of an image: the circular field, centred on a nucleus, that has the most target nuclei."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

_CENTRES_PER_FIELD = 4  # in the coarse search
_REFINED_CENTRE_COUNT = 12
_MAX_EXHAUSTIVE_PAIRS = 2_000_000  # of a centre and a nucleus in its field
_MAX_BATCH_PAIRS = 2_000_000


class HotSpot(NamedTuple):
    """A field, with the numbers of all nuclei and of target nuclei whose centroids lie in it."""

    centre_xy: np.ndarray
    radius_px: float
    nucleus_count: int
    target_count: int


def find_hot_spot_of_count(centroids_xy: np.ndarray, is_target: np.ndarray, nucleus_count: int) -> HotSpot | None:
    """Find the `nucleus_count` nearest neighbours with the most targets. Ties go to the smaller field.

    Args:
        centroids_xy: (N, 2).
        is_target: (N,) boolean.

    Returns:
        None if there are fewer nuclei than `nucleus_count`.
    """
    if len(centroids_xy) < nucleus_count:
        return None
    tree = scipy.spatial.KDTree(centroids_xy, balanced_tree=False)

    def measure_fields(centre_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances, neighbours = tree.query(centroids_xy[centre_indices], range(1, nucleus_count + 1))
        return is_target[neighbours].sum(1), distances[:, -1]

    def score_fields(centre_indices: np.ndarray) -> np.ndarray:
        batches = np.array_split(centre_indices, 1 + len(centre_indices) * nucleus_count // _MAX_BATCH_PAIRS)
        return np.concatenate([counts + 1 / (2 + radii) for counts, radii in map(measure_fields, batches)])

    best_index = _search_centres(tree, score_fields, nucleus_count)
    (target_count,), (radius_px,) = measure_fields(np.array([best_index]))
    return HotSpot(centroids_xy[best_index], float(radius_px), nucleus_count, int(target_count))


def find_hot_spot_of_radius(centroids_xy: np.ndarray, is_target: np.ndarray, radius_px: float) -> HotSpot | None:
    """Find the field of `radius_px` with the most targets, or None if there is no nucleus."""
    if not len(centroids_xy):
        return None
    tree = scipy.spatial.KDTree(centroids_xy, balanced_tree=False)
    target_tree = scipy.spatial.KDTree(centroids_xy[is_target], balanced_tree=False)

    def count_targets(centre_indices: np.ndarray) -> np.ndarray:
        return np.asarray(target_tree.query_ball_point(centroids_xy[centre_indices], radius_px, return_length=True))

    sample_xy = centroids_xy[:: 1 + len(centroids_xy) // 200]
    typical_count = int(np.median(tree.query_ball_point(sample_xy, radius_px, return_length=True)))
    best_index = _search_centres(tree, count_targets, typical_count)
    is_inside = np.linalg.norm(centroids_xy - centroids_xy[best_index], axis=1) <= radius_px
    return HotSpot(centroids_xy[best_index], radius_px, int(is_inside.sum()), int(is_target[is_inside].sum()))


def _search_centres(
    tree: "scipy.spatial.KDTree", score_fields: Callable[[np.ndarray], np.ndarray], field_nucleus_count: int
) -> int:
    """Return the index of the best centre: of all nuclei if that is cheap, and otherwise by a coarse-to-fine search."""
    is_cheap = tree.n * field_nucleus_count <= _MAX_EXHAUSTIVE_PAIRS
    stride = 1 if is_cheap else max(field_nucleus_count // _CENTRES_PER_FIELD, 1)
    tree_ranks = np.argsort(tree.indices)  # neighbours are adjacent in the tree, so a stride thins them evenly
    centre_indices = tree.indices[::stride]
    while stride > 1:
        best_indices = centre_indices[np.argsort(-score_fields(centre_indices), kind="stable")[:_REFINED_CENTRE_COUNT]]
        neighbours = tree.query(tree.data[best_indices], min(4 * stride, tree.n))[1].ravel()
        stride = max(stride // 8, 1)
        centre_indices = np.union1d(best_indices, neighbours[tree_ranks[neighbours] % stride == 0])
    return int(centre_indices[score_fields(centre_indices).argmax()])
