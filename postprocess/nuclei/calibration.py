"""Probability calibration: from a detector's score to the probability that an annotator would click the nucleus."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import scipy

from dotseg.core.nuclei.instances import Instance
from dotseg.core.settings import Settings

_SPARSE_IMAGE_NUCLEI = 10  # a pseudo-count, so that one uncertain detection on an empty image does not rank first


class Calibration(Settings):
    """Platt scaling of the scores' log-odds, and the threshold on calibrated scores. The default is the identity."""

    slope: float = 1.0
    intercept: float = 0.0
    min_score: float = 0.5

    @classmethod
    def fit_platt_scaling(
        cls,
        scores: np.ndarray,
        hits: np.ndarray,
        click_count: int,
        previous: Self | None = None,
        prior_weight: float = 1.0,
    ) -> Self:
        """Fit the scaling, and the threshold that maximises F1, on a validation set.

        Args:
            scores: (N,) raw scores in [0, 1].
            hits: (N,) whether each detection matched a click.
            click_count: Of all clicks, matched or not.
            previous: The centre of a Gaussian prior on the parameters, and the result if nothing matched.
            prior_weight: Half the precision of that prior.
        """
        previous = previous or cls()
        if not hits.any():
            return previous
        prior = previous.slope, previous.intercept
        log_odds = _compute_log_odds(scores)

        def compute_loss(parameters: np.ndarray) -> float:
            logits = parameters[0] * log_odds + parameters[1]
            cross_entropy = (np.logaddexp(0, logits) - hits * logits).sum()
            return float(cross_entropy + prior_weight * np.square(parameters - prior).sum())

        slope, intercept = scipy.optimize.minimize(compute_loss, prior, bounds=((0.1, None), (None, None))).x
        # A detection raises F1 if its probability exceeds half the best F1 (Lipton et al., 2014). That threshold has
        # a lower variance than the score at which F1 peaks.
        true_positive_counts = hits[np.argsort(-scores)].cumsum()
        detection_counts = np.arange(1, len(hits) + 1)
        best_f1 = (2 * true_positive_counts / (detection_counts + click_count)).max()
        return cls(slope=slope, intercept=intercept, min_score=best_f1 / 2)

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """Return the calibrated probabilities of raw `scores`."""
        return 0.5 + 0.5 * np.tanh((self.slope * _compute_log_odds(scores) + self.intercept) / 2)

    def calibrate_detections(self, detections: Sequence[Instance]) -> list[Instance]:
        """Return copies of `detections` with calibrated scores."""
        raw_scores = np.array([nucleus.score for nucleus in detections])
        probabilities = self(raw_scores).round(6).tolist()
        return [replace(nucleus, score=score) for nucleus, score in zip(detections, probabilities, strict=True)]


def _compute_log_odds(scores: np.ndarray) -> np.ndarray:
    return 2 * np.arctanh(2 * np.clip(scores, 1e-6, 1 - 1e-6) - 1)


def compute_calibration_error(probabilities: np.ndarray, hits: np.ndarray) -> float:
    """Compute the expected calibration error (ECE) over ten bins of equal width."""
    bins = (probabilities * 10).astype(int).clip(0, 9)
    summed_errors = np.bincount(bins, probabilities - hits)
    return float(np.abs(summed_errors).sum() / max(len(probabilities), 1))


def compute_expected_errors(probabilities: np.ndarray, min_score: float) -> np.ndarray:
    """Return each detection's probability of being a false positive if kept, or a false negative if dropped."""
    return np.where(probabilities >= min_score, 1 - probabilities, probabilities)


def compute_uncertainty(expected_errors: np.ndarray, expected_nuclei: np.ndarray) -> np.ndarray:
    """Compute the uncertainty of a region or an image: its smoothed ratio of expected errors to expected nuclei."""
    return expected_errors / (expected_nuclei + _SPARSE_IMAGE_NUCLEI)
