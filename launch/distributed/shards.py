"""Mapping a function over many items, on all ranks."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.core.progress import ProgressReporter
from dotseg.inference.devices import describe_devices
from dotseg.inference.workers import map_in_threads
from dotseg.launch.distributed.group import get_rank_count

T = TypeVar("T")
R = TypeVar("R")


class PerRankResource(Generic[T]):
    """A model or an open file that each rank loads on first use. Only `loader` is pickled."""

    def __init__(self, loader: Callable[[], T]) -> None:
        self.loader = loader

    @cached_property
    def value(self) -> T:
        """The resource of this process."""
        return self.loader()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerRankResource, (self.loader,)


def map_across_ranks(
    function: Callable[[T], R],
    items: Sequence[T],
    title: str,
    hardware: Hardware,
    use_threads: bool = False,
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order. A rank claims the next item whenever it is idle.

    With several ranks, nothing is yielded until every item has been processed.

    Args:
        title: Labels the progress bar.
        use_threads: Whether a rank may process several items at once.

    Raises:
        DotsegError, OSError: The first of these that `function` raised on any rank.
    """
    max_threads = len(items) if use_threads else 1
    rank_count = get_rank_count(hardware) if len(items) > 1 else 1
    with closing(ProgressReporter(f"{title} on {describe_devices(hardware, rank_count)}")) as progress:
        if rank_count == 1:
            for completed_count, result in enumerate(map_in_threads(function, items, max_threads), 1):
                progress.update(completed_count / len(items))
                yield result
            return
        from dotseg.launch.distributed.ranks import run_on_all_ranks  # imports torch

        process_shard = partial(_process_shard, function, items, max_threads, uuid.uuid4().hex)
        with run_on_all_ranks(process_shard, hardware):
            shards = process_shard(progress)
    results: dict[int, R] = {}
    for shard in shards:
        if isinstance(shard, Exception):
            raise shard
        results |= shard
    for index in range(len(items)):
        yield results.pop(index)


def _process_shard(
    function: Callable[[T], R],
    items: Sequence[T],
    max_threads: int,
    counter_name: str,
    progress: ProgressReporter | None = None,
) -> Any:
    """Process items until none is left, and gather the results on the main rank.

    Returns:
        On the main rank, a list with each rank's results by item index, or the error that stopped it. Elsewhere None.
    """
    from torch import distributed

    from dotseg.launch.distributed.ranks import increment_shared_counter

    def claim_indices() -> Iterator[int]:
        while (index := increment_shared_counter(counter_name) - 1) < len(items):
            if progress:
                progress.update(index / len(items))
            yield index

    shard: dict[int, R] | Exception
    try:
        shard = dict(map_in_threads(lambda index: (index, function(items[index])), claim_indices(), max_threads))
    except (DotsegError, OSError) as error:
        increment_shared_counter(counter_name, len(items))  # so that no rank claims another item
        shard = error
    shards: list[Any] | None = [None] * distributed.get_world_size() if distributed.get_rank() == 0 else None
    distributed.gather_object(shard, shards)
    return shards
