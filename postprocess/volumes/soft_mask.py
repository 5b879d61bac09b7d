"""Labels with the uncertainty of each voxel: the result of a model or of a fill, which corrections then update."""

from typing import NamedTuple, Self

import numpy as np

MAX_UNCERTAINTY = 255
_STEPS_PER_PROBABILITY = 512  # so that the most uncertain label still has positive log-odds
_MIN_ERROR_PROBABILITY = 0.004  # keeps the log-odds of a certain voxel finite


class SoftMask(NamedTuple):
    """A mask, in two bytes per voxel for up to 255 classes.

    Attributes:
        labels: (X, Y, Z), with 0 for background.
        uncertainty: (X, Y, Z) uint8. It is linear in the probability that the label is wrong, from 0 for none to
            `MAX_UNCERTAINTY` for a half or more.
    """

    labels: np.ndarray
    uncertainty: np.ndarray

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Self:
        """Return a mask whose `labels` are all certain."""
        return cls(labels, np.zeros(labels.shape, np.uint8, order="F"))  # as in a file

    def copy(self) -> Self:
        """Copy both arrays, and keep their memory order."""
        return type(self)(self.labels.copy("K"), self.uncertainty.copy("K"))


def encode_uncertainty(probabilities: np.ndarray) -> np.ndarray:
    """Convert the probabilities that labels are right to a `SoftMask.uncertainty`."""
    return (_STEPS_PER_PROBABILITY * (1 - probabilities)).round().clip(0, MAX_UNCERTAINTY).astype(np.uint8)


def decode_probabilities(uncertainty: np.ndarray) -> np.ndarray:
    """Convert a `SoftMask.uncertainty` to the float32 probabilities that the labels are right."""
    return 1 - uncertainty / np.float32(_STEPS_PER_PROBABILITY)


def decode_log_odds(uncertainty: np.ndarray) -> np.ndarray:
    """Convert a `SoftMask.uncertainty` to the float32 log-odds that the labels are right, from 0 to about 5.5."""
    return compute_log_odds(decode_probabilities(uncertainty))


def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Convert probabilities to log-odds, from about -5.5 to 5.5."""
    probabilities = np.clip(probabilities, _MIN_ERROR_PROBABILITY, 1 - _MIN_ERROR_PROBABILITY)
    return np.log(probabilities / (1 - probabilities))
