"""Dice on labelled points. A grid is independent of the anatomy, so this estimates the dense Dice."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def compute_confusion_matrix(target: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return (class_count + 1, class_count + 1) counts by true and predicted class, with background at index 0.

    Voxels where `target` is -1 are unlabelled, and are not counted.
    """
    size = class_count + 1
    is_labelled = target >= 0
    pairs = target[is_labelled].astype(np.uint16) * size + prediction[is_labelled]
    return np.bincount(pairs, minlength=size * size).reshape(size, size)


def compute_point_dice(confusion_matrices: Sequence[np.ndarray], classes: Sequence[int]) -> dict[str, Any]:
    """Return the Dice of each class and their mean, pooled over scans. A class that neither side has is omitted."""
    table = np.sum(confusion_matrices, 0)
    totals = (table.sum(0) + table.sum(1))[1:].tolist()
    true_positives = table.diagonal()[1:].tolist()
    rows = zip(classes, true_positives, totals, strict=True)
    dice = {str(label): 2 * true_count / total for label, true_count, total in rows if total}
    counts = {"scans": len(confusion_matrices), "points": int(table.sum()), "hits": int(table[1:].sum())}
    return counts | ({"dice": float(np.mean(list(dice.values()))), "classes": dice} if dice else {})
