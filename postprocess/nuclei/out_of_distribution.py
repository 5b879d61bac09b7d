"""Out-of-distribution checks for nuclei: an unfamiliar stain, and a low recall of the starter's detections."""

from collections.abc import Sequence

import numpy as np
import scipy

from dotseg.core.nuclei.stains import DARK_BACKGROUND_THRESHOLD
from dotseg.core.settings import Settings

_MAX_COLOUR_ANGLE_DEGREES = 14  # between an image's stain direction and the nearest training image's
_MIN_RELATIVE_RECALL = 0.8  # relative to the annotated fraction in the training images
_SIGNIFICANCE_LEVEL = 0.02


class ReferenceStatistics(Settings):
    """Statistics of a model's training images. The defaults flag nothing.

    Attributes:
        colours: The images' stain directions.
        wanted_share: The fraction of the starter's confident detections that were annotated.
    """

    colours: tuple[tuple[float, ...], ...] = ()
    wanted_share: float = 0.0

    def get_colour_flag(self, colour: np.ndarray) -> str:
        """Return a message if the (3,) stain direction `colour` is unfamiliar, or else an empty string."""
        if not self.colours:
            return ""
        cosines = np.clip(np.array(self.colours) @ colour, -1, 1)
        nearest_degrees = np.degrees(np.arccos(cosines.max()))
        return "its stain is unlike that of any training image" if nearest_degrees > _MAX_COLOUR_ANGLE_DEGREES else ""

    def get_low_recall_flag(self, confident_count: int, detected_count: int) -> str:
        """Return a message if the model's recall is significantly low by a binomial test, or else an empty string.

        Args:
            confident_count: The number of the starter's confident detections in a sample of the image.
            detected_count: How many of those the model detected too.
        """
        if detected_count >= _MIN_RELATIVE_RECALL * self.wanted_share * confident_count:
            return ""
        p_value = scipy.special.bdtr(detected_count, confident_count, 0.95 * self.wanted_share)
        if p_value > _SIGNIFICANCE_LEVEL:
            return ""
        return (
            f"nuclei look missed: of {confident_count} clear ones in a sample, the model found {detected_count}; "
            "click some here"
        )


def compute_stain_direction(patches: Sequence[np.ndarray]) -> np.ndarray:
    """Compute the (3,) unit vector of the mean optical density of the strongly stained pixels of uint8 RGB patches.

    On a dark background it is the negated intensity, so that fluorescence never resembles a brightfield stain.
    """
    pixels = np.concatenate([patch[::3, ::3].reshape(-1, 3) for patch in patches]).astype(np.float32)
    has_dark_background = np.median(pixels.max(1)) < DARK_BACKGROUND_THRESHOLD
    densities = -(pixels + 1) if has_dark_background else -np.log((pixels + 1) / 257)
    strengths = np.abs(densities).sum(1)
    direction = densities[strengths >= np.percentile(strengths, 85)].mean(0, dtype=float)
    return direction / np.linalg.norm(direction)
