"""The CPU's cores and its memory allocator."""

import ctypes
import os
import platform

import psutil

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system, so every step would fault its pages in again."""
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if (libc := glibc()) and not tuned_by_user:
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """For the end of a phase, whose kept memory would otherwise add to the peak of the next."""
    if libc := glibc():
        libc.malloc_trim(0)
