"""Offline W&B runs, and the experiments that both the experiment tests and the privacy tests read."""

import json
import os
import shutil
import struct
from collections import defaultdict
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from dotseg.launch.cli import main

OFFLINE_SETTINGS = {
    "tracking": {"mode": "offline", "share_files": None},  # the default, which the tiny preset overrides
    "hardware": {"accelerator": "cpu"},
}
INT8_EXPORT_TARGET = "dotseg.launch.train.nuclei.stages.dense.export_int8_graphs"
BLOCK_SIZE = 32768
HEADER_SIZE = 7
FULL_CHUNK, LAST_CHUNK = 1, 4


@dataclass
class OfflineRun:
    """The content of an `offline-run-*` directory, which is what `wandb sync` uploads."""

    id: str = ""
    name: str = ""
    group: str = ""
    config: dict = field(default_factory=dict)
    history: dict = field(default_factory=lambda: defaultdict(list))
    artifacts: dict = field(default_factory=dict)  # manifest entries by artifact type
    files: list = field(default_factory=list)
    record_bytes: bytes = b""


def iterate_records(path):
    """Parse a .wandb file: a file header, then a LevelDB log of protocol buffers."""
    content = path.read_bytes()
    offset = HEADER_SIZE
    message = b""
    while True:
        remaining_in_block = -offset % BLOCK_SIZE
        if remaining_in_block < HEADER_SIZE:
            offset += remaining_in_block
        if offset >= len(content):
            return
        length, chunk_type = struct.unpack_from("<HB", content, offset + 4)
        offset += HEADER_SIZE
        message += content[offset : offset + length]
        offset += length
        if chunk_type in (FULL_CHUNK, LAST_CHUNK):
            yield Record.FromString(message)
            message = b""


def read_offline_run(path):
    run = OfflineRun(files=[file for file in (path.parent / "files").rglob("*") if file.is_file()])
    for record in iterate_records(path):
        run.record_bytes += record.SerializeToString()
        if record.HasField("run"):
            run.id, run.name, run.group = record.run.run_id, record.run.display_name, record.run.run_group
            run.config = {item.key: json.loads(item.value_json) for item in record.run.config.update}
        for item in record.history.item:
            run.history[item.key or ".".join(item.nested_key)].append(json.loads(item.value_json))
        if record.HasField("artifact"):
            run.artifacts[record.artifact.type] = list(record.artifact.manifest.contents)
    return run


@pytest.fixture
def read_offline_runs():
    """Reads the offline W&B runs under a directory, oldest first."""
    return lambda directory: [
        read_offline_run(path) for path in sorted(directory.rglob("*.wandb"), key=os.path.getmtime)
    ]


@pytest.fixture
def isolated_environment(tmp_path):
    """Environment variables for a subprocess that has no W&B login, settings or service process."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC", "XDG"))}
    return environment | {"HOME": str(tmp_path)}


@contextmanager
def patch_plots_and_quantisation():
    """Skip the reports' curve plots and the int8 export, which take half the time of a run of a few steps."""
    with (
        patch("dotseg.postprocess.plots.render_curves_png", return_value=b""),
        patch("dotseg.postprocess.plots.render_training_history_png", return_value=b""),
        patch(INT8_EXPORT_TARGET, return_value={}),
    ):
        yield


@pytest.fixture
def stub_quantisation():
    with patch(INT8_EXPORT_TARGET, return_value={}):
        yield


@pytest.fixture
def stub_plots_and_quantisation():
    with patch_plots_and_quantisation():
        yield


@pytest.fixture(scope="session")
def copy_with_canary_names():
    """Copies subdirectories, and prefixes each file name with the canary string of the privacy tests."""

    def copy_directories(source, target, directory_names):
        for name in directory_names:
            (target / name).mkdir(parents=True)
            for path in (source / name).iterdir():
                shutil.copy(path, target / name / f"zqxjvkwq_{path.name}")

    return copy_directories


@pytest.fixture(scope="session")
def generated_pipeline(build_once, write_config):
    """The output directory of the tiny pipeline on generated data, with offline W&B runs."""

    @patch_plots_and_quantisation()
    def run_pipeline(output_directory):
        mask_rcnn = {"overrides": {"model.backbone.options.layers": [1, 1, 1, 1]}}
        config = write_config(OFFLINE_SETTINGS, compared_detectors=["dense", "mask-rcnn-r50"], mask_rcnn=mask_rcnn)
        assert main(["pannuke-pipeline", "--preset", "tiny", f"--out={output_directory}", f"--config={config}"]) == 0

    return build_once("generated_pipeline", run_pipeline)


@pytest.fixture(scope="session")
def private_ablations(build_once, tissue, write_config, copy_with_canary_names):
    """The output directory of the tiny ablations, with offline W&B runs. Its parent directory is the private data."""

    @patch_plots_and_quantisation()
    def run_ablations(directory):
        data_directory = directory / "zqxjvkwq_ward"
        copy_with_canary_names(tissue, data_directory, ["images", "labels"])
        options = f"--data={data_directory}", f"--out={data_directory / 'zqxjvkwq_run'}"
        config = write_config(OFFLINE_SETTINGS, entropy={"encoder": "test_resnet"})
        with chdir(data_directory):
            assert main(["pannuke-ablations", "--preset", "tiny", *options, f"--config={config}"]) == 0

    return build_once("private_ablations", run_ablations) / "zqxjvkwq_ward/zqxjvkwq_run"
