"""One image's nuclei as a study sees them: selected by region and class, and with the study's DAB threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import shapely

from dotseg.core.nuclei.study import DAB_POSITIVE, StudyOptions
from dotseg.launch.commands.nuclei.stored_results import TEXT_COLUMNS, StoredResult, encode_texts
from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE

_REQUIRED_COLUMNS = ("x", "y", "area_px", *TEXT_COLUMNS, "dab_od")


@dataclass(frozen=True)
class Tally:
    """The nuclei in some regions of one image, each counted once.

    Attributes:
        counts: (classes,) in the order of the study's classes.
        positive_counts: (classes,) DAB-positive nuclei.
        area_mm2: None if it is unknown.
    """

    result: StoredResult
    regions: Sequence[str]
    counts: np.ndarray
    positive_counts: np.ndarray
    area_mm2: float | None


class StudyNuclei:
    """Reads the table of `result`.

    Args:
        with_all_columns: Whether `table` has every measurement, or only what counting needs.

    Attributes:
        class_indices: (N,) indices into the study's classes. A nucleus of any other class has their number.
        is_positive: (N,) boolean. All False without a DAB threshold.
    """

    def __init__(self, result: StoredResult, options: StudyOptions, with_all_columns: bool) -> None:
        self.result = result
        self.options = options
        self.regions = result.read_regions()
        columns = [name for name in result.read_column_names() if with_all_columns or name in _REQUIRED_COLUMNS]
        self.table = result.read_arrow_table([name for name in columns if name != "dab_positive"])
        if "region" not in columns:  # release 0.1 had none
            self.table = self.table.append_column("region", pa.repeat("", len(self.table)))
        self.centroids_xy = np.column_stack([self.table["x"].to_numpy(), self.table["y"].to_numpy()])
        self.is_positive = np.zeros(len(self.table), bool)
        if options.dab_threshold:
            self.is_positive = self.table["dab_od"].to_numpy() >= options.dab_threshold
            self.table = self.table.append_column("dab_positive", pa.array(self.is_positive.astype(np.int64)))
        if result.um_per_px:
            for name, values in zip(("x_um", "y_um"), (self.centroids_xy.T + 0.5) * result.um_per_px, strict=True):
                self.table = self.table.append_column(name, pa.array(values.round(2)))

        class_names, class_codes = encode_texts(self.table["class"])
        indices = {name: index for index, name in enumerate(options.classes)}
        self.class_indices = np.array([indices.get(name, len(indices)) for name in class_names], int)[class_codes]
        self._region_texts, self._region_codes = encode_texts(self.table["region"])
        shape = len(self._region_texts), len(indices) + 1, 2
        cell_indices = (self._region_codes * shape[1] + self.class_indices) * 2 + self.is_positive
        self._histogram = np.bincount(cell_indices, minlength=np.prod(shape)).reshape(shape)[:, :-1]

    @property
    def is_target(self) -> np.ndarray:
        """The (N,) mask of the nuclei whose hot spot is sought."""
        if self.options.hot_spot == DAB_POSITIVE:
            return self.is_positive
        return np.asarray(self.class_indices == self.options.classes.index(self.options.hot_spot))

    def select_nuclei(self, regions: Sequence[str]) -> np.ndarray:
        """Return the (N,) mask of the nuclei of the study's classes that lie in any of `regions`."""
        return np.asarray(
            self._select_codes(regions)[self._region_codes] & (self.class_indices < len(self.options.classes))
        )

    def count_nuclei(self, regions: Sequence[str]) -> Tally:
        """Count the nuclei in the union of `regions`."""
        histogram = self._histogram[self._select_codes(regions)].sum(0)
        return Tally(self.result, regions, histogram.sum(1), histogram[:, 1], self._compute_area_mm2(regions))

    def _select_codes(self, regions: Sequence[str]) -> np.ndarray:
        """Return which of the `region` column's texts, in which "; " joins overlapping regions, name any of them."""
        if self.result.region_names == [WHOLE_TISSUE] and not self.regions:
            return np.ones(len(self._region_texts), bool)
        return np.array([any(f"; {name}; " in f"; {text}; " for name in regions) for text in self._region_texts], bool)

    def _compute_area_mm2(self, regions: Sequence[str]) -> float | None:
        areas = {row["region"]: row.get("area_mm2") for row in self.result.summary_rows}
        if not all(areas[name] for name in regions):
            return None
        total_mm2 = sum(float(areas[name] or 0) for name in regions)
        if len(regions) == 1:
            return total_mm2
        if self.regions is None:  # an older release stored no shapes, so an overlap's area is unknown
            return None if set(self._region_texts) - areas.keys() else total_mm2
        shapes = [self.regions.shapes[name] for name in regions]
        return float(total_mm2 * shapely.union_all(shapes).area / shapely.area(shapes).sum())
