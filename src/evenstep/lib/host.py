"""The CPU's cores, its memory allocator and Python's garbage collector."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
GLIBC_DEFAULTS = 65536, 128 * 1024  # it has no way to read them


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands each large block back to the system, so every step would fault its pages in again."""
    libc = None if any(name.startswith("MALLOC_") for name in os.environ) else glibc()

    def tune(most_mapped_blocks: int, most_kept_bytes: int) -> None:
        if libc:
            libc.mallopt(M_MMAP_MAX, most_mapped_blocks)
            libc.mallopt(M_TRIM_THRESHOLD, most_kept_bytes)

    tune(0, 2**31 - 1)
    try:
        yield
    finally:
        tune(*GLIBC_DEFAULTS)


def return_freed_memory() -> None:
    """For the end of a phase, whose kept memory would otherwise add to the peak of the next."""
    if libc := glibc():
        libc.malloc_trim(0)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For work that makes many small objects. Each collection of garbage may walk all of torch."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
