"""The cursor of a stream, which tells what a message's number means."""

from array import array
from enum import Enum, auto

from xxhash import xxh3_64_intdigest

RECENT = 256


class Arrival(Enum):
    """How a message stands to those before it."""

    NEXT = auto()
    LATE_JOIN = auto()
    GAP = auto()
    REDELIVERY = auto()
    RESTART = auto()


class Cursor:
    """The last message of a stream that was applied.

    A number alone cannot tell a restart from a redelivery, so this keeps a time and digests too.
    """

    __slots__ = ("_digests", "_is_resumed", "_numbers", "seq", "timestamp")

    def __init__(self) -> None:
        self.seq = -1
        self.timestamp = 0.0
        self._is_resumed = False
        self._numbers = array("Q", bytes(8 * RECENT))
        self._digests = array("Q", bytes(8 * RECENT))

    def classify(self, seq: int, timestamp: float, payload: bytes) -> Arrival:
        """Tell how a message stands to the cursor, without moving it."""
        if seq == self.seq + 1:
            return Arrival.NEXT
        if seq > self.seq:
            # Whoever saved the cursor may have been ahead of our socket, by a restart of the engine.
            if self._is_resumed and timestamp < self.timestamp:
                return Arrival.REDELIVERY
            return Arrival.LATE_JOIN if self.seq < 0 else Arrival.GAP
        place = seq % RECENT
        if self._digests[place] and self._numbers[place] == seq:
            seen = self._digests[place] == xxh3_64_intdigest(payload)
        else:
            seen = timestamp <= self.timestamp
        return Arrival.REDELIVERY if seen else Arrival.RESTART

    def advance(self, seq: int, timestamp: float, payload: bytes) -> None:
        self.seq = seq
        self.timestamp = timestamp
        self._is_resumed = False
        self._numbers[seq % RECENT] = seq
        self._digests[seq % RECENT] = xxh3_64_intdigest(payload)

    def resume(self, seq: int, timestamp: float) -> None:
        """Go on from where a saved cursor stood."""
        self.seq, self.timestamp, self._is_resumed = seq, timestamp, True

    def recent(self, count: int = RECENT) -> tuple[bytes, bytes]:
        """The packed numbers and digests of the last messages, as far as they are remembered."""
        places = [seq % RECENT for seq in range(max(0, self.seq + 1 - min(count, RECENT)), self.seq + 1)]
        numbers, digests = (array("Q", [ring[i] for i in places]) for ring in (self._numbers, self._digests))
        return numbers.tobytes(), digests.tobytes()

    def recall(self, numbers: bytes, digests: bytes) -> None:
        """The reverse of `recent`."""
        for seq, digest in zip(array("Q", numbers), array("Q", digests), strict=True):
            if digest:
                self._numbers[seq % RECENT], self._digests[seq % RECENT] = seq, digest
