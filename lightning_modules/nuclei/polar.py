"""A small U-Net on a polar grid around a point, which predicts the extent of that point's nucleus along each ray.

Rotating a nucleus only shifts the grid, so the network is equivariant to rotation.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotseg.core.nuclei.outlines import POLAR_XY, RING_RADII_PX, RING_WIDTHS_PX

_COARSE_RAY_COUNT = len(POLAR_XY) // 4  # a constant, since torch 2.9 cannot trace a roll by a tensor's size


class PolarNet(nn.Module):
    """Segments polar patches with `channels` features. `width` is the channel count of its finest level."""

    def __init__(self, channels: int, width: int = 16) -> None:
        super().__init__()
        self.fine = _CircularConv(channels + 1, width)
        self.middle = nn.Sequential(_CircularConv(width, 2 * width, 2), _CircularConv(2 * width, 2 * width))
        self.coarse = nn.Sequential(_CircularConv(2 * width, 4 * width, 2), _CircularConv(4 * width, 4 * width))
        self.across = nn.Conv2d(12 * width, 2 * width, 1)
        self.up_middle = nn.Sequential(_CircularConv(2 * width, 2 * width), nn.Conv2d(2 * width, width, 1))
        self.up_fine = nn.Sequential(_CircularConv(width, width), nn.Conv2d(width, 1, 1))
        self.grid_xy = nn.Buffer(torch.tensor(POLAR_XY), persistent=False)
        self.widths = nn.Buffer(torch.tensor(RING_WIDTHS_PX), persistent=False)
        self.areas = nn.Buffer(torch.tensor(RING_WIDTHS_PX * RING_RADII_PX), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, channels, rays, rings) to the (N, rays, rings) logits of lying in the nucleus."""
        ring = torch.linspace(-1, 1, x.shape[3], device=x.device).expand_as(x[:, :1])
        fine = self.fine(torch.cat([x, ring], 1).contiguous(memory_format=torch.channels_last))
        middle = self.middle(fine)
        x = self.coarse(middle)
        # Each ray sees the opposite one and the mean of all, since nuclei are roughly symmetric.
        x = self.across(torch.cat([x, x.roll(_COARSE_RAY_COUNT // 2, 2), x.mean(2, keepdim=True).expand_as(x)], 1))
        x = self.up_middle(middle + functional.interpolate(x, scale_factor=2))
        return self.up_fine(fine + functional.interpolate(x, scale_factor=2))[:, 0]

    def sample_polar_patches(self, maps: Tensor, centres_xy: Tensor, stride: int = 1) -> Tensor:
        """Sample (B, C, h, w) maps of `stride` around (B, N, 2) pixels, as (B N, C, rays, rings), zero-padded."""
        values = sample_maps(maps, (centres_xy[:, :, None, None] + self.grid_xy).flatten(1, 2), stride)
        return values.unflatten(2, (centres_xy.shape[1], len(self.grid_xy))).transpose(1, 2).flatten(0, 1)

    def compute_loss(self, logits: Tensor, inside: Tensor) -> Tensor:
        """Compute cross-entropy plus the soft IoU loss. `inside` is (N, rays, rings): 1, 0, or -1 to exclude."""
        known, target = inside >= 0, (inside > 0).float()
        cross_entropy = (functional.binary_cross_entropy_with_logits(logits, target, reduction="none") * known).mean()
        return 2 * cross_entropy + 1 - self._compute_soft_iou(logits.sigmoid() * known, target).mean()

    def decode_outlines(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, rays) ray lengths in pixels, and the (N,) expected IoU of each outline."""
        probability = logits.sigmoid()
        return probability @ self.widths, self._compute_soft_iou(probability, probability)

    def _compute_soft_iou(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1) @ self.areas / ((a + b - a * b).sum(1) @ self.areas + 1)


def sample_maps(maps: Tensor, points_xy: Tensor, stride: int) -> Tensor:
    """Interpolate (B, C, h, w) maps of `stride` at (B, P, Q, 2) pixel indices, as (B, C, P, Q)."""
    x, y = ((points_xy[..., axis] + 0.5) / (maps.shape[3 - axis] * stride / 2) - 1 for axis in (0, 1))
    return functional.grid_sample(maps, torch.stack([x, y], -1), align_corners=False)


class _CircularConv(nn.Module):
    """A convolution that wraps around the rays."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=(0, 1), bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(torch.cat([x[:, :, -1:], x, x[:, :, :1]], 2))).relu_()
