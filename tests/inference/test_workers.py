import operator
import os
import signal
import time
from functools import partial

import psutil
import pytest
import torch

from dotseg.core.errors import DotsegError
from dotseg.inference import workers
from dotseg.inference.workers import map_in_processes, map_in_threads


def test_map_in_threads_partitions_and_restores_torch_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        results = list(map_in_threads(lambda item: (item, torch.get_num_threads()), "abcde", 2))
        assert results == [(item, 2) for item in "abcde"]
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(thread_count)


def test_map_in_processes_keeps_the_order_and_divides_the_threads(monkeypatch):
    monkeypatch.setattr(workers, "get_thread_count", lambda: 6)
    assert list(map_in_processes(operator.neg, range(20), 2)) == [-number for number in range(20)]
    assert list(map_in_processes(os.getenv, ["OMP_NUM_THREADS"], 2)) == ["3"]


def test_map_in_processes_raises_an_input_error_of_a_worker(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        list(map_in_processes(os.stat, [tmp_path, tmp_path / "missing"], 1))


def test_map_in_processes_reports_a_killed_worker():
    with pytest.raises(DotsegError, match=r"a worker process was killed by signal 9 .* memory ran out"):
        list(map_in_processes(signal.raise_signal, [signal.SIGKILL] * 9, 1))


def test_closing_map_in_processes_ends_its_workers():
    results = map_in_processes(operator.call, [os.getpid, partial(time.sleep, 600)], 1)
    process_id = next(results)
    results.close()
    assert not psutil.pid_exists(process_id)
