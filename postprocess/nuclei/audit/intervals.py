"""Counts and shares of a group of domains, with 95% confidence intervals.

Errors cluster and are skewed upwards, so a sample that misses a cluster underestimates both the count and its variance,
and Student's interval covers about 90% at 20 tiles. These are score intervals instead, as Wilson's is: they take the
variance at the hypothesised count. The constants were chosen by simulation on training images.
"""

from typing import NamedTuple

import numpy as np
import scipy

from dotseg.postprocess.nuclei.audit.estimator import SampleFit

MIN_TILE_COUNT = 5  # for any interval, unless every tile is sampled
_PSEUDO_ERRORS = 0.25  # in nuclei; they keep the interval open for a class in which no error has been seen
# The slope of the log variance in the log count: independent errors below the estimate, and clustered ones above it.
_NEAR_SIDE_POWER, _FAR_SIDE_POWER = 1, 1.5
_ZERO_DISTANCE = 1.5  # in standard errors


class Estimates(NamedTuple):
    """(Q,) estimates with their 95% confidence limits. NaN stands for a value that the sample cannot support."""

    values: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


def estimate_counts(fit: SampleFit, domain_mask: np.ndarray, class_sets: np.ndarray) -> Estimates:
    """Estimate the nuclei in the domains of the (D,) `domain_mask`, for each row of the (Q, K) boolean `class_sets`.

    No estimate or limit is below the number of nuclei that were counted in the sample.
    """
    is_in_group = domain_mask[fit.domain_indices]
    counted = class_sets @ fit.counts[is_in_group].sum(0)
    totals = np.maximum(class_sets @ fit.totals[domain_mask].sum(0), counted)
    variances = _estimate_variances(fit, is_in_group, class_sets)
    lows, highs = _compute_limits(fit, totals, variances, _compute_relative_slopes(totals, variances))
    return Estimates(totals, np.maximum(lows, counted), highs)


def estimate_shares(
    fit: SampleFit, domain_mask: np.ndarray, class_sets: np.ndarray, denominator_classes: np.ndarray
) -> Estimates:
    """Estimate, as `estimate_counts` does, fractions of the nuclei of the (K,) boolean `denominator_classes`."""
    is_in_group = domain_mask[fit.domain_indices]
    class_totals = np.maximum(fit.totals[domain_mask].sum(0), fit.counts[is_in_group].sum(0))
    totals = class_sets @ class_totals
    denominator = denominator_classes @ class_totals or np.nan
    shares = totals / denominator
    variances = _estimate_variances(fit, is_in_group, class_sets - np.outer(shares, denominator_classes))
    relative_slopes = _compute_relative_slopes(totals, variances)
    relative_slopes -= _compute_relative_slopes(denominator - totals, variances)
    lows, highs = _compute_limits(fit, totals, variances, relative_slopes)
    return Estimates(shares, np.maximum(lows / denominator, 0), np.minimum(highs / denominator, 1))


def _estimate_variances(fit: SampleFit, is_in_group: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Return the variance of each of (Q, K) contrasts of the classes.

    Besides its own tiles, a group gets one tile with the whole sample's mean error, since it may have few or none.
    """
    tile_variances = (1 - fit.probabilities)[:, None] * (fit.influences @ contrasts.T) ** 2  # (n, Q)
    nucleus_variance = np.mean((1 - fit.probabilities) / fit.probabilities**2)  # of one wrong nucleus
    pseudo_variances = tile_variances.mean(0) + _PSEUDO_ERRORS * nucleus_variance
    return np.asarray(tile_variances[is_in_group].sum(0) + pseudo_variances)


def _compute_relative_slopes(totals: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return 1 / `totals`, bounded where a total is not clearly above zero."""
    return np.asarray(1 / np.sqrt(totals**2 + _ZERO_DISTANCE**2 * variances + 1))


def _compute_limits(
    fit: SampleFit, totals: np.ndarray, variances: np.ndarray, relative_slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Solve d² = t² V (1 + power * relative_slope * d) for the distance d from `totals` to each limit."""
    tile_count = len(fit.probabilities)
    if tile_count < MIN_TILE_COUNT and fit.probabilities.min() < 1:
        return np.full_like(totals, np.nan), np.full_like(totals, np.nan)
    squared_margins = _compute_t_quantile(tile_count) ** 2 * variances
    shifts = squared_margins * relative_slopes / 2
    low_shifts = shifts * np.where(shifts > 0, _NEAR_SIDE_POWER, _FAR_SIDE_POWER)
    high_shifts = shifts * np.where(shifts > 0, _FAR_SIDE_POWER, _NEAR_SIDE_POWER)
    lows = totals + low_shifts - np.sqrt(squared_margins + low_shifts**2)
    highs = totals + high_shifts + np.sqrt(squared_margins + high_shifts**2)
    return lows, highs


def _compute_t_quantile(tile_count: int | np.ndarray) -> np.ndarray:
    """Heavy-tailed errors give a variance estimate with about half of the usual degrees of freedom."""
    return np.asarray(scipy.special.stdtrit(tile_count / 2 + 2, 0.975))


def extrapolate_tile_count(relative_margin: float, target_margin: float, tile_count: int, max_count: int) -> int:
    """Extrapolate the sample size at which half the width of an interval falls to `target_margin`.

    Args:
        relative_margin: Half of its present width, as a fraction of the estimate.
        tile_count: The present sample size.
        max_count: The number of all tiles.
    """
    if relative_margin <= target_margin:
        return tile_count
    counts = np.geomspace(tile_count, max_count, 1000)
    margins = _compute_t_quantile(counts) * np.sqrt((1 / counts - 1 / max_count).clip(0))
    is_too_wide = relative_margin * margins > target_margin * margins[0]
    return min(int(np.ceil(counts[is_too_wide.sum()])), max_count)
