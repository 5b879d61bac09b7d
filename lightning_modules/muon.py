"""The Muon optimiser (Jordan et al., 2024) for convolution kernels.

torch's accepts only 2-D parameters. timm's always computes in bfloat16, which on a CPU without that type takes seven
times as long, about as long as the rest of a step.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dotseg.lightning_modules.cuda_graphs import GraphedFunction

_MOMENTUM = 0.95
_ITERATION_COUNT = 5


class MuonAdamW(torch.optim.AdamW):
    """Orthogonalised momentum for the hidden convolution kernels, and AdamW for the other parameters.

    Args:
        pretrained: A submodule that uses AdamW throughout, at `pretrained_lr`.
        head: A submodule that uses AdamW at `head_lr`.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        weight_decay: float,
        pretrained: nn.Module | None = None,
        pretrained_lr: float = 0,
        head: nn.Module | None = None,
        head_lr: float = 0,
    ) -> None:
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        pretrained_parameters = set(pretrained.parameters()) if pretrained else set()
        head_parameters = list(head.parameters()) if head else []
        convolutions = (module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Conv3d))
        hidden_kernels = {conv.weight for conv in convolutions if conv.in_channels > 1 and conv.kernel_size[0] > 1}
        excluded = pretrained_parameters | set(head_parameters)
        from_scratch = [parameter for parameter in trainable if parameter not in excluded]
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in from_scratch if parameter not in hidden_kernels]},
            {"params": [parameter for parameter in from_scratch if parameter in hidden_kernels]},
        ]
        if fine_tuned := [parameter for parameter in trainable if parameter in pretrained_parameters]:
            groups.append({"params": fine_tuned, "lr": pretrained_lr})
        if head_parameters:
            groups.append({"params": head_parameters, "lr": head_lr})
        super().__init__(groups, lr, weight_decay=weight_decay, foreach=True)
        self._compute_updates: Callable[[list[Tensor]], list[Tensor]] = _compute_updates

    def enable_cuda_graph(self) -> None:
        """Replay the Newton-Schulz iterations, some thirty small kernels per convolution, as one CUDA graph."""
        self._compute_updates = GraphedFunction(_compute_updates)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the hidden kernels with Muon, and then all other parameters with AdamW."""
        loss = closure() if closure else None
        self._update_hidden_kernels(self.param_groups[1])
        super().step()
        return loss

    @torch.no_grad()
    def _update_hidden_kernels(self, group: dict[str, Any]) -> None:
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        if not kernels:
            return
        gradients = [kernel.grad for kernel in kernels]
        for kernel in kernels:
            kernel.grad = None  # so that AdamW skips it
            if not self.state[kernel]:  # AdamW's load_state_dict requires a `step`
                self.state[kernel] = {"step": torch.zeros(()), "momentum": torch.zeros_like(kernel)}
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        directions = list(torch._foreach_lerp(gradients, momenta, _MOMENTUM))
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(kernels, self._compute_updates(directions), alpha=group["lr"])


def _compute_updates(directions: list[Tensor]) -> list[Tensor]:
    """Orthogonalise each (out, in, ...) kernel, and scale it like an AdamW step, so that one rate serves both."""
    updates = []
    for direction in directions:
        matrix = orthogonalise_matrix(direction.flatten(1))
        update = torch.empty_like(direction).copy_(matrix.view(direction.shape))  # in the kernel's dtype and layout
        updates.append(update.mul_(0.2 * math.sqrt(max(matrix.shape))))
    return updates


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Bring the singular values of a (rows, columns) matrix near 1, by five Newton-Schulz iterations.

    Each iteration multiplies the matrix by a polynomial of its Gram matrix. A kernel has far fewer rows than columns,
    so the iterations update only (rows, rows) matrices, and their product is applied once.
    """
    x = matrix.float()  # the Gram matrix squares the condition number, which bfloat16 cannot hold
    x = x / x.norm().clamp(min=1e-7)
    gram = x @ x.T
    product = _evaluate_polynomial(gram)
    factor = product
    for _ in range(_ITERATION_COUNT - 1):
        gram = factor @ gram @ factor
        factor = _evaluate_polynomial(gram)
        product = factor @ product
    return product @ x


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return 3.4445 I - 4.775 G + 2.0315 G² for the Gram matrix G."""
    polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    polynomial.diagonal().add_(3.4445)
    return polynomial
