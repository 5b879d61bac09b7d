"""One class's logits in a box around it: from the points and the scan, and from a model's prediction, if any."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dotseg.core.volumes.geometry import Box
from dotseg.core.volumes.grid import UNLABELLED, Grid
from dotseg.postprocess.volumes.gaussian_process import convolve_gaussian
from dotseg.postprocess.volumes.point_regression import regress_organ_fractions
from dotseg.postprocess.volumes.resampling import resample_indices, resample_volume
from dotseg.postprocess.volumes.soft_mask import SoftMask, compute_log_odds, decode_probabilities

# Lengths are in grid cells. All values were chosen on training scans.
_BOX_MARGIN = 1.8
_MAX_POINT_COUNT = 20_000  # of one class; a denser grid is subsampled, and still obeyed at every point
_MAX_CELL_VOXELS = 7  # along an axis; a finer scan is downsampled
_BOUNDARY_FRACTION = 0.42  # below a half, as regression shrinks towards the background
_LOGIT_SLOPE = 12
_COVERAGE_LENGTH = 0.4


class ClassPoints(NamedTuple):
    """The grid points in a box around the class `label`."""

    label: int
    box: Box
    indices: np.ndarray  # (N, 3) voxel indices in the box
    labels: np.ndarray  # (N,) `UNLABELLED`, `MISS` or class numbers


def select_class_points(grid: Grid, prior_boxes: Mapping[int, Box]) -> Iterator[ClassPoints]:
    """Yield the classes that have a hit. While points are unlabelled, the prior's classes and extents count too."""
    indices = grid.compute_point_indices()
    values = grid.concatenate_values()
    margin = np.ceil(_BOX_MARGIN * grid.cell_voxels).astype(int)
    for label in grid.classes:
        extent = indices[values == label]
        if label in prior_boxes and UNLABELLED in values:
            extent = np.vstack([extent, np.transpose([(span.start, span.stop - 1) for span in prior_boxes[label]])])
        if len(extent):
            start = np.maximum(extent.min(0) - margin, 0)
            stop = np.minimum(extent.max(0) + margin + 1, grid.geometry.shape)
            is_in_box = ((indices >= start) & (indices < stop)).all(1)
            yield ClassPoints(label, tuple(map(slice, start, stop)), indices[is_in_box] - start, values[is_in_box])


def compute_class_logits(
    points: ClassPoints, grid: Grid, sequences: Sequence[np.ndarray], prior: SoftMask | None
) -> np.ndarray:
    """Return the (x, y, z) float32 logits in `points.box`. The other arguments are those of `fill_grid`."""
    crops = [sequence[points.box] for sequence in sequences]
    is_labelled = points.labels != UNLABELLED
    probabilities = None if prior is None else _compute_prior_probabilities(prior, points)
    fractions = np.zeros(crops[0].shape, np.float32)
    if points.label in points.labels:
        is_hit = points.labels[is_labelled] == points.label
        indices = points.indices[is_labelled]
        fractions = _regress_at_working_scale(crops, indices, is_hit, probabilities, grid.cell_voxels)
    logits = _LOGIT_SLOPE * (fractions - _BOUNDARY_FRACTION)
    if probabilities is not None and not is_labelled.all():
        prior_logits = compute_log_odds(probabilities)
        logits += (1 - _compute_coverage(points, logits.shape, grid.cell_voxels)) * (prior_logits - logits)
    return logits


def _compute_prior_probabilities(prior: SoftMask, points: ClassPoints) -> np.ndarray | None:
    """Return the (x, y, z) probabilities of the class, or None if `prior` lacks it in the box.

    A soft mask does not store which label is second, so the class gets the rest of each other label's probability.
    """
    is_organ = prior.labels[points.box] == points.label
    if not is_organ.any():
        return None
    probabilities = decode_probabilities(prior.uncertainty[points.box])
    return np.where(is_organ, probabilities, 1 - probabilities)


def _regress_at_working_scale(
    crops: list[np.ndarray], indices: np.ndarray, is_hit: np.ndarray, prior: np.ndarray | None, cell_voxels: np.ndarray
) -> np.ndarray:
    """Call `regress_organ_fractions` with a bounded number of points, and of voxels per point."""
    if len(indices) > _MAX_POINT_COUNT:
        cell_voxels = cell_voxels * np.cbrt(len(indices) / _MAX_POINT_COUNT)
        selected = np.union1d(np.random.default_rng(0).choice(len(indices), _MAX_POINT_COUNT, False), is_hit.argmax())
        indices, is_hit = indices[selected], is_hit[selected]
    full_shape = crops[0].shape
    shape = np.ceil(full_shape * np.minimum(_MAX_CELL_VOXELS / cell_voxels, 1)).astype(int).tolist()
    fractions = regress_organ_fractions(
        [resample_volume(crop, shape) for crop in crops],
        resample_indices(indices, full_shape, shape),
        is_hit,
        None if prior is None else resample_volume(prior, shape),
        cell_voxels * shape / full_shape,
    )
    return resample_volume(fractions, full_shape)


def _compute_coverage(points: ClassPoints, shape: tuple[int, ...], cell_voxels: np.ndarray) -> np.ndarray:
    """Return the (x, y, z) labelled fraction of the points around each voxel."""
    labelled, total = np.zeros((2, *shape), np.float32)
    labelled[tuple(points.indices.T)] = points.labels != UNLABELLED
    total[tuple(points.indices.T)] = 1
    labelled, total = (convolve_gaussian(counts, _COVERAGE_LENGTH * cell_voxels) for counts in (labelled, total))
    return labelled / total.clip(1e-6)
