"""Long work in slices, between which the event loop turns."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

SLICE_STREAMS = 96

_T = TypeVar("_T")


async def in_slices(items: Iterable[_T], size: int = SLICE_STREAMS) -> AsyncIterator[list[_T]]:
    """Yield the items a few at a time. If one slice holds them all, it never pauses."""
    rest = iter(items)
    while some := list(islice(rest, size)):
        yield some
        if len(some) == size:
            await asyncio.sleep(0)


def wake_in_slices(waiting: list[asyncio.Future[None]], start: int = 0) -> None:
    """Give futures their result, a slice in each turn of the loop."""
    for each in waiting[start : start + SLICE_STREAMS]:
        if not each.done():
            each.set_result(None)
    if start + SLICE_STREAMS < len(waiting):
        asyncio.get_running_loop().call_soon(wake_in_slices, waiting, start + SLICE_STREAMS)
