"""Liveness: whether each stream's engine is there, judged by its connection and never by its silence."""

import logging
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice

from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Contact, Stream, StreamName
from kvindex.indexer.ingest.transport import Connection

logger = logging.getLogger("kvindex")

GRACE_SECONDS = 3.0
"""How long a stream keeps its credit after its connection is lost."""
RESTORED_GRACE_SECONDS = 10.0
CROWD = 8
CROWD_SECONDS = 30.0
"""The most that a crowd which is still arriving adds to the grace of those who are missed."""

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
    noticed: float
    streams: set[StreamName] = field(default_factory=set)
    presumed: StreamName | None = None
    shared: set[StreamName] = field(default_factory=set)
    """The shared tiers that it has spoken for, even if another of their publishers has spoken since."""


@dataclass(eq=False)
class _Adrift:
    """A stream with no connection of its own."""

    address: str
    since: float
    earliest: float
    latest: float
    """Several engines may share a host. So only one that connects between these times is presumed its."""
    last: Connection | None = None
    """The one that it has lost."""
    presumed: _Open | None = None
    is_overtaken: bool = False
    """Whether its cursor came from another replica, and so may be ahead of what is on its way to us."""


@dataclass
class _Address:
    """What is unsettled at one host or endpoint, oldest first."""

    silent: OrderedDict[_Open, None] = field(default_factory=OrderedDict)
    seeking: OrderedDict[StreamName, _Adrift] = field(default_factory=OrderedDict)
    adrift: set[StreamName] = field(default_factory=set)
    """Those that are seeking, and those for which a connection is only presumed."""
    first_arrival: float = -math.inf
    last_arrival: float = -math.inf
    num_arrivals: int = 0
    """Of the last run of connections, in which each came soon after the one before."""
    has_crowd: bool = False
    """Whether many came in that run while many were missed, as when a proxy is back. Then none is late."""

    def note_arrival(self, now: float) -> None:
        if now - self.last_arrival > GRACE_SECONDS:
            self.first_arrival, self.num_arrivals, self.has_crowd = now, 0, False
        self.last_arrival = now
        self.num_arrivals += 1
        self.has_crowd |= min(self.num_arrivals, len(self.seeking)) >= CROWD


class LivenessTracker:
    """Ties streams to connections, and sets each stream's contact.

    A connection names its stream only with its first message. Until then, an engine at the same address
    is presumed to be one that was lost there. No step costs more for there being more engines.
    """

    def __init__(
        self,
        index: LocalIndex,
        clock: Callable[[], float],
        level_at: Callable[[Connection], float],
        forget_seconds: float,
    ) -> None:
        """Times run out by `level_at`, so that an engine is not blamed for news that we have yet to read."""
        self._index = index
        self._clock = clock
        self._level_at = level_at
        self._forget_seconds = forget_seconds
        self._turns: list[tuple[Stream, Turn]] = []
        self._open: dict[Connection, _Open] = {}
        self._dialled: dict[str, _Open] = {}
        self._heard_on: dict[StreamName, _Open] = {}
        self._adrift: dict[StreamName, _Adrift] = {}
        self._lost: set[StreamName] = set()
        """Of those, the ones for which no connection is presumed either."""
        self._addresses: defaultdict[str, _Address] = defaultdict(_Address)
        self._unready: set[str] = set()

    @property
    def adrift(self) -> list[StreamName]:
        """The streams that `judge` must look at from time to time."""
        return list(self._adrift)

    def take_turns(self) -> list[tuple[Stream, Turn]]:
        """Return the turns since the last call."""
        turns, self._turns = self._turns, []
        return turns

    def hears(self, stream: Stream) -> bool:
        return stream.name not in self._lost

    def connection_of(self, name: StreamName) -> Connection | None:
        state = self._heard_on.get(name)
        return state.connection if state else None

    def is_open(self, connection: Connection) -> bool:
        return connection in self._open

    def is_return(self, name: StreamName, connection: Connection) -> bool:
        """Whether a message is a stream's first on a connection that has taken the place of its last."""
        if (adrift := self._adrift.get(name)) is None or adrift.is_overtaken:
            return False
        state = self._open.get(connection)
        return state is not None and state.noticed >= adrift.earliest

    def opened(self, connection: Connection) -> None:
        self._open[connection] = state = _Open(connection, self._clock())
        if connection.is_dialled:
            self._dialled[connection.address] = state
            for stream in self._index.streams_at(connection.address):
                self.judge(stream.name)
        else:
            self._addresses[connection.address].note_arrival(state.noticed)
            self._offer(state)

    def closed(self, connection: Connection) -> None:
        state = self._open.pop(connection)
        if self._dialled.get(connection.address) is state:
            del self._dialled[connection.address]
        self._end_silence(state)
        for name in state.shared & state.streams:
            if other := next((each for each in self._open.values() if name in each.shared), None):
                self.heard(name, other.connection)
        for name in state.streams:
            del self._heard_on[name]
            self._set_adrift(name, connection.address, connection)
            self._lose(name)
        if state.presumed:
            is_overtaken = self._adrift[state.presumed].is_overtaken
            self._set_adrift(state.presumed, connection.address, connection).is_overtaken = is_overtaken
            state.streams.add(state.presumed)
        if connection.is_dialled:
            state.streams.update(stream.name for stream in self._index.streams_at(connection.address))
        for name in sorted(state.streams):
            self.judge(name)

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
        if shared_tier_of(name[0]):
            state.shared.add(name)
        spare = self._end_drift(name)
        self._end_silence(state)
        if other := state.presumed:  # The guess was wrong, so the two change places.
            state.presumed = self._adrift[other].presumed = None
            if spare and spare.connection.address == connection.address:
                self._pair(other, spare)
                spare = None
        if spare and spare is not state:
            self._offer(spare)
        if other:
            self.judge(other)
        self.judge(name)
        return True

    def meet(self, stream: Stream, *, is_overtaken: bool = False) -> None:
        """Note a stream that has been made or restored."""
        name, is_restored = stream.name, stream.is_introduced
        if name not in self._heard_on:
            spare = self._end_drift(name)
            adrift = self._set_adrift(name, stream.origin.address)
            adrift.is_overtaken = is_overtaken
            if is_restored:
                now = adrift.since
                grace = -GRACE_SECONDS if stream.history.was_down else RESTORED_GRACE_SECONDS
                adrift.since = now + grace - GRACE_SECONDS
                adrift.earliest, adrift.latest = -math.inf, now + RESTORED_GRACE_SECONDS
                self._lost.add(name)
            if spare:
                self._offer(spare)
        if is_restored or stream.pod in self._unready:
            self.judge(name)

    def set_ready(self, pod: str, is_ready: bool) -> None:
        (self._unready.discard if is_ready else self._unready.add)(pod)
        for stream in self._index.streams_of(pod):
            self.judge(stream.name)

    def judge(self, name: StreamName) -> None:
        stream = self._index.find(*name)
        if stream is None:
            self._lost.discard(name)
            if spare := self._end_drift(name):
                self._offer(spare)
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
        is_ready = stream.pod not in self._unready
        stream.set_may_be_back(contact is Contact.DOWN and is_ready and self._may_be_back(stream))
        contact = contact if is_ready else Contact.DOWN
        if (contact is Contact.DOWN) != (stream.contact is Contact.DOWN):
            logger.warning("%s is %s", stream, "down" if contact is Contact.DOWN else "up again")
        self._index.set_contact(stream, contact)

    def _set_adrift(self, name: StreamName, address: str, last: Connection | None = None) -> _Adrift:
        now = self._clock()
        self._addresses[address].adrift.add(name)
        self._adrift[name] = _Adrift(address, now, now - _EVENT_ORDER_SECONDS, now + GRACE_SECONDS, last)
        return self._adrift[name]

    def _end_drift(self, name: StreamName) -> _Open | None:
        """Returns the connection that was presumed to be the stream's."""
        if (adrift := self._adrift.pop(name, None)) is None:
            return None
        here = self._addresses[adrift.address]
        here.seeking.pop(name, None)
        here.adrift.remove(name)
        self._tidy(adrift.address)
        if adrift.presumed:
            adrift.presumed.presumed = None
        return adrift.presumed

    def _end_silence(self, state: _Open) -> None:
        self._addresses[state.connection.address].silent.pop(state, None)
        self._tidy(state.connection.address)

    def _tidy(self, address: str) -> None:
        here = self._addresses[address]
        if not (here.silent or here.adrift or here.has_crowd):
            del self._addresses[address]

    def _offer(self, state: _Open) -> None:
        """Give a silent connection to the stream that was lost last at its address, or keep it for one."""
        here = self._addresses[state.connection.address]
        here.silent[state] = None
        if here.seeking:
            self.judge(next(reversed(here.seeking)))

    def _pair(self, name: StreamName, state: _Open) -> None:
        state.presumed, self._adrift[name].presumed = name, state

    def _seek(self, name: StreamName, adrift: _Adrift) -> bool:
        """Presume the newest silent connection at a stream's address to be its own, if it came in time."""
        here = self._addresses[adrift.address]
        state = next(reversed(here.silent), None)
        is_in_time = state and (
            min(state.noticed, self._level_at(state.connection)) <= adrift.latest
            or (here.has_crowd and state.noticed >= here.first_arrival)
        )
        # Where many are lost, an old connection's end may be heard of well after the new one's start.
        earliest = adrift.earliest - GRACE_SECONDS * (here.has_crowd or len(here.adrift) >= CROWD)
        if not (state and is_in_time and state.noticed >= earliest):
            here.seeking[name] = adrift
            return False
        here.seeking.pop(name, None)
        self._end_silence(state)
        self._pair(name, state)
        return True

    def _may_be_back(self, stream: Stream) -> bool:
        """Whether as many engines have connected from a lost stream's host as are missed there.

        They came too late for its blocks to be trusted. But none will speak until it gets a request.
        """
        adrift = self._adrift[stream.name]
        here = self._addresses.get(adrift.address)
        if not here or stream.name not in here.seeking or len(here.silent) < len(here.seeking):
            return False
        newest = islice(reversed(here.silent), min(len(here.seeking), CROWD))
        return all(state.noticed >= adrift.earliest for state in newest)

    def _lose(self, name: StreamName) -> None:
        self._lost.add(name)
        if stream := self._index.find(*name):
            stream.suspect(Doubt(DoubtKind.INTERRUPTED))
            self._turns.append((stream, Turn.LOST))

    def _contact(self, stream: Stream) -> Contact | None:
        """Find a stream's contact, or None if it is gone for good."""
        if (adrift := self._adrift.get(stream.name)) is None:
            return Contact.HEARD
        now = self._clock()
        if stream.origin.endpoint:
            is_there = (state := self._dialled.get(stream.origin.endpoint)) and not state.streams
        else:
            is_there = adrift.presumed or self._seek(stream.name, adrift)
        if is_there:
            adrift.since = now
            return Contact.HEARD
        if now - adrift.since > self._forget_seconds:
            return None
        read_until = self._level_at(adrift.last) if adrift.last else now
        since, here = adrift.since, self._addresses.get(adrift.address)
        # On a busy machine a crowd takes long to be accepted, and this engine may be waiting its turn.
        if here and here.has_crowd and here.first_arrival < since + GRACE_SECONDS:
            since = max(since, min(here.last_arrival, since + CROWD_SECONDS))
        return Contact.DOWN if read_until - since > GRACE_SECONDS else Contact.LOST
