"""A fallback for mmcv's compiled extension, which mmcv-lite lacks and MMDetection imports.

Most instance segmentation models call only NMS, RoIAlign and, on a GPU, the focal loss. torchvision has all three.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn

import torch
from torch import Tensor
from torchvision import ops

_EXTENSION_MODULE_NAME = "mmcv._ext"


class _TorchvisionOps(ModuleType):
    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        return ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)

    @staticmethod
    def roi_align_forward(
        features: Tensor,
        rois: Tensor,
        output: Tensor,
        argmax_y: Tensor,
        argmax_x: Tensor,
        *,
        aligned_height: int,
        aligned_width: int,
        spatial_scale: float,
        sampling_ratio: int,
        pool_mode: int,
        aligned: bool,
    ) -> None:
        """Crops the mask targets. The RoI layers, which need gradients, set `use_torchvision`."""
        if pool_mode != 1:
            _raise_unsupported_op("roi_align with max pooling")
        size = [aligned_height, aligned_width]
        output.copy_(ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned))

    @staticmethod
    def sigmoid_focal_loss_forward(
        logits: Tensor, target: Tensor, weight: Tensor, output: Tensor, *, gamma: float, alpha: float
    ) -> None:
        output.copy_(_compute_focal_loss(logits, target, weight, gamma, alpha))

    @staticmethod
    def sigmoid_focal_loss_backward(
        logits: Tensor, target: Tensor, weight: Tensor, gradient: Tensor, *, gamma: float, alpha: float
    ) -> None:
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            loss = _compute_focal_loss(logits, target, weight, gamma, alpha).sum()
            gradient.copy_(torch.autograd.grad(loss, logits)[0])

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _raise_unsupported_op(name)


def _compute_focal_loss(logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """Compute (N, C) losses from (N, C) logits and (N,) classes, in which C means background."""
    if weight.numel():
        _raise_unsupported_op("sigmoid_focal_loss with class weights")
    truth = target[:, None] == torch.arange(logits.shape[1], device=target.device)
    return ops.sigmoid_focal_loss(logits, truth.to(logits.dtype), alpha, gamma)


def _raise_unsupported_op(name: str) -> NoReturn:
    raise NotImplementedError(
        f"the op '{name}' needs a compiled mmcv; dotseg supplies NMS, RoIAlign and the focal loss"
    )


def install_fallback_ops() -> None:
    """Register the fallback as `mmcv._ext`, unless a compiled mmcv is installed."""
    if find_spec(_EXTENSION_MODULE_NAME) is None:
        module = _TorchvisionOps(_EXTENSION_MODULE_NAME)
        module.__spec__ = ModuleSpec(_EXTENSION_MODULE_NAME, None)
        sys.modules[_EXTENSION_MODULE_NAME] = module
