"""The report on a study: its patients, groups and hot spots."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.errors import format_truncated_list
from dotseg.core.file_names import REPORT_FILE
from dotseg.core.nuclei.study import StudyOptions
from dotseg.launch.report import cohort
from dotseg.launch.report.audited import assess_audit, assess_precision, get_estimate
from dotseg.launch.report.nuclei_methods import (
    AUDIT_STEP,
    assess_counts,
    convert_verdict,
    describe_counting,
    find_worst_verdict,
)
from dotseg.launch.report.page import Assessment, GalleryItem, ReportPage, build_tables, format_count
from dotseg.launch.report.wording import format_estimate, format_number, format_settings, join_words
from dotseg.launch.runs.audits import Audit
from dotseg.launch.runs.results import ResultRecord
from dotseg.postprocess.nuclei.figures import DAB_POSITIVE_COLOUR, OTHER_NUCLEUS_COLOUR

_FIGURE_PX = 720
_MAX_HOT_SPOT_FIGURES = 24
# The heading of each quantity in the tables, by column.
_QUANTITIES = {
    "count": "count",
    "per_mm2": "per mm²",
    "percent": "% of nuclei",
    "dab_positive_percent": "% DAB-positive",
    "hot_spot_percent": "% in the hot spot",
    "hot_spot_per_mm2": "per mm² in the hot spot",
}


@dataclass
class StudyTables:
    """The rows of a study's files, with numbers as numbers and None for an empty cell.

    Attributes:
        key_titles: The sample sheet's columns that identify a row, `patient` first.
        pooled_names: The images that contribute to any row.
    """

    key_titles: list[str]
    pooled_names: Collection[str]
    patient_rows: list[dict[str, Any]] = field(default_factory=list)
    region_rows: list[dict[str, Any]] = field(default_factory=list)
    hot_spot_rows: list[dict[str, Any]] = field(default_factory=list)


def write_study_report(
    directory: Path,
    tables: StudyTables,
    options: StudyOptions,
    records: Sequence[ResultRecord],
    excluded_names: Sequence[str],
    audit: Audit | None,
) -> None:
    """Write the report into the `directory` that has the hot spots' figures.

    Args:
        options: With their defaults filled in.
        records: Of the results directory, including failed images and those that the sample sheet omits.
    """
    page = cohort.create_results_page("Study summary")
    pooled_records = [record for record in records if record.name in tables.pooled_names]
    unused_records = [record for record in records if record.name not in tables.pooled_names and not record.error]
    for name in options.classes:
        if verdict := find_worst_verdict(pooled_records, name):
            page.class_verdicts[name] = convert_verdict(verdict)
    input_verdict = _add_patient_status(page, tables, unused_records)
    page.verdict = assess_counts(page.class_verdicts, input_verdict)
    if audit:
        page.class_verdicts = _assess_audited_rows(tables.patient_rows)
        assess_audit(page, audit, input_verdict, "the audited_ columns")
    elif page.verdict != input_verdict:
        page.next_steps.insert(0, f"{AUDIT_STEP} Then repeat this command.")
    by_region = ", and regions.csv for the regions apart, which it pools" if tables.region_rows else ""
    page.next_steps.append(f"Take patients.csv to your statistics{by_region}.")

    quantities = _select_quantities(tables.patient_rows)
    page.tables += build_tables("Median over patients (quartiles)", _format_group_rows(tables, quantities))
    for title, rows in (("Patients", tables.patient_rows), ("Patients by region", tables.region_rows)):
        page.tables += build_tables(title, (_format_patient_row(row, tables.key_titles, quantities) for row in rows))
    _add_hot_spots(page, directory, tables, options)
    page.methods = describe_counting(pooled_records, options.dab_threshold) + _describe_pooling(tables, options)
    page.methods += [audit.describe_method()] if audit else []
    page.methods += cohort.describe_provenance(
        "image", [record for record in records if record not in unused_records], excluded_names
    )
    settings = {f"--{name.replace('_', '-')}": value for name, value in vars(options).items()}
    settings = {
        name: ",".join(value) or None if isinstance(value, list | tuple) else value for name, value in settings.items()
    }
    page.methods.append(format_settings("Settings of the summary", settings))
    page.write(directory / REPORT_FILE)


def _add_patient_status(page: ReportPage, tables: StudyTables, unused_records: Sequence[ResultRecord]) -> Assessment:
    """List the flagged patients and the unused images, and return the verdict on them."""
    flags = {_format_key(row, tables.key_titles): row["flags"] for row in tables.patient_rows if row["flags"]}
    patients = format_count(len({row["patient"] for row in tables.patient_rows if row["images"]}), "patient")
    reason = f"{patients}, from {format_count(len(tables.pooled_names), 'image')}."
    page.tables += build_tables("Flagged patients", [{"patient": key, "why": why} for key, why in flags.items()])
    if flags:
        reason += f" Flagged: {format_truncated_list(list(flags), 8)}."
        page.next_steps.append("Review the flagged patients: the report beside the results shows their images.")
    if unused_records:
        reason += f" In no row: {format_truncated_list([record.label for record in unused_records], 8)}."
        page.next_steps.append("Add the images that are in no row to the sample sheet, unless you meant to omit them.")
    if flags or unused_records:
        return Assessment(
            "unsure", "Review the flagged patients first" if flags else "Some images are in no row", reason
        )
    return Assessment("yes", "The table is ready for your statistics", reason)


def _assess_audited_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, Assessment]:
    verdicts = {}
    for name in dict.fromkeys(row["class"] for row in rows):
        estimates = [get_estimate(row, "audited_count") for row in rows if row["class"] == name and row["images"]]
        interval_count = sum(low is not None for _, low, _ in estimates)
        description = f"For the median patient; {interval_count:,} of {len(estimates):,} have an interval."
        verdicts[name] = assess_precision(estimates, description)
    return verdicts


def _select_quantities(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the headings of the columns to show, with an audited column in place of the model's."""
    quantities: dict[str, str] = {}
    for column, title in _QUANTITIES.items():
        if column == "percent" and len({row["class"] for row in rows}) == 1:
            continue
        is_audited = any(row.get(f"audited_{column}") is not None for row in rows)
        quantities |= {f"audited_{column}": f"{title}, audited"} if is_audited else {column: title}
    return quantities


def _format_key(row: Mapping[str, Any], key_titles: Sequence[str]) -> str:
    others = ", ".join(filter(None, (row[title] for title in key_titles[1:])))
    return f"{row['patient']} ({others})" if others else str(row["patient"])


def _format_patient_row(
    row: Mapping[str, Any], key_titles: Sequence[str], quantities: Mapping[str, str]
) -> dict[str, str]:
    cells = {title: row[title] for title in key_titles} | {"region": row.get("region", ""), "class": row["class"]}
    cells |= {"images": str(row["images"]), "mm²": format_number(row["area_mm2"])}
    for column, title in quantities.items():
        cells[title] = format_estimate(*get_estimate(row, column))
    return cells | {"note": "flagged" if row["flags"] else ""}


def _format_group_rows(tables: StudyTables, quantities: Mapping[str, str]) -> list[dict[str, str]]:
    """Summarise the quantities by class and by the key columns other than the patient."""
    titles = [*tables.key_titles[1:], "class"]
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in tables.patient_rows:
        if row["images"]:
            groups.setdefault(tuple(row[title] for title in titles), []).append(row)
    group_rows = []
    for key, rows in groups.items():
        cells = dict(zip(titles, key, strict=True)) | {"patients": str(len(rows))}
        for column, title in quantities.items():
            values = [row[column] for row in rows if row.get(column) is not None]
            if values and not column.endswith("count"):
                cells[title] = (
                    format_estimate(*np.percentile(values, [50, 25, 75]))
                    if len(values) > 1
                    else format_number(values[0])
                )
        group_rows.append(cells)
    return group_rows if len(group_rows) < len(tables.patient_rows) else []


def _add_hot_spots(page: ReportPage, directory: Path, tables: StudyTables, options: StudyOptions) -> None:
    rows = sorted(tables.hot_spot_rows, key=lambda row: -(row["count"] or 0))
    items = []
    for row in rows[:_MAX_HOT_SPOT_FIGURES]:
        reason = row["flags"]
        panels = {}
        if row["image"]:
            area = f" in {format_number(row['area_mm2'])} mm²" if row["area_mm2"] else ""
            counts = f"{row['count']:,} of {row['cells']:,} nuclei ({row['percent']:.1f}%){area}"
            reason = "; ".join(filter(None, [counts, reason]))
        if row["figure"]:
            caption = f"{row['image']}, at x {row['x']:,}, y {row['y']:,}"
            panels = cohort.read_panels({caption: directory / row["figure"]}, _FIGURE_PX)
        items.append(GalleryItem(_format_key(row, tables.key_titles), reason, [panels]))
    suffix = f": the first {len(items)}, and hot_spots/ has all" if len(items) < len(rows) else ""
    page.galleries[f"Hot spots of {options.hot_spot}{suffix}"] = items
    page.other_colours = {str(options.hot_spot): DAB_POSITIVE_COLOUR, "other counted nuclei": OTHER_NUCLEUS_COLOUR}
    if rows:
        page.next_steps.insert(-1, "Look at each hot spot below: errors attract the search, and no audit corrects it.")


def _describe_pooling(tables: StudyTables, options: StudyOptions) -> list[str]:
    regions = f" in the regions {join_words(options.regions)}" if options.regions else ""
    sentences = [
        f"Counts and areas{regions} were summed over the images of each {join_words(tables.key_titles)} before "
        "densities and percentages were computed."
    ]
    if len(options.classes) > 1:
        sentences.append(f"A class's percentage is of all nuclei of {join_words(options.classes)}.")
    if options.hot_spot:
        size = f"{options.hot_spot_mm2:g} mm²" if options.hot_spot_mm2 else f"{options.hot_spot_cells:,} nuclei"
        sentences.append(
            f"The hot spot was the circular field of {size} with the most {options.hot_spot} nuclei in any of a "
            "patient's images, found by an automatic search over fields centred on nuclei."
        )
    return sentences
