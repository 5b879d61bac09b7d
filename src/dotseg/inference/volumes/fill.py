"""Segmenting a scan from its labelled grid and corrections, optionally with a model's prediction as the prior."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.volumes.grid import UNLABELLED, Grid
from dotseg.core.volumes.organs import MAX_LABEL, normalise_organ_name
from dotseg.core.volumes.plan import Plan
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.scans import Scan
from dotseg.inference.volumes.model import ScanPrediction, VolumeModel
from dotseg.postprocess.volumes.cavalieri import estimate_volume
from dotseg.postprocess.volumes.soft_mask import SoftMask


def fill_scan(scan: Scan, cropped_scan: CroppedScan, grid: Grid, model: VolumeModel | None = None) -> ScanPrediction:
    """Compute the mask that agrees with every labelled point and correction of `grid`, and flag its classes."""
    prior, model_flags = None, {}
    if model:
        mapping = match_model_classes(model, grid)
        prediction = model.predict_scan(scan, cropped_scan)
        prior = to_grid_mask(prediction.mask, mapping, grid)
        model_flags = {grid_label: prediction.flags[label] for label, grid_label in mapping.items()}
    flags = {}
    for label in grid.classes:
        flags[label] = [*scan.flags, *_get_grid_flags(grid, label)]
        if model and label not in model_flags:
            flags[label].append("the model has no such class, so only the points were used")
        elif model and not grid.is_complete:  # parts of the mask are the model's alone
            flags[label] += model_flags[label]
    return ScanPrediction(_fill_in_ras_order(cropped_scan, grid, prior), flags)


def constrain_prediction(
    prediction: ScanPrediction, model: VolumeModel, cropped_scan: CroppedScan, grid: Grid
) -> tuple[ScanPrediction, dict[int, tuple[float, float] | None]]:
    """Make a prediction agree with `grid`. It keeps the model's class numbers, and the classes that the grid lacks.

    Returns:
        The new prediction, and the confidence intervals in mL of the grid's classes, which replace the model's.
    """
    mapping = require_matching_classes(model, model.path, grid)
    filled_mask = _fill_in_ras_order(cropped_scan, grid, to_grid_mask(prediction.mask, mapping, grid))
    labels = np.where(np.isin(prediction.mask.labels, list(mapping)), 0, prediction.mask.labels)
    flags = dict(prediction.flags)
    for label, grid_label in mapping.items():
        labels[filled_mask.labels == grid_label] = label
        flags[label] = [*flags[label], *_get_grid_flags(grid, grid_label)]
    intervals_ml = {label: compute_grid_interval_ml(grid, grid_label) for label, grid_label in mapping.items()}
    return ScanPrediction(filled_mask._replace(labels=labels), flags), intervals_ml


def compute_grid_interval_ml(grid: Grid, label: int) -> tuple[float, float] | None:
    """Return Cavalieri's confidence interval, which holds only for a completely labelled grid."""
    return estimate_volume(grid, label).interval_ml if grid.is_complete else None


def to_grid_mask(model_mask: SoftMask, mapping: Mapping[int, int], grid: Grid) -> SoftMask:
    """Convert a model's mask in RAS order to the grid's axis order and class numbers."""
    lookup_table = np.zeros(MAX_LABEL + 1, np.min_scalar_type(max(grid.classes, default=1)))
    lookup_table[list(mapping)] = list(mapping.values())
    return SoftMask(*map(grid.geometry.from_ras, (lookup_table[model_mask.labels], model_mask.uncertainty)))


def match_model_classes(model: VolumeModel | Plan, grid: Grid) -> dict[int, int]:
    """Map a model's class numbers to a grid's.

    A named class of the grid matches only a class of that name, and an unnamed one matches by number.
    """
    labels_by_name = {normalise_organ_name(name): label for label, name in model.names.items()}
    mapping = {label: label for label in grid.classes if label not in grid.names and label in model.classes}
    for grid_label, name in grid.names.items():
        if label := labels_by_name.get(normalise_organ_name(name)):
            mapping[label] = grid_label
    return mapping


def require_matching_classes(model: VolumeModel | Plan, model_path: Path, grid: Grid) -> dict[int, int]:
    """Return `match_model_classes`, or raise `DotsegError` if no class matches."""
    if mapping := match_model_classes(model, grid):
        return mapping
    model_classes, grid_classes = (
        ", ".join(owner.names.get(label, f"unnamed class {label}") for label in owner.classes)
        for owner in (model, grid)
    )
    raise DotsegError(
        f"{model_path}: knows none of the grids' classes ({grid_classes}); it has {model_classes}. "
        "Named classes are matched by name, so use a model that was trained on these names"
    )


def _fill_in_ras_order(cropped_scan: CroppedScan, grid: Grid, prior: SoftMask | None) -> SoftMask:
    from dotseg.postprocess.volumes.fill import fill_grid  # which loads much of SciPy

    sequences = [grid.geometry.from_ras(cropped_scan.pad_to_uncropped_shape(part)) for part in cropped_scan.sequences]
    return SoftMask(*map(grid.geometry.to_ras, fill_grid(grid, sequences, prior)))


def _get_grid_flags(grid: Grid, label: int) -> list[str]:
    if grid.is_complete:
        flags = estimate_volume(grid, label).flags
        return flags.split("; ") if flags else []
    if grid.labelled_point_count:
        return [f"{grid.count_points(UNLABELLED):,} points of its grid are unlabelled, so the organ may be incomplete"]
    return []
