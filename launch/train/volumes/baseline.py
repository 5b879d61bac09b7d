"""The pretrained model as the baseline of fine-tuning: it is scored first, and delivered if it stays the better."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dotseg.core.file_names import WEIGHTS_FILE
from dotseg.core.files import write_bytes
from dotseg.datamodules.splits import sample_subset
from dotseg.launch.train.volumes.rounds import TrainingRound
from dotseg.launch.train.volumes.scores import compute_mean_dice
from dotseg.launch.train.volumes.validation import HELD_OUT_MASK_DIRECTORY, Fold, ModelEvaluation, Validator
from dotseg.launch.train.volumes.warm_start import PretrainedVolumeModel

log = logging.getLogger("dotseg")
_MAX_TRAINING_SCAN_COUNT = 20


@dataclass(frozen=True)
class Baseline:
    """The pretrained model, adapted to the run's classes, with its evaluations.

    Attributes:
        directories: Of the network that each round starts from.
        evaluation: With its own post-processing, on the held-out scans or, if there are none, on training scans.
        has_all_classes: Whether it can be delivered in place of the fine-tuned model.
    """

    directories: Sequence[Path]
    evaluation: ModelEvaluation
    has_all_classes: bool

    @classmethod
    def from_pretrained(
        cls,
        pretrained: PretrainedVolumeModel,
        rounds: Sequence[TrainingRound],
        validator: Validator,
        deadline: float | None,
    ) -> Self:
        """Evaluate each starting network on its round's fold, as the fine-tuned network will be."""
        plan = validator.data.plan
        directories = [rounds[-1].stage.scratch_directory / f"pretrained-{index}" for index in range(len(rounds))]
        for training_round, directory in zip(rounds, directories, strict=True):
            pretrained.write_adapted_weights(directory, plan, training_round.network_index)
        folds = [Fold(round_.held_out, [directory]) for round_, directory in zip(rounds, directories, strict=True)]
        is_held_out = any(fold.cases for fold in folds)
        if not is_held_out:
            cases = [case for case, volumes_ml in validator.data.scans.volumes_ml_by_case.items() if volumes_ml]
            cases = [case for case in cases if case not in pretrained.pretraining_cases] or cases
            folds = [Fold(sample_subset(cases, _MAX_TRAINING_SCAN_COUNT), directories[::-1])]
        corrections = pretrained.adapt_corrections(plan)
        evaluations = validator.evaluate_folds(folds, corrections, deadline, "Scoring the pretrained model")
        log.info("Before fine-tuning: Dice %.3f", compute_mean_dice(evaluations, plan.classes))
        held_out, training = (evaluations, []) if is_held_out else ([], evaluations)
        return cls(directories, ModelEvaluation(corrections, held_out, training), pretrained.has_classes(plan))

    def compare_with_fine_tuned(self, fine_tuned: ModelEvaluation, classes: Sequence[int]) -> dict[str, Any]:
        """Return both models' Dice on the scans that both were evaluated on, and which model to deliver."""
        scans_by_model = [model.held_out or model.training for model in (self.evaluation, fine_tuned)]
        names = set.intersection(*({scan.name for scan in scans} for scans in scans_by_model))
        before, after = (
            compute_mean_dice([scan for scan in scans if scan.name in names], classes) for scans in scans_by_model
        )
        return {
            "before": before,
            "after": after,
            "scans": len(names),
            "held_out": bool(fine_tuned.held_out),
            "delivered": "pretrained" if self.has_all_classes and before > after else "fine-tuned",
        }

    def restore_model(self, rounds: Sequence[TrainingRound]) -> ModelEvaluation:
        """Replace each round's fine-tuned weights by those that it started from, and return their evaluation."""
        for directory, training_round in zip(self.directories, rounds, strict=True):
            write_bytes(training_round.stage.directory / WEIGHTS_FILE, (directory / WEIGHTS_FILE).read_bytes())
        shutil.rmtree(rounds[-1].stage.directory / HELD_OUT_MASK_DIRECTORY, ignore_errors=True)  # the fine-tuned masks
        return self.evaluation
