"""Per-image metrics: Dice, aggregated Jaccard index (AJI), panoptic quality (PQ), F1 and box detection rate."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from dotseg.core.nuclei.instances import Instance, compute_sparse_box_iou, stack_boxes_xyxy
from dotseg.postprocess.nuclei.metrics.overlap import Overlaps

DETECTION_IOUS = tuple(round(0.25 + 0.05 * step, 2) for step in range(11))


def compute_mask_scores(overlaps: Overlaps) -> dict[str, float]:
    """Compute `dice`, `aji`, `pq` and `f1` of non-overlapping predictions. All are 1 if both sides are empty."""
    instance_count = len(overlaps.true_areas) + len(overlaps.predicted_areas)
    if not instance_count:
        return dict.fromkeys(("dice", "aji", "pq", "f1"), 1.0)
    matched_ious = overlaps.iou[overlaps.iou > 0.5]
    return {
        "dice": float(2 * overlaps.intersection.sum() / (overlaps.true_areas.sum() + overlaps.predicted_areas.sum())),
        "aji": _compute_aggregated_jaccard(overlaps),
        "pq": float(2 * matched_ious.sum() / instance_count),
        "f1": 2 * len(matched_ious) / instance_count,
    }


def _compute_aggregated_jaccard(overlaps: Overlaps) -> float:
    """Compute the AJI (Kumar et al., 2017). Each true nucleus takes its best IoU; intersection breaks ties."""
    order = np.lexsort((overlaps.predicted_indices, -overlaps.intersection, -overlaps.iou))
    best = order[np.unique(overlaps.true_indices[order], return_index=True)[1]]
    missed_area = np.delete(overlaps.true_areas, overlaps.true_indices[best]).sum()
    unmatched_area = np.delete(overlaps.predicted_areas, overlaps.predicted_indices[best]).sum()
    union_area = overlaps.union[best].sum() + missed_area + unmatched_area
    return float(overlaps.intersection[best].sum() / union_area)


def compute_detection_rates(truth: Sequence[Instance], predictions: Sequence[Instance]) -> np.ndarray:
    """Compute the fraction of true boxes that can be matched one-to-one above each of `DETECTION_IOUS`."""
    true, predicted, iou = compute_sparse_box_iou(stack_boxes_xyxy(truth), stack_boxes_xyxy(predictions))
    rates = []
    for threshold in DETECTION_IOUS:
        hit = iou > threshold
        graph = csr_array((iou[hit], (true[hit], predicted[hit])), shape=(len(truth), len(predictions)))
        rates.append(np.count_nonzero(maximum_bipartite_matching(graph) >= 0) / len(truth))
    return np.array(rates)
