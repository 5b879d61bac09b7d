"""Training the dense detector. This module and `mmdet` are the two backends of the detector stage."""

from collections.abc import Sequence
from typing import Any

import safetensors.torch

from dotseg.core.errors import wrap_read_errors
from dotseg.core.file_names import DENSE_FILE, WEIGHTS_FILE
from dotseg.core.files import write_json
from dotseg.core.plugins import fingerprint_plugin
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.modules.dense import DenseDataModule
from dotseg.inference.devices import get_device_type
from dotseg.inference.nuclei.detectors import read_dense_spec
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.report.tracking import Tracker
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.snapshot import DetectorSnapshot
from dotseg.launch.train.nuclei.stages.encoders import compute_encoder_fingerprint
from dotseg.launch.train.nuclei.stages.quantisation import export_int8_graphs
from dotseg.launch.train.nuclei.stages.selection import select_detector
from dotseg.launch.train.nuclei.warm_start import WarmStart
from dotseg.launch.train.trainer import fit_module
from dotseg.lightning_modules.nuclei.dense_module import DenseModule
from dotseg.lightning_modules.nuclei.settings import ResolvedDenseSettings

_SMALL_DATASET_NUCLEI = 3000
_LARGE_DATASET_NUCLEI = 10_000
_STEPS_PER_NEW_NUCLEUS = 1.5
_MIN_STEPS = 100
# Relative to training from scratch, for a large data set.
_FINE_TUNING_STEP_FACTOR = 2 / 3
_FINE_TUNING_LR_FACTOR = 0.5
_INHERITED_SETTINGS = {"encoder", "encoder_stages", "width", "encoder_options", "pretrained"}


def collect_fingerprint_settings(classes: Sequence[str], config: NucleiConfig) -> object:
    """Return the settings that the weights depend on."""
    loss_fingerprints = [fingerprint_plugin(config.loss)] if config.loss else []
    return classes, compute_encoder_fingerprint(config.dense), *loss_fingerprints


def get_backbone_name(config: NucleiConfig) -> str:
    """Return the timm name of the encoder."""
    return _resolve_settings(config).encoder


def check_model(classes: Sequence[str], config: NucleiConfig) -> None:
    """Build the network with its initial weights, which raises if the settings are invalid."""
    DenseModule(classes, 1, _resolve_settings(config))


def train_model(
    stage: Stage,
    images: ImageSet,
    config: NucleiConfig,
    warm_start: WarmStart,
    deadline: float | None,
    tracker: Tracker,
) -> dict[str, Any]:
    """Train or fine-tune on `images`, which have instance masks, and export the int8 graphs.

    Returns:
        The results of `fit_module` and of the export, with `radius_px` and `finds_its_scale`. Fine-tuning adds
        `comparison`. If that selects the starting model, the caller must restore it.
    """
    pretrained = warm_start.detector
    if pretrained:
        settings = resolve_fine_tuning_settings(pretrained, config, images)
    elif (stage.directory / DENSE_FILE).exists():  # a run that resumes on another device type keeps its network
        settings = read_dense_spec(stage.directory).plan
    else:
        settings = _resolve_settings(config)
    # Size is evidence of a nucleus's class, so only a model with one class keeps the starter's scale for each image.
    has_one_class = config.merge_classes or len(images.classes) == 1
    estimates_scale = bool(pretrained and pretrained.result["finds_its_scale"] and has_one_class)
    data = DenseDataModule(
        images,
        crop_px=settings.crop_px,
        batch_size=settings.batch_size,
        merge_classes=config.merge_classes,
        scale_each_image=estimates_scale,
        validation_share=config.validation_share,
        seed=config.seed,
        cache=stage.scratch_directory,
    )

    def build_module() -> DenseModule:
        if not pretrained:
            return DenseModule(data.classes, data.scale, settings)
        spec = pretrained.spec
        module = DenseModule(data.classes, data.scale, settings, spec.encoder.model_dump(), spec.context)
        with wrap_read_errors("the pretrained model", "this model's weights"):
            module.load_pretrained_weights(safetensors.torch.load(pretrained.files[WEIGHTS_FILE]), spec.classes)
        return module

    write_json(stage.directory / DENSE_FILE, build_module().spec.model_dump())
    result = fit_module(
        build_module,
        data,
        steps=settings.steps,
        extend_to_deadline=not settings.keeps_norms,  # on a small data set, more steps would only overfit
        deadline=deadline,
        stage=stage,
        config=config,
        tracker=tracker,
        loss=config.loss,
    )
    result |= {"radius_px": data.radius_px, "finds_its_scale": estimates_scale}
    if pretrained:
        files = {WEIGHTS_FILE: (stage.directory / WEIGHTS_FILE).read_bytes()}
        inherited = {"um_per_px": images.um_per_px, "calibration": warm_start.calibration.model_dump()}
        fine_tuned = DetectorSnapshot(read_dense_spec(stage.directory), files, result | inherited)
        selected, result["comparison"] = select_detector(fine_tuned, pretrained, images.source or images, config)
        if selected is pretrained:
            return result
        selected.write_network(stage.directory)
        tracker.log_file(stage.directory / WEIGHTS_FILE, "model")
    return result | export_int8_graphs(stage.directory, data)


def resolve_fine_tuning_settings(
    pretrained: DetectorSnapshot, config: NucleiConfig, images: ImageSet
) -> ResolvedDenseSettings:
    """Return the pretrained architecture with a schedule that scales with the amount of new data.

    A small data set gets a lower learning rate and frozen batch norm statistics, which limits catastrophic forgetting.
    The schedule was tuned on a CPU, and is the same on any device.
    """
    settings = config.dense.resolve_for_device("cpu")
    new_nucleus_count = _count_new_nuclei(pretrained, config, images)
    new_data_fraction = min(new_nucleus_count / _LARGE_DATASET_NUCLEI, 1)
    steps = _FINE_TUNING_STEP_FACTOR * settings.steps * new_data_fraction**0.75
    if not pretrained.is_starter:  # it is already adapted to the user's domain
        steps = min(steps, _STEPS_PER_NEW_NUCLEUS * new_nucleus_count)
    data_fraction = min(images.nucleus_count / _LARGE_DATASET_NUCLEI, 1)
    schedule = {
        "steps": config.dense.steps or max(round(steps), _MIN_STEPS),
        "rate_share": _FINE_TUNING_LR_FACTOR * data_fraction**0.5,
        "keeps_norms": images.nucleus_count < _SMALL_DATASET_NUCLEI,
    }
    architecture = pretrained.spec.plan.model_dump(include=_INHERITED_SETTINGS)
    return settings.model_copy(update=architecture | schedule)


def _count_new_nuclei(pretrained: DetectorSnapshot, config: NucleiConfig, images: ImageSet) -> int:
    """Count the nuclei of images that are new or changed, or that have a class which `pretrained` lacks.

    The class test covers what the digests cannot: a change of `merge_classes`, and histories without classes.
    """
    pretrained_classes = {name.casefold() for name in pretrained.spec.classes}
    count = 0
    for image, class_counts in zip(images.annotated_images, images.class_counts, strict=True):
        has_new_class = any(name.casefold() not in pretrained_classes for name in class_counts)
        if image in images.new_sample_counts or (has_new_class and not config.merge_classes):
            count += class_counts.total()
    return count


def _resolve_settings(config: NucleiConfig) -> ResolvedDenseSettings:
    return config.dense.resolve_for_device(get_device_type(config.hardware))
