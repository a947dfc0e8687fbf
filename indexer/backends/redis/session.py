"""A writer's session with the store: its identity, calls and tasks, and what it last saw there."""

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, Final, TypeVar

from kvindex.errors import BehindError, StoreError
from kvindex.indexer.backends.redis.client import Command, RedisClient, Reply
from kvindex.indexer.backends.redis.freshness import StoreClock
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.slices import SLICE_STREAMS
from kvindex.indexer.backends.redis.table import StreamTable, TableContents
from kvindex.indexer.index.stream import StreamName
from kvindex.tasks import note_failure

logger = logging.getLogger("kvindex")

RETRY_SECONDS = 0.1
TASK_NAME = "writer"

_T = TypeVar("_T")
_TAKEOVERS_A_LOOK = 16
_TRIP_BYTES = 64 * 1024
_MOST_FLUSHES = 512
"""A flush lasts some ten turns of the loop. With too few at once, callers would get most of each turn."""
_FLUSHES_BEGUN_TOGETHER = 64


class _Trip:
    """The calls of several tasks, which are sent as one pipeline. If one fails, all do."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[tuple[Sequence[Command], asyncio.Future[list[Reply]]]] = []

    def add(self, calls: Sequence[Command]) -> asyncio.Future[list[Reply]]:
        self.size += sum(len(call.packed) for call in calls)
        self._parts.append((calls, asyncio.get_running_loop().create_future()))
        return self._parts[-1][1]

    async def make(self, client: RedisClient) -> None:
        """Send the calls of the tasks that still wait, and give each its replies or the error."""
        parts = [(calls, future) for calls, future in self._parts if not future.done()]
        try:
            replies = iter(await client.run([call for calls, _ in parts for call in calls]) if parts else ())
        except Exception as error:
            for _, future in parts:
                if not future.done():
                    future.set_exception(error)
        else:
            for calls, future in parts:
                own = list(islice(replies, len(calls)))
                if not future.done():
                    future.set_result(own)


class WriterSession:
    """Runs a writer's calls and tasks, and knows whether the store answers and what its table last held."""

    def __init__(
        self, client: RedisClient, names: KeyNames, lease_seconds: float, clock: Callable[[], float]
    ) -> None:
        self.client: Final = client
        self.names: Final = names
        self.table: Final = StreamTable(client, names)
        self.lease_seconds: Final = lease_seconds
        self.clock: Final = clock
        self.store_clock: Final = StoreClock()
        self.writer: Final = secrets.token_hex(8)
        # Waiting for a turn is what batches a stream's changes when there are many.
        self._flush_turns = asyncio.Semaphore(_MOST_FLUSHES)
        self._flush_starts = asyncio.Semaphore(_FLUSHES_BEGUN_TOGETHER)
        self.rewrite_turns: Final = asyncio.Semaphore(2)
        self.bulk_turns: Final = asyncio.Semaphore(2)
        self._trip_turns = asyncio.Semaphore(8)
        self._boarding: _Trip | None = None
        self._contents: TableContents | None = None
        self._fault: str | None = None
        self._num_stuck = self._takeovers_left = 0
        self._troubled = -math.inf
        self._lookers: list[asyncio.Future[None]] = []
        """Those who wait for the next contents."""
        self._renewed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def contents(self) -> TableContents | None:
        """The stream table, which is None until the store has answered, and again while it does not."""
        return self._contents

    @property
    def fault(self) -> str | None:
        return self._fault

    @property
    def is_stuck(self) -> bool:
        """Whether some write has failed, and is being tried again."""
        return self._num_stuck > 0

    @property
    def is_calm(self) -> bool:
        """Whether a missing lease shows that its writer is gone. After trouble with the store it does not."""
        return self.clock() - self._troubled > self.lease_seconds

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work as a task, at most until `stop`. A failure is logged and counted."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._note_end)
        return task

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @asynccontextmanager
    async def flush_turn(self) -> AsyncIterator[None]:
        """Enclose a flush. Only a few begin in one turn of the loop, so that it stays short."""
        async with self._flush_turns:
            await self._flush_starts.acquire()
            asyncio.get_running_loop().call_soon(self._flush_starts.release)
            yield

    async def try_once(self, *calls: Command) -> list[Reply]:
        """Run calls, or raise StoreError. The wait for a turn does not count against the timeout.

        Calls that are made together share a round trip, so many streams need few turns of a busy loop.
        """
        if (trip := self._boarding) is None or trip.size > _TRIP_BYTES:
            trip = self._boarding = _Trip()
            self.spawn(self._make(trip))
        return await trip.add(calls)

    async def run(self, *calls: Command) -> list[Reply]:
        """Run calls, however long the store takes to answer."""
        return await self._retry(partial(self.try_once, *calls), counts_as_stuck=True)

    async def remove(self, name: StreamName) -> None:
        """Remove a stream from the store, however long that takes."""
        await self._retry(partial(self.table.remove, name), counts_as_stuck=False)
        self.forget_contents()

    def note_fault(self, error: StoreError) -> None:
        if self._fault is None:
            logger.warning("events are kept until they can be written: %s", error)
        self._fault, self._contents = str(error), None
        self.note_trouble()

    def note_trouble(self) -> None:
        self._troubled = self.clock()

    def note_contents(self, contents: TableContents) -> None:
        if self._fault:
            logger.info("the store takes writes again")
        self._contents, self._fault, self._takeovers_left = contents, None, _TAKEOVERS_A_LOOK
        lookers, self._lookers = self._lookers, []
        _wake_in_slices(lookers)

    def forget_contents(self) -> None:
        """Keep a stream that comes back after its removal from being judged by the table as it was."""
        self._contents = None

    async def next_contents(self) -> None:
        self._lookers.append(looked := asyncio.get_running_loop().create_future())
        await looked

    @contextmanager
    def renewal(self) -> Iterator[None]:
        """Enclose a renewal of this writer's lease."""
        renewed, self._renewed = self._renewed, asyncio.Event()
        try:
            yield
        finally:
            renewed.set()

    async def next_renewal(self) -> None:
        """Wait for the end of a renewal that has not begun."""
        await self._renewed.wait()

    def evens_load(self, contents: TableContents, writer: str) -> bool:
        """Whether to take a stream from a living writer that has more. If so, it is counted as taken."""
        loads = contents.loads
        if loads[writer] - loads[self.writer] < 2 or not self._takeovers_left or not self.is_calm:
            return False
        self._takeovers_left -= 1
        loads.update({writer: -1, self.writer: 1})
        return True

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            note_failure(TASK_NAME, error)

    async def _make(self, trip: _Trip) -> None:
        async with self._trip_turns:
            if self._boarding is trip:
                self._boarding = None
            await trip.make(self.client)

    async def _retry(self, attempt: Callable[[], Awaitable[_T]], *, counts_as_stuck: bool) -> _T:
        is_stuck = False
        try:
            while True:
                try:
                    return await attempt()
                except StoreError as error:
                    self.note_fault(error)
                    if counts_as_stuck and not is_stuck:
                        self._num_stuck += 1
                        is_stuck = True
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._num_stuck -= is_stuck


def _wake_in_slices(waiting: list[asyncio.Future[None]], start: int = 0) -> None:
    for each in waiting[start : start + SLICE_STREAMS]:
        if not each.done():
            each.set_result(None)
    if start + SLICE_STREAMS < len(waiting):
        asyncio.get_running_loop().call_soon(_wake_in_slices, waiting, start + SLICE_STREAMS)


def checked(replies: Sequence[Reply]) -> Sequence[Reply]:
    """Raise BehindError if a script answered nothing, as it does when it finds what it did not expect."""
    if None in replies:
        raise BehindError
    return replies
