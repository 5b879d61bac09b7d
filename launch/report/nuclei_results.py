"""The report on a directory of nuclei results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from dotseg.core.colours import assign_class_colours
from dotseg.launch.report import cohort
from dotseg.launch.report.audited import add_audited_totals, assess_audit
from dotseg.launch.report.nuclei_methods import (
    AUDIT_STEP,
    assess_counts,
    convert_verdict,
    describe_results,
    find_worst_verdict,
)
from dotseg.launch.report.page import GalleryItem, ReportPage, build_tables, format_count
from dotseg.launch.report.review_order import Review
from dotseg.launch.report.wording import format_interval, format_number, format_range, join_words
from dotseg.launch.runs.audits import Audit
from dotseg.launch.runs.results import DENSITY_PATTERN, OVERLAY_PATTERN, SUMMARY_FILE, ResultRecord
from dotseg.postprocess.figures import draw_highlighted_polygons, draw_text
from dotseg.postprocess.nuclei.close_ups import CLOSE_UP_PX
from dotseg.postprocess.nuclei.figures import DAB_POSITIVE_COLOUR, EXCLUDED_COLOUR
from dotseg.postprocess.nuclei.tissue_map import EXCLUSION_CAUSES

_THUMBNAIL_PX = 640
_MIN_GALLERY_ITEMS = 6
_TILE_COUNT = 10
_MIN_SHOWN_EXCLUDED_FRACTION = 0.01


def write_images_report(
    path: Path,
    output_directory: Path,
    records: Sequence[ResultRecord],
    reviews: Sequence[Review],
    excluded_names: Sequence[str],
    audit: Audit | None,
) -> None:
    """Write the report.

    Args:
        records: Those of the included images, failed ones too.
        reviews: The successful ones, from `rank_for_review`.
    """
    page = cohort.create_results_page("Nuclei results")
    results = [review.record for review in reviews]
    flags = {review.record.label: review.flags for review in reviews if review.flags}
    page.colours = cohort.merge_colour_keys(assign_class_colours(record.details["classes"]) for record in results)
    input_verdict = cohort.add_input_status(page, "nuclei", "image", records, flags, excluded_names)
    groups = cohort.group_by_model(results)
    for prefix, model_records in groups.items():
        for name in dict.fromkeys(name for record in model_records for name in record.details["classes"]):
            page.findings.append(
                (name, "Before the audit: " * bool(audit) + prefix + _describe_counts(model_records, name))
            )
            if verdict := find_worst_verdict(results, name):
                page.class_verdicts[name] = convert_verdict(verdict)
    page.verdict = assess_counts(page.class_verdicts, input_verdict)
    if audit:
        add_audited_totals(page, audit)
    if audit and len(audit.sample.images) == len(results):
        assess_audit(page, audit, input_verdict, "audit.csv")
    elif audit:
        page.next_steps.insert(0, "Repeat `dotseg nuclei audit RESULTS`: it does not cover the newest results.")
    elif page.verdict != input_verdict:
        page.next_steps.insert(0, AUDIT_STEP)
    if any(not row.get("area_mm2") for record in results for row in record.rows[SUMMARY_FILE]):
        page.next_steps.append(
            "Some images state no pixel size, so they have no density. Repeat the command with "
            "`--default-um-per-px SIZE --overwrite`, which leaves the stated sizes of the others in force."
        )
    if results:
        page.next_steps.append("For a row per patient, run `dotseg nuclei summarize RESULTS --samples SAMPLES.csv`.")
    _add_galleries(page, output_directory, reviews)
    _add_tiles_to_click(page, results)
    page.last_tables += build_tables(
        "Counts before any audit, as in summary.csv", _format_count_rows(reviews, len(groups) > 1)
    )
    page.methods = describe_results(records, excluded_names, audit)
    page.write(path)


def _describe_counts(records: Sequence[ResultRecord], class_name: str) -> str:
    """Describe one class. The total counts a nucleus once, although overlapping regions each have it in their row."""
    total = sum(record.details["class_counts"].get(class_name, 0) for record in records)
    rows = [row for record in records for row in record.rows[SUMMARY_FILE] if row["class"] == class_name]
    counts = [int(row["count"]) for row in rows]
    text = f"{total:,} were counted" + (
        f", from {min(counts):,} to {max(counts):,} in a region or image." if len(rows) > 1 else "."
    )
    if densities := [float(row["per_mm2"]) for row in rows if row.get("per_mm2")]:
        text += f" The median density is {median(densities):,.0f} per mm²."
    if percents := [float(row["dab_positive_percent"]) for row in rows if row.get("dab_positive_percent")]:
        text += f" DAB-positive: {format_range(percents, '%')}."
    if biases := [row["held_out_bias_percent"] for row in rows if row.get("held_out_bias_percent")]:
        text += f" On held-out clicks the model's count was off by {float(biases[0]):+.0f}%."
    return text


def _format_count_rows(reviews: Sequence[Review], with_model: bool) -> list[dict[str, str]]:
    return [
        {
            "image": cohort.format_label(review.record, bool(review.flags)),
            "region": row["region"],
            "class": row["class"],
            "count": f"{int(row['count']):,}",
            "95% interval": format_interval(row.get("count_low"), row.get("count_high")),
            "per mm²": format_number(row.get("per_mm2")),
            "DAB positive": format_number(row.get("dab_positive_percent"), "%"),
            "verdict": row.get("verdict", ""),
            "model": review.record.model if with_model else "",
        }
        for review in reviews
        for row in review.record.rows[SUMMARY_FILE]
    ]


def _add_tiles_to_click(page: ReportPage, records: Sequence[ResultRecord]) -> None:
    """Name the tiles that `annotate --places` opens first, in its order."""
    tiles = [
        (record, tile)
        for record in sorted(records, key=lambda record: record.name)
        for tile in record.details.get("uncertain_tiles", ())
    ]
    tiles = sorted(tiles, key=lambda item: -item[1]["doubt"])[:_TILE_COUNT]
    if not tiles:
        return
    rows = []
    for record, tile in tiles:
        left, top, right, bottom = tile["box_xyxy"]
        position = {"x": f"{left:,} to {right:,}", "y": f"{top:,} to {bottom:,}"}
        rows.append({"image": record.label, **position, "expected errors per nucleus": f"{tile['doubt']:.2f}"})
    page.last_tables += build_tables("Tiles to click next", rows)
    page.next_steps.append(
        f"To improve the model, correct the {format_count(len(rows), 'tile')} listed below, beginning in "
        f"{rows[0]['image'].replace('`', '')}. "
        "`dotseg nuclei annotate IMAGES CLICKS --from MODEL --places RESULTS` opens them in that order."
    )


def _add_galleries(page: ReportPage, output_directory: Path, reviews: Sequence[Review]) -> None:
    """Show the flagged images, those with the most excluded tissue, and the least certain of the others."""
    flagged = [review for review in reviews if review.flags][: cohort.MAX_GALLERY_ITEMS]
    reduced = [review for review in reviews if _get_excluded_fraction(review) >= _MIN_SHOWN_EXCLUDED_FRACTION]
    reduced.sort(key=_get_excluded_fraction, reverse=True)
    shown_reduced = [review for review in reduced if review not in flagged][:_MIN_GALLERY_ITEMS]
    others = [review for review in reviews if not review.flags and review not in shown_reduced]
    for heading, selection in (
        (cohort.FLAGGED_HEADING, flagged),
        ("The images with the most tissue left out", shown_reduced),
        ("The least certain images without a flag", others[: max(_MIN_GALLERY_ITEMS - len(flagged), 2)]),
    ):
        page.galleries[heading] = [_build_gallery_item(output_directory, review) for review in selection]
    if any(review.record.options.get("--dab-threshold") for review in reviews):
        page.other_colours["DAB-positive"] = DAB_POSITIVE_COLOUR
    if any(map(_get_excluded_fraction, reviews)):
        page.other_colours["hatched: left out"] = EXCLUDED_COLOUR
    rows = [{"image": review.record.label, "left out": _describe_exclusions(review)} for review in reduced]
    page.last_tables += build_tables("Tissue left out of counts and areas", rows)
    if reduced:
        percents = format_range([100 * _get_excluded_fraction(review) for review in reduced], "%")
        text = f"Artefacts were left out in {format_count(len(reduced), 'image')}: {percents} of the area."
        page.findings.append(("", f"{text} They are hatched below, and --keep-artefacts counts in them too."))


def _get_excluded_fraction(review: Review) -> float:
    return float(sum(review.record.details.get("excluded_fractions", {}).values()))


def _describe_exclusions(review: Review) -> str:
    fractions = review.record.details["excluded_fractions"]
    return join_words(f"{fraction:.1%} ({EXCLUSION_CAUSES[cause]})" for cause, fraction in fractions.items())


def _build_gallery_item(output_directory: Path, review: Review) -> GalleryItem:
    record = review.record
    close_ups = record.details.get("close_ups", [])
    overview_panels = {}
    thumbnail = cohort.read_thumbnail(output_directory / OVERLAY_PATTERN.format(record.name), _THUMBNAIL_PX)
    if thumbnail is not None:
        _frame_close_ups(thumbnail, close_ups, record)
        overview_panels["the whole image"] = cohort.encode_jpeg_uri(thumbnail)
    density_paths = {"nuclei per area": output_directory / DENSITY_PATTERN.format(record.name)}
    close_up_paths = {
        f"{number}: {close_up['caption']}, at full resolution": output_directory / close_up["file"]
        for number, close_up in enumerate(close_ups, 1)
    }
    density_panels = cohort.read_panels(density_paths, 2 * _THUMBNAIL_PX)
    has_one_map = len(record.details["classes"]) == 1 and not record.options.get("--dab-threshold")
    panel_rows = [overview_panels | density_panels] if has_one_map else [overview_panels, density_panels]
    reason = review.reason
    if _get_excluded_fraction(review) >= _MIN_SHOWN_EXCLUDED_FRACTION and not review.flags:
        reason += f". Left out: {_describe_exclusions(review)}"
    return GalleryItem(record.label, reason, [*panel_rows, cohort.read_panels(close_up_paths, CLOSE_UP_PX)])


def _frame_close_ups(thumbnail: np.ndarray, close_ups: Sequence[Mapping[str, Any]], record: ResultRecord) -> None:
    for number, close_up in enumerate(close_ups, 1):
        scale = max(thumbnail.shape[:2]) / max(record.details["shape_hw"])
        left, top, right, bottom = (
            (np.multiply(close_up["box_xyxy"], scale) + np.array([0, 0, 1, 1])).astype(int).tolist()
        )
        corners_xy = np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.int32)
        draw_highlighted_polygons(thumbnail, [corners_xy])
        draw_text(thumbnail, str(number), (left + 2, max(top - 6, 14)))
