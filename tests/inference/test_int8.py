"""Prediction with the quantised detector."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import dotseg
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.launch.runs.stage import Stage
from dotseg.launch.runs.stored_model import STARTER_PATH
from dotseg.lightning_modules.nuclei import int8, quantisation
from dotseg.lightning_modules.nuclei.dense import DenseDetector
from dotseg.lightning_modules.nuclei.settings import DenseSpec, ResolvedDenseSettings
from dotseg.postprocess.nuclei.metrics.matching import compute_mask_scores
from dotseg.postprocess.nuclei.metrics.overlap import compute_mask_overlaps


@pytest.fixture(scope="module")
def image():
    return generate_tissue((200, 230), np.random.default_rng(3))[0]


def test_int8_detections_match_float32(image, monkeypatch):
    quantised = dotseg.load("starter").detector
    monkeypatch.setenv("DOTSEG_PRECISION", "float32")
    float32 = dotseg.load("starter").detector
    assert (isinstance(quantised, int8.Int8Detector), isinstance(float32, int8.Int8Detector)) == (True, False)
    predicted, expected = ([n for n in detector.detect(image) if n.score > 0.5] for detector in (quantised, float32))
    labels = dotseg.FoundNuclei.from_instances(expected, image.shape).labels
    assert len(expected) > 30
    assert compute_mask_scores(compute_mask_overlaps(labels, predicted))["pq"] > 0.93


def test_fast_kernels_do_not_overflow_without_vnni(image, monkeypatch):
    expected = dotseg.load("starter").detector.predict_tile(image[:192, :224])
    monkeypatch.setattr(int8, "REDUCED_RANGE_MARKER", b"in no graph")
    monkeypatch.setattr(int8, "has_vnni", lambda: False)
    np.testing.assert_allclose(
        dotseg.load("starter").detector.predict_tile(image[:192, :224]).heat_map, expected.heat_map, atol=0.01
    )


def test_detector_stays_float32_if_quantisation_deviates(train_nuclei, monkeypatch):
    monkeypatch.setattr(quantisation.QuantisationDeviation, "is_within_tolerance", False)
    monkeypatch.setattr("dotseg.launch.train.nuclei.stages.quantisation._CALIBRATION_CROP_COUNT", 2)
    monkeypatch.setattr("dotseg.launch.train.run_directory.write_run_report", lambda *_: None)
    run = train_nuclei(tracer={"rounds": 1, "steps": 2}, dense={"steps": 2}, validation_share=0)
    assert Stage(run / "detector").record["result"]["int8"]["used"] is False
    assert not isinstance(dotseg.load(run).detector, int8.Int8Detector)


def test_exported_graphs_are_used_and_contain_no_path(nuclei_run, cli, tmp_path):
    cli("export", nuclei_run, "--out", tmp_path / "model.dotseg")
    assert isinstance(dotseg.load(tmp_path / "model.dotseg").detector, int8.Int8Detector)
    for path in (tmp_path / "model.dotseg", STARTER_PATH):
        with zipfile.ZipFile(path) as archive:
            graphs = b"".join(map(archive.read, int8.GRAPH_FILENAMES))
        assert graphs.count(int8.REDUCED_RANGE_MARKER) == len(int8.GRAPH_FILENAMES)
        assert not any(word in graphs for word in (b"site-packages", b"lightning_modules", b"graph.onnx"))


def test_predict_imports_no_slow_library_and_writes_no_telemetry(tissue, tmp_path):
    script = (
        "import sys; from dotseg.launch.cli import main; "
        "print(main(sys.argv[1:]), sorted({'torch', 'onnx', 'nibabel'} & sys.modules.keys()))"
    )
    arguments = "nuclei", "predict", "starter", tissue / "images/tissue_0_0.png", "--out", tmp_path / "output"
    command = [sys.executable, "-c", script, *arguments]
    home = tmp_path / "home"
    home.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}
    stdout = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert stdout.endswith("0 []\n")
    assert not [path for path in home.rglob("*") if "microsoft" in str(path).lower()]  # where its device id would go


def test_four_stage_network_is_quantised_for_any_tile_size(image):
    torch.manual_seed(0)
    plan = ResolvedDenseSettings(encoder="resnet34.tv_in1k", encoder_stages=4, width=8)
    detector = DenseDetector(DenseSpec(plan=plan, classes=["a", "b"], scale=1)).eval().fuse_batch_norm()
    graphs, deviation = quantisation.quantise_detector(detector, [image[:96, :96].copy(), image[96:192, :96].copy()])
    assert deviation.is_within_tolerance
    tile = image[:160, :224].copy()
    heat = int8.Int8Detector(detector.spec, graphs, 1).predict_tile(tile).heat_map
    np.testing.assert_allclose(heat, detector.predict_tile(tile).heat_map, atol=0.01)
