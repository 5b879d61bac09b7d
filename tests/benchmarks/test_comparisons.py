import sys

import pytest

from benchmarks import measure, nuclei
from benchmarks.commands import measure_from_scratch
from benchmarks.measure import Measurement, measure_command
from benchmarks.nuclei import NucleiComparison
from benchmarks.workspace import INT8, TrainedModel, Workspace
from dotseg.datamodules.nuclei.synthetic import write_tissue


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_peak_memory_includes_child_processes_and_excludes_caller(monkeypatch):
    monkeypatch.setattr(measure, "_POLLS_PER_TREE_SAMPLE", 2)
    allocate = "import subprocess, sys, time; block = b'x' * 200_000_000"
    child_script = f"{allocate}; time.sleep(0.7)"
    parent_script = f"{allocate}; subprocess.run([sys.executable, '-c', {child_script!r}])"
    assert 0 < measure_command(sys.executable, "-c", "import time; time.sleep(0.3)").peak_gb < 0.1
    assert 0.4 < measure_command(sys.executable, "-c", parent_script).peak_gb < 0.5


def test_failed_command_exits_with_its_output():
    with pytest.raises(SystemExit, match="invalid input"):
        measure_command(sys.executable, "-c", "raise SystemExit('invalid ' + 'input')")


def test_repeated_command_starts_without_previous_output(tmp_path):
    script = "import os, sys; print(os.path.exists(sys.argv[2])); os.makedirs(sys.argv[2] + '/a', exist_ok=True)"
    command = sys.executable, "-c", script, "--out", tmp_path / "results", "--rois"
    assert [measure_from_scratch(command).output for _ in range(2)] == ["False\n", "False\n"]


def test_cached_model_is_retrained_on_another_machine(tmp_path):
    measurements = iter([Measurement(1, 1), Measurement(2, 1)])
    workspaces = [Workspace(tmp_path, machine) for machine in ("first", "first", "second")]
    models = [workspace.ensure_trained_model("a", "data", lambda _: next(measurements)) for workspace in workspaces]
    assert [model.measurement.seconds for model in models] == [1, 1, 2]


def test_speedup_is_relative_to_faster_peer_in_same_precision(tmp_path, monkeypatch):
    seconds_by_tool = {"StarDist": (40, 20), "InstanSeg": (30, 25), "dotseg": (10, 8, 4)}
    precisions = ["float32", "bfloat16", INT8]

    def predict_images(self, tool, precision, model_directory, images):
        return tmp_path, Measurement(seconds_by_tool[tool][precisions.index(precision)], 1)

    def train_model(self, tool, minutes):
        return TrainedModel(tmp_path, Measurement(60 * minutes, 1))

    monkeypatch.setattr(Workspace, "precisions", precisions[:2])
    monkeypatch.setattr(NucleiComparison, "_predict_images", predict_images)
    monkeypatch.setattr(NucleiComparison, "_train_model", train_model)
    monkeypatch.setattr(NucleiComparison, "_compute_pq", lambda self, directory: 0.5)
    monkeypatch.setattr(nuclei, "_SLIDE_PX", 128)
    write_tissue(tmp_path / "test", 1, (64, 64), seed=0)
    comparison = NucleiComparison(Workspace(tmp_path / "out", "x"), tmp_path, 5, ["StarDist", "InstanSeg"])
    prediction, training = comparison.compare_prediction(), comparison.compare_training()
    assert [row[-1].split("; ")[-1] for row in prediction.rows[-4:]] == ["not run", "3.0x", "2.5x", "5.0x"]
    assert training.rows[-1][-1] == "5.0x"
