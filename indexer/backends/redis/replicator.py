"""An ingest replica: it renews its lease, audits the store, and has a duty for each stream that it hears."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis import sweeper
from kvindex.indexer.backends.redis.audit import Stamps, audit
from kvindex.indexer.backends.redis.backlog import Backlog
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.removal import remove_stream
from kvindex.indexer.backends.redis.schema import KeyNames, Lease
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.stream_writer import StreamWriter
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.local import LocalIndex, Message, StreamName
from kvindex.indexer.index.stream import Stream
from kvindex.indexer.ingest.held import Budget

logger = logging.getLogger("kvindex")

MAX_BACKLOG_BYTES = 256 * 2**20
TICK_SECONDS = 0.2
AUDIT_SECONDS = 1.0
TOMBSTONE_SECONDS = 60
"""How long the table says that a stream was removed, so that every replica that hears it learns so."""

_BUSY_SECONDS = 0.5
_LAGGING_SECONDS = 2.0
_NOBODY = "nobody"
_CLOSE_SECONDS = 2.0


class Times(NamedTuple):
    lease_seconds: float
    forget_seconds: float


class Replicator:
    """Puts itself in front of the fleet's intake. Create, use and close it on the fleet's loop."""

    def __init__(
        self, client: RedisClient, names: KeyNames, index: LocalIndex, name: str, times: Times
    ) -> None:
        self.session = WriterSession(client, names, index, times.lease_seconds)
        self._name = name
        self._forget_seconds = times.forget_seconds
        self._unwritten: dict[StreamName, float] = {}
        """Streams with no writer, and since when."""
        self._duties: dict[StreamName, StreamWriter] = {}
        self._serving: dict[StreamName, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._budget = Budget(MAX_BACKLOG_BYTES)
        self._sweeping: asyncio.Task[None] | None = None
        self._generation: bytes | None = None
        self._version: bytes | None = None
        self._is_refilling = self._is_lagging = False
        self._rested = 0.0
        self._renewed = self._audited = time.monotonic()
        index.intake, index.on_change = self._admit, self._note_change
        index.is_ours, index.on_remove = self._is_ours, self._remove
        index.is_listed = lambda endpoint: bool(
            self.session.contents and endpoint in self.session.contents.endpoints.values()
        )

    @property
    def lag_seconds(self) -> float:
        """How long the oldest change has waited to be written."""
        now = time.monotonic()
        return now - min((duty.unwritten_since or now for duty in self._duties.values()), default=now)

    async def run(self) -> None:
        # Apart, so that a long audit does not cost the lease.
        await asyncio.gather(self._keep_doing(self._keep_lease), self._keep_doing(self._survey))

    async def tick(self) -> None:
        """Renew the lease, and audit if it is time. Raises StoreError."""
        await self._keep_lease()
        await self._survey()

    async def until_level(self) -> None:
        """Wait until every message that was applied here is visible to scores."""
        while any(duty.unwritten_since for duty in self._duties.values()):
            await asyncio.sleep(0.001)

    async def close(self) -> None:
        """Write what is left and give up the lease, so that a standby need not wait for it to run out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.session.fault else _CLOSE_SECONDS):
                await self.until_level()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(StoreError):
            if self._generation and not self.session.fault:
                await self._renew(0)

    async def _keep_doing(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(
                TICK_SECONDS / 10 if self._is_lagging and not self.session.fault else TICK_SECONDS
            )
            try:
                await step()
            except StoreError as error:
                self.session.note_fault(error)
            except Exception as error:
                if not self.session.fault:
                    logger.exception("the store could not be checked")
                self.session.note_fault(StoreError(f"the store could not be checked: {type(error).__name__}"))

    async def _keep_lease(self) -> None:
        await self.session.client.check_master()
        if not self.session.stuck_calls:  # A lease says that events are being written, so it must run out.
            self._version = await self._renew(self.session.lease_seconds)

    async def _survey(self) -> None:
        session, started = self.session, time.monotonic()
        is_news = session.contents is None or session.contents.header.version != self._version
        is_due = started >= self._rested and (is_news or started - self._audited > AUDIT_SECONDS)
        if is_due and not session.stuck_calls and self._generation:
            contents, stamps = await audit(session, self._duties)
            if (
                contents.header.generation == self._generation
            ):  # Otherwise the next renewal must see it first.
                await self._act_on(contents, stamps)
            self._audited = time.monotonic()
            self._rested = self._audited + min(4 * (self._audited - started), session.lease_seconds / 2)

    def _admit(self, message: Message) -> None:
        duty = self._duty((message.origin.pod, message.batch.rank))
        if duty is None:
            self.session.index.refuse_stream(message.origin.pod)
        elif duty.admits(message):
            self.session.apply(message)

    def drop(self, pod: str) -> None:
        """Have no more to do with a pod. What the store holds of it stays."""
        for name in [name for name in self._duties if name[0] == pod]:
            self._drop(name)

    def _drop(self, name: StreamName) -> None:
        if self._duties.pop(name, None):
            self._serving.pop(name).cancel()
        self.session.index.forget(*name)

    def _remove(self, name: StreamName) -> None:
        self._drop(name)
        self._start(self.session.remove(name))

    def _is_ours(self, name: StreamName) -> bool:
        duty = self._duty(name)
        return duty is not None and duty.may_apply

    def _note_change(self, stream: Stream) -> None:
        if duty := self._duty((stream.pod, stream.rank)):
            duty.note_change(stream)
        else:
            self.session.index.forget(stream.pod, stream.rank)

    def _duty(self, name: StreamName) -> StreamWriter | None:
        if name not in self._duties and len(self._duties) < self.session.index.settings.max_streams:
            duty = self._duties[name] = StreamWriter(self.session, name, Backlog(self._budget))
            self._serving[name] = self._start(self._serve(name, duty))
        return self._duties.get(name)

    async def _serve(self, name: StreamName, duty: StreamWriter) -> None:
        try:
            await duty.run()
        except Exception:
            # Giving up the lease would not do: it covers the other streams too.
            logger.exception("pod %s rank %d could not be written, and is removed", *name)
            self.session.index.forget(*name)
            await self.session.remove(name)
        finally:
            if self._duties.get(name) is duty:
                del self._duties[name], self._serving[name]

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _renew(self, seconds: float) -> bytes:
        """Returns the table's version."""
        session, duties, stray = self.session, self._duties.values(), self.session.index.stray
        if time.monotonic() - self._renewed > session.lease_seconds:
            session.note_trouble()
        self._is_refilling = (self._is_refilling or not self._generation) and not all(
            duty.is_settled or duty.holds_only for duty in duties
        )
        lag = self.lag_seconds
        self._is_lagging = lag > _LAGGING_SECONDS
        strays = stray[RejectReason.TOPIC], stray[RejectReason.LIMIT]
        lease = Lease(self._name, *strays, lag > _BUSY_SECONDS, self._is_refilling, self._is_lagging)
        call = session.table.renew(session.writer, lease, seconds, self._generation)
        ((generation, version),) = await session.client.run([call])
        self._renewed = time.monotonic()
        if self._generation not in (None, generation):
            logger.warning("the store has lost its stream table, and is being refilled")
            self._is_refilling = True
            session.note_trouble()
            session.next_slot = 0
            for duty in duties:
                duty.check()
        self._generation = generation
        return bytes(version)

    async def _act_on(self, contents: TableContents, stamps: Stamps) -> None:
        session = self.session
        session.show(contents)
        session.next_slot = [*stamps[0], None].index(None)
        for name, endpoint in contents.endpoints.items():
            if session.follows(endpoint):
                self._duty(name)
        may_sweep = session.is_calm and not contents.header.is_refilling and self._sweeping not in self._tasks
        if may_sweep and (garbage := sweeper.find_garbage(session, contents, stamps)):
            self._sweeping = self._start(self._sweep(garbage))
        await self._tidy(contents)

    async def _tidy(self, contents: TableContents) -> None:
        session, now = self.session, time.monotonic()
        unwritten = (
            [name for name in contents.progress if not contents.lease_of(name)] if session.is_calm else []
        )
        self._unwritten = {name: self._unwritten.get(name, now) for name in unwritten}
        for name, since in self._unwritten.items():
            if now - since > self._forget_seconds:
                logger.warning("pod %s rank %d is forgotten, since no replica has taken it over", *name)
                await remove_stream(session.client, session.names, name)
        ended = contents.header.now - 1000 * TOMBSTONE_SECONDS
        calls = []
        for name, owner in contents.owners.items():
            if not owner.writer and owner.fence < ended:
                calls.append(session.table.erase(name, owner))
            elif owner.writer == session.writer and name not in self._duties:  # The table was set back.
                calls.append(session.table.claim(name, owner, _NOBODY, 0))
        if calls:
            await session.client.run(calls)

    async def _sweep(self, garbage: sweeper.Garbage) -> None:
        with suppress(StoreError):
            await sweeper.sweep(self.session, garbage)
