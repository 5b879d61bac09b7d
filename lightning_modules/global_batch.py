"""Computing a training step on the global batch, so that its gradient does not depend on the number of ranks.

DDP averages the ranks' gradients, which suffices for a loss that is a mean over samples. Batch norm, Dice and the
entropy network's KL divergence couple the samples, so they need values from all ranks. Outside
`BatchSharding.activate`, each function here treats its argument as the whole batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_active_sharding: ContextVar["BatchSharding | None"] = ContextVar("sharding", default=None)


@dataclass(frozen=True)
class BatchSharding:
    """The division of a batch into equal shards. Rank r has shard r % `shard_count`, so further ranks are replicas.

    Attributes:
        group: The process group for tensors. None selects the default group.
    """

    shard_count: int
    group: Any = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run a forward pass on this rank's shard, with the batch norm statistics of the global batch."""
        token = _active_sharding.set(self)
        try:
            with _GlobalBatchNormMode():
                yield
        finally:
            _active_sharding.reset(token)


def sum_over_shards(values: Tensor) -> Tensor:
    """Return the differentiable sum of `values` over all shards."""
    if not (sharding := _active_sharding.get()):
        return values
    is_replica = distributed.get_rank() >= sharding.shard_count
    return _AllReduceSum.apply(values * (not is_replica), sharding.group)


def gather_batch(shard: Tensor, padding_value: int = 0) -> Tensor:
    """Concatenate all shards along axis 0, differentiably. Other axes are padded at their end to a common size."""
    if not (sharding := _active_sharding.get()):
        return shard
    shapes: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(shapes, tuple(shard.shape))
    shard_shapes = np.array(shapes[: sharding.shard_count])
    first_row = shard_shapes[: distributed.get_rank() % sharding.shard_count, 0].sum()
    window = slice(first_row, first_row + len(shard)), *map(slice, shard.shape[1:])
    global_shape = shard_shapes[:, 0].sum(), *shard_shapes[:, 1:].max(0)
    values = shard.new_zeros(global_shape, dtype=torch.float32)  # gloo sums neither booleans nor int16
    values[window] = shard.float() - padding_value
    return (sum_over_shards(values) + padding_value).to(shard.dtype)


def map_over_shards(function: Callable[[Tensor], Tensor], global_batch: Tensor) -> Tensor:
    """Return `function(global_batch)`, of which each rank computes the rows of one shard."""
    if not (sharding := _active_sharding.get()):
        return function(global_batch)
    shard = global_batch.tensor_split(sharding.shard_count)[distributed.get_rank() % sharding.shard_count]
    return gather_batch(function(shard))


def compute_shard_weight(count: Tensor) -> Tensor | float:
    """Return the factor for this shard's mean over `count` items, with which DDP's average is the global mean."""
    if not (sharding := _active_sharding.get()):
        return 1.0
    return sharding.shard_count * count / sum_over_shards(count).clamp(min=1)


def use_main_rank_seed() -> None:
    """Restart torch's generators from the seed of rank 0, so that all ranks draw the same noise."""
    if _active_sharding.get():
        seeds = [torch.initial_seed()]
        distributed.broadcast_object_list(seeds)
        torch.manual_seed(seeds[0])


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(gradient, ctx.group), None


class _GlobalBatchNormMode(TorchFunctionMode):
    """Replaces `functional.batch_norm` in any module. `nn.SyncBatchNorm` has no CPU kernel, and replaces modules."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_training_norm = func is functional.batch_norm and kwargs["training"]
        return (_compute_global_batch_norm if is_training_norm else func)(*args, **kwargs)


def _compute_global_batch_norm(
    maps: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise (B, C, ...) `maps` as `functional.batch_norm` does in training, with one collective."""
    values = maps.float().movedim(1, -1)  # (B, ..., C)
    local_count = values[..., 0].numel()
    local_variance, local_mean = (part.double() for part in torch.var_mean(values.flatten(0, -2), 0, correction=0))
    moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance + local_mean.square()])
    count, total, square_total = sum_over_shards(local_count * moments.nan_to_num())  # an empty shard's are NaN
    mean = total / count
    variance = square_total / count - mean.square()
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().float(), momentum)
        running_var.lerp_((variance * count / (count - 1)).detach().float(), momentum)
    scale = (variance + eps).rsqrt().float() * (1 if weight is None else weight)
    normalised = (values - mean.float()) * scale + (0 if bias is None else bias)
    return normalised.movedim(-1, 1).to(maps.dtype)
