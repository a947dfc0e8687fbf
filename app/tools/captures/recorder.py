"""Recording what the service's subscriber makes of live streams, in the order in which it applies them."""

import time
from collections.abc import Callable

from kvindex.app.tools.captures.capture import DroppedLine, MessageLine, RejectedLine, StreamLine, TimedLine
from kvindex.app.tools.captures.draining import Drain
from kvindex.indexer.events.topics import MAX_REMEMBERED_TOPICS, MAX_TOPIC_BYTES, Origin, read_topic
from kvindex.indexer.events.types import Rejection, RejectReason
from kvindex.indexer.index import local
from kvindex.indexer.index.local import LocalIndex, StreamName
from kvindex.indexer.index.status import LATE_JOIN
from kvindex.indexer.index.stream import Contact, Stream
from kvindex.indexer.ingest.follower import IngestSettings
from kvindex.indexer.ingest.pump import Received
from kvindex.indexer.ingest.subscriber import Subscriber
from kvindex.indexer.settings import IndexSettings


class Recorder:
    """Create, use and close it on one event loop. Add sources to its subscriber, and then start it."""

    def __init__(self, index: IndexSettings, ingest: IngestSettings) -> None:
        self.started = time.time()
        self.is_drained = False
        self._origin_of_time = time.monotonic()
        self._sink: Callable[[TimedLine], None] = lambda record: None
        self.index = _WitnessedIndex(index, self.write)
        self.subscriber = Subscriber(self.index, ingest)
        self.subscriber.delivery.overhear = self.index.overhear
        # With anything in front of the intake, messages are applied one by one, so that each is seen.
        take = self.index.intake
        self.index.intake = lambda message: take(message)

    def start(self, sink: Callable[[TimedLine], None]) -> None:
        self._sink = sink
        self.subscriber.start()

    def write(self, record: TimedLine) -> None:
        """Stamps the record with the time."""
        record.t = round(time.monotonic() - self._origin_of_time, 6)
        self._sink(record)

    def last_seq(self, pod: str, rank: int = 0) -> int:
        stream = self.index.find(pod, rank)
        return stream.last_seq if stream else -1

    async def drain(self, is_cut: Callable[[], bool]) -> None:
        """A wait until all that was published so far is written, or `is_cut`, or the drain's time is up."""
        self.index.drain = drain = Drain(self.subscriber)
        self.is_drained = await drain.run(lambda: len(self.index.streams()), is_cut)

    def finish(self) -> set[str]:
        """The end of the recording. Returns the pods that have lost messages, or may have.

        A gap shows by its numbers. For a loss at a stream's end, its next message is written as rejected.
        """
        index, lost = self.index, set(self.index.pods_with_gaps)
        passed = index.drain.passed if index.drain else set()
        unread = [
            (stream, stream.last_seq + 1)
            for stream in index.streams()
            if (stream.pod, stream.rank) not in passed
            and (not self.is_drained or (stream.history.dropped_while_held and stream.history.suspicion))
        ]
        for stream, seq in unread:
            self.write(RejectedLine(RejectReason.LIMIT, stream.pod, stream.model, seq))
            lost.add(stream.pod)
        self._sink = lambda record: None
        return lost | (index.dropped_from - index.written_pods)

    def close(self) -> None:
        self.subscriber.close()


class _WitnessedIndex(LocalIndex):
    """Writes a line for each thing that is done to it, so that a replay can do the same."""

    def __init__(self, settings: IndexSettings, write: Callable[[TimedLine], None]) -> None:
        super().__init__(settings)
        self.drain: Drain | None = None
        self.written_pods: set[str] = set()
        self.pods_with_gaps: set[str] = set()
        self.dropped_from: set[str] = set()
        """The pods of which a full queue has dropped a message."""
        self._write = write
        self._topics: dict[tuple[str, str], str] = {}
        self._num_replayed: dict[StreamName, int] = {}
        self._payload: bytes | None = None
        """That of the live message being read."""

    def overhear(self, run: list[Received]) -> None:
        for received in run:
            frames, origin = received.frames, received.origin
            topic = frames[0][:MAX_TOPIC_BYTES].decode(errors="replace")
            if origin:
                if len(self._topics) >= MAX_REMEMBERED_TOPICS:
                    self._topics.clear()
                self._topics[origin.pod, origin.model] = topic
            elif len(frames) == 3 and len(frames[1]) == 8:
                self._write(MessageLine(int.from_bytes(frames[1]), frames[2], topic))

    def receive(self, origin: Origin | None, seq: int, payload: bytes) -> local.Message | None:
        self._payload = payload
        try:
            return super().receive(origin, seq, payload)
        finally:
            self._payload = None

    def apply(self, message: local.Message) -> None:
        name = message.origin.pod, message.batch.rank
        line, stream = self._line(message.origin, message.seq, message.payload), self.find(*name)
        if stream and stream.history.replayed > self._num_replayed.get(name, 0):
            line.replayed, self._num_replayed[name] = True, stream.history.replayed
        self._write(line)
        super().apply(message)
        if stream := self.find(*name):
            history = stream.history
            self.written_pods.add(stream.pod)
            was_dropped = history.dropped_while_held or stream.pod in self.dropped_from
            if history.gaps or (was_dropped and history.messages == 1 and history.lost == LATE_JOIN):
                self.pods_with_gaps.add(stream.pod)
            if self.drain:
                self.drain.note(stream, message)

    def note_dropped(self, pod: str) -> None:
        self.dropped_from.add(pod)
        super().note_dropped(pod)

    def open_stream(self, origin: Origin, rank: int) -> Stream | None:
        if stream := super().open_stream(origin, rank):
            self._write(StreamLine(origin.pod, "up", rank))
        return stream

    def reject(self, origin: Origin | None, rejection: Rejection, seq: int | None = None) -> None:
        if origin and seq is not None and self._payload is not None:
            self._write(self._line(origin, seq, self._payload))
        else:
            pod, model = origin[:2] if origin else (None, None)
            self._write(RejectedLine(rejection.reason, pod, model, seq))
        super().reject(origin, rejection, seq)

    def restart(self, stream: Stream, model: str) -> None:
        self._write(DroppedLine(stream.pod, stream.rank, model))
        super().restart(stream, model)

    def remove(self, pod: str, rank: int) -> None:
        if self.find(pod, rank):
            self._write(DroppedLine(pod, rank))
        self._num_replayed.pop((pod, rank), None)
        super().remove(pod, rank)

    def set_contact(self, pod: str, rank: int, contact: Contact) -> None:
        if (stream := self.find(pod, rank)) and stream.connected == (contact == "down"):
            self._write(StreamLine(pod, "down" if stream.connected else "up", rank))
        super().set_contact(pod, rank, contact)

    def _line(self, origin: Origin, seq: int, payload: bytes) -> MessageLine:
        names = origin.pod, origin.model
        line = MessageLine(seq, payload, self._topics.get(names, f"kv@{origin.pod}@{origin.model}"))
        if (named := read_topic(line.topic)) is None or named[:2] != names:
            line.pod, line.model = names
        return line
