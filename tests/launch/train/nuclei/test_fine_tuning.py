"""Planning a run that starts from a pretrained model or from the starter."""

import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
from skimage.morphology import disk

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.datamodules.nuclei.dataset import open_images
from dotseg.datamodules.nuclei.history import TrainingHistory
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.runs.loading import open_nuclei_model
from dotseg.launch.runs.stage import Stage
from dotseg.launch.runs.stored_model import STARTER_PATH
from dotseg.launch.train.nuclei.planning import plan_run
from dotseg.launch.train.nuclei.snapshot import DetectorSnapshot
from dotseg.launch.train.nuclei.stages import dense
from dotseg.launch.train.nuclei.stages.pseudo_labels import build_pseudo_labels
from dotseg.lightning_modules.nuclei.settings import DenseSpec, ResolvedDenseSettings


@pytest.fixture
def open_with_classes(tissue, tmp_path):
    def open_data(classes):
        """Open the generated tissue with its clicks assigned to `classes` in turn."""
        click_directory = shutil.copytree(tissue / "clicks", tmp_path / classes, dirs_exist_ok=True)
        for path in click_directory.iterdir():
            rows = [f"{row},{classes[index % 2]}" for index, row in enumerate(path.read_text().splitlines()[1:])]
            path.write_text("\n".join(["x,y,class", *rows]))
        return open_images(tissue / "images", click_directory)

    return open_data


@pytest.mark.parametrize(
    ("digest_format", "classes", "expect_new"),
    [("current", "ab", False), ("current", "ba", True), ("0.2", "ab", False), ("0.2", "ac", True)],
)
def test_fine_tuning_steps_count_reclassified_clicks_as_new(
    open_with_classes, monkeypatch, digest_format, classes, expect_new
):
    monkeypatch.setattr(dense, "_MIN_STEPS", 1)
    digests = open_with_classes("ab").sample_digests.values()
    if digest_format == "0.2":
        digests = [digest.partition("-")[0] for digest in digests]
    data = replace(open_with_classes(classes), history=TrainingHistory(lessons=tuple(digests)))
    spec = DenseSpec(plan=ResolvedDenseSettings(), classes=["a", "b"], scale=1)
    pretrained = DetectorSnapshot(spec, {}, {"finds_its_scale": False})
    config = NucleiConfig(hardware={"accelerator": "cpu"})

    steps = dense.resolve_fine_tuning_settings(pretrained, config, data).steps
    steps_without_history = dense.resolve_fine_tuning_settings(pretrained, config, open_with_classes(classes)).steps
    assert steps_without_history > 10
    assert steps == (steps_without_history if expect_new else 1)


def test_plan_and_fine_tuning_schedule_are_the_same_on_a_gpu(tissue, tmp_path, monkeypatch):
    data = open_images(tissue / "images", tissue / "clicks")
    data = replace(data, class_counts=[Counter(nucleus=1000)] * 4)

    def plan_on_device(device_type):
        monkeypatch.setattr("dotseg.inference.devices.get_device_type", lambda _: device_type)
        monkeypatch.setattr(dense, "get_device_type", lambda _: device_type)
        plan = plan_run(data, tmp_path, NucleiConfig(), None)
        return plan.fingerprints, dense.resolve_fine_tuning_settings(plan.warm_start.detector, NucleiConfig(), data)

    fingerprints, settings = plan_on_device("cuda")
    assert (fingerprints, settings) == plan_on_device("cpu")
    assert (settings.crop_px, settings.batch_size) == (128, 4)


def test_run_keeps_its_validation_images_unless_the_split_settings_change(tissue, tmp_path):
    data = open_images(tissue / "images", tissue / "clicks")
    data = replace(data, class_counts=[Counter(nucleus=10)] * 4)

    def plan_validation_set(seed):
        plan = plan_run(data, tmp_path, NucleiConfig(starter=False, detector="none", seed=seed), None)
        return plan.data.split_train_validation(0.1, seed)[1]

    default_images = plan_validation_set(seed=0)
    other_seed_images = plan_validation_set(seed=1)
    stored_image = next(image for image in data.annotated_images if image not in default_images + other_seed_images)
    Stage(tmp_path / "detector").ensure_result("fingerprint", lambda _: {})
    history = TrainingHistory().add_training_run([], [stored_image], ())
    (tmp_path / "detector/history.json").write_text(history.model_dump_json())
    (tmp_path / "config.yaml").write_text("{seed: 0, validation_share: 0.1}")
    assert plan_validation_set(seed=0) == [stored_image]
    assert plan_validation_set(seed=1) == other_seed_images


def test_averaging_halves_the_update_and_keeps_new_classes():
    pretrained = DetectorSnapshot.from_stored_model(open_nuclei_model(STARTER_PATH))
    spec = pretrained.spec.model_copy(update={"classes": ["new"]})
    initial = safetensors.torch.load(pretrained.files["weights.safetensors"])
    updated = {name: values + 2 for name, values in initial.items()}
    fine_tuned = DetectorSnapshot(spec, {"weights.safetensors": safetensors.torch.save(updated)}, {})
    averaged = safetensors.torch.load(fine_tuned.average_with(pretrained).files["weights.safetensors"])
    np.testing.assert_allclose(averaged["polar.across.weight"] - initial["polar.across.weight"], 1, atol=1e-5)
    np.testing.assert_allclose(averaged["unet.head.bias"] - initial["unet.head.bias"], [1] * 13 + [2], atol=1e-5)


def build_disc(x, y, radius_px, score=0.9):
    return Instance(x - radius_px, y - radius_px, disk(radius_px).astype(bool), score)


def test_pseudo_labels_keep_only_outlines_that_a_click_confirms():
    clicks_xy = [(20, 20), (60, 20), (100, 20), (145, 20), (176, 20), (184, 20), (220, 20)]
    detections = [
        build_disc(20, 20, 8),  # confirmed
        build_disc(60, 20, 8, score=0.5),
        build_disc(100, 20, 4),  # a part of the traced nucleus
        build_disc(140, 20, 8),  # clicked off its centre
        build_disc(180, 20, 8),  # two clicks
        build_disc(60, 50, 8),  # unclicked
        build_disc(8, 50, 8),  # unclicked, at the image's edge
    ]
    traced = [build_disc(x, y, 3 if x in (176, 184) else 7) for x, y in clicks_xy]
    tracer = SimpleNamespace(click_offset=0.2, trace_instances=lambda *_: list(traced))
    clicks = Clicks(np.array(clicks_xy, float), ["nucleus"] * len(clicks_xy))
    instances, ignored = build_pseudo_labels(tracer, np.zeros((80, 240, 3), np.uint8), clicks, detections)
    expected_boxes = [detections[0].box_xyxy, *(nucleus.box_xyxy for nucleus in traced[1:])]
    assert [nucleus.box_xyxy for nucleus in instances] == expected_boxes
    assert ignored == detections[-1:]
