"""Each command that logs runs on private data, in which every file, directory and class name contains `CANARY`."""

import ast
import html
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import dotseg
from dotseg.launch.config.base import get_preset_path
from dotseg.launch.config.yaml_files import read_yaml
from dotseg.launch.runs.stage import Stage

CANARY = "zqxjvkwq"  # long enough not to occur by chance in the random identifiers of W&B
OFFLINE = {"mode": "offline", "share_files": None}  # the default, which the tiny preset overrides
ONE_STEP = {"tracer": {"steps": 1}, "entropy": {"steps": 1, "encoder": "test_resnet"}, "dense": {"steps": 1}}


@pytest.fixture
def private_directory(tmp_path, monkeypatch):
    directory = tmp_path / f"{CANARY}_ward"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def private_tissue(private_directory, tissue, copy_with_canary_names):
    copy_with_canary_names(tissue, private_directory, ["images", "labels", "clicks"])
    for path in private_directory.glob("clicks/*"):
        header, *rows = path.read_text().splitlines()
        labelled_rows = [f"{row},{CANARY}_marker{index % 2}" for index, row in enumerate(rows)]
        path.write_text("\n".join([f"{header},class", *labelled_rows]))
    for path in list(private_directory.glob("images/*")):  # a pixel size of exactly 1 µm causes a warning
        pixels = np.array(Image.open(path))
        tifffile.imwrite(path.with_suffix(".tif"), pixels, resolution=(10_000, 10_000), resolutionunit="centimeter")
        path.unlink()
    return private_directory


@pytest.fixture
def private_scans(private_directory, scans, copy_with_canary_names):
    copy_with_canary_names(scans, private_directory, ["images", "labels"])
    return private_directory


@pytest.fixture
def check_nothing_leaked(read_offline_runs):
    """Checks the W&B directories and the reports under an output directory, and returns its W&B runs."""

    def check(output_directory, expected_stages):
        runs = read_offline_runs(output_directory)
        assert {run.config["stage"] for run in runs} == expected_stages
        assert len({run.group for run in runs}) == 1
        for run in runs:
            assert CANARY.encode() not in run.record_bytes
            assert run.artifacts.keys() <= {"run_table"}
            assert all(path.name.endswith(".table.json") for path in run.files)
        for path in output_directory.glob("**/wandb/**/*"):
            assert CANARY not in str(path.relative_to(output_directory))
            assert path.is_dir() or path.suffix in (".wandb", ".id", ".json")
            assert path.is_dir() or CANARY.encode() not in path.read_bytes()
        reports = [*output_directory.glob("*.html"), *output_directory.glob("*/report.html")]
        assert reports
        for path in [*reports, *output_directory.glob("*.md"), *output_directory.glob("*.csv")]:
            text = path.read_text("utf-8")
            assert f"{CANARY}_ward" not in text
            assert output_directory.name not in text
        return runs

    return check


@pytest.mark.parametrize("labeller", ["tracer", "entropy"])
@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_nuclei_train_logs_only_numbers(labeller, cli, private_tissue, write_config, check_nothing_leaked):
    detector = "dense"
    if labeller == "entropy":
        detector = private_tissue / f"{CANARY}_detector.py"
        detector.write_text("_base_ = 'dotseg::mask_rcnn_light.py'\n")
    mask_rcnn = read_yaml(get_preset_path("pannuke-tiny"))["mask_rcnn"]
    config = write_config(tracking=OFFLINE, labeller=labeller, detector=str(detector), mask_rcnn=mask_rcnn, **ONE_STEP)
    out = private_tissue / f"{CANARY}_run"
    cli("nuclei", "train", private_tissue / "images", private_tissue / "clicks", "--out", out, "--config", config)

    history = {run.config["stage"]: run.history for run in check_nothing_leaked(out, {"labeller", "detector"})}
    assert history["labeller"]["loss" if labeller == "entropy" else "round2/loss"]
    assert history["labeller"]["trainer/global_step"]
    assert history["labeller"]["clicks"]
    assert history["detector"]["validation/precision"]
    warning = Stage(out / "instances").record["result"]["warnings"][-1]
    assert f"{CANARY}_tissue" in warning
    assert warning in html.unescape((out / "report.html").read_text("utf-8"))


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_volume_train_logs_only_numbers(cli, private_scans, write_volume_config, check_nothing_leaked):
    images, grids = private_scans / "images", private_scans / "grids"
    cli("volume", "grid", images, "--stride", 4, "--from-masks", private_scans / "labels", "--out", grids)
    config = write_volume_config(tracking=OFFLINE, classes=f"{CANARY}_organ")
    out = private_scans / f"{CANARY}_run"
    cli("volume", "train", images, grids, "--out", out, "--config", config)

    (model_run,) = check_nothing_leaked(out, {"model"})
    assert model_run.history["validation/dice"]
    assert model_run.history["validation/classes/1"]


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_pipeline_treats_data_in_pannuke_layout_as_private(
    cli, private_directory, write_fold, write_config, check_nothing_leaked
):
    write_fold(private_directory, 1)
    config = write_config({"compared_detectors": ["dense"], "tracking": OFFLINE} | ONE_STEP)
    out = private_directory / f"{CANARY}_run"
    options = "--data", private_directory, "--cache", private_directory / "cache", "--out", out, "--config", config
    cli("pannuke-pipeline", "--preset", "tiny", *options)

    runs = check_nothing_leaked(out, {"labeller", "detector", "tables"})
    assert not any(b"fold1_" in run.record_bytes or b"Breast" in run.record_bytes for run in runs)
    assert [len(run.history["test/mpq"]) for run in runs if run.config["stage"] == "detector"] == [1, 1, 1]


def test_ablations_log_only_numbers(private_ablations, check_nothing_leaked):
    runs = check_nothing_leaked(private_ablations, {"labeller", "ablations"})
    assert not any("custom" in run.name for run in runs)
    assert not any(b"custom" in path.read_bytes() for path in runs[-1].files)


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_sweep_treats_an_archive_named_like_task07_as_private(cli, private_scans, write_config, check_nothing_leaked):
    cache = private_scans / "cache"
    cache.mkdir()
    with tarfile.open(cache / "Task07_Pancreas.tar", "w") as tar:
        for path in [*private_scans.glob("images/*"), *private_scans.glob("labels/*")]:
            tar.add(path, f"Task07_Pancreas/{path.parent.name}Tr/{path.name}")
    settings = {"strides": [4], "supervisions": ["points"], "default": {"width": 4, "steps": 1}, "tracking": OFFLINE}
    out = private_scans / f"{CANARY}_run"
    cli(
        "pancreas-stride-sweep", "--preset", "small", "--cache", cache, "--out", out, "--config", write_config(settings)
    )

    runs = check_nothing_leaked(out, {"model", "tables"})
    tests = {(run.config["labels"], run.config["stride"]): run.history for run in runs[:-1]}
    assert tests.keys() == {("masks", None), ("points", 4)}
    assert all(history["test/dice"] and history["test/classes/1/dice"] for history in tests.values())
    assert sorted(path.name.partition("_")[0] for path in runs[-1].files) == ["differences", "table1"]
    assert not any(b"custom" in path.read_bytes() for path in runs[-1].files)


def test_only_the_gate_imports_wandb():
    """Unlike the import contract, this also finds Lightning's `WandbLogger`."""
    importers = set()
    for package in Path(dotseg.__file__).parent.iterdir():
        for path in package.rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
            if any("wandb" in line.lower() and not line.startswith("from dotseg") for line in imports):
                importers.add(path.name)
    assert importers == {"wandb_gate.py"}
