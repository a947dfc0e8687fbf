"""A writer's session with the store: its identity, calls and tasks, and what it last saw there."""

import asyncio
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Final, TypeVar

from kvindex.errors import BehindError, StoreError
from kvindex.indexer.backends.redis.batches import Batcher
from kvindex.indexer.backends.redis.beats import Beats
from kvindex.indexer.backends.redis.client import Command, RedisClient, Reply
from kvindex.indexer.backends.redis.freshness import StoreClock
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.slices import wake_in_slices
from kvindex.indexer.backends.redis.table import Row, StreamTable, TableContents
from kvindex.indexer.index.stream import StreamName
from kvindex.tasks import note_failure

logger = logging.getLogger("kvindex")

RETRY_SECONDS = 0.1
TASK_NAME = "writer"

_T = TypeVar("_T")
_TAKEOVERS_A_LOOK = 16
_TRIP_BYTES = 64 * 1024
_LEAST_ROW_BYTES = 512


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
        self.beats: Final = Beats(clock)
        self.rewrite_turns: Final = asyncio.Semaphore(2)
        self._calls = Batcher(self.spawn, self._send_calls, _TRIP_BYTES)
        self._rows = Batcher(self.spawn, self.table.publish, _TRIP_BYTES)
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

    async def try_once(self, *calls: Command) -> list[Reply]:
        """Run calls, or raise StoreError. The wait for a turn does not count against the timeout.

        Calls that are made together share a round trip, so many streams need few turns of a busy loop.
        """
        return await self._calls.add(calls, sum([len(call.packed) for call in calls]))

    async def run(self, *calls: Command) -> list[Reply]:
        """Run calls, however long the store takes to answer."""
        return await self.retry(partial(self.try_once, *calls))

    async def publish(self, row: Row) -> None:
        """Write a stream's row, however long that takes. Raises BehindError if it has another owner."""
        size = max(_LEAST_ROW_BYTES, len(row.progress) + len(row.metadata))
        if not await self.retry(partial(self._rows.add, row, size)):
            raise BehindError

    async def remove(self, name: StreamName) -> None:
        """Remove a stream from the store, however long that takes."""
        await self.retry(partial(self.table.remove, name), counts_as_stuck=False)
        self.forget_contents()

    async def retry(self, attempt: Callable[[], Awaitable[_T]], *, counts_as_stuck: bool = True) -> _T:
        """Make an attempt until it raises no StoreError."""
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
        wake_in_slices(lookers)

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

    async def _send_calls(self, parts: list[Sequence[Command]]) -> list[list[Reply]]:
        replies = iter(await self.client.run([call for calls in parts for call in calls]))
        return [list(islice(replies, len(calls))) for calls in parts]


def checked(replies: Sequence[Reply]) -> Sequence[Reply]:
    """Raise BehindError if a script answered nothing, as it does when it finds what it did not expect."""
    if None in replies:
        raise BehindError
    return replies
