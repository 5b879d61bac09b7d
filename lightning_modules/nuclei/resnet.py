"""ResNet-18 and ResNet-34 with timm's parameter names, for inference with weights that dotseg has trained.

Importing timm takes longer than predicting ten images. Training from ImageNet weights uses timm's encoders.
"""

from torch import Tensor, nn

RESNET_BLOCK_COUNTS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
_CHANNELS = (64, 64, 128, 256, 512)


class SmallResNet(nn.Module):
    """The first `stage_count` stages of the ResNet `name`."""

    def __init__(self, name: str, stage_count: int) -> None:
        super().__init__()
        self.channels = _CHANNELS[:stage_count]
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        for level, count in enumerate(RESNET_BLOCK_COUNTS[name][: stage_count - 1], 1):
            inputs, width = _CHANNELS[level - 1 : level + 1]
            blocks = (_BasicBlock(width if number else inputs, width) for number in range(count))
            self.add_module(f"layer{level}", nn.Sequential(*blocks))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, 3, H, W) normalised images to feature maps at the strides 2, 4, 8 and so on."""
        maps = [self.bn1(self.conv1(images)).relu_()]
        for level in range(1, len(self.channels)):
            maps.append(self.get_submodule(f"layer{level}")(maps[-1] if level > 1 else self.maxpool(maps[-1])))
        return maps


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1, self.bn1 = (
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.conv2, self.bn2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)
        shortcut = (
            [nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)]
            if stride > 1
            else []
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()
