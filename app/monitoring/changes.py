"""Looks for changes in the streams that this replica applies, within a fixed share of its time."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterator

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
            await self._advance()
            if len(self._index.applied) == _MOST_BATCHES:
                self._detector.skip()
            credit = min(credit + _SHARE * _PAUSE_SECONDS, _MOST_SAVED_SECONDS)
            while self._index.applied and credit > 0:
                credit -= self._observe_some()
                await asyncio.sleep(0)
            if self._index.applied:
                self._detector.skip()
                self._index.applied.clear()

    async def _advance(self) -> None:
        """End a period if that is due, and let the loop turn meanwhile."""
        pause_at = time.perf_counter() + _SLICE_SECONDS
        for _ in self._steps():
            if time.perf_counter() >= pause_at:
                await asyncio.sleep(0)
                pause_at = time.perf_counter() + _SLICE_SECONDS

    def _steps(self) -> Iterator[None]:
        is_due = False
        for _ in self._detector.steps_to(time.monotonic()):
            is_due = True
            yield
        if is_due:
            yield from self._post_notices()

    def _observe_some(self) -> float:
        """Returns the seconds that it took."""
        applied, started = self._index.applied, time.perf_counter()
        while applied and time.perf_counter() < started + _SLICE_SECONDS:
            self._detector.observe(*applied.popleft())
        return time.perf_counter() - started

    def _post_notices(self) -> Iterator[None]:
        now = time.monotonic()
        unix = round(time.time() - now)
        by_model: defaultdict[str, list[Notice]] = defaultdict(list)
        for change in self._detector.shifts:
            if (change.ended or now) > now - LONGEST_SECONDS:
                ended = change.ended and unix + change.ended
                figures = change.at_token, change.was_token, change.factor, change.room
                by_model[change.model].append(Notice(change.kind.value, unix + change.t, ended, *figures))
        for stream in list(self._index.in_any_order()):
            stream.set_notices(tuple(by_model.get(stream.model, ())[-_MOST_NOTICES:]))
            yield
