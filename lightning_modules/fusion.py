"""Fusing batch norms into the preceding convolutions, which saves inference one pass over every feature map."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fuse_conv_batch_norms(*networks: nn.Module) -> None:
    """Fuse in place each batch norm that is declared, and runs, directly after a convolution. Requires eval mode."""
    for parent in [module for network in networks for module in network.modules()]:
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d | nn.Conv3d) and isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
                parent.add_module(conv_name, fuse_conv_bn_eval(conv, norm))
                parent.add_module(norm_name, nn.Identity())
