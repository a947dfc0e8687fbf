"""Putting recorded messages into a fleet, in runs as the service does, and counting what they bring."""

from collections import defaultdict
from dataclasses import dataclass, field

from kvindex.app.tools.captures.capture import MessageLine
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import MAX_REMEMBERED_TOPICS, Origin, read_topic
from kvindex.indexer.events.types import Batch, Cleared, Event, Removed, Stored
from kvindex.indexer.index.local import LocalIndex, StreamName
from kvindex.indexer.index.local import Message as Decoded
from kvindex.indexer.index.stream import Stream

_RUN_BYTES = 65_536


@dataclass(slots=True)
class Churn:
    """Blocks as announced: each copy, tier and attention group counts."""

    stored: int = 0
    removed: int = 0
    clears: int = 0

    def count(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Stored):
                self.stored += len(event.hashes)
            elif isinstance(event, Removed):
                self.removed += len(event.hashes)
            elif isinstance(event, Cleared):
                self.clears += 1


@dataclass(slots=True)
class _Run:
    """Messages that a simple stream's cursor has passed, and whose events wait to be applied together."""

    stream: Stream
    model: str
    """As the messages spell it."""
    events: list[Event] = field(default_factory=list)
    num_messages: int = 0


class Intake:
    """Call `settle` before anything else reads or changes the fleet."""

    def __init__(self, index: LocalIndex) -> None:
        self.churn: defaultdict[StreamName, Churn] = defaultdict(Churn)
        self._index = index
        self._origins: dict[tuple[str, str | None, str | None], Origin | None] = {}
        self._runs: dict[StreamName, _Run] = {}
        self._waiting_bytes = 0

    def take(self, message: MessageLine) -> None:
        names = message.topic, message.pod, message.model
        if (origin := self._origins.get(names)) is None:
            if len(self._origins) >= MAX_REMEMBERED_TOPICS:
                self._origins.clear()
            origin = self._origins[names] = read_topic(*names)
        batch = decode_batch(message.payload)
        if origin is None or not isinstance(batch, Batch):
            self.settle()
            self._index.receive(origin, message.seq, message.payload)
            return
        run = self._runs.get((origin.pod, batch.rank)) or self._start_run(origin, batch.rank)
        is_next = run and run.model == origin.model and message.seq == run.stream.cursor.seq + 1
        if run is None or not is_next or batch.rejections:
            self._take_alone(Decoded(origin, message.seq, batch, message.payload))
            return
        run.stream.cursor.advance(message.seq, batch.timestamp, message.payload)
        run.events += batch.events
        run.num_messages += 1
        self._waiting_bytes += len(message.payload)
        if self._waiting_bytes > _RUN_BYTES:
            self.settle()

    def settle(self) -> None:
        for run in self._runs.values():
            if run.num_messages:
                self._index.apply_more(run.stream, run.events, run.num_messages)
                self.churn[run.stream.pod, run.stream.rank].count(run.events)
        self._runs.clear()
        self._waiting_bytes = 0

    def _start_run(self, origin: Origin, rank: int) -> _Run | None:
        stream = self._index.find(origin.pod, rank)
        model = self._index.settings.canonical(origin.model)
        if not (stream and stream.connected and stream.is_simple and stream.model == model):
            return None
        run = self._runs[origin.pod, rank] = _Run(stream, origin.model)
        return run

    def _take_alone(self, message: Decoded) -> None:
        self.settle()
        index, name = self._index, (message.origin.pod, message.batch.rank)
        repeats = stream.history.redeliveries if (stream := index.find(*name)) else 0
        index.apply(message)
        if stream := index.find(*name):
            index.set_contact(*name, "heard")
            if stream.history.redeliveries == repeats:
                self.churn[name].count(message.batch.events)
