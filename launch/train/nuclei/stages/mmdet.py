"""Training an MMDetection config. This module and `dense` are the two backends of the detector stage."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.core.file_names import MMDET_FILE
from dotseg.core.files import write_bytes
from dotseg.core.fingerprints import fingerprint_files
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.modules.mmdet import MMDetDataModule, load_fitted_config
from dotseg.datamodules.nuclei.samples.detection_crops import DetectionCrops
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.datamodules.store import ArrayStore
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.report.tracking import Tracker
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.warm_start import WarmStart
from dotseg.launch.train.trainer import fit_module
from dotseg.lightning_modules.nuclei.mmdet_module import MMDetModule
from dotseg.mmdet_configs.build import compute_lr_curve, count_schedule_steps
from dotseg.mmdet_configs.custom_imports import find_custom_module_files
from dotseg.mmdet_configs.loading import DetectorConfig, write_config


def collect_fingerprint_settings(classes: Sequence[str], config: NucleiConfig) -> object:
    """Return the settings that the weights depend on. Custom modules are covered by content, not by path."""
    detector_config = _build_detector_config(classes, config)
    code_fingerprint = fingerprint_files(find_custom_module_files(detector_config).values())
    dotseg_section = detector_config["dotseg"] | {"code_folders": code_fingerprint}
    return detector_config | {"dotseg": dotseg_section}, config.mask_rcnn.steps


def get_backbone_name(config: NucleiConfig) -> str:
    """Return the backbone of a shipped config, or `custom`."""
    return "custom" if config.detector.endswith(".py") else config.detector.removeprefix("mask-rcnn-")


def check_model(classes: Sequence[str], config: NucleiConfig) -> None:
    """Build the detector with its initial weights, and smoke-test a custom or overridden config."""
    detector_config = _build_detector_config(classes, config)
    with wrap_library_errors(f"the detector {config.detector}"):
        module = MMDetModule(detector_config)
        if config.detector.endswith(".py") or config.mask_rcnn.overrides:
            _run_smoke_test(module, detector_config)


def _run_smoke_test(module: MMDetModule, detector_config: DetectorConfig) -> None:
    """Run a backward pass, the optimiser's set-up and inference on a generated crop."""
    crop_px = detector_config["dotseg"]["crop_px"]
    image, labels = generate_tissue((crop_px, crop_px), np.random.default_rng(0))
    with TemporaryDirectory() as cache_directory:
        store = ArrayStore(Path(cache_directory), [(image, labels)])
        class_indices = np.zeros(labels.max(), int)
        crops = DetectionCrops(store, [class_indices], detector_config, 0)
        batch = crops.collate_samples([crops[0], crops[1]])
        batch = module.transfer_batch_to_device(batch, torch.device("cpu"), 0)
        loss, _ = module.model.parse_losses(module.model(**batch, mode="loss"))
        loss.backward()
    module.create_optimizer()
    compute_lr_curve(detector_config)
    module.eval().detect(image)


def train_model(
    stage: Stage,
    images: ImageSet,
    config: NucleiConfig,
    warm_start: WarmStart,
    deadline: float | None,
    tracker: Tracker,
) -> dict[str, Any]:
    """Train on `images`, which have instance masks, and store the config and its custom modules in `stage`.

    Args:
        warm_start: Unused; an MMDetection config names its own initial weights.

    Returns:
        The result of `fit_module`, with the typical nucleus radius as `radius_px`.
    """
    settings = config.mask_rcnn
    data = MMDetDataModule(
        images,
        config=config.detector,
        overrides=settings.overrides,
        pretrained=settings.pretrained,
        crop_px=settings.crop_px,
        batch_size=settings.batch_size,
        merge_classes=config.merge_classes,
        validation_share=config.validation_share,
        seed=config.seed,
        cache=stage.scratch_directory,
    )
    write_config(stage.directory / MMDET_FILE, data.config)
    for name, path in find_custom_module_files(data.config).items():
        write_bytes(stage.directory / "code" / name, path.read_bytes())
    steps = settings.steps or count_schedule_steps(data.config)
    result = fit_module(
        lambda: MMDetModule(data.config),
        data,
        steps=steps,
        deadline=deadline,
        stage=stage,
        config=config,
        tracker=tracker,
    )
    return result | {"radius_px": data.radius_px}


def _build_detector_config(classes: Sequence[str], config: NucleiConfig) -> DetectorConfig:
    if config.loss:
        raise DotsegError(f"loss is for the dense detector; set the losses of {config.detector} in mask_rcnn.overrides")
    settings = config.mask_rcnn
    with wrap_library_errors(f"the detector {config.detector}"):
        return load_fitted_config(
            config.detector, classes, settings.crop_px, settings.batch_size, settings.pretrained, settings.overrides
        )
