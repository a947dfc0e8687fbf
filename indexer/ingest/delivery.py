"""From a message's frames to the follower, live or replayed."""

import logging
import time
from functools import partial

from indexer.events.decode import Batch, decode_batch
from indexer.events.topics import Origin
from indexer.events.types import Reason, Rejection
from indexer.fleet import Fleet, Message
from indexer.ingest.follower import Follower
from indexer.ingest.presence import Line
from indexer.ingest.recovery import Recovery

logger = logging.getLogger("kvindex")

_BAD_FRAMES = Rejection(Reason.FRAMES, "a message that is not a topic, an 8-byte number and a payload")


class Delivery:
    def __init__(self, fleet: Fleet, follower: Follower, max_frame_bytes: int) -> None:
        self._fleet = fleet
        self._follower = follower
        self._max_frame_bytes = max_frame_bytes

    def live(self, line: Line, origin: Origin | None, frames: list[bytes]) -> None:
        if len(frames) != 3 or len(frames[1]) != 8:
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
            stream.lag_seconds = time.time() - message.batch.timestamp

    def replayed(self, recovery: Recovery, origin: Origin, seq: int, payload: bytes) -> None:
        batch = self._too_large(payload) if len(payload) > self._max_frame_bytes else decode_batch(payload)
        try:
            if not isinstance(batch, Batch):
                recovery.replayed_unreadable(seq, partial(self._fleet.reject, origin, batch, seq))
            # The socket that we guessed for an engine that connects to us may be another rank's.
            elif origin.endpoint or recovery.name == (origin.pod, batch.rank):
                recovery.replayed(Message(origin, seq, batch, payload))
        except Exception as error:
            self._failed(origin, seq, error)

    def _too_large(self, payload: bytes) -> Rejection:
        detail = f"a frame of {len(payload)} bytes; the limit is {self._max_frame_bytes} (--max-frame-bytes)"
        return Rejection(Reason.FRAME_SIZE, detail)

    def _failed(self, origin: Origin | None, seq: int, error: Exception) -> None:
        logger.exception("pod %s: message %d could not be applied", origin and origin.pod, seq)
        self._fleet.reject(origin, Rejection(Reason.EVENT, f"the rest of a batch, after {type(error)}"))
