"""The sparse table of intersections between true and predicted masks, from which all mask metrics are computed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dotseg.core.nuclei.instances import Instance


@dataclass(frozen=True)
class Overlaps:
    """One entry per overlapping pair, except `true_areas` and `predicted_areas`, which have one per nucleus."""

    true_indices: np.ndarray
    predicted_indices: np.ndarray
    intersection: np.ndarray
    true_areas: np.ndarray
    predicted_areas: np.ndarray

    @property
    def union(self) -> np.ndarray:
        return self.true_areas[self.true_indices] + self.predicted_areas[self.predicted_indices] - self.intersection

    @property
    def iou(self) -> np.ndarray:
        return self.intersection / self.union


def compute_mask_overlaps(truth: np.ndarray, predictions: Sequence[Instance]) -> Overlaps:
    """Intersect an (H, W) label image that has the labels 1..n with `predictions`, which may overlap each other."""
    covered_labels = [truth[instance.window][instance.mask] for instance in predictions]
    predicted_areas = np.array([len(labels) for labels in covered_labels], np.int64)
    true_areas = np.bincount(truth.ravel())[1:]
    # One entry per predicted pixel. Each pair of a prediction and a true label is encoded as one integer.
    pixel_labels = np.concatenate([np.empty(0, np.int64), *covered_labels])
    pixel_predictions = np.repeat(np.arange(len(predictions)), predicted_areas)
    base = max(len(true_areas), 1)
    pair_codes = (pixel_predictions * base + pixel_labels - 1)[pixel_labels > 0]
    unique_codes, intersection = np.unique(pair_codes, return_counts=True)
    predicted_indices, true_indices = np.divmod(unique_codes, base)
    return Overlaps(true_indices, predicted_indices, intersection, true_areas, predicted_areas)
