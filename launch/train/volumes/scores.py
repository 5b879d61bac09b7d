"""Aggregating the evaluations of held-out scans into validation scores and tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.files import write_csv
from dotseg.core.volumes.plan import Plan
from dotseg.datamodules.volumes.dataset import ScanSet
from dotseg.launch.train.volumes.validation import ScanEvaluation
from dotseg.postprocess.volumes.agreement import compute_volume_agreement
from dotseg.postprocess.volumes.correction import Correction
from dotseg.postprocess.volumes.point_scores import compute_point_dice

_TABLE_HEADER = ("scan", "fold", "class", "name", "hits", "found", "dice", "volume_ml")


def compute_mean_dice(evaluations: Sequence[ScanEvaluation], classes: Sequence[int]) -> float:
    """Compute the mean over classes of the Dice on the points of all scans. It is 1 if no class occurs."""
    return float(compute_point_dice([scan.confusion_matrix for scan in evaluations], classes).get("dice", 1.0))


def compute_validation_scores(evaluations: Sequence[ScanEvaluation], plan: Plan) -> dict[str, Any]:
    """Compute Dice from the points of all scans, and the volume bias if there is one class."""
    matrices = [evaluation.confusion_matrix for evaluation in evaluations]
    scores = compute_point_dice(matrices, plan.classes)
    if len(plan.classes) == 1 and scores["hits"]:
        predicted_count = sum(int(matrix[:, 1].sum()) for matrix in matrices)
        scores["volume_bias_percent"] = 100 * (predicted_count / scores["hits"] - 1)
    return scores


def summarise_annotations(scans: ScanSet) -> dict[str, dict[str, Any]]:
    """Return each scan's hit count, whether it is completely labelled, and its grid's spacing along u, v and slices."""
    summaries = {}
    for case in scans.cases:
        summary: dict[str, Any] = {
            "hits": scans.statistics[case].hit_count,
            "is_complete": True,
            "grid_spacing_mm": None,
        }
        if not scans.from_masks:
            grid = case.read_grid()
            summary = {"hits": grid.hit_count, "is_complete": grid.is_complete, "grid_spacing_mm": grid.spacing_mm}
        summaries[case.name] = summary
    return summaries


def compute_organ_agreement(
    evaluations: Sequence[ScanEvaluation], scans: ScanSet, corrections: Sequence[Correction]
) -> dict[str, Any]:
    """Compare predictions with annotations, per class.

    Returns:
        `classes`: point counts, volume agreement, failure and interval, by class number. `per_case`: the Dice and the
        Cavalieri and predicted volumes of each class in each completely labelled scan.
    """
    pooled_matrix = np.sum([evaluation.confusion_matrix for evaluation in evaluations], axis=0)
    point_ml = _compute_point_volumes_ml(evaluations, scans)
    complete_scans = [evaluation for evaluation in evaluations if evaluation.name in point_ml]
    classes = {}
    per_case = []
    for label, (class_number, correction) in enumerate(zip(scans.classes, corrections, strict=True), 1):
        true_ml = [float(scan.confusion_matrix[label].sum() * point_ml[scan.name]) for scan in complete_scans]
        predicted_ml = [float(scan.volumes_ml[label]) for scan in complete_scans]
        summary: dict[str, Any] = {
            "name": scans.names.get(class_number, ""),
            "failure": correction.failure,
            "interval_factors": correction.interval_factors,
            "hits": int(pooled_matrix[label].sum()),
            "agreed": int(pooled_matrix[label, label]),
            "missed": int(pooled_matrix[label, 0]),
            "found": int(pooled_matrix[:, label].sum()),
        }
        if complete_scans:
            summary |= compute_volume_agreement(np.array(true_ml), np.array(predicted_ml))
        classes[str(class_number)] = summary
        for scan, true, predicted in zip(complete_scans, true_ml, predicted_ml, strict=True):
            volumes_ml = {"cavalieri_ml": true, "predicted_ml": predicted}
            per_case.append(
                {"scan": scan.name, "class": class_number, **volumes_ml, "dice": _compute_dice(scan, label)}
            )
    return {"classes": classes, "per_case": per_case}


def _compute_point_volumes_ml(evaluations: Sequence[ScanEvaluation], scans: ScanSet) -> dict[str, float]:
    """Return the volume that one annotated point represents, by name, for the completely labelled scans."""
    if scans.from_masks:
        return {evaluation.name: float(evaluation.voxel_ml) for evaluation in evaluations}
    names = {evaluation.name for evaluation in evaluations}
    grids = {case.name: case.read_grid() for case in scans.cases if case.name in names}
    return {name: grid.point_ml for name, grid in grids.items() if grid.is_complete}


def write_evaluations(path: Path, evaluations: Sequence[ScanEvaluation], plan: Plan) -> None:
    """Write a CSV table with one row per held-out scan and class."""
    rows = []
    for scan in evaluations:
        for label, class_number in enumerate(plan.classes, 1):
            counts = scan.confusion_matrix[label].sum(), scan.confusion_matrix[:, label].sum()
            dice = _compute_dice(scan, label)
            scores = "" if dice is None else f"{dice:.4f}", f"{scan.volumes_ml[label]:.6g}"
            rows.append([scan.name, scan.fold_number, class_number, plan.names.get(class_number, ""), *counts, *scores])
    write_csv(path, _TABLE_HEADER, rows)


def _compute_dice(evaluation: ScanEvaluation, label: int) -> float | None:
    matrix = evaluation.confusion_matrix
    total_count = matrix[label].sum() + matrix[:, label].sum()
    return float(2 * matrix[label, label] / total_count) if total_count else None
