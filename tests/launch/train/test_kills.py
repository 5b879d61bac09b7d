"""Both experiments, killed at random times and restarted until they finish."""

import json
import multiprocessing
import os
import signal
import sys
import time
from itertools import count
from unittest import mock

import numpy as np
import pytest

from dotseg.launch.cli import main

KILL_COUNT = 5  # per experiment
HARDWARE = {"accelerator": "cpu", "checkpoint_seconds": 0}
# Imported once by the fork server, so that kills interrupt the work instead of imports.
PRELOADED_MODULES = [
    *(
        f"dotseg.launch.train.nuclei.stages.{name}"
        for name in ("dense", "entropy", "instances", "tracer", "validation")
    ),
    "dotseg.launch.train.volumes.stage",
    "dotseg.launch.experiments.nuclei.pipeline",
    "dotseg.launch.experiments.volumes.sweep_report",
    "dotseg.launch.cli",
    "torch._dynamo",
    "matplotlib.backends.backend_agg",
    "dotseg.postprocess.plots",
    "timm",
]


def run_with_frequent_checkpoints(args):
    """Run a command in the child process, with a checkpoint at every step, and without int8 graphs or reports."""
    with (
        mock.patch("dotseg.launch.train.schedule.CHECK_EVERY_STEPS", 1),
        mock.patch("dotseg.launch.train.nuclei.stages.dense.export_int8_graphs", return_value={}),
        mock.patch("dotseg.launch.train.run_directory.write_run_report"),
    ):
        sys.exit(main(args))


@pytest.fixture(scope="module")
def start_command():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)

    def start_process(args):
        process = context.Process(target=run_with_frequent_checkpoints, args=[list(map(str, args))])
        process.start()
        return process

    return start_process


def wait_or_kill(process, timeout_s):
    """Return the exit code of `process`, which is negative if it was killed after `timeout_s`."""
    process.join(timeout_s)
    process.kill()
    process.join()
    return process.exitcode


def get_finished_stage_mtimes(output_directory):
    """Exclude the rounds in scratch directories, which are deleted when their stage finishes."""
    paths = (path for path in output_directory.rglob("stage.json") if "scratch" not in path.parts)
    return {path: path.stat().st_mtime_ns for path in paths if b'"result"' in path.read_bytes()}


def read_results(output_directory):
    test_records = output_directory.glob("*/test/stage.json")
    weight_files = output_directory.rglob("*.safetensors")
    return {
        "scores": {path.parts[-3]: json.loads(path.read_bytes())["result"] for path in test_records},
        "weights": {path.relative_to(output_directory): path.read_bytes() for path in weight_files},
        "tables": (output_directory / "tables.md").read_bytes(),
        "temporary_files": [path.name for path in output_directory.rglob(".[0-9]*")],
    }


@pytest.mark.parametrize("experiment", ["pannuke-pipeline", "pancreas-stride-sweep"])
def test_killed_experiment_keeps_finished_stages_and_reproduces_results(
    experiment, start_command, tissue, scans, tmp_path, write_config
):
    if experiment == "pannuke-pipeline":
        data = tissue
        schedules = {name: {"steps": 3} for name in ("tracer", "entropy", "dense")}
        config = write_config(hardware=HARDWARE, compared_detectors=["dense"], **schedules)
    else:
        data = scans
        settings = {"strides": [4], "default": {"width": 4, "steps": 8, "patch_voxels": 4096}, "validation_share": 0.2}
        config = write_config(settings, hardware=HARDWARE, tracking={"mode": "disabled"})
    command = [experiment, "--data", data, "--preset", "small", "--config", config, "--out"]
    process = start_command([*command, tmp_path / "uninterrupted"])
    start_time = time.monotonic()
    process.join()
    duration_s = time.monotonic() - start_time
    expected = read_results(tmp_path / "uninterrupted")
    assert expected["scores"]

    rng = np.random.default_rng(0)
    kill_count = 0
    for output_directory in (tmp_path / str(number) for number in count()):
        previous_mtimes = {}
        exit_code = -1
        while exit_code < 0:
            timeout_s = rng.uniform(0.08, 0.28) * duration_s if kill_count < KILL_COUNT else None
            exit_code = wait_or_kill(start_command([*command, output_directory]), timeout_s)
            kill_count += exit_code < 0
            mtimes = get_finished_stage_mtimes(output_directory)
            assert previous_mtimes.items() <= mtimes.items()
            previous_mtimes = mtimes
        assert exit_code == 0
        assert read_results(output_directory) == expected
        if kill_count == KILL_COUNT:
            break


def test_sigterm_stops_training_with_signal_exit_code(start_command, scans, tmp_path, write_config):
    settings = {"default": {"width": 4, "steps": 2000}, "validation_share": 0}
    config = write_config(settings, hardware=HARDWARE, tracking={"mode": "disabled"})
    process = start_command(
        ["volume", "train", scans / "images", scans / "grids", "--out", tmp_path, "--config", config]
    )
    checkpoint_path = tmp_path / "model/scratch/last.ckpt"
    deadline = time.monotonic() + 120
    while not checkpoint_path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(process.pid, signal.SIGTERM)
    assert wait_or_kill(process, timeout_s=60) == -signal.SIGTERM
    assert checkpoint_path.exists()
