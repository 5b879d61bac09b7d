"""The report on a directory of volume results."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from dotseg.core.colours import assign_organ_colours
from dotseg.launch.report import cohort
from dotseg.launch.report.organ_agreement import (
    MAX_VOLUME_ERROR_PERCENT,
    assess_organs,
    describe_grid_spacing,
    format_organ_name,
)
from dotseg.launch.report.page import Assessment, GalleryItem, ReportPage, build_tables, format_count
from dotseg.launch.report.wording import format_interval, format_number, format_range, format_sentence, join_words
from dotseg.launch.runs.results import OVERLAY_PATTERN, ResultRecord, Row

CORRECTED_MASK_FLAG = "measured from the mask as it was changed"  # no reason for a review, so the report omits it
_FAILED_MODEL_PREFIX = "the model failed"  # of a flag
_MONTAGE_PX = 1080
_EXTREME_SCAN_COUNT = 4
_RowsByName = Mapping[str, Sequence[Row]]


def write_scans_report(
    path: Path,
    output_directory: Path,
    records: Sequence[ResultRecord],
    rows_by_name: _RowsByName,
    excluded_names: Sequence[str],
) -> None:
    """Write the report.

    Args:
        records: Those of the included scans, failed ones too.
        rows_by_name: Each scan's rows of volumes.csv.
    """
    page = cohort.create_results_page("Volume results")
    results = [record for record in records if not record.error]
    results.sort(key=lambda record: -sum(len(_list_flags(row)) for row in rows_by_name[record.name]))
    flags = {record.name: text for record in results if (text := _describe_flags(rows_by_name[record.name]))}
    page.colours = cohort.merge_colour_keys(
        assign_organ_colours(list(map(_get_organ_name, rows_by_name[record.name]))) for record in results
    )
    input_verdict = cohort.add_input_status(page, "volume", "scan", records, flags, excluded_names)
    groups = cohort.group_by_model(results)
    for prefix, model_records in groups.items():
        for organ, rows in _group_by_organ(model_records, rows_by_name).items():
            volumes_ml = [float(row["volume_ml"]) for row in rows]
            text = f"The median volume is {median(volumes_ml):.4g} mL"
            text += f", and the range {format_range(volumes_ml, ' mL')}." if len(rows) > 1 else "."
            page.findings.append((organ, prefix + text))
    rows_by_organ = _group_by_organ(results, rows_by_name)
    page.class_verdicts = {organ: _assess_organ(rows) for organ, rows in rows_by_organ.items()}
    page.verdict = assess_organs(page.class_verdicts, input_verdict)
    if page.verdict.level == "no" and results:
        step = (
            "Measure these scans with grids: `dotseg volume grid`, `annotate` and `fill`. Or label more, and retrain."
        )
        page.next_steps.insert(0, step)
    elif page.verdict != input_verdict:
        page.next_steps.append("Label grids on five of these scans, and run `dotseg volume evaluate GRIDS RESULTS`.")
    else:
        page.next_steps.append("Take volumes.csv to your statistics.")

    if any(file.endswith(".seg.dcm") for record in results for file in record.files):
        text = "The .seg.dcm files have the patient's name and id, as a PACS needs. Do not share them."
        page.findings.append(("", text))
    _add_galleries(page, output_directory, flags, rows_by_organ)
    table_rows = [
        {
            "scan": cohort.format_label(record, bool(_list_flags(row))),
            "organ": _get_organ_name(row),
            "mL": format_number(row["volume_ml"]),
            "95% interval": format_interval(row["low_ml"], row["high_ml"]),
            "model": record.model if len(groups) > 1 else "",
        }
        for record in results
        for row in rows_by_name[record.name]
    ]
    page.last_tables += build_tables("Volumes, as in volumes.csv", table_rows)
    if results:
        page.methods.append(
            f"Masks of {join_words(rows_by_organ)} were made in {format_count(len(results), 'scan')} with dotseg, from "
            f"{join_words(dict.fromkeys(record.model for record in results))}. A volume is the number of voxels in "
            "the mask times the voxel volume of the scan."
        )
    page.methods += describe_grid_spacing([record.details.get("grid_spacing_mm") for record in results])
    page.methods += cohort.describe_provenance("scan", records, excluded_names)
    page.write(path)


def _assess_organ(rows: Sequence[Row]) -> Assessment:
    predicted_rows = [row for row in rows if row["status"] == "predicted"]
    if not predicted_rows:
        return Assessment("yes", "corrected", "Measured from your corrections.")
    for row in predicted_rows:
        if row["flags"].startswith(_FAILED_MODEL_PREFIX):
            return Assessment("no", "not fit", format_sentence(row["flags"].partition("; ")[0]))
    margins_percent = [
        50 * (float(row["high_ml"]) - float(row["low_ml"])) / float(row["volume_ml"])
        for row in predicted_rows
        if row["low_ml"] and float(row["volume_ml"])
    ]
    if not margins_percent:
        return Assessment("unsure", "accuracy unknown", "Too few scans or points were labelled for a 95% interval.")
    reason = f"The median 95% interval is ±{median(margins_percent):.0f}% of the volume."
    if median(margins_percent) > MAX_VOLUME_ERROR_PERCENT:
        return Assessment("unsure", "too imprecise for single scans", reason)
    return Assessment("yes", "fit to measure", reason)


def _add_galleries(
    page: ReportPage, output_directory: Path, flags: Mapping[str, str], rows_by_organ: _RowsByName
) -> None:
    """Show the flagged scans, and those whose volumes are furthest from the median."""
    deviations = []
    for organ, rows in rows_by_organ.items():
        median_ml = median(float(row["volume_ml"]) for row in rows)
        for row in rows:
            reason = f"{organ}: {format_number(row['volume_ml'])} mL, against a median of {format_number(median_ml)} mL"
            deviations.append((abs(float(row["volume_ml"]) - median_ml) / (median_ml or 1), row["scan"], reason))
    extremes: dict[str, str] = {}
    for _, name, reason in sorted(deviations, reverse=True):
        if name not in flags:
            extremes.setdefault(name, reason)
    for heading, reasons, max_count in (
        (cohort.FLAGGED_HEADING, flags, cohort.MAX_GALLERY_ITEMS),
        ("The most unusual volumes without a flag", extremes, _EXTREME_SCAN_COUNT),
    ):
        page.galleries[heading] = []
        for name, reason in list(reasons.items())[:max_count]:
            panels = cohort.read_panels({"slices": output_directory / OVERLAY_PATTERN.format(name)}, _MONTAGE_PX)
            page.galleries[heading].append(GalleryItem(name, reason, [panels], is_wide=True))


def _list_flags(row: Row) -> list[str]:
    """Return the flags that concern this scan. A failed model concerns all, and is in the verdict."""
    flags = filter(None, row["flags"].split("; "))
    return [flag for flag in flags if flag != CORRECTED_MASK_FLAG and not flag.startswith(_FAILED_MODEL_PREFIX)]


def _describe_flags(rows: Iterable[Row]) -> str:
    return ". ".join(f"{_get_organ_name(row)}: {'; '.join(flags)}" for row in rows if (flags := _list_flags(row)))


def _group_by_organ(records: Iterable[ResultRecord], rows_by_name: _RowsByName) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for record in records:
        for row in rows_by_name[record.name]:
            groups.setdefault(_get_organ_name(row), []).append(row)
    return groups


def _get_organ_name(row: Row) -> str:
    return format_organ_name(row["class"], row["name"])
