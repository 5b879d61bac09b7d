"""Counts and densities by region and class, each with its class's verdict."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dotseg.core.nuclei.table import Table
from dotseg.postprocess.nuclei.verdicts import NOT_VALIDATED, CountError

SUMMARY_COLUMNS = (
    *("image", "region", "class", "count", "area_mm2", "per_mm2", "count_low", "count_high"),
    *("held_out_bias_percent", "percent_of_region", "dab_positive", "dab_positive_percent"),
    *("excluded_percent", "excluded_mm2", "verdict", "verdict_reason", "flags"),
)
WHOLE_TISSUE = "tissue"  # the region name of an image without drawn regions
NO_INTERVAL = {"count_low": None, "count_high": None}
_AUDIT_HINT = "`dotseg nuclei audit` gives a corrected count with a 95% interval"


class NucleusCounter:
    """Accumulates one image's nucleus counts, as (regions, classes) arrays."""

    def __init__(self, regions: Sequence[str], classes: Sequence[str]) -> None:
        self.regions = regions
        self.classes = classes
        self.counts = np.zeros((len(regions), len(classes)), np.int64)
        self.dab_positive_counts: np.ndarray | None = None

    def add_table(self, table: Table, region_membership: np.ndarray) -> None:
        """Count the nuclei of `table`. `region_membership` is a boolean (regions, nuclei) array."""
        class_membership = np.array([table["class"] == name for name in self.classes], np.int64).T
        self.counts += region_membership @ class_membership
        if "dab_positive" in table:
            if self.dab_positive_counts is None:
                self.dab_positive_counts = np.zeros_like(self.counts)
            self.dab_positive_counts += (region_membership * table["dab_positive"]) @ class_membership

    def iterate_summary_rows(
        self, areas_mm2: Sequence[float | None], count_errors: Mapping[str, CountError]
    ) -> Iterator[dict[str, Any]]:
        """Yield a row for each region and class, with None for unknown values. `areas_mm2` follows the regions."""
        for region_index, class_index in np.ndindex(self.counts.shape):
            name = self.classes[class_index]
            count = int(self.counts[region_index, class_index])
            region_count = int(self.counts[region_index].sum())
            row = dict.fromkeys(SUMMARY_COLUMNS[1:-1])
            row |= {
                "region": self.regions[region_index],
                "class": name,
                "count": count,
                "area_mm2": areas_mm2[region_index],
                "per_mm2": divide_or_none(count, areas_mm2[region_index]),
                "percent_of_region": divide_or_none(100 * count, region_count),
            }
            row |= _build_validation_cells(count_errors.get(name), count, region_count)
            if self.dab_positive_counts is not None:
                positive_count = int(self.dab_positive_counts[region_index, class_index])
                row["dab_positive"] = positive_count
                row["dab_positive_percent"] = divide_or_none(100 * positive_count, count)
            yield row


def _build_validation_cells(error: CountError | None, count: int, region_count: int) -> dict[str, Any]:
    """Build a row's verdict, bias and interval. `region_count` is the number of nuclei of all classes."""
    label, reason = error.verdict if error else NOT_VALIDATED
    cells: dict[str, Any] = {"verdict": label, "verdict_reason": f"{reason}; {_AUDIT_HINT}"}
    if error and error.bias_percent is not None:
        cells["held_out_bias_percent"] = round(error.bias_percent, 1)
    if error and region_count <= error.max_region_count and (interval := error.compute_interval(count)):
        cells["count_low"], cells["count_high"] = interval
    return cells


def divide_or_none(numerator: float, denominator: float | None) -> float | None:
    """Return the quotient, or None if `denominator` is 0 or unknown."""
    return float(numerator / denominator) if denominator else None
