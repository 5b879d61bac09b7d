"""Evaluating detections against point annotations: one-to-one matching, precision, recall, F1 and count error."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress, product
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.clicks import Clicks, deduplicate_class_names
from dotseg.core.nuclei.instances import Instance, build_label_image, compute_centroids
from dotseg.core.nuclei.outlines import sample_nearest_pixels
from dotseg.postprocess.figures import ErrorPoints

_TOLERANCE_OFFSETS_XY = np.array([(x, y) for x, y in product(range(-2, 3), repeat=2) if x * x + y * y <= 4])


class ClickScores:
    """Accumulates matches between detections and clicks over images.

    Args:
        max_distance_px: The maximum distance from a click to a matching centroid. With None, a click matches a nucleus
            whose mask is within 2 px of it.
    """

    def __init__(self, max_distance_px: float | None = None) -> None:
        self.max_distance_px = max_distance_px
        self.per_image: dict[str, dict[str, float]] = {}
        self.scores: list[float] = []  # of every evaluated detection
        self.hits: list[bool] = []
        self.by_class: dict[str, Counter[str]] = {name: Counter() for name in ("clicks", "predicted", "matched")}
        self.error_points: dict[str, ErrorPoints] = {}  # by image
        # By image: the counts of (clicked class, predicted class), case-folded, with "" for no match.
        self.class_pair_counts: dict[str, Counter[tuple[str, str]]] = {}

    def add_image(self, name: str, clicks: Clicks, detections: Sequence[Instance], annotated_mask: np.ndarray) -> None:
        """Match one image's non-overlapping `detections` to its clicks.

        Args:
            annotated_mask: (H, W). Outside it, nothing counts as a false positive or a false negative.
        """
        centroids_xy = compute_centroids(detections)
        click_indices = match_clicks(
            clicks.points_xy, detections, centroids_xy, annotated_mask.shape, self.max_distance_px
        )
        is_hit = click_indices >= 0
        click_is_evaluated = sample_nearest_pixels(annotated_mask, clicks.points_xy) > 0
        # A matched detection is evaluated if its click is, wherever its own centroid lies.
        is_evaluated = sample_nearest_pixels(annotated_mask, centroids_xy) > 0
        is_evaluated[is_hit] = click_is_evaluated[click_indices[is_hit]]
        is_missed = click_is_evaluated.copy()
        is_missed[click_indices[is_hit]] = False

        # The appended "" is the class at the index -1 of unmatched detections.
        clicked_classes = np.array([*(class_name.casefold() for class_name in clicks.classes), ""], object)
        true_classes = clicked_classes[click_indices]
        predicted_classes = np.array([nucleus.category.casefold() for nucleus in detections], object)
        is_correct = is_hit & (true_classes == predicted_classes)

        self.per_image[name] = _compute_detection_metrics(
            int(click_is_evaluated.sum()), int(is_evaluated.sum()), int((is_hit & is_evaluated).sum())
        )
        self.by_class["clicks"].update(compress(clicks.classes, click_is_evaluated))
        for index in np.flatnonzero(is_evaluated).tolist():
            nucleus = detections[index]
            self.scores.append(nucleus.score)
            self.hits.append(bool(is_hit[index]))
            self.by_class["predicted"][nucleus.category] += 1
            self.by_class["matched"][nucleus.category] += int(is_correct[index])
        pair_counts = Counter(zip(true_classes[is_evaluated], predicted_classes[is_evaluated], strict=True))
        pair_counts.update((class_name, "") for class_name in clicked_classes[:-1][is_missed])
        self.class_pair_counts[name] = pair_counts
        self.error_points[name] = ErrorPoints(
            false_negatives_xy=clicks.points_xy[is_missed],
            false_positives_xy=centroids_xy[is_evaluated & ~is_hit],
            misclassified_xy=centroids_xy[is_evaluated & is_hit & ~is_correct],
        )

    def get_class_counts(self, classes: Sequence[str]) -> dict[str, list[tuple[int, int, int]]]:
        """Return, by class, the numbers of clicks, predictions and correctly classified matches in each image."""
        return {
            name: [
                _count_class_in_image(pair_counts, name.casefold()) for pair_counts in self.class_pair_counts.values()
            ]
            for name in classes
        }

    def compute_confusion_matrix(self, classes: Sequence[str]) -> list[list[int]]:
        """Return counts by clicked class (rows) and predicted class (columns). The last of each is for no match."""
        pair_counts = sum(self.class_pair_counts.values(), Counter())
        names = [*(name.casefold() for name in classes), ""]
        return [[pair_counts[clicked, predicted] for predicted in names] for clicked in names]

    @property
    def click_count(self) -> int:
        return self.by_class["clicks"].total()

    def compute_metrics(self) -> dict[str, Any]:
        """Compute the pooled, per-class and per-image metrics.

        Raises:
            DotsegError: If no click was evaluated.
        """
        if not self.click_count:
            raise DotsegError("the truth holds no click in any image, so there is nothing to score")
        absolute_count_error = sum(abs(row["predicted"] - row["clicks"]) for row in self.per_image.values())
        result: dict[str, Any] = {
            "images": len(self.per_image),
            **_compute_detection_metrics(self.click_count, len(self.hits), sum(self.hits)),
            "count_error": absolute_count_error / self.click_count,
            "count_bias": len(self.hits) / self.click_count - 1,
        }
        classes = deduplicate_class_names(self.by_class["clicks"])
        if len(classes) > 1:
            result["classes"] = {
                name: _compute_class_metrics(np.array(counts))
                for name, counts in self.get_class_counts(classes).items()
            }
        return result | {"per_image": self.per_image}


def match_clicks(
    points_xy: np.ndarray,
    detections: Sequence[Instance],
    centroids_xy: np.ndarray,
    shape_hw: Sequence[int],
    max_distance_px: float | None = None,
) -> np.ndarray:
    """Return each detection's click index, or -1, in a maximum matching by score and then by distance."""
    if max_distance_px is None:
        labels = build_label_image(detections, shape_hw)
        nearby_labels = sample_nearest_pixels(labels, points_xy[:, None] + _TOLERANCE_OFFSETS_XY)
        edges = [nearby_labels[nearby_labels > 0] - 1, np.nonzero(nearby_labels)[0]]
        detection_indices, click_indices = np.unique(edges, axis=1)
    else:
        click_tree = KDTree(points_xy)
        pairs = KDTree(centroids_xy).sparse_distance_matrix(click_tree, max_distance_px, output_type="ndarray")
        detection_indices = pairs["i"]
        click_indices = pairs["j"]
    distances = np.linalg.norm(centroids_xy[detection_indices] - points_xy[click_indices], axis=1)
    weights = np.array([2 + nucleus.score for nucleus in detections])[detection_indices] - 1e-9 * distances

    # Each detection also has a dummy column of weight 1, which stands for no match.
    click_count = len(points_xy)
    dummy_indices = np.arange(len(detections))
    rows = np.r_[detection_indices, dummy_indices]
    columns = np.r_[click_indices, click_count + dummy_indices]
    weights = np.r_[weights, np.ones(len(detections))]
    graph = coo_array((weights, (rows, columns)), shape=(len(detections), click_count + len(detections)))
    _, matched_columns = min_weight_full_bipartite_matching(graph.tocsr(), maximize=True)
    return np.where(matched_columns < click_count, matched_columns, -1)


def _count_class_in_image(pair_counts: Counter[tuple[str, str]], class_name: str) -> tuple[int, int, int]:
    click_count = sum(count for (clicked, _), count in pair_counts.items() if clicked == class_name)
    predicted_count = sum(count for (_, predicted), count in pair_counts.items() if predicted == class_name)
    return click_count, predicted_count, pair_counts[class_name, class_name]


def _compute_class_metrics(counts: np.ndarray) -> dict[str, float]:
    """Compute one class's metrics from its (images, 3) counts of clicks, predictions and matches."""
    click_count, predicted_count, matched_count = counts.sum(axis=0).tolist()
    detection_metrics = _compute_detection_metrics(click_count, predicted_count, matched_count)
    return detection_metrics | _compute_count_agreement(counts[:, 0], counts[:, 1])


def _compute_count_agreement(clicked: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Compare one class's per-image counts. Pearson's r requires three images and counts that vary."""
    agreement = {"count_bias": float(predicted.sum() / clicked.sum() - 1)}
    if len(clicked) > 2 and np.ptp(clicked) and np.ptp(predicted):
        agreement["count_correlation"] = float(np.corrcoef(clicked, predicted)[0, 1])
    return agreement


def _compute_detection_metrics(click_count: int, predicted_count: int, matched_count: int) -> dict[str, float]:
    """Compute precision, recall and F1, which are 1 if there are neither clicks nor predictions."""
    return {
        "clicks": click_count,
        "predicted": predicted_count,
        "precision": matched_count / predicted_count if predicted_count else float(not click_count),
        "recall": matched_count / click_count if click_count else 1.0,
        "f1": 2 * matched_count / (click_count + predicted_count) if click_count + predicted_count else 1.0,
    }
