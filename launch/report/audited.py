"""An audit's estimates in the reports on results and on a study, where they take the place of the model's verdicts."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from dotseg.launch.report.page import Assessment, ReportPage, build_tables, format_count
from dotseg.launch.report.wording import format_estimate
from dotseg.launch.runs.audits import Audit
from dotseg.postprocess.nuclei.verdicts import MAX_COUNT_ERROR

MORE_TILES_STEP = "Narrow the intervals with more tiles: `dotseg nuclei audit RESULTS --tiles N`."


def assess_precision(estimates: Sequence[Sequence[float | None]], description: str) -> Assessment:
    """Judge one class by the median relative half-width of its (count, low, high) estimates."""
    margins = [
        (high - low) / 2 / max(count or 0, 1) if low is not None and high is not None else float("inf")
        for count, low, high in estimates
    ]
    margin = median(margins)
    if margin == float("inf"):
        return Assessment("unsure", "too few audited tiles for an interval", description)
    return Assessment("yes" if margin <= MAX_COUNT_ERROR else "unsure", f"audited to ±{margin:.0%}", description)


def assess_audit(page: ReportPage, audit: Audit, input_verdict: Assessment, source: str) -> None:
    """Set the page's verdict and first step from its `class_verdicts`. `source` is where the estimates are."""
    corrector = "from click files" if audit.sample.settings.is_simulated else "by hand"
    tiles = format_count(audit.tile_count, "random tile")
    reason = f"{input_verdict.reason} The audit has {tiles}, corrected {corrector}."
    is_precise = all(verdict.level == "yes" for verdict in page.class_verdicts.values())
    if is_precise:
        page.verdict = Assessment(input_verdict.level, f"Report the audited counts, in {source}", reason)
    else:
        page.verdict = Assessment("unsure", "The audited counts are unbiased, but not yet precise", reason)
        page.next_steps.insert(0, MORE_TILES_STEP)


def add_audited_totals(page: ReportPage, audit: Audit) -> None:
    """Replace the page's class verdicts with those on the totals of all audited images, and tabulate these."""
    rows = audit.compute_total_rows()
    page.class_verdicts = {
        row["class"]: assess_precision(
            [get_estimate(row, "count")], f"{format_estimate(*get_estimate(row, 'count'))} in all."
        )
        for row in rows
    }
    titles = {"count": "count", "per_mm2": "per mm²", "percent": "% of nuclei"}
    cells = [
        {"class": row["class"]}
        | {title: format_estimate(*get_estimate(row, column)) for column, title in titles.items()}
        for row in rows
    ]
    page.tables[:0] = build_tables("Audited totals (95% confidence interval)", cells)


def get_estimate(row: Mapping[str, Any], column: str) -> tuple[float | None, float | None, float | None]:
    """Return a row's value in `column`, and its confidence limits."""
    return row.get(column), row.get(f"{column}_low"), row.get(f"{column}_high")
