"""Takes each stream from one recording at a time, where several replicas have recorded one fleet."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec import Raw

from kvindex.app.captures.capture import DroppedLine, MessageLine, Meta, RejectedLine, StreamLine, TimedLine
from kvindex.indexer.events.topics import read_topic


class _Head(msgspec.Struct, array_like=True):
    """A batch, of which only the time and the rank are read."""

    timestamp: float = 0.0
    events: Raw = Raw()
    rank: int | None = None


_HEAD = msgspec.msgpack.Decoder(_Head)


@dataclass
class _Followed:
    """The recording from which a stream is taken, and its last message there."""

    meta: Meta
    seq: int = -1
    timestamp: float = 0.0


class OneRecordingEach:
    """A filter for merged lines.

    Replicas with an index each hear the same messages, so a stream stays with the first until that ends.
    On a shared store only a stream's writer records it, so all of their lines count.
    """

    def __init__(self, has_ended: Callable[[str | None], bool]) -> None:
        self._has_ended = has_ended
        self._streams: dict[tuple[str, int], _Followed] = {}

    def take(self, meta: Meta, line: TimedLine) -> list[TimedLine]:
        """Return what to replay for a line of that recording."""
        head, pod = _Head(), None
        if isinstance(line, MessageLine):
            origin, head = read_topic(line.topic, line.pod, line.model), _read_head(line.payload)
            pod = origin and origin.pod
            head.rank = line.default_rank if head.rank is None else head.rank
        elif isinstance(line, StreamLine | DroppedLine | RejectedLine):
            pod, head.rank = line.pod, line.default_rank if isinstance(line, RejectedLine) else line.dp_rank
        if not (pod and meta.recording):
            return [line]
        name, lines = (pod, head.rank or 0), [line]
        followed = self._streams.setdefault(name, _Followed(meta))
        if (old := followed.meta).recording != meta.recording:
            if not ((old.leased and meta.leased) or self._has_ended(old.recording)):
                return []
            if not isinstance(line, MessageLine):
                return lines
            if line.seq <= followed.seq and head.timestamp <= followed.timestamp and not line.replayed:
                return []
            if old.anonymized or meta.anonymized:  # Under another key, nothing names the old blocks.
                lines.insert(0, DroppedLine(*name, t=line.t))
        if isinstance(line, MessageLine):
            followed.meta, followed.seq, followed.timestamp = meta, line.seq, head.timestamp
        return lines


def _read_head(payload: bytes) -> _Head:
    try:
        return _HEAD.decode(payload)
    except (msgspec.DecodeError, RecursionError):
        return _Head()
