"""An MMDetection config's model, optimiser and schedule, as a LightningModule."""

import re
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.outlines import resize_image
from dotseg.lightning_modules.fusion import fuse_conv_batch_norms
from dotseg.lightning_modules.global_batch import compute_shard_weight
from dotseg.lightning_modules.nuclei.detector_steps import BaseDetectorModule
from dotseg.lightning_modules.precision import cast_weights_to_bfloat16, use_mixed_precision
from dotseg.mmdet_configs.batched.loss import compute_batched_losses
from dotseg.mmdet_configs.batched.suitability import is_supported_batch, is_supported_model
from dotseg.mmdet_configs.build import build_model, build_optimizer, compute_lr_curve
from dotseg.mmdet_configs.inference import TileDetector, is_standard_mask_rcnn
from dotseg.mmdet_configs.loading import DetectorConfig
from dotseg.mmdet_configs.mask_head import compute_mask_logits, is_standard_mask_head
from dotseg.mmdet_configs.roi_pooling import pool_rois
from dotseg.mmdet_configs.sample_counts import COUNT_NAME_BY_LOSS, compute_losses_and_counts
from dotseg.postprocess.nuclei.tiling import detect_in_tiles, is_uniform, round_scale_for_tiling


class MMDetModule(BaseDetectorModule):
    """Trains an MMDetection model on the batches of an `MMDetDataModule`.

    Args:
        config: The datamodule's `config`, which is fitted to its classes and crop size.
        starting_weights: Whether to load the config's pretrained weights. A checkpoint turns this off.
    """

    scale = 1.0  # it works at the pixel size of the training images

    def __init__(self, config: DetectorConfig, starting_weights: bool = True) -> None:
        super().__init__()
        self.save_init_arguments(config=config, starting_weights=False)
        self.config = config
        self.classes = list(config["dotseg"]["classes"])
        self.model = build_model(config, starting_weights).to(memory_format=torch.channels_last)
        self.max_gradient_norm = (config["optim_wrapper"].get("clip_grad") or {}).get("max_norm")
        self.has_unused_parameters = bool(config.get("find_unused_parameters"))
        self.is_standard_model = is_standard_mask_rcnn(self.model)
        self.can_use_batched_loss = (
            self.is_standard_model and bool(self.model.train_cfg) and is_supported_model(self.model)
        )
        if self.is_standard_model:
            self._enable_fast_paths()
        else:
            use_mixed_precision(self.model.backbone)

    def _enable_fast_paths(self) -> None:
        model, heads = self.model, self.model.roi_head
        use_mixed_precision(model.backbone, model.neck, float32_output=False)
        use_mixed_precision(model.rpn_head, heads.bbox_head)
        use_mixed_precision(
            heads.mask_head, forward=compute_mask_logits if is_standard_mask_head(heads.mask_head) else None
        )
        for extractor in (heads.bbox_roi_extractor, heads.mask_roi_extractor):
            extractor.forward = partial(pool_rois, extractor)

    def fuse_batch_norm(self) -> Self:
        """Optimise the network in place for inference. Call it after the weights are loaded."""
        if re.match(r"resnet\d", self.config["model"]["backbone"].get("model_name", "")):
            fuse_conv_batch_norms(self.model.backbone)
        if self.is_standard_model:
            cast_weights_to_bfloat16(self)
        return self

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Run MMDetection's preprocessor on a training batch, which moves it to `device`."""
        if "data_samples" not in batch:  # a whole image, which `detect` takes in tiles
            return batch
        # The preprocessor is told of the device only by mmengine's own `to`, which Lightning skips.
        return self.model.data_preprocessor.to(device)(batch, training=True)

    def compute_losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Compute the model's losses.

        Args:
            batch: Normalised (B, 3, S, S) `inputs`, and `data_samples` with each crop's boxes in pixels and masks.
        """
        if not self.is_standard_model:
            return dict(self.model.parse_losses(self.model(**batch, mode="loss"))[1])
        is_enabled = self.config["dotseg"].get("batched_loss", self.device.type == "cpu")  # unverified on a GPU
        if is_enabled and self.can_use_batched_loss and is_supported_batch(**batch):
            losses = compute_batched_losses(self.model, **batch)
        else:
            losses = compute_losses_and_counts(self.model, **batch)
        terms = self.model.parse_losses(losses)[1]
        weights = {name: compute_shard_weight(terms.pop(name)) for name in dict.fromkeys(COUNT_NAME_BY_LOSS.values())}
        weighted_terms = {name: terms[name] * weights[COUNT_NAME_BY_LOSS[name]] for name in COUNT_NAME_BY_LOSS}
        return {**terms, **weighted_terms, "loss": torch.stack(list(weighted_terms.values())).sum()}

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create the config's optimiser."""
        return build_optimizer(self.model, self.config)

    @cached_property
    def _lr_curve(self) -> np.ndarray:
        return compute_lr_curve(self.config)

    def get_lr_factor(self, progress: float) -> float:
        """Return the multiplier of the config's schedulers at `progress` in [0, 1]."""
        return float(self._lr_curve[min(round(progress * len(self._lr_curve)), len(self._lr_curve) - 1)])

    def detect(self, image: np.ndarray, zoom: float = 1.0) -> list[Instance]:
        """Detect scored nuclei, which may overlap, in an (H, W, 3) uint8 image of any size.

        Args:
            zoom: The image's pixel size divided by that of the training images.
        """
        self.model.data_preprocessor.to(self.device)
        detector = TileDetector(self.model, self.config)

        def detect_in_tile(tile: np.ndarray) -> list[Instance]:
            return [] if is_uniform(tile) else detector(tile)

        zoom = round_scale_for_tiling(zoom)
        if zoom == 1:
            return detect_in_tiles(detect_in_tile, image, *detector.core_and_margin_px)
        detections = detect_in_tiles(detect_in_tile, resize_image(image, zoom), *detector.core_and_margin_px)
        return list(filter(None, (instance.scale_by(1 / zoom, image.shape) for instance in detections)))
