"""A training run's HTML report: the verdict first, then the findings and training curves, and the methods last."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dotseg.core.file_names import CONFIG_FILE, REPORT_FILE
from dotseg.launch.config.yaml_files import read_yaml
from dotseg.launch.report import nuclei_findings, organ_findings
from dotseg.launch.report.artifacts import CURVES_FILE, FIGURE_INDEX_FILE, extract_curves, flatten_numeric_values
from dotseg.launch.report.page import GalleryItem, ReportPage, encode_data_uri
from dotseg.launch.report.used_settings import collect_effective_settings
from dotseg.launch.report.wording import format_settings
from dotseg.launch.runs.manifest import read_run_manifest
from dotseg.launch.runs.stage import Stage

_STAGES_IN_REVERSE_ORDER = ("test", "validation", "model", "classifier", "detector", "instances", "maps", "labeller")
_GALLERY_HEADINGS = {"worst": "Where it errs most", "method": "What it learnt from"}
_ERROR_LEGEND = {"○": "missed", "△": "found where nothing was marked", "□": "given another class"}
_INTERNAL_RESULT_KEYS = ("usual", "survey", "calibration", "volume_bias_percent")
_MIN_COMPLETED_STEP_FRACTION = 0.8


def write_run_report(run_directory: Path) -> None:
    """Write `report.html` from the run's finished stages."""
    manifest = read_run_manifest(run_directory)
    config = read_yaml(run_directory / CONFIG_FILE)
    stages = {name: stage for name in _STAGES_IN_REVERSE_ORDER if (stage := Stage(run_directory / name)).is_finished}
    results = {name: stage.record["result"] for name, stage in stages.items()}

    if manifest["kind"] == "nuclei":
        page = ReportPage("A model of nuclei", _format_preface(stages))
        nuclei_findings.add_findings(page, results)
    else:
        page = ReportPage("A model of organs", _format_preface(stages))
        organ_findings.add_findings(page, run_directory, results)
    _add_short_budget_warning(page, results, config.get("minutes"))

    if "validation" in results or results.get("model", {}).get("held_out"):
        page.legend = _ERROR_LEGEND
    page.galleries = {heading: [] for heading in _GALLERY_HEADINGS.values()}
    for name, stage in stages.items():
        _add_stage_details(page, name, stage)
        _add_stage_figures(page, stage)
    settings = collect_effective_settings(run_directory, config, results) | {"Versions": manifest["versions"]}
    page.methods += [format_settings(heading, values) for heading, values in settings.items()]
    page.write(run_directory / REPORT_FILE)


def _format_preface(stages: Mapping[str, Stage]) -> str:
    records = [stage.record for stage in stages.values()]
    date = next((f" on {record['date']}" for record in records if "date" in record), "")
    device = next((f" with {record['result']['device']}" for record in records if "device" in record["result"]), "")
    minutes = sum(record["seconds"] for record in records) / 60
    return f"Trained{date}{device} in {minutes:.1f} minutes. This page holds images and file names from its data."


def _add_short_budget_warning(page: ReportPage, results: Mapping[str, Any], minutes: float | None) -> None:
    result = results.get("detector") or results.get("model") or {}
    if minutes and result.get("steps", 0) < _MIN_COMPLETED_STEP_FRACTION * result.get("planned_steps", 0):
        steps = f"{result['steps']:,} of the usual {result['planned_steps']:,} steps"
        page.findings.append(("", f"The budget of {minutes:g} minutes cut training to {steps}."))
        page.next_steps.insert(0, "Train again without --minutes, or with more, before you judge the labels.")


def _add_stage_details(page: ReportPage, name: str, stage: Stage) -> None:
    """Add a stage's metrics, score curves and training curves to the appendix."""
    from dotseg.postprocess.plots import render_curves_png, render_training_history_png  # matplotlib is slow to import

    record = stage.record
    scores = record["result"].get("scores", record["result"])
    scores = scores.get("classifier", scores)  # that stage's result also repeats the detector's
    shown_scores = {key: value for key, value in scores.items() if key not in _INTERNAL_RESULT_KEYS}
    page.details[f"The {name} stage"] = flatten_numeric_values(shown_scores) | {"seconds": record["seconds"]}
    if curves := extract_curves(scores):
        page.curves[f"The {name} scores"] = encode_data_uri(render_curves_png(curves), "png")
    if history := _read_optional_json(stage.directory / CURVES_FILE):
        page.curves[f"Training the {name}"] = encode_data_uri(render_training_history_png(history), "png")


def _add_stage_figures(page: ReportPage, stage: Stage) -> None:
    index_path = stage.directory / FIGURE_INDEX_FILE
    for figure in _read_optional_json(index_path):
        panels = {
            caption: encode_data_uri(index_path.with_name(file_name).read_bytes(), "jpeg")
            for caption, file_name in figure["panels"].items()
        }
        heading = _GALLERY_HEADINGS[figure["section"]]
        page.galleries[heading].append(GalleryItem(figure["title"], "", [panels]))


def _read_optional_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else []
