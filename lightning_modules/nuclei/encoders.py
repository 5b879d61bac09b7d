"""Any timm model as a U-Net's encoder: convolutional, hierarchical or a plain ViT."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.core.plugins import import_plugin, is_import_path
from dotseg.lightning_modules.nuclei.resnet import RESNET_BLOCK_COUNTS, SmallResNet
from dotseg.lightning_modules.nuclei.settings import Architecture, EncoderSettings

_WINDOW_BATCH_SIZE = 32
_TOKEN_CHANNELS = 192  # a ViT's features are projected to this width


class Encoder(NamedTuple):
    """A feature extractor, with the channel count of each map and the stride of the finest."""

    network: nn.Module  # from images to a list of (B, C, h, w) maps, finest first
    channels: Sequence[int]
    first_stride: int
    architecture: Architecture


def build_initial_encoder(settings: EncoderSettings, name: str, stage_count: int, window_px: int) -> Encoder:
    """Build the timm model `name`, with the pretrained weights that `settings` select.

    Args:
        stage_count: The number of feature maps to use.
        window_px: The side of the training crops. A model with a fixed input size sees windows of this side.
    """
    if is_import_path(name):
        return _build_custom_encoder(Architecture(name=name, indices=(), options=settings.encoder_options))
    from dotseg.mmdet_configs.backbone import create_timm_encoder  # importing timm takes seconds

    weights = None if settings.encoder_weights is None else Path(settings.encoder_weights)
    with wrap_library_errors(f"the encoder {name}"):
        architecture = _resolve_architecture(name, stage_count, settings.encoder_options, window_px)
        options = _resolve_layer_options(architecture.options)
        network = create_timm_encoder(name, architecture.indices, settings.pretrained, weights, **options)
        return _wrap_timm_model(network, architecture)


def build_untrained_encoder(architecture: Architecture) -> Encoder:
    """Build an encoder with random weights, to load trained ones into. A small ResNet does not import timm."""
    if is_import_path(architecture.name):
        return _build_custom_encoder(architecture)
    family, stages = architecture.name.partition(".")[0], len(architecture.indices)
    if family in RESNET_BLOCK_COUNTS and not architecture.options:
        small = SmallResNet(family, stages)
        return Encoder(small, small.channels, 2, architecture)
    from dotseg.mmdet_configs.backbone import create_timm_encoder

    options = _resolve_layer_options(architecture.options)
    return _wrap_timm_model(
        create_timm_encoder(architecture.name, architecture.indices, False, **options), architecture
    )


def _build_custom_encoder(architecture: Architecture) -> Encoder:
    """Build a user's encoder, and measure its maps on a blank image."""
    side_px = 256
    with wrap_library_errors(f"the encoder {architecture.name}"), torch.no_grad():
        network = import_plugin(architecture.name)(**architecture.options)
        maps = network.eval()(torch.zeros(1, 3, side_px, side_px))
        strides = [side_px // level.shape[3] for level in maps]
    if strides[0] < 2 or any(coarse != 2 * fine for fine, coarse in pairwise(strides)):
        raise DotsegError(f"the encoder {architecture.name} has strides {strides}; they must double, from 2 or more")
    return Encoder(network.train(), [level.shape[1] for level in maps], strides[0], architecture)


def is_graph_safe(architecture: Architecture) -> bool:
    """Return whether the encoder is a plain ResNet. Another may synchronise with the host, which aborts a capture."""
    return bool(re.fullmatch(r"resnet\d+(\..*)?", architecture.name)) and not architecture.options


def _resolve_architecture(name: str, stage_count: int, options: dict[str, Any], window_px: int) -> Architecture:
    from dotseg.mmdet_configs.backbone import get_timm_model_info

    family, default_options, metadata = get_timm_model_info(name)
    options = default_options | options
    levels = _get_feature_strides(family, options)
    is_flat = len(set(levels)) == 1  # as a ViT is
    pyramid = [index for index, stride in enumerate(levels) if stride > 1][:stage_count]
    indices = tuple(sorted({(len(levels) - 1) // 2, len(levels) - 1}) if is_flat else pyramid)
    architecture = Architecture(
        name=family, indices=indices, options=options, mean=metadata["mean"], sd=metadata["std"]
    )
    if not (is_flat or metadata.get("fixed_input_size")):
        return architecture
    # Windows also keep prediction at the size of training, which attention over a whole tile would not.
    input_px = max(round(window_px / levels[-1]), 1) * levels[-1] if is_flat else window_px
    sized = options | {"img_size": input_px}
    if not _supports_input_size(family, sized, input_px):
        sized, input_px = options, metadata["input_size"][-1]
    return architecture.model_copy(update={"options": sized, "window_px": window_px, "input_px": input_px})


def _create_meta_model(model_name: str, options: dict[str, Any]) -> Any:
    """Build the model without allocating its weights, which for a foundation model are gigabytes."""
    import timm

    with torch.device("meta"):
        return timm.create_model(model_name, features_only=True, **_resolve_layer_options(options))


def _get_feature_strides(model_name: str, options: dict[str, Any]) -> list[int]:
    """Return the stride of each feature map that the model offers."""
    return [int(level["reduction"]) for level in _create_meta_model(model_name, options).feature_info.info]


def _supports_input_size(model_name: str, options: dict[str, Any], side_px: int) -> bool:
    try:
        with torch.device("meta"):
            _create_meta_model(model_name, options).eval()(torch.zeros(1, 3, side_px, side_px))
    except Exception:  # each family has its own way to refuse a size
        return False
    return True


def _resolve_layer_options(options: dict[str, Any]) -> dict[str, Any]:
    """Replace a layer's name, such as `mlp_layer: SwiGLUPacked`, by timm's class."""
    if not isinstance(name := options.get("mlp_layer"), str):
        return options
    import timm.layers

    if not hasattr(timm.layers, name):
        raise DotsegError(f"encoder_options.mlp_layer: timm has no layer named '{name}'")
    return options | {"mlp_layer": getattr(timm.layers, name)}


def _wrap_timm_model(network: Any, architecture: Architecture) -> Encoder:
    channels, strides = network.feature_info.channels(), network.feature_info.reduction()
    if architecture.window_px or _is_channels_last(network):
        network = _WindowedEncoder(network, architecture)
        channels, strides = network.channels, network.strides
    return Encoder(network, channels, strides[0], architecture)


def _is_channels_last(network: nn.Module) -> bool:
    return getattr(network, "output_fmt", "NCHW") == "NHWC"


class _WindowedEncoder(nn.Module):
    """Adapts a transformer to the convolutional interface: any input size, and maps at power-of-2 strides."""

    def __init__(self, inner: Any, architecture: Architecture) -> None:
        super().__init__()
        self.inner = inner
        self.window_px, self.input_px = architecture.window_px, architecture.input_px
        self.channels = list(inner.feature_info.channels())
        self.strides = [2 ** round(math.log2(stride)) for stride in inner.feature_info.reduction()]
        self.joined: nn.Module | None = None
        if len(self.strides) > 1 and len(set(self.strides)) == 1:
            narrow = nn.Conv2d(sum(self.channels), _TOKEN_CHANNELS, 1, bias=False)
            self.joined = nn.Sequential(nn.BatchNorm2d(sum(self.channels)), narrow)
            self.channels, self.strides = [_TOKEN_CHANNELS], self.strides[:1]

    def forward(self, images: Tensor) -> list[Tensor]:
        if not (self.window_px and self.input_px):
            return self._extract_features(images)
        batch, _, height, width = images.shape
        side = self.window_px
        rows, columns = -(-height // side), -(-width // side)
        padded = functional.pad(images, (0, columns * side - width, 0, rows * side - height))
        # (B, 3, rows, side, columns, side) to (B rows columns, 3, side, side)
        windows = padded.reshape(batch, 3, rows, side, columns, side).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        parts = [
            self._extract_features(_resize_maps(window_batch, self.input_px))
            for window_batch in windows.split(_WINDOW_BATCH_SIZE)
        ]
        maps = []
        for stride, level in zip(self.strides, zip(*parts, strict=True), strict=True):
            cells = side // stride
            tiled = _resize_maps(torch.cat(level), cells).unflatten(0, (batch, rows, columns))
            whole = tiled.permute(0, 3, 1, 4, 2, 5).reshape(batch, -1, rows * cells, columns * cells)
            maps.append(whole[..., : -(-height // stride), : -(-width // stride)])
        return maps

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        maps = self.inner(images)
        if _is_channels_last(self.inner):
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return [self.joined(torch.cat(maps, 1))] if self.joined else list(maps)


def _resize_maps(maps: Tensor, size: int) -> Tensor:
    return maps if maps.shape[2:] == (size, size) else functional.interpolate(maps, (size, size), mode="bilinear")


def get_timm_model(network: nn.Module) -> nn.Module:
    """Return the part of an encoder that may be pretrained."""
    return network.inner if isinstance(network, _WindowedEncoder) else network
