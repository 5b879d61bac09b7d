"""The options of a study's tables."""

from collections.abc import Sequence
from dataclasses import dataclass

DAB_POSITIVE = "DAB-positive"  # as the target of a hot spot


@dataclass(frozen=True)
class StudyOptions:
    """What `nuclei summarize` pools and measures.

    Attributes:
        by: Columns of the sample sheet that split a patient's images into several rows, as `group` always does.
        regions: The region names to count in. Empty selects all.
        classes: The classes to count, which are also the denominator of percentages. Empty selects all.
        dab_threshold: The mean DAB optical density from which a nucleus is positive. None keeps that of `predict`.
        hot_spot: The class, or `DAB_POSITIVE`, whose hot spot to find.
        hot_spot_cells: The size of the hot spot's field as a number of nuclei.
        hot_spot_mm2: Its size as an area.
    """

    by: Sequence[str] = ()
    regions: Sequence[str] = ()
    classes: Sequence[str] = ()
    dab_threshold: float | None = None
    hot_spot: str | None = None
    hot_spot_cells: int | None = None
    hot_spot_mm2: float | None = None
