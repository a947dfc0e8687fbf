"""Liveness: whether each stream's engine is there, judged by its connection and never by its silence."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Contact, Stream, StreamName
from kvindex.indexer.ingest.transport import Connection

logger = logging.getLogger("kvindex")

GRACE_SECONDS = 3.0
"""How long a stream keeps its credit after its connection is lost."""
RESTORED_GRACE_SECONDS = 10.0

_EVENT_ORDER_SECONDS = 0.05


class Turn(Enum):
    """A change in a stream's liveness that its owner must act on."""

    LOST = auto()
    REGAINED = auto()
    GONE = auto()


@dataclass(eq=False)
class _Open:
    """An open connection: the streams that it has spoken for, or the one that it is presumed to be for."""

    connection: Connection
    opened: float
    streams: set[StreamName] = field(default_factory=set)
    presumed: StreamName | None = None


@dataclass
class _Adrift:
    """A stream with no connection of its own."""

    since: float
    earliest: float
    latest: float
    """Several engines may share a host. So only one that connects between these times is presumed its."""

    @classmethod
    def at(cls, now: float) -> "_Adrift":
        return cls(now, now - _EVENT_ORDER_SECONDS, now + GRACE_SECONDS)


class LivenessTracker:
    """Ties streams to connections, and sets each stream's contact.

    A connection names its stream only with its first message. Until then, an engine at the same address
    is presumed to be the one that was lost there.
    """

    def __init__(self, index: LocalIndex, clock: Callable[[], float], forget_seconds: float) -> None:
        self._index = index
        self._clock = clock
        self._forget_seconds = forget_seconds
        self._turns: list[tuple[Stream, Turn]] = []
        self._open: dict[Connection, _Open] = {}
        self._heard_on: dict[StreamName, _Open] = {}
        self._adrift: dict[StreamName, _Adrift] = {}
        self._lost: set[StreamName] = set()
        """Of those, the ones for which no connection is presumed either."""
        self._silent: dict[str, dict[_Open, None]] = {}
        self._unready: set[str] = set()

    def take_turns(self) -> list[tuple[Stream, Turn]]:
        """Return the turns since the last call."""
        turns, self._turns = self._turns, []
        return turns

    def hears(self, stream: Stream) -> bool:
        return stream.name not in self._lost

    def connection_of(self, name: StreamName) -> Connection | None:
        state = self._heard_on.get(name)
        return state.connection if state else None

    def opened(self, connection: Connection) -> None:
        self._open[connection] = state = _Open(connection, self._clock())
        self._silent.setdefault(connection.address, {})[state] = None
        self._judge_at(connection.address)

    def closed(self, connection: Connection) -> None:
        state = self._open.pop(connection)
        self._end_silence(state)
        for name in state.streams:
            del self._heard_on[name]
            self._adrift[name] = _Adrift.at(self._clock())
            self._lose(name)
        if state.presumed and state.presumed in self._adrift:
            self._adrift[state.presumed] = _Adrift.at(self._clock())
        self._judge_at(connection.address)

    def heard(self, name: StreamName, connection: Connection) -> bool:
        """Note a message that the index has received. Returns false if that tells nothing new."""
        last = self._heard_on.get(name)
        if last and last.connection is connection:
            return False
        if (state := self._open.get(connection)) is None:  # It was still queued when its connection ended.
            if last is None:
                self._lose(name)
            return True
        if last:
            last.streams.remove(name)
        elif len(self._heard_on) >= self._index.settings.max_streams and not self._index.find(*name):
            return False
        self._heard_on[name] = state
        state.streams.add(name)
        self._end_silence(state)
        self._adrift.pop(name, None)
        self._judge(name)
        return True

    def meet(self, stream: Stream) -> None:
        """Note a stream that has been made or restored."""
        name, is_restored = stream.name, stream.history.messages > 0
        if name not in self._heard_on:
            now = self._clock()
            self._adrift[name] = _Adrift.at(now)
            if is_restored:
                grace = -GRACE_SECONDS if stream.history.was_down else RESTORED_GRACE_SECONDS
                self._adrift[name] = _Adrift(
                    now + grace - GRACE_SECONDS, -math.inf, now + RESTORED_GRACE_SECONDS
                )
                self._lost.add(name)
        if is_restored or stream.pod in self._unready:
            self._judge(name)

    def set_ready(self, pod: str, is_ready: bool) -> None:
        (self._unready.discard if is_ready else self._unready.add)(pod)
        for stream in self._index.streams_of(pod):
            self._judge(stream.name)

    def tick(self) -> None:
        for name in list(self._adrift):
            self._judge(name)

    def _end_silence(self, state: _Open) -> None:
        if silent := self._silent.get(state.connection.address):
            silent.pop(state, None)
            if not silent:
                del self._silent[state.connection.address]

    def _judge_at(self, address: str) -> None:
        for name in list(self._adrift):
            if (stream := self._index.find(*name)) and address == stream.origin.address:
                self._judge(name)

    def _lose(self, name: StreamName) -> None:
        self._lost.add(name)
        if stream := self._index.find(*name):
            stream.suspect(Doubt(DoubtKind.INTERRUPTED))
            self._turns.append((stream, Turn.LOST))

    def _judge(self, name: StreamName) -> None:
        stream = self._index.find(*name)
        if stream is None:
            self._adrift.pop(name, None)
            self._lost.discard(name)
            return
        contact = self._contact(stream)
        if contact is None:
            logger.warning("%s is forgotten, after %g s without a connection", stream, self._forget_seconds)
            self._turns.append((stream, Turn.GONE))
            return
        if contact is Contact.HEARD and name in self._lost:
            self._lost.remove(name)
            if name in self._adrift:
                stream.suspect(Doubt(DoubtKind.INTERRUPTED))
            self._turns.append((stream, Turn.REGAINED))
        elif contact is not Contact.HEARD and name not in self._lost:
            self._lose(name)
        contact = Contact.DOWN if stream.pod in self._unready else contact
        if (contact is Contact.DOWN) != (stream.contact is Contact.DOWN):
            logger.warning("%s is %s", stream, "down" if contact is Contact.DOWN else "up again")
        self._index.set_contact(stream, contact)

    def _contact(self, stream: Stream) -> Contact | None:
        """Find a stream's contact, or None if it is gone for good."""
        if (adrift := self._adrift.get(stream.name)) is None:
            return Contact.HEARD
        now, silent = self._clock(), self._silent.get(stream.origin.address, ())
        own = (each for each in silent if each.connection.is_dialled or each.presumed == stream.name)
        timely = (
            each for each in silent if not each.presumed and adrift.earliest <= each.opened <= adrift.latest
        )
        if state := next(own, None) or next(timely, None):
            state.presumed, adrift.since = stream.name, now
            return Contact.HEARD
        if now - adrift.since > self._forget_seconds:
            return None
        return Contact.DOWN if now - adrift.since > GRACE_SECONDS else Contact.LOST
