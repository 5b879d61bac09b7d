"""The dense detector as a LightningModule."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotseg.lightning_modules.custom_loss import CustomLoss
from dotseg.lightning_modules.muon import MuonAdamW
from dotseg.lightning_modules.nuclei.dense import DenseDetector
from dotseg.lightning_modules.nuclei.detector_steps import BaseDetectorModule
from dotseg.lightning_modules.nuclei.encoders import (
    build_initial_encoder,
    build_untrained_encoder,
    get_timm_model,
    is_graph_safe,
)
from dotseg.lightning_modules.nuclei.settings import Architecture, DenseSpec, ResolvedDenseSettings

_CENTRE_LOSS_WEIGHT = 30
_SHALLOW_STRIDE = 8  # an encoder that ends here sees little more than one nucleus


class DenseModule(DenseDetector, BaseDetectorModule):
    """Trains the dense detector on the batches of a `DenseDataModule`.

    Args:
        classes: The datamodule's class names.
        scale: The datamodule's working pixels per image pixel.
        settings: The `dense` settings. `crop_px` must equal the datamodule's.
        architecture: The encoder's description. A checkpoint supplies it, so that no weights are downloaded.
        context: Whether the U-Net has an extra coarse level. By default, an encoder that ends at stride 8 gets one.
    """

    custom_loss: CustomLoss | None = None  # replaces the centre loss

    def __init__(
        self,
        classes: Sequence[str],
        scale: float,
        settings: ResolvedDenseSettings | dict[str, Any] | None = None,
        architecture: dict[str, Any] | None = None,
        context: bool | None = None,
    ) -> None:
        plan = ResolvedDenseSettings.model_validate(settings or {})
        if architecture:
            encoder = build_untrained_encoder(Architecture(**architecture))
        else:
            encoder = build_initial_encoder(plan, plan.encoder, plan.encoder_stages, plan.crop_px)
        if context is None:
            context = encoder.first_stride * 2 ** (len(encoder.channels) - 1) == _SHALLOW_STRIDE
        spec = DenseSpec(plan=plan, classes=classes, scale=scale, architecture=encoder.architecture, context=context)
        super().__init__(spec, encoder)
        self.unet.prepare_to_train(plan.frozen)
        self.train()
        self.supports_cuda_graphs = is_graph_safe(encoder.architecture)
        network = {"architecture": encoder.architecture.model_dump(), "context": context}
        self.save_init_arguments(classes=list(classes), scale=float(scale), settings=plan.model_dump(), **network)

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Compute the centre, outline and class losses. A target of -1 is excluded.

        Args:
            batch: `image` (B, 3, S, S) uint8; `heat` (B, S/2, S/2) in [0, 1]; and for N sampled nuclei per crop,
                `centres_xy` (B, N, 2) in pixels, `inside` (B, N, rays, rings) and `classes` (B, N).
        """
        heat, classes = batch["heat"], batch["classes"].flatten()
        centres, features, class_maps = self.compute_maps(batch["image"])
        polar_logits, class_logits = self.compute_logits_at_centres(features, class_maps, batch["centres_xy"])
        centre = (self.custom_loss or _compute_centre_loss)(centres[:, 0], heat)
        losses = {
            "loss_centre": _CENTRE_LOSS_WEIGHT * centre,
            "loss_outline": self.polar.compute_loss(polar_logits, batch["inside"].flatten(0, 1)),
            "loss_class": functional.cross_entropy(class_logits, classes, ignore_index=-1, reduction="none").mean(),
        }
        return losses | {"loss": torch.stack(list(losses.values())).sum()}

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create Muon with AdamW. Fine-tuning lowers the rate of all layers but the head."""
        plan = self.spec.plan
        pretrained = get_timm_model(self.unet.encoder) if plan.pretrained else None
        rate = plan.rate_share * plan.learning_rate
        encoder_rate = self.unet.get_encoder_learning_rate(plan, rate, 1 / 3)
        return MuonAdamW(self, rate, 0.05, pretrained, encoder_rate, self.unet.head, plan.learning_rate)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Batch norms stay in eval mode where the settings freeze their statistics."""
        super().train(mode)
        for module in self.modules() if self.spec.plan.keeps_norms else ():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self


def _compute_centre_loss(logits: Tensor, heat: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, heat.clamp(min=0), (heat >= 0).float())
