"""The LightningModules for organ segmentation: the default recipe, and that of Silvestri and Antiga."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dotseg.core.volumes.plan import Plan
from dotseg.lightning_modules.custom_loss import CustomLoss
from dotseg.lightning_modules.global_batch import gather_batch
from dotseg.lightning_modules.muon import MuonAdamW
from dotseg.lightning_modules.scheduled import ScheduledModule
from dotseg.lightning_modules.volumes import losses
from dotseg.lightning_modules.volumes.inference import map_to_class_numbers, predict_segmentation, segment_volume
from dotseg.lightning_modules.volumes.networks import Segmenter
from dotseg.lightning_modules.volumes.settings import PaperNetworkSettings
from dotseg.postprocess.volumes.correction import Correction
from dotseg.postprocess.volumes.point_scores import compute_confusion_matrix, compute_point_dice

_MAX_BATCH_NORM_MOMENTUM = 0.1


class _BaseSegmenterModule(Segmenter, ScheduledModule):
    """The network that a plan describes, with the loss for its type of supervision.

    A training batch has tensors:

    - `image`: (B, sequences, X, Y, Z) normalised intensities at the plan's spacing.
    - `target`: 0 for background, i + 1 for the plan's class i, and -1 for unlabelled. It is (B, N) with `points`,
      and otherwise (B, x, y, z) on the network's output cells.
    - `points`, for point supervision: (B, N, 3) patch coordinates in [-1, 1].
    - `filled_target` and `filled_weight`, optionally: (B, x, y, z) labels on the output cells, and their confidence.

    A validation or prediction batch is one whole scan, as NumPy arrays:

    - `image`: (sequences, X, Y, Z), preprocessed likewise.
    - `target`, for validation: a 3-D array over the same physical extent, coded as above.
    - `name`, `shape` and `as_stored`, for prediction: the scan's name, the shape of its cropped voxel grid, and a
      function from labels of that shape to the scan's stored shape and axis order.

    Attributes:
        corrections: The post-processing that `predict_step` applies to each class. The default is none.
    """

    custom_loss: CustomLoss | None = None
    _point_capacity = 0

    def __init__(self, plan: Plan | dict[str, Any], supervision: str) -> None:
        super().__init__(Plan.model_validate(plan))
        is_paper_baseline = supervision == "masks" and self.plan.network == "paper"
        self.uses_paper_loss = is_paper_baseline or supervision.endswith("padding")
        self.corrections = [Correction()] * len(self.plan.classes)
        self.supports_cuda_graphs = not self.plan.architecture

    def on_after_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        """Pad the grid points to a fixed count if CUDA graphs are enabled, since they need static shapes."""
        if "points" not in batch or self._graphed_step is None:
            return batch
        point_count = batch["points"].shape[1]
        if point_count > self._point_capacity:
            self._point_capacity = 2 * point_count
        padding = self._point_capacity - point_count
        points = functional.pad(batch["points"], (0, 0, 0, padding), value=-1)
        target = functional.pad(batch["target"], (0, padding), value=-1)  # -1 is excluded from the loss
        return batch | {"points": points, "target": target}

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Compute the loss on the target, plus that on the filled masks if the batch has them."""
        cell_logits = self(batch["image"])
        logits = losses.sample_logits(cell_logits, batch["points"]) if "points" in batch else cell_logits.flatten(2)
        target = batch["target"].flatten(1).long()
        if self.custom_loss:
            loss = self.custom_loss(losses.prepend_background_logit(logits), target)
        else:
            loss = self._compute_default_loss(logits, target)
        if "filled_target" in batch:
            filled_target = batch["filled_target"].flatten(1).long()
            loss = loss + self._compute_default_loss(
                cell_logits.flatten(2), filled_target, batch["filled_weight"].flatten(1)
            )
        return {"loss": loss}

    def _compute_default_loss(self, logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Compute the Dice loss, plus cross-entropy unless the paper's loss is used."""
        logits, target = gather_batch(logits), gather_batch(target, padding_value=-1)  # Dice couples the samples
        weight = None if weight is None else gather_batch(weight)
        loss = losses.compute_dice_loss(logits, target, self.uses_paper_loss, weight)
        return loss if self.uses_paper_loss else loss + losses.compute_cross_entropy(logits, target, weight)

    def on_validation_epoch_start(self) -> None:
        """Reset the confusion matrices."""
        self.confusion_matrices: list[np.ndarray] = []

    def validation_step(self, batch: dict[str, Any]) -> None:
        """Segment one scan, and compare it with the target's labelled voxels."""
        labels = segment_volume(self, batch["image"], batch["target"].shape).labels
        self.confusion_matrices.append(compute_confusion_matrix(batch["target"], labels, len(self.plan.classes)))

    def on_validation_epoch_end(self) -> None:
        """Log `validation/dice`, if it is defined."""
        scores = compute_point_dice(self.confusion_matrices, self.plan.classes) if self.confusion_matrices else {}
        if "dice" in scores:
            self.log("validation/dice", scores["dice"])

    def predict_step(self, batch: dict[str, Any]) -> tuple[str, np.ndarray]:
        """Return the scan's name, and its class numbers in its stored shape and axis order."""
        labels = predict_segmentation(self, batch["image"], batch["shape"], self.corrections).labels
        return batch["name"], batch["as_stored"](map_to_class_numbers(labels, self.plan))


class DefaultSegmenter(_BaseSegmenterModule):
    """A residual 3-D U-Net, trained with Muon and AdamW. The base class documents the batch keys.

    Args:
        plan: The datamodule's `plan`: the architecture, spacing in millimetres, patch size and classes.
        supervision: The datamodule's `supervision`: "points", "filled", "fixed-padding", "random-padding" or "masks".
        learning_rate: The peak of the schedule.
    """

    max_gradient_norm = 2.0

    def __init__(self, plan: Plan | dict[str, Any], supervision: str = "points", learning_rate: float = 3e-3) -> None:
        super().__init__(plan, supervision)
        self.save_init_arguments(plan=self.plan.model_dump(), supervision=supervision, learning_rate=learning_rate)
        self.learning_rate = learning_rate

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create the optimiser, at the peak learning rate."""
        return MuonAdamW(self, self.learning_rate, weight_decay=0.05)

    def on_train_batch_start(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        """Average the batch norms' statistics over more batches as the learning rate decays.

        At the default momentum, the final statistics would be those of the last few patches. A CUDA graph keeps
        the momentum of the step that it captured, and a user's network keeps its own.
        """
        if self.plan.architecture:
            return
        lr_factor = self.trainer.optimizers[0].param_groups[0]["lr"] / self.learning_rate
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm3d):
                module.momentum = min(lr_factor, _MAX_BATCH_NORM_MOMENTUM)


class PaperSegmenter(_BaseSegmenterModule):
    """The paper's 3-D U-Net, trained with Adam. The learning rate is halved when the mean loss of an epoch plateaus.

    The base class documents the batch keys.

    Args:
        plan: The `plan` of a datamodule with `network="paper"`.
        supervision: The datamodule's `supervision`: "points", "filled", "fixed-padding", "random-padding" or "masks".
        scans: The number of training scans. The paper's epoch draws one slab from each.
        settings: The `paper` group of settings: the batch size, learning rate and plateau schedule.
    """

    def __init__(
        self,
        plan: Plan | dict[str, Any],
        supervision: str,
        scans: int,
        settings: PaperNetworkSettings | dict[str, Any] | None = None,
    ) -> None:
        super().__init__(plan, supervision)
        self.settings = settings = PaperNetworkSettings.model_validate(settings or {})
        self.save_init_arguments(
            plan=self.plan.model_dump(), supervision=supervision, scans=scans, settings=settings.model_dump()
        )
        self.steps_per_epoch = math.ceil(scans / settings.batch_size)
        self.plateau_state: dict[str, Any] = {"sum": 0.0, "best": math.inf, "waited": 0, "halvings": 0}

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create Adam, at the initial learning rate."""
        return torch.optim.Adam(self.parameters(), self.settings.learning_rate)

    def get_lr_factor(self, progress: float) -> float:
        """Return the multiplier of the learning rate, which depends on the plateaus and not on `progress`."""
        return float(0.5 ** self.plateau_state["halvings"])

    @property
    def has_converged(self) -> bool:
        """Whether the loss has plateaued again after the last allowed halving."""
        return bool(self.plateau_state["halvings"] > self.settings.halvings)

    def on_before_backward(self, loss: Tensor) -> None:
        """Accumulate the loss, and update the schedule after each of the paper's epochs."""
        self.plateau_state["sum"] += loss.detach()
        if (self.global_step + 1) % self.steps_per_epoch == 0:
            loss_sum = float(self.trainer.strategy.reduce(self.plateau_state["sum"]))  # averaged over ranks
            self.update_plateau_state(loss_sum / self.steps_per_epoch)
            self.trainer.should_stop |= self.has_converged

    def update_plateau_state(self, mean_loss: float) -> None:
        """Record an epoch's mean loss, and halve the learning rate after `patience_epochs` without improvement."""
        state = self.plateau_state
        state["sum"] = 0.0
        state["waited"] = 0 if mean_loss < state["best"] else state["waited"] + 1
        state["best"] = min(state["best"], mean_loss)
        if state["waited"] >= self.settings.patience_epochs:
            state["waited"] = 0
            state["halvings"] += 1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the state of the schedule."""
        checkpoint["plateau"] = self.plateau_state | {"sum": float(self.plateau_state["sum"])}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the state of the schedule."""
        self.plateau_state = checkpoint["plateau"]
