"""Progress on standard error: a bar in a terminal, and otherwise a log line every 30 seconds."""

import logging
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")
log = logging.getLogger("dotseg")
_LOG_INTERVAL_S = 30


class ProgressReporter:
    """Reports the progress of one task. The caller must call `close`."""

    def __init__(self, title: str) -> None:
        console = Console(stderr=True)
        self.title = title
        can_draw_bar = console.is_terminal and threading.current_thread() is threading.main_thread()
        self.bar = Progress(console=console, transient=True, redirect_stdout=False) if can_draw_bar else None
        self.last_log_time = time.monotonic()
        log.info(title)
        if self.bar:
            self.task_id = self.bar.add_task(title, total=1)
            self.bar.start()

    def update(self, fraction: float, status: str = "") -> None:
        """Report the completed `fraction`, in [0, 1], with an optional `status` after the title."""
        if self.bar:
            self.bar.update(self.task_id, completed=fraction, description=f"{self.title} {status}")
        elif time.monotonic() - self.last_log_time > _LOG_INTERVAL_S:
            self.last_log_time = time.monotonic()
            log.info("%s: %.0f%% %s", self.title, 100 * fraction, status)

    def close(self) -> None:
        """Remove the bar."""
        if self.bar:
            self.bar.stop()


def iterate_with_progress(items: Collection[T], title: str) -> Iterator[T]:
    """Yield the items, and report progress under `title`."""
    reporter = ProgressReporter(title)
    try:
        for completed_count, item in enumerate(items, 1):
            yield item
            reporter.update(completed_count / len(items))
    finally:
        reporter.close()


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up per record, since a progress bar replaces it to print messages above the bar.
        print(self.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Send dotseg's messages to standard error."""
    log.handlers = [_StderrHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
