"""What a process holds, for tests that it does not grow."""

import ctypes
import gc
import re
import sys
from pathlib import Path

from tests.support import KiB, threads_and_descriptors


class MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j"]
    ]


def footprint(not_ours=0):
    """`not_ours` is of the heap."""
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # 4,096 names
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    libc.malloc_trim(0)
    heap, status = libc.mallinfo2(), Path("/proc/self/status").read_text()
    threads, descriptors = threads_and_descriptors()
    return {
        "objects": sys.getallocatedblocks(),
        "heap_bytes": heap.used + heap.mapped - not_ours,
        "resident_bytes": KiB * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "threads": threads,
        "descriptors": descriptors,
    }
