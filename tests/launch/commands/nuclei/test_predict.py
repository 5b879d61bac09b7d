import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image


def test_moved_run_predicts_and_is_scored(cli, either_run, tissue, tmp_path):
    moved = shutil.copytree(either_run, tmp_path / "moved")
    out = tmp_path / "out"
    cli("nuclei", "predict", moved, tissue / "images", "--out", out)
    labels = tifffile.imread(out / "tissue_0_0.tif")
    assert labels.shape == (96, 112)
    assert labels.max() == len((out / "tissue_0_0.csv").read_text().splitlines()) - 1 > 0

    scores = json.loads(cli("nuclei", "evaluate", tissue / "labels", out, "--json").out)
    assert scores["images"] == 4
    assert 0 < scores["dice"] < 1


def test_truth_scores_1_against_itself(cli, tissue, tmp_path):
    printed = cli("nuclei", "evaluate", tissue / "labels", tissue / "labels", "--plot", tmp_path / "curves.png").out
    scores = dict(line.split() for line in printed.partition("\n\n")[0].splitlines())
    assert {scores[name] for name in ("pq", "aji", "box_ap", "mask_ap75", "detection_rate")} == {"1.0"}
    assert (tmp_path / "curves.png").exists()


def test_evaluate_refuses_missing_predictions(cli, tissue, tmp_path):
    shutil.copy(tissue / "labels/tissue_0_0.png", tmp_path)
    assert "tissue_0_1.png" in cli("nuclei", "evaluate", tissue / "labels", tmp_path, status=1).err
    assert "tissue_0_1.csv" in cli("nuclei", "evaluate", tissue / "clicks", tmp_path, status=1).err.splitlines()[-1]
    one = json.loads(cli("nuclei", "evaluate", tissue / "clicks/tissue_0_2.csv", tissue / "labels", "--json").out)
    assert (one["images"], one["f1"]) == (1, 1)


def test_stored_stages_score_like_recomputed_ones(cli, either_run, tissue):
    command = ("nuclei", "evaluate", either_run, "--truth", tissue / "labels", "--json")
    stored = json.loads(cli(*command).out)
    recomputed = json.loads(cli(*command, "--images", tissue / "images", "--clicks", tissue / "clicks").out)
    part, score = ("entropy", "auroc") if (either_run / "maps").exists() else ("pseudo_instances", "dice")
    assert stored[part][score] == pytest.approx(recomputed[part][score], abs=0.01)
    assert stored["pseudo_instances"]["images"] == recomputed["pseudo_instances"]["images"] == 4


def test_no_detection_gives_empty_results(cli, paper_run, tmp_path):
    run_directory = shutil.copytree(paper_run, tmp_path / "run")
    config = json.loads((run_directory / "detector/mmdet_config.json").read_text())
    config["model"]["test_cfg"]["rcnn"]["score_thr"] = 1.0
    (run_directory / "detector/mmdet_config.json").write_text(json.dumps(config))
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 17, 3), np.uint8)).save(tmp_path / "glass.png")
    cli("nuclei", "predict", run_directory, tmp_path / "glass.png", "--out", tmp_path / "out")
    assert np.array_equal(tifffile.imread(tmp_path / "out/glass.tif"), np.zeros((9, 17)))
    assert json.loads((tmp_path / "out/glass.geojson").read_text())["features"] == []


def test_newer_run_format_is_refused(cli, tissue, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 3}')
    assert "newer dotseg" in cli("nuclei", "predict", tmp_path, tissue / "images", "--out", tmp_path, status=1).err


def test_predict_imports_no_training_library(nuclei_run, tissue, tmp_path):
    slow_modules = "{'timm', 'torchvision', 'pytorch_lightning', 'wandb', 'matplotlib'} & sys.modules.keys()"
    script = f"import sys; from dotseg.launch.cli import main; sys.exit(main(sys.argv[1:]) or {slow_modules} or None)"
    subprocess.run(
        [sys.executable, "-c", script, "nuclei", "predict", nuclei_run, tissue / "images", "--out", tmp_path],
        check=True,
    )
