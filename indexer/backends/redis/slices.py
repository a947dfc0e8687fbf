"""Long work in slices, between which the event loop turns."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

SLICE_STREAMS = 256

_T = TypeVar("_T")


async def in_slices(items: Iterable[_T], size: int = SLICE_STREAMS) -> AsyncIterator[list[_T]]:
    """Yield the items a few at a time. If one slice holds them all, it never pauses."""
    rest = iter(items)
    while some := list(islice(rest, size)):
        yield some
        if len(some) == size:
            await asyncio.sleep(0)
