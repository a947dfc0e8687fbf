"""The messages that a replica keeps of streams it does not write, in case it has to take one over."""

import time
from collections import deque
from itertools import takewhile
from typing import NamedTuple

from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.events.types import Batch
from kvindex.indexer.index.local import Message
from kvindex.indexer.ingest.held import Budget

_MESSAGE_BYTES = 200


class Held(NamedTuple):
    timestamp: float
    seq: int
    origin: Origin
    payload: bytes
    arrived: float

    def read_again(self) -> Message | None:
        batch = decode_batch(self.payload, self.origin.rank)
        return Message(self.origin, self.seq, batch, self.payload) if isinstance(batch, Batch) else None


class Backlog:
    """Past the budget it drops its oldest. A takeover then meets a gap, and treats it like any other."""

    def __init__(self, budget: Budget) -> None:
        self.held: deque[Held] = deque()
        self._budget = budget
        self._passed: tuple[float, int] | None = None
        """The last message that was trimmed."""

    def add(self, message: Message) -> None:
        self.held.append(
            Held(message.batch.timestamp, message.seq, message.origin, message.payload, time.monotonic())
        )
        self._budget.left -= _MESSAGE_BYTES + len(message.payload)
        while self._budget.left < 0 and len(self.held) > 1:
            self.pop()

    def pop(self) -> Held:
        oldest = self.held.popleft()
        self._budget.left += _MESSAGE_BYTES + len(oldest.payload)
        return oldest

    def trim(self, timestamp: float, seq: int) -> bool:
        """Drop what a stored cursor has passed. Returns whether this replica is in step with that cursor."""
        cursor = timestamp, seq
        if self._passed != cursor:
            # By position if possible, since clocks can step back. Not by number, since engines restart.
            count = next((i + 1 for i, held in enumerate(self.held) if held[:2] == cursor), None)
            if count is None:
                count = sum(1 for _ in takewhile(lambda held: held[:2] < cursor, self.held))
            for _ in range(count):
                self._passed = self.pop()[:2]
        return self.held[0].seq == seq + 1 if self.held else self._passed == cursor

    def has_trimmed_past(self, timestamp: float, seq: int) -> bool:
        """True if the store has been set back since."""
        return self._passed is not None and self._passed > (timestamp, seq)

    def clear(self) -> None:
        while self.held:
            self.pop()
        self._passed = None
