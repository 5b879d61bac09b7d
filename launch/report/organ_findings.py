"""The verdict, findings and methods of a volume run's report, from its validation scans."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dotseg.core.colours import assign_organ_colours
from dotseg.core.file_names import PLAN_FILE, VOLUME_CALIBRATION_FILE
from dotseg.launch.report.organ_agreement import (
    MIN_SCANS,
    add_volume_agreement,
    assess_agreement,
    assess_organs,
    describe_grid_spacing,
    format_organ_name,
)
from dotseg.launch.report.page import Assessment, ReportPage, build_tables, format_count
from dotseg.launch.report.wording import format_number, format_sentence, join_words


def add_findings(page: ReportPage, run_directory: Path, results: Mapping[str, Any]) -> None:
    """Add all but the figures and the settings, given the stages' results by name."""
    result = results["model"]
    plan = json.loads((run_directory / "model" / PLAN_FILE).read_bytes())
    names = {str(label): format_organ_name(label, plan.get("names", {}).get(str(label))) for label in plan["classes"]}
    page.colours = assign_organ_colours(list(names.values()))
    page.methods = _describe_training(result, list(names.values()))
    page.findings += [("", text) for text in _describe_fine_tuning(result)]
    if result.get("per_organ"):
        _add_validation(page, result)
    else:
        failures = result.get("failures", {})
        page.class_verdicts = {
            names[label]: Assessment("no", "not fit", format_sentence(text)) for label, text in failures.items()
        }
        reason = "No scan was held out, so nothing is known of how well it does."
        page.verdict = assess_organs(page.class_verdicts, Assessment("unsure", "The model is not validated", reason))
        page.next_steps.append(
            "Label grids on five new scans, and compare the model with them: `dotseg volume evaluate`."
        )
    page.methods += _describe_fine_tuning(result)
    page.methods += _describe_corrections(run_directory / "model" / VOLUME_CALIBRATION_FILE, list(names.values()))
    scan_rows = [
        {
            "scan": name,
            "use": "validation" if name in result["held_out"] else "training",
            "hits": f"{scan['hits']:,}",
            "grid spacing": " x ".join(map(format_number, scan["grid_spacing_mm"])) + " mm"
            if scan["grid_spacing_mm"]
            else "",
            "note": "" if scan["is_complete"] else "unfinished grid",
        }
        for name, scan in result.get("per_scan", {}).items()
    ]
    page.last_tables += build_tables("The scans", scan_rows)


def _add_validation(page: ReportPage, result: Mapping[str, Any]) -> None:
    from_masks = result.get("supervision") == "masks"
    unit_name = "voxels" if from_masks else "points"
    organs = {
        label: organ | {"dice": 2 * organ["agreed"] / (organ["hits"] + organ["found"]) if organ["hits"] else None}
        for label, organ in result["per_organ"]["classes"].items()
    }
    scores = {"classes": organs, "per_case": result["per_organ"]["per_case"]}
    reason = f"Measured on {format_count(len(result['held_out']), 'held-out scan')}"
    if not result.get("validates_delivered_model"):
        reason += ", before a network had learnt them, and before its volumes were corrected"
    page.class_verdicts = assess_agreement(scores)
    page.verdict = assess_organs(page.class_verdicts, Assessment("yes", "The model is fit to measure", f"{reason}."))
    page.methods.append(f"{reason}:")
    page.methods += [f"{name}: {verdict.reason}" for name, verdict in page.class_verdicts.items()]
    for label, organ in organs.items():
        if organ["hits"]:
            name = format_organ_name(label, organ["name"])
            page.findings.append((name, _describe_points(organ, unit_name, len(organs))))

    add_volume_agreement(page, scores, "the masks" if from_masks else "Cavalieri")
    compared_scans = {case["scan"] for case in scores["per_case"]}
    if unfinished := [name for name in result["held_out"] if name not in compared_scans]:
        text = f"No volume is compared for {join_words(unfinished)}: Cavalieri's estimate needs a finished grid."
        page.findings.append(("", text))
        page.next_steps.append("Finish the held-out grids with `dotseg volume annotate`, and train again.")
    if page.verdict.level == "no":
        page.next_steps.append(
            "Label more scans, like the worst ones below, and train again with `--from`. Until then, "
            "`dotseg volume fill` gives a mask and a volume from each scan's own grid."
        )
        return
    if len(result["held_out"]) < MIN_SCANS:
        page.next_steps.append("Train again with `--folds 5`, which validates on every scan, or label more scans.")
    page.next_steps.append("Run `dotseg volume predict RUN SCANS --out RESULTS`, and review the scans that it flags.")


def _describe_points(organ: Mapping[str, Any], unit_name: str, class_count: int) -> str:
    hit_count = organ["hits"]
    correct_count = organ["agreed"]
    text = f"Of {hit_count:,} {unit_name} in it, the model found {correct_count:,} ({correct_count / hit_count:.0%})"
    if class_count > 1:
        text += f", gave {hit_count - correct_count - organ['missed']:,} to another organ,"
    return f"{text} and missed {organ['missed']:,}. It added {organ['found'] - correct_count:,} that lie outside it."


def _describe_training(result: Mapping[str, Any], organ_names: list[str]) -> list[str]:
    annotations = "full masks" if result.get("supervision") == "masks" else "stereological point grids"
    scans = f" on {format_count(result['scans'], 'scan')}" if "scans" in result else ""
    start = "fine-tuned" if result.get("went_on") else "trained"
    sentences = [f"A 3D U-Net was {start} with dotseg to segment {join_words(organ_names)}, from {annotations}{scans}."]
    return sentences + describe_grid_spacing(scan["grid_spacing_mm"] for scan in result.get("per_scan", {}).values())


def _describe_fine_tuning(result: Mapping[str, Any]) -> list[str]:
    if not (scores := result.get("fine_tuning")):
        return []
    scans = format_count(scores["scans"], "held-out scan" if scores["held_out"] else "training scan")
    dice = f"Dice on {scans} was {scores['before']:.2f} before fine-tuning and {scores['after']:.2f} after it"
    return [f"{dice}, and the {scores['delivered']} model was kept."]


def _describe_corrections(path: Path, organ_names: list[str]) -> list[str]:
    """Describe each organ's post-processing. A run of release 0.1 has no such file."""
    corrections = json.loads(path.read_bytes())["corrections"] if path.exists() else []
    texts = [
        f"{name}, logit offset {correction['offset']:+.2f} and small components "
        f"{'removed' if correction['drops_strays'] else 'kept'}"
        for name, correction in zip(organ_names, corrections, strict=False)
    ]
    return [f"Post-processing: {'; '.join(texts)}."] if texts else []
