"""The nuclei prediction that the Python API returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from dotseg.core.nuclei.instances import Instance, build_label_image, compute_centroids
from dotseg.core.nuclei.table import Table


@dataclass  # not frozen, since Lightning copies what `predict_step` returns field by field
class FoundNuclei:
    """The N nuclei predicted in one image. The nucleus with id i in `labels` has index i - 1 in the other fields.

    Attributes:
        labels: (H, W) int32 instance ids, with 0 for background.
        centroids_xy: (N, 2), in pixel indices.
        scores: (N,) confidences from 0 to 1.
        classes: N class names.
        flags: The reasons to review this result, or an empty string.
        table: The columns of the image's CSV file, as `pandas.DataFrame` accepts them.
        summary: The image's rows of `summary.csv`.
    """

    labels: np.ndarray
    centroids_xy: np.ndarray
    scores: np.ndarray
    classes: list[str]
    flags: str = ""
    table: Table = field(default_factory=dict)
    summary: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_instances(cls, nuclei: Sequence[Instance], shape_hw: Sequence[int]) -> Self:
        """Build the prediction from non-overlapping instances."""
        scores = np.array([nucleus.score for nucleus in nuclei])
        classes = [nucleus.category for nucleus in nuclei]
        return cls(build_label_image(nuclei, shape_hw[:2]), compute_centroids(nuclei), scores, classes)
