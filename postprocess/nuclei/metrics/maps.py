"""Evaluating an entropy map as a foreground classifier: Dice by threshold, and the ROC curve."""

from dataclasses import dataclass

import numpy as np

THRESHOLDS_NATS = np.linspace(0, np.log(2), 140)
FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)


@dataclass(frozen=True)
class MapScore:
    """The metrics of one entropy map."""

    peak_dice: float
    auroc: float
    dice_curve: np.ndarray  # at THRESHOLDS_NATS
    roc_curve: np.ndarray  # the true-positive rate at FALSE_POSITIVE_RATES


def score_entropy_map(entropy: np.ndarray, foreground: np.ndarray) -> MapScore | None:
    """Evaluate an (H, W) map at every threshold. Return None if the boolean `foreground` has only one value."""
    if foreground.all() or not foreground.any():
        return None
    # Entry k counts the pixels at the k highest levels, so tied pixels cross a threshold together.
    negated_levels, level_indices = np.unique(-entropy.astype(np.float32).ravel(), return_inverse=True)
    true_positives = np.r_[0, np.bincount(level_indices, foreground.ravel()).cumsum()]
    positives = np.r_[0, np.bincount(level_indices).cumsum()]
    false_positives = positives - true_positives
    dice = 2 * true_positives / (positives + true_positives[-1])
    true_positive_rate = true_positives / true_positives[-1]
    false_positive_rate = false_positives / false_positives[-1]
    return MapScore(
        peak_dice=float(dice.max()),
        auroc=float(np.trapezoid(true_positive_rate, false_positive_rate)),
        dice_curve=dice[np.searchsorted(negated_levels, -THRESHOLDS_NATS)],
        roc_curve=np.interp(FALSE_POSITIVE_RATES, false_positive_rate, true_positive_rate),
    )
