import json
import shutil

import nibabel
import numpy as np
import pytest
import safetensors.torch
import torch

from dotseg.core.volumes.plan import build_paper_plan
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.distributed import ranks
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train import schedule
from dotseg.lightning_modules import precision

from ...commands.stubs import read_rows


@pytest.fixture
def data(tmp_path, scans):
    """Scans and grids only, so that training cannot read a mask."""
    return shutil.copytree(scans, tmp_path / "data", ignore=shutil.ignore_patterns("labels"))


@pytest.fixture
def train(cli, data, tmp_path, write_volume_config, skip_exports):
    def run_training(*options, status=0, out="run", **changes):
        args = ("volume", "train", data / "images", data / "grids", "--out", tmp_path / out)
        with skip_exports():
            return cli(*args, "--config", write_volume_config(**changes), *options, status=status)

    return run_training


@pytest.fixture
def narrow_paper_slab(monkeypatch):
    """Slabs of 32x32, since the halved test scans are 18x16. The settings' minimum of 64 is needed only in bfloat16."""

    def build_narrow_plan(classes, slab, width):
        return build_paper_plan(classes, (32, 32, slab[2]), width)

    monkeypatch.setattr("dotseg.datamodules.volumes.module.build_paper_plan", build_narrow_plan)
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda _: False)


def read_weights(run):
    return safetensors.torch.load_file(run / "model/weights.safetensors")


def test_default_recipe_learns_from_points_and_reports_validation_dice(cli, volume_run, scans, tmp_path):
    cli("volume", "predict", volume_run, scans / "images", "--out", tmp_path)
    scores = json.loads(cli("volume", "evaluate", scans / "labels", tmp_path, "--json").out)
    result = Stage(volume_run / "model").record["result"]
    assert scores["dice"] > 0.8

    assert len(result["held_out"]) == 2
    assert result["validation"]["dice"] > 0.6
    assert len(json.loads((volume_run / "model/experience.json").read_text())["learnt"]) == 4
    assert result["failures"] == {}

    # The reported volumes are those that the delivered model predicts.
    predicted_ml = {row["scan"]: row["volume_ml"] for row in read_rows(tmp_path / "volumes.csv")}
    for row in read_rows(volume_run / "model/held_out.csv"):
        assert float(row["volume_ml"]) == pytest.approx(float(predicted_ml[row["scan"]]), rel=1e-4)


def test_failed_model_flags_every_row_without_a_validation_set(train, cli, data, tmp_path):
    assert "the model failed" in train(validation_share=0).out
    cli("volume", "predict", tmp_path / "run", data / "images/scan_0_0.nii.gz", "--out", tmp_path / "out")
    (row,) = read_rows(tmp_path / "out/volumes.csv")
    assert row["flags"].startswith("the model failed validation, with Dice 0.00 on its own training scans")


def test_insufficient_minutes_fail_before_creating_run(train, tmp_path):
    assert "--minutes 0.05 cannot hold" in train("--minutes", 0.05, status=1).err
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("narrow_paper_slab")
@pytest.mark.parametrize("network", ["default", "paper"])
def test_each_supervision_trains_distinct_weights(
    train, cli, scans, write_volume_config, tmp_path, skip_exports, network
):
    shutil.rmtree(tmp_path / "data/grids")
    grid_options = "--stride", 6, "--from-masks", scans / "labels", "--out", tmp_path / "data/grids"
    cli("volume", "grid", scans / "images", *grid_options)
    names = (
        ["points", "filled", "fixed-padding", "random-padding"]
        if network == "default"
        else ["points", "fixed-padding", "random-padding"]
    )
    for name in names:
        train("--network", network, "--supervision", name, out=name, validation_share=0)
    options = "--network", network, "--config", write_volume_config(validation_share=0), "--out", tmp_path / "masks"
    with skip_exports():
        cli("volume", "train", scans / "images", "--masks", scans / "labels", *options)
    head_weights = [read_weights(tmp_path / name)["network.head.weight"] for name in [*names, "masks"]]
    assert len({weights.numpy().tobytes() for weights in head_weights}) == len(head_weights)
    cli("volume", "predict", tmp_path / "masks", scans / "images/scan_0_0.nii.gz", "--out", tmp_path / "out")
    assert nibabel.load(tmp_path / "out/scan_0_0.nii.gz").shape == (36, 32, 14)


def test_two_ranks_train_and_paper_recipe_stops_on_plateau(train, tmp_path):
    settings = {
        "hardware": {"devices": 2},
        "tracking": {"mode": "offline"},
        "default": {"steps": 8, "patch_voxels": 4096},
        "paper": {"slab": [64, 64, 4], "steps": 200, "patience_epochs": 1, "halvings": 1},
    }
    with ranks._spawn_local_ranks(2):  # once for all rounds, as under torchrun
        for network in ("default", "paper"):
            train("--network", network, out=network, **settings)
    for network in ("default", "paper"):
        assert 8 <= Stage(tmp_path / network / "model").record["result"]["steps"] < 200
        logs = b"".join(log.read_bytes() for log in tmp_path.glob(f"{network}/model/wandb/offline-run-*/*.wandb"))
        assert b"validation/dice" in logs
        assert b"scan_0" not in logs


@pytest.mark.usefixtures("narrow_paper_slab")
def test_resumed_paper_recipe_reproduces_uninterrupted_weights(train, tmp_path, monkeypatch):
    def fail_at_step_13(self, trainer, *args):
        if trainer.global_step == 13:
            raise OSError("stopped")
        original_hook(self, trainer, *args)

    original_hook = schedule.ScheduleCallback.on_train_batch_start
    settings = {"steps": 18, "patience_epochs": 1, "halvings": 9}
    train("--network", "paper", paper=settings, out="uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(schedule.ScheduleCallback, "on_train_batch_start", fail_at_step_13)
        train("--network", "paper", paper=settings, hardware={"checkpoint_seconds": 0}, status=1)
    assert (tmp_path / "run/model/scratch/last.ckpt").exists()
    train("--network", "paper", paper=settings)
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(tmp_path / "uninterrupted"), rtol=0, atol=0)


def rewrite_scan(path, change=lambda voxels: voxels, shift_mm=0):
    scan = open_scan(path)
    write_nifti(path, change(scan.read_intensities()), scan.geometry.affine + shift_mm * np.eye(4, k=3))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda data: (data / "grids/scan_0_2.grid.json").rename(data / "grids/2.grid.json"),
            "scan_0_2.nii.gz: no grid file",
        ),
        (lambda data: (data / "images/scan_0_1.nii.gz").write_text("?"), "scan_0_1.nii.gz: cannot be read"),
        (lambda data: rewrite_scan(data / "images/scan_0_3.nii.gz", shift_mm=4), "scan_0_3.grid.json: does not lie on"),
        (lambda data: rewrite_scan(data / "images/scan_0_4.nii.gz", abs), "scan_0_4.nii.gz does not; set `modality`"),
    ],
)
def test_invalid_input_fails_before_creating_run(train, data, tmp_path, corrupt, message):
    corrupt(data)
    assert message in train(status=1).err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_paper_network_rejects_mri(train, data):
    for path in data.glob("images/*"):
        rewrite_scan(path, abs)
    assert "needs CT" in train("--network", "paper", status=1).err


@pytest.mark.usefixtures("narrow_paper_slab")
def test_paper_recipe_learns_at_default_learning_rate(train, cli, scans, tmp_path):
    shutil.rmtree(tmp_path / "data/grids")
    grid_options = "--stride", 2, "--from-masks", scans / "labels", "--out", tmp_path / "data/grids"
    cli("volume", "grid", scans / "images", *grid_options)
    # With a batch size of 1, torch's 3-D convolution takes four times as long per voxel on a CPU.
    settings = {"slab": [64, 64, 5], "width": 8, "steps": 200, "batch_size": 2}
    train("--network", "paper", "--supervision", "fixed-padding", paper=settings)
    cli("volume", "predict", tmp_path / "run", scans / "images", "--out", tmp_path / "out")
    assert json.loads(cli("volume", "evaluate", scans / "labels", tmp_path / "out", "--json").out)["dice"] > 0.5


def test_unlabelled_scans_are_logged_and_groups_are_not_split(train, cli, data, tmp_path):
    (data / "grids/scan_0_5.grid.json").unlink()
    (data / "grids/scan_0_4.grid.json").unlink()
    cli("volume", "grid", data / "images/scan_0_4.nii.gz", "--stride", 4, "--out", data / "grids")
    (tmp_path / "groups.csv").write_text("scan,patient\n" + "".join(f"scan_0_{n},{n % 2}\n" for n in range(6)))
    log_text = train("--groups", tmp_path / "groups.csv", validation_share=0.25).err
    assert all(name in log_text for name in ("scan_0_5.nii.gz", "scan_0_4.grid.json"))
    assert Stage(tmp_path / "run/model").record["result"]["held_out"] in (
        ["scan_0_0", "scan_0_2"],
        ["scan_0_1", "scan_0_3"],
    )
