"""Agreement between two volume measurements (Bland and Altman, 1986; McGraw and Wong, 1996)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

_Z_95 = 1.96
_SD_PER_MEDIAN_DEVIATION = 1.4826
_OUTLIER_SDS = 3
_MIN_OUTLIER_PERCENT = 10


@dataclass(frozen=True)
class OrganComparison:
    """One organ's (N,) volumes by two methods, in the scans where either finds it."""

    scans: list[str]
    reference_ml: np.ndarray
    model_ml: np.ndarray

    @property
    def agreement(self) -> dict[str, Any]:
        """The result of `compute_volume_agreement`."""
        return compute_volume_agreement(self.reference_ml, self.model_ml)

    @property
    def differences_percent(self) -> np.ndarray:
        """(N,) differences as a percentage of each pair's mean."""
        return _compute_differences_percent(self.reference_ml, self.model_ml)

    @property
    def is_outlier(self) -> np.ndarray:
        """(N,) whether a scan is outside the limits of agreement, or far from the others.

        The second test uses medians, since an outlier among a few scans widens the limits until they contain it.
        """
        differences_ml = self.model_ml - self.reference_ml
        is_outside = (
            np.abs(differences_ml - differences_ml.mean())
            > _Z_95 * differences_ml.std(ddof=min(len(self.scans) - 1, 1)) + 1e-9
        )
        deviations = np.abs(self.differences_percent - np.median(self.differences_percent))
        max_deviation = _OUTLIER_SDS * _SD_PER_MEDIAN_DEVIATION * np.median(deviations)
        return np.asarray(is_outside | (deviations > max(max_deviation, _MIN_OUTLIER_PERCENT)))


def group_comparisons(per_case: Iterable[Mapping[str, Any]]) -> dict[str, OrganComparison]:
    """Group rows with `scan`, `class`, `predicted_ml`, and `cavalieri_ml` or `true_ml`, by class number as text."""
    groups: dict[str, list[tuple[str, float, float]]] = {}
    for row in per_case:
        reference_ml = row.get("cavalieri_ml", row.get("true_ml"))
        if reference_ml or row["predicted_ml"]:
            groups.setdefault(str(row["class"]), []).append((row["scan"], reference_ml, row["predicted_ml"]))
    comparisons = {}
    for label, rows in groups.items():
        scans, reference_volumes, model_volumes = zip(*rows, strict=True)
        comparisons[label] = OrganComparison(list(scans), np.array(reference_volumes), np.array(model_volumes))
    return comparisons


def compute_volume_agreement(reference_ml: np.ndarray, model_ml: np.ndarray) -> dict[str, float | None]:
    """Compare (N,) paired volumes. A difference is the model's volume minus the reference's.

    Returns:
        The bias and, from two pairs on, its 95% confidence interval, the 95% limits of agreement and ICC(A,1).
        The limits in per cent are those of each difference relative to the mean of its pair.
    """
    differences = model_ml - reference_ml
    count = len(model_ml)
    bias = float(differences.mean())
    scores: dict[str, float | None] = {"scans": count, "bias_ml": bias}
    scores["bias_percent"] = 100 * bias / float(reference_ml.mean()) if reference_ml.any() else None
    if count < 2:
        return scores
    sd = float(differences.std(ddof=1))
    bias_margin = float(scipy.stats.t.ppf(0.975, count - 1) * sd / np.sqrt(count))
    scores |= {"bias_low_ml": bias - bias_margin, "bias_high_ml": bias + bias_margin}
    scores |= {"lower_limit_ml": bias - _Z_95 * sd, "upper_limit_ml": bias + _Z_95 * sd}
    percents = _compute_differences_percent(reference_ml, model_ml)
    if len(percents) > 1:
        low, high = (percents.mean() + np.array([-_Z_95, _Z_95]) * percents.std(ddof=1)).tolist()
        scores |= {"lower_limit_percent": low, "upper_limit_percent": high}
    return scores | {"icc": _compute_absolute_icc(np.column_stack([reference_ml, model_ml]))}


def _compute_differences_percent(reference_ml: np.ndarray, model_ml: np.ndarray) -> np.ndarray:
    """Pairs in which both volumes are 0 are omitted."""
    sums_ml = reference_ml + model_ml
    return np.asarray(200 * (model_ml - reference_ml)[sums_ml > 0] / sums_ml[sums_ml > 0])


def _compute_absolute_icc(volumes: np.ndarray) -> float | None:
    """Return ICC(A,1) of (scans, methods) volumes: two-way, absolute agreement, single measures."""
    scan_count, method_count = volumes.shape
    between_scans = method_count * volumes.mean(1).var(ddof=1)
    between_methods = scan_count * volumes.mean(0).var(ddof=1)
    residuals = volumes - volumes.mean(0) - volumes.mean(1, keepdims=True) + volumes.mean()
    error = np.sum(residuals**2) / ((scan_count - 1) * (method_count - 1))
    total = between_scans + (method_count - 1) * error + method_count * (between_methods - error) / scan_count
    return float((between_scans - error) / total) if total > 0 else None
