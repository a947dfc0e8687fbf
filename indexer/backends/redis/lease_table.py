"""All of this replica's leases on streams, and the tasks that run them."""

import asyncio
import logging
import math
from collections.abc import Mapping

from kvindex.indexer.backends.redis.freshness import TIMELY_SECONDS, WriterLevels
from kvindex.indexer.backends.redis.lease import Role, StreamLease, Unwritten
from kvindex.indexer.backends.redis.name_exchange import NameExchange
from kvindex.indexer.backends.redis.schema import Deletion
from kvindex.indexer.backends.redis.session import TASK_NAME, WriterSession
from kvindex.indexer.backends.redis.slices import in_slices
from kvindex.indexer.backends.redis.slots import SlotAllocator
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.queues import Budget
from kvindex.tasks import note_failure

logger = logging.getLogger("kvindex")

MAX_BACKLOG_BYTES = 256 * 2**20

_LEVELS_A_TURN = 1024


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
        at_start, timely = ingestor.level_of_all(), self.session.clock() - TIMELY_SECONDS
        usual, late, (due, resting) = math.inf, {}, self.unwritten
        async for names in in_slices(list(self.by_name), _LEVELS_A_TURN):
            self.note_changes()
            of_all = ingestor.level_of_all()
            for name in names:
                if (lease := self.by_name.get(name)) is None or (level := lease.level) is None:
                    continue
                if lease.role is Role.WRITER and lease not in due and lease not in resting:
                    stream = self._index.find(*name) if of_all < timely else None
                    level = lease.level = ingestor.level_at(stream) if stream else of_all
                if level < timely:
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
