"""The paper's method on 256x256 patches: Mask R-CNN against stock MMDetection, and entropy maps to COCO."""

import json
import shutil
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import yaml

from benchmarks.measure import DOTSEG, Measurement, measure_command
from benchmarks.workspace import Workspace
from dotseg.core.fingerprints import fingerprint_files
from dotseg.core.nuclei.clicks import Clicks
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.nuclei.clicks.table import write_clicks
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES, read_labels
from dotseg.launch.experiments.tables import ResultTable
from dotseg.launch.runs.stage import Stage
from dotseg.postprocess.figures import save_image
from dotseg.postprocess.nuclei.formats.coco import CocoImage, read_coco, write_coco
from dotseg.postprocess.nuclei.formats.exports import read_entropy_map
from dotseg.postprocess.nuclei.instancing import InstancingSettings, extract_instances_from_entropy

_PATCH_PX = 256
_PATCHES_PER_SIDE = (2, 4, 16)  # the sizes of the timed entropy maps
_MIN_COMPARED_SCORE = 0.3  # rounding changes the detections near the score threshold of 0.05
_COMMON_SETTINGS = {"validation_share": 0, "tracking": {"mode": "disabled"}}
_ENTROPY_SETTINGS = {"labeller": "entropy", "detector": "none", "entropy": {"steps": 400}}
# A short schedule suffices, since the weights only have to give a realistic number of detections.
_MASK_RCNN_OVERRIDES = {
    "optim_wrapper.optimizer.lr": 0.0003,
    "param_scheduler.0.start_factor": 1.0,
    "model.train_cfg.rcnn.sampler.num": 64,
}
_MASK_RCNN_SETTINGS = {
    "detector": "mask-rcnn-r50",
    "mask_rcnn": {"steps": 150, "batch_size": 2, "crop_px": 128, "overrides": _MASK_RCNN_OVERRIDES},
}


def write_patches(workspace: Workspace, monuseg_directory: Path) -> Path:
    """Cut the training set into patches, and return the directory with their images/, labels/ and clicks/."""
    train_directory = monuseg_directory / "train"
    patch_directory = workspace.create_empty_directory("patches")
    (patch_directory / "labels").mkdir()
    label_files = find_files([train_directory / "labels"], LABEL_SUFFIXES)
    for source in match_images_with_clicks(train_directory / "images", train_directory / "clicks_uniform"):
        image, clicks = source.read_with_clicks()
        labels = read_labels(label_files[source.name])
        origins_by_axis = [range(0, length - _PATCH_PX + 1, _PATCH_PX) for length in labels.shape]
        for y, x in product(*origins_by_axis):
            name = f"{source.name}_{y}_{x}"
            window = np.s_[y : y + _PATCH_PX, x : x + _PATCH_PX]
            shifted_clicks = Clicks(clicks.points_xy - (x, y), clicks.classes)
            is_inside = np.asarray((shifted_clicks.points_xy // _PATCH_PX == 0).all(1))
            save_image(patch_directory / "images" / f"{name}.png", image[window])
            tifffile.imwrite(patch_directory / "labels" / f"{name}.tif", labels[window])
            write_clicks(patch_directory / "clicks" / f"{name}.csv", shifted_clicks.select_by_mask(is_inside))
    return patch_directory


def _train_on_patches(
    patch_directory: Path, run_directory: Path, settings: dict[str, Any], *label_arguments: object
) -> Measurement:
    config_path = patch_directory / "config.yaml"
    config_path.write_text(yaml.safe_dump(_COMMON_SETTINGS | settings))
    options = "--config", config_path, "--out", run_directory
    return measure_command(*DOTSEG, "nuclei", "train", patch_directory / "images", *label_arguments, *options)


def compare_mask_rcnn(workspace: Workspace, patch_directory: Path) -> list[ResultTable]:
    """Compare the speed, memory, loss and detections of stock MMDetection and dotseg, on the same weights."""

    def run_training(run_directory: Path) -> Measurement:
        label_arguments = "--masks", patch_directory / "labels"
        return _train_on_patches(patch_directory, run_directory, _MASK_RCNN_SETTINGS, *label_arguments)

    inputs = _MASK_RCNN_SETTINGS, fingerprint_files([patch_directory / "labels"])
    detector_directory = workspace.ensure_trained_model("mask-rcnn", inputs, run_training).directory / "detector"
    rows = []
    for precision in workspace.precisions:
        command = "env", f"DOTSEG_PRECISION={precision}", sys.executable, "-m", "benchmarks.peers.run_mask_rcnn"
        results = {}
        for name in ("stock", "dotseg"):
            output_directory = workspace.create_empty_directory("predictions")
            measurement = measure_command(*command, name, detector_directory, patch_directory, output_directory)
            result = json.loads((output_directory / "result.json").read_bytes())
            result["detections"] = read_coco(output_directory / "coco.json")
            results[name] = result
            stock = results["stock"]
            times = [f"{result[key]:.2f} s ({stock[key] / result[key]:.1f}x)" for key in ("step", "predict")]
            agreement = _format_agreement(stock["detections"], result["detections"])
            memory = f"{measurement.peak_gb:.2f} GB"
            rows.append([f"{name}, {precision}", *times, memory, f"{result['loss']:.5f}", agreement])
    header = ["tool", "step of 2 patches", "predicting a patch", "memory", "loss", "stock's detections: mean best IoU"]
    return [ResultTable("mask_rcnn", "Mask R-CNN with ResNet-50", header, rows)]


def _format_agreement(reference: dict[str, CocoImage], predictions: dict[str, CocoImage]) -> str:
    best_ious = [
        max((instance.compute_iou(candidate) for candidate in predictions[name].instances), default=0)
        for name, image in reference.items()
        for instance in image.instances
        if instance.score > _MIN_COMPARED_SCORE
    ]
    return f"{np.mean(best_ious):.3f} of {len(best_ious)}"


def time_instancing(workspace: Workspace, patch_directory: Path) -> list[ResultTable]:
    """Time the whole instances stage, and one patch tiled to several sizes. The latter are medians of three runs."""

    def run_training(run_directory: Path) -> Measurement:
        return _train_on_patches(patch_directory, run_directory, _ENTROPY_SETTINGS, patch_directory / "clicks")

    inputs = _ENTROPY_SETTINGS, fingerprint_files([patch_directory / "clicks"])
    run_directory = workspace.ensure_trained_model("entropy", inputs, run_training).directory
    shutil.rmtree(run_directory / "instances")
    run_training(run_directory)  # repeats only the deleted stage
    record = Stage(run_directory / "instances").record
    patch_count = record["result"]["images"]
    stage_title = f"the stage, on {patch_count} patches"
    rows = [_format_instancing_row(stage_title, patch_count, record["seconds"], record["result"]["instances"])]

    patch = match_images_with_clicks(patch_directory / "images", patch_directory / "clicks")[0]
    image, clicks = patch.read_with_clicks()
    entropy = read_entropy_map(run_directory / "maps" / f"{patch.name}.tif")
    coco_path = workspace.create_empty_directory("predictions") / "coco.json"
    timings: dict[int, list[tuple[float, int]]] = {size: [] for size in _PATCHES_PER_SIDE}
    for _, size in product(range(3), _PATCHES_PER_SIDE):
        timings[size].append(_time_tiled_map(entropy, image, clicks, size, coco_path))
    for size, repetitions in timings.items():
        seconds, nucleus_count = sorted(repetitions)[1]
        side_px = size * _PATCH_PX
        rows.append(_format_instancing_row(f"one map of {side_px}x{side_px}", size**2, seconds, nucleus_count))
    return [
        ResultTable("instancing", "Entropy maps to COCO", ["work", "nuclei", "seconds", "patches per second"], rows)
    ]


def _format_instancing_row(title: str, patch_count: int, seconds: float, nucleus_count: int) -> list[str]:
    return [title, str(nucleus_count), f"{seconds:.3f}", f"{patch_count / seconds:.0f}"]


def _time_tiled_map(
    entropy: np.ndarray, image: np.ndarray, clicks: Clicks, patches_per_side: int, coco_path: Path
) -> tuple[float, int]:
    """Return the mean seconds and the nucleus count. Smaller maps are repeated, so that each size has equal work."""
    grid_shape = (patches_per_side, patches_per_side)
    points_xy = np.concatenate([clicks.points_xy + np.multiply(xy, _PATCH_PX) for xy in np.ndindex(grid_shape)])
    tiled_clicks = Clicks(points_xy, clicks.classes * patches_per_side**2)
    tiled_entropy = np.tile(entropy, grid_shape)
    tiled_image = np.tile(image, (*grid_shape, 1))
    side_px = len(tiled_entropy)
    repetition_count = (max(_PATCHES_PER_SIDE) // patches_per_side) ** 2
    start_time = time.perf_counter()
    for _ in range(repetition_count):
        instances = extract_instances_from_entropy(tiled_entropy, tiled_image, tiled_clicks, InstancingSettings())
        write_coco(coco_path, [CocoImage("a.png", (side_px, side_px), instances)])
    return (time.perf_counter() - start_time) / repetition_count, len(instances)
