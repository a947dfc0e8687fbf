"""This replica's lease on one stream: it stands by, acquires the stream, writes it and stands down."""

import asyncio
import logging
import math
from enum import Enum, auto
from typing import NamedTuple, NoReturn

from kvindex.errors import BehindError, SavedStateError, StoreError, SupersededError
from kvindex.indexer.backends.redis.beats import HEAVY, Allowance
from kvindex.indexer.backends.redis.freshness import TIMELY_SECONDS
from kvindex.indexer.backends.redis.mirror import StreamMirror, stale_metadata
from kvindex.indexer.backends.redis.schema import Owner, Progress
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.slots import SlotAllocator
from kvindex.indexer.backends.redis.standby import Backlog, Decision, Standby
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import Head, Stream, StreamName
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.queues import Budget

logger = logging.getLogger("kvindex")

_MESSAGES_A_TURN = 16


class Role(Enum):
    """A replica's role in a stream, which decides what it does with the live messages."""

    UNDECIDED = auto()
    """It applies them and keeps them too, until the store has said whose the stream is."""
    STANDBY = auto()
    """It only keeps them."""
    CATCHING_UP = auto()
    """It keeps them behind those that it is applying, after a takeover."""
    WRITER = auto()


class _Copy(Enum):
    """The state of the store's copy of a stream, as far as this replica knows."""

    UNKNOWN = auto()
    SUSPECT = auto()
    PRESENT = auto()


class Unwritten(NamedTuple):
    """The leases that have changes to write, and since when."""

    due: dict["StreamLease", float]
    resting: dict["StreamLease", float]
    """Those that wait for a slow beat. Each is due only from then."""


class StreamLease:
    """This replica's part in one stream. `run` takes it through its roles."""

    def __init__(
        self,
        name: StreamName,
        session: WriterSession,
        slots: SlotAllocator,
        index: LocalIndex,
        budget: Budget,
        unwritten: Unwritten,
    ) -> None:
        progress = session.contents.progress_of(name) if session.contents else None
        self.role = Role.STANDBY if progress else Role.UNDECIDED
        self.mirror: StreamMirror | None = None
        """There while it is the writer."""
        self.flushed = -math.inf
        """When its last flush ended."""
        self.level: float | None = None
        """The moment up to which the store has all that had reached this process for the stream.

        None while the stream is not ours, or the store has no row of it that could be exact.
        """
        self._name = name
        self._session = session
        self._slots = slots
        self._index = index
        self._backlog = Backlog(budget)
        self._due, self._resting = unwritten
        self._endpoint = progress.endpoint if progress else None
        self._copy = _Copy.UNKNOWN
        self._generation: bytes | None = None
        self._changed = asyncio.Event()
        self._allowance = Allowance()
        self._rest: asyncio.Future[None] | None = None
        """There while its changes wait for a slow beat."""

    @property
    def is_settled(self) -> bool:
        """Whether the store has the stream, or must get it from another replica."""
        return self._copy is _Copy.PRESENT or self.role in (Role.STANDBY, Role.CATCHING_UP)

    def admits(self, message: Message) -> bool:
        self._endpoint = message.origin.endpoint
        if self.role is not Role.WRITER:
            self._backlog.add(message, self._session.clock())
        return self.role is Role.WRITER or self.role is Role.UNDECIDED

    def note_change(self) -> None:
        self._changed.set()
        if not self._rest:
            self._due.setdefault(self, self._session.clock())
        elif not self._can_wait():
            self.hurry()

    def hurry(self) -> None:
        """Have changes that wait for a slow beat written on the next."""
        if self._rest and not self._rest.done():
            self._rest.set_result(None)

    def suspect_copy(self) -> None:
        """Note that the store may not be as we left it."""
        self._copy = _Copy.SUSPECT
        if self.role is Role.WRITER:
            self.note_change()

    def note_loss(self) -> None:
        """Note that the store has less than we wrote, so that nothing is known of its age."""
        self.suspect_copy()
        if self.role is Role.WRITER:
            self.level = -math.inf

    def close(self) -> None:
        self.role = Role.STANDBY
        self._backlog.clear()
        self._due.pop(self, None)

    async def run(self, ingestor: Ingestor) -> None:
        """Serve until this replica has no more to do with the stream."""
        last_fence = 0
        while acquired := await self._acquire(ingestor, last_fence):
            owner, contents, missed_nothing = acquired
            mirror = StreamMirror(self._session, self._slots, self._name, owner, contents)
            try:
                if not await self._take_over(ingestor, mirror, contents, missed_nothing):
                    return
                await self._write(ingestor, mirror)
            except SupersededError:
                logger.info("pod %s rank %d is no longer written by this replica", *self._name)
                self._stand_down()
            finally:
                mirror.close()
            self.level, last_fence = None, mirror.owner.fence
            await self._session.next_contents()

    def _stand_down(self) -> None:
        self.role, self.mirror = Role.STANDBY, None
        self._due.pop(self, None)
        self._index.hand_over(*self._name)

    async def _acquire(self, ingestor: Ingestor, last_fence: int) -> tuple[Owner, TableContents, bool] | None:
        """Wait to own the stream. Returns the table as it was, and whether no message passed unheard."""
        session, name = self._session, self._name
        standby = Standby(session, name, self._backlog, last_fence)
        while True:
            decision = Decision.WAIT
            if contents := session.contents:
                is_dialled = ingestor.follows(contents.endpoints.get(name, ""))
                stream, is_heard = self._index.find(*name), ingestor.is_connected(name)
                decision = standby.decide(contents, stream, is_dialled=is_dialled, is_heard=is_heard)
            if decision is Decision.STAND_BY:
                self._stand_down()
                self._copy = _Copy.PRESENT
            elif decision is Decision.LEAVE or decision is Decision.DELETED:
                self._stand_down()
                if decision is Decision.DELETED:
                    ingestor.note_deleted(name[0], self._endpoint)
                return None
            elif contents and decision is Decision.ACQUIRE:
                try:  # Only once: after an outage the decision no longer holds.
                    # Without a timely writer the stream was in doubt. It must stay so until it is restored.
                    level = self._inherited_level(contents)
                    stale = stale_metadata(contents.metadata.get(name)) if level is None else b""
                    call = session.table.acquire(name, contents.owners.get(name), session.writer, 0, stale)
                    (found,) = await session.try_once(call)
                    if found and (owner := Owner.decode(found)).writer == session.writer:
                        self.level = level
                        return owner, contents, standby.missed_nothing
                except StoreError as error:
                    session.note_fault(error)
            await session.next_contents()

    def _inherited_level(self, contents: TableContents) -> float | None:
        """Return the level at which another writer has the stream, unless it has none or is late."""
        session, lease = self._session, contents.lease_of(self._name)
        if lease is None:
            return None
        stored = lease.level_of(self._name)
        level = session.store_clock.here(contents.header.now if stored is None else stored)
        return level if session.clock() - level < TIMELY_SECONDS else None

    async def _take_over(
        self, ingestor: Ingestor, mirror: StreamMirror, contents: TableContents, missed_nothing: bool
    ) -> bool:
        """Become the writer, from the stored ledger unless ours is whole. Returns if a stream is left."""
        session, index, name = self._session, self._index, self._name
        self._copy = _Copy.UNKNOWN if self._copy is _Copy.SUSPECT else self._copy
        self._due[self], self._generation = session.clock(), contents.header.generation
        head = await mirror.take()
        progress, stream = contents.progress_of(name), index.find(*name)
        is_behind = stream and progress and stream.position[0] < progress.timestamp
        is_whole = stream and stream.state is State.LIVE and not is_behind
        if head and not is_whole:
            self._stand_down()
            self._due[self] = session.clock()
            try:
                stream = await mirror.restore(index, head)
                logger.info("%s is resumed from the store at message %d", stream, stream.last_seq)
            except SavedStateError as error:
                logger.error("the stored ledger of pod %s rank %d cannot be read: %s", *name, error)
                stream = None
        elif progress:
            mirror.note_slots_lost()
            await self._slots.salvage(name)
        if self.role is Role.STANDBY:
            self.role = Role.CATCHING_UP
            if progress and not stream:
                stream = self._without_ledger(progress)
            await self._catch_up(ingestor, stream, missed_nothing)
        self._backlog.clear()
        self.role, self.mirror = Role.WRITER, mirror
        self.note_change()
        if index.find(*name) is None:
            await session.remove(name)
        return index.find(*name) is not None

    def _without_ledger(self, progress: Progress) -> Stream:
        """Make a stream of which the table is all that is left: it has no blocks, and says so."""
        (pod, rank), model = self._name, progress.report.status.model
        head = Head.new(Origin(pod, model, progress.endpoint), rank, model)
        head.seq, head.timestamp = progress.seq, progress.timestamp
        head.history.messages = progress.report.messages
        head.history.group = progress.report.status.routing_group
        stream = self._index.make_stream(head)
        stream.lose(DoubtKind.LEDGER_LOST)
        return stream

    async def _catch_up(self, ingestor: Ingestor, stream: Stream | None, missed_nothing: bool) -> None:
        backlog = self._backlog
        if stream:
            if not backlog.trim(stream.position) and (
                backlog.has_trimmed_past(stream.position) or not missed_nothing
            ):
                stream.suspect(Doubt(DoubtKind.UNHEARD))
            ingestor.adopt(stream)
        while backlog:
            for _ in range(min(_MESSAGES_A_TURN, len(backlog))):
                if message := backlog.pop():
                    ingestor.resume(message)
            await asyncio.sleep(0)

    async def _write(self, ingestor: Ingestor, mirror: StreamMirror) -> NoReturn:
        if self.level is None and (stream := self._index.find(*self._name)):
            self.level = ingestor.level_at(stream)
            if self._session.clock() - self.level > TIMELY_SECONDS:
                # Our lease must say that it is late, before the stream's row can be exact.
                await self._session.next_renewal()
        while True:
            await self._changed.wait()
            if self._allowance.is_spent(self._session.clock()) and self._can_wait():
                await self._take_rest()
            await self._session.beats.next(1 if self._is_routine() else HEAVY)
            self._changed.clear()
            self._allowance.spend(started := self._session.clock())
            try:
                if self._copy is _Copy.SUSPECT:
                    await self._acquire_again(mirror)
                if (stream := self._index.find(*self._name)) is None:
                    raise SupersededError
                level = ingestor.level_at(stream)
                await mirror.flush(stream)
            except BehindError:
                self.suspect_copy()
            else:
                if self._copy is not _Copy.SUSPECT:
                    self._copy, self.level = _Copy.PRESENT, level
                if self._changed.is_set():
                    self._due[self] = started
                else:
                    self._due.pop(self, None)
            self.flushed = self._session.clock()

    def _is_routine(self) -> bool:
        stream = self._index.find(*self._name)
        return bool(self._copy is _Copy.PRESENT and stream and self.mirror and self.mirror.is_routine(stream))

    def _can_wait(self) -> bool:
        stream = self._index.find(*self._name)
        return bool(stream and self.mirror and self.mirror.is_slight(stream)) and self._is_routine()

    async def _take_rest(self) -> None:
        self._rest = self._session.beats.next_slow()
        self._resting[self] = self._due.pop(self, started := self._session.clock())
        self._changed.clear()
        try:
            await self._rest
        finally:
            self._rest = None
            del self._resting[self]
        self._due[self] = now = self._session.clock()
        if not self._changed.is_set():
            self._allowance.note_idle_wait(now - started)

    async def _acquire_again(self, mirror: StreamMirror) -> None:
        """Raise our fence, unless a later writer has the stream. An earlier one means a table set back."""
        session, fence = self._session, mirror.owner.fence
        owner: Owner | None = mirror.owner
        while True:
            self._copy = _Copy.UNKNOWN
            (found,) = await session.run(session.table.acquire(self._name, owner, session.writer, fence))
            owner = Owner.decode(found) if found else None
            if found is None:
                await session.next_contents()
            elif owner and owner.fence > fence and owner.writer == session.writer:
                break
            elif owner and owner.fence > fence and not await self._knows_better(owner):
                raise SupersededError
        self._generation = session.contents.header.generation if session.contents else self._generation
        await mirror.take_again(owner)

    async def _knows_better(self, successor: Owner) -> bool:
        """Whether the store was emptied while we were away, so that ours is the only whole ledger."""
        await self._session.next_contents()
        contents, stream = self._session.contents, self._index.find(*self._name)
        if not (contents and stream and successor.writer) or stream.has_lost:
            return False
        progress = contents.progress_of(self._name)
        is_live_there = progress and progress.report.status.state is State.LIVE
        return contents.header.generation != self._generation and not is_live_there
