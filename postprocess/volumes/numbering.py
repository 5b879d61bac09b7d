"""A check that the truth and the predictions use the same class numbers."""

from collections import Counter

import numpy as np


class ClassNumberingCheck:
    """Accumulates a confusion matrix, to detect a class that the other side has under another number."""

    def __init__(self) -> None:
        self.voxel_counts: Counter[tuple[int, int]] = Counter()  # by true and predicted class

    def add_case(self, truth: np.ndarray, prediction: np.ndarray) -> None:
        """Count the class pairs of two label arrays of the same shape."""
        is_foreground = (truth > 0) | (prediction > 0)
        pair_codes = truth[is_foreground].astype(np.int64) << 16 | prediction[is_foreground]
        codes, counts = np.unique(pair_codes, return_counts=True)
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
            self.voxel_counts[divmod(code, 2**16)] += count

    def get_error_message(self) -> str | None:
        """Describe a class that has another number on the other side, or return None. A missed organ is no error."""
        if mismatch := _find_renumbered_class(self.voxel_counts):
            return f"class {mismatch[0]} of the truth is class {mismatch[1]} in the predictions"
        transposed = Counter({(predicted, true): count for (true, predicted), count in self.voxel_counts.items()})
        if mismatch := _find_renumbered_class(transposed):
            return f"class {mismatch[0]} of the predictions is class {mismatch[1]} in the truth"
        return None


def _find_renumbered_class(voxel_counts: Counter[tuple[int, int]]) -> tuple[int, int] | None:
    """Return a class that only the first side has, and the second side's class on over half of its voxels."""
    first_labels = {first for first, _ in voxel_counts}
    second_labels = {second for _, second in voxel_counts} - {0}
    for label in sorted(first_labels - second_labels - {0}):
        overlaps = Counter({second: count for (first, second), count in voxel_counts.items() if first == label})
        ((other_label, count),) = overlaps.most_common(1)
        is_renumbered = len(second_labels) == 1 or other_label not in first_labels
        if other_label and is_renumbered and 2 * count > overlaps.total():
            return label, other_label
    return None
