"""Replaying a function's GPU kernels as one CUDA graph.

dotseg's networks are small, so launching their kernels from Python takes longer than running them.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

T = TypeVar("T")
_WARMUP_CALL_COUNT = 2  # cuDNN and cuBLAS allocate and synchronise in their first calls, which cannot be captured


class GraphedFunction(Generic[T]):
    """Wraps a function of CUDA tensors that has no host synchronisation and no data-dependent control flow.

    The first calls run eagerly, the next is captured, and later ones replay the capture. Each call runs the function's
    kernels exactly once, so side effects such as batch norm statistics equal those of eager calls. A change of the
    input shapes starts a new capture.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function = function
        self._stream = torch.cuda.Stream()
        self._shapes: list[torch.Size] = []
        self._eager_call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_inputs: list[Tensor] = []

    def __call__(self, inputs: Any) -> T:
        """Call the function on a nested structure of tensors. The next call overwrites the returned tensors."""
        tensors, structure = tree_flatten(inputs)
        shapes = [tensor.shape for tensor in tensors]
        if shapes != self._shapes:
            self._shapes = shapes
            self._eager_call_count = 0
            self._graph = None
        if self._eager_call_count < _WARMUP_CALL_COUNT:
            self._eager_call_count += 1
            return self._call_eagerly(inputs)
        if self._graph is None:
            self._static_inputs = [tensor.clone() for tensor in tensors]
            self._graph = torch.cuda.CUDAGraph()
            # In the default, global mode, an allocation by the data loader's pinning thread would abort the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._static_outputs = self._function(tree_unflatten(self._static_inputs, structure))
        torch._foreach_copy_(self._static_inputs, tensors)
        self._graph.replay()
        return self._static_outputs

    def _call_eagerly(self, inputs: Any) -> T:
        """Run on the capture stream, since the libraries keep their workspaces per stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self._function(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs
