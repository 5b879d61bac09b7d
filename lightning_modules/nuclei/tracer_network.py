"""The default labeller's network: from an image, a click and its neighbours to that nucleus's outline."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dotseg.core.nuclei.instances import DEFAULT_CLASS, build_label_image, resolve_overlaps
from dotseg.core.nuclei.outlines import RADIUS_PX, RING_RADII_PX, Outlines
from dotseg.core.progress import iterate_with_progress
from dotseg.lightning_modules.nuclei.polar import PolarNet
from dotseg.lightning_modules.nuclei.tracing import estimate_click_offset, trace_click_outlines
from dotseg.lightning_modules.precision import use_mixed_precision

_NORMALISATION_RING_COUNT = int(np.searchsorted(RING_RADII_PX, 3 * RADIUS_PX))
_CENTRE_CLICK_RING_COUNT = int(np.searchsorted(RING_RADII_PX, RADIUS_PX / 3))
_CLICK_BATCH_SIZE = 128


class TracerNetwork(nn.Module):
    """The tracer and its inference, without Lightning.

    Its input is (4, H, W) uint8 at the working scale: RGB, and a channel with a blob at every click. It is also given
    the clicks' `spread`: 1 if they fall anywhere in a nucleus, and 0 if at its centre.
    """

    def __init__(self) -> None:
        super().__init__()
        self.network = PolarNet(channels=5)
        self.to(memory_format=torch.channels_last)
        use_mixed_precision(self.network)

    def compute_logits(self, images: Tensor, centres_xy: Tensor, spread: Tensor) -> Tensor:
        """Return the (B N, rays, rings) logits of (B, N, 2) clicks in (B, 4, H, W) inputs with (B,) `spread`."""
        patches = self.network.sample_polar_patches(_normalise_images(images), centres_xy)
        return self.network(_compute_input_features(patches, spread.repeat_interleave(centres_xy.shape[1])))

    def label_images(self, clicked: Sequence[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
        """Yield an (H, W) pseudo-label image for each image and (N, 2) clicks of a datamodule's `clicked`."""
        offset = estimate_click_offset(self.eval().trace_outlines, clicked)
        for image, points_xy in iterate_with_progress(clicked, "Tracing the clicks"):
            outlines, quality = trace_click_outlines(self.trace_outlines, image, points_xy, offset)
            nuclei = outlines.to_instances(image.shape, quality, [DEFAULT_CLASS] * len(quality))
            yield build_label_image(resolve_overlaps(nuclei, image.shape[:2]), image.shape[:2])
        self.train()

    @torch.inference_mode()
    def trace_outlines(self, image: np.ndarray, centres_xy: np.ndarray, spread: float) -> tuple[Outlines, np.ndarray]:
        """Return the outline around each of (N, 2) points of a (4, H, W) input, and its (N,) expected IoU. N > 0."""
        device = self.network.grid_xy.device
        maps = _normalise_images(torch.tensor(image, device=device)[None])
        parts = []
        for centres in torch.tensor(centres_xy, dtype=torch.float32, device=device).split(_CLICK_BATCH_SIZE):
            patches = self.network.sample_polar_patches(maps, centres[None])
            features = _compute_input_features(patches, centres.new_full([len(centres)], spread))
            parts.append(self.network.decode_outlines(self.network(features)))
        rays_px, quality = (torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True))
        return Outlines(centres_xy, rays_px), quality


def _normalise_images(images: Tensor) -> Tensor:
    """Scale the channels so that zero padding means mid-grey without clicks."""
    return torch.cat([images[:, :3] / 64 - 2, images[:, 3:] / 128], 1)


def _compute_input_features(patches: Tensor, spread: Tensor) -> Tensor:
    """Normalise colour by the local contrast, so that pale nuclei resemble dark ones, and hide the centre's click."""
    colour, click_channel = patches[:, :3], patches[:, 3:].clone()
    sd, mean = torch.std_mean(colour[..., :_NORMALISATION_RING_COUNT], (2, 3), keepdim=True)
    click_channel[..., :_CENTRE_CLICK_RING_COUNT] = 0
    spread = spread.view(-1, 1, 1, 1).expand_as(click_channel)
    return torch.cat([(colour - mean) / (sd.mean(1, keepdim=True) + 0.1), click_channel, spread], 1)
