"""The end of a recording: reading on until all that engines published before the stop has been written."""

import asyncio
import math
import time
from collections.abc import Callable

from kvindex.indexer.index.local import Message, StreamName
from kvindex.indexer.index.stream import Stream
from kvindex.indexer.ingest.delivery import RUN_MESSAGES
from kvindex.indexer.ingest.subscriber import Subscriber

MAX_DRAIN_SECONDS = 120

_TICK_SECONDS = 0.01
_QUIET_TICKS = 50
"""Ticks, not seconds, so that a process which was kept from running does not take that for silence."""


class Drain:
    """A wait for the messages from before now. A stream has passed once it brings one from after now."""

    def __init__(self, subscriber: Subscriber) -> None:
        self.passed: set[StreamName] = set()
        self._subscriber = subscriber
        self._stopped = time.time()
        self._idle_ticks = self._quiet_ticks = self._num_later = 0

    def note(self, stream: Stream, message: Message) -> None:
        """A message that has been written."""
        name = stream.pod, stream.rank
        if name in self.passed or self._is_later(stream, message.batch.timestamp):
            self.passed.add(name)
            self._num_later += 1
        else:
            self._quiet_ticks = self._num_later = 0

    async def run(self, num_streams: Callable[[], int], is_cut: Callable[[], bool]) -> bool:
        """Returns whether it reached the end."""
        subscriber, deadline = self._subscriber, time.monotonic() + MAX_DRAIN_SECONDS
        while not is_cut() and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)
            self._idle_ticks += subscriber.is_idle
            self._quiet_ticks += 1
            all_had_a_turn = subscriber.is_idle or self._num_later > RUN_MESSAGES * num_streams()
            recoveries = subscriber.follower.recoveries.values()
            if any(each.is_catching_up and each.name not in self.passed for each in recoveries):
                continue
            if self._quiet_ticks >= _QUIET_TICKS and all_had_a_turn:
                return True
        return False

    def _is_later(self, stream: Stream, timestamp: float) -> bool:
        """The least lag is how far the engine's clock is behind ours, unless we were late from the start.

        So a clock is taken to be behind only once we have had time to spare.
        """
        lag = stream.least_lag_seconds
        is_offset = lag < 0 or (self._idle_ticks >= _QUIET_TICKS and lag < math.inf)
        return timestamp + (lag if is_offset else 0) > self._stopped
