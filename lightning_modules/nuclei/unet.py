"""A 2-D U-Net on any encoder."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotseg.lightning_modules.nuclei.encoders import Encoder, get_timm_model
from dotseg.lightning_modules.nuclei.settings import EncoderSettings


class UNet(nn.Module):
    """A decoder on `encoder`.

    Args:
        width: The channel count of the last decoder block.
        coarsest_stride: The largest output stride that is allowed.
        context: Adds a coarser level to a shallow encoder, to enlarge its receptive field.
    """

    def __init__(
        self, encoder: Encoder, width: int, out_channels: int, coarsest_stride: int, context: bool = False
    ) -> None:
        super().__init__()
        self.encoder = encoder.network
        self.frozen = False
        # ConvNeXt starts at stride 4 and a ViT at 16, so a small stem supplies the finer maps.
        stem_levels = encoder.first_stride.bit_length() - 2 if encoder.first_stride > coarsest_stride else 0
        stem_channels = [width << level for level in range(stem_levels)]
        self.stem = nn.ModuleList(
            _build_double_conv(a, b, stride=2) for a, b in zip([3, *stem_channels], stem_channels, strict=False)
        )
        *skips, channels = *stem_channels, *encoder.channels
        self.context = _ContextBlock(channels) if context else nn.Identity()
        self.blocks = nn.ModuleList()
        for level, skip in reversed(list(enumerate(skips))):
            self.blocks.append(_DecoderBlock(*_build_double_conv(channels + skip, width << level)))
            channels = width << level
        self.head = nn.Conv2d(channels, out_channels, 1)
        self.mean = nn.Buffer(torch.tensor(encoder.architecture.mean).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(encoder.architecture.sd).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor, decoder_levels: list[Tensor] | None = None) -> Tensor:
        """Map (B, 3, H, W) RGB in [0, 1] to (B, out_channels, h, w) float32.

        Args:
            decoder_levels: Receives the output of each decoder block.
        """
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        maps = [images]
        for block in self.stem:
            maps.append(block(maps[-1]))
        maps += self.encoder(images)
        _, *skips, deepest = maps
        x = self.context(deepest)
        for block, skip in zip(self.blocks, reversed(skips), strict=True):
            x = block(x, skip)
            if decoder_levels is not None:
                decoder_levels.append(x)
        # The heads stay in float32: the signal in them is small beside their means.
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float()).contiguous()

    def prepare_to_train(self, frozen: bool) -> None:
        """Freeze the whole encoder, or else only its unused layers, whose gradients DDP would wait for."""
        self.frozen, pretrained = frozen, get_timm_model(self.encoder)
        parameters = list(pretrained.requires_grad_(not frozen).parameters())
        if not frozen:
            maps = self.encoder.eval()(torch.zeros(1, 3, 64, 64))
            gradients = torch.autograd.grad([level.sum() for level in maps], parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.requires_grad_(gradient is not None)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A frozen encoder stays in eval mode."""
        super().train(mode)
        if self.frozen:
            get_timm_model(self.encoder).eval()
        return self

    def get_encoder_learning_rate(
        self, settings: EncoderSettings, learning_rate: float, convolutional_lr_factor: float
    ) -> float:
        """Return the pretrained encoder's learning rate. One without batch norm needs a tenth of a ResNet's."""
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in get_timm_model(self.encoder).modules())
        return settings.encoder_learning_rate or learning_rate * convolutional_lr_factor * (
            1 if has_batch_norm else 0.1
        )


class _DecoderBlock(nn.Sequential):
    """Convolutions over an upsampled coarse map and the encoder's skip connection."""

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([functional.interpolate(coarse, fine.shape[2:]), fine], 1))


class _ContextBlock(nn.Module):
    """A residual block with a receptive field of about ten nuclei."""

    def __init__(self, channels: int, width: int = 80) -> None:
        super().__init__()
        self.near = _build_double_conv(channels, width, stride=2)
        self.far = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=2, dilation=2, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)
        )
        self.back = nn.Conv2d(width, channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        near = self.near(maps)
        return maps + functional.interpolate(self.back(near + self.far(near)), maps.shape[2:])


def _build_double_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels, layer_stride in ((in_channels, stride), (out_channels, 1)):
        conv = nn.Conv2d(channels, out_channels, 3, layer_stride, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU(True)]
    return nn.Sequential(*layers)
