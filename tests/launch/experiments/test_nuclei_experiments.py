import csv
import re
import shutil
from pathlib import Path

import pytest

from dotseg.launch.experiments.nuclei.demo import run_demo
from dotseg.launch.runs.stage import Stage

NO_TRACKING = {"tracking": {"mode": "disabled"}, "hardware": {"accelerator": "cpu"}}


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def get_modification_times(directory, pattern="stage.json"):
    return {path: path.stat().st_mtime_ns for path in directory.rglob(pattern)}


@pytest.fixture
def pipeline_copy(generated_pipeline, tmp_path):
    """A copy of the finished pipeline, without its W&B runs."""
    return shutil.copytree(generated_pipeline, tmp_path / "pipeline", ignore=shutil.ignore_patterns("wandb"))


def test_pipeline_writes_the_tables_and_repeats_no_stage(cli, generated_pipeline, pipeline_copy, write_config):
    table = read_rows(generated_pipeline / "table1.csv")
    assert [row["labels"] for row in table] == ["masks", "masks", "entropy", "entropy", "tracer", "tracer"]
    assert [row["paper AP50"] for row in table] == ["", "0.800", "", "0.715", "", ""]
    scores = Stage(generated_pipeline / "entropy-dense/test").record["result"]
    assert float(table[2]["AP50"]) == pytest.approx(scores["box_ap50"], abs=1e-3)
    panoptic_table = read_rows(generated_pipeline / "panoptic.csv")
    assert float(panoptic_table[2]["AJI"]) == pytest.approx(scores["aji"], abs=1e-3)
    assert all(row["bPQ"] for row in panoptic_table)

    modification_times = get_modification_times(pipeline_copy)
    mask_rcnn = {"overrides": {"model.backbone.options.layers": [1, 1, 1, 1]}}
    config = write_config(NO_TRACKING, compared_detectors=["dense", "mask-rcnn-r50"], mask_rcnn=mask_rcnn)
    output = cli("pannuke-pipeline", "--preset", "tiny", "--out", pipeline_copy, "--config", config).out
    assert "4 training and 1 test images" in output
    assert get_modification_times(pipeline_copy) == modification_times


@pytest.mark.usefixtures("stub_quantisation")
def test_second_objective_adds_rows_beside_the_baseline(cli, pipeline_copy, write_config):
    def run_pipeline(objective, *options):
        mask_rcnn = {"overrides": {"model.backbone.options.layers": [1, 1, 1, 1]}}
        entropy = {"objective": objective}
        config = write_config(NO_TRACKING, compared_detectors=["dense"], entropy=entropy, mask_rcnn=mask_rcnn)
        return cli("pannuke-pipeline", "--preset", "tiny", "--out", pipeline_copy, "--config", config, *options).out

    modification_times = get_modification_times(pipeline_copy, "*")
    plan = run_pipeline("cross-entropy", "--dry-run")
    assert "| tracer-dense | finished |" in plan
    assert "| entropy-plain-dense | not started |" in plan
    assert "6 of 8 runs are finished" in plan  # with the finished runs of the other objective
    assert get_modification_times(pipeline_copy, "*") == modification_times

    baseline_times = get_modification_times(pipeline_copy)
    for objective in ("cross-entropy", "fvi"):
        run_pipeline(objective)
        labels = [row["labels"] for row in read_rows(pipeline_copy / "table1.csv")]
        assert labels == ["masks", "entropy", "entropy (cross-entropy)", "tracer"]
    assert baseline_times.items() <= get_modification_times(pipeline_copy).items()
    auroc_row = read_rows(pipeline_copy / "stages.csv")[1]
    expected_auroc = Stage(pipeline_copy / "entropy-plain/test").record["result"]["entropy"]["auroc"]
    assert auroc_row["entropy (cross-entropy)"] == f"{expected_auroc:.3f}" != auroc_row["entropy"]


def test_documented_labeller_and_loss_add_rows_and_share_stages(
    cli, pipeline_copy, write_config, tmp_path, skip_exports
):
    page = (Path(__file__).parents[3] / "docs/variants.md").read_text("utf-8")
    file_names = "my_labeller.py", "my_loss.py", "watershed.yaml", "focal.yaml"
    for file_name, code in zip(file_names, re.findall(r"```\w+\n(.*?)```", page, re.DOTALL), strict=True):
        assert len(code.splitlines()) < 40
        (tmp_path / file_name).write_text(code)
    (tmp_path / "truth.yaml").write_text("labels: pipeline/generated-data/labels")
    (tmp_path / "strict.yaml").write_text("{labeller: tracer, min_score: 0.01}")
    variants = [f"--variant={name}={tmp_path / name}.yaml" for name in ("watershed", "focal", "truth", "strict")]
    mask_rcnn = {"overrides": {"model.backbone.options.layers": [1, 1, 1, 1]}}
    config = write_config(NO_TRACKING, compared_detectors=["dense"], mask_rcnn=mask_rcnn)
    command = "pannuke-pipeline", "--preset", "tiny", "--out", pipeline_copy, "--config", config, *variants
    baseline_times = get_modification_times(pipeline_copy)

    with skip_exports():
        cli(*command)

    assert baseline_times.items() <= get_modification_times(pipeline_copy).items()
    differences = {row["labels"]: row for row in read_rows(pipeline_copy / "differences.csv")}
    variant_titles = ["custom + watershed", "tracer + focal", "outside + truth", "tracer + strict"]
    assert [differences[title]["baseline labels"] for title in variant_titles] == ["tracer"] * 4
    assert [row["labels"] for row in read_rows(pipeline_copy / "table2.csv")][3:] == variant_titles
    assert float(read_rows(pipeline_copy / "stages.csv")[-1]["custom + watershed"]) > 0.5  # its pseudo-labels' PQ
    weights = {path.parts[-3]: path.read_bytes() for path in pipeline_copy.glob("*/detector/weights.safetensors")}
    assert weights["tracer-dense+focal"] != weights["tracer-dense"]
    assert weights["outside-dense+truth"] == weights["masks-dense"]
    copied_stage, baseline_stage = (
        pipeline_copy / name / "detector" for name in ("tracer-dense+strict", "tracer-dense")
    )
    assert get_modification_times(copied_stage).popitem()[1] == get_modification_times(baseline_stage).popitem()[1]

    with (tmp_path / "my_loss.py").open("a") as file:
        file.write("# edited\n")
    plan = cli(*command, "--dry-run").out
    assert "| tracer-dense+focal | unfinished" in plan
    assert "11 of 12 runs are finished" in plan


def test_ablations_vary_the_dot_radius_and_the_clicked_fraction(cli, private_ablations, write_config):
    table = read_rows(private_ablations / "table3.csv")
    published_auroc = {row["radius (px)"]: row["paper AUROC"] for row in table}
    assert published_auroc == {"1": "0.691", "3": "0.944", "6": "0.942", "10": "0.932"}
    assert len({(row["peak Dice"], row["AUROC"]) for row in table}) == 4
    run_names = "entropy", "entropy-share70", "entropy-share50"
    click_counts = [Stage(private_ablations / name / "instances").record["result"]["clicks"] for name in run_names]
    assert click_counts[0] > click_counts[1] > click_counts[2]
    config = write_config(NO_TRACKING, entropy={"encoder": "test_resnet"})
    options = "--data", private_ablations.parent, "--out", private_ablations, "--config", config
    assert (
        "8 of 16 runs are finished"
        in cli("pannuke-ablations", "--preset", "tiny", *options, "--seeds", 2, "--dry-run").out
    )


def test_dry_run_lists_downloads_and_gpu_hours_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("requests.get")
    plan = cli("pannuke-pipeline", "--split", "official-2", "--dry-run").out
    assert f"| masks-mask-rcnn-swin-s | not started | {15_000 / 2.9 / 3600:.2f} |" in plan
    assert "0 of 15 runs are finished. Training the others takes up to about 10.8 GPU hours" in plan
    assert [f"fold_{fold}.zip" in plan for fold in (1, 2, 3)] == [False, True, True]
    assert "needs about 2.4 GB" in plan
    assert "No data set needs to be downloaded" in cli("pannuke-pipeline", "--preset", "tiny", "--dry-run").out
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_demo_learns_nuclei_from_clicks(tmp_path, write_config):
    dense = {"steps": 80, "batch_size": 2, "crop_px": 64, "width": 16}
    settings = {"minutes": None, "tracer": {"steps": 40}, "dense": dense, "tracking": {"mode": "disabled"}}
    summary = run_demo(tmp_path, write_config(settings))
    assert float(summary.split("F1 ")[1].split()[0]) > 0.85
    assert summary.endswith(str(tmp_path / "result.png"))
    assert (tmp_path / "result.png").exists()
