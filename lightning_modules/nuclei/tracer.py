"""The tracer as a LightningModule."""

from typing import Any

import torch
from torch import Tensor

from dotseg.core.nuclei.predictions import FoundNuclei
from dotseg.lightning_modules.muon import MuonAdamW
from dotseg.lightning_modules.nuclei.tracer_network import TracerNetwork
from dotseg.lightning_modules.nuclei.tracing import estimate_click_offset, trace_nuclei
from dotseg.lightning_modules.scheduled import ScheduledModule


class TracerModule(TracerNetwork, ScheduledModule):
    """Trains the tracer on the batches of a `TracerDataModule`.

    Args:
        learning_rate: The peak rate of Muon and AdamW.
    """

    supports_cuda_graphs = True

    def __init__(self, learning_rate: float = 4e-3) -> None:
        super().__init__()
        self.save_init_arguments(learning_rate=learning_rate)
        self.learning_rate = learning_rate

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        """Log `validation/loss` on a batch of crops."""
        self.log("validation/loss", self.compute_losses(batch)["loss"], batch_size=len(batch["image"]))

    def predict_step(self, batch: dict[str, Any]) -> tuple[str, FoundNuclei]:
        """Return one image's `name`, and an outline for each of its clicks, in the image's original pixels."""
        image, points_xy, shape_hw = batch["image"], batch["points_xy"], batch["shape_hw"]
        offset = estimate_click_offset(self.trace_outlines, [(image, points_xy)])
        nuclei = trace_nuclei(self.trace_outlines, image, points_xy, batch["classes"], offset, batch["scale"], shape_hw)
        return batch["name"], FoundNuclei.from_instances(nuclei, shape_hw)

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Compute the outline loss.

        Args:
            batch: `image` (B, 4, S, S) uint8; `spread` (B,); and for N clicks per crop, `centres_xy` (B, N, 2) in
                pixels and `inside` (B, N, rays, rings), which is 1, 0, or -1 to exclude.
        """
        logits = self.compute_logits(batch["image"], batch["centres_xy"], batch["spread"])
        return {"loss": self.network.compute_loss(logits, batch["inside"].flatten(0, 1))}

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create Muon with AdamW."""
        return MuonAdamW(self, self.learning_rate, weight_decay=0.05)
