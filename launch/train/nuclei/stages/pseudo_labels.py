"""Pseudo-labels for fine-tuning: the starting detector's outline where a click confirms it, and else the tracer's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance, build_label_image, resolve_overlaps
from dotseg.core.nuclei.outlines import sample_nearest_pixels
from dotseg.inference.nuclei.labellers import TracerLabeller
from dotseg.postprocess.nuclei.comparison import touches_image_edge
from dotseg.postprocess.nuclei.metrics.overlap import compute_mask_overlaps

_MIN_SCORE, _MIN_CONFIDENT_SCORE = 0.4, 0.62  # raw scores
_MIN_NUCLEI_FOR_RADIUS = 3
# A click confirms a detection up to this multiple of the clicks' typical distance from a centroid, in radii.
_OFFSET_FACTOR, _MIN_OFFSET_LIMIT = 1.5, 0.35


class PseudoLabels(NamedTuple):
    """One image's training targets.

    Attributes:
        ignored: Detections that the image's edge truncates and that have no click, which may lie outside the image.
    """

    instances: list[Instance]
    ignored: list[Instance]


def build_pseudo_labels(
    tracer: TracerLabeller, image: np.ndarray, clicks: Clicks, detections: Sequence[Instance]
) -> PseudoLabels:
    """Outline the nucleus at each click in an (H, W, 3) uint8 image.

    Args:
        detections: The starting model's, with raw scores and without overlaps.
    """
    detections = [nucleus for nucleus in detections if nucleus.score >= _MIN_SCORE]
    clicked_labels = sample_nearest_pixels(build_label_image(detections, image.shape[:2]), clicks.points_xy)
    click_counts = np.bincount(clicked_labels, minlength=len(detections) + 1)[1:]
    ignored = [
        nucleus for nucleus in compress(detections, click_counts == 0) if touches_image_edge(nucleus, image.shape)
    ]

    max_offset = max(_OFFSET_FACTOR * tracer.click_offset, _MIN_OFFSET_LIMIT)
    confirmed = []
    for label, point_xy in zip(clicked_labels.tolist(), clicks.points_xy, strict=True):
        if label and click_counts[label - 1] == 1:
            nucleus = detections[label - 1]
            offset = math.dist(point_xy, nucleus.centroid_xy) / _compute_radius_px(nucleus)
            if nucleus.score >= _MIN_CONFIDENT_SCORE and offset <= max_offset:
                confirmed.append(nucleus)

    has_radius = len(confirmed) >= _MIN_NUCLEI_FOR_RADIUS
    radius_px = float(np.median(list(map(_compute_radius_px, confirmed)))) if has_radius else None
    instances = tracer.trace_instances(image, clicks, radius_px)
    # Without agreement, the detection may be one part of a long nucleus.
    overlaps = compute_mask_overlaps(build_label_image(instances, image.shape[:2]), confirmed)
    for pair_index in np.flatnonzero(overlaps.iou > 0.5):
        traced_index = overlaps.true_indices[pair_index]
        nucleus = confirmed[overlaps.predicted_indices[pair_index]]
        instances[traced_index] = replace(instances[traced_index], x=nucleus.x, y=nucleus.y, mask=nucleus.mask)
    return PseudoLabels(resolve_overlaps(instances, image.shape[:2]), ignored)


def _compute_radius_px(nucleus: Instance) -> float:
    return math.sqrt(nucleus.area / math.pi)
