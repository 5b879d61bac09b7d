"""Volumes and scores of label volumes, per class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from nibabel.affines import apply_affine

from dotseg.core.volumes.geometry import Box, Geometry
from dotseg.postprocess.volumes.edges import is_near_scan_edge

METRIC_NAMES = ("dice", "surface_dice", "hd95_mm", "volume_error_ml", "absolute_volume_error_percent")


def find_class_boxes(labels: np.ndarray) -> dict[int, Box]:
    """Return the bounding box of each class that occurs in `labels`."""
    # Organs fill little of a scan, and these reductions are much faster than `find_objects`.
    projection = labels.max(2)
    x, y = np.flatnonzero(projection.any(1)), np.flatnonzero(projection.any(0))
    if not len(x):
        return {}
    starts = int(x[0]), int(y[0]), 0
    boxes = scipy.ndimage.find_objects(labels[x[0] : x[-1] + 1, y[0] : y[-1] + 1])
    return {
        label: tuple(slice(span.start + start, span.stop + start) for span, start in zip(box, starts, strict=True))
        for label, box in enumerate(boxes, 1)
        if box
    }


def measure_volumes(
    labels: np.ndarray, intensities: np.ndarray, geometry: Geometry, classes: Sequence[int]
) -> list[tuple[int, float, bool]]:
    """Return each class's number, its volume in mL, and whether the scan's edge may truncate it."""
    boxes = find_class_boxes(labels)
    rows = []
    for label in classes:
        if label not in boxes:
            rows.append((label, 0.0, False))
            continue
        organ = labels[boxes[label]] == label
        touches_edge = is_near_scan_edge(organ, boxes[label], intensities, geometry.spacing_mm)
        rows.append((label, float(np.count_nonzero(organ) * geometry.voxel_ml), touches_edge))
    return rows


def score_case(
    truth: np.ndarray, prediction: np.ndarray, geometry: Geometry, tolerance_mm: float
) -> list[dict[str, Any]]:
    """Return a row with `METRIC_NAMES` and both volumes for each class that occurs in either label volume.

    If a class occurs in only one, its HD95 is the scan's diagonal, so that a missed organ worsens the mean.

    Args:
        geometry: That of both (X, Y, Z) arrays.
        tolerance_mm: The distance within which two surfaces agree, for the surface Dice.
    """
    true_boxes = find_class_boxes(truth)
    predicted_boxes = find_class_boxes(prediction)
    rows = []
    for label in sorted(true_boxes | predicted_boxes):
        box = _merge_boxes([boxes[label] for boxes in (true_boxes, predicted_boxes) if label in boxes])
        true = truth[box] == label
        predicted = prediction[box] == label
        true_ml, predicted_ml = (float(np.count_nonzero(mask) * geometry.voxel_ml) for mask in (true, predicted))
        surface_dice = 0.0
        hd95_mm = float(np.linalg.norm(geometry.spacing_mm * geometry.shape))
        if true_ml and predicted_ml:
            distances_mm = _compute_surface_distances(true, predicted, geometry)
            surface_dice = float(np.mean(np.concatenate(distances_mm) <= tolerance_mm + 1e-4))
            hd95_mm = float(max(np.percentile(directed_mm, 95) for directed_mm in distances_mm))
        rows.append(
            {
                "class": label,
                "dice": float(2 * np.count_nonzero(true & predicted) / (true.sum() + predicted.sum())),
                "surface_dice": surface_dice,
                "hd95_mm": hd95_mm,
                "true_ml": true_ml,
                "predicted_ml": predicted_ml,
                "volume_error_ml": predicted_ml - true_ml,
                "absolute_volume_error_percent": 100 * abs(predicted_ml / true_ml - 1) if true_ml else None,
            }
        )
    return rows


def _merge_boxes(boxes: Sequence[Box]) -> Box:
    spans_by_axis = zip(*boxes, strict=True)
    return tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in spans_by_axis)


def _compute_surface_distances(first_mask: np.ndarray, second_mask: np.ndarray, geometry: Geometry) -> list[np.ndarray]:
    """Return the distances in mm from each mask's boundary voxels to the nearest boundary voxel of the other."""
    surfaces = [
        apply_affine(geometry.affine, np.argwhere(mask & ~scipy.ndimage.binary_erosion(mask)))
        for mask in (first_mask, second_mask)
    ]
    return [scipy.spatial.KDTree(target).query(source)[0] for source, target in (surfaces, surfaces[::-1])]


def summarise_case_scores(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Average each metric of `score_case` over the cases of a class, and then over the classes."""

    def compute_means(group: Sequence[dict[str, Any]]) -> dict[str, float | None]:
        values_by_metric = {name: [row[name] for row in group if row[name] is not None] for name in METRIC_NAMES}
        return {name: float(np.mean(values)) if values else None for name, values in values_by_metric.items()}

    labels = sorted({row["class"] for row in rows})
    classes = {str(label): compute_means([row for row in rows if row["class"] == label]) for label in labels}
    return {**compute_means(list(classes.values())), "classes": classes, "per_case": list(rows)}
