"""A sequence that loads each item on access, so that only one is in memory at a time."""

from collections.abc import Callable, Sequence
from typing import Any


class LazySequence(Sequence[Any]):
    """Item i is `load_item(sources[i])`. Nothing is cached."""

    def __init__(self, load_item: Callable[[Any], Any], sources: Sequence[Any]) -> None:
        self.load_item = load_item
        self.sources = sources

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: Any) -> Any:
        return self.load_item(self.sources[index])
