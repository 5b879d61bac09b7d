"""`dotseg nuclei train`: plan the stages, and run those that are not finished.

torch and the stages are imported late, so that invalid input is reported without their start-up time.
"""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from dotseg.core.file_names import CLASSIFIER_STAGE, COCO_FILE
from dotseg.datamodules.decode_cache import open_decode_cache
from dotseg.datamodules.nuclei.dataset import ImageSet, open_images
from dotseg.launch.config.nuclei import KIND, NucleiConfig
from dotseg.launch.runs.manifest import require_finished_stage
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.budget import TimeBudget
from dotseg.launch.train.nuclei.planning import INSTANCE_STAGES, RunPlan, plan_detector_run, plan_run
from dotseg.launch.train.run_directory import check_run_directory, open_run_for_writing
from dotseg.launch.train.user_files import run_stage

log = logging.getLogger("dotseg")
_DETECTOR_STAGES = ("detector", "validation")
_STAGES = (*INSTANCE_STAGES, *_DETECTOR_STAGES)
_EDITABLE_SETTINGS = ("min_score", "um_per_px")
_READER_SETTINGS = {"channel", "um_per_px", "default_um_per_px", "check_clicks", "unclicked"}
# Fractions of a time budget.
_LABELLER_TIME_FRACTION = 0.3
_LABELLER_ONLY_TIME_FRACTION = 0.8
_CLASSIFIER_TIME_FRACTION = 0.1
_VALIDATION_TIME_FRACTION = 0.02
_COMPARISON_TIME_FRACTION = 0.08


def train_on_files(
    images: Path,
    output_directory: Path,
    config: NucleiConfig,
    *,
    clicks: Path | None = None,
    masks: Path | None = None,
    coco: Path | None = None,
    regions: Path | None = None,
    groups: Path | None = None,
    pretrained_path: Path | None = None,
) -> dict[str, Any]:
    """Open `images` with one of `clicks`, `masks` and `coco`, as `open_images` does, and call `train_nuclei_model`."""
    budget = TimeBudget(config.minutes)
    check_run_directory(output_directory, KIND)
    options = config.model_dump(include=_READER_SETTINGS)
    with open_decode_cache(output_directory) as decode_cache:
        data = open_images(
            images, clicks, masks=masks, coco=coco, regions=regions, groups=groups, decoded=decode_cache, **options
        )
        return train_nuclei_model(data, output_directory, config, budget, pretrained_path)


def train_nuclei_model(
    data: ImageSet,
    output_directory: Path,
    config: NucleiConfig,
    budget: TimeBudget | None = None,
    pretrained_path: Path | None = None,
) -> dict[str, Any]:
    """Train or resume the labeller and the detector in the run directory `output_directory`.

    Args:
        budget: Defaults to `config.minutes` from now.
        pretrained_path: A model to fine-tune.

    Returns:
        The validation scores, which are empty if no image was held out.
    """
    budget = budget or TimeBudget(config.minutes)
    plan = plan_run(data, output_directory, config, pretrained_path)
    _check_models(plan, output_directory, config)
    fingerprints = dict.fromkeys(_STAGES) | plan.fingerprints
    if (output_directory / CLASSIFIER_STAGE).exists():  # other runs keep the manifest that release 0.2 wrote
        fingerprints.setdefault(CLASSIFIER_STAGE, None)
    with open_run_for_writing(output_directory, KIND, config, fingerprints, _EDITABLE_SETTINGS) as tracked_config:
        if "instances" in plan.fingerprints:
            _run_instance_stages(plan, output_directory, tracked_config, budget)
        coco_file = output_directory / "instances" / COCO_FILE
        return _run_detector_stages(plan, coco_file, output_directory, tracked_config, budget)


def train_detector_from_run(source_run: Path, data: ImageSet, output_directory: Path, config: NucleiConfig) -> None:
    """Train another detector on the pseudo-labels that `source_run` made for `data`."""
    budget = TimeBudget(config.minutes)
    instances_stage = require_finished_stage(source_run, KIND, "instances")
    plan = plan_detector_run(instances_stage.record["fingerprint"], data, config)
    _check_models(plan, output_directory, config)
    fingerprints = dict.fromkeys(_DETECTOR_STAGES) | plan.fingerprints
    with open_run_for_writing(output_directory, KIND, config, fingerprints, _EDITABLE_SETTINGS) as tracked_config:
        _run_detector_stages(plan, instances_stage.directory / COCO_FILE, output_directory, tracked_config, budget)


def _check_models(plan: RunPlan, output_directory: Path, config: NucleiConfig) -> None:
    """Build the pending stages' models, so that an invalid name, config or device leaves the run unchanged."""
    from dotseg.inference.devices import get_device_count
    from dotseg.launch.train.nuclei.stages.detector import check_detector
    from dotseg.lightning_modules.nuclei.entropy import EntropyModule
    from dotseg.lightning_modules.nuclei.frozen_encoder import FrozenEncoder

    get_device_count(config.hardware)
    pending_stages = {
        name
        for name, fingerprint in plan.fingerprints.items()
        if Stage(output_directory / name).is_pending(fingerprint)
    }
    if "labeller" in pending_stages and config.labeller == "entropy":
        EntropyModule(config.entropy)
    if "detector" in pending_stages and not plan.warm_start.detector:
        check_detector(plan.data, config)
    if CLASSIFIER_STAGE in pending_stages and config.classifier.encoder:
        FrozenEncoder(config.classifier.encoder, "cpu")


def _run_instance_stages(plan: RunPlan, output_directory: Path, config: NucleiConfig, budget: TimeBudget) -> None:
    from dotseg.launch.train.nuclei.stages.entropy import train_entropy_labeller, write_entropy_maps
    from dotseg.launch.train.nuclei.stages.instances import write_instances
    from dotseg.launch.train.nuclei.stages.tracer import train_tracer

    has_detector = "detector" in plan.fingerprints
    deadline = budget.compute_deadline(_LABELLER_TIME_FRACTION if has_detector else _LABELLER_ONLY_TIME_FRACTION)
    labeller_directory = output_directory / "labeller"

    def train_labeller(stage: Stage) -> dict[str, Any]:
        if config.labeller == "entropy":
            return train_entropy_labeller(stage, plan.data, config, deadline)
        return train_tracer(stage, plan.data, config, deadline, plan.warm_start)

    def write_maps(stage: Stage) -> None:
        write_entropy_maps(stage, labeller_directory, plan.data.annotated_images, config)

    if "labeller" in plan.fingerprints:
        run_stage(Stage(labeller_directory), plan.fingerprints["labeller"], train_labeller)
    if "maps" in plan.fingerprints:
        run_stage(Stage(output_directory / "maps"), plan.fingerprints["maps"], write_maps)
    write_pseudo_labels = partial(write_instances, data=plan.data, config=config, pretrained=plan.warm_start.detector)
    run_stage(Stage(output_directory / "instances"), plan.fingerprints["instances"], write_pseudo_labels)


def _run_detector_stages(
    plan: RunPlan, coco_file: Path, output_directory: Path, config: NucleiConfig, budget: TimeBudget
) -> dict[str, Any]:
    from dotseg.launch.train.nuclei.stages.classifier import fit_classifier_stage
    from dotseg.launch.train.nuclei.stages.detector import train_detector
    from dotseg.launch.train.nuclei.stages.validation import validate_detector

    detector_directory = output_directory / "detector"
    reserved_fraction = _VALIDATION_TIME_FRACTION + (_COMPARISON_TIME_FRACTION if plan.warm_start.detector else 0)
    has_classifier = CLASSIFIER_STAGE in plan.fingerprints
    model_directory = output_directory / CLASSIFIER_STAGE if has_classifier else detector_directory
    deadline = budget.compute_deadline(1 - reserved_fraction - has_classifier * _CLASSIFIER_TIME_FRACTION)
    classifier_deadline = budget.compute_deadline(1 - 2 * _VALIDATION_TIME_FRACTION)

    def train(stage: Stage) -> dict[str, Any]:
        return train_detector(stage, plan.data, coco_file, config, plan.warm_start, deadline)

    def classify(stage: Stage) -> dict[str, Any]:
        result = Stage(detector_directory).record["result"]
        return fit_classifier_stage(stage, detector_directory, result, plan.data, config, classifier_deadline)

    def validate(stage: Stage) -> dict[str, Any]:
        return validate_detector(stage, model_directory, plan.data, config)

    if "detector" in plan.fingerprints:
        result = run_stage(Stage(detector_directory), plan.fingerprints["detector"], train)
        if "comparison" in result:
            log.info("%s", result["comparison"]["reason"])
    if has_classifier:
        run_stage(Stage(model_directory), plan.fingerprints[CLASSIFIER_STAGE], classify)
    if "validation" not in plan.fingerprints:
        return {}
    result = run_stage(Stage(output_directory / "validation"), plan.fingerprints["validation"], validate)
    return dict(result["scores"])
