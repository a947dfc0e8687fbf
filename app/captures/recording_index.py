"""The index that tells a capture all that is done to it."""

import math
from collections import deque
from collections.abc import Callable

from kvindex.app.captures.capture import DroppedLine, MessageLine, RejectedLine, StreamLine, TimedLine
from kvindex.indexer.events.topics import MAX_TOPIC_BYTES, Origin, read_topic
from kvindex.indexer.events.types import Event, Rejection, RejectReason
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.stream import Contact, Stream
from kvindex.indexer.settings import IndexSettings


class RecordingIndex(LocalIndex):
    """An index that writes a line for each thing that is done to it, so that a replay can do the same."""

    def __init__(self, settings: IndexSettings, sink: Callable[[TimedLine], None]) -> None:
        """The sink gives each line its time."""
        super().__init__(settings)
        self._sink = sink

    def apply(self, message: Message) -> list[Event]:
        line = _line(message.origin, message.seq, message.payload)
        line.replayed = message.is_replayed or None
        self._sink(line)
        return super().apply(message)

    def apply_following(
        self,
        stream: Stream,
        queue: deque[list[bytes]],
        max_frame_bytes: float = math.inf,
        not_before: float = -math.inf,
    ) -> list[Event]:
        waiting = list(queue)
        try:
            return super().apply_following(stream, queue, max_frame_bytes, not_before)
        finally:
            for _, number, payload in waiting[: len(waiting) - len(queue)]:
                self._sink(_line(stream.origin, int.from_bytes(number), payload))

    def open_stream(self, origin: Origin, rank: int) -> Stream | None:
        if stream := super().open_stream(origin, rank):
            self._sink(StreamLine(origin.pod, "up", rank))
        return stream

    def reject(
        self, origin: Origin, rejection: Rejection, seq: int | None = None, payload: bytes | None = None
    ) -> None:
        if seq is None or payload is None:
            self._sink(RejectedLine(rejection.reason, origin.pod, origin.model, seq, origin.rank or None))
        else:
            self._sink(_line(origin, seq, payload))
        super().reject(origin, rejection, seq)

    def reject_stray(self, rejection: Rejection, frames: list[bytes] | None = None) -> None:
        if frames:
            topic = frames[0][:MAX_TOPIC_BYTES].decode(errors="replace")
            self._sink(MessageLine(int.from_bytes(frames[1]), frames[2], topic))
        elif rejection.reason is not RejectReason.LIMIT:  # A refused stream has no place in the file.
            self._sink(RejectedLine(rejection.reason))
        super().reject_stray(rejection)

    def restart(self, stream: Stream, model: str) -> None:
        self._sink(DroppedLine(stream.pod, stream.rank, model))
        super().restart(stream, model)

    def forget(self, pod: str, rank: int) -> None:
        self._sink(DroppedLine(pod, rank))
        super().forget(pod, rank)

    def set_contact(self, stream: Stream, contact: Contact) -> None:
        if (contact is Contact.DOWN) != (stream.contact is Contact.DOWN):
            self._sink(StreamLine(stream.pod, "down" if contact is Contact.DOWN else "up", stream.rank))
        super().set_contact(stream, contact)


def _line(origin: Origin, seq: int, payload: bytes) -> MessageLine:
    line = MessageLine(seq, payload, origin.topic or f"kv@{origin.pod}@{origin.model}")
    line.default_rank = origin.rank or None
    if (named := read_topic(line.topic)) is None or named[:2] != origin[:2]:
        line.pod, line.model = origin[:2]
    return line
