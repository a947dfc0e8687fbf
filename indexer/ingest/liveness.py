"""Whether each stream's engine is there, judged by its connection and never by its silence. No I/O."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from kvindex.indexer.index.local import LocalIndex, StreamName
from kvindex.indexer.index.stream import Contact, Stream

logger = logging.getLogger("kvindex")

GRACE_SECONDS = 3.0
"""How long a stream keeps its credit after its connection is lost."""
RESTORED_GRACE_SECONDS = 10.0
DEFAULT_FORGET_SECONDS = 600.0

_EVENT_ORDER_SECONDS = 0.05
_INTERRUPTED = "the connection to the engine was lost for a time"


@dataclass(eq=False)
class Connection:
    """One connection. Its address is the endpoint that we dialled, or the host that connected to us."""

    address: str
    is_dialled: bool
    opened: float = 0.0
    is_open: bool = False
    streams: set[StreamName] = field(default_factory=set)
    presumed: StreamName | None = None


@dataclass
class _Adrift:
    """A stream with no line of its own."""

    since: float
    earliest: float
    latest: float
    """Several engines may share a host. So only one that connects between these times is presumed its."""

    @classmethod
    def at(cls, now: float) -> "_Adrift":
        return cls(now, now - _EVENT_ORDER_SECONDS, now + GRACE_SECONDS)


class LivenessTracker:
    """A connection names its stream only with its first message. Until then, an engine at the same address
    is presumed to be the one that was lost there.
    """

    def __init__(self, index: LocalIndex, clock: Callable[[], float], forget_seconds: float) -> None:
        self.on_lost: Callable[[Stream], None] = lambda stream: None
        self.on_regained: Callable[[Stream], None] = lambda stream: None
        self._index = index
        self._clock = clock
        self._forget_seconds = forget_seconds
        self._line_of: dict[StreamName, Connection] = {}
        self._adrift: dict[StreamName, _Adrift] = {}
        self._lost: set[StreamName] = set()
        """Of those, the ones for which no line is presumed either."""
        self._silent: dict[str, set[Connection]] = {}
        self._unready: set[str] = set()

    def opened(self, line: Connection) -> None:
        line.opened, line.is_open = self._clock(), True
        self._silent.setdefault(line.address, set()).add(line)
        self._judge_at(line.address)

    def closed(self, line: Connection) -> None:
        line.is_open = False
        self._end_silence(line)
        for name in line.streams:
            del self._line_of[name]
            self._adrift[name] = _Adrift.at(self._clock())
            self._lose(name)
        line.streams.clear()
        if line.presumed in self._adrift and line.presumed:
            self._adrift[line.presumed] = _Adrift.at(self._clock())
        self._judge_at(line.address)

    def heard(self, name: StreamName, line: Connection) -> None:
        """Call after the fleet has received a message."""
        if (last := self._line_of.get(name)) is line:
            return
        if not line.is_open:  # It was still queued when its connection ended.
            if last is None:
                self._lose(name)
            return
        if last:
            last.streams.remove(name)
        elif len(self._line_of) >= self._index.settings.max_streams and not self._index.find(*name):
            return
        self._line_of[name] = line
        line.streams.add(name)
        self._end_silence(line)
        self._adrift.pop(name, None)
        self._judge(name)

    def meet(self, stream: Stream) -> None:
        """A stream has been made or restored."""
        name = stream.pod, stream.rank
        if name not in self._line_of:
            now = self._clock()
            self._adrift[name] = _Adrift.at(now)
            if stream.history.messages:
                grace = -GRACE_SECONDS if stream.history.was_down else RESTORED_GRACE_SECONDS
                self._adrift[name] = _Adrift(
                    now + grace - GRACE_SECONDS, -math.inf, now + RESTORED_GRACE_SECONDS
                )
                self._lost.add(name)
        if stream.history.messages or stream.pod in self._unready:
            self._judge(name)

    def hears(self, stream: Stream) -> bool:
        return (stream.pod, stream.rank) not in self._lost

    def set_ready(self, pod: str, is_ready: bool) -> None:
        (self._unready.discard if is_ready else self._unready.add)(pod)
        for rank in self._index.ranks_of(pod):
            self._judge((pod, rank))

    def tick(self) -> None:
        for name in list(self._adrift):
            self._judge(name)

    def _end_silence(self, line: Connection) -> None:
        if silent := self._silent.get(line.address):
            silent.discard(line)
            if not silent:
                del self._silent[line.address]

    def _judge_at(self, address: str) -> None:
        for name in list(self._adrift):
            if (stream := self._index.find(*name)) and address == (stream.endpoint or stream.peer):
                self._judge(name)

    def _lose(self, name: StreamName) -> None:
        self._lost.add(name)
        if stream := self._index.find(*name):
            stream.doubt_until_next_message(_INTERRUPTED)
            self._index.changed(stream)
            self.on_lost(stream)

    def _judge(self, name: StreamName) -> None:
        stream = self._index.find(*name)
        if stream is None:
            self._adrift.pop(name, None)
            self._lost.discard(name)
            return
        contact = self._contact(name, stream)
        if contact is None:
            logger.warning("%s is forgotten, after %g s without a connection", stream, self._forget_seconds)
            self._index.remove(*name)
            return
        if contact == "heard" and name in self._lost:
            self._lost.remove(name)
            if name in self._adrift:
                stream.doubt_until_next_message(_INTERRUPTED)
            self.on_regained(stream)
        elif contact != "heard" and name not in self._lost:
            self._lose(name)
        contact = "down" if stream.pod in self._unready else contact
        if (contact == "down") != (stream.contact == "down"):
            logger.warning("%s is %s", stream, "down" if contact == "down" else "up again")
        self._index.set_contact(*name, contact)

    def _contact(self, name: StreamName, stream: Stream) -> Contact | None:
        """None if it is gone for good."""
        if (adrift := self._adrift.get(name)) is None:
            return "heard"
        now, lines = self._clock(), self._silent.get(stream.endpoint or stream.peer or "", ())
        line = next((line for line in lines if line.is_dialled or line.presumed == name), None) or next(
            (line for line in lines if not line.presumed and adrift.earliest <= line.opened <= adrift.latest),
            None,
        )
        if line:
            line.presumed, adrift.since = name, now
            return "heard"
        if now - adrift.since > self._forget_seconds:
            return None
        return "down" if now - adrift.since > GRACE_SECONDS else "lost"
