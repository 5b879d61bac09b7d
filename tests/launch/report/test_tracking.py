import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from dotseg.launch.config.base import RunConfig, TrackingSettings
from dotseg.launch.experiments.dashboards import _DASHBOARDS
from dotseg.launch.report import wandb_gate
from dotseg.launch.report.provenance import read_commit
from dotseg.launch.report.tracking import open_wandb_run
from dotseg.launch.train import schedule

LOG_ONE_RUN = """
import os, pathlib
from dotseg.launch.config.base import RunConfig
from dotseg.launch.report.tracking import open_wandb_run

environment = dict(os.environ)
with open_wandb_run(pathlib.Path("run"), "test", RunConfig()) as tracker:
    tracker.log_scores({"dice": 0.5})
assert environment.items() <= (os.environ | {"WANDB_ERROR_REPORTING": "true"}).items()
"""


@pytest.fixture
def closed_port_url():
    """The URL of a reserved port that refuses connections."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"


@pytest.fixture
def mock_api():
    """A mock of the W&B API. Yields its URL, and the list of views that it receives."""

    def list_runs(filters):
        groups = [group for group in ("sweep-a", "pipeline-a", "pipeline-b", "pipeline-a") if group[:-2] in filters]
        nodes = [{"id": group, "name": group, "group": group, "state": "finished"} for group in groups]
        return {"edges": [{"node": node, "cursor": "0"} for node in nodes], "pageInfo": {"hasNextPage": False}}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            variables = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("variables") or {}
            if "spec" in variables:
                views.append(variables)
            view = {"id": "1", "name": variables.get("name"), "updatedAt": "2020-01-01T00:00:00"}
            data = {"viewer": {"id": "1", "entity": "lab", "username": "lab"}, "upsertView": {"view": view}}
            data["project"] = {"runs": list_runs(variables.get("filters", "")), "runCount": 2, "readOnly": False}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

        def log_message(self, *_):
            pass

    views = []
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", views
        http_server.shutdown()


def run_python(*args, cwd, environment):
    command = [sys.executable, *args]
    return subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)


def create_offline_config(**sharing):
    return RunConfig(tracking=TrackingSettings(mode="offline", **sharing))


def test_environment_and_working_directory_add_nothing_to_a_run(
    tmp_path, isolated_environment, closed_port_url, read_offline_runs
):
    directory = tmp_path / "zqxjvkwq_ward"
    directory.mkdir()
    for name in ("config-defaults.yaml", "extra.yaml"):
        (directory / name).write_text("patient:\n  value: zqxjvkwq\n")
    names = "NOTES TAGS NAME RUN_GROUP JOB_TYPE PROJECT HOST PROGRAM DOCKER GIT_COMMIT GIT_REMOTE_URL LAUNCH_QUEUE_NAME"
    environment = isolated_environment | {f"WANDB_{name}": "zqxjvkwq" for name in names.split()}
    environment |= {"WANDB_SWEEP_PARAM_PATH": str(directory / "extra.yaml"), "WANDB_CONSOLE": "wrap"}
    environment |= {"WANDB_SAVE_CODE": "true", "WANDB_ERROR_REPORTING": "true", "WANDB_BASE_URL": closed_port_url}
    process = run_python("-c", LOG_ONE_RUN, cwd=directory, environment=environment)
    assert process.returncode == 0, process.stderr

    (run,) = read_offline_runs(directory / "run")  # offline, since no account is logged in
    assert run.history["test/dice"] == [0.5]
    assert not run.files
    assert (socket.gethostname() + "\0").encode() not in run.record_bytes
    assert not any(b"zqxjvkwq" in path.read_bytes() for path in (directory / "run").rglob("*") if path.is_file())


def test_unreachable_server_falls_back_to_offline(tmp_path, isolated_environment, closed_port_url):
    login = {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": closed_port_url}
    environment = isolated_environment | login | {"WANDB_INIT_TIMEOUT": "1"}
    process = run_python("-c", LOG_ONE_RUN, cwd=tmp_path, environment=environment)
    assert process.returncode == 0, process.stderr
    assert len(list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))) == 1


def test_share_images_sends_images_but_no_files(tmp_path, read_offline_runs):
    (tmp_path / "coco.json").write_text("{}")
    with open_wandb_run(tmp_path, "test", create_offline_config(share_images=True)) as tracker:
        tracker.log_image("predictions", np.zeros((4, 4, 3), np.uint8), {"truth": np.ones((4, 4))})
        tracker.log_file(tmp_path / "coco.json", "dataset")
    (run,) = read_offline_runs(tmp_path)
    assert [path.suffix for path in run.files] == [".png", ".png"]
    assert not run.artifacts


def test_artifact_keeps_its_content_when_the_file_is_replaced_before_sync(tmp_path, read_offline_runs):
    (tmp_path / "coco.json").write_text("public")
    with open_wandb_run(tmp_path, "test", create_offline_config(share_files=True)) as tracker:
        tracker.log_file(tmp_path / "coco.json", "dataset")
    (tmp_path / "coco.json").write_text("private")
    (entry,) = read_offline_runs(tmp_path)[0].artifacts["dataset"]
    assert entry.path == "coco.json"
    assert Path(entry.local_path).read_text() == "public"


def test_generated_data_logs_one_group_with_overlays_tables_and_artifacts(generated_pipeline, read_offline_runs):
    assert "share_images" not in (generated_pipeline / "entropy-dense/config.yaml").read_text()
    runs = read_offline_runs(generated_pipeline)
    assert len({run.group for run in runs}) == 1
    runs_by_tags = {tuple(map(run.config.get, ("stage", "labels", "detector"))): run for run in runs}
    assert len(runs) == len(runs_by_tags) == 2 + 6 + 1  # the labellers, the detectors and the tables

    detector_run = runs_by_tags["detector", "entropy", "dense"]
    record = json.loads((generated_pipeline / "entropy-dense/test/stage.json").read_bytes())
    expected_config = {"backbone": "resnet18", "dense/encoder": "resnet18", "entropy/objective": "fvi", "minutes": None}
    assert expected_config.items() <= detector_run.config.items()
    assert detector_run.config["commit"] == read_commit()
    assert detector_run.history["test/mask_ap"] == [record["result"]["mask_ap"]]
    assert detector_run.history["curves/detection_rate_table.nrows"]
    assert detector_run.artifacts["model"][0].path == "weights.safetensors"
    for detector in ("dense", "mask-rcnn"):
        assert runs_by_tags["detector", "masks", detector].history["validation/mask_ap"]
    labeller_run = runs_by_tags["labeller", "entropy", "none"]
    assert labeller_run.history["test/entropy/auroc"]
    assert labeller_run.artifacts["dataset"][0].path == "coco.json"
    expected_overlays = [
        (labeller_run, "entropy.masks.entropy"),
        (labeller_run, "instances.masks.instances"),
        (detector_run, "test_predictions.masks.prediction"),
    ]
    for run, overlay in expected_overlays:
        assert any(str(path).endswith(run.history[f"{overlay}.path"][0]) for path in run.files)
    tables_run = runs_by_tags["tables", None, "dense"]
    logged_keys = {key.partition(".")[0] for run in runs for key, values in run.history.items() if values}
    panels = [panel for panels in _DASHBOARDS["pipeline"]("", "").sections.values() for panel in panels]
    assert {panel.key for panel in panels} - logged_keys <= {"test/mpq", "loss"}  # there is one class, and few steps
    assert tables_run.history["table2.nrows"] == [6]
    assert not any(b"custom" in path.read_bytes() for path in tables_run.files)


@pytest.mark.usefixtures("stub_plots_and_quantisation")
def test_resumed_stage_continues_its_run_and_changed_stage_starts_another(
    cli, tissue, tmp_path, write_config, monkeypatch, read_offline_runs
):
    def train(*options, status=0):
        dense = {"steps": 30, "batch_size": 1, "crop_px": 32}
        config = write_config(tracking={"mode": "offline"}, hardware={"checkpoint_seconds": 0}, dense=dense)
        data = tissue / "images", "--masks", tissue / "labels"
        cli("nuclei", "train", *data, "--out", tmp_path, "--config", config, *options, status=status)

    def fail_at_step_15(self, trainer, *args):
        if trainer.global_step == 15:
            raise OSError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(schedule.ScheduleCallback, "on_train_batch_start", fail_at_step_15)
        train(status=1)
    train()
    first_run, resumed_run = read_offline_runs(tmp_path / "detector")
    assert first_run.id == resumed_run.id
    # Every tenth step and each quarter is logged. Training resumed from the checkpoint of the tenth step.
    assert first_run.history["trainer/global_step"] == [7, 9, 14]
    assert resumed_run.history["trainer/global_step"] == [14, 19, 22, 29, 29, 29]  # the last is the validation stage's
    train("--seed", 1)
    assert read_offline_runs(tmp_path / "detector")[0].id != first_run.id


def test_dashboards_command_creates_one_view_per_experiment(mock_api, tmp_path, isolated_environment):
    url, views = mock_api

    def run_dashboards(**variables):
        environment = isolated_environment | {"WANDB_BASE_URL": url, **variables}
        return run_python("-m", "dotseg", "dashboards", cwd=tmp_path, environment=environment)

    assert b"run `wandb login`" in run_dashboards().stderr
    process = run_dashboards(WANDB_API_KEY="0" * 40)
    assert process.stdout.count(b"/lab/dotseg?nw=") == 3, process.stderr
    backbone_view, _, stride_view = (view["spec"] for view in views)
    assert all(key in backbone_view for key in ("backbone", "test/mask_ap", "pipeline-a", "Table 2", "differences"))
    assert "pipeline-b" not in backbone_view
    assert all(key in stride_view for key in ("stride", "test/dice", "Scatter Plot", "figure1"))
    assert not any('"custom"' in view["spec"] for view in views)


def test_run_has_the_team_and_numeric_system_metrics(tmp_path, monkeypatch, read_offline_runs):
    monkeypatch.setitem(wandb_gate._NO_METADATA_SETTINGS, "x_stats_sampling_interval", 0.1)
    with open_wandb_run(tmp_path, "test", create_offline_config(entity="my-lab")):
        time.sleep(0.5)
    (run,) = read_offline_runs(tmp_path)
    assert b"my-lab" in run.record_bytes
    assert b"proc.memory.rssMB" in run.record_bytes
    assert not run.files
