"""Training the networks of a volume model, one round after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.report.tracking import Tracker, open_wandb_run
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.budget import compute_partial_deadline, compute_remaining_seconds
from dotseg.launch.train.trainer import fit_module
from dotseg.launch.train.user_files import run_stage
from dotseg.launch.train.volumes.recipe import TrainingRecipe
from dotseg.launch.train.volumes.rounds import TrainingRound
from dotseg.launch.train.volumes.warm_start import PretrainedVolumeModel
from dotseg.lightning_modules.volumes.segmenters import DefaultSegmenter, PaperSegmenter

_CURVE_TIME_FRACTION = 0.01  # of a round's time, for each point of its validation curve


@dataclass(frozen=True)
class RoundRunner:
    """Trains the rounds of one stage, by index.

    Attributes:
        tags: Of the W&B run.
        deadline: Of all rounds, which share the time equally.
        scan_s: The estimated time to validate one scan, or 0 without a deadline.
    """

    rounds: Sequence[TrainingRound]
    recipe: TrainingRecipe
    config: VolumeConfig
    pretrained: PretrainedVolumeModel | None
    tags: dict[str, Any]
    deadline: float | None
    scan_s: float

    def run_intermediate_round(self, index: int) -> dict[str, Any]:
        """Train a round other than the last in a stage of its own, unless it has finished."""

        def train(_: Stage) -> dict[str, Any]:
            model_directory = self.rounds[-1].stage.directory
            with open_wandb_run(model_directory, "trial", self.config, **self.tags, round=index + 1) as tracker:
                return self.fit_round(index, tracker)

        return run_stage(self.rounds[index].stage, "network", train)

    def fit_round(self, index: int, tracker: Tracker) -> dict[str, Any]:
        """Train from the pretrained model or from scratch, and return the result of `fit_module`."""
        training_round = self.rounds[index]
        deadline = compute_partial_deadline(self.deadline, 1 / (len(self.rounds) - index))
        curve_scan_count = len(training_round.held_out)
        if self.scan_s:
            curve_s = _CURVE_TIME_FRACTION * max(compute_remaining_seconds(deadline), 0)
            curve_scan_count = int(curve_s / self.scan_s)
        data = self.recipe.data.copy_with_held_out(training_round.held_out, self.config.seed + index, curve_scan_count)

        def build_module() -> DefaultSegmenter | PaperSegmenter:
            torch.manual_seed(self.config.seed + index)
            module = self.recipe.build_module(len(data.training))
            if self.pretrained:
                self.pretrained.initialise_weights(module, training_round.network_index)
            return module

        return fit_module(
            build_module,
            data,
            steps=self.recipe.steps,
            extend_to_deadline=self.recipe.extend_to_deadline,
            deadline=deadline,
            stage=training_round.stage,
            config=self.config,
            tracker=tracker,
            title=f"Training {training_round.title},",
            loss=self.config.loss,
        )
