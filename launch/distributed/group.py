"""The process group that this process has joined, if any. Querying it does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dotseg.core.hardware import Hardware
from dotseg.inference.devices import get_device_count


@dataclass
class RankGroup:
    """The state of one membership of a process group. It is discarded on leaving the group.

    Attributes:
        store: The `torch.distributed.Store` that all ranks share.
        nccl_group: The group for gradients, once it has been requested.
        task_in_progress: True from the broadcast of a task until every rank has finished it.
    """

    store: Any
    world_size: int
    nccl_group: Any = None
    task_in_progress: bool = False


# One per process, like torch's default process group, which it describes.
_current_group: RankGroup | None = None


@contextmanager
def activate_group(group: RankGroup) -> Iterator[RankGroup]:
    """Make `group` the current group for the duration of the block."""
    global _current_group
    _current_group = group
    try:
        yield group
    finally:
        _current_group = None


def get_current_group() -> RankGroup:
    """Return the group that this process has joined.

    Raises:
        RuntimeError: If it has joined none.
    """
    if _current_group is None:
        raise RuntimeError("this process has not joined a process group")
    return _current_group


def is_group_initialised() -> bool:
    """Return whether this process has joined a group."""
    return _current_group is not None


def is_group_desynchronised() -> bool:
    """Return whether a task was interrupted, so that the other ranks cannot take another."""
    return _current_group is not None and _current_group.task_in_progress


def get_rank_count(hardware: Hardware) -> int:
    """Return the size of the current group or, outside a group, the number of ranks that a task would start."""
    return _current_group.world_size if _current_group else get_device_count(hardware)
