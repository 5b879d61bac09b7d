"""The order in which to review the images of a results directory, and the reason for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dotseg.launch.report.page import format_count
from dotseg.launch.runs.results import RANKING_FILE, SUMMARY_FILE, ResultRecord
from dotseg.postprocess.nuclei.verdicts import FIT

_MIN_IMAGES_FOR_OUTLIERS = 5
_MIN_EXCESS_COUNT = 30
_MIN_EXCESS_FRACTION = 0.25  # of an image's nuclei
_MIN_RATIO_TO_COHORT = 2.5


class Review(NamedTuple):
    """An image, with `flags` that ask for its review and a `reason` for its rank that is never empty."""

    record: ResultRecord
    flags: str
    reason: str


def rank_for_review(records: Sequence[ResultRecord]) -> list[Review]:
    """Rank successful results: class outliers, other flagged images, the rest by uncertainty, and corrected ones.

    An outlier has far more of a class that is not validated than the other images. A model that confuses classes on
    one slide is confident there, so its uncertainty does not show it.
    """
    outliers = _find_class_outliers([record for record in records if not record.is_corrected])
    reviews: dict[tuple[float, ...], Review] = {}
    for record in records:
        row = record.rows.get(RANKING_FILE, [{}])[0]
        excess_count, outlier_flag = outliers.get(record.name, (0, ""))
        flags = "; ".join(filter(None, [outlier_flag, record.rows[SUMMARY_FILE][0].get("flags")]))
        reason = "measured from your correction" if record.is_corrected else "not flagged"
        if row.get("expected_mistakes"):
            errors = format_count(round(float(row["expected_mistakes"])), "error")
            reason += f"; the model expects {errors} in {int(row['nuclei']):,} nuclei"
        key = record.is_corrected, -excess_count, not flags, -float(row.get("doubt") or 0), len(reviews)
        reviews[key] = Review(record, flags, flags or reason)
    return [reviews[key] for key in sorted(reviews)]


def _find_class_outliers(records: Sequence[ResultRecord]) -> dict[str, tuple[float, str]]:
    """Return, by image name, the nuclei in excess of the median share, and a flag."""
    records = [record for record in records if any(record.details["class_counts"].values())]
    if len(records) < _MIN_IMAGES_FOR_OUTLIERS:
        return {}
    rows = [row for record in records for row in record.rows[SUMMARY_FILE]]
    totals = np.array([sum(record.details["class_counts"].values()) for record in records])
    outliers: dict[str, tuple[float, str]] = {}
    for name in dict.fromkeys(row["class"] for row in rows if row.get("verdict") != FIT):
        counts = np.array([record.details["class_counts"].get(name, 0) for record in records])
        fractions = counts / totals
        median_fraction = np.median(fractions)
        excess_counts = counts - median_fraction * totals
        is_outlier = excess_counts >= np.maximum(_MIN_EXCESS_FRACTION * totals, _MIN_EXCESS_COUNT)
        for index in np.flatnonzero(is_outlier & (fractions >= _MIN_RATIO_TO_COHORT * median_fraction)):
            calls = f"{counts[index]:,} of its {totals[index]:,} nuclei are called {name}"
            flag = f"{calls}, against {median_fraction:.0%} in the median image"
            outliers[records[index].name] = max(
                outliers.get(records[index].name, (0, "")), (excess_counts[index], flag)
            )
    return outliers
