"""Planning a nuclei run: its warm start, its stages and their fingerprints.

A stored run resumes only if its fingerprints are reproduced, so their inputs are part of the released format.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from dotseg.core.file_names import CLASSIFIER_STAGE, CONFIG_FILE
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.plugins import fingerprint_plugin, is_import_path
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.config.yaml_files import read_yaml
from dotseg.launch.runs.loading import read_history
from dotseg.launch.runs.migrations import is_from_before_classifier
from dotseg.launch.runs.stage import Stage, list_archived_versions
from dotseg.launch.train.nuclei.stages.encoders import compute_encoder_fingerprint
from dotseg.launch.train.nuclei.stages.selection import should_skip_fine_tuning
from dotseg.launch.train.nuclei.warm_start import WarmStart, choose_warm_start

INSTANCE_STAGES = ("labeller", "maps", "instances")


@dataclass(frozen=True)
class RunPlan:
    """What a run trains on and starts from.

    Attributes:
        data: With the warm start's training history.
        fingerprints: By name, of the stages that the run has.
    """

    data: ImageSet
    warm_start: WarmStart
    fingerprints: dict[str, str]


def plan_run(data: ImageSet, output_directory: Path, config: NucleiConfig, pretrained_path: Path | None) -> RunPlan:
    """Plan all stages of a run. The plan does not depend on the device."""
    warm_start = choose_warm_start(pretrained_path, data, output_directory, config)
    validation_digests = {*warm_start.history.judged, *_read_previous_validation_digests(output_directory, config)}
    data = replace(data, history=warm_start.history.model_copy(update={"judged": tuple(validation_digests)}))
    fingerprints = _compute_instance_fingerprints(data, config, warm_start)
    fingerprints |= _compute_detector_fingerprints(fingerprints["instances"], data, config, warm_start)
    if should_skip_fine_tuning(warm_start.detector, data, config):
        fingerprints = {name: value for name, value in fingerprints.items() if name not in INSTANCE_STAGES}
    return _add_classifier_stage(RunPlan(data, warm_start, fingerprints), output_directory, config)


def plan_detector_run(instances_fingerprint: str, data: ImageSet, config: NucleiConfig) -> RunPlan:
    """Plan the detector and validation stages alone, without a warm start, on another run's pseudo-labels."""
    warm_start = WarmStart()
    return RunPlan(data, warm_start, _compute_detector_fingerprints(instances_fingerprint, data, config, warm_start))


def _read_previous_validation_digests(output_directory: Path, config: NucleiConfig) -> tuple[str, ...]:
    """Return the validation images of the run's latest detector that has the split settings of `config`."""
    detector_directory = output_directory / "detector"
    for directory in (detector_directory, *list_archived_versions(detector_directory).values()):
        config_paths = list(filter(Path.exists, (directory / CONFIG_FILE, output_directory / CONFIG_FILE)))
        if Stage(directory).is_finished and config_paths:
            stored_settings = read_yaml(config_paths[0])
            if all(stored_settings.get(key) == getattr(config, key) for key in ("validation_share", "seed")):
                return read_history(directory).judged
    return ()


def _compute_instance_fingerprints(data: ImageSet, config: NucleiConfig, warm_start: WarmStart) -> dict[str, str]:
    """Compute the fingerprints of the stages up to the COCO file."""
    if data.kind == "masks":
        return {"instances": compute_fingerprint("masks", data.fingerprint)}

    def compute_labeller_fingerprint(settings: object) -> str:
        return compute_fingerprint(config.labeller, data.fingerprint, settings, config.seed, config.minutes)

    if is_import_path(config.labeller):
        return {"instances": compute_fingerprint(fingerprint_plugin(config.labeller), data.fingerprint, config.seed)}
    if config.labeller == "entropy":
        labeller = compute_labeller_fingerprint(compute_encoder_fingerprint(config.entropy))
        return {"labeller": labeller, "maps": labeller, "instances": compute_fingerprint(labeller, config.instancing)}
    labeller = compute_labeller_fingerprint((config.tracer, warm_start.tracer_fingerprint))
    return {"labeller": labeller, "instances": labeller}


def _compute_detector_fingerprints(
    instances_fingerprint: str, data: ImageSet, config: NucleiConfig, warm_start: WarmStart
) -> dict[str, str]:
    if config.detector == "none":
        return {}
    from dotseg.launch.train.nuclei.stages.detector import collect_detector_settings  # imports torch

    _, validation_images = data.split_train_validation(config.validation_share, config.seed)
    validation_names = [image.name for image in validation_images]
    settings: object = collect_detector_settings(data, config), warm_start.detector_fingerprint
    selection_settings = config.select_model, config.classifier.enabled
    if warm_start.detector and not all(selection_settings):  # the defaults keep the fingerprints of released runs
        settings = settings, selection_settings
    detector = compute_fingerprint(instances_fingerprint, settings, validation_names, config.seed, config.minutes)
    if not validation_images:
        return {"detector": detector}
    return {"detector": detector, "validation": compute_fingerprint(detector, config.min_score)}


def _add_classifier_stage(plan: RunPlan, output_directory: Path, config: NucleiConfig) -> RunPlan:
    """Plan a classifier between the detector and its validation. A run that an older dotseg finished stays as it is."""
    if not config.has_classifier(config.get_detector_classes(plan.data.classes)):
        return plan
    stored_detector = Stage(output_directory / "detector").find_version(plan.fingerprints["detector"])
    if stored_detector and is_from_before_classifier(stored_detector) and not config.classifier.encoder:
        return plan
    classifier = compute_fingerprint(plan.fingerprints["detector"], config.classifier, plan.data.groups)
    fingerprints = plan.fingerprints | {CLASSIFIER_STAGE: classifier}
    if "validation" in fingerprints:
        fingerprints["validation"] = compute_fingerprint(classifier, config.min_score)
    return replace(plan, fingerprints=fingerprints)
