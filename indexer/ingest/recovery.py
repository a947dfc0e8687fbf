"""Recovery, which keeps one stream whole with its engine's replay socket. It does no I/O."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.stream import Count, Stream, StreamName
from kvindex.indexer.ingest.queues import BoundedQueue, Budget
from kvindex.indexer.ingest.transport import ReplayKey, Transport

logger = logging.getLogger("kvindex")

TIMEOUT_SECONDS = 2.0
"""How long a replay may bring nothing new before live messages go on without it."""
QUIET_SECONDS = 1.0
IDLE_SECONDS = 30.0
"""No later message shows that the last one was lost. So a quiet engine is asked, and then every so often."""

_ATTEMPTS = 3
_BREAK_SECONDS = 0.5
"""A pause this long within a reply means that the rest was dropped."""
_OBJECT_BYTES = 250


class StreamOwner(Protocol):
    """What decides which streams this replica follows."""

    def open_stream(self, origin: Origin, rank: int) -> Stream | None:
        """Find or make a stream, unless it is another replica's to write or past the limit."""

    def remove_stream(self, name: StreamName) -> None: ...

    def is_listed(self, key: ReplayKey) -> bool:
        """Whether a shared store has a stream of this engine, which is then not ours to start."""


class Phase(Enum):
    """What a recovery is doing. Only while it catches up is the stream in doubt."""

    NEW = auto()
    IDLE = auto()
    POLLING = auto()
    CATCHING_UP = auto()


class _Continuity(Enum):
    """Whether the engine is known to be the one that was heard last, and has not restarted unseen."""

    KNOWN = auto()
    TO_ASK = auto()
    """Even the next number proves nothing, so live messages wait for the replay socket's word."""
    UNKNOWN = auto()
    """The replay socket has failed to tell."""


@dataclass
class _Request:
    """A request to the replay socket that has not ended."""

    start: int
    deadline: float
    attempts: int
    """Those in a row that brought nothing new, with this one."""
    last_seq: int | None = None
    has_news: bool = False


class Recovery:
    """Puts one stream's live and replayed messages in order, and asks for those that are missing.

    A replay starts at the cursor itself, not after it. Another batch there, or none, shows a restart.
    """

    def __init__(
        self,
        key: ReplayKey,
        endpoint: str,
        index: LocalIndex,
        owner: StreamOwner,
        transport: Transport,
        clock: Callable[[], float],
        budget: Budget,
    ) -> None:
        self.endpoint = endpoint
        self.name = None if isinstance(key, str) else key
        """None until a message has named the stream."""
        self.phase = Phase.NEW
        self._key = key
        self._index = index
        self._owner = owner
        self._transport = transport
        self._clock = clock
        self._held = BoundedQueue[Message](budget)
        self._num_unasked = 0
        """The held messages that came after the last request, whose reply may have ended short of them."""
        self._held_last_before_loss: Message | None = None
        self._request: _Request | None = None
        self._continuity = _Continuity.KNOWN
        self._is_connected = True
        self._floor = -math.inf
        """The time of the newest replayed batch. An older live one is a repeat, or from before a restart."""
        self._next_poll: float | None = math.inf
        """None if the engine has spoken since the last tick."""

    @property
    def stream(self) -> Stream | None:
        return self._index.find(*self.name) if self.name else None

    def make_way(self, name: StreamName) -> float | None:
        """Note that the engine speaks. If its next message would not be held, say how old it may be."""
        self._next_poll = None
        is_known = name == self.name and self._is_connected and self._continuity is _Continuity.KNOWN
        return self._floor if is_known and not (self._request or self._held) else None

    def live(self, message: Message) -> None:
        """Apply a live message, or hold it until those before it have come."""
        self._next_poll = None
        stream = self._stream_for(message)
        if stream is None:
            return
        if not self._is_connected:
            self._continuity = _Continuity.TO_ASK
        if not self._held and self._continuity is not _Continuity.TO_ASK and self._is_next(stream, message):
            if self._request:
                self._finish(stream)
            self._continuity = _Continuity.KNOWN
            self._index.apply(message)
            return
        self._num_unasked += 1
        # It is held decoded.
        size = _OBJECT_BYTES * (1 + len(message.batch.events)) + 2 * len(message.payload)
        if dropped := self._held.add(message, size):
            stream.count(Count.DROPPED_WHILE_HELD, len(dropped))
        if self._request:
            self._set_phase(stream, Phase.CATCHING_UP)
        else:
            self._drain(stream, has_news=False)

    def replayed(self, message: Message) -> None:
        """Apply a batch from the replay socket."""
        if self.stream is None and self._owner.is_listed(self._key):
            self._finish(None)
        is_first = self._request is not None and self._request.last_seq is None
        request = self._check_order(message.seq)
        stream = self._stream_for(message) if request else None
        if request is None or stream is None:
            return
        if self._request is not request:
            self._ask(stream)
            return
        # What was held across a lost connection may be of an earlier life. If it is not, the reply has it.
        if (last := self._held_last_before_loss) and any(held is last for held in self._held):
            while self._held.pop() is not last:
                pass
        self._held_last_before_loss = None
        self._continuity = _Continuity.KNOWN
        timestamp, seq = stream.position
        is_set_back = is_first and message.seq > seq and message.batch.timestamp < timestamp
        if is_set_back or self._index.arrival(stream, message) is Arrival.RESTART:
            self._index.restart(stream, message.origin.model)
            self._floor = -math.inf
            if request.start:
                self._ask(stream)
                return
        while self._held and self._held.first.seq < message.seq and self._is_next(stream, self._held.first):
            self._index.apply(self._held.pop())  # The engine's buffer has moved on past these.
        self._floor = message.batch.timestamp
        if self._index.arrival(stream, message) is not Arrival.REDELIVERY:
            stream.count(Count.REPLAYED)
            self._set_phase(stream, Phase.CATCHING_UP)
            self._note_news(request)
            self._index.apply(message)

    def replayed_unreadable(self, seq: int) -> bool:
        """Note a batch from the replay socket that cannot be read. Returns whether it is news."""
        if (request := self._check_order(seq)) and (self.stream is None or seq > self.stream.last_seq):
            self._note_news(request)
            return True
        return False

    def ended(self) -> None:
        """Act on the replay socket's end marker."""
        request, stream = self._request, self.stream
        if request is None:
            return
        # A message that was held across a lost connection must be in the reply too, or the engine is new.
        is_held = self._continuity is not _Continuity.KNOWN and len(self._held) > self._num_unasked
        if request.last_seq is None and stream and (stream.last_seq >= 0 or is_held):
            if self._continuity is _Continuity.KNOWN:
                self._fail(stream, "has none of the engine's messages")
                return
            self._floor, self._continuity = math.nextafter(stream.position[0], math.inf), _Continuity.KNOWN
            self._held.clear()
            self._index.restart(stream, stream.model)
            self._ask(stream)
        elif request.has_news and not self._held:
            self._ask(stream)  # The last batches may have been dropped, and the end marker not.
        else:
            # An empty reply does not vouch for what was held after the request, such as a standby's backlog.
            if request.last_seq is not None or not self._held:
                self._continuity = _Continuity.KNOWN
            if stream:
                stream.suspect(None)
            self._finish(stream)
            self._drain(stream, request.has_news)

    def resume(self, stream: Stream) -> None:
        """Take on a stream that was restored, or followed before, and that the engine has yet to confirm."""
        self.close()
        if self.name and self.name != stream.name:
            self._owner.remove_stream(self.name)
        self.name, self._is_connected = stream.name, False

    def interrupt(self) -> None:
        """Note that the connection is lost."""
        self._is_connected = False

    def verify(self) -> None:
        """Catch up with an engine that has connected, for the first time or again."""
        if not self._is_connected:
            self._is_connected, self._continuity = True, _Continuity.TO_ASK
            self._held_last_before_loss = self._held.last if self._held else None
        elif self.phase is not Phase.NEW:
            return
        self._next_poll = None
        self._catch_up(self.stream)

    def tick(self) -> None:
        now, request = self._clock(), self._request
        if request:
            if now > request.deadline:
                self._ask_again(request, "does not answer" if request.last_seq is None else "breaks off")
        elif self._next_poll is None:
            self._next_poll = now + QUIET_SECONDS
        elif now >= self._next_poll:
            self._next_poll = math.inf
            if self._is_connected:
                self._ask(self.stream)

    def close(self) -> None:
        self._held.clear()
        self._finish(self.stream)

    def _stream_for(self, message: Message) -> Stream | None:
        if (name := (message.origin.pod, message.batch.rank)) != self.name:
            if self.name:  # A replay socket belongs to one publisher, so the earlier one has gone.
                self._held.clear()
                self._owner.remove_stream(self.name)
                self._floor, self._continuity = -math.inf, _Continuity.KNOWN
                self._finish(None)
            self.name = name
        stream = self._owner.open_stream(message.origin, message.batch.rank)
        if stream is None:
            self.close()
        return stream

    def _is_next(self, stream: Stream, message: Message) -> bool:
        return message.batch.timestamp >= self._floor and self._index.arrival(stream, message) is Arrival.NEXT

    def _check_order(self, seq: int) -> _Request | None:
        """Return the request, unless this reply shows that the engine's socket dropped some before it."""
        request = self._request
        if request and request.last_seq is not None and seq != request.last_seq + 1:
            self._ask_again(request, "drops batches")
            return None
        if request:
            request.last_seq = seq
        return request

    def _note_news(self, request: _Request) -> None:
        request.has_news, request.deadline = True, self._clock() + _BREAK_SECONDS

    def _drain(self, stream: Stream | None, has_news: bool) -> None:
        """Apply what is held, up to a hole that the replay socket may yet fill."""
        held, index = self._held, self._index
        while held and stream:
            message, is_unasked = held.first, self._num_unasked >= len(held)
            if message.batch.timestamp < self._floor:
                if message.seq > stream.last_seq and is_unasked:  # Or the clock was set back.
                    self._catch_up(stream)
                    return
                stream.count(Count.REDELIVERIES)
                held.pop()
                continue
            arrival = index.arrival(stream, message)
            if arrival is Arrival.RESTART and not is_unasked and self._floor == stream.position[0]:
                # The replay was asked for after it came, so its life is the earlier one, whatever its clock.
                while len(held) > self._num_unasked:
                    held.pop()
                self._catch_up(stream)
                return
            if arrival is Arrival.RESTART:
                index.restart(stream, message.origin.model)
                self._continuity, arrival, has_news = _Continuity.KNOWN, index.arrival(stream, message), True
            is_hole = arrival in (Arrival.GAP, Arrival.LATE_JOIN)
            if self._continuity is _Continuity.TO_ASK or (is_hole and (has_news or is_unasked)):
                self._catch_up(stream)
                return
            if arrival is not Arrival.REDELIVERY:
                self._continuity = _Continuity.KNOWN
            index.apply(held.pop())
        held.clear()

    def _catch_up(self, stream: Stream | None) -> None:
        self._set_phase(stream, Phase.CATCHING_UP)
        self._ask(stream)

    def _ask(self, stream: Stream | None, attempts: int = 1) -> None:
        if self.phase is not Phase.CATCHING_UP:
            self.phase = Phase.POLLING
        if stream is None and self._owner.is_listed(self._key):
            self._finish(None)
            return
        start = max(0, stream.position[1]) if stream else 0
        self._request, self._num_unasked = _Request(start, self._clock() + TIMEOUT_SECONDS, attempts), 0
        self._transport.ask_replay(self._key, self.endpoint, start)

    def _ask_again(self, request: _Request, cause: str) -> None:
        if request.has_news:
            self._ask(self.stream)
        elif request.last_seq is not None and request.attempts < _ATTEMPTS:
            self._ask(self.stream, request.attempts + 1)
        else:
            self._fail(self.stream, cause)

    def _fail(self, stream: Stream | None, cause: str) -> None:
        if stream:
            if not stream.history.failed_replays:
                logger.warning("%s: its replay socket %s. More failures are only counted", stream, cause)
            stream.count(Count.FAILED_REPLAYS)
            if self.phase is Phase.CATCHING_UP:
                stream.suspect(Doubt(DoubtKind.REPLAY_FAILED, cause))
        if self._continuity is _Continuity.TO_ASK:
            self._continuity = _Continuity.UNKNOWN
        self._floor, self._num_unasked = -math.inf, 0
        self._set_phase(stream, Phase.IDLE)
        self._finish(stream)
        self._drain(stream, has_news=False)

    def _finish(self, stream: Stream | None) -> None:
        self._request = None
        self._transport.end_replay(self._key)
        if self._next_poll is not None:
            self._next_poll = self._clock() + IDLE_SECONDS
        if stream and self.phase is Phase.CATCHING_UP:
            stream.count(Count.REPLAYS)
        self._set_phase(stream, Phase.NEW if self.phase is Phase.NEW else Phase.IDLE)

    def _set_phase(self, stream: Stream | None, phase: Phase) -> None:
        self.phase = phase
        if stream:
            stream.set_catching_up(phase is Phase.CATCHING_UP)
