"""Prediction intervals for a model's volumes, from the grid points of held-out scans."""

from collections.abc import Sequence

import numpy as np
import scipy

from dotseg.postprocess.volumes.correction import MIN_SCAN_COUNT, compute_log_errors

_VOLUME_RANGE_FACTOR = 1.5
_T_QUANTILE = 0.98  # above 0.975, since real errors have heavier tails than normal ones
_GRID_VARIANCE_FRACTION = 0.5  # of the Poisson variance, since a regular grid is more precise than random points


def compute_volume_range_ml(annotated_volumes_ml: Sequence[float]) -> tuple[float, float] | None:
    """Return the plausible volumes of an organ, or None without annotated volumes.

    A prediction outside this range is a gross error or an extrapolation. It gets no interval, and a held-out scan
    with such a prediction does not widen the intervals of the others.
    """
    if not annotated_volumes_ml:
        return None
    return min(annotated_volumes_ml) / _VOLUME_RANGE_FACTOR, max(annotated_volumes_ml) * _VOLUME_RANGE_FACTOR


def compute_interval_margin(
    hits: np.ndarray, predicted: np.ndarray, true_positives: np.ndarray, has_fitted_offset: bool = False
) -> float | None:
    """Return the half-width of the 95% prediction interval of a log volume, or None for fewer than three scans.

    The interval is centred on zero error, so that a residual bias widens it.

    Args:
        hits: (scans,) points that are labelled as the class.
        predicted: (scans,) points that are predicted as it.
        true_positives: (scans,) points that are both.
        has_fitted_offset: Whether the model's bias was corrected on these scans.
    """
    scan_count = len(hits)
    if scan_count < MIN_SCAN_COUNT:
        return None
    log_errors = compute_log_errors(hits, predicted)
    degrees_of_freedom = scan_count - has_fitted_offset
    variance = np.sum(log_errors**2) / degrees_of_freedom * (1 + has_fitted_offset / scan_count)
    squared_margin = scipy.stats.t.ppf(_T_QUANTILE, degrees_of_freedom) ** 2 * variance
    # The points between the two outlines add the grid's sampling variance, which is not the model's. It is known,
    # so it takes the normal quantile: under the t quantile, subtracting it would lose coverage with few scans.
    disagreements = np.maximum(hits + predicted - 2 * true_positives, 1)
    grid_variance = _GRID_VARIANCE_FRACTION * np.mean(disagreements / (np.maximum(predicted, hits) + 0.5) ** 2)
    squared_grid_margin = scipy.stats.norm.ppf(0.975) ** 2 * grid_variance
    return float(np.sqrt(max(squared_margin - squared_grid_margin, squared_grid_margin)))
