"""Levels: for each connection, the moment up to which all that had reached this process has been taken."""

import selectors
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import msgspec

from kvindex.indexer.ingest.sockets import QUEUED_MESSAGES
from kvindex.indexer.ingest.transport import Connection

_ROUND_READS = QUEUED_MESSAGES + 200
"""A socket reads its connections in turn, and notices one that has woken within 100 reads. So once one
connection has given this many messages, each has given all that it had queued."""
_REFILL_SECONDS = 0.01
"""How long libzmq's thread is given to refill a queue that may have been full."""


class _Survey(NamedTuple):
    """What the kernel held at one moment."""

    moment: float
    unread: dict[Connection, float]
    """The connections with bytes that libzmq had not read, and when each last had none."""
    oldest: float


class _Debt(msgspec.Struct, gc=False):
    """A socket that had messages queued at a survey, and has not been empty since."""

    level: _Survey
    goal: _Survey
    """The survey since which `reads` are counted."""
    reads: dict[Connection, int] = msgspec.field(default_factory=dict)
    may_refill: bool = False
    emptied: float | None = None


class Levels:
    """Follows messages through both places where they wait: the kernel, and then their socket's queue.

    An empty socket alone proves nothing, since libzmq's thread may not have run, as after a freeze. So a
    survey asks the kernel first, and a socket reaches that survey's level when it is next empty.
    A survey costs nothing for a connection or a socket that is idle.
    """

    def __init__(self) -> None:
        now = time.monotonic()
        self.oldest = now
        """The oldest level, as of the last survey."""
        self._last = _Survey(now, {}, now)
        self._debts: dict[str, _Debt] = {}
        self._kernel = selectors.DefaultSelector()
        self._descriptors: dict[Connection, int] = {}
        self._connections: dict[int, list[Connection]] = {}
        """We hear late that a connection has closed, so for a moment several may have one descriptor."""

    @property
    def unread(self) -> Collection[Connection]:
        """The connections for which the kernel had bytes at the last survey."""
        return self._last.unread

    def of(self, connection: Connection) -> float:
        debt = self._debts.get(connection.socket)
        survey = debt.level if debt else self._last
        return survey.unread.get(connection, survey.moment)

    def of_queue(self, socket: str) -> float:
        """The moment up to which a socket's own queue has been read."""
        return (debt.level if (debt := self._debts.get(socket)) else self._last).moment

    def owes(self, socket: str) -> bool:
        return socket in self._debts

    def watch(self, connection: Connection, descriptor: int) -> None:
        self._descriptors[connection] = descriptor
        self._connections.setdefault(descriptor, []).append(connection)
        self._register(descriptor)

    def forget(self, connection: Connection) -> None:
        descriptor = self._descriptors.pop(connection)
        self._connections[descriptor].remove(connection)
        self._register(descriptor)

    def survey(self, find_busy: Callable[[], Collection[str]]) -> None:
        """Look at the kernel, and then ask which sockets have something that has not been taken."""
        now, last = time.monotonic(), self._last
        unread = {
            connection: last.unread.get(connection, last.moment)
            for key, _ in self._kernel.select(0)
            for connection in self._connections[key.fd]
        }
        self._last = _Survey(now, unread, min(unread.values(), default=now))
        busy = find_busy()
        for socket in [socket for socket in self._debts if socket not in busy]:
            self.note_empty(socket, now)
        for socket in busy:
            if socket not in self._debts:
                self._debts[socket] = _Debt(last, self._last)
        self.oldest = min([self._last.oldest, *(debt.level.oldest for debt in self._debts.values())])

    def note_read(self, connection: Connection, count: int) -> None:
        """Count messages that have just been read, when all before them had been taken."""
        if debt := self._debts.get(connection.socket):
            reads = debt.reads.get(connection, 0)
            debt.reads[connection] = reads + count
            debt.may_refill |= reads + count >= QUEUED_MESSAGES // 2
            if reads >= _ROUND_READS:
                debt.level, debt.goal = debt.goal, self._last
                debt.reads.clear()

    def note_empty(self, socket: str, seen: float) -> None:
        """Note that a socket was empty at that moment, and that all it had given has been taken."""
        debt = self._debts.get(socket)
        if debt is None or seen < self._last.moment:
            return
        debt.emptied = debt.emptied or seen
        if not debt.may_refill or seen - debt.emptied >= _REFILL_SECONDS:
            del self._debts[socket]

    def close(self) -> None:
        self._kernel.close()

    def _register(self, descriptor: int) -> None:
        """Watch whatever has the descriptor now, if a connection that is thought open had it."""
        with suppress(KeyError):
            self._kernel.unregister(descriptor)
        if self._connections[descriptor]:
            with suppress(OSError):  # It has closed already.
                self._kernel.register(descriptor, selectors.EVENT_READ)
        else:
            del self._connections[descriptor]
