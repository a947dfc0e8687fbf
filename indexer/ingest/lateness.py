"""Noticing which of a socket's streams are falling behind their engines."""

import time

from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Stream

BEHIND_SECONDS = 2.0


class Lateness:
    """A stream is behind while its messages are that much older than usual, and its socket has not been empty
    for as long. Age alone would blame an engine's clock, and a busy socket alone a pod's flooding neighbour.
    """

    def __init__(self, index: LocalIndex) -> None:
        self._index = index
        self._busy_since: float | None = None
        self._behind: set[Stream] = set()

    def note(self, stream: Stream, timestamp: float) -> None:
        now = time.time()
        self._busy_since = self._busy_since or now
        stream.lag_seconds = lag = now - timestamp
        stream.least_lag_seconds = least = min(stream.least_lag_seconds, lag)
        is_behind = lag - least > BEHIND_SECONDS and now - self._busy_since > BEHIND_SECONDS
        if is_behind != stream.is_behind:
            self._show(stream, is_behind)

    def drained(self) -> None:
        self._busy_since = None
        while self._behind:
            self._show(self._behind.pop(), False)

    def _show(self, stream: Stream, is_behind: bool) -> None:
        (self._behind.add if is_behind else self._behind.discard)(stream)
        stream.set_behind(is_behind)
        if self._index.find(stream.pod, stream.rank) is stream:
            self._index.changed(stream)
