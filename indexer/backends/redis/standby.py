"""A standby's part in a stream: the messages that it keeps, and its decision when to take over."""

from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from kvindex.indexer.backends.redis.schema import Lease, Owner, Progress
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.events.types import Batch
from kvindex.indexer.index.local import Message
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import Stream, StreamName
from kvindex.indexer.ingest.queues import BoundedQueue, Budget

_MESSAGE_BYTES = 200


class _Kept(NamedTuple):
    """A message in a backlog, which is not kept decoded."""

    timestamp: float
    seq: int
    origin: Origin
    payload: bytes
    arrived: float


class Backlog:
    """The messages of a stream that the store's cursor has not passed, in case we have to take it over.

    Past the budget it drops its oldest. A takeover then meets a gap, and treats it like any other.
    """

    def __init__(self, budget: Budget) -> None:
        self._kept = BoundedQueue[_Kept](budget)
        self._passed: tuple[float, int] | None = None
        """The position of the last message that was trimmed."""

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def first_arrived(self) -> float:
        return self._kept.first.arrived

    @property
    def is_unbroken(self) -> bool:
        """Whether no number is missing between its first message and its last."""
        return not self._kept or self._kept.last.seq - self._kept.first.seq == len(self._kept) - 1

    def add(self, message: Message, now: float) -> None:
        kept = _Kept(message.batch.timestamp, message.seq, message.origin, message.payload, now)
        self._kept.add(kept, _MESSAGE_BYTES + len(message.payload))

    def pop(self) -> Message | None:
        _, seq, origin, payload, _ = self._kept.pop()
        batch = decode_batch(payload, origin.rank)
        return Message(origin, seq, batch, payload) if isinstance(batch, Batch) else None

    def trim(self, position: tuple[float, int]) -> bool:
        """Drop what a stored cursor has passed. Returns whether this replica is in step with that cursor."""
        if self._passed != position:
            # By place if possible, since clocks can step back. Not by number, since engines restart.
            count = next((i + 1 for i, kept in enumerate(self._kept) if kept[:2] == position), None)
            if count is None:
                count = sum(1 for _ in takewhile(lambda kept: kept[:2] < position, self._kept))
            for _ in range(count):
                self._passed = self._kept.pop()[:2]
        return self._kept.first.seq == position[1] + 1 if self._kept else self._passed == position

    def has_trimmed_past(self, position: tuple[float, int]) -> bool:
        """Whether the store has been set back to that position since."""
        return self._passed is not None and self._passed > position

    def clear(self) -> None:
        self._kept.clear()
        self._passed = None


class Decision(Enum):
    """A standby's decision about its stream."""

    ACQUIRE = auto()
    WAIT = auto()
    """It has no writer, but that one may be on its way back."""
    STAND_BY = auto()
    """It has a writer."""
    LEAVE = auto()
    """It has no writer, but nothing shows that this replica hears its engine."""
    DELETED = auto()


class Standby:
    """Decides when to acquire a stream. The fence makes that safe at any time, but too early costs a gap."""

    def __init__(self, session: WriterSession, name: StreamName, backlog: Backlog, last_fence: int) -> None:
        """Begin to stand by. `last_fence` is the one with which this replica last owned the stream, or 0."""
        self.missed_nothing = False
        """Whether this replica was already listening when the last writer stopped."""
        self._session = session
        self._name = name
        self._backlog = backlog
        self._had_owner = bool(last_fence)
        self._fence = last_fence and last_fence + 1
        self._first_lease: Lease | None = None
        self._position: tuple[float, int] | None = None
        self._moved = session.clock()

    def decide(
        self, contents: TableContents, stream: Stream | None, *, is_dialled: bool, is_heard: bool
    ) -> Decision:
        """Decide from the table, our own copy of the stream, and whether we dial and hear its engine."""
        session, owner = self._session, contents.owners.get(self._name)
        if owner and not owner.writer and self._had_owner:
            return Decision.LEAVE if contents.forgotten.get(self._name) == owner else Decision.DELETED
        self._had_owner |= bool(owner and owner.writer)
        progress, lease = contents.progress_of(self._name), contents.lease_of(self._name)
        self._note_setback(owner, progress)
        is_in_step = bool(progress and self._trim(progress))
        self.missed_nothing |= is_in_step
        if owner and lease and owner.writer != session.writer:
            self._first_lease = self._first_lease or lease
            self.missed_nothing |= lease.until > self._first_lease.until + 500 * session.lease_seconds
            # A copy of our own would be written anew, and be in doubt meanwhile. Standing by drops it.
            may_relieve = is_in_step and is_heard and self._backlog.is_unbroken and stream is None
            is_due = not lease.is_busy and (
                self._is_unheard(progress) or (may_relieve and session.evens_load(contents, owner.writer))
            )
            return Decision.ACQUIRE if is_due else Decision.STAND_BY
        # Another writer may not have got round to putting this stream back.
        is_awaited = owner is None and any(
            lease.is_refilling for writer, lease in contents.header.leases.items() if writer != session.writer
        )
        is_only_copy = stream and stream.state is State.LIVE and progress is None
        if ((is_awaited and not stream) or not session.is_calm) and not is_only_copy:
            return Decision.WAIT
        return Decision.ACQUIRE if stream or self._backlog or is_in_step or is_dialled else Decision.LEAVE

    def _note_setback(self, owner: Owner | None, progress: Progress | None) -> None:
        """Notice a table that a failover has put behind the true owner, or behind what this replica holds."""
        fence, position = owner.fence if owner else 0, self._position
        if fence < self._fence or (position and (not progress or progress.timestamp < position[0])):
            self._session.note_trouble()
            self._position = None
        self._fence = fence

    def _trim(self, progress: Progress) -> bool:
        if (position := (progress.timestamp, progress.seq)) != self._position:
            self._position, self._moved = position, self._session.clock()
        return self._backlog.trim(position)

    def _is_unheard(self, progress: Progress | None) -> bool:
        """Whether the engine reaches us and not its writer, as when it has connected to another replica."""
        session = self._session
        if not self._backlog or not session.is_calm:
            return False
        if progress and not progress.is_heard and progress.endpoint is None:
            return True
        return session.clock() - max(self._moved, self._backlog.first_arrived) > session.lease_seconds
