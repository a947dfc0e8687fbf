"""Batches, in which the writes of many streams share a round trip or a script."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


class Batcher(Generic[_Part, _Result]):
    """Sends the parts that tasks hand in together as one batch. If that fails, all of them do."""

    def __init__(
        self,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        send: Callable[[list[_Part]], Awaitable[Sequence[_Result]]],
        most_size: int,
        most_at_once: int = 8,
    ) -> None:
        """`send` returns a result for each part. A batch is over `most_size` only if its one part is."""
        self._spawn = spawn
        self._send = send
        self._most_size = most_size
        self._turns = asyncio.Semaphore(most_at_once)
        self._open: list[tuple[_Part, asyncio.Future[_Result]]] | None = None
        self._size = 0

    def add(self, part: _Part, size: int) -> asyncio.Future[_Result]:
        """Hand in a part. It is left out if its future is cancelled before the batch has its turn."""
        if self._open is None or self._size + size > self._most_size:
            self._open, self._size = [], 0
            self._spawn(self._dispatch(self._open))
        self._size += size
        self._open.append((part, future := asyncio.get_running_loop().create_future()))
        return future

    async def _dispatch(self, batch: list[tuple[_Part, asyncio.Future[_Result]]]) -> None:
        async with self._turns:
            if self._open is batch:
                self._open = None
            batch = [each for each in batch if not each[1].done()]
            try:
                results = await self._send([part for part, _ in batch]) if batch else ()
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
