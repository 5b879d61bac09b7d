"""The detector stage: a dense or an MMDetection detector, trained on a COCO file."""

from pathlib import Path
from types import ModuleType
from typing import Any

from dotseg.core.file_names import HISTORY_FILE, TRACER_FILE, WEIGHTS_FILE
from dotseg.core.files import write_bytes, write_json
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.launch.config.nuclei import NucleiConfig, get_detector_short_name
from dotseg.launch.report.tracking import open_wandb_run
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.stages import dense
from dotseg.launch.train.nuclei.stages.reference_statistics import compute_reference_statistics
from dotseg.launch.train.nuclei.stages.selection import (
    SPARSE_CLICKS_COMPARISON,
    should_skip_fine_tuning,
)
from dotseg.launch.train.nuclei.warm_start import WarmStart, build_provenance


def _import_detector_backend(config: NucleiConfig) -> ModuleType:
    if config.detector == "dense":
        return dense
    from dotseg.launch.train.nuclei.stages import mmdet  # importing MMDetection takes seconds

    return mmdet


def collect_detector_settings(data: ImageSet, config: NucleiConfig) -> Any:
    """Return the settings that the detector's weights depend on, for its fingerprint."""
    classes = config.get_detector_classes(data.classes)
    backend_settings = _import_detector_backend(config).collect_fingerprint_settings(classes, config)
    return backend_settings, list(data.pixel_sizes_um.values())


def check_detector(data: ImageSet, config: NucleiConfig) -> None:
    """Build the detector, so that invalid settings raise before the labeller trains."""
    _import_detector_backend(config).check_model(config.get_detector_classes(data.classes), config)


def build_detector_tags(data: ImageSet, config: NucleiConfig) -> dict[str, str]:
    """Build the W&B tags of a detector: its label source, family and backbone."""
    return {
        "labels": config.get_label_source(data.kind),
        "detector": _get_detector_family(config),
        "backbone": _import_detector_backend(config).get_backbone_name(config),
    }


def _get_detector_family(config: NucleiConfig) -> str:
    return "mask-rcnn" if config.detector.startswith("mask-rcnn-") else get_detector_short_name(config.detector)


def train_detector(
    stage: Stage, data: ImageSet, coco_file: Path, config: NucleiConfig, warm_start: WarmStart, deadline: float | None
) -> dict[str, Any]:
    """Train the detector on the instances in `coco_file`, and return the stage's result.

    If fine-tuning does not improve the pretrained detector, the stage holds that one instead.
    The stage directory also receives the training history and the tracer, which later fine-tuning needs.
    """
    pretrained = warm_start.detector
    tracer_weights = warm_start.tracer
    result = _describe_run(data, config, warm_start)
    if should_skip_fine_tuning(pretrained, data, config):
        result |= {"steps": 0, "comparison": SPARSE_CLICKS_COMPARISON}
    else:
        segmented_data = data.replace_annotations(coco_file)
        backend = _import_detector_backend(config)
        with open_wandb_run(stage.directory, "detector", config, **build_detector_tags(data, config)) as tracker:
            result |= backend.train_model(stage, segmented_data, config, warm_start, deadline, tracker)
        if config.get_label_source(data.kind) == "tracer":
            tracer_weights = (coco_file.parents[1] / "labeller" / WEIGHTS_FILE).read_bytes()

    if pretrained and result["comparison"]["delivered"] == "starting":
        pretrained.write_network(stage.directory, result["classes"])
        result |= pretrained.result
        learnt_samples = []  # so that they are still new to a later fine-tuning
    else:
        statistics = compute_reference_statistics(segmented_data, warm_start.reference_statistics, config.hardware)
        result["usual"] = statistics.model_dump()
        learnt_samples = list(data.sample_digests.values())
    if tracer_weights:
        write_bytes(stage.directory / TRACER_FILE, tracer_weights)
    split = data.split_train_validation(config.validation_share, config.seed)
    write_json(stage.directory / HISTORY_FILE, data.history.add_training_run(*split, learnt_samples).model_dump())
    return result


def _describe_run(data: ImageSet, config: NucleiConfig, warm_start: WarmStart) -> dict[str, Any]:
    """Return the entries of the stage's result that are known before training."""
    training_images, validation_images = data.split_train_validation(config.validation_share, config.seed)
    training_slides = {image.image_name for image in training_images}
    validation_slides = {image.image_name for image in validation_images}
    return {
        "images": len(training_images),
        "held_out_images": len(validation_images),
        "slides": len(training_slides),
        "held_out_slides": len(validation_slides),
        "shared_slides": len(training_slides & validation_slides),
        "classes": config.get_detector_classes(data.classes),
        **build_provenance(warm_start, data),
        "um_per_px": data.um_per_px,
        "channel": data.channel,
    }
