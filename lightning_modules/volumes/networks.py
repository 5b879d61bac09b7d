"""Two 3-D U-Nets. Both give one logit per cell and class, against background at 0."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.core.plugins import import_plugin
from dotseg.core.volumes.plan import Plan
from dotseg.lightning_modules.precision import use_mixed_precision

_MAX_CHANNELS = 320
_INITIAL_CLASS_LOGIT = -3.0  # the logit that every class starts from, since organs fill little of a scan


class Segmenter(nn.Module):
    """The network that `plan` describes, without Lightning."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        build_unet = PaperUNet if plan.network == "paper" else ResidualUNet
        self.network = _build_custom_network(plan.architecture, plan) if plan.architecture else build_unet(plan)
        self.network.to(memory_format=torch.channels_last_3d)
        use_mixed_precision(self.network)

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, sequences, x, y, z) voxels to (B, classes, X, Y, Z) logits on the plan's cells."""
        along_x, along_y, along_z = self.plan.voxels_per_cell
        # (B, S, X, x, Y, y, Z, z) to (B, X, Y, Z, S x y z), which is how channels-last maps lie in memory
        parted = images.unflatten(4, (-1, along_z)).unflatten(3, (-1, along_y)).unflatten(2, (-1, along_x))
        cells = parted.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).contiguous()
        return self.network(cells.permute(0, 4, 1, 2, 3))


class Ensemble(nn.Module):
    """Averages the logits of networks with one plan. Networks trained on few scans make different errors."""

    def __init__(self, members: Sequence[Segmenter]) -> None:
        super().__init__()
        self.plan = members[0].plan
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        """Average the members' (B, classes, X, Y, Z) logits."""
        return torch.stack([member(images) for member in self.members]).mean(0)


Network = Segmenter | Ensemble


class PaperUNet(nn.Module):
    """Silvestri and Antiga: batch norm on the input, then five blocks down and five up, with tanh."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        widths = [plan.width << level for level in range(len(plan.poolings))]
        self.poolings = plan.poolings
        self.norm = nn.BatchNorm3d(plan.sequences)
        self.down = nn.ModuleList(_build_tanh_block(a, b) for a, b in pairwise([plan.sequences, *widths]))
        self.up = nn.ModuleList(_build_tanh_block(a + b, b) for a, b in pairwise([widths[-1], *widths[::-1]]))
        self.head = _build_head(plan)
        # tanh bounds the features, and Adam at 1e-4 would take thousands of steps to grow small weights
        # until a logit could pass 0.
        nn.init.uniform_(self.head.weight, -16 / plan.width, 16 / plan.width)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, sequences, X, Y, Z) to (B, classes, X, Y, Z) logits."""
        x, skips = self.norm(x), []
        for block, pooling in zip(self.down, self.poolings, strict=True):
            skips.append(block(x))
            x = functional.max_pool3d(skips[-1], pooling)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([functional.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def _build_custom_network(import_path: str, plan: Plan) -> nn.Module:
    """Build a user's network, and check its output shape on a blank patch."""
    in_channels = plan.sequences * math.prod(plan.voxels_per_cell)
    expected_shape = 1, len(plan.classes), *plan.patch
    with wrap_library_errors(f"the architecture {import_path}"), torch.no_grad():
        network: nn.Module = import_plugin(import_path)(in_channels, len(plan.classes))
        shape = tuple(network.eval()(torch.zeros(1, in_channels, *plan.patch)).shape)
    if shape != expected_shape:
        raise DotsegError(f"the architecture {import_path} returns logits of shape {shape}; expected {expected_shape}")
    return network.train()


def _build_tanh_block(in_channels: int, out_channels: int) -> nn.Sequential:
    convs = [nn.Conv3d(channels, out_channels, 3, padding=1) for channels in (in_channels, out_channels)]
    for conv in convs:
        nn.init.xavier_uniform_(conv.weight)  # torch's default initialisation vanishes through twenty tanh layers
    return nn.Sequential(convs[0], nn.Tanh(), convs[1], nn.Tanh())


class ResidualUNet(nn.Module):
    """A residual encoder and a thin decoder, with the poolings that the plan chose."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        widths = [min(plan.width << level, _MAX_CHANNELS) for level in range(len(plan.poolings) + 1)]
        levels = list(zip(pairwise(widths), plan.poolings, strict=True))
        inputs = plan.sequences * math.prod(plan.voxels_per_cell)
        self.stem = nn.Sequential(_build_conv_block(inputs, plan.width), _build_conv_block(plan.width, plan.width))
        self.down = nn.ModuleList(
            nn.Sequential(_build_conv_block(a, b, pooling), _ResidualBlock(b)) for (a, b), pooling in levels
        )
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, pooling, pooling) for (a, b), pooling in levels)
        self.merge = nn.ModuleList(_build_conv_block(a, a) for (a, _), _ in levels)
        self.head = _build_head(plan)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, sequences times voxels per cell, X, Y, Z) to (B, classes, X, Y, Z) logits."""
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x)
            x = block(x)
        for level in reversed(range(len(skips))):
            x = self.merge[level](self.up[level](x) + skips[level])
        return self.head(x)


class _ResidualBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(_build_conv_block(channels, channels), *_build_conv_block(channels, channels)[:2])

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + super().forward(x), inplace=True)


def _build_conv_block(in_channels: int, out_channels: int, stride: Sequence[int] = (1, 1, 1)) -> nn.Sequential:
    x, y, z = stride
    return nn.Sequential(
        nn.Conv3d(in_channels, out_channels, 3, (x, y, z), 1, bias=False), nn.BatchNorm3d(out_channels), nn.ReLU(True)
    )


def _build_head(plan: Plan) -> nn.Conv3d:
    head = nn.Conv3d(plan.width, len(plan.classes), 1)
    head.bias = nn.Parameter(torch.full((len(plan.classes),), _INITIAL_CLASS_LOGIT))
    return head
