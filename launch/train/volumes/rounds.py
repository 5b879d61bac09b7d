"""Planning the training rounds of a volume model: one per network.

Each network trains without a fold of scans, and is validated on that fold. Those same weights are delivered, so that
scores, bias corrections and intervals describe the model that predicts.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from dotseg.datamodules.volumes.cases import Case
from dotseg.datamodules.volumes.dataset import ScanSet
from dotseg.inference.volumes.network import get_member_directories
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.volumes.recipe import TrainingRecipe
from dotseg.postprocess.volumes.correction import MIN_SCAN_COUNT

_PAPER_VALIDATION_FRACTION = 0.1
_VALIDATION_FRACTION_RANGE = (1 / 6, 1 / 4)


@dataclass(frozen=True)
class TrainingRound:
    """One call of the trainer.

    Attributes:
        stage: Receives the weights.
        title: Completes "Training ..." in the progress meter.
        network_index: The ensemble member that it trains, from 0.
        held_out: The validation scans.
    """

    stage: Stage
    title: str
    network_index: int
    held_out: Sequence[Case]


def plan_rounds(
    stage: Stage, recipe: TrainingRecipe, config: VolumeConfig, pretraining_cases: Collection[Case]
) -> list[TrainingRound]:
    """Return the rounds in execution order. The last one trains into `stage` itself.

    Args:
        pretraining_cases: Scans that the pretrained model may have trained on, which are never held out.
    """
    directories = get_member_directories(stage.directory, recipe.data.plan)[::-1]
    folds = _select_held_out_folds(recipe.data.scans, len(directories), config, pretraining_cases)
    rounds = []
    for number, (directory, cases) in enumerate(zip(directories, folds, strict=True), 1):
        network = f"network {number} of {len(directories)}" if len(directories) > 1 else "the model"
        scans = f"without {len(cases)} held-out scans" if cases else "on all scans"
        rounds.append(TrainingRound(Stage(directory), f"{network} {scans}", len(directories) - number, cases))
    return rounds


def get_network_directories(rounds: Sequence[TrainingRound]) -> list[Path]:
    """Return the directories of the rounds' weights, in the order of the ensemble."""
    return [training_round.stage.directory for training_round in reversed(rounds)]


def _select_held_out_folds(
    scans: ScanSet, network_count: int, config: VolumeConfig, pretraining_cases: Collection[Case]
) -> list[list[Case]]:
    """Return disjoint folds, so that an ensemble learns from every scan. A fold is empty if no scan is eligible."""
    if config.folds:
        return scans.make_folds(config.folds, pretraining_cases)
    fraction = _choose_validation_fraction(len(scans.cases), len(pretraining_cases), config)
    folds: list[list[Case]] = []
    ineligible_cases = set(pretraining_cases)
    for _ in range(network_count):
        folds.append(scans.split_cases(fraction, config.seed, ineligible_cases)[1])
        ineligible_cases.update(folds[-1])
    return folds


def _choose_validation_fraction(scan_count: int, pretraining_count: int, config: VolumeConfig) -> float:
    """Hold out a sixth of the new scans, or up to a quarter where that yields the three that an interval needs."""
    if config.validation_share is not None:
        return config.validation_share
    if config.network == "paper":
        return _PAPER_VALIDATION_FRACTION
    min_fraction, max_fraction = _VALIDATION_FRACTION_RANGE
    new_count = scan_count - pretraining_count
    return min(max(MIN_SCAN_COUNT, min_fraction * new_count), max_fraction * new_count) / scan_count
