"""Correcting a mask at single clicks, inside or outside an organ.

A click is evidence for its label, which is added to the log-odds of the voxels around it. The evidence decays with
geodesic distance, so it spreads through like tissue and stops at edges. Uncertain voxels therefore change far from the
click, and certain ones only near it. Labelled points and earlier clicks keep their labels.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage, special
from scipy.spatial import KDTree

from dotseg.core.volumes.geometry import Box
from dotseg.core.volumes.grid import Grid
from dotseg.postprocess.volumes.metrics import find_class_boxes
from dotseg.postprocess.volumes.resampling import resample_indices, resample_volume
from dotseg.postprocess.volumes.soft_mask import SoftMask, decode_log_odds, encode_uncertainty

# Lengths are in organ radii: that of a sphere of the organ's volume. All values were chosen on training scans.
_MIN_RADIUS = 0.03  # of the scan's extent, for an organ that the mask lacks
_WINDOW_RADIUS = 1.6
_MIN_VOXEL_SIZE = 0.085  # a finer scan is downsampled
_IMAGE_SMOOTHING = 0.04
_CONTRAST_COST = 8.0  # per squared standard deviation of the window's intensities
_DECAY_LENGTH = 0.5  # in geodesic distance
_EVIDENCE_SMOOTHING = 0.05
_MIN_EVIDENCE = 2.0  # in log-odds, at the click
_EVIDENCE_PER_LOG_ODDS = 1.2  # of the wrong label at the click
_MIN_BOUNDARY_INFLUENCE = 0.25
_NEGLIGIBLE_EVIDENCE = 1.0  # for a certain voxel
_PROTECTION_RATIO = 0.25  # of a voxel's distance to an opposing point to that to the click, below which it stays


def apply_corrections(mask: SoftMask, grid: Grid, sequences: Sequence[np.ndarray], first_index: int = 0) -> None:
    """Apply the corrections of `grid` from `first_index` on, in order, to `mask` in place."""
    for index in range(first_index, len(grid.corrections)):
        *voxel, label = grid.corrections[index]
        if mask.labels[*voxel] != label:
            previous_grid = replace(grid, corrections=grid.corrections[:index])
            _apply_click(mask, sequences[0], previous_grid, np.array(voxel), label)


def _apply_click(mask: SoftMask, image: np.ndarray, grid: Grid, voxel: np.ndarray, label: int) -> None:
    """Add evidence for `label` around `voxel`. The points and corrections of `grid` keep their labels."""
    wrong_label = int(mask.labels[*voxel])
    spacing_mm = grid.geometry.spacing_mm
    radius_mm = np.cbrt(np.count_nonzero(mask.labels == (label or wrong_label)) * spacing_mm.prod() * 3 / (4 * np.pi))
    voxel_size = spacing_mm / max(radius_mm, _MIN_RADIUS * (spacing_mm * image.shape).max())
    margin = np.ceil(_WINDOW_RADIUS / voxel_size).astype(int)
    start = np.maximum(voxel - margin, 0)
    box = tuple(map(slice, start, voxel + margin + 1))
    labels, uncertainty, click = mask.labels[box], mask.uncertainty[box], voxel - start

    is_right = labels == label
    influence = _compute_influence(image[box], click, voxel_size)
    # A click is in the middle of an error, which therefore extends to the nearest voxel that has the right label.
    boundary_influence = influence.max(where=is_right, initial=_MIN_BOUNDARY_INFLUENCE)
    click_log_odds = decode_log_odds(uncertainty[*click])
    evidence = influence * (_MIN_EVIDENCE + _EVIDENCE_PER_LOG_ODDS * click_log_odds / boundary_influence)

    is_affected = (uncertainty > 0) & (evidence > 0) | (evidence > _NEGLIGIBLE_EVIDENCE)
    is_affected &= is_right | (labels == wrong_label)
    is_affected[*click] = True
    voxels = np.argwhere(is_affected)  # (N, 3)
    indices = tuple(voxels.T)
    signs = np.where(is_right[indices], 1, -1)
    log_odds = decode_log_odds(uncertainty[indices]) + signs * evidence[indices]  # (N,), of the present labels

    is_changed = np.zeros(labels.shape, bool)
    opposing_voxels = _list_points_in_box(grid, wrong_label, box) - start
    is_changed[*_select_unprotected_voxels(voxels[log_odds < 0], click, opposing_voxels, voxel_size).T] = True
    is_changed[*click] = True
    if label:
        _remove_islands(is_changed, is_right, click)
    labels[is_changed] = label
    uncertainty[indices] = encode_uncertainty(special.expit(np.where(is_changed[indices], -log_odds, log_odds)))


def _compute_influence(image: np.ndarray, click: np.ndarray, voxel_size: np.ndarray) -> np.ndarray:
    """Return (x, y, z) weights that decay from 1 at `click`, in a window whose `voxel_size` is in organ radii."""
    from skimage.graph import MCP_Geometric  # which takes a while to import

    full_shape = image.shape
    shape = np.ceil(full_shape * np.minimum(voxel_size / _MIN_VOXEL_SIZE, 1)).astype(int).tolist()
    voxel_size = voxel_size * full_shape / shape
    click = resample_indices(click, full_shape, shape)
    image = ndimage.gaussian_filter(resample_volume(image, shape), _IMAGE_SMOOTHING / voxel_size)
    costs = 1 + _CONTRAST_COST * ((image - image[*click]) / (image.std() or 1)) ** 2
    distances, _ = MCP_Geometric(costs, sampling=tuple(voxel_size)).find_costs([click])
    edge_influence = np.exp(-_WINDOW_RADIUS / _DECAY_LENGTH)  # subtracted, so that the window leaves no step
    influence = (np.exp(-distances / _DECAY_LENGTH) - edge_influence).clip(0) / (1 - edge_influence)
    return resample_volume(ndimage.gaussian_filter(influence, _EVIDENCE_SMOOTHING / voxel_size), full_shape)


def _list_points_in_box(grid: Grid, label: int, box: Box) -> np.ndarray:
    """Return the (N, 3) voxel indices of the grid points and corrections in `box` that have `label`."""
    span = box[grid.slice_axis]
    grid = replace(grid, sections=tuple(part for part in grid.sections if span.start <= part.index < span.stop))
    clicked_voxels = [correction[:3] for correction in grid.corrections if correction.label == label]
    voxels = np.vstack([grid.compute_point_indices()[grid.concatenate_values() == label], *clicked_voxels])
    starts, stops = np.transpose([(span.start, span.stop) for span in box])
    return voxels[((voxels >= starts) & (voxels < stops)).all(1)]


def _select_unprotected_voxels(
    voxels: np.ndarray, click: np.ndarray, opposing_voxels: np.ndarray, voxel_size: np.ndarray
) -> np.ndarray:
    """Return (N, 3) `voxels` without those that are much nearer to one of (M, 3) `opposing_voxels` than to `click`."""
    opposing_distances, _ = KDTree(opposing_voxels * voxel_size).query(voxels * voxel_size)
    click_distances = np.linalg.norm((voxels - click) * voxel_size, axis=1)
    return voxels[opposing_distances > _PROTECTION_RATIO * click_distances]


def _remove_islands(is_added: np.ndarray, is_organ: np.ndarray, click: np.ndarray) -> None:
    """Clear, in place, the parts of (x, y, z) `is_added` that touch neither `click` nor the organ."""
    box = tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in find_class_boxes(is_added.view(np.uint8))[1])
    is_added, is_organ = is_added[box], is_organ[box]
    component_ids, component_count = ndimage.label(is_added | is_organ)
    is_attached = np.zeros(component_count + 1, bool)
    is_attached[component_ids[is_organ]] = True
    is_attached[component_ids[*(click - [span.start for span in box])]] = True
    is_added[is_added] = is_attached[component_ids[is_added]]
