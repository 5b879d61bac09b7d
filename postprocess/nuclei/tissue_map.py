"""Where an image's nuclei were counted, and what was excluded for which cause."""

from dataclasses import dataclass

import numpy as np

from dotseg.postprocess.nuclei.quality import Quality

BACKGROUND, ANALYSED = 0, 1
# The description of each cause of exclusion. Results store the labels, so new causes are appended.
EXCLUSION_CAUSES = {
    "ink": "pen or ink",
    "debris": "dust or a coverslip's edge",
    "fold": "folds",
    "blood": "blood",
    "blur": "out of focus",
}
EXCLUSION_LABELS = {cause: Quality[cause.upper()].value for cause in EXCLUSION_CAUSES}


@dataclass(frozen=True)
class TissueMap:
    """A label image that spans the whole image at a lower resolution.

    Attributes:
        labels: (h, w) uint8. `ANALYSED` is the counted tissue, or the counted part of the regions. `BACKGROUND` is
            glass, unscanned area and anything outside the regions. Other values are `EXCLUSION_LABELS`.
    """

    labels: np.ndarray

    @property
    def analysed_mask(self) -> np.ndarray:
        """The (h, w) mask of the area in which nuclei were counted."""
        return np.asarray(self.labels == ANALYSED)

    @property
    def excluded_mask(self) -> np.ndarray:
        """The (h, w) mask of the area that was excluded for any cause."""
        return self.labels > ANALYSED

    def compute_excluded_fractions(self) -> dict[str, float]:
        """Return the area of each cause that occurs, as a fraction of the analysed and excluded area, largest first."""
        pixel_counts = {cause: np.count_nonzero(self.labels == label) for cause, label in EXCLUSION_LABELS.items()}
        total_count = np.count_nonzero(self.labels)
        ranked = sorted(pixel_counts.items(), key=lambda item: -item[1])
        return {cause: float(count / total_count) for cause, count in ranked if count}
