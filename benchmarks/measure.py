"""Measuring the wall time and peak memory of a command, on Linux."""

import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil

DOTSEG = (sys.executable, "-m", "dotseg")
_POLL_INTERVAL_S = 0.05
_POLLS_PER_TREE_SAMPLE = 20  # reading the proportional set size of every process is slow
_ERROR_OUTPUT_LENGTH = 3000


class Measurement(NamedTuple):
    """A command's wall time, peak memory, and combined stdout and stderr."""

    seconds: float
    peak_gb: float
    output: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def measure_command(*command: object) -> Measurement:
    """Run a command to completion. Its memory is that of all its processes, with shared pages counted once.

    Raises:
        SystemExit: If the command fails.
    """
    arguments = list(map(str, command))
    samples_bytes = [0]
    has_exited = threading.Event()

    def sample_memory(root: psutil.Process) -> None:
        for poll_count in count(1):
            if has_exited.wait(_POLL_INTERVAL_S):
                return
            with suppress(psutil.Error, OSError):
                samples_bytes.append(_read_peak_rss_bytes(root.pid))
                if poll_count % _POLLS_PER_TREE_SAMPLE == 0 and (children := root.children(recursive=True)):
                    samples_bytes.append(sum(member.memory_full_info().pss for member in (root, *children)))

    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log_file:
        start_time = time.monotonic()
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file)
        threading.Thread(target=sample_memory, args=[psutil.Process(process.pid)], daemon=True).start()
        exit_status = process.wait()
        seconds = time.monotonic() - start_time
        has_exited.set()
        log_file.seek(0)
        output = log_file.read()
    if exit_status:
        sys.exit(f"{output[-_ERROR_OUTPUT_LENGTH:]}\nExit status {exit_status}: {' '.join(arguments)}")
    return Measurement(seconds, max(samples_bytes) / 1e9, output)


def _read_peak_rss_bytes(pid: int) -> int:
    """Read /proc, since getrusage reports the parent's size for a child that is smaller. A zombie gives 0."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(match[1]) if match else 0
