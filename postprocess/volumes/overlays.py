"""Overlays of organ outlines and grid points on slices, in radiological orientation and true proportions."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from dotseg.core.colours import HIGHLIGHT_COLOUR, Colour, assign_organ_colours
from dotseg.core.volumes.geometry import Box, Geometry
from dotseg.core.volumes.plan import is_likely_ct
from dotseg.postprocess.figures import ErrorPoints, draw_error_markers, draw_text, find_inner_boundaries

SOFT_TISSUE_HU = (-160, 240)
MISS_COLOUR: Colour = (200, 200, 200)
_SIDE_PX = 520
_MONTAGE_SIDE_PX = 360
_MONTAGE_ROWS, _MONTAGE_COLUMNS = 2, 3
_POINT_RADIUS_PX = 2


class SliceFrame(NamedTuple):
    """The position of a (U, V) slice in its scan.

    Attributes:
        extent_mm: Along u and v.
        sides: The letters of the anatomical sides at the left and at the top. Empty if the scan has no orientation.
        slice_index: From 0, in the scan's storage order, as grid files and the labelling page count.
    """

    extent_mm: np.ndarray
    sides: str
    slice_index: int


def locate_slice(geometry: Geometry, box: Box | None, axis: int, index: int) -> SliceFrame:
    """Return the frame of the slice `index` along the RAS `axis` of a crop.

    Args:
        geometry: Of the uncropped scan, in storage order.
        box: The crop, in RAS order. None is the whole scan.
    """
    ras_geometry = geometry.get_ras_geometry()
    crop = ras_geometry.crop_to_box(box) if box else ras_geometry
    ras_voxel = np.append(np.eye(3)[axis] * index, 1)
    stored_voxel = np.linalg.solve(geometry.affine, crop.affine @ ras_voxel)
    stored_axis = next(other for other in range(3) if geometry.get_ras_axis(other) == axis)
    sides = "RAS".replace("RAS"[axis], "") if geometry.has_orientation else ""
    return SliceFrame(np.delete(crop.spacing_mm * crop.shape, axis), sides, round(stored_voxel[stored_axis]))


def render_mask_montage(
    intensities: np.ndarray, labels: np.ndarray, classes: Sequence[int], geometry: Geometry, box: Box
) -> np.ndarray:
    """Render up to six slices that span a mask, as (H, W, 3) uint8 RGB. Small and large organs weigh alike.

    Args:
        intensities: The crop `box` of the scan, in RAS order.
        labels: Class numbers on all of the scan's voxels, in RAS order.
        classes: The class numbers, in the order of their colours.
        geometry: Of the uncropped scan, in storage order.
    """
    axis = geometry.get_ras_axis(geometry.infer_slice_axis())
    label_slices = np.moveaxis(labels[box], axis, 0)
    colour_indices = np.zeros(max(classes) + 1, int)
    colour_indices[list(classes)] = np.arange(1, len(classes) + 1)
    colours = list(assign_organ_colours(classes).values())
    panels = []
    for index in _select_montage_slices(label_slices, colour_indices):
        frame = locate_slice(geometry, box, axis, index)
        prediction = colour_indices[label_slices[index]]
        image = np.moveaxis(intensities, axis, 0)[index]
        panels.append(render_slice_overlay(image, prediction, colours, frame, side_px=_MONTAGE_SIDE_PX))
    if len(panels) <= _MONTAGE_COLUMNS:
        return np.hstack(panels)
    panels += [np.zeros_like(panels[0])] * (_MONTAGE_ROWS * _MONTAGE_COLUMNS - len(panels))
    return np.vstack([np.hstack(panels[:_MONTAGE_COLUMNS]), np.hstack(panels[_MONTAGE_COLUMNS:])])


def _select_montage_slices(label_slices: np.ndarray, colour_indices: np.ndarray) -> list[int]:
    """Return the slices at even quantiles of the organs' extents, or of the scan's if the mask is empty."""
    is_present = np.zeros((len(label_slices), colour_indices.max() + 1), bool)  # (slices, classes)
    for index in np.flatnonzero(label_slices.any((1, 2))):
        labels = label_slices[index]
        is_present[index, colour_indices[labels[labels > 0]]] = True
    weights = (is_present / is_present.sum(0).clip(1)).sum(1) if is_present.any() else np.ones(len(label_slices))
    panel_count = _MONTAGE_ROWS * _MONTAGE_COLUMNS
    quantiles = (np.arange(panel_count) + 0.5) / panel_count
    return list(np.unique(np.searchsorted(weights.cumsum(), quantiles * weights.sum())).tolist())


def render_slice_overlay(
    image: np.ndarray,
    prediction: np.ndarray | None,
    colours: Sequence[Colour],
    frame: SliceFrame,
    truth: np.ndarray | None = None,
    side_px: int = _SIDE_PX,
) -> np.ndarray:
    """Render a slice with its predicted outlines, its index and its sides, as (H, W, 3) uint8 RGB.

    Args:
        image: (U, V) intensities, with both axes in RAS order.
        prediction: (U, V) classes, numbered consecutively from 1. With None, all points of `truth` are shown.
        colours: The colour of each class.
        truth: (U, V) true classes, with -1 where unlabelled. If it is given, the overlay is cropped to the organs and
            shows the errors: as tinted areas for a mask, and as markers for a grid.
    """
    low, high = SOFT_TISSUE_HU if is_likely_ct(image[..., None]) else np.percentile(image, [1, 99.5])
    spacing_mm = frame.extent_mm / image.shape
    outlined = np.zeros(image.shape, int) if prediction is None else prediction
    box = np.s_[:, :] if truth is None else _compute_crop_box((outlined > 0) | (truth > 0), spacing_mm)
    intensities = _to_display_order(image[box]).astype(np.float32)
    outlined = _to_display_order(outlined[box])
    extent_mm = np.multiply(intensities.shape[::-1], spacing_mm)
    size_xy = np.maximum(np.rint(side_px * extent_mm / extent_mm.max()), 1).astype(int).tolist()
    grey = (255 * (cv2.resize(intensities, size_xy) - low) / (high - low or 1)).clip(0, 255).astype(np.uint8)
    overlay = cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)
    palette = np.array([MISS_COLOUR, *colours])
    labels = _resize_labels(outlined, size_xy)

    truth = None if truth is None else _to_display_order(truth[box])
    if truth is not None and (truth >= 0).all() and prediction is not None:
        is_wrong = _resize_labels(truth, size_xy) != labels
        overlay[is_wrong] = overlay[is_wrong] // 2 + np.array(HIGHLIGHT_COLOUR) // 2
    elif truth is not None:
        _draw_grid_points(overlay, truth, None if prediction is None else outlined, palette)
    is_boundary = find_inner_boundaries(labels)
    overlay[is_boundary] = palette[labels[is_boundary]]

    width, height = size_xy
    draw_text(overlay, f"slice {frame.slice_index}", (6, height - 8))
    for side, origin_xy in zip(frame.sides, ((4, height // 2), (width // 2, 16)), strict=False):
        draw_text(overlay, side, origin_xy)
    return overlay


def _to_display_order(array: np.ndarray) -> np.ndarray:
    """Convert (U, V) in RAS order to (rows, columns), with u increasing to the left and v upwards."""
    return array.T[::-1, ::-1]


def _resize_labels(labels: np.ndarray, size_xy: list[int]) -> np.ndarray:
    return cv2.resize(labels.astype(np.int32), size_xy, interpolation=cv2.INTER_NEAREST_EXACT)


def _draw_grid_points(
    overlay: np.ndarray, truth: np.ndarray, prediction: np.ndarray | None, palette: np.ndarray
) -> None:
    """Draw in place a dot at each hit, and either a marker where `prediction` is wrong or a dot at each miss."""

    def compute_points_xy(mask: np.ndarray) -> np.ndarray:
        return (np.argwhere(mask)[:, ::-1] + 0.5) * overlay.shape[1::-1] / mask.shape[::-1] - 0.5

    is_hit = truth > 0
    is_shown = truth >= 0 if prediction is None else is_hit
    for point_xy, label in zip(compute_points_xy(is_shown).round().astype(int).tolist(), truth[is_shown], strict=True):
        radius_px = _POINT_RADIUS_PX + 1 if label else _POINT_RADIUS_PX - 1
        cv2.circle(overlay, point_xy, radius_px, palette[label].tolist(), cv2.FILLED, cv2.LINE_AA)
    if prediction is not None:
        false_negatives = is_hit & (prediction == 0)
        false_positives = (truth == 0) & (prediction > 0)
        misclassified = is_hit & (prediction > 0) & (truth != prediction)
        errors = ErrorPoints(*map(compute_points_xy, (false_negatives, false_positives, misclassified)))
        draw_error_markers(overlay, errors, _POINT_RADIUS_PX + 2)


def _compute_crop_box(mask: np.ndarray, spacing_mm: np.ndarray) -> tuple[slice, slice]:
    """Return a box around the true pixels of `mask`, with a margin. It is square in millimetres."""
    if not mask.any():
        return np.s_[:, :]
    indices = np.argwhere(mask)
    u, v = (indices.min(0) + indices.max(0)) // 2
    half_side_mm = 0.7 * (np.ptp(indices, axis=0) * spacing_mm).max() + 14 * spacing_mm.min()
    half_u, half_v = np.ceil(half_side_mm / spacing_mm).astype(int)
    return np.s_[max(u - half_u, 0) : u + half_u + 1, max(v - half_v, 0) : v + half_v + 1]
