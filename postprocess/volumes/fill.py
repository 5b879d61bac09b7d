"""A mask from one scan's labelled grid points, without training.

Each class gets logits from its hits and the other points. They are shifted until the mask agrees with the Cavalieri
volume, and corrected locally until every point has its label. The user's corrections are applied last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from dotseg.core.volumes.geometry import Box
from dotseg.core.volumes.grid import UNLABELLED, Grid
from dotseg.postprocess.volumes.cavalieri import ErrorModel, compute_coefficient_of_error
from dotseg.postprocess.volumes.class_logits import ClassPoints, compute_class_logits, select_class_points
from dotseg.postprocess.volumes.clicks import apply_corrections
from dotseg.postprocess.volumes.gaussian_process import convolve_gaussian
from dotseg.postprocess.volumes.metrics import find_class_boxes
from dotseg.postprocess.volumes.soft_mask import SoftMask, encode_uncertainty

_VOLUME_TOLERANCE = 1.0  # in standard errors of the Cavalieri estimate
_POINT_LENGTH = 0.2  # of the offset that makes a point take its label, in grid cells
_POINT_MARGIN = 0.5  # the logit by which a point lies on its side of the boundary
_ADJUSTMENT_ROUND_COUNT = 2

# Each class's last logits, with the points that they were computed from. It serves one scan.
LogitCache = dict[int, tuple[object, np.ndarray]]


@dataclass
class _ClassLogits:
    points: ClassPoints
    logits: np.ndarray  # (x, y, z), of `points.box`


def fill_grid(
    grid: Grid, sequences: Sequence[np.ndarray], prior: SoftMask | None = None, cache: LogitCache | None = None
) -> SoftMask:
    """Compute a mask that has the label of each labelled point and of each correction.

    Args:
        sequences: The scan's (X, Y, Z) intensities, in the axis order of `grid.geometry`.
        prior: A model's mask, with the grid's class numbers. It stands where no point is labelled, and is weighted
            elsewhere by how well it predicts the points.
        cache: Spares repeated calls the classes whose points have not changed. It is updated in place.
    """
    labels = np.zeros(grid.geometry.shape, np.min_scalar_type(max(grid.classes, default=1)), order="F")  # as in a file
    mask = SoftMask.from_labels(labels)
    classes = []
    if grid.labelled_point_count:
        classes = _compute_logits(grid, sequences, prior, {} if cache is None else cache)
    elif prior is not None:
        labels[:] = prior.labels
        mask.uncertainty[:] = prior.uncertainty
    for _ in range(_ADJUSTMENT_ROUND_COUNT):
        for part in classes:
            _shift_to_cavalieri_volume(part, _compute_margins(part, classes), grid)
            _correct_at_points(part, _compute_margins(part, classes), grid.cell_voxels)
    for part in classes:
        margins = _compute_margins(part, classes)
        labels[part.points.box][margins > 0] = part.points.label
        uncertainty = mask.uncertainty[part.points.box]
        np.maximum(uncertainty, encode_uncertainty(special.expit(abs(margins))), out=uncertainty)
    values = grid.concatenate_values()
    is_labelled = values != UNLABELLED
    labels[tuple(grid.compute_point_indices()[is_labelled].T)] = values[is_labelled]  # neighbouring offsets may cancel
    apply_corrections(mask, grid, sequences)
    return mask


def _compute_logits(
    grid: Grid, sequences: Sequence[np.ndarray], prior: SoftMask | None, cache: LogitCache
) -> list[_ClassLogits]:
    prior_boxes = {} if prior is None else find_class_boxes(prior.labels)
    classes = []
    for points in select_class_points(grid, prior_boxes):
        key = points.box, points.labels.tobytes(), points.label in prior_boxes
        if points.label not in cache or cache[points.label][0] != key:
            cache[points.label] = key, compute_class_logits(points, grid, sequences, prior)
        classes.append(_ClassLogits(points, cache[points.label][1].copy()))
    return classes


def _compute_margins(target: _ClassLogits, classes: Sequence[_ClassLogits]) -> np.ndarray:
    """Return the logits of `target` minus the highest of the other classes' and the background's, which is 0."""
    box = target.points.box
    competing_logits = np.zeros_like(target.logits)
    for other in classes:
        other_box = other.points.box
        starts = np.maximum([span.start for span in box], [span.start for span in other_box])
        stops = np.minimum([span.stop for span in box], [span.stop for span in other_box])
        if other is not target and (starts < stops).all():
            overlap = competing_logits[_to_local_box(starts, stops, box)]
            np.maximum(overlap, other.logits[_to_local_box(starts, stops, other_box)], out=overlap)
    return target.logits - competing_logits


def _to_local_box(starts: np.ndarray, stops: np.ndarray, box: Box) -> Box:
    origin = np.array([span.start for span in box])
    return tuple(map(slice, starts - origin, stops - origin))


def _shift_to_cavalieri_volume(target: _ClassLogits, margins: np.ndarray, grid: Grid) -> None:
    """Shift the logits in place, as little as brings the volume within the tolerance. It needs all points labelled."""
    if UNLABELLED in target.points.labels or target.points.label not in target.points.labels:
        return
    hits = np.array([np.count_nonzero(section.values == target.points.label) for section in grid.sections])
    expected_count = hits.sum() * grid.point_ml / grid.geometry.voxel_ml
    tolerance = _VOLUME_TOLERANCE * expected_count * compute_coefficient_of_error(hits, ErrorModel())
    current_count = np.count_nonzero(margins > 0)
    inside_count = round(np.clip(current_count, expected_count - tolerance, expected_count + tolerance))
    if inside_count != current_count:
        rank = max(margins.size - inside_count - 1, 0)
        target.logits -= np.partition(margins.ravel(), rank)[rank]


def _correct_at_points(target: _ClassLogits, margins: np.ndarray, cell_voxels: np.ndarray) -> None:
    """Add a small Gaussian to the logits, in place, at each labelled point that is on the wrong side."""
    is_labelled = target.points.labels != UNLABELLED
    indices = tuple(target.points.indices[is_labelled].T)
    signs = np.where(target.points.labels[is_labelled] == target.points.label, 1, -1)
    offsets = np.zeros_like(target.logits)
    offsets[indices] = signs * np.maximum(_POINT_MARGIN - signs * margins[indices], 0)
    target.logits += convolve_gaussian(offsets, _POINT_LENGTH * cell_voxels)
