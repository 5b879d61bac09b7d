"""The rows of patients.csv and regions.csv: counts and areas are summed over images before any ratio is taken."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dotseg.core.nuclei.study import StudyOptions
from dotseg.launch.commands.nuclei.study.design import Patient
from dotseg.launch.commands.nuclei.study.nuclei import Tally
from dotseg.launch.report.nuclei_methods import find_worst_verdict
from dotseg.postprocess.nuclei.counts import divide_or_none

COUNT_COLUMNS = ("class", "images", "count", "area_mm2", "per_mm2", "percent")
DAB_COLUMNS = ("dab_positive", "dab_positive_per_mm2", "dab_positive_percent")
STATUS_COLUMNS = ("corrected_images", "verdict", "flags")


def pool_tallies(
    patient: Patient, tallies: Sequence[Tally], options: StudyOptions, image_flags: dict[str, str]
) -> list[dict[str, Any]]:
    """Return a row for each class, with None for unknown values. Without any tally, the row has only its flags.

    Args:
        tallies: At most one for each image.
        image_flags: The reasons to review an image, by its name.
    """
    records = [tally.result.record for tally in tallies]
    flags = [
        *patient.missing,
        *(f"{record.label}: {image_flags[record.name]}" for record in records if image_flags[record.name]),
    ]
    if not tallies:
        return [{"class": name, "images": 0, "flags": "; ".join(flags)} for name in options.classes]
    unsized = [tally.result.record.label for tally in tallies if tally.area_mm2 is None]
    area_mm2 = None if unsized else sum(tally.area_mm2 or 0 for tally in tallies)
    if 0 < len(unsized) < len(tallies):
        flags.append(f"no density, since the area of {', '.join(unsized)} is unknown")
    if len({record.model_fingerprint for record in records}) > 1:
        flags.append("its images were counted by different models")
    counts = np.sum([tally.counts for tally in tallies], axis=0).tolist()
    positive_counts = np.sum([tally.positive_counts for tally in tallies], axis=0).tolist()
    rows = []
    for name, count, positive_count in zip(options.classes, counts, positive_counts, strict=True):
        verdict = find_worst_verdict(records, name)
        rows.append(
            {
                "class": name,
                "images": len(tallies),
                "count": count,
                "area_mm2": area_mm2,
                "per_mm2": divide_or_none(count, area_mm2),
                "percent": divide_or_none(100 * count, sum(counts)),
                "dab_positive": positive_count,
                "dab_positive_per_mm2": divide_or_none(positive_count, area_mm2),
                "dab_positive_percent": divide_or_none(100 * positive_count, count),
                "corrected_images": sum(record.is_corrected for record in records),
                "verdict": verdict.label if verdict else "the model has no such class",
                "flags": "; ".join(flags),
            }
        )
    return rows
