"""Run directories of format 1 must open in every later release. Never regenerate these to suit a change.

stored_runs.json has each run's text files, and the names and shapes of its weights.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import dotseg
from dotseg.core.nuclei.outlines import RADIUS_PX

RUNS = json.loads(Path(__file__).with_name("stored_runs.json").read_text())


def load_stored_run(directory, name):
    for path, content in RUNS[name].items():
        (directory / path).parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            (directory / path).write_text(content)
        else:
            safetensors.torch.save_file({key: torch.zeros(shape) for key, shape in content.items()}, directory / path)
    return dotseg.load(directory)


@pytest.mark.parametrize("name", ["dense", "mask-rcnn"])
def test_format_1_nuclei_run_predicts(tmp_path, name):
    model = load_stored_run(tmp_path, name)
    assert model.classes == ["nucleus"]
    assert model.stored.uses_format_1_levels
    assert model.radius_px == (pytest.approx(RADIUS_PX / model.detector.scale) if name == "dense" else None)
    assert model.min_score == pytest.approx(0.5 if name == "mask-rcnn" else 0.43, abs=0.02)
    assert model.predict(np.random.default_rng(0).integers(0, 255, (40, 50, 3), np.uint8)).labels.shape == (40, 50)


def test_format_1_volume_run_predicts(tmp_path):
    labels = load_stored_run(tmp_path, "volume").predict(np.random.default_rng(0).random((30, 40, 20)), np.eye(4))
    assert labels.shape == (30, 40, 20)
