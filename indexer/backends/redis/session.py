"""What the parts of one writer share: its identity, its link, and what it last saw of the store."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.calls import Command, Reply
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.removal import remove_stream
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.table import StreamTable, TableContents
from kvindex.indexer.index.local import LocalIndex, StreamName

logger = logging.getLogger("kvindex")

RETRY_SECONDS = 0.1

_T = TypeVar("_T")


class BehindError(Exception):
    """The store does not hold what this writer last put there."""


class SupersededError(Exception):
    """The stream is now another writer's, or has been removed."""


class WriterSession:
    def __init__(self, client: RedisClient, names: KeyNames, index: LocalIndex, lease_seconds: float) -> None:
        self.client = client
        self.names = names
        self.table = StreamTable(client, names)
        self.index = index
        self.apply = index.intake
        """Where a message goes once it is known to be this replica's to apply."""
        self.lease_seconds = lease_seconds
        self.writer = secrets.token_hex(8)
        self.contents: TableContents | None = None
        """None until the store has answered, and again while it does not."""
        self.fault: str | None = None
        self.stuck_calls = 0
        self.rewrites = 0
        self.marks: set[bytes] = set()
        """Those of the slots that are in use here. Any other of this writer's may be swept."""
        self.next_slot = 0
        """No slot below this is known to be free."""
        self.takeovers_left = 0
        """How many more streams may be taken from living writers, until the next view."""
        self.follows: Callable[[str], bool] = lambda endpoint: False
        """Whether this replica connects to an engine's address."""
        self.on_removed: Callable[[str, str | None], None] = lambda pod, endpoint: None
        # Waiting for a turn is what batches a stream's changes when there are many.
        self.flush_turns = asyncio.Semaphore(16)
        self.rewrite_turns = asyncio.Semaphore(2)
        self.bulk_turns = asyncio.Semaphore(2)
        self._call_turns = asyncio.Semaphore(16)
        self._troubled = -math.inf
        self._viewed = asyncio.Event()

    async def try_once(self, *calls: Command) -> list[Reply]:
        """Raises StoreError. Waiting for a turn here does not count against the link's timeout."""
        async with self._call_turns:
            return await self.client.run(calls)

    async def run(self, *calls: Command) -> list[Reply]:
        """Tries until the store answers, and counts among `stuck_calls` meanwhile."""
        return await self._retry(partial(self.try_once, *calls), counts_as_stuck=True)

    async def remove(self, name: StreamName) -> None:
        """Tries until the store answers."""
        self.contents = None  # A stream of that name must not be judged by the table as it was.
        await self._retry(partial(remove_stream, self.client, self.names, name), counts_as_stuck=False)
        self.contents = None

    async def _retry(self, attempt: Callable[[], Awaitable[_T]], *, counts_as_stuck: bool) -> _T:
        is_stuck = False
        try:
            while True:
                try:
                    return await attempt()
                except StoreError as error:
                    self.note_fault(error)
                    if counts_as_stuck and not is_stuck:
                        self.stuck_calls += 1
                        is_stuck = True
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self.stuck_calls -= is_stuck

    def note_fault(self, error: StoreError) -> None:
        if self.fault is None:
            logger.warning("events are kept until they can be written: %s", error)
        self.fault, self.contents = str(error), None
        self.note_trouble()

    def note_trouble(self) -> None:
        self._troubled = time.monotonic()

    @property
    def is_calm(self) -> bool:
        """After trouble with the store, a missing lease does not yet show that its writer is gone."""
        return time.monotonic() - self._troubled > self.lease_seconds

    def show(self, contents: TableContents) -> None:
        if self.fault:
            logger.info("the store takes writes again")
        self.contents, self.fault, self.takeovers_left = contents, None, 16
        viewed, self._viewed = self._viewed, asyncio.Event()
        viewed.set()

    async def next_contents(self) -> None:
        await self._viewed.wait()


def checked(replies: Sequence[Reply]) -> Sequence[Reply]:
    """A script answers nothing when what it found is not what the call expected."""
    if None in replies:
        raise BehindError
    return replies
