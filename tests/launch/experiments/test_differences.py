from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

from dotseg.core.files import write_json
from dotseg.core.nuclei.instances import extract_instances
from dotseg.launch.experiments import bootstrap
from dotseg.launch.experiments.nuclei.differences import _resample_scores
from dotseg.launch.experiments.variants import Variant
from dotseg.launch.experiments.volumes.conditions import SweepCondition
from dotseg.launch.experiments.volumes.sweep_report import _build_difference_table
from dotseg.postprocess.nuclei.formats.coco import CocoImage, write_coco
from dotseg.postprocess.nuclei.metrics.summary import InstanceScores


def test_resampled_scores_equal_those_of_the_resampled_images(tmp_path, blobs, monkeypatch):
    monkeypatch.setattr(bootstrap, "_RESAMPLE_COUNT", 3)
    rng = np.random.default_rng(0)
    names = list("abcde")
    tissues = dict(zip(names, "xxxyy", strict=True))
    examples = {}
    for seed, name in enumerate(names):
        truth = blobs(seed, count=0 if name == "c" else 8)
        tifffile.imwrite(tmp_path / f"{name}.tif", truth)
        detections = [replace(nucleus, score=rng.random()) for nucleus in extract_instances(blobs(seed, 8, shake=1))]
        examples[name] = extract_instances(truth), truth.shape, detections, detections

    def compute_scores(drawn_names):
        scores = InstanceScores({f"{name}{index}": tissues[name] for index, name in enumerate(drawn_names)})
        for index, name in enumerate(drawn_names):
            scores.add_image(f"{name}{index}", *examples[name])
        return scores.compute_metrics()

    per_image = dict(zip(names, compute_scores(names)["per_image"].values(), strict=True))
    write_json(tmp_path / "stage.json", {"result": {"per_image": per_image}})
    coco_images = [
        CocoImage(f"{name}.png", shape_hw, detections) for name, (_, shape_hw, detections, _) in examples.items()
    ]
    write_coco(tmp_path / "predictions/coco.json", coco_images, ["nucleus"])
    images = [SimpleNamespace(name=name, annotation_path=tmp_path / f"{name}.tif") for name in names]
    study = SimpleNamespace(test_set=SimpleNamespace(annotated_images=images), tissues=tissues)

    for resampled, counts in zip(_resample_scores(study, tmp_path).T, bootstrap.draw_resamples(5), strict=True):
        expected = compute_scores(np.repeat(names, counts))
        assert resampled == pytest.approx([expected["mask_ap"], expected["aji"], expected["bpq"]])
        assert 0 < expected["mask_ap"] < 1


def test_sweep_differences_are_paired_by_scan_name(tmp_path):
    dice_by_condition = {
        SweepCondition(9, "masks"): {"a": 0.9, "b": 0.5},
        SweepCondition(9, "points", 3): {"b": 0.4, "a": 0.8},
        SweepCondition(9, "points", 3, Variant("x", tmp_path, {})): {"a": 0.8, "b": 0.6},
    }
    scores = {
        condition: {"per_case": [{"scan": name, "dice": dice} for name, dice in dice_by_name.items()]}
        for condition, dice_by_name in dice_by_condition.items()
    }
    sweep = SimpleNamespace(conditions=list(scores), test_cases=[SimpleNamespace(name=name) for name in "ab"])
    assert _build_difference_table(sweep, [SimpleNamespace(sweep=sweep, scores=scores)]).rows == [
        ["9", "points", "3", "9 scans, masks", "-0.100 [-0.100, -0.100]"],
        ["9", "points + x", "3", "9 scans, points at stride 3", "+0.100 [+0.000, +0.200]"],
    ]
