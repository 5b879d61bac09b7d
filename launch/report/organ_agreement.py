"""The verdicts, tables and plot on organ volumes against a reference, for the reports on a run and on an evaluation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dotseg.launch.report.page import Assessment, ReportPage, build_tables, encode_data_uri, format_count
from dotseg.launch.report.wording import format_number, format_range, format_sentence, join_words
from dotseg.postprocess.volumes.agreement import OrganComparison, group_comparisons

MIN_DICE = 0.75
MIN_SCANS = 5
MAX_BIAS_PERCENT = 10
MAX_VOLUME_ERROR_PERCENT = 25  # for a single scan, in 95% of scans


def format_organ_name(label: object, name: str | None) -> str:
    """Return the organ's name, or `class <label>` if it has none."""
    return name or f"class {label}"


def describe_grid_spacing(spacings_mm: Iterable[Sequence[float] | None]) -> list[str]:
    """Return a sentence on each scan's (u, v, between sections) point spacing, or none if no scan has a grid."""
    grids = list(filter(None, spacings_mm))
    if not grids:
        return []
    in_plane = format_range([spacing for grid in grids for spacing in grid[:2]], " mm")
    return [f"Grid points were {in_plane} apart, on sections {format_range([grid[2] for grid in grids], ' mm')} apart."]


def assess_organs(organ_verdicts: Mapping[str, Assessment], otherwise: Assessment) -> Assessment:
    """Return the verdict on the worst organs, with the reason of `otherwise`, or that itself if all are fit."""
    if names := [name for name, verdict in organ_verdicts.items() if verdict.level == "no"]:
        return Assessment("no", f"Do not use these volumes of {join_words(names)}", otherwise.reason)
    if names := [name for name, verdict in organ_verdicts.items() if verdict.level == "unsure"]:
        return Assessment("unsure", f"Do not yet rely on single volumes of {join_words(names)}", otherwise.reason)
    return otherwise


def assess_agreement(scores: Mapping[str, Any]) -> dict[str, Assessment]:
    """Return each organ's verdict, by name.

    Args:
        scores: `classes` has each organ's `name` and `dice` (None if it never occurs) and any `failure`, by class
            number. `per_case` has the volumes, as `group_comparisons` takes them.
    """
    comparisons = group_comparisons(scores["per_case"])
    return {
        format_organ_name(label, organ["name"]): _assess_organ(organ, comparisons.get(label))
        for label, organ in scores["classes"].items()
    }


def _assess_organ(organ: Mapping[str, Any], comparison: OrganComparison | None) -> Assessment:
    if organ.get("failure"):
        return Assessment("no", "not fit", format_sentence(organ["failure"]))
    if organ["dice"] is None:
        return Assessment("unsure", "too few to tell", "None of these scans has it.")
    reason = f"Dice {organ['dice']:.2f}"
    agreement = comparison.agreement if comparison else {}
    if agreement.get("bias_percent") is not None:
        reason += (
            f", and a volume bias of {agreement['bias_percent']:+.0f}% in {format_count(agreement['scans'], 'scan')}"
        )
    if organ["dice"] < MIN_DICE:
        return Assessment("no", "not fit", f"{reason}. A Dice of {MIN_DICE} is required.")
    if agreement.get("scans", 0) < MIN_SCANS or "lower_limit_percent" not in agreement:
        return Assessment(
            "unsure", "too few to tell", f"{reason}. A verdict needs {MIN_SCANS} completely labelled scans."
        )
    limits_percent = agreement["lower_limit_percent"], agreement["upper_limit_percent"]
    reason += f". Expect one scan to differ by {_format_limits(*limits_percent, '%')}."
    if abs(agreement["bias_percent"]) > MAX_BIAS_PERCENT:
        return Assessment("no", "biased", reason)
    if max(map(abs, limits_percent)) > MAX_VOLUME_ERROR_PERCENT:
        return Assessment("unsure", "fit for group means, not for single scans", reason)
    return Assessment("yes", "fit to measure", reason)


def add_volume_agreement(page: ReportPage, scores: Mapping[str, Any], reference: str) -> None:
    """Add the agreement by organ, a Bland-Altman plot, and the volumes by organ and scan. See `assess_agreement`."""
    from dotseg.postprocess.plots import encode_png  # matplotlib is slow to import
    from dotseg.postprocess.volumes.figures import plot_bland_altman

    organ_rows = []
    scan_rows = []
    for label, comparison in group_comparisons(scores["per_case"]).items():
        organ = format_organ_name(label, scores["classes"][label]["name"])
        organ_rows.append({"organ": organ} | _format_agreement(comparison.agreement))
        scan_rows += [{"organ": organ} | row for row in _format_scan_rows(comparison, reference)]
    if organ_rows:
        page.tables += build_tables(f"Agreement with {reference}", organ_rows)
        plot = encode_png(plot_bland_altman(scores, reference))
        page.plots[f"Volumes against {reference}"] = encode_data_uri(plot, "png")
        page.last_tables += build_tables("Volumes by organ and scan, the largest difference first", scan_rows)


def _format_agreement(agreement: Mapping[str, Any]) -> dict[str, str]:
    row = {"scans": str(agreement["scans"]), "bias": f"{_format_signed(agreement['bias_ml'])} mL"}
    if agreement["bias_percent"] is not None:
        row["bias"] += f" ({agreement['bias_percent']:+.0f}%)"
    for unit, key in ((" mL", "ml"), ("%", "percent")):
        if f"lower_limit_{key}" in agreement:
            limits = agreement[f"lower_limit_{key}"], agreement[f"upper_limit_{key}"]
            row[f"95% limits, {unit.strip()}"] = _format_limits(*limits, unit)
    return row | {"ICC": "" if agreement.get("icc") is None else f"{agreement['icc']:.2f}"}


def _format_scan_rows(comparison: OrganComparison, reference: str) -> Sequence[dict[str, str]]:
    differences_percent = comparison.differences_percent
    is_outlier = comparison.is_outlier
    return [
        {
            "scan": comparison.scans[index],
            f"{reference}, mL": format_number(comparison.reference_ml[index]),
            "model, mL": format_number(comparison.model_ml[index]),
            "difference, % of their mean": f"{differences_percent[index]:+.0f}%",
            "note": "outlier" if is_outlier[index] else "",
        }
        for index in (-abs(differences_percent)).argsort(kind="stable")
    ]


def _format_limits(low: float, high: float, unit: str) -> str:
    if unit == "%":
        return f"{low:+.0f}% to {high:+.0f}%"
    return f"{_format_signed(low)} to {_format_signed(high)}{unit}"


def _format_signed(value: float) -> str:
    return "+" * (value > 0) + format_number(value)
