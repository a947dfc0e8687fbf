"""This replica's leases on streams: for each it stands by, acquires it, writes it and stands down."""

import asyncio
import logging
import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple, NoReturn

from kvindex.errors import BehindError, SavedStateError, StoreError, SupersededError
from kvindex.indexer.backends.redis.beats import HEAVY, Allowance
from kvindex.indexer.backends.redis.freshness import PROMPT_SECONDS, WriterLevels
from kvindex.indexer.backends.redis.mirror import StreamMirror, stale_metadata
from kvindex.indexer.backends.redis.name_exchange import NameExchange
from kvindex.indexer.backends.redis.schema import Deletion, Owner, Progress
from kvindex.indexer.backends.redis.session import TASK_NAME, WriterSession
from kvindex.indexer.backends.redis.slices import in_slices
from kvindex.indexer.backends.redis.slots import SlotAllocator
from kvindex.indexer.backends.redis.standby import Backlog, Decision, Standby
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import Head, Stream, StreamName
from kvindex.indexer.ingest.ingestor import Ingestor, Leases
from kvindex.indexer.ingest.queues import Budget
from kvindex.tasks import note_failure

logger = logging.getLogger("kvindex")

MAX_BACKLOG_BYTES = 256 * 2**20

_MESSAGES_A_TURN = 16
_LEVELS_A_TURN = 1024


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
                decision = standby.decide(contents, self._index.find(*name), is_dialled)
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
                    # Without a prompt writer the stream was in doubt. It must stay so until it is restored.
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
        return level if session.clock() - level < PROMPT_SECONDS else None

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
            if self._session.clock() - self.level > PROMPT_SECONDS:
                await (
                    self._session.next_renewal()
                )  # Our lease must say so before the stream's row can be exact.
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


class LeaseTable(Leases):
    """This replica's leases, which ingest asks before it applies a message."""

    shares_levels = True

    def __init__(self, session: WriterSession, index: LocalIndex) -> None:
        self.session = session
        self.slots = SlotAllocator(session)
        self.names = NameExchange(session, index)
        self.by_name: dict[StreamName, StreamLease] = {}
        self.num_deletions = 0
        self.unwritten = Unwritten({}, {})
        self._index = index
        self._budget = Budget(MAX_BACKLOG_BYTES)
        self._tasks: dict[StreamName, asyncio.Task[None]] = {}
        self._removals: dict[StreamName, asyncio.Task[None]] = {}
        self._opened: asyncio.Queue[StreamName] = asyncio.Queue()
        self._deletions: dict[str, Deletion] | None = None
        """Those that have been acted on, or that were made before this replica started."""

    @property
    def lag_seconds(self) -> float:
        """How long the oldest change has waited to be written."""
        overdue, now = self.overdue_seconds, self.session.clock()
        return max(overdue, now - min(self.unwritten.resting.values(), default=now))

    @property
    def overdue_seconds(self) -> float:
        """The same, apart from any wait for a slow beat. It shows whether this writer keeps up."""
        self.note_changes()
        now = self.session.clock()
        return now - min(self.unwritten.due.values(), default=now)

    async def levels(self, ingestor: Ingestor) -> WriterLevels:
        """Find how far the store is level with the streams that this replica owns."""
        at_start, prompt = ingestor.level_of_all(), self.session.clock() - PROMPT_SECONDS
        usual, late, (due, resting) = math.inf, {}, self.unwritten
        async for names in in_slices(list(self.by_name), _LEVELS_A_TURN):
            self.note_changes()
            of_all = ingestor.level_of_all()
            for name in names:
                if (lease := self.by_name.get(name)) is None or (level := lease.level) is None:
                    continue
                if lease.role is Role.WRITER and lease not in due and lease not in resting:
                    stream = self._index.find(*name) if of_all < prompt else None
                    level = lease.level = ingestor.level_at(stream) if stream else of_all
                if level < prompt:
                    late[name] = level
                elif level < usual:
                    usual = level
        return WriterLevels.of(at_start if usual == math.inf else usual, late)

    def admits(self, message: Message) -> bool:
        if lease := self.open((message.origin.pod, message.batch.rank)):
            return lease.admits(message)
        self._index.refuse_stream(message.origin.pod)
        return False

    def may_open(self, name: StreamName) -> bool:
        return (lease := self.open(name)) is not None and lease.role is not Role.STANDBY

    def is_writing(self, name: StreamName) -> bool:
        return name in self.by_name and self.by_name[name].role is Role.WRITER

    def is_listed(self, endpoint: str) -> bool:
        return bool(self.session.contents and endpoint in self.session.contents.endpoints.values())

    def note_removed(self, name: StreamName) -> None:
        self.drop(name)
        self.session.forget_contents()
        if name not in self._removals:
            self._removals[name] = self.session.spawn(self.session.remove(name))
            self._removals[name].add_done_callback(lambda _: self._removals.pop(name))

    def note_changes(self) -> None:
        for stream in self._index.take_changed():
            if lease := self.open(stream.name):
                lease.note_change()
            else:
                self._index.forget(*stream.name)

    def open(self, name: StreamName) -> StreamLease | None:
        """Find or make a stream's lease, unless that is past the limit."""
        if name not in self.by_name and len(self.by_name) < self._index.settings.max_streams:
            self.by_name[name] = StreamLease(
                name, self.session, self.slots, self._index, self._budget, self.unwritten
            )
            self._opened.put_nowait(name)
        return self.by_name.get(name)

    def drop(self, name: StreamName) -> None:
        """Have no more to do with a stream. What the store holds of it stays."""
        if lease := self.by_name.pop(name, None):
            lease.close()
        if task := self._tasks.pop(name, None):
            task.cancel()
        self._index.forget(*name)
        self._index.note_room()

    def take_deletions(self, deletions: Mapping[str, Deletion]) -> dict[str, list[str]]:
        """Drop the pods that were deleted since the last call. Returns their endpoints, to be hung up."""
        if self._deletions is None:
            self._deletions = dict(deletions)
        known = self._deletions
        new = {pod: note for pod, note in deletions.items() if pod not in known or known[pod].at < note.at}
        if not new:
            return {}
        self.num_deletions += len(new)
        self._deletions = {pod: new.get(pod) or known[pod] for pod in deletions}
        for name, lease in [each for each in self.by_name.items() if each[0][0] in new]:
            # A stream that began as its pod was deleted is still in the store.
            is_later = lease.mirror and lease.mirror.owner.fence > new[name[0]].at
            (self.note_removed if is_later else self.drop)(name)
        self.session.forget_contents()
        return {pod: note.endpoints.splitlines() for pod, note in new.items()}

    async def run(self, ingestor: Ingestor) -> None:
        """Run each lease from when it is opened until it is dropped."""
        while True:
            name = await self._opened.get()
            if name in self.by_name and name not in self._tasks:
                self._tasks[name] = self.session.spawn(self._serve(name, self.by_name[name], ingestor))

    async def _serve(self, name: StreamName, lease: StreamLease, ingestor: Ingestor) -> None:
        if removal := self._removals.get(name):  # It would remove the stream that has come back too.
            await asyncio.wait([removal])
        try:
            await lease.run(ingestor)
        except Exception as error:
            note_failure(TASK_NAME, error)
            # Giving up this writer's lease would not do: it covers the other streams too.
            logger.error("pod %s rank %d could not be written, and is removed", *name)
            self.note_removed(name)
        else:
            self.drop(name)
        finally:
            if self.by_name.get(name) is not lease:  # If it dropped itself, it ran on until its next wait.
                lease.close()
