"""Post-processing fitted per class on held-out points: component filtering and bias correction."""

from dataclasses import dataclass

import numpy as np
import scipy

from dotseg.core.settings import Settings

LOGIT_OFFSETS = (-2.0, -1.0, 0.0, 1.0, 2.0)  # at which the held-out scans are segmented
ZERO_OFFSET_INDEX = LOGIT_OFFSETS.index(0)
PROBABILITY_EXPONENT = 4.0  # chosen on folds of training scans
MIN_SCAN_COUNT = 3
_MIN_UNTESTED_OFFSET_SCAN_COUNT = 6  # with fewer, the degree of freedom that an offset costs widens the interval much
_OFFSET_CANDIDATE_COUNT = 41
MIN_DICE = 0.5  # below which a class has failed: its masks are more wrong than right
_MAX_MARGIN = float(np.log(4))  # a wider interval is uninformative


class Correction(Settings):
    """The post-processing of one class, and what its validation established.

    Attributes:
        offset: Added to the class's logit.
        drops_strays: Whether small connected components are removed.
        probability_exponent: See `remove_small_components`. The default is that of run format 2.
        margin: The half-width of the 95% prediction interval of the log volume, or None if it was not measured.
        volume_range_ml: The predicted volumes for which `margin` was measured. None is any volume.
        failure: The flag of every result of a class that failed validation, or None.
    """

    offset: float = 0.0
    drops_strays: bool = False
    probability_exponent: float = 0.0
    margin: float | None = None
    volume_range_ml: tuple[float, float] | None = None
    failure: str | None = None

    @property
    def interval_factors(self) -> tuple[float, float] | None:
        """The bounds of the 95% prediction interval as multiples of the volume, or None if the class has none."""
        if self.margin is None or self.margin > _MAX_MARGIN or self.failure:
            return None
        return float(np.exp(-self.margin)), float(np.exp(self.margin))

    def is_in_volume_range(self, volume_ml: float) -> bool:
        """Return whether `volume_ml` is positive and within `volume_range_ml`."""
        min_ml, max_ml = self.volume_range_ml or (0, np.inf)
        return bool(min_ml < volume_ml < max_ml)

    def compute_interval_ml(self, volume_ml: float) -> tuple[float, float] | None:
        """Return the 95% prediction interval of a volume, or None where validation does not support one."""
        if not (self.interval_factors and self.is_in_volume_range(volume_ml)):
            return None
        low_factor, high_factor = self.interval_factors
        return volume_ml * low_factor, volume_ml * high_factor


def describe_failure(dice: float, is_held_out: bool = True) -> str | None:
    """Return the `failure` of a class with this Dice on held-out or on training scans, or None if it passed."""
    if dice >= MIN_DICE:
        return None
    scans = "held-out scans" if is_held_out else "its own training scans"
    return f"the model failed validation, with Dice {dice:.2f} on {scans}, so its masks and volumes are unusable"


@dataclass(frozen=True)
class PointCounts:
    """Counts of one class's grid points in the held-out scans.

    Attributes:
        hits: (scans,) points that are labelled as the class.
        predicted: (scans, 2, offsets) points that are predicted as it. Axis 1 is before and after the removal of
            small components, and axis 2 follows `LOGIT_OFFSETS`.
        true_positives: (scans, 2, offsets) points that are both.
    """

    hits: np.ndarray
    predicted: np.ndarray
    true_positives: np.ndarray


def fit_correction(counts: PointCounts, allow_offset: bool = True) -> Correction:
    """Fit one class's component filter and logit offset. The offset needs three scans in which the class occurs."""
    if not counts.hits.any():
        return Correction()
    dice = 2 * counts.true_positives.sum(0) / (counts.predicted.sum(0) + counts.hits.sum())  # (2, offsets)
    variant = int(dice[1].mean() >= dice[0].mean())  # a tie filters, since most small components miss every point
    offset = 0.0
    if allow_offset and np.count_nonzero(counts.hits) >= MIN_SCAN_COUNT:
        predicted = counts.predicted[:, variant]
        offset = _fit_logit_offset(counts.hits, predicted, counts.true_positives[:, variant])
        offset = _limit_logit_offset(offset, counts.hits, predicted)
    return Correction(offset=offset, drops_strays=bool(variant), probability_exponent=PROBABILITY_EXPONENT)


def _fit_logit_offset(hits: np.ndarray, predicted: np.ndarray, true_positives: np.ndarray) -> float:
    """Return the offset that removes a significant volume bias, shrunk by its standard error (James-Stein).

    A negative bias needs no test up to the offset that maximises the expected Dice, since an uncertain model is
    expected to have one: the best threshold of calibrated probabilities is half the Dice (Lipton et al., 2014).

    Args:
        hits: (scans,).
        predicted: (scans, offsets).
        true_positives: (scans, offsets).
    """
    biases = predicted.sum(0) / hits.sum() - 1  # (offsets,)
    bias = biases[ZERO_OFFSET_INDEX]
    residuals = predicted[:, ZERO_OFFSET_INDEX] - (1 + bias) * hits
    disagreement_count = hits.sum() + (predicted - 2 * true_positives)[:, ZERO_OFFSET_INDEX].sum()
    # A few scans may agree by chance, so the grid's sampling variance is a lower bound.
    standard_error = np.sqrt(max(len(hits) * np.var(residuals, ddof=1), disagreement_count)) / hits.sum()
    monotonic_biases = np.maximum.accumulate(biases)
    if abs(bias) > scipy.stats.t.ppf(0.975, len(hits) - 1) * standard_error:
        residual_bias = standard_error**2 / bias
        return float(np.interp(residual_bias, monotonic_biases, LOGIT_OFFSETS))
    dice = 1 - disagreement_count / (hits.sum() + predicted[:, ZERO_OFFSET_INDEX].sum())
    if bias >= 0 or dice < MIN_DICE or np.count_nonzero(hits) < _MIN_UNTESTED_OFFSET_SCAN_COUNT:
        return 0.0
    return float(min(np.interp(0, monotonic_biases, LOGIT_OFFSETS), np.log((2 - dice) / dice)))


def _limit_logit_offset(offset: float, hits: np.ndarray, predicted: np.ndarray) -> float:
    """Return the value from 0 to `offset` that minimises the scans' squared log volume errors.

    The total bias can also be removed by false positives in some scans that cancel the misses in others.

    Args:
        hits: (scans,).
        predicted: (scans, offsets).
    """
    candidates = np.linspace(0, offset, _OFFSET_CANDIDATE_COUNT)
    interpolated = np.array([np.interp(candidates, LOGIT_OFFSETS, counts) for counts in predicted])
    log_errors = compute_log_errors(hits[:, None], interpolated)  # (scans, candidates)
    return float(candidates[np.sum(log_errors**2, 0).argmin()])


def compute_log_errors(hits: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the log ratios of predicted points to hits, which are finite for counts of 0."""
    return np.log((predicted + 0.5) / (hits + 0.5))
