"""Where we are in a stream, and what a message's number therefore means."""

from array import array
from enum import Enum, auto

from xxhash import xxh3_64_intdigest

RECENT = 256


class Arrival(Enum):
    NEXT = auto()
    LATE_JOIN = auto()
    GAP = auto()
    REDELIVERY = auto()
    RESTART = auto()


class Cursor:
    """A number alone cannot tell a restart from a redelivery, so this keeps a time and digests too."""

    __slots__ = ("_digests", "_numbers", "_timestamp", "seq")

    def __init__(self) -> None:
        self.seq = -1
        self._timestamp = 0.0
        self._numbers = array("Q", bytes(8 * RECENT))
        self._digests = array("Q", bytes(8 * RECENT))

    def classify(self, seq: int, timestamp: float, payload: bytes) -> Arrival:
        """Changes nothing."""
        if seq == self.seq + 1:
            return Arrival.NEXT
        if seq > self.seq:
            return Arrival.LATE_JOIN if self.seq < 0 else Arrival.GAP
        place = seq % RECENT
        if self._digests[place] and self._numbers[place] == seq:
            seen = self._digests[place] == xxh3_64_intdigest(payload)
        else:
            seen = timestamp <= self._timestamp
        return Arrival.REDELIVERY if seen else Arrival.RESTART

    def advance(self, seq: int, timestamp: float, payload: bytes) -> None:
        self.seq = seq
        self._timestamp = timestamp
        self._numbers[seq % RECENT] = seq
        self._digests[seq % RECENT] = xxh3_64_intdigest(payload)
