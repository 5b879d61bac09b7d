"""The choice between the paper's training recipe for volumes and the default one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dotseg.core.volumes.plan import Plan, compute_schedule_fraction
from dotseg.datamodules.volumes.dataset import ScanSet
from dotseg.datamodules.volumes.module import VolumeDataModule
from dotseg.inference.devices import get_device_type
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.train.volumes.warm_start import PretrainedVolumeModel
from dotseg.lightning_modules.volumes.segmenters import DefaultSegmenter, PaperSegmenter

_DEFAULT_ENSEMBLE_SIZE = 3
_MAX_ENSEMBLE_SCAN_COUNT = 60
_MAX_ENSEMBLE_CLASS_COUNT = 2
_MIN_ENSEMBLE_MINUTES = 10
_ENSEMBLE_STEP_FRACTION = 0.7  # of a single network's steps, since validating each member takes time too
_MAX_SMALL_PATCH_STEP_FACTOR = 2
_FULL_RATE_SCAN_COUNT = 10


@dataclass(frozen=True)
class TrainingRecipe:
    """The data, module and schedule of a volume model.

    Attributes:
        build_module: Takes the number of training scans.
        steps: Per ensemble member.
        extend_to_deadline: Whether a time budget may lengthen training beyond `steps`.
    """

    data: VolumeDataModule
    build_module: Callable[[int], DefaultSegmenter | PaperSegmenter]
    steps: int
    extend_to_deadline: bool


def build_training_recipe(
    scans: ScanSet,
    config: VolumeConfig,
    pretrained: PretrainedVolumeModel | None,
    cache_directory: Path | None = None,
    stored_plan: Plan | None = None,
) -> TrainingRecipe:
    """Build the recipe that `config.network` selects, with `stored_plan`, the pretrained plan, or else a new one."""
    data = _build_data_module(scans, config, cache_directory)
    plan = stored_plan or (pretrained.adapt_plan(scans) if pretrained else None)
    ensemble_size = pretrained.plan.networks if pretrained else _choose_ensemble_size(scans, config)
    network_count = config.folds or (plan.networks if plan else ensemble_size)
    data.plan = (plan or data.plan).model_copy(update={"networks": network_count})
    if config.architecture:
        data.plan = data.plan.model_copy(update={"architecture": config.architecture})
    if config.network == "paper":
        return _build_paper_recipe(data, config)
    learning_rate = config.default.learning_rate
    if pretrained and pretrained.has_classes(data.plan):  # a few scans must not erase what many have taught
        learning_rate *= min(len(scans.cases) / _FULL_RATE_SCAN_COUNT, 1)
    return _build_default_recipe(data, config, ensemble_size, learning_rate)


def _build_data_module(scans: ScanSet, config: VolumeConfig, cache_directory: Path | None) -> VolumeDataModule:
    options = config.model_dump(include={"network", "supervision", "seed"})
    if config.network == "paper":
        options |= config.paper.model_dump(include={"slab", "width", "batch_size"})
    else:
        size = config.default.resolve_for_device(get_device_type(config.hardware))
        options |= {"patch_voxels": size.patch_voxels, "width": size.width, "batch_size": config.default.batch_size}
    return VolumeDataModule(scans, **options, validation_share=0, cache=cache_directory)


def _build_paper_recipe(data: VolumeDataModule, config: VolumeConfig) -> TrainingRecipe:
    def build_module(scan_count: int) -> PaperSegmenter:
        return PaperSegmenter(data.plan, data.supervision, scan_count, config.paper)

    steps = config.paper.steps
    return TrainingRecipe(data, build_module, steps, extend_to_deadline=True)


def _build_default_recipe(
    data: VolumeDataModule, config: VolumeConfig, ensemble_size: int, learning_rate: float
) -> TrainingRecipe:
    def build_module(_scan_count: int) -> DefaultSegmenter:
        return DefaultSegmenter(data.plan, data.supervision, learning_rate)

    if config.default.steps:
        steps = config.default.steps
        return TrainingRecipe(data, build_module, steps, extend_to_deadline=True)
    size = config.default.resolve_for_device(get_device_type(config.hardware))
    # A patch that is smaller than the device allows permits more steps in the same time.
    patch_ratio = size.patch_voxels / math.prod(data.plan.patch)
    small_patch_factor = min(max(patch_ratio, 1), _MAX_SMALL_PATCH_STEP_FACTOR)
    schedule_fraction = compute_schedule_fraction(data.scan_statistics, data.plan)
    member_fraction = 1 if ensemble_size == 1 else _ENSEMBLE_STEP_FRACTION / ensemble_size
    step_fraction = min(schedule_fraction, member_fraction)
    steps = round(size.steps * small_patch_factor * step_fraction)
    return TrainingRecipe(data, build_module, steps, extend_to_deadline=step_fraction == 1)


def _choose_ensemble_size(scans: ScanSet, config: VolumeConfig) -> int:
    """Choose an ensemble for few scans and classes, where a single network overfits before its steps are used."""
    if config.network == "paper":
        return 1
    if config.default.networks:
        return config.default.networks
    has_short_schedule = config.default.steps or (config.minutes and config.minutes < _MIN_ENSEMBLE_MINUTES)
    is_large_task = len(scans.cases) > _MAX_ENSEMBLE_SCAN_COUNT or len(scans.classes) > _MAX_ENSEMBLE_CLASS_COUNT
    return 1 if has_short_schedule or is_large_task else _DEFAULT_ENSEMBLE_SIZE
