"""Looks for changes in the streams that this replica applies, within a fixed share of its time."""

import asyncio
import time
from collections import defaultdict, deque

from kvindex.indexer.changes.detector import LONGEST_SECONDS, ChangeDetector
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.status import Notice

_PAUSE_SECONDS = 0.25
_MOST_BATCHES = 1024
_SHARE = 0.01
_MOST_SAVED_SECONDS = 0.02
_SLICE_SECONDS = 0.001
_MOST_NOTICES = 4


class ChangeWatch:
    """Gives the detector as many of the latest batches as fit in a hundredth of the time.

    Ingest pays one append for each batch. What is found goes into the streams' reports, which a shared store
    takes to every replica's doctor.
    """

    def __init__(self, index: LocalIndex) -> None:
        self._index = index
        self._detector = ChangeDetector(index)
        index.applied = deque(maxlen=_MOST_BATCHES)

    async def run(self) -> None:
        credit = _MOST_SAVED_SECONDS
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            if self._detector.advance(time.monotonic()):
                self._post_notices()
            credit = min(credit + _SHARE * _PAUSE_SECONDS, _MOST_SAVED_SECONDS)
            while self._index.applied and credit > 0:
                credit -= self._observe_some()
                await asyncio.sleep(0)
            self._index.applied.clear()

    def _observe_some(self) -> float:
        """Returns the seconds that it took."""
        applied, started = self._index.applied, time.perf_counter()
        while applied and time.perf_counter() < started + _SLICE_SECONDS:
            self._detector.observe(*applied.popleft())
        return time.perf_counter() - started

    def _post_notices(self) -> None:
        now = time.monotonic()
        unix = round(time.time() - now)
        by_model: defaultdict[str, list[Notice]] = defaultdict(list)
        for change in self._detector.shifts:
            if (change.ended or now) > now - LONGEST_SECONDS:
                ended = change.ended and unix + change.ended
                figures = change.at_token, change.was_token, change.factor
                by_model[change.model].append(Notice(change.kind.value, unix + change.t, ended, *figures))
        for stream in self._index.in_any_order():
            stream.set_notices(tuple(by_model.get(stream.model, ())[-_MOST_NOTICES:]))
