"""From a message's frames to the follower, live or replayed."""

import logging
from collections.abc import Callable
from functools import partial

from indexer.events.decode import Batch, decode_batch
from indexer.events.topics import Origin
from indexer.events.types import Reason, Rejection
from indexer.fleet import Fleet, Message
from indexer.ingest.follower import Follower, Key
from indexer.ingest.lateness import Lateness
from indexer.ingest.pump import Received, Tap

logger = logging.getLogger("kvindex")

_BAD_FRAMES = Rejection(Reason.FRAMES, "a message that is not a topic, an 8-byte number and a payload")


class Delivery:
    def __init__(self, fleet: Fleet, follower: Follower, max_frame_bytes: int) -> None:
        self._fleet = fleet
        self._follower = follower
        self._max_frame_bytes = max_frame_bytes

    def tap(self, receive: Callable[[], Received], num_connections: Callable[[], int]) -> Tap:
        """For a socket of live messages."""
        lateness = Lateness(self._fleet)
        return Tap(receive, partial(self._live, lateness), num_connections, lateness.drained)

    def _live(self, lateness: Lateness, received: Received) -> None:
        frames, origin, line = received
        if line is None or len(frames) != 3 or len(frames[1]) != 8:
            self._fleet.reject(origin, _BAD_FRAMES)
            return
        seq, payload = int.from_bytes(frames[1], "big"), frames[2]
        if origin and len(payload) > self._max_frame_bytes:
            self._fleet.reject(origin, self._too_large(payload), seq)
            return
        try:
            message = self._follower.receive(line, origin, seq, payload)
        except Exception as error:
            self._failed(origin, seq, error)
            return
        if message and (stream := self._fleet.find(message.origin.pod, message.batch.rank)):
            lateness.note(stream, message.batch.timestamp)

    def replayed(self, key: Key, origin: Origin, seq: int, payload: bytes) -> None:
        is_too_large = len(payload) > self._max_frame_bytes
        batch = self._too_large(payload) if is_too_large else decode_batch(payload, origin.rank)
        try:
            if not isinstance(batch, Batch):
                self._follower.recoveries[key].replayed_unreadable(
                    seq, partial(self._fleet.reject, origin, batch, seq)
                )
            else:
                self._follower.replayed(key, Message(origin, seq, batch, payload))
        except Exception as error:
            self._failed(origin, seq, error)

    def _too_large(self, payload: bytes) -> Rejection:
        detail = f"a frame of {len(payload)} bytes; the limit is {self._max_frame_bytes} (--max-frame-bytes)"
        return Rejection(Reason.FRAME_SIZE, detail)

    def _failed(self, origin: Origin | None, seq: int, error: Exception) -> None:
        logger.exception("pod %s: message %d could not be applied", origin and origin.pod, seq)
        self._fleet.reject(origin, Rejection(Reason.EVENT, f"the rest of a batch, after {type(error)}"))
