"""An RPN head's outputs at sampled anchors. The loss reads a few hundred, so only those need a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dotseg.mmdet_configs.batched.matching import gather_rows


def compute_anchor_outputs(head: Any, maps: Sequence[Tensor], anchor_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the (B, S) logits and (B, S, 4) deltas of (B, S) anchors, which are ordered by level, row and column.

    Args:
        maps: The (B, C, h, w) input of each level.
    """
    anchors_per_cell = head.rpn_cls.out_channels
    cells = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1)  # (B, cells, C)
    neighbour_indices = _index_neighbours(maps)[anchor_indices // anchors_per_cell]  # (B, S, 9)
    patches = gather_rows(functional.pad(cells, (0, 0, 1, 0)), neighbour_indices.flatten(1)).float()
    kernel = head.rpn_conv.weight.permute(0, 2, 3, 1).flatten(1)  # (outputs, 9 C)
    hidden = functional.linear(patches.view(*anchor_indices.shape, -1), kernel, head.rpn_conv.bias).relu()

    def apply_output_layer(layer: Any) -> Tensor:
        outputs = functional.linear(hidden, layer.weight.flatten(1), layer.bias)
        by_anchor = outputs.flatten(0, 1).unflatten(1, (anchors_per_cell, -1))  # (B S, anchors, values)
        return gather_rows(by_anchor, (anchor_indices % anchors_per_cell).view(-1, 1)).view(*anchor_indices.shape, -1)

    return apply_output_layer(head.rpn_cls)[..., 0], apply_output_layer(head.rpn_reg)


def _index_neighbours(maps: Sequence[Tensor]) -> Tensor:
    """Return the (cells, 9) numbers of the cells around each cell of all levels, from 1, with 0 for the padding."""
    parts = []
    first_number = 1
    for level in maps:
        height, width = level.shape[2:]
        numbers = torch.arange(first_number, first_number + height * width, device=level.device).view(height, width)
        parts.append(functional.pad(numbers, (1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9))
        first_number += height * width
    return torch.cat(parts)
