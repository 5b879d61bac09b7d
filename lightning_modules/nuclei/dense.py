"""The default detector: one U-Net pass finds centres and classes, and a polar head outlines each centre."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.outlines import CELL_PX
from dotseg.lightning_modules.fusion import fuse_conv_batch_norms
from dotseg.lightning_modules.nuclei.encoders import Encoder, build_untrained_encoder
from dotseg.lightning_modules.nuclei.polar import PolarNet, sample_maps
from dotseg.lightning_modules.nuclei.resnet import SmallResNet
from dotseg.lightning_modules.nuclei.settings import DenseSpec
from dotseg.lightning_modules.nuclei.subpixel import SubpixelMerge
from dotseg.lightning_modules.nuclei.unet import UNet
from dotseg.lightning_modules.precision import use_mixed_precision
from dotseg.postprocess.nuclei.class_features import pool_feature_map
from dotseg.postprocess.nuclei.peaks import OutlinePredictions, TileMaps, detect_at_peaks

_FEATURE_CHANNELS = 12  # maps that the polar head reads


class DenseDetector(nn.Module):
    """The dense detector's network and its inference, without Lightning.

    Args:
        spec: The architecture, classes and scale.
        encoder: By default, the one that `spec` describes, with random weights.
        extracts_features: Whether detections get the `features` that a classifier needs.
    """

    def __init__(self, spec: DenseSpec, encoder: Encoder | None = None, extracts_features: bool = False) -> None:
        super().__init__()
        self.extracts_features = extracts_features
        self.spec = spec
        self.classes = list(spec.classes)
        self.scale = spec.scale
        encoder = encoder or build_untrained_encoder(spec.encoder)
        self.unet = UNet(encoder, spec.plan.width, 1 + _FEATURE_CHANNELS + len(self.classes), CELL_PX, spec.context)
        self.unet.head.state_dict()["bias"][0] = -2.5  # the logit of the image fraction that centres cover
        self.polar = PolarNet(1 + _FEATURE_CHANNELS)
        self.to(memory_format=torch.channels_last)
        use_mixed_precision(self.unet, self.polar)

    def compute_maps(self, images: Tensor, decoder_levels: list[Tensor] | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Run the U-Net on (B, 3, H, W) RGB in [0, 255]. `decoder_levels` is as for `UNet.forward`.

        Returns:
            The centre logits, the polar head's input features and the class logits, each (B, channels, h, w). The
            features include the centre heat map, so that the head sees a nucleus's neighbours.
        """
        maps = self.unet(images / 255, decoder_levels)
        centres = maps[:, :1]
        features = torch.cat([3 * centres.detach().sigmoid(), maps[:, 1 : 1 + _FEATURE_CHANNELS]], 1)
        return centres, features, maps[:, 1 + _FEATURE_CHANNELS :]

    def compute_logits_at_centres(
        self, features: Tensor, class_maps: Tensor, centres_xy: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (B N, rays, rings) outline logits and (B N, classes) class logits at (B, N, 2) pixel coordinates."""
        patches = self.polar.sample_polar_patches(features, centres_xy, CELL_PX)
        class_logits = sample_maps(class_maps, centres_xy[:, :, None], CELL_PX)[..., 0]  # (B, classes, N)
        return self.polar(patches), class_logits.transpose(1, 2).flatten(0, 1)

    def load_pretrained_weights(self, weights: Mapping[str, Tensor], classes: Sequence[str]) -> None:
        """Load the weights of a detector with `classes`. Classes are matched by name, and new ones stay random."""
        pretrained_rows = {name.casefold(): row for row, name in enumerate(classes, 1 + _FEATURE_CHANNELS)}
        weights = dict(weights)
        for part in ("unet.head.weight", "unet.head.bias"):
            rows = self.state_dict()[part].clone()
            rows[: 1 + _FEATURE_CHANNELS] = weights[part][: 1 + _FEATURE_CHANNELS]
            for row, name in enumerate(self.classes, 1 + _FEATURE_CHANNELS):
                if name.casefold() in pretrained_rows:
                    rows[row] = weights[part][pretrained_rows[name.casefold()]]
            weights[part] = rows
        self.load_state_dict(weights)

    def fuse_batch_norm(self) -> Self:
        """Optimise the network in place for inference. Call it after the weights are loaded."""
        # In an arbitrary timm encoder, a norm may not run where it is declared.
        fuse_conv_batch_norms(self.polar, self.unet.blocks, self.unet.context)
        if isinstance(self.unet.encoder, SmallResNet):
            fuse_conv_batch_norms(self.unet.encoder)
            if self.unet.head.weight.is_cpu:  # the gain is measured on CPUs only
                fine_channels = reversed(self.unet.encoder.channels[:-1])
                self.unet.blocks = nn.ModuleList(map(SubpixelMerge, self.unet.blocks, fine_channels))  # type: ignore[arg-type]
        return self

    def detect(self, image: np.ndarray, zoom: float = 1.0) -> list[Instance]:
        """Detect scored, non-overlapping nuclei in an (H, W, 3) uint8 image of any size.

        Args:
            zoom: The image's pixel size divided by that of the training images.
        """
        return detect_at_peaks(self.predict_tile, image, self.scale * zoom, self.classes)

    @torch.inference_mode()
    def predict_tile(self, tile: np.ndarray) -> TileMaps:
        """Compute the centre heat map of an (H, W, 3) uint8 tile at the working scale, and its outline decoder."""
        device = self.unet.head.weight.device
        images = torch.tensor(tile, device=device).permute(2, 0, 1)[None]
        levels: list[Tensor] = []
        centres, features, class_maps = self.compute_maps(images, levels if self.extracts_features else None)

        @torch.inference_mode()
        def predict_outlines(centres_xy: np.ndarray) -> OutlinePredictions:
            points_xy = torch.tensor(centres_xy, device=device)[None]
            polar_logits, class_logits = self.compute_logits_at_centres(features, class_maps, points_xy)
            parts = *self.polar.decode_outlines(polar_logits), class_logits.argmax(1)
            rays_px, predicted_iou, class_indices = (part.cpu().numpy() for part in parts)
            pooled = [pool_feature_map(level[0], len(tile), centres_xy).float().cpu().numpy() for level in levels]
            return OutlinePredictions(rays_px, predicted_iou, class_indices, pooled)

        return TileMaps(centres[0, 0].sigmoid().cpu().numpy(), predict_outlines)
