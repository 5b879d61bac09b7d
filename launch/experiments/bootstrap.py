"""Paired bootstrap confidence intervals for the difference between two rows of a table."""

import numpy as np
from scipy import stats

_RESAMPLE_COUNT = 1000
INTERVAL_METHOD = "Intervals are 95% paired bootstrap intervals, over the test set and the seeds."


def draw_resamples(item_count: int, stream: int = 0) -> np.ndarray:
    """Return how often each item is drawn, as (1 + resamples, items). Row 0 is the original sample.

    Every call gives the same draws, which pairs the rows of a table.

    Args:
        stream: Selects an independent sequence of draws.
    """
    probabilities = np.full(item_count, 1 / item_count)
    counts = np.random.default_rng(stream).multinomial(item_count, probabilities, _RESAMPLE_COUNT)
    return np.vstack([np.ones(item_count, int), counts])


def resample_mean(values: np.ndarray, strata: np.ndarray | None = None) -> np.ndarray:
    """Return the (1 + resamples,) means of per-item `values`, without those that are NaN.

    Args:
        strata: A key per item. If given, the result is the mean of the means within each key.
    """
    weights = draw_resamples(len(values)) * ~np.isnan(values)
    membership = np.ones((len(values), 1)) if strata is None else strata[:, None] == np.unique(strata)
    means = np.ma.divide((weights * np.nan_to_num(values)) @ membership, weights @ membership)
    return means.mean(1).filled(np.nan)


def format_paired_difference(scores: np.ndarray, baseline_scores: np.ndarray, item_count: int) -> str:
    """Format the mean difference with its 95% interval, such as `+0.012 [-0.003, +0.027]`.

    Args:
        scores: (seeds, 1 + resamples), on the resamples of `draw_resamples(item_count)`, as are `baseline_scores`.
    """
    seed_count = len(scores)
    seed_weights = draw_resamples(seed_count, stream=1).T / seed_count
    estimate, *resampled = (seed_weights * (scores - baseline_scores)).sum(0)
    if item_count < 2:
        return f"{estimate:+.3f}"
    # The plain percentile interval is too narrow for a small test set, so its tails follow Student's t.
    tail = stats.norm.cdf(stats.t.ppf(0.025, item_count - 1) * np.sqrt(item_count / (item_count - 1)))
    low, high = np.nanquantile(resampled, [tail, 1 - tail])
    return f"{estimate:+.3f} [{low:+.3f}, {high:+.3f}]"
