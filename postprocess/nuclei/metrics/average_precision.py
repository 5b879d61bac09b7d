"""COCO's average precision (AP), without its limit of 100 detections per image.

pycocotools computes the IoU of every pair of nuclei in an image. This module needs only the overlapping pairs.
"""

import numpy as np

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class AveragePrecision:
    """Accumulates matches over images, for AP over all their detections."""

    def __init__(self) -> None:
        self.scores: list[np.ndarray] = []
        self.hits: list[np.ndarray] = []
        self.true_count = 0

    def add_image(
        self,
        true_indices: np.ndarray,
        predicted_indices: np.ndarray,
        iou: np.ndarray,
        scores: np.ndarray,
        true_count: int,
    ) -> None:
        """Match one image's predictions at every IoU threshold.

        Args:
            true_indices, predicted_indices, iou: (pairs,) with one entry per overlapping pair.
            scores: (predictions,).
        """
        hits = np.zeros((len(scores), len(_IOU_THRESHOLDS)), bool)
        matched = np.zeros((true_count, len(_IOU_THRESHOLDS)), bool)
        # Predictions are matched in descending order of score. Among equal IoUs, pycocotools takes the last nucleus.
        order = np.lexsort((-true_indices, -iou, predicted_indices, -scores[predicted_indices]))
        for pair in order[iou[order] >= _IOU_THRESHOLDS[0]]:
            match = (iou[pair] >= _IOU_THRESHOLDS) & ~hits[predicted_indices[pair]] & ~matched[true_indices[pair]]
            hits[predicted_indices[pair]] |= match
            matched[true_indices[pair]] |= match
        self.scores.append(scores)
        self.hits.append(hits)
        self.true_count += true_count

    def compute_metrics(self) -> dict[str, float]:
        """Compute AP over the IoU thresholds 0.5 to 0.95, AP50 and AP75. It requires at least one true nucleus."""
        hits, _ = self.sort_hits()
        by_iou = compute_average_precisions(hits, self.true_count)
        return {"ap": float(np.mean(by_iou)), "ap50": by_iou[0], "ap75": by_iou[5]}

    def sort_hits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (thresholds, predictions) hits by descending score, and each prediction's image index."""
        order = np.argsort(-np.concatenate(self.scores), kind="stable")
        image_indices = np.repeat(np.arange(len(self.scores)), [len(scores) for scores in self.scores])
        return np.concatenate(self.hits)[order].T, image_indices[order]


def compute_average_precisions(sorted_hits: np.ndarray, true_count: int) -> list[float]:
    """Compute AP at each IoU threshold, from (thresholds, predictions) booleans in descending order of score."""
    by_iou = []
    for hits in sorted_hits:
        ranks = np.flatnonzero(hits) + 1
        true_positives = np.arange(1, len(ranks) + 1)
        precision = np.append(true_positives / ranks, 0)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        by_iou.append(float(envelope[np.searchsorted(true_positives / true_count, _RECALL_THRESHOLDS)].mean()))
    return by_iou
