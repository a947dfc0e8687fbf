"""The tuning of glibc's allocator. With another C library, nothing is done."""

import asyncio
import ctypes
import mmap
import time
from pathlib import Path

from kvindex.indexer.index.table import BlockTable

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 4 * 2**20
_LOOK_SECONDS = 0.5
_MOST_ENTRIES = 2_000_000
"""Releasing walks the whole heap. Beside a larger index it would stall scores, and gain a smaller share."""


def keep_large_buffers() -> None:
    """Keep a long prompt's freed buffers, which would otherwise be faulted in anew for each request."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)


async def release_after_bursts(table: BlockTable) -> None:
    """Give back the memory that a burst of events took in ZMQ's queues, which the allocator would keep."""
    if not hasattr(_LIBC, "malloc_trim"):
        return
    settled = _resident_bytes()
    while True:
        before = time.process_time()
        await asyncio.sleep(_LOOK_SECONDS)
        is_calm = time.process_time() - before < _LOOK_SECONDS / 2
        if is_calm and table.entries <= _MOST_ENTRIES and _resident_bytes() > settled + 2 * _KEPT_BYTES:
            _LIBC.malloc_trim(0)
            settled = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
