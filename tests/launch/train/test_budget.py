"""The wall-clock budget, on a simulated clock."""

from types import SimpleNamespace

import pytest

from dotseg.core.errors import DotsegError
from dotseg.launch.train import budget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(wall_s=0.0, cpu_s=0.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(time=lambda: clock.wall_s, thread_time=lambda: clock.cpu_s))
    return clock


@pytest.mark.parametrize(("cpu_s", "end_time"), [(20, 175), (5, 160), (0.1, 153)])
def test_reserve_grows_with_the_load_up_to_a_limit(clock, cpu_s, end_time):
    time_budget = budget.TimeBudget(3)
    clock.wall_s, clock.cpu_s = 20, cpu_s
    assert time_budget.end_time == pytest.approx(end_time)
    time_budget.check_remaining_time(end_time - 21, "training")
    with pytest.raises(DotsegError, match=r"--minutes 3 cannot hold.* at least 4\.0 minutes"):
        time_budget.check_remaining_time(end_time + 40, "training")


@pytest.mark.parametrize(
    ("deadline", "options", "count"),
    [(35, {}, 3), (-1, {}, 1), (None, {}, 5), (8, {"min_count": 0, "estimate_s": 10}, 0)],
)
def test_iteration_stops_before_the_item_that_would_pass_the_deadline(clock, deadline, options, count):
    for _ in budget.iterate_until_deadline(range(5), deadline, **options):
        clock.wall_s += 10
    assert clock.wall_s == 10 * count
