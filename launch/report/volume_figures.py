"""Figures of scan slices for the report and for tracking."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from dotseg.core.colours import assign_organ_colours
from dotseg.core.volumes.geometry import Box, Geometry
from dotseg.core.volumes.grid import MISS, UNLABELLED, Grid
from dotseg.datamodules.volumes.cases import Case
from dotseg.datamodules.volumes.padding import compute_max_padding, pad_slice, sample_padding
from dotseg.launch.report.artifacts import Figure
from dotseg.launch.report.tracking import Tracker
from dotseg.postprocess.volumes.figures import SliceView, normalise_to_uint8
from dotseg.postprocess.volumes.overlays import SliceFrame, locate_slice, render_slice_overlay


def build_grid_views(image: np.ndarray, grid: Grid, slice_index: int) -> list[SliceView]:
    """Return three views of a section: its grid points, and its hits with fixed and with random padding.

    Args:
        image: The (U, V) slice at `slice_index`, in the scan's storage orientation.
    """
    section = next(section for section in grid.sections if section.index == slice_index)
    u, v = grid.compute_points_uv(section.offset)
    hits = np.zeros(image.shape, np.uint8)
    hits[u, v] = section.values > 0
    max_padding = compute_max_padding(np.array(grid.stride_uv))
    random_padding = sample_padding(max_padding, np.random.default_rng(0))
    return [
        SliceView("grid", image, points=(u, v, section.values > 0)),
        SliceView("FixP target", image, padded=pad_slice(hits, max_padding)),
        SliceView("an RP target", image, padded=pad_slice(hits, random_padding)),
    ]


def draw_grid_figure(case: Case, supervision: str, classes: Sequence[int]) -> Figure:
    """Draw the section with the most hits, and its padded target if `supervision` has one (the paper's Figure 1).

    Args:
        classes: The model's class numbers, in the order of their colours.
    """
    grid = case.read_grid()
    section = max(grid.sections, key=lambda section: np.count_nonzero(section.values > 0))
    colour_indices = {UNLABELLED: UNLABELLED, MISS: MISS} | {label: index for index, label in enumerate(classes, 1)}
    points = np.full(grid.plane_shape, UNLABELLED, np.int16)
    points[grid.compute_points_uv(section.offset)] = [colour_indices.get(label, 1) for label in section.values.tolist()]
    axis = grid.geometry.get_ras_axis(grid.slice_axis)

    def convert_to_ras(plane: np.ndarray) -> np.ndarray:
        return grid.geometry.to_ras(np.expand_dims(plane, grid.slice_axis)).squeeze(axis)

    image = convert_to_ras(grid.geometry.from_ras(case.read_sequences()[0]).take(section.index, grid.slice_axis))
    frame = locate_slice(grid.geometry, None, axis, 0)._replace(slice_index=section.index)
    colours = list(assign_organ_colours(classes).values())
    panels = {"grid": render_slice_overlay(image, None, colours, frame, convert_to_ras(points))}
    if supervision in ("fixed-padding", "random-padding"):
        max_padding = compute_max_padding(np.array(grid.stride_uv))
        is_fixed = supervision == "fixed-padding"
        padding = max_padding if is_fixed else sample_padding(max_padding, np.random.default_rng(0))
        target = convert_to_ras(pad_slice(points.clip(0).astype(np.uint8), padding))
        panels["FixP target" if is_fixed else "an RP target"] = render_slice_overlay(image, target, colours, frame)
    return Figure("method", f"{case.name}: hits have their organ's colour, and misses are grey", panels)


class EvaluatedSlice(NamedTuple):
    """One slice as (U, V) arrays in RAS orientation. Classes start at 1, and `target` is -1 where it is unlabelled."""

    image: np.ndarray
    target: np.ndarray
    prediction: np.ndarray
    frame: SliceFrame


def select_worst_slice(
    image: np.ndarray,
    target: np.ndarray,
    prediction: np.ndarray,
    axis: int,
    geometry: Geometry,
    box: Box | None = None,
) -> EvaluatedSlice:
    """Return the slice along the RAS `axis` with the most misclassified voxels. Ties go to the larger foreground.

    Args:
        image: A 3-D array of the same extent as `target` and `prediction`. It is resampled to their resolution.
        geometry: Of the uncropped scan, in storage order.
        box: The part of the scan that the arrays span, in RAS order. None is all of it.
    """
    in_plane_axes = tuple(other for other in range(3) if other != axis)
    error_counts = ((target >= 0) & (target != prediction)).sum(in_plane_axes)
    foreground_counts = (target > 0).sum(in_plane_axes)
    slice_index = int(np.lexsort((foreground_counts, error_counts))[-1])
    target_slice = target.take(slice_index, axis)
    position = (slice_index + 0.5) / target.shape[axis]
    image_slice = image.take(int(position * image.shape[axis]), axis).astype(np.float32)
    slice_count = box[axis].stop - box[axis].start if box else geometry.get_ras_geometry().shape[axis]
    frame = locate_slice(geometry, box, axis, int(position * slice_count))
    image_slice = cv2.resize(image_slice, target_slice.shape[::-1])
    return EvaluatedSlice(image_slice, target_slice, prediction.take(slice_index, axis), frame)


def draw_case_figure(title: str, view: EvaluatedSlice, classes: Sequence[int], tracker: Tracker) -> Figure:
    """Draw a slice with its predicted outlines and errors, and log it to `tracker`."""
    is_dense = (view.target >= 0).all()
    masks = {"prediction": view.prediction.T[::-1]}
    if is_dense:
        masks["truth"] = view.target.T[::-1]
    tracker.log_image("predictions", normalise_to_uint8(view.image).T[::-1], masks)

    caption = "predicted outlines, and " + ("what is wrong in yellow" if is_dense else "the hits")
    colours = list(assign_organ_colours(classes).values())
    panel = render_slice_overlay(view.image, view.prediction, colours, view.frame, view.target)
    return Figure("worst", title, {caption: panel})
