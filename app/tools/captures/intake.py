"""Putting recorded messages into an index, several at a time as the service does."""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import lru_cache

from kvindex.app.tools.captures.capture import MessageLine
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import BAD_TOPIC, MAX_REMEMBERED_TOPICS, Origin, read_topic
from kvindex.indexer.events.types import Cleared, Event, Rejection, Removed, Stored
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.stream import Contact, StreamName

_WAITING_BYTES = 262_144

_read_topic = lru_cache(MAX_REMEMBERED_TOPICS)(read_topic)


@dataclass(slots=True)
class Churn:
    """A stream's blocks as they were announced: each copy, tier and attention group counts."""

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


class Intake:
    """Applies message lines, and counts their churn. Call `settle` before anything else uses the index."""

    def __init__(self, index: LocalIndex) -> None:
        self.churn: defaultdict[StreamName, Churn] = defaultdict(Churn)
        self._index = index
        self._waiting: dict[str, tuple[Origin, deque[list[bytes]]]] = {}
        """By pod. Only messages whose order among other pods' cannot matter wait here."""
        self._waiting_bytes = 0

    def take(self, line: MessageLine) -> None:
        origin = _read_topic(line.topic, line.pod, line.model)
        if origin is None:
            self._index.reject_stray(BAD_TOPIC)
            return
        frames, waiting = [b"", line.seq.to_bytes(8), line.payload], self._waiting.get(origin.pod)
        if waiting is None:
            streams = self._index.streams_of(origin.pod)
            if streams and all(stream.can_merge_batches for stream in streams):
                waiting = self._waiting[origin.pod] = origin, deque()
        if waiting is None or waiting[0] is not origin:
            self.settle()
            self._apply(origin, deque([frames]))
            return
        waiting[1].append(frames)
        self._waiting_bytes += len(line.payload)
        if self._waiting_bytes > _WAITING_BYTES:
            self.settle()

    def settle(self) -> None:
        for origin, queue in self._waiting.values():
            self._apply(origin, queue)
        self._waiting.clear()
        self._waiting_bytes = 0

    def _apply(self, origin: Origin, queue: deque[list[bytes]]) -> None:
        index = self._index
        while queue:
            _, number, payload = queue.popleft()
            if isinstance(batch := decode_batch(payload), Rejection):
                index.reject(origin, batch, int.from_bytes(number))
                continue
            events = index.apply(message := Message(origin, int.from_bytes(number), batch, payload))
            if stream := index.find(origin.pod, batch.rank):
                stream.set_contact(Contact.HEARD)
                self.churn[stream.name].count(events + index.apply_following(message, queue))
