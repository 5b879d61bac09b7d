import re
from pathlib import Path

import numpy as np
import pytest

from dotseg.launch.config.base import TrackingSettings, merge_config
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.report.payloads import (
    CurvePayload,
    FilePayload,
    ImagePayload,
    MetricsPayload,
    RunPayload,
    TablePayload,
)
from dotseg.launch.report.redaction import redact_payload

PRIVATE = TrackingSettings()


@pytest.mark.parametrize("share_images", [None, False, True])
@pytest.mark.parametrize("share_files", [None, False, True])
def test_images_and_files_each_need_their_setting(share_images, share_files):
    settings = TrackingSettings(share_images=share_images, share_files=share_files)
    image = redact_payload(ImagePayload("predictions", np.zeros((2, 2), np.uint8)), settings)
    file = redact_payload(FilePayload(Path("coco.json"), "dataset"), settings)
    assert (image is not None, file is not None) == (share_images is True, share_files is True)


def test_metrics_keyed_by_user_defined_names_are_dropped():
    allowed = {"loss": 1.0, "s0.loss_cls": 2, "validation/classes/1": 0.5, "classes/12/dice": np.float32(1)}
    names = ["classes/tumour/f1", "classes/20240117/f1", "classes/1/smith/f1", "slides/smith", "validation/smith/f1"]
    values = allowed | dict.fromkeys(names, 1.0) | {"source": "smith.svs"}
    assert redact_payload(MetricsPayload(values, step=3), PRIVATE) == MetricsPayload(allowed, step=3)
    assert redact_payload(CurvePayload("classes/tumour/roc", {"x": [0], "y": [0]}), PRIVATE) is None


@pytest.mark.parametrize("name", ["smith", "mask-rcnn-smith", "Müller", "患者", "20240117", "masks/1"])
def test_table_cells_with_user_defined_text_are_redacted(name):
    allowed_cells = ["mask-rcnn-swin-t", "entropy (cross-entropy)", "0.500 ± 0.100", "5 at stride 3: 12,298 points"]
    table = redact_payload(TablePayload("table1", ["detector", name], [[name, *allowed_cells]]), PRIVATE)
    assert table == TablePayload("table1", ["detector", "custom"], [["custom", *allowed_cells]])


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ("resnet18.tv_in1k", "resnet18.tv_in1k"),
        ("resnet18", "resnet18"),
        ("swin-s", "swin-s"),
        ("resnet18.smith", "custom"),
        ("hf-hub:hospital/smith", "custom"),
        ("local-dir:/data/smith", "custom"),
    ],
)
def test_backbone_tag_is_kept_only_for_public_models(backbone, expected):
    run = redact_payload(RunPayload(Path(), "detector", {"backbone": backbone, "round": 2}, NucleiConfig()), PRIVATE)
    assert run.tags == {"backbone": expected, "round": 2}


def test_run_config_keeps_only_numbers_and_enumerated_choices():
    overrides = {
        "channel": "smith",
        "detector": "/data/smith.py",
        "dense": {"encoder_weights": "/data/smith.pt", "encoder_options": {"smith": 1}, "steps": 7},
        "entropy": {"objective": "cross-entropy"},
        "mask_rcnn": {"overrides": {"class_weight.smith": 2}},
    }
    config = redact_payload(RunPayload(Path(), "detector", {}, merge_config(NucleiConfig(), overrides)), PRIVATE).config
    assert "smith" not in repr(config)
    assert config["dense/steps"] == 7
    assert config["entropy/objective"] == "cross-entropy"


@pytest.mark.parametrize(("share_names", "expected_name"), [(None, r"custom-\d{4}"), (True, r"smith\S*")])
def test_method_names_are_aliased_unless_shared_and_never_have_directories(share_names, expected_name):
    settings = TrackingSettings(share_names=share_names)
    config = merge_config(NucleiConfig(), {"loss": "/ward/smith.py:focal", "dense": {"encoder_weights": "/ward/a.pt"}})
    run = redact_payload(RunPayload(Path(), "detector", {"variant": "smith1"}, config), settings)
    rows = [["tracer + smith1", "tracer + smith2", "tracer + jones"]]
    (cells,) = redact_payload(TablePayload("table1", [], rows, ["smith1", "smith2"]), settings).rows
    assert all(re.fullmatch(expected_name, name) for name in (run.tags["variant"], run.config["loss"]))
    assert "ward" not in repr(run.config)
    assert cells[0] == f"tracer + {run.tags['variant']}" != cells[1]
    assert cells[2] == "tracer + custom"
