"""The base LightningModule: the training step, learning-rate schedule and gradient clipping, under any Trainer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from dotseg.core.errors import DotsegError
from dotseg.lightning_modules.cuda_graphs import GraphedFunction
from dotseg.lightning_modules.muon import MuonAdamW

_WARMUP_FRACTION = 0.03
Losses = dict[str, Tensor]


class ScheduledModule(pl.LightningModule):
    """A model whose learning-rate schedule spans the Trainer's `max_steps`, or else its `max_epochs`.

    A subclass implements `compute_losses` and `create_optimizer`.

    Attributes:
        max_gradient_norm: The clipping threshold, unless the Trainer has a `gradient_clip_val`.
        has_unused_parameters: Whether DDP needs `find_unused_parameters`.
        supports_cuda_graphs: Whether `compute_losses` has static shapes and no host synchronisation.
        get_progress: Maps a step to the completed fraction of training. A caller with a time budget sets it.
    """

    max_gradient_norm: float | None = None
    has_unused_parameters = False
    supports_cuda_graphs = False
    get_progress: Callable[[int], float] | None = None
    _graphed_step: GraphedFunction[tuple[Losses, dict[Tensor, Tensor]]] | None = None

    def compute_losses(self, batch: Any) -> Losses:
        """Compute the scalar `loss` that is minimised, and any terms to log beside it."""
        raise NotImplementedError

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create the optimiser, at the base learning rate."""
        raise NotImplementedError

    def get_lr_factor(self, progress: float) -> float:
        """Return the multiplier of the base learning rate at `progress` in [0, 1]: linear warm-up, then decay."""
        return float(np.interp(progress, [0, _WARMUP_FRACTION, 1], [0.05, 1, 0]))

    def save_init_arguments(self, **arguments: Any) -> None:
        """Store the constructor's arguments. They must be plain values, for checkpoints to load with `weights_only`."""
        self.save_hyperparameters(arguments)

    def enable_cuda_graphs(self) -> None:
        """Replay each training step as CUDA graphs. Requires one GPU and no gradient accumulation."""
        self._graphed_step = GraphedFunction(self._compute_losses_and_gradients)

    def training_step(self, batch: Any) -> Tensor:
        """Log the terms of `compute_losses`, and return `loss`."""
        if self._graphed_step is None:
            losses = self.compute_losses(batch)
        else:
            losses, self._gradients = self._graphed_step(batch)
        self.log_dict(losses, batch_size=1)  # logged per step, so the batch size weights nothing
        return losses["loss"]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Backpropagate `loss`, or assign the gradients that the CUDA graph has computed."""
        if self._graphed_step is None:
            super().backward(loss, *args, **kwargs)
            return
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient

    def _compute_losses_and_gradients(self, batch: Any) -> tuple[Losses, dict[Tensor, Tensor]]:
        self.zero_grad()
        losses = self.compute_losses(batch)
        losses["loss"].backward()
        gradients: dict[Tensor, Tensor] = {
            parameter: parameter.grad for parameter in self.parameters() if parameter.grad is not None
        }
        return {name: value.detach() for name, value in losses.items()}, gradients

    def on_train_end(self) -> None:
        self._graphed_step = None  # releases the graph's memory pool
        self._gradients = {}

    def configure_optimizers(self) -> Any:
        """Return the optimiser and its per-step schedule."""
        optimizer = self.create_optimizer()
        if self._graphed_step is not None and isinstance(optimizer, MuonAdamW):
            optimizer.enable_cuda_graph()
        get_progress = self.get_progress or self._create_step_progress_fn()
        scheduler = LambdaLR(optimizer, lambda step: self.get_lr_factor(min(get_progress(step), 1)))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _create_step_progress_fn(self) -> Callable[[int], float]:
        trainer = self.trainer
        steps = trainer.max_steps if trainer.max_epochs in (None, -1) else trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise DotsegError("the learning-rate schedule needs the length of training; give max_steps or max_epochs")
        return lambda step: step / steps

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip at the Trainer's `gradient_clip_val`, or else at `max_gradient_norm`."""
        limit = self.max_gradient_norm if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, limit, gradient_clip_algorithm)
