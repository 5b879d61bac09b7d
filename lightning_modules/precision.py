"""bfloat16 inside networks, and float32 for geometry and losses.

Lightning's own mixed precision covers the whole step. MMDetection would then round box coordinates
to bfloat16, which has 8 bits: two pixels at x = 300.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_Forward = Callable[..., Any]


@cache
def has_fast_bfloat16(device_type: str) -> bool:
    """Return whether networks on `cpu` or `cuda` compute in bfloat16. `DOTSEG_PRECISION=float32` turns it off."""
    if os.environ.get("DOTSEG_PRECISION") == "float32":
        return False
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _AutocastForward:
    def __init__(self, module: nn.Module, float32_output: bool, forward: _Forward | None) -> None:
        self.module = module
        self.float32_output = float32_output
        self.forward = forward

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        device_type = next(self.module.parameters()).device.type
        forward = self.forward or type(self.module).forward
        if not has_fast_bfloat16(device_type):
            return forward(self.module, *inputs, **options)
        with torch.autocast(device_type, torch.bfloat16):
            outputs = forward(self.module, *inputs, **options)
        return tree_map_only(Tensor, Tensor.float, outputs) if self.float32_output else outputs


def use_mixed_precision(*modules: nn.Module, float32_output: bool = True, forward: _Forward | None = None) -> None:
    """Make each module compute in bfloat16 on hardware that supports it.

    Args:
        float32_output: Whether its outputs are cast back to float32.
        forward: Replaces the module's `forward`, and takes the module as its first argument.
    """
    if os.environ.get("DOTSEG_PRECISION") == "float32":
        torch.backends.cudnn.allow_tf32 = False  # cuDNN would otherwise round the operands to a 10-bit mantissa
    for module in modules:
        module.forward = _AutocastForward(module, float32_output, forward)


def use_float32(network: nn.Module) -> None:
    """Undo `use_mixed_precision` in every submodule."""
    for module in network.modules():
        if isinstance(module.forward, _AutocastForward):
            del module.forward


def cast_weights_to_bfloat16(network: nn.Module) -> None:
    """Cast the weights once for inference, where autocast would cast them at every call."""
    if has_fast_bfloat16(next(network.parameters()).device.type):
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d | nn.Linear):
                module.bfloat16()
