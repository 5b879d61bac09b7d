"""Avoiding page faults for large tensors.

glibc returns every large tensor to the operating system, which zeroes it page by page at the next allocation. On a
CPU that can take a third of a training step.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of mallopt(3), from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_RETAIN_MEMORY_OPTIONS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
# Any call of mallopt disables glibc's dynamic thresholds. These are the values that they reach with large arrays.
_DEFAULT_OPTIONS = {_M_MMAP_MAX: 65_536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}


def request_huge_pages() -> None:
    """Make torch ask Linux for transparent huge pages. It reads the variable once, at its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process until the block exits. With a C library other than glibc, do nothing."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _RETAIN_MEMORY_OPTIONS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _DEFAULT_OPTIONS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
