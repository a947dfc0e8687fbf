"""Deciding when to claim a stream that this replica does not own."""

import time
from enum import Enum, auto

from kvindex.indexer.backends.redis.backlog import Backlog
from kvindex.indexer.backends.redis.schema import Lease, Owner, Progress
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.index.local import StreamName


class Decision(Enum):
    CLAIM = auto()
    WAIT = auto()
    """It has no writer, but that one may be on its way back."""
    STAND_BY = auto()
    """It has a writer."""
    LEAVE = auto()
    """It has no writer, but nothing shows that this replica hears its engine."""
    REMOVED = auto()


class Standby:
    """The fence makes any claim safe. But one made while the store is behind the owner costs a gap."""

    def __init__(self, session: WriterSession, name: StreamName, backlog: Backlog, last_fence: int) -> None:
        """`last_fence` is the one with which this replica last owned the stream, or 0."""
        self.missed_nothing = False
        """Whether this replica was already listening when the last writer stopped."""
        self._session = session
        self._name = name
        self._backlog = backlog
        self._had_owner = bool(last_fence)
        self._fence = last_fence and last_fence + 1
        self._first_lease: Lease | None = None
        self._cursor: tuple[float, int] | None = None
        self._cursor_moved = time.monotonic()

    def judge(self, contents: TableContents) -> Decision:
        session, owner = self._session, contents.owners.get(self._name)
        if owner and not owner.writer and self._had_owner:
            return Decision.LEAVE if contents.forgotten.get(self._name) == owner else Decision.REMOVED
        self._had_owner |= bool(owner and owner.writer)
        progress, lease = contents.progress_of(self._name), contents.lease_of(self._name)
        self._note_setback(owner, progress)
        is_in_step = bool(progress and self._trim(progress))
        self.missed_nothing |= is_in_step
        if owner and lease and owner.writer != session.writer:
            self._first_lease = self._first_lease or lease
            self.missed_nothing |= lease.until > self._first_lease.until + 500 * session.lease_seconds
            if self._is_unheard(lease, progress) or (
                is_in_step and self._evens_load(contents, owner.writer, lease)
            ):
                return Decision.CLAIM
            return Decision.STAND_BY
        stream = session.index.find(*self._name)
        # Another writer may not have got round to putting this stream back.
        is_awaited = owner is None and any(
            lease.is_refilling for writer, lease in contents.header.leases.items() if writer != session.writer
        )
        if ((is_awaited and not stream) or not session.is_calm) and not (
            stream and stream.state == "live" and progress is None
        ):
            return Decision.WAIT
        is_followed = progress and progress.endpoint and session.follows(progress.endpoint)
        return Decision.CLAIM if stream or self._backlog.held or is_in_step or is_followed else Decision.LEAVE

    def _note_setback(self, owner: Owner | None, progress: Progress | None) -> None:
        """After a failover the table may be behind the true owner, and behind what this replica holds."""
        fence = owner.fence if owner else 0
        if fence < self._fence or (self._cursor and (not progress or progress.timestamp < self._cursor[0])):
            self._session.note_trouble()
            self._cursor = None
        self._fence = fence

    def _trim(self, progress: Progress) -> bool:
        if (cursor := (progress.timestamp, progress.seq)) != self._cursor:
            self._cursor, self._cursor_moved = cursor, time.monotonic()
        return self._backlog.trim(*cursor)

    def _is_unheard(self, lease: Lease, progress: Progress | None) -> bool:
        """The engine reaches us and not its writer, as when it has connected to another replica."""
        if not self._backlog.held or lease.is_busy or not self._session.is_calm:
            return False
        if progress and not progress.is_heard and progress.endpoint is None:
            return True
        waited = time.monotonic() - max(self._cursor_moved, self._backlog.held[0].arrived)
        return waited > self._session.lease_seconds

    def _evens_load(self, contents: TableContents, writer: str, lease: Lease) -> bool:
        loads, own = contents.loads, self._session.writer
        if loads[writer] - loads[own] < 2 or lease.is_busy or not self._session.is_calm:
            return False
        if not self._session.takeovers_left:
            return False
        self._session.takeovers_left -= 1
        loads[writer] -= 1
        loads[own] += 1
        return True
