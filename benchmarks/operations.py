"""Counting, on a CPU, what limits speed on a GPU: kernel launches and host-device synchronisations."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The host needs the result of these operations, or its shape.
_SYNCHRONISING_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "_unique", "nms")


class OperationCounter(TorchDispatchMode):
    """Counts the operations that torch dispatches.

    Attributes:
        operation_count: Excludes views, which launch no kernel.
        synchronisation_count: A lower bound, since copies between host and device do not occur on a CPU.
    """

    operation_count = 0
    synchronisation_count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        has_boolean_index = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        if not function.is_view:
            self.operation_count += 1
        if has_boolean_index or name.startswith(_SYNCHRONISING_OPERATIONS):
            self.synchronisation_count += 1
        return function(*args, **(kwargs or {}))


def count_operations(function: Callable[[], object]) -> OperationCounter:
    """Call `function`, and return the counts of its torch operations."""
    counter = OperationCounter()
    with counter:
        function()
    return counter
