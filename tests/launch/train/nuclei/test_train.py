import json
import resource
import shutil
import time
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from PIL import Image

from dotseg.datamodules.nuclei.dataset import open_images
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.runs.locks import lock_directory
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train import schedule
from dotseg.launch.train.nuclei.pipeline import train_nuclei_model
from dotseg.lightning_modules.nuclei.dense_module import DenseModule

STAGES = ("labeller", "maps", "instances", "detector", "validation")


@pytest.fixture
def data(tmp_path, tissue):
    """Images and clicks only, so that training cannot read a mask."""
    return shutil.copytree(tissue, tmp_path / "data", ignore=shutil.ignore_patterns("labels"))


@pytest.fixture
def train(cli, data, tmp_path, write_config, skip_exports):
    def run_training(*options, status=0, **changes):
        args = ("nuclei", "train", data / "images", data / "clicks", "--out", tmp_path / "run")
        with skip_exports():
            return cli(*args, "--config", write_config(**changes), *options, status=status)

    return run_training


def read_weights(run, stage):
    return safetensors.torch.load_file(run / stage / "weights.safetensors")


def get_stage_mtimes(run):
    return {stage: (run / stage / "stage.json").stat().st_mtime_ns for stage in STAGES}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: shutil.rmtree(data / "clicks"), "clicks: no such file"),
        (lambda data: (data / "clicks/tissue_0_2.csv").rename(data / "clicks/2.csv"), "tissue_0_2.png: no click file"),
        (lambda data: (data / "clicks/tissue_0_3.csv").write_text("x,y\n112,5"), "tissue_0_3.csv, line 2: the click"),
        (lambda data: (data / "images/tissue_0_1.png").write_text("?"), "tissue_0_1.png: cannot be read"),
        (lambda data: [path.write_text("x,y") for path in data.glob("clicks/*")], "clicks: marks no nucleus"),
    ],
)
def test_invalid_input_fails_before_creating_run(train, data, tmp_path, corrupt, message):
    corrupt(data)
    assert message in train(status=1).err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_invalid_settings_fail_before_creating_run(train, tmp_path):
    assert "config.yaml: entropy.stpes is not a setting" in train(status=1, entropy={"stpes": 3}).err
    assert "detector is 'yolo'" in train("--detector", "yolo", status=1).err
    assert (
        "no key model.nek" in train(status=1, detector="mask-rcnn-light", mask_rcnn={"overrides": {"model.nek": 1}}).err
    )
    assert not (tmp_path / "run").exists()


def test_train_refuses_locked_or_non_run_directory(train, tmp_path):
    with lock_directory(tmp_path / "run"):
        assert "another dotseg command" in train(status=1).err
    (tmp_path / "run/config.yaml").write_text("mine")
    assert "not a run directory" in train(status=1).err
    assert (tmp_path / "run/config.yaml").read_text() == "mine"


def test_mask_size_mismatch_error_names_file(cli, data, tissue, tmp_path):
    labels = shutil.copytree(tissue / "labels", tmp_path / "labels")
    Image.new("L", (96, 112)).save(labels / "tissue_0_1.png")
    error = cli("nuclei", "train", data / "images", "--masks", labels, "--out", tmp_path / "run", status=1).err
    assert "tissue_0_1.png: is 96x112 pixels, but" in error


def test_changed_setting_reruns_only_dependent_stages(train, paper_settings, paper_run, data, tmp_path):
    run = shutil.copytree(paper_run, tmp_path / "run")

    def list_rerun_stages(**changes):
        before = get_stage_mtimes(run)
        train(**paper_settings, **changes)
        return [stage for stage, mtime in get_stage_mtimes(run).items() if mtime != before[stage]]

    assert list_rerun_stages() == []
    assert list_rerun_stages(instancing={"blur_sd_px": 2}) == ["instances", "detector", "validation"]
    torch.testing.assert_close(read_weights(run / "replaced", "detector-1"), read_weights(paper_run, "detector"))
    assert list_rerun_stages(instancing={"blur_sd_px": 2}, min_score=0.3) == ["validation"]
    (data / "clicks/tissue_0_0.csv").write_text("x,y\n")
    assert list_rerun_stages(instancing={"blur_sd_px": 2}) == list(STAGES)


@pytest.mark.parametrize(("fixture", "last_step"), [("paper_run", 12), ("nuclei_run", 24), ("nuclei_run", 36)])
def test_resumed_run_reproduces_uninterrupted_weights(
    train, paper_settings, cli, tmp_path, monkeypatch, request, fixture, last_step
):
    run = request.getfixturevalue(fixture)
    changes = paper_settings if fixture == "paper_run" else {}
    steps = []
    original_hook = schedule.ScheduleCallback.on_train_batch_start

    def fail_at_last_step(self, trainer, *args):
        steps.append(trainer.global_step)
        if len(steps) == last_step:
            raise OSError("No space left on device")
        original_hook(self, trainer, *args)

    monkeypatch.setattr(schedule.ScheduleCallback, "on_train_batch_start", fail_at_last_step)
    assert "No space left" in train(status=1, hardware={"checkpoint_seconds": 0}, **changes).err
    assert (
        "has not finished"
        in cli("nuclei", "predict", tmp_path / "run", tmp_path / "data/images", "--out", tmp_path, status=1).err
    )
    train(**changes)
    assert steps[last_step : last_step + 2] == [10, 11]
    for stage in ("labeller", "detector"):
        torch.testing.assert_close(read_weights(tmp_path / "run", stage), read_weights(run, stage), rtol=0, atol=0)


def test_minutes_override_step_count(train, tmp_path):
    started = time.monotonic()
    train("--minutes", "0.1", "--detector", "none", tracer={"steps": 10**6})
    assert 0 < Stage(tmp_path / "run/labeller").record["result"]["steps"] < 10**6
    assert time.monotonic() - started < 120


def test_divergence_raises_and_writes_no_weights(train, tmp_path):
    assert "diverged" in train(status=1, labeller="entropy", entropy={"learning_rate": 1e12, "steps": 4}).err
    assert not (tmp_path / "run/labeller/weights.safetensors").exists()


def test_nan_loss_keeps_last_finite_checkpoint(train, nuclei_run, tmp_path, monkeypatch):
    shutil.copytree(nuclei_run, tmp_path / "run", ignore=shutil.ignore_patterns("detector", "validation"))
    step = DenseModule.training_step
    with monkeypatch.context() as patch:
        patch.setattr(DenseModule, "training_step", lambda m, b: step(m, b) * (torch.nan if m.global_step > 9 else 1))
        error = train(status=1, hardware={"checkpoint_seconds": 0}).err
    assert f"lower the learning rate. The last good checkpoint is {tmp_path}/run/detector/scratch/last.ckpt" in error
    train()
    torch.testing.assert_close(
        read_weights(tmp_path / "run", "detector"), read_weights(nuclei_run, "detector"), rtol=0, atol=0
    )


def test_failed_checkpoint_write_keeps_previous_checkpoint(train, tmp_path, monkeypatch):
    checkpoint = tmp_path / "run/detector/scratch/last.ckpt"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_hook = schedule.ScheduleCallback.on_train_batch_start
    before = []

    def limit_file_size(*args):
        if checkpoint.exists() and not before:
            before.append(checkpoint.read_bytes())
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[0]) // 2, limits[1]))
        original_hook(*args)

    monkeypatch.setattr(schedule.ScheduleCallback, "on_train_batch_start", limit_file_size)
    try:
        error = train(
            status=1, hardware={"checkpoint_seconds": 0}, dense={"steps": 25}, tracer={"steps": 1, "rounds": 1}
        ).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.splitlines()[-1].startswith(f"error: {checkpoint}: cannot be written: File too large")
    assert [path.read_bytes() for path in checkpoint.parent.glob("*.ckpt")] == before


def test_runs_on_same_data_store_separate_configs(nuclei_run, paper_run):
    assert "detector: dense" in (nuclei_run / "config.yaml").read_text()
    assert "detector: dense" not in (paper_run / "config.yaml").read_text()


def test_training_from_masks_skips_labeller_stages(cli, tissue, tmp_path, write_config, skip_exports):
    args = ("--masks", tissue / "labels", "--out", tmp_path / "run", "--config", write_config(dense={"steps": 1}))
    with skip_exports():
        cli("nuclei", "train", tissue / "images", *args)
    clicks = sum(len(path.read_text().splitlines()) - 1 for path in tissue.glob("clicks/*"))
    assert len(json.loads((tmp_path / "run/instances/coco.json").read_text())["annotations"]) == clicks
    assert [Stage(tmp_path / "run" / stage).is_finished for stage in STAGES] == [False, False, True, True, True]


def test_data_warnings_are_stored_and_shown_in_report(tissue, tmp_path):
    warnings = [f"<image {index}>.png: is truncated" for index in range(12)]
    data = replace(open_images(tissue / "images", masks=tissue / "labels"), warnings=warnings)
    train_nuclei_model(data, tmp_path, NucleiConfig(detector="none", tracking={"mode": "disabled"}))
    assert Stage(tmp_path / "instances").record["result"]["warnings"] == warnings
    report = (tmp_path / "report.html").read_text()
    assert "Warning: &lt;image 9&gt;.png: is truncated" in report
    assert "image 10" not in report
    assert "All 12 warnings" in report
