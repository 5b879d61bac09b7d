"""dotseg's CPU optimisations for the PyTorch peers, whose mixed precision supports only GPUs."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def set_network_precision(precision: str, network: torch.nn.Module, layout: torch.memory_format) -> None:
    """Make `network` compute in `precision` and in the channels-last `layout`, which is faster on a CPU."""
    network.to(memory_format=layout)
    forward = network.forward

    def run_forward(images: torch.Tensor) -> Any:
        # autocast's weight cache cannot be traced.
        with torch.autocast("cpu", torch.bfloat16, precision == "bfloat16", cache_enabled=False):
            outputs = forward(images.contiguous(memory_format=layout))
        return tree_map_only(torch.Tensor, lambda maps: maps.float().contiguous(), outputs)

    network.forward = run_forward
