"""The writer of this replica's streams to the store."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from kvindex.errors import StoreError, StoreRefusedError
from kvindex.indexer.backends.redis.audit import Auditor
from kvindex.indexer.backends.redis.client import Command
from kvindex.indexer.backends.redis.lease_table import LeaseTable
from kvindex.indexer.backends.redis.schema import Lease
from kvindex.indexer.backends.redis.session import TASK_NAME
from kvindex.indexer.backends.redis.slices import SLICE_STREAMS, in_slices
from kvindex.indexer.backends.redis.slots import Stamps
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.tasks import keep_running, note_failure

logger = logging.getLogger("kvindex")

TICK_SECONDS = 0.2
TOMBSTONE_SECONDS = 60
"""How long the table says that a stream was removed, so that every replica that hears it learns so."""

_RENEWALS_A_TICK = 2
"""A renewal gives the writer's level, which ages until the next."""
_BUSY_SECONDS = 0.5
_LAGGING_SECONDS = 2.0
_NOBODY = "nobody"
_CLOSE_SECONDS = 2.0


class Replicator:
    """An ingest replica's writer: it runs the streams' leases, renews its own, and audits the store."""

    def __init__(
        self, leases: LeaseTable, ingestor: Ingestor, view: IndexView, forget_seconds: float
    ) -> None:
        self._leases = leases
        self._session = leases.session
        self._ingestor = ingestor
        self._view = view
        self._forget_seconds = forget_seconds
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._unwritten: dict[StreamName, float] = {}
        """Streams with no writer, and since when."""
        self._has_started = False
        self._generation: bytes | None = None
        self._version: bytes | None = None
        self._is_refilling = False
        self._confirmed = 0
        """The store's time at the last renewal that found the one before it."""
        self._is_set_back = False
        """Whether a renewal has gone missing, as in a failover, and no audit has been made since."""
        self._rested = 0.0
        self._renewed = self._session.clock()
        self._auditor = Auditor(leases)

    async def start(self) -> None:
        """Begin to write. Raises StoreRefusedError; a store that is only away is waited for."""
        try:
            await self.keep_lease()  # It reads the store's clock, without which no level can be given.
            await self.tick()
        except StoreRefusedError:
            raise
        except StoreError as error:
            self._session.note_fault(error)
        # The lease has a task of its own, so that a long audit does not cost it.
        self._session.spawn(self._keep_doing(self.keep_lease, _RENEWALS_A_TICK))
        self._session.spawn(self._keep_doing(self._survey, 1))
        self._session.spawn(self._keep_doing(self._exchange_names, 1))
        self._session.spawn(keep_running(TASK_NAME, partial(self._leases.run, self._ingestor)))
        self._has_started = True

    async def tick(self) -> None:
        """Renew the lease, and audit if it is time. Raises StoreError."""
        await self.keep_lease()
        await self._survey()

    async def keep_lease(self) -> None:
        """Renew the lease, with this writer's level. Raises StoreError."""
        await self._session.client.check_master()
        if not self._session.is_stuck:  # A lease says that events are being written, so it must run out.
            with self._session.renewal():
                self._version = await self._renew(self._session.lease_seconds)

    async def until_level(self) -> None:
        """Wait until every message that was applied here is visible to scores."""
        self._leases.note_changes()
        while any(self._leases.unwritten):
            for lease in self._leases.unwritten.resting:
                lease.hurry()
            await asyncio.sleep(0.001)

    async def aclose(self) -> None:
        """Write what is left and give up the lease, so that a standby need not wait for it to run out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(
                _CLOSE_SECONDS if self._has_started and not self._session.fault else 0
            ):
                await self.until_level()
        await self._session.stop()
        with suppress(StoreError):
            if self._generation and not self._session.fault:
                await self._renew(0)

    async def _exchange_names(self) -> None:
        await self._leases.names.take_turn()
        self._leases.note_changes()

    async def _keep_doing(self, step: Callable[[], Awaitable[None]], times_a_tick: int) -> None:
        session = self._session
        while True:
            await asyncio.sleep(TICK_SECONDS / (1 if session.fault else times_a_tick))
            try:
                await step()
            except StoreError as error:
                session.note_fault(error)
            except Exception as error:
                if not session.fault:
                    note_failure(TASK_NAME, error)
                session.note_fault(StoreError(f"the store could not be checked: {type(error).__name__}"))

    async def _renew(self, seconds: float) -> bytes:
        """Renew this writer's lease, and return the table's version."""
        session, view = self._session, self._view
        if session.clock() - self._renewed > session.lease_seconds:
            session.note_trouble()
        leases = self._leases.by_name.values()
        self._is_refilling = (self._is_refilling or not self._generation) and not all(
            lease.is_settled for lease in leases
        )
        # This opens leases for the streams of a replay, which were never in the store and so refill nothing.
        lag = self._leases.overdue_seconds
        level, levels = (await self._leases.levels(self._ingestor)).in_store(session.store_clock)
        strays = view.stray[RejectReason.TOPIC], view.stray[RejectReason.LIMIT] * view.leaves_out_streams
        own = Lease(
            self._name,
            *strays,
            is_busy=lag > _BUSY_SECONDS,
            is_refilling=self._is_refilling,
            is_lagging=lag > _LAGGING_SECONDS,
            level=level,
            levels=levels,
            renewed=self._confirmed,
        )
        call = session.table.renew(session.writer, own, seconds, self._generation)
        sent = session.clock()
        ((generation, version, now, is_set_back),) = await session.client.run([call])
        self._renewed = session.clock()
        session.store_clock.note(sent, int(now), self._renewed)
        if not is_set_back:
            self._confirmed, self._is_set_back = int(now), False
        elif own.renewed == self._confirmed:
            self._is_set_back = True
        if self._generation not in (None, generation):
            logger.warning("the store has lost its stream table, and is being refilled")
            self._is_refilling = True
            session.note_trouble()
            self._leases.slots.note_stamps({})
            for lease in leases:
                lease.suspect_copy()
        self._generation = generation
        return bytes(version)

    async def _survey(self) -> None:
        session, started = self._session, self._session.clock()
        is_news = session.contents is None or session.contents.header.version != self._version
        was_set_back = self._is_set_back
        is_due = started >= self._rested and (is_news or was_set_back or self._auditor.is_due)
        if is_due and not session.is_stuck and self._generation:
            num_deletions = self._leases.num_deletions
            contents, stamps = await self._auditor.audit(in_full=was_set_back)
            # A new table is left until the next renewal has seen it, and one from before a deletion for good.
            if contents.header.generation == self._generation and num_deletions == self._leases.num_deletions:
                await self._act_on(contents, stamps)
                if was_set_back:
                    self._confirmed, self._is_set_back = 0, False
            ended = session.clock()
            self._rested = ended + min(4 * (ended - started), session.lease_seconds / 2)

    async def _act_on(self, contents: TableContents, stamps: Stamps | None) -> None:
        deleted = self._leases.take_deletions(contents.deletions)
        for pod, endpoints in deleted.items():
            self._ingestor.unfollow(pod, endpoints)
        self._session.note_contents(contents)
        if stamps:
            self._leases.slots.note_stamps(stamps[0])
        for name, endpoint in contents.endpoints.items():
            if self._ingestor.follows(endpoint):
                self._leases.open(name)
        # Whoever deleted a pod may have lost the store before it erased the ledgers, or have left that to us.
        owners = contents.owners.items() if deleted else ()
        fences = [(name, owner.fence) for name, owner in owners if name[0] in deleted and not owner.writer]
        for name, _ in fences:
            await self._leases.slots.salvage(name)
        await self._session.table.erase_ledgers(fences)
        await self._tidy(contents)
        if stamps:
            await self._leases.slots.start_sweep(contents, stamps)

    async def _tidy(self, contents: TableContents) -> None:
        """Remove the streams that nobody takes over, and the notes of old removals."""
        session, now = self._session, self._session.clock()
        live, ended = contents.header.leases, contents.header.now - 1000 * TOMBSTONE_SECONDS
        unwritten, calls = [], list[Command]()
        async for some in in_slices(contents.owners.items(), 4 * SLICE_STREAMS):
            for name, owner in some:
                if owner.writer not in live and name in contents.progress and session.is_calm:
                    unwritten.append(name)
                if not owner.writer and owner.fence < ended:
                    calls += session.table.erase(name, owner)
                elif owner.writer == session.writer and name not in self._leases.by_name:
                    calls.append(session.table.acquire(name, owner, _NOBODY))  # The table was set back.
        if calls:
            await session.client.run(calls)
        self._unwritten = {name: self._unwritten.get(name, now) for name in unwritten}
        for name, since in self._unwritten.items():
            if now - since > self._forget_seconds:
                logger.warning("pod %s rank %d is forgotten, since no replica has taken it over", *name)
                await self._leases.slots.salvage(name)
                await session.table.remove(name)
