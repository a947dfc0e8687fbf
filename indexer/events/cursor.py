"""The cursor of a stream, which tells what a message's number means."""

from array import array
from enum import Enum, auto
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvindex.indexer.events.first_message import is_simulators_first

RECENT = 256


class Arrival(Enum):
    """How a message stands to those before it."""

    NEXT = auto()
    LATE_JOIN = auto()
    GAP = auto()
    REDELIVERY = auto()
    RESTART = auto()


class _First(NamedTuple):
    """The first message that a cursor has passed. An engine that restarts comes by its number again."""

    seq: int
    timestamp: float
    digest: int


class Cursor:
    """The last message of a stream that was applied.

    A number alone cannot tell a restart from a redelivery, so this keeps a time and digests too.
    """

    __slots__ = ("_digests", "_first", "_is_resumed", "_numbers", "seq", "timestamp")

    def __init__(self) -> None:
        self.seq = -1
        self.timestamp = 0.0
        self._is_resumed = False
        self._first: _First | None = None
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
            if self.seq >= 0:
                return Arrival.GAP
            return Arrival.NEXT if seq == 1 and is_simulators_first(payload) else Arrival.LATE_JOIN
        seen = self.compare(seq, payload)
        if seen is None:
            seen = self._is_of_this_life(seq, timestamp)
        return Arrival.REDELIVERY if seen else Arrival.RESTART

    def compare(self, seq: int, payload: bytes) -> bool | None:
        """Tell whether a message is the one that was applied with its number, if that is remembered."""
        place = seq % RECENT
        if self._digests[place] and self._numbers[place] == seq:
            return self._digests[place] == xxh3_64_intdigest(payload)
        if self._first and self._first.seq == seq:
            return self._first.digest == xxh3_64_intdigest(payload)
        return None

    def _is_of_this_life(self, seq: int, timestamp: float) -> bool:
        """Whether an earlier number's time lies where it would among the messages that were applied."""
        if (first := self._first) is None:
            return timestamp <= self.timestamp
        if seq < first.seq:
            return timestamp <= first.timestamp
        return first.timestamp <= timestamp <= self.timestamp

    def advance(self, seq: int, timestamp: float, payload: bytes) -> None:
        if self._first is None:
            self._first = _First(seq, timestamp, xxh3_64_intdigest(payload))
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
        stop = self.seq % RECENT + 1
        start = stop - max(0, min(count, RECENT, self.seq + 1))
        numbers, digests = self._numbers, self._digests
        if start < 0:
            return (numbers[start:] + numbers[:stop]).tobytes(), (digests[start:] + digests[:stop]).tobytes()
        return numbers[start:stop].tobytes(), digests[start:stop].tobytes()

    def recall(self, numbers: bytes, digests: bytes) -> None:
        """The reverse of `recent`."""
        for seq, digest in zip(array("Q", numbers), array("Q", digests), strict=True):
            if digest:
                self._numbers[seq % RECENT], self._digests[seq % RECENT] = seq, digest
