"""Running one task on several processes.

The main rank (rank 0) runs the command, and the other ranks run only the tasks that it broadcasts, so no stage runs
twice. The other ranks are started by torchrun, or else spawned here for the duration of one task.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import torch
from torch import distributed

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.core.subprocesses import spawn_subprocess
from dotseg.inference.devices import get_device_count, get_device_type
from dotseg.launch.distributed.group import (
    RankGroup,
    activate_group,
    get_current_group,
    get_rank_count,
    is_group_initialised,
)
from dotseg.launch.distributed.watchdog import RankWatchdog, record_rank_error

# A rank may be idle for a whole stage. A dead rank is detected by torchrun or by the watchdog instead.
_DISTRIBUTED_TIMEOUT = timedelta(days=30)
_STARTUP_POLL_INTERVAL_S = 0.05


@contextmanager
def run_on_all_ranks(task: Callable[[], object], hardware: Hardware) -> Iterator[None]:
    """Run `task` on every other rank while the main rank runs the block, and wait for all of them.

    Args:
        task: Is serialised with cloudpickle.
    """
    if get_rank_count(hardware) == 1:
        yield
        return
    with ExitStack() as stack:
        if not is_group_initialised():
            stack.enter_context(_spawn_local_ranks(get_device_count(hardware)))
        group = get_current_group()
        group.task_in_progress = True
        distributed.broadcast_object_list([(hardware, cloudpickle.dumps(task))])
        yield
        distributed.barrier()
        group.task_in_progress = False


def get_nccl_group() -> Any:
    """Return the process group for gradients. The first call creates it, and must be made on every rank."""
    group = get_current_group()
    if group.nccl_group is None:
        group.nccl_group = distributed.new_group(backend="nccl", timeout=_DISTRIBUTED_TIMEOUT)
    return group.nccl_group


def increment_shared_counter(name: str, amount: int = 1) -> int:
    """Atomically add to a counter that all ranks share, and return its new value. It starts at 0."""
    return int(get_current_group().store.add(name, amount))


@contextmanager
def join_as_main_rank(address: str = "env://", world_size: int = -1) -> Iterator[None]:
    """Join a process group as rank 0, and shut the other ranks down after the block. The defaults suit torchrun."""
    with activate_group(_join_process_group(address, 0, world_size)) as group:
        try:
            yield
        finally:
            if not group.task_in_progress:
                distributed.broadcast_object_list([None])
                distributed.barrier()
            distributed.destroy_process_group()


def run_worker_loop(address: str = "env://", rank: int = -1, world_size: int = -1) -> None:
    """Join a process group, and run the main rank's tasks until it shuts down. The defaults suit torchrun."""
    with activate_group(_join_process_group(address, rank, world_size)):
        while message := _receive_task():
            hardware, serialised_task = message
            if get_device_type(hardware) == "cuda":
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            task = cloudpickle.loads(serialised_task)  # after selecting the device, since this may load a model
            task()
            distributed.barrier()
        distributed.barrier()
        distributed.destroy_process_group()


def _receive_task() -> tuple[Hardware, bytes] | None:
    messages: list[tuple[Hardware, bytes] | None] = [None]
    distributed.broadcast_object_list(messages)
    return messages[0]


def _join_process_group(address: str, rank: int, world_size: int) -> RankGroup:
    """The default group uses gloo, so that control messages never wait for a GPU."""
    store, rank, world_size = next(distributed.rendezvous(address, rank, world_size, timeout=_DISTRIBUTED_TIMEOUT))
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=_DISTRIBUTED_TIMEOUT)
    return RankGroup(store, world_size)


@contextmanager
def _spawn_local_ranks(world_size: int) -> Iterator[None]:
    """Start ranks 1 to `world_size - 1` on this machine, and divide the CPU threads among all ranks."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # the loopback interface
    thread_count = torch.get_num_threads()
    threads_per_rank = max(thread_count // world_size, 1)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        address = (directory / "store").as_uri()
        processes = {}
        for rank in range(1, world_size):
            worker = partial(_run_spawned_worker, directory, address, rank, world_size)
            environment = {"LOCAL_RANK": str(rank), "OMP_NUM_THREADS": str(threads_per_rank)}
            processes[rank] = stack.enter_context(spawn_subprocess(worker, environment))
        watchdog = RankWatchdog(processes, directory)
        while len(list(directory.glob("*.ready"))) < len(processes):
            if failure := watchdog.find_failure():
                raise DotsegError(f"could not start {world_size} processes: {failure}; set hardware.devices to 1")
            time.sleep(_STARTUP_POLL_INTERVAL_S)
        stack.callback(torch.set_num_threads, thread_count)
        torch.set_num_threads(threads_per_rank)
        with join_as_main_rank(address, world_size), watchdog.monitor_ranks():
            yield


def _run_spawned_worker(directory: Path, address: str, rank: int, world_size: int) -> None:
    (directory / f"{rank}.ready").touch()
    try:
        run_worker_loop(address, rank, world_size)
    except Exception as error:
        record_rank_error(directory, rank, error)
        raise
