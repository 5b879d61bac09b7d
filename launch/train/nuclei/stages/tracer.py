"""The stage of the default labeller: self-training of the tracer."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from dotseg.core.hardware import Hardware
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.modules.tracer import TracerDataModule
from dotseg.inference.nuclei.labellers import measure_click_offset, predict_pseudo_labels
from dotseg.inference.weights import load_weights
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.report.tracking import open_wandb_run
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.budget import compute_partial_deadline
from dotseg.launch.train.nuclei.warm_start import WarmStart
from dotseg.launch.train.trainer import fit_module
from dotseg.launch.train.user_files import run_stage
from dotseg.lightning_modules.nuclei.tracer import TracerModule

_MINUTES_PER_ROUND = 1.5  # of the whole budget; with less, tracing between rounds would leave no time to train
_CLICKS_PER_FULL_ROUND = 3000
_MIN_FINE_TUNING_STEP_FRACTION = 0.04
_FINE_TUNING_LR_FACTOR = 0.4
_CPU_HARDWARE = Hardware(accelerator="cpu")


def train_tracer(
    stage: Stage, images: ImageSet, config: NucleiConfig, deadline: float | None, warm_start: WarmStart
) -> dict[str, Any]:
    """Train the tracer on synthetic nuclei and then, in later rounds, on its own pseudo-labels too.

    Returns:
        The last round's result of `fit_module`, with `rounds`, `learning_rate` and the tracer statistics as `survey`.
    """
    settings = config.tracer
    synthetic_data = TracerDataModule(
        images,
        radius_px=settings.radius_px,
        batch_size=settings.batch_size,
        validation_share=0,  # a labeller is applied only to its training images
        seed=config.seed,
        cache=stage.scratch_directory,
    )
    round_count, steps = _compute_rounds_and_steps(images, config, warm_start)
    learning_rate = settings.learning_rate * (_FINE_TUNING_LR_FACTOR if warm_start.tracer else 1)
    intermediate_stages = [Stage(stage.scratch_directory / f"round-{number}") for number in range(1, round_count)]

    def build_module(weights: Path | bytes | None) -> TracerModule:
        module = TracerModule(learning_rate)
        return load_weights(module, weights, _CPU_HARDWARE).train() if weights else module

    def train_round(round_index: int, round_stage: Stage) -> dict[str, Any]:
        initial_weights = intermediate_stages[round_index - 1].directory if round_index else warm_start.tracer
        data = synthetic_data
        if initial_weights:
            pseudo_labels = predict_pseudo_labels(initial_weights, synthetic_data.clicked, config.hardware)
            data = synthetic_data.with_traced(pseudo_labels, config.seed + round_index)
        round_number = round_index + 1
        with open_wandb_run(stage.directory, "labeller", config, labels=config.labeller, round=round_number) as tracker:
            return fit_module(
                partial(build_module, initial_weights),
                data,
                steps=steps,
                extend_to_deadline=False,  # longer training overfits the synthetic nuclei
                deadline=compute_partial_deadline(deadline, 1 / (round_count - round_index)),
                stage=round_stage,
                config=config,
                tracker=tracker,
                title=f"Training the labeller, round {round_number} of {round_count},",
            )

    for round_index, round_stage in enumerate(intermediate_stages):
        run_stage(round_stage, "round", partial(train_round, round_index))
    result = train_round(round_count - 1, stage)
    statistics = measure_tracer_statistics(stage.directory, synthetic_data, config.hardware)
    return result | {"rounds": round_count, "learning_rate": learning_rate, "survey": statistics}


def _compute_rounds_and_steps(images: ImageSet, config: NucleiConfig, warm_start: WarmStart) -> tuple[int, int]:
    """Return the number of rounds and the steps of each. Fine-tuning takes one round, scaled by the new clicks."""
    settings = config.tracer
    if warm_start.tracer:
        new_click_count = sum(images.new_sample_counts.values())
        step_fraction = min(max(new_click_count / _CLICKS_PER_FULL_ROUND, _MIN_FINE_TUNING_STEP_FRACTION), 1)
        return 1, math.ceil(step_fraction * settings.steps)
    max_rounds = math.ceil(config.minutes / _MINUTES_PER_ROUND) if config.minutes else settings.rounds
    return min(settings.rounds, max_rounds), settings.steps


def measure_tracer_statistics(directory: Path, data: TracerDataModule, hardware: Hardware) -> dict[str, Any]:
    """Measure the nucleus size and, with the tracer in `directory`, the clicks' median `offset` from the centres."""
    click_offset = measure_click_offset(directory, data.clicked, hardware)
    return data.nucleus_size.model_dump() | {"offset": click_offset}
