"""The default of `--max-blocks`: as many entries as fit in the memory that this process may use."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from kvindex.indexer.settings import DEFAULT_MAX_BLOCKS

ENTRY_BYTES = 100
"""The most that an entry takes: on a Redis writer, just after its tables have grown."""
RESERVED_BYTES = 3 * 2**29
"""For the interpreter, tokenizers, queues and request bodies. At most half of the memory is set aside."""

_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""By a control group's controller, its mount and the file with its limit: in version 2, and in version 1."""


def blocks_that_fit(num_bytes: int) -> int:
    """Return how many index entries fit in this much memory.

    >>> blocks_that_fit(4 * 2**30), blocks_that_fit(2**29), blocks_that_fit(2**40)
    (26843545, 2684354, 100000000)
    """
    return min(DEFAULT_MAX_BLOCKS, (num_bytes - min(RESERVED_BYTES, num_bytes // 2)) // ENTRY_BYTES)


def memory_limit(root: Path = Path("/")) -> int:
    """The least of the machine's memory, the process's own limits, and those of its control groups."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _limit_files(root):
        with suppress(OSError, ValueError):  # It is not there, or says "max".
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yield the files that may limit our control group.

    Its ancestors limit it too, and in a container the mount itself is the group.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _LIMIT_FILES:
                mount, name = _LIMIT_FILES[controller]
                path = PurePath(group.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / mount / each / name for each in (path, *path.parents))
