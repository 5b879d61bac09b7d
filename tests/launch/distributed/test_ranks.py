import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from copy import copy
from functools import partial

import psutil
import pytest
import torch

import dotseg
from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.launch.config.base import RunConfig
from dotseg.launch.distributed import ranks, watchdog
from dotseg.launch.distributed.group import is_group_initialised
from dotseg.launch.distributed.shards import map_across_ranks
from dotseg.launch.report.tracking import Tracker
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.trainer import _limit_devices, fit_module
from dotseg.lightning_modules.precision import use_float32

TWO_RANKS = Hardware(accelerator="cpu", devices=2)
TIMEOUT_S = 600
SAMPLE_ALL_OVERRIDES = {  # these limits exceed the candidate counts, so Mask R-CNN draws nothing at random
    "model.train_cfg.rpn.sampler.num": 4000,
    "model.train_cfg.rcnn.sampler.num": 400,
    "model.train_cfg.rpn_proposal.max_per_img": 20,
}
# torchrun after the slow imports, which forked ranks inherit. Garbage collection skips the imported objects.
PRELOADED_TORCHRUN = """
import gc
gc.disable()
import dotseg.launch.train.nuclei.stages.dense
from torch.distributed.run import main
gc.freeze()
gc.enable()
main()
"""
# The command line with the patches of `skip_exports`. Exports run on the main rank only.
RANK_SCRIPT = """
import sys
from unittest.mock import patch
from dotseg.launch.cli import main
patch("dotseg.launch.train.nuclei.stages.dense.export_int8_graphs", lambda *_: {}).start()
patch("dotseg.launch.train.run_directory.write_run_report", lambda *_: None).start()
if status := main(sys.argv[1:]):
    sys.exit(status)
"""


@pytest.fixture(autouse=True)
def _use_one_thread(monkeypatch):
    """Use one thread in every process, since the number of threads changes the last digits of a convolution's sums."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def read_result(stage_directory):
    return Stage(stage_directory).record["result"]


def run_with_torchrun(*args, launcher=("-m", "torch.distributed.run")):
    options = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    command = [sys.executable, *launcher, *options, *map(str, args)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=TIMEOUT_S)


def run_with_preloaded_torchrun(script_directory, *args):
    """Run a dotseg command on two ranks. On Linux, torch and Lightning are imported once instead of per process."""
    script_path = script_directory / "rank_script.py"
    script_path.write_text(RANK_SCRIPT)
    start_method = "fork" if sys.platform == "linux" else "spawn"
    options = "--start-method", start_method, "--run-path", script_path
    return run_with_torchrun(*options, *args, launcher=("-c", PRELOADED_TORCHRUN))


def test_map_across_ranks_distributes_items_and_preserves_order(tmp_path):
    def compute_square(number):
        (tmp_path / f"{number}-{os.getpid()}").touch(exist_ok=False)
        while len({path.name.split("-")[1] for path in tmp_path.iterdir()}) < 2:  # so that neither takes them all
            time.sleep(0.01)
        return number**2

    assert list(map_across_ranks(compute_square, range(9), "Squaring", TWO_RANKS)) == [number**2 for number in range(9)]
    assert len(list(tmp_path.iterdir())) == 9


def test_worker_error_is_raised_on_the_main_rank(tmp_path):
    def fail_on_worker(main_pid, number):
        if os.getpid() != main_pid:
            (tmp_path / "failed").touch()
            raise DotsegError("a.png: is bad")
        while not (tmp_path / "failed").exists():
            time.sleep(0.01)

    with pytest.raises(DotsegError, match=r"a\.png: is bad"):
        list(map_across_ranks(partial(fail_on_worker, os.getpid()), range(4), "Failing", TWO_RANKS))


def test_subprocess_ends_when_its_parent_is_killed():
    script = (
        "import functools, time; from dotseg.core.subprocesses import spawn_subprocess\n"
        "with spawn_subprocess(functools.partial(time.sleep, 3600), {}) as process:\n"
        "    print(process.pid, flush=True); time.sleep(3600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        orphan = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        assert parent.communicate(timeout=TIMEOUT_S)[0] == b""  # the pipe closes only when the child has gone too
    deadline = time.monotonic() + TIMEOUT_S  # a process closes its files shortly before it exits
    with suppress(psutil.NoSuchProcess):
        while orphan.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def build_training_cases(tissue, scans):
    """Return a module factory and a datamodule by name. Each couples the samples of a batch in another way."""
    masks = dotseg.open_images(tissue / "images", masks=tissue / "labels")
    clicks = dotseg.open_images(tissue / "images", tissue / "clicks", check_clicks=False)
    options = {"batch_size": 2, "validation_share": 0}
    network = {"pretrained": False, "encoder": "test_resnet", "encoder_stages": 2, "width": 4, "crop_px": 32}
    dense = dotseg.DenseDataModule(masks, crop_px=32, **options)
    volumes = dotseg.VolumeDataModule(scans / "images", scans / "grids", patch_voxels=4096, width=2, **options)
    cases = {
        "dense": (partial(dotseg.DenseModule, dense.classes, dense.scale, network), dense),
        "volume": (partial(dotseg.DefaultSegmenter, volumes.plan), volumes),
    }
    for batch_size in (2, 3):  # with 3, the second rank is a replica
        data = dotseg.EntropyDataModule(clicks, crop_px=32, **options | {"batch_size": batch_size})
        cases[f"entropy-{batch_size}"] = partial(dotseg.EntropyModule, network), data
    for is_batched in (True, False):
        overrides = SAMPLE_ALL_OVERRIDES | {"dotseg.batched_loss": is_batched}
        data = dotseg.MMDetDataModule(
            masks, config="mask-rcnn-light", overrides=overrides, pretrained=False, crop_px=64, **options
        )
        cases[f"mask-rcnn-{is_batched}"] = partial(dotseg.MMDetModule, data.config), data
    return cases


def train_one_step(build_module, data, directory):
    """Return the step's gradient and the batch norms' new running statistics, each as one vector."""

    def build_recording_module():
        module = build_module()
        use_float32(module)
        module.on_before_optimizer_step = lambda _: vectors.extend(
            torch.cat([tensor.flatten() for tensor in tensors if tensor is not None])
            for tensors in ((parameter.grad for parameter in module.parameters()), module.buffers())
        )
        return module

    vectors = []
    config = RunConfig(hardware=Hardware(accelerator="cpu"))
    options = {"stage": Stage(directory), "config": config, "tracker": Tracker(None, config.tracking)}
    fit_module(build_recording_module, copy(data), steps=1, deadline=None, **options)
    return vectors


def test_two_ranks_have_the_gradients_and_predictions_of_one(cli, tissue, scans, tmp_path, write_config, skip_exports):
    cases = build_training_cases(tissue, scans)
    dense_config = write_config(tracer={"rounds": 1, "steps": 3}, hardware={"devices": 2}, tracking={"mode": "offline"})
    dense_run = tmp_path / "dense"

    def train_each_case(rank_count):
        return {name: train_one_step(*case, tmp_path / f"{name}-{rank_count}") for name, case in cases.items()}

    def predict_images(device_count):
        options = "--devices", device_count, "--out", tmp_path / f"results-{device_count}"
        return cli("nuclei", "predict", "starter", tissue / "images", *options)

    with skip_exports(), ranks._spawn_local_ranks(2):  # one worker for all stages: each new one imports torch again
        two_rank_results = train_each_case(2)
        cli("nuclei", "train", tissue / "images", tissue / "clicks", "--out", dense_run, "--config", dense_config)
        assert "(2 processes)" in predict_images(2).err
    for name, expected_vectors in train_each_case(1).items():
        for vector, expected in zip(two_rank_results[name], expected_vectors, strict=True):
            assert (vector - expected).norm() < 1e-3 * expected.norm(), name
    assert [read_result(dense_run / stage)["steps"] for stage in ("labeller", "detector")] == [3, 12]
    (log,) = dense_run.glob("detector/wandb/offline-run-*/*.wandb")
    assert b"loss_outline" in log.read_bytes()
    predict_images(1)
    for file in ("coco.json", "ranking.csv", "tissue_0_3.geojson"):
        assert (tmp_path / "results-1" / file).read_bytes() == (tmp_path / "results-2" / file).read_bytes()


@pytest.mark.parametrize(("batch_size", "expected_count"), [(2, 2), (4, 4), (12, 6), (11, 1), (32, 8)])
def test_batch_is_not_enlarged_to_fill_eight_devices(batch_size, expected_count):
    assert _limit_devices(Hardware(accelerator="cpu", devices=8), batch_size).devices == expected_count


def test_pipeline_under_torchrun_runs_each_stage_once_and_scores_like_one_process(
    cli, tmp_path, write_fold, write_config, skip_exports
):
    write_fold(tmp_path, 1, count=8)
    out = tmp_path / "out"
    config = write_config(
        compared_detectors=["dense"],
        validation_share=0.3,
        tracer={"rounds": 1, "steps": 2},
        entropy={"steps": 3, "width": 8},
        dense={"steps": 2},
    )
    command = ("pannuke-pipeline", "--data", tmp_path, "--out", out, "--cache", tmp_path / "cache", "--config", config)
    process = run_with_preloaded_torchrun(tmp_path, *command)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("## Table 1") == 1
    assert process.stderr.count("Training the detector on the CPU (2 processes)\n") == 3
    assert read_result(out / "entropy/labeller")["steps"] == 3

    # The three detectors differ only in their labels, so one of them is scored again.
    sharded_names = "tracer-dense/validation", "tracer-dense/test", "tracer/test", "entropy/test", "entropy/maps"
    sharded_stages = [out / name for name in sharded_names]
    two_rank_results = list(map(read_result, sharded_stages))
    coco = (out / "tracer/instances/coco.json").read_bytes()
    for directory in [*sharded_stages, out / "tracer/instances"]:
        shutil.rmtree(directory)
    with skip_exports():
        cli(*command)
    assert list(map(read_result, sharded_stages)) == two_rank_results
    assert (out / "tracer/instances/coco.json").read_bytes() == coco


def test_bad_input_under_torchrun_is_reported_once(tissue, tmp_path):
    command = "nuclei", "train", tissue / "images", tmp_path / "absent", "--out", tmp_path / "run"
    process = run_with_torchrun("-m", "dotseg", *command)
    assert (process.returncode, process.stderr.count("absent: no such file")) == (1, 1)


def test_training_failure_ends_every_rank_and_reports_its_cause(cli, scans, tmp_path, write_config):
    settings = {"default": {"width": 4, "steps": 60, "learning_rate": 1e30}, "tracking": {"mode": "disabled"}}
    config = write_config(settings, hardware={"accelerator": "cpu", "devices": 2})
    command = ("volume", "train", scans / "images", scans / "grids", "--out", tmp_path / "run", "--config", config)
    assert "diverged by step 10" in cli(*command, status=1).err
    process = run_with_preloaded_torchrun(tmp_path, *command)
    assert process.returncode == 1
    assert "on the CPU (2 processes): diverged by step 10" in process.stderr


@pytest.mark.parametrize(
    ("task", "main_rank_busy_s", "expected_message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 0, "rank 1 was killed by signal 9 .* memory ran out"),
        (lambda: 1 / 0, 600, "rank 1 failed: ZeroDivisionError: division by zero"),
    ],
)
def test_dead_rank_ends_the_task_and_is_named(monkeypatch, task, main_rank_busy_s, expected_message):
    monkeypatch.setattr(watchdog, "_INTERRUPT_DELAY_S", 0.2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    deadline = time.monotonic() + main_rank_busy_s
    with pytest.raises(DotsegError, match=expected_message), ranks.run_on_all_ranks(task, TWO_RANKS):  # noqa: PT012
        while time.monotonic() < deadline:
            time.sleep(0.01)
    assert not is_group_initialised()


def test_watchdog_exits_if_the_main_rank_cannot_be_interrupted(tmp_path):
    script = f"""
import pathlib, signal, subprocess, time
from dotseg.launch.distributed import watchdog
watchdog._INTERRUPT_DELAY_S = watchdog._FORCED_EXIT_DELAY_S = 0.1
signal.signal(signal.SIGINT, signal.SIG_IGN)
processes = {{3: subprocess.Popen("exit 7", shell=True)}}
with watchdog.RankWatchdog(processes, pathlib.Path({str(tmp_path)!r})).monitor_ranks():
    time.sleep(3600)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert (process.returncode, process.stderr) == (1, "error: rank 3 exited with status 7\n")
