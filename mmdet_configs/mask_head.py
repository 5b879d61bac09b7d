"""A fast path through Mask R-CNN's mask head for CPUs, where that head takes most of a training step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotseg.mmdet_configs import spectral


def is_standard_mask_head(head: Any) -> bool:
    """Return whether an FCNMaskHead has only 3x3 convolutions with ReLU, a 2x2 deconvolution and a 1x1."""
    output_layer_types = type(head.upsample), type(head.conv_logits)
    if output_layer_types[0].__name__ != "ConvTranspose2d" or output_layer_types[1].__name__ != "Conv2d":
        return False
    doubles_size = (head.upsample.kernel_size, head.upsample.stride, head.upsample.padding) == ((2, 2), (2, 2), (0, 0))
    return doubles_size and head.upsample.groups == 1 and all(map(_is_standard_conv_layer, head.convs))


def _is_standard_conv_layer(layer: Any) -> bool:
    conv = layer.conv
    if type(conv) is not nn.Conv2d or conv.bias is None or layer.with_norm:
        return False
    return (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))


def compute_mask_logits(head: Any, maps: Tensor) -> Tensor:
    """Map (R, C, S, S) RoI features to a standard head's (R, classes, 2 S, 2 S) logits."""
    if not spectral.should_use_spectral_conv(maps):
        return type(head).forward(head, maps)
    rois, _, side, _ = maps.shape
    maps = maps.permute(2, 3, 0, 1)  # (S, S, R, C)
    for layer in head.convs:
        sums = spectral.convolve_maps(maps, layer.conv.weight)
        maps = (sums + layer.conv.bias.to(sums.dtype)).relu_()

    # The deconvolution is a matrix product. Its four outputs are interleaved last, when they have few channels.
    upsampling_weight = head.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)  # (2 2 C, C)
    fine = functional.linear(maps.flatten(0, 2), upsampling_weight, head.upsample.bias.repeat(4)).relu_()
    last = head.conv_logits
    logits = functional.linear(fine, torch.block_diag(*[last.weight.flatten(1)] * 4), last.bias.repeat(4))
    return logits.view(side, side, rois, 2, 2, -1).permute(2, 5, 0, 3, 1, 4).reshape(rois, -1, 2 * side, 2 * side)
