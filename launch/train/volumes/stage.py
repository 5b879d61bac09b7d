"""The model stage of a volume run: it trains the networks, and then scores and calibrates the delivered model."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from dotseg.core.file_names import PLAN_FILE, VOLUME_CALIBRATION_FILE
from dotseg.core.files import write_json
from dotseg.datamodules.splits import sample_subset
from dotseg.datamodules.volumes.dataset import ScanSet
from dotseg.inference.volumes.network import read_plan
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.report.artifacts import save_figures
from dotseg.launch.report.tracking import open_wandb_run
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.budget import TimeBudget
from dotseg.launch.train.volumes.baseline import Baseline
from dotseg.launch.train.volumes.calibration import fit_calibration
from dotseg.launch.train.volumes.figures import draw_figures
from dotseg.launch.train.volumes.fitting import RoundRunner
from dotseg.launch.train.volumes.recipe import TrainingRecipe, build_training_recipe
from dotseg.launch.train.volumes.rounds import TrainingRound, get_network_directories, plan_rounds
from dotseg.launch.train.volumes.scores import (
    compute_organ_agreement,
    compute_validation_scores,
    summarise_annotations,
    write_evaluations,
)
from dotseg.launch.train.volumes.timing import TimeEstimates
from dotseg.launch.train.volumes.validation import HELD_OUT_MASK_DIRECTORY, Fold, ModelEvaluation, Validator
from dotseg.launch.train.volumes.warm_start import PretrainedVolumeModel, collect_training_digests

_REFERENCE_SCAN_COUNT = 20
_RESERVED_SCAN_COUNT = 10  # of those, which a time budget reserves time for
_MAX_VALIDATION_TIME_FRACTION = 0.25


def train_model_stage(
    stage: Stage,
    scans: ScanSet,
    config: VolumeConfig,
    pretrained: PretrainedVolumeModel | None,
    budget: TimeBudget,
    estimates: TimeEstimates,
    extra_tags: Mapping[str, int | None],
) -> dict[str, Any]:
    """Train a volume model into `stage`, and return the stage's result. Finished rounds are not repeated.

    Args:
        extra_tags: Added to the tags of the W&B run.
    """
    recipe = _prepare_recipe(stage, scans, config, pretrained)
    data = recipe.data
    rounds = plan_rounds(stage, recipe, config, pretrained.pretraining_cases if pretrained else ())
    # Without held-out scans, the points that fine-tuning has memorised would always favour the fine-tuned model.
    data.withholds_points = bool(pretrained) and not (scans.from_masks or any(round_.held_out for round_ in rounds))
    data.setup()
    validator = Validator(data, config.hardware, estimates.scan_s)
    baseline = None
    if pretrained:
        baseline_deadline = budget.compute_deadline(_MAX_VALIDATION_TIME_FRACTION / 2)
        baseline = Baseline.from_pretrained(pretrained, rounds, validator, baseline_deadline)

    stride = None if scans.from_masks else scans.cases[0].read_grid().stride_uv[0]
    tags = {"network": config.network, "labels": data.supervision, "stride": stride, **extra_tags}
    deadline = _compute_training_deadline(budget, estimates, rounds)
    runner = RoundRunner(rounds, recipe, config, pretrained, tags, deadline, estimates.scan_s)
    intermediate_steps = sum(runner.run_intermediate_round(index)["steps"] for index in range(len(rounds) - 1))
    with open_wandb_run(stage.directory, "model", config, **tags) as tracker:
        result = runner.fit_round(len(rounds) - 1, tracker)
        result["steps"] += intermediate_steps
        evaluation = _evaluate_model(validator, rounds, baseline, budget, saves_masks=bool(config.folds))
        training_cases = scans.get_training_cases(set.intersection(*(set(round_.held_out) for round_ in rounds)))
        if baseline:
            result["fine_tuning"] = baseline.compare_with_fine_tuned(evaluation, scans.classes)
            if result["fine_tuning"]["delivered"] == "pretrained":
                evaluation = baseline.restore_model(rounds)
                training_cases = []
        evaluation = _add_reference_scans(validator, rounds, evaluation, budget)
        calibration = fit_calibration(scans, evaluation, collect_training_digests(training_cases, pretrained))
        write_json(stage.directory / VOLUME_CALIBRATION_FILE, calibration.model_dump(), indent=None)
        if evaluation.held_out:
            result["validation"] = compute_validation_scores(evaluation.held_out, data.plan)
            write_evaluations(stage.directory / "held_out.csv", evaluation.held_out, data.plan)
        save_figures(stage.directory, draw_figures(data, evaluation.held_out, tracker))
        tracker.log_scores(result)

    if evaluation.held_out:
        result["per_organ"] = compute_organ_agreement(evaluation.held_out, scans, calibration.corrections)
    corrections_by_class = zip(scans.classes, calibration.corrections, strict=True)
    return result | {
        "planned_steps": recipe.steps * len(rounds),
        "scans": len(scans.cases),
        "per_scan": summarise_annotations(scans),
        "supervision": data.supervision,
        "went_on": pretrained is not None,
        "held_out": [scan.name for scan in evaluation.held_out],
        "validates_delivered_model": True,
        "failures": {str(number): fitted.failure for number, fitted in corrections_by_class if fitted.failure},
    }


def _prepare_recipe(
    stage: Stage, scans: ScanSet, config: VolumeConfig, pretrained: PretrainedVolumeModel | None
) -> TrainingRecipe:
    """Build the recipe, and store its plan."""
    # A run that resumes on another device type keeps its checkpoint's plan.
    stored_plan = read_plan(stage.directory) if (stage.directory / PLAN_FILE).exists() else None
    recipe = build_training_recipe(scans, config, pretrained, stage.scratch_directory, stored_plan)
    write_json(stage.directory / PLAN_FILE, recipe.data.plan.model_dump())
    return recipe


def _compute_training_deadline(
    budget: TimeBudget, estimates: TimeEstimates, rounds: Sequence[TrainingRound]
) -> float | None:
    """Reserve the time to validate all held-out scans, within a fraction of the budget, and at least one scan."""
    end_time = budget.end_time
    if end_time is None:
        return None
    scan_count = max(sum(len(training_round.held_out) for training_round in rounds), _RESERVED_SCAN_COUNT)
    validation_s = min(scan_count * estimates.scan_s, _MAX_VALIDATION_TIME_FRACTION * (end_time - time.time()))
    return end_time - max(validation_s, estimates.max_scan_s)


def _evaluate_model(
    validator: Validator,
    rounds: Sequence[TrainingRound],
    baseline: Baseline | None,
    budget: TimeBudget,
    saves_masks: bool,
) -> ModelEvaluation:
    """Evaluate each network on its fold or, without held-out scans, the model on the scans that scored `baseline`."""
    folds = [Fold(training_round.held_out, [training_round.stage.directory]) for training_round in rounds]
    mask_directory = rounds[-1].stage.directory / HELD_OUT_MASK_DIRECTORY if saves_masks else None
    evaluation = validator.fit_and_evaluate_folds(folds, budget.end_time, mask_directory)
    if evaluation.held_out or not baseline:
        return evaluation
    names = {scan.name for scan in baseline.evaluation.training}
    fold = Fold([case for case in validator.data.scans.cases if case.name in names], get_network_directories(rounds))
    title = "Scoring the fine-tuned model"
    return evaluation._replace(
        training=validator.evaluate_folds([fold], evaluation.corrections, budget.end_time, title)
    )


def _add_reference_scans(
    validator: Validator, rounds: Sequence[TrainingRound], evaluation: ModelEvaluation, budget: TimeBudget
) -> ModelEvaluation:
    """Evaluate further scans while time remains, since the out-of-distribution flags need more than validation has."""
    names = {scan.name for scan in (*evaluation.held_out, *evaluation.training)}
    other_cases = [case for case in validator.data.scans.cases if case.name not in names]
    fold = Fold(sample_subset(other_cases, max(_REFERENCE_SCAN_COUNT - len(names), 0)), get_network_directories(rounds))
    title = "Computing reference statistics"
    others = validator.evaluate_folds(
        [fold], evaluation.corrections, budget.end_time, title, min_count=0 if names else 1
    )
    return evaluation._replace(training=[*evaluation.training, *others])
