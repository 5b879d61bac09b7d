"""Metrics of a data set, accumulated image by image."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import (
    DEFAULT_CLASS,
    Instance,
    build_label_image,
    compute_sparse_box_iou,
    stack_boxes_xyxy,
)
from dotseg.postprocess.nuclei.metrics.average_precision import AveragePrecision
from dotseg.postprocess.nuclei.metrics.maps import FALSE_POSITIVE_RATES, THRESHOLDS_NATS, MapScore
from dotseg.postprocess.nuclei.metrics.matching import DETECTION_IOUS, compute_detection_rates, compute_mask_scores
from dotseg.postprocess.nuclei.metrics.overlap import compute_mask_overlaps


class InstanceScores:
    """Accumulates instance segmentation metrics over images.

    Means cover the images that have a true nucleus. AP pools all images, so false positives in empty ones count.

    Args:
        tissues: The tissue type of each image, by name, for bPQ and mPQ. By default all images have the same.
    """

    def __init__(self, tissues: Mapping[str, str] | None = None) -> None:
        self.tissues = tissues or {}
        self.class_pq: dict[str, float] = {}
        self.true_classes: set[str] = set()
        self.predicted_classes: set[str] = set()
        self.per_image: dict[str, dict[str, float]] = {}
        self.detection_rates: list[np.ndarray] = []
        self.average_precision = {"box": AveragePrecision(), "mask": AveragePrecision()}

    def add_image(
        self,
        name: str,
        true_instances: Sequence[Instance],
        shape_hw: Sequence[int],
        predictions: Sequence[Instance],
        candidates: Sequence[Instance],
    ) -> None:
        """Evaluate one image.

        Args:
            predictions: The final, non-overlapping instances.
            candidates: All detections, including those with low scores, for AP.
        """
        truth = build_label_image(true_instances, shape_hw)
        true_count = len(true_instances)
        mask_scores = compute_mask_scores(compute_mask_overlaps(truth, predictions))
        self.per_image[name] = mask_scores | {"true": true_count, "predicted": len(predictions)}
        true_classes = {instance.category for instance in true_instances}
        predicted_classes = {instance.category for instance in predictions}
        self.true_classes |= true_classes
        self.predicted_classes |= predicted_classes
        if true_instances:
            self.detection_rates.append(compute_detection_rates(true_instances, predictions))
            if len(true_classes | predicted_classes) == 1:
                self.class_pq[name] = mask_scores["pq"]
            else:
                self.class_pq[name] = _compute_mean_class_pq(true_instances, predictions, shape_hw)

        scores = np.array([instance.score for instance in candidates])
        boxes_xyxy = np.array([instance.evaluation_box_xyxy for instance in candidates], float).reshape(-1, 4)
        box_pairs = compute_sparse_box_iou(stack_boxes_xyxy(true_instances), boxes_xyxy)
        self.average_precision["box"].add_image(*box_pairs, scores, true_count)
        masks = compute_mask_overlaps(truth, candidates)
        self.average_precision["mask"].add_image(
            masks.true_indices, masks.predicted_indices, masks.iou, scores, true_count
        )

    def compute_metrics(self) -> dict[str, Any]:
        """Compute the metrics of all added images. `mpq` is present only if truth and predictions both have classes.

        Raises:
            DotsegError: If no image has a true nucleus.
        """
        rows = [row for row in self.per_image.values() if row["true"]]
        if not rows:
            raise DotsegError("the truth holds no nucleus in any image, so there is nothing to score")
        result: dict[str, Any] = {"images": len(rows)}
        for metric in ("dice", "aji", "pq", "f1"):
            result[metric] = float(np.mean([row[metric] for row in rows]))
        result["bpq"] = self._average_over_tissues({name: self.per_image[name]["pq"] for name in self.class_pq})
        if self.true_classes - {DEFAULT_CLASS} and self.predicted_classes - {DEFAULT_CLASS}:
            result["mpq"] = self._average_over_tissues(self.class_pq)
        rates = np.mean(self.detection_rates, axis=0).tolist()
        result["detection_rate"] = rates[DETECTION_IOUS.index(0.5)]
        for kind, average_precision in self.average_precision.items():
            result |= {f"{kind}_{metric}": value for metric, value in average_precision.compute_metrics().items()}
        result["curves"] = {"detection_rate": {"iou": list(DETECTION_IOUS), "rate": rates}}
        result["per_image"] = self.per_image
        return result

    def _average_over_tissues(self, by_image: Mapping[str, float]) -> float:
        """Average over each tissue's images and then over the tissues, as PanNuke does."""
        groups = defaultdict(list)
        for name, value in by_image.items():
            groups[self.tissues.get(name)].append(value)
        return float(np.mean([np.mean(values) for values in groups.values()]))


def _compute_mean_class_pq(
    true_instances: Sequence[Instance], predictions: Sequence[Instance], shape_hw: Sequence[int]
) -> float:
    """Average PQ over the classes in the image's ground truth, as PanNuke does."""
    by_class = []
    for name in {nucleus.category.casefold() for nucleus in true_instances}:
        class_truth = [nucleus for nucleus in true_instances if nucleus.category.casefold() == name]
        class_predictions = [nucleus for nucleus in predictions if nucleus.category.casefold() == name]
        overlaps = compute_mask_overlaps(build_label_image(class_truth, shape_hw), class_predictions)
        by_class.append(compute_mask_scores(overlaps)["pq"])
    return float(np.mean(sorted(by_class)))


def summarise_map_scores(scores: Sequence[MapScore]) -> dict[str, Any]:
    """Average the metrics and curves of entropy maps over images.

    Raises:
        DotsegError: If `scores` is empty.
    """
    if not scores:
        raise DotsegError("no true label image holds both nuclei and background, so there is nothing to score")
    dice = np.mean([score.dice_curve for score in scores], axis=0)
    roc = np.mean([score.roc_curve for score in scores], axis=0)
    return {
        "images": len(scores),
        "peak_dice": float(np.mean([score.peak_dice for score in scores])),
        "auroc": float(np.mean([score.auroc for score in scores])),
        "curves": {
            "dice": {"threshold_nats": THRESHOLDS_NATS.tolist(), "dice": dice.tolist()},
            "roc": {"false_positive_rate": FALSE_POSITIVE_RATES.tolist(), "true_positive_rate": roc.tolist()},
        },
    }
