"""The audited columns of a study's tables: unbiased estimates with 95% confidence intervals."""

from collections.abc import Sequence
from typing import Any

from dotseg.launch.commands.nuclei.study.nuclei import Tally
from dotseg.launch.runs.audits import Audit, Part
from dotseg.postprocess.nuclei.counts import divide_or_none

_SUFFIXES = ("", "_low", "_high")
_QUANTITIES = ("count", "per_mm2", "percent", "dab_positive_percent")
AUDITED_COLUMNS = (*(f"audited_{name}{suffix}" for name in _QUANTITIES for suffix in _SUFFIXES), "audited_tiles")


def add_audited_cells(rows: list[dict[str, Any]], tallies: Sequence[Tally], audit: Audit) -> list[dict[str, Any]]:
    """Return one patient's `rows` with `AUDITED_COLUMNS`, and with a row for each class that only the audit has."""
    parts: list[Part] = []
    for tally in tallies:
        is_whole = len(tally.regions) == len(tally.result.region_names)
        parts += [(tally.result.record.name, region) for region in ([None] if is_whole else tally.regions)]
    members = {row["class"]: _list_audit_classes(row["class"], audit) for row in rows}
    denominator = {name for names in members.values() for name in names}
    shared_cells = {column: rows[0][column] for column in ("images", "area_mm2", "flags")}
    added_classes = [name for name in audit.classes if name not in audit.sample.settings.model_classes]
    rows = rows + [shared_cells | {"class": name} for name in added_classes if name not in members]

    audited_rows = []
    for row in rows:
        classes = members.get(row["class"], [row["class"]])
        positive_classes = [name for name in classes if name in ("positive", f"{row['class']} positive")]
        count = audit.estimate_count(parts, classes) if classes else None
        estimates = {
            "count": count and [value and round(value) for value in count],
            "per_mm2": count and [value and divide_or_none(value, row["area_mm2"]) for value in count],
            "percent": count and audit.estimate_share(parts, classes, denominator),
            "dab_positive_percent": audit.estimate_share(parts, positive_classes, classes)
            if positive_classes
            else None,
        }
        cells = {
            f"audited_{name}{suffix}": value
            for name, values in estimates.items()
            for suffix, value in zip(_SUFFIXES, values or (), strict=False)
        }
        audited_rows.append(row | cells | {"audited_tiles": audit.count_tiles(parts)})
    return audited_rows


def _list_audit_classes(model_class: str, audit: Audit) -> list[str]:
    """Return the audit's classes that make up a class of the model. An audit splits classes by DAB positivity."""
    model_classes = audit.sample.images[0].record.details["model_classes"]
    if model_classes == [model_class] and model_class not in audit.classes:
        return list(audit.classes)
    return [
        name for name in audit.classes if name in (model_class, f"{model_class} positive", f"{model_class} negative")
    ]
