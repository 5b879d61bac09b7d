"""The Bayesian network that is trained on dots, and whose predictive entropy outlines the nuclei."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dotseg.lightning_modules.global_batch import gather_batch, map_over_shards, use_main_rank_seed
from dotseg.lightning_modules.nuclei import fvi
from dotseg.lightning_modules.nuclei.encoders import (
    build_initial_encoder,
    build_untrained_encoder,
    get_timm_model,
    is_graph_safe,
)
from dotseg.lightning_modules.nuclei.settings import Architecture, EntropySettings
from dotseg.lightning_modules.nuclei.unet import UNet
from dotseg.lightning_modules.precision import use_mixed_precision
from dotseg.lightning_modules.scheduled import ScheduledModule
from dotseg.postprocess.nuclei.tiling import map_in_tiles

_COARSEST_STRIDE = 4  # of the heads, which are interpolated to every pixel
_TYPICAL_KERNEL = 0.16
_TYPICAL_LOG_ODDS = -4.0  # dots cover about 2% of an image


class EntropyModule(ScheduledModule):
    """Trains the entropy labeller on the batches of an `EntropyDataModule`.

    Args:
        settings: The `entropy` settings. `crop_px` must equal the datamodule's.
        architecture: The encoder's description. A checkpoint supplies it, so that no weights are downloaded.
    """

    def __init__(
        self, settings: EntropySettings | dict[str, Any] | None = None, architecture: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.settings = settings = EntropySettings.model_validate(settings or {})
        self.is_bayesian = settings.objective == "fvi"
        bias = _create_prior_head_bias() if self.is_bayesian else torch.tensor([_TYPICAL_LOG_ODDS])
        if architecture:
            encoder = build_untrained_encoder(Architecture(**architecture))
        else:
            encoder = build_initial_encoder(settings, settings.encoder, settings.encoder_stages, settings.crop_px)
        self.save_init_arguments(settings=settings.model_dump(), architecture=encoder.architecture.model_dump())
        self.network = UNet(encoder, settings.width, len(bias), _COARSEST_STRIDE)
        self.network.prepare_to_train(settings.frozen)
        self.network.head.weight.data *= 0.1
        self.network.head.bias = torch.nn.Parameter(bias)
        use_mixed_precision(self.network)
        self.supports_cuda_graphs = is_graph_safe(encoder.architecture)

    def compute_head_outputs(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) RGB in [0, 1] to the posterior's parameters, or to one logit, as (B, channels, H, W).

        In a training step on several ranks, `images` is the global batch.
        """
        return functional.interpolate(map_over_shards(self.network, images), images.shape[2:], mode="bilinear")

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        """Log `validation/loss` on a batch of crops."""
        self.log("validation/loss", self.compute_losses(batch)["loss"], batch_size=len(batch[0]))

    def predict_step(self, batch: dict[str, Any]) -> tuple[str, np.ndarray]:
        """Return the `name` of one (H, W, 3) uint8 `image`, and its (H, W) entropy map in nats."""
        return batch["name"], self.compute_entropy_map(batch["image"])

    def compute_losses(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Compute the cross-entropy and, for the Bayesian objective, the KL divergence from the prior.

        Args:
            batch: (B, 3, H, W) RGB in [0, 1], and (B, H, W) boolean dots. Every other pixel is background.
        """
        images, dots = map(gather_batch, batch)  # the KL divergence is that of a joint distribution over all images
        if not self.is_bayesian:
            logits = self.compute_head_outputs(images)[:, 0]
            return {"loss": functional.binary_cross_entropy_with_logits(logits, dots.float())}
        use_main_rank_seed()
        measurement_set = fvi.create_measurement_set(images)
        posterior = fvi.Posterior.from_heads(self.compute_head_outputs(measurement_set))
        mean, sd = posterior.compute_log_odds()
        cross_entropy = fvi.estimate_cross_entropy(mean[:-1], sd[:-1], dots)
        prior_covariance = fvi.compute_prior_covariance(measurement_set)
        kl = fvi.compute_gaussian_kl(posterior.mean - fvi.PRIOR_MEAN, posterior.covariance, prior_covariance)
        kl = kl.sum() / dots.numel()
        return {"loss": cross_entropy + kl, "cross_entropy": cross_entropy, "kl": kl}

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create AdamW, with a separate learning rate for a pretrained encoder."""
        settings, rate = self.settings, self.settings.learning_rate
        pretrained = set(get_timm_model(self.network.encoder).parameters()) if settings.pretrained else set()
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p not in pretrained]},
            {
                "params": [p for p in trained if p in pretrained],
                "lr": self.network.get_encoder_learning_rate(settings, rate, 1),
            },
        ]
        return torch.optim.AdamW(groups, rate, weight_decay=1e-4, fused=True)

    def compute_entropy_map(self, image: np.ndarray) -> np.ndarray:
        """Compute the (H, W) entropy in nats of an (H, W, 3) uint8 image of any size."""
        return map_in_tiles(self._compute_tile_entropy, image)

    @torch.inference_mode()
    def _compute_tile_entropy(self, image: np.ndarray) -> np.ndarray:
        heads = self.compute_head_outputs(torch.tensor(image, device=self.device).permute(2, 0, 1)[None] / 255)
        if self.is_bayesian:
            probability = fvi.compute_predictive_probability(*fvi.Posterior.from_heads(heads).compute_log_odds())
        else:
            probability = heads[:, 0].sigmoid()
        return fvi.compute_binary_entropy(probability)[0].cpu().numpy()


def _create_prior_head_bias() -> Tensor:
    """Create head biases that initialise the posterior to the prior, and the log-odds to the dots' frequency."""
    bias = torch.full((fvi.HEAD_CHANNELS,), math.sqrt(_TYPICAL_KERNEL))
    posterior = fvi.Posterior.from_heads(bias.view(1, -1, 1, 1))
    posterior.mean.fill_(fvi.PRIOR_MEAN)
    posterior.log_variance.fill_(math.log(fvi.PRIOR_NOISE))
    posterior.log_scale[:, 0] = -math.log(0.5 - _TYPICAL_LOG_ODDS)
    posterior.log_scale[:, 1] = -math.log(0.5)
    return bias
