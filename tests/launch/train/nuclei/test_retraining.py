"""Retraining into a run directory preserves its previous model and the user's edits."""

import shutil

import numpy as np
import pytest
import yaml

import dotseg
from dotseg.launch.runs.stage import Stage


@pytest.fixture
def run(nuclei_run, tmp_path):
    return shutil.copytree(nuclei_run, tmp_path / "run")


@pytest.fixture
def train(cli, tissue, run, write_config, skip_exports):
    def run_training(status=0, **changes):
        args = ("nuclei", "train", tissue / "images", tissue / "clicks", "--out", run)
        with skip_exports():
            return cli(*args, "--config", write_config(**changes), status=status).err

    return run_training


@pytest.fixture
def matches_original_predictions(nuclei_run, tissue):
    image = tissue / "images/tissue_0_0.png"
    before = dotseg.load(nuclei_run).predict(image)
    return lambda model: np.array_equal(dotseg.load(model).predict(image).scores, before.scores)


def test_invalid_encoder_leaves_run_unchanged(train, run):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "resnet81" in train(status=1, dense={"encoder": "resnet81"})
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_failed_retraining_keeps_previous_model_and_original_config_restores_it(
    train, run, matches_original_predictions
):
    mtime = (run / "detector/weights.safetensors").stat().st_mtime_ns
    for learning_rate in (1e30, 1e31):
        assert "diverged" in train(status=1, dense={"learning_rate": learning_rate})
        assert matches_original_predictions(run)
    assert "Training" not in train()
    assert (run / "detector/weights.safetensors").stat().st_mtime_ns == mtime
    assert matches_original_predictions(run)


def test_archived_model_reproduces_its_predictions(train, run, matches_original_predictions):
    train(dense={"steps": 3}, min_score=0.9)
    assert not matches_original_predictions(run)
    archived_model = run / "replaced/detector-1"
    assert matches_original_predictions(archived_model)
    for name in ("config.yaml", "validation.json"):  # format 1 archived a model without these
        (archived_model / name).unlink()
    assert matches_original_predictions(archived_model)


def test_edited_settings_persist_until_command_overrides_them(train, run):
    def edit_config(**changes):
        (run / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load((run / "config.yaml").read_text()) | changes))

    edit_config(min_score=0.7, um_per_px=0.5)
    for _ in range(2):
        assert "Training" not in train()
        assert (dotseg.load(run).min_score, dotseg.load(run).um_per_px) == (0.7, 0.5)
    train(min_score=0.2)
    assert dotseg.load(run).min_score == 0.2
    assert Stage(run / "validation").is_finished
