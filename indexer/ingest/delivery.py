"""From a message's frames to the follower, live or replayed."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.events.types import Batch, Rejection, RejectReason
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.index.stream import Stream
from kvindex.indexer.ingest.follower import Follower, Key
from kvindex.indexer.ingest.lateness import Lateness
from kvindex.indexer.ingest.liveness import Connection
from kvindex.indexer.ingest.pump import Received, Tap

logger = logging.getLogger("kvindex")

RUN_MESSAGES = 64
_BAD_FRAMES = Rejection(RejectReason.FRAMES, "a message that is not a topic, an 8-byte number and a payload")


class Delivery:
    def __init__(self, index: LocalIndex, follower: Follower, max_frame_bytes: int) -> None:
        self.overhear: Callable[[list[Received]], None] | None = None
        """Shown live messages as they came, before they are read."""
        self._index = index
        self._follower = follower
        self._max_frame_bytes = max_frame_bytes

    def tap(self, receive: Callable[[int], list[Received]], num_connections: Callable[[], int]) -> Tap:
        """For a socket of live messages."""
        lateness = Lateness(self._index)
        return Tap(receive, partial(self._live, lateness), RUN_MESSAGES, num_connections, lateness.drained)

    def _live(self, lateness: Lateness, run: list[Received]) -> None:
        """A message that simply follows the one before it needs none of the checks that the first has had."""
        if self.overhear:
            self.overhear(run)
        by_source: defaultdict[tuple[Connection | None, Origin | None], deque[list[bytes]]] = defaultdict(
            deque
        )
        for received in run:
            by_source[received.line, received.origin].append(received.frames)
        for (line, origin), queue in by_source.items():
            while queue:
                message = self._first(line, origin, queue.popleft())
                if message and (stream := self._index.find(message.origin.pod, message.batch.rank)):
                    lateness.note(stream, message.batch.timestamp)
                    if queue and self._follower.is_steady(stream, message):
                        self._followers(stream, message.origin, queue)

    def _followers(self, stream: Stream, origin: Origin, queue: deque[list[bytes]]) -> None:
        """Apply those at the front of the queue that are sound and in order, all at once."""
        cursor, events, count = stream.cursor, [], 0
        while queue and len(frames := queue[0]) == 3 and len(payload := frames[2]) <= self._max_frame_bytes:
            seq = int.from_bytes(frames[1])
            if seq != cursor.seq + 1 or len(frames[1]) != 8:
                break
            batch = decode_batch(payload, origin.rank)
            if not isinstance(batch, Batch) or batch.rank != stream.rank or batch.rejections:
                break
            cursor.advance(seq, batch.timestamp, payload)
            events += batch.events
            count += 1
            queue.popleft()
        try:
            self._index.apply_more(stream, events, count)
        except Exception as error:
            self._failed(origin, cursor.seq, error)

    def _first(self, line: Connection | None, origin: Origin | None, frames: list[bytes]) -> Message | None:
        if line is None or len(frames) != 3 or len(frames[1]) != 8:
            self._index.reject(origin, _BAD_FRAMES)
            return None
        seq, payload = int.from_bytes(frames[1], "big"), frames[2]
        if origin and len(payload) > self._max_frame_bytes:
            self._index.reject(origin, self._too_large(payload), seq)
            return None
        try:
            return self._follower.receive(line, origin, seq, payload)
        except Exception as error:
            self._failed(origin, seq, error)
            return None

    def replayed(self, key: Key, origin: Origin, seq: int, payload: bytes) -> None:
        is_too_large = len(payload) > self._max_frame_bytes
        batch = self._too_large(payload) if is_too_large else decode_batch(payload, origin.rank)
        try:
            if not isinstance(batch, Batch):
                self._follower.recoveries[key].replayed_unreadable(
                    seq, partial(self._index.reject, origin, batch, seq)
                )
            else:
                self._follower.replayed(key, Message(origin, seq, batch, payload))
        except Exception as error:
            self._failed(origin, seq, error)

    def _too_large(self, payload: bytes) -> Rejection:
        detail = f"a frame of {len(payload)} bytes; the limit is {self._max_frame_bytes} (--max-frame-bytes)"
        return Rejection(RejectReason.FRAME_SIZE, detail)

    def _failed(self, origin: Origin | None, seq: int, error: Exception) -> None:
        logger.exception("pod %s: message %d could not be applied", origin and origin.pod, seq)
        self._index.reject(origin, Rejection(RejectReason.EVENT, f"the rest of a batch, after {type(error)}"))
