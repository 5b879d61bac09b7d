"""The sample counts by which a standard Mask R-CNN divides its loss terms. Several ranks must share them."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

COUNT_NAME_BY_LOSS = {
    "loss_rpn_cls": "anchor_count",
    "loss_rpn_bbox": "anchor_count",
    "loss_cls": "roi_count",
    "loss_bbox": "roi_count",
    "loss_mask": "mask_count",
}


def compute_losses_and_counts(model: Any, inputs: Tensor, data_samples: list[Any]) -> dict[str, Any]:
    """Return the terms of `model.loss`, with the counts that `COUNT_NAME_BY_LOSS` names."""
    counts = dict.fromkeys(COUNT_NAME_BY_LOSS.values(), 0.0)  # a head without samples does not call its loss

    def record_count(name: str, _: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        counts[name] = float(kwargs.get("avg_factor", len(args[0])))

    loss_modules = model.rpn_head.loss_cls, model.roi_head.bbox_head.loss_cls, model.roi_head.mask_head.loss_mask
    with ExitStack() as hooks:
        for name, loss_module in zip(counts, loss_modules, strict=True):
            hooks.enter_context(loss_module.register_forward_pre_hook(partial(record_count, name), with_kwargs=True))
        losses: dict[str, Any] = model(inputs, data_samples, mode="loss")
    return losses | {name: torch.tensor(count, device=inputs.device) for name, count in counts.items()}
