"""Keeping one stream whole with its engine's replay socket. No I/O: the caller brings the replies."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.index.local import LocalIndex, Message, StreamName
from kvindex.indexer.index.stream import Stream
from kvindex.indexer.ingest.held import Budget, HeldMessages

logger = logging.getLogger("kvindex")

TIMEOUT_SECONDS = 2.0
"""How long a replay may bring nothing new before live messages go on without it."""
QUIET_SECONDS = 1.0
IDLE_SECONDS = 30.0
"""No later message shows that the last one was lost. So a quiet engine is asked, and then every so often."""

_ATTEMPTS = 3
_BREAK_SECONDS = 0.5
"""A pause this long within a reply means that the rest was dropped."""


class ReplayChannel(Protocol):
    def ask(self, start: int) -> None:
        """Request every batch from `start` on. Nothing more arrives of an earlier request."""

    def hang_up(self) -> None: ...


@dataclass
class _Request:
    start: int
    deadline: float
    attempts: int
    """Those in a row that brought nothing new, with this one."""
    last_seq: int | None = None
    has_news: bool = False


class Recovery:
    """A replay starts at the cursor itself, not after it. Another batch there, or none, shows a restart."""

    def __init__(
        self, index: LocalIndex, channel: ReplayChannel, clock: Callable[[], float], budget: Budget
    ) -> None:
        self.name: StreamName | None = None
        """None until a message has named the stream."""
        self.is_catching_up = False
        self.has_asked = False
        self.is_listed: Callable[[], bool] = lambda: False
        """Whether a shared store has a stream of this engine, which is then not ours to start."""
        self._index = index
        self._channel = channel
        self._clock = clock
        self._held = HeldMessages(budget)
        self._request: _Request | None = None
        self._is_connected = True
        self._was_away = False
        """The engine may have restarted unseen, so even the next number proves nothing."""
        self._must_ask = False
        self._floor = -math.inf
        """The time of the newest replayed batch. An older live one is a repeat, or from before a restart."""
        self._has_spoken = False
        self._next_poll = math.inf

    @property
    def is_idle(self) -> bool:
        return self._is_connected and not (self._held or self._must_ask or self._request or self._was_away)

    def live(self, message: Message) -> None:
        self._has_spoken = True
        stream = self._stream_for(message)
        if stream is None:
            return
        if not self._is_connected:
            self._was_away = self._must_ask = True
        if not (self._held or self._must_ask) and self._is_next(stream, message):
            if self._request:
                self._finish(stream)
            self._was_away = False
            self._index.apply(message)
            return
        stream.history.dropped_while_held += self._held.add(message)
        if self._request:
            self._show_catching_up(stream, True)
        else:
            self._drain(stream, has_news=False)

    def replayed(self, message: Message) -> None:
        if self._stream is None and self.is_listed():
            self._finish(None)
        request = self._go_on(message.seq)
        stream = self._stream_for(message) if request else None
        if request is None or stream is None:
            return
        if self._request is not request:
            self._ask(stream)
            return
        arrival = self._index.arrival(stream, message)
        self._was_away = self._must_ask = False
        if arrival is Arrival.RESTART:
            self._index.restart(stream, message.origin.model)
            self._floor = -math.inf
            if request.start:
                self._ask(stream)
                return
        while self._held and self._held.first.seq < message.seq and self._is_next(stream, self._held.first):
            self._index.apply(self._held.pop())  # The engine's buffer has moved on past these.
        self._floor = message.batch.timestamp
        if self._index.arrival(stream, message) is not Arrival.REDELIVERY:
            stream.history.replayed += 1
            self._show_catching_up(stream, True)
            self._note_news(request)
            self._index.apply(message)

    def replayed_unreadable(self, seq: int, reject: Callable[[], None]) -> None:
        if (request := self._go_on(seq)) and (self._stream is None or seq > self._stream.last_seq):
            self._note_news(request)
            reject()

    def ended(self) -> None:
        """The engine has sent its end marker."""
        request, stream = self._request, self._stream
        if request is None:
            return
        if request.last_seq is None and stream and stream.last_seq >= 0:
            if not self._was_away:
                self._fail(stream, "has none of the engine's messages")
                return
            self._floor = math.nextafter(stream.cursor.timestamp, math.inf)
            self._was_away = self._must_ask = False
            self._held.clear()
            self._index.restart(stream, stream.model)
            self._ask(stream)
        elif request.has_news and not self._held:
            self._ask(stream)  # The last batches may have been dropped, and the end marker not.
        else:
            self._was_away = self._must_ask = False
            if stream:
                stream.vouch()
            self._finish(stream)
            self._drain(stream, request.has_news)

    def interrupt(self) -> None:
        """The connection is lost, or the stream was restored."""
        self._is_connected = False

    def verify(self) -> None:
        """The engine is connected, for the first time or again."""
        if not self._is_connected:
            self._is_connected = self._was_away = self._must_ask = True
        elif self.has_asked:
            return
        self._has_spoken = True
        self._catch_up(self._stream)

    def tick(self) -> None:
        now, request = self._clock(), self._request
        if request:
            if now > request.deadline:
                self._ask_again(request, "does not answer" if request.last_seq is None else "breaks off")
        elif self._has_spoken:
            self._has_spoken, self._next_poll = False, now + QUIET_SECONDS
        elif now >= self._next_poll:
            self._next_poll = math.inf
            if self._is_connected:
                self._ask(self._stream)

    def close(self) -> None:
        self._held.clear()
        self._finish(self._stream)

    @property
    def _stream(self) -> Stream | None:
        return self._index.find(*self.name) if self.name else None

    def _stream_for(self, message: Message) -> Stream | None:
        """None if the stream is another replica's to write, or past the limit."""
        if (name := (message.origin.pod, message.batch.rank)) != self.name:
            if self.name:  # A replay socket belongs to one publisher, so the earlier one has gone.
                self._held.clear()
                self._index.remove(*self.name)
                self._floor, self._was_away, self._must_ask = -math.inf, False, False
                self._finish(None)
            self.name = name
        stream = self._index.find(*name) or self._index.open_stream(message.origin, message.batch.rank)
        if stream is None:
            self.close()
        return stream

    def _is_next(self, stream: Stream, message: Message) -> bool:
        return message.batch.timestamp >= self._floor and self._index.arrival(stream, message) is Arrival.NEXT

    def _go_on(self, seq: int) -> _Request | None:
        """The request, unless this reply shows that the engine's socket dropped some before it."""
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
            message = held.first
            if message.batch.timestamp < self._floor:
                if message.seq > stream.last_seq and held.is_first_unasked:  # Or the clock was set back.
                    self._catch_up(stream)
                    return
                stream.history.redeliveries += 1
                held.pop()
                continue
            arrival = index.arrival(stream, message)
            if arrival is Arrival.RESTART:
                index.restart(stream, message.origin.model)
                self._was_away = self._must_ask = False
                arrival, has_news = index.arrival(stream, message), True
            is_hole = arrival in (Arrival.GAP, Arrival.LATE_JOIN)
            if self._must_ask or (is_hole and (has_news or held.is_first_unasked)):
                self._catch_up(stream)
                return
            self._was_away &= arrival is Arrival.REDELIVERY
            index.apply(held.pop())
        held.clear()

    def _catch_up(self, stream: Stream | None) -> None:
        """Ask, and keep the stream in doubt meanwhile. A mere poll does not."""
        self._show_catching_up(stream, True)
        self._ask(stream)

    def _ask(self, stream: Stream | None, attempts: int = 1) -> None:
        self.has_asked = True
        if stream is None and self.is_listed():
            self._finish(None)
            return
        start = max(0, stream.cursor.seq) if stream else 0
        self._request = _Request(start, self._clock() + TIMEOUT_SECONDS, attempts)
        self._held.note_asked()
        self._channel.ask(start)

    def _ask_again(self, request: _Request, cause: str) -> None:
        if request.has_news:
            self._ask(self._stream)
        elif request.last_seq is not None and request.attempts < _ATTEMPTS:
            self._ask(self._stream, request.attempts + 1)
        else:
            self._fail(self._stream, cause)

    def _fail(self, stream: Stream | None, cause: str) -> None:
        if stream:
            if not stream.history.failed_replays:
                logger.warning("%s: its replay socket %s. More failures are only counted", stream, cause)
            stream.history.failed_replays += 1
            if self.is_catching_up:
                stream.doubt_until_next_message(f"the engine's replay socket {cause}")
        self._must_ask, self._floor = False, -math.inf
        self._held.note_asked()
        self._finish(stream, is_failure=True)
        self._drain(stream, has_news=False)

    def _finish(self, stream: Stream | None, is_failure: bool = False) -> None:
        self._request = None
        self._channel.hang_up()
        self._next_poll = self._clock() + IDLE_SECONDS
        if stream and self.is_catching_up and not is_failure:
            stream.history.replays += 1
        self._show_catching_up(stream, False)
        if stream:
            self._index.changed(stream)

    def _show_catching_up(self, stream: Stream | None, is_catching_up: bool) -> None:
        self.is_catching_up = is_catching_up
        if stream and stream.is_catching_up != is_catching_up:
            stream.set_catching_up(is_catching_up)
            self._index.changed(stream)
