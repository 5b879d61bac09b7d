"""Ending a command when one of the ranks that it spawned dies.

Otherwise the main rank would wait in an NCCL collective until the timeout, which has to be longer than any stage.
"""

import _thread
import logging
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_bytes
from dotseg.core.subprocesses import describe_exit_status

log = logging.getLogger("dotseg")
_POLL_INTERVAL_S = 0.1
_EXIT_TIMEOUT_S = 2  # between a rank's connections closing and its exit status being available
_INTERRUPT_DELAY_S = 3  # for the main rank to fail by itself, as it does in a gloo collective
_FORCED_EXIT_DELAY_S = 20  # for the main rank to unwind after the interrupt


def record_rank_error(directory: Path, rank: int, error: Exception) -> None:
    """Store a spawned rank's exception, for the main rank's `RankWatchdog` to report."""
    first_line = str(error).strip().partition("\n")[0]
    message = first_line if isinstance(error, DotsegError) else f"{type(error).__name__}: {first_line}"
    write_bytes(directory / f"{rank}.error", message.encode(errors="backslashreplace"))


class RankWatchdog:
    """Monitors the spawned ranks from the main rank.

    Args:
        processes: By rank.
        directory: Where the ranks call `record_rank_error`.
    """

    def __init__(self, processes: Mapping[int, "subprocess.Popen[bytes]"], directory: Path) -> None:
        self._processes = processes
        self._directory = directory

    def find_failure(self) -> str | None:
        """Describe the rank that failed first, or return None. One failure causes exceptions in the other ranks."""
        error_paths = sorted(self._directory.glob("[0-9]*.error"), key=lambda path: path.stat().st_mtime_ns)
        for rank, process in self._processes.items():
            if (status := process.poll()) and not (self._directory / f"{rank}.error").exists():
                return f"rank {rank} {describe_exit_status(status)}"
        if error_paths:
            return f"rank {error_paths[0].stem} failed: {error_paths[0].read_bytes().decode()}"
        return None

    @contextmanager
    def monitor_ranks(self) -> Iterator[None]:
        """Run the block, and kill all spawned ranks if it fails.

        If a rank dies and the block cannot be interrupted, the failure is logged and the process exits with status 1.

        Raises:
            DotsegError: If a spawned rank has failed. The message names the rank and the cause.
        """
        finished = threading.Event()
        can_interrupt = threading.current_thread() is threading.main_thread()
        thread = threading.Thread(target=self._poll_ranks, args=(finished, can_interrupt), daemon=True)
        thread.start()
        try:
            yield
        except BaseException as error:
            finished.set()
            # torch.distributed reports a lost connection as a RuntimeError.
            failure = self._wait_for_failure(_EXIT_TIMEOUT_S if isinstance(error, RuntimeError) else 0)
            self._kill_ranks()  # before they see this rank leave, and each print a traceback
            if failure and not isinstance(error, DotsegError | GeneratorExit):
                raise DotsegError(failure) from error
            raise
        finally:
            finished.set()
            thread.join()

    def _wait_for_failure(self, timeout_s: float) -> str | None:
        deadline = time.monotonic() + timeout_s
        while not (failure := self.find_failure()) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_S)
        return failure

    def _poll_ranks(self, finished: threading.Event, can_interrupt: bool) -> None:
        while not (failure := self.find_failure()):
            if finished.wait(_POLL_INTERVAL_S):
                return
        if finished.wait(_INTERRUPT_DELAY_S):
            return
        if can_interrupt:
            _thread.interrupt_main()
        if finished.wait(_FORCED_EXIT_DELAY_S):
            return
        log.error("error: %s", failure)
        self._kill_ranks()
        os._exit(1)  # the main thread is blocked in native code

    def _kill_ranks(self) -> None:
        for process in self._processes.values():
            process.kill()
