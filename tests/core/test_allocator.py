import os
import platform
import subprocess
import sys

import pytest

_SCRIPT = """
import psutil
from dotseg.core.allocator import retain_freed_memory

def measure_rss_after_large_allocation_mb():
    block = b"x" * 300_000_000
    del block
    return psutil.Process().memory_info().rss // 1_000_000

with retain_freed_memory():
    print(measure_rss_after_large_allocation_mb())
print(measure_rss_after_large_allocation_mb())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc's mallopt")
def test_retain_freed_memory_holds_memory_only_within_block():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", _SCRIPT]
    stdout = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    during_mb, after_mb = map(int, stdout.split())
    assert after_mb < 100 < 300 < during_mb
