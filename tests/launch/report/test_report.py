"""The reports on runs and on evaluations."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

from dotseg.core.errors import DotsegError
from dotseg.launch.cli.evaluation import show_evaluation
from dotseg.launch.report import nuclei_findings, organ_findings
from dotseg.launch.report.page import ReportPage, remove_report
from dotseg.launch.report.run import _add_short_budget_warning, write_run_report
from dotseg.launch.runs.stage import Stage
from dotseg.postprocess.volumes.agreement import compute_volume_agreement

from .pages import ParsedPage


@pytest.fixture
def parse_page(tmp_path):
    def write_and_parse(page):
        page.write(tmp_path / "report.html")
        return ParsedPage(tmp_path / "report.html")

    return write_and_parse


def test_nuclei_report_opens_with_a_verdict_and_ends_with_every_setting(paper_run):
    page = ParsedPage(paper_run / "report.html")
    ((name, scores),) = Stage(paper_run / "validation").record["result"]["scores"]["per_image"].items()
    assert re.search(rf"{name}: \d+ missed, \d+ extra; held-out F1 {scores['f1']:.3f}", page.text)
    assert re.search("nucleus: (not fit|too few to tell)", page.verdict)
    assert page.has_in_order("What to do next", "Findings", "For engineers", " Methods ")
    assert re.search(r"seed 0;.*labeller entropy.*dot_radius_px 3.*encoder resnet18.*torch \d", page.methods)
    assert not re.search(r"null|None\b|tracer", page.text)
    assert page.images.keys() >= {"Training the labeller", "Training the detector", "predicted outlines, and clicks"}


def test_volume_report_lists_scans_and_grids_and_is_removed_with_its_model(
    cli, scans, volume_run, tmp_path, write_volume_config
):
    page = ParsedPage(volume_run / "report.html")
    result = Stage(volume_run / "model").record["result"]
    scan_name = result["held_out"][0]
    assert page.images.keys() >= {"grid", "Volumes against Cavalieri", "predicted outlines, and the hits"}
    (estimate,) = json.loads(cli("volume", "estimate", scans / f"grids/{scan_name}.grid.json", "--json").out)
    assert f"{scan_name} {estimate['volume_ml']:.3g}" in page.text
    assert page.text.count(" training ") >= result["scans"] - len(result["held_out"])
    assert f"{scan_name} validation {estimate['hits']}" in page.text
    assert re.search(r"Grid points were .* mm apart, on sections .*logit offset.*steps \d", page.methods)

    run = shutil.copytree(volume_run, tmp_path / "run")
    config = write_volume_config(default={"width": 4, "steps": 12, "learning_rate": 1e30})
    cli("volume", "train", scans / "images", scans / "grids", "--out", run, "--config", config, status=1)
    assert not (run / "report.html").exists()


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_run_report_contains_no_directory_name(paper_run, tmp_path):
    run = shutil.copytree(paper_run, tmp_path / "smith_run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["detector"] = "/data/smith/detector.py"
    config["entropy"] |= {"encoder": "local-dir:smith", "encoder_weights": "C:\\smith\\encoder.pt"}
    config["mask_rcnn"]["overrides"] = {"model.init_cfg": [{"checkpoint": "../smith/weights"}], "optimizer.lr": 0.1}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    write_run_report(run)
    text = ParsedPage(run / "report.html").text
    assert "smith" not in text
    assert all(value in text for value in ("detector.py", "encoder.pt", '"optimizer.lr": 0.1'))


@pytest.mark.parametrize("replace_report", [ReportPage("second", "").write, remove_report])
@pytest.mark.parametrize(
    "edit", [lambda html: html.replace("first", "note"), lambda html: html + "note", lambda html: "note"]
)
def test_report_is_archived_only_if_edited(tmp_path, replace_report, edit):
    path = tmp_path / "report.html"
    ReportPage("first", "").write(path)
    replace_report(path)
    assert not (tmp_path / "replaced").exists()

    ReportPage("first", "").write(path)
    edited_html = edit(path.read_text("utf-8"))
    path.write_text(edited_html, "utf-8")
    replace_report(path)
    assert (tmp_path / "replaced/report-1.html").read_text("utf-8") == edited_html


def test_run_report_assesses_each_class_and_tells_tiles_from_slides(parse_page):
    scores = {"clicks": 300, "starting_f1": 0.81, "fine_tuned_f1": 0.74}
    detector = {"classes": ["tumour", "lymphocyte", "mitosis"], "steps": 540, "planned_steps": 6000}
    detector |= {"images": 12, "slides": 3, "held_out_images": 4, "held_out_slides": 4, "shared_slides": 1}
    detector["comparison"] = {"reason": "The starting model is kept.", "validation": scores}
    counts = {"tumour": [(100, 101, 92)] * 4, "lymphocyte": [(30, 70, 25)] * 4, "mitosis": [(1, 1, 1)] * 4}
    results = {"detector": detector, "validation": {"counts": counts, "count_groups": [0, 1, 2, 3]}}
    report = ReportPage("", "")
    nuclei_findings.add_findings(report, results)
    _add_short_budget_warning(report, results, 1)
    page = parse_page(report)
    assert page.has_in_order("Do not report the model's counts of lymphocyte", "tumour: fit to count")
    assert all(text in page.verdict for text in ("lymphocyte: not fit. F1 0.50", "mitosis: too few"))
    assert "12 tiles of 3 slides, and validated on 4 images" in page.verdict
    assert "1 slide gave different tiles to both" in page.verdict
    assert "lymphocyte 120 280 0.83 0.36 0.50 +133%" in page.text
    assert "0.810 for the starting model and 0.740 for the fine-tuned one. The starting model is kept." in page.methods
    assert "540 of the usual 6,000 steps" in page.text
    assert "--places RESULTS" in page.text


def build_organ_scores(**factors_by_organ):
    """Each organ has scans of 100 mL, which the model multiplies by its factors."""
    organ = {"hits": 100, "agreed": 90, "missed": 10, "found": 100, "dice": 0.9}
    return {
        "classes": {str(label): organ | {"name": name} for label, name in enumerate(factors_by_organ, 1)},
        "per_case": [
            {"scan": f"s{index}", "class": label, "cavalieri_ml": 100.0, "predicted_ml": 100 * factor}
            for label, factors in enumerate(factors_by_organ.values(), 1)
            for index, factor in enumerate(factors)
        ],
    }


def test_limits_of_agreement_in_percent_are_relative_to_each_pair():
    agreement = compute_volume_agreement(np.array([90.0, 1100, 0]), np.array([110.0, 900, 0]))
    limits = agreement["lower_limit_percent"], agreement["upper_limit_percent"]
    assert limits == pytest.approx((-1.96 * 20 * 2**0.5, 1.96 * 20 * 2**0.5))


def test_evaluation_assesses_each_organ_and_lists_outliers(tmp_path, capsys):
    scores = build_organ_scores(
        liver=[1.2] * 6, spleen=[0.8] * 6, kidney=[1, 1.01, 0.99, 1, 1.02, 1.5], aorta=[1.01, 0.99] * 3
    )
    path = tmp_path / "evaluation.html"
    show_evaluation("volume", scores | {"scans": 6}, False, path, False, {"--merge-labels": True})
    assert "Do not use these volumes of liver and spleen" in capsys.readouterr().out
    page = ParsedPage(path)
    assert re.search(
        r"liver: biased.*\+20%.*spleen: biased.*-20%.*kidney: fit for group means.*aorta: fit to", page.verdict
    )
    assert "ICC" in page.text
    assert "aorta 6 0 mL (+0%) -2.15 to +2.15 mL -2% to +2%" in page.text
    assert re.findall(r"\w+ s\d [^a-z]+ outlier", page.text) == ["kidney s5 100 150 +40% outlier"]
    assert "--merge-labels" in page.methods


def test_run_report_explains_unfinished_grids_and_shows_failure_and_fine_tuning(tmp_path, parse_page):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/plan.json").write_text(json.dumps({"classes": [1], "names": {"1": "liver"}}))
    scores = build_organ_scores(liver=[])
    scores["classes"]["1"]["failure"] = "the model failed validation"
    fine_tuning = {"before": 0.89, "after": 0.7, "scans": 1, "held_out": True, "delivered": "pretrained"}
    report = ReportPage("", "")
    organ_findings.add_findings(
        report, tmp_path, {"model": {"per_organ": scores, "held_out": ["s9"], "fine_tuning": fine_tuning}}
    )
    page = parse_page(report)
    assert "liver: not fit. The model failed validation." in page.verdict
    assert "No volume is compared for s9: Cavalieri's estimate needs a finished grid" in page.text
    assert "0.89 before fine-tuning and 0.70 after it, and the pretrained model was kept" in page.text
    assert "volume predict" not in page.text


def test_evaluation_of_nuclei_ranks_class_errors_first_and_keeps_other_files(tmp_path):
    scores = {
        "clicks": 600,
        "per_image": {
            name: {"clicks": 200, "predicted": 200, "f1": f1} for name, f1 in zip("abc", (0.85, 0.9, 0.95), strict=True)
        },
        "per_class_counts": {"lymphocyte": [(50, 50, 45), (50, 50, 45), (0, 198, 0)]},
    }
    path = tmp_path / "notes.html"
    path.write_text("notes")
    with pytest.raises(DotsegError, match="not an earlier evaluation"):
        show_evaluation("nuclei", scores, True, path, False)
    show_evaluation("nuclei", scores, True, path, True)
    assert (tmp_path / "replaced/1/notes.html").read_text() == "notes"
    page = ParsedPage(path)
    assert re.search("all nuclei: fit to count.*lymphocyte: not fit", page.verdict)
    assert page.has_in_order("c 0.95 200 (200) 198 (0)", "a 0.85", "b 0.90")
