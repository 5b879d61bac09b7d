"""`dotseg volume train`: validate the inputs, and train unless the run is finished.

torch is imported late, so that invalid input is reported without its start-up time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.datamodules.decode_cache import open_decode_cache
from dotseg.datamodules.volumes.cases import Case, find_cases, fingerprint_cases
from dotseg.datamodules.volumes.dataset import ScanSet, assign_case_groups, build_scan_set, check_paper_network_modality
from dotseg.launch.config.volumes import KIND, VolumeConfig
from dotseg.launch.report.page import format_count
from dotseg.launch.runs.stage import Stage
from dotseg.launch.runs.stored_model import open_model
from dotseg.launch.train.budget import TimeBudget
from dotseg.launch.train.run_directory import check_run_directory, open_run_for_writing
from dotseg.launch.train.user_files import run_stage
from dotseg.launch.train.volumes.timing import TimeEstimates, check_training_time, estimate_preparation_seconds

if TYPE_CHECKING:
    from dotseg.launch.train.volumes.warm_start import PretrainedVolumeModel

_EDITABLE_SETTINGS = ("modality",)


def train_on_files(
    scans: Path,
    grids: Path | None,
    masks: Path | None,
    output_directory: Path,
    config: VolumeConfig,
    groups: Path | None = None,
    pretrained_path: Path | None = None,
) -> dict[str, Any]:
    """Pair `scans` with either `grids` or `masks` by name, and call `train_volume_model`."""
    if masks and config.supervision != "points":
        raise DotsegError(f"--supervision is for GRIDS, but is {config.supervision!r} with --masks; leave it out")
    check_run_directory(output_directory, KIND)
    with open_decode_cache(output_directory) as decode_cache:
        cases = [replace(case, decode_cache=decode_cache) for case in find_cases(scans, grids, masks)]
        return train_volume_model(cases, masks is not None, output_directory, config, groups, pretrained_path)


def train_volume_model(
    cases: Sequence[Case],
    from_masks: bool,
    output_directory: Path,
    config: VolumeConfig,
    groups: Path | None = None,
    pretrained_path: Path | None = None,
    **tags: int | None,
) -> dict[str, Any]:
    """Train or resume a volume model in the run directory `output_directory`.

    Args:
        from_masks: Whether the cases are annotated with dense masks instead of point grids.
        groups: A CSV file that assigns scans to groups, which are never split between training and validation.
        pretrained_path: A model to fine-tune.
        tags: Added to the tags of each W&B run.

    Returns:
        The validation scores, which are empty if no scan was held out.
    """
    budget = TimeBudget(config.minutes)
    check_run_directory(output_directory, KIND)
    pretrained_stage = open_model(pretrained_path, KIND).stage if pretrained_path else None
    fingerprint = _compute_model_fingerprint(cases, from_masks, config, groups, pretrained_stage)
    stage = Stage(output_directory / "model")
    load_inputs = cache(partial(_load_inputs, cases, from_masks, config, groups, pretrained_stage, budget))
    if stage.is_pending(fingerprint):
        load_inputs()  # so that invalid input leaves the run directory unchanged

    def train(tracked_config: VolumeConfig, stage: Stage) -> dict[str, Any]:
        from dotseg.launch.train.volumes.stage import train_model_stage

        scans, pretrained, estimates = load_inputs()
        return train_model_stage(stage, scans, tracked_config, pretrained, budget, estimates, tags)

    with open_run_for_writing(output_directory, KIND, config, {"model": fingerprint}, _EDITABLE_SETTINGS) as tracked:
        result = run_stage(stage, fingerprint, partial(train, tracked))
        return dict(result.get("validation", {}))


def describe_training_result(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that summarise a model stage's result in the terminal."""
    if comparison := result.get("fine_tuning"):
        scans = format_count(comparison["scans"], "held-out scan" if comparison["held_out"] else "training scan")
        yield (
            f"Dice {comparison['before']:.3f} before fine-tuning and {comparison['after']:.3f} after, on {scans}; "
            f"the {comparison['delivered']} model is delivered"
        )
    validation = result.get("validation", {})
    if "dice" in validation:
        scans = format_count(validation["scans"], "held-out scan")
        yield f"Dice {validation['dice']:.3f} on {validation['points']} points of {scans}"
    if "volume_bias_percent" in validation:
        yield f"Their volumes were off by {validation['volume_bias_percent']:+.0f}% on average"
    for class_number, failure in result.get("failures", {}).items():
        yield f"Class {class_number}: {failure}; train for longer, or label more scans"


def _compute_model_fingerprint(
    cases: Sequence[Case], from_masks: bool, config: VolumeConfig, groups: Path | None, pretrained_stage: Stage | None
) -> str:
    unused_settings = ["default" if config.network == "paper" else "paper"]
    if from_masks:
        unused_settings.append("supervision")
    pretrained_record = pretrained_stage.record if pretrained_stage else None
    inputs = fingerprint_cases(cases), assign_case_groups(cases, groups), pretrained_record
    return compute_fingerprint(inputs, config.get_fingerprint_settings(*unused_settings))


def _load_inputs(
    cases: Sequence[Case],
    from_masks: bool,
    config: VolumeConfig,
    groups: Path | None,
    pretrained_stage: Stage | None,
    budget: TimeBudget,
) -> "tuple[ScanSet, PretrainedVolumeModel | None, TimeEstimates]":
    """Read and validate the scans and the pretrained model, and check the devices, the folds and the budget."""
    preparation_s = estimate_preparation_seconds(cases) if config.minutes else 0.0
    budget.check_remaining_time(preparation_s, f"reading {len(cases)} scans")
    scans = build_scan_set(cases, from_masks, config.merge_labels, config.modality, groups, config.classes)
    if config.network == "paper":
        check_paper_network_modality(scans)

    from dotseg.inference.devices import get_device_count
    from dotseg.launch.train.volumes.warm_start import PretrainedVolumeModel

    get_device_count(config.hardware)
    pretrained = PretrainedVolumeModel(pretrained_stage.directory, scans, config.network) if pretrained_stage else None
    if config.folds:
        scans.make_folds(config.folds, pretrained.pretraining_cases if pretrained else ())
    if not config.minutes:
        return scans, pretrained, TimeEstimates()
    from dotseg.launch.train.volumes.recipe import build_training_recipe

    data = build_training_recipe(scans, config, pretrained).data
    return scans, pretrained, check_training_time(budget, data, config.hardware, preparation_s, 2 if pretrained else 1)
