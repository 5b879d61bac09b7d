"""The Lightning callback that schedules training by steps or by time: stopping, validation and checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from dotseg.core.errors import DotsegError
from dotseg.core.progress import ProgressReporter
from dotseg.launch.config.base import RunConfig

CHECK_EVERY_STEPS = 10  # reading the loss synchronises the host with the GPU
_VALIDATION_COUNT = 4  # per training, the last at its end
UNLIMITED_STEPS = 2**31 - 1


class ScheduleCallback(pl.Callback):
    """Advances progress from 0 to 1 over `steps` or until `deadline`, whichever comes first, and then stops training.

    Args:
        title: Names the training in the progress meter and in errors.
        deadline: A `time.time()` timestamp.

    Attributes:
        curves: (step, value) pairs by metric name.
        throughput: `steps_per_second` and `timed_seconds`; empty until the second periodic check.
    """

    def __init__(
        self, title: str, steps: int | None, deadline: float | None, config: RunConfig, checkpoint_path: Path
    ) -> None:
        self.title = title
        self.steps = steps
        self.deadline = deadline
        self.seed = config.seed
        self.checkpoint_seconds = config.hardware.checkpoint_seconds
        self.checkpoint_path = checkpoint_path
        self.progress = 0.0
        self.time_progress = 0.0  # the fraction of the time budget that had elapsed after the last step
        self.progress_meter: ProgressReporter | None = None
        self.first_check: tuple[int, float] | None = None  # the step and time of the first check
        self.throughput: dict[str, float] = {}
        self.curves: dict[str, list[tuple[int, float]]] = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the progress and the curves, for a checkpoint."""
        return {"progress": self.progress, "by_time": self.time_progress, "curves": self.curves}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the progress and the curves from a checkpoint."""
        self.progress = state_dict["progress"]
        self.curves = state_dict["curves"]
        self.time_progress = state_dict["by_time"]

    def get_progress(self, step: int) -> float:
        """Return the completed fraction of the schedule at `step`."""
        return max(step / self.steps if self.steps else 0.0, self.time_progress)

    def setup(self, trainer: pl.Trainer, pl_module: Any, stage: str) -> None:
        """Drive the module's learning rate by this schedule, and save the SIGTERM handler that Lightning replaces."""
        pl_module.get_progress = self.get_progress
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.start_time = self.last_checkpoint_time = time.time()
        self.initial_progress = self.progress
        if threading.current_thread() is threading.main_thread():
            # Lightning's handler would end the command with status 0, and desynchronise the ranks.
            signal.signal(signal.SIGTERM, self.sigterm_handler)
        if trainer.is_global_zero:
            self.progress_meter = ProgressReporter(self.title)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        # Seeding each step makes a resumed run draw the same random numbers as an uninterrupted one.
        sequence = np.random.SeedSequence([self.seed, trainer.global_step, trainer.global_rank])
        torch.manual_seed(int(sequence.generate_state(1)[0]))
        if (trainer.global_step + 1) % CHECK_EVERY_STEPS == 0:  # logging synchronises the host with the GPU
            pl_module.log("lr", trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        if self.deadline is not None:
            # Rank 0's clock is broadcast, or the ranks' learning rates, and so their weights, would diverge.
            elapsed_fraction = (time.time() - self.start_time) / max(self.deadline - self.start_time, 1e-3)
            self.time_progress = trainer.strategy.broadcast(self.initial_progress + elapsed_fraction)
        previous_progress = self.progress
        self.progress = self.get_progress(trainer.global_step)
        trainer.should_stop |= self.progress >= 1
        # Lightning's own intervals are in steps or in each rank's time, and neither is a fraction of this schedule.
        validation_is_due = int(previous_progress * _VALIDATION_COUNT) < int(self.progress * _VALIDATION_COUNT)
        trainer.val_check_batch = 1 if validation_is_due else UNLIMITED_STEPS
        if trainer.should_stop or trainer.global_step % CHECK_EVERY_STEPS == 0:
            self._run_periodic_check(trainer, pl_module, float(outputs["loss"]))

    def _run_periodic_check(self, trainer: pl.Trainer, module: Any, loss: float) -> None:
        """Detect divergence, record metrics, report progress, and save a checkpoint if one is due."""
        checkpoint_age_s = time.time() - self.last_checkpoint_time
        checkpoint_is_due = trainer.strategy.broadcast(checkpoint_age_s > self.checkpoint_seconds)
        weights_will_be_saved = checkpoint_is_due or trainer.should_stop
        self._check_divergence(trainer, loss, module.state_dict().values() if weights_will_be_saved else ())
        self._record_metrics(trainer, is_validation=False)
        self._update_throughput(trainer.global_step)
        if self.progress_meter:
            self.progress_meter.update(min(self.progress, 1), f"(step {trainer.global_step}, loss {loss:.3f})")
        if checkpoint_is_due and not trainer.should_stop:
            trainer.save_checkpoint(self.checkpoint_path, weights_only=False)
            self.last_checkpoint_time = time.time()

    def _check_divergence(self, trainer: pl.Trainer, loss: float, weights: Iterable[torch.Tensor]) -> None:
        is_finite = math.isfinite(loss) and all(tensor.isfinite().all() for tensor in weights)
        if trainer.strategy.reduce_boolean_decision(is_finite):
            return
        message = f"{self.title}: diverged by step {trainer.global_step}; lower the learning rate"
        if self.checkpoint_path.exists():
            message += f". The last good checkpoint is {self.checkpoint_path}"
        raise DotsegError(message)

    def _update_throughput(self, step: int) -> None:
        """Measure from the first check, which excludes start-up costs."""
        if self.first_check is None:
            self.first_check = step, time.time()
            return
        first_step, first_time = self.first_check
        seconds = time.time() - first_time
        self.throughput = {"steps_per_second": (step - first_step) / seconds, "timed_seconds": seconds}

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._record_metrics(trainer, is_validation=True)

    def _record_metrics(self, trainer: pl.Trainer, is_validation: bool) -> None:
        for name, value in trainer.callback_metrics.items():
            if name.startswith("validation/") == is_validation:
                self.curves.setdefault(name, []).append((trainer.global_step, float(value)))

    def on_train_end(self, *_: Any) -> None:
        if self.progress_meter:
            self.progress_meter.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
