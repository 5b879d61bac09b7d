"""Work beside the page: a periodic thread, and low-priority processes that it supervises."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from subprocess import Popen

from dotseg.core.errors import DotsegError
from dotseg.core.subprocesses import spawn_subprocess

log = logging.getLogger("dotseg")
POLL_INTERVAL_S = 0.3
MAX_RESTARTS = 3


@contextmanager
def run_in_background(step: Callable[[], None]) -> Iterator[None]:
    """Call `step` periodically in a thread until the block ends. Each distinct file error is logged once."""
    stop_event = threading.Event()

    def repeat_step() -> None:
        logged_messages = set()
        while True:
            try:
                step()
            except (DotsegError, OSError) as error:
                if str(error) not in logged_messages:
                    logged_messages.add(str(error))
                    log.error("%s", error)
            if stop_event.wait(POLL_INTERVAL_S):
                return

    thread = threading.Thread(target=repeat_step, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


class WorkerProcess:
    """A restartable subprocess that runs `task` at the lowest priority."""

    def __init__(self, task: Callable[[], None]) -> None:
        self._task = task
        self._exit_stack = ExitStack()
        self.process: Popen[bytes] | None = None

    def start(self) -> None:
        """Start the process, unless one was started and not stopped since."""
        if self.process is None:
            thread_count = os.environ.get("OMP_NUM_THREADS") or str(max((os.cpu_count() or 1) - 1, 1))
            task = partial(_run_at_low_priority, self._task)
            self.process = self._exit_stack.enter_context(spawn_subprocess(task, {"OMP_NUM_THREADS": thread_count}))

    def get_exit_code(self) -> int | None:
        """Return the exit code of a process that has ended by itself, or None."""
        return self.process.poll() if self.process else None

    def stop(self) -> None:
        """Kill the process if it is running."""
        self._exit_stack.close()
        self.process = None


def _run_at_low_priority(task: Callable[[], None]) -> None:
    os.nice(19)
    log.setLevel(logging.ERROR)
    task()
