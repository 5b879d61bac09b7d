"""Processing several items at once: in threads, or in processes where the interpreter lock would be the limit."""

import logging
import pickle
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, TypeVar

from dotseg.core.errors import DotsegError
from dotseg.core.subprocesses import describe_exit_status, spawn_subprocess
from dotseg.inference.devices import get_thread_count

T = TypeVar("T")
R = TypeVar("R")
_MAX_WORKERS = 16  # each keeps an item in memory; the network's own threads occupy any further cores
_PENDING_ITEMS_PER_PROCESS = 4  # keeps all busy where slow items, such as tissue, alternate with fast ones
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def map_in_threads(function: Callable[[T], R], items: Iterable[T], item_count: int) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order, with a bounded number of items in progress.

    Args:
        item_count: The approximate number of items. It limits the number of threads, so 1 disables threading.
    """
    worker_count = min(get_thread_count(), item_count, _MAX_WORKERS)
    if worker_count < 2:
        yield from map(function, items)
        return
    with _partition_torch_threads(worker_count) as initialise_worker:
        pool = ThreadPoolExecutor(worker_count, initializer=initialise_worker)
        try:
            # The surplus keeps the workers busy while the caller runs.
            yield from _map_in_order(pool, function, items, worker_count + 1)
        finally:
            pool.shutdown(cancel_futures=True)


def map_in_processes(function: Callable[[T], R], items: Iterable[T], item_count: int) -> Generator[R, None, None]:
    """Like `map_in_threads`, in child processes that divide the cores. Each receives a pickled copy of `function`.

    Raises:
        DotsegError: If a process dies.
    """
    worker_count = min(get_thread_count(), item_count, _MAX_WORKERS)
    environment = dict.fromkeys(_THREAD_COUNT_VARIABLES, str(get_thread_count() // worker_count))
    pickled_function = pickle.dumps(function)
    idle_workers: SimpleQueue[Callable[[T], R]] = SimpleQueue()

    def call_idle_worker(item: T) -> R:
        call_worker = idle_workers.get()
        try:
            return call_worker(item)
        finally:
            idle_workers.put(call_worker)

    pool = ThreadPoolExecutor(worker_count)
    with ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)  # runs last, when no thread waits for a process
        for _ in range(worker_count):
            idle_workers.put(stack.enter_context(_start_worker(pickled_function, environment)))
        yield from _map_in_order(pool, call_idle_worker, items, _PENDING_ITEMS_PER_PROCESS * worker_count)


def _map_in_order(
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], max_pending_count: int
) -> Iterator[R]:
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > max_pending_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def _start_worker(pickled_function: bytes, environment: dict[str, str]) -> Iterator[Callable[[Any], Any]]:
    """Yield a proxy for the function in a new process. The first call sends it, so that processes start at once."""
    connection, child_connection = Pipe()
    descriptor = child_connection.fileno()
    unsent = [pickled_function]
    with spawn_subprocess(partial(_serve_calls, descriptor), environment, [descriptor]) as process:
        child_connection.close()

        def call_function(item: object) -> Any:
            try:
                if unsent:
                    connection.send_bytes(unsent.pop())
                connection.send(item)
                result = connection.recv()
            except (EOFError, OSError):
                raise DotsegError(f"a worker process {describe_exit_status(process.wait())}") from None
            if isinstance(result, Exception):
                raise result
            return result

        yield call_function


def _serve_calls(descriptor: int) -> None:
    logging.disable(logging.WARNING)  # the parent has logged the warnings of opening the same files
    connection = Connection(descriptor)
    function = connection.recv()
    while True:
        item = connection.recv()
        try:
            result = function(item)
        except (DotsegError, OSError, MemoryError) as error:
            result = error
        connection.send(result)


@contextmanager
def _partition_torch_threads(worker_count: int) -> Iterator[Callable[[], None] | None]:
    """Yield an initialiser that gives a worker its part of torch's threads and this rank's GPU. None without torch."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield None
        return
    thread_count = torch.get_num_threads()
    gpu_index = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def initialise_worker() -> None:
        torch.get_num_threads()  # triggers the thread's lazy initialisation, which would undo the next line
        torch.set_num_threads(thread_count // worker_count)
        if gpu_index is not None:
            torch.cuda.set_device(gpu_index)  # a new thread starts on GPU 0, whatever its rank

    try:
        yield initialise_worker
    finally:
        torch.set_num_threads(thread_count)
