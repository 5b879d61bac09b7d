"""The wall-clock budget of a command. Deadlines are `time.time()` timestamps, or None for no limit."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dotseg.core.errors import DotsegError

T = TypeVar("T")
_RESERVE_S = 5  # on an idle machine, for saving the weights, closing the log and writing the report
_MIN_LOAD_SAMPLE_S = 2
_MAX_RESERVE_FRACTION = 0.15


class TimeBudget:
    """A budget of `minutes` that starts on construction. With None, it sets no deadlines."""

    def __init__(self, minutes: float | None) -> None:
        self.minutes = minutes
        self._start_time = time.time()
        self._start_cpu_s = time.thread_time()

    @property
    def end_time(self) -> float | None:
        """The deadline of all work, which leaves a reserve that grows with the machine's load."""
        if self.minutes is None:
            return None
        elapsed_s = time.time() - self._start_time
        cpu_s = time.thread_time() - self._start_cpu_s
        slowdown = elapsed_s / cpu_s if elapsed_s > max(_MIN_LOAD_SAMPLE_S, cpu_s) and cpu_s else 1
        reserve_s = max(min(_RESERVE_S * slowdown, _MAX_RESERVE_FRACTION * 60 * self.minutes), _RESERVE_S)
        return self._start_time + 60 * self.minutes - reserve_s

    def compute_deadline(self, fraction: float = 1.0) -> float | None:
        """Return the timestamp at which `fraction` of the remaining budget will have elapsed."""
        return compute_partial_deadline(self.end_time, fraction)

    def check_remaining_time(self, required_s: float, purpose: str) -> None:
        """Raise a `DotsegError` if less than `required_s` is left. `purpose` names what takes that time."""
        remaining_s = compute_remaining_seconds(self.end_time)
        if self.minutes is not None and remaining_s < required_s:
            min_minutes = self.minutes + (required_s - remaining_s) / 60
            raise DotsegError(
                f"--minutes {self.minutes:g} cannot hold: on this machine, start-up and {purpose} take at least "
                f"{min_minutes:.1f} minutes; pass --minutes {math.ceil(2 * min_minutes)} or more, or leave it out"
            )


def compute_remaining_seconds(deadline: float | None) -> float:
    """Return the time until `deadline`, which is infinite for None."""
    return math.inf if deadline is None else deadline - time.time()


def compute_partial_deadline(deadline: float | None, fraction: float) -> float | None:
    """Return the timestamp at which `fraction` of the time from now until `deadline` will have elapsed."""
    if deadline is None:
        return None
    now = time.time()
    return now + fraction * (deadline - now)


def iterate_until_deadline(
    items: Iterable[T], deadline: float | None, min_count: int = 1, estimate_s: float = 0.0
) -> Iterator[T]:
    """Yield `min_count` items, and then more while the mean time that the caller spends on one is left.

    Args:
        estimate_s: The time for one item, until the first has been measured.
    """
    start_time = time.time()
    for count, item in enumerate(items):
        mean_duration_s = (time.time() - start_time) / count if count else estimate_s
        if count >= min_count and compute_remaining_seconds(deadline) < mean_duration_s:
            return
        yield item
